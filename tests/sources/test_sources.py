import pytest

from formatbench.errors import InputError
from formatbench.sources.open_source import SourceOptions
from formatbench.tfrecord import serialize_example
from formatbench.tfrecord.framing import frame_payload
from source_files import (
    LFS_POINTER,
    get_import_error,
    import_source,
    make_image_bytes,
    make_voc_xml,
    write_files,
)


def test_builtin_name_warns_when_it_shadows_a_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(write_files(tmp_path, {"digits/a.jpg": None, "mnist/b.jpg": None}))
    assert import_source("digits", samples=2).has_warning("./digits")
    assert (import_source("./digits").names, import_source("mnist").names) == (["a.jpg"], ["b.jpg"])


def test_a_glob_and_a_path_that_only_looks_like_one(tmp_path):
    write_files(tmp_path, {"set [1]/a.jpg": None, "x/a1.jpg": None, "x/a2.jpg": None, "x/b.jpg": None})
    assert (import_source(tmp_path / "set [1]").names, import_source(tmp_path / "x/a*").names) == (
        ["a.jpg"],
        ["a1.jpg", "a2.jpg"],
    )


@pytest.mark.parametrize(
    ("content", "cause"),
    [(LFS_POINTER, "Git LFS pointer"), ("<!doctype html>", "HTML page"), (b"", "or write it again")],
)
@pytest.mark.parametrize("name", ["train.tfrecord", "data.zip", "data.h5"])
def test_failed_download_is_identified(tmp_path, name, content, cause):
    write_files(tmp_path, {name: content})
    assert cause in get_import_error(tmp_path / name)
    assert cause in get_import_error(tmp_path)


def test_nothing_to_read(tmp_path):
    assert "Did you mean 'cifar10'?" in get_import_error("cifar")
    assert "has no images" in get_import_error(tmp_path)
    assert "no files of the coco layout" in get_import_error(
        write_files(tmp_path, {"a.jpg": None}), layout="coco"
    )


def test_a_stray_file_does_not_decide_the_layout(tmp_path):
    yolo = {f"{n}.jpg": None for n in range(4)} | {f"{n}.txt": "0 .5 .5 .1 .1" for n in range(4)}
    actual = import_source(write_files(tmp_path / "yolo", yolo | {"0.xml": make_voc_xml()}))
    assert (actual.info.layout, actual.has_warning("Also found: voc")) == ("yolo", True)
    records = {
        "data": frame_payload(serialize_example({"image": make_image_bytes()})) * 3,
        "preview.jpg": None,
    }
    assert import_source(write_files(tmp_path / "records", records)).info.layout == "tfrecord"


@pytest.mark.parametrize("options", [{"samples": 0}, {"seed": -1}, {"layout": "nuscenes"}, {"shape": (5,)}])
def test_bad_options_name_their_flag(options):
    with pytest.raises(InputError, match=f"--{next(iter(options))}"):
        SourceOptions(**options)


def test_a_flag_that_does_nothing_is_named(tmp_path):
    assert import_source("digits", samples=1, split="val").has_warning("layout: --split.")
    assert import_source(write_files(tmp_path, {"a.jpg": None}), shape=(8, 8)).has_warning(
        "folder layout: --shape."
    )


@pytest.mark.parametrize("left", [b"", b'{"formatbe', bytes(900)])
def test_a_store_whose_manifest_was_emptied_is_not_read_as_loose_images(tmp_path, left):
    write_files(tmp_path, {"manifest.json": left, "a.jpg": None})
    assert "manifest.json is empty or truncated" in get_import_error(tmp_path)
    assert import_source(tmp_path, layout="folder").names == ["a.jpg"]
    assert import_source(write_files(tmp_path, {"manifest.json": "{}"})).names == ["a.jpg"]
