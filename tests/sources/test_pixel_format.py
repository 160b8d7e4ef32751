import io

import imagecodecs
import lmdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import formatbench
from formatbench.tfrecord import TFRecordWriter, serialize_example
from source_files import get_import_error, import_source, write_files

GRAY = np.arange(64, dtype=np.uint8).reshape(8, 8)
COLOR = np.dstack([GRAY, GRAY.T, GRAY * 3])
DRAWING = np.dstack([GRAY * 0] * 3 + [GRAY])


def encode_image(pixels, codec="PNG", **options):
    Image.fromarray(pixels).save(file := io.BytesIO(), codec, **options)
    return file.getvalue()


def encode_pages(codec):
    return encode_image(GRAY, codec, save_all=True, append_images=[Image.fromarray(GRAY.T)])


def write_directories(root, split, pixels):
    write_files(root, {f"{split}/{split}.png": imagecodecs.png_encode(pixels)})


def write_parquet(root, split, pixels):
    pq.write_table(pa.table({"image": [imagecodecs.png_encode(pixels)]}), root / f"{split}.parquet")


def write_tfrecord(root, split, pixels):
    with TFRecordWriter(root / f"{split}.tfrecord") as writer:
        writer.write(serialize_example({"image/encoded": imagecodecs.png_encode(pixels)}))


def write_lmdb(root, split, pixels):
    with lmdb.open(str(root / split)) as environment, environment.begin(write=True) as transaction:
        transaction.put(b"0", bytes(imagecodecs.png_encode(pixels)))


def write_array(root, split, pixels):
    np.save(root / f"{split}.npy", np.stack([np.atleast_3d(pixels)] * 2))


@pytest.mark.parametrize(
    "write_split", [write_directories, write_parquet, write_tfrecord, write_lmdb, write_array]
)
@pytest.mark.parametrize(
    ("train", "val", "expected"),
    [
        (COLOR, GRAY * 0 + 9, [9] * 3),
        (np.full((8, 8), 4000, np.uint16), np.full((8, 8), 1000, np.uint16), [62]),
        (np.full((8, 8, 3), 4000, np.uint16), np.full((8, 8), 200, np.uint16), [12] * 3),
    ],
    ids=["channel count", "range", "both"],
)
def test_pixels_do_not_depend_on_the_selection(tmp_path, write_split, train, val, expected):
    write_split(tmp_path, "train", train)
    write_split(tmp_path, "val", val)
    for options in {}, {"split": "val"}, {"split": "val", "samples": 1}:
        assert import_source(tmp_path, **options).decoded_images[-1][0, 0].tolist() == expected
    assert import_source(next(tmp_path.glob("val*"))).decoded_images[-1][0, 0].tolist() == expected


@pytest.mark.parametrize("names", ["ab", "ba"])
def test_ranges_do_not_depend_on_file_order(tmp_path, names):
    images = np.array([[30000, 65535]], np.uint16), np.array([[-100, 400]], np.int32)
    write_files(tmp_path, {f"{n}.tif": encode_image(i, "TIFF") for n, i in zip(names, images, strict=True)})
    actual = sorted(image.ravel().tolist() for image in import_source(tmp_path).decoded_images)
    assert actual == [[0, 255], [117, 255]]


@pytest.mark.parametrize(
    "encode",
    [
        imagecodecs.png_encode,
        lambda values: imagecodecs.tiff_encode(values, photometric="rgb"),
        lambda values: imagecodecs.tiff_encode(
            values.transpose(2, 0, 1).copy(), photometric="rgb", planarconfig="separate", compression="lzw"
        ),
    ],
    ids=["png", "tiff", "planar tiff"],
)
def test_twelve_bit_color_keeps_its_bytes_and_is_scaled_on_decoding(tmp_path, encode):
    data = bytes(encode(np.rint(COLOR * (4095 / 255)).astype(np.uint16)))
    source = write_files(tmp_path / "source", {"a.png": data})
    with formatbench.convert(source, tmp_path / "kept", "raw") as samples:
        assert bytes(samples[0]["image"]) == data
        assert samples.schema.pixel_ranges == (("uint16", (0, 4095)),)
    for index, spec in enumerate(("raw", "raw:form=pixels", "raw:codec=png")):
        formatbench.convert(tmp_path / "kept", tmp_path / str(index), spec).close()
        with formatbench.open(tmp_path / str(index), "pixels") as samples:
            assert np.array_equal(samples[0]["image"], COLOR)
            assert bool(samples.schema.pixel_ranges) == (spec == "raw")


def test_uint16_arrays_keep_their_values(tmp_path):
    write_array(tmp_path, "train", values := COLOR.astype(np.uint16) * 20 + 1)
    assert np.array_equal(imagecodecs.png_decode(import_source(tmp_path).batch["image"][0]), values)


@pytest.mark.parametrize(
    ("data", "content"),
    [
        (encode_pages("TIFF"), "every page"),
        (encode_pages("GIF"), "every frame"),
        (
            encode_image(np.dstack([COLOR, GRAY]), "TIFF", tiffinfo={338: 0}).replace(
                b"\x52\x01\x03\0\x01\0\0\0\x02", b"\x52\x01\x03\0\x01\0\0\0\0"
            ),
            "every band",
        ),
        (encode_image(DRAWING), "an alpha channel"),
        (encode_image(DRAWING[..., 2:]), "an alpha channel"),
    ],
    ids=["pages", "frames", "bands", "rgba", "gray and alpha"],
)
def test_dropping_content_needs_the_flag(tmp_path, data, content):
    write_files(tmp_path, {"a.png": data, "b.png": encode_image(COLOR)})
    message = get_import_error(tmp_path)
    assert f"a.png: decoding would drop {content}" in message
    assert "--drop-channels" in message
    (loss,) = import_source(tmp_path, drop_channels=True).info.lossy
    assert content in loss


def test_alpha_over_content_and_tiff_overviews_need_no_flag(tmp_path):
    overview = Image.fromarray(COLOR[::2, ::2])
    overview.encoderinfo = {"tiffinfo": {254: 1}}
    pyramid = encode_image(COLOR, "TIFF", save_all=True, append_images=[overview])
    rgba = np.dstack([COLOR, GRAY])
    write_files(
        tmp_path, {"a.png": encode_image(rgba), "b.tif": encode_image(rgba, "TIFF"), "c.tif": pyramid}
    )
    assert np.array_equal(import_source(tmp_path).decoded_images, [COLOR] * 3)


def test_fourth_array_channel_needs_the_flag_unless_constant(tmp_path):
    write_array(tmp_path, "train", np.dstack([COLOR, GRAY * 0 + 255]))
    assert np.array_equal(import_source(tmp_path).decoded_images[0], COLOR)
    write_array(tmp_path, "train", np.dstack([COLOR, GRAY]))
    assert "fourth channel" in get_import_error(tmp_path)
    assert np.array_equal(import_source(tmp_path, drop_channels=True).decoded_images[0], COLOR)


def test_write_refuses_an_image_drawn_in_alpha(tmp_path):
    with pytest.raises(formatbench.InputError, match="alpha channel"):
        formatbench.write(tmp_path / "store", [{"image": Image.fromarray(DRAWING)}], "raw")
