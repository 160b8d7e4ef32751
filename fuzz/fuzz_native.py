"""Feed a build of the C module valid, mutated and changing input. `fuzz/run` builds it and starts this.

A finding is a sanitizer's report, or any difference from the protobuf path. Each round has its own seed,
and a difference prints it: `fuzz/run 0 SEED` repeats that round alone.
"""

import contextlib
import importlib.util
import io
import random
import sys
import tempfile
import threading
import time
from collections import Counter

import numpy as np
from crc32c import crc32c

from formatbench.core.columns import lengths_to_offsets
from formatbench.errors import InputError
from formatbench.tfrecord import compiled, stream
from formatbench.tfrecord.encoding import encode_records
from formatbench.tfrecord.framing import frame_payload
from formatbench.tfrecord.lists import FIELD_NUMBERS, ColumnExtractor, FeatureColumn
from formatbench.tfrecord.messages import Example
from formatbench.tfrecord.records import Records

KEYS = [
    "",
    "x",
    "y",
    "label",
    "labels",
    "image/object/bbox/xmin",
    "image/object/bbox/xmax",
    "k" * 60,
    "画é\U0001f4e6",
]
EDGE_VALUES = [0, 1, -1, 127, 128, 255, 2**14 - 1, 2**14, 2**31, 2**56, 2**63 - 1, -(2**63)]
INTERESTING_BYTES = b"\x00\x01\x02\x08\x0a\x0d\x12\x1a\x22\x7f\x80\xc0\xed\xf4\xff"
counts = Counter()


def to_exact_buffer(data):
    """Copy `data` into a buffer of exactly its size. A bytes object's trailing NUL would hide an overrun."""
    return np.frombuffer(data, np.uint8).copy()


def encode_varint(value, width=1):
    value %= 2**64
    groups = [value >> shift & 0x7F for shift in range(0, max(7 * width, value.bit_length()), 7)]
    return bytes([group | 0x80 for group in groups[:-1]] + groups[-1:])


def mutate_bytes(rng, data):
    data, offset = bytearray(data), rng.randrange(len(data) + 1)
    replacement = rng.choice(
        [bytes([rng.choice(INTERESTING_BYTES)]), rng.randbytes(1), b"\xff" * rng.randrange(12)]
    )
    match rng.randrange(5):
        case 0:
            data[offset : offset + len(replacement)] = replacement
        case 1:
            data[offset:offset] = replacement
        case 2:
            del data[offset : offset + rng.choice([1, 2, len(data)])]
        case 3:
            data += data[rng.choice([0, offset]) :]
        case 4 if offset < len(data):
            data[offset] = (data[offset] + rng.choice([1, -1, 128])) % 256
    return bytes(data)


def make_record(rng, dtypes, mutation_rate):
    """Make a random record. Bodies are mutated before their lengths are written, to reach inner parsers."""

    def encode_field(number, body):
        if rng.random() < mutation_rate:
            body = mutate_bytes(rng, body)
        return (
            bytes([number << 3 | 2])
            + encode_varint(len(body), rng.randrange(1, 7) if rng.random() < mutation_rate else 1)
            + body
        )

    def encode_feature(dtype):
        count = rng.choice([0, 1, 1, 2, 9, 40])
        if rng.random() < 0.1:
            return b""
        if dtype == "bytes":
            body = b"".join(
                encode_field(1, rng.randbytes(rng.choice([0, 1, 7, 130]))) for _ in range(count % 7)
            )
        elif dtype == "float32":
            body = encode_field(1, rng.randbytes(4 * count))
        else:
            body = encode_field(1, b"".join(map(encode_varint, rng.choices(EDGE_VALUES, k=count))))
        return encode_field(FIELD_NUMBERS[dtype], body if count or rng.random() < 0.2 else b"")

    keys = rng.sample(KEYS, rng.randrange(5))
    record = encode_field(
        1,
        b"".join(
            encode_field(1, encode_field(1, key.encode()) + encode_field(2, encode_feature(dtypes[key])))
            for key in keys
        ),
    )
    return mutate_bytes(rng, record) if rng.random() < 4 * mutation_rate else record


def truncate_record(rng, record):
    """Truncate `record`, and update its outermost length to match."""
    entries = record[2 + (len(record) > 129) : rng.randrange(len(record) + 1)]
    return b"\n" + encode_varint(len(entries)) + entries


