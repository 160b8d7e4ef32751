"""The `tfrecord` format against TensorFlow, side by side on one core, warm, with CRCs checked.

    python bench/targets/tfrecord_speed.py [digits] [thumbs] [scenes] [--rounds 9] [--only read] [--profile]

It needs TensorFlow. Each round runs every candidate once, in random order, and a ratio is the median of
the rounds' own ratios. Readers all read the same files. tf.data is timed from a ready iterator to its
last batch of tensors; ours from opening the store to its last batch. No writer is synced.
"""

import argparse
import math
import os
import random
import shutil
import statistics
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np

from formatbench import tfrecord
from formatbench.core.schema_builder import SchemaBuilder
from formatbench.formats.tfrecord import TFRecord
from formatbench.sources.builtin import open_builtin
from formatbench.storage.local.location import LocalLocation
from formatbench.tfrecord.encoding import encode_records
from formatbench.tfrecord.framing import find_records
from formatbench.tfrecord.lists import ColumnExtractor
from formatbench.tfrecord.records import Records

BATCH_SIZES = {"digits": 256, "thumbs": 256, "scenes": 32}
# One pass of a fast reader is too short to time well.
TRIAL_SECONDS = 0.25


class Bench:
    def __init__(self, name, directory):
        dataset = open_builtin(name)
        builder = SchemaBuilder(dataset.info.form)
        self.batches = list(builder.observe_batches(dataset.iter_batches()))
        self.schema = builder.build_schema()
        self.batch_size = BATCH_SIZES[name]
        self.format = TFRecord().resolve(self.schema)
        self.keys = self.format.build_layout(self.schema).keys
        self.store, self.scratch = LocalLocation(directory / "store"), directory / "scratch"
        self.format.write(self.store, self.schema, self.batches)
        os.sync()
        self.paths = tuple(sorted(map(str, self.store.path.glob("*.tfrecord"))))

    def list_readers(self):
        return {
            "tf.data, tuned": self.make_tf_data_reader(),
            "tfrecord": self.make_adapter_reader(),
            "tfrecord:reader=protobuf": self.make_adapter_reader(reader="protobuf"),
            "tf.data, through our adapter": self.make_adapter_reader(use_stock_reader=True),
            "read_batches and decode_raw": self.make_library_reader(decode=False),
            "read_batches with decode=": self.make_library_reader(decode=True),
        }

    def list_writers(self):
        return {
            "TFRecordWriter and Example": lambda: self.write_with_tensorflow(build_example_from_features),
            "the same, filled in place": lambda: self.write_with_tensorflow(fill_example_in_place),
            "tfrecord": self.write,
        }

    def make_tf_data_reader(self):
        from formatbench.formats.tfrecord.tfdata import build_pipeline

        dataset = build_pipeline(self.paths, "none", tuple(self.keys.items()), self.batch_size)

        def read():
            # Making and ending the iterator cost the same for any dataset, so they are left off the clock.
            iterator = iter(dataset)
            start = time.perf_counter()
            for _ in range(math.ceil(self.schema.samples / self.batch_size)):
                next(iterator)
            return time.perf_counter() - start

        return read

    def make_adapter_reader(self, **options):
        format = TFRecord(shards=self.format.shards, **options)

        def read():
            with format.open(self.store, self.schema) as reader:
                assert sum(map(len, reader.scan(reader.parts, self.batch_size))) == self.schema.samples

        return read

    def make_library_reader(self, decode):
        spec = {
            name: tfrecord.FixedLenFeature([], key.dtype) if key.length else tfrecord.VarLenFeature(key.dtype)
            for name, key in self.keys.items()
        }

        raw = {name: np.uint8 for name, key in self.keys.items() if key.item_bytes}
        within, after = (raw, {}) if decode else ({}, raw)

        def read():
            for batch in tfrecord.read_batches(self.paths, spec, self.batch_size, decode=within):
                for name, dtype in after.items():
                    tfrecord.decode_raw(batch[name], dtype)

        return read

    def write(self):
        self.format.write(LocalLocation(self.scratch), self.schema, self.batches)

    def write_with_tensorflow(self, make_example):
        import tensorflow as tf

        with tf.io.TFRecordWriter(str(self.scratch / "data.tfrecord")) as writer:
            for batch in self.batches:
                for values in iter_sample_values(batch):
                    writer.write(make_example(tf.train, *values).SerializeToString())

    def time_pass(self, run, repeat):
        shutil.rmtree(self.scratch, ignore_errors=True)
        self.scratch.mkdir()
        seconds = passes = 0
        while not passes or (repeat and seconds < TRIAL_SECONDS):
            start = time.perf_counter()
            own_seconds = run()
            seconds += own_seconds or time.perf_counter() - start
            passes += 1
        return seconds / passes

    def compare(self, title, candidates, rounds):
        """The first candidate is the baseline. A first round warms everything up, and is discarded."""
        seconds, order = {name: [] for name in candidates}, random.Random(0)
        for _ in range(rounds + 1):
            for name in order.sample(list(candidates), len(candidates)):
                seconds[name].append(self.time_pass(candidates[name], repeat=title == "read"))
        baseline = next(iter(seconds.values()))[1:]
        print(f"  {title:32}{'samples/s':>10}{'ratio':>8}  range")
        for name, (_, *times) in seconds.items():
            ratios = [base / own for base, own in zip(baseline, times, strict=True)]
            rate = self.schema.samples / statistics.median(times)
            middle = statistics.median(ratios)
            print(f"    {name:30}{rate:10,.0f}{middle:8.2f}  {min(ratios):.2f} to {max(ratios):.2f}")

    def profile(self):
        """Where our time goes, step by step, in nanoseconds a sample."""
        layout, spent = self.format.build_layout(self.schema), Counter()
        extract = ColumnExtractor({name: key.dtype for name, key in self.keys.items()})

        def time_step(step, call, *arguments):
            start = time.perf_counter()
            result = call(*arguments)
            spent[step] += time.perf_counter() - start
            return result

        for path in map(Path, self.paths):
            index, file = np.fromfile(path.with_suffix(".index"), "<i8"), self.store.ranges(path.name)
            for first in range(0, len(index) - 1, self.batch_size):
                edges = index[first : first + self.batch_size + 1]
                data = time_step(
                    "read from the page cache", file.read, int(edges[0]), int(edges[-1] - edges[0])
                )
                spans = np.empty((len(edges) - 1, 3), np.int64)
                time_step("check framing and CRCs", find_records, data, 0, spans)
                actual = time_step("parse and copy out", extract, Records([data], spans, str))
                time_step("check and shape the batch", layout.decode, actual)
            file.close()
        for batch in self.batches:
            lists = time_step("write: lay out the keys", layout.encode, batch)
            time_step("write: encode and frame", encode_records, lists, len(batch))
        spent["write: all, with the file"] = self.time_pass(self.write, repeat=False)
        print(f"  {'profile':32}{'ns/sample':>10}")
        for step, seconds in spent.items():
            print(f"    {step:30}{seconds / self.schema.samples * 1e9:10,.0f}")


