"""Summarize a file: its keys, their types and lengths, and a spec that parses it."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import islice
from numbers import Integral
from typing import Any

from formatbench.errors import InputError
from formatbench.tfrecord.compression import Compression
from formatbench.tfrecord.features import (
    DType,
    Feature,
    FixedLenFeature,
    FixedLenSequenceFeature,
    VarLenFeature,
)
from formatbench.tfrecord.files import PathLike, open_file
from formatbench.tfrecord.messages import DECODE_ERRORS, SequenceExample, get_dtype_and_values
from formatbench.tfrecord.stream import RecordStream

# Without a limit, a file that uses data as keys would make the summary as large as itself.
MAX_KEYS = 100_000


@dataclass
class KeySummary:
    dtypes: list[DType] = field(default_factory=list)
    """Every dtype that the key occurs with. No spec parses more than one."""
    records: int = 0
    """The number of records that have the key. A feature with no kind counts as absent."""
    lengths: tuple[int, int] | None = None
    """The minimum and maximum number of values in a record, or in a step of a feature list."""
    value_bytes: tuple[int, int] | None = None
    """The minimum and maximum length of a bytes value."""
    steps: tuple[int, int] | None = None
    """The minimum and maximum number of steps, for a feature list."""

    @property
    def min_length(self) -> int:
        return self.lengths[0] if self.lengths else 0

    @property
    def max_length(self) -> int:
        return self.lengths[1] if self.lengths else 0

    def add(self, feature: Any) -> None:
        dtype, values = get_dtype_and_values(feature)
        if dtype:
            self.records += 1
            self._update_ranges(dtype, values)

    def add_steps(self, features: Sequence[Any]) -> None:
        self.records += 1
        self.steps = _extend_range(self.steps, len(features))
        for feature in features:
            self._update_ranges(*get_dtype_and_values(feature))

    def infer_feature(self, record_count: int) -> FixedLenFeature | VarLenFeature | None:
        """Return the strictest feature that parses the key in all `record_count` records, or None."""
        if len(self.dtypes) != 1:
            return None
        if self.records == record_count and self.min_length == self.max_length > 0:
            return FixedLenFeature(self._infer_shape(), self.dtypes[0])
        return VarLenFeature(self.dtypes[0])

    def infer_sequence_feature(self, record_count: int) -> FixedLenSequenceFeature | VarLenFeature | None:
        if len(self.dtypes) != 1:
            return None
        if self.min_length == self.max_length > 0:
            return FixedLenSequenceFeature(self._infer_shape(), self.dtypes[0], self.records < record_count)
        return VarLenFeature(self.dtypes[0])

    def _infer_shape(self) -> list[int]:
        return [] if self.max_length == 1 else [self.max_length]

    def _update_ranges(self, dtype: DType | None, values: Sequence[Any]) -> None:
        if dtype and dtype not in self.dtypes:
            self.dtypes.append(dtype)
        self.lengths = _extend_range(self.lengths, len(values))
        if dtype == "bytes":
            for value in values:
                self.value_bytes = _extend_range(self.value_bytes, len(value))


@dataclass
class FileSummary:
    compression: Compression
    records: int = 0
    payload_bytes: int = 0
    messages: Counter[str] = field(default_factory=Counter)
    """How many records are `Example`, `SequenceExample` and `other`."""
    features: dict[str, KeySummary] = field(default_factory=dict)
    """The keys of each `Example` or context, sorted."""
    feature_lists: dict[str, KeySummary] = field(default_factory=dict)

    @property
    def spec(self) -> dict[str, Feature]:
        """A spec for `features`. It omits keys that do not have exactly one dtype."""
        inferred = ((key, summary.infer_feature(self.records)) for key, summary in self.features.items())
        return {key: feature for key, feature in inferred if feature}

    @property
    def sequence_spec(self) -> dict[str, Feature]:
        summaries = self.feature_lists.items()
        inferred = ((key, summary.infer_sequence_feature(self.records)) for key, summary in summaries)
        return {key: feature for key, feature in inferred if feature}


def summarize(path: PathLike, limit: int | None = None) -> FileSummary:
    """Summarize a TFRecord file, or its first `limit` records, in one streaming pass."""
    if limit is not None and (not isinstance(limit, Integral) or limit < 0):
        raise InputError(f"limit must be None or an integer of at least 0, not {limit!r}.")
    with open_file(path) as file:
        stream = RecordStream(file, os.fspath(path))
        summary = FileSummary(stream.compression)
        for payload in islice((payload for records in stream for payload in records), limit):
            _add_record(summary, payload)
            if len(summary.features) + len(summary.feature_lists) > MAX_KEYS:
                raise InputError(
                    f"{os.fspath(path)} has over {MAX_KEYS:,} keys by record {summary.records - 1}, "
                    "which is the limit. Look at single records instead."
                )
    summary.features = dict(sorted(summary.features.items()))
    summary.feature_lists = dict(sorted(summary.feature_lists.items()))
    return summary


def infer_spec(path: PathLike, limit: int | None = None) -> dict[str, Feature]:
    """Return a spec for `parse_example` that parses the whole file, or its first `limit` records."""
    summary = summarize(path, limit)
    if other_count := summary.messages["other"]:
        raise InputError(
            f"{os.fspath(path)}: {other_count:,} of {summary.records:,} records are not Examples, so no spec "
            "parses it. read_records gives their bytes."
        )
    return summary.spec


def classify_payload(payload: bytes) -> tuple[str, Any]:
    """Return the message type of `payload`, and the payload as a `SequenceExample` (None for `other`)."""
    try:
        message = SequenceExample.FromString(payload)
    except DECODE_ERRORS:
        return "other", None
    # Other message types often decode without an error, as unknown fields or keys with no values.
    if not (
        any(feature.WhichOneof("kind") for feature in message.context.feature.values())
        or any(steps.feature for steps in message.feature_lists.feature_list.values())
    ):
        size = message.ByteSize()
        message.DiscardUnknownFields()
        if message.ByteSize() != size:
            return "other", None
    return "SequenceExample" if message.HasField("feature_lists") else "Example", message


def _add_record(summary: FileSummary, payload: bytes) -> None:
    kind, message = classify_payload(payload)
    summary.records += 1
    summary.payload_bytes += len(payload)
    summary.messages[kind] += 1
    if message is None:
        return
    for key, feature in message.context.feature.items():
        _get_or_create_summary(summary.features, key).add(feature)
    for key, steps in message.feature_lists.feature_list.items():
        _get_or_create_summary(summary.feature_lists, key).add_steps(steps.feature)


def _get_or_create_summary(keys: dict[str, KeySummary], key: str) -> KeySummary:
    return keys.get(key) or keys.setdefault(key, KeySummary())


def _extend_range(bounds: tuple[int, int] | None, value: int) -> tuple[int, int]:
    if bounds is None:
        return value, value
    return bounds if bounds[0] <= value <= bounds[1] else (min(bounds[0], value), max(bounds[1], value))
