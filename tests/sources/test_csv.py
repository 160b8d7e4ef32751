import pytest

from source_files import ENCODINGS, get_import_error, import_source, make_voc_xml, write_files

VALID_TABLE = "filename,width,height,class,xmin,ymin,xmax,ymax\na.jpg,40,20,café,2,4,12.5,14\n"
BOXES = {"a.jpg": [("café", 2, 4, 12.5, 14)]}


def write_table(root, content):
    return write_files(root, {"boxes.csv": content, "images/a.jpg": None})


@pytest.mark.parametrize(
    "content",
    [
        *(save(VALID_TABLE) for save in ENCODINGS.values()),
        "YMax, X_Max, Label ,Y Min,XMin,Image Path\n14, 12.5, café ,4,2,C:\\set\\a.jpg\n",
        "Boxes, March\n\nimage;label;x1;y1;x2;y2;\na.jpg;café;2;4;12,5;14;\n;;;;;;\n",
        "filename,width,height,class,xmin,ymin,obj_width,obj_height\na.jpg,40,20,café,2,4,10.5,10\n",
        "Width,Height,Roi.X1,Roi.Y1,Roi.X2,Roi.Y2,ClassId,Path\n40,20,2,4,12.5,14,café\xa0,a.jpg\n",
        "sep=;\nimage;label;x0;y0;x1;y1\na.jpg;café;2;4;12.5;14\n",
        "image_id\tcell_type\tleft\ttop\twidth\theight\na\tcafé\t2\t4\t10.5\t10\n",
        "file,width,height,name,bbox_x,bbox_y,bbox_width,bbox_height\na.jpg,40,20,café,2,4,10.5,10\n",
        "image,class,x_center,y_center,w,h\na.jpg,café,7.25,9,10.5,10\n",
        "ImageID,LabelName,XMin,XMax,YMin,YMax\na,café,0.05,0.3125,0.2,0.7\n",
    ],
)
def test_columns_are_read_by_name(tmp_path, content):
    write_table(tmp_path, content)
    assert import_source(tmp_path).boxes == import_source(tmp_path / "boxes.csv").boxes == BOXES


@pytest.mark.parametrize(
    ("content", "flag", "options"),
    [
        ('image,class,bbox\na.jpg,café,"[2, 4, 10.5, 10]"\n', "--box-format", {"box_format": "xywh"}),
        ("a.jpg,2,4,12.5,14,café\n", "--box-format", {"box_format": "xyxy"}),
        ("image,class,x,y,w,h\na.jpg,café,.18125,.45,.2625,.5\n", "--box-format", {"box_format": "cxcywh"}),
        (
            "Bild;Art;l;o;r;u\na.jpg;café;2;4;12,5;14\n",
            "--box-key",
            {"image_key": "Bild", "label_key": "Art", "box_key": "l,o,r,u", "box_format": "xyxy"},
        ),
    ],
)
def test_ambiguous_table_error_names_the_required_flag(tmp_path, content, flag, options):
    assert flag in get_import_error(write_table(tmp_path, content) / "boxes.csv")
    assert import_source(tmp_path / "boxes.csv", **options).boxes == BOXES


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("a.jpg,40,20,cat,2,4,12,5,14", "9 cells under a header of 8"),
        ("a.jpg,40,20,cat,2,4,12", "a box needs four numbers"),
        (",40,20,cat,2,4,12,14", "names no image"),
    ],
)
def test_error_names_the_invalid_row(tmp_path, row, cause):
    message = get_import_error(write_table(tmp_path, VALID_TABLE + row))
    assert "boxes.csv, line 3" in message
    assert cause in message


