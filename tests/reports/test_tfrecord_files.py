import json
from pathlib import Path

import pytest

from formatbench.errors import InputError
from formatbench.reports.commands.tfrecord_files import describe_record, describe_records, summarize_as_json
from formatbench.tfrecord import TFRecordWriter, parse_example, parse_sequence_example, read_records

TRACKS = Path(__file__).parents[1] / "tfrecord" / "cases" / "tracks.tfrecord"


@pytest.fixture
def path(tmp_path):
    with TFRecordWriter(tmp_path / "data", "GZIP") as writer:
        writer.write({"image": b"\xff\xd8" + bytes(2000), "boxes": [0.1] * 8, "label": 3})
        writer.write({"image": b"tiny", "boxes": [1.0] * 4, "label": 4})
    return tmp_path / "data"


def execute_spec_code(lines):
    start = next(index for index, line in enumerate(lines) if line.startswith("from formatbench"))
    exec("\n".join(lines[start:]), namespace := {})
    return namespace


def test_a_file_is_described_with_a_spec_that_runs(path):
    lines = describe_records(path)
    assert lines[0] == f"{path}: TFRecord, GZIP"
    assert lines[1].startswith("2 records (2 Example)")
    assert lines[3:7] == [
        "Key    Type     Records  Values  Bytes a value",
        "boxes  float32        2  4 to 8",
        "image  bytes          2       1     4 to 2,002",
        "label  int64          2       1",
    ]
    assert parse_example(read_records(path), execute_spec_code(lines)["spec"])["label"].tolist() == [3, 4]


def test_the_json_summary_lists_features_and_specs(path):
    summary = json.loads(json.dumps(summarize_as_json(path)))
    assert (summary["records"], summary["compression"], summary["messages"]) == (2, "gzip", {"Example": 2})
    assert summary["features"]["boxes"] == {
        "dtypes": ["float32"],
        "records": 2,
        "lengths": [4, 8],
        "spec": 'VarLenFeature("float32")',
    }


def test_one_record_has_shortened_values(path):
    assert describe_record(path, 0)[2:] == [
        "Key    Type     Count  Values",
        "boxes  float32      8  [0.1, 0.1, 0.1, 0.1, 0.1, 0.1, ...]",
        r"image  bytes        1  [b'\xff\xd8\x00\x00\x00\x00\x00\x00\x00\x00'... (2,002 bytes)]",
        "label  int64        1  [3]",
    ]
    with pytest.raises(InputError, match=r"has 2 records, so no record 2. Choose from 0 to 1"):
        describe_record(path, 2)


def test_sequence_examples():
    specs = execute_spec_code(describe_records(TRACKS))
    _, _, lengths = parse_sequence_example(
        read_records(TRACKS), specs["context_spec"], specs["sequence_spec"]
    )
    assert lengths["box"].tolist() == [2, 1, 0]
    assert "  step 1  float32      4  [0.25, 0.25, 1.0, 1.0]" in describe_record(TRACKS, 0)


def test_keys_with_control_characters_are_escaped(tmp_path):
    keys = ["", '"\\', "\x1b[2J\n", "画像\U0001f4e6"]
    with TFRecordWriter(tmp_path / "x") as writer:
        writer.write(dict.fromkeys(keys, "\x1b"))
    lines = describe_records(tmp_path / "x")
    assert all(line.isprintable() for line in lines + describe_record(tmp_path / "x", 0))
    assert sorted(execute_spec_code(lines)["spec"]) == sorted(keys)


def test_foreign_and_empty_files(tmp_path):
    with TFRecordWriter(tmp_path / "x") as writer:
        writer.write(b"\xff not protobuf")
    assert "No spec parses the 1 record" in describe_records(tmp_path / "x")[-1]
    assert describe_record(tmp_path / "x", 0)[-1] == r"b'\xff not protobuf'"
    (tmp_path / "x").write_bytes(b"")
    assert describe_records(tmp_path / "x")[1].startswith("0 records, ")
