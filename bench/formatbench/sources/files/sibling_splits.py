"""Find the other splits of a source that is one split, such as `train/` beside `val/`."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from formatbench.sources.files.paths import infer_split, split_words, strip_split
from formatbench.sources.files.tree import SourceTree, scan_directory, scan_files

# The Hugging Face Hub appends a hash to the shard count.
_SHARD_COUNT = re.compile(r"-of-\d+[^.]*")


def iter_sibling_trees(paths: Sequence[Path], images: Path | None) -> Iterator[SourceTree]:
    """Yield the files of the splits beside `paths`, whose name or whose parent's name has a split."""
    if not paths or not infer_split(f"{paths[0].parent.name}/{paths[0].name}"):
        return
    source, parent = paths[0], paths[0].parent
    directories = _list_counterparts(parent, parent.parent) if infer_split(parent.name) else [parent]
    siblings = {path for directory in directories for path in _list_counterparts(source, directory)}
    siblings -= set(paths)
    images = images.absolute().parent if images and infer_split(images.name) else images
    if source.is_dir():
        yield from (scan_directory(directory, images) for directory in sorted(siblings))
    elif siblings:
        yield scan_files(sorted(siblings), images)


def _list_counterparts(path: Path, directory: Path) -> list[Path]:
    """Return the entries of `directory` named as `path` is, apart from the split and a file's numbers."""
    is_directory = path.is_dir()

    def get_key(name: str) -> tuple[bool, object]:
        remainder = strip_split(name).lower() if is_directory else split_words(_SHARD_COUNT.sub("", name))
        return bool(infer_split(name)) and not name.startswith("."), remainder

    key = get_key(path.name)
    matches = (entry for entry in directory.glob("*") if get_key(entry.name) == key)
    return [entry for entry in matches if os.access(entry, os.R_OK) and entry.is_dir() == is_directory]
