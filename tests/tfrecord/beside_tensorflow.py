"""Run by test_tensorflow.py. The arguments are two packages to import in order, and a working directory."""

import importlib
import random
import sys
from collections import Counter
from pathlib import Path

import numpy as np

for name in sys.argv[1:3]:
    importlib.import_module(name)
tf, tfrecord = sys.modules["tensorflow"], sys.modules["formatbench.tfrecord"]

TF_TYPES = {"bytes": tf.string, "float32": tf.float32, "int64": tf.int64}
VALUE_POOLS = {
    "bytes": [b"", b"a\0", b"\xff" * 200],
    "float32": [-0.0, 1.5, np.inf],
    "int64": [0, -1, 300, 2**63 - 1],
}


def make_tf_feature(dtype, values):
    feature = tf.train.Feature()
    if dtype:
        value_list = getattr(feature, "float_list" if dtype == "float32" else f"{dtype}_list")
        value_list.SetInParent()
        value_list.value.extend(values)
    return feature


def make_tf_example(features):
    return tf.train.Example(features=tf.train.Features(feature=features))


def to_comparable(result):
    """Convert either library's result to nested lists of strings."""
    if isinstance(result, dict):
        return {key: to_comparable(value) for key, value in result.items()}
    if isinstance(result, tuple | list):
        return list(map(to_comparable, result))
    if hasattr(result, "dense_shape"):
        return to_comparable([result.indices, result.values, result.dense_shape])
    array = result if isinstance(result, np.ndarray) else result.numpy()
    return repr((array.dtype, array.shape, array.tolist()))


def check_file_interchange(path, compression):
    rng = random.Random(0)
    rows = [
        {dtype: rng.choices(pool, k=rng.randrange(4)) for dtype, pool in VALUE_POOLS.items()}
        for _ in range(50)
    ]
    examples = [make_tf_example({dtype: make_tf_feature(dtype, row[dtype]) for dtype in row}) for row in rows]
    tf_spec = {dtype: tf.io.VarLenFeature(kind) for dtype, kind in TF_TYPES.items()}
    expected = to_comparable(
        tf.io.parse_example([example.SerializeToString() for example in examples], tf_spec)
    )

    with tf.io.TFRecordWriter(path, compression) as writer:
        for example in examples:
            writer.write(example.SerializeToString())
    size = Path(path).stat().st_size
    [actual] = tfrecord.read_batches(
        path, {dtype: tfrecord.VarLenFeature(kind) for dtype, kind in TF_TYPES.items()}
    )
    assert to_comparable(actual) == expected

    with tfrecord.TFRecordWriter(path, compression) as writer:
        writer.write_batch({dtype: [row[dtype] for row in rows] for dtype in VALUE_POOLS})
    [records] = tf.data.TFRecordDataset(path, compression).batch(100)
    assert to_comparable(tf.io.parse_example(records, tf_spec)) == expected
    assert [tf.train.Example.FromString(record) for record in records.numpy()] == examples
    assert compression or Path(path).stat().st_size == size


def make_random_feature(rng, dtype, size):
    dtype = rng.choices([dtype, None, rng.choice(list(VALUE_POOLS))], [30, 2, 1])[0]
    count = rng.choices([size, 0, 2 * size, 1], [20, 1, 2, 1])[0]
    return make_tf_feature(dtype, rng.choices(VALUE_POOLS[dtype or "int64"], k=count))


def make_random_specs(rng, dtype, shape, kinds):
    """Return the same random feature spec for each library."""
    kind, options = rng.choice(kinds), {}
    if kind == "VarLenFeature":
        return tf.io.VarLenFeature(TF_TYPES[dtype]), tfrecord.VarLenFeature(dtype)
    if kind == "FixedLenSequenceFeature":
        options["allow_missing"] = rng.random() < 0.8
    if rng.random() < 0.3:
        count = int(np.prod(shape)) if kind == "FixedLenFeature" else 1
        options["default_value"] = rng.choices(VALUE_POOLS[dtype], k=count)
    return [getattr(library, kind)(shape, TF_TYPES[dtype], **options) for library in (tf.io, tfrecord)]


def make_random_case(rng):
    dtype, shape = rng.choice(list(VALUE_POOLS)), rng.choice([[], [1], [2], [2, 3]])
    size, records = int(np.prod(shape)), []
    for _ in range(rng.randrange(1, 4)):
        message = tf.train.SequenceExample()
        if rng.random() < 0.85:
            message.context.feature["x"].CopyFrom(make_random_feature(rng, dtype, size))
        if rng.random() < 0.85:
            steps = [make_random_feature(rng, dtype, size) for _ in range(rng.randrange(3))]
            message.feature_lists.feature_list["x"].feature.extend(steps)
        records.append(message)
    kinds = ["FixedLenFeature", "VarLenFeature", "FixedLenSequenceFeature"]
    specs = [{"x": feature} for feature in make_random_specs(rng, dtype, shape, kinds)]
    if (spec_position := rng.randrange(3)) == 0:
        payloads = [make_tf_example(message.context.feature).SerializeToString() for message in records]
        return "parse_example", [(payloads, spec) for spec in specs]
    payloads = [message.SerializeToString() for message in records]
    return "parse_sequence_example", [
        (payloads, *((spec, {}) if spec_position == 1 else ({}, spec))) for spec in specs
    ]


def check_random_specs():
    outcomes = Counter()
    for seed in range(1500):
        name, arguments = make_random_case(random.Random(seed))
        results = []
        sides = (tf.io, (tf.errors.OpError, ValueError)), (tfrecord, tfrecord.InputError)
        for (library, error_types), call_arguments in zip(sides, arguments, strict=True):
            try:
                results.append(to_comparable(getattr(library, name)(*call_arguments)))
            except error_types:
                results.append(None)
        assert results[0] == results[1], (seed, name, arguments[1], results)
        outcomes[name, results[0] is None] += 1
    assert len(outcomes) == 4, outcomes
    assert min(outcomes.values()) > 100, outcomes


def check_tensorflow_objects_are_accepted(path):
    with tfrecord.TFRecordWriter(path, tf.io.TFRecordOptions("GZIP")) as writer:
        writer.write_batch({"raw": [b"a\0", b"bc"], "n": [[1, 2], [3]]})
    records = next(iter(tf.data.TFRecordDataset(path, "GZIP").batch(2)))
    for numbers in (tf.io.VarLenFeature(tf.int64), tf.io.FixedLenSequenceFeature([], tf.int64, True, -1)):
        spec = {"raw": tf.io.FixedLenFeature((), tf.string), "n": numbers}
        spec["absent"] = tf.io.FixedLenFeature([2], tf.float32, default_value=[0.5, 1])
        assert to_comparable(tfrecord.parse_example(records, spec)) == to_comparable(
            tf.io.parse_example(records, spec)
        )
    assert tfrecord.parse_single_example(records[1], spec)["n"].tolist() == [3]
    assert tfrecord.decode_raw(tf.constant([b"a\0"]), tf.uint8).tolist() == [[97, 0]]


check_tensorflow_objects_are_accepted(f"{sys.argv[3]}/own")
for compression in ("", "GZIP", "ZLIB"):
    check_file_interchange(f"{sys.argv[3]}/data", compression)
check_random_specs()
print(tfrecord.code_path())
