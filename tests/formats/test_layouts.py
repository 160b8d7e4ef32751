"""Each store matches its documented layout: other programs can read it, and options change the bytes."""

import io
import json
import re
from pathlib import Path

import h5py
import numpy as np
import pytest
from PIL import Image

from formatbench.core.columns import Ragged
from formatbench.errors import UnsupportedError
from samples import infer_schema, make_batch, write_test_store

PAGES = Path(__file__).parents[2] / "formats"


def write_sample_store(tmp_path, text, kind):
    batch, schema = make_batch(kind)
    return batch, write_test_store(tmp_path / "store", text, schema, [batch]).location.path


@pytest.mark.parametrize(
    ("text", "kind"),
    [
        ("raw", "encoded"),
        ("float32", "tensor"),
        ("float32:byte_order=big", "tensor"),
        ("hdf5", "encoded"),
        ("jpeg", "encoded"),
    ],
)
def test_the_example_on_the_formats_page_reads_sample_7(tmp_path, monkeypatch, text, kind):
    batch, _ = write_sample_store(tmp_path, text, kind)
    monkeypatch.chdir(tmp_path)
    code = re.search(r"```python\n(.*?)```", (PAGES / f"{text.partition(':')[0]}.md").read_text(), re.DOTALL)[
        1
    ]
    assert "formatbench" not in code
    exec(code, namespace := {})
    image = (
        np.frombuffer(namespace["image"], np.uint8)
        if isinstance(namespace["image"], bytes)
        else namespace["image"]
    )
    assert np.array_equal(image, batch["image"][7])
    assert np.array_equal(namespace["boxes"], batch["boxes"][7])


def test_raw_contains_only_payload_and_offsets(tmp_path):
    batch, directory = write_sample_store(tmp_path, "raw", "pixels")
    payload = sum(getattr(column, "values", column).nbytes for column in batch.columns.values())
    assert (
        sum(path.stat().st_size for path in directory.glob("*") if path.suffix != ".json")
        == payload + 3 * 22 * 8
    )


@pytest.mark.parametrize(("order", "dtype"), [("little", "<f4"), ("big", ">f4")])
def test_float32_contains_only_floats(tmp_path, order, dtype):
    batch, directory = write_sample_store(tmp_path, f"float32:byte_order={order}", "tensor")
    records = np.fromfile(directory / "records.f32", dtype).reshape(21, 240 + 1 + 3 + 1 + 1 + 3 * 4 + 3)
    boxes, classes = batch["boxes"][6].reshape(-1), batch["classes"][6]
    assert list(records[6, 240:]) == [6, 8, 10, 3, 0, 2, *boxes, 0, 0, 0, 0, *classes, 0]


@pytest.mark.parametrize("field", ["id", "label", "classes"])
@pytest.mark.parametrize("value", [2**24 + 1, -(2**24) - 1, 2**62 + 1, 2**63 - 1])
def test_float32_never_rounds_an_integer(tmp_path, field, value):
    batch, schema = make_batch("tensor")
    values = getattr(batch[field], "values", batch[field])
    values[-1] = 2**24
    assert write_test_store(tmp_path / "fits", "float32", schema, [batch]).location.list()
    values[-1] = value
    with pytest.raises(UnsupportedError, match=f"cannot hold the {field} {value} exactly"):
        write_test_store(tmp_path / "rounds", "float32", schema, [batch])


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("", (None, None, None)),
        ("chunk=4", ((4, 12, 16, 3), None, None)),
        ("compression=gzip,level=9", ((1, 12, 16, 3), "gzip", 9)),
        ("compression=lzf,chunk=100", ((21, 12, 16, 3), "lzf", None)),
    ],
)
def test_hdf5_chunks_hold_whole_samples(tmp_path, options, expected):
    with h5py.File(write_sample_store(tmp_path, f"hdf5:{options}", "pixels")[1] / "data.h5") as file:
        assert (file["image"].chunks, file["image"].compression, file["image"].compression_opts) == expected


@pytest.mark.parametrize(("mean", "chunk"), [(2000, 2000), (40_000, 16_384), (400_000, 50_000)])
def test_hdf5_splits_large_variable_size_images_into_smaller_chunks(tmp_path, mean, chunk):
    batch = make_batch("encoded", 2)[0].replace(image=Ragged.from_bytes([bytes(mean - 9), bytes(mean + 9)]))
    store = write_test_store(tmp_path / "a", "hdf5:compression=lzf", infer_schema(batch, "encoded"), [batch])
    with h5py.File(store.location.path / "data.h5") as file:
        assert file["image"].chunks == (chunk,)


def test_hdf5_vlen_has_one_row_per_image(tmp_path):
    batch, directory = write_sample_store(tmp_path, "hdf5:layout=vlen", "encoded")
    with h5py.File(directory / "data.h5") as file:
        assert "image.offsets" not in file
        assert np.array_equal(file["image"][5], batch["image"][5])


def test_jpeg_preserves_bytes_and_detects_the_suffix(tmp_path):
    batch, _ = make_batch("encoded", 2)
    Image.new("RGB", (3, 3)).save(png := io.BytesIO(), "PNG")
    images = [batch["image"][0].tobytes(), png.getvalue()]
    batch = batch.replace(image=Ragged.from_bytes(images))
    directory = write_test_store(
        tmp_path / "a", "jpeg:annotations=json", infer_schema(batch, "encoded"), [batch]
    ).location.path
    assert [
        (directory / "images/0000" / name).read_bytes() for name in ("00000000.jpg", "00000001.png")
    ] == images
    assert json.loads((directory / "annotations.jsonl").read_text().splitlines()[1])["name"] == "画像-1"


def test_jpeg_has_one_file_per_frame(tmp_path):
    batch, directory = write_sample_store(tmp_path, "jpeg", "clips")
    assert (directory / "images/0000/00000002-0002.jpg").read_bytes() == batch["image"][2][2].tobytes()
    assert len(list(directory.rglob("*.jpg"))) == 42
