"""Tell a store's own files from others in its directory."""

import re
from contextlib import suppress

import msgspec

from formatbench.errors import InputError
from formatbench.storage.location import Location
from formatbench.stores.checksums import CHECKSUMS_NAME, METADATA_FILES, FileChecksum, read_file_checksums
from formatbench.stores.manifest import read_manifest

_COLUMN_FILES = r"FIELD\.(bin|offsets|clips|suffixes)"
# The file names of the built-in formats, for a store that has no list of its files.
_NAME_PATTERNS = {
    "arrayrecord": r"data\.array_record",
    "arrow": r"data\.arrow",
    "float32": rf"{_COLUMN_FILES}|layout\.json|records\.f32",
    "hdf5": r"data\.h5",
    "jpeg": rf"{_COLUMN_FILES}|annotations\.jsonl|(images|FIELD)/\d+/\d+(-\d+)?\.\w+",
    "lance": r"data\.lance/.+",
    "litdata": r"index\.json|chunk-\d+-\d+(\.zstd)?\.bin",
    "lmdb": r"data\.mdb",
    "mds": r"index\.json|shard\.\d+\.mds(\.\w+)?",
    "npy": r"FIELD(\.offsets|\.clips)?\.npy",
    "parquet": r"data\.parquet",
    "raw": _COLUMN_FILES,
    "tfrecord": r"data-\d+-of-\d+\.(index|tfrecord(\.gz|\.zz)?)|label_map\.pbtxt",
    "webdataset": r"shard-\d+\.tar|index\.(members|samples)",
    "zarr": r"data\.zarr/.+",
}


def list_store_files(location: Location) -> set[str]:
    """Return the names of the files that were written as the store at `location`.

    They are listed with the checksums. If those are absent, as in the first release, or corrupt, the names
    follow from the format. A file that cannot be attributed, such as a plugin's, is not included.
    """
    try:
        manifest = read_manifest(location)
    except InputError:
        return {*METADATA_FILES, *_salvage_file_names(location)}
    if manifest.checksums:
        with suppress(InputError):
            return {*METADATA_FILES, *(file.name for file in read_file_checksums(location, manifest))}
    fields = "|".join(re.escape(field.name) for field in manifest.schema.fields)
    name_regex = re.compile(_NAME_PATTERNS.get(manifest.format, "").replace("FIELD", f"({fields})"))
    return {*METADATA_FILES, *filter(name_regex.fullmatch, location.list())}


def _salvage_file_names(location: Location) -> list[str]:
    """Return the names in the checksum file's JSON list, whose offset only a valid manifest gives."""
    try:
        with location.open(CHECKSUMS_NAME) as file:
            _, opening, rest = file.read().rpartition(b'[["')
        return [entry.name for entry in msgspec.json.decode(opening + rest, type=list[FileChecksum])]
    except InputError, msgspec.DecodeError:
        return []
