"""Parsers of option values. Each takes a flag's name, and its text or the equivalent Python value.

Each returns the value in its internal form, or raises an `InputError` that names the flag.
"""

import contextlib
import math
import operator
import os
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from numbers import Real
from pathlib import Path
from typing import Any

from formatbench.errors import InputError
from formatbench.type_hints import get_type_arguments

type Parser = Callable[[str, Any], Any]

_NUMBER = r"(\d{1,15}(?:\.\d+)?|\.\d+)"
_UNIT_SECONDS = {"us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "min": 60, "h": 3600}
_UNIT_BYTES = {"b": 1} | {
    f"{prefix}{suffix}": base**power
    for power, prefix in enumerate("kmgtp", 1)
    for suffix, base in (("", 1000), ("b", 1000), ("ib", 1024))
}
_MAX_PROCESS_COUNT = 1024


def to_list(value: Any) -> list[Any]:
    """Return the items of `value` if it is a collection other than text, and otherwise `[value]`."""
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str | bytes) else [value]


def split_items(value: Any, separator: str = ",") -> list[Any]:
    """Return the items of `value`, with each text split at the regular expression `separator`."""
    return [
        part
        for item in to_list(value)
        for part in (re.split(separator, item.strip("()[] ")) if isinstance(item, str) else [item])
    ]


def join_items(value: Any, separator: str = ",") -> str:
    """Return the items of `value` as the text of a flag. Those of a mapping become `name=item`."""
    items = [f"{name}={item}" for name, item in value.items()] if isinstance(value, Mapping) else value
    return separator.join(map(str, to_list(items)))


def _to_integer(value: Any) -> int | None:
    with contextlib.suppress(TypeError, ValueError):
        return int(value) if isinstance(value, str) else operator.index(value)
    return None


def _to_float(value: Any) -> float:
    """Return `value` as a float, or NaN, which fails every range check."""
    with contextlib.suppress(ValueError, OverflowError):
        return float(value) if isinstance(value, str | Real) else math.nan
    return math.nan


def parse_switch(flag: str, value: Any) -> bool:
    if value not in (True, False):
        raise InputError(f"{flag} is {value!r}. Give True or False.")
    return bool(value)


def parse_text(flag: str, value: Any, expected: str = "text") -> str:
    """Return a string or path as text. `expected` describes the valid values in the error."""
    if not isinstance(value, str | os.PathLike):
        raise InputError(f"{flag} takes {expected}, and not an object of type {type(value).__name__}.")
    return str(os.fspath(value))


def parse_path(flag: str, value: Any, expected: str = "a path") -> Path:
    """Return a local path, with `~` expanded."""
    return Path(parse_text(flag, value, expected)).expanduser()


def parse_source(flag: str, value: Any) -> str:
    return parse_text(flag, value, "a path, a URL or a name (formatbench.write stores samples)")


def parse_format(flag: str, value: Any) -> str:
    return parse_text(flag, value, "text, such as 'hdf5:chunk=1' or 'file.py:Class'")


def build_list_parser(parse_item: Parser) -> Parser:
    """Return a parser that applies `parse_item` to one value or to each of several."""
    return lambda flag, value: tuple(parse_item(flag, item) for item in to_list(value))


def parse_function(flag: str, value: Any) -> str:
    """Return `file.py:name`, from which the measuring processes load a function."""
    if not callable(value):
        return parse_text(flag, value, "a function or 'file.py:name'")
    module, name = sys.modules.get(getattr(value, "__module__", "")), getattr(value, "__name__", "")
    path = getattr(module, "__file__", None)
    if not path or module is sys.modules.get("__main__") or getattr(module, name, None) is not value:
        raise InputError(
            f"{flag} is reloaded from its file, so it cannot be a lambda, an object, or a function "
            "of the running script or notebook. Define it at the top of a file of its own, and import it."
        )
    return f"{path}:{name}"


def parse_choice(flag: str, value: Any, literal: Any) -> str:
    """Return one of the words of the `Literal` type `literal`, ignoring case."""
    from formatbench.formats.registry import suggest_choices

    if (word := str(value).strip().lower()) not in (choices := get_type_arguments(literal)):
        raise InputError(f"{flag} cannot be '{word}'. {suggest_choices(word, choices)}")
    return word


def parse_choices(flag: str, value: Any, literal: Any) -> tuple[str, ...]:
    """Return distinct words of the `Literal` type `literal`, in the order given."""
    return tuple(dict.fromkeys(parse_choice(flag, item, literal) for item in split_items(value)))


def parse_integer(flag: str, value: Any, minimum: int = 1) -> int:
    if (index := _to_integer(value)) is None or index < minimum:
        raise InputError(f"{flag} is {value!r}. Give a whole number from {minimum} up.")
    return index


def parse_float(flag: str, value: Any, expected: str, minimum: float = 0, maximum: float = 1e15) -> float:
    """Return a number from `minimum` to `maximum`. `expected` describes the valid values in the error."""
    if not minimum <= (index := _to_float(value)) <= maximum:
        raise InputError(f"{flag} is {value}. Give {expected}.")
    return index


def parse_floats(flag: str, value: Any) -> list[float]:
    if any(map(math.isnan, numbers := [_to_float(item) for item in split_items(value)])):
        raise InputError(f"{flag} takes numbers with commas between, such as 124,116,104, not {value!r}.")
    return numbers


