"""A store's checksums: one per sample, to verify reads, and one per file, to verify a copy.

`manifest.checksums` holds a 4-byte little-endian CRC-32C for each sample, followed by a JSON list with the
name, size and CRC-32C of each file. The manifest holds a checksum of each of the two sections.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import msgspec
import numpy as np
from crc32c import crc32c
from msgspec.structs import replace

from formatbench.core.batch import Batch
from formatbench.core.checksums import compute_mixed_checksums, compute_row_checksums
from formatbench.core.columns import Array, Ragged, lengths_to_offsets
from formatbench.core.schema import Schema
from formatbench.errors import DamagedError
from formatbench.formats.base import Format
from formatbench.storage.location import Location
from formatbench.stores.manifest import MANIFEST_NAME, Checksums, Manifest, write_manifest
from formatbench.stores.store import Store

CHECKSUMS_NAME = "manifest.checksums"
METADATA_FILES = (MANIFEST_NAME, CHECKSUMS_NAME)
_CHECKSUM_DTYPE = np.dtype("<u4")
_READ_BYTES = 8 << 20
_MAX_SMALL_FILE_BYTES = 512 << 10
_SMALL_FILES_PER_READ = 128


class FileChecksum(NamedTuple):
    name: str
    size_bytes: int
    crc32c: int


def list_checksummed_fields(schema: Schema, format: Format) -> list[str]:
    """Return the fields that a sample's checksum covers: those that `format` stores without rounding."""
    return [field.name for field in schema.fields if not format.tolerance(field)]


def compute_sample_checksums(batch: Batch, schema: Schema, format: Format) -> Array:
    """Return the checksum of each sample of `batch`."""
    columns = [batch[name] for name in list_checksummed_fields(schema, format)]
    return compute_mixed_checksums(columns, len(batch))


def compute_file_checksums(
    location: Location, sizes: Mapping[str, int], progress: Callable[[int], None] = lambda _: None
) -> dict[str, int]:
    """Return the CRC-32C of each file in `sizes`. `progress` receives the byte count of each read.

    Small files are requested together, so that their disk or network latencies overlap.
    """
    checksums = dict.fromkeys(sizes, 0)
    small_names = [name for name, size in sizes.items() if 0 < size <= _MAX_SMALL_FILE_BYTES]
    for start in range(0, len(small_names), _SMALL_FILES_PER_READ):
        names = small_names[start : start + _SMALL_FILES_PER_READ]
        lengths = np.array([sizes[name] for name in names])
        files = Ragged(location.read_files(names, lengths), lengths_to_offsets(lengths))
        checksums.update(zip(names, compute_row_checksums(files).tolist(), strict=True))
        progress(len(files.values))
    for name in (name for name, size in sizes.items() if size > _MAX_SMALL_FILE_BYTES):
        with location.open(name) as file:
            while block := file.read(min(sizes[name], _READ_BYTES)):
                checksums[name] = crc32c(block, checksums[name])
                progress(len(block))
    return checksums


def add_checksums(
    store: Store, checksum_batches: Iterable[Array], progress: Callable[[float], None] = lambda _: None
) -> Manifest:
    """Write `checksum_batches`, the samples' checksums, and the files' checksums into `store`. Idempotent.

    `progress` receives the size of each read, as a fraction of the store's size.
    """
    location = store.location
    sample_section = b"".join(batch.astype(_CHECKSUM_DTYPE).tobytes() for batch in checksum_batches)
    sizes = {name: size for name, size in location.sizes().items() if name not in METADATA_FILES}
    total_bytes = sum(sizes.values())
    checksums = compute_file_checksums(location, sizes, lambda size: progress(size / total_bytes))
    file_section = msgspec.json.encode([(name, size, checksums[name]) for name, size in sizes.items()])
    location.write_file(CHECKSUMS_NAME, sample_section + file_section)
    manifest = replace(store.manifest, checksums=Checksums(crc32c(sample_section), crc32c(file_section)))
    write_manifest(location, manifest)
    return manifest


def read_sample_checksums(location: Location, manifest: Manifest) -> Array:
    assert manifest.checksums
    data = location.fetch([(CHECKSUMS_NAME, 0, manifest.schema.samples * _CHECKSUM_DTYPE.itemsize)])
    _check_section(location, data.data, manifest.checksums.samples)
    return data.view(_CHECKSUM_DTYPE)


def read_file_checksums(location: Location, manifest: Manifest) -> list[FileChecksum]:
    assert manifest.checksums
    with location.open(CHECKSUMS_NAME) as file:
        file.seek(manifest.schema.samples * _CHECKSUM_DTYPE.itemsize)
        data = file.read()
    _check_section(location, data, manifest.checksums.files)
    return msgspec.json.decode(data, type=list[FileChecksum])


def _check_section(location: Location, data: bytes | memoryview, expected: int) -> None:
    if crc32c(data) != expected:
        raise DamagedError(f"{location}/{CHECKSUMS_NAME} is damaged. Copy or write the store again.")
