"""Tar shards, `shard-000000.tar` and so on, of the members that `members` describes.

The optional index is two int64 arrays with no header. `index.members` has the start and size, in its
shard, of each sample's images, masks and blobs, and then its annotations. A mask or blob that is missing has
a row of size 0, but no member. `index.samples` has each sample's first row there.
"""

import tarfile
from array import array
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice
from typing import Any, Literal, Self

import numpy as np

from formatbench.core.batch import Batch
from formatbench.core.schema import Schema
from formatbench.errors import InputError
from formatbench.formats.base import Abilities, Reader, StockReader
from formatbench.formats.library import Library, LibraryFormat, count_samples_in, translate_read_errors
from formatbench.formats.size_breakdown import Inventory, Ledger
from formatbench.formats.webdataset.members import DUPLICATE_SUFFIXES, TarCodec
from formatbench.formats.webdataset.readers import IndexedReader, StreamReader
from formatbench.formats.webdataset.shards import MEMBERS_FILE, SAMPLES_FILE, Shards, TarIndex
from formatbench.storage.location import Location

_LIBRARY = Library("webdataset", "webdataset", "webdataset.tariterators")
_SHARD_BYTES = 256 << 20
# A single shard would leave every worker but the first idle.
_MIN_SHARD_COUNT = 8
_STOCK_SHARD_SAMPLES = 100_000
_STOCK_SHARD_BYTES = 3_000_000_000


