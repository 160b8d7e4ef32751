"""Scan protobuf's wire format, vectorized over many messages.

A parser discards what a size breakdown needs: overlong lengths, unpacked lists and repeated keys.
"""

from typing import NamedTuple

import numpy as np

from formatbench.core.columns import Array, Indices, expand_runs, lengths_to_offsets

VARINT = 0
FIXED64 = 1
DELIMITED = 2
FIXED32 = 5
MAX_VARINT_BYTES = 10
# A buffer ends in this many zeros, so that a tag and a length can be read before they are checked.
PADDING_BYTES = 2 * MAX_VARINT_BYTES + 2

# With fewer messages than this, a Python loop is faster than a vectorized step.
_MIN_VECTORIZED_MESSAGES = 48
_MAX_TAG = 2**32 - 1
# Lists are decoded in windows of this size, since decoding takes about 30 times as much memory.
_WINDOW_BYTES = 1 << 18
_BYTE_LIMITS = np.array([1 << 8 * width for width in range(1, 8)], np.uint64)


class Fields(NamedTuple):
    """A field's tag is at offset `head`, its body is `start:stop`, and `owner` is its message's index."""

    owner: Indices
    tag: Indices
    head: Indices
    start: Indices
    stop: Indices

    def filter(self, mask: Array) -> Fields:
        return self if mask.all() else Fields(*(column[mask] for column in self))


class VarintCounts(NamedTuple):
    """Counts for each run of varints."""

    values: Indices
    growth_bytes: Indices
    """Bytes beyond each value's minimum byte width: 1 for 200, and 9 for -1."""
    negatives: Indices
    beyond_uint8: Indices
    malformed: Indices


def make_tag(number: int, wire_type: int = DELIMITED) -> int:
    return number << 3 | wire_type


def parse_fields(buffer: bytes, starts: Indices, stops: Indices) -> tuple[Fields, Array]:
    """Return the fields of each message, in order, and a mask of the malformed messages."""
    data = np.frombuffer(buffer, np.uint8)
    malformed = np.zeros(len(starts), bool)
    owner = np.flatnonzero(starts < stops)
    head, steps = starts[owner], []
    while len(owner) >= _MIN_VECTORIZED_MESSAGES:
        step, is_valid = _parse_next_fields(data, owner, head, stops[owner])
        malformed[owner[~is_valid]] = True
        steps.append(step := step.filter(is_valid))
        unfinished = step.stop < stops[step.owner]
        owner, head = step.owner[unfinished], step.stop[unfinished]
    field_values: list[int] = []
    for message, position, stop in zip(owner.tolist(), head.tolist(), stops[owner].tolist(), strict=True):
        malformed[message] = not _parse_message_fields(buffer, message, position, stop, field_values)
    steps.append(Fields(*np.array(field_values, np.int64).reshape(-1, len(Fields._fields)).T))
    return Fields(*map(np.concatenate, zip(*steps, strict=True))), malformed


def count_varints(buffer: bytes, starts: Indices, stops: Indices) -> VarintCounts:
    data = np.frombuffer(buffer, np.uint8)
    totals = VarintCounts(*np.zeros((len(VarintCounts._fields), len(starts)), np.int64))
    totals.malformed[:] = (stops > starts) & (data[stops - 1] >= 0x80)
    lengths = np.where(totals.malformed, 0, stops - starts)
    offsets, processed_bytes = lengths_to_offsets(lengths), 0
    while processed_bytes < offsets[-1]:
        bounds = offsets.clip(processed_bytes, processed_bytes + _WINDOW_BYTES)
        window_starts = starts + bounds[:-1] - offsets[:-1]
        window = data[expand_runs(window_starts, np.diff(bounds), bounds - processed_bytes)]
        ends = np.flatnonzero(window < 0x80) + 1
        if not len(ends):
            totals.malformed[np.flatnonzero(np.diff(bounds))] = 1
            processed_bytes += len(window)
            continue
        varint_starts = np.concatenate([[0], ends[:-1]])
        values, widths = _decode_varints(window, varint_starts)[0].view(np.int64), ends - varint_starts
        negative = values < 0
        magnitudes = np.where(negative, ~values << 1, values).view(np.uint64)
        min_widths = np.searchsorted(_BYTE_LIMITS, magnitudes, "right") + 1
        rows = np.searchsorted(varint_starts, bounds - processed_bytes)
        totals.values[:] += np.diff(rows)
        is_beyond_uint8 = negative | (values > 255)
        per_value_counts = widths - min_widths, negative, is_beyond_uint8, widths > MAX_VARINT_BYTES
        for total, counts in zip(totals[1:], per_value_counts, strict=True):
            total += np.diff(lengths_to_offsets(counts)[rows])
        processed_bytes += int(ends[-1])
    return totals


