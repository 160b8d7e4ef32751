"""Extra fields of a sample: how a source declares them, and how their values become columns.

A source declares each in a mapping of `FieldSpec` by name, and gives values in `Sample.extras`. Every such
field is one fixed or ragged column, so a format that follows the schema stores it with no code of its own.

| Declared               | A sample gives                   | Column                       | None given     |
|------------------------|----------------------------------|------------------------------|----------------|
| numbers, per `sample`  | a number, or an array of `shape` | fixed                        | an error       |
| numbers, `optional`    | the same                         | ragged, of 0 or 1 values     | an empty row   |
| numbers, `list`        | any number of those              | ragged                       | an empty row   |
| numbers, per `box`     | one of those for each box        | ragged, aligned with `boxes` | a fill value   |
| `text`, per `sample`   | a `str`                          | ragged uint8: UTF-8          | an empty row   |
| other `text`; `json`   | what `json.dumps` takes          | ragged uint8: JSON           | an empty row   |
| `rle`, per `box`       | COCO's dict or None for each box | ragged uint8: JSON           | an empty row   |
| `polygons`, per `box`  | see `pack_polygons`              | ragged, of shape (3,)        | an empty row   |
| `mask`                 | an image file's bytes, or H × W  | ragged: PNG, or flat values  | an empty row   |
| `blob`                 | `bytes`                          | ragged uint8                 | an empty row   |

A mask is PNG where the images are encoded, and flat values where they are pixels or tensors.
"""

import re
import zlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import ArrayLike

from formatbench.core.columns import Array
from formatbench.core.field_roles import CONTINUES, Cardinality, FieldSpec
from formatbench.core.schema import CORE_FIELDS
from formatbench.errors import InputError

type Extras = Mapping[str, FieldSpec]

STANDARD_FIELDS: Extras = {
    # A sample that is in several splits has their names joined by commas.
    "split": FieldSpec("text"),
    # If ids are not integers, or some are missing, a source declares another spec.
    "source_id": FieldSpec("number"),
    "mask": FieldSpec("mask", dtype="uint8"),
    # Rounding to float32 would move some of the edges that pycocotools draws.
    "polygons": FieldSpec("polygons", "box", "float64", (3,)),
    "rle": FieldSpec("rle", "box"),
    "caption": FieldSpec("text"),
    "captions": FieldSpec("text", "list"),
    "labels": FieldSpec("category", "list"),
    "crowd": FieldSpec("number", "box", "bool"),
    "difficult": FieldSpec("number", "box", "bool"),
    "truncated": FieldSpec("number", "box", "bool"),
    "area": FieldSpec("area", "box", "float64"),
    "category_id": FieldSpec("category", "box"),
    "annotation_id": FieldSpec("category", "box"),
}

_SAFE_NAME_PATTERN = re.compile(r"[A-Za-z][A-Za-z0-9_]{0,47}")
# Formats keep their images under the last two.
_RESERVED_NAMES = (*CORE_FIELDS, "images", "files")
_OPPOSITE_SIDES = {"left": "right", "right": "left", "l": "r", "r": "l"}
_SIDE_PATTERN = re.compile(r"left|right|(?<![a-z])[lr](?![a-z])")


def get_standard_spec(name: str, **changes: Any) -> FieldSpec:
    """Return the spec of the field `name` in `STANDARD_FIELDS`, with `changes` such as `names`."""
    return replace(STANDARD_FIELDS[name], **changes)


def create_keypoint_spec(
    point_count: int, names: Sequence[str] = (), flips: Iterable[Sequence[int]] = ()
) -> FieldSpec:
    """Return the spec of `point_count` (x, y, visibility) points per box. `names` imply default `flips`."""
    orders = tuple(map(tuple, flips))
    if not orders and (order := infer_flip_order(names, point_count)) != tuple(range(point_count)):
        orders = (order,)
    for order in orders:
        if sorted(order) != list(range(point_count)):
            raise InputError(
                f"The flipped order {list(order)} does not list each of {point_count} keypoints once."
            )
    return FieldSpec("points", "box", "float32", (point_count, 3), tuple(names), orders)


