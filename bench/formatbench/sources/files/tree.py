"""List the files of a source once, grouped by kind."""

import os
import re
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, compress, filterfalse
from pathlib import Path

from formatbench.errors import InputError
from formatbench.sources.files.archives import ArchiveExtractor
from formatbench.sources.files.duplicate_datasets import remove_duplicate_datasets
from formatbench.sources.files.file_types import (
    KIND_BY_SUFFIX,
    FilesByKind,
    describe_non_data,
    detect_file_kind,
    read_head,
)
from formatbench.sources.files.path_index import PathIndex
from formatbench.sources.files.paths import (
    IMAGE_DIRECTORIES,
    get_basename,
    get_folded_stem,
    get_stem,
    infer_split,
    is_definite_mask,
    split_words,
)
from formatbench.sources.files.text import CLASS_LIST_FILE_NAMES, MAX_DEPTH, decode_text
from formatbench.stores.manifest import is_store

_IGNORED_DIRECTORY = re.compile(r"\.|(__MACOSX|@eaDir|Thumbs\.db|desktop\.ini)$", re.IGNORECASE)
# Matches complete file names only: `license plate/` is a class, and `license-1.jpg` a sample.
_DOCUMENTATION_FILE = r"README([-_.].*)?|(LICEN[CS]E|SOURCE|NOTICE|CITATION)(\.(txt|md|rst))?"
_IGNORED_FILE = re.compile(rf"{_IGNORED_DIRECTORY.pattern}|({_DOCUMENTATION_FILE})\Z", re.IGNORECASE)
_ANNOTATION_DIRECTORY = re.compile(
    r"(?i)(\w+[-_ ])?(annotations?|annots?|anns?|labels?|xmls?)([-_ ][^-_ ]+)?"
)
_ANNOTATION_KINDS = ("json", "jsonl", "xml", "csv", "txt", "yaml")
_IMAGE_DIRECTORY_WORDS = {*IMAGE_DIRECTORIES, "photos", "pictures", "pics", "frames"}
# The number of annotation files that are searched for references to a sibling directory.
_PROBE_FILE_COUNT = 8


class BrokenLinkError(OSError):
    """A symbolic link was already broken when listed, so its target was not deleted during the import."""


@dataclass
class SourceTree:
    """The files of a source. Paths are relative to `root`, with forward slashes."""

    root: Path
    source_files: FilesByKind
    """The files that the user named, or that are in the named directory, by kind."""
    nearby_files: FilesByKind
    """`source_files` and the surrounding files, which are searched for images and class names."""
    image_root: Path
    images: list[str]
    """The images that annotations may refer to, relative to `image_root`."""
    has_explicit_files: bool = False
    """Whether the user named files rather than a directory."""
    extractor: ArchiveExtractor = field(default_factory=ArchiveExtractor)
    duplicate_directories: list[str] = field(default_factory=list)
    """Directories that were excluded because they duplicate the dataset around them."""
    broken_links: set[Path] = field(default_factory=set)
    """The symbolic links that were broken when they were listed."""
    source_paths: Sequence[Path] = ()
    """The directory or files that the user named. Empty for an archive."""

    def list_files(self, *kinds: str) -> list[str]:
        return list(chain.from_iterable(self.source_files.get(kind, ()) for kind in kinds))

    def list_nearby_files(self, *kinds: str) -> list[str]:
        return list(chain.from_iterable(self.nearby_files.get(kind, ()) for kind in kinds))

    def list_class_files(self) -> list[str]:
        """Return the nearby files that list class names."""
        texts = self.list_nearby_files("txt")
        texts = [file for file in texts if get_basename(file).lower() in CLASS_LIST_FILE_NAMES]
        return texts + self.list_nearby_files("names")

    @cached_property
    def _stems(self) -> PathIndex:
        return PathIndex(self.images, get_folded_stem)

    def has_image(self, file: str) -> bool:
        """Return whether `file` is named after one of `images`, as `a.xml` and `a.jpg.xml` are."""
        if (stem := get_folded_stem(file)) in self._stems:
            return True
        return KIND_BY_SUFFIX.get(stem.rpartition(".")[2]) == "image" and get_stem(stem) in self._stems

    @cached_property
    def unpaired_text_files(self) -> set[str]:
        """The `.txt` files, here or nearby, that are not named after an image."""
        nearby = () if self.nearby_files is self.source_files else self.list_nearby_files("txt")
        return set(filterfalse(self.has_image, chain(self.list_files("txt"), nearby)))

    def filter_by_signature(self, signature: re.Pattern[bytes], files: list[str]) -> list[str]:
        """Return the `files` whose head matches. Of many files, probably one per image, less is read."""
        head_bytes = 1 << 20 if len(files) <= 100 else None
        heads = (read_head(self.root / file, head_bytes).replace(b"\0", b"") for file in files)
        return list(compress(files, map(signature.match, heads)))

    def read_image(self, image: str) -> bytes | OSError:
        """Return the bytes of `image`, or the error that prevents reading it."""
        try:
            return self.extractor.read(path := self.image_root / image)
        except OSError as error:
            return BrokenLinkError(error.errno, error.strerror) if path in self.broken_links else error

    def list_siblings(self, kind: str) -> list[str]:
        """Return the files of `kind` beside those that the user named, such as an image array's labels."""
        explicit_files = set(self.list_files(kind)) if self.has_explicit_files else set()
        directories = {(self.root / file).parent for file in explicit_files}
        paths = (path for path in chain(*map(Path.iterdir, directories)) if not _is_ignored_file(path.name))
        matches = (path for path in paths if _get_file_kind(path) == kind)
        return sorted({path.relative_to(self.root).as_posix() for path in matches} - explicit_files)


