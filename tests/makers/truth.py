"""The generated samples from which the third-party libraries wrote the fixtures."""

import io
import struct
from pathlib import Path

import numpy as np
from PIL import Image

FIXTURES = Path(__file__).with_name("fixtures")
COUNT = 5
WIDTH = 24
HEIGHT = 16


def make_pixels(index):
    rows, columns = np.mgrid[:HEIGHT, :WIDTH]
    return np.dstack([rows * 9, columns * 7, np.full_like(rows, index * 50)]).astype(np.uint8)


def get_jpeg_path(index):
    """Return the stored JPEG's path. Another Pillow release may encode the same pixels differently."""
    path = FIXTURES / "images" / f"{index}.jpg"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(make_pixels(index)).save(file := io.BytesIO(), "JPEG", quality=30, optimize=True)
        path.write_bytes(file.getvalue())
    return path


def read_jpeg(index):
    return get_jpeg_path(index).read_bytes()


def make_boxes(index):
    """Return boxes as xmin, ymin, xmax, ymax. Sample 2 has none."""
    return [[12.0 + box, 1.0, 23.0, 8.0 + index] for box in range((index + 1) % 3)]


def make_classes(index):
    return [(index + box) % 4 for box in range(len(make_boxes(index)))]


def make_fields(index):
    return {"label": index % 3, "caption": f"naïve {index}", "score": index / 4}


def make_embedding(index):
    return np.arange(6, dtype=np.float32).reshape(2, 3) + index


def append_magic_number(data):
    """Append RecordIO's magic number to `data`, which makes the library split the record."""
    return data + bytes(-len(data) % 4) + struct.pack("<I", 0xCED7230A) + b"end"
