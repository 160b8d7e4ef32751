"""Arrow files with a column of images: Feather, or the streams of Hugging Face's `save_to_disk` and cache."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

from formatbench.core.columns import Indices
from formatbench.formats.common.arrow_columns import PYARROW
from formatbench.sources.files.paths import get_basename
from formatbench.sources.import_log import ImportLog
from formatbench.sources.listing import group_by_part
from formatbench.sources.options import SourceOptions
from formatbench.sources.rows.decoding.arrow_values import select_rows
from formatbench.sources.rows.files import SourceFiles, require_library, translate_corruption_errors
from formatbench.sources.rows.hugging_face import ArrowPart, DatasetsBaseline
from formatbench.sources.rows.parts import Part
from formatbench.sources.rows.rows import Container

_FILE_MAGIC, _STREAM_END = b"ARROW1", b"\xff\xff\xff\xff\0\0\0\0"
_METADATA_FILES = ("dataset_dict.json", "dataset_info.json", "state.json")


def _open_parts(
    files: SourceFiles, names: list[str], options: SourceOptions, log: ImportLog
) -> Iterator[Part]:
    log.mark_used(*(name for name in files.list_by_kind("json") if get_basename(name) in _METADATA_FILES))
    for name in names:
        if get_basename(name).startswith("cache-") and len(names) > 1:
            log.count_stray("Caches of Hugging Face's map and filter, which are not samples", name)
        else:
            yield _ArrowFile(files, name)


class _ArrowFile(ArrowPart):
    """A stream has no index, so it is scanned. A local one is memory-mapped, so the scan skips images."""

    def __init__(self, files: SourceFiles, name: str) -> None:
        super().__init__(files, name)
        with translate_corruption_errors(self.full_path):
            self.is_stream = files.read_head(name, len(_FILE_MAGIC)) != _FILE_MAGIC
            with self._open_reader() as reader:
                self.set_schema(reader.schema)
                batches = reader
                if not self.is_stream:
                    batches = map(reader.get_batch, range(reader.num_record_batches))
                self._batch_row_counts = list(map(len, batches))
            self.row_count = sum(self._batch_row_counts)
            # pyarrow does not detect truncation between two batches.
            tail = (self.size_bytes - len(_STREAM_END), self.size_bytes)
            if self.is_stream and b"".join(files.read_ranges(name, [tail])) != _STREAM_END:
                raise ValueError("the end-of-stream marker is missing")

    def iter_record_batches(self, indices: Indices, exclude: Collection[str] = ()) -> Iterator[Any]:
        with self._open_reader() as reader:
            columns = [name for name in reader.schema.names if name not in exclude]
            if self.is_stream:
                yield from select_rows((batch.select(columns) for batch in reader), indices)
                return
            for batch_index, batch_rows in group_by_part(indices, self._batch_row_counts):
                yield from select_rows([reader.get_batch(batch_index).select(columns)], batch_rows)

    @contextmanager
    def _open_reader(self) -> Iterator[Any]:
        pa, location = require_library(PYARROW, self.full_path), self.files.location
        with pa.memory_map(self.full_path) if location.path else location.open(self.name) as source:
            yield (pa.ipc.open_stream if self.is_stream else pa.ipc.open_file)(source)


LAYOUT = Container(
    lambda files: files.list_by_kind("arrow"), _open_parts, DatasetsBaseline, is_hub_layout=True
)
find_files, read_listing = LAYOUT.find_files, LAYOUT.read_listing