def scan_directory(
    directory: Path, images: Path | None, extractor: ArchiveExtractor | None = None
) -> SourceTree:
    """List `directory`. If it is an extracted archive, `extractor` has its unextracted images."""
    broken_links = set[Path]()
    files, extractor = _list_files_by_kind(directory, broken_links), extractor or ArchiveExtractor()
    if unextracted := list(filterfalse(_is_ignored_path, extractor.list_unextracted_images(directory))):
        files["image"] = sorted([*files.get("image", ()), *unextracted])
    root, nearby = (directory, files) if images else _extend_root_to_images(directory, files, broken_links)
    if root == directory:
        files, duplicates = remove_duplicate_datasets(directory, files, extractor)
        tree = _build_tree(root, files, files, images, broken_links)
        return replace(tree, duplicate_directories=duplicates)
    files = _add_prefix(directory.relative_to(root).as_posix(), files)
    return _build_tree(root, files, nearby, images, broken_links)


def scan_files(files: Sequence[Path], images: Path | None) -> SourceTree:
    """List the `files` that the user named, detecting their kind from their content."""
    selected = [file for file in files if len(files) == 1 or not _is_ignored_file(file.name)]
    kinds = {file: _detect_explicit_file_kind(file) for file in selected}
    root = Path(os.path.commonpath([file.parent for file in files]))
    broken_links = set[Path]()
    has_annotations = any(kind in _ANNOTATION_KINDS for kind in kinds.values())
    nearby_files = _list_files_by_kind(root, broken_links) if has_annotations else {}
    if not images:
        root, nearby_files = _extend_root_to_images(root, nearby_files, broken_links)
    source_files = defaultdict(list)
    for file, kind in kinds.items():
        source_files[kind].append(file.relative_to(root).as_posix())
    tree = _build_tree(root, source_files, nearby_files or source_files, images, broken_links)
    return replace(tree, has_explicit_files=True)


def _build_tree(
    root: Path, files: FilesByKind, nearby: FilesByKind, images: Path | None, broken_links: set[Path]
) -> SourceTree:
    if images and not images.is_dir():
        raise InputError(f"--images is {images}, which is not a directory.")
    image_files = (_list_files_by_kind(images, broken_links) if images else nearby).get("image", [])
    return SourceTree(root, files, nearby, images or root, image_files, broken_links=broken_links)


def _is_ignored_file(file: str) -> bool:
    return bool(_IGNORED_FILE.match(file))


def _is_ignored_path(path: str) -> bool:
    *directories, name = path.split("/")
    return _is_ignored_file(name) or any(map(_IGNORED_DIRECTORY.match, directories))


