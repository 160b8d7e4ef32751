"""Hugging Face sources give the samples and splits that `datasets` gives."""

import json
from pathlib import Path

import pytest
import yaml

from formatbench.sources.files.paths import normalize_split
from row_files import make_parquet, make_tar
from source_files import get_import_error, import_source, make_image_bytes, write_files

datasets = pytest.importorskip("datasets")


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    return tmp_path / "source"


def make_dataset(*seeds, **columns):
    images = [{"bytes": make_image_bytes(seed=seed), "path": None} for seed in seeds]
    return datasets.Dataset.from_dict({"image": images, **columns}).cast_column("image", datasets.Image())


def write_data_files(root, names):
    """Write a Parquet file, tar file or JPEG file for each of `names`, each with a different image."""
    for seed, name in enumerate(names):
        image = make_image_bytes(seed=seed)
        write_files(
            root, {name: make_tar({"0.jpg": image, "0.cls": "0"}) if name.endswith(".tar") else image}
        )
        if name.endswith(".parquet"):
            make_dataset(seed).to_parquet(root / name)


def write_card(root, *configs):
    write_files(root, {"README.md": f"---\n{yaml.safe_dump({'configs': list(configs)})}---\n# Title\n"})


def make_config(name="default", **paths):
    return {"config_name": name, "data_files": [{"split": key, "path": path} for key, path in paths.items()]}


def assert_same_splits(root, expected=None, image_key="image"):
    """Compare the images of each split with those of `datasets`, and return both libraries' results."""
    expected = expected or datasets.load_dataset(str(root))
    actual = import_source(root)
    pairs = zip(actual.get_field("split"), actual.batch["image"], strict=True)
    assert sorted((split, image.tobytes()) for split, image in pairs) == sorted(
        (normalize_split(split), image["bytes"] or Path(image["path"]).read_bytes())
        for split, dataset in expected.items()
        for image in dataset.cast_column(image_key, datasets.Image(decode=False))[image_key]
    )
    return actual, expected


@pytest.mark.parametrize(
    "names",
    [
        ["train.parquet", "dev.parquet", "eval.parquet"],
        ["training/a.parquet", "my_dev/a.parquet", "evaluation/a.parquet"],
        ["data/train-00000-of-00001.parquet", "data/dev-00000-of-00001.parquet", "old/train.parquet"],
    ],
)
def test_file_names_give_the_splits(root, names):
    write_data_files(root, names)
    assert_same_splits(root)


@pytest.mark.parametrize(
    "configs",
    [
        [make_config(train="a/*", holdout=["b/train.parquet", "c/**/*.parquet"])],
        [make_config("first", train="a/*"), make_config("second", test="./b/*") | {"default": True}],
        [make_config("first", train="a/*"), {"config_name": "default", "data_dir": "b"}],
        [{"config_name": "only", "data_files": "b/eval.*"}],
    ],
)
def test_the_card_selects_files_and_splits(root, configs):
    write_data_files(root, ["a/test.parquet", "b/train.parquet", "b/eval.parquet", "c/0.parquet"])
    write_card(root, *configs)
    assert_same_splits(root)


def test_declared_splits_with_similar_names_are_not_merged(root):
    write_data_files(root, ["a.parquet", "b.parquet", "c.parquet"])
    write_card(root, make_config(val="a.parquet", validation="b.parquet", eval="c.parquet"))
    assert import_source(root).info.splits == datasets.load_dataset(str(root)).num_rows


def test_a_missing_file_that_the_card_lists_is_a_loss(root):
    write_data_files(root, ["a.parquet"])
    write_card(root, make_config(train=["a.parquet", "b.parquet"]))
    assert "README.md that are missing: 1 (b.parquet)" in get_import_error(root, strict=True)


def test_the_card_selects_tar_shards(root):
    write_data_files(root, ["a.tar", "b.tar", "train.tar"])
    write_card(root, make_config(train="a.tar", test="b.tar"))
    assert_same_splits(root, image_key="jpg")


