import io

import numpy as np
import pytest
from PIL import Image, ImageOps

from formatbench.sources.annotations.yolo import labels
from skips import NotApplicable
from source_files import ENCODINGS, get_import_error, import_source, make_image_bytes, write_files

ROW = "1 0.5 0.5 0.5 0.2\n"
BOX_CORNERS = (10, 8, 30, 12)


def write_dataset(root, rows=ROW, **files):
    return write_files(root, {"train/images/a.jpg": None, "train/labels/a.txt": rows} | files)


@pytest.mark.parametrize(
    ("files", "name"),
    [
        ({"data.yaml": "train: ../train/images\nnames: [cat, dog]"}, "dog"),
        ({"data.yaml": "names:\n  1: no\n  0: yes"}, "no"),
        ({"obj.names": "#\nhot dog\n"}, "hot dog"),
        ({"train/labels/classes.txt": "cat\ndog\n"}, "dog"),
        ({"sets/mine.yml": "names: [a, b]"}, "b"),
        ({}, "1"),
    ],
)
def test_class_names(tmp_path, files, name):
    result = import_source(write_dataset(tmp_path, **files))
    assert (result.info.layout, result.boxes, result.info.warnings) == (
        "yolo",
        {"a.jpg": [(name, *BOX_CORNERS)]},
        [],
    )


@pytest.mark.parametrize(
    "row",
    [
        "1 0.25 0.4 0.75 0.4 0.5 0.6",
        "1 0.25 0.4 0.75 0.4 0.75 0.6 0.25 0.6 0.97",
        "1 0.5 0.5 0.5 0.2 0.97",
        "1 0.5 0.5 0.5 0.2 0.3 0.45 2 0 0 0",
        "1.0\t5e-1\t0,5  .5 0.2",
        "1,0.5,0.5,0.5,0.2",
    ],
    ids=["polygon", "polygon and confidence", "confidence", "pose", "spelling", "commas"],
)
def test_rows_of_every_kind_mixed_with_a_box(tmp_path, row):
    assert import_source(write_dataset(tmp_path, ROW + row)).boxes == {"a.jpg": [("1", *BOX_CORNERS)] * 2}


def test_poses_without_visibility_need_the_config_or_the_flag(tmp_path):
    write_dataset(tmp_path, "1 0.5 0.5 0.5 0.2 0.3 0.45 0.6 0.55 0.4 0.5\n" * 3)
    assert "--box-format" in get_import_error(tmp_path)
    assert import_source(tmp_path, box_format="cxcywh").boxes["a.jpg"][0] == ("1", *BOX_CORNERS)
    assert import_source(tmp_path, box_format="xyxy").boxes["a.jpg"][0] == ("1", 12, 4, 24, 11)
    assert import_source(write_files(tmp_path, {"data.yaml": "kpt_shape: [3, 2]"})).boxes["a.jpg"][0] == (
        "1",
        *BOX_CORNERS,
    )


def test_empty_and_missing_labels_and_orphans(tmp_path):
    files = {"train/images/b.jpg": None, "train/labels/b.txt": "", "train/images/c.jpg": None}
    result = import_source(
        write_dataset(tmp_path, **files, **{"train/labels/d.txt": ROW, "test/images/d.jpg": None})
    )
    assert result.boxes == {"a.jpg": [("1", *BOX_CORNERS)], "b.jpg": [], "c.jpg": [], "d.jpg": []}
    assert result.has_warning("Label files without an image, skipped: 1 (train/labels/d.txt)")


def test_darknet_lists_give_splits(tmp_path):
    write_files(tmp_path, {"obj/a.jpg": None, "obj/a.txt": ROW, "obj/b.jpg": None, "obj/b.txt": ROW})
    write_files(
        tmp_path,
        {"train.txt": "data/obj/a.jpg\n", "valid.txt": "C:\\data\\obj\\b.jpg\n", "obj.data": "classes=2"},
    )
    assert import_source(tmp_path, split="val").names == ["b.jpg"]
    assert import_source(tmp_path / "obj.data").info.splits == {"train": 1, "val": 1}


