"""Apply an image's resize, crop or flip to its annotations, according to the role of each field."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import compress
from typing import Any

import numpy as np

from formatbench.core.batch import Batch
from formatbench.core.columns import Array, Column, Indices, Ragged, lengths_to_offsets
from formatbench.core.field_roles import CONTINUES, FieldSpec, Role
from formatbench.core.schema import Field, Form, Schema
from formatbench.errors import DamagedError, InputError
from formatbench.images import masks
from formatbench.images.geometry import Placement, clip_outlines
from formatbench.images.spatial_fields import edit_json_rows, transform_spatial_fields


@dataclass(frozen=True)
class _TransformContext:
    """A batch before its transform, and its placement."""

    batch: Batch
    placement: Placement
    box_rows: Indices
    """The sample row of each box."""
    is_box_retained: Array
    """Whether each box remains after a crop."""
    area_fractions: Array
    """The fraction of each box's area that remains."""


def _get_value_rows(column: Column) -> Indices:
    """Return the row of each value of `column`."""
    rows = np.arange(len(column))
    return rows if isinstance(column, np.ndarray) else rows.repeat(column.lengths)


def _clip_boxes(boxes: Array, sample_rows: Indices, placement: Placement) -> Array:
    """Clip `boxes` to their crop windows. The boxes of an uncropped sample are unchanged."""
    if not (is_cropped := placement.is_cropped).any():
        return boxes
    windows = placement.window[sample_rows]
    clipped = boxes.clip(windows[:, [0, 1, 0, 1]], windows[:, [2, 3, 2, 3]])
    return np.where(is_cropped[sample_rows, np.newaxis], clipped, boxes)


def _transform_boxes(column: Ragged, spec: FieldSpec, context: _TransformContext) -> Ragged:
    sample_rows, placement = _get_value_rows(column), context.placement
    corners = _clip_boxes(column.values, sample_rows, placement).reshape(-1, 2, 2)
    boxes = placement.transform_points(corners, sample_rows)
    if (is_flipped := placement.flip[sample_rows]).any():
        boxes[is_flipped, :, 0] = boxes[is_flipped, ::-1, 0]
    return Ragged(boxes.reshape(-1, 4).astype(column.values.dtype), column.offsets)


def _transform_keypoints(column: Ragged, spec: FieldSpec, context: _TransformContext) -> Ragged:
    """Transform keypoints. All zeros means unlabeled, as in COCO, and a cropped-out point is set to that."""
    sample_rows, placement, points = _get_value_rows(column), context.placement, column.values.copy()
    windows, coordinates = placement.window[sample_rows, np.newaxis], column.values[..., :2]
    is_outside = ((coordinates < windows[..., :2]) | (coordinates > windows[..., 2:])).any(axis=2)
    points[..., :2] = placement.transform_points(coordinates, sample_rows)
    points[~column.values.any(axis=2) | (is_outside & placement.is_cropped[sample_rows, np.newaxis])] = 0
    if spec.flips and len(flipped_indices := np.flatnonzero(placement.flip[sample_rows])):
        is_per_class = len(spec.flips) > 1
        classes = context.batch["classes"].values[flipped_indices] if is_per_class else 0
        orders = np.array(spec.flips)[classes]
        points[flipped_indices] = points[flipped_indices[:, np.newaxis], orders]
    return Ragged(points, column.offsets)


