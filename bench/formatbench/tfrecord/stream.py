"""Split a stream into verified records, block by block. It avoids mmap, so truncation cannot crash it."""

import io
import mmap
from collections.abc import Callable, Iterator
from typing import BinaryIO, cast

import numpy as np

from formatbench.core.columns import Array
from formatbench.errors import DamagedError
from formatbench.tfrecord.compression import Compression, Decompressor, detect_compression
from formatbench.tfrecord.framing import FRAMING_BYTES, HEADER_BYTES, MAX_RECORD_BYTES, find_records
from formatbench.tfrecord.records import Records

# Small enough to stay in the processor's cache between reading and checking.
BLOCK_BYTES = 1 << 20
_MAX_SPAN_COUNT = 4096


class RecordStream:
    """Iterates over the records of an open file in chunks. It yields all valid records before raising."""

    def __init__(self, file: BinaryIO, name: str, *, check_crc: bool = True, fast: bool = True) -> None:
        self._file = file
        self._name = name
        self._check_crc = check_crc
        self._fast = fast
        self._size: int | None = None
        if file.seekable():
            self._size = file.seek(0, io.SEEK_END)
            file.seek(0)
        self._head = file.read(HEADER_BYTES)
        self.compression: Compression = detect_compression(self._head)
        self._decompressor: Decompressor | None = None
        if self.compression != "none":
            self._decompressor = Decompressor(file, self._head, self.compression)
            self._head, self._size = b"", None
        self._record_count = 0
        self._offset = 0

    def __iter__(self) -> Iterator[Records]:
        remainder: Array = np.frombuffer(self._head, np.uint8)
        read_size, is_at_end = BLOCK_BYTES, False
        while not is_at_end:
            block = self._read_block(remainder, read_size)
            is_at_end = len(block) < len(remainder) + read_size
            position, count = 0, _MAX_SPAN_COUNT
            while count == _MAX_SPAN_COUNT:
                spans = np.empty((_MAX_SPAN_COUNT, 3), np.int64)
                count, end, error_message = find_records(block, position, spans, self._check_crc, self._fast)
                if count:
                    yield Records([block], spans[:count], _make_row_describer(self._name, self._record_count))
                self._record_count += count
                self._offset += end - position
                position = end
                if error_message:
                    is_bad_header = error_message.endswith("length does not match")
                    raise self._build_error(error_message, is_bad_header=is_bad_header)
            remainder = block[position:]
            read_size = self._compute_read_size(remainder)
        self._check_end(remainder)

    def _read_block(self, remainder: Array, read_size: int) -> Array:
        size = len(remainder) + read_size
        memory = np.empty(size + mmap.PAGESIZE, np.uint8)
        # The kernel copies fastest when the buffer and the file have the same offset within a page.
        block = memory[(self._offset - memory.ctypes.data) % mmap.PAGESIZE :][:size]
        block[: len(remainder)] = remainder
        view, filled_bytes = block.data, len(remainder)
        while filled_bytes < size:
            if self._decompressor:
                data = self._decompressor.read(size - filled_bytes)
                bytes_read = len(data)
                view[filled_bytes : filled_bytes + bytes_read] = data
            else:
                bytes_read = cast(io.BufferedIOBase, self._file).readinto(view[filled_bytes:])
            if not bytes_read:
                break
            filled_bytes += bytes_read
        return block[:filled_bytes]

    def _compute_read_size(self, remainder: Array) -> int:
        if len(remainder) < HEADER_BYTES:
            return BLOCK_BYTES
        length = _read_length(remainder)
        if self._size is not None and self._offset + length + FRAMING_BYTES > self._size:
            raise self._build_truncation_error(length, self._size - self._offset)
        if length > MAX_RECORD_BYTES:
            raise self._build_error(f"it claims {length:,} bytes, and the limit is {MAX_RECORD_BYTES:,}")
        missing_bytes = length + FRAMING_BYTES - len(remainder)
        # Without a file size to validate the length, the buffer at most doubles as data arrives.
        limit = missing_bytes if self._size is not None else len(remainder)
        return max(BLOCK_BYTES, min(missing_bytes, limit))

    def _check_end(self, remainder: Array) -> None:
        if self._decompressor and self._decompressor.error_message:
            raise self._build_error(self._decompressor.error_message)
        if len(remainder) >= HEADER_BYTES:
            raise self._build_truncation_error(_read_length(remainder), len(remainder))
        if len(remainder):
            cause = f"the file ends {len(remainder)} bytes into its 12-byte header"
            raise self._build_error(cause, is_bad_header=True)
        if self._size is not None and self._offset < self._size:
            raise self._build_error(f"the file had {self._size:,} bytes, and shrank while it was read")

    def _build_truncation_error(self, length: int, remaining_bytes: int) -> DamagedError:
        return self._build_error(
            f"the file is truncated: the record takes {length + FRAMING_BYTES:,} bytes, "
            f"and {remaining_bytes:,} are left"
        )

    def _build_error(self, cause: str, *, is_bad_header: bool = False) -> DamagedError:
        preceding = {0: "No record before it is", 1: "The 1 record before it is"}.get(
            self._record_count, f"The {self._record_count:,} records before it are"
        )
        remedy = "Copy or write the file again."
        if is_bad_header and not self._record_count:
            remedy = "This is probably not a TFRecord file."
        offset_suffix = " of the decompressed data" if self._decompressor else ""
        return DamagedError(
            f"{self._name}, record {self._record_count} at byte {self._offset:,}{offset_suffix}: "
            f"{cause}. {preceding} valid. {remedy}"
        )


def _make_row_describer(name: str, first_index: int) -> Callable[[int], str]:
    """Return a function that names a row in errors. Row 0 is record `first_index` of the file `name`."""
    return lambda row: f"{name}, record {first_index + row}"


def _read_length(header: Array) -> int:
    return int.from_bytes(header[:8].tobytes(), "little")
