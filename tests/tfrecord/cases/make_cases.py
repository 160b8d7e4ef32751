"""Record what TensorFlow does with small TFRecord files.

Run it with TensorFlow installed. It writes the data files and ``cases.json`` next to
itself. Every expectation is observed, none is typed in.

Each case has a ``name``, an ``op``, a ``note`` and an ``expect``:

``parse_example``
    ``file`` and ``spec``. ``expect`` is for all records as one batch, and ``single``
    holds one outcome per record parsed alone.
``parse_sequence_example``
    The same, with ``context_spec`` and ``sequence_spec``.
``read_records``
    ``file`` and ``compression``. ``expect.records`` is what was yielded, followed by
    ``expect.error`` if reading did not end cleanly. A ``quirk`` marks an outcome that
    a careful reader may improve on, such as damage that goes unreported.
``read_fixed_length``
    ``file`` and the three sizes. ``expect`` is as for ``read_records``.
``decode_raw``
    ``input``, ``dtype`` and ``little_endian``.

A dense tensor is ``{dtype, shape, values}`` with flat, row-major values. A sparse one
is ``{dtype, indices, values, dense_shape}``. Bytes are hex, in defaults too. NaN and
the infinities are "nan", "inf" and "-inf". Other floats are exact, -0.0 included. An
error is ``{class, gist}``. A spec with no ``default`` has no default value.

Parse cases also say whether the protobuf library reads the records as TensorFlow's
own parser does (``protobuf_agrees``). If not, ``via_protobuf`` is the batch outcome
after the library has decoded each record, dropped unknown fields and encoded it
again. Error wording is informative: it varies by TensorFlow version and entry point.
"""

import gzip
import json
import math
import re
import struct
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import tensorflow as tf
from google import protobuf
from google.protobuf.message import DecodeError

Json = dict[str, Any]

FOLDER = Path(__file__).resolve().parent
DTYPES = {"int64": tf.int64, "float32": tf.float32, "bytes": tf.string}
FAILURES = (tf.errors.OpError, ValueError, TypeError, DecodeError)


# Messages written by the protobuf library.


def ints(*values: int) -> Any:
    return tf.train.Feature(int64_list=tf.train.Int64List(value=values))


def floats(*values: float) -> Any:
    return tf.train.Feature(float_list=tf.train.FloatList(value=values))


def blobs(*values: bytes) -> Any:
    return tf.train.Feature(bytes_list=tf.train.BytesList(value=values))


def no_kind() -> Any:
    return tf.train.Feature()


def encode(message: Any) -> bytes:
    return bytes(message.SerializeToString(deterministic=True))


def rewrite(message_class: Any, record: bytes) -> bytes:
    message = message_class.FromString(record)
    message.DiscardUnknownFields()
    return encode(message)


def example(features: Json) -> bytes:
    return encode(tf.train.Example(features=tf.train.Features(feature=features)))


def sequence_example(context: Json, lists: Json) -> bytes:
    steps = {key: tf.train.FeatureList(feature=value) for key, value in lists.items()}
    return encode(
        tf.train.SequenceExample(
            context=tf.train.Features(feature=context),
            feature_lists=tf.train.FeatureLists(feature_list=steps),
        )
    )


# Messages written byte by byte.


