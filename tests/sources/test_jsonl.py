import json

import pytest

from source_files import get_import_error, import_source, write_files


def write_dataset(root, *rows):
    lines = "".join(
        json.dumps({"file_name": name} | row) + "\n"
        for name, row in zip(("a.jpg", "b.jpg"), rows, strict=True)
    )
    return write_files(root, {"train/metadata.jsonl": lines, "train/a.jpg": None, "train/b.jpg": None})


@pytest.mark.parametrize(
    "objects",
    [
        {"bbox": [[1, 2, 3, 4]], "categories": [5], "area": [12]},
        [{"bbox": [1, 2, 3, 4], "label": 5, "area": 12}],
    ],
)
def test_boxes_default_to_xywh_with_a_warning(tmp_path, objects):
    result = import_source(write_dataset(tmp_path, {"objects": objects}, {"objects": []}), strict=True)
    assert (result.boxes, result.get_field("area")) == (
        {"a.jpg": [("5", 1, 2, 4, 6)], "b.jpg": []},
        [[12], []],
    )
    assert result.has_warning("'objects.bbox' is read as xywh, the layout's usual order")
    assert import_source(tmp_path, box_format="xyxy").boxes["a.jpg"] == [("5", 1, 2, 3, 4)]


def test_labels_and_other_keys(tmp_path):
    result = import_source(
        write_dataset(tmp_path, {"label": ["cat", "ox"], "text": "Hi", "id": 7}, {"label": "ox", "id": 2**60})
    )
    assert (result.labels, result.get_field("labels")) == (["cat", "ox"], [[0, 1], [1]])
    assert (result.get_field("text"), result.get_field("source_id")) == (["Hi", None], [7, 2**60])


def test_a_renamed_key_replaces_no_other(tmp_path):
    row = {"id": 1, "source_id": "S", "size": 2, "source_size": 3, "original_size": [1024, 768]}
    result = import_source(write_dataset(tmp_path, row, row))
    assert {key: result.get_field(key)[0] for key in result.info.extras if key != "split"} == {
        "source_id_": 1,
        "source_id": "S",
        "source_size_": 2,
        "source_size": 3,
        "source_original_size": [1024, 768],
    }
    assert result.has_warning("The column id is kept as source_id_")


def test_polygons_and_keypoints_get_their_roles(tmp_path):
    objects = {"bbox": [[1, 2, 3, 4]], "segmentation": [[[1, 2, 4, 2, 4, 6]]], "keypoints": [[2, 3, 2] * 2]}
    result = import_source(write_dataset(tmp_path, {"objects": objects}, {}), strict=True)
    assert [result.info.extras[key].role for key in ("polygons", "keypoints")] == ["polygons", "points"]
    assert result.get_field("polygons") == [[[[[1, 2], [4, 2], [4, 6]]]], []]
    assert result.get_field("keypoints") == [[[[2, 3, 2], [2, 3, 2]]], []]


def test_error_names_the_invalid_line(tmp_path):
    ragged = {"objects": {"bbox": [[1, 2, 3, 4]], "categories": []}}
    assert "line 2: the lists under `objects`" in get_import_error(write_dataset(tmp_path, {}, ragged))


def test_boxes_that_fit_only_as_corners_are_read_as_corners(tmp_path):
    row = {"objects": {"bbox": [[25, 10, 38, 18]], "categories": [0]}}
    assert import_source(write_dataset(tmp_path, row, row)).boxes["a.jpg"] == [("0", 25, 10, 38, 18)]


def test_boxes_that_fit_in_several_orders_but_not_as_xywh_are_refused(tmp_path):
    row = {"objects": {"bbox": [[12, 12, 18, 18]], "categories": [0]}}
    assert "They could be xyxy or yxyx" in get_import_error(write_dataset(tmp_path, row, row))


def test_nan_is_valid_except_as_a_coordinate(tmp_path):
    nan = float("nan")
    result = import_source(write_dataset(tmp_path, {"label": "ox", "age": nan}, {"label": nan, "age": 2.5}))
    assert (result.batch["label"].tolist(), str(result.get_field("age"))) == ([0, -1], "[nan, 2.5]")
    for objects in {"bbox": [[1, 2, nan, 4]]}, {"bbox": [[1, 2, 3, 4]], "keypoints": [[nan, 1, 2]]}:
        error = get_import_error(write_dataset(tmp_path, {}, {"objects": objects}))
        assert "line 2: a coordinate is NaN" in error
