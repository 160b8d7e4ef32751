"""Files of fixed-length records that do not describe themselves: an optional label, then raw pixels."""

import math
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np

from formatbench.errors import InputError
from formatbench.sources.arrays import pixels
from formatbench.sources.arrays.stacks import ArrayListing, ImageStack, Opener, check_sample_count
from formatbench.sources.files.paths import infer_split_tuple
from formatbench.sources.files.tree import SourceTree
from formatbench.sources.import_log import ImportLog
from formatbench.sources.listing import Listing
from formatbench.sources.options import SourceOptions


def find_files(tree: SourceTree) -> list[str]:
    return tree.list_files(*tree.source_files) if tree.has_explicit_files else tree.list_files("binary")


def read_listing(tree: SourceTree, files: list[str], options: SourceOptions, log: ImportLog) -> Listing:
    if options.shape is None:
        raise InputError("Fixed-length records need --shape, such as 32x32x3, and --dtype unless uint8.")
    if options.label_bytes not in (0, 1, 2, 4, 8):
        raise InputError(f"--label-bytes is {options.label_bytes}, but a label takes 1, 2, 4 or 8 bytes.")
    pixels.check_shape(options.shape, "--shape")
    dtype = pixels.parse_raw_dtype(options)
    record_bytes = options.label_bytes + math.prod(options.shape) * dtype.itemsize
    stacks = []
    for file in files:
        path = tree.extractor.decompress_file(tree.root / file)
        size = max(0, path.stat().st_size - options.header_bytes)
        count, remainder = divmod(size, record_bytes)
        if remainder or not count:
            raise InputError(
                f"{tree.root / file} holds {count:,} records of {record_bytes:,} bytes, and {remainder:,} "
                "bytes more. It is truncated, or --shape, --dtype, --header-bytes or --label-bytes is wrong."
            )
        check_sample_count(count, file)
        start = options.header_bytes + options.label_bytes
        images = make_column_opener(path, start, count, record_bytes, dtype, math.prod(options.shape))
        stacks.append(ImageStack(file, images, count, options.shape, infer_split_tuple(file)))
        if options.label_bytes:
            label = np.dtype(f"{'>' if options.byte_order == 'big' else '<'}u{options.label_bytes}")
            with make_column_opener(path, options.header_bytes, count, record_bytes, label)() as labels:
                stacks[-1].labels = labels[:, 0].astype(np.int64)
    return ArrayListing(stacks)


def make_column_opener(
    path: Path, start: int, record_count: int, stride: int, dtype: np.dtype[Any], value_count: int = 1
) -> Opener:
    """Return an opener that maps `value_count` numbers from each record. Records are `stride` bytes apart."""
    shape, strides = (record_count, value_count), (stride, dtype.itemsize)
    return lambda: nullcontext(np.ndarray(shape, dtype, np.memmap(path, mode="r"), start, strides))