def infer_flip_order(names: Sequence[str], point_count: int) -> tuple[int, ...]:
    """Return the keypoint order after a flip, from `names` such as `left_eye`, `RightEye` or `l_hip`."""
    lowercase_names = [name.lower() for name in names[:point_count]]
    indices = {name: index for index, name in enumerate(lowercase_names) if lowercase_names.count(name) == 1}
    order = list(range(point_count))
    for name, index in indices.items():
        order[index] = indices.get(_SIDE_PATTERN.sub(lambda side: _OPPOSITE_SIDES[side[0]], name), index)
    return tuple(order)


def infer_field_spec(values: Iterable[Any], per: Cardinality = "sample") -> FieldSpec:
    """Return the simplest spec that represents all `values` of a column. None is a missing value.

    With `per="box"`, pass the values of all boxes, concatenated.
    """
    values = list(values)
    present_values = [value for value in values if value is not None]
    has_missing = len(present_values) < len(values)
    if all(isinstance(value, str) for value in present_values):
        return FieldSpec("text", "optional" if has_missing and per == "sample" else per)
    if per == "sample" and all(isinstance(value, bytes) for value in present_values):
        return FieldSpec("blob")
    numeric_type = _infer_numeric_type(present_values)
    if numeric_type is None or (has_missing and per == "box" and numeric_type[0].kind != "f"):
        return FieldSpec("json", per)
    dtype, shapes = numeric_type
    if len(shapes) == 1 and 0 not in (shape := next(iter(shapes))):
        return FieldSpec("number", "optional" if has_missing and per == "sample" else per, dtype.name, shape)
    inner_shapes = {shape[1:] for shape in shapes if shape != (0,)}
    if per == "sample" and not has_missing and () not in shapes and len(inner_shapes) == 1:
        return FieldSpec("number", "list", dtype.name, inner_shapes.pop())
    return FieldSpec("json", per)


def _infer_numeric_type(values: list[Any]) -> tuple[np.dtype[Any], set[tuple[int, ...]]] | None:
    """Return the dtype that represents all `values` exactly, and their shapes. None if there is none."""
    try:
        are_scalars = len(set(map(type, values))) == 1 and np.isscalar(values[0])
        arrays = [np.asarray(value) for value in ([values] if are_scalars else values)]
    except ValueError:
        return None
    dtypes = {array.dtype for array in arrays if array.size} or {array.dtype for array in arrays}
    if any(dtype.kind not in "biuf" for dtype in dtypes):
        return None
    dtype = np.result_type(*dtypes)
    integers = [value for value in values if isinstance(value, int | np.integer)] if dtype.kind == "f" else []
    if any(float(value) != int(value) for value in integers):
        return None
    return dtype, {()} if are_scalars else {array.shape for array in arrays}


def to_column_name(key: str) -> str:
    """Return `key` if every format can use it as a file name or key, and otherwise a sanitized name."""
    if _SAFE_NAME_PATTERN.fullmatch(key) and key.lower() not in _RESERVED_NAMES:
        return key
    words = re.findall(r"[A-Za-z0-9]+", key)
    return f"x_{'_'.join(words)[:32]}_{zlib.crc32(key.encode(errors='replace')):08x}"


def pack_polygons(boxes: Iterable[Iterable[ArrayLike] | None]) -> Array:
    """Pack a sample's polygons into one array. Each box has a list of outlines: x, y, x, y… or points × 2.

    Each row is x, y and a marker: the box's index at the start of an outline, and otherwise `CONTINUES`.
    """
    coordinate_arrays, box_indices, starts, point_count = [np.empty(0)], [], [], 0
    for box_index, outlines in enumerate(boxes):
        for outline in () if outlines is None else outlines:
            if (coordinates := np.asarray(outline, np.float64)).size % 2:
                raise InputError(f"an outline has {coordinates.size} numbers, which are not pairs of x and y")
            if coordinates.size:
                coordinate_arrays.append(coordinates)
                box_indices.append(box_index)
                starts.append(point_count)
                point_count += coordinates.size // 2
    points = np.empty((point_count, 3))
    points[:, :2], points[:, 2] = np.concatenate(coordinate_arrays, axis=None).reshape(-1, 2), CONTINUES
    points[starts, 2] = box_indices
    return points
