import json

import pytest

from source_files import (
    ENCODINGS,
    LFS_POINTER,
    get_import_error,
    import_source,
    make_image_bytes,
    write_files,
)

BOX = ("café", 1, 2, 4, 6.5)


def make_coco(name="a.jpg", key=1, **overrides):
    return {
        "images": [{"id": key, "file_name": name, "width": 40, "height": 20}],
        "annotations": [
            {"image_id": key, "category_id": 7, "bbox": [1, 2, 3, 4.5], "segmentation": [[1, 2]]}
        ],
        "categories": [{"id": 90, "name": "dog"}, {"id": 7, "name": "café"}],
    } | overrides


@pytest.mark.parametrize(
    ("file", "directory"),
    [
        ("x.json", ""),
        ("x.json", "images/"),
        ("annotations/instances_val2017.json", "val2017/"),
        ("annotations/instances_val.json", "images/val/"),
    ],
)
def test_images_are_resolved_from_a_directory_or_file_source(tmp_path, file, directory):
    write_files(tmp_path, {file: make_coco(), f"{directory}a.jpg": None})
    for source in (tmp_path, tmp_path / file):
        result = import_source(source)
        assert (result.info.layout, result.boxes, result.info.warnings) == ("coco", {"a.jpg": [BOX]}, [])


def test_custom_keys_do_not_overwrite_ids(tmp_path):
    images = [{"id": 1, "file_name": "a.jpg", "source_id": "flickr"}]
    boxes = [{"id": 5, "annotation_id": "x", "image_id": 1, "category_id": 7, "bbox": [1, 2, 3, 4]}]
    result = import_source(
        write_files(tmp_path, {"x.json": make_coco(images=images, annotations=boxes), "a.jpg": None})
    )
    expected_fields = {"source_id_": 1, "source_id": "flickr", "annotation_id_": [5], "annotation_id": ["x"]}
    assert {key: result.get_field(key)[0] for key in result.info.extras} == expected_fields | {
        "category_id": [7]
    }


def test_external_or_ambiguous_images_require_the_images_flag(tmp_path):
    write_files(tmp_path, {"set/x.json": make_coco(r"D:\data\a.jpg"), "far/a.jpg": None, "near/a.jpg": None})
    assert "--images" in get_import_error(tmp_path / "set")
    assert "could be any of far/a.jpg, near/a.jpg" in get_import_error(tmp_path)
    assert import_source(tmp_path / "set/x.json", images=tmp_path / "far").boxes == {"a.jpg": [BOX]}


def test_missing_image_is_not_replaced_by_one_of_the_same_name(tmp_path):
    images = [{"id": 1, "file_name": "cats/1.jpg"}, {"id": 2, "file_name": "cats/2.jpg"}]
    result = import_source(
        write_files(tmp_path, {"x.json": make_coco(images=images), "cats/2.jpg": None, "dogs/1.jpg": None})
    )
    assert (result.boxes, result.has_warning("missing, skipped: 1 (cats/1.jpg)")) == ({"2.jpg": []}, True)


@pytest.mark.parametrize("key", [0, "a-1", "007", 2**40, 2**64 + 1])
def test_ids_are_opaque(tmp_path, key):
    assert import_source(write_files(tmp_path, {"x.json": make_coco(key=key), "a.jpg": None})).boxes == {
        "a.jpg": [BOX]
    }


def test_unannotated_images_orphan_annotations_and_crowds(tmp_path):
    document = make_coco()
    document["images"].insert(0, {"id": 5, "file_name": "b.jpg"})
    document["annotations"] += [
        {"image_id": 9, "category_id": 7, "bbox": [0, 0, 1, 1]},
        {"image_id": "1", "category_id": 3, "bbox": ["0", 0, 2, 2], "iscrowd": 1},
    ]
    result = import_source(write_files(tmp_path, {"x.json": document, "a.jpg": None, "b.jpg": None}))
    assert result.boxes == {"a.jpg": [BOX, ("3", 0, 0, 2, 2)], "b.jpg": []}
    assert result.has_warning("without an image, skipped: 1 (image_id 9")
    assert result.has_warning("Crowd boxes, kept: 1")
    assert "image_id 9" in get_import_error(tmp_path, strict=True)


def test_splits_share_classes_by_name_and_companion_files_are_not_counted(tmp_path):
    other = make_coco(categories=[{"id": 7, "name": "dog"}])
    write_files(
        tmp_path, {"annotations/instances_train.json": make_coco(), "annotations/instances_val.json": other}
    )
    write_files(
        tmp_path,
        {"annotations/captions_val.json": make_coco(annotations=[]), "train/a.jpg": None, "val/a.jpg": None},
    )
    assert import_source(tmp_path).boxes == {"train/a.jpg": [BOX], "val/a.jpg": [("dog", *BOX[1:])]}
    assert import_source(tmp_path, split="val").names == ["val/a.jpg"]


