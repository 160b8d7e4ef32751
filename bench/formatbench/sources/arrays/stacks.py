"""The listing of every layout that keeps images as the rows of arrays."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from formatbench.core.columns import Array, Indices, Ragged
from formatbench.core.extra_fields import get_standard_spec
from formatbench.core.sample import NO_LABEL, STREAM_BYTES
from formatbench.errors import InputError
from formatbench.sources.arrays.pixels import to_channels_last
from formatbench.sources.class_numbering import assign_name_numbers
from formatbench.sources.field_inference import FieldInferrer
from formatbench.sources.import_log import ImportLog
from formatbench.sources.listing import ClassNames, Item, Listing, group_by_part

# ImageNet-21k has 14 million. An array can claim any length without taking any disk.
MAX_SAMPLES = 20_000_000
# If a smaller fraction of a block is requested, reading row by row is faster than reading the block.
_MIN_BLOCK_READ_DENSITY = 1 / 8

Opener = Callable[[], AbstractContextManager[Any]]
"""Opens an array-like object that reads only the slices taken from it."""


@dataclass
class ImageStack:
    name: str
    open: Opener
    count: int
    shape: tuple[int, ...] | None
    """The stored shape of one image, or None for encoded bytes."""
    splits: tuple[str, ...] = ()
    is_single_image: bool = False
    """Whether the whole array is one image."""
    labels: Array | None = None
    boxes: Ragged | None = None
    classes: Ragged | None = None
    is_normalized: bool = False
    extras: dict[str, Opener] = field(default_factory=dict)
    """Extra fields, each with a row per image. If `is_single_image`, the whole array is that row."""


class ArrayListing(Listing):
    has_class_directories = False
    """Whether text labels are directory names, which are numbered as torchvision numbers them."""

    def __init__(self, stacks: Sequence[ImageStack]) -> None:
        check_sample_count(sum(stack.count for stack in stacks), stacks[0].name)
        if len({stack.shape is None for stack in stacks}) > 1:
            raise InputError(f"{stacks[0].name} mixes raw and encoded images. Choose with --image-key.")
        self._stacks = stacks
        self.form = "encoded" if stacks[0].shape is None else "pixels"
        self.splits = [splits for stack in stacks for splits in [stack.splits] * stack.count]
        self._label_numbers: dict[str, int] = {}

    def scan_class_names(self) -> ClassNames:
        columns = (stack.labels for stack in self._stacks if stack.labels is not None)
        return {name for labels in columns if labels.dtype.kind == "U" for name in labels.tolist()}, set()

    def infer_metadata(self, indices: Indices, log: ImportLog) -> None:
        if names := self.scan_class_names()[0]:
            names |= self.read_sibling_names()[0]
            self.label_names = tuple((sorted if self.has_class_directories else assign_name_numbers)(names))
            self._label_numbers = {name: number for number, name in enumerate(self.label_names)}
        fields = FieldInferrer()
        fields.declared_specs["labels"] = get_standard_spec("labels", names=self.label_names)
        for part, rows in group_by_part(indices, [stack.count for stack in self._stacks]):
            stack = self._stacks[part]
            for extras in _iter_extras(stack, rows if stack.extras else rows[:1]):
                fields.add_sample(extras)
        self.extras = fields.infer_specs()

    def iter_probe_images(self, indices: Indices) -> Iterator[bytes | Array]:
        for part, rows in group_by_part(indices, [stack.count for stack in self._stacks]):
            for data in _read_rows(stack := self._stacks[part], rows):
                yield (image := _to_image(stack, data))
                if isinstance(image, np.ndarray) and image.dtype == np.uint8:
                    break

    def iter_items(self, indices: Indices) -> Iterator[Item]:
        for part, rows in group_by_part(indices, [stack.count for stack in self._stacks]):
            stack = self._stacks[part]
            images, all_extras = _read_rows(stack, rows), _iter_extras(stack, rows)
            for row, data, extras in zip(rows.tolist(), images, all_extras, strict=True):
                name = stack.name if stack.is_single_image else f"{stack.name}:{row}"
                item = Item(name, _to_image(stack, data), extras=extras)
                label = NO_LABEL if stack.labels is None else stack.labels[row]
                item.label = int(
                    self._label_numbers.get(label, NO_LABEL) if isinstance(label, str) else label
                )
                if stack.boxes is not None and stack.classes is not None:
                    item.boxes, item.classes = stack.boxes[row], stack.classes[row]
                    item.is_normalized = stack.is_normalized
                yield item


def check_sample_count(count: int, name: str) -> None:
    if count > MAX_SAMPLES:
        raise InputError(f"{name} has {count:,} samples. The limit is {MAX_SAMPLES:,}: name a part of it.")


def _to_image(stack: ImageStack, row: Any) -> bytes | Array:
    return bytes(row) if stack.shape is None else to_channels_last(row.reshape(stack.shape))


def _iter_extras(stack: ImageStack, rows: Indices) -> Iterator[dict[str, Any]]:
    columns = {}
    for key, opener in stack.extras.items():
        with opener() as array:
            # Variable-length rows are read in short blocks, as encoded images are.
            shape = None if array.dtype.kind in "OV" else (*array.shape[1:], array.dtype.itemsize)
        columns[key] = _read_rows(replace(stack, open=opener, shape=shape), rows)
    for _ in rows:
        yield {key: _to_field_value(key, next(column)) for key, column in columns.items()}


def _to_field_value(key: str, value: Any) -> Any:
    """Convert `value`, one row of an array, to a value of the field `key`."""
    value = value[()] if isinstance(value, np.ndarray) else value
    if key == "labels":
        return np.flatnonzero(value)
    if isinstance(value, bytes | np.void) or (key == "mask" and value.ndim == 1):
        is_binary = key == "mask" or isinstance(value, np.void)
        return bytes(value) if is_binary else value.decode(errors="surrogateescape")
    if isinstance(value, np.ndarray) and value.dtype.kind in "OSU":
        return [_to_field_value(key, item) for item in value]
    if key == "mask" and value.ndim == 3:
        return value[0] if value.shape[0] == 1 else value[..., 0]
    return str(value) if isinstance(value, str) else value


def _read_rows(stack: ImageStack, rows: Indices) -> Iterator[Any]:
    # A row of encoded bytes has no known size, so its blocks are kept short.
    block_row_count = max(1, STREAM_BYTES // math.prod(stack.shape)) if stack.shape else 16
    for group in np.split(rows, np.flatnonzero(np.diff(rows // block_row_count)) + 1):
        first, last = int(group[0]), int(group[-1])
        # Reopen for each block, since an open memory map would eventually keep the whole file resident.
        with stack.open() as array:
            if stack.is_single_image:
                values = [np.array(array[()])]
            elif len(group) >= _MIN_BLOCK_READ_DENSITY * (last - first):
                values = list(np.asarray(array[first : last + 1])[group - first])
            else:
                values = [np.asarray(array[row : row + 1]).copy()[0] for row in group.tolist()]
        yield from values
