"""Count every byte of `Example`s and `SequenceExample`s, key by key."""

from typing import NamedTuple

import numpy as np

from formatbench.core.columns import Array, Indices
from formatbench.images.file_suffix import SIGNATURE_BYTES, detect_image_suffix
from formatbench.tfrecord.framing import FRAMING_BYTES
from formatbench.tfrecord.inspection import wire
from formatbench.tfrecord.inspection.wire import Fields, make_tag
from formatbench.tfrecord.records import Records

# Without a limit, a file that uses data as keys would make the statistics as large as itself.
MAX_KEYS = 10_000
OTHER_KEYS = "(all further keys)"

_FIELD_1_TAG = make_tag(1)
_FIELD_2_TAG = make_tag(2)
_BYTES_LIST_TAG = make_tag(1)
_FLOAT_LIST_TAG = make_tag(2)
_INT64_LIST_TAG = make_tag(3)
_UNPACKED_FLOAT_TAG = make_tag(1, wire.FIXED32)
_UNPACKED_INTEGER_TAG = make_tag(1, wire.VARINT)
# No image file is shorter. Skipping shorter values avoids a signature check of every name and label.
_MIN_IMAGE_BYTES = 26


class KeyStatistics(NamedTuple):
    """One key's totals over all records."""

    records: int
    size_bytes: int
    """The size of the map entries: the key, the data, varint growth, and their tags and lengths."""
    key_bytes: int
    data_bytes: int
    """The length of bytes values, 4 per float, and the minimum byte width of each integer."""
    growth_bytes: int
    unparsed_bytes: int
    strings: int
    floats: int
    integers: int
    negatives: int
    beyond_uint8: int
    encoded_bytes: int
    """The size of the bytes values that start with an image file signature."""

    @property
    def encoding_bytes(self) -> int:
        return self.size_bytes - self.key_bytes - self.data_bytes - self.unparsed_bytes

    @property
    def values(self) -> int:
        return self.strings + self.floats + self.integers

    @property
    def kind(self) -> str:
        counts = {"bytes": self.strings, "float": self.floats, "int64": self.integers}
        return "+".join(kind for kind, count in counts.items() if count) or "empty"


class ExampleStatistics:
    """A size breakdown of records. Framing, envelope, unparsed and key bytes sum to their total size."""

    def __init__(self) -> None:
        self.records = 0
        self.foreign_records = 0
        """Records that are neither kind of example."""
        self.envelope_bytes = 0
        """The tag and length around each record's map."""
        self.unparsed_bytes = 0
        """Foreign records, and unknown fields outside any key."""
        self._rows: dict[bytes, int] = {}
        self._counts = np.zeros((MAX_KEYS + 1, len(KeyStatistics._fields)), np.int64)

    @property
    def framing_bytes(self) -> int:
        return self.records * FRAMING_BYTES

    @property
    def keys(self) -> dict[str, KeyStatistics]:
        rows = sorted((key.decode(), row) for key, row in self._rows.items())
        rows += [(OTHER_KEYS, MAX_KEYS)] * bool(self._counts[MAX_KEYS].any())
        return {key: KeyStatistics(*self._counts[row].tolist()) for key, row in rows}

    def add(self, records: Records) -> None:
        buffer = b"".join([*(memoryview(block) for block in records.blocks), bytes(wire.PADDING_BYTES)])
        block_offsets = np.cumsum([0, *map(len, records.blocks)])
        starts = block_offsets[records.spans[:, 0]] + records.spans[:, 1]
        stops = starts + records.spans[:, 2]
        scan = _ExampleScan(buffer, starts, stops)
        if (foreign := scan.foreign).any():
            self.foreign_records += int(foreign.sum())
            self.unparsed_bytes += int((stops - starts)[foreign].sum())
            starts, stops = starts[~foreign], stops[~foreign]
            scan = _ExampleScan(buffer, starts, stops)
        self.records += len(records)
        self.unparsed_bytes += scan.unknown_field_bytes
        entry_bytes = int(scan.counts["size_bytes"].sum())
        self.envelope_bytes += int((stops - starts).sum()) - entry_bytes - scan.unknown_field_bytes
        rows = np.array([self._get_row_index(key) for key in scan.keys], np.int64)
        columns = [_sum_by_group(scan.key_indices, counts, len(rows)) for counts in scan.counts.values()]
        np.add.at(self._counts, rows, np.stack(columns, axis=1))

    def _get_row_index(self, key: bytes) -> int:
        if len(self._rows) < MAX_KEYS:
            return self._rows.setdefault(key, len(self._rows))
        return self._rows.get(key, MAX_KEYS)


