"""The shards of a WebDataset store, and our index of their members."""

import tarfile
from collections.abc import Iterator
from dataclasses import dataclass

from formatbench.core.columns import Indices
from formatbench.core.schema import Schema
from formatbench.formats.common.column_files import load_arrays
from formatbench.formats.common.columnar import check_offsets
from formatbench.formats.webdataset.members import TarCodec
from formatbench.storage.location import Location, Range

MEMBERS_FILE = "index.members"
SAMPLES_FILE = "index.samples"


@dataclass(frozen=True)
class Shards:
    location: Location
    schema: Schema
    shard_size: int
    """The number of samples in each shard but the last."""
    codec: TarCodec

    @property
    def parts(self) -> list[range]:
        return list(self.split_range(range(self.schema.samples)))

    def split_range(self, indices: range) -> Iterator[range]:
        """Yield `indices` split at shard boundaries."""
        while indices:
            remaining = self.shard_size - indices.start % self.shard_size
            yield indices[:remaining]
            indices = indices[remaining:]

    def get_name(self, shard_index: int) -> str:
        return f"shard-{shard_index:06d}.tar"

    @property
    def names(self) -> list[str]:
        return [self.get_name(shard_index) for shard_index in range(len(self.parts))]


class TarIndex:
    def __init__(self, shards: Shards) -> None:
        location, schema = shards.location, shards.schema
        member_count = schema.samples + (schema["image"].items if schema.clips else schema.samples)
        member_count += schema.samples * len(shards.codec.attachments)
        files = {SAMPLES_FILE: ("int64", (schema.samples + 1,)), MEMBERS_FILE: ("int64", (member_count, 2))}
        self.first_members, table = load_arrays(location, files).values()
        check_offsets(self.first_members, schema.samples, member_count, f"{location}/{SAMPLES_FILE}")
        self.starts, self.sizes = table.T
        self._shards = shards

    def get_member_bounds(self, indices: Indices) -> tuple[Indices, Indices]:
        """Return each sample's first member, and the one after its last."""
        return self.first_members[indices], self.first_members[1:][indices]

    def get_byte_spans(self, firsts: Indices, stops: Indices) -> tuple[Indices, Indices]:
        """Return the start and end offsets in their shards of the members `firsts` up to `stops`."""
        lasts = stops - 1
        return self.starts[firsts], self.starts[lasts] + self.sizes[lasts]

    def locate_blocks(self, start: int, stop: int) -> list[Range]:
        """Return the tar blocks of samples `start:stop`, with headers and padding, as one range per shard."""
        ranges = []
        for piece in self._shards.split_range(range(start, stop)):
            shard_index, row = divmod(piece.start, self._shards.shard_size)
            first = self._get_previous_end(piece.start) if row else 0
            size = self._get_previous_end(piece.stop) - first
            ranges.append((self._shards.get_name(shard_index), first, size))
        return ranges

    def _get_previous_end(self, sample_index: int) -> int:
        member = self.first_members.item(sample_index) - 1
        end = int(self.starts[member] + self.sizes[member])
        return end + -end % tarfile.BLOCKSIZE
