"""Decode the value types common to MDS and LitData. Corrupt data raises `ValueError` or similar."""

import io
import math
import struct
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from formatbench.core.columns import Array
from formatbench.images import codec

type Decoder = Callable[[bytes], Any]

_MAX_RANK = 32
_PIL_HEADER = struct.Struct("<III")
_ARRAY_MODES = ("L", "P", "RGB", "RGBA", "I", "F", "I;16")


def decode_text(data: bytes) -> str:
    return data.decode(errors="surrogateescape")


def make_number_decoder(dtype: str) -> Decoder:
    return lambda data: decode_array(data, dtype, ())[()]


def decode_array(data: bytes, dtype: Any, shape: Sequence[int]) -> Array:
    dtype = np.dtype(dtype)
    # An array of no values can claim any number of rows, each of which would become a list.
    claimed = math.prod(max(side, 1) for side in shape) if len(shape) <= _MAX_RANK else math.inf
    if claimed > max(len(data), 1 << 16) or math.prod(shape) * dtype.itemsize != len(data):
        raise ValueError("an array contradicts its shape")
    return np.frombuffer(data, dtype).reshape(shape)


def decode_pil_image(data: bytes) -> Array:
    """Decode a header of width, height and mode length, then Pillow's mode name, then raw pixels."""
    from PIL import Image

    width, height, length = _PIL_HEADER.unpack_from(data)
    mode, raw = data[_PIL_HEADER.size :][:length].decode(), data[_PIL_HEADER.size + length :]
    if not 0 < width * height <= min(8 * len(raw), codec.MAX_PIXELS):
        raise ValueError("an image contradicts its size")
    image = Image.frombytes(mode, (width, height), raw)
    return np.asarray(image if mode in _ARRAY_MODES else image.convert("L" if mode in ("1", "LA") else "RGB"))


def decode_byte_strings(data: bytes) -> list[bytes]:
    """Decode a count, that many lengths, and then the strings."""
    (count,) = struct.unpack_from("<I", data)
    if 4 * (count + 1) > len(data):
        raise ValueError("a list is too short for its count")
    bounds = list(accumulate(struct.unpack_from(f"<{count}I", data, 4), initial=4 * (count + 1)))
    if bounds[-1] != len(data):
        raise ValueError("a list contradicts its lengths")
    return [data[start:stop] for start, stop in pairwise(bounds)]


def decode_npy(data: bytes) -> Array | bytes:
    """Decode a `.npy` file. An array of objects, text or records is returned as `data`."""
    file, header = io.BytesIO(data), np.lib.format
    is_version_1 = header.read_magic(file)[0] == 1
    read_header = header.read_array_header_1_0 if is_version_1 else header.read_array_header_2_0
    shape, fortran, dtype = read_header(file)
    if dtype.kind not in "biuf":
        return data
    values = decode_array(file.read(), dtype, shape[::-1] if fortran else shape)
    return (values.T if fortran else values).astype(dtype.newbyteorder("="), order="C")
