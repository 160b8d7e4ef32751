"""Parquet files with a column of images, as Hugging Face, pandas or Spark write them."""

import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import unquote

from formatbench.core.columns import Indices
from formatbench.formats.library import Library
from formatbench.sources.files.paths import get_basename
from formatbench.sources.import_log import ImportLog
from formatbench.sources.listing import group_by_part
from formatbench.sources.options import SourceOptions
from formatbench.sources.rows.decoding.arrow_values import BATCH_ROW_COUNT, select_rows
from formatbench.sources.rows.files import (
    SourceFiles,
    check_size,
    require_library,
    translate_corruption_errors,
)
from formatbench.sources.rows.hugging_face import ArrowPart, DatasetsBaseline
from formatbench.sources.rows.parts import Part, Row
from formatbench.sources.rows.rows import Container

_LIBRARY = Library("pyarrow", "pyarrow.parquet", "pyarrow.compute")
# With a buffer, a local row group is read page by page. A remote one is a request for each column.
_BUFFER_BYTES = 1 << 20


def _select_files(files: SourceFiles) -> list[str]:
    """Return the Parquet files, except a `metadata.parquet` that only describes image files."""
    names, has_images = files.list_by_kind("parquet"), bool(files.list_by_kind("image"))
    return [name for name in names if not (has_images and get_basename(name) == "metadata.parquet")]


def _open_parts(files: SourceFiles, names: list[str], options: SourceOptions, log: ImportLog) -> list[Part]:
    return [ParquetPart(files, name) for name in names]


def _parse_partition(name: str) -> Row:
    """Return the partition columns, which Spark and pyarrow store only in paths such as `label=cat/`."""
    row: Row = {}
    for key, text in re.findall(r"([^/=]+)=([^/]*)/", name):
        value = int(text) if re.fullmatch(r"0|-?[1-9][0-9]*", text) else unquote(text)
        row[unquote(key)] = None if text == "__HIVE_DEFAULT_PARTITION__" else value
    return row


class ParquetPart(ArrowPart):
    def __init__(self, files: SourceFiles, name: str) -> None:
        super().__init__(files, name)
        with translate_corruption_errors(self.full_path), self._open_file() as file:
            groups = list(map(file.metadata.row_group, range(file.num_row_groups)))
            self._group_row_counts = [check_size(group.num_rows, 1 << 62) for group in groups]
            check_size(sum(group.total_byte_size for group in groups), files.get_expansion_limit(name))
            self.row_count = sum(self._group_row_counts)
            self.set_schema(file.schema_arrow)

    def iter_rows(self, indices: Indices, exclude: Collection[str] = ()) -> Iterator[Row]:
        partition = _parse_partition(self.name)
        if set(self.schema.names).issubset(exclude):
            return (dict(partition) for _ in indices)
        return (partition | row for row in super().iter_rows(indices, exclude))

    def iter_record_batches(self, indices: Indices, exclude: Collection[str] = ()) -> Iterator[Any]:
        with self._open_file() as file:
            columns = [name for name in file.schema_arrow.names if name not in exclude]
            for group, group_rows in group_by_part(indices, self._group_row_counts):
                batches = file.iter_batches(BATCH_ROW_COUNT, [group], columns, use_threads=False)
                yield from select_rows(batches, group_rows)

    @contextmanager
    def _open_file(self) -> Iterator[Any]:
        location, parquet = self.files.location, require_library(_LIBRARY, self.full_path)
        settings = {"buffer_size": _BUFFER_BYTES if location.path else 0, "page_checksum_verification": True}
        with (
            location.open(self.name) as source,
            parquet.ParquetFile(source, pre_buffer=False, **settings) as file,
        ):
            yield file


LAYOUT = Container(_select_files, _open_parts, DatasetsBaseline, is_hub_layout=True)
find_files, read_listing = LAYOUT.find_files, LAYOUT.read_listing
