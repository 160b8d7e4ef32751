"""Transform the spatial data in fields without a spatial role, such as depth maps and VOC's parts.

Each value is recognized by its content, so the rules apply to stores of any version. Spatial data that
cannot be transformed is refused.
"""

import io
import json
import re
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from formatbench.core.batch import Batch
from formatbench.core.columns import Array, Column, Ragged, build_column, get_column_arrays
from formatbench.core.field_roles import to_json_text
from formatbench.core.schema import Field, Schema
from formatbench.errors import DamagedError, InputError
from formatbench.images import codec
from formatbench.images.file_suffix import SIGNATURE_BYTES, detect_image_suffix
from formatbench.images.geometry import Placement

_MAP_NAME = re.compile(r"depth|disparity|flow(?!er)|heatmap|mask|seg|normals", re.IGNORECASE)
_COORDINATES_NAME = re.compile(
    r"(^|[\W_])(landmarks?|keypoints?|kpts|joints|points|polygons?|[brv]?box(es)?|obb)[\d_]*$", re.IGNORECASE
)
_JSON_COORDINATES = re.compile(rb'"(?:bbox|boxes|landmarks|keypoints|polygons?)":\[+-?\d')
_VOC_CORNERS = ("xmin", "ymin", "xmax", "ymax")


def transform_spatial_fields(batch: Batch, schema: Schema, placement: Placement) -> dict[str, Column]:
    """Return the columns of `batch` that `placement` changes, among those without a spatial role."""
    columns = {}
    for field in schema.fields:
        transform = _TRANSFORMS.get(field.role)
        if transform and field.declared and field.name in batch.columns and not placement.is_unchanged.all():
            columns[field.name] = transform(batch[field.name], field, placement)
    return columns


def may_be_spatial(field: Field) -> bool:
    """Return whether a field without a spatial role can hold spatial data, judging by its spec alone."""
    if field.role == "number":
        dimension_count = len(field.shape) + (field.meaning.per == "list")
        return dimension_count > 1 or (dimension_count == 1 and bool(_COORDINATES_NAME.search(field.key)))
    return field.role in _TRANSFORMS


def edit_json_rows(column: Ragged, is_selected: Array, edit: Callable[[int, Any], Any]) -> Ragged:
    """Apply `edit` to the selected rows of a column of JSON. An empty row is a missing value."""
    rows = column.to_text()
    for row in np.flatnonzero(is_selected & (column.lengths > 0)).tolist():
        rows[row] = to_json_text(edit(row, json.loads(rows[row])))
    return Ragged.from_text(rows)


def _create_refusal(field: Field, content: str) -> InputError:
    return InputError(
        f"The field {field.key!r} holds {content}, which cannot follow this resize, crop, padding or flip. "
        "Exclude it with --fields, or with fields= in Loader, or keep the images at their own size."
    )


def _is_aligned_map(shape: tuple[int, ...], field: Field, placement: Placement, row: int) -> bool:
    """Return whether a value of `shape` has one number per pixel of sample `row`. Refuse any other map."""
    size = tuple(placement.source[row].tolist())
    if shape in (size, (*size, 1), (1, *size)):
        return True
    if size in (shape[:2], shape[-2:]):
        raise _create_refusal(field, "several values for each pixel")
    # A map of another resolution still covers the image after a plain resize.
    is_moved = placement.flip[row] or placement.is_cropped[row] or placement.is_padded[row]
    if len(shape) > 1 and _MAP_NAME.search(field.key) and is_moved:
        raise _create_refusal(field, f"a map of shape {shape}, for an image of shape {size}")
    return False


def _resample_map(values: Array, field: Field, placement: Placement, row: int) -> Array:
    if values.dtype.kind != "f" and "depth" not in field.key.lower() and placement.is_padded[row]:
        raise _create_refusal(field, "a map of integers without a known padding value")
    resampled = placement.resample_mask(row, values.reshape(placement.source[row]))
    return resampled if values.ndim == 2 else np.expand_dims(resampled, 2 if values.shape[2] == 1 else 0)


