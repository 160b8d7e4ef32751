"""Parse `SequenceExample`s by two specs, with TensorFlow's rules. This always runs on protobuf."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from formatbench.core.columns import Array, Indices, lengths_to_offsets
from formatbench.errors import InputError
from formatbench.tfrecord.features import (
    Feature,
    FixedLenFeature,
    FixedLenSequenceFeature,
    SparseArray,
    Spec,
    VarLenFeature,
    get_padding_value,
    normalize_spec,
)
from formatbench.tfrecord.lists import collect_column
from formatbench.tfrecord.messages import SequenceExample, decode_messages
from formatbench.tfrecord.mismatch_errors import build_feature_error, build_feature_list_error
from formatbench.tfrecord.parsing import (
    compute_value_indices,
    convert_column,
    get_fill_value,
    pad_rows,
    remove_batch_axis,
)
from formatbench.tfrecord.records import Records


def parse_sequence_example(
    records: Iterable[bytes], context_spec: Spec | None = None, sequence_spec: Spec | None = None
) -> tuple[dict[str, Any], dict[str, Any], dict[str, Indices]]:
    """Return the context, the feature lists, and each padded list's number of steps per record."""
    context_spec, sequence_spec = normalize_spec(context_spec or {}), normalize_spec(sequence_spec or {})
    batch = Records.from_payloads(records)
    messages = list(decode_messages(batch, SequenceExample))
    contexts = [message.context.feature for message in messages]
    context = {key: _parse_context(batch, contexts, key, spec) for key, spec in context_spec.items()}
    maps = [message.feature_lists.feature_list for message in messages]
    sequences, lengths = {}, {}
    for key, feature in sequence_spec.items():
        sequences[key], steps = _parse_feature_list(batch, maps, key, feature)
        if isinstance(feature, FixedLenSequenceFeature):
            lengths[key] = steps
    return context, sequences, lengths


def parse_single_sequence_example(
    record: bytes, context_spec: Spec | None = None, sequence_spec: Spec | None = None
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the context and the feature lists of one record, without the batch axis."""
    context, sequences, _ = parse_sequence_example([record], context_spec, sequence_spec)
    return remove_batch_axis(context), remove_batch_axis(sequences)


def _parse_context(records: Records, maps: Sequence[Any], key: str, feature: Feature) -> Array | SparseArray:
    if isinstance(feature, FixedLenSequenceFeature):
        raise InputError(
            f"Key {key!r}: a context takes FixedLenFeature or VarLenFeature. "
            "Put a FixedLenSequenceFeature in the sequence spec."
        )
    column = collect_column([features.get(key) for features in maps], feature.dtype)
    if not isinstance(column, int):
        # Unlike in an Example, a feature with no kind counts as an empty list here.
        column = column._replace(absent=np.array([key not in features for features in maps], bool))
    result = (
        column if isinstance(column, int) else convert_column(column, feature, get_fill_value(key, feature))
    )
    if isinstance(result, int):
        raise build_feature_error(records, maps, result, key, feature, context=True)
    return result


def _parse_feature_list(
    records: Records, maps: Sequence[Any], key: str, feature: Feature
) -> tuple[Array | SparseArray, Indices]:
    if isinstance(feature, FixedLenFeature):
        raise InputError(f"Key {key!r}: a feature list takes FixedLenSequenceFeature or VarLenFeature.")
    if isinstance(feature, FixedLenSequenceFeature):
        if feature.default_value is not None:
            raise InputError(
                f"Key {key!r}: a feature list takes no default_value, as in TensorFlow. "
                "It is padded with zeros or empty bytes, and its lengths are returned."
            )
        for row, feature_map in enumerate(maps):
            if key not in feature_map and not feature.allow_missing:
                raise build_feature_list_error(records, maps, row, None, key, feature)
    steps = [feature_map[key].feature if key in feature_map else () for feature_map in maps]
    lengths = np.array(list(map(len, steps)), np.int64)
    rows, step_indices = compute_value_indices(lengths_to_offsets(lengths))

    def build_step_error(step: int) -> InputError:
        row = int(rows[step])
        return build_feature_list_error(records, maps, row, int(step_indices[step]), key, feature)

    column = collect_column((step for record in steps for step in record), feature.dtype)
    if isinstance(column, int):
        raise build_step_error(column)
    if isinstance(feature, VarLenFeature):
        value_steps, value_indices = compute_value_indices(column.offsets)
        shape = np.array([len(maps), lengths.max(initial=0), column.counts.max(initial=0)], np.int64)
        indices = np.stack([rows[value_steps], step_indices[value_steps], value_indices], axis=1)
        return SparseArray(indices, column.to_flat_array(), shape), lengths
    if len(invalid_steps := np.flatnonzero(column.counts != math.prod(feature.shape))):
        raise build_step_error(int(invalid_steps[0]))
    values = column.to_flat_array().reshape(len(rows), *feature.shape)
    return pad_rows(values, lengths, get_padding_value(None, feature.dtype, key)), lengths
