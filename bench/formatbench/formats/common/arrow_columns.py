"""Zero-copy conversion between batches and Arrow record batches.

| Field                        | Arrow type                                    |
|------------------------------|-----------------------------------------------|
| images of one size           | `fixed_size_binary`                           |
| other images, masks, `name`  | `large_binary`                                |
| other text, and JSON         | `large_string`                                |
| clips                        | `large_list<large_binary>`                    |
| other fixed fields           | the number, or a `fixed_size_list` of them    |
| other ragged fields          | a `large_list` of the same                    |

Arrays are built from buffers, because `pyarrow.array` imports pandas.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from msgspec.structs import replace

from formatbench.core.batch import Batch
from formatbench.core.columns import Array, Column, Indices, Ragged, build_column, get_column_arrays
from formatbench.core.schema import Field
from formatbench.errors import DamagedError
from formatbench.formats.library import Library
from formatbench.formats.size_breakdown import Ledger, get_part_name, sum_breakdowns

PYARROW = Library("pyarrow", "pyarrow", "pyarrow.ipc", "pyarrow.compute")


class ArrowCodec:
    def __init__(self, fields: Sequence[Field]) -> None:
        self._pa = pa = PYARROW.get_module()
        self._fields = fields
        types = {field.name: self._to_array(field, field.empty()).type for field in fields}
        self.schema = pa.schema([pa.field(name, types[name], nullable=False) for name in types])

    def to_arrow(self, batch: Batch) -> Any:
        arrays = [self._to_array(field, batch[field.name]) for field in self._fields]
        return self._pa.RecordBatch.from_arrays(arrays, schema=self.schema)

    def from_arrow(self, data: Any) -> Batch:
        """Convert a record batch or table. The values are views, unless the table has several chunks."""
        if isinstance(data, self._pa.Table):
            (data,) = data.combine_chunks().to_batches()
        arrays = zip(self._fields, data.columns, strict=True)
        return Batch({field.name: _to_column(field, array) for field, array in arrays})

    def to_index_array(self, indices: Indices) -> Any:
        return self._to_numeric_array(np.ascontiguousarray(indices, np.int64))

    def check_file(self, schema: Any, actual_count: int, expected_count: int, path: str) -> None:
        """Raise `DamagedError` if a file's `schema` or count differs from the manifest's."""
        if actual_count != expected_count or not schema.equals(self.schema):
            raise DamagedError(f"{path} lacks the rows or columns that were written. Write the store again.")

    def _to_array(self, field: Field, column: Column) -> Any:
        pa = self._pa
        values, *levels = map(np.ascontiguousarray, get_column_arrays(column))
        flat = values.reshape(-1)
        if not _is_binary(field):
            array = self._to_numeric_array(flat)
            if field.shape:
                array = pa.FixedSizeListArray.from_arrays(array, math.prod(field.shape))
        elif levels:
            offsets = levels.pop(0) * field.value_bytes
            buffers = [None, pa.py_buffer(offsets), pa.py_buffer(flat)]
            # `name` holds a file name's raw bytes, which need not be UTF-8.
            arrow_type = pa.large_string() if field.declared and field.is_text else pa.large_binary()
            array = pa.Array.from_buffers(arrow_type, len(offsets) - 1, buffers)
        else:
            buffers = [None, pa.py_buffer(flat)]
            array = pa.Array.from_buffers(pa.binary(field.value_bytes), len(values), buffers)
        for offsets in levels:
            array = pa.LargeListArray.from_arrays(self._to_numeric_array(offsets), array)
        return array

    def _to_numeric_array(self, values: Array) -> Any:
        # Arrow packs booleans into bits, so they are kept as bytes.
        arrow_type = self._pa.from_numpy_dtype(np.uint8 if values.dtype == bool else values.dtype)
        return self._pa.Array.from_buffers(arrow_type, len(values), [None, self._pa.py_buffer(values)])


class BinaryImageCodec(ArrowCodec):
    """Stores fixed-size images as `large_binary` too."""

    def __init__(self, fields: Sequence[Field]) -> None:
        super().__init__([replace(f, kind="ragged") if f.name == "image" else f for f in fields])

    def to_arrow(self, batch: Batch) -> Any:
        (images,) = get_column_arrays(batch["image"])
        return super().to_arrow(batch.replace(image=Ragged(images, np.arange(len(images) + 1))))

    def from_arrow(self, data: Any) -> Batch:
        batch = super().from_arrow(data)
        images, offsets = get_column_arrays(batch["image"])
        if (np.diff(offsets) != 1).any():
            raise ValueError("an image is not of the size that was written")
        return batch.replace(image=images)


def compute_encoded_breakdown(
    fields: Iterable[Field], stored_bytes: Mapping[str, int], compressed: bool
) -> Ledger:
    """Return the size breakdown of columns of `stored_bytes`. Bytes beyond the values count as encoding."""
    breakdowns = []
    for field in fields:
        part, size = get_part_name(field), stored_bytes.get(field.name, 0)
        value_bytes = field.total * field.value_bytes
        if size < value_bytes or compressed:
            breakdowns.append(Ledger({part: size}, {part: value_bytes}))
        else:
            breakdowns.append(Ledger({part: value_bytes, "encoding": size - value_bytes}))
    return sum_breakdowns(breakdowns)


def _is_binary(field: Field) -> bool:
    return field.meaning.content_type != "numbers"


def _to_column(field: Field, array: Any) -> Column:
    is_binary, width = _is_binary(field), field.value_bytes
    start, stop = 0, len(array)
    levels: list[Indices] = []
    for level in range(field.depth):
        buffer = array.buffers()[1] or bytes(8)
        bounds = np.frombuffer(buffer, np.int64, stop - start + 1, (array.offset + start) * 8)
        if is_binary and level == field.depth - 1:
            bounds = bounds // width if width > 1 else bounds
        else:
            array = array.values
        start, stop = bounds.item(0), bounds.item(-1)
        levels.insert(0, bounds - start)
        if (bounds[1:] < bounds[:-1]).any():
            raise ValueError(f"the offsets of '{field.name}' are decreasing")
    byte_offset = start * width
    if not (is_binary and levels):
        byte_offset += array.offset * width
        if field.shape and not is_binary:
            array = array.values
            byte_offset += array.offset * np.dtype(field.dtype).itemsize
    data = np.frombuffer(array.buffers()[-1] or b"", np.uint8, (stop - start) * width, byte_offset)
    return build_column(data.view(field.dtype).reshape(stop - start, *field.shape), *levels)