def test_panoptic_masks_never_replace_images(tmp_path):
    write_files(
        tmp_path,
        {
            "annotations/x.json": make_coco(),
            "annotations/panoptic_val2017/a.png": make_image_bytes(codec="PNG"),
        },
    )
    assert "none of the annotated images" in get_import_error(tmp_path / "annotations/x.json")
    assert import_source(write_files(tmp_path, {"val2017/a.jpg": None}) / "annotations/x.json").boxes == {
        "a.jpg": [BOX]
    }


def test_a_long_preamble_does_not_hide_the_annotations(tmp_path):
    write_files(tmp_path, {"x.json": {"about": "word " * 5000} | make_coco(), "a.jpg": None})
    assert import_source(tmp_path).boxes == {"a.jpg": [BOX]}


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_resaved_files_read_the_same(tmp_path, encoding):
    data = ENCODINGS[encoding](json.dumps(make_coco(), indent=1, ensure_ascii=False))
    assert import_source(write_files(tmp_path, {"x.json": data, "a.jpg": None})).boxes == {"a.jpg": [BOX]}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (json.dumps(make_coco())[:90], "truncated"),
        (LFS_POINTER, "Git LFS pointer"),
        ("<html>Sign in</html>", "HTML page"),
        (
            make_coco(images=[{"id": 1, "file_name": "a.jpg"}, {"id": 1, "file_name": "b.jpg"}]),
            "two images have the id 1",
        ),
        (make_coco(annotations=[{"image_id": 1, "bbox": [1, 2, 3]}]), "4 numbers, not 3"),
        (make_coco(annotations=[{"image_id": 1, "bbox": [1, 2, 3, "x"]}]), "$.annotations[0].bbox[3]"),
        (make_coco(annotations=[{"image_id": 1, "bbox": [0.1, 0.2, 0.3, 0.4]}]), "--box-units fractions"),
    ],
)
def test_error_names_the_invalid_file(tmp_path, content, cause):
    message = get_import_error(write_files(tmp_path, {"x.json": content, "a.jpg": None}))
    assert "x.json" in message
    assert cause in message


@pytest.mark.parametrize(
    ("first", "second", "directories"),
    [("a/x.json", "b/x.json", "ab"), ("notes/test.json", "notes/train.json", ("test", "train"))],
)
def test_missing_image_is_not_taken_from_another_files_directory(tmp_path, first, second, directories):
    write_files(
        tmp_path,
        dict.fromkeys([f"{directories[0]}/2.jpg", f"{directories[1]}/1.jpg", f"{directories[1]}/2.jpg"]),
    )
    images = [{"id": 1, "file_name": "1.jpg"}, {"id": 2, "file_name": "2.jpg"}]
    result = import_source(
        write_files(
            tmp_path, {first: make_coco(images=images), second: make_coco(images=images, annotations=[])}
        )
    )
    assert (list(result.boxes.values()), result.has_warning("missing, skipped: 1")) == ([[], [], []], True)


def test_annotation_files_can_resplit_one_image_directory(tmp_path):
    files = {
        "train/a.jpg": None,
        "train/b.jpg": None,
        "train.json": make_coco(),
        "val.json": make_coco("b.jpg"),
    }
    write_files(tmp_path / "test-project", files)
    assert import_source(tmp_path, split="val").boxes == {"b.jpg": [BOX]}


def test_urls_and_no_break_spaces(tmp_path):
    categories = [{"id": 7, "name": "le\xa0cafe\u0301"}]
    write_files(
        tmp_path,
        {"a\xa0b.jpg": None, "x.json": make_coco("https://host/a%20b.jpg?v=2", categories=categories)},
    )
    assert import_source(tmp_path).boxes == {"a\xa0b.jpg": [("le café", *BOX[1:])]}


def test_two_categories_of_one_name_are_reported_if_both_are_used(tmp_path):
    document = make_coco(categories=[{"id": 7, "name": "crane"}, {"id": 8, "name": "crane"}])
    assert not import_source(write_files(tmp_path, {"a.jpg": None, "x.json": document})).info.warnings
    document["annotations"].append({"image_id": 1, "category_id": 8, "bbox": [1, 2, 3, 4]})
    assert import_source(write_files(tmp_path, {"x.json": document})).has_warning(
        "read as one class: 1 (crane)"
    )


def write_annotations(root, *annotations, **overrides):
    records = [{"image_id": 1, "category_id": 7} | annotation_fields for annotation_fields in annotations]
    return write_files(root, {"x.json": make_coco(annotations=records, **overrides), "a.jpg": None})


