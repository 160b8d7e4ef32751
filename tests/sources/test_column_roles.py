"""The same column names have the same roles in every layout."""

import csv
import json

import h5py
import numpy as np
import pytest

from formatbench.sources.column_roles import infer_column_roles
from formatbench.tfrecord import serialize_example
from formatbench.tfrecord.framing import frame_payload
from row_files import make_parquet
from source_files import import_source, make_image_bytes, make_random_pixels, write_files

FILE_NAMES = ["a.jpg", "b.jpg"]


def to_rows(columns):
    return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]


def write_csv(directory, columns):
    write_files(directory, dict.fromkeys(FILE_NAMES))
    with open(directory / "table.csv", "w", newline="") as file:
        csv.writer(file).writerows([["image", *columns], *zip(FILE_NAMES, *columns.values(), strict=True)])


def write_jsonl(directory, columns):
    lines = map(json.dumps, to_rows({"image": FILE_NAMES} | columns))
    write_files(directory, dict.fromkeys(FILE_NAMES) | {"metadata.jsonl": "\n".join(lines)})


def write_parquet(directory, columns):
    pytest.importorskip("pyarrow")
    write_files(
        directory, {"data.parquet": make_parquet(to_rows({"image": [make_image_bytes()] * 2} | columns))}
    )


def write_tfrecord(directory, columns):
    examples = map(serialize_example, to_rows({"image": [make_image_bytes()] * 2} | columns))
    write_files(directory, {"data.tfrecord": b"".join(map(frame_payload, examples))})


def write_hdf5(directory, columns):
    with h5py.File(directory / "data.h5", "w") as file:
        file.update({"image": [make_random_pixels()] * 2} | columns)


def write_npz(directory, columns):
    np.savez(directory / "data.npz", image=[make_random_pixels()] * 2, **columns)


every_layout = pytest.mark.parametrize(
    "write_source", [write_csv, write_jsonl, write_parquet, write_tfrecord, write_hdf5, write_npz]
)


@every_layout
@pytest.mark.parametrize(
    "name", ["label", "species", "cls", "lbl", "target", "y", "Class_Name", "coarse_label", "cell_type"]
)
def test_label_column_is_inferred(tmp_path, write_source, name):
    write_source(tmp_path, {"city": ["Oslo", "Rome"], name: ["dog", "cat"]})
    actual = import_source(tmp_path)
    assert (actual.labels, actual.info.label_names) == (["dog", "cat"], ("cat", "dog"))
    assert actual.get_field("city") == ["Oslo", "Rome"]


@every_layout
@pytest.mark.parametrize("name", ["label_source", "mime_type", "num_classes", "labels_path"])
def test_other_column_is_an_extra_field(tmp_path, write_source, name):
    write_source(tmp_path, {name: ["dog", "cat"]})
    actual = import_source(tmp_path)
    assert (actual.labels, actual.get_field(name)) == ([None, None], ["dog", "cat"])


@every_layout
def test_standard_label_precedes_other_candidates(tmp_path, write_source):
    write_source(tmp_path, {"species": ["a", "b"], "coarse_label": ["c", "d"], "class": ["dog", "cat"]})
    actual = import_source(tmp_path)
    assert actual.labels == ["dog", "cat"]
    assert (actual.get_field("species"), actual.get_field("coarse_label")) == (["a", "b"], ["c", "d"])


@pytest.mark.parametrize("names", [("x", "y"), ("center_x", "center_y"), ("class_0", "class_1")])
def test_coordinates_and_one_hot_columns_are_not_labels(names):
    assert infer_column_roles(names).labels == ()


@pytest.mark.parametrize("write_source", [write_jsonl, write_parquet, write_tfrecord, write_hdf5])
def test_fractional_target_is_an_extra_field(tmp_path, write_source):
    write_source(tmp_path, {"target": [0.5, 2.0]})
    actual = import_source(tmp_path)
    assert (actual.labels, actual.get_field("target")) == ([None, None], [0.5, 2.0])
