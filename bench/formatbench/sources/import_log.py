"""Record what an import uses, repairs or skips, so that nothing happens silently.

Each entry has a category. A `loss` is a sample, an annotation or a shard that is left out: a conversion then
fails without `--skip-invalid`. A `repair` is kept, although corrected or unusual. A `stray` is unread content
that is not part of the dataset. Those two are only warnings.
"""

import copy
import json
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Literal

from formatbench.core.splits import match_splits
from formatbench.errors import InputError
from formatbench.sources.files.path_index import PathSet
from formatbench.stores.manifest import Skipped

_MAX_EXAMPLE_COUNT = 3
# The manifest names more examples of a loss than a warning does.
_MAX_RECORDED_EXAMPLE_COUNT = 100


class NoSamplesError(InputError):
    """A layout's files exist but hold no samples, so another layout may apply."""


class MissingKeyError(InputError):
    """The files lack the key that `--label-key` or `--box-key` names, as an unlabeled split does."""


class LossError(InputError):
    """Data would be skipped, and `--strict` is set."""


@dataclass
class _LogEntry:
    category: Literal["loss", "repair", "stray"] = "repair"
    count: int = 0
    examples: list[str] = field(default_factory=list)
    remedy: str = ""
    boxes: int = 0
    fails_strict: bool = False

    def format_line(self, kind: str) -> str:
        box_summary = f"Boxes left out with them: {self.boxes:,}." if self.boxes else ""
        summary = f"{kind}: {self.count:,} ({format_truncated_list(self.examples)})." if self.count else kind
        return " ".join(filter(None, (summary, box_summary, self.remedy)))


class ImportLog:
    """Warnings grouped by `kind`, a plural phrase such as "Images without a label file".

    A `remedy` is a sentence that says how to keep the skipped data, or how to select another interpretation.
    """

    def __init__(self, kept_fields: list[str] | None = None, split: str | None = None) -> None:
        self._kept_fields, self._requested_splits = kept_fields, split.split(",") if split else []
        self.used_files = PathSet()
        """The files that were read. Any other file of the source is reported as unread."""
        self._strict = False
        self._entries: dict[str, _LogEntry] = {}

    def mark_used(self, *files: str) -> None:
        self.used_files.add(files)

    def add_note(self, message: str) -> None:
        """Record a `message` about the whole source. Duplicates are dropped."""
        self._entries.setdefault(message, _LogEntry())

    def count_warning(self, kind: str, example: str, count: int = 1, remedy: str = "") -> None:
        """Count a repair: something that is kept, although it was corrected or is unusual."""
        self._add_entry(kind, _LogEntry("repair", count, [example], remedy))

    def count_stray(
        self, kind: str, example: str, remedy: str = "", box_count: int = 0, may_hold_data: bool = False
    ) -> None:
        """Count unread content that is not part of the dataset. `--strict` refuses it if `may_hold_data`."""
        self._add_entry(kind, _LogEntry("stray", 1, [example], remedy, box_count, may_hold_data))

    def count_loss(
        self, kind: str, example: str, count: int = 1, remedy: str = "", box_count: int = 0
    ) -> None:
        """Count a sample, an annotation or a shard that is left out. With `--strict`, raise `LossError`."""
        self._add_entry(kind, _LogEntry("loss", count, [example], remedy, box_count, fails_strict=True))

    def _add_entry(self, kind: str, new: _LogEntry) -> None:
        if (entry := self._entries.setdefault(kind, new)) is not new:
            entry.count += new.count
            entry.boxes += new.boxes
            entry.fails_strict |= new.fails_strict
            if new.category == "loss":
                entry.category = "loss"
            limit = _MAX_RECORDED_EXAMPLE_COUNT if entry.category == "loss" else _MAX_EXAMPLE_COUNT + 1
            if len(entry.examples) < limit and new.examples[0] not in entry.examples:
                entry.examples += new.examples
        if self._strict and new.fails_strict:
            self.enable_strict_mode()

    def count_skip(
        self, kind: str, example: str, count: int = 1, remedy: str = "", box_count: int = 0
    ) -> None:
        """Call `count_loss`, with ", skipped" appended to `kind`."""
        self.count_loss(f"{kind}, skipped", example, count, remedy, box_count)

    def count_field_skip(self, keys: tuple[str, ...], kind: str, example: str, remedy: str) -> None:
        """Count a skipped value of the extra fields `keys`. It is a loss unless `--fields` omits them."""
        is_requested = self._kept_fields is None or any(key in self._kept_fields for key in keys)
        (self.count_loss if is_requested else self.count_stray)(f"{kind}, skipped", example, remedy=remedy)

    def get_loss_counter(self, splits: Collection[str]) -> Callable[..., None]:
        """Return `count_loss`, or `count_stray` for data whose known `splits` are not selected."""
        matches = [match_splits(name.strip(), splits) for name in self._requested_splits]
        return self.count_stray if splits and matches and not any(matches) else self.count_loss

    def enable_strict_mode(self) -> None:
        """Raise `LossError` for the losses so far, if any, and for each later one."""
        self._strict = True
        if losses := [entry.format_line(kind) for kind, entry in self._entries.items() if entry.fails_strict]:
            raise LossError(" ".join([*losses, "Fix that, or leave out --strict to go on without them."]))

    def list_skipped(self) -> list[Skipped]:
        """Return the losses so far."""
        return [
            Skipped(
                _escape(kind), entry.count, tuple(map(_escape, entry.examples)), entry.boxes, entry.remedy
            )
            for kind, entry in self._entries.items()
            if entry.category == "loss"
        ]

    def to_json(self) -> str:
        """Serialize the counts for `copy_with_counts`."""
        return json.dumps(self._entries, default=vars)

    def copy_with_counts(self, counts_json: str) -> ImportLog:
        """Return a copy whose counts are those of `counts_json`."""
        log = copy.copy(self)
        log._entries = {kind: _LogEntry(**entry) for kind, entry in json.loads(counts_json).items()}
        return log

    def format_lines(self) -> list[str]:
        return [entry.format_line(kind) for kind, entry in self._entries.items()]


def format_skipped(skipped: Skipped) -> str:
    entry = _LogEntry("loss", skipped.count, list(skipped.examples), skipped.remedy, skipped.box_count)
    return entry.format_line(skipped.reason)


def _escape(text: str) -> str:
    """Escape the surrogates of a file name that is not UTF-8, which JSON cannot hold."""
    return text.encode(errors="backslashreplace").decode()


def format_truncated_list(names: list[str], limit: int = _MAX_EXAMPLE_COUNT) -> str:
    return ", ".join(names[:limit]) + (", …" if len(names) > limit else "")