def test_a_config_leads_to_its_data(tmp_path):
    write_files(
        tmp_path, {"sets/x/images/day/a.jpg": None, "sets/x/labels/day/a.txt": ROW, "sets/y/b.jpg": None}
    )
    write_files(tmp_path, {"code/x.yaml": "path: ../sets/x\nval: images/day\nnames: [cat, dog]"})
    result = import_source(tmp_path / "code/x.yaml")
    assert (result.boxes, result.info.splits) == ({"a.jpg": [("dog", *BOX_CORNERS)]}, {"val": 1})


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_resaved_files_read_the_same(tmp_path, encoding):
    save = ENCODINGS[encoding]
    write_dataset(tmp_path, save(ROW * 2), **{"data.yaml": save("nc: 2\nnames:\n- a\n- café\n")})
    assert import_source(tmp_path).boxes == {"a.jpg": [("café", *BOX_CORNERS)] * 2}


def test_invalid_rows_are_reported_and_pixels_require_the_flag(tmp_path):
    assert "a.txt, line 2" in get_import_error(write_dataset(tmp_path, ROW + "1 0.5 0.5 0.5"))
    assert "a.txt, line 1" in get_import_error(write_dataset(tmp_path, "0.5 0.5 0.5 0.2 1"))
    assert "--box-units pixels" in get_import_error(write_dataset(tmp_path, "1 20 10 20 4"))
    assert import_source(tmp_path, box_units="pixels").boxes == {"a.jpg": [("1", *BOX_CORNERS)]}


@pytest.mark.parametrize("project_name", ["my_training_data", "test-project", "face-masks"])
def test_project_name_does_not_affect_splits_or_masks(tmp_path, project_name):
    files = {"images/train/a.jpg": None, "images/val/b.jpg": None, "images/test/c.jpg": None}
    files |= {"labels/train/a.txt": ROW, "labels/val/b.txt": ROW}
    write_files(tmp_path / project_name, files)
    assert import_source(tmp_path).info.splits == {"train": 1, "val": 1, "test": 1}
    assert import_source(tmp_path, split="val").boxes == {"b.jpg": [("1", *BOX_CORNERS)]}


def test_the_plots_of_a_training_run_are_not_samples(tmp_path):
    result = import_source(
        write_dataset(tmp_path, **{"runs/detect/train/train_batch0.jpg": None, "test/b.jpg": None})
    )
    assert (result.names, result.has_warning("not samples: 1 (runs/")) == (["b.jpg", "a.jpg"], True)


@pytest.mark.parametrize(
    ("file", "first", "second"),
    [("labels/classes.txt", "cat\ndog", "dog\ncat"), ("data.yaml", "names: [cat, dog]", "names: [dog, cat]")],
)
def test_each_directory_uses_its_own_class_list(tmp_path, file, first, second):
    files = {"val/images/b.jpg": None, "val/labels/b.txt": ROW, f"train/{file}": first, f"val/{file}": second}
    result = import_source(write_dataset(tmp_path, **files))
    assert result.boxes == {"a.jpg": [("dog", *BOX_CORNERS)], "b.jpg": [("cat", *BOX_CORNERS)]}
    assert (result.info.class_names, result.has_warning("matched by name")) == (("cat", "dog"), True)


def test_short_lists_of_symbols_and_no_break_spaces(tmp_path):
    assert import_source(write_dataset(tmp_path, **{"obj.names": "€\n£\n"})).info.class_names == ("€", "£")
    assert import_source(
        write_dataset(tmp_path, **{"obj.names": "a\nle\xa0cafe\u0301\xa0"})
    ).info.class_names == (
        "a",
        "le café",
    )


def test_long_rows_are_not_polygons_when_called_xywh(tmp_path):
    write_dataset(tmp_path, "4,8,10,6,1,4,0,0")
    assert "too many numbers" in get_import_error(tmp_path, box_units="pixels", box_format="xywh")


def write_two_splits(root, config):
    write_files(root, {f"images/{name}.jpg": None for name in ("train2017/a", "test/b")})
    return write_files(root, {"labels/train2017/a.txt": ROW, "labels/test/b.txt": ROW, "data.yaml": config})


