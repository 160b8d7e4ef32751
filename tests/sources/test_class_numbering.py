"""A class has one number in every layout, however its samples are selected."""

import json

import numpy as np
import pytest

import formatbench
from formatbench.tfrecord import TFRecordWriter, serialize_example
from row_files import make_arrow, make_npy, make_parquet, make_tar
from source_files import get_import_error, import_source, make_image_bytes, make_voc_xml, write_files

# `val` lacks the first and the last class, and neither split is sorted.
NAMES = {"train": ["cat", "ant", "bee"], "val": ["bee"]}
INTEGERS = {"train": [10, 1, 3], "val": [3]}
NAME_NUMBERS = {"ant": 0, "bee": 1, "cat": 2}


def make_images(values):
    return {f"{value}.jpg": None for value in values}


def make_rows(values):
    return [{"image": make_image_bytes(), "label": value} for value in values]


def make_coco(values):
    ids = [NAME_NUMBERS[value] + 1 for value in values]
    document = {
        "info": {"score": float("nan")},
        "images": [{"id": n, "file_name": f"{value}.jpg"} for n, value in enumerate(values)],
        "categories": [{"id": key, "name": value} for key, value in zip(ids, values, strict=True)],
        "annotations": [
            {"image_id": n, "category_id": key, "bbox": [1, 1, 9, 9]} for n, key in enumerate(ids)
        ],
    }
    return {"instances.json": document}


def make_cvat(values):
    image = '<image name="{0}.jpg"><box label="{0}" xtl="1" ytl="1" xbr="9" ybr="9"/></image>'
    return {"annotations.xml": f"<annotations>{''.join(map(image.format, values))}</annotations>"}


def make_labelme(values):
    shape = {"shape_type": "rectangle", "points": [[1, 1], [9, 9]]}
    return {f"{v}.json": {"shapes": [shape | {"label": v}], "imagePath": f"{v}.jpg"} for v in values}


def make_createml(values):
    box = {"coordinates": {"x": 5, "y": 5, "width": 4, "height": 4}}
    return {"boxes.json": [{"image": f"{v}.jpg", "annotations": [box | {"label": str(v)}]} for v in values]}


def make_label_studio(values):
    results = ({"type": "choices", "value": {"choices": [str(value)]}} for value in values)
    tasks = [
        {"data": {"image": f"{value}.jpg"}, "annotations": [{"result": [result]}]}
        for value, result in zip(values, results, strict=True)
    ]
    return {"export.json": tasks}


def make_webdataset(values):
    members = {}
    for value in values:
        key = f"{value}-of-{len(values)}"
        members |= {f"{key}.jpg": make_image_bytes(), f"{key}.json": json.dumps({"label": value})}
    return {"0.tar": make_tar(members)}


ANNOTATION_LAYOUTS = {
    "coco": make_coco,
    "voc": lambda values: {f"{v}.xml": make_voc_xml((v, 1, 1, 9, 9)) for v in values},
    "yolo": lambda values: {f"{v}.txt": f"{v} 0.5 0.5 0.2 0.2\n" for v in values},
    "kitti": lambda values: {f"{v}.txt": f"{v} 0 0 0 1 1 9 9 1 1 1 0 0 0 0\n" for v in values},
    "csv": lambda values: {"labels.csv": "filename,label\n" + "".join(f"{v}.jpg,{v}\n" for v in values)},
    "csv boxes": lambda values: {
        "boxes.csv": "filename,class,xmin,ymin,xmax,ymax\n"
        + "".join(f"{v}.jpg,{v},1,1,9,9\n" for v in values)
    },
    "jsonl": lambda values: {
        "metadata.jsonl": "\n".join(json.dumps({"file_name": f"{v}.jpg", "label": v}) for v in values)
    },
    "cvat": make_cvat,
    "labelme": make_labelme,
    "createml": make_createml,
    "label-studio": make_label_studio,
}
EMBEDDING_LAYOUTS = {
    "folder": lambda values: {f"{v}/{v}.jpg": None for v in values},
    "parquet": lambda values: {"0.parquet": make_parquet(make_rows(values))},
    "arrow": lambda values: {"0.arrow": make_arrow(make_rows(values))},
    "webdataset": make_webdataset,
    "numpy": lambda values: {
        "images.npy": make_npy(np.zeros((len(values), 16, 16, 3), np.uint8)),
        "labels.npy": make_npy(np.array(values)),
    },
}
ONLY_NAMES, ONLY_INTEGERS = ("folder", "coco", "kitti"), ("yolo",)
CASES = [
    pytest.param(layout, splits, id=f"{layout}-{kind}")
    for layout in [*ANNOTATION_LAYOUTS, *EMBEDDING_LAYOUTS, "tfrecord", "write"]
    for kind, splits, excluded in (("names", NAMES, ONLY_INTEGERS), ("integers", INTEGERS, ONLY_NAMES))
    if layout not in excluded
]


def write_source(directory, layout, splits):
    if layout == "write":
        rows = [row | {"split": split} for split, values in splits.items() for row in make_rows(values)]
        formatbench.write(directory, rows).close()
    for split, values in splits.items():
        if layout in ANNOTATION_LAYOUTS:
            write_files(directory / split, make_images(values) | ANNOTATION_LAYOUTS[layout](values))
        elif layout in EMBEDDING_LAYOUTS:
            write_files(directory / split, EMBEDDING_LAYOUTS[layout](values))
        elif layout == "tfrecord":
            (directory / split).mkdir(parents=True)
            with TFRecordWriter(directory / split / "0.tfrecord") as writer:
                for row in make_rows(values):
                    writer.write(row)
    return directory


