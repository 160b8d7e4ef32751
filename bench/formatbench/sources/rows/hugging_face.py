"""The baseline of Parquet and Arrow files: Hugging Face's `datasets`, as a training loop uses it."""

from abc import abstractmethod
from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from formatbench.core.columns import Indices
from formatbench.formats.common.arrow_columns import PYARROW
from formatbench.sources.rows.baselines import LibraryBaseline, RowFetcher
from formatbench.sources.rows.decoding.arrow_values import TablePart, to_rows
from formatbench.sources.rows.parts import Row

_CACHE_NAME = "cache.arrow"
# The batch size that `datasets` writes for images.
_CACHE_BATCH_ROWS = 100


class ArrowPart(TablePart):
    """A Parquet or Arrow file."""

    is_stream = False
    """Whether it is an Arrow stream, the only format that `datasets` reads by index."""

    @abstractmethod
    def iter_record_batches(self, indices: Indices, exclude: Collection[str] = ()) -> Iterator[Any]:
        """Yield the rows of `iter_rows` as record batches."""

    def iter_rows(self, indices: Indices, exclude: Collection[str] = ()) -> Iterator[Row]:
        return (row for batch in self.iter_record_batches(indices, exclude) for row in to_rows(batch))


class DatasetsBaseline(LibraryBaseline[ArrowPart]):
    module = package = "datasets"

    def prepare(self, scratch_directory: Path) -> DatasetsBaseline:
        """Copy tables that are not Arrow streams to one cached stream, as `load_dataset` does."""
        if all(part.is_stream and not part.has_view_types for part, _ in self.selected_rows):
            return self
        pa, (first, _) = PYARROW.get_module(), self.selected_rows[0]
        # Files may differ in a column, as where a test split has no labels.
        schemas = [list(part.schema) for part, _ in self.selected_rows]
        fields = [f for f in first.schema if f.name == self.image_key or all(f in other for other in schemas)]
        schema, pending = pa.schema(fields, first.schema.metadata), list[Any]()
        scratch_directory.mkdir(exist_ok=True)
        with pa.ipc.new_stream(str(scratch_directory / _CACHE_NAME), schema) as writer:
            batches = (batch for part, rows in self.selected_rows for batch in part.iter_record_batches(rows))
            for batch in batches:
                if sum(map(len, pending)) >= _CACHE_BATCH_ROWS:
                    writer.write(pa.concat_batches(pending))
                    pending = []
                pending.append(batch.select(schema.names).cast(schema))
            writer.write(pa.concat_batches(pending))
        all_rows: Any = first, np.arange(sum(len(rows) for _, rows in self.selected_rows))
        return replace(self, directory=scratch_directory, files=[_CACHE_NAME], selected_rows=[all_rows])

    def open_part(self, part: ArrowPart) -> RowFetcher:
        datasets, name = self.load_library(), _CACHE_NAME if self.files == [_CACHE_NAME] else part.name
        dataset = datasets.Dataset.from_file(f"{self.directory}/{name}")
        # The harness decodes, with Pillow as `datasets` would.
        for column, feature in dataset.features.items():
            if isinstance(feature, datasets.Image):
                dataset = dataset.cast_column(column, datasets.Image(decode=False))
        return lambda rows: dataset[rows][self.image_key]
