"""Read one record's image, label and boxes, given the roles of its keys."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from formatbench.core.columns import Array
from formatbench.errors import InputError
from formatbench.sources.arrays import pixels
from formatbench.sources.column_roles import is_standard_label
from formatbench.sources.import_log import ImportLog
from formatbench.sources.options import SourceOptions
from formatbench.sources.tfrecord.keys import ImageKey, KeyRoles, Record


class ClassValues(NamedTuple):
    """A record's classes: numbers, names, both or neither."""

    numbers: list[int]
    texts: list[str]

    @property
    def size(self) -> int:
        return max(len(self.numbers), len(self.texts))


def read_image(
    record: Record, image: ImageKey, keys: KeyRoles, context: str, options: SourceOptions, log: ImportLog
) -> bytes | list[bytes] | Array:
    values = record.get(image.key, ())
    if image.is_encoded:
        if not all(isinstance(value, bytes) for value in values) or (len(values) > 1 and not image.is_clip):
            raise InputError(
                f"{context}: {image.key!r} is not one encoded image, as it is in the first records."
            )
        return list(values) if image.is_clip else values[0] if values else b""
    if not values:
        raise InputError(f"{context} has no {image.key!r}, though the first records have.")
    flat = _decode_raw(values[0], context, options) if isinstance(values[0], bytes) else np.array(values[:])
    shape = options.shape or _get_declared_shape(record, keys, flat.size)
    shape = shape or pixels.infer_row_shape(flat.size, f"{context}, {image.key!r},", log)
    if math.prod(shape) != flat.size:
        raise InputError(
            f"{context}: {image.key!r} holds {flat.size:,} {flat.dtype.name} values, which do not make "
            f"{pixels.format_shape(shape)}. Give their type with --dtype, or their shape with --shape."
        )
    pixels.check_shape(shape, context)
    return pixels.to_channels_last((flat.astype(np.float32) if flat.dtype == float else flat).reshape(shape))


def get_declared_size(record: Record, keys: KeyRoles) -> tuple[int, int] | None:
    height, width = (_get_integer(record, key) for key in keys.size[:2])
    return None if height is None or width is None else (height, width)


def read_boxes(record: Record, keys: KeyRoles, context: str) -> Array:
    """Return the boxes of `record` in their stored format, without padding."""
    columns = [record[key] for key in keys.box]
    count = _get_integer(record, keys.count)
    if not columns or count == 0:
        return np.empty((0, 4))
    if isinstance(columns[0][0], bytes):
        if len(columns) > 1 or count is None or len(columns[0][0]) != 16 * count:
            raise InputError(f"{context}: {keys.box[0]!r} holds bytes, whose type of number cannot be known.")
        columns = [np.frombuffer(columns[0][0], "<f4").tolist()]
    lengths = {len(column) for column in columns}
    if len(lengths) > 1 or (len(columns) == 1 and lengths.pop() % 4):
        raise InputError(f"{context}: {', '.join(keys.box)} do not give four numbers for each box.")
    return np.array([column[:] for column in columns], np.float64).T.reshape(-1, 4)[:count]


def read_classes(
    record: Record, keys: KeyRoles, box_count: int, context: str
) -> tuple[ClassValues, ClassValues]:
    """Return the image's label and the classes of its boxes."""
    labels, classes = keys.labels, keys.classes
    if box_count and not classes and all(len(record[key]) == box_count for key in labels):
        labels, classes = (), labels
    elif not keys.box and not keys.count and not labels:
        labels, classes = classes, ()
    label, box_classes = (_read_class_values(record, group, context) for group in (labels, classes))
    # A list of classes has no duplicates, so this is a multi-hot vector.
    if set(label.numbers) <= {0, 1} and (len(label.numbers) > 2 or sorted(label.numbers) == [0, 1]):
        label = ClassValues([index for index, number in enumerate(label.numbers) if number], label.texts)
    if keys.count or not box_count:
        box_classes = ClassValues(box_classes.numbers[:box_count], box_classes.texts[:box_count])
    if any(values and len(values) != box_count for values in box_classes):
        raise InputError(f"{context} has {box_count} boxes, but not as many classes in {', '.join(classes)}.")
    return label, box_classes


def _read_class_values(record: Record, keys: Sequence[str], context: str) -> ClassValues:
    texts = [key for key in keys if isinstance(record[key][0], bytes)]
    numbers = [key for key in keys if key not in texts]
    for candidates in (numbers, texts):
        if candidates and is_standard_label(candidates[0]):
            del candidates[1:]
        if len(candidates) > 1:
            raise InputError(
                f"{context} has classes under {' and '.join(candidates)}. Choose with --label-key."
            )
    return ClassValues(
        [int(value) for key in numbers for value in record[key]],
        [value.decode(errors="replace") for key in texts for value in record[key]],
    )


def _get_integer(record: Record, key: str | None) -> int | None:
    values: Sequence[Any] = record.get(key or "", ())
    return values[0] if len(values) == 1 and isinstance(values[0], int) else None


def _decode_raw(data: bytes, context: str, options: SourceOptions) -> Array:
    dtype = pixels.parse_raw_dtype(options)
    if len(data) % dtype.itemsize:
        raise InputError(f"{context}: {len(data):,} bytes are not a whole number of {dtype.name} values.")
    return np.frombuffer(data, dtype)


def is_plausible_float32(data: bytes) -> bool:
    """Return whether `data` decodes to plausible float32 values, which 8-bit pixels almost never do."""
    with np.errstate(invalid="ignore"):
        magnitudes = np.abs(np.frombuffer(data, "<f4", len(data) // 4))
        magnitudes = magnitudes[magnitudes != 0]
        return len(np.unique(magnitudes)) > 1 and bool(((magnitudes > 1e-6) & (magnitudes < 1e4)).all())


def _get_declared_shape(record: Record, keys: KeyRoles, value_count: int) -> tuple[int, ...] | None:
    declared_shape = tuple(record.get(keys.shape or "", ()))
    if len(declared_shape) in (2, 3) and all(isinstance(side, int) for side in declared_shape):
        return declared_shape
    if (size := get_declared_size(record, keys)) is None:
        return None
    return *size, _get_integer(record, keys.size[2]) or (3 if value_count == 3 * math.prod(size) else 1)