def test_filename_key_takes_precedence_over_id(tmp_path):
    write_files(
        tmp_path, {"x.json": make_coco(images=[{"id": 1, "filename": "2.jpg"}]), "1.jpg": None, "2.jpg": None}
    )
    assert import_source(tmp_path).boxes == {"2.jpg": [BOX]}
    assert "1.jpg" in get_import_error(tmp_path, strict=True)


@pytest.mark.parametrize(
    "annotation_fields",
    [
        {"bbox": [2, 4, 6, 8], "bbox_mode": 0},
        {"bbox": [2, 4, 4, 4], "bbox_mode": "BoxMode.XYWH_ABS"},
        {"bbox": [0.05, 0.2, 0.15, 0.4], "bbox_mode": 2},
        {"segmentation": [[2, 4, 3, 5, 2, 5], [6, 8, 5, 5, 5, 6]]},
        {"bbox": [], "segmentation": {"size": [20, 40], "counts": [44, 1, 62, 1, 692]}},
        {"keypoints": [2, 4, 1, 0, 0, 0, 6, 8, 2]},
    ],
)
def test_box_follows_bbox_mode_or_is_derived_from_points(tmp_path, annotation_fields):
    assert import_source(write_annotations(tmp_path, annotation_fields), strict=True).boxes == {
        "a.jpg": [("café", 2, 4, 6, 8)]
    }


@pytest.mark.parametrize(
    "name", ["/data/local-files/?d=images/my%20b.jpg", "my%20b.jpg", "s3://x/images/my b.jpg"]
)
def test_escaped_names(tmp_path, name):
    result = import_source(write_files(tmp_path, {"x.json": make_coco(name), "images/my b.jpg": None}))
    assert (result.boxes, result.info.warnings) == ({"my b.jpg": [BOX]}, [])


@pytest.mark.parametrize("name", ["cats/a.jpg", "a.png"])
def test_name_only_match_is_reported_and_never_used_twice(tmp_path, name):
    write_files(tmp_path, {"x.json": make_coco(name), "dogs/a.jpg": None})
    assert import_source(tmp_path).has_warning(f"dogs/a.jpg for {name}")
    images = [{"id": 1, "file_name": name}, {"id": 2, "file_name": "dogs/a.jpg"}]
    result = import_source(write_files(tmp_path, {"x.json": make_coco(images=images)}))
    assert (result.boxes, result.has_warning(f"missing, skipped: 1 ({name})")) == ({"a.jpg": []}, True)


def test_directory_of_copies_does_not_supply_missing_images(tmp_path):
    images = [{"id": 1, "file_name": "a.jpg"}, {"id": 2, "file_name": "b.jpg"}]
    write_files(tmp_path, dict.fromkeys(["images/b.jpg", "small/a.jpg", "small/b.jpg"]))
    result = import_source(write_files(tmp_path, {"x.json": make_coco(images=images)}))
    assert (result.names, result.has_warning("missing, skipped: 1 (a.jpg)")) == (["b.jpg"], True)


def test_every_field_is_kept(tmp_path):
    rle = {"size": [20, 40], "counts": [44, 1, 755]}
    first = {
        "id": 5,
        "bbox": [1, 2, 3, 4],
        "area": 6.5,
        "segmentation": [[1, 2, 3.25, 4, 5, 6]],
        "size": "big",
    }
    crowd = {"id": 6, "bbox": [0, 0, 9, 9], "area": 1, "segmentation": rle, "iscrowd": 1, "category_id": 90}
    images = [{"id": 1, "file_name": "a.jpg", "license": 3, "gps": {"north": 1.5}}]
    result = import_source(
        write_annotations(tmp_path, first, crowd, images=images, info={"year": 1}), strict=True
    )
    assert {key: result.get_field(key)[0] for key in result.info.extras} == {
        "source_id": 1,
        "license": 3,
        "gps": {"north": 1.5},
        "annotation_id": [5, 6],
        "category_id": [7, 90],
        "area": [6.5, 1],
        "crowd": [False, True],
        "polygons": [[[[1, 2], [3.25, 4], [5, 6]]], []],
        "rle": [None, rle],
        "source_size": ["big", None],
    }
    assert result.has_warning("kept as source_NAME: 1 (size)")
    metadata = result.info.extras["category_id"].about
    assert (metadata["categories"], metadata["info"]) == (make_coco()["categories"], {"year": 1})


