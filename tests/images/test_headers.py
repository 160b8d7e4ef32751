"""The fast JPEG header parser agrees with Pillow."""

import io

import numpy as np
import pytest
from PIL import Image

from formatbench.errors import DamagedError
from formatbench.images.codec import ImageHeader, read_header, validate_image


def make_jpeg(mode, orientation=None, **options):
    if orientation:
        options["exif"] = Image.Exif()
        options["exif"][0x0112] = orientation
    Image.new(mode, (24, 16)).save(file := io.BytesIO(), "JPEG", **options)
    return file.getvalue()


@pytest.mark.parametrize("mode", ["L", "RGB", "CMYK"])
@pytest.mark.parametrize("orientation", [None, 6])
@pytest.mark.parametrize(
    "options", [{}, {"progressive": True}, {"comment": b"\xff\xda"}, {"icc_profile": b"x"}]
)
def test_size_mode_and_orientation(mode, orientation, options):
    data, expected = (
        make_jpeg(mode, orientation, **options),
        ImageHeader(16, 24, mode == "L", mode, orientation or 1),
    )
    assert read_header(data) == read_header(np.frombuffer(data, np.uint8)) == expected


@pytest.mark.parametrize("prefix", [b"\xff\xfe\x00\x04\xff\xda", b"\xff\xff"])
def test_a_tag_is_found_behind_a_comment_or_padding(prefix):
    data = make_jpeg("RGB", 3)
    assert read_header(data[:2] + prefix + data[2:]).orientation == 3


def test_a_header_truncated_at_any_offset_is_corrupt():
    data = make_jpeg("RGB")
    for size in range(data.index(b"\xff\xda") + 14):
        with pytest.raises(DamagedError):
            validate_image(data[:size])
