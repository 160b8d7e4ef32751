"""Small seeded datasets of every kind, for tests."""

import numpy as np

from formatbench.collation.batch_builder import build_batch
from formatbench.core.batch import Batch
from formatbench.core.columns import get_column_arrays
from formatbench.core.sample import Sample
from formatbench.core.schema import TensorSettings
from formatbench.core.schema_builder import SchemaBuilder
from formatbench.formats.registry import parse_format
from formatbench.images import codec
from formatbench.images.pipeline import ImagePipeline
from formatbench.stores.manifest import Manifest
from formatbench.stores.store import plan_manifest, write_store

KINDS = ("pixels", "grey", "varying", "encoded", "clips", "clip-pixels", "tensor", "clip-tensor")
TENSOR = TensorSettings(8, 10, (120.0, 110.0, 100.0), (60.0, 50.0, 40.0))


def make_samples(kind, count, seed=0):
    """Yield samples. Some have no boxes, and names are edge cases: non-ASCII, a trailing NUL, empty."""
    rng = np.random.default_rng(seed)
    for index in range(count):
        has_varying_size = kind in ("varying", "encoded", "clips")
        height, width = (int(side) for side in rng.integers(9, 24, 2)) if has_varying_size else (12, 16)
        size = (height, width, 1 if kind == "grey" else 3)
        frames = [rng.integers(0, 256, size, np.uint8) for _ in range(1 + index % 3)]
        if kind in ("encoded", "clips"):
            frames = [codec.encode_jpeg(frame) for frame in frames]
        boxes = np.sort(rng.uniform(0, min(height, width), (index % 4, 2, 2)), axis=1).reshape(-1, 4)
        name = ("", f"sample {index}.jpg", f"画像-{index}", f"nul-{index}\0")[(index + 1) % 4]
        image = frames if kind == "clips" else frames[0]
        yield Sample(name, image, size, index % 5 - 1, boxes, rng.integers(0, 3, len(boxes)))


def make_batch(kind, count=21, seed=0):
    """Return a dataset of one of `KINDS` as a single batch, and its schema."""
    base_kind = {"clip-pixels": "clips", "clip-tensor": "clips", "tensor": "pixels"}.get(kind, kind)
    batch = build_batch(list(make_samples(base_kind, max(count, 1), seed)), same_size=base_kind != "varying")
    schema = infer_schema(batch, "encoded" if base_kind in ("encoded", "clips") else "pixels")
    form = schema.form
    if base_kind != kind:
        form = "pixels" if kind == "clip-pixels" else "tensor"
        batch = ImagePipeline.from_form(schema, form)(batch)
    batch = batch.slice(0, count)
    return batch, infer_schema(batch, form)


def infer_schema(batch, form):
    builder = SchemaBuilder(form)
    builder.add(batch)
    is_gray = len(batch) and batch["size"][0, 2] == 1
    tensor = TensorSettings(8, 10, (120.0,), (60.0,)) if is_gray else TENSOR
    return builder.build_schema(tensor, ("a", "b", "c", "d"), ("cat", "dog", "émeu"))


def split_batch(batch, batch_size):
    return [
        batch.slice(start, min(start + batch_size, len(batch))) for start in range(0, len(batch), batch_size)
    ]


def assert_batches_equal(actual, expected):
    """Assert equal dtypes, shapes and bytes.

    `actual` and `expected` are each a batch or a list of batches.
    """
    actual, expected = (side if isinstance(side, Batch) else Batch.join(side) for side in (actual, expected))
    assert actual.columns.keys() == expected.columns.keys()
    for name, column in expected.columns.items():
        for left, right in zip(get_column_arrays(actual[name]), get_column_arrays(column), strict=True):
            assert (left.dtype, left.shape) == (right.dtype, right.shape), name
            assert left.tobytes() == right.tobytes(), name


def parse_test_format(text):
    """Parse the `-f` argument `text`. A final `stock_reader` item selects the reader of `--through stock`."""
    name, format = parse_format(text.removesuffix("stock_reader"))
    return name, format.with_stock_reader() if text.endswith("stock_reader") else format


def write_test_store(directory, text, schema, batches):
    """Write a store in the format that the `-f` argument `text` describes."""
    source = Manifest(format="", options={}, dataset="test", fingerprint="", schema=schema)
    return write_store(directory, *plan_manifest(*parse_test_format(text), source), batches)
