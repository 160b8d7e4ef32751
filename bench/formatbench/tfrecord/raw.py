"""Decode non-protobuf data: packed numbers, and files of fixed-length records."""

import io
import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from formatbench.core.columns import Array
from formatbench.errors import DamagedError, InputError
from formatbench.tfrecord.files import PathLike, open_file
from formatbench.tfrecord.records import unwrap_tensor


def decode_raw(data: Any, dtype: Any, little_endian: bool = True) -> Array:
    """Decode a bytes value, or a list or array of equally long ones, as `dtype` along a new last axis."""
    numeric_dtype, data = to_numeric_dtype(dtype), unwrap_tensor(data)
    values = np.array(bytes(data) if isinstance(data, bytearray | memoryview) else data, object)
    items = values.reshape(-1).tolist()
    if not all(isinstance(item, bytes) for item in items):
        raise InputError("decode_raw takes bytes, or a list or array of bytes.")
    size = len(items[0]) if items else 0
    if len(set(map(len, items))) > 1:
        row = next(row for row, item in enumerate(items) if len(item) != size)
        raise InputError(
            f"decode_raw: value {row} has {len(items[row]):,} bytes, but value 0 has {size:,}. "
            "Decode values of different lengths one at a time."
        )
    if size % numeric_dtype.itemsize:
        raise InputError(
            f"decode_raw: {size:,} bytes do not divide into {numeric_dtype} of {numeric_dtype.itemsize} "
            "bytes."
        )
    stored_dtype = numeric_dtype.newbyteorder("<" if little_endian else ">")
    numbers = np.frombuffer(bytearray().join(items), stored_dtype)
    return numbers.astype(numeric_dtype, copy=False).reshape(*values.shape, size // numeric_dtype.itemsize)


def read_fixed_length(
    path: PathLike, record_bytes: int, header_bytes: int = 0, footer_bytes: int = 0
) -> Iterator[bytes]:
    """Yield each record of `record_bytes` bytes. A partial record raises before any record is yielded."""
    sizes = record_bytes, header_bytes, footer_bytes
    if not all(isinstance(size, int | np.integer) and size >= 0 for size in sizes) or not record_bytes:
        raise InputError(
            "record_bytes must be an integer of 1 or more, "
            f"and header_bytes and footer_bytes integers of 0 or more, not {sizes}."
        )
    with open_file(path) as file:
        size = file.seek(0, io.SEEK_END)
        count, remainder = divmod(size - header_bytes - footer_bytes, record_bytes)
        if count < 0 or remainder:
            raise DamagedError(
                f"{os.fspath(path)} has {size:,} bytes, which is not a header of {header_bytes:,}, whole "
                f"records of {record_bytes:,} and a footer of {footer_bytes:,}"
                + (f": {remainder:,} are left over after {count:,} records" if count >= 0 else "")
                + ". Check the three sizes, and that the file is complete."
            )
        file.seek(header_bytes)
        for index in range(count):
            if len(record := file.read(record_bytes)) != record_bytes:
                raise DamagedError(f"{os.fspath(path)}, record {index}: the file shrank while it was read.")
            yield record


def to_numeric_dtype(dtype: Any) -> np.dtype[Any]:
    try:
        numeric_dtype: np.dtype[Any] = np.dtype(getattr(dtype, "as_numpy_dtype", dtype))
    except TypeError:
        numeric_dtype = np.dtype(object)
    if dtype is None or numeric_dtype.kind not in "biufc":
        raise InputError(f"decode_raw gives numbers, such as uint8 or float32, not {dtype!r}.")
    if not numeric_dtype.isnative:
        raise InputError(f"decode_raw takes the byte order from little_endian, not from the type {dtype!r}.")
    return numeric_dtype
