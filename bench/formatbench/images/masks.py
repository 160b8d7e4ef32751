"""Encode and decode masks losslessly: as PNG files, and as COCO's run-length encoding (RLE)."""

import io
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import numpy as np

from formatbench.core.columns import Array
from formatbench.core.field_roles import FieldSpec
from formatbench.errors import DamagedError, InputError
from formatbench.images import codec
from formatbench.images.geometry import Placement

MASK_DTYPES = ("uint8", "uint16", "int32")
"""From narrow to wide. An int32 mask is an RGB image whose values are red + 256 green + 65,536 blue."""

_COLOR_WEIGHTS = np.array([1, 1 << 8, 1 << 16], np.int32)
_MAX_VALUES = {"uint8": (1 << 8) - 1, "uint16": (1 << 16) - 1, "int32": (1 << 24) - 1}


def _infer_dtype(values: Array) -> str:
    if values.ndim == 3 and (values != values[..., :1]).any():
        return "int32"
    return next((dtype for dtype in MASK_DTYPES if values.max(initial=0) <= _MAX_VALUES[dtype]), "int32")


class MaskSurvey:
    """Infers the dtype of each mask field of a dataset, and a fill value that no class of any field has."""

    def __init__(self) -> None:
        self._dtype_indices: dict[str, int] = {}
        self._unused_fills = [value - offset for value in _MAX_VALUES.values() for offset in (0, 1)]
        self._is_binary = True

    def add_mask(self, key: str, mask: Any) -> None:
        """Record one `mask` of the field `key`. An unreadable mask is reported when its sample is read."""
        dtype_index = self._dtype_indices.setdefault(key, 0)
        with suppress(InputError):
            values = _decode_stored_values(mask) if isinstance(mask, bytes) else np.asarray(mask)
            if values.dtype.kind not in "biuf":
                return
            dtype = _infer_dtype(values)
            self._dtype_indices[key] = max(dtype_index, MASK_DTYPES.index(dtype))
            if values.shape[2:] == (3,) and dtype == "int32":
                values = values @ _COLOR_WEIGHTS
            max_value = int(np.nan_to_num(values.max(initial=0)))
            self._unused_fills = [n for n in self._unused_fills if n > max_value or n not in values]
            self._is_binary = self._is_binary and not ((values > 0) & (values < 255)).any()

    def infer_specs(self, void_value: int = 0) -> dict[str, FieldSpec]:
        """Return each field's spec. A layout's `void_value` is the fill, unless all values are 0 or 255."""
        narrowest = MASK_DTYPES[min(self._dtype_indices.values(), default=0)]
        fill = next((n for n in self._unused_fills if n >= _MAX_VALUES[narrowest] - 1), 0)
        fill = void_value if void_value and not self._is_binary else fill
        min_index = MASK_DTYPES.index(_infer_dtype(np.array(fill)))
        return {
            key: FieldSpec("mask", dtype=MASK_DTYPES[max(index, min_index)], fill=fill)
            for key, index in self._dtype_indices.items()
        }


def widen_mask(values: Array, spec: FieldSpec) -> Array:
    """Return the decoded mask `values` in a dtype that can hold `spec.ignore_index`."""
    return values.astype(np.promote_types(values.dtype, np.int16)) if spec.ignore_index < 0 else values


def decode_mask(data: bytes | Array, dtype: str = "uint8") -> Array:
    """Decode `data` to height × width class ids. A palette's colors are ignored."""
    values = _decode_stored_values(data)
    if values.ndim == 3:
        if dtype != "int32" and (values != values[..., :1]).any():
            raise InputError("the mask is in colour, unlike the others")
        values = values @ _COLOR_WEIGHTS if dtype == "int32" else values[..., 0]
    return cast_mask(values, dtype)


def cast_mask(values: Array, dtype: str) -> Array:
    """Cast the height × width `values` to `dtype`. Raises `InputError` if that would change a value."""
    if values.ndim != 2:
        raise InputError(f"a mask is height × width, but this one has the shape {values.shape}")
    if values.dtype.name == dtype != "int32":
        return values
    if not ((values >= 0) & (values <= _MAX_VALUES[dtype]) & (values % 1 == 0)).all():
        raise InputError(f"the mask has values that are not integers from 0 to {_MAX_VALUES[dtype]:,}")
    return values.astype(dtype)


