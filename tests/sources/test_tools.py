import json

import pytest

from source_files import ENCODINGS, get_import_error, import_source, write_files

BOX = ("café", 4, 2, 24, 12)
TRIANGLE = [[4, 2], [24, 2], [4, 12]]
KITTI_ROW = "café 0.25 1 -1.5 4 2 24 12 1.5 1.6 3.9 1 2 30 0.1\n"


def make_labelme(*shapes, **overrides):
    return {"version": "5", "shapes": list(shapes), "imagePath": "a.jpg", "imageData": None} | overrides


def make_cvat(shapes):
    image = f'<image id="7" name="a.jpg" width="40" height="20" subset="Validation">{shapes}</image>'
    return f"<annotations>\n<version>1.1</version>\n{image}\n</annotations>"


def make_label_studio(*results, name="/data/upload/1/0a1b2c3d-a.jpg"):
    sized = [{"original_width": 40, "original_height": 20} | result for result in results]
    return [{"id": 7, "annotations": [{"result": sized}], "data": {"image": name}, "predictions": []}]


def make_region(kind, **value):
    return {"type": f"{kind}labels", "value": {f"{kind}labels": ["café"]} | value}


def make_createml(**box):
    return [{"image": "a.jpg", "annotations": [{"label": "café", "coordinates": box}]}]


FILES = {
    "labelme": (
        "a.json",
        make_labelme({"label": "café", "points": [[24, 12], [4, 2]], "shape_type": "rectangle"}),
    ),
    "cvat": ("annotations.xml", make_cvat('<box label="café" xtl="4" ytl="2" xbr="24" ybr="12"/>')),
    "label-studio": (
        "project.json",
        make_label_studio(make_region("rectangle", x=10, y=10, width=50, height=50)),
    ),
    "createml": ("boxes.json", make_createml(x=14, y=7, width=20, height=10)),
    "kitti": ("label_2/a.txt", KITTI_ROW),
}


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("layout", FILES)
def test_box_is_read_in_every_encoding(tmp_path, layout, encoding):
    file, content = FILES[layout]
    text = content if isinstance(content, str) else json.dumps(content, indent=1, ensure_ascii=False)
    result = import_source(write_files(tmp_path, {file: ENCODINGS[encoding](text), "images/a.jpg": None}))
    assert (result.info.layout, result.boxes, result.info.warnings) == (layout, {"a.jpg": [BOX]}, [])


@pytest.mark.parametrize(
    ("file", "content"),
    [
        ("a.json", make_labelme({"label": "café", "points": TRIANGLE}, flags={"day": True, "night": False})),
        ("x.xml", make_cvat('<polygon label="café" points="4,2;24,2;4,12"/><tag label="day"/>')),
        (
            "x.json",
            make_label_studio(
                make_region("polygon", points=[[10, 10], [60, 10], [10, 60]]),
                {"type": "choices", "value": {"choices": ["day"]}},
            ),
        ),
    ],
)
def test_a_polygon_and_a_label(tmp_path, file, content):
    result = import_source(write_files(tmp_path, {file: content, "a.jpg": None}), strict=True)
    assert (result.boxes, result.labels, result.get_field("polygons")) == (
        {"a.jpg": [BOX]},
        ["day"],
        [[[TRIANGLE]]],
    )


@pytest.mark.parametrize(
    ("file", "content", "box"),
    [
        (
            "x.xml",
            make_cvat('<box label="café" xtl="10" ytl="8" xbr="20" ybr="12" rotation="90"/>'),
            (13, 5, 17, 15),
        ),
        (
            "x.json",
            make_label_studio(make_region("rectangle", x=25, y=10, width=25, height=20, rotation=90)),
            (6, 2, 10, 12),
        ),
        (
            "a.json",
            make_labelme({"label": "café", "points": [[9, 9], [12, 13]], "shape_type": "circle"}),
            (4, 4, 14, 14),
        ),
    ],
)
def test_rotated_boxes_and_circles_give_their_bounding_box(tmp_path, file, content, box):
    assert import_source(write_files(tmp_path, {file: content, "a.jpg": None})).boxes == {
        "a.jpg": [("café", *box)]
    }


def test_cvats_subsets_and_attributes(tmp_path):
    age = '<attribute name="age">3</attribute>'
    box = f'<box label="a" xtl="1" ytl="1" xbr="2" ybr="2" occluded="1">{age}</box>'
    result = import_source(write_files(tmp_path, {"x.xml": make_cvat(box), "a.jpg": None}))
    assert [result.get_field(key)[0] for key in ("split", "source_id", "occluded", "age")] == [
        "val",
        7,
        [1],
        [3],
    ]


def test_kittis_labels_belong_to_their_own_camera(tmp_path):
    result = import_source(
        write_files(tmp_path, {"label_2/0.txt": KITTI_ROW, "image_2/0.png": None, "image_3/0.png": None})
    )
    assert (result.get_field("truncated"), result.get_field("location")) == ([[0.25]], [[[1, 2, 30]]])
    assert result.has_warning("not samples: 1 (image_3/0.png)")


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        ("a.json", make_labelme({"label": "a", "points": [[1]]}), "not valid LabelMe"),
        ("x.xml", make_cvat('<box label="a" xtl="1"/>'), "image a.jpg: 'ytl' is missing"),
        ("x.xml", make_cvat('<mask label="a" rle="1, 2"/>'), "of the type mask, skipped: 1"),
        ("x.json", make_label_studio(make_region("brush", rle=[1])), "of the type brushlabels, skipped: 1"),
        ("x.json", make_createml(x=1), "not valid Create ML"),
        ("a.txt", KITTI_ROW + "Car 1 2", "line 2"),
    ],
)
def test_error_names_the_invalid_annotation(tmp_path, file, content, cause):
    message = get_import_error(write_files(tmp_path, {file: content, "a.jpg": None}), strict=True)
    assert cause in message
    assert file in message


def test_cvat_subset_disambiguates_equal_names(tmp_path):
    box = '<box label="café" xtl="4" ytl="2" xbr="24" ybr="12"/>'
    text = make_cvat(box).replace("</annotations>", '<image name="a.jpg" subset="Train"/></annotations>')
    write_files(
        tmp_path, {"annotations.xml": text, "images/Train/a.jpg": None, "images/Validation/a.jpg": None}
    )
    assert import_source(tmp_path).boxes == {"images/Train/a.jpg": [], "images/Validation/a.jpg": [BOX]}


def test_labelme_image_path_disambiguates_equal_names(tmp_path):
    shape = {"label": "café", "points": [[4, 2], [24, 12]], "shape_type": "rectangle"}
    write_files(
        tmp_path,
        {"x/a.jpg": None, "y/a.jpg": None, "notes/1/a.json": make_labelme(imagePath="../../y/a.jpg")},
    )
    write_files(tmp_path, {"notes/2/a.json": make_labelme(shape, imagePath="..\\..\\x\\a.jpg")})
    assert import_source(tmp_path).boxes == {"x/a.jpg": [BOX], "y/a.jpg": []}


def test_a_renamed_key_of_labelme_replaces_no_other(tmp_path):
    write_files(tmp_path, {"a.jpg": None, "a.json": make_labelme(size=2, source_size=3)})
    result = import_source(tmp_path)
    assert (result.get_field("source_size_"), result.get_field("source_size")) == ([2], [3])