def test_thousands_separators_are_read_only_where_the_decimal_mark_is_known(tmp_path):
    header = "image;class;x1;y1;x2;y2\n"
    for row in ("1.024;2;1.200,5;3", "1,024;2;1,200.5;3", "1 024;2;1\xa0200,5;3"):
        assert import_source(write_table(tmp_path, f"{header}a;x;{row}")).boxes == {
            "a.jpg": [("x", 1024, 2, 1200.5, 3)]
        }
    assert "line 2: 1,024 may hold" in get_import_error(write_table(tmp_path, f"{header}a;x;1,024;2;3;4"))


def test_rows_without_a_box_or_without_an_image(tmp_path):
    result = import_source(
        write_files(
            write_table(tmp_path, VALID_TABLE + "b.jpg,40,20,,,,,\nc.jpg,40,20,x,1,1,2,2"),
            {"images/b.jpg": None},
        )
    )
    assert (result.boxes, result.has_warning("missing, skipped: 1 (c.jpg)")) == (BOXES | {"b.jpg": []}, True)


def test_a_table_of_labels(tmp_path):
    write_files(write_table(tmp_path, "id,label\na,cat\nb,dog\n"), {"images/b.jpg": None})
    assert import_source(tmp_path).labels == ["cat", "dog"]


def test_images_annotated_twice_count_once(tmp_path):
    write_files(
        write_table(tmp_path, VALID_TABLE),
        {"copy.csv": VALID_TABLE, "images/a.xml": make_voc_xml(("xml", 1, 1, 2, 2))},
    )
    result = import_source(tmp_path)
    assert (result.boxes, result.has_warning("Read as voc. Also found: csv")) == (
        {"a.jpg": [("xml", 1, 1, 2, 2)]},
        True,
    )
    assert import_source(tmp_path, layout="csv").boxes == BOXES
    assert import_source(tmp_path, layout="folder").boxes == {"a.jpg": []}


def test_two_widths_need_the_flag(tmp_path):
    write_table(
        tmp_path, "file,width,height,class,xmin,ymin,sign_width,sign_height\na.jpg,40,20,café,2,4,10.5,10"
    )
    assert "--box-key" in get_import_error(tmp_path)
    assert (
        import_source(tmp_path, box_key="xmin,ymin,sign_width,sign_height", box_format="xywh").boxes == BOXES
    )


def test_ids_that_lost_their_leading_zeros(tmp_path):
    write_files(
        tmp_path, dict.fromkeys(["007.jpg", "08.jpg", "008.jpg"]) | {"x.csv": "id,label\n7,cat\n8,dog"}
    )
    result = import_source(tmp_path, layout="csv")
    assert (result.names, result.labels, result.has_warning("missing, skipped: 1 (8)")) == (
        ["007.jpg"],
        ["cat"],
        True,
    )


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ("a.jpg,2,4,12.5,14,café,40,20\n", {"box_format": "xyxy"}),
        ("a.jpg\tcafé\t2\t4\t12.5\t14\n", {"box_format": "xyxy"}),
        ("Boxes\n\na.jpg;2;4;12,5;14;café;\n", {"box_format": "xyxy"}),
        ("a.jpg 2 4 12.5 14 café\n", {"box_format": "xyxy"}),
        ("images/a.jpg 2,4,12.5,14,café\n", {}),
        ("café,14,12.5,x,4,2,a\n", {"columns": "class,ymax,xmax,-,ymin,xmin,image"}),
        ("Art Bild l o b h\ncafé a.jpg 2 4 10.5 10\n", {"columns": "class,image,left,top,width,height"}),
    ],
)
def test_tables_without_a_header(tmp_path, content, options):
    write_files(tmp_path, {"gt.txt": content, "images/a.jpg": None})
    assert import_source(tmp_path / "gt.txt", **options).boxes == BOXES


def test_a_list_of_boxes_takes_its_names_from_the_file_beside_it(tmp_path):
    files = {"_annotations.txt": "a.jpg\nmy b.jpg 1,2,3,4,1 5,6,7,8,0\n", "_classes.txt": "cat\ndog\n"}
    result = import_source(write_files(tmp_path, files | {"a.jpg": None, "my b.jpg": None}), strict=True)
    assert result.boxes == {"a.jpg": [], "my b.jpg": [("dog", 1, 2, 3, 4), ("cat", 5, 6, 7, 8)]}
    assert result.has_warning("without a header, read as image, xmin")