@dataclass(frozen=True, kw_only=True)
class WebDataset(LibraryFormat):
    """Tar shards with a few files for each sample, and an optional index."""

    library = _LIBRARY
    libraries = ("webdataset",)
    # Without the index, the library streams whole shards.
    stock_reader = StockReader(
        "webdataset", {"index": False}, random_access=False, native={"annotations": "native"}
    )

    shard: int | None = None
    """Samples in a shard. By default an eighth of the dataset, within 256 MiB."""
    index: bool | None = None
    """Write an index, which random access needs. On by default."""
    annotations: Literal["binary", "json", "native"] | None = None
    """`native` is `json`, with the label and the caption in the `.cls` and `.txt` that most code expects."""

    def __post_init__(self) -> None:
        self._check_counts("shard")
        super().__post_init__()

    @property
    def abilities(self) -> Abilities:
        is_indexed = self.preset == "tuned" if self.index is None else self.index
        return Abilities(random_access=is_indexed, remote=True)

    def resolve(self, schema: Schema) -> Self:
        shard = max(1, min(count_samples_in(_SHARD_BYTES, schema), -(-schema.samples // _MIN_SHARD_COUNT)))
        format = super().resolve(schema)
        return format._apply_defaults(
            shard=(shard, min(_STOCK_SHARD_SAMPLES, count_samples_in(_STOCK_SHARD_BYTES, schema))),
            index=(True, False),
            annotations=("binary", "json"),
        )

    def candidates(self, schema: Schema) -> list[dict[str, str | int]]:
        return [{"shard": count_samples_in(size_bytes, schema)} for size_bytes in (4 << 20, 64 << 20)]

    def code_path(self) -> str:
        return "direct" if self.index else "webdataset"

    def notes(self) -> tuple[str, ...]:
        notes = []
        if self.index:
            notes.append("It is read through our index. Add --through stock to time the library.")
        if self.annotations == "binary":
            notes.append(
                "Its annotations are binary. Add webdataset:annotations=json to time the usual text."
            )
        return tuple(notes)

    def estimate_bytes(self, schema: Schema) -> int:
        member_count = schema.samples + max(schema.samples, schema["image"].items)
        member_count += schema.samples * (len(schema.bulk[1:]) + 2 * (self.annotations == "native"))
        text_bytes = 6 * sum(field.total * field.value_bytes for field in schema.annotations)
        shard_count = 1 + schema.samples // (self.shard or 1)
        tar_overhead_bytes = 2200 * member_count + tarfile.RECORDSIZE * shard_count
        return super().estimate_bytes(schema) + tar_overhead_bytes + text_bytes

    def itemise(self, store: Inventory) -> Ledger:
        schema, shards = store.schema, self._create_shards(store.location, store.schema)
        if self.index and self.preset == "tuned" and self.annotations != "native":
            table = TarIndex(shards)
            last_members, attached = table.first_members[1:] - 1, shards.codec.attachments
            annotation_bytes = int(table.sizes[last_members].sum())
            array_count = len(table.sizes) - schema.samples * (1 + len(attached))
            header_bytes = (array_count + schema.samples) * tarfile.BLOCKSIZE
            for distance, suffix in enumerate(reversed(attached), 1):
                present = int(np.count_nonzero(table.sizes[last_members - distance]))
                header_bytes += present * tarfile.BLOCKSIZE
                array_count += present * suffix.endswith(".npy")
        else:
            annotation_bytes, array_count, header_bytes = _scan_members(shards, store)
        npy_count = 0 if schema.form == "encoded" else array_count
        breakdown = shards.codec.compute_size_breakdown(annotation_bytes, npy_count)
        breakdown += Ledger({"framing": header_bytes})
        tar_bytes = sum(map(store.size_of, shards.names))
        index = sum(map(store.size_of, (MEMBERS_FILE, SAMPLES_FILE))) if self.index else 0
        return breakdown + Ledger({"padding": tar_bytes - breakdown.size_bytes, "index": index})

    def write(self, location: Location, schema: Schema, batches: Iterable[Batch]) -> None:
        shards, members, first_members = self._create_shards(location, schema), array("q"), array("q", [0])
        samples = (sample for batch in batches for sample in shards.codec.pack(batch))
        # A fractional mtime, the library's default, adds a 1 KiB extended header to each member.
        settings: dict[str, Any] = {"encoder": False, "mtime": 0 if self.preset == "tuned" else None}
        for name, part in zip(shards.names, shards.parts, strict=True):
            with location.open(name, "wb") as file, _LIBRARY.get_module().TarWriter(file, **settings) as tar:
                for index, (annotations, images) in zip(part, islice(samples, len(part)), strict=True):
                    # One member at a time, to record the offset of each.
                    for suffix, data in (*images.items(), (shards.codec.suffix, annotations)):
                        if data or suffix not in shards.codec.attachments:
                            tar.write({"__key__": f"{index:08d}", suffix: data})
                        if suffix in DUPLICATE_SUFFIXES:
                            continue
                        start = tar.tarstream.offset - len(data) - -len(data) % tarfile.BLOCKSIZE
                        skip = shards.codec.get_header_bytes(suffix, data)
                        members.extend((start + skip, len(data) - skip))
                    first_members.append(len(members) // 2)
                    tar.tarstream.members.clear()
        # Exhaust the source, which may run its own checks at the end.
        if next(samples, None):
            raise InputError(f"The source has more than its {schema.samples:,} samples.")
        if self.index:
            for name, values in ((MEMBERS_FILE, members), (SAMPLES_FILE, first_members)):
                location.write_file(name, np.array(values, "<i8").tobytes())

    def open(self, location: Location, schema: Schema) -> Reader:
        shards = self._create_shards(location, schema)
        if self.index:
            return IndexedReader(shards)
        return StreamReader(shards, _LIBRARY.get_module().tariterators)

    def _create_shards(self, location: Location, schema: Schema) -> Shards:
        return Shards(location, schema, self.shard or 1, TarCodec(schema, str(self.annotations)))


def _scan_members(shards: Shards, store: Inventory) -> tuple[int, int, int]:
    """Return the annotation bytes, the number of `.npy` members, and the total header bytes."""
    annotation_bytes = array_count = header_bytes = 0
    annotation_suffixes = (shards.codec.suffix, *DUPLICATE_SUFFIXES)
    for name in shards.names:
        with (
            translate_read_errors(f"{store.location}/{name}"),
            store.location.open(name) as file,
            tarfile.open(fileobj=file, mode="r:") as tar,
        ):
            for member in tar:
                annotation_bytes += member.size * (member.name.partition(".")[2] in annotation_suffixes)
                array_count += member.name.endswith(".npy")
                header_bytes += member.offset_data - member.offset
                store.progress()
    return annotation_bytes, array_count, header_bytes
