"""Selecting splits in `Loader`, `open` and `convert`."""

import numpy as np
import pytest

import formatbench
from formatbench.errors import InputError


def write_splits(directory, *splits):
    samples = [{"image": np.full((8, 8, 3), n, np.uint8), "split": split} for n, split in enumerate(splits)]
    formatbench.write(directory / "store", samples).close()
    return directory / "store"


def load_ids(store, **keywords):
    return [index for batch in formatbench.Loader(store, workers=0, **keywords) for index in batch["id"]]


@pytest.mark.parametrize("other", ["train", "", "train,val"])
def test_training_needs_a_split_if_it_would_mix_samples(tmp_path, other):
    store = write_splits(tmp_path, other, "val")
    samples = formatbench.open(store)
    for start_training in (
        lambda: load_ids(store),
        lambda: load_ids(samples),
        lambda: samples.batches(shuffle=True),
    ):
        with pytest.raises(InputError, match=r"needs split=.*val \(\d\); or 'all'"):
            start_training()
    assert [sample["id"] for sample in samples] == load_ids(store, split="all") == [0, 1]
    assert len(next(formatbench.open(store, split="all").batches(shuffle=True))) == 2


@pytest.mark.parametrize("split", ["", "val", "train,trainval"])
def test_a_store_of_one_split_needs_no_name(tmp_path, split):
    assert load_ids(write_splits(tmp_path, split, split)) == [0, 1]


@pytest.mark.parametrize(
    ("split", "expected"),
    [
        ("train2017", [1]),
        ("val", [2]),
        ("eval", [3]),
        ("train2014, train2017", [0, 1]),
        ("all", [0, 1, 2, 3]),
    ],
)
def test_a_name_selects_the_same_samples_in_loader_and_convert(tmp_path, split, expected):
    store = write_splits(tmp_path, "train2014", "train2017", "Validation", "eval")
    converted = formatbench.convert(store, tmp_path / "copy", "raw", split=split, jobs=1)
    assert load_ids(store, split=split) == [sample["image"].max() for sample in converted] == expected


def test_a_name_that_matches_several_splits_is_refused(tmp_path):
    store = write_splits(tmp_path, "train2014", "train2017")
    with pytest.raises(InputError, match="Name one of train2014, train2017"):
        formatbench.open(store, split="train")


def test_a_state_saved_without_a_split_loads_with_all(tmp_path):
    loader = formatbench.Loader(write_splits(tmp_path, "train", "val"), 1, split="all", workers=0)
    loader.load_state_dict(loader.state_dict() | {"split": None, "batches": 1})
    assert [batch["id"].tolist() for batch in loader] == [[1]]