def make_batch(rng, mutation_rate, max_record_count=3):
    dtypes = {key: rng.choice(list(FIELD_NUMBERS)) for key in KEYS}
    payloads = [make_record(rng, dtypes, mutation_rate) for _ in range(rng.randrange(max_record_count + 1))]
    if payloads and rng.random() < 0.5:
        # A record that resembles the previous one exercises the cached patterns.
        previous = payloads[-1]
        payloads.append(
            rng.choice([previous, mutate_bytes(rng, previous), truncate_record(rng, previous)])
            if mutation_rate
            else previous
        )
    spans = np.array([(row, 0, len(data)) for row, data in enumerate(payloads)], np.int64).reshape(-1, 3)
    requested = {key: dtypes[key] for key in rng.sample(KEYS, rng.randrange(len(KEYS) + 1))}
    return Records(list(map(to_exact_buffer, payloads)), spans, str), requested


def to_parser_keys(requested):
    return [(key.encode(), FIELD_NUMBERS[dtype]) for key, dtype in requested.items()]


def to_comparable(column):
    return [(part.dtype, part.tobytes()) if isinstance(part, np.ndarray) else part for part in column]


def make_columns(rng, rows):
    columns = {}
    for key in rng.sample(KEYS, rng.randrange(4)):
        offsets = lengths_to_offsets(rng.choices([0, 1, 1, 3, 70], k=rows))
        count, items = int(offsets[-1]), None
        if (kind := rng.randrange(3)) == 0:
            values = np.array(rng.choices(EDGE_VALUES, k=count), np.int64)
        elif kind == 1:
            values = to_exact_buffer(rng.randbytes(4 * count)).view(np.float32)
        else:
            items = lengths_to_offsets(rng.choices([0, 1, 126, 200], k=count))
            values = to_exact_buffer(rng.randbytes(items[-1]))
        columns[key] = FeatureColumn(values, items, offsets)
    return columns


def to_encoder_arguments(columns):
    return [(key.encode(), FIELD_NUMBERS[lists.dtype], *lists[:3]) for key, lists in columns.items()]


def fuzz_parse(rng, native):
    mutation_rate = rng.choice([0, 0.02, 0.05, 0.2])
    records, requested = make_batch(rng, mutation_rate)
    actual = native.parse(records.blocks, records.spans, to_parser_keys(requested))
    counts["C declined" if actual is None else "C equalled protobuf"] += 1
    assert mutation_rate or actual is not None, "an ordinary record was declined"
    if actual is not None:
        expected = ColumnExtractor(requested, fast=False)(records).values()
        assert list(map(to_comparable, actual)) == list(map(to_comparable, expected))


