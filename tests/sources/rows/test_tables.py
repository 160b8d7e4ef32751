"""Parquet, Arrow and Lance as sources, and how the columns of any rows are recognised."""

import datetime
import errno
import io
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
from PIL import Image

from formatbench.errors import FormatbenchError
from formatbench.images.masks import decode_mask
from formatbench.sources.files.file_types import detect_file_kind
from row_files import make_arrow, make_labeled_rows, make_parquet, make_table
from source_files import get_import_error, import_source, make_image_bytes, write_files

pytest.importorskip("pyarrow")


def read_rows(directory, rows, **options):
    return import_source(write_files(directory, {"data.parquet": make_parquet(rows)}), **options)


def make_box_rows(boxes, **box_fields):
    return [
        {"image": make_image_bytes(), "objects": {"bbox": boxes, "category": [0] * len(boxes), **box_fields}}
    ]


@pytest.fixture(scope="module")
def hugging_face():
    datasets = pytest.importorskip("datasets")
    objects = {
        "id": datasets.List(datasets.Value("int64")),
        "bbox": datasets.List(datasets.List(datasets.Value("float32"), length=4)),
        "area": datasets.List(datasets.Value("int64")),
        "category": datasets.List(datasets.ClassLabel(names=["hat", "scarf", "glove"])),
    }
    features = {
        "image_id": datasets.Value("int64"),
        "image": datasets.Image(),
        "annotation": datasets.Image(),
        "label": datasets.ClassLabel(names=["indoor", "outdoor"]),
        "season": datasets.ClassLabel(names=["summer", "winter"]),
        "caption": datasets.Value("string"),
        "objects": objects,
    }

    def iter_rows(numbers):
        for number in numbers:
            count = number % 3
            yield {
                "image_id": 100 + number,
                "image": {"bytes": make_image_bytes(seed=number), "path": f"{number}.jpg"},
                "annotation": Image.fromarray(np.full((20, 40), number, np.uint8)),
                "label": number % 2,
                "season": 1,
                "caption": f"naïve {number}",
                "objects": {
                    "id": list(range(count)),
                    "bbox": [[10, 5, 8, 4]] * count,
                    "area": [32] * count,
                    "category": [2, 0][:count],
                },
            }

    indices_by_split = {"train": range(4), "validation": range(4, 6), "extra": range(6, 7)}
    typed = datasets.Features(features)
    return datasets.DatasetDict(
        {
            name: datasets.Dataset.from_list(list(iter_rows(values)), typed)
            for name, values in indices_by_split.items()
        }
    )


@pytest.mark.parametrize("layout", ["parquet", "arrow"])
def test_hugging_face_output_is_read_without_loss(tmp_path, hugging_face, layout):
    if layout == "arrow":
        hugging_face.save_to_disk(tmp_path)
    for name, split in hugging_face.items() if layout == "parquet" else ():
        split.to_parquet(tmp_path / f"data/{name}-00000-of-00001.parquet")
    actual = import_source(tmp_path, strict=True)
    numbers = [number - 100 for number in actual.get_field("source_id")]
    assert (actual.info.layout, sorted(numbers)) == (layout, list(range(7)))
    assert actual.info.splits == {"train": 4, "val": 2, "extra": 1}
    assert [bytes(row) for row in actual.batch["image"]] == [
        make_image_bytes(seed=number) for number in numbers
    ]
    assert actual.labels == [("indoor", "outdoor")[number % 2] for number in numbers]
    assert actual.boxes == {
        f"{n}.jpg": [("glove", 10, 5, 18, 9), ("hat", 10, 5, 18, 9)][: n % 3] for n in numbers
    }
    assert actual.get_field("caption") == [f"naïve {number}" for number in numbers]
    assert actual.get_field("area") == [[32] * (number % 3) for number in numbers]
    assert actual.get_field("annotation_id") == [list(range(number % 3)) for number in numbers]
    assert [np.unique(decode_mask(mask)).tolist() for mask in actual.get_field("mask")] == [
        [number] for number in numbers
    ]
    assert (actual.get_field("season"), actual.info.extras["season"].names) == ([1] * 7, ("summer", "winter"))
    assert import_source(tmp_path, split="validation").names == ["4.jpg", "5.jpg"]


