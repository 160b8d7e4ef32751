"""The wire format scan, against hand-computed sizes and against protobuf's parser."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from formatbench.tfrecord import serialize_example
from formatbench.tfrecord.inspection import feature_statistics
from formatbench.tfrecord.inspection.feature_statistics import ExampleStatistics
from formatbench.tfrecord.inspection.sampling import MAX_SAMPLE_RECORDS, RecordReservoir
from formatbench.tfrecord.inspection.summary import classify_payload
from formatbench.tfrecord.messages import SequenceExample
from formatbench.tfrecord.records import Records

# One record uses the Python loop, and many use the vectorized path.
COPIES = pytest.mark.parametrize("copies", [1, 60])
INTEGERS = st.integers(-(2**63), 2**63 - 1) | st.integers(-300, 300)
EXAMPLES = st.dictionaries(
    st.text(max_size=140),
    st.lists(INTEGERS, max_size=30).map(lambda values: np.array(values, np.int64))
    | st.integers(0, 70).map(lambda count: np.ones(count, np.float32))
    | st.lists(st.binary(max_size=200), min_size=1, max_size=4),
    max_size=5,
)


def compute_statistics(payloads):
    statistics = ExampleStatistics()
    statistics.add(Records.from_payloads(payloads))
    entry_bytes = sum(key.size_bytes for key in statistics.keys.values())
    assert entry_bytes + statistics.envelope_bytes + statistics.unparsed_bytes == sum(map(len, payloads))
    assert statistics.envelope_bytes >= 0
    assert all(key.encoding_bytes >= key.growth_bytes for key in statistics.keys.values())
    return statistics


def encode_field(number, body):
    return bytes([number << 3 | 2, len(body)]) + body


def encode_example(key, feature):
    return encode_field(1, encode_field(1, encode_field(1, key) + encode_field(2, feature)))


def compute_min_byte_width(value):
    return max(1, -(-(value.bit_length() if value >= 0 else (~value).bit_length() + 1) // 8))


@COPIES
def test_a_label_is_one_byte_in_thirty_four(copies):
    statistics = compute_statistics([serialize_example({"label": 7})] * copies)
    label = statistics.keys["label"]
    assert (label.data_bytes, label.key_bytes, label.encoding_bytes) == (copies, 5 * copies, 10 * copies)
    assert (statistics.envelope_bytes, statistics.framing_bytes) == (2 * copies, 16 * copies)


@pytest.mark.parametrize(
    ("value", "data", "growth"),
    [
        (0, 1, 0),
        (127, 1, 0),
        (128, 1, 1),
        (256, 2, 0),
        (16384, 2, 1),
        (-1, 1, 9),
        (-129, 2, 8),
        (-(2**63), 8, 2),
    ],
)
def test_varint_growth(value, data, growth):
    statistics = compute_statistics([serialize_example({"x": value})]).keys["x"]
    assert (statistics.data_bytes, statistics.growth_bytes, statistics.negatives) == (data, growth, value < 0)
    assert statistics.beyond_uint8 == (not 0 <= value <= 255)


def test_a_list_longer_than_the_window():
    values = np.tile([1, 200, -1], 60_000)
    statistics = compute_statistics([serialize_example({"x": values, "y": values[:5]})] * 2).keys
    assert (statistics["x"].integers, statistics["x"].growth_bytes) == (360_000, 1_200_000)
    assert (statistics["y"].integers, statistics["y"].growth_bytes) == (10, 22)


@COPIES
@given(examples=st.lists(EXAMPLES, min_size=1, max_size=4))
@settings(max_examples=40, deadline=None)
def test_counts_what_was_written(examples, copies):
    statistics = compute_statistics([serialize_example(features) for features in examples] * copies)
    assert statistics.keys.keys() == {key for features in examples for key in features}
    for key, counted in statistics.keys.items():
        rows = [features[key] for features in examples if key in features]
        sizes = [
            len(value)
            if isinstance(row, list)
            else 4
            if row.dtype == np.float32
            else compute_min_byte_width(int(value))
            for row in rows
            for value in row
        ]
        assert (counted.values, counted.data_bytes) == (copies * len(sizes), copies * sum(sizes))
        assert counted.key_bytes == copies * len(rows) * len(key.encode())


@COPIES
def test_unpacked_lists_overlong_lengths_and_unknown_fields(copies):
    unpacked = encode_example(b"i", encode_field(3, b"\x08\x01\x08\xc8\x01")) + encode_example(
        b"f", encode_field(2, b"\x0d\0\0\0\0")
    )
    overlong = encode_example(b"b", b"\x0a\x84\x00" + encode_field(1, b"hi") + b"\x48\x01") + b"\x50\x01"
    statistics = compute_statistics([unpacked, overlong] * copies)
    assert (statistics.keys["i"].integers, statistics.keys["i"].growth_bytes) == (2 * copies, copies)
    assert (statistics.keys["f"].floats, statistics.keys["b"].data_bytes) == (copies, 2 * copies)
    assert (statistics.keys["b"].unparsed_bytes, statistics.unparsed_bytes) == (2 * copies, 2 * copies)
    assert statistics.foreign_records == 0


@COPIES
def test_sequence_examples(copies):
    message = SequenceExample()
    message.context.feature["id"].int64_list.value.append(3)
    for frame in (b"\xff\xd8\xff" + bytes(40), b"text"):
        message.feature_lists.feature_list["frames"].feature.add().bytes_list.value.append(frame)
    statistics = compute_statistics([message.SerializeToString()] * copies).keys
    assert (statistics["frames"].data_bytes, statistics["frames"].encoded_bytes) == (47 * copies, 43 * copies)
    assert statistics["id"].integers == copies


@COPIES
@pytest.mark.parametrize(
    "payload",
    [
        b"plain text",
        b"\x18\x05",
        b"\x0a" + b"\xff" * 12,
        encode_example(b"\xff", encode_field(3, b"")),
        encode_example(b"x", encode_field(2, encode_field(1, b"abc"))),
        encode_example(b"x", encode_field(3, encode_field(1, b"\x80"))),
        encode_example(b"x", encode_field(3, encode_field(1, b"\x80" * 11 + b"\x01"))),
    ],
)
def test_non_example_payloads_are_counted_as_unparsed(payload, copies):
    statistics = compute_statistics([payload, serialize_example({"a": 1})] * copies)
    assert (statistics.foreign_records, statistics.unparsed_bytes) == (copies, copies * len(payload))
    assert list(statistics.keys) == ["a"]


def test_corrupt_payloads_are_classified_as_protobuf_does():
    rng = np.random.default_rng(0)
    valid = np.frombuffer(serialize_example({"i": [1, -2, 300], "f": [1.5], "b": [b"xy", b""]}), np.uint8)
    payloads = []
    for _ in range(300):
        changed = valid.copy()
        changed[rng.integers(len(valid))] = rng.integers(256)
        payloads.append(changed.tobytes())
    individual_counts = [compute_statistics([payload]).foreign_records for payload in payloads]
    assert compute_statistics(payloads).foreign_records == sum(individual_counts)
    assert individual_counts == [classify_payload(payload)[0] == "other" for payload in payloads]


def test_keys_past_the_limit_share_a_row(monkeypatch):
    monkeypatch.setattr(feature_statistics, "MAX_KEYS", 3)
    statistics = compute_statistics([serialize_example({f"k{number}": 1}) for number in range(10)])
    assert len(statistics.keys) == 4
    assert statistics.keys[feature_statistics.OTHER_KEYS].records == 7


def test_the_sample_is_bounded_and_spread_over_the_stream():
    sample = RecordReservoir()
    for first in range(0, 20_000, 500):
        sample.add(Records.from_payloads([b"%d" % number for number in range(first, first + 500)]))
    numbers = list(map(int, sample.payloads))
    assert len(numbers) == MAX_SAMPLE_RECORDS
    assert numbers == sorted(numbers)
    assert 9000 < np.mean(numbers) < 11_000
