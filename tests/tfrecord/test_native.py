"""The C module returns the same result as protobuf, or None to fall back to it."""

import ctypes
import mmap
import os
import shutil
import subprocess
import sys
import types
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from crc32c import crc32c
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from formatbench import tfrecord
from formatbench.core.compiled import load_native_module
from formatbench.errors import InputError
from formatbench.tfrecord import compiled
from formatbench.tfrecord.framing import find_records, frame_payload
from formatbench.tfrecord.lists import FIELD_NUMBERS, ColumnExtractor
from formatbench.tfrecord.messages import Example
from formatbench.tfrecord.records import Records

ROOT = Path(__file__).parents[2]
seeded = settings(
    derandomize=True, database=None, deadline=None, max_examples=150, suppress_health_check=list(HealthCheck)
)

KINDS = {"bytes": "bytes_list", "float32": "float_list", "int64": "int64_list"}
VALUES = {
    "bytes": st.binary(max_size=5) | st.just(b"\0" * 200),
    "float32": st.floats(width=32),
    "int64": st.integers(-(2**63), 2**63 - 1) | st.integers(0, 300),
}
dtype_maps = st.dictionaries(st.text(max_size=12), st.sampled_from(list(KINDS)), min_size=1, max_size=4)
edits = st.lists(
    st.tuples(st.integers(0, 999), st.integers(0, 2), st.binary(max_size=2)), min_size=1, max_size=3
)


@st.composite
def generate_batches(draw):
    """Generate records serialized by protobuf, and the dtypes of some of their keys."""
    dtypes, records = draw(dtype_maps), []
    for _ in range(draw(st.integers(1, 3))):
        example = Example()
        for key, dtype in dtypes.items():
            if (state := draw(st.integers(0, 7))) < 7:
                feature = example.features.feature[key]
            if state < 6:
                getattr(feature, KINDS[dtype]).SetInParent()
                getattr(feature, KINDS[dtype]).value.extend(draw(st.lists(VALUES[dtype], max_size=12)))
        records += [example.SerializeToString(deterministic=True)] * draw(st.integers(1, 2))
    return records, dict(list(dtypes.items())[draw(st.integers(0, 1)) :])


def apply_edits(data, changes):
    for position, removed, added in changes:
        position %= len(data) + 1
        data = data[:position] + added + data[position + removed :]
    return data


def to_comparable(columns):
    return [[(p.dtype, p.tobytes()) if isinstance(p, np.ndarray) else p for p in parts] for parts in columns]


def parse_with_c(native, payloads, dtypes):
    records = Records.from_payloads(payloads)
    keys = [(key.encode(), FIELD_NUMBERS[dtype]) for key, dtype in dtypes.items()]
    columns = native.parse(records.blocks, records.spans, keys)
    return None if columns is None else to_comparable(columns)


def parse_with_protobuf(payloads, dtypes):
    try:
        return to_comparable(ColumnExtractor(dtypes, fast=False)(Records.from_payloads(payloads)).values())
    except InputError as error:
        return error


def encode_field(number, *parts):
    body = b"".join(parts)
    return bytes([number << 3 | 2, len(body)]) + body


def encode_example(key, feature):
    return encode_field(1, encode_field(1, encode_field(1, key), encode_field(2, feature)))


@seeded
@given(batch=generate_batches())
def test_ordinary_records_are_parsed_in_c_as_protobuf_parses_them(native, batch):
    assert parse_with_c(native, *batch) == parse_with_protobuf(*batch)


@settings(seeded, max_examples=300)
@given(batch=generate_batches(), changes=edits)
def test_mutated_records_are_declined_or_parsed_alike(native, batch, changes):
    records, dtypes = batch
    records = [*records, apply_edits(records[-1], changes)]
    assert parse_with_c(native, records, dtypes) in (None, parse_with_protobuf(records, dtypes))


@pytest.mark.parametrize("dtypes", [{"f": "float32", "n": "int64", "text": "bytes"}, {}])
def test_every_change_of_one_byte_is_declined_or_parsed_alike(native, dtypes):
    record = tfrecord.serialize_example({"f": 1.5, "n": [1, 300, -1], "text": [b"ab"], "é画": [b"", b"c"]})
    accepted_count = 0
    for position in range(len(record)):
        for byte in range(256):
            records = [record, apply_edits(record, [(position, 1, bytes([byte]))])]
            if (actual := parse_with_c(native, records, dtypes)) is not None:
                assert actual == parse_with_protobuf(records, dtypes), records[1]
                accepted_count += 1
    assert accepted_count > 3000


@pytest.mark.parametrize(
    "key", [b"\xc0\x80", b"\xed\xa0\x80", b"\xf4\x90\x80\x80", b"\xe0\x9f\xbf", b"\xe7\x94"]
)
def test_a_key_that_is_not_utf8_is_declined(native, key):
    assert parse_with_c(native, [encode_example(b"12345678" + key, b"")], {}) is None


def test_a_signalling_nan_keeps_its_bits_on_both_paths(native):
    bits = b"\x01\x00\x80\x7f"
    records, dtypes = [encode_example(b"x", encode_field(2, encode_field(1, bits)))], {"x": "float32"}
    assert parse_with_c(native, records, dtypes) == parse_with_protobuf(records, dtypes)
    assert parse_with_c(native, records, dtypes)[0][0] == (np.float32, bits)