@pytest.mark.parametrize("split_path", ["images/train2017", "images/elsewhere"])
def test_stock_config_class_names_are_ignored(tmp_path, split_path):
    write_two_splits(tmp_path, "").joinpath("data.yaml").unlink()
    write_files(
        tmp_path, {"coco8.yaml": f"path: ../sets/coco8\ntrain: {split_path}\nnames: [person, bicycle]"}
    )
    result = import_source(tmp_path)
    assert (result.info.class_names, result.has_warning("were not used: 1 (coco8.yaml)")) == (
        ("0", "1"),
        True,
    )
    write_files(tmp_path, {"pets.yaml": "train: images\nnames: [cat, dog]"})
    assert import_source(tmp_path).info.class_names == ("cat", "dog")


def test_explicit_config_with_missing_paths_is_rejected(tmp_path):
    assert "not here" in get_import_error(
        write_two_splits(tmp_path, "train: images/day\nnames: [a]") / "data.yaml"
    )


@pytest.mark.parametrize(
    "start", ["path: /content/pets\ntrain: ", "train: /content/pets/", "train: C:\\pets\\"]
)
def test_a_config_from_another_machine_is_followed(tmp_path, start):
    result = import_source(write_two_splits(tmp_path, f"{start}images/train2017\nnames: [cat, dog]"))
    assert result.boxes == {"a.jpg": [("dog", *BOX_CORNERS)]}


def test_the_config_defines_images_and_splits_and_other_names_stay_valid(tmp_path):
    write_two_splits(tmp_path, "train: images/train2017\nval: images/train2017\ntest:\nnames: [cat, dog]")
    for source in (tmp_path, tmp_path / "data.yaml"):
        result = import_source(source)
        assert (result.info.splits, result.get_field("split")) == ({"train": 1, "val": 1}, ["train,val"])
        assert result.has_warning("does not list, which are not samples: 1 (images/test/b.jpg)")
        assert import_source(source, split="train2017").names == ["a.jpg"]
        assert import_source(source, split="test").boxes == {"b.jpg": [("dog", *BOX_CORNERS)]}
    assert "b.jpg" in get_import_error(tmp_path, strict=True)
    assert import_source(tmp_path / "data.yaml", strict=True).names == ["a.jpg"]


def test_config_splits_override_directory_names(tmp_path):
    write_files(
        tmp_path, {"images/val/c.jpg": None, "val.txt": "./images/test/b.jpg\n./images/test/gone.jpg"}
    )
    write_two_splits(tmp_path, "train: [images/train2017, images/val]\nval: val.txt")
    result = import_source(tmp_path, split="val")
    assert (result.names, result.has_warning("missing, skipped: 1 (./images/test/gone.jpg)")) == (
        ["b.jpg"],
        True,
    )
    assert import_source(tmp_path, split="train").names == ["a.jpg", "c.jpg"]


def test_background_images_take_no_labels_from_images_of_the_same_name(tmp_path):
    write_files(tmp_path, {"images/dogs/1.jpg": None, "images/empty/1.jpg": None, "labels/dogs/1.txt": ROW})
    result = import_source(write_files(tmp_path, {"data.yaml": "train: images"}))
    assert result.boxes == {"images/dogs/1.jpg": [("1", *BOX_CORNERS)], "images/empty/1.jpg": []}


@pytest.mark.parametrize("directory", ["runs/detect/predict/labels", "output"])
def test_saved_predictions_are_not_labels(tmp_path, directory):
    result = import_source(write_dataset(tmp_path, **{"test/images/b.jpg": None, f"{directory}/b.txt": ROW}))
    assert (result.boxes["b.jpg"], result.has_warning(f"{directory}/b.txt")) == ([], True)


def test_scores_mark_predictions_in_a_nonstandard_layout(tmp_path):
    result = import_source(
        write_files(tmp_path, {"pics/a.jpg": None, "truth/a.txt": ROW, "out/a.txt": "0 .1 .1 .1 .1 0.9"})
    )
    assert (result.boxes, result.has_warning("predictions, skipped: 1 (out)")) == (
        {"a.jpg": [("1", *BOX_CORNERS)]},
        True,
    )


