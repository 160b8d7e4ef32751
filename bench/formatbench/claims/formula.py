"""Compute the size of a TFRecord file analytically. This shares no code with the writer."""

from collections.abc import Iterable, Mapping

from formatbench.core.columns import Array

type Values = Array | list[bytes]
type Example = Mapping[str, Values]

_FRAMING_BYTES = 8 + 4 + 4
_FLOAT_BYTES = 4


def compute_file_bytes(records: Iterable[Example | bytes]) -> int:
    return sum(_FRAMING_BYTES + _compute_payload_bytes(record) for record in records)


def compute_varint_bytes(value: int) -> int:
    """Return the varint length of `value` as a uint64, at seven bits per byte."""
    return max(1, -(-(value % 2**64).bit_length() // 7))


def _compute_payload_bytes(record: Example | bytes) -> int:
    if isinstance(record, bytes):
        return len(record)
    map_bytes = 0
    for key, values in record.items():
        feature_bytes = _compute_field_bytes(_compute_field_bytes(_compute_list_bytes(values)))
        map_bytes += _compute_field_bytes(_compute_field_bytes(len(key.encode())) + feature_bytes)
    return _compute_field_bytes(map_bytes)


def _compute_list_bytes(values: Values) -> int:
    if isinstance(values, list):
        return sum(_compute_field_bytes(len(value)) for value in values)
    if not values.size:
        return 0
    if values.dtype.kind == "f":
        return _compute_field_bytes(_FLOAT_BYTES * values.size)
    return _compute_field_bytes(sum(map(compute_varint_bytes, values.reshape(-1).tolist())))


def _compute_field_bytes(body_bytes: int) -> int:
    """Return the size of a length-delimited field: tag, length and body."""
    return 1 + compute_varint_bytes(body_bytes) + body_bytes
