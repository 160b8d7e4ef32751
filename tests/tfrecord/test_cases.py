"""The outcomes recorded from TensorFlow by cases/make_cases.py, whose docstring defines the JSON."""

import json
import math
from pathlib import Path

import pytest

from formatbench import tfrecord
from formatbench.errors import InputError

CASES_DIRECTORY = Path(__file__).parent / "cases"
CASES = json.loads((CASES_DIRECTORY / "cases.json").read_text(encoding="utf-8"))["cases"]
ERROR = {"error": True}

FOUR_PAYLOADS = [payload.hex() for payload in (b"first", b"", b"third record", b"last")]
# Deliberate differences: corruption is reported, valid records are kept, and compression is detected.
IMPROVED = {
    "cut_in_header": {"records": FOUR_PAYLOADS[:2], **ERROR},
    "gzip_no_trailer": {"records": FOUR_PAYLOADS, **ERROR},
    "gzip_cut_between_records": {"records": FOUR_PAYLOADS[:2], **ERROR},
    "gzip_bad_checksum": {"records": FOUR_PAYLOADS, **ERROR},
    "gzip_empty_member": {"records": FOUR_PAYLOADS},
    "plain_read_as_gzip": {"records": FOUR_PAYLOADS},
    "gzip_read_as_plain": {"records": FOUR_PAYLOADS},
    "raw_uint32_refused": {"tensor": {"dtype": "uint32", "shape": [1], "values": [0xDDCCBBAA]}},
}


def from_json(value, dtype):
    if isinstance(value, list):
        return [from_json(item, dtype) for item in value]
    if isinstance(value, str):
        return bytes.fromhex(value) if dtype == "bytes" else float(value)
    return value


def build_feature(spec):
    dtype, default = spec["dtype"], from_json(spec.get("default"), spec["dtype"])
    if spec["kind"] == "varlen":
        return tfrecord.VarLenFeature(dtype)
    if spec["kind"] == "fixed":
        return tfrecord.FixedLenFeature(spec["shape"], dtype, default)
    return tfrecord.FixedLenSequenceFeature(spec["shape"], dtype, spec["allow_missing"], default)


def build_spec(specs):
    return {key: build_feature(spec) for key, spec in specs.items()}


def to_json(value):
    if isinstance(value, bytes):
        return value.hex()
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def describe_result(result):
    if isinstance(result, dict):
        return {key: describe_result(value) for key, value in result.items()}
    if isinstance(result, tfrecord.SparseArray):
        dense = describe_result(result.values)
        assert result.indices.shape == (*dense.pop("shape"), len(result.dense_shape))
        return dense | {"indices": result.indices.tolist(), "dense_shape": result.dense_shape.tolist()}
    values = [to_json(value) for value in result.reshape(-1).tolist()]
    dtype = "bytes" if result.dtype == object else result.dtype.name
    return {"dtype": dtype, "shape": list(result.shape), "values": values}


def capture_outcome(names, action, *arguments):
    try:
        result = action(*arguments)
    except InputError:
        return ERROR
    return describe_result(dict(zip(names, result if isinstance(result, tuple) else [result], strict=False)))


def drain_records(records):
    payloads = []
    try:
        for record in records:
            payloads.append(record.hex())
    except InputError:
        return {"records": payloads, **ERROR}
    return {"records": payloads}


def assert_outcome(actual, expected):
    """Compare as JSON text, which distinguishes -0.0 from 0.0. Error messages are not compared."""
    expected = expected | ERROR if "error" in expected else expected
    assert json.dumps(actual, sort_keys=True) == json.dumps(expected, sort_keys=True)


def check_parsing(case, names, batch, single, specs):
    records = list(tfrecord.read_records(CASES_DIRECTORY / case["file"]))
    specs = [build_spec(case[name]) for name in specs]
    assert_outcome(capture_outcome(names, batch, records, *specs), case.get("via_protobuf", case["expect"]))
    if case["protobuf_agrees"]:
        for record, expected in zip(records, case["single"], strict=True):
            assert_outcome(capture_outcome(names, single, record, *specs), expected)


def test_all_cases_are_present_and_every_quirk_has_an_override():
    assert len(CASES) == 97
    assert {case["name"] for case in CASES if "quirk" in case} <= IMPROVED.keys()


@pytest.mark.usefixtures("implementation")
@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_case(case):
    expected = IMPROVED.get(case["name"], case["expect"])
    match case["op"]:
        case "parse_example":
            check_parsing(case, ["features"], tfrecord.parse_example, tfrecord.parse_single_example, ["spec"])
        case "parse_sequence_example":
            parsers = tfrecord.parse_sequence_example, tfrecord.parse_single_sequence_example
            check_parsing(
                case, ["context", "sequence", "lengths"], *parsers, ["context_spec", "sequence_spec"]
            )
        case "read_records":
            assert_outcome(drain_records(tfrecord.read_records(CASES_DIRECTORY / case["file"])), expected)
        case "read_fixed_length":
            sizes = case["record_bytes"], case["header_bytes"], case["footer_bytes"]
            assert_outcome(
                drain_records(tfrecord.read_fixed_length(CASES_DIRECTORY / case["file"], *sizes)), expected
            )
        case op:
            assert op == "decode_raw"
            arguments = from_json(case["input"], "bytes"), case["dtype"], case["little_endian"]
            assert_outcome(capture_outcome(["tensor"], tfrecord.decode_raw, *arguments), expected)
