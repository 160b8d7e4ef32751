"""Extra fields and splits in `formatbench.open`, in a store as a source, and in a plugin's store."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest

import formatbench
from formatbench.collation.batch_builder import build_batch
from formatbench.conversion.size_estimate import SizeEstimate
from formatbench.core.extra_fields import STANDARD_FIELDS
from formatbench.core.field_roles import FieldSpec
from formatbench.core.sample import Sample
from formatbench.core.schema import TensorSettings
from formatbench.core.schema_builder import SchemaBuilder
from formatbench.errors import DamagedError, FormatbenchError, InputError
from formatbench.formats.registry import parse_format
from formatbench.images import codec
from formatbench.images.spec import ImageSpec
from formatbench.sources.open_source import SourceOptions, open_dataset
from formatbench.stores.manifest import Manifest
from formatbench.stores.store import plan_manifest, write_store
from samples import split_batch

SPLITS = ["train2017"] * 6 + ["val", "test", "val", "", "val,test", "test"]
EXTRAS = {
    "split": STANDARD_FIELDS["split"],
    "mask": STANDARD_FIELDS["mask"],
    "Weight (kg)": FieldSpec("number", dtype="float64"),
}
UNSOUND = f"{Path(__file__).parents[1] / 'unsound_formats.py'}:Unsound"


def write_split_store(directory, text="raw", extras=EXTRAS):
    image = codec.encode_jpeg(np.zeros((4, 6, 3), np.uint8))
    extra_values = (
        {"split": split, "mask": np.full((4, 6), n), "Weight (kg)": n / 2} for n, split in enumerate(SPLITS)
    )
    batch = build_batch(
        [Sample("a.jpg", image, (4, 6, 3), extras=values) for values in extra_values], extras=extras
    )
    builder = SchemaBuilder("encoded", extras)
    builder.add(batch)
    schema = builder.build_schema(TensorSettings(2, 3, (0.0,) * 3, (1.0,) * 3))
    source = Manifest(
        format="", options={}, dataset="test", fingerprint=builder.compute_fingerprint(), schema=schema
    )
    return write_store(directory, *plan_manifest(*parse_format(text), source), split_batch(batch, 5))


def list_sample_ids(batches):
    return [sample_id for batch in batches for sample_id in batch["id"].tolist()]


def test_a_sample_has_every_field_under_its_own_name(tmp_path):
    write_split_store(tmp_path / "s")
    sample, pixels, tensor = (
        formatbench.open(tmp_path / "s", deliver)[7] for deliver in ("stored", "pixels", "tensor")
    )
    assert (sample["split"], sample["Weight (kg)"], sample["mask"][:4]) == ("test", 3.5, b"\x89PNG")
    assert pixels["mask"].tolist() == [[7] * 6] * 4
    assert tensor["mask"].tolist() == [[7] * 3] * 2
    samples = formatbench.open(tmp_path / "s")
    assert (
        samples[1:3]["Weight (kg)"].tolist()
        == next(samples.batches(3))["Weight (kg)"][1:].tolist()
        == [0.5, 1]
    )


@pytest.mark.parametrize("text", ["raw", "tfrecord:shards=3", "tfrecord:shards=3,index=false"])
@pytest.mark.parametrize(("split", "members"), [("train", [0, 1, 2, 3, 4, 5]), ("validation", [6, 8, 10])])
def test_a_split_is_read_as_if_it_were_the_store(tmp_path, text, split, members):
    store = write_split_store(tmp_path / "s", text)
    samples = pickle.loads(pickle.dumps(formatbench.open(tmp_path / "s", split=split)))
    assert len(samples) == len(members)
    assert [sample["id"] for sample in samples] == members
    for order in ({}, {"shuffle": True, "buffer": 4}):
        assert (
            sorted(
                n for s in range(2) for n in list_sample_ids(samples.batches(2, shard=s, shards=2, **order))
            )
            == members
        )
    if store.format.abilities.random_access:
        assert samples[-1]["id"] == members[-1]
        assert sorted(list_sample_ids(samples.batches(2, shuffle=True))) == members
        with pytest.raises(IndexError):
            samples[len(members)]


@pytest.mark.parametrize("split", ["holdout", "train2014"])
def test_an_unknown_split_is_refused(tmp_path, split):
    write_split_store(tmp_path / "s")
    with pytest.raises(InputError, match="Its splits are: train2017, val, test"):
        formatbench.open(tmp_path / "s", split=split)


def test_extra_fields_do_not_change_the_fingerprint(tmp_path):
    full, without_extras = (
        write_split_store(tmp_path / "full"),
        write_split_store(tmp_path / "plain", extras={}),
    )
    assert full.manifest.fingerprint == without_extras.manifest.fingerprint
    manifest = json.loads((tmp_path / "plain/manifest.json").read_text())
    assert "further" not in manifest["schema"]


def test_a_store_is_a_source_with_its_fields_and_splits(tmp_path):
    write_split_store(tmp_path / "s")
    dataset = open_dataset(str(tmp_path / "s"), SourceOptions(split="test"))
    assert (list(dataset.info.extras), dataset.info.splits) == (list(EXTRAS), {"val": 1, "test": 3})
    assert next(dataset.iter_batches())["split"].to_text() == ["test", "val,test", "test"]
    masks = tmp_path / "s/mask.bin"
    masks.write_bytes(masks.read_bytes()[::-1])
    with pytest.raises(DamagedError, match="no longer match the fingerprint"):
        list(open_dataset(str(tmp_path / "s"), SourceOptions()).iter_batches())


def test_a_plugin_that_drops_extra_fields_fails_verification(tmp_path):
    write_split_store(tmp_path / "source")
    with pytest.raises(FormatbenchError, match=r"the field .* is missing"):
        formatbench.convert(tmp_path / "source", tmp_path / "store", format=f"{UNSOUND}:fault=listed_fields")
    assert not (tmp_path / "store").exists()


def test_a_corrupt_split_bitmap_is_rejected(tmp_path):
    packed = dict(write_split_store(tmp_path / "s").schema.extras_metadata.splits)["val"]
    manifest = tmp_path / "s/manifest.json"
    manifest.write_text(manifest.read_text().replace(packed, packed[:4] + "AAAA" + packed[8:]))
    with pytest.raises(DamagedError, match="list of splits"):
        formatbench.open(tmp_path / "s", split="val", check=False)


def test_the_size_estimate_for_pixels_counts_decoded_masks(tmp_path):
    write_split_store(tmp_path / "s")
    estimate = SizeEstimate.from_first_batch(open_dataset(str(tmp_path / "s"), SourceOptions()), None)
    assert estimate.estimate_schema(ImageSpec("pixels"))["mask"].total == 12 * 4 * 6