@pytest.mark.parametrize("kind", ["parquet", "arrow", "arrow stream", "lance"])
def test_a_plain_table_with_a_column_of_image_bytes(tmp_path, kind):
    rows = [
        {"photo": row["image"], "class": "ab"[row["label"]], "weight": 0.5} for row in make_labeled_rows(9)
    ]
    if kind == "lance":
        pytest.importorskip("lance").write_dataset(make_table(rows), tmp_path / "data")
    else:
        write_files(
            tmp_path,
            {
                "data": make_parquet(rows, row_group_size=2)
                if kind == "parquet"
                else make_arrow(rows, " " in kind)
            },
        )
    actual, subset = import_source(tmp_path / "data", strict=True), import_source(tmp_path, samples=4)
    assert (actual.info.layout, actual.labels) == (kind.split()[0], list("ababababa"))
    assert [bytes(row) for row in actual.batch["image"]] == [row["photo"] for row in rows]
    assert actual.get_field("weight") == [0.5] * 9
    numbers = [int(name.rpartition(":")[2]) for name in subset.names]
    assert [bytes(row) for row in subset.batch["image"]] == [rows[number]["photo"] for number in numbers]


def test_ambiguous_box_format_is_rejected(tmp_path):
    write_files(tmp_path, {"a.parquet": make_parquet(make_box_rows([[6, 5, 10, 8]]))})
    assert "'objects.bbox' does not say" in (message := get_import_error(tmp_path))
    assert "could be xyxy or xywh or cxcywh or yxyx. Pass --box-format" in message
    assert import_source(tmp_path, box_format="cxcywh").batch["boxes"][0].tolist() == [[1, 1, 11, 9]]


@pytest.mark.parametrize(
    ("order", "boxes"),
    [("xyxy", [[1, 2, 39, 19], [30, 2, 35, 9]]), ("xywh", [[1, 2, 38, 17], [30, 2, 5, 7]])],
)
def test_unambiguous_box_format_is_inferred_and_reported(tmp_path, order, boxes):
    actual = read_rows(tmp_path, make_box_rows(boxes))
    assert actual.batch["boxes"][0].tolist() == [[1, 2, 39, 19], [30, 2, 35, 9]]
    assert actual.has_warning(f"is read as {order}, the only order that fits")


def test_object_list_with_coordinates_polygons_and_keypoints(tmp_path):
    hat = {"xmin": 1, "ymin": 2, "xmax": 3, "ymax": 4, "name": "hat", "iscrowd": 1, "colour": "red"}
    hat |= {"segmentation": [[1.0, 2, 3, 2, 3, 4]], "keypoints": [2, 3, 2, 0, 0, 0]}
    actual = read_rows(
        tmp_path,
        [{"image": make_image_bytes(), "file_name": "a", "objects": values} for values in ([], [hat])],
    )
    assert (actual.boxes, actual.info.class_names) == ({"a": [("hat", 1, 2, 3, 4)]}, ("hat",))
    assert actual.info.extras.keys() == {"crowd", "colour", "polygons", "keypoints"}
    assert (actual.get_field("crowd")[1], actual.get_field("colour")[1]) == ([True], ["red"])
    assert actual.get_field("keypoints")[1] == [[[2, 3, 2], [0, 0, 0]]]
    assert actual.get_field("polygons")[1] == [[[[1, 2], [3, 2], [3, 4]]]]


def test_torchvision_style_boxes_and_labels(tmp_path):
    rows = [
        {"image": make_image_bytes(), "boxes": [[0.25, 0.5, 0.5, 1]] * n, "labels": [3] * n} for n in (1, 0)
    ]
    actual = read_rows(tmp_path, rows, box_format="xyxy")
    assert (actual.batch["boxes"][0].tolist(), actual.batch["classes"].values.tolist()) == (
        [[10, 10, 20, 20]],
        [3],
    )
    assert (actual.batch["label"].tolist(), actual.info.extras) == ([-1, -1], {})


def test_labels_that_are_not_one_class_are_kept_as_fields(tmp_path):
    scores = read_rows(
        tmp_path / "a", [{"image": make_image_bytes(), "label": label} for label in (3.0, 0.5)]
    )
    assert (scores.batch["label"].tolist(), scores.get_field("source_label")) == ([-1, -1], [3.0, 0.5])
    several = read_rows(
        tmp_path / "b", [{"image": make_image_bytes(), "labels": values} for values in (["sea", "boat"], [])]
    )
    assert (several.get_field("labels"), several.info.extras["labels"].names) == (
        [[1, 0], []],
        ("boat", "sea"),
    )


def test_a_column_of_splits_and_the_same_class_numbers_in_each(tmp_path):
    pairs = [("train", "cat"), ("validation", "dog"), ("train", "dog")]
    actual = read_rows(
        tmp_path, [{"image": make_image_bytes(), "split": s, "label": c} for s, c in pairs], split="val"
    )
    assert (actual.batch["label"].tolist(), actual.info.label_names) == ([1], ("cat", "dog"))


