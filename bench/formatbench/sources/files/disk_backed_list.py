"""An append-only list that is stored in a temporary file, with 8 bytes of memory per item."""

import os
import pickle
import tempfile
import weakref
from array import array

from formatbench.errors import FormatbenchError

_BUFFER_BYTES = 1 << 18


class DiskBackedList[T]:
    """A list of pickled items. Its anonymous file is created only when the items exceed `_BUFFER_BYTES`."""

    def __init__(self) -> None:
        self._offsets = array("q", [0])
        self._buffer, self._flushed_bytes, self._descriptor = bytearray(), 0, -1

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, index: int) -> T:
        start, stop, flushed_bytes = self._offsets[index], self._offsets[index + 1], self._flushed_bytes
        item: T = pickle.loads(
            os.pread(self._descriptor, stop - start, start)
            if start < flushed_bytes
            else self._buffer[start - flushed_bytes : stop - flushed_bytes]
        )
        return item

    def append(self, item: T) -> int:
        """Append `item` and return its index."""
        if len(self._buffer) > _BUFFER_BYTES:
            self._flush_buffer()
        self._buffer += pickle.dumps(item)
        self._offsets.append(self._flushed_bytes + len(self._buffer))
        return len(self._offsets) - 2

    def _flush_buffer(self) -> None:
        try:
            if self._descriptor < 0:
                with tempfile.TemporaryFile() as file:
                    self._descriptor = os.dup(file.fileno())
                weakref.finalize(self, os.close, self._descriptor)
            while self._buffer:
                written_bytes = os.write(self._descriptor, self._buffer)
                self._flushed_bytes += written_bytes
                del self._buffer[:written_bytes]
        except OSError as error:
            raise FormatbenchError(
                f"The annotations could not be written to {tempfile.gettempdir()} ({error.strerror}). "
                "Free some space there, or set TMPDIR to a directory on another disk."
            ) from error