class _ExampleScan:
    """One traversal of serialized records. `counts` has a row for each map entry.

    For fields nested in an entry, `owner` is rewritten to the index of that entry.
    """

    def __init__(self, buffer: bytes, starts: Indices, stops: Indices) -> None:
        self._buffer = buffer
        top_fields, self._malformed = wire.parse_fields(buffer, starts, stops)
        self._unknown = np.zeros(len(starts), bool)
        self.unknown_field_bytes = 0
        maps = self._filter_outer_fields(top_fields, np.isin(top_fields.tag, (_FIELD_1_TAG, _FIELD_2_TAG)))
        map_fields, malformed = wire.parse_fields(buffer, maps.start, maps.stop)
        self._malformed[maps.owner[malformed]] = True
        in_sequence = maps.tag[map_fields.owner][map_fields.tag == _FIELD_1_TAG] == _FIELD_2_TAG
        map_fields = map_fields._replace(owner=maps.owner[map_fields.owner])
        entries = self._filter_outer_fields(map_fields, map_fields.tag == _FIELD_1_TAG)
        self._record_indices = entries.owner
        self.counts = {name: np.zeros(len(entries.owner), np.int64) for name in KeyStatistics._fields}
        self.counts["records"] += 1
        self.counts["size_bytes"] += entries.stop - entries.head
        entries = entries._replace(owner=np.arange(len(entries.owner)))
        pairs = self._parse_inner_fields(entries, _FIELD_1_TAG, _FIELD_2_TAG)
        self._index_keys(pairs.filter(pairs.tag == _FIELD_1_TAG))
        values = pairs.filter(pairs.tag == _FIELD_2_TAG)
        steps = self._parse_inner_fields(values.filter(in_sequence[values.owner]), _FIELD_1_TAG)
        features = zip(values.filter(~in_sequence[values.owner]), steps, strict=True)
        all_features = Fields(*map(np.concatenate, features))
        lists = self._parse_inner_fields(all_features, _BYTES_LIST_TAG, _FLOAT_LIST_TAG, _INT64_LIST_TAG)
        bytes_lists = lists.filter(lists.tag == _BYTES_LIST_TAG)
        float_lists = lists.filter(lists.tag == _FLOAT_LIST_TAG)
        int64_lists = lists.filter(lists.tag == _INT64_LIST_TAG)
        self._count_strings(self._parse_inner_fields(bytes_lists, _FIELD_1_TAG))
        self._count_floats(self._parse_inner_fields(float_lists, _FIELD_1_TAG, _UNPACKED_FLOAT_TAG))
        self._count_integers(self._parse_inner_fields(int64_lists, _FIELD_1_TAG, _UNPACKED_INTEGER_TAG))
        # Other message types are often valid protobuf, but have fields that an example does not.
        self._unknown[self._record_indices[lists.owner]] = False
        self.foreign: Array = self._malformed | self._unknown

    def _filter_outer_fields(self, fields: Fields, is_known: Array) -> Fields:
        self._unknown[fields.owner[~is_known]] = True
        self.unknown_field_bytes += int((fields.stop - fields.head)[~is_known].sum())
        return fields.filter(is_known)

    def _parse_inner_fields(self, messages: Fields, *tags: int) -> Fields:
        fields, malformed = wire.parse_fields(self._buffer, messages.start, messages.stop)
        self._mark_malformed(messages.owner[malformed])
        fields = fields._replace(owner=messages.owner[fields.owner])
        is_known = np.isin(fields.tag, tags)
        if len((unknown := fields.filter(~is_known)).owner):
            self._unknown[self._record_indices[unknown.owner]] = True
            self._add_counts(unknown, unparsed_bytes=unknown.stop - unknown.head)
        return fields.filter(is_known)

    def _index_keys(self, names: Fields) -> None:
        self._add_counts(names, key_bytes=names.stop - names.start)
        bounds = np.zeros((2, len(self._record_indices)), np.int64)
        bounds[:, names.owner] = names.start, names.stop
        buffer, index_by_key = self._buffer, dict[bytes, int]()
        keys = (buffer[start:stop] for start, stop in zip(*bounds.tolist(), strict=True))
        key_indices = [index_by_key.setdefault(key, len(index_by_key)) for key in keys]
        self.keys, self.key_indices = list(index_by_key), np.array(key_indices, np.int64)
        is_invalid_utf8 = np.array([key.decode(errors="ignore").encode() != key for key in self.keys], bool)
        self._mark_malformed(np.flatnonzero(is_invalid_utf8[self.key_indices]))

    def _count_strings(self, values: Fields) -> None:
        self._add_counts(values, strings=np.ones_like(values.start), data_bytes=values.stop - values.start)
        candidates = values.filter(values.stop - values.start >= _MIN_IMAGE_BYTES)
        signatures = (self._buffer[start : start + SIGNATURE_BYTES] for start in candidates.start.tolist())
        is_encoded = np.array([bool(detect_image_suffix(signature)) for signature in signatures], bool)
        self._add_counts(candidates, encoded_bytes=(candidates.stop - candidates.start) * is_encoded)

    def _count_floats(self, runs: Fields) -> None:
        floats, remainder = np.divmod(runs.stop - runs.start, 4)
        self._mark_malformed(runs.owner[remainder > 0])
        self._add_counts(runs, floats=floats, data_bytes=4 * floats)

    def _count_integers(self, runs: Fields) -> None:
        counts = wire.count_varints(self._buffer, runs.start, runs.stop)
        self._mark_malformed(runs.owner[counts.malformed > 0])
        self._add_counts(
            runs,
            integers=counts.values,
            data_bytes=runs.stop - runs.start - counts.growth_bytes,
            growth_bytes=counts.growth_bytes,
            negatives=counts.negatives,
            beyond_uint8=counts.beyond_uint8,
        )

    def _add_counts(self, fields: Fields, **amounts: Indices) -> None:
        for name, amount in amounts.items():
            self.counts[name] += _sum_by_group(fields.owner, amount, len(self._record_indices))

    def _mark_malformed(self, entries: Indices) -> None:
        self._malformed[self._record_indices[entries]] = True


def _sum_by_group(groups: Indices, amounts: Indices, size: int) -> Indices:
    # The sums are of one block's bytes, far below the 2**53 at which float64 would round.
    return np.bincount(groups, amounts, size).astype(np.int64)
