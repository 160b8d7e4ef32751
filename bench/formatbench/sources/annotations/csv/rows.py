"""Table rows that are spooled to a temporary file and iterated in groups by image."""

from collections.abc import Iterable, Iterator
from itertools import chain, groupby

import numpy as np

from formatbench.sources.files.disk_backed_list import DiskBackedList

Row = tuple[int, list[str]]
"""A line's number, and its stripped cells."""

_CHUNK_ROW_COUNT = 500


class GroupedRows:
    """Rows grouped by the image in `image_column`. Images are ordered by their first row."""

    def __init__(self, rows: Iterable[Row], image_column: int) -> None:
        self._image_column, self.row_count = image_column, 0
        self._chunks = self._spool_rows(rows)
        hashes = np.fromiter(map(hash, self.iter_references()), np.int64)
        if len(np.unique(hashes)) < len(hashes):
            # The rows of some image are not contiguous.
            runs = DiskBackedList[list[Row]]()
            for _, run in groupby(self, self._get_reference):
                runs.append(list(run))
            _, first_runs, image_indices = np.unique(hashes, return_index=True, return_inverse=True)
            order = np.argsort(first_runs[image_indices], kind="stable")
            self._chunks = self._spool_rows(chain.from_iterable(map(runs.__getitem__, map(int, order))))

    def __iter__(self) -> Iterator[Row]:
        return chain.from_iterable(self.iter_chunks())

    def iter_chunks(self) -> Iterator[list[Row]]:
        """Yield the rows in chunks, never splitting the rows of one image."""
        return map(self._chunks.__getitem__, range(len(self._chunks)))

    def iter_references(self) -> Iterator[str]:
        return (reference for reference, _ in groupby(self, self._get_reference))

    def _get_reference(self, row: Row) -> str:
        return row[1][self._image_column]

    def _spool_rows(self, rows: Iterable[Row]) -> DiskBackedList[list[Row]]:
        chunks, chunk, self.row_count = DiskBackedList[list[Row]](), list[Row](), 0
        for row in rows:
            if len(chunk) >= _CHUNK_ROW_COUNT and self._get_reference(row) != self._get_reference(chunk[-1]):
                chunks.append(chunk)
                chunk = []
            chunk.append(row)
            self.row_count += 1
        if chunk:
            chunks.append(chunk)
        return chunks
