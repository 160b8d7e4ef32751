"""Stores for third-party readers: multi-file Parquet, Hugging Face presets, and native tar shards."""

import io

import numpy as np
import pytest
from PIL import Image

from formatbench.collation.batch_builder import build_batch
from formatbench.core.columns import Ragged
from formatbench.core.extra_fields import STANDARD_FIELDS, get_standard_spec
from formatbench.core.sample import Sample
from formatbench.core.schema_builder import SchemaBuilder
from formatbench.errors import UnsupportedError
from formatbench.stores.size_breakdown import compute_size_breakdown
from formatbench.testing import check_format
from samples import (
    assert_batches_equal,
    infer_schema,
    make_batch,
    make_samples,
    split_batch,
    write_test_store,
)

pq = pytest.importorskip("pyarrow.parquet")

LIMIT = "formatbench.formats.parquet._MAX_ROW_GROUPS"
PRESETS = ["parquet:preset=huggingface,row_group=2", "arrow:preset=huggingface,batch=2"]
SPLITS = ("train,trainval", "val,trainval", "train,trainval", "", "test-dev")
EXTRAS = {
    "split": STANDARD_FIELDS["split"],
    "mask": STANDARD_FIELDS["mask"],
    "caption": STANDARD_FIELDS["caption"],
    "crowd": STANDARD_FIELDS["crowd"],
}


def assert_round_trip(store, batch):
    indices = np.array([20, 3, 3, 0, 7, 4, 13])
    with store.open() as reader:
        assert_batches_equal(list(reader.scan(reader.parts, 4)), batch)
        assert_batches_equal(
            list(reader.scan([range(5, 14), range(17, 19)], 3)), batch.take(np.r_[5:14, 17:19])
        )
        assert_batches_equal(reader.take(indices), batch.take(indices))


def make_annotated_samples():
    """Return samples with interleaved, overlapping splits and some absent masks, their batch and schema."""
    samples = [
        Sample(
            *(f"{index}.jpg", sample.image, sample.size, sample.label, sample.boxes, sample.classes),
            {
                "split": SPLITS[index % 5],
                "caption": f"naïve {index}",
                "crowd": [True] * len(sample.boxes),
                "mask": np.full(sample.size[:2], index, np.uint8) if index % 3 else None,
                "labels": [0, index % 2],
            },
        )
        for index, sample in enumerate(make_samples("encoded", 21))
    ]
    extras = {**EXTRAS, "labels": get_standard_spec("labels", names=("x", "y"))}
    batch, builder = build_batch(samples, extras=extras), SchemaBuilder("encoded", extras)
    builder.add(batch)
    return samples, batch, builder.build_schema(None, ("a", "b", "c", "d"), ("cat", "dog", "émeu"))


def test_parquet_starts_a_new_file_at_its_limit_of_row_groups(tmp_path, monkeypatch):
    monkeypatch.setattr(LIMIT, 4)
    batch, schema = make_batch("encoded")
    store = write_test_store(tmp_path / "store", "parquet:row_group=2", schema, split_batch(batch, 5))
    groups = {path.name: pq.read_metadata(path).num_row_groups for path in tmp_path.glob("store/*.parquet")}
    assert groups == {f"data-0000{index}-of-00003.parquet": count for index, count in enumerate((4, 4, 3))}
    assert_round_trip(store, batch)
    assert compute_size_breakdown(store).parts["image"] == schema["image"].total


def test_one_file_past_the_limit_still_opens(tmp_path, monkeypatch):
    batch, schema = make_batch("encoded")
    store = write_test_store(tmp_path / "store", "parquet:row_group=2", schema, [batch])
    monkeypatch.setattr(LIMIT, 4)
    assert_round_trip(store, batch)


@pytest.mark.parametrize("text", PRESETS)
@pytest.mark.slow
def test_a_preset_conforms(tmp_path, text):
    assert {outcome.status for outcome in check_format(text, tmp_path)} == {"passed"}