def test_a_list_of_labels(tmp_path):
    write_files(
        tmp_path, {"ox/a.jpg": None, "ant/b.jpg": None, "train.txt": "ox/a.jpg 0\n", "val.txt": "ant/b.jpg 1"}
    )
    result = import_source(tmp_path)
    assert (result.info.label_names, result.get_field("split")) == (("ox", "ant"), ["val", "train"])
    assert import_source(write_files(tmp_path, {"val.txt": "ant/b.jpg red ant"}), split="val").labels == [
        "red ant"
    ]


def test_ambiguous_list_does_not_prevent_a_directory_import(tmp_path):
    result = import_source(write_files(tmp_path, {"a.jpg": None, "boxes.txt": "a.jpg\t1\t2\t3\t4\n"}))
    assert (result.info.layout, result.has_warning("what they say: 1 (boxes.txt)")) == ("folder", True)


def test_two_id_columns_are_both_kept(tmp_path):
    result = import_source(
        write_files(tmp_path, {"a.csv": "filename,label,id,image_id\n1.jpg,cat,5,77\n", "1.jpg": None})
    )
    assert {key: result.get_field(key) for key in result.info.extras} == {"source_id": [5], "image_id": [77]}


def test_declared_splits_file_names_and_other_columns(tmp_path):
    rows = (
        "image_id,name,label,split,age,code,size\n1,2.jpg,cat,Validation,3,007,L\n2,1.jpg,dog,holdout,,12,S\n"
    )
    result = import_source(
        write_files(tmp_path, {"train.csv": rows, "1.jpg": None, "2.jpg": None}), strict=True
    )
    assert result.labels == ["dog", "cat"]
    assert {key: result.get_field(key) for key in result.info.extras} == {
        "split": ["holdout", "val"],
        "source_id": [2, 1],
        "age": [None, 3],
        "code": ["12", "007"],
        "source_size": ["S", "L"],
    }
    assert result.has_warning("named like one of a sample's own keys, kept as source_NAME: 1 (size)")
    assert import_source(tmp_path, split="val").names == ["2.jpg"]
    assert import_source(tmp_path, split="train").names == ["1.jpg", "2.jpg"]


def test_columns_that_vary_belong_to_the_boxes(tmp_path):
    rows = "file,xmin,ymin,xmax,ymax,city,colour,difficult\na.jpg,1,1,2,2,Oslo,red,0\na.jpg,2,2,3,3,Oslo,,0\n"
    result = import_source(write_table(tmp_path, rows))
    assert [result.get_field(key)[0] for key in ("city", "colour", "difficult")] == [
        "Oslo",
        ["red", None],
        [False] * 2,
    ]


@pytest.mark.parametrize(
    "content",
    [
        "ImageID,LabelName,Confidence\na,ant,0\na,cat,1\na,dog,1\nb,dog,1\n",
        "filename, ant, cat, dog\na.jpg, 0, 1, 1\nb.jpg, 0, 0, 1\n",
    ],
)
def test_several_labels_and_absent_ones(tmp_path, content):
    result = import_source(write_files(write_table(tmp_path, content), {"images/b.jpg": None}))
    assert (result.labels, result.info.label_names) == (["cat", "dog"], ("cat", "dog"))
    assert result.get_field("labels") == [[0, 1], [1]]


def test_open_images_box_with_zero_confidence_is_an_absent_label(tmp_path):
    content = "ImageID,LabelName,Confidence,XMin,XMax,YMin,YMax\na,cat,1,0,0.5,0,0.5\na,dog,0,0,1,0,1\n"
    result = import_source(write_table(tmp_path, content))
    assert [box[0] for box in result.boxes["a.jpg"]] == ["cat"]
    assert result.get_field("absent_labels") == [["dog"]]
    assert result.has_warning("Confidence of 0")


