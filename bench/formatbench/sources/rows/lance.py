"""Lance datasets with a column of images, at their latest version."""

import re
from collections.abc import Collection, Iterator
from typing import Any

from formatbench.core.columns import Indices
from formatbench.errors import InputError
from formatbench.formats.library import Library
from formatbench.sources.import_log import ImportLog
from formatbench.sources.options import SourceOptions
from formatbench.sources.rows.baselines import LibraryBaseline, RowFetcher
from formatbench.sources.rows.decoding.arrow_values import BATCH_ROW_COUNT, TablePart, to_rows
from formatbench.sources.rows.files import SourceFiles, require_library, translate_corruption_errors
from formatbench.sources.rows.parts import Part, Row
from formatbench.sources.rows.rows import Container

_LIBRARY = Library("pylance", "lance", "pyarrow.compute", survives_fork=False)
_EXTERNAL_BLOB_KIND = 3
_MANIFEST = re.compile(r"(.*/|)_versions/\d+\.manifest")


def _select_files(files: SourceFiles) -> list[str]:
    return [name for name in files.list_by_kind("manifest") if _MANIFEST.fullmatch(name)]


def _open_parts(
    files: SourceFiles, names: list[str], options: SourceOptions, log: ImportLog
) -> Iterator[Part]:
    all_names = [name for file_names in files.kinds.values() for name in file_names]
    for directory in dict.fromkeys(name.rpartition("_versions/")[0] for name in names):
        file_names = [name for name in all_names if name.startswith((f"{directory}_", f"{directory}data/"))]
        log.mark_used(*file_names)
        yield _LanceDataset(files, directory.rstrip("/"), file_names)


class _LanceDataset(TablePart):
    def __init__(self, files: SourceFiles, directory: str, file_names: list[str]) -> None:
        super().__init__(files, directory)
        self.full_path, self.file_names = self.full_path.rstrip("/"), file_names
        self.name = directory or self.full_path.rpartition("/")[2]
        with translate_corruption_errors(self.full_path):
            dataset = self.open()
            self.row_count = dataset.count_rows()
            self.set_schema(dataset.schema)

    def open(self) -> Any:
        settings = None
        if self.full_path.startswith("s3://"):
            from formatbench.formats.lance.client import build_storage_options

            settings = build_storage_options(self.full_path)
        return require_library(_LIBRARY, self.full_path).dataset(self.full_path, storage_options=settings)

    @property
    def size_bytes(self) -> int:
        return sum(map(self.files.get_size, self.file_names))

    def iter_rows(self, indices: Indices, exclude: Collection[str] = ()) -> Iterator[Row]:
        dataset = self.open()
        columns = [name for name in dataset.schema.names if name not in exclude]
        for start in range(0, len(indices), BATCH_ROW_COUNT):
            batch_indices = indices[start : start + BATCH_ROW_COUNT].tolist()
            for name in [name for name in columns if _is_blob(dataset.schema.field(name))]:
                for blob in filter(None, dataset.take(batch_indices, [name])[name].to_pylist()):
                    if blob.get("kind") == _EXTERNAL_BLOB_KIND:
                        raise InputError(
                            f"{self.full_path}: '{name}' refers to {blob['blob_uri']}, outside the dataset. "
                            "Write it again with external_blob_mode='ingest'."
                        )
            yield from _take_rows(dataset, batch_indices, columns)


def _is_blob(field: Any) -> bool:
    is_extension = getattr(field.type, "extension_name", "") == "lance.blob.v2"
    return is_extension or bool((field.metadata or {}).get(b"lance-encoding:blob"))


def _take_rows(dataset: Any, indices: list[int], columns: list[str]) -> list[Row]:
    # Read as a column, a blob returns only its offset and its size.
    blobs = [name for name in columns if _is_blob(dataset.schema.field(name))]
    other_columns = [name for name in columns if name not in blobs]
    rows = to_rows(dataset.take(indices, other_columns)) if other_columns else [{} for _ in indices]
    for name in blobs:
        for row, blob in zip(rows, dataset.take_blobs(name, indices=indices), strict=True):
            row[name] = blob and blob.readall()
    return rows


class _Baseline(LibraryBaseline[_LanceDataset]):
    module, package = "lance", "pylance"

    @classmethod
    def list_part_files(cls, part: _LanceDataset) -> list[str]:
        return part.file_names

    def open_part(self, part: _LanceDataset) -> RowFetcher:
        dataset, key = part.open(), self.image_key
        return lambda rows: [row[key] for row in _take_rows(dataset, rows, [key])]


LAYOUT = Container(_select_files, _open_parts, _Baseline)
find_files, read_listing = LAYOUT.find_files, LAYOUT.read_listing
