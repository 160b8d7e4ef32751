import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from formatbench.errors import DamagedError, InputError
from formatbench.tfrecord import (
    FixedLenFeature,
    FixedLenSequenceFeature,
    TFRecordWriter,
    VarLenFeature,
    decode_raw,
    parse_example,
    parse_sequence_example,
    parse_single_example,
    read_batches,
    read_fixed_length,
    read_records,
    serialize_example,
)

pytestmark = pytest.mark.usefixtures("implementation")

TRACKS = Path(__file__).parent / "cases" / "tracks.tfrecord"


def serialize_labels(*values):
    return [serialize_example({} if value is None else {"label": value}) for value in values]


def capture_error_message(action, *arguments):
    with pytest.raises(InputError) as caught:
        action(*arguments)
    return str(caught.value)


def read_all_fixed_length(*arguments):
    return list(read_fixed_length(*arguments))


def parse_suggested_features(message):
    return [eval(text) for text in re.findall(r"\w+Feature\(.*?\)", message.split(" Use ")[1])]


def test_a_list_parsed_as_a_scalar_suggests_both_specs():
    assert capture_error_message(
        parse_example, serialize_labels([1, 2, 3]), {"label": FixedLenFeature([], "int64")}
    ) == (
        "Record 0, key 'label': found 3 int64 values [1, 2, 3], but FixedLenFeature([], \"int64\") expects "
        '1 int64 value. Use FixedLenFeature([3], "int64") or '
        'FixedLenSequenceFeature([], "int64", allow_missing=True).'
    )


@pytest.mark.parametrize(
    ("values", "feature", "expected_message"),
    [
        ([1, [1, 2], 3], FixedLenFeature([], "int64"), "Record 1, key 'label': found 2 int64 values [1, 2]"),
        ([0.5], FixedLenFeature([], "int64"), "found 1 float32 value [0.5]"),
        ([b"cat"], VarLenFeature("int64"), "found 1 bytes value [b'cat']"),
        ([1, None], FixedLenFeature([], "int64"), "Record 1, key 'label': found no such key"),
        ([np.empty(0, int)], FixedLenFeature([], "int64", 0), "found an empty int64 list"),
        ([[1] * 6], FixedLenSequenceFeature([4], "int64", True), "expects a multiple of 4 int64 values"),
    ],
)
def test_every_suggested_spec_parses_the_batch(values, feature, expected_message):
    records = serialize_labels(*values)
    message = capture_error_message(parse_example, records, {"label": feature})
    assert expected_message in message
    assert parse_suggested_features(message)
    for remedy in parse_suggested_features(message):
        assert parse_example(records, {"label": remedy}).keys() == {"label"}


def test_a_misspelt_key_and_mixed_types_are_explained():
    assert "Did you mean 'label'?" in capture_error_message(
        parse_example, serialize_labels(1), {"lable": FixedLenFeature([], "int64")}
    )
    assert "The record has 'label'." in capture_error_message(
        parse_example, serialize_labels(1), {"x": FixedLenFeature([], "int64")}
    )
    message = capture_error_message(
        parse_example, serialize_labels(1, 0.5), {"label": VarLenFeature("int64")}
    )
    assert "int64 and float32 in different records" in message


def test_a_feature_list_names_its_record_and_step():
    records = list(read_records(TRACKS))
    message = capture_error_message(
        parse_sequence_example, records, {}, {"labels": FixedLenSequenceFeature([2], "int64")}
    )
    assert message.startswith("Record 0, feature list 'labels', step 1: found an empty int64 list")
    assert parse_suggested_features(message) == [VarLenFeature("int64")]
    message = capture_error_message(parse_sequence_example, records, {}, {"box": VarLenFeature("int64")})
    assert parse_suggested_features(message) == [FixedLenSequenceFeature([4], "float32", allow_missing=True)]
    message = capture_error_message(
        parse_sequence_example, records, {}, {"box": FixedLenSequenceFeature([4], "float32")}
    )
    assert message.startswith("Record 2: found no feature list 'box'")
    message = capture_error_message(parse_sequence_example, records, {"tags": FixedLenFeature([], "bytes")})
    assert parse_suggested_features(message) == [VarLenFeature("bytes")]


def test_a_record_that_is_no_example_is_named():
    with pytest.raises(DamagedError, match="Record 1 is not a valid Example"):
        parse_example([*serialize_labels(1), b"\xff\xd8\xff"], {"label": VarLenFeature("int64")})