def test_keypoints_and_captions_join_the_instances(tmp_path):
    people = make_coco(categories=[{"id": 7, "name": "café", "keypoints": ["left_eye", "right_eye"]}])
    people["annotations"][0]["keypoints"] = [1, 2, 2, 0, 0, 0]
    captions = make_coco(
        annotations=[{"id": n, "image_id": 1, "caption": text} for n, text in enumerate("AB")]
    )
    files = {
        "instances_val.json": make_coco(),
        "person_keypoints_val.json": people,
        "captions_val.json": captions,
    }
    result = import_source(write_files(tmp_path, files | {"a.jpg": None}), strict=True)
    assert (result.boxes, result.get_field("captions")) == ({"a.jpg": [BOX]}, [["A", "B"]])
    assert result.get_field("keypoints") == [[[[1, 2, 2], [0, 0, 0]]]]
    assert result.info.extras["keypoints"].flips == ((1, 0),)


@pytest.mark.parametrize(
    ("annotation_fields", "cause"),
    [
        ({"keypoints": [1, 2, 2, 3]}, "each of 2 points, skipped: 1 (annotation 4 of a.jpg has 4 numbers)"),
        ({"segmentation": [[1, 2, 3]]}, "not pairs of x and y"),
        ({"segmentation": "none"}, "neither polygons nor run lengths"),
        ({"segmentation": {"size": [20, 40], "counts": [1]}}, "do not add up"),
        ({"segmentation": {"size": [2, 4], "counts": [8]}}, "a.jpg is 4×2, not 40×20"),
    ],
)
def test_invalid_field_is_reported_and_its_box_is_kept(tmp_path, annotation_fields, cause):
    categories = [{"id": 7, "name": "café", "keypoints": ["head", "tail"]}]
    result = import_source(
        write_annotations(
            tmp_path, {"id": 4, "bbox": [1, 2, 3, 4.5]} | annotation_fields, categories=categories
        )
    )
    assert (result.boxes, result.has_warning(cause)) == ({"a.jpg": [BOX]}, True)
    assert cause in get_import_error(tmp_path, strict=True)
    assert import_source(tmp_path, strict=True, fields="none").boxes == {"a.jpg": [BOX]}


def test_strict_rejects_only_invalid_fields_that_are_selected(tmp_path):
    box = {"bbox": [1, 2, 3, 4.5], "segmentation": [[1, 2, 3, 4, 5, 6]]}
    categories = [{"id": 7, "name": "café", "keypoints": ["head"]}]
    write_annotations(
        tmp_path, box | {"keypoints": [1, 2, 2]}, box | {"keypoints": [1]}, categories=categories
    )
    assert "Keypoint lists" in get_import_error(tmp_path, strict=True, fields="keypoints")
    assert list(import_source(tmp_path, strict=True, fields="polygons").info.extras) == ["polygons"]


def test_predictions_beside_ground_truth_are_dropped(tmp_path):
    write_annotations(tmp_path, {"bbox": [5, 5, 5, 5], "score": 0.4})
    assert import_source(tmp_path).has_warning("may be a model's predictions")
    result = import_source(write_files(tmp_path, {"z.json": make_coco()}))
    assert (result.boxes, result.has_warning("predictions, skipped: 1 (x.json)")) == ({"a.jpg": [BOX]}, True)


def test_only_a_whole_word_names_another_task(tmp_path):
    write_files(
        tmp_path,
        {"a.jpg": None, "b.jpg": None, "cars.json": make_coco(), "stuffed_toys.json": make_coco("b.jpg")},
    )
    assert import_source(tmp_path, strict=True).names == ["a.jpg", "b.jpg"]


def write_one_box_dataset(root, bbox, **keys):
    document = {
        "images": [{"id": 1, "file_name": "a.jpg", "width": 40, "height": 20}],
        "annotations": [{"image_id": 1, "category_id": 1, "bbox": bbox}],
        "categories": [{"id": 1, "name": 'a "NaN'}],
    }
    return write_files(root, {"instances.json": document | keys, "a.jpg": None})


def test_nan_is_valid_except_as_a_coordinate(tmp_path):
    source = write_one_box_dataset(tmp_path, [1, 2, 3, 4], info={"loss": [float("nan"), -float("inf")]})
    assert import_source(source).boxes == {"a.jpg": [('a "NaN', 1, 2, 4, 6)]}
    assert "bbox[2]" in get_import_error(write_one_box_dataset(tmp_path, [1, 2, float("nan"), 4]))


def test_boxes_that_fit_only_as_corners_need_a_box_format(tmp_path):
    assert "--box-format xyxy" in get_import_error(write_one_box_dataset(tmp_path, [25, 10, 38, 18]))
    assert import_source(tmp_path, box_format="xyxy").boxes["a.jpg"][0][1:] == (25, 10, 38, 18)