def _transform_polygons(column: Ragged, spec: FieldSpec, context: _TransformContext) -> Ragged:
    placement, is_start = context.placement, column.values[:, 2] != CONTINUES
    sample_rows, box_offsets = _get_value_rows(column)[is_start], context.batch["boxes"].offsets
    box_indices = column.values[is_start, 2].astype(np.int64) + box_offsets[sample_rows]
    outlines = is_start.cumsum() - 1
    is_live = context.is_box_retained[box_indices][outlines]
    unbounded = [-np.inf, -np.inf, np.inf, np.inf]
    windows = np.where(placement.is_cropped[:, np.newaxis], placement.window, unbounded)
    points, outlines = clip_outlines(column.values[is_live, :2], outlines[is_live], windows[sample_rows])
    retained_offsets = lengths_to_offsets(context.is_box_retained)
    new_box_indices = retained_offsets[box_indices] - retained_offsets[box_offsets[sample_rows]]
    transformed = np.empty((len(points), 3), column.values.dtype)
    transformed[:, :2] = placement.transform_points(points[:, np.newaxis], sample_rows[outlines])[:, 0]
    transformed[:, 2] = np.where(np.diff(outlines, prepend=-1), new_box_indices[outlines], CONTINUES)
    return Ragged(transformed, lengths_to_offsets(np.bincount(sample_rows[outlines], minlength=len(column))))


def _transform_rle(column: Ragged, spec: FieldSpec, context: _TransformContext) -> Ragged:
    def resample_rles(row: int, rles: list[Any]) -> list[Any]:
        return [rle and masks.resample_rle(rle, context.placement, row) for rle in rles]

    return edit_json_rows(column, ~context.placement.is_unchanged, resample_rles)


def _transform_area(column: Ragged, spec: FieldSpec, context: _TransformContext) -> Ragged:
    """Scale areas. After a crop, an object is assumed to lose the same fraction as its box."""
    factors = context.placement.scale.prod(axis=1)[context.box_rows] * context.area_fractions
    return Ragged((column.values * factors).astype(column.values.dtype), column.offsets)


# Masks are resampled instead, and `spatial_fields.py` handles the remaining roles.
_TRANSFORMS: dict[Role, Callable[[Ragged, FieldSpec, _TransformContext], Ragged]] = {
    "boxes": _transform_boxes,
    "points": _transform_keypoints,
    "polygons": _transform_polygons,
    "rle": _transform_rle,
    "area": _transform_area,
}


def transform_annotations(batch: Batch, schema: Schema, placement: Placement | None, form: Form) -> Batch:
    """Apply `placement` to every field but the image, and convert masks from `schema.form` to `form`.

    `batch["size"]` must be the source size, and becomes the output size. Missing fields are skipped, but
    per-box fields require `boxes` and `classes`. A crop clips boxes, and removes the empty ones from every
    field. If `placement` is None, only masks change.
    """
    columns = dict(batch.columns)
    fields = [(field.name, field.meaning) for field in schema.fields if field.name in columns]
    for name, spec in fields:
        if spec.role == "mask":
            columns[name] = _transform_masks(batch, name, spec, placement, schema.form, form)
    if placement is None:
        return Batch(columns)
    columns |= transform_spatial_fields(batch, schema, placement)
    columns["size"] = np.column_stack([placement.size, batch["size"][:, 2]]).astype(np.int32)
    if "boxes" not in columns:
        return Batch(columns)
    return _transform_box_fields(Batch(columns), schema, _create_context(batch, placement))


def drop_invalid_boxes(batch: Batch, schema: Schema, drops_crowd: bool = False) -> Batch:
    """Remove the boxes without a finite, positive area from every field, and crowd boxes if `drops_crowd`."""
    boxes = batch["boxes"].values
    is_valid = (boxes[:, 2] > boxes[:, 0]) & (boxes[:, 3] > boxes[:, 1]) & np.isfinite(boxes).all(axis=1)
    if drops_crowd:
        is_valid &= ~batch["crowd"].values
    if is_valid.all():
        return batch
    identity = Placement.from_sizes(batch["size"], batch["size"][:, :2])
    context = _TransformContext(
        batch, identity, _get_value_rows(batch["boxes"]), is_valid, np.ones(len(boxes))
    )
    return _transform_box_fields(batch, schema, context)


def check_keypoint_pairs(fields: Iterable[Field]) -> None:
    """Raise `InputError` if one of `fields` has keypoints whose order after a flip is unknown."""
    for field in fields:
        if field.role == "points" and field.shape[0] > 1 and not field.meaning.flips:
            raise InputError(
                f"flip would swap the left and right keypoints of {field.key!r}, which declares no pairs. "
                "Omit flip, exclude the field with fields=, or convert again with flip_idx or with keypoint "
                "names such as left_eye and right_eye."
            )


