"""The base of `mds` and `litdata`: shards of samples, each preceded by a table of offsets."""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, ClassVar, Literal, Self

from formatbench.core.batch import Batch
from formatbench.core.schema import Schema
from formatbench.errors import InputError, UnsupportedError
from formatbench.formats.base import Abilities, Format, Reader
from formatbench.formats.library import (
    Library,
    check_group_size,
    count_samples_in,
    get_local_path,
    translate_read_errors,
)
from formatbench.formats.offset_shards.codec import SampleCodec
from formatbench.formats.offset_shards.layout import INDEX_NAME, Shard, compute_header_bytes, pack_header
from formatbench.formats.offset_shards.reader import LibraryReader, ShardReader
from formatbench.formats.size_breakdown import Inventory, Ledger
from formatbench.storage.location import Location

# The default of MDSWriter, and what LitData's guides advise.
_SHARD_BYTES = 64 << 20


@dataclass(frozen=True, kw_only=True)
class OffsetShards(Format):
    """A subclass defines the library's file names, column encodings and index file."""

    library: ClassVar[Library]

    shard: int | None = None
    """Samples in a shard. By default as many as fill 64 MiB."""
    images: Literal["bytes", "jpeg"] = "bytes"
    """The type that the index declares for encoded images. With `jpeg`, the library's reader decodes them."""

    def __post_init__(self) -> None:
        if self.shard is not None and not 1 <= self.shard < 1 << 31:
            raise InputError(f"shard is a number of samples, from 1 to {(1 << 31) - 1:,}; got {self.shard}.")
        if self.use_stock_reader:
            # Loaded on construction, before any timer starts.
            with suppress(UnsupportedError):
                self.library.load()

    @property
    def abilities(self) -> Abilities:
        return Abilities(remote=not self.use_stock_reader)

    def resolve(self, schema: Schema) -> Self:
        if self.images == "jpeg" and (schema.form != "encoded" or schema.clips):
            raise UnsupportedError("images=jpeg is for single encoded images; leave it out")
        if self.use_stock_reader:
            if self.images == "jpeg":
                raise UnsupportedError("with images=jpeg the library hides the stored bytes; leave it out")
            self.library.load()
        shard = self.shard or count_samples_in(_SHARD_BYTES, schema)
        check_group_size("shard", shard, schema)
        self._create_codec(schema)
        return replace(self, shard=shard)

    def candidates(self, schema: Schema) -> list[dict[str, str | int]]:
        return [{"shard": count_samples_in(size_bytes, schema)} for size_bytes in (4 << 20, 256 << 20)]

    def code_path(self) -> str:
        return "library" if self.use_stock_reader else "direct"

    def notes(self) -> tuple[str, ...]:
        if self.use_stock_reader:
            return ()
        return ("It is read by our own code, a batch at a time. Add --through stock to time the library's.",)

    def estimate_bytes(self, schema: Schema) -> int:
        shard_count = 1 + schema.samples // (self.shard or 1)
        return super().estimate_bytes(schema) + 256 * len(schema.fields) * shard_count

    def itemise(self, store: Inventory) -> Ledger:
        shards = self._load_shards(store.location, store.schema)
        for shard in shards:
            store.size_of(shard.name, shard.size_bytes)
        index = store.size_of(INDEX_NAME) + sum(compute_header_bytes(shard.sample_count) for shard in shards)
        return self._create_codec(store.schema).compute_size_breakdown() + Ledger({"index": index})

    def write(self, location: Location, schema: Schema, batches: Iterable[Batch]) -> None:
        codec, shards = self._create_codec(schema), list[Shard]()
        preface = self._encode_preface(codec)
        packed = (sample for batch in batches for sample in codec.pack(batch))
        # A shard is built in memory, since its offsets come first and a remote file cannot seek.
        while samples := list(islice(packed, self.shard)):
            name, sizes = self._get_shard_name(len(shards)), list(map(len, samples))
            header = pack_header(sizes, preface)
            with location.open(name, "wb") as file:
                file.write(b"".join([header, *samples]))
            shards.append(Shard(name, len(sizes), len(header) + sum(sizes)))
        location.write_file(INDEX_NAME, self._encode_index(codec, shards))

    def open(self, location: Location, schema: Schema) -> Reader:
        codec = self._create_codec(schema)
        if self.use_stock_reader:
            return LibraryReader(get_local_path(location, ""), schema.samples, self._open_dataset, codec)
        return ShardReader(location, self._load_shards(location, schema), codec)

    @abstractmethod
    def _create_codec(self, schema: Schema) -> SampleCodec: ...

    @abstractmethod
    def _open_dataset(self, directory: str, scattered: bool) -> Any:
        """Return the library's own dataset object for `directory`."""

    @abstractmethod
    def _get_shard_name(self, shard_index: int) -> str: ...

    @abstractmethod
    def _encode_index(self, codec: SampleCodec, shards: Sequence[Shard]) -> bytes: ...

    @abstractmethod
    def _decode_index(self, index: bytes) -> list[Shard]:
        """Return the shards that `index` lists: the inverse of `_encode_index`."""

    def _encode_preface(self, codec: SampleCodec) -> bytes:
        """Return the bytes between a shard's offsets and its samples."""
        return b""

    def _load_shards(self, location: Location, schema: Schema) -> list[Shard]:
        with translate_read_errors(f"{location}/{INDEX_NAME}"), location.open(INDEX_NAME) as file:
            shards = self._decode_index(file.read())
            if (sample_count := sum(shard.sample_count for shard in shards)) != schema.samples:
                raise ValueError(f"it lists {sample_count:,} samples, but {schema.samples:,} were written")
            if any(shard.name != self._get_shard_name(index) for index, shard in enumerate(shards)):
                raise ValueError("it lists other files than were written")
        return shards
