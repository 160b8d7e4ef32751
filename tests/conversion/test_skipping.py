"""A conversion fails if it would leave out a sample, an annotation or a shard. A stray file only warns."""

import json
import shlex

import numpy as np
import pytest

import formatbench
from forks import use_fork_server
from formatbench.analysis.verdict.conversion import build_convert_command
from formatbench.errors import InputError
from formatbench.results.file import load_result
from saved_runs import run_in_process
from source_files import make_image_bytes, make_voc_xml, write_files

LFS_POINTER = "version https://git-lfs.github.com/spec/v1\n"
VOC = {"a.jpg": None, "a.xml": make_voc_xml(("cat", 1, 1, 5, 5))}


def read_skipped(store_directory):
    return json.loads((store_directory / "manifest.json").read_text()).get("skipped", [])


def assert_flag_required(source, store_directory, example, sample_count=1):
    with pytest.raises(InputError, match=f"{example}.*--skip-invalid"):
        formatbench.convert(source, store_directory, "raw")
    assert not store_directory.exists()
    assert len(formatbench.convert(source, store_directory, "raw", skip_invalid=True)) == sample_count
    assert example.replace("\\", "") in str(read_skipped(store_directory))


@pytest.mark.parametrize(
    ("files", "example"),
    [
        ({"b.jpg": LFS_POINTER}, "b.jpg"),
        ({"b.xml": VOC["a.xml"]}, "b.xml"),
        ({"a.json": "{}"}, "a.json"),
        ({"ImageSets/Main/train.txt": "a\nabsent\n"}, "absent"),
    ],
)
def test_a_lost_sample_or_annotation_needs_skip_invalid(tmp_path, files, example):
    assert_flag_required(write_files(tmp_path / "data", VOC | files), tmp_path / "store", example)


@pytest.mark.parametrize(
    "files",
    [
        {"a.csv": "filename,label,split\na.jpg,0,train\nb.jpg,0,Validation\nabsent.jpg,0,Validation\n"},
        {"train.csv": "filename,label\na.jpg,0\n", "val.csv": "filename,label\nb.jpg,0\nabsent.jpg,0\n"},
        VOC | {"b.xml": VOC["a.xml"], "ImageSets/Main/train.txt": "a", "ImageSets/Main/val.txt": "b\nabsent"},
    ],
)
def test_a_missing_image_is_a_loss_only_in_its_split(tmp_path, files):
    source = write_files(tmp_path / "data", {"a.jpg": None, "b.jpg": None} | files)
    assert len(formatbench.convert(source, tmp_path / "train", "raw", split="train")) == 1
    for split in "val", "train,val", None:
        with pytest.raises(InputError, match=r"absent.*--skip-invalid"):
            formatbench.convert(source, tmp_path / "store", "raw", split=split)


@pytest.mark.parametrize(
    "files",
    [
        {"notes.txt": "hello"},
        {"train.log": "read a.jpg"},
        {"statistics.json": '{"largest": "a.jpg"}'},
        {"model.onnx": LFS_POINTER},
        {"docs/plot.png": None},
    ],
)
def test_a_stray_file_only_warns(tmp_path, capsys, files):
    assert (
        len(formatbench.convert(write_files(tmp_path / "data", VOC | files), tmp_path / "store", "raw")) == 1
    )
    assert (next(iter(files)) in capsys.readouterr().err, read_skipped(tmp_path / "store")) == (True, [])


def write_shard(path):
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    path.parent.mkdir(exist_ok=True)
    parquet.write_table(pyarrow.table({"image": [make_image_bytes()]}), path)


@pytest.mark.parametrize("source", ["data", "data/train-*.parquet"])
def test_an_incomplete_series_needs_skip_invalid(tmp_path, source):
    write_shard(tmp_path / "data/train-00001-of-00004.parquet")
    assert_flag_required(tmp_path / source, tmp_path / "store", r"train-\*-of-00004")


@pytest.mark.parametrize("name", ["train-00001-of-00004.parquet", "train-0000[01]-of-*"])
def test_a_requested_part_of_a_series_is_complete(tmp_path, name):
    write_shard(tmp_path / "data/train-00001-of-00004.parquet")
    assert len(formatbench.convert(tmp_path / "data" / name, tmp_path / "store", "raw")) == 1


def test_an_empty_shard_needs_skip_invalid(tmp_path):
    write_shard(tmp_path / "data/a.parquet")
    assert_flag_required(write_files(tmp_path / "data", {"b.parquet": b""}), tmp_path / "store", "b.parquet")


def test_a_missing_shard_of_an_index_needs_skip_invalid(tmp_path):
    formatbench.write(source := tmp_path / "data", [{"image": make_image_bytes()}], "mds").close()
    for path in source.glob("manifest.*"):
        path.unlink()
    index = json.loads((source / "index.json").read_text())
    index["shards"].append(json.loads(json.dumps(index["shards"][0]).replace("00000", "00001")))
    (source / "index.json").write_text(json.dumps(index))
    assert_flag_required(source, tmp_path / "store", "shard.00001.mds")


def test_write_needs_skip_invalid(tmp_path):
    samples = [{"image": make_image_bytes(), "mask": np.zeros((2, 2), np.uint8)}, {"image": b"no image"}]
    with pytest.raises(InputError, match="skip_invalid=True"):
        formatbench.write(tmp_path / "store", samples)
    assert not list(tmp_path.iterdir())
    with pytest.warns(UserWarning, match="skipped"):
        assert len(formatbench.write(tmp_path / "store", samples, skip_invalid=True)) == 1
    assert len(read_skipped(tmp_path / "store")) == 2


def test_strict_conflicts_with_skip_invalid(tmp_path):
    with pytest.raises(InputError, match="only one"):
        formatbench.convert("digits", tmp_path / "store", "raw", strict=True, skip_invalid=True)


@use_fork_server()
@pytest.mark.slow
def test_the_printed_command_converts_a_source_with_losses(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_files(tmp_path / "data", VOC | {"b.jpg": LFS_POINTER})
    result = formatbench.run("data", formats=["raw"], quick=True, no_report=True)
    record = load_result(result.path)
    arguments = shlex.split(build_convert_command(record, record.datasets[0], record.stores[0]))[1:]
    assert ("--skip-invalid" in arguments, run_in_process(*arguments, cwd=tmp_path).returncode) == (True, 0)
