"""The columnar form of one key's values, which the C and protobuf paths both parse into and encode from."""

import functools
import operator
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from formatbench.core.columns import Array, Indices, Ragged, lengths_to_offsets
from formatbench.errors import InputError
from formatbench.tfrecord import compiled
from formatbench.tfrecord.features import DType
from formatbench.tfrecord.records import Records

# The field of `Feature` that holds each type.
FIELD_NUMBERS: dict[DType, int] = {"bytes": 1, "float32": 2, "int64": 3}


class FeatureColumn(NamedTuple):
    """One key's values over many records. Record `i` has values `offsets[i]` to `offsets[i + 1]`.

    For bytes, `values` is all values concatenated as uint8, and `items` holds the offset of each.
    """

    values: Array
    items: Indices | None
    offsets: Indices
    absent: Array | None = None
    """True where the key is absent or has no kind. None if every record has it."""
    uniform_count: int = -1
    """The number of values per record if it is known to be constant, otherwise -1."""

    @property
    def dtype(self) -> DType:
        if self.items is not None:
            return "bytes"
        return "float32" if self.values.dtype.kind == "f" else "int64"

    @property
    def counts(self) -> Indices:
        return self.offsets[1:] - self.offsets[:-1]

    def to_flat_array(self) -> Array:
        """Return one element per value. Bytes are Python objects, since NumPy's `S` drops trailing NULs."""
        if self.items is None:
            return self.values
        count = len(self.items) - 1
        if size := self.get_uniform_item_bytes():
            return self.values.view(f"V{size}").astype(object)
        view = self.values.data
        items = [view[start:stop].tobytes() for start, stop in pairwise(self.items.tolist())]
        return np.fromiter(items, object, count)

    def get_uniform_item_bytes(self) -> int:
        """Return the common length of the bytes values, or 0 if there are none or their lengths differ."""
        if self.items is None or len(self.items) < 2:
            return 0
        size = self.items.item(1)
        is_uniform = size * (len(self.items) - 1) == len(self.values) and (np.diff(self.items) == size).all()
        return size if is_uniform else 0


# FeatureColumn._make without its Python frame, which would be paid for every key of every batch.
_make_column = functools.partial(tuple.__new__, FeatureColumn)


class WrongTypeError(InputError):
    def __init__(self, message: str, key: str, row: int) -> None:
        super().__init__(message)
        self.key = key
        self.row = row


class ColumnExtractor:
    """Extracts a `FeatureColumn` for each key of `dtypes` from serialized `Example`s."""

    def __init__(self, dtypes: Mapping[str, DType], *, fast: bool = True) -> None:
        self._dtypes = dtypes
        self._keys = [(encode_key(key), FIELD_NUMBERS[dtype]) for key, dtype in dtypes.items()]
        self._fast = fast

    def __call__(self, records: Records) -> dict[str, FeatureColumn]:
        if self._fast and compiled.native:
            # The C parser accepts only canonical records, and falls back to protobuf for all others.
            columns = compiled.native.parse(records.blocks, records.spans, self._keys)
            if columns is not None:
                return dict(zip(self._dtypes, map(_make_column, columns), strict=True))
        from formatbench.tfrecord.messages import Example, decode_messages

        feature_maps = [example.features.feature for example in decode_messages(records, Example)]
        columns_by_key = {}
        for key, dtype in self._dtypes.items():
            # Indexing is the fastest lookup. An absent key gives a feature with no kind, which is equivalent.
            column = collect_column(map(operator.itemgetter(key), feature_maps), dtype)
            if isinstance(column, int):
                message = f"{records.describe_row(column)}: the key {key!r} is not {dtype}."
                raise WrongTypeError(message, key, column)
            columns_by_key[key] = column
        return columns_by_key


def encode_key(key: str) -> bytes:
    try:
        return key.encode()
    except AttributeError, UnicodeEncodeError:
        raise InputError(f"A key must be a string that UTF-8 can encode, not {key!r}.") from None


def collect_column(features: Iterable[Any], dtype: DType) -> FeatureColumn | int:
    """Return a column of protobuf `Feature`s or Nones, or the index of the first that is not of `dtype`."""
    expected_kind = "float_list" if dtype == "float32" else f"{dtype}_list"
    values: list[Any] = []
    counts: list[int] = []
    get_list = operator.attrgetter(expected_kind)
    for feature in features:
        # `WhichOneof` is slow, and is needed only if the expected list is empty.
        if feature is None or not (feature_values := (message := get_list(feature)).value):
            kind = None if feature is None else feature.WhichOneof("kind")
            if kind not in (None, expected_kind):
                return len(counts)
            counts.append(0 if kind else -1)
            continue
        counts.append(count := len(feature_values))
        if dtype == "float32":
            # Python floats would be slow, and would change the bits of a signalling NaN.
            message.DiscardUnknownFields()
            values.append(message.SerializeToString()[-4 * count :])
        elif count == 1:
            values.append(feature_values[0])
        else:
            values += feature_values[:]
    return _build_column(values, np.array(counts, np.int64), dtype)


def _build_column(values: Sequence[Any], counts: Indices, dtype: DType) -> FeatureColumn:
    absent = counts < 0
    uniform_count = int(counts[0]) if len(counts) and (counts == counts[0]).all() else -1
    other_fields = lengths_to_offsets(counts.clip(0)), absent if absent.any() else None, uniform_count
    if dtype == "bytes":
        joined = Ragged.from_bytes(values)
        return FeatureColumn(joined.values, joined.offsets, *other_fields)
    if dtype == "float32":
        return FeatureColumn(np.frombuffer(b"".join(values), "<f4").astype(np.float32), None, *other_fields)
    return FeatureColumn(np.array(values, np.int64), None, *other_fields)
