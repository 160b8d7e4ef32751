"""Small seeded datasets of every shape that a format may be given."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from formatbench.collation.batch_builder import build_extra_column
from formatbench.core.batch import Batch
from formatbench.core.columns import Array, Column, Indices, Nested, Ragged, lengths_to_offsets
from formatbench.core.extra_fields import STANDARD_FIELDS, Extras, create_keypoint_spec, to_column_name
from formatbench.core.field_roles import FieldSpec
from formatbench.core.sample import Sample
from formatbench.core.schema import Form, Schema, TensorSettings
from formatbench.core.schema_builder import SchemaBuilder
from formatbench.formats.base import Format, Reader, SliceReader
from formatbench.images import codec
from formatbench.images.masks import encode_rle
from formatbench.storage.location import Location

type Layout = Literal["one size", "varying sizes", "clips"]
type Variant = Literal["", "blank", "trailing NULs", "extra fields", "every role"]

SHAPES: tuple[tuple[Form, Layout], ...] = (
    ("encoded", "varying sizes"),
    ("encoded", "clips"),
    ("pixels", "one size"),
    ("pixels", "varying sizes"),
    ("pixels", "clips"),
    ("tensor", "one size"),
    ("tensor", "clips"),
)
ROLE_SHAPES = (*SHAPES[:2], SHAPES[3], SHAPES[5])
_NAME_TEMPLATES = ("sample {}.jpg", "", "画像/{}", 'it\'s "{}"\n')
_WRITE_BATCH_SIZE = 7

ALL_ROLE_FIELDS: Extras = {
    **STANDARD_FIELDS,
    "keypoints": create_keypoint_spec(3, ("nose", "left_eye", "right_eye")),
    "instances": FieldSpec("mask", dtype="uint16"),
    "pose": FieldSpec("text", "box"),
    "details": FieldSpec("json"),
    "sound": FieldSpec("blob"),
    "embedding": FieldSpec("number", dtype="float32", shape=(300,)),
    "width": FieldSpec("number", "optional", "float64"),
    "Prix / kg (€)": FieldSpec("number", dtype="float64"),
}


@dataclass(frozen=True)
class ConformanceDataset:
    title: str
    all_samples: Batch
    schema: Schema

    def iter_batches(self) -> Iterator[Batch]:
        sample_count = self.schema.samples
        for start in range(0, sample_count, _WRITE_BATCH_SIZE):
            yield self.all_samples.slice(start, min(start + _WRITE_BATCH_SIZE, sample_count))


def make_dataset(
    form: Form, layout: Layout, samples: int, variant: Variant = "", extras: Extras | None = None
) -> ConformanceDataset:
    """Make a dataset with the extra fields `extras`. Its random seed is derived from the arguments."""
    title = ", ".join(filter(None, (form, layout, f"{samples} sample{'' if samples == 1 else 's'}", variant)))
    rng, count, is_blank = np.random.default_rng(list(title.encode())), max(samples, 1), variant == "blank"
    size = np.column_stack([rng.integers(1, 40, (count, 2)), np.full(count, rng.choice((1, 3)))])
    if layout == "one size" or form == "tensor":
        size[:] = size[0]
    frame_counts = rng.integers(1, 4, count) if layout == "clips" else np.ones(count, np.int64)
    shapes = size.repeat(frame_counts, 0)
    images = [rng.integers(0, 1 if is_blank else 256, shape, np.uint8) for shape in shapes]
    nul_count = 3 * (variant == "trailing NULs")
    box_offsets = lengths_to_offsets(rng.integers(0, 1 if is_blank else 6, count))
    corners = np.sort(rng.uniform(0, 40, (box_offsets[-1], 2, 2)), axis=1).reshape(-1, 4).astype(np.float32)
    names = [
        "" if is_blank else _NAME_TEMPLATES[row % len(_NAME_TEMPLATES)].format(row) + "\0" * nul_count
        for row in range(count)
    ]
    columns: dict[str, Column] = {
        "id": np.arange(count),
        "name": Ragged.from_text(names),
        "image": _build_image_column(form, layout, images, frame_counts, nul_count),
        "size": size.astype(np.int32),
        "label": rng.integers(-1, 0 if is_blank else 3, count),
        "boxes": Ragged(corners, box_offsets),
        "classes": Ragged(rng.integers(0, 1 if nul_count else 3, box_offsets[-1]), box_offsets),
    }
    if variant == "extra fields":
        columns["weight"] = rng.random(count, np.float32)
        columns["points"] = Ragged(rng.integers(-99, 99, (box_offsets[-1], 2), np.int16), box_offsets)
    declared = ALL_ROLE_FIELDS if variant == "every role" and extras is None else extras or {}
    box_counts, image = np.diff(box_offsets).tolist(), b"" if form == "encoded" else images[0]
    for key, field_spec in declared.items():
        # The second sample omits every value that is optional.
        extra_samples = []
        for row, (height, width, channels) in enumerate(size.tolist()):
            value = _make_extra_value(field_spec, rng, (height, width), box_counts[row], is_blank or row == 1)
            extra_samples.append(Sample(names[row], image, (height, width, channels), extras={key: value}))
        columns[to_column_name(key)] = build_extra_column(extra_samples, key, field_spec, box_counts)
    all_samples, builder = Batch(columns).slice(0, samples), SchemaBuilder(form, declared)
    builder.add(all_samples)
    height, width, channels = size[0].tolist()
    tensor = TensorSettings(height, width, (0.0,) * channels, (64.0,) * channels)
    schema = builder.build_schema(tensor, ("a", "b", "c"), ("cat", "dog", "émeu"))
    return ConformanceDataset(title, all_samples, schema)


def _make_extra_value(
    field_spec: FieldSpec, rng: np.random.Generator, size: tuple[int, int], box_count: int, is_missing: bool
) -> Any:
    """Return one sample's value of an extra field."""
    if is_missing and (field_spec.per, field_spec.content_type) != ("sample", "numbers"):
        return None

    def make_item() -> Any:
        if field_spec.role == "mask":
            return rng.integers(0, 256 if field_spec.dtype == "uint8" else 1 << 16, size)
        if field_spec.role == "polygons":
            return [rng.uniform(0, min(size), (rng.integers(3, 7), 2)) for _ in range(rng.integers(3))]
        if field_spec.role == "rle":
            return encode_rle(rng.random(size) < 0.1) if rng.integers(2) else None
        if field_spec.role == "blob":
            return rng.bytes(int(rng.integers(1, 99))) + b"\xff\0"
        if field_spec.content_type != "numbers":
            text = str(rng.choice(_NAME_TEMPLATES)).format(rng.integers(99))
            return text if field_spec.role == "text" else {"text": text, "nested": [1.5, None, {"yes": True}]}
        if np.dtype(field_spec.dtype).kind == "f":
            return rng.uniform(0, 3, field_spec.shape)
        # Ids can be too long for a float.
        max_value = 1 if field_spec.dtype == "bool" else np.iinfo(field_spec.dtype).max
        return rng.integers(0, max_value, field_spec.shape, np.dtype(field_spec.dtype), endpoint=True)

    if field_spec.per in ("box", "list"):
        return [make_item() for _ in range(box_count if field_spec.per == "box" else rng.integers(4))]
    return make_item()


