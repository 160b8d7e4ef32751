"""Read a source's files, local or remote, compressed or not, within size limits."""

import bz2
import gzip
import io
import lzma
from collections.abc import Iterable, Iterator, Mapping
from compression import zstd
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from formatbench.errors import DamagedError, InputError, UnsupportedError
from formatbench.formats.common.arrow_columns import PYARROW
from formatbench.formats.common.prefetch import Prefetcher
from formatbench.formats.library import Library, translate_read_errors
from formatbench.sources.files.archives import FREE_EXPANSION_BYTES, MAX_EXPANSION
from formatbench.sources.files.tree import SourceTree
from formatbench.storage.local.location import LocalLocation
from formatbench.storage.location import Location

# The raw pixels of the largest image that is decoded fit in this.
MAX_RECORD_BYTES = 512 << 20

_CHUNK_BYTES = 1 << 20
_OPENERS: dict[str, Any] = {"gzip": gzip.open, "bz2": bz2.open, "xz": lzma.open, "zstd": zstd.open}
_SIGNATURES = {b"\x1f\x8b\x08": "gzip", b"BZh9": "bz2", b"\xfd7zXZ\0": "xz", b"\x28\xb5\x2f\xfd": "zstd"}


@dataclass(frozen=True)
class SourceFiles:
    """A source's files, by names relative to `location`."""

    location: Location
    kinds: Mapping[str, list[str]]
    """The files that the user named, or that the named directory contains, by kind."""
    has_named_files: bool = False
    """Whether the user named files, rather than a directory."""
    remote_sizes: Mapping[str, int] | None = None
    """The size in bytes of every remote file. Local sizes are read on demand."""

    @classmethod
    def from_tree(cls, tree: SourceTree) -> SourceFiles:
        return cls(LocalLocation(tree.root), tree.source_files, tree.has_explicit_files)

    def list_by_kind(self, kind: str) -> list[str]:
        return self.kinds.get(kind, [])

    def get_full_path(self, name: str) -> str:
        return f"{self.location}/{name}"

    def has_file(self, name: str) -> bool:
        if self.remote_sizes is not None:
            return name in self.remote_sizes
        return self._get_local_path(name).is_file()

    def get_size(self, name: str) -> int:
        if {"", ".."} & set(name.split("/")) or "\0" in name:
            raise InputError(f"{self.location} has an index that leads outside its directory ({name!r}).")
        if not self.has_file(name):
            raise DamagedError(f"{self.get_full_path(name)} is missing. Copy or download the dataset again.")
        if self.remote_sizes is not None:
            return self.remote_sizes[name]
        return self._get_local_path(name).stat().st_size

    def read_head(self, name: str, size_bytes: int) -> bytes:
        return self.location.fetch([(name, 0, min(size_bytes, self.get_size(name)))]).tobytes()

    def read(self, name: str) -> bytes:
        return self.read_head(name, check_size(self.get_size(name)))

    def detect_compression(self, name: str) -> str | None:
        """Return the compression codec of the file `name`, detected from its signature."""
        head = self.read_head(name, 6)
        head = b"BZh9" if head[:3] == b"BZh" and head[3:4].isdigit() else head
        return next((codec for signature, codec in _SIGNATURES.items() if head.startswith(signature)), None)

    def get_expansion_limit(self, name: str) -> int:
        """Return the maximum decompressed size of the file `name`, in bytes."""
        return max(FREE_EXPANSION_BYTES, MAX_EXPANSION * self.get_size(name))

    @contextmanager
    def open_stream(self, name: str, codec: str | None = None) -> Iterator[ForwardReader]:
        """Open `name` for sequential reading. A remote file is prefetched."""
        size_bytes = self.get_size(name)
        with ExitStack() as stack:
            file: Any
            if self.location.path:
                file = stack.enter_context(self.location.open(name))
            else:
                prefetcher = stack.enter_context(closing(Prefetcher(self.location)))
                ranges = prefetcher.open_ranges([(name, 0, size_bytes)])
                file = next(ranges)
            if codec:
                file = stack.enter_context(self._open_decompressor(file, name, codec))
            is_seekable = bool(self.location.path) and not codec
            yield ForwardReader(file, self.get_expansion_limit(name), is_seekable)

    def read_ranges(
        self, name: str, spans: Iterable[tuple[int, int]], codec: str | None = None
    ) -> Iterator[bytes]:
        """Yield the bytes of each `(start, stop)` in `spans`, which must ascend and be in bounds."""
        if codec:
            with self.open_stream(name, codec) as file:
                for start, stop in spans:
                    file.seek(start)
                    yield file.read_exactly(stop - start)
            return
        with closing(Prefetcher(self.location)) as streams:
            groups = ([(name, start, check_size(stop - start))] for start, stop in spans)
            for data in streams.fetch_groups(groups):
                yield data.tobytes()

    def _get_local_path(self, name: str) -> Path:
        assert self.location.path
        return self.location.path / name

    def _open_decompressor(self, file: Any, name: str, codec: str) -> Any:
        if codec in _OPENERS:
            return _OPENERS[codec](file)
        pa = require_library(PYARROW, self.get_full_path(name))
        if codec != "snappy":
            return pa.CompressedInputStream(file, codec)
        # pyarrow cannot stream Snappy. The data starts with its decompressed size as a varint.
        data, size_bytes = self.read(name), 0
        for index, byte in enumerate(data[:5]):
            size_bytes |= (byte & 0x7F) << 7 * index
            if byte < 0x80:
                break
        check_size(size_bytes, self.get_expansion_limit(name))
        return io.BytesIO(pa.decompress(data, size_bytes, codec, True))