def test_to_dense_pads_every_type():
    ints = parse_example(serialize_labels([1, 2], None, 3), {"label": VarLenFeature("int64")})["label"]
    assert ints.to_dense(-1).tolist() == [[1, 2], [-1, -1], [3, -1]]
    assert ints.to_dense().tolist() == [[1, 2], [0, 0], [3, 0]]
    texts = parse_example(serialize_labels([b"a\0"], None), {"label": VarLenFeature("bytes")})["label"]
    assert texts.to_dense(b"?\0").tolist() == [[b"a\0"], [b"?\0"]]
    single = parse_single_example(serialize_labels([0.5, 2.0])[0], {"label": VarLenFeature("float32")})[
        "label"
    ]
    assert single.to_dense(0).tolist() == [0.5, 2.0]
    assert "not of the type int64" in capture_error_message(ints.to_dense, 0.5)


def test_batches_run_across_files_and_errors_name_the_file(tmp_path):
    paths = [tmp_path / name for name in "abc"]
    for path, labels, compression in zip(
        paths, ([0, 1, 2], [], [3, 4, 5, [6, 7]]), (None, None, "GZIP"), strict=True
    ):
        with TFRecordWriter(path, compression) as writer:
            writer.write_batch({"label": labels})
    batches = read_batches(paths, {"label": VarLenFeature("int64")}, 2)
    assert [batch["label"].values.tolist() for batch in batches] == [[0, 1], [2, 3], [4, 5], [6, 7]]
    spec = {"label": FixedLenFeature([], "int64")}
    assert capture_error_message(list, read_batches(paths, spec, 5)).startswith(
        f"{paths[2]}, record 3, key 'label'"
    )
    assert [batch["label"].tolist() for batch in read_batches(paths[0], spec)] == [[0, 1, 2]]


def test_types_are_also_taken_from_numpy():
    assert FixedLenFeature((2,), np.int64) == FixedLenFeature([2], "int64")
    assert VarLenFeature(np.dtype("float32")).dtype == "float32"
    assert VarLenFeature(bytes).dtype == "bytes"


@pytest.mark.parametrize(
    ("action", "arguments", "expected_message"),
    [
        (FixedLenFeature, ([], "int32"), '"int64", "float32" or "bytes"'),
        (FixedLenFeature, ([None], "int64"), "known sizes"),
        (FixedLenFeature, ([-1], "int64"), "known sizes"),
        (parse_example, (b"one record", {}), "list of records"),
        (parse_example, (["text"], {}), "must be bytes"),
        (parse_example, ([], {"x": "int64"}), "must map a string"),
        (parse_example, ([], {"x": FixedLenFeature([], "int64", 0.5)}), "not of the type int64"),
        (parse_example, ([], {"x": FixedLenFeature([], "bytes", 0)}), "not of the type bytes"),
        (parse_example, ([], {"x": FixedLenSequenceFeature([0], "int64", True)}), "are empty"),
        (parse_sequence_example, ([], {"x": FixedLenSequenceFeature([], "int64", True)}), "a context takes"),
        (parse_sequence_example, ([], {}, {"x": FixedLenFeature([], "int64")}), "a feature list takes"),
        (read_batches, ("file", {}, 0), "batch_size"),
        (decode_raw, (b"ab", "bytes"), "gives numbers"),
        (decode_raw, (b"ab", ">u2"), "byte order"),
        (decode_raw, ("ab", "uint8"), "takes bytes"),
        (decode_raw, (np.array([b"a\0"]), "uint8"), "trailing NULs"),
        (read_all_fixed_length, ("file", 0), "1 or more"),
        (read_all_fixed_length, (TRACKS, 1, 10**6), "not a header of 1,000,000"),
    ],
)
def test_bad_arguments_are_refused(action, arguments, expected_message):
    assert expected_message in capture_error_message(action, *arguments)


def test_decode_raw_takes_parsed_values_and_gives_writable_arrays():
    raw = parse_example(serialize_labels([b"\1\0", b"\2\0"]), {"label": FixedLenFeature([2], "bytes")})[
        "label"
    ]
    numbers = decode_raw(raw, np.uint16)
    numbers += 1
    assert numbers.tolist() == [[[2], [3]]]