def encode_mask(values: Array) -> bytes:
    """Encode the height × width `values`, whose dtype is one of `MASK_DTYPES`, as a PNG file."""
    from PIL import Image

    if values.dtype == np.int32:
        values = (values[..., np.newaxis] // _COLOR_WEIGHTS).astype(np.uint8)
    file = io.BytesIO()
    Image.fromarray(np.ascontiguousarray(values)).save(file, "PNG")
    return file.getvalue()


def _decode_stored_values(data: bytes | Array) -> Array:
    from PIL import Image

    codec.read_header(data)
    try:
        with Image.open(io.BytesIO(bytes(data))) as image:
            return np.array(image if len(image.getbands()) == 1 else image.convert("RGB"))
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        raise DamagedError("the mask's data is truncated or corrupt") from error


def parse_rle_counts(rle: dict[str, Any]) -> list[int]:
    """Return the run lengths of the COCO `rle`, whose `counts` is a list or COCO's compressed string."""
    if not isinstance(rle["counts"], str):
        return list(rle["counts"])
    # Each character has five bits and a continuation flag. From the fourth run on, values are deltas.
    counts: list[int] = []
    value = bits = 0
    for character in rle["counts"]:
        code = ord(character) - 48
        value |= (code & 0x1F) << bits
        bits += 5
        if not code & 0x20:
            value -= (1 << bits) if code & 0x10 else 0
            counts.append(value + (counts[-2] if len(counts) > 2 else 0))
            value = bits = 0
    return counts


def validate_rle_counts(rle: dict[str, Any]) -> list[int]:
    """Return the run lengths of `rle`. Raises `DamagedError` unless they add up to its size."""
    counts, (height, width) = parse_rle_counts(rle), rle["size"]
    if sum(counts) != height * width or min(counts, default=0) < 0:
        raise DamagedError(f"the runs of an RLE mask do not add up to its size of {width}×{height}")
    return counts


def decode_rle(rle: dict[str, Any]) -> Array:
    """Decode `rle` to height × width booleans. Runs are column-major, and start with background."""
    counts, (height, width) = validate_rle_counts(rle), rle["size"]
    return np.repeat(np.arange(len(counts)) % 2 == 1, counts).reshape(int(width), int(height)).T


def encode_rle(mask: Array) -> dict[str, Any]:
    edges = np.flatnonzero(np.diff(mask.T.reshape(-1), prepend=False))
    return {"size": list(mask.shape), "counts": np.diff(edges, prepend=0, append=mask.size).tolist()}


def resample_rle(rle: dict[str, Any], placement: Placement, row: int) -> dict[str, Any]:
    """Return the RLE of `placement.resample_mask(row, decode_rle(rle))`, computed from the run edges."""
    edges, source_height = np.cumsum(validate_rle_counts(rle), dtype=np.int64), int(rle["size"][0])
    (height, width), (left, top, right, bottom) = placement.size[row].tolist(), placement.target[row].tolist()
    source_rows, source_columns = placement.find_source_pixels(row)
    columns = np.arange(left, right)
    output_starts = (width - 1 - columns if placement.flip[row] else columns) * height
    source_starts = source_columns * source_height
    first, last = edges.searchsorted([source_starts, source_starts + source_height])
    counts = last - first
    edge_indices = np.arange(counts.sum()) + (last - counts.cumsum()).repeat(counts)
    edge_rows = top + source_rows.searchsorted(edges[edge_indices] - source_starts.repeat(counts))
    # Each output column starts and ends as background. Two toggles at the same pixel cancel out.
    toggles = [output_starts.repeat(counts) + edge_rows]
    toggles += [output_starts[first % 2 == 1] + top, output_starts[last % 2 == 1] + bottom]
    positions, toggle_counts = np.unique(np.concatenate(toggles), return_counts=True)
    positions = positions[(toggle_counts % 2 == 1) & (positions < height * width)]
    return {"size": [height, width], "counts": np.diff(positions, prepend=0, append=height * width).tolist()}


def rotate_mask(mask: bytes | Array, dtype: str, orientation: int) -> Array:
    """Return the class ids of the encoded or decoded `mask`, rotated by the EXIF `orientation`."""
    values = decode_mask(mask, dtype) if isinstance(mask, bytes) else mask
    return codec.apply_orientation(values, orientation)


def rasterize_instance(
    size: tuple[int, int], polygons: Iterable[Array] = (), rle: dict[str, Any] | None = None
) -> Array:
    """Return one object as booleans of `size`: its `rle`, or the pixels whose centers are in `polygons`."""
    if rle:
        return decode_rle(rle)
    (height, width), mask = size, np.zeros(size, bool)
    for outline in polygons:
        (x0, y0), (x1, y1) = outline.T, np.roll(outline, -1, axis=0).T
        centers = np.arange(height)[:, np.newaxis] + 0.5
        rows, edges = np.nonzero((y0 <= centers) != (y1 <= centers))
        crossings = x0[edges] + (rows + 0.5 - y0[edges]) * (x1 - x0)[edges] / (y1 - y0)[edges]
        # Even-odd rule: along a row, each edge crossing toggles between outside and inside.
        toggles = np.zeros((height, width + 1), bool)
        np.logical_xor.at(toggles, (rows, np.ceil(crossings - 0.5).clip(0, width).astype(np.int64)), True)
        mask |= np.logical_xor.accumulate(toggles, axis=1)[:, :width]
    return mask