def test_the_card_selects_image_files(root):
    write_data_files(root, ["a/ant/0.jpg", "a/bee/1.jpg", "b/bee/2.jpg", "old/cat/3.jpg"])
    write_card(root, make_config(train="a/**", test="b/**"))
    actual, expected = assert_same_splits(root)
    assert list(actual.info.label_names) == expected["train"].features["label"].names
    assert actual.batch["label"].tolist() == [*expected["train"]["label"], *expected["test"]["label"]]


def test_configurations_without_a_default_are_refused(root):
    write_data_files(root, ["a/train.parquet", "b/train.parquet"])
    write_card(root, make_config("a", train="a/*"), make_config("b", train="b/*"))
    with pytest.raises(ValueError, match="Config name is missing"):
        datasets.load_dataset(str(root))
    assert "several configurations (a, b)" in get_import_error(root)
    assert import_source(root / "b").info.splits == {"train": 1}


def test_declared_splits_override_a_split_column(root):
    write_card(root, make_config(train="a.parquet", test="b.parquet"))
    for seed, name in enumerate("ab"):
        make_dataset(seed, split=["train"]).to_parquet(root / f"{name}.parquet")
    assert_same_splits(root)


def test_stale_shards_and_splits_of_save_to_disk_are_not_read(root):
    old = datasets.DatasetDict(train=make_dataset(0, 1), test=make_dataset(2, 3))
    old.save_to_disk(str(root), num_shards={"train": 2, "test": 2})
    datasets.DatasetDict(train=make_dataset(4), holdout=make_dataset(5)).save_to_disk(str(root))
    assert_same_splits(root, datasets.load_from_disk(str(root)))


@pytest.mark.parametrize("suffix", ["parquet", "jsonl", "csv"])
def test_metadata_files_give_the_samples_labels_and_splits(root, suffix):
    write_data_files(root, ["dev/0.jpg", "eval/1.jpg", "train/2.jpg", "train/unlisted.jpg"])
    for index, split in enumerate(["dev", "eval", "train"]):
        row = {"file_name": f"{index}.jpg", "label": 2 - index}
        contents = {"parquet": make_parquet([row]), "jsonl": json.dumps(row)}
        content = contents.get(suffix, f"file_name,label\n{index}.jpg,{2 - index}\n")
        write_files(root, {f"{split}/metadata.{suffix}": content})
    actual, expected = assert_same_splits(root)
    labels = [expected[split]["label"][0] for split in ("validation", "test", "train")]
    assert actual.batch["label"].tolist() == labels


def test_images_that_caption_metadata_omits_are_not_samples(root):
    write_data_files(root, ["train/0.jpg", "train/1.jpg"])
    write_files(root, {"train/metadata.jsonl": {"file_name": "0.jpg", "text": "An ant"}})
    assert_same_splits(root)


def test_a_split_may_lack_the_label_and_mask_columns(root):
    train = make_dataset(0, 1, label=[1, 0], mask=[make_image_bytes(codec="PNG", mode="L")] * 2)
    train = train.cast_column("label", datasets.ClassLabel(names=["bee", "ant"]))
    datasets.DatasetDict(train=train, test=make_dataset(2)).save_to_disk(str(root))
    actual, _ = assert_same_splits(root, datasets.load_from_disk(str(root)))
    assert (actual.batch["label"].tolist(), actual.info.label_names) == ([-1, 1, 0], ("bee", "ant"))
    assert actual.info.extras["mask"].role == "mask"


def test_json_features_are_decoded(root):
    features = {
        "image": datasets.Image(),
        "objects": datasets.Json(),
        "notes": datasets.List(datasets.Json()),
    }
    row = {
        "image": make_image_bytes(),
        "objects": {"bbox": [[1, 2, 3, 4]], "category": [1]},
        "notes": [{"a": 1}],
    }
    root.mkdir()
    datasets.Dataset.from_list([row], datasets.Features(features)).to_parquet(root / "train.parquet")
    expected, actual = datasets.load_dataset(str(root))["train"][0], import_source(root, box_format="xyxy")
    assert actual.rows[0]["boxes"] == expected["objects"]["bbox"]
    assert actual.get_field("notes") == [expected["notes"]]