def parse_process_counts(flag: str, value: Any) -> tuple[int, ...]:
    """Return distinct numbers of workers or hosts, in ascending order."""
    counts = set()
    for item in split_items(value):
        if not 0 < (count := _to_integer(item) or 0) <= _MAX_PROCESS_COUNT:
            raise InputError(
                f"{flag} cannot be '{item}'. Give counts from 1 to {_MAX_PROCESS_COUNT:,}, like 1,2,4."
            )
        counts.add(count)
    return tuple(sorted(counts))


def parse_seconds(flag: str, value: Any, example: str) -> float:
    """Return a duration in seconds. Text needs units, as in `1h30m`, since a bare 10 is ambiguous."""
    if not isinstance(value, str):
        seconds = _to_float(value)
    elif re.fullmatch(rf"(?:{_NUMBER}[a-zµ]+)+", text := value.replace(" ", "").lower()):
        terms = re.findall(rf"{_NUMBER}([a-zµ]+)", text)
        seconds = sum(float(index) * _UNIT_SECONDS.get(unit, math.nan) for index, unit in terms)
    else:
        seconds = math.nan
    if not 0 < seconds < math.inf:
        raise InputError(f"{flag} is {value!r}. Write a time above zero in ms, s, m or h, like {example}.")
    return seconds


def parse_bytes(flag: str, value: Any) -> int:
    """Return a size in bytes. Text needs a unit."""
    if not isinstance(value, str):
        size_bytes = _to_float(value)
    else:
        match = re.fullmatch(rf"{_NUMBER} ?([a-z]+)", value.strip().lower())
        size_bytes = float(match[1]) * _UNIT_BYTES.get(match[2], 0) if match else 0
    if not 0.5 < size_bytes < math.inf:
        raise InputError(f"{flag} is {value!r}. Write a size above zero with its unit, like 500MB or 2TiB.")
    return round(size_bytes)


def parse_percentage(flag: str, value: Any, maximum: float = math.inf) -> float:
    """Return a fraction of at most `maximum`. Text needs its percent sign, since a bare 0.5 is ambiguous."""
    if not isinstance(value, str):
        fraction = _to_float(value)
    else:
        match = re.fullmatch(r"(\d{1,4}(?:\.\d+)?) ?%", value.strip())
        fraction = float(match[1]) / 100 if match else 0
    if not fraction > 0:
        raise InputError(f"{flag} is {value!r}. Write a percentage above zero with its sign, like 10%.")
    if fraction > maximum:
        raise InputError(f"{flag} is {value!r}. Give at most {maximum:.0%}.")
    return fraction


def parse_shape(flag: str, value: Any) -> tuple[int, ...]:
    """Return the sides of an array, in the order given. `SourceOptions` checks their number."""
    sides = tuple(_to_integer(side) or 0 for side in split_items(value, "[xX×,]"))
    if min(sides) < 1:
        raise InputError(f"{flag} is {value!r}. Write it like 28x28 or 32x32x3.")
    return sides


def parse_size(flag: str, value: Any) -> tuple[int, int]:
    """Return `(height, width)`, from the user's width and height or from one number for both."""
    from formatbench.images.codec import MAX_PIXELS

    sides = [_to_integer(side) or 0 for side in split_items(value, "[xX×]")]
    if len(sides) not in (1, 2) or min(sides) < 1 or sides[0] * sides[-1] > MAX_PIXELS:
        raise InputError(
            f"{flag} is {value!r}. Write it as width x height, like 224x224, within {MAX_PIXELS:,} pixels."
        )
    return sides[-1], sides[0]


def parse_dataset_size(flag: str, value: Any) -> dict[str, int]:
    """Return `full_samples` or `full_bytes`. `14M` could be either, so bytes need their `B`."""
    if not isinstance(value, str):
        raise InputError(f"{flag} is {value!r}. Name its unit, as in '150GB' or '1200000 samples'.")
    text = value.strip().removesuffix("samples").strip()
    if re.fullmatch(r"[1-9]\d{0,14}|[1-9]\d{0,2}([,_]\d{3}){1,4}", text):
        return {"full_samples": int(re.sub(r"\D", "", text))}
    if not text.lower().endswith("b"):
        raise InputError(
            f"{flag} is {value!r}. Write a size, like 150GB, or a count of samples, like 1200000."
        )
    return {"full_bytes": parse_bytes(flag, value)}


def parse_prices(flag: str, value: Any) -> Any:
    """Return `Prices`, from a mapping or from `name=price` items."""
    from formatbench.results.search import Prices

    is_mapping = isinstance(value, Mapping)
    pairs = value.items() if is_mapping else [str(item).partition("=")[::2] for item in split_items(value)]
    prices: dict[str, float] = {}
    for key, price in pairs:
        name = str(key).strip()
        if name not in Prices.__struct_fields__ or name in prices or not 0 <= _to_float(price) < 1e9:
            raise InputError(
                f"{flag} cannot have '{key}={price}'. Give each price once, as a bare number, "
                "like storage=0.023,requests=0.4,transfer=0.09."
            )
        prices[name] = float(price)
    return Prices(**prices)