@pytest.mark.parametrize("text", PRESETS)
def test_hugging_face_loads_the_preset(tmp_path, monkeypatch, text):
    monkeypatch.setattr(pytest.importorskip("datasets.config"), "HF_HUB_OFFLINE", True)
    datasets = pytest.importorskip("datasets")
    samples, batch, schema = make_annotated_samples()
    assert_round_trip(write_test_store(tmp_path / "store", text, schema, split_batch(batch, 5)), batch)
    loaded = datasets.load_dataset(str(tmp_path / "store"), cache_dir=str(tmp_path / "cache"))
    remainders = {"train": {0, 2}, "val": {1}, "trainval": {0, 1, 2}, "other": {3}, "test_dev": {4}}
    assert {name: sorted(split["id"]) for name, split in loaded.items()} == {
        name: [index for index in range(21) if index % 5 in split_remainders]
        for name, split_remainders in remainders.items()
    }
    features = loaded["train"].features
    assert features["image"] == features["mask"] == datasets.Image()
    assert features["label"].names == ["a", "b", "c", "d"]
    assert (features["classes"].feature.names, features["labels"].feature.names) == (
        ["cat", "dog", "émeu"],
        ["x", "y"],
    )
    for row in (row for split in loaded.values() for row in split):
        sample, mask = samples[row["id"]], samples[row["id"]].extras["mask"]
        assert row["image"].tobytes() == Image.open(io.BytesIO(sample.image)).tobytes()
        assert row["mask"] is None if mask is None else np.array_equal(row["mask"], mask)
        assert (row["name"], row["label"], row["classes"]) == (
            sample.name,
            sample.label,
            list(sample.classes),
        )
        assert np.array_equal(np.reshape(row["boxes"], (-1, 4)), np.float32(sample.boxes))
        assert all(row[key] == sample.extras[key] for key in ("caption", "crowd", "labels", "split"))


@pytest.mark.parametrize("text", PRESETS)
def test_a_preset_refuses_what_hugging_face_cannot_hold(tmp_path, text):
    batch, schema = make_batch("clips")
    with pytest.raises(UnsupportedError, match="not clips"):
        write_test_store(tmp_path / "clips", text, schema, [batch])
    batch = make_batch("encoded", 2)[0].replace(name=Ragged.from_bytes([b"a", b"\xff"]))
    with pytest.raises(UnsupportedError, match="not UTF-8"):
        write_test_store(tmp_path / "names", text, infer_schema(batch, "encoded"), [batch])


def test_webdataset_decodes_the_native_setting(tmp_path):
    webdataset = pytest.importorskip("webdataset")
    samples, batch, schema = make_annotated_samples()
    store = write_test_store(
        tmp_path / "store", "webdataset:annotations=native", schema, split_batch(batch, 5)
    )
    assert_round_trip(store, batch)
    shards = webdataset.WebDataset(sorted(map(str, tmp_path.glob("store/*.tar"))), shardshuffle=False)
    decoded = shards.decode("pil").to_tuple("jpg;png", "cls", "txt", "json")
    for sample, (image, label, caption, fields) in zip(samples, decoded, strict=True):
        assert image.tobytes() == Image.open(io.BytesIO(sample.image)).tobytes()
        assert (label, caption, fields["name"]) == (sample.label, sample.extras["caption"], sample.name)
        assert np.array_equal(np.reshape(fields["boxes"], (-1, 4)), np.float32(sample.boxes))
        assert (fields["classes"], fields["crowd"]) == (list(sample.classes), sample.extras["crowd"])


def test_the_native_setting_reads_through_the_library_too(tmp_path):
    pytest.importorskip("webdataset")
    _, batch, schema = make_annotated_samples()
    store = write_test_store(
        tmp_path / "store", "webdataset:annotations=native,stock_reader", schema, [batch]
    )
    assert_batches_equal(list(store.iter_batches()), batch)
