import pytest

from source_files import get_import_error, import_source, make_image_bytes, write_files


@pytest.mark.parametrize(
    ("files", "labels", "splits"),
    [
        (["a.jpg", "b.jpg"], [None, None], {}),
        (["photos/a.jpg", "photos/b.jpg"], [None, None], {}),
        (["all/10/a.jpg", "all/2/a.jpg"], ["10", "2"], {}),
        (["bus/a.jpg", "train/b.jpg"], ["bus", "train"], {}),
        (
            ["test/a.jpg", "train/bus/b.jpg", "train/train/c.jpg"],
            [None, "bus", "train"],
            {"test": 1, "train": 2},
        ),
        (["cat/train/a.jpg", "dog/valid/b.jpg"], ["cat", "dog"], {"train": 1, "val": 1}),
        (["train/n1/images/a.jpg", "train/n2/images/b.jpg"], ["n1", "n2"], {"train": 2}),
        (
            ["Cats_train/a.jpg", "test-Cats/b.jpg", "hot_dogs_train/c.jpg"],
            ["Cats", "hot_dogs", "Cats"],
            {"train": 2, "test": 1},
        ),
        (["dev/a.jpg", "train/b.jpg"], [None, None], {"dev": 1, "train": 1}),
        (
            ["holdout/cat/a.jpg", "holdout/dog/b.jpg", "train/cat/c.jpg", "train/dog/d.jpg"],
            ["cat", "dog", "cat", "dog"],
            {"holdout": 2, "train": 2},
        ),
        (
            ["airport/a.jpg", "test_tube/b.jpg", "train station/c.jpg"],
            ["airport", "test_tube", "train station"],
            {},
        ),
        (["train_part1/a.jpg", "train_part2/b.jpg"], [None, None], {"train": 2}),
        (["new_test/a.jpg", "old_train/b.jpg"], [None, None], {"test": 1, "train": 1}),
        (["mask/a.jpg", "no_mask/a.jpg"], ["mask", "no_mask"], {}),
        (["masks/a_mask.jpg", "plain/a.jpg"], ["masks", "plain"], {}),
        (
            ["car/license-1.jpg", "license plate/a.jpg", "license/a.jpg"],
            ["car", "license plate", "license"],
            {},
        ),
        (
            ["ant/a.jpg", "bullet_train/a.jpg", "cat/a.jpg", "test_tube/a.jpg"],
            ["ant", "bullet_train", "cat", "test_tube"],
            {},
        ),
        (
            ["pred/pred/a.jpg", "seg_test/seg_test/sea/a.jpg", "seg_train/seg_train/ice/a.jpg"],
            [None, "sea", "ice"],
            {"pred": 1, "test": 1, "train": 1},
        ),
    ],
)
def test_classes_and_splits_are_inferred_from_directories(tmp_path, files, labels, splits):
    result = import_source(write_files(tmp_path, dict.fromkeys(files)))
    assert (result.info.layout, result.labels, result.info.splits) == ("folder", labels, splits)


def test_ignored_files_are_neither_samples_nor_classes(tmp_path):
    ignored_files = [
        "cat/._a.jpg",
        ".DS_Store",
        "__MACOSX/cat/a.jpg",
        "cat/Thumbs.db",
        ".ipynb_checkpoints/a.jpg",
    ]
    write_files(
        tmp_path, dict.fromkeys([*ignored_files, "cat/a.jpg", "dog/no suffix"]) | {"README.txt": "Hello"}
    )
    result = import_source(tmp_path)
    assert (result.names, result.info.label_names, result.info.warnings) == (
        ["a.jpg", "no suffix"],
        ("cat", "dog"),
        [],
    )


@pytest.mark.parametrize(
    ("photo", "mask"),
    [
        ("images/a.jpg", "masks/a.png"),
        ("images/a.jpg", "labels/a.png"),
        ("images/training/a.jpg", "annotations/training/a.png"),
        ("train/a.jpg", "train_masks/a_mask.png"),
        ("a.jpg", "a_mask.png"),
    ],
)
def test_masks_that_mirror_the_images_are_their_masks(tmp_path, photo, mask):
    data = make_image_bytes(codec="PNG", mode="P")
    result = import_source(write_files(tmp_path, {photo: None, mask: data}), strict=True)
    assert (result.names, result.labels, result.get_field("mask")) == (["a.jpg"], [None], [data])


