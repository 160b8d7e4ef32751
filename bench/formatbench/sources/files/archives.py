"""Open archives and gzip files, within size limits.

Images in a zip file or an uncompressed tar file are read in place. Other members are extracted to a temporary
directory. A compressed tar file allows only sequential reads, so it is extracted entirely.
"""

import errno
import gzip
import io
import lzma
import os
import re
import shutil
import tarfile
import tempfile
import weakref
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from formatbench.core.columns import Indices
from formatbench.errors import InputError
from formatbench.sources.baseline import Baseline
from formatbench.sources.files.file_types import KIND_BY_SUFFIX
from formatbench.sources.files.paths import get_basename
from formatbench.storage.faults import find_disk_full_message
from formatbench.storage.scratch import create_scratch_directory
from formatbench.stores.manifest import MANIFEST_NAME

# Photographs do not compress, MNIST compresses 5 times, and sparse float arrays about 50 times.
MAX_EXPANSION = 200
FREE_EXPANSION_BYTES = 256 << 20
MAX_MEMBERS = 5_000_000
MAX_MEMBER_DEPTH = 64

_CHUNK_BYTES = 1 << 20
_CORRUPTION_ERRORS = (zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError, EOFError)


class ArchiveMember(NamedTuple):
    """An image that is read from its archive without extraction."""

    size_bytes: int
    locator: int | zipfile.ZipInfo
    """The offset of its data in a tar file, or its entry in a zip file."""


