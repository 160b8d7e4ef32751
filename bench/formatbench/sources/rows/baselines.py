"""The baseline of a row container: its images, fetched by the layout's usual library."""

import importlib.util
import io
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np

from formatbench.core.columns import Array, Indices
from formatbench.errors import UnsupportedError
from formatbench.formats.library import Library
from formatbench.sources.arrays.pixels import to_channels_last
from formatbench.sources.baseline import Baseline
from formatbench.sources.listing import group_by_part
from formatbench.sources.rows.columns import extract_image
from formatbench.sources.rows.parts import Part

type RowFetcher = Callable[[list[int]], Sequence[Any]]
"""Returns the images of the given rows, in the library's representation."""


@dataclass(frozen=True)
class LibraryBaseline[P: Part](Baseline):
    """A subclass names its library, and implements `open_part` or, without random access, `stream_images`."""

    module: ClassVar[str]
    package: ClassVar[str]

    selected_rows: Sequence[tuple[P, Indices]]
    """Each part with the indices of its rows in the dataset. Sample IDs follow this order."""
    image_key: str

    @classmethod
    def from_parts(cls, parts: Sequence[P], indices: Indices, image_key: str) -> Self:
        """Build the baseline. Raise `UnsupportedError` if the library cannot read `parts` unconverted."""
        if not (directory := parts[0].files.location.path):
            raise UnsupportedError("it is remote")
        row_counts = [part.row_count for part in parts]
        selected_rows = [(parts[index], rows) for index, rows in group_by_part(indices, row_counts)]
        files = [name for part, _ in selected_rows for name in cls.list_part_files(part)]
        if not importlib.util.find_spec(cls.module):
            raise UnsupportedError(f"{cls.module} is not installed; pip install {cls.package}")
        return cls(f"your files ({cls.module})", directory, files, selected_rows, image_key)

    @classmethod
    def list_part_files(cls, part: P) -> list[str]:
        """Return the files that the library reads for `part`. Raise `UnsupportedError` if that is unsafe."""
        return [part.name]

    def open_part(self, part: P) -> RowFetcher:
        raise NotImplementedError

    def read_images(self, ids: Indices) -> Iterator[bytes | Array]:
        part_indices, rows = (column[ids] for column in self._row_locations)
        images: dict[int, Any] = {}
        for part_index in set(part_indices.tolist()):
            batch_indices = np.flatnonzero(part_indices == part_index)
            values = self._readers[part_index](rows[batch_indices].tolist())
            images.update(zip(batch_indices.tolist(), values, strict=True))
        return (to_image(images[index]) for index in range(len(ids)))

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Import the library on unpickling, so that the import is not timed in a worker."""
        vars(self).update(state)
        self.load_library()

    def load_library(self) -> Any:
        return Library(self.package, self.module, needs_torch=True).load()

    @cached_property
    def _readers(self) -> list[RowFetcher]:
        return [self.open_part(part) for part, _ in self.selected_rows]

    @cached_property
    def _row_locations(self) -> tuple[Indices, Indices]:
        """The part index and the row index of each sample ID."""
        rows = [rows for _, rows in self.selected_rows]
        return np.arange(len(rows)).repeat(list(map(len, rows))), np.concatenate(rows)


def to_image(value: Any) -> bytes | Array:
    """Convert a library's image `value` to encoded bytes, or to an array of height × width × 3."""
    if isinstance(value, bytes):
        return value
    # A lazily opened Pillow image still has its encoded bytes.
    if isinstance(file := getattr(value, "fp", None), io.BytesIO):
        return file.getvalue()
    if isinstance(encoded := extract_image(value), bytes):
        return encoded
    pixels = to_channels_last(np.asarray(value))
    return pixels.repeat(3, axis=2) if pixels.shape[2] == 1 else pixels[..., :3]
