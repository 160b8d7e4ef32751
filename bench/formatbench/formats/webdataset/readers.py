"""The two ways to read WebDataset shards: through an index, or as the library streams them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any, BinaryIO

import numpy as np

from formatbench.core.batch import Batch
from formatbench.core.columns import Array, Indices, expand_runs, lengths_to_offsets
from formatbench.errors import InputError
from formatbench.formats.base import Reader, SliceReader
from formatbench.formats.common.prefetch import Prefetcher, split_into_spans
from formatbench.formats.library import translate_read_errors
from formatbench.formats.webdataset.members import DUPLICATE_SUFFIXES
from formatbench.formats.webdataset.shards import Shards, TarIndex
from formatbench.storage.local.ranges import LocalFiles
from formatbench.storage.location import Range
from formatbench.storage.spans import ContiguousByteStrings, to_byte_strings


class IndexedReader(SliceReader):
    """Reads consecutive samples in one range, and splits it into members by the index, not by tar headers."""

    reuses_buffers = False

    def __init__(self, shards: Shards) -> None:
        super().__init__(shards.schema.samples)
        self._shards, self.index = shards, TarIndex(shards)
        self._names = shards.names
        self._prefetcher = Prefetcher(shards.location)
        self._local_files = LocalFiles(shards.location.path) if shards.location.path else None

    def scan(self, parts: Sequence[range], batch_size: int) -> Iterator[Batch]:
        if self._local_files:
            yield from super().scan(parts, batch_size)
            return
        # Prefetch large ranges, across shard boundaries.
        spans = split_into_spans(parts, batch_size)
        fetched = self._prefetcher.fetch_groups(self.index.locate_blocks(*span) for span in spans)
        for span, data in zip(spans, fetched, strict=True):
            yield self._decode_blocks(data, self.index.locate_blocks(*span), *span)

    def read(self, start: int, stop: int) -> Batch:
        blocks = self.index.locate_blocks(start, stop)
        return self._decode_blocks(self._fetch_ranges(blocks, scattered=False), blocks, start, stop)

    def take(self, indices: Indices) -> Batch:
        starts, ends = self.index.get_byte_spans(*(members := self.index.get_member_bounds(indices)))
        names = map(self._names.__getitem__, (indices // self._shards.shard_size).tolist())
        sizes = ends - starts
        ranges = list(zip(names, starts.tolist(), sizes.tolist(), strict=True))
        data = self._fetch_ranges(ranges, scattered=True)
        return self._decode_members(data, lengths_to_offsets(sizes)[:-1] - starts, *members)

    def close(self) -> None:
        self._prefetcher.close()
        if self._local_files:
            self._local_files.close()

    def _fetch_ranges(self, ranges: list[Range], scattered: bool) -> Array:
        local_files = self._local_files
        return local_files.fetch(ranges, scattered) if local_files else self._shards.location.fetch(ranges)

    def _decode_blocks(self, data: Array, blocks: list[Range], start: int, stop: int) -> Batch:
        _, offsets, sizes = zip(*blocks, strict=True)
        counts = list(map(len, self._shards.split_range(range(start, stop))))
        members = self.index.first_members[start : stop + 1]
        shifts = (lengths_to_offsets(sizes)[:-1] - offsets).repeat(counts)
        return self._decode_members(data, shifts, members[:-1], members[1:])

    def _decode_members(self, data: Array, shifts: Indices, firsts: Indices, stops: Indices) -> Batch:
        """Decode samples whose offsets in `data` exceed those in their shards by `shifts`."""
        index, codec, lasts = self.index, self._shards.codec, stops - 1
        distances = range(len(codec.attachments), 0, -1)
        frame_counts = lasts - firsts - len(distances)
        with translate_read_errors(self._shards.location):
            members = [lasts - distance for distance in (*distances, 0)]
            *attachments, annotations = (
                ContiguousByteStrings(data, index.starts[rows] + shifts, index.sizes[rows])
                for rows in members
            )
            if self._shards.schema.clips:
                firsts = expand_runs(firsts, frame_counts, lengths_to_offsets(frame_counts))
                shifts = shifts.repeat(frame_counts)
            images = ContiguousByteStrings(data, index.starts[firsts] + shifts, index.sizes[firsts])
            return codec.unpack(annotations, images, frame_counts, attachments, self._shards.location)


class StreamReader(Reader):
    """Runs the two stages that `webdataset.WebDataset` applies to each shard."""

    reuses_buffers = False

    def __init__(self, shards: Shards, stages: Any) -> None:
        self._shards, self._stages = shards, stages
        self._prefetcher = Prefetcher(shards.location)

    @property
    def parts(self) -> Sequence[range]:
        return self._shards.parts

    def scan(self, parts: Sequence[range], batch_size: int) -> Iterator[Batch]:
        parts = [piece for part in parts for piece in self._shards.split_range(part)]
        if not set(self._shards.parts).issuperset(parts):
            raise InputError(f"{self._shards.location} has no index, so it can only be read in whole shards.")
        names = [self._shards.get_name(part.start // self._shards.shard_size) for part in parts]
        files = zip(parts, self._prefetcher.open_files(names), strict=True)
        samples = (sample for part, file in files for sample in self._iter_samples(part, file))
        while rows := list(islice(samples, batch_size)):
            codec = self._shards.codec
            with translate_read_errors(self._shards.location):
                annotations = to_byte_strings([sample.pop(codec.suffix) for sample in rows])
                attachments = [
                    to_byte_strings([self._strip_header(suffix, sample.pop(suffix, b"")) for sample in rows])
                    for suffix in codec.attachments
                ]
                suffixes = [[s for s in row if s[:2] != "__" and s not in DUPLICATE_SUFFIXES] for row in rows]
                members = [
                    self._strip_header(s, row[s])
                    for row, keys in zip(rows, suffixes, strict=True)
                    for s in keys
                ]
                images = to_byte_strings(members)
                frame_counts = np.array(list(map(len, suffixes)), np.int64)
                batch = codec.unpack(annotations, images, frame_counts, attachments, self._shards.location)
            yield batch

    def close(self) -> None:
        self._prefetcher.close()

    def _strip_header(self, suffix: str, member: bytes) -> memoryview:
        return memoryview(member)[self._shards.codec.get_header_bytes(suffix, member) :]

    def _iter_samples(self, part: range, file: BinaryIO) -> Iterator[dict[str, Any]]:
        name = self._shards.get_name(part.start // self._shards.shard_size)
        path, count = f"{self._shards.location}/{name}", 0
        with translate_read_errors(path), _trim_error_message(), file:
            members = self._stages.tar_file_expander([{"url": path, "stream": file}])
            for sample in islice(self._stages.group_by_keys(members), len(part)):
                count += 1
                if self._shards.codec.suffix not in sample:
                    raise ValueError("its last sample is incomplete")
                yield sample
            # tarfile does not detect a truncation between two members.
            if count < len(part):
                raise ValueError("it ends early")


@contextmanager
def _trim_error_message() -> Iterator[None]:
    """Remove the streams and samples that the library appends to the message of any exception."""
    try:
        yield
    except Exception as error:
        if error.args and isinstance(error.args[0], str):
            error.args = (error.args[0].partition(" @ <")[0],)
        raise
