import pytest

from source_files import (
    ENCODINGS,
    LFS_POINTER,
    get_import_error,
    import_source,
    make_image_bytes,
    make_voc_xml,
    write_files,
)

CAT = ("cat", 1, 2, 11, 12)
DOG = ("dog", 3, 4, 13, 14)


@pytest.mark.parametrize(
    ("xml", "jpg"),
    [("Annotations/", "JPEGImages/"), ("", ""), ("my notes/", "Fotos 2024/x/"), ("train/a/", "train/b/")],
)
def test_directory_names_are_arbitrary(tmp_path, xml, jpg):
    write_files(tmp_path, {f"{xml}猫 1.v2.xml": make_voc_xml(CAT), f"{jpg}猫 1.v2.JPG": None})
    result = import_source(tmp_path)
    assert (result.info.layout, result.boxes, result.info.warnings) == ("voc", {"猫 1.v2.JPG": [CAT]}, [])


def test_stem_takes_precedence_over_the_filename_tag(tmp_path):
    files = {"a.xml": make_voc_xml(CAT, filename="b.jpg"), "x.xml": make_voc_xml(DOG, filename=r"C:\old\c")}
    write_files(tmp_path, files | {"a.jpg": None, "b.jpg": None, "c.jpg": None})
    result = import_source(tmp_path)
    assert result.boxes == {"a.jpg": [CAT], "b.jpg": [], "c.jpg": [DOG]}
    assert result.has_warning("without an annotation file, kept with no boxes: 1 (b.jpg)")


def test_floats_any_order_and_parts(tmp_path):
    nines = "<xmin>9</xmin><ymin>9</ymin><xmax>9</xmax><ymax>9</ymax>"
    part = f"<part><name>hand</name><bndbox>{nines}</bndbox></part>"
    box = "<bndbox><ymax>12.25</ymax><xmax> 11,5 </xmax><xmin>1e0</xmin><ymin>2</ymin></bndbox>"
    write_files(tmp_path, {"a.xml": f"<annotation><object>{part}{box}<name>cat</name></object></annotation>"})
    write_files(tmp_path, {"a.jpg": None, "b.jpg": None, "b.xml": make_voc_xml()})
    assert import_source(tmp_path).boxes == {"a.jpg": [("cat", 1, 2, 11.5, 12.25)], "b.jpg": []}


@pytest.mark.parametrize("size", [(0, 0), (640, 480), (20, 40)])
def test_the_size_comes_from_the_image(tmp_path, size):
    result = import_source(write_files(tmp_path, {"a.xml": make_voc_xml(CAT, size=size), "a.jpg": None}))
    assert (result.batch["size"].tolist(), result.boxes["a.jpg"]) == ([[20, 40, 3]], [CAT])
    assert result.has_warning("annotated size is wrong")


def test_masks_and_ignored_files_are_not_samples(tmp_path):
    mask = make_image_bytes(codec="PNG", mode="L")
    write_files(
        tmp_path,
        {"a.xml": make_voc_xml(CAT), "a.jpg": None, "a.png": mask, "a_mask.png": mask, "._a.xml": "\0"},
    )
    write_files(tmp_path, {"SegmentationClass/a.png": mask, "__MACOSX/a.jpg": None, "docs/example.jpg": None})
    result = import_source(tmp_path)
    assert result.boxes == {"a.jpg": [CAT]}
    assert (result.get_field("mask"), result.has_warning("which are not samples: 3")) == ([mask], True)


def test_equal_stems_stay_in_their_own_split(tmp_path):
    write_files(
        tmp_path,
        {
            "xml/train/1.xml": make_voc_xml(CAT),
            "xml/valid/1.xml": make_voc_xml(DOG),
            "xml/valid/2.xml": make_voc_xml(DOG),
        },
    )
    write_files(tmp_path, {"img/train/1.jpg": None, "img/val/1.jpg": None, "img/train/2.jpg": None})
    result = import_source(tmp_path)
    assert result.boxes == {"img/train/1.jpg": [CAT], "img/train/2.jpg": [], "img/val/1.jpg": [DOG]}
    assert result.has_warning("missing, skipped: 1 (xml/valid/2.xml)")
    assert import_source(tmp_path, split="validation").boxes == {"img/val/1.jpg": [DOG]}
    assert "Its splits are: train, val" in get_import_error(tmp_path, split="test")
    assert "xml/valid/2.xml" in get_import_error(tmp_path, strict=True)