class ForwardReader:
    """A forward-only reader. It reads in chunks, so a false length field allocates no extra memory."""

    def __init__(self, file: Any, max_bytes: int, is_seekable: bool) -> None:
        self._file, self._max_bytes, self._is_seekable = file, max_bytes, is_seekable
        self._position = 0
        self.last_read = b""
        """The result of the last `read`."""

    def tell(self) -> int:
        return self._position

    def seek(self, position: int) -> None:
        if position < self._position:
            raise ValueError("a size or an offset in it leads backwards")
        if self._is_seekable:
            self._position = self._file.seek(position)
        while self._position < position and self.read(min(position - self._position, _CHUNK_BYTES)):
            pass

    def read(self, size: int) -> bytes:
        chunks, stop = [], self._position + check_size(size)
        while self._position < stop and (chunk := self._file.read(min(stop - self._position, _CHUNK_BYTES))):
            chunks.append(chunk)
            self._position += len(chunk)
            if self._position > self._max_bytes:
                raise ValueError(f"it expands to over {MAX_EXPANSION} times its size, which is the limit")
        self.last_read = b"".join(chunks)
        return self.last_read

    def read_exactly(self, size: int) -> bytes:
        if len(self.read(size)) < size:
            raise ValueError("it ends early")
        return self.last_read

    def drain(self) -> None:
        """Read a compressed stream to its end, which verifies its checksum."""
        while not self._is_seekable and self.read(_CHUNK_BYTES):
            pass


def check_size(size_bytes: int, max_bytes: int = MAX_RECORD_BYTES) -> int:
    if not 0 <= size_bytes <= max_bytes:
        raise ValueError(f"it claims {size_bytes:,} bytes for one piece, where the limit is {max_bytes:,}")
    return size_bytes


def decompress_zstd(data: bytes) -> bytes:
    max_bytes = min(max(FREE_EXPANSION_BYTES, MAX_EXPANSION * len(data)), MAX_RECORD_BYTES - 1)
    with zstd.open(io.BytesIO(data)) as file:
        return ForwardReader(file, max_bytes, is_seekable=False).read(MAX_RECORD_BYTES)


def require_library(library: Library, error_context: str) -> Any:
    try:
        return library.get_module()
    except UnsupportedError as error:
        raise InputError(f"{error_context} cannot be read, because {error}") from error


translate_corruption_errors = partial(
    translate_read_errors, template="{} is truncated or corrupt ({}). Copy or download it again."
)