def varint(value: int, width: int = 1) -> bytes:
    """Encode a varint, stretched with empty groups to at least ``width`` bytes."""
    value %= 1 << 64
    width = max(width, (value.bit_length() + 6) // 7)
    groups = [(value >> (7 * index)) & 0x7F for index in range(width)]
    return bytes([group | 0x80 for group in groups[:-1]] + groups[-1:])


def nested(number: int, *parts: bytes, width: int = 1) -> bytes:
    body = b"".join(parts)
    return varint(number << 3 | 2) + varint(len(body), width) + body


def int_field(number: int, value: int) -> bytes:
    return varint(number << 3) + varint(value)


def float_field(number: int, value: float) -> bytes:
    return varint(number << 3 | 5) + struct.pack("<f", value)


def entry(key: bytes, feature: bytes) -> bytes:
    return nested(1, nested(1, key), nested(2, feature))


def wire_example(key: bytes, feature: bytes) -> bytes:
    return nested(1, entry(key, feature))


def flip(data: bytes, position: int) -> bytes:
    changed = bytearray(data)
    changed[position] ^= 1
    return bytes(changed)


# Parse specs.


def fixed(dtype: str, shape: Sequence[int] = (), **options: Any) -> Json:
    return {"kind": "fixed", "dtype": dtype, "shape": list(shape), **options}


def varlen(dtype: str) -> Json:
    return {"kind": "varlen", "dtype": dtype}


def sequence(dtype: str, shape: Sequence[int] = (), **options: Any) -> Json:
    spec = {"kind": "sequence", "dtype": dtype, "shape": list(shape)}
    return {**spec, "allow_missing": True, **options}


def from_json(value: Any, dtype: str) -> Any:
    if isinstance(value, list):
        return [from_json(item, dtype) for item in value]
    if isinstance(value, str):
        return bytes.fromhex(value) if dtype == "bytes" else float(value)
    return value


def to_feature(spec: Json) -> Any:
    dtype = DTYPES[spec["dtype"]]
    default = from_json(spec.get("default"), spec["dtype"])
    if spec["kind"] == "varlen":
        return tf.io.VarLenFeature(dtype)
    if spec["kind"] == "fixed":
        return tf.io.FixedLenFeature(spec["shape"], dtype, default)
    return tf.io.FixedLenSequenceFeature(spec["shape"], dtype, spec["allow_missing"], default)


def to_features(spec: Json) -> Json:
    return {key: to_feature(value) for key, value in spec.items()}


# Outcomes.


def to_json(value: Any) -> Any:
    if isinstance(value, bytes):
        return value.hex()
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    return value


def describe(result: Any) -> Json:
    if isinstance(result, dict):
        return {key: describe(result[key]) for key in sorted(result)}
    dtype = "bytes" if result.dtype == tf.string else result.dtype.name
    if isinstance(result, tf.SparseTensor):
        return {
            "dtype": dtype,
            "indices": result.indices.numpy().tolist(),
            "values": describe(result.values)["values"],
            "dense_shape": result.dense_shape.numpy().tolist(),
        }
    values = [to_json(value) for value in tf.reshape(result, [-1]).numpy().tolist()]
    return {"dtype": dtype, "shape": result.shape.as_list(), "values": values}


def describe_error(error: Exception) -> Json:
    text = str(getattr(error, "message", error)).replace(f"{FOLDER}/", "")
    text = re.sub(r"\{\{.*?\}\}|\[\[.*?\]\]|(\[Op:|; NodeDef).*", "", text, flags=re.DOTALL)
    text = re.sub(r"(example input, value):.*", r"\1", text, flags=re.DOTALL)
    return {"class": type(error).__name__, "gist": " ".join(text.split())}


def observe(action: Callable[..., Json], *arguments: Any) -> Json:
    try:
        return describe(action(*arguments))
    except FAILURES as error:
        return {"error": describe_error(error)}


def drain(dataset: Any) -> Json:
    records: list[str] = []
    try:
        for record in dataset:
            records.append(record.numpy().hex())
    except FAILURES as error:
        return {"records": records, "error": describe_error(error)}
    return {"records": records}


def as_batch(records: Sequence[bytes]) -> Any:
    return tf.constant(list(records), tf.string, shape=[len(records)])


class Suite:
    """Writes the files and collects what TensorFlow makes of them."""

    def __init__(self) -> None:
        self.cases: list[Json] = []

    def add(self, name: str, op: str, note: str, **fields: Any) -> None:
        if any(case["name"] == name for case in self.cases):
            raise ValueError(f"two cases are named {name}")
        self.cases.append({"name": name, "op": op, "note": note, **fields})

    def write(self, name: str, records: Sequence[bytes], compression: str = "") -> str:
        file = f"{name}.tfrecord"
        with tf.io.TFRecordWriter(str(FOLDER / file), compression) as writer:
            for record in records:
                writer.write(record)
        return file

    def framed(self, records: Sequence[bytes], compression: str = "") -> bytes:
        """Return the bytes of a file holding these records."""
        path = FOLDER / self.write("scratch", records, compression)
        data = path.read_bytes()
        path.unlink()
        return data

    def outcomes(
        self,
        file: str,
        message: Any,
        batch: Callable[[Sequence[bytes]], Json],
        single: Callable[[bytes], Json],
    ) -> Json:
        records = [item.numpy() for item in tf.data.TFRecordDataset(str(FOLDER / file))]
        expect = observe(batch, records)
        rewritten = observe(lambda: batch([rewrite(message, item) for item in records]))
        both_fail = "error" in expect and "error" in rewritten
        agrees = both_fail or json.dumps(expect) == json.dumps(rewritten)
        return {
            "expect": expect,
            "single": [observe(single, record) for record in records],
            "protobuf_agrees": agrees,
            **({} if agrees else {"via_protobuf": rewritten}),
        }

    def parse(self, name: str, note: str, data: str | list[bytes], spec: Json) -> None:
        """Add an Example case; ``data`` is an existing file or records for one."""
        file = data if isinstance(data, str) else self.write(name, data)
        features = to_features(spec)

        def batch(records: Sequence[bytes]) -> Json:
            return {"features": tf.io.parse_example(as_batch(records), features)}

        def single(record: bytes) -> Json:
            return {"features": tf.io.parse_single_example(record, features)}

        found = self.outcomes(file, tf.train.Example, batch, single)
        self.add(name, "parse_example", note, file=file, spec=spec, **found)

    def parse_sequence(
        self, name: str, note: str, data: str | list[bytes], context: Json, lists: Json
    ) -> None:
        file = data if isinstance(data, str) else self.write(name, data)
        specs = to_features(context), to_features(lists)

        def batch(records: Sequence[bytes]) -> Json:
            parts = tf.io.parse_sequence_example(as_batch(records), *specs)
            return dict(zip(("context", "sequence", "lengths"), parts, strict=True))

        def single(record: bytes) -> Json:
            parts = tf.io.parse_single_sequence_example(record, *specs)
            return dict(zip(("context", "sequence"), parts, strict=True))

        self.add(
            name,
            "parse_sequence_example",
            note,
            file=file,
            context_spec=context,
            sequence_spec=lists,
            **self.outcomes(file, tf.train.SequenceExample, batch, single),
        )

    def read(self, name: str, note: str, data: bytes, compression: str = "", quirk: str = "") -> None:
        path = FOLDER / f"{name}.tfrecord"
        path.write_bytes(data)
        self.add(
            name,
            "read_records",
            note,
            file=path.name,
            compression=compression,
            expect=drain(tf.data.TFRecordDataset(str(path), compression)),
            **({"quirk": quirk} if quirk else {}),
        )

    def read_fixed(self, name: str, note: str, data: bytes, **sizes: int) -> None:
        path = FOLDER / f"{name}.bin"
        path.write_bytes(data)
        sizes = {"record_bytes": 0, "header_bytes": 0, "footer_bytes": 0, **sizes}
        expect = drain(tf.data.FixedLengthRecordDataset(str(path), **sizes))
        self.add(name, "read_fixed_length", note, file=path.name, **sizes, expect=expect)

    def decode_raw(self, name: str, note: str, data: str | list[str], dtype: str, *, little: bool) -> None:
        raw = tf.constant(from_json(data, "bytes"))
        self.add(
            name,
            "decode_raw",
            note,
            input=data,
            dtype=dtype,
            little_endian=little,
            expect=observe(lambda: {"tensor": tf.io.decode_raw(raw, tf.as_dtype(dtype), little)}),
        )

    def save(self) -> None:
        """Write ``cases.json`` with one line for each field of each case."""
        blocks = []
        for case in self.cases:
            lines = [f'   "{key}": {json.dumps(value, allow_nan=False)}' for key, value in case.items()]
            blocks.append("  {\n" + ",\n".join(lines) + "\n  }")
        body = ",\n".join(blocks)
        (FOLDER / "cases.json").write_text(
            f'{{\n "tensorflow": "{tf.__version__}",\n'
            f' "protobuf": "{protobuf.__version__}",\n'
            f' "cases": [\n{body}\n ]\n}}\n',
            encoding="utf-8",
        )


def common_usage(suite: Suite) -> None:
    record = example({"label": ints(1, 2, 3), "test": floats(0.1, 0.2, 0.3)})
    triples = suite.write("triples", [record] * 10)
    suite.parse(
        "triples_as_scalars",
        "Three values do not fit a scalar, and a default does not rescue them.",
        triples,
        {"label": fixed("int64", default=0), "test": fixed("float32", default=0.0)},
    )
    suite.parse(
        "triples_as_fixed",
        "First remedy: state the length.",
        triples,
        {
            "label": fixed("int64", [3], default=[0, 0, 0]),
            "test": fixed("float32", [3], default=[0.0, 0.0, 0.0]),
        },
    )
    suite.parse(
        "triples_as_sequence",
        "Second remedy: read a sequence of any length.",
        triples,
        {
            "label": sequence("int64", default=0),
            "test": sequence("float32", default=0.0),
        },
    )
    suite.parse(
        "triples_sequence_without_allow_missing",
        "In an Example a sequence spec needs allow_missing, even if the key is there.",
        triples,
        {"label": sequence("int64", allow_missing=False)},
    )

    gap = suite.write(
        "gap",
        [example({"ft": floats(1, 2)}), example({}), example({"ft": floats(3)})],
    )
    suite.parse("gap_sparse", "Two, no and one values.", gap, {"ft": varlen("float32")})
    suite.parse(
        "gap_padded",
        "The record without the key still gets a row.",
        gap,
        {"ft": sequence("float32", default=-1.0)},
    )

    suite.parse(
        "no_gap_padded",
        "Without the empty record there are two rows.",
        [example({"ft": floats(1, 2)}), example({"ft": floats(3)})],
        {"ft": sequence("float32", default=-1.0)},
    )

    def image(height: int, width: int, depth: int) -> Json:
        return {
            "height": ints(height),
            "width": ints(width),
            "depth": ints(depth),
            "image_raw": blobs(bytes(range(height * width * depth))),
        }

    def annotated(height: int, width: int, count: int) -> bytes:
        objects = {
            "objects_number": ints(count),
            "bboxes": floats(*(index / 16 for index in range(4 * count))),
            "labels": ints(*range(1, count + 1)),
        }
        return example(image(height, width, 3) | objects)

    header = {key: fixed("int64") for key in ("height", "width", "depth")}
    header["image_raw"] = fixed("bytes")
    detection = suite.write("detection", [annotated(2, 3, 2), annotated(1, 1, 0), annotated(3, 2, 3)])
    suite.parse(
        "detection_sparse",
        "Raw pixels with flattened boxes; the middle image has no objects.",
        detection,
        header
        | {
            "objects_number": fixed("int64"),
            "bboxes": varlen("float32"),
            "labels": varlen("int64"),
        },
    )
    suite.parse(
        "detection_padded",
        "The same boxes as padded rows of four.",
        detection,
        {"bboxes": sequence("float32", [4], default=-1.0), "labels": sequence("int64")},
    )
    sizes = [(2, 2, 1), (3, 5, 3), (4, 1, 3)]
    suite.parse(
        "variable_image_sizes",
        "One bytes value is a scalar whatever its length.",
        [example(image(*size) | {"label": ints(size[0])}) for size in sizes],
        header | {"label": fixed("int64")},
    )

    def clip(*shades: int) -> bytes:
        frames = [tf.io.encode_jpeg(tf.fill([8, 8, 1], tf.cast(shade, tf.uint8))).numpy() for shade in shades]
        return example({"numframes": ints(len(frames)), "frames": blobs(*frames)})

    suite.parse(
        "jpeg_frames",
        "Clips of 8x8 grey JPEG frames with shades (0, 128, 255) and (64).",
        [clip(0, 128, 255), clip(64)],
        {"numframes": fixed("int64"), "frames": varlen("bytes")},
    )


def absent_values(suite: Suite) -> None:
    specs = {
        "required": fixed("int64"),
        "default": fixed("int64", default=-7),
        "varlen": varlen("int64"),
        "sequence": sequence("int64", default=-7),
    }
    states = {
        "missing": ("is absent", {"other": ints(1)}),
        "empty_list": ("holds an empty int64 list", {"x": ints()}),
        "no_kind": ("holds a Feature with no kind set", {"x": no_kind()}),
    }
    for state, (wording, features) in states.items():
        file = suite.write(state, [example({"x": ints(5)}), example(features)])
        for label, spec in specs.items():
            note = f"In the second record the key {wording}."
            suite.parse(f"{state}_{label}", note, file, {"x": spec})

    suite.parse(
        "empty_record",
        "A record of zero bytes is an Example with no features.",
        [b""],
        {
            "a": fixed("bytes", default="6e6f6e65"),
            "b": varlen("float32"),
            "c": sequence("int64", [2]),
        },
    )
    suite.parse(
        "zero_records",
        "An empty file gives an empty batch, even for a required key.",
        [],
        {"a": fixed("int64", [2]), "b": varlen("bytes"), "c": sequence("float32", [4])},
    )


def types_and_shapes(suite: Suite) -> None:
    six = suite.write("six", [example({"x": ints(*range(n, n + 6))}) for n in (0, 6)])
    for name, note, spec in [
        ("wrong_dtype_fixed", "Ints are not cast.", fixed("float32", [6])),
        ("wrong_dtype_varlen", "Ints are not bytes.", varlen("bytes")),
        ("too_few_values", "Six values for eight places.", fixed("int64", [8])),
        ("matrix", "Values fill the shape row by row.", fixed("int64", [2, 3])),
        ("sequence_of_matrices", "Three steps of 2x1.", sequence("int64", [2, 1])),
        ("sequence_with_remainder", "Six values, steps of 4.", sequence("int64", [4])),
        (
            "default_not_broadcast",
            "A scalar default for a longer shape is refused, even when unused.",
            fixed("int64", [6], default=0),
        ),
        (
            "padding_not_scalar",
            "The default of a sequence is one padding value, not one step.",
            sequence("int64", [2], default=[0, 0]),
        ),
    ]:
        suite.parse(name, note, six, {"x": spec})
    suite.parse(
        "default_reshaped",
        "A flat default of the right size is reshaped.",
        six,
        {"absent": fixed("float32", [2, 2], default=[1.0, 2.0, 3.0, 4.0])},
    )
    suite.parse(
        "wrong_dtype_empty_list",
        "An empty list still has a type.",
        [example({"x": floats()})],
        {"x": varlen("int64")},
    )
    suite.parse(
        "int64_extremes",
        "Both ends of the range and the edges of varint lengths.",
        [example({"x": ints(-(2**63), 2**63 - 1, -1, 0, 127, 128, 2**32, 2**53 + 1)})],
        {"x": fixed("int64", [8])},
    )
    special = [math.nan, math.inf, -math.inf, -0.0, 2.0**-149, 2.0**-126, 0.1]
    suite.parse(
        "float_specials",
        "NaN, infinities, negative zero, a denormal and values that round.",
        [example({"x": floats(*special, 2.0**24 + 1)})],
        {"x": fixed("float32", [8])},
    )
    suite.parse(
        "bytes_specials",
        "Empty values, trailing NULs and invalid UTF-8 survive; padding is empty.",
        [example({"x": blobs(b"", b"a\0\0", b"\xff\xfe")}), example({"x": blobs(b"")})],
        {"x": sequence("bytes")},
    )
    keys = ["größe", "画像/幅", "\U0001f4e6", "caf\u00e9", "cafe\u0301", ""]
    suite.parse(
        "non_ascii_keys",
        "Keys are compared as UTF-8 bytes, without normalisation; one key is empty.",
        [example({key: ints(index) for index, key in enumerate(keys)})],
        {key: fixed("int64") for key in keys},
    )


def wire_encodings(suite: Suite) -> None:
    one, two = encode(ints(1)), encode(ints(2))
    key, packed = nested(1, b"x"), nested(1, varint(1), varint(2))
    unknown = int_field(9, 5)
    plain = wire_example(b"x", one)

    def int_list(*parts: bytes) -> bytes:
        return wire_example(b"x", nested(3, *parts))

    long_list = nested(3, nested(1, varint(1, 10), varint(0, 2), width=3), width=2)
    long_entry = nested(1, nested(1, b"x", width=2), nested(2, long_list), width=4)
    records = {
        "unpacked_ints": (
            "Each value has its own tag.",
            int_list(int_field(1, 7), int_field(1, -1), int_field(1, 300)),
        ),
        "two_packed_runs": (
            "One list sent as two packed runs.",
            int_list(packed, nested(1, varint(3))),
        ),
        "unpacked_then_packed": (
            "One list in both encodings.",
            int_list(int_field(1, 9), packed),
        ),
        "value_before_key": (
            "The map entry has its fields in reverse order.",
            nested(1, nested(1, nested(2, one), key)),
        ),
        "entry_without_value": (
            "The map entry has only a key.",
            nested(1, nested(1, key)),
        ),
        "duplicate_keys": (
            "The key appears twice.",
            nested(1, entry(b"x", one), entry(b"x", two)),
        ),
        "list_given_twice": (
            "One Feature holds two int64 lists.",
            wire_example(b"x", one + two),
        ),
        "two_kinds": (
            "One Feature holds a float list, then an int64 list.",
            wire_example(b"x", encode(floats(0.5)) + two),
        ),
        "unknown_in_example": (
            "Unknown fields before and after the features.",
            unknown + nested(10, b"abc") + plain + float_field(11, 1.0),
        ),
        "unknown_in_features": (
            "An unknown field beside the map entries.",
            nested(1, entry(b"x", one), unknown),
        ),
        "unknown_in_feature": (
            "An unknown field before the list.",
            wire_example(b"x", unknown + one),
        ),
        "long_varints": (
            "Values and lengths use more bytes than they need.",
            nested(1, long_entry, width=5),
        ),
        "long_tag": (
            "The outermost tag uses two bytes.",
            varint(0x0A, 2) + plain[1:],
        ),
        "key_not_utf8": (
            "Invalid: a key that was not asked for is not UTF-8.",
            nested(1, entry(b"\xff", two), entry(b"x", one)),
        ),
        "damaged_unused_feature": (
            "Invalid: a feature that was not asked for is cut short inside.",
            nested(1, entry(b"y", b"\x1a\x05\x0a"), entry(b"x", one)),
        ),
        "cut_message": ("Invalid: the last byte is missing.", plain[:-1]),
    }
    for name, (note, record) in records.items():
        suite.parse(f"wire_{name}", note, [record], {"x": varlen("int64")})
    suite.parse(
        "wire_duplicate_ends_without_kind",
        "The key appears twice, the second time with no kind set.",
        [nested(1, entry(b"x", one), entry(b"x", b""))],
        {"x": fixed("int64", default=-7)},
    )
    suite.parse(
        "wire_unpacked_floats",
        "Each value has its own tag.",
        [wire_example(b"x", nested(2, float_field(1, 1.5), float_field(1, -2.0)))],
        {"x": fixed("float32", [2])},
    )
    suite.parse(
        "wire_concatenated_examples",
        "Two Examples in one record, sharing key x.",
        [example({"x": ints(1), "a": ints(3)}) + example({"x": ints(2), "b": ints(4)})],
        {name: fixed("int64") for name in "xab"},
    )


def sequence_examples(suite: Suite) -> None:
    boxes = [floats(0, 0, 0.5, 0.5), floats(0.25, 0.25, 1, 1)]
    tracks = suite.write(
        "tracks",
        [
            sequence_example(
                {"id": ints(1), "tags": blobs(b"day", b"rain")},
                {"box": boxes, "labels": [ints(1, 2), ints(), ints(3)]},
            ),
            sequence_example({"id": ints(2)}, {"box": boxes[1:], "labels": []}),
            sequence_example({"id": ints(3)}, {"labels": [ints(4)]}),
        ],
    )
    suite.parse_sequence(
        "lists_dense_and_sparse",
        "Context, a padded list with its lengths, and a list with uneven steps.",
        tracks,
        {"id": fixed("int64"), "tags": varlen("bytes")},
        {"box": sequence("float32", [4]), "labels": varlen("int64")},
    )
    for name, note, lists in [
        (
            "lists_missing",
            "The third record lacks a required list.",
            {"box": sequence("float32", [4], allow_missing=False)},
        ),
        (
            "lists_uneven_steps",
            "Every step must fill the shape.",
            {"labels": sequence("int64")},
        ),
        (
            "lists_with_default",
            "A padding value given for a feature list.",
            {"box": sequence("float32", [4], default=-1.0)},
        ),
    ]:
        suite.parse_sequence(name, note, tracks, {}, lists)
    suite.parse_sequence(
        "lists_context_without_kind",
        "In a context, unlike in an Example, an unset kind does not take the default.",
        [sequence_example({"x": no_kind()}, {})],
        {"x": fixed("int64", default=-7)},
        {},
    )
    suite.parse(
        "lists_read_as_example",
        "Read as an Example, a SequenceExample shows only its context.",
        tracks,
        {"id": fixed("int64"), "labels": varlen("int64")},
    )


def containers(suite: Suite) -> None:
    silent = "The file is cut short, yet TensorFlow reports a clean end."
    quirks = {
        "cut_in_header": silent,
        "gzip_no_trailer": silent,
        "gzip_cut_between_records": silent,
        "gzip_empty_member": "The file is sound, yet TensorFlow drops two records.",
        "gzip_bad_checksum": "How many records precede the error depends on buffering.",
    }
    records = [b"first", b"", b"third record", b"last"]
    plain = suite.framed(records)
    third = len(suite.framed(records[:2]))
    footer = third + 12 + len(records[2])
    for name, note, data in [
        ("plain", "Four records, one of them empty.", plain),
        ("cut_in_header", "Ends inside the third header.", plain[: third + 5]),
        ("cut_after_header", "Ends right after the third header.", plain[: third + 12]),
        ("cut_in_payload", "Ends inside the third payload.", plain[: third + 15]),
        ("cut_in_footer", "Ends inside the third data CRC.", plain[: footer + 2]),
        ("bad_length_crc", "One bit of the third length CRC.", flip(plain, third + 8)),
        ("bad_data_crc", "One bit of the third data CRC.", flip(plain, footer)),
    ]:
        suite.read(name, note, data, quirk=quirks.get(name, ""))

    zipped = suite.framed(records, "GZIP")
    head, tail = suite.framed(records[:2], "GZIP"), suite.framed(records[2:], "GZIP")
    stored = gzip.compress(plain, compresslevel=0, mtime=0)
    stored_start = stored.index(plain)
    for name, note, data in [
        ("gzip", "As TensorFlow writes it.", zipped),
        ("gzip_two_members", "Two gzip files joined.", head + tail),
        (
            "gzip_empty_member",
            "Three gzip files joined; the middle one has no records.",
            head + suite.framed([], "GZIP") + tail,
        ),
        ("gzip_no_trailer", "The gzip checksum and size are missing.", zipped[:-8]),
        (
            "gzip_cut_between_records",
            "The gzip stream stops where the second record ends.",
            stored[: stored_start + third],
        ),
        (
            "gzip_cut_in_payload",
            "The gzip stream stops inside the third payload.",
            stored[: stored_start + third + 15],
        ),
        ("gzip_bad_checksum", "One bit of the gzip checksum.", flip(zipped, -8)),
        ("plain_read_as_gzip", "The file is not compressed.", plain),
    ]:
        suite.read(name, note, data, "GZIP", quirks.get(name, ""))
    suite.read("gzip_read_as_plain", "Compression is not detected.", zipped)
    deflated = suite.framed(records, "ZLIB")
    suite.read("zlib", "As TensorFlow writes it.", deflated, "ZLIB")


def raw_bytes(suite: Suite) -> None:
    for dtype in ("float32", "int32"):
        for order in ("little", "big"):
            suite.decode_raw(
                f"raw_{dtype}_{order}",
                f"AA BB CC DD read {order}-endian.",
                "aabbccdd",
                dtype,
                little=order == "little",
            )
    cases: list[tuple[str, str, str | list[str], str]] = [
        ("raw_float64_too_short", "A double needs eight bytes.", "aabbccdd", "float64"),
        ("raw_not_a_multiple", "Five bytes as floats.", "aabbccddee", "float32"),
        ("raw_uint32_refused", "There is no uint32 output.", "aabbccdd", "uint32"),
        ("raw_empty", "No bytes.", "", "float32"),
        ("raw_batch", "Equal lengths gain an axis.", ["00ff7f", "800102"], "uint8"),
        ("raw_batch_uneven", "Lengths differ in a batch.", ["0001", "02"], "uint8"),
    ]
    for name, note, data, dtype in cases:
        suite.decode_raw(name, note, data, dtype, little=True)

    body = bytes(range(12))
    framing = {"header_bytes": 3, "footer_bytes": 2}
    for name, note, content, sizes in [
        ("exact", "Three whole records.", body, {}),
        ("framed", "Header and footer are skipped.", b"HHH" + body + b"FF", framing),
        ("partial", "Two bytes are left over.", body + b"..", {}),
        ("framed_partial", "One byte is left over.", b"HHH" + body + b".FF", framing),
        ("no_body", "Only a header and a footer.", b"HHHFF", framing),
        ("empty", "An empty file.", b"", {}),
    ]:
        suite.read_fixed(f"fixed_{name}", note, content, record_bytes=4, **sizes)


def main() -> None:
    suite = Suite()
    common_usage(suite)
    absent_values(suite)
    types_and_shapes(suite)
    wire_encodings(suite)
    sequence_examples(suite)
    containers(suite)
    raw_bytes(suite)
    suite.save()


if __name__ == "__main__":
    main()