def _decode_varints(data: Array, positions: Indices) -> tuple[Array, Indices]:
    """Return the uint64 at each of `positions`, and its end offset.

    An overlong varint ends after 11 bytes.
    """
    byte = data[positions]
    values, ends = (byte & 0x7F).astype(np.uint64), positions + 1
    unfinished = np.flatnonzero(byte >= 0x80)
    for byte_index in range(1, MAX_VARINT_BYTES):
        if not len(unfinished):
            break
        byte = data[ends[unfinished]]
        values[unfinished] |= (byte & 0x7F).astype(np.uint64) << np.uint64(7 * byte_index)
        ends[unfinished] += 1
        unfinished = unfinished[byte >= 0x80]
    ends[unfinished] += 1
    return values, ends


def _parse_next_fields(data: Array, owner: Indices, head: Indices, limit: Indices) -> tuple[Fields, Array]:
    tags, body = _decode_varints(data, head)
    number, varint_end = _decode_varints(data, body)
    wire_type = tags & np.uint64(7)
    delimited, has_varint = wire_type == DELIMITED, (wire_type == DELIMITED) | (wire_type == VARINT)
    length = np.minimum(number, np.uint64(len(data))).astype(np.int64)
    stop = np.where(has_varint, varint_end + length * delimited, body + np.where(wire_type == FIXED32, 4, 8))
    is_fixed_width = (wire_type == FIXED32) | (wire_type == FIXED64)
    is_valid = np.where(has_varint, varint_end - body <= MAX_VARINT_BYTES, is_fixed_width)
    is_valid &= (stop <= limit) & (body - head <= MAX_VARINT_BYTES) & (tags >= 8) & (tags <= _MAX_TAG)
    return Fields(owner, tags.astype(np.int64), head, np.where(delimited, varint_end, body), stop), is_valid


def _parse_message_fields(buffer: bytes, owner: int, head: int, limit: int, field_values: list[int]) -> bool:
    while head < limit:
        tag, start = _decode_varint(buffer, head)
        if not 8 <= tag <= _MAX_TAG:
            return False
        if (wire_type := tag & 7) in (DELIMITED, VARINT):
            number, stop = _decode_varint(buffer, start)
            if number < 0:
                return False
            if wire_type == DELIMITED:
                start, stop = stop, stop + number
        elif wire_type in (FIXED32, FIXED64):
            stop = start + (4 if wire_type == FIXED32 else 8)
        else:
            return False
        if stop > limit:
            return False
        field_values += owner, tag, head, start, stop
        head = stop
    return True


def _decode_varint(buffer: bytes, position: int) -> tuple[int, int]:
    """Return the varint at `position`, or -1 if it is overlong, and its end offset."""
    if (value := buffer[position]) < 0x80:
        return value, position + 1
    value = 0
    for byte_index, byte in enumerate(buffer[position : position + MAX_VARINT_BYTES]):
        value |= (byte & 0x7F) << 7 * byte_index
        if byte < 0x80:
            return value & 0xFFFF_FFFF_FFFF_FFFF, position + byte_index + 1
    return -1, position
