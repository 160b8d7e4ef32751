import numpy as np
import pytest

from formatbench.collation.batch_builder import build_batch
from formatbench.core.columns import Nested, Ragged, get_column_arrays
from formatbench.core.sample import Sample
from formatbench.core.schema_builder import SchemaBuilder
from samples import KINDS, make_batch, split_batch


def create_builder(batches, form="pixels"):
    builder = SchemaBuilder(form)
    for batch in batches:
        builder.add(batch)
    return builder


@pytest.mark.parametrize("kind", KINDS)
def test_schema_and_fingerprint_do_not_depend_on_batching(kind):
    batch, _ = make_batch(kind)
    unsplit, split = create_builder([batch]), create_builder(split_batch(batch, 4))
    assert (unsplit.compute_fingerprint(), unsplit.build_schema()) == (
        split.compute_fingerprint(),
        split.build_schema(),
    )


def test_the_fingerprint_never_changes():
    batch = build_batch([Sample("a", np.zeros((1, 2, 3), np.uint8), (1, 2, 3), 4, [[0, 0, 2, 1]], [5])])
    assert (
        create_builder([batch]).compute_fingerprint()
        == "v1:4bfdfb72a3e9f3d718600e3f71ac95626437f9b0dda77439f5492b9ce14d2ec0"
    )


@pytest.mark.parametrize("field", ["id", "name", "image", "size", "label", "boxes", "classes"])
def test_every_field_affects_the_fingerprint(field):
    batch, _ = make_batch("pixels")
    before, changed = create_builder([batch]).compute_fingerprint(), batch[field].copy()
    get_column_arrays(changed)[0].reshape(-1)[-1] += 1
    assert create_builder([batch.replace(**{field: changed})]).compute_fingerprint() != before


def test_frame_boundaries_affect_the_fingerprint():
    batch, _ = make_batch("clips", 2)
    clips = ([[b"a", b"b"], [b"c"]], [[b"a"], [b"b", b"c"]], [[b"ab", b""], [b"c"]])
    assert (
        len(
            {
                create_builder([batch.replace(image=Nested.from_bytes(rows))]).compute_fingerprint()
                for rows in clips
            }
        )
        == 3
    )


def test_equal_images_match_whether_fixed_or_ragged():
    batch, _ = make_batch("pixels")
    ragged = batch.replace(image=Ragged.from_rows(batch["image"], np.uint8))
    assert create_builder([ragged]).compute_fingerprint() == create_builder([batch]).compute_fingerprint()


def test_extents():
    schema = make_batch("clips", 8)[1]
    assert (schema["boxes"].total, schema["boxes"].longest, schema["image"].items) == (12, 3, 15)
    assert (schema.image_shape, make_batch("pixels")[1].image_shape) == (None, (12, 16, 3))