def test_polygons_and_scores_are_kept_in_pixels(tmp_path):
    result = import_source(write_dataset(tmp_path, ROW + "0 0.25 0.5 0.75 0.5 0.5 1 0.5"))
    assert result.get_field("polygons") == [[[], [[[10, 10], [30, 10], [20, 20]]]]]
    assert result.get_field("score")[0][1] == 0.5


@pytest.mark.parametrize(("numbers", "points"), [(3, "0.25 0.5 2 0 0 0"), (2, "0.25 0.5 0 0")])
def test_poses_are_kept_with_their_flips(tmp_path, numbers, points):
    config = {"data.yaml": f"kpt_shape: [2, {numbers}]\nflip_idx: [1, 0]"}
    result = import_source(
        write_dataset(tmp_path, f"{ROW.strip()} {points}\n{ROW.strip()} 0.5 0.5", **config)
    )
    assert result.get_field("keypoints") == [[[[10, 10, 2], [0, 0, 0]], [[0, 0, 0]] * 2]]
    assert result.info.extras["keypoints"].flips == ((1, 0),)
    assert "a.txt has 2 numbers" in get_import_error(tmp_path, strict=True)


@pytest.mark.parametrize("orientation", [3, 6])
def test_boxes_refer_to_the_exif_oriented_image(tmp_path, orientation):
    data = make_image_bytes(orientation=orientation)
    result = import_source(write_dataset(tmp_path, **{"train/images/a.jpg": data}))
    assert np.array_equal(result.decoded_images[0], ImageOps.exif_transpose(Image.open(io.BytesIO(data))))
    assert result.boxes["a.jpg"] == [("1", *(BOX_CORNERS if orientation == 3 else (5, 16, 15, 24)))]
    assert import_source(tmp_path, exif="ignore").boxes["a.jpg"] == [("1", *BOX_CORNERS)]


def test_config_does_not_apply_to_a_sibling_dataset(tmp_path):
    write_dataset(tmp_path / "pets", **{"data.yaml": "train: train/images\nnames: [cat, dog]"})
    write_files(tmp_path / "farm", {"pics/b.jpg": None, "annotations/b.txt": ROW, "obj.names": "ox\nhen"})
    assert import_source(tmp_path, strict=True).boxes == {
        "b.jpg": [("hen", *BOX_CORNERS)],
        "a.jpg": [("dog", *BOX_CORNERS)],
    }


def test_subset_has_the_same_boxes_and_reads_few_other_files(tmp_path, monkeypatch):
    monkeypatch.setattr(labels, "_PROBE_FILE_COUNT", 1)
    write_files(tmp_path, {f"images/{n}.jpg": None for n in range(9)} | {"obj.names": "cat\ndog"})
    write_files(tmp_path, {f"labels/{n}.txt": f"{n % 2} 0.5 0.5 0.{n + 1} 0.2" for n in range(9)})
    all_boxes, opened, original_read_rows = import_source(tmp_path).boxes, set(), labels.read_rows
    monkeypatch.setattr(
        labels, "read_rows", lambda path, options: opened.add(path.stem) or original_read_rows(path, options)
    )
    subset_boxes = import_source(tmp_path, samples=3).boxes
    assert subset_boxes.items() < all_boxes.items()
    assert opened == {"0", *(name[0] for name in subset_boxes)}


def test_naming_some_labels_reads_only_their_images(tmp_path):
    write_files(
        write_two_splits(tmp_path, "train: images/train2017\nval: images/test"), {"images/test/c.jpg": None}
    )
    assert import_source(tmp_path / "labels/test").names == ["b.jpg", "c.jpg"]
    assert import_source(tmp_path / "labels/test/b.txt").names == ["b.jpg"]


def test_masks_in_a_declared_directory_and_unrelated_yaml(tmp_path):
    mask = make_image_bytes(codec="PNG", mode="L")
    result = import_source(
        write_dataset(tmp_path, **{"data.yaml": "train: train", "train/masks/a.png": mask, "ci.yml": "a: ["})
    )
    assert (result.names, result.get_field("mask"), result.has_warning("ci.yml is not valid")) == (
        ["a.jpg"],
        [mask],
        True,
    )


