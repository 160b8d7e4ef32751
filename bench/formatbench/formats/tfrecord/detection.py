"""The keys that TensorFlow's Object Detection API reads: boxes from 0 to 1, and classes from 1.

The API's keys for areas, keypoints and instance masks cannot hold those fields exactly. So they are written
for the API alone, and each field is also under its own name, from where it is read back.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from formatbench.collation.python_values import get_field_values
from formatbench.core.batch import Batch
from formatbench.core.columns import Array, Column, Indices, Ragged, get_column_arrays
from formatbench.core.schema import Field, Schema
from formatbench.errors import DamagedError, UnsupportedError
from formatbench.formats.tfrecord.layout import Layout, create_default_part
from formatbench.formats.tfrecord.parts import (
    ITEM_HEADER_BYTES,
    BytesPart,
    Key,
    Part,
    SizePart,
    WriteOnlyPart,
    get_shared_counts,
)
from formatbench.images import codec, masks
from formatbench.images.file_suffix import SIGNATURE_BYTES, detect_image_suffix
from formatbench.tfrecord.encoding import get_uniform_offsets
from formatbench.tfrecord.inspection.wire import MAX_VARINT_BYTES
from formatbench.tfrecord.lists import FeatureColumn

# A coordinate is rounded to float32 twice, by at most 2**-24 each time.
TOLERANCE = 1.2e-7

_CORNER_KEYS = [f"image/object/bbox/{corner}" for corner in ("xmin", "ymin", "xmax", "ymax")]
_CLASS_KEY = "image/object/class/label"
_MAX_DIGITS = 20
_TENSORFLOW_CODECS = ("jpg", "png", "gif", "bmp", "webp")
_FLAGS = {"crowd": "is_crowd", "difficult": "difficult", "truncated": "truncated", "group_of": "group_of"}
INSTANCE_MASKS = "image/object/mask"
_INSTANCE_FIELDS = (("polygons", "polygons"), ("rle", "rle"))
# An upper estimate of the size of one object's PNG mask.
_INSTANCE_MASK_BYTES = 8192


def build_detection_layout(schema: Schema) -> Layout:
    if schema.clips:
        raise UnsupportedError("keys=object-detection holds one image a record, so no clips; leave it out")
    parts: dict[str, list[Part]] = {
        "id": [create_default_part(schema["id"], "image/id"), _ImageMetadata(schema)],
        "name": [BytesPart(schema["name"], "image/filename")],
        "image": [BytesPart(schema["image"], "image/encoded")],
        "size": [SizePart(schema["size"], "image/height", "image/width", "image/channels")],
        "label": [create_default_part(schema["label"], "image/class/label")],
        "boxes": [_Objects(schema.class_names)],
        "classes": [],
    }
    for field in schema.fields:
        is_numeric = field.meaning.per == "box" and field.meaning.content_type == "numbers"
        if field.name in _FLAGS and is_numeric and np.can_cast(field.dtype, np.int64):
            parts[field.name] = [create_default_part(field, f"image/object/{_FLAGS[field.name]}")]
        elif (field.name, field.role) == ("mask", "mask"):
            parts["mask"] = [BytesPart(field, "image/segmentation/class/encoded"), _MaskFormat()]
        elif (field.name, field.role) == ("area", "area"):
            parts["classes"].append(_Areas())
        elif (field.name, field.role) == ("keypoints", "points"):
            parts["classes"].append(_Keypoints(field))
    if instance_fields := [field for field in schema.fields if (field.name, field.role) in _INSTANCE_FIELDS]:
        parts["classes"].append(_InstanceMasks(instance_fields))
    return Layout(schema, parts)


def encode_label_map(class_names: Sequence[str]) -> bytes:
    """Return the API's label map, in protobuf's text format."""
    names = enumerate(map(_escape_text, class_names), 1)
    return "".join(f'item {{\n  id: {n}\n  name: "{name}"\n}}\n' for n, name in names).encode()


class _ImageMetadata(WriteOnlyPart):
    write_only_keys = ("image/format", "image/source_id")

    def __init__(self, schema: Schema) -> None:
        self._ids = schema["source_id" if "source_id" in schema.extras else "id"]
        self._schema = schema

    def encode(self, batch: Batch) -> dict[str, FeatureColumn]:
        suffixes = [detect_image_suffix(image[:SIGNATURE_BYTES].tobytes()) or "" for image in batch["image"]]
        _check_decodable(batch, suffixes, self._schema)
        rows, ids = get_uniform_offsets(len(batch)), get_field_values(batch, self._ids, "encoded")
        formats = ["jpeg" if suffix == "jpg" else suffix for suffix in suffixes]
        source_ids = ["" if source_id is None else str(source_id) for source_id in ids]
        columns = _to_text_lists(formats, rows), _to_text_lists(source_ids, rows)
        return dict(zip(self.write_only_keys, columns, strict=True))

    def compute_max_bytes(self, schema: Schema) -> int:
        return schema.samples * _MAX_DIGITS + self._ids.total


def _check_decodable(batch: Batch, suffixes: list[str], schema: Schema) -> None:
    """Raise `UnsupportedError` if TensorFlow would decode an image inconsistently with its size and boxes."""
    for row, (data, suffix) in enumerate(zip(batch["image"], suffixes, strict=True)):
        if suffix and suffix not in _TENSORFLOW_CODECS:
            cause = f"cannot decode {suffix.upper()}"
        elif suffix and codec.is_exif_rotated(
            data, tuple(batch["size"][row, :2].tolist()), schema.apply_exif
        ):
            cause = "ignores the EXIF orientation tag"
        elif suffix and codec.is_rescaled(data, schema.pixel_ranges):
            cause = "ignores the dataset's range of pixel values"
        else:
            continue
        raise UnsupportedError(
            f"keys=object-detection cannot hold {batch['name'].to_text()[row]}, since TensorFlow {cause}; "
            f"add codec={'jpeg' if suffix == 'jpg' else 'png'} to re-encode the images"
        )


class _MaskFormat(WriteOnlyPart):
    write_only_keys = ("image/segmentation/class/format",)

    def encode(self, batch: Batch) -> dict[str, FeatureColumn]:
        offsets = get_uniform_offsets(len(batch))
        return {self.write_only_keys[0]: _to_text_lists(["png"] * len(batch), offsets)}


class _Areas(WriteOnlyPart):
    write_only_keys = ("image/object/area",)

    def encode(self, batch: Batch) -> dict[str, FeatureColumn]:
        areas = batch["area"]
        return {self.write_only_keys[0]: _to_numeric_lists(areas.values.astype(np.float32), areas.offsets)}

    def compute_max_bytes(self, schema: Schema) -> int:
        return 4 * schema["area"].total


class _Keypoints(WriteOnlyPart):
    def __init__(self, field: Field) -> None:
        self._count, self._names = field.shape[0], field.meaning.names
        kinds = ("x", "y", "visibility", "num", "text")[: 5 if len(self._names) == self._count else 4]
        self.write_only_keys = tuple(f"image/object/keypoint/{kind}" for kind in kinds)

    def encode(self, batch: Batch) -> dict[str, FeatureColumn]:
        column = batch["keypoints"]
        points, offsets = column.values, column.offsets * self._count
        scales = _get_box_scales(batch["size"], column.lengths)[:, np.newaxis]
        x, y = ((points[..., axis] / scales[..., axis]).astype(np.float32) for axis in (0, 1))
        visibility = points[..., 2].astype(np.int64)
        lists = [
            *(_to_numeric_lists(values, offsets) for values in (x, y, visibility)),
            _to_numeric_lists(np.count_nonzero(visibility, axis=1).astype(np.int64), column.offsets),
            _to_text_lists(self._names * len(points), offsets),
        ]
        return dict(zip(self.write_only_keys, lists, strict=False))

    def compute_max_bytes(self, schema: Schema) -> int:
        names = sum(ITEM_HEADER_BYTES + len(_encode_utf8(name)) for name in self._names)
        return schema["keypoints"].total * (self._count * (8 + MAX_VARINT_BYTES) + MAX_VARINT_BYTES + names)


class _InstanceMasks(WriteOnlyPart):
    """A PNG of zeros and ones for each box, drawn from its polygons or its RLE."""

    write_only_keys = (INSTANCE_MASKS,)

    def __init__(self, fields: Sequence[Field]) -> None:
        self._fields = fields

    def encode(self, batch: Batch) -> dict[str, FeatureColumn]:
        shapes = {field.name: get_field_values(batch, field, "encoded") for field in self._fields}
        pngs = []
        for row, (height, width, _) in enumerate(batch["size"].tolist()):
            for box in range(len(batch["boxes"][row])):
                outline = {name: values[row][box] for name, values in shapes.items()}
                mask = masks.rasterize_instance((height, width), **outline)
                pngs.append(masks.encode_mask(mask.view(np.uint8)))
        files, offsets = Ragged.from_bytes(pngs), np.ascontiguousarray(batch["boxes"].offsets)
        return {INSTANCE_MASKS: FeatureColumn(files.values, files.offsets, offsets)}

    def compute_max_bytes(self, schema: Schema) -> int:
        return schema["boxes"].total * _INSTANCE_MASK_BYTES


class _Objects(Part):
    write_only_keys = ("image/object/class/text",)

    def __init__(self, class_names: Sequence[str]) -> None:
        self._names = class_names
        self.keys = dict.fromkeys(_CORNER_KEYS, Key("float32", None)) | {_CLASS_KEY: Key("int64", None)}

    def encode(self, batch: Batch) -> dict[str, FeatureColumn]:
        counts = get_shared_counts(batch, ["boxes", "classes"])
        offsets, classes = np.ascontiguousarray(batch["boxes"].offsets), batch["classes"].values
        corners = (batch["boxes"].values / _get_box_scales(batch["size"], counts)).astype(np.float32)
        names = [self._names[n] if 0 <= n < len(self._names) else str(n) for n in classes.tolist()]
        lists = {key: _to_numeric_lists(corners[:, axis], offsets) for axis, key in enumerate(_CORNER_KEYS)}
        lists[_CLASS_KEY] = FeatureColumn(classes + 1, None, offsets)
        return lists | {self.write_only_keys[0]: _to_text_lists(names, offsets)}

    def decode(self, features: Mapping[str, FeatureColumn], columns: dict[str, Column]) -> None:
        classes = features[_CLASS_KEY]
        if any(np.count_nonzero(features[key].offsets != classes.offsets) for key in _CORNER_KEYS):
            raise DamagedError("the lists under 'image/object' differ in length")
        corners = np.stack([features[key].values for key in _CORNER_KEYS], axis=1)
        boxes = corners * _get_box_scales(get_column_arrays(columns["size"])[0], classes.counts)
        columns["boxes"] = Ragged(boxes.astype(np.float32), classes.offsets)
        columns["classes"] = Ragged(classes.values - 1, classes.offsets)

    def compute_max_bytes(self, schema: Schema) -> int:
        max_name_bytes = max([_MAX_DIGITS, *(len(_encode_utf8(name)) for name in self._names)])
        return schema["boxes"].total * (16 + MAX_VARINT_BYTES + ITEM_HEADER_BYTES + max_name_bytes)


def _get_box_scales(sizes: Array, counts: Indices) -> Array:
    return sizes[:, [1, 0, 1, 0]].clip(1).astype(np.float64).repeat(counts, axis=0)


def _to_numeric_lists(values: Array, offsets: Indices) -> FeatureColumn:
    return FeatureColumn(np.ascontiguousarray(values).reshape(-1), None, np.ascontiguousarray(offsets))


def _to_text_lists(texts: Sequence[str], offsets: Indices) -> FeatureColumn:
    joined = Ragged.from_text(texts)
    return FeatureColumn(joined.values, joined.offsets, offsets)


def _encode_utf8(name: str) -> bytes:
    return name.encode("utf-8", "surrogateescape")


def _escape_text(name: str) -> str:
    return "".join(chr(b) if 32 <= b < 127 and b not in b'"\\' else f"\\{b:03o}" for b in _encode_utf8(name))