def test_a_mask_goes_to_the_image_of_its_own_class(tmp_path):
    mask = make_image_bytes(codec="PNG", mode="L")
    write_files(tmp_path, dict.fromkeys(["train/good/0.png", "test/good/0.png", "test/broken/0.png"]))
    result = import_source(write_files(tmp_path, {"ground_truth/broken/0_mask.png": mask}))
    assert (result.labels, result.get_field("mask")) == (["broken", "good", "good"], [mask, None, None])


@pytest.mark.parametrize(
    ("mask", "cause"),
    [
        (make_image_bytes(20, 10, "PNG", mode="L"), "mask of a.jpg is 20×10, not 40×20"),
        (b"\x89PNG", "Unreadable masks"),
    ],
    ids=["size", "damage"],
)
def test_invalid_mask_is_reported(tmp_path, mask, cause):
    result = import_source(write_files(tmp_path, {"images/a.jpg": None, "masks/a.png": mask}))
    assert (result.get_field("mask"), result.has_warning(cause)) == ([None], True)
    message = get_import_error(tmp_path, strict=True)
    assert (cause in message, message.endswith("to go on without them.")) == (True, True)


def test_color_masks_keep_their_colors(tmp_path):
    result = import_source(
        write_files(tmp_path, {"images/a.jpg": None, "masks/a.png": make_image_bytes(codec="PNG")})
    )
    assert result.info.extras["mask"].dtype == "int32"


def test_sidecar_text_is_a_caption_unless_it_has_box_rows(tmp_path):
    files = {"a/1.jpg": None, "a/1.txt": "A cat, 2 dogs\n", "a/2.jpg": None}
    result = import_source(write_files(tmp_path, files | {"b/3.jpg": None, "b/3.txt": "cat 1 2 3 4"}))
    assert result.get_field("caption") == ["A cat, 2 dogs", "", ""]
    assert result.has_warning(
        "Annotations in .txt files that were not read, so no sample has what they say: 1 (b/3"
    )


def test_links_are_followed_once(tmp_path):
    write_files(tmp_path, {"elsewhere/a.jpg": None, "set/dog/b.jpg": None})
    (tmp_path / "set/cat").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "set/dog/loop").symlink_to(tmp_path / "set")
    (tmp_path / "set/dog/up").symlink_to(tmp_path)
    (tmp_path / "set/dog/gone.jpg").symlink_to(tmp_path / "nothing")
    (tmp_path / "set/dog/self.jpg").symlink_to(tmp_path / "set/dog/self.jpg")
    result = import_source(tmp_path / "set")
    assert (result.names, result.labels) == (["a.jpg", "b.jpg"], ["cat", "dog"])
    assert result.has_warning("gone.jpg")


@pytest.mark.parametrize(
    ("file", "content"),
    [
        ("a.json", {"regions": []}),
        ("a.mat", b"\0\1"),
        ("notes.txt", "see 1 a.jpg"),
        ("all.json", [["a.jpg", 1]]),
    ],
)
def test_unrecognized_annotations_are_reported_and_fail_strict(tmp_path, file, content):
    result = import_source(write_files(tmp_path, {"a.jpg": None, file: content}))
    assert (result.info.layout, result.has_warning(f"no sample has what they say: 1 ({file})")) == (
        "folder",
        True,
    )
    assert file in get_import_error(tmp_path, strict=True)
    assert import_source(tmp_path, strict=True, layout="folder").names == ["a.jpg"]


def test_other_files_are_counted_by_suffix_and_are_no_loss(tmp_path):
    files = {"a.jpg": None, "x.mp4": b"\0\1", "y.MP4": b"\0\1", "settings.json": {"epochs": 3}}
    assert import_source(write_files(tmp_path, files), strict=True).info.warnings == [
        "Other files (.json), which were not read: 1 (settings.json).",
        "Other files (.mp4), which were not read: 2 (x.mp4, y.MP4).",
    ]
