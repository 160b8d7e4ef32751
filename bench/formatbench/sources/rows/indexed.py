"""Code shared by MDS and LitData sources: finding `index.json`, and reading a shard's samples."""

import posixpath
import re
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import Any

from formatbench.core.columns import Indices
from formatbench.errors import DamagedError
from formatbench.formats.offset_shards.layout import INDEX_NAME, compute_header_bytes, parse_offsets
from formatbench.sources.files.paths import get_basename, get_directory
from formatbench.sources.import_log import ImportLog
from formatbench.sources.rows.baselines import LibraryBaseline, RowFetcher
from formatbench.sources.rows.files import SourceFiles
from formatbench.sources.rows.parts import Part, to_row

_PROBE_BYTES = 1 << 16


class IndexedShard(Part):
    index: str
    """The `index.json` that lists it."""
    first_sample_index: int
    """The number of samples in the preceding shards of the index."""


class IndexedBaseline[S: IndexedShard](LibraryBaseline[S]):
    """Both libraries open the directory of an index as a dataset with random access."""

    def open_dataset(self, directory: str) -> Any:
        raise NotImplementedError

    def open_part(self, part: S) -> RowFetcher:
        if part.index not in self._datasets:
            directory = get_directory(part.files.get_full_path(part.index))
            self._datasets[part.index] = self.open_dataset(directory)
        dataset = self._datasets[part.index]
        return lambda rows: [to_row(dataset[part.first_sample_index + row])[self.image_key] for row in rows]

    @cached_property
    def _datasets(self) -> dict[str, Any]:
        return {}


def find_indexes(files: SourceFiles, signature: re.Pattern[bytes]) -> list[str]:
    """Return the index files whose head matches `signature`, the outermost first."""
    names = [name for name in files.list_by_kind("json") if get_basename(name) == INDEX_NAME]
    matches = [name for name in names if signature.search(files.read_head(name, _PROBE_BYTES))]
    return sorted(matches, key=lambda name: name.count("/"))


def resolve_shard_path(index: str, name: str) -> str:
    return posixpath.join(get_directory(index), posixpath.normpath(name))


def iter_unique_parts(
    indexes: Iterable[str], list_parts: Callable[[str], Iterable[Part]], log: ImportLog
) -> Iterator[Part]:
    """Yield each part of `indexes` once. A merged index repeats the shards of its subdirectories.

    A missing shard is logged as a loss, and raises `DamagedError` if there is no other.
    """
    seen, errors = set(), []
    for part in (part for index in indexes for part in list_parts(index)):
        if part.name not in seen:
            seen.add(part.name)
            log.mark_used(part.name)
            try:
                part.files.get_size(part.name)
            except DamagedError as error:
                errors.append(error)
                kind = f"Shards that {INDEX_NAME} lists, but that are missing"
                log.count_loss(kind, part.name, remedy="Copy or download them again.")
            else:
                yield part
    if errors and len(errors) == len(seen):
        raise errors[0]


def read_shard_samples(part: Part, indices: Indices, codec: str | None = None) -> Iterator[bytes]:
    """Yield the bytes of the samples at `indices`. `codec` is the whole shard's compression, if any."""
    files, name = part.files, part.name
    size_bytes = files.get_expansion_limit(name) if codec else part.size_bytes
    (header,) = files.read_ranges(name, [(0, min(compute_header_bytes(part.row_count), size_bytes))], codec)
    offsets = parse_offsets(header, part.row_count, size_bytes)
    spans = zip(offsets[indices].tolist(), offsets[indices + 1].tolist(), strict=True)
    return files.read_ranges(name, spans, codec)
