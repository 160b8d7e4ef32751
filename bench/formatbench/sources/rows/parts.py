"""The interface of a row container's file: a row count, and access to any of the rows."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from formatbench.core.columns import Indices
from formatbench.sources.rows.files import SourceFiles

type Row = dict[str, Any]
"""Values by name: None, numbers, text, bytes, arrays, and lists and dicts of those."""

IMAGE_COLUMN = "image"
"""The name of the image column, if the files give it none."""


class Part(ABC):
    row_count: int
    column_count = 0
    """The number of columns, if the file declares them."""
    class_names: Mapping[str, tuple[str, ...]] = {}
    """The names that the file declares for a column's numbers. A nested column is `objects.category`."""
    splits: tuple[str, ...] = ()
    """The splits that the dataset declares for this file. Otherwise its name may give one."""
    box_format: str | None = None
    """The order of a box's numbers, if the layout fixes it."""
    is_normalized = False
    """Whether the layout's boxes are known to run from 0 to 1."""
    assumes_exif = False
    """Whether the layout's library rotates images by their EXIF tag."""

    def __init__(self, files: SourceFiles, name: str) -> None:
        self.files, self.name, self.full_path = files, name, files.get_full_path(name)

    @property
    def size_bytes(self) -> int:
        return self.files.get_size(self.name)

    @abstractmethod
    def iter_rows(self, indices: Indices, exclude: Collection[str] = ()) -> Iterator[Row]:
        """Yield the rows at `indices`, which ascend and are not empty. Columns in `exclude` are optional."""


def to_row(sample: Any) -> Row:
    """Convert `sample` to a row. The columns of a tuple are named by index: `0`, `1` and so on."""
    if isinstance(sample, dict):
        return {str(key): value for key, value in sample.items()}
    if isinstance(sample, list | tuple):
        return {str(index): value for index, value in enumerate(sample)}
    return {IMAGE_COLUMN: sample}