def test_other_columns_keep_their_values_and_clashes_are_renamed(tmp_path):
    when = datetime.date(2020, 1, 2)
    row = {
        "image": make_image_bytes(),
        "id": "x7",
        "size": "large",
        "when": when,
        "meta": {"key": b"\0"},
        "depth": b"\1",
    }
    actual = read_rows(tmp_path, [row])
    kept_fields = {key: actual.get_field(key) for key in ("source_id", "source_size", "when", "meta")}
    assert kept_fields == {
        "source_id": ["x7"],
        "source_size": ["large"],
        "when": ["2020-01-02"],
        "meta": [{"key": "AA=="}],
    }
    assert bytes(actual.batch["depth"][0]) == b"\1"
    assert actual.has_warning("kept as source_NAME: 1 (size)")


def test_two_columns_of_images_need_a_choice_and_both_are_kept(tmp_path):
    write_files(
        tmp_path,
        {"a.parquet": make_parquet([{"left": make_image_bytes(), "right": make_image_bytes(seed=1)}])},
    )
    assert "images under left, right. Choose with --image-key" in get_import_error(tmp_path)
    actual = import_source(tmp_path, image_key="right")
    assert (bytes(actual.batch["image"][0]), bytes(actual.batch["left"][0])) == (
        make_image_bytes(seed=1),
        make_image_bytes(),
    )


@pytest.mark.parametrize("flag", ["image_key", "label_key", "box_key"])
def test_a_key_that_is_not_there_is_refused(tmp_path, flag):
    write_files(tmp_path, {"a.parquet": make_parquet(make_labeled_rows())})
    assert f"--{flag.replace('_', '-')} is 'nope'" in get_import_error(tmp_path, **{flag: "nope"})


def test_raw_pixels_take_a_shape(tmp_path):
    write_files(tmp_path, {"a.parquet": make_parquet([{"raw": bytes(range(48))}])})
    assert "has no images among its columns (raw)" in get_import_error(tmp_path)
    assert import_source(tmp_path, image_key="raw", shape=(2, 8, 3)).batch["image"].tobytes() == bytes(
        range(48)
    )
    assert "is not 5x5 values" in get_import_error(tmp_path / "a.parquet", image_key="raw", shape=(5, 5))


def test_image_path_is_resolved_only_within_the_source(tmp_path):
    paths = ["/elsewhere/pictures/a.jpg", str(tmp_path / "private.jpg"), "../private.jpg"]
    rows = [{"image": {"bytes": None, "path": path}} for path in paths] + [
        {"image": {"bytes": make_image_bytes(), "path": None}}
    ]
    write_files(
        tmp_path,
        {
            "set/a.parquet": make_parquet(rows),
            "private.jpg": None,
            "set/pictures/a.jpg": make_image_bytes(seed=4),
        },
    )
    actual = import_source(tmp_path / "set/a.parquet")
    assert [bytes(row) for row in actual.batch["image"]] == [make_image_bytes(seed=4), make_image_bytes()]
    assert actual.has_warning("name its directory with --images), skipped: 2")


def test_a_row_without_an_image_and_a_missing_shard_are_counted(tmp_path):
    write_files(
        tmp_path,
        {"train-00000-of-00003.parquet": make_parquet([*make_labeled_rows(2), {"image": None, "label": 0}])},
    )
    actual = import_source(tmp_path)
    assert len(actual.batch) == 2
    assert actual.has_warning("the image is empty, skipped: 1")
    assert actual.has_warning("Shards that are missing or empty: 2")


def test_io_error_does_not_fall_back_to_a_file_of_the_same_name(tmp_path, monkeypatch):
    rows = [{"image": {"bytes": None, "path": "cats/a.jpg"}}]
    write_files(
        tmp_path,
        {
            "a.parquet": make_parquet(rows),
            "cats/a.jpg": make_image_bytes(seed=1),
            "a.jpg": make_image_bytes(seed=2),
        },
    )
    read_bytes = Path.read_bytes

    def fail_read(path):
        if path.parent.name == "cats":
            raise OSError(errno.EIO, "Input/output error", str(path))
        return read_bytes(path)

    monkeypatch.setattr(Path, "read_bytes", fail_read)
    with pytest.raises(FormatbenchError, match=r"cats/a\.jpg could not be read \(Input/output error\)"):
        import_source(tmp_path / "a.parquet")


def test_a_mask_is_not_taken_for_the_image(tmp_path):
    Image.fromarray(np.ones((20, 40), np.uint8)).save(mask := io.BytesIO(), "PNG")
    actual = read_rows(tmp_path, [{"label": mask.getvalue(), "picture": make_image_bytes()}])
    assert (bytes(actual.batch["image"][0]), decode_mask(actual.get_field("mask")[0]).sum()) == (
        make_image_bytes(),
        800,
    )


def test_image_path_is_kept_when_another_column_names_the_sample(tmp_path):
    actual = read_rows(tmp_path, [{"image": {"bytes": make_image_bytes(), "path": "a.jpg"}, "name": "Tom"}])
    assert (actual.names, actual.get_field("image_path")) == (["Tom"], ["a.jpg"])


