"""The bytes that an MDS shard and a LitData chunk have in common. All numbers are little-endian uint32.

| Part    | Holds                                                                        |
|---------|------------------------------------------------------------------------------|
| count   | N, the number of samples                                                     |
| offsets | N + 1 file offsets: where each sample starts, and where the last ends        |
| preface | in MDS, a copy of the shard's settings as JSON, which readers skip           |
| samples | for each, the lengths of its values that need one, and then all of its values |

The functions that parse raise `ValueError` with the cause, for the caller to name the file.
"""

import struct
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from formatbench.core.columns import Array, Indices, lengths_to_offsets
from formatbench.errors import UnsupportedError

INDEX_NAME = "index.json"
WORD = np.dtype("<u4")
MAX_SHARD_BYTES = (1 << 32) - 1


class Shard(NamedTuple):
    """A shard's entry in the index."""

    name: str
    sample_count: int
    size_bytes: int


def compute_header_bytes(sample_count: int) -> int:
    return WORD.itemsize * (sample_count + 2)


def pack_header(sample_bytes: Sequence[int], preface: bytes) -> bytes:
    offsets = lengths_to_offsets(sample_bytes) + compute_header_bytes(len(sample_bytes)) + len(preface)
    if offsets[-1] > MAX_SHARD_BYTES:
        raise UnsupportedError("a shard holds under 4 GiB; lower shard=")
    return np.append(len(sample_bytes), offsets).astype(WORD).tobytes() + preface


def parse_offsets(header: bytes | Array, sample_count: int, size_bytes: int) -> Indices:
    """Return each sample's start offset and the last one's end, from the `header` of a shard."""
    if len(header) < compute_header_bytes(sample_count):
        raise ValueError(f"it is too short for the {sample_count:,} samples that {INDEX_NAME} gives it")
    values = np.frombuffer(header, WORD, sample_count + 2).astype(np.int64)
    count, offsets = values.item(0), values[1:]
    if count != sample_count:
        raise ValueError(f"it has {count:,} samples, but {INDEX_NAME} gives it {sample_count:,}")
    if offsets[0] < compute_header_bytes(sample_count) or (offsets[1:] < offsets[:-1]).any():
        raise ValueError("its offsets are out of order")
    if offsets[-1] > size_bytes:
        raise ValueError(f"its samples end at byte {offsets[-1]:,}, but it has only {size_bytes:,}")
    return offsets


def split_sample(sample: bytes, sizes: Sequence[int | None]) -> list[bytes]:
    """Split `sample` into its values. `sizes` has None for each value whose length is in the sample."""
    length_count = sizes.count(None)
    if len(sample) < WORD.itemsize * length_count:
        raise ValueError("a sample is too short for its own header")
    lengths = iter(struct.unpack_from(f"<{length_count}I", sample))
    steps = (next(lengths) if size is None else size for size in sizes)
    bounds = list(accumulate(steps, initial=WORD.itemsize * length_count))
    if bounds[-1] != len(sample):
        raise ValueError("a sample's size contradicts its header")
    return [sample[start:stop] for start, stop in pairwise(bounds)]
