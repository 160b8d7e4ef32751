"""The feature types of a parse spec, under TensorFlow's names, and the result type `SparseArray`."""

import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from formatbench.core.columns import Array, Indices
from formatbench.errors import InputError

type DType = Literal["bytes", "float32", "int64"]

_DTYPES: dict[object, DType] = {"float32": "float32", "int64": "int64"}
# Parsed bytes values have the NumPy dtype `object`.
_DTYPES |= dict.fromkeys(("bytes", "string", "bytes_", "object", "object_"), "bytes")


@dataclass(frozen=True, repr=False)
class FixedLenFeature:
    """Exactly enough values to fill `shape`. `default_value` replaces an absent key, not an empty list."""

    shape: Sequence[int]
    dtype: DType
    default_value: Any = None

    def __post_init__(self) -> None:
        _set_frozen_fields(self, shape=_normalize_shape(self.shape), dtype=_normalize_dtype(self.dtype))

    def __repr__(self) -> str:
        return f'FixedLenFeature({self.shape}, "{self.dtype}"{_format_default(self.default_value)})'


@dataclass(frozen=True, repr=False)
class VarLenFeature:
    """Any number of values, returned as a `SparseArray`."""

    dtype: DType

    def __post_init__(self) -> None:
        _set_frozen_fields(self, dtype=_normalize_dtype(self.dtype))

    def __repr__(self) -> str:
        return f'VarLenFeature("{self.dtype}")'


@dataclass(frozen=True, repr=False)
class FixedLenSequenceFeature:
    """Any number of steps of `shape`, padded to the batch's longest with the one value `default_value`."""

    shape: Sequence[int]
    dtype: DType
    allow_missing: bool = False
    default_value: Any = None

    def __post_init__(self) -> None:
        _set_frozen_fields(self, shape=_normalize_shape(self.shape), dtype=_normalize_dtype(self.dtype))

    def __repr__(self) -> str:
        options = (", allow_missing=True" if self.allow_missing else "") + _format_default(self.default_value)
        return f'FixedLenSequenceFeature({self.shape}, "{self.dtype}"{options})'


type Feature = FixedLenFeature | VarLenFeature | FixedLenSequenceFeature
type Spec = Mapping[str, Feature]


@dataclass(frozen=True, eq=False)
class SparseArray:
    """A sparse array of `dense_shape` that has `values[i]` at `indices[i]`, in row-major order."""

    indices: Indices
    values: Array
    dense_shape: Indices

    def to_dense(self, default: Any = None) -> Array:
        """Return a dense array, with `default` (or else 0 or `b""`) where there is no value."""
        padding = get_padding_value(default, _normalize_dtype(self.values.dtype), "to_dense")
        dense = np.full(self.dense_shape.tolist(), padding, self.values.dtype)
        dense[tuple(self.indices.T)] = self.values
        return dense


def normalize_spec(spec: Spec) -> dict[str, Feature]:
    """Validate `spec` and return a copy, with TensorFlow's feature types converted to this module's."""
    if not isinstance(spec, Mapping):
        raise InputError(f"A spec is a dict from key to feature, not {type(spec).__name__}.")
    return {key: _normalize_feature(key, feature) for key, feature in spec.items()}


def _normalize_feature(key: object, feature: Any) -> Feature:
    if isinstance(key, str):
        if isinstance(feature, FixedLenFeature | VarLenFeature | FixedLenSequenceFeature):
            return feature
        # TensorFlow's are named tuples, with the same names for their classes and fields.
        for feature_type in (FixedLenFeature, VarLenFeature, FixedLenSequenceFeature):
            if type(feature).__name__ == feature_type.__name__ and hasattr(feature, "_asdict"):
                return feature_type(**feature._asdict())
    raise InputError(
        f"The spec has {key!r}: {feature!r}. It must map a string to a FixedLenFeature, "
        "VarLenFeature or FixedLenSequenceFeature."
    )


def get_default_values(feature: FixedLenFeature, key: str) -> Array | None:
    """Return the flattened `default_value`. As in TensorFlow, it is reshaped and never broadcast."""
    if feature.default_value is None:
        return None
    values = _to_typed_array(feature.default_value, feature.dtype, f"Key {key!r}")
    if len(values) != (size := math.prod(feature.shape)):
        raise InputError(
            f"Key {key!r}: the shape {feature.shape} needs {size} default values, not {len(values)}. "
            "A default is never broadcast: give every value."
        )
    return values


def get_padding_value(value: Any, dtype: DType, error_context: str) -> Array:
    zero = b"" if dtype == "bytes" else 0
    values = _to_typed_array(zero if value is None else value, dtype, error_context)
    if len(values) != 1:
        raise InputError(f"{error_context}: the default is one padding value, but {len(values)} were given.")
    return values.reshape(())


def _to_typed_array(value: Any, dtype: DType, error_context: str) -> Array:
    items = np.array(value, object).reshape(-1).tolist()
    try:
        if dtype == "int64":
            return np.array([operator.index(item) for item in items], np.int64)
        if dtype == "float32" and all(isinstance(item, int | float | np.number) for item in items):
            return np.array(items, np.float32)
        if dtype == "bytes" and all(isinstance(item, str | bytes) for item in items):
            return np.array([item.encode() if isinstance(item, str) else item for item in items], object)
    except TypeError, OverflowError:
        pass
    raise InputError(f"{error_context}: the default {value!r} is not of the type {dtype}.")


def _set_frozen_fields(feature: object, **fields: object) -> None:
    vars(feature).update(fields)


def _normalize_dtype(dtype: Any) -> DType:
    """Return the `DType` for a string, or for a NumPy or TensorFlow type of that name."""
    name = dtype if isinstance(dtype, str) else getattr(dtype, "__name__", getattr(dtype, "name", None))
    if name not in _DTYPES:
        raise InputError(
            f'A feature\'s type is "int64", "float32" or "bytes", not {dtype!r}. '
            "For another type, read the stored one and convert it, or use decode_raw on bytes."
        )
    return _DTYPES[name]


def _normalize_shape(shape: Any) -> list[int]:
    try:
        dimensions = list(map(operator.index, [shape] if isinstance(shape, int | np.integer) else shape))
    except TypeError:
        dimensions = [-1]
    if min(dimensions, default=0) < 0:
        raise InputError(
            f"A shape is a list of known sizes, such as [] or [2, 3], not {shape!r}. "
            "For a length that varies, use VarLenFeature or FixedLenSequenceFeature."
        )
    return dimensions


def _format_default(value: Any) -> str:
    return "" if value is None else f", default_value={value!r}"
