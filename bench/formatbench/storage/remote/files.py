"""A remote file as a Python stream."""

import io
from typing import Any

from formatbench.storage.remote.client import Upload
from formatbench.storage.remote.event_loop import InFlightQueue, get_client, run_coroutine
from formatbench.storage.remote.versions import VersionPins, get_range

PART_BYTES = 8 << 20
# S3 takes 10,000 parts. Doubling their size this often lets a file reach its limit of 5 TB.
_PARTS_PER_DOUBLING = 1000
_FIRST_BLOCK_BYTES = 64 << 10


class RemoteFileReader(io.BufferedIOBase):
    """Makes no request until it is read. Its prefetch block doubles while reads are sequential."""

    def __init__(self, url: str, pins: VersionPins | None = None) -> None:
        self.name, self._pins = url, pins
        self._position = self._block_start = 0
        self._block = b""
        self._size_bytes: int | None = None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if whence == io.SEEK_END:
            if self._size_bytes is None:
                self._size_bytes = run_coroutine(get_client(self.name).get_size(self.name))
            offset += self._size_bytes
        elif whence == io.SEEK_CUR:
            offset += self._position
        if offset < 0:
            raise OSError(f"{self.name} has no byte {offset}")
        self._position = int(offset)
        return self._position

    def read(self, size: int | None = -1) -> bytes:
        requested_bytes = None if size is None or size < 0 else int(size)
        block_offset = self._position - self._block_start
        block_end = None if requested_bytes is None else block_offset + requested_bytes
        data = self._block[block_offset:block_end] if block_offset >= 0 else b""
        start = self._position + len(data)
        if len(data) != requested_bytes and (self._size_bytes is None or start < self._size_bytes):
            is_sequential = start == self._block_start + len(self._block)
            prefetch_bytes = min(2 * len(self._block), PART_BYTES) if is_sequential else 0
            missing_bytes = None if requested_bytes is None else requested_bytes - len(data)
            fetch_bytes = missing_bytes and max(missing_bytes, prefetch_bytes, _FIRST_BLOCK_BYTES)
            chunks, file_bytes, _ = run_coroutine(get_range(self.name, start, fetch_bytes, self._pins))
            self._block, self._block_start = b"".join(chunks), start
            self._size_bytes = self._size_bytes if file_bytes is None else file_bytes
            data += self._block[:missing_bytes]
        self._position += len(data)
        return data

    def read1(self, size: int = -1) -> bytes:
        return self.read(size if size >= 0 else _FIRST_BLOCK_BYTES)


class RemoteFileWriter(io.BufferedIOBase):
    """Uploads parts in the background while the caller writes. The file exists once `close` has returned."""

    def __init__(self, url: str) -> None:
        self.name = url
        self._buffer = bytearray()
        self._position = self._part_count = 0
        self._upload: Upload | None = None
        self._queue = InFlightQueue[None]()

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def write(self, data: Any) -> int:
        if self.closed:
            raise ValueError(f"{self.name} is closed")
        view = memoryview(data)
        remaining = view.cast("B") if view.c_contiguous and view.nbytes else memoryview(view.tobytes())
        try:
            while remaining:
                free_bytes = (PART_BYTES << self._part_count // _PARTS_PER_DOUBLING) - len(self._buffer)
                self._buffer += remaining[:free_bytes]
                if len(remaining) >= free_bytes:
                    self._send_part()
                remaining = remaining[free_bytes:]
        except BaseException:
            self.abort_upload()
            raise
        self._position += view.nbytes
        return view.nbytes

    def close(self) -> None:
        if self.closed:
            return
        try:
            if self._upload is None:
                run_coroutine(get_client(self.name).put(self.name, bytes(self._buffer)))
                return
            if self._buffer:
                self._send_part()
            while self._queue:
                self._queue.pop_result()
            run_coroutine(self._upload.finish())
        finally:
            self.abort_upload()

    def abort_upload(self) -> None:
        """Close without creating the file."""
        self._queue.cancel_requests()
        self._buffer = bytearray()
        super().close()

    def __exit__(self, error_type: type[BaseException] | None, *details: object) -> None:
        if error_type is None:
            self.close()
        else:
            self.abort_upload()

    def __del__(self) -> None:
        """Abort: an unclosed file belongs to a failed write, and must not appear after the cleanup."""
        self.abort_upload()

    def _send_part(self) -> None:
        self._upload = self._upload or run_coroutine(get_client(self.name).start_upload(self.name))
        while self._queue.is_full:
            self._queue.pop_result()
        request = self._upload.send_part(self._part_count, bytes(self._buffer))
        self._queue.submit_request(request, len(self._buffer))
        self._buffer, self._part_count = bytearray(), self._part_count + 1