def _transform_numbers(column: Column, field: Field, placement: Placement) -> Column:
    (values, *offsets), per = get_column_arrays(column), field.meaning.per
    shape = values.shape[1:]
    if not len(values) or not (shape or per == "list"):
        return column
    if _COORDINATES_NAME.search(field.key):
        raise _create_refusal(field, "coordinates in an unknown format")
    lengths = np.diff(offsets[0]) if offsets else np.ones(len(values), np.int64)
    if per == "list":
        for row in np.flatnonzero(lengths).tolist() if shape else ():
            if _is_aligned_map((lengths.item(row), *shape), field, placement, row):
                raise _create_refusal(field, "maps of different heights")
        return column
    rows = np.arange(len(lengths)).repeat(lengths).tolist()
    is_aligned = [_is_aligned_map(shape, field, placement, row) for row in rows if len(shape) > 1]
    if not any(is_aligned):
        return column
    if not all(is_aligned):
        raise _create_refusal(field, "maps that have the size of only some images")
    maps = [_resample_map(value, field, placement, row) for row, value in zip(rows, values, strict=True)]
    return build_column(np.stack(maps), *offsets)


def _transform_blobs(column: Ragged, field: Field, placement: Placement) -> Ragged:
    from PIL import Image

    rows = list(column)
    for row in np.flatnonzero(~placement.is_unchanged).tolist():
        if not detect_image_suffix(rows[row][:SIGNATURE_BYTES].tobytes()):
            continue
        try:
            header = codec.read_header(rows[row])
        except DamagedError:
            continue
        shape = header.height, header.width, Image.getmodebands(header.mode)
        if _is_aligned_map(shape, field, placement, row):
            try:
                with Image.open(io.BytesIO(rows[row].tobytes())) as image:
                    values, palette = np.asarray(image), image.getpalette()
            except (OSError, SyntaxError, ValueError, EOFError) as error:
                raise DamagedError(f"An image in the field {field.key!r} is truncated or corrupt.") from error
            output = Image.fromarray(np.ascontiguousarray(_resample_map(values, field, placement, row)))
            if palette:
                output.putpalette(palette)
            output.save(file := io.BytesIO(), "TIFF" if output.mode in ("F", "I") else "PNG")
            rows[row] = np.frombuffer(file.getvalue(), np.uint8)
    return Ragged.from_rows(rows, np.uint8)


def _transform_json(column: Ragged, field: Field, placement: Placement) -> Ragged:
    text = column.values.tobytes()
    if b'"bndbox"' in text or (field.key == "point" and field.meaning.per == "box"):
        return edit_json_rows(column, ~placement.is_unchanged, partial(_transform_voc_element, placement))
    has_coordinates_name = _COORDINATES_NAME.search(field.key) or field.key.endswith("segmentation")
    if _JSON_COORDINATES.search(text) or (has_coordinates_name and re.search(rb"\d", text)):
        raise _create_refusal(field, "coordinates in an unknown format")

    def transform_value(row: int, value: Any) -> Any:
        try:
            values = np.asarray(value)
        except ValueError:
            return value
        is_map = values.dtype.kind in "biuf" and _is_aligned_map(values.shape, field, placement, row)
        return _resample_map(values, field, placement, row) if is_map else value

    # Arrays whose shapes differ between samples are stored as nested lists.
    return edit_json_rows(column, ~placement.is_unchanged, transform_value) if b"[[" in text else column


def _transform_voc_element(placement: Placement, row: int, element: Any) -> Any:
    """Transform each `<bndbox>` and `<point>` in `element`. One that is cropped out becomes None."""
    if isinstance(element, list):
        return [_transform_voc_element(placement, row, item) for item in element]
    if not isinstance(element, dict):
        return element
    for keys in _VOC_CORNERS, ("x", "y"):
        if all(isinstance(element.get(key), int | float) for key in keys):
            points = np.array([element[key] for key in keys], np.float64).reshape(-1, 2)
            if placement.is_cropped[row]:
                start, end = placement.window[row].reshape(2, 2)
                if (points[-1] < start).any() or (points[0] > end).any():
                    return None
                points = points.clip(start, end)
            points = np.sort(placement.transform_points(points[np.newaxis], np.array([row]))[0], axis=0)
            return element | dict(zip(keys, points.reshape(-1).tolist(), strict=True))
    return {key: _transform_voc_element(placement, row, value) for key, value in element.items()}


_TRANSFORMS: dict[str, Callable[[Any, Field, Placement], Column]] = {
    "number": _transform_numbers,
    "blob": _transform_blobs,
    "json": _transform_json,
}
