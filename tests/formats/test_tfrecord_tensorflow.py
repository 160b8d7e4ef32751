"""The tf.data reader, in one other process, so that TensorFlow's threads stay out of the test run."""

import multiprocessing
import os
import re
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from formatbench.core.batch import Batch
from formatbench.errors import DamagedError
from formatbench.formats.tfrecord import TFRecord
from formatbench.sources.builtin import open_builtin
from formatbench.storage.local.location import LocalLocation
from formatbench.tfrecord import read_records
from samples import KINDS, assert_batches_equal, infer_schema, make_batch

pytestmark = pytest.mark.needs("tensorflow")

SCAN = """
with format.open(location, schema) as reader:
    result = list(reader.scan(reader.parts[::step], 4))
"""


@pytest.fixture(scope="module")
def run():
    """A function that executes `code` with `names` defined, and returns its `result` variable."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        wrapper = "exec(code, names) or names['result']"
        yield lambda code, **names: pool.submit(eval, wrapper, {"code": code, "names": names}).result()


def write_store(directory, batch, schema, **options):
    format, location = TFRecord(use_stock_reader=True, **options).resolve(schema), LocalLocation(directory)
    format.write(location, schema, [batch])
    return {"format": format, "location": location, "schema": schema, "step": 1}


@pytest.mark.parametrize("kind", KINDS)
def test_every_encoding_round_trips(run, tmp_path, kind):
    batch, schema = make_batch(kind)
    choices = [("list", "bytes", "none"), ("padded", "int64", "gzip"), ("bytes", "float", "zlib")]
    for boxes, pixels, compression in choices:
        pixels = pixels if schema.form in TFRecord(pixels=pixels).abilities.forms else "bytes"
        store = write_store(
            tmp_path / boxes, batch, schema, boxes=boxes, pixels=pixels, compression=compression
        )
        batches = run(SCAN, **store)
        assert list(map(len, batches)) == [4, 4, 4, 4, 4, 1]
        assert_batches_equal(batches, batch)


@pytest.mark.parametrize("boxes", ["list", "padded", "bytes"])
def test_stores_without_boxes_or_samples(run, tmp_path, boxes):
    batch, schema = make_batch("pixels", 1)
    assert_batches_equal(run(SCAN, **write_store(tmp_path / "one", batch, schema, boxes=boxes)), batch)
    assert run(SCAN, **write_store(tmp_path / "none", *make_batch("pixels", 0), boxes=boxes)) == []


def test_object_detection_keys_and_a_choice_of_shards(run, tmp_path):
    batch, schema = make_batch("encoded")
    store = write_store(tmp_path, batch, schema, keys="object-detection", shards=3)
    actual, expected = Batch.join(run(SCAN, **store | {"step": -2})), batch.take(np.r_[14:21, 0:7])
    assert_batches_equal(actual.replace(boxes=expected["boxes"]), expected)
    np.testing.assert_allclose(actual["boxes"].values, expected["boxes"].values, rtol=1.2e-7)


@pytest.mark.parametrize(
    ("extra_bytes", "message"), [(5, "record 1 at byte .* header"), (50, "record 1 .* truncated")]
)
def test_corruption_is_located_even_if_tensorflow_ignores_it(run, tmp_path, extra_bytes, message):
    store = write_store(tmp_path, *make_batch("pixels"), shards=2)
    path = tmp_path / "data-00000-of-00002.tfrecord"
    os.truncate(path, len(next(read_records(path))) + 16 + extra_bytes)
    with pytest.raises(DamagedError, match=message):
        run(SCAN, **store)


def test_the_formats_page_reads_a_store_with_stock_tensorflow(run, tmp_path):
    [code] = re.findall(
        r"```python\n(.*?)```", (Path(__file__).parents[2] / "formats/tfrecord.md").read_text(), re.S
    )
    batch = Batch.join(list(open_builtin("thumbs", 20).iter_batches()))
    TFRecord().write(LocalLocation(tmp_path), infer_schema(batch, "pixels"), [batch])
    images, boxes = run(f"{code}result = images.numpy(), batch['bboxes'].numpy()", folder=str(tmp_path))
    assert np.array_equal(images, batch["image"])
    assert np.array_equal(boxes[boxes[..., 0] >= 0], batch["boxes"].values)


def test_opening_starts_the_last_iterator_and_reads_nothing(run, tmp_path):
    batch, schema = make_batch("pixels")
    store, backwards = write_store(tmp_path, batch, schema), batch.take(np.arange(len(batch))[::-1])
    run(SCAN, **store)
    code = """
from unittest import mock
from formatbench.formats.tfrecord import tfdata
with format.open(location, schema) as reader:
    format.write(location, schema, [backwards])
    with mock.patch.object(tfdata, "build_pipeline", side_effect=AssertionError("started by the scan")):
        first = list(reader.scan(reader.parts, 4))
    result = first, list(reader.scan(reader.parts, 4))
with format.open(location, schema) as reader:
    result += (list(reader.scan(reader.parts, 20)),)
"""
    scans = run(code, backwards=backwards, **store)
    assert [len(batches) for batches in scans] == [6, 6, 2]
    for batches in scans:
        assert_batches_equal(batches, backwards)
