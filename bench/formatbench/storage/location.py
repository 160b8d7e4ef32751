"""The interfaces through which a format accesses its files."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable, Sequence
from pathlib import Path
from typing import BinaryIO, Literal

from formatbench.core.columns import Array, Indices

type Range = tuple[str, int, int]
"""A file's name, the first byte, and how many bytes."""
type RowAccess = Literal["auto", "pread", "mmap"]


class RangeReader(ABC):
    """Ranged reads of one file. Each returns new uint8 memory, and raises `DamagedError` past the end."""

    size_bytes: int
    """The file's size. For a remote file it costs a request, unless a read came first."""

    @abstractmethod
    def read(self, start: int, size: int) -> Array:
        """Read one range, as part of a sequential scan."""

    @abstractmethod
    def gather(self, starts: Indices, sizes: Indices, access: RowAccess = "auto") -> Array:
        """Read and concatenate scattered ranges. `access="auto"` uses mmap for small cached ones."""

    @abstractmethod
    def rows(self, indices: Indices, row_bytes: int, start: int = 0, access: RowAccess = "auto") -> Array:
        """Read and concatenate the rows at `indices` of a table that begins at offset `start`."""

    @abstractmethod
    def close(self) -> None: ...


class Location(ABC):
    """A directory of files. Names are relative to it and use `/`."""

    url: str
    path: Path | None
    """The local directory, for libraries that open files themselves. None if the location is remote."""

    @property
    def unpinned_read_count(self) -> int:
        """The number of responses that `pin_versions` could not compare with an earlier version."""
        return 0

    def pin_versions(self) -> Location:
        """Return a location whose reads raise `InputError` if a remote file changed since its first read."""
        return self

    @abstractmethod
    def open(self, name: str, mode: Literal["rb", "wb"] = "rb") -> BinaryIO:
        """Open one file as a stream. Writing creates parent directories, and cannot seek if remote."""

    @abstractmethod
    def ranges(self, name: str) -> RangeReader: ...

    @abstractmethod
    def read_files(self, names: Sequence[str], sizes: Indices) -> Array:
        """Read and concatenate whole files of known `sizes`."""

    @abstractmethod
    def write_file(self, name: str, data: bytes | Array) -> None:
        """Write one whole file, with minimal overhead per file."""

    @abstractmethod
    def list(self) -> list[str]:
        """Return the name of every file, sorted."""

    @abstractmethod
    def sizes(self) -> dict[str, int]:
        """Return each file's size in bytes, sorted by name, from one listing."""

    @abstractmethod
    def fetch(self, requests: Sequence[Range]) -> Array:
        """Read and concatenate scattered ranges of any files. Remote requests are concurrent."""

    @abstractmethod
    def stream(self, requests: Iterable[Range]) -> Generator[Array]:
        """Yield each range in a new buffer. Remote ranges are prefetched."""

    @abstractmethod
    def write_files(self, files: Iterable[tuple[str, bytes | Array]]) -> None:
        """Write many files, concurrently if remote. A buffer may be reused once the next is requested."""

    @abstractmethod
    def child(self, name: str) -> Location:
        """Return the subdirectory `name`, which need not exist."""

    @abstractmethod
    def download(self, directory: Path) -> None:
        """Copy every file into the local `directory`."""

    @abstractmethod
    def upload(self, directory: Path) -> None:
        """Copy every file of the local `directory` to this location."""

    @abstractmethod
    def remove(self) -> None:
        """Delete the directory recursively. Use only on a directory that formatbench created."""