def test_image_sets_give_splits_but_lists_for_classes_do_not(tmp_path):
    write_files(tmp_path, {f"Annotations/{name}.xml": make_voc_xml(CAT) for name in "ab"})
    write_files(
        tmp_path, {"JPEGImages/a.jpg": None, "JPEGImages/b.jpg": None, "ImageSets/Main/val.txt": "b\n"}
    )
    write_files(tmp_path, {"ImageSets/Main/train.txt": "a\r\n", "ImageSets/Main/cat_val.txt": "a\n"})
    assert import_source(tmp_path, split="val").names == ["b.jpg"]
    assert import_source(tmp_path / "Annotations").names == ["a.jpg", "b.jpg"]
    assert import_source(tmp_path / "Annotations/a.xml").boxes == {"a.jpg": [CAT]}


@pytest.mark.parametrize(
    ("name", "line"),
    [("{}.txt", "{}"), ("splits/{}.txt", "C:\\img\\{}.jpg"), ("{}_list.txt", "img/{0}.jpg ann/{0}.xml")],
)
def test_lists_outside_image_sets_give_splits_or_are_named(tmp_path, name, line):
    write_files(
        tmp_path,
        {"img/a.jpg": None, "img/b.jpg": None, "ann/a.xml": make_voc_xml(CAT), "ann/b.xml": make_voc_xml()},
    )
    lists = {"train": "a", "valid": "b", "test": "nobody"}
    write_files(tmp_path, {name.format(split): line.format(stem) + "\n" for split, stem in lists.items()})
    result = import_source(tmp_path)
    assert (result.info.splits, import_source(tmp_path, split="val").names) == (
        {"train": 1, "val": 1},
        ["b.jpg"],
    )
    assert result.has_warning(f"gave no image its split: 1 ({name.format('test')})")


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_resaved_files_read_the_same(tmp_path, encoding):
    text = '<?xml version="1.0" encoding="utf-8"?>\n' + make_voc_xml(("café", 1, 2, 3, 4))
    write_files(tmp_path, {"a.xml": ENCODINGS[encoding](text), "a.jpg": None})
    assert import_source(tmp_path).boxes == {"a.jpg": [("café", 1, 2, 3, 4)]}


def test_declared_encoding_is_used(tmp_path):
    text = '<?xml version="1.0" encoding="GBK"?>\n' + make_voc_xml(("安全帽", 1, 2, 3, 4))
    assert import_source(
        write_files(tmp_path, {"a.xml": text.encode("gbk"), "a.jpg": None})
    ).info.class_names == ("安全帽",)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (make_voc_xml(CAT)[:60], "truncated or is malformed XML"),
        (make_voc_xml(("cat", 1, "", 3, 4)), "object 1: a box needs four numbers"),
        (make_voc_xml(("cat", 1, "nan", 3, 4)), "ymin='nan'"),
        (make_voc_xml(("cat", 1, "1,024", 3, 4)), "ymin='1,024'"),
        (LFS_POINTER, "Git LFS pointer"),
    ],
)
def test_error_names_the_invalid_file(tmp_path, text, cause):
    message = get_import_error(write_files(tmp_path, {"a.xml": text, "a.jpg": None}))
    assert "a.xml" in message
    assert cause in message


def test_degenerate_and_out_of_bounds_boxes_are_kept_and_counted(tmp_path):
    boxes = [("a", 5, 5, 5, 5), ("a", -3, 0, 50, 10)]
    result = import_source(write_files(tmp_path, {"a.xml": make_voc_xml(*boxes), "a.jpg": None}), strict=True)
    assert result.boxes == {"a.jpg": boxes}
    assert result.has_warning("no area, kept as written: 1")
    assert result.has_warning("outside their image, kept as written: 1")


def test_missing_image_is_not_replaced_by_one_of_the_same_name(tmp_path):
    files = dict.fromkeys(["cat/1.jpg", "cat/2.jpg", "dog/3.jpg"])
    result = import_source(
        write_files(
            tmp_path,
            files
            | {
                "cat/2.xml": make_voc_xml(CAT),
                "dog/1.xml": make_voc_xml(DOG),
                "dog/3.xml": make_voc_xml(DOG),
            },
        )
    )
    assert result.boxes == {"1.jpg": [], "2.jpg": [CAT], "3.jpg": [DOG]}
    assert result.has_warning("missing, skipped: 1 (dog/1.xml)")


