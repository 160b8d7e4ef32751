"""Match the split that a user names to the splits of a source or a store."""

import re
from collections.abc import Collection

from formatbench.errors import InputError

ALL_SPLITS = "all"
"""The reserved name that selects every sample."""

_STANDARD_NAME = re.compile(r"(trainval|train|val|test|eval)(?:ing|id|idation|uation)?(?:set)?[-_]?(\d{4})?")


def match_splits(requested: str, names: Collection[str]) -> list[str]:
    """Return the `names` that best match `requested`. `val` matches `validation`, or else `val2017`."""
    word, year = _parse_split_name(requested)
    parsed = {name: _parse_split_name(name) for name in names}
    return (
        [name for name in names if name == requested]
        or [name for name in names if parsed[name] == (word, year)]
        or [name for name in names if parsed[name][0] == word and not year]
        or [name for name in names if parsed[name][0] == "eval" and (word, year) == ("val", "")]
    )


def resolve_splits(requested: str, names: Collection[str], error_context: object) -> list[str]:
    """Return the one of `names` that each comma-separated part of `requested` matches."""
    resolved = []
    for part in map(str.strip, requested.split(",")):
        if not (matches := match_splits(part, names)):
            available = f"Its splits are: {', '.join(names)}" if names else "It records no splits"
            raise InputError(f"{error_context} has no split called {part!r}. {available}.")
        if len(matches) > 1:
            raise InputError(
                f"The split {part!r} matches several splits of {error_context}. Name one of "
                f"{', '.join(matches)}, or merge them with {','.join(matches)!r}."
            )
        resolved += matches
    return resolved


def find_training_split(names: Collection[str]) -> str | None:
    """Return the one of `names` that matches `train`, or else `trainval`. None if there is not just one."""
    matches = match_splits("train", names) or match_splits("trainval", names)
    return matches[0] if len(matches) == 1 else None


def _parse_split_name(name: str) -> tuple[str, str]:
    """Return the standard word of `name` and its year, such as `val` and `2017`."""
    match = _STANDARD_NAME.fullmatch(name.lower())
    return (match[1], match[2] or "") if match else (name.lower(), "")
