"""IDX, the format of MNIST: two zero bytes, a type, a rank, big-endian dimensions, and the values."""

import math
from dataclasses import dataclass
from difflib import SequenceMatcher
from pathlib import Path
from typing import Any

import numpy as np

from formatbench.errors import InputError
from formatbench.sources.arrays import pixels
from formatbench.sources.arrays.fixed_length import make_column_opener
from formatbench.sources.arrays.stacks import ArrayListing, ImageStack, Opener
from formatbench.sources.files.file_types import read_head
from formatbench.sources.files.paths import infer_split_tuple
from formatbench.sources.files.tree import SourceTree
from formatbench.sources.import_log import ImportLog, NoSamplesError, format_truncated_list
from formatbench.sources.listing import Listing
from formatbench.sources.options import SourceOptions

_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


@dataclass
class _IdxFile:
    name: str
    path: Path
    dtype: np.dtype[Any]
    declared_count: int
    shape: tuple[int, ...]

    @property
    def data_offset(self) -> int:
        return 8 + 4 * len(self.shape)

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def row_count(self) -> float:
        return (self.path.stat().st_size - self.data_offset) / self.row_bytes

    def make_opener(self) -> Opener:
        count, value_count = int(self.row_count), math.prod(self.shape)
        return make_column_opener(self.path, self.data_offset, count, self.row_bytes, self.dtype, value_count)


def find_files(tree: SourceTree) -> list[str]:
    return tree.list_files("idx")


def read_listing(tree: SourceTree, files: list[str], options: SourceOptions, log: ImportLog) -> Listing:
    names = files + [file for file in tree.list_siblings("idx") if not _read_header(tree, file).shape]
    idx_files = [_read_header(tree, name) for name in names]
    labels = [file for file in idx_files if not file.shape]
    stacks = [_build_stack(tree, file, labels, options, log) for file in idx_files if file.shape]
    if not stacks:
        raise NoSamplesError(
            f"{tree.root / files[0]} holds labels. Name the images file, or their directory."
        )
    return ArrayListing(stacks)


def _read_header(tree: SourceTree, name: str) -> _IdxFile:
    path = tree.extractor.decompress_file(tree.root / name)
    head = read_head(path)
    dimensions = [int.from_bytes(head[offset : offset + 4], "big") for offset in range(4, 4 + 4 * head[3], 4)]
    if head[2] not in _TYPES or not dimensions or len(head) <= 4 + 4 * len(dimensions) or not all(dimensions):
        raise InputError(f"{tree.root / name} is truncated, or its IDX header is corrupt. Download it again.")
    return _IdxFile(name, path, np.dtype(_TYPES[head[2]]), dimensions[0], tuple(dimensions[1:]))


def _build_stack(
    tree: SourceTree, images: _IdxFile, labels: list[_IdxFile], options: SourceOptions, log: ImportLog
) -> ImageStack:
    matches = [file for file in labels if file.row_count == file.declared_count == images.row_count]
    if images.row_count != images.declared_count:
        if not matches:
            raise InputError(
                f"{tree.root / images.name} is truncated or corrupt: its header declares "
                f"{images.declared_count:,} images, but it holds {images.row_count:,.6g}. Download it again."
            )
        log.count_warning(
            "IDX files whose header miscounts, counted by their size and their labels", images.name
        )
    shape = options.shape or images.shape
    if math.prod(shape) != math.prod(images.shape):
        actual = pixels.format_shape(images.shape)
        raise InputError(f"{images.name} has images of {actual}, which --shape does not fit.")
    if len(shape) == 1:
        shape = pixels.infer_row_shape(shape[0], images.name, log)
    pixels.check_shape(shape, images.name)
    splits = infer_split_tuple(images.name)
    stack = ImageStack(images.name, images.make_opener(), int(images.row_count), shape, splits)
    matches = [file for file in matches if not splits or infer_split_tuple(file.name) in ((), splits)]
    if matches:
        nearest = max(matches, key=lambda file: SequenceMatcher(None, file.name, images.name).ratio())
        with nearest.make_opener()() as values:
            stack.labels = values[:, 0].astype(np.int64)
    elif names := [file.name for file in labels if infer_split_tuple(file.name) == stack.splits]:
        raise InputError(
            f"{tree.root / images.name} has {stack.count:,} images, but {format_truncated_list(names)} is "
            "truncated or has another number of labels. Download both again."
        )
    else:
        log.count_warning("IDX files with no labels beside them", images.name)
    return stack
