"""Detect a duplicate of a dataset nested inside it, as left by extracting an archive twice."""

import filecmp
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from formatbench.sources.files.archives import ArchiveExtractor
from formatbench.sources.files.file_types import DATA_KINDS, FilesByKind
from formatbench.sources.files.paths import get_directory
from formatbench.sources.import_log import ImportLog

_SAMPLE_KINDS = ("image", *DATA_KINDS, "binary")
# Every file is compared by its path and size, and this many of each kind by their bytes too.
_COMPARED_FILE_COUNT = 16


def remove_duplicate_datasets(
    root: Path, files: FilesByKind, extractor: ArchiveExtractor
) -> tuple[FilesByKind, list[str]]:
    """Return `files` without each directory that duplicates all samples around it, and those directories."""
    duplicates: list[str] = []
    while True:
        pairs = _iter_duplicate_candidates(files)
        matches = (inner for outer, inner in pairs if _is_duplicate(root, files, outer, inner, extractor))
        if not (prefix := next(matches, "")):
            return files, duplicates
        duplicates.append(prefix)
        remaining = {kind: [path for path in files[kind] if not path.startswith(prefix)] for kind in files}
        files = {kind: paths for kind, paths in remaining.items() if paths}


def remove_gzipped_duplicates(files: list[str], log: ImportLog) -> list[str]:
    duplicates = {file for file in files if file.endswith(".gz")}
    duplicates = duplicates and duplicates.intersection(f"{file}.gz" for file in files)
    for duplicate in sorted(duplicates):
        log.count_stray("Gzipped files beside a plain one of the same name, which were not read", duplicate)
    return [file for file in files if file not in duplicates] if duplicates else files


def _iter_duplicate_candidates(files: FilesByKind) -> Iterator[tuple[str, str]]:
    """Yield the (outer, inner) prefixes where the inner has exactly half of the outer's sample files."""
    counts: Counter[str] = Counter()
    directories = Counter(get_directory(path) for kind in _SAMPLE_KINDS for path in files.get(kind, ()))
    for directory, count in directories.items():
        counts.update(dict.fromkeys(_list_prefixes(f"{directory}/"), count))
    for inner, count in counts.items():
        yield from ((outer, inner) for outer in _list_prefixes(inner) if counts[outer] == 2 * count)


def _list_prefixes(prefix: str) -> list[str]:
    return ["", *(prefix[: i + 1] for i, character in enumerate(prefix) if i and character == "/")]


def _is_duplicate(
    root: Path, files: FilesByKind, outer: str, inner: str, extractor: ArchiveExtractor
) -> bool:
    for paths in files.values():
        pairs = []
        # The paths are sorted, and "0" is the first character after "/".
        for path in paths[bisect_left(paths, inner) : bisect_left(paths, f"{inner[:-1]}0")]:
            original = outer + path.removeprefix(inner)
            if original.startswith(inner) or not _are_files_equal(root / path, root / original, extractor):
                return False
            pairs.append((root / path, root / original))
        sampled_pairs = pairs[:: len(pairs) // _COMPARED_FILE_COUNT + 1]
        if not all(_are_files_equal(*pair, extractor, compare_bytes=True) for pair in sampled_pairs):
            return False
    return True


def _are_files_equal(a: Path, b: Path, extractor: ArchiveExtractor, compare_bytes: bool = False) -> bool:
    try:
        if not compare_bytes:
            return extractor.get_size(a) == extractor.get_size(b)
        return filecmp.cmp(a, b, False) if a.exists() else extractor.read(a) == extractor.read(b)
    except OSError:
        return False
