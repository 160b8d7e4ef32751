"""A batch: samples as named columns."""

from collections.abc import Sequence
from typing import Any

from formatbench.core.columns import Column, Indices, join_columns, slice_column, take_column


class Batch:
    """Samples as columns of equal length. `len(batch)` counts samples.

    Every dataset has these fields, and may have extra fields, which `core/extra_fields.py` describes.

    | Field     | Column                 | Holds                                      |
    |-----------|------------------------|--------------------------------------------|
    | `id`      | int64                  | the sample's index in its dataset          |
    | `name`    | ragged uint8           | UTF-8 text                                 |
    | `image`   | see `images/forms.py`  | an image, or a clip's frames               |
    | `size`    | int32 (3,)             | height, width and channels, once decoded   |
    | `label`   | int64                  | the whole image's class, or -1 for none    |
    | `boxes`   | ragged float32 (4,)    | xmin, ymin, xmax, ymax in pixels           |
    | `classes` | ragged int64           | a class for each box                       |
    """

    __slots__ = ("columns",)

    def __init__(self, columns: dict[str, Column]) -> None:
        self.columns = columns

    def __len__(self) -> int:
        return len(self.columns["id"])

    def __getitem__(self, field: str) -> Any:
        """Return the column of `field`. Its type depends on the schema, so it is annotated as `Any`."""
        return self.columns[field]

    def __repr__(self) -> str:
        return f"Batch({len(self)} samples: {', '.join(self.columns)})"

    def replace(self, **columns: Column) -> Batch:
        return Batch(self.columns | columns)

    def slice(self, start: int, stop: int) -> Batch:
        """Return samples `start` to `stop`, sharing this batch's memory."""
        return Batch({name: slice_column(column, start, stop) for name, column in self.columns.items()})

    def take(self, indices: Indices) -> Batch:
        """Return a copy of the samples at `indices`, in that order."""
        return Batch({name: take_column(column, indices) for name, column in self.columns.items()})

    @classmethod
    def join(cls, batches: Sequence[Batch]) -> Batch:
        """Concatenate one or more `batches` into a new batch."""
        return cls({name: join_columns([batch[name] for batch in batches]) for name in batches[0].columns})
