"""IDX, CIFAR's batches, and records that only flags describe."""

import gzip
import struct

import numpy as np
import pytest

from source_files import get_import_error, import_source, write_files

IMAGES = np.random.default_rng(0).integers(0, 256, (4, 32, 32, 3), np.uint8)
LABELS = [3, 1, 4, 1]
packings = pytest.mark.parametrize("pack", [bytes, gzip.compress])


def make_idx(array, declared_count=None):
    array = np.asarray(array, np.uint8)
    return (
        struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, declared_count or len(array), *array.shape[1:])
        + array.tobytes()
    )


def make_cifar(*leading_labels):
    return b"".join(
        bytes([*leading_labels, label]) + image.transpose(2, 0, 1).tobytes()
        for label, image in zip(LABELS, IMAGES, strict=True)
    )


@packings
def test_idx_trusts_the_header_not_the_name(tmp_path, pack):
    grayscale = IMAGES[:, :10, :, 0]
    write_files(
        tmp_path,
        {
            "train-images-idx3-ubyte.gz": pack(make_idx(grayscale)),
            "train-labels-idx1-ubyte": pack(make_idx(LABELS)),
        },
    )
    write_files(
        tmp_path,
        {
            "t10k-images-idx3-ubyte": pack(make_idx(grayscale)),
            "t10k-labels-idx1-ubyte": pack(make_idx([9] * 4)),
        },
    )
    for actual in (
        import_source(tmp_path, split="train"),
        import_source(tmp_path / "train-images-idx3-ubyte.gz"),
    ):
        assert (actual.info.layout, actual.labels) == ("idx", LABELS)
        assert np.array_equal(actual.batch["image"][..., 0], grayscale)
    assert import_source(tmp_path, split="test").labels == [9] * 4


def test_truncated_idx_is_rejected_but_a_wrong_count_is_repaired(tmp_path):
    complete_data = make_idx(IMAGES[..., 0])
    write_files(tmp_path, {"labels": make_idx(LABELS)})
    for data in (complete_data[:-5], complete_data[:-1024], gzip.compress(complete_data)[:-50]):
        assert "truncated" in get_import_error(write_files(tmp_path, {"images": data}))
    actual = import_source(write_files(tmp_path, {"images": make_idx(IMAGES[..., 0], declared_count=4096)}))
    assert (actual.labels, actual.has_warning("header miscounts")) == (LABELS, True)
    assert "number of labels" in get_import_error(
        write_files(tmp_path, {"images": complete_data, "labels": make_idx(LABELS)[:-1]})
    )


@packings
@pytest.mark.parametrize("coarse", [(), (19,)])
def test_cifar(tmp_path, pack, coarse):
    actual = import_source(write_files(tmp_path, {"anything": pack(make_cifar(*coarse))}))
    assert (actual.info.layout, actual.labels) == ("cifar", LABELS)
    assert np.array_equal(actual.batch["image"], IMAGES)


def test_cifar_names_splits_and_truncated_batch(tmp_path):
    write_files(
        tmp_path,
        {
            "data_batch_1.bin": make_cifar(),
            "test_batch.bin": make_cifar(),
            "batches.meta.txt": "a\nb\nc\nd\ne\n\n",
        },
    )
    assert import_source(tmp_path, split="train").labels == ["d", "b", "e", "b"]
    for name in ("data_batch_0.bin", "data_batch_2.bin"):
        assert f"{name} is not a whole" in get_import_error(write_files(tmp_path, {name: make_cifar()[:-7]}))
        (tmp_path / name).unlink()


@pytest.mark.parametrize(("order", "dtype"), [("little", "<f4"), ("big", ">f4")])
def test_headerless_floats_in_either_byte_order(tmp_path, order, dtype):
    tensor = (IMAGES - np.float32(120)) / 61
    source = write_files(tmp_path, {"x.bin": tensor.astype(dtype).tobytes()}) / "x.bin"
    assert "--shape, --dtype and --byte-order" in get_import_error(source)
    actual = import_source(source, shape=(32, 32, 3), dtype="float32", byte_order=order)
    assert (actual.info.form, actual.batch["image"].tobytes()) == ("tensor", tensor.tobytes())
    wrong = "big" if order == "little" else "little"
    assert "--byte-order" in get_import_error(source, shape=(32, 32, 3), dtype="float32", byte_order=wrong)
    assert "bytes more" in get_import_error(source, shape=(30, 30), dtype="float32")
    assert "number type" in get_import_error(source, shape=(32, 32), dtype="object")


def test_a_header_and_labels(tmp_path):
    write_files(tmp_path, {"x": b"HEAD" + make_cifar(1)})
    actual = import_source(tmp_path, shape=(3, 32, 32), header_bytes=4, label_bytes=2, byte_order="big")
    assert (actual.labels, np.array_equal(actual.batch["image"], IMAGES)) == ([256 + n for n in LABELS], True)
