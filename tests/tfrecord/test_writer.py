import gzip
import zlib

import numpy as np
import pytest

from formatbench.core.columns import Ragged
from formatbench.errors import InputError
from formatbench.tfrecord import (
    FixedLenFeature,
    TFRecordWriter,
    VarLenFeature,
    infer_spec,
    parse_example,
    read_batches,
    read_records,
    serialize_example,
)
from formatbench.tfrecord.messages import Example, get_dtype_and_values
from samples import make_batch

pytestmark = pytest.mark.usefixtures("implementation")


def write_batches(path, *batches, compression=None):
    with TFRecordWriter(path, compression) as writer:
        for batch in batches:
            writer.write_batch(batch)
    return path.read_bytes()


def test_exact_bytes(tmp_path):
    assert serialize_example({"label": 7}).hex() == "0a100a0e0a056c6162656c12051a030a0107"
    assert len(write_batches(tmp_path / "x", {"label": [7]})) == 34
    assert serialize_example({"b": 1, "a": 2}) == serialize_example({"a": 2, "b": 1})


@pytest.mark.parametrize(
    ("value", "dtype", "values"),
    [
        (True, "int64", [1]),
        ([-(2**63), 2**63 - 1], "int64", [-(2**63), 2**63 - 1]),
        (np.arange(4, dtype=">u2").reshape(2, 2).T, "int64", [0, 2, 1, 3]),
        (range(2), "int64", [0, 1]),
        ([1, 0.5, np.inf], "float32", [1.0, 0.5, np.inf]),
        (np.float64(0.1), "float32", [float(np.float32(0.1))]),
        ("é", "bytes", [b"\xc3\xa9"]),
        ([b"a\0", "", bytearray(b"b")], "bytes", [b"a\0", b"", b"b"]),
        ([bytearray(b"ab"), memoryview(b"cd")], "bytes", [b"ab", b"cd"]),
        (np.array(["a", "bc"]), "bytes", [b"a", b"bc"]),
        (np.empty(0, np.float32), "float32", []),
        (np.empty(0, object), "bytes", []),
    ],
)
def test_values_become_the_right_list(value, dtype, values):
    actual = get_dtype_and_values(Example.FromString(serialize_example({"x": value})).features.feature["x"])
    assert (actual[0], list(actual[1])) == (dtype, values)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ([], "no type"),
        (2**63, "does not fit"),
        (np.uint64(2**63), "does not fit"),
        (1e39, "infinity"),
        ([1, b"a"], "not bytes and int"),
        (None, "not NoneType"),
        ([[1], [2, 3]], "not list"),
        (1j, "not complex"),
        ("\ud800", "UTF-8 cannot encode"),
    ],
)
def test_unrepresentable_values_are_rejected(value, message):
    with pytest.raises(InputError, match=f"Key 'x'.*{message}"):
        serialize_example({"x": value})


def test_a_batch_gives_the_same_bytes_as_its_records(tmp_path):
    columns = {
        "image": np.arange(12).reshape(3, 2, 2),
        "name": ["a", "", "c"],
        "boxes": [[0.5] * 4, [], [1.0]],
    }
    with TFRecordWriter(tmp_path / "rows") as writer:
        for image, name, boxes in zip(*columns.values(), strict=True):
            features = {"image": image, "name": name, "boxes": np.array(boxes, np.float32)}
            writer.write(features if name else serialize_example(features))
    assert write_batches(tmp_path / "batch", columns) == (tmp_path / "rows").read_bytes()


def test_parsed_batches_and_store_batches_can_be_written(tmp_path):
    batch, _ = make_batch("clips")
    data = write_batches(path := tmp_path / "a", batch)
    spec = {
        "name": FixedLenFeature([], "bytes"),
        "image": VarLenFeature("bytes"),
        "boxes": VarLenFeature("float32"),
    }
    parsed = parse_example(read_records(path), spec)
    assert parsed["name"].tolist() == [row.tobytes() for row in batch["name"]]
    assert parsed["image"].values.tolist() == [frame.tobytes() for frame in batch["image"].items]
    assert parsed["boxes"].values.tobytes() == batch["boxes"].values.tobytes()
    assert write_batches(tmp_path / "b", *read_batches(path, infer_spec(path), 8)) == data


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"a": [1, 2], "b": [1]}, "same number of rows"),
        ({"a": b"bytes"}, "a row for each record"),
        ({"a": [1, b"x"]}, "different types"),
        ({1: [1]}, "must be a string"),
        ({"a": Ragged(np.arange(2), np.array([0, 3]))}, "offsets"),
        ([{"a": 1}], "Expected a dict"),
    ],
)
def test_a_bad_batch_leaves_the_old_file_and_nothing_else(tmp_path, columns, message):
    (tmp_path / "x").write_bytes(b"old")
    with pytest.raises(InputError, match=message):
        write_batches(tmp_path / "x", {"a": [1]}, columns)
    assert [(path.name, path.read_bytes()) for path in tmp_path.iterdir()] == [("x", b"old")]


@pytest.mark.parametrize(
    ("compression", "decompress"), [("GZIP", gzip.decompress), ("zlib", zlib.decompress)]
)
def test_compression_wraps_the_same_bytes_and_stores_no_time(tmp_path, compression, decompress):
    columns = {"x": np.arange(500)}
    compressed = write_batches(tmp_path / "packed", columns, compression=compression)
    assert decompress(compressed) == write_batches(tmp_path / "plain", columns)
    assert compression == "zlib" or compressed[3:8] == bytes(5)


def test_a_writer_refuses_what_it_cannot_do(tmp_path):
    for arguments, message in [
        ((tmp_path / "x", "lz4"), "GZIP"),
        ((tmp_path,), "regular"),
        ((tmp_path / "a/b",), "written"),
    ]:
        with pytest.raises(InputError, match=message):
            TFRecordWriter(*arguments)
    with TFRecordWriter(tmp_path / "x") as writer:
        writer.close()
        with pytest.raises(InputError, match="closed"):
            writer.write(b"")


def test_a_writer_that_is_never_closed_warns_and_leaves_nothing(tmp_path):
    writer = TFRecordWriter(tmp_path / "f")
    writer.write({"a": 1})
    writer.flush()
    with pytest.warns(RuntimeWarning, match="f was not written.* never closed"):
        del writer
    assert not list(tmp_path.iterdir())


def test_close_after_a_failed_write_leaves_no_partial_file(tmp_path):
    import resource

    writer, limits = TFRecordWriter(tmp_path / "f"), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
    try:
        with pytest.raises(InputError, match="f cannot be written: File too large"):
            writer.write(bytes(2 << 20))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    writer.close()
    assert not list(tmp_path.iterdir())
