"""Record framing: an 8-byte length, its masked CRC-32C, the payload, and the payload's masked CRC-32C."""

import struct

from formatbench.core.columns import Array, Indices
from formatbench.tfrecord import compiled

HEADER_BYTES = 12
FRAMING_BYTES = 16
# protobuf's maximum message size.
MAX_RECORD_BYTES = 2**31 - 1

# Indexed by the error codes of core/native/core.h. 0 is no error.
CHECKSUM_ERRORS = ("", "the checksum of its length does not match", "the checksum of its data does not match")

_HEADER = struct.Struct("<QI")
_FOOTER = struct.Struct("<I")


def find_records(
    data: Array, start: int, spans: Indices, check_crc: bool = True, fast: bool = True
) -> tuple[int, int, str]:
    """Fill `spans` with the valid, complete records from offset `start`.

    Return their count, their end offset, and the next record's error message, if any. The length's checksum
    is verified even without `check_crc`, because the length determines an allocation.
    """
    implementation = compiled.native.frame if fast and compiled.native else _find_records_in_python
    count, end, error_code = implementation(data, start, spans, check_crc)
    return count, end, CHECKSUM_ERRORS[error_code]


def parse_payload_length(header: bytes) -> int | None:
    """Return the payload length, or None unless `header` starts with a valid record header."""
    from crc32c import crc32c

    if len(header) < HEADER_BYTES:
        return None
    length, checksum = _HEADER.unpack_from(header)
    return length if _mask_crc(crc32c(header[:8])) == checksum else None


def frame_payload(payload: bytes) -> bytes:
    from crc32c import crc32c

    header = _HEADER.pack(len(payload), _mask_crc(crc32c(len(payload).to_bytes(8, "little"))))
    return b"".join((header, payload, _FOOTER.pack(_mask_crc(crc32c(payload)))))


def _mask_crc(crc: int) -> int:
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def _find_records_in_python(data: Array, start: int, spans: Indices, check_crc: bool) -> tuple[int, int, int]:
    from crc32c import crc32c

    view, size, capacity = data.data, len(data), 3 * len(spans)
    span_values: list[int] = []
    error_code = 0
    while len(span_values) < capacity and size - start >= HEADER_BYTES:
        length, checksum = _HEADER.unpack_from(view, start)
        if _mask_crc(crc32c(view[start : start + 8])) != checksum:
            error_code = 1
            break
        payload_start = start + HEADER_BYTES
        end = payload_start + length
        if end + _FOOTER.size > size:
            break
        if check_crc and _mask_crc(crc32c(view[payload_start:end])) != _FOOTER.unpack_from(view, end)[0]:
            error_code = 2
            break
        span_values += 0, payload_start, length
        start = end + _FOOTER.size
    spans.reshape(-1)[: len(span_values)] = span_values
    return len(span_values) // 3, start, error_code
