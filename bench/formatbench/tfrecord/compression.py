"""Detect and decompress GZIP and ZLIB, which apply to a whole file."""

import zlib
from typing import BinaryIO, Literal

from formatbench.tfrecord.framing import parse_payload_length

type Compression = Literal["none", "gzip", "zlib"]
WINDOW_BITS = {"gzip": 16 + zlib.MAX_WBITS, "zlib": zlib.MAX_WBITS}

_INPUT_BYTES = 64 << 10


def detect_compression(head: bytes) -> Compression:
    """Detect compression from a file's first 12 bytes.

    A valid record header overrides either magic number.
    """
    if len(head) < 2 or parse_payload_length(head) is not None:
        return "none"
    if head.startswith(b"\x1f\x8b\x08"):
        return "gzip"
    has_zlib_header = head[0] & 0x8F == 8 and int.from_bytes(head[:2]) % 31 == 0
    # Zeros in bytes 4 to 7 are the high half of a length: an uncompressed file with a corrupt header.
    return "zlib" if has_zlib_header and head[4:8] != bytes(4) else "none"


class Decompressor:
    """Decompresses every member of a stream. On corruption it stops early and sets `error_message`."""

    def __init__(self, file: BinaryIO, head: bytes, compression: Compression) -> None:
        self.error_message = ""
        self._file = file
        self._compression = compression
        self._input = head
        self._decompressor = zlib.decompressobj(WINDOW_BITS[compression])

    def read(self, size: int) -> bytes:
        """Return at most `size` bytes. The result is empty only at the end of the stream."""
        while not self.error_message:
            self._input = self._input or self._file.read(_INPUT_BYTES)
            is_exhausted = not self._input
            if self._decompressor.eof:
                if is_exhausted:
                    break
                self._decompressor = zlib.decompressobj(WINDOW_BITS[self._compression])
            if data := self._decompress_input(size):
                return data
            if is_exhausted and not self._decompressor.eof:
                self.error_message = f"the {self._compression} stream is truncated"
        return b""

    def _decompress_input(self, size: int) -> bytes:
        checkpoint = self._decompressor.copy()
        try:
            data = self._decompressor.decompress(self._input, size)
        except zlib.error as error:
            reason = str(error).rpartition(": ")[2]
            self.error_message = f"the {self._compression} stream is corrupt ({reason})"
            # zlib discards the output of a failed call, which may contain valid records.
            recovered = bytearray()
            try:
                for offset in range(len(self._input)):
                    recovered += checkpoint.decompress(self._input[offset : offset + 1])
            except zlib.error:
                pass
            return bytes(recovered[:size])
        decompressor = self._decompressor
        self._input = decompressor.unused_data if decompressor.eof else decompressor.unconsumed_tail
        return data
