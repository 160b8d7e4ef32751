"""LMDB's dialects as sources, and pickles, of which only plain data is read."""

import collections
import mmap
import os
import pickle

import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from formatbench.errors import InputError
from formatbench.sources.rows.decoding.pickles import load_plain_pickle
from row_files import make_datum, write_lmdb
from source_files import get_import_error, import_source, make_image_bytes, make_random_pixels

pytest.importorskip("lmdb")

PROTOCOLS = range(pickle.HIGHEST_PROTOCOL + 1)


def get_images(actual):
    return [bytes(row) for row in actual.batch["image"]]


def test_caffe_encoded(tmp_path):
    pairs = {
        f"{n:08}_{n}.jpg": make_datum(data=make_image_bytes(seed=n), label=n - 1, encoded=True)
        for n in range(3)
    }
    actual = import_source(write_lmdb(tmp_path / "train_lmdb", pairs), strict=True)
    assert (actual.info.layout, actual.names, actual.batch["label"].tolist()) == (
        "lmdb",
        list(pairs),
        [-1, 0, 1],
    )
    assert get_images(actual) == [make_image_bytes(seed=n) for n in range(3)]


@pytest.mark.parametrize("floats", [False, True])
def test_caffe_raw_pixels_are_planes_of_blue_green_and_red(tmp_path, floats):
    planes = make_random_pixels()[..., ::-1].transpose(2, 0, 1)
    values = {"float_data": planes.ravel().tolist()} if floats else {"data": planes.tobytes()}
    actual = import_source(
        write_lmdb(tmp_path, {"0": make_datum(channels=3, height=20, width=40, label=7, **values)})
    )
    assert np.array_equal(actual.batch["image"][0], make_random_pixels())
    assert actual.has_warning("blue, green, red")


def test_ocr_labels_are_text_and_not_classes(tmp_path):
    pairs = {"num-samples": b"2"}
    for number, text in enumerate(["007", "Straße"], 1):
        pairs |= {f"image-{number:09}": make_image_bytes(seed=number), f"label-{number:09}": text.encode()}
    actual = import_source(write_lmdb(tmp_path, pairs), strict=True)
    assert (actual.get_field("text"), actual.batch["label"].tolist()) == (["007", "Straße"], [-1, -1])
    assert get_images(actual) == [make_image_bytes(seed=1), make_image_bytes(seed=2)]


def test_ocr_labels_survive_short_numbers_and_a_stray_key(tmp_path):
    pairs = {"charset": b"abc"}
    for number in (2, 10):
        pairs |= {f"image-{number}": make_image_bytes(seed=number), f"label-{number}": b"word %d" % number}
    actual = import_source(write_lmdb(tmp_path, pairs))
    assert actual.get_field("text") == ["word 2", "word 10"]
    assert actual.has_warning("belong to no numbered sample, skipped: 1 (charset)")


@pytest.mark.parametrize(
    "pack",
    [
        lambda data, label: pickle.dumps(((data,), np.array([label]))),
        lambda data, label: pickle.dumps({"img": np.frombuffer(data, np.uint8), "label": np.int32(label)}, 2),
        lambda data, label: msgspec.msgpack.encode((data, label)),
    ],
)
def test_packed_tuples_and_dicts_in_the_order_of_their_numbers(tmp_path, pack):
    pairs = {str(n): pack(make_image_bytes(seed=n), n) for n in range(12)} | {"__len__": pickle.dumps(12)}
    actual = import_source(write_lmdb(tmp_path / "one-file.lmdb", pairs, subdir=False), strict=True)
    assert actual.batch["label"].tolist() == list(range(12))
    assert get_images(actual) == [make_image_bytes(seed=n) for n in range(12)]


def test_image_values_are_read_and_unknown_values_rejected(tmp_path):
    assert get_images(import_source(write_lmdb(tmp_path / "a", {"key": make_image_bytes()}))) == [
        make_image_bytes()
    ]
    assert "has no images among its columns" in get_import_error(
        write_lmdb(tmp_path / "b", {"key": b"\0text"})
    )


def test_truncated_database_is_rejected(tmp_path):
    write_lmdb(tmp_path, {str(number): make_image_bytes(seed=number) for number in range(20)})
    os.truncate(tmp_path / "data.mdb", 3 * 4096)
    assert "data.mdb is truncated or corrupt" in get_import_error(tmp_path)


def test_a_value_that_claims_to_reach_past_the_end_of_the_file(tmp_path):
    write_lmdb(tmp_path, {"the key": make_image_bytes() + bytes(1 << 16)})
    data = bytearray((tmp_path / "data.mdb").read_bytes())
    # A node starts with its value's size, its flags and its key's size.
    offset = data.index(b"the key") - 8
    data[offset : offset + 4] = (1 << 22).to_bytes(4, "little")
    (tmp_path / "data.mdb").write_bytes(data)
    assert "data.mdb is truncated or corrupt" in get_import_error(tmp_path)


def test_corrupt_page_with_a_missing_key_is_rejected(tmp_path):
    write_lmdb(tmp_path, {f"key {number}": make_image_bytes(4, 4) for number in range(3)})
    data = bytearray((tmp_path / "data.mdb").read_bytes())
    # The header of a page ends with where its list of nodes does, at two bytes a node.
    data[data.index(b"key 0") // mmap.PAGESIZE * mmap.PAGESIZE + 12] -= 2
    (tmp_path / "data.mdb").write_bytes(data)
    assert "it claims 3 keys, but has 2" in get_import_error(tmp_path)


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_pickle_that_would_run_code_is_refused_by_name(tmp_path, protocol):
    class Maker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    write_lmdb(tmp_path / "set", {"0": pickle.dumps((make_image_bytes(), Maker()), protocol)})
    assert "needs 'posix.mkdir'. That is refused" in get_import_error(tmp_path / "set")
    assert not (tmp_path / "ran").exists()


def test_an_array_of_objects_is_refused():
    with pytest.raises(InputError, match="array of the type 'O8'"):
        load_plain_pickle(pickle.dumps(np.array([{}])), "here")


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_arrays_keep_their_type_and_order(protocol):
    arrays = [
        np.arange(6, dtype=">i2").reshape(2, 3),
        np.asfortranarray(make_random_pixels(3, 2)),
        np.float32(0.5),
        np.zeros((0, 4)),
    ]
    actual = load_plain_pickle(pickle.dumps(collections.OrderedDict(a=arrays), protocol), "here")["a"]
    for array, expected in zip(actual, arrays, strict=True):
        assert (array.dtype.name, array.shape, array.tolist()) == (
            expected.dtype.name,
            expected.shape,
            expected.tolist(),
        )


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(
    st.recursive(
        st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.binary(),
        lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
        max_leaves=8,
    ),
    st.sampled_from(PROTOCOLS),
)
@pytest.mark.slow
def test_plain_data_round_trips(value, protocol):
    assert load_plain_pickle(pickle.dumps(value, protocol), "here") == value


def test_exponential_or_cyclic_pickle_is_rejected():
    doubled, looped = [], []
    looped.append(looped)
    for _ in range(30):
        doubled = [doubled, doubled]
    for value in (doubled, looped):
        with pytest.raises(ValueError, match="beyond the limit"):
            load_plain_pickle(pickle.dumps(value), "here")