def test_the_library_imports_only_errors_and_core():
    code = "import sys; from formatbench.tfrecord import *; print(*sys.modules)"
    modules = subprocess.run(
        [sys.executable, "-c", code], check=True, capture_output=True, text=True
    ).stdout.split()
    assert {name.split(".")[1] for name in modules if name.startswith("formatbench.")} == {
        "errors",
        "core",
        "tfrecord",
    }
    assert not {"PIL", "tensorflow", "pandas"} & set(modules)


def test_the_manuals_example_runs(tmp_path, monkeypatch):
    manual = (Path(__file__).parents[2] / "docs" / "tfrecord.md").read_text(encoding="utf-8")
    [code] = re.findall(r"```python\n(.*?)```", manual, re.DOTALL)
    monkeypatch.chdir(tmp_path)
    exec(code, names := {})
    assert names["batch"]["label"].tolist() == [1, 2, 3]


@pytest.mark.parametrize("shape", [[], [2]])
@pytest.mark.parametrize("dtype", ["uint8", "float32"])
def test_decoding_within_read_batches_gives_the_numbers(tmp_path, shape, dtype):
    numbers = np.arange(5 * 2 * 3).astype(dtype).reshape(5, *shape, -1)
    with TFRecordWriter(tmp_path / "f") as writer:
        for row in numbers:
            writer.write({"raw": [value.tobytes() for value in np.atleast_2d(row)]})
    spec = {"raw": FixedLenFeature(shape, "bytes")}
    actual = [batch["raw"] for batch in read_batches(tmp_path / "f", spec, 2, decode={"raw": dtype})]
    assert all(batch.flags.writeable and batch.dtype == dtype for batch in actual)
    assert np.array_equal(np.concatenate(actual), numbers)


def test_decoding_takes_defaults_and_names_a_value_that_does_not_fit(tmp_path):
    with TFRecordWriter(tmp_path / "f") as writer:
        for record in ({"raw": b"\1\0"}, {}, {"raw": b"ab"}, {"raw": b"a"}, {"raw": b"abc"}):
            writer.write(record)
    spec = {"raw": FixedLenFeature([], "bytes", b"\7\0")}
    assert next(read_batches(tmp_path / "f", spec, 2, decode={"raw": "int16"}))["raw"].tolist() == [[1], [7]]
    for size, decode, expected_message in [
        (5, {"raw": "uint8"}, "record 3, key 'raw': .* 1 bytes, but the batch's first has 2"),
        (1, {"raw": "int16"}, "record 3, key 'raw': .* int16 takes 2"),
        (1, {"other": "uint8"}, "To decode 'other'"),
        (1, ["raw"], "decode is a dict"),
    ]:
        with pytest.raises(InputError, match=expected_message):
            list(read_batches(tmp_path / "f", spec, size, decode=decode))


@pytest.mark.parametrize("values", [[b"a\0", b"\0\0"], [b"ab", b"c", b"def"], [b"", b""], [b"", b"a"]])
def test_bytes_values_keep_their_own_lengths(values):
    records = [serialize_example({"v": value}) for value in values]
    actual = parse_example(records, {"v": FixedLenFeature([], object)})["v"].tolist()
    assert actual == values
    assert set(map(type, actual)) == {bytes}


def test_a_feature_list_parsed_as_a_feature_suggests_parse_sequence_example():
    from formatbench.tfrecord.messages import SequenceExample

    message = SequenceExample()
    message.feature_lists.feature_list["steps"].feature.add().int64_list.value.append(1)
    with pytest.raises(InputError, match=r"Record 0 is a SequenceExample.* Use parse_sequence_example"):
        parse_example([message.SerializeToString()], {"steps": FixedLenFeature([], "int64")})


@pytest.mark.parametrize(
    ("call", "expected_message"),
    [
        (lambda: parse_example(np.array([serialize_example({"a": 0})]), {}), "trailing NULs"),
        (lambda: list(read_records(["a", "b"])), "path of one file, not list"),
        (lambda: list(read_batches(None, {})), "path of one file, not NoneType"),
        (lambda: list(read_batches(b"absent", {})), "^absent cannot be read"),
        (lambda: list(read_batches("absent-*.tfrecord", {})), "pattern is not expanded"),
        (lambda: list(read_fixed_length(__file__, 1.0)), r"must be an integer.* not \(1.0, 0, 0\)"),
        (lambda: serialize_example({"a": [0.5, 10**400]}), "does not fit a float32"),
    ],
)
def test_arguments_of_the_wrong_kind_are_named(call, expected_message):
    with pytest.raises(InputError, match=expected_message):
        call()
