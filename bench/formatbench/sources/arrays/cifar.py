"""CIFAR's binary files: one label byte (two in CIFAR-100), then 32×32 pixels in planar RGB."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np

from formatbench.core.columns import Array
from formatbench.errors import InputError
from formatbench.sources.arrays.fixed_length import make_column_opener
from formatbench.sources.arrays.stacks import ArrayListing, ImageStack
from formatbench.sources.files.paths import get_basename, infer_split_tuple
from formatbench.sources.files.text import read_class_names
from formatbench.sources.files.tree import SourceTree
from formatbench.sources.import_log import ImportLog, NoSamplesError
from formatbench.sources.listing import Listing
from formatbench.sources.options import SourceOptions

_PIXEL_BYTES = 3 * 32 * 32
_BYTE = np.dtype(np.uint8)
_MAX_CLASS_COUNT = 100
_CLASS_NAME_FILES = {1: "batches.meta.txt", 2: "fine_label_names.txt"}


def find_files(tree: SourceTree) -> list[str]:
    files = tree.list_files("binary")
    sizes = {file: _read_content_size(tree.root / file) for file in files}
    matches = [file for file, size in sizes.items() if not size % 3073 or not size % 3074]
    # Include siblings of another size, so that a truncated batch is rejected rather than ignored.
    return [file for file in files if file in matches or (matches and ".bin" in get_basename(file))]


def read_listing(tree: SourceTree, files: list[str], options: SourceOptions, log: ImportLog) -> Listing:
    stacks: list[ImageStack] = []
    label_bytes = 0
    for file in files:
        path = tree.extractor.decompress_file(tree.root / file)
        if (parsed := _read_labels(path)) is None:
            raise (InputError if stacks else NoSamplesError)(
                f"{tree.root / file} is not a whole CIFAR batch. If it is not truncated, describe its "
                "records with --shape, --dtype and --label-bytes."
            )
        label_bytes, labels = parsed
        record_bytes = label_bytes + _PIXEL_BYTES
        images = make_column_opener(path, label_bytes, len(labels), record_bytes, _BYTE, _PIXEL_BYTES)
        splits = ("train",) if get_basename(file).startswith("data_batch") else infer_split_tuple(file)
        stacks.append(ImageStack(file, images, len(labels), (3, 32, 32), splits, labels=labels))
        if label_bytes == 2:
            stacks[-1].extras["coarse_label"] = partial(_open_coarse_labels, path, len(labels))
    listing = ArrayListing(stacks)
    if (names := (tree.root / files[0]).with_name(_CLASS_NAME_FILES[label_bytes])).is_file():
        log.mark_used(names.relative_to(tree.root).as_posix())
        listing.label_names = tuple(read_class_names(names).values())
    return listing


@contextmanager
def _open_coarse_labels(path: Path, count: int) -> Iterator[Array]:
    with make_column_opener(path, 0, count, 2 + _PIXEL_BYTES, _BYTE)() as labels:
        yield labels[:, 0]


def _read_content_size(path: Path) -> int:
    """Return the uncompressed size of `path`, which a gzip file stores in its trailer."""
    with path.open("rb") as file:
        if file.read(3) != b"\x1f\x8b\x08" or path.stat().st_size < 8:
            return path.stat().st_size
        file.seek(-4, 2)
        return int.from_bytes(file.read(), "little")


def _read_labels(path: Path) -> tuple[int, Array] | None:
    for label_bytes in (1, 2):
        record_bytes = label_bytes + _PIXEL_BYTES
        count, remainder = divmod(path.stat().st_size, record_bytes)
        if count and not remainder:
            with make_column_opener(path, 0, count, record_bytes, _BYTE, label_bytes)() as labels:
                if labels.max() < _MAX_CLASS_COUNT:
                    return label_bytes, labels[:, -1].astype(np.int64)
    return None
