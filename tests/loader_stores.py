"""Small stores for the loader's tests, and helpers to compare loaders' output."""

import numpy as np

from formatbench.collation.batch_builder import build_batch
from formatbench.core.sample import Sample
from formatbench.core.schema import TensorSettings
from formatbench.core.schema_builder import SchemaBuilder
from formatbench.images import codec
from formatbench.images.pipeline import ImagePipeline
from samples import split_batch, write_test_store

TENSOR = TensorSettings(8, 10, (120.0, 110.0, 100.0), (60.0, 50.0, 40.0))


def create_store(directory, samples, format="raw", extras=None, form=None):
    """Write `samples` as a store in their source form or a later `form`, and return `directory`."""
    extras, sizes = extras or {}, {sample.size for sample in samples}
    source_form = "pixels" if isinstance(samples[0].image, np.ndarray) else "encoded"
    batch = build_batch(samples, same_size=len(sizes) == 1, extras=extras)
    schema = _infer_schema(batch, source_form, extras)
    if form := form or ("tensor" if format == "float32" else None):
        batch = ImagePipeline.from_form(schema, form)(batch)
        schema = _infer_schema(batch, form, extras)
    write_test_store(directory, format, schema, split_batch(batch, 10))
    return directory


def _infer_schema(batch, form, extras):
    builder = SchemaBuilder(form, extras)
    builder.add(batch)
    return builder.build_schema(TENSOR)


def make_numbered_samples(count, get_split=None):
    """Return small JPEG images of noise. Sample `n` has the name `n.jpg`, the label `n` and `n % 3` boxes."""
    noise = np.random.default_rng(0).integers(0, 256, (count, 12, 16, 3), np.uint8)
    boxes = [[(1, 2, 9, 10)] * (n % 3) for n in range(count)]
    extras = [{"split": get_split(n)} if get_split else {} for n in range(count)]
    return [
        Sample(f"{n}.jpg", codec.encode_jpeg(noise[n]), (12, 16, 3), n, boxes[n], [n] * (n % 3), extras[n])
        for n in range(count)
    ]


def list_batch_ids(batches):
    return [batch["id"].tolist() for batch in batches]


def list_sample_ids(batches):
    return [sample_id for batch in list_batch_ids(batches) for sample_id in batch]


def assert_epochs_equal(actual, expected):
    np.testing.assert_equal(_to_lists(actual), _to_lists(expected))


def _to_lists(batches):
    return [{key: list(value) for key, value in batch.items()} for batch in batches]