def fuzz_stream(rng, native):
    payloads = [rng.randbytes(rng.choice([0, 1, 9, 191, 192, 3072, 3300])) for _ in range(rng.randrange(4))]
    assert all(native.crc32c(to_exact_buffer(data), rng.random() < 0.5) == crc32c(data) for data in payloads)
    data = b"".join(map(frame_payload, payloads))
    for _ in range(rng.randrange(3)):
        data = mutate_bytes(rng, data)
    stream.BLOCK_BYTES, check_crc, outcomes = rng.choice([16, 700, 8192]), rng.random() < 0.7, ([], [])
    for fast, outcome in enumerate(outcomes):
        try:
            for piece in stream.RecordStream(io.BytesIO(data), "file", check_crc=check_crc, fast=bool(fast)):
                outcome += piece
        except InputError as error:
            outcome.append(str(error))
    assert outcomes[0] == outcomes[1]
    native.frame(
        to_exact_buffer(data),
        rng.choice([0, len(data) // 2]),
        np.empty(rng.randrange(10), np.int64),
        check_crc,
    )


def fuzz_scan(rng, native):
    """The value that `scan` extracts, and the records that it leaves, must equal protobuf's."""
    payloads = []
    for _ in range(rng.randrange(1, 5)):
        example = Example()
        for key in rng.sample(KEYS[1:], 3):
            example.features.feature[key].int64_list.value.extend(rng.choices(EDGE_VALUES, k=2))
        image = rng.randbytes(rng.choice([0, 1, 200, 3072, 7000, 70_000, 140_000]))
        example.features.feature["image"].bytes_list.value.append(image)
        payloads.append(example.SerializeToString())
    is_intact = rng.random() < 0.4
    if not is_intact:
        payloads = [mutate_bytes(rng, payload[:300]) + payload[300:] for payload in payloads]
    records = list(map(frame_payload, payloads))
    offsets, ends = lengths_to_offsets(list(map(len, records))), np.zeros(len(records) + 1, np.int64)
    sizes = [int(offsets[-1]), int(offsets[-1]) + 4096]
    if not is_intact and rng.random() < 0.5:
        rng.choice([offsets, ends])[rng.randrange(len(ends))] = rng.choice(EDGE_VALUES)
        sizes = [rng.choice([size, rng.randrange(size)]) for size in sizes]
    (values, rest), spans = (
        (np.empty(size, np.uint8) for size in sizes),
        np.empty((len(records), 3), np.int64),
    )
    with tempfile.TemporaryFile(buffering=0) as file:
        file.write(b"".join(records))
        is_valid = native.scan(
            file.fileno(), offsets, b"image", rng.random() < 0.7, values, ends, rest, spans
        )
    if is_intact:
        assert is_valid
        for row, remainder in enumerate(Records([rest], spans, str)):
            example = Example.FromString(remainder)
            example.features.feature["image"].bytes_list.value.append(
                values[ends[row] : ends[row + 1]].tobytes()
            )
            assert example == Example.FromString(payloads[row])


def fuzz_encode(rng, native):
    columns = make_columns(rng, rows := rng.randrange(4))
    actual = encode_records(columns, rows)
    compiled.native = None
    expected = encode_records(columns, rows)
    compiled.native = native
    assert to_comparable((actual.values, actual.offsets)) == to_comparable(
        (expected.values, expected.offsets)
    )


def fuzz_arguments(rng, native):
    """Spans, offsets and types that the library itself would never pass."""
    records, requested = make_batch(rng, 0)
    columns, keys = (
        to_encoder_arguments(make_columns(rng, rows := rng.randrange(4))),
        to_parser_keys(requested),
    )
    for array in [records.spans.reshape(-1), *(part for column in columns for part in column[3:])]:
        if array is not None and len(array) and rng.random() < 0.4:
            offset = rng.randrange(len(array))
            array[offset] = rng.choice([*EDGE_VALUES, int(array[offset]) + 1])
    invalid_values = [
        None,
        -1,
        4,
        2**62,
        2**70,
        b"",
        b"x",
        "x",
        (),
        [None],
        np.arange(6)[::2],
        np.zeros(3, np.uint8),
    ]
    for tuples in (columns, keys):
        if tuples and rng.random() < 0.4:
            changed = list(tuples.pop())
            changed[rng.randrange(len(changed))] = rng.choice(invalid_values)
            tuples.append(tuple(changed))
    for call, *arguments in (
        (native.parse, records.blocks, records.spans, keys),
        (native.encode, columns, rows),
        (native.mix_checksums, tuple(column[2::2] for column in columns), np.empty(rows, np.uint32)),
        (
            native.frame,
            to_exact_buffer(frame_payload(b"abc")),
            rng.randrange(-2, 22),
            np.empty(3, np.int64),
            True,
        ),
    ):
        if rng.random() < 0.3:
            arguments[rng.randrange(len(arguments))] = rng.choice(invalid_values)
        with contextlib.suppress(TypeError, ValueError, OverflowError, BufferError, MemoryError):
            call(*arguments)


def fuzz_race(rng, native):
    """Another thread rewrites the input while the GIL is released."""
    records, requested = make_batch(rng, 0, max_record_count=30)
    columns = to_encoder_arguments(make_columns(rng, 40))
    arrays = [*records.blocks, *(part for column in columns for part in column[2:] if part is not None)]
    targets = [array.view(np.uint8) for array in arrays if len(array)] or [np.zeros(1, np.uint8)]
    done, thread_rng = threading.Event(), random.Random(rng.random())

    def mutate_inputs():
        while not done.is_set():
            target = thread_rng.choice(targets)
            offset = thread_rng.randrange(len(target))
            before, target[offset] = target[offset], thread_rng.choice(INTERESTING_BYTES)
            time.sleep(0)
            target[offset] = before

    thread = threading.Thread(target=mutate_inputs)
    thread.start()
    try:
        for _ in range(50):
            native.parse(records.blocks, records.spans, to_parser_keys(requested))
            with contextlib.suppress(ValueError):
                native.encode(columns, 40)
    finally:
        done.set()
        thread.join()


WEIGHTS = {
    fuzz_scan: 100,
    fuzz_parse: 700,
    fuzz_stream: 100,
    fuzz_encode: 100,
    fuzz_arguments: 100,
    fuzz_race: 1,
}


def main(library, seconds, first_seed):
    spec = importlib.util.spec_from_file_location("_native", library)
    compiled.native = native = importlib.util.module_from_spec(spec)
    seed, started = first_seed, time.monotonic()
    while seed == first_seed or time.monotonic() - started < seconds:
        rng = random.Random(seed)
        [target] = rng.choices(list(WEIGHTS), list(WEIGHTS.values()))
        try:
            target(rng, native)
        except Exception as error:
            error.add_note(f"Repeat it with: fuzz/run 0 {seed}")
            raise
        counts[target.__name__] += 1
        seed += 1
    print(f"No finding in {seed - first_seed:,} rounds over {time.monotonic() - started:.0f} s", end=" ")
    print(f"({time.process_time():.0f} s of CPU)")
    for name, count in sorted(counts.items(), reverse=True):
        print(f"{name:20}{count:12,}")


if __name__ == "__main__":
    main(sys.argv[1], float(sys.argv[2]), int(sys.argv[3]))
