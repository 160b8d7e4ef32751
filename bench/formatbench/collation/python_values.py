"""Turn the columns of a batch into the Python values that users are handed."""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np

from formatbench.core.batch import Batch
from formatbench.core.columns import Array, Nested
from formatbench.core.field_roles import CONTINUES, FieldSpec
from formatbench.core.schema import Field, Form, Schema
from formatbench.images.annotations import iter_masks
from formatbench.images.masks import widen_mask


def iter_sample_dicts(batch: Batch, schema: Schema, form: Form) -> Iterator[dict[str, Any]]:
    """Yield each sample of a batch in `form`, with a key for every field."""
    fields = [field for field in schema.fields if field.name in batch.columns]
    keys = [field.key for field in fields]
    for row in zip(*(get_field_values(batch, field, form) for field in fields), strict=True):
        yield dict(zip(keys, row, strict=True))


def get_field_values(batch: Batch, field: Field, form: Form) -> list[Any]:
    """Return `field`'s value for each sample of a batch in `form`. A missing value is None."""
    return get_column_values(batch, field.name, field.meaning, form)


def get_column_values(batch: Batch, name: str, spec: FieldSpec, form: Form) -> list[Any]:
    """Like `get_field_values`, for a dataset that has no schema yet."""
    column = batch[name]
    if spec.role == "image":
        return _split_images(batch, form)
    if spec.role == "mask" and form != "encoded":
        return list(iter_masks(batch, name, spec, form))
    if spec.role == "polygons":
        return list(map(_unpack_polygons, column, batch["boxes"].lengths.tolist(), strict=True))
    if spec.content_type == "bytes":
        return [row.tobytes() or None for row in column]
    if spec.content_type == "text":
        return list(column.to_text())
    if spec.content_type == "json":
        values = [json.loads(text) if text else None for text in column.to_text()]
        if spec.per in ("sample", "optional"):
            return values
        counts = batch["boxes"].lengths.tolist() if spec.per == "box" else [0] * len(batch)
        return [value or [None] * count for value, count in zip(values, counts, strict=True)]
    if spec.per == "optional":
        return [(row[0] if spec.shape else row.item()) if len(row) else None for row in column]
    return list(column.tolist() if isinstance(column, np.ndarray) and column.ndim == 1 else column)


def collate_field(batch: Batch, field: Field) -> Array | list[Any]:
    """One field, other than the image, of a batch whose masks are decoded.

    It is one array where every sample has a value of one shape, and else a list. Masks are N × H × W, and
    one that is missing is filled with the field's `ignore_index`.
    """
    column = batch[field.name]
    if field.role != "mask":
        return column if isinstance(column, np.ndarray) else get_field_values(batch, field, "pixels")
    if (batch["size"] != batch["size"][:1]).any():
        return [collate_field(batch.slice(row, row + 1), field)[0] for row in range(len(batch))]
    shape, is_present = batch["size"][:, :2].max(axis=0, initial=0), column.lengths > 0
    values = widen_mask(column.values, field.meaning)
    stacked = np.full((len(batch), *shape), field.meaning.ignore_index, values.dtype)
    stacked[is_present] = values.reshape(is_present.sum(), *shape)
    return stacked


def _split_images(batch: Batch, form: Form) -> list[Any]:
    column = batch["image"]
    if form == "encoded" and isinstance(column, Nested):
        return [[frame.tobytes() for frame in clip] for clip in column]
    if form == "encoded":
        return [image.tobytes() for image in column]
    sized = zip(column, batch["size"].tolist(), strict=True)
    if isinstance(column, Nested):
        return [clip.values.reshape(-1, *size) for clip, size in sized]
    return [image.reshape(size) for image, size in sized]


def _unpack_polygons(points: Array, box_count: int) -> list[list[Array]]:
    """Return each box's outlines, as points × 2."""
    outlines: list[list[Array]] = [[] for _ in range(box_count)]
    for outline in np.split(points, np.flatnonzero(points[:, 2] != CONTINUES))[1:]:
        outlines[int(outline[0, 2])].append(outline[:, :2])
    return outlines
