import numpy as np
import pytest

from formatbench.errors import InputError
from formatbench.tfrecord import (
    FixedLenFeature,
    TFRecordWriter,
    VarLenFeature,
    infer_spec,
    read_batches,
    summarize,
)
from formatbench.tfrecord.inspection import summary


def write_records(path, *records):
    with TFRecordWriter(path, "ZLIB") as writer:
        for record in records:
            writer.write(record)
    return path


def test_the_spec_is_the_strictest_that_parses_the_whole_file(tmp_path):
    common_features = {"one": 1, "three": [0.5] * 3, "none": np.empty(0, int)}
    path = write_records(
        tmp_path / "x",
        common_features | {"text": b"a", "rare": 1, "mixed": 1},
        common_features | {"text": [b"", b"abc"], "mixed": b""},
    )
    assert infer_spec(path) == {
        "none": VarLenFeature("int64"),
        "one": FixedLenFeature([], "int64"),
        "rare": VarLenFeature("int64"),
        "text": VarLenFeature("bytes"),
        "three": FixedLenFeature([3], "float32"),
    }
    assert next(read_batches(path, infer_spec(path)))["three"].shape == (2, 3)
    assert infer_spec(path, limit=1)["rare"] == FixedLenFeature([], "int64")
    file_summary = summarize(path)
    assert (file_summary.compression, file_summary.records) == ("zlib", 2)
    assert (file_summary.features["text"].lengths, file_summary.features["text"].value_bytes) == (
        (1, 2),
        (0, 3),
    )
    assert file_summary.features["mixed"].dtypes == ["int64", "bytes"]


def test_foreign_payloads_are_counted_and_have_no_spec(tmp_path):
    path = write_records(tmp_path / "x", {"a": 1}, b"", b"\xff\xd8 a JPEG", b"\x18\x05")
    assert summarize(path).messages == {"Example": 2, "other": 2}
    with pytest.raises(InputError, match="2 of 4 records are not Examples"):
        infer_spec(path)


def test_too_many_keys_are_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr(summary, "MAX_KEYS", 2)
    with pytest.raises(InputError, match="over 2 keys by record 2"):
        summarize(write_records(tmp_path / "x", *({str(number): 1} for number in range(5))))


@pytest.mark.parametrize("limit", [-1, 1.5])
def test_a_limit_is_a_count(tmp_path, limit):
    with pytest.raises(InputError, match="limit must be"):
        infer_spec(write_records(tmp_path / "a", {"x": 1}), limit)