def test_noncontiguous_rows_of_an_image_are_grouped(tmp_path):
    rows = [f"{'ab'[number % 2]}.jpg,cat,{number / 1000},2,30,20" for number in range(20_000)]
    source = write_table(tmp_path, "\n".join(["image,label,xmin,ymin,xmax,ymax", *rows]))
    result = import_source(write_files(source, {"images/b.jpg": None}))
    for first, name in enumerate(["a.jpg", "b.jpg"]):
        expected_xmins = [number / 1000 for number in range(first, 20_000, 2)]
        assert [box[1] for box in result.boxes[name]] == pytest.approx(expected_xmins, abs=0.01)


def test_table_without_labels_adds_fields_to_a_directory_layout(tmp_path):
    files = {
        "cat/a.jpg": None,
        "dog/b.jpg": None,
        "details.csv": 'file_name,text\ncat/a.jpg,"A cat, asleep"\n',
    }
    result = import_source(write_files(tmp_path, files), strict=True)
    assert (result.labels, result.get_field("text")) == (["cat", "dog"], ["A cat, asleep", None])


@pytest.mark.parametrize(("directory", "reference"), [("images", "a.jpg"), ("raw", "../raw/a.jpg")])
def test_images_in_a_sibling_directory_are_resolved(tmp_path, directory, reference):
    write_files(tmp_path, {"data/x.csv": VALID_TABLE.replace("a.jpg", reference), f"{directory}/a.jpg": None})
    write_files(tmp_path, {"holiday/a.jpg": None})
    assert import_source(tmp_path / "data/x.csv").boxes == import_source(tmp_path / "data").boxes == BOXES


def test_each_list_uses_the_class_names_in_its_directory(tmp_path):
    for split, name, classes in ("train", "a.jpg", "cat\ndog"), ("valid", "b.jpg", "dog"):
        write_files(
            tmp_path / split, {"_annotations.txt": f"{name} 1,2,3,4,0", "_classes.txt": classes, name: None}
        )
    assert import_source(tmp_path).boxes == {"a.jpg": [("cat", 1, 2, 3, 4)], "b.jpg": [("dog", 1, 2, 3, 4)]}


def test_class_directories_name_the_class_numbers_of_a_flat_split(tmp_path):
    write_files(tmp_path, dict.fromkeys(["train/cat/a.jpg", "train/dog/b.jpg", "val/c.jpg"]))
    write_files(tmp_path, {"train.txt": "cat/a.jpg 0\ndog/b.jpg 1", "val.txt": "c.jpg 1"})
    assert import_source(tmp_path).labels == ["cat", "dog", "dog"]


def test_predicted_labels_beside_ground_truth_are_dropped(tmp_path):
    header = "image,label,confidence\n"
    write_files(tmp_path, {"a.jpg": None, "guess.csv": header + "a.jpg,dog,0.7"})
    assert import_source(tmp_path).has_warning("may be a model's predictions")
    result = import_source(write_files(tmp_path, {"truth.csv": header + "a.jpg,cat,1.0\na.jpg,ox,0.0"}))
    assert (result.info.label_names, result.has_warning("predictions, skipped: 1 (guess.csv)")) == (
        ("cat",),
        True,
    )


def test_labels_do_not_cause_scored_boxes_to_be_dropped(tmp_path):
    boxes = "image,label,xmin,ymin,xmax,ymax,confidence\na.jpg,dog,1,2,3,4,0.7"
    result = import_source(
        write_files(tmp_path, {"a.jpg": None, "boxes.csv": boxes, "labels.csv": "image,label\na.jpg,cat"})
    )
    assert (result.boxes, result.labels) == ({"a.jpg": [("dog", 1, 2, 3, 4)]}, ["cat"])
