"""`keys=object-detection` holds only what TensorFlow decodes to the declared size."""

import io

import pytest
from PIL import Image

import formatbench
from formatbench.conversion import convert_dataset
from formatbench.errors import UnsupportedError
from formatbench.formats.registry import parse_storage
from formatbench.sources.open_source import SourceOptions, open_dataset
from source_files import make_image_bytes, write_files


def convert_and_read_first(root, name, text, **options):
    format_name, format, images = parse_storage(text)
    dataset = open_dataset(str(root / "source"), SourceOptions(**options))
    convert_dataset(dataset, root / name, format_name, format, images=images)
    return formatbench.open(root / name)[0]


@pytest.mark.parametrize(
    ("data", "cause", "codec"),
    [
        (make_image_bytes(codec="TIFF"), "cannot decode TIF", "png"),
        (make_image_bytes(orientation=6), "EXIF", "jpeg"),
        (make_image_bytes(orientation=3), "EXIF", "jpeg"),
        (make_image_bytes(codec="PNG", orientation=6), "EXIF", "png"),
    ],
    ids=["tiff", "sideways", "upside down", "png"],
)
def test_images_that_tensorflow_would_misread_must_be_reencoded(tmp_path, data, cause, codec):
    write_files(tmp_path, {"source/a": data})
    with pytest.raises(UnsupportedError, match=f"{cause}.*add codec={codec}"):
        convert_and_read_first(tmp_path, "refused", "tfrecord:keys=object-detection", exif="apply")
    sample = convert_and_read_first(
        tmp_path, "anew", f"tfrecord:keys=object-detection,codec={codec}", exif="apply"
    )
    decoded = Image.open(io.BytesIO(sample["image"]))
    assert (decoded.format, decoded.getexif().get(0x0112, 1)) == (codec.upper(), 1)
    assert [decoded.height, decoded.width] == list(sample["size"][:2])


def test_unapplied_exif_orientation_is_accepted(tmp_path):
    write_files(tmp_path, {"source/a": (data := make_image_bytes(orientation=6))})
    assert (
        convert_and_read_first(tmp_path, "store", "tfrecord:keys=object-detection", exif="ignore")["image"]
        == data
    )
    assert (
        convert_and_read_first(tmp_path, "named", "tfrecord:keys=object-detection,codec=jpeg", exif="ignore")[
            "image"
        ]
        == data
    )