@seeded
@given(data=st.data(), dtypes=dtype_maps)
def test_both_encoders_give_the_same_bytes_and_protobuf_reads_them(native, data, dtypes):
    values = {key: data.draw(st.lists(VALUES[dtype], max_size=40)) for key, dtype in dtypes.items()}
    arrays = {key: np.array(values[key], dtype.replace("bytes", "object")) for key, dtype in dtypes.items()}
    record = tfrecord.serialize_example(arrays)
    with mock.patch.object(compiled, "native", None):
        assert tfrecord.serialize_example(arrays) == record
    message = Example.FromString(record)
    assert message.ByteSize() == len(record)
    for key, dtype in dtypes.items():
        assert message.features.feature[key].WhichOneof("kind") == KINDS[dtype]
        assert repr(list(getattr(message.features.feature[key], KINDS[dtype]).value)) == repr(values[key])


@seeded
@given(
    payloads=st.lists(st.binary(max_size=30), max_size=5), changes=edits | st.just([]), check=st.booleans()
)
def test_both_paths_find_the_same_records_and_faults(native, payloads, changes, check):
    data, outcomes = np.frombuffer(apply_edits(b"".join(map(frame_payload, payloads)), changes), np.uint8), []
    for fast in (True, False):
        spans = np.zeros((4, 3), np.int64)
        outcomes.append((find_records(data, 0, spans, check, fast), spans.tolist()))
    assert outcomes[0] == outcomes[1]


@pytest.mark.parametrize("by_table", [False, True])
def test_crc_at_every_length_and_alignment(native, by_table):
    assert native.crc32c(b"123456789", by_table) == 0xE3069283
    data = np.random.default_rng(0).integers(0, 256, 7300, np.uint8)
    for size in range(7200):
        chunk = data[size % 9 :][:size]
        assert native.crc32c(chunk, by_table) == crc32c(chunk), size


def test_nothing_is_read_past_the_end_of_a_block(native):
    """Each truncated record ends at a guard page."""
    pages = np.frombuffer(mmap.mmap(-1, 2 * mmap.PAGESIZE), np.uint8)
    guard = ctypes.c_void_p(pages.ctypes.data + mmap.PAGESIZE)
    assert ctypes.CDLL(None).mprotect(guard, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    record = tfrecord.serialize_example({"a": [b"xyz"], "b": [0.5], "long name": [1, 200, -1, 5]})
    for size in range(len(record) + 1):
        truncated = encode_field(1, record[2:size])
        block = pages[mmap.PAGESIZE - len(truncated) : mmap.PAGESIZE]
        block[:] = list(truncated)
        spans = np.array([[0, 0, len(record)], [1, 0, len(truncated)]])
        actual = native.parse([record, block], spans, [(b"a", 1), (b"b", 2), (b"long name", 3)])
        assert (actual is None) == isinstance(parse_with_protobuf([truncated], {}), InputError)
        assert native.frame(block, 0, spans, True)[0] == 0


@pytest.mark.parametrize("span", [(1, 0, 0), (-1, 0, 0), (0, 5, 0), (0, 2, 3), (0, 1, -1), (0, -1, 2)])
def test_a_span_outside_its_block_is_refused(native, span):
    with pytest.raises(ValueError, match="outside its block"):
        native.parse([b"abcd"], np.array([span]), [])


@pytest.mark.parametrize("offsets", [(0, 3), (2, 1), (-1, 1), (0, 2**62), (0,)])
def test_offsets_that_do_not_fit_are_refused(native, offsets):
    with pytest.raises(ValueError, match="column"):
        native.encode([(b"x", 3, np.arange(2), None, np.array(offsets))], 1)
    with pytest.raises(ValueError, match="offsets"):
        native.encode([(b"x", 1, b"ab", np.array(offsets), np.array([0, 1]))], 1)


def test_a_missing_or_disabled_module_is_passed_over(monkeypatch):
    module = types.SimpleNamespace()
    monkeypatch.setitem(sys.modules, "formatbench.core._native", module)
    monkeypatch.setenv("FORMATBENCH_NO_C", "1")
    assert load_native_module() is None
    monkeypatch.delenv("FORMATBENCH_NO_C")
    assert load_native_module() is module
    monkeypatch.setitem(sys.modules, "formatbench.core._native", None)
    assert load_native_module() is None


@pytest.mark.parametrize(("compiler", "modules"), [("cc", 1), ("no-such-compiler", 0)])
@pytest.mark.slow
def test_the_build_succeeds_with_or_without_a_compiler(tmp_path, compiler, modules):
    pytest.importorskip("setuptools")
    if modules and not (shutil.which(compiler) and compiled.native):
        pytest.skip("the C module cannot be built here")
    sources = "bench/formatbench/core/native"
    shutil.copytree(ROOT / sources, tmp_path / sources)
    shutil.copy(ROOT / "setup.py", tmp_path)
    command = [sys.executable, "setup.py", "build_ext"]
    subprocess.run(command, cwd=tmp_path, env=os.environ | {"CC": compiler}, check=True, capture_output=True)
    assert len(list(tmp_path.rglob("_native*.so"))) == modules