def _build_image_column(
    form: Form, layout: Layout, images: list[Array], frame_counts: Indices, nul_count: int
) -> Column:
    if form == "encoded":
        items = Ragged.from_bytes([codec.encode_jpeg(image) + bytes(nul_count) for image in images])
    else:
        for image in images if nul_count else ():
            image.reshape(-1)[-nul_count:] = 0
        if form == "tensor":
            images = [image.astype(np.float32) / 64 for image in images]
        if layout == "one size":
            return np.stack(images)
        items = Ragged.from_rows(images, images[0].dtype)
    return Nested(items, lengths_to_offsets(frame_counts)) if layout == "clips" else items


@dataclass(frozen=True, kw_only=True)
class InMemoryFormat(Format):
    """A conformance dataset as a read-only store, used as the reference in comparisons."""

    all_samples: Batch

    def write(self, location: Location, schema: Schema, batches: Iterable[Batch]) -> None:
        raise TypeError("a conformance dataset is read-only")

    def open(self, location: Location, schema: Schema) -> Reader:
        return _InMemoryReader(self.all_samples)


class _InMemoryReader(SliceReader):
    def __init__(self, all_samples: Batch) -> None:
        super().__init__(len(all_samples))
        self._all_samples = all_samples

    def read(self, start: int, stop: int) -> Batch:
        return self._all_samples.slice(start, stop)

    def take(self, indices: Indices) -> Batch:
        return self._all_samples.take(indices)