def test_license_plate_images_are_not_ignored_as_documentation(tmp_path):
    write_files(
        tmp_path / "license-plates",
        {"License 1.jpg": None, "License 1.xml": make_voc_xml(CAT), "LICENSE": "MIT"},
    )
    assert import_source(tmp_path).boxes == {"License 1.jpg": [CAT]}


def test_lists_reference_images_with_their_directories(tmp_path):
    for clip, box in ("one", CAT), ("two", DOG):
        write_files(
            tmp_path, {f"JPEGImages/{clip}/0.jpg": None, f"Annotations/{clip}/0.xml": make_voc_xml(box)}
        )
    write_files(tmp_path, {"ImageSets/Main/train.txt": "one/0\n", "ImageSets/Main/val.txt": "two/0\n"})
    assert import_source(tmp_path, split="val").boxes == {"JPEGImages/two/0.jpg": [DOG]}
    assert import_source(tmp_path).get_field("split") == ["train", "val"]
    write_files(tmp_path, {"ImageSets/Main/test.txt": "0\n"})
    assert "Write each with its directory" in get_import_error(tmp_path, strict=True)


def test_several_files_for_an_image_are_merged_unless_they_repeat(tmp_path):
    write_files(
        tmp_path,
        {"images/a.jpg": None, "xml/cat/a.xml": make_voc_xml(CAT, CAT), "xml/dog/a.xml": make_voc_xml(DOG)},
    )
    result = import_source(write_files(tmp_path, {"xml/old/a.xml": make_voc_xml(CAT, CAT)}), strict=True)
    assert result.boxes == {"a.jpg": [CAT, CAT, DOG]}
    assert result.has_warning("merged: 1 (xml/dog/a.xml)")
    assert result.has_warning("counted once: 1 (xml/old/a.xml)")


def test_flags_parts_and_both_masks_are_kept(tmp_path):
    extra_tags = (
        "<difficult>1</difficult><truncated>0</truncated><pose>Left</pose><part><name>ear</name></part>"
    )
    text = make_voc_xml(CAT, DOG).replace("</name>", f"</name>{extra_tags}", 1)
    masks = [make_image_bytes(codec="PNG", mode="P", seed=seed) for seed in (1, 2)]
    write_files(tmp_path, {"SegmentationClass/a.png": masks[0], "SegmentationObject/a.png": masks[1]})
    result = import_source(
        write_files(tmp_path, {"Annotations/a.xml": text, "JPEGImages/a.jpg": None}), strict=True
    )
    assert (result.get_field("difficult"), result.get_field("truncated")) == (
        [[True, False]],
        [[False, False]],
    )
    assert (result.get_field("pose"), result.get_field("part")) == (
        [["Left", None]],
        [[{"name": "ear"}, None]],
    )
    assert result.get_field("mask") + result.get_field("instance_mask") == masks
    assert result.info.extras["mask"].fill == 255


def test_a_missing_image_is_reported_with_its_boxes_and_the_remedy(tmp_path):
    result = import_source(
        write_files(tmp_path, {"a.jpg": None, "a.xml": make_voc_xml(CAT), "b.xml": make_voc_xml(CAT, DOG)})
    )
    assert result.has_warning("skipped: 1 (b.xml). Boxes left out with them: 2. Add the images")


def test_strict_accepts_another_layout_only_if_it_adds_nothing(tmp_path):
    rows = "file,class,xmin,ymin,xmax,ymax\na.jpg,cat,1,2,11,12\n"
    write_files(tmp_path, {"a.jpg": None, "a.xml": make_voc_xml(CAT), "all.csv": rows})
    assert import_source(tmp_path, strict=True).has_warning("Also found: csv")
    assert "all.csv" in get_import_error(
        write_files(tmp_path, {"all.csv": rows + "a.jpg,dog,1,1,2,2"}), strict=True
    )


def test_a_listed_image_that_is_missing_is_named(tmp_path):
    files = {"JPEGImages/a.jpg": None, "Annotations/a.xml": make_voc_xml(), "ImageSets/Main/val.txt": "a\nb"}
    assert import_source(write_files(tmp_path, files)).has_warning("smaller: 1 (b in ImageSets/Main/val.txt)")