def _transform_box_fields(batch: Batch, schema: Schema, context: _TransformContext) -> Batch:
    columns = dict(batch.columns)
    for name, spec in [(field.name, field.meaning) for field in schema.fields if field.name in columns]:
        column, transform = batch[name], _TRANSFORMS.get(spec.role)
        if transform:
            columns[name] = column = transform(column, spec, context)
        if spec.per == "box" and spec.role != "polygons" and not context.is_box_retained.all():
            columns[name] = _filter_box_values(column, spec, context)
    return Batch(columns)


def _create_context(batch: Batch, placement: Placement) -> _TransformContext:
    boxes, sample_rows = batch["boxes"].values, _get_value_rows(batch["boxes"])
    is_retained, area_fractions = np.ones(len(boxes), bool), np.ones(len(boxes))
    if (clipped := _clip_boxes(boxes, sample_rows, placement)) is not boxes:
        sides, original_areas = clipped[:, 2:] - clipped[:, :2], (boxes[:, 2:] - boxes[:, :2]).prod(axis=1)
        is_retained = (sides > 0).all(axis=1) | ~placement.is_cropped[sample_rows]
        is_clipped = (original_areas > 0) & (clipped != boxes).any(axis=1)
        np.divide(sides.prod(axis=1), original_areas, out=area_fractions, where=is_clipped)
    return _TransformContext(batch, placement, sample_rows, is_retained, area_fractions)


def _filter_box_values(column: Ragged, spec: FieldSpec, context: _TransformContext) -> Ragged:
    input_offsets = context.batch["boxes"].offsets
    offsets = lengths_to_offsets(context.is_box_retained)[input_offsets]
    if spec.content_type == "numbers":
        return Ragged(column.values[context.is_box_retained], offsets)

    def filter_values(row: int, values: list[Any]) -> list[Any]:
        return list(compress(values, context.is_box_retained[input_offsets[row] :]))

    return edit_json_rows(column, np.diff(offsets) != np.diff(input_offsets), filter_values)


def iter_masks(batch: Batch, name: str, spec: FieldSpec, form: Form) -> Iterator[Array | None]:
    """Yield each sample's mask in the field `name` as height × width, or None if it has none."""
    for row, (data, (height, width, _)) in enumerate(zip(batch[name], batch["size"].tolist(), strict=True)):
        try:
            mask = masks.decode_mask(data, spec.dtype) if len(data) and form == "encoded" else data
            if mask.size not in (0, height * width):
                raise DamagedError(f"its size is not the image's, {width}×{height}")
        except DamagedError as error:
            raise DamagedError(f"'{name}' of {batch['name'].to_text()[row]}: {error}") from error
        yield mask.reshape(height, width) if mask.size else None


def _transform_masks(
    batch: Batch, name: str, spec: FieldSpec, placement: Placement | None, source_form: Form, form: Form
) -> Column:
    is_changed = np.zeros(len(batch), bool) if placement is None else ~placement.is_unchanged
    if not is_changed.any() and (source_form == "encoded") == (form == "encoded"):
        return batch.columns[name]
    rows: list[Any] = []
    is_padded = placement is not None and bool(placement.is_padded.any())
    dtype = masks.widen_mask(np.empty(0, spec.dtype), spec).dtype if is_padded else spec.dtype
    for row, mask in enumerate(iter_masks(batch, name, spec, source_form)):
        if mask is None:
            rows.append(())
        elif source_form == form == "encoded" and not is_changed[row]:
            rows.append(batch[name][row])
        else:
            if placement and is_changed[row]:
                mask = placement.resample_mask(
                    row, mask.astype(dtype, copy=False), spec.ignore_index * is_padded
                )
            rows.append(np.frombuffer(masks.encode_mask(mask), np.uint8) if form == "encoded" else mask)
    return Ragged.from_rows(rows, np.uint8 if form == "encoded" else dtype)
