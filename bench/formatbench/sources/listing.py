"""The result of every importer: indexed items, of which any subset can be read."""

import re
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cached_property
from types import MappingProxyType
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from formatbench.core.columns import Array, Indices, lengths_to_offsets
from formatbench.core.extra_fields import Extras
from formatbench.core.sample import NO_LABEL
from formatbench.core.schema import Form
from formatbench.errors import InputError
from formatbench.sources.baseline import Baseline
from formatbench.sources.files.paths import get_basename
from formatbench.sources.import_log import ImportLog
from formatbench.sources.options import SourceOptions

_SHARD_NUMBER = re.compile(r"(.*?)(\d+)(-of-(\d+).*)")


type ClassNames = tuple[set[str], set[str]]
"""The names of labels, and those of box classes."""
type ProbeImage = bytes | list[bytes] | Array | OSError


@dataclass(slots=True)
class Item:
    """A sample as its source stores it, before its image is validated."""

    name: str
    image: bytes | list[bytes] | Array | OSError
    """Encoded bytes, encoded frames, an array of height × width × channels, or the error from reading it."""
    label: int = NO_LABEL
    boxes: ArrayLike = ()
    classes: ArrayLike = ()
    is_normalized: bool = False
    """Whether boxes, polygons and keypoints are fractions of the image, rather than pixels."""
    annotated_size: tuple[float, float] | None = None
    """Height and width, according to the annotation."""
    extras: Mapping[str, Any] = field(default_factory=dict)
    """Values of the listing's extra fields. See `core.extra_fields`."""


class Listing(ABC):
    form: Form = "encoded"
    label_names: tuple[str, ...] = ()
    class_names: tuple[str, ...] = ()
    splits: Sequence[tuple[str, ...]]
    """For each item, the splits that it belongs to."""
    extras: Extras = MappingProxyType({})
    """The extra fields other than `split`, set by `infer_metadata`."""
    assumes_exif = False
    """Whether the layout's annotations are known to refer to the image after EXIF rotation."""
    has_sizes = True
    """Whether any item may have an annotated size."""
    box_count = 0
    """How many boxes the layout's files hold, where that is known before the items are read."""
    read_sibling_names: Callable[[], ClassNames] = staticmethod(lambda: (set(), set()))
    """Returns `scan_class_names` of the other splits, if the source is one split's directory or files."""
    iter_sibling_images: Callable[[], Iterable[ProbeImage]] = staticmethod(tuple)
    """Yields `iter_probe_images` of those splits."""

    def __len__(self) -> int:
        return len(self.splits)

    @property
    def annotated_count(self) -> int:
        """The number of items that the layout's annotation files describe."""
        return len(self)

    @cached_property
    def notes(self) -> list[str]:
        """The list that becomes the dataset's `notes`."""
        return []

    def scan_class_names(self) -> ClassNames:
        """Return the names, in all items, from which class numbers are derived."""
        return set(), set()

    def infer_metadata(self, indices: Indices, log: ImportLog) -> None:  # noqa: B027
        """Infer what requires a scan of the items at `indices`, such as their classes and fields."""

    def get_baseline(self, indices: Indices) -> Baseline | None:
        """Return the usual reader of the items at `indices`, if known."""
        return None

    def iter_probe_items(self, selected_indices: Indices, extra_indices: Indices) -> Iterator[Item]:
        """Yield the items at `selected_indices`, and at `extra_indices` if those need no `infer_metadata`."""
        return self.iter_items(selected_indices)

    def iter_other_images(self, indices: Indices) -> Iterator[ProbeImage]:
        """Yield the images that are not at `indices`, including those of sibling splits."""
        yield from self.iter_probe_images(np.delete(np.arange(len(self), dtype=np.int64), indices))
        yield from self.iter_sibling_images()

    def iter_probe_images(self, indices: Indices) -> Iterator[ProbeImage]:
        """Yield the images at `indices`, selected or not. Repeats of a uint8 array's shape may be omitted."""
        return (item.image for item in self.iter_items(indices))

    @abstractmethod
    def iter_items(self, indices: Indices) -> Iterator[Item]:
        """Yield the items at the ascending `indices`."""


def to_xyxy(boxes: ArrayLike, box_format: str) -> Array:
    """Convert `boxes` from `box_format` to xmin, ymin, xmax, ymax."""
    values = np.asarray(boxes, np.float64).reshape(-1, 4)
    first, second = values[:, :2], values[:, 2:]
    if box_format == "xywh":
        return np.hstack([first, first + second])
    if box_format == "cxcywh":
        return np.hstack([first - second / 2, first + second / 2])
    return values[:, [1, 0, 3, 2]] if box_format == "yxyx" else values


def are_boxes_normalized(
    boxes: Array, options: SourceOptions, log: ImportLog, expected: bool = False
) -> bool:
    """Return whether `boxes` run from 0 to 1. No dataset in pixels has most boxes within the first pixel."""
    if options.box_units or not len(boxes):
        return options.box_units == "fractions"
    is_normalized = bool(np.median(boxes.max(axis=1)) <= 1.5 and (expected or (boxes % 1).any()))
    if is_normalized != expected:
        unit = "fractions of the image" if is_normalized else "pixels"
        log.add_note(f"From their values, the boxes are read as {unit}; --box-units overrides that.")
    return is_normalized


def make_box_format_error(error_context: str) -> InputError:
    remedy = "Pass --box-format xyxy, xywh, cxcywh or yxyx."
    return InputError(f"{error_context} does not say what a box's numbers mean. {remedy}")


def group_by_part(indices: Indices, counts: Sequence[int]) -> Iterator[tuple[int, Indices]]:
    """Split ascending `indices` among parts of `counts` rows. Yield `(part index, local indices)` pairs."""
    starts = lengths_to_offsets(counts)
    for part, part_indices in enumerate(np.split(indices, np.searchsorted(indices, starts[1:-1]))):
        if len(part_indices):
            yield part, part_indices - starts[part]


def report_missing_shards(files: Iterable[str], log: ImportLog, name_pattern: str = "*") -> None:
    """Log missing shards. A name such as `train-00002-of-00016` implies 16 files.

    A series is not checked if the glob `name_pattern` selects only a part of it.
    """
    numbered = (match for file in files if (match := _SHARD_NUMBER.fullmatch(file)))
    widths = defaultdict(list)
    for match in numbered:
        widths[match[1], match[3], int(match[4])].append(len(match[2]))
    for (prefix, suffix, expected_count), series_widths in widths.items():
        actual_count, width = len(series_widths), min(series_widths)
        # A series starts at 0 or at 1.
        names = (f"{prefix}{index:0{width}}{suffix}" for index in (0, 1, expected_count - 1))
        is_requested = all(fnmatchcase(get_basename(name), name_pattern) for name in names)
        if actual_count < expected_count and is_requested:
            example, remedy = f"{prefix}*{suffix}", "Copy or download them again."
            log.count_loss("Shards that are missing or empty", example, expected_count - actual_count, remedy)