def read_numbers(source, **options):
    """Return the class number of each sample, by its name."""
    batch = import_source(source, **options).batch
    numbers = batch["classes"].values if len(batch["classes"].values) else batch["label"]
    return dict(zip(batch["name"].to_text(), numbers.tolist(), strict=True))


@pytest.mark.parametrize(("layout", "splits"), CASES)
def test_class_numbers_do_not_depend_on_the_selection(tmp_path, layout, splits):
    source = write_source(tmp_path / "data", layout, splits)
    expected = {split: sorted(NAME_NUMBERS.get(v, v) for v in values) for split, values in splits.items()}
    all_numbers = read_numbers(source)
    assert sorted(all_numbers.values()) == sorted(expected["train"] + expected["val"])
    for seed in range(3):
        assert read_numbers(source, samples=1, seed=seed).items() <= all_numbers.items()
    for split in splits:
        assert sorted(read_numbers(source, split=split).values()) == expected[split]
        if layout != "write":
            assert sorted(read_numbers(source / split).values()) == expected[split]


def test_a_conflict_of_number_and_text_in_unselected_records_renumbers_the_selection(tmp_path):
    for split, names in NAMES.items():
        with TFRecordWriter(tmp_path / f"{split}.tfrecord") as writer:
            for name in names:
                classes = {"image/class/label": 7, "image/class/text": name.encode()}
                writer.write(serialize_example({"image/encoded": make_image_bytes(), **classes}))
    all_numbers = read_numbers(tmp_path)
    assert list(all_numbers.values()) == [2, 0, 1, 1]
    for options in {"split": "val"}, {"samples": 1}:
        assert read_numbers(tmp_path, **options).items() <= all_numbers.items()


@pytest.mark.needs("torchvision")
def test_class_directories_are_numbered_as_image_folder_numbers_them(tmp_path):
    from torchvision.datasets import ImageFolder

    classes = ["2", "10", "1", "Zebra", "ant", "a b", "a-b", "é"]
    write_files(tmp_path, {f"train/{name}/{n}.jpg": None for n, name in enumerate(classes)})
    write_files(tmp_path, {"val/2/0.jpg": None})
    expected = ImageFolder(tmp_path / "train")
    assert list(import_source(tmp_path / "val").info.label_names) == expected.classes
    assert read_numbers(tmp_path / "train") == {path.rpartition("/")[2]: n for path, n in expected.samples}


@pytest.mark.parametrize("source", ["labels_val.csv", "val/labels.csv"])
def test_one_splits_file_takes_its_classes_from_the_files_beside_it(tmp_path, source):
    for split, values in NAMES.items():
        path = tmp_path / "data" / source.replace("val", split)
        table = ANNOTATION_LAYOUTS["csv"](values)["labels.csv"]
        write_files(path.parent, make_images(values) | {path.name: table})
    assert read_numbers(tmp_path / "data" / source) == {"bee.jpg": 1}


@pytest.mark.parametrize("layout", ["csv", "parquet", "numpy"])
def test_an_unlabeled_sibling_adds_no_classes(tmp_path, layout):
    unlabeled = {
        "csv": {"a.jpg": None, "labels.csv": "filename\na.jpg\n"},
        "parquet": {"0.parquet": make_parquet([{"image": make_image_bytes()}])},
        "numpy": {"images.npy": make_npy(np.zeros((1, 16, 16, 3), np.uint8))},
    }
    write_files(write_source(tmp_path, layout, NAMES) / "test", unlabeled[layout])
    label_key = "labels" if layout == "numpy" else "label"
    assert list(read_numbers(tmp_path / "val", label_key=label_key).values()) == [1]


def test_an_unreadable_sibling_is_refused(tmp_path):
    write_source(tmp_path, "voc", NAMES)
    write_files(tmp_path, {"train/ant.xml": "<annotation><object>"})
    assert "depend on the splits beside it" in get_import_error(tmp_path / "val")


@pytest.mark.parametrize(
    ("labels", "class_list", "expected"),
    [
        (["1.0", "3.0", "-1"], "", [1, 3, -1]),
        (["00", "0", "5"], "", [2, 0, 1]),
        (["5", "cat"], "", [0, 1]),
        (["123456789"], "", [123456789]),
        (["2", "1"], "crane\nant\ncrane\n", [2, 1]),
        (["1,1,9,9,2", "1,1,9,9,0"], "zebra\nbee\nant\n", [2, 0]),
    ],
)
def test_the_numbers_of_a_list(tmp_path, labels, class_list, expected):
    files = {"list.txt": "".join(f"{n}.jpg {label}\n" for n, label in enumerate(labels))}
    files |= make_images(range(len(labels))) | ({"classes.txt": class_list} if class_list else {})
    assert list(read_numbers(write_files(tmp_path, files)).values()) == expected


@pytest.mark.parametrize("layout", ["csv", "parquet"])
def test_declared_splits_are_never_merged(tmp_path, layout):
    splits = ["Training", "val", "validation", "eval"]
    table = "filename,label,split\n" + "".join(f"{name}.jpg,0,{name}\n" for name in splits)
    rows = [{"image": make_image_bytes(), "split": name} for name in splits]
    files = make_images(splits) | {"a.csv": table} if layout == "csv" else {"a.parquet": make_parquet(rows)}
    actual = import_source(write_files(tmp_path, files)).info.splits
    assert actual == {"train": 1, "val": 1, "validation": 1, "eval": 1}


def test_a_missing_path_does_not_get_a_file_that_fits_another_row_too(tmp_path):
    rows = [{"image": {"bytes": None, "path": f"/old/{name}/1.jpg"}} for name in ("cat", "dog")]
    write_files(tmp_path, {"a.parquet": make_parquet(rows), "cat/1.jpg": None, "1.jpg": None})
    assert import_source(tmp_path, layout="parquet").names == ["/old/cat/1.jpg"]