def _extend_root_to_images(
    directory: Path, files_by_kind: FilesByKind, broken_links: set[Path]
) -> tuple[Path, FilesByKind]:
    """Return a root and its files: `directory`, or an ancestor if it has annotations and no images."""
    annotations = [file for kind in _ANNOTATION_KINDS for file in files_by_kind.get(kind, ())]
    if not annotations or not all(map(is_definite_mask, files_by_kind.get("image", ()))):
        return directory, files_by_kind
    for inner in (directory, directory.parent) if infer_split(directory.name) else (directory,):
        if _ANNOTATION_DIRECTORY.fullmatch(inner.name):
            return inner.parent, _list_files_by_kind(inner.parent, broken_links)
    if files_by_kind.keys() - {*_ANNOTATION_KINDS, "image", "aside", "names", "text"}:
        return directory, files_by_kind
    # The parent may be a home directory, so list only siblings that are named for images or referenced.
    heads = b"".join(read_head(directory / file) for file in annotations[:_PROBE_FILE_COUNT])
    heads = heads.replace(b"\\", b"/")
    images: list[str] = []
    for sibling in sorted(directory.parent.glob("*/")):
        words = set(split_words(sibling.name))
        is_image_directory = words <= _IMAGE_DIRECTORY_WORDS and bool(words or infer_split(sibling.name))
        if sibling != directory and (is_image_directory or os.fsencode(f"../{sibling.name}/") in heads):
            images += _add_prefix(sibling.name, _list_files_by_kind(sibling, broken_links)).get("image", ())
    if not images:
        return directory, files_by_kind
    nearby_files = _add_prefix(directory.name, files_by_kind)
    return directory.parent, nearby_files | {"image": sorted([*images, *nearby_files.get("image", ())])}


def _add_prefix(prefix: str, files_by_kind: FilesByKind) -> FilesByKind:
    return {kind: [f"{prefix}/{path}" for path in paths] for kind, paths in files_by_kind.items()}


def _detect_explicit_file_kind(file: Path) -> str:
    kind = detect_file_kind(file)
    by_suffix = KIND_BY_SUFFIX.get(file.suffix[1:].lower())
    if kind == "non-data":
        raise InputError(f"{file} is {describe_non_data(read_head(file))}.")
    if kind == "text" and by_suffix not in _ANNOTATION_KINDS:
        start = decode_text(read_head(file), file).lstrip()[:1]
        return {"{": "json", "<": "xml"}.get(start, "csv")
    return by_suffix or kind if kind in ("text", "binary") else kind


def _list_files_by_kind(directory: Path, broken_links: set[Path]) -> FilesByKind:
    files_by_kind = defaultdict(list)
    for path, kind in _walk_directory(directory, broken_links):
        _, dot, suffix = path.rpartition(".")
        kind = kind or (dot and KIND_BY_SUFFIX.get(suffix.lower())) or _get_file_kind(directory / path)
        files_by_kind[kind].append(path)
    for paths in files_by_kind.values():
        paths.sort()
    return dict(sorted(files_by_kind.items(), key=lambda pair: pair[1][0]))


def _get_file_kind(path: Path) -> str:
    try:
        kind = KIND_BY_SUFFIX.get(path.suffix[1:].lower())
        return kind or (detect_file_kind(path) if path.is_file() else "unreadable")
    except OSError:
        return "unreadable"


def _walk_directory(root: Path, broken_links: set[Path]) -> Iterator[tuple[str, str]]:
    """Yield (path, "") for every file, and (path, kind) for each directory that is a `store` or `unreadable`.

    Symbolic links are followed, but each directory is visited once, by its real name if that is in the tree.
    Broken links are added to `broken_links`.
    """
    seen = {_get_inode_key(ancestor) for ancestor in root.resolve().parents}
    pending = deque([""])
    while pending:
        prefix = pending.popleft()
        if (identity := _get_inode_key(root / prefix)) in seen:
            continue
        seen.add(identity)
        if prefix.count("/") > MAX_DEPTH:
            raise InputError(f"{root} has directories nested over {MAX_DEPTH} deep, which is the limit.")
        if prefix and not os.access(root / prefix, os.R_OK | os.X_OK):
            yield prefix, "unreadable"
            continue
        if prefix and is_store(root / prefix):
            yield prefix, "store"
            continue
        directories = []
        with os.scandir(root / prefix) as entries:
            for entry in entries:
                # A broken link is listed, so that it is reported rather than overlooked.
                if is_broken := entry.is_symlink() and not os.path.exists(entry):
                    broken_links.add(Path(entry))
                if is_broken or entry.is_file():
                    if not _IGNORED_FILE.match(name := entry.name):
                        yield prefix + name, ""
                elif not _IGNORED_DIRECTORY.match(entry.name) and entry.is_dir():
                    directories.append((entry.name, entry.is_symlink()))
        for name, is_symlink in sorted(directories):
            (pending.append if is_symlink else pending.appendleft)(f"{prefix}{name}/")


def _get_inode_key(directory: Path) -> tuple[int, int]:
    status = directory.stat()
    return status.st_dev, status.st_ino
