"""Build spec mismatch errors, which name the record, the key, the actual value and a spec that parses it."""

import difflib
import math
from collections.abc import Mapping, Sequence
from typing import Any

from formatbench.errors import InputError
from formatbench.tfrecord.features import Feature, FixedLenFeature, FixedLenSequenceFeature, VarLenFeature
from formatbench.tfrecord.inspection.summary import KeySummary
from formatbench.tfrecord.messages import get_dtype_and_values
from formatbench.tfrecord.records import Records

_MAX_DISPLAYED_VALUES = 6
_MAX_DISPLAYED_BYTES = 40
_MAX_DISPLAYED_KEYS = 12


def build_feature_error(
    records: Records, maps: Sequence[Any], row: int, key: str, spec: Feature, *, context: bool = False
) -> InputError:
    """Return the error for a feature of `maps[row]`. The suggested spec parses the whole batch."""
    actual = _describe_actual(maps[row][key]) if key in maps[row] else "no such key"
    expected = _describe_expected(spec)
    problem = f"{records.describe_row(row)}, key {key!r}: found {actual}, but {spec!r} expects {expected}."
    if not any(key in features for features in maps):
        suggestion = _suggest_keys(key, maps[row])
        return InputError(f"{problem} {suggestion} If it is optional, give a default_value.")
    summary = KeySummary()
    for features in maps:
        summary.add(features.get(key))
    strictest = summary.infer_feature(len(maps)) if summary.dtypes else VarLenFeature(spec.dtype)
    suggestions: list[Feature] = [strictest] if strictest else []
    if strictest and not context and (summary.max_length > 1 or isinstance(strictest, VarLenFeature)):
        suggestions.append(FixedLenSequenceFeature([], strictest.dtype, allow_missing=True))
    remedy = _format_remedy(summary, suggestions)
    is_fixed_length = summary.min_length == summary.max_length > 0 and summary.dtypes == [spec.dtype]
    if is_fixed_length and key not in maps[row]:
        remedy += " Or give a default_value."
    return InputError(f"{problem} {remedy}")


def build_feature_list_error(
    records: Records, maps: Sequence[Any], row: int, step: int | None, key: str, spec: Feature
) -> InputError:
    """Return the error for `step` of a feature list, or for a missing list if `step` is None."""
    if step is None:
        return InputError(
            f"{records.describe_row(row)}: found no feature list {key!r}, but {spec!r} expects one. "
            f"{_suggest_keys(key, maps[row])} Set allow_missing=True to read it as no steps."
        )
    summary = KeySummary()
    for lists in maps:
        if key in lists:
            summary.add_steps(lists[key].feature)
    strictest = summary.infer_sequence_feature(len(maps)) if summary.dtypes else VarLenFeature(spec.dtype)
    step_spec = spec if isinstance(spec, VarLenFeature) else FixedLenFeature(spec.shape, spec.dtype)
    actual, expected = _describe_actual(maps[row][key].feature[step]), _describe_expected(step_spec)
    return InputError(
        f"{records.describe_row(row)}, feature list {key!r}, step {step}: found {actual}, "
        f"but {spec!r} expects {expected} a step. {_format_remedy(summary, [strictest] if strictest else [])}"
    )


def format_feature_preview(feature: Any) -> str:
    """Return the first values of a `Feature` as printable text."""
    dtype, values = get_dtype_and_values(feature)
    formatted = [_format_value(value, dtype) for value in values[:_MAX_DISPLAYED_VALUES]]
    return f"[{', '.join(formatted)}{', ...' * (len(values) > _MAX_DISPLAYED_VALUES)}]"


def _format_value(value: Any, dtype: str | None) -> str:
    if dtype == "float32":
        return f"{value:.7g}" if not value.is_integer() or abs(value) >= 1e7 else repr(value)
    if dtype == "int64":
        return repr(value)
    is_text = value[:_MAX_DISPLAYED_BYTES].decode(errors="ignore").isprintable()
    max_bytes = _MAX_DISPLAYED_BYTES if is_text else _MAX_DISPLAYED_BYTES // 4
    return repr(value) if len(value) <= max_bytes else f"{value[:max_bytes]!r}... ({len(value):,} bytes)"


def _format_value_count(count: int, dtype: str) -> str:
    return f"{count:,} {dtype} value{'s' * (count != 1)}"


def _describe_actual(feature: Any) -> str:
    dtype, values = get_dtype_and_values(feature)
    if dtype is None:
        return "a feature with no kind"
    if not values:
        return f"an empty {dtype} list"
    return f"{_format_value_count(len(values), dtype)} {format_feature_preview(feature)}"


def _describe_expected(spec: Feature) -> str:
    if isinstance(spec, FixedLenFeature):
        return _format_value_count(math.prod(spec.shape), spec.dtype)
    if isinstance(spec, FixedLenSequenceFeature) and math.prod(spec.shape) != 1:
        return f"a multiple of {_format_value_count(math.prod(spec.shape), spec.dtype)}"
    return f"{spec.dtype} values"


def _format_remedy(summary: KeySummary, suggestions: Sequence[Feature]) -> str:
    if len(summary.dtypes) > 1:
        return f"The key is {' and '.join(summary.dtypes)} in different records, so parse those separately."
    return f"Use {' or '.join(map(repr, suggestions))}."


def _suggest_keys(key: str, features: Mapping[str, Any]) -> str:
    keys = sorted(features)
    if close_matches := difflib.get_close_matches(key, keys, 1):
        return f"Did you mean {close_matches[0]!r}?"
    key_list = ", ".join(map(repr, keys[:_MAX_DISPLAYED_KEYS])) + ", ..." * (len(keys) > _MAX_DISPLAYED_KEYS)
    return f"The record has {key_list}." if keys else "The record has no keys."