def test_pixels_as_nested_lists(tmp_path):
    expected = np.arange(8 * 9 * 3).reshape(8, 9, 3)
    assert np.array_equal(read_rows(tmp_path, [{"img": expected.tolist()}]).batch["image"][0], expected)


def test_lance_images_that_are_blobs(tmp_path):
    import pyarrow as pa

    blob = pa.field("image", pa.large_binary(), metadata={"lance-encoding:blob": "true"})
    rows = pa.Table.from_pylist(make_labeled_rows(3), pa.schema([blob, ("label", pa.int64())]))
    pytest.importorskip("lance").write_dataset(rows, tmp_path, data_storage_version="2.0")
    actual = import_source(tmp_path)
    assert [bytes(row) for row in actual.batch["image"]] == [
        make_image_bytes(seed=number) for number in range(3)
    ]
    assert actual.batch["label"].tolist() == [0, 1, 0]


def test_configurations_without_a_card_are_not_merged(tmp_path):
    names = ["cropped/train", "full/train", "other/test"]
    write_files(
        tmp_path, {f"{name}-00000-of-00001.parquet": make_parquet(make_labeled_rows(2)) for name in names}
    )
    assert "has the same splits in cropped/, full/" in get_import_error(tmp_path)
    assert import_source(tmp_path / "full").info.splits == {"train": 2}
    assert import_source(tmp_path / "*/train-*").info.splits == {"train": 4}


def test_view_columns_are_read_at_any_depth(tmp_path):
    import pyarrow as pa

    images = [make_image_bytes(seed=seed) for seed in range(3)]
    image_type = pa.struct({"bytes": pa.binary_view(), "path": pa.string_view()})
    table = pa.table(
        {
            "image": pa.array([{"bytes": image, "path": None} for image in images], image_type),
            "label": pa.DictionaryArray.from_arrays([0, 1, 0], pa.array(["ant", "bee"], pa.string_view())),
            "words": pa.array([["a"], [], ["b", "c"]], pa.large_list(pa.string_view())),
        }
    )
    with pa.ipc.new_file(tmp_path / "data.arrow", table.schema) as writer:
        writer.write(table)
    result = import_source(tmp_path)
    assert [row.tobytes() for row in result.batch["image"]] == images
    assert (result.labels, result.get_field("words")) == (["ant", "bee", "ant"], [["a"], [], ["b", "c"]])


def test_lance_blob_fields_are_read_only_from_the_dataset(tmp_path):
    lance = pytest.importorskip("lance")
    import pyarrow as pa

    def write_dataset(name, blobs, **options):
        table = pa.table({"image": lance.blob_array(blobs)}, schema=pa.schema([lance.blob_field("image")]))
        lance.write_dataset(table, tmp_path / name, data_storage_version="2.2", **options)
        return tmp_path / name

    images = [make_image_bytes(seed=seed) for seed in range(3)]
    assert [row.tobytes() for row in import_source(write_dataset("inline", images)).batch["image"]] == images
    uri = (write_files(tmp_path, {"a.jpg": None}) / "a.jpg").as_uri()
    external = write_dataset("external", [uri], allow_external_blob_outside_bases=True)
    assert "outside the dataset" in get_import_error(external)


def test_lance_panic_is_corruption_but_an_interrupt_is_not(tmp_path, monkeypatch):
    lance = pytest.importorskip("lance")
    lance.write_dataset(make_table(make_labeled_rows(3)), tmp_path)
    panic = type("PanicException", (BaseException,), {})
    monkeypatch.setattr(lance, "dataset", Mock(side_effect=[panic("a short buffer"), KeyboardInterrupt]))
    assert "is truncated or corrupt (a short buffer)" in get_import_error(tmp_path)
    with pytest.raises(KeyboardInterrupt):
        import_source(tmp_path)


def test_columns_that_a_table_is_partitioned_by(tmp_path):
    rows = [
        {"image": make_image_bytes(), "split": "train", "label": "a/b", "year": 2020},
        {"image": make_image_bytes(), "split": "val", "label": "cat", "year": None},
    ]
    pytest.importorskip("pyarrow.parquet").write_to_dataset(
        make_table(rows), tmp_path, ["split", "label", "year"]
    )
    actual = import_source(tmp_path, strict=True)
    assert (actual.batch["label"].tolist(), actual.get_field("year")) == ([0, 1], [2020, None])
    assert actual.get_field("split") == ["train", "val"]
    assert import_source(tmp_path, split="val").batch["label"].tolist() == [1]


def test_the_stream_header_of_polars_is_detected(tmp_path):
    write_files(tmp_path, {"stream": bytes.fromhex("ffffffff 30020000 04000000 f2ffffff")})
    assert detect_file_kind(tmp_path / "stream") == "arrow"