def test_empty_captions_are_not_labels(tmp_path):
    result = import_source(
        write_files(tmp_path, {"cat/a.jpg": None, "cat/a.txt": "", "dog/b.jpg": None, "dog/b.txt": "A dog"})
    )
    assert (result.labels, result.get_field("caption")) == (["cat", "dog"], ["", "A dog"])


@pytest.mark.parametrize(
    ("file", "start"),
    [
        ("mine.yaml", "path: pets\nval: "),
        ("mine.yaml", "path: ../datasets/pets\nval: "),
        ("datasets/mine.yaml", "path: /content/pets\nval: "),
        ("configs/mine.yaml", "path: datasets/pets\nval: "),
        ("yolov5/data/mine.yaml", "val: ../datasets/pets/"),
    ],
)
def test_config_path_is_resolved_from_the_training_directory(tmp_path, file, start):
    write_files(tmp_path / "datasets/pets", {"images/day/a.jpg": None, "labels/day/a.txt": ROW})
    write_files(tmp_path, {file: f"{start}images/day\nnames: [cat, dog]"})
    for result in map(import_source, (tmp_path, tmp_path / file)):
        assert (result.boxes, result.info.splits) == ({"a.jpg": [("dog", *BOX_CORNERS)]}, {"val": 1})


@pytest.mark.parametrize(
    ("file", "dataset_path", "name"),
    [("data.yaml", "pets", "dog"), ("data.yaml", "pets/train", "1"), ("coco.yaml", "coco", "1")],
)
def test_bare_images_suffix_matches_only_for_the_datasets_config(tmp_path, file, dataset_path, name):
    config = f"train: /content/{dataset_path}/images\nnames: [cat, dog]"
    write_files(tmp_path, {"images/a.jpg": None, "labels/a.txt": ROW, file: config})
    assert import_source(tmp_path).boxes == {"a.jpg": [(name, *BOX_CORNERS)]}


@pytest.mark.parametrize("file", ["coco.yaml", "cfg/coco.yaml"])
def test_class_list_takes_precedence_over_an_unrelated_config(tmp_path, file):
    write_files(tmp_path, {"images/a.jpg": None, "labels/a.txt": ROW, file: "names: [person, bicycle]"})
    assert import_source(write_files(tmp_path, {"classes.txt": "cat\ndog"})).info.class_names == (
        "cat",
        "dog",
    )


def test_a_label_file_may_keep_its_images_suffix(tmp_path):
    write_files(
        tmp_path, {"images/a.jpg": None, "labels/a.jpg.txt": ROW, "images/b.jpg": None, "labels/b.txt": ""}
    )
    assert import_source(tmp_path, strict=True).boxes == {"a.jpg": [("1", *BOX_CORNERS)], "b.jpg": []}


@pytest.mark.parametrize(("upper", "lower"), [("aB", "ab"), ("A/1", "a/1")])
@pytest.mark.parametrize("both", [False, True])
def test_names_that_differ_only_in_case_keep_their_own_labels(tmp_path, upper, lower, both):
    files = {f"images/{upper}.jpg": None, f"images/{lower}.jpg": None, "data.yaml": "train: images"}
    write_files(
        tmp_path, files | {f"labels/{lower}.txt": ROW} | ({f"labels/{upper}.txt": ROW * 2} if both else {})
    )
    if len(list(tmp_path.rglob("*.jpg"))) == 1:
        raise NotApplicable("the filesystem ignores case")
    assert list(map(len, import_source(tmp_path).boxes.values())) == [2 * both, 1]


def test_a_label_in_another_case_is_found_if_no_image_is_spelled_like_it(tmp_path):
    write_files(tmp_path, {"Images/IMG_1.JPG": None, "Labels/img_1.txt": ROW, "Images/b.jpg": None})
    assert import_source(write_files(tmp_path, {"Labels/b.txt": ""})).boxes["IMG_1.JPG"] == [
        ("1", *BOX_CORNERS)
    ]
