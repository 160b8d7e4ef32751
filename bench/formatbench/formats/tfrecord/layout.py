"""The keys of a record. By default those of the detection variant of TensorFlow's MNIST tutorial."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Literal

import numpy as np

from formatbench.core.batch import Batch
from formatbench.core.columns import Column
from formatbench.core.schema import Field, Schema
from formatbench.errors import DamagedError, UnsupportedError
from formatbench.formats.tfrecord.parts import (
    BytesPart,
    CountPart,
    FrameListPart,
    ListPart,
    PaddedPart,
    Part,
    SizePart,
)
from formatbench.tfrecord.encoding import get_uniform_offsets
from formatbench.tfrecord.features import DType
from formatbench.tfrecord.lists import FeatureColumn

type Boxes = Literal["list", "padded", "bytes"]
type Pixels = Literal["bytes", "int64", "float"]

# Bounds on the five tags and lengths around a feature with one number, and on a record's framing and index.
_FEATURE_BYTES = 40
_RECORD_BYTES = 32


class Layout:
    """Converts between batches and feature lists. `parts` is keyed by field, in decoding order."""

    def __init__(self, schema: Schema, parts: Mapping[str, list[Part]]) -> None:
        self._fields = [field.name for field in schema.fields]
        reserved_keys = set(_list_keys(part for group in parts.values() for part in group))
        extra_fields = [field for field in schema.fields if field.name not in parts]
        extra_parts = {f.name: [create_default_part(f, _get_key(f, reserved_keys))] for f in extra_fields}
        self.parts = {**parts, **extra_parts}
        self._all_parts = [part for group in self.parts.values() for part in group]
        self._decoded_parts = [part for part in self._all_parts if part.keys]
        self.keys = {name: key for part in self._all_parts for name, key in part.keys.items()}
        image_key, (dtype, count, _) = next(iter(parts["image"][0].keys.items()))
        self.image_key = image_key if (dtype, count) == ("bytes", 1) else None
        """The key of the image, if that is one bytes value."""
        self._written_keys = Counter(_list_keys(self._all_parts))
        if len(self._written_keys) < self._written_keys.total():
            duplicate = self._written_keys.most_common(1)[0][0]
            raise UnsupportedError(f"the field '{duplicate}' has the name of one of the record's own keys")

    def encode(self, batch: Batch) -> dict[str, FeatureColumn]:
        return {key: lists for part in self._all_parts for key, lists in part.encode(batch).items()}

    def decode(self, features: Mapping[str, FeatureColumn]) -> Batch:
        """Return the batch of one or more records. The caller adds the location to any `DamagedError`."""
        for name, (_, count, item_bytes) in self.keys.items():
            lists = features[name]
            if lists.absent is not None:
                raise DamagedError(f"the key '{name}' is missing")
            if count is not None and lists.uniform_count != count:
                raise DamagedError(f"'{name}' does not hold {count:,} value{'' if count == 1 else 's'}")
            if item_bytes is not None and lists.items is not None:
                uniform_offsets = get_uniform_offsets(len(lists.items) - 1, item_bytes)
                if lists.items.tobytes() != uniform_offsets.tobytes():
                    raise DamagedError(f"'{name}' is not {item_bytes:,} bytes long")
        columns: dict[str, Column] = {}
        for part in self._decoded_parts:
            part.decode(features, columns)
        return Batch({name: columns[name] for name in self._fields})

    def compute_max_bytes(self, schema: Schema) -> int:
        key_bytes = sum(_FEATURE_BYTES + len(name.encode()) for name in self._written_keys)
        value_bytes = sum(part.compute_max_bytes(schema) for part in self._all_parts)
        return (_RECORD_BYTES + key_bytes) * schema.samples + value_bytes


def _list_keys(parts: Iterable[Part]) -> list[str]:
    return [key for part in parts for key in (*part.keys, *part.write_only_keys)]


def _get_key(field: Field, reserved_keys: set[str]) -> str:
    """Return the key of `field`, prefixed if its name is one of `reserved_keys`, such as `width`."""
    return f"field/{field.name}" if field.declared and field.name in reserved_keys else field.name


def build_tutorial_layout(schema: Schema, boxes: Boxes, pixels: Pixels) -> Layout:
    parts: dict[str, list[Part]] = {
        "image": _create_image_parts(schema["image"], pixels),
        "size": [SizePart(schema["size"], "height", "width", "depth")],
    }
    corners, classes = schema["boxes"], schema["classes"]
    if boxes == "padded":
        padded = PaddedPart({"bboxes": (corners, "float32"), "labels": (classes, "int64")}, "objects_number")
        return Layout(schema, parts | {"boxes": [padded], "classes": []})
    part = BytesPart if boxes == "bytes" else create_default_part
    parts["boxes"] = [part(corners, "bboxes"), CountPart("boxes", "objects_number")]
    parts["classes"] = [part(classes, "labels")]
    return Layout(schema, parts)


def create_default_part(field: Field, key: str) -> Part:
    """Store integers and float32 as lists; text, masks and anything that a list would round, as bytes."""
    if field.kind != "nested" and field.meaning.content_type == "numbers":
        if field.dtype == "float32":
            return ListPart(field, key, "float32")
        if np.dtype(field.dtype).kind in "biu":
            return ListPart(field, key, "int64")
    return BytesPart(field, key)


def _create_image_parts(field: Field, pixels: Pixels) -> list[Part]:
    dtype: DType = "int64" if pixels == "int64" else "float32"
    if field.kind != "nested":
        return [BytesPart(field, "image_raw") if pixels == "bytes" else ListPart(field, "image_raw", dtype)]
    if pixels == "bytes":
        return [BytesPart(field, "frames"), CountPart("image", "numframes")]
    return [FrameListPart(field, "frames", dtype, "numframes")]