class Archive:
    """Reads members. Each process opens the file separately, so that an instance can be forked or pickled."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._zip_files_by_pid: dict[int, zipfile.ZipFile] = {}

    def __reduce__(self) -> tuple[type[Archive], tuple[Path]]:
        return Archive, (self.path,)

    def read(self, member: ArchiveMember) -> bytes:
        with _translate_archive_errors(self.path):
            if isinstance(member.locator, int):
                with self.path.open("rb", 0) as file:
                    return os.pread(file.fileno(), member.size_bytes, member.locator)
            if (pid := os.getpid()) not in self._zip_files_by_pid:
                self._zip_files_by_pid[pid] = zipfile.ZipFile(self.path)
            return self._zip_files_by_pid[pid].read(member.locator)


@dataclass(frozen=True)
class ArchiveBaseline(Baseline):
    """Reads each image from the archive, except those without an image suffix, which were extracted."""

    archive: Archive
    images: Sequence[ArchiveMember | Path]

    def read_images(self, ids: Indices) -> Iterator[bytes]:
        for image in map(self.images.__getitem__, ids.tolist()):
            yield image.read_bytes() if isinstance(image, Path) else self.archive.read(image)


class ArchiveExtractor:
    """Extracts to a temporary directory, created on first use and removed with this object or at exit."""

    def __init__(self) -> None:
        self._archive_paths: dict[Path, Path] = {}
        self.archive: Archive | None = None
        self.members: dict[Path, ArchiveMember] = {}
        """The unextracted images in `archive`, by the paths that they would have if extracted."""

    def list_unextracted_images(self, directory: Path) -> list[str]:
        """Return the relative paths of the unextracted images, if `directory` came from `extract_archive`."""
        start = len(f"{directory}/")
        return [str(path)[start:] for path in self.members] if directory in self._archive_paths else []

    def read(self, path: Path) -> bytes:
        """Return the bytes of the file or unextracted image at `path`."""
        member = self.members.get(path)
        return self.archive.read(member) if self.archive and member else path.read_bytes()

    def get_size(self, path: Path) -> int:
        return self.members[path].size_bytes if path in self.members else path.stat().st_size

    def restore_archive_paths(self, message: str) -> str:
        """Return `message` with each temporary directory replaced by the path of its archive."""
        for target, archive in self._archive_paths.items():
            message = message.replace(str(target), str(archive))
        return message

    @cached_property
    def _scratch_directory(self) -> Path:
        stack = ExitStack()
        weakref.finalize(self, stack.close)
        return stack.enter_context(create_scratch_directory())

    def extract_archive(self, archive: Path) -> Path:
        """Extract `archive`, except the images that can be read in place, and return the directory."""
        target = Path(tempfile.mkdtemp(dir=self._scratch_directory)) / "contents"
        target.mkdir()
        self._archive_paths[target] = archive
        with archive.open("rb") as file:
            extract = _extract_zip if file.read(2) == b"PK" else _extract_tar
        with _translate_archive_errors(archive):
            self.members = extract(archive, target, _ExtractionBudget(archive, target))
            self.archive = Archive(archive)
        return target

    def decompress_file(self, path: Path) -> Path:
        """Return `path`, or the path of a decompressed copy if it is gzipped."""
        with path.open("rb") as file:
            if file.read(3) != b"\x1f\x8b\x08":
                return path
        target = Path(tempfile.mkdtemp(dir=self._scratch_directory)) / path.name
        budget = _ExtractionBudget(path, target.parent)
        with _translate_archive_errors(path), gzip.open(path) as source, target.open("wb") as output_file:
            while chunk := source.read(_CHUNK_BYTES):
                budget.add_bytes(len(chunk))
                output_file.write(chunk)
        return target


class _ExtractionBudget:
    def __init__(self, archive: Path, target: Path) -> None:
        self._archive = archive
        self._max_bytes = max(FREE_EXPANSION_BYTES, MAX_EXPANSION * archive.stat().st_size)
        self._free_bytes = shutil.disk_usage(target).free
        self._total_bytes = self._member_count = 0

    def add_bytes(self, size_bytes: int, on_disk: bool = True) -> None:
        self._total_bytes += size_bytes
        self._free_bytes -= size_bytes if on_disk else 0
        if self._total_bytes > self._max_bytes:
            raise InputError(
                f"{self._archive} expands to over {MAX_EXPANSION} times its size, which is the limit. "
                "If you trust it, unpack it yourself and name the result."
            )
        if self._free_bytes < 0:
            raise _make_disk_full_error(self._archive)

    def add_member(self, name: str, size_bytes: int, on_disk: bool = True) -> None:
        parts = name.replace("\\", "/").split("/")
        if ".." in parts or re.match(r"[/\\]|[A-Za-z]:[/\\]", name):
            raise _make_path_traversal_error(self._archive, name)
        self._member_count += 1
        if self._member_count > MAX_MEMBERS or len(parts) > MAX_MEMBER_DEPTH:
            raise InputError(
                f"{self._archive} has over {MAX_MEMBERS:,} members or {MAX_MEMBER_DEPTH} directory levels, "
                "which is the limit."
            )
        self.add_bytes(size_bytes, on_disk)


def _select_in_place_images(names: list[str]) -> set[str]:
    """Return the `names` to read in place: none if the archive may hold a store, whose reader needs files."""
    if any(get_basename(name) == MANIFEST_NAME for name in names):
        return set()
    return {name for name in names if KIND_BY_SUFFIX.get(name.rpartition(".")[2].lower()) == "image"}


def _register_member(members: dict[Path, ArchiveMember], path: Path, member: ArchiveMember) -> None:
    """Record an unextracted `member` and create its directory, which importers look for on disk."""
    if not os.path.isdir(path.parent):
        path.parent.mkdir(parents=True)
    members[path] = member


def _extract_zip(archive: Path, target: Path, budget: _ExtractionBudget) -> dict[Path, ArchiveMember]:
    members: dict[Path, ArchiveMember] = {}
    with zipfile.ZipFile(archive) as source:
        images = _select_in_place_images(source.namelist())
        # zipfile never returns more bytes than a member declares, so check the limits before any read.
        for member in source.infolist():
            budget.add_member(member.filename, member.file_size, on_disk=member.filename not in images)
            if member.flag_bits & 1:
                raise InputError(f"{archive} needs a password. Unpack it yourself and name the directory.")
        for member in source.infolist():
            in_place, member.filename = member.filename in images, _decode_zip_name(member)
            if in_place:
                _register_member(members, target / member.filename, ArchiveMember(member.file_size, member))
            elif member.filename:
                source.extract(member, target)
    return members


def _decode_zip_name(member: zipfile.ZipInfo) -> str:
    """Normalize the name: Windows tools write backslashes, and macOS writes UTF-8 without its flag."""
    name = member.filename.replace("\\", "/")
    try:
        return name if member.flag_bits & 0x800 else name.encode("cp437").decode()
    except UnicodeError:
        return name


def _extract_tar(archive: Path, target: Path, budget: _ExtractionBudget) -> dict[Path, ArchiveMember]:
    """Extract a tar file. Links become hard links to extracted files, so none can lead outside `target`."""
    links, members = [], dict[Path, ArchiveMember]()
    with tarfile.open(archive) as source:
        images = _select_in_place_tar_images(source)
        for member in source:
            budget.add_member(member.name, member.size, on_disk=member.name not in images)
            path = target / member.name
            if member.name in images and member.isfile():
                _register_member(members, path, ArchiveMember(member.size, member.offset_data))
            elif member.isfile() and (contents := source.extractfile(member)):
                path.parent.mkdir(parents=True, exist_ok=True)
                with path.open("wb") as output_file:
                    shutil.copyfileobj(contents, output_file, _CHUNK_BYTES)
            elif member.issym() or member.islnk():
                base = path.parent if member.issym() else target
                link_target = Path(os.path.normpath(base / member.linkname))
                if not link_target.is_relative_to(target):
                    raise _make_path_traversal_error(archive, member.name)
                links.append((path, link_target))
        # tarfile treats truncation between two members as the end, but a complete archive ends in zeros.
        source.fileobj.seek(source.offset)
        if source.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise EOFError("the end of the archive is missing")
        # A compressed stream is checked against its checksum only once it has been read to its end.
        while trailing_bytes := source.fileobj.read(_CHUNK_BYTES):
            budget.add_bytes(len(trailing_bytes))
    for path, link_target in links:
        if not path.exists() and not path.is_relative_to(link_target):
            files = [link_target] if link_target.is_file() else link_target.rglob("*")
            for file in list(filter(Path.is_file, files)):
                link = path / file.relative_to(link_target)
                budget.add_member(str(link.relative_to(target)), file.stat().st_size + tarfile.BLOCKSIZE)
                link.parent.mkdir(parents=True, exist_ok=True)
                os.link(file, link)
    return members


def _select_in_place_tar_images(source: tarfile.TarFile) -> set[str]:
    """Return the images to read in place: none if `source` is compressed or has links or sparse members."""
    if not isinstance(source.fileobj, io.BufferedReader):
        return set()
    members = list(islice(source, MAX_MEMBERS))
    if any(member.issym() or member.islnk() or member.issparse() for member in members):
        return set()
    return _select_in_place_images([member.name for member in members])


def _make_path_traversal_error(archive: Path, name: str) -> InputError:
    return InputError(f"{archive} is not unpacked, because its member {name} leads outside its directory.")


def _make_disk_full_error(archive: Path, cause: str = "") -> InputError:
    return InputError(
        f"{archive} does not fit in {tempfile.gettempdir()} once unpacked{cause}. "
        "Set TMPDIR to a directory with more free space."
    )


@contextmanager
def _translate_archive_errors(archive: Path) -> Iterator[None]:
    try:
        yield
    except (*_CORRUPTION_ERRORS, OSError) as error:
        if cause := find_disk_full_message(error):
            raise _make_disk_full_error(archive, f" ({cause})") from None
        # Decompressors raise OSError without an errno, and a bad offset gives EINVAL. Others are disk errors.
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
            raise
        cause = str(error).partition("\n")[0].rstrip(":")
        raise InputError(f"{archive} is truncated or corrupt ({cause}). Download it again.") from None
    except (NotImplementedError, UnicodeError) as error:
        raise InputError(f"{archive} cannot be read ({error}). Unpack it yourself.") from None
