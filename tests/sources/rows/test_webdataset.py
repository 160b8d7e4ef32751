"""Tar shards as a source, and how they are distinguished from an archived directory."""

import json

import numpy as np
import pytest
from PIL import Image

from formatbench.images.masks import decode_mask
from row_files import make_npy, make_parquet, make_shard, make_tar
from source_files import get_import_error, import_source, make_image_bytes, write_files


def test_library_output_is_read_without_loss(tmp_path):
    webdataset = pytest.importorskip("webdataset")
    with webdataset.ShardWriter(f"{tmp_path}/train-%03d.tar", maxcount=2, verbose=0) as shards:
        for number in range(5):
            sample = {"__key__": f"some.folder/{number}", "cls": number, "txt": f"naïve {number}"}
            sample["png" if number % 2 else "jpg"] = make_image_bytes(
                codec="PNG" if number % 2 else "JPEG", seed=number
            )
            sample["json"] = {"boxes": [[1, 2, 39, 19], [30, 2, 35, 9]], "labels": ["hat", "cap"], "by": "me"}
            sample["seg.png"] = Image.fromarray(np.full((20, 40), number, np.uint8))
            shards.write(sample | {"features.npy": np.float32([number, 1]), "notes.pyd": {"a": (1, 2)}})
    actual = import_source(tmp_path, strict=True)
    assert (actual.info.layout, actual.info.splits) == ("webdataset", {"train": 5})
    assert actual.boxes == {
        f"some.folder/{n}": [("hat", 1, 2, 39, 19), ("cap", 30, 2, 35, 9)] for n in range(5)
    }
    assert bytes(actual.batch["image"][3]) == make_image_bytes(codec="PNG", seed=3)
    assert (
        actual.batch["label"].tolist()
        == [decode_mask(mask).max() for mask in actual.get_field("mask")]
        == list(range(5))
    )
    assert (actual.get_field("caption")[4], actual.get_field("by")[4]) == ("naïve 4", "me")
    assert (actual.get_field("features.npy")[4], actual.get_field("notes.pyd")[4]) == ([4, 1], {"a": [1, 2]})


@pytest.mark.parametrize("mode", ["w", "w:gz"])
@pytest.mark.parametrize("source", ["", "*.tar*", "s-{08..10}.tar*", "s-{08,09,10}.tar*"])
def test_directory_glob_and_brace_range(tmp_path, mode, source):
    suffix = ".tar.gz" if "gz" in mode else ".tar"
    write_files(
        tmp_path, {f"s-{8 + n:02}{suffix}": make_shard(range(2 * n, 2 * n + 2), mode) for n in range(3)}
    )
    actual = import_source(f"{tmp_path}/{source}", strict=True)
    assert (actual.names, actual.batch["label"].tolist()) == ([f"00{n}" for n in range(6)], [0, 1] * 3)
    subset = import_source(f"{tmp_path}/{source}", samples=3)
    assert [bytes(row) for row in subset.batch["image"]] == [
        make_image_bytes(seed=int(name)) for name in subset.names
    ]


def test_a_brace_range_names_the_shards_that_are_missing(tmp_path):
    write_files(tmp_path, {"0.tar": make_shard([0])})
    assert f"names 3 files, of which 2 are missing ({tmp_path}/1.tar" in get_import_error(
        f"{tmp_path}/{{0..2}}.tar"
    )


def test_the_output_of_img2dataset(tmp_path):
    pytest.importorskip("pyarrow")
    metadata = {"url": "http://example.com/a", "caption": "a cat", "key": "000000001", "error_message": None}
    members = {
        "000000001.jpg": make_image_bytes(),
        "000000001.json": json.dumps(metadata),
        "000000001.txt": "a cat",
    }
    files = {
        "00000.tar": make_tar(members),
        "00000.parquet": make_parquet([metadata] * 2),
        "00000_stats.json": {"count": 2},
    }
    actual = import_source(write_files(tmp_path, files), strict=True)
    assert (actual.get_field("caption"), actual.get_field("url")) == (["a cat"], ["http://example.com/a"])
    assert (actual.info.extras.keys(), actual.info.warnings) == ({"caption", "url", "key"}, [])


@pytest.mark.parametrize(
    ("members", "layout"),
    [
        ({"a.jpg": make_image_bytes(), "a.cls": "1"}, "webdataset"),
        ({"a.jpg": make_image_bytes(), "a.txt": "a cat"}, "webdataset"),
        ({"a.npy": make_npy(np.zeros((8, 8, 3), np.uint8)), "a.json": '{"label": 2}'}, "webdataset"),
        ({"a.jpg": make_image_bytes(), "a.txt": "0 0.5 0.5 0.1 0.1\n"}, "yolo"),
        (
            {
                "cat/a.jpg": make_image_bytes(),
                "cat/a.txt": "a cat",
                "dog/b.jpg": make_image_bytes(),
                "dog/b.txt": "a dog",
            },
            "folder",
        ),
        ({"a.jpg": make_image_bytes(), "b.jpg": make_image_bytes()}, "folder"),
    ],
)
def test_one_tar_file_is_a_shard_or_an_archive(tmp_path, members, layout):
    write_files(tmp_path, {"a.tar": make_tar(members)})
    assert import_source(tmp_path / "a.tar").info.layout == layout
    assert import_source(tmp_path / "a.tar", layout="webdataset").info.layout == "webdataset"


def test_archived_class_directories_are_not_shards(tmp_path):
    write_files(
        tmp_path,
        {
            name: make_tar({"cat/a.jpg": make_image_bytes(), "dog/b.jpg": make_image_bytes()})
            for name in ("a.tar", "b.tar")
        },
    )
    assert "holds archives" in get_import_error(tmp_path)


def test_non_sample_members_are_skipped_or_counted(tmp_path):
    members = {
        "__meta__/x.txt": "",
        "./._a.jpg": "x",
        "./a.JPG": make_image_bytes(),
        "./a.cls": "cat\n",
        "README": "x",
    }
    actual = import_source(write_files(tmp_path, {"0.tar": make_tar(members)}))
    assert (actual.names, actual.labels) == (["a"], ["cat"])
    assert actual.has_warning("have no suffix, skipped: 1 (README)")


def test_a_repeated_member_or_broken_json_is_named(tmp_path):
    write_files(
        tmp_path, {"a/0.tar": make_tar([("a.jpg", make_image_bytes()), ("a.cls", "1"), ("a.cls", "2")])}
    )
    assert "a file of the sample 'a' twice" in get_import_error(tmp_path / "a")
    write_files(tmp_path, {"b/0.tar": make_tar({"a.jpg": make_image_bytes(), "a.cls": "1", "a.json": "{"})})
    assert "0.tar is truncated or corrupt (a.json: " in get_import_error(tmp_path / "b")


def test_shard_truncated_between_samples_is_rejected(tmp_path):
    write_files(tmp_path, {"0.tar": (data := make_shard(range(3)))[: data.index(b"002.cls")]})
    assert "the end of the archive is missing" in get_import_error(tmp_path)