def iter_sample_values(batch):
    """Each sample's integers, floats and bytes by key. Columns become lists at once, which is quickest."""
    ids, labels, sizes = (batch[name].tolist() for name in ("id", "label", "size"))
    corners, classes = batch["boxes"].values.reshape(-1).tolist(), batch["classes"].values.tolist()
    edges = batch["boxes"].offsets.tolist()
    for row, (name, image) in enumerate(zip(batch["name"], batch["image"], strict=True)):
        (height, width, depth), start, stop = sizes[row], edges[row], edges[row + 1]
        integers = {"id": [ids[row]], "label": [labels[row]], "height": [height], "width": [width]}
        integers |= {"depth": [depth], "objects_number": [stop - start], "labels": classes[start:stop]}
        texts = {"name": [name.tobytes()], "image_raw": [image.tobytes()]}
        yield integers, {"bboxes": corners[4 * start : 4 * stop]}, texts


def build_example_from_features(train, integers, floats, texts):
    """As TensorFlow's tutorial does it."""
    features = {key: train.Feature(int64_list=train.Int64List(value=v)) for key, v in integers.items()}
    features |= {key: train.Feature(float_list=train.FloatList(value=v)) for key, v in floats.items()}
    features |= {key: train.Feature(bytes_list=train.BytesList(value=v)) for key, v in texts.items()}
    return train.Example(features=train.Features(feature=features))


def fill_example_in_place(train, integers, floats, texts):
    example = train.Example()
    features = example.features.feature
    for key, values in integers.items():
        features[key].int64_list.value.extend(values)
    for key, values in floats.items():
        features[key].float_list.value.extend(values)
    for key, values in texts.items():
        features[key].bytes_list.value.extend(values)
    return example


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("datasets", nargs="*", default=list(BATCH_SIZES))
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--only", choices=("read", "write"))
    parser.add_argument("--profile", action="store_true", help="also time each of our steps")
    options = parser.parse_args()
    if options.rounds < 1 or not set(options.datasets) <= set(BATCH_SIZES):
        parser.error(f"choose one or more rounds, and datasets from {', '.join(BATCH_SIZES)}")

    # Before TensorFlow starts its threads, which inherit the core.
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    try:
        import tensorflow as tf
    except ImportError:
        parser.error("this benchmark needs TensorFlow: pip install tensorflow-cpu")
    print(f"TensorFlow {tf.__version__}; our code path is {tfrecord.code_path()}")
    for name in options.datasets:
        with tempfile.TemporaryDirectory() as directory:
            bench = Bench(name, Path(directory))
            print(f"{name}: {bench.schema.samples:,} samples in batches of {bench.batch_size}")
            if options.only != "write":
                bench.compare("read", bench.list_readers(), options.rounds)
            if options.only != "read":
                bench.compare("write", bench.list_writers(), options.rounds)
            if options.profile:
                bench.profile()


if __name__ == "__main__":
    main()
