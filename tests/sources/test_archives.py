import gc
import io
import shutil
import tarfile
import tempfile
import zipfile

import pytest

from formatbench.sources.open_source import SourceOptions, open_dataset
from source_files import get_import_error, import_source, make_image_bytes, make_voc_xml, write_files

CAT = ("cat", 1, 2, 3, 4)


@pytest.fixture(autouse=True)
def temporary_directory(tmp_path, monkeypatch):
    (tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    return tmp_path / "temporary"


def write_tar(path, files, links=None):
    with tarfile.open(path, "w") as archive:
        for name, target in (links or {}).items():
            member = tarfile.TarInfo(name)
            member.type, member.linkname = tarfile.SYMTYPE, target
            archive.addfile(member)
        for name, data in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return path


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar", "bztar", "xztar"])
def test_archive_imports_like_its_directory_and_leaves_no_temporary_files(
    tmp_path, temporary_directory, kind
):
    write_files(
        tmp_path,
        {"set/v1/猫.jpg": None, "set/v1/猫.xml": make_voc_xml(CAT), "set/__MACOSX/v1/._猫.jpg": "\0"},
    )
    archive = shutil.move(
        shutil.make_archive(tmp_path / "made", kind, tmp_path / "set"), tmp_path / "download"
    )
    result = import_source(archive)
    assert (result.boxes, result.info.root) == ({"猫.jpg": [CAT]}, archive)
    gc.collect()
    assert not list(temporary_directory.iterdir())
    archive.write_bytes(archive.read_bytes()[: 2048 if kind == "tar" else -40])
    assert "truncated" in get_import_error(archive)


def test_errors_name_the_archive_not_the_temporary_directory(tmp_path):
    archive = write_tar(tmp_path / "a.tar", {"a.jpg": make_image_bytes(), "a.xml": b"<annotation>"})
    assert get_import_error(archive).startswith(f"{archive}/a.xml is truncated")


@pytest.mark.parametrize("name", ["../../../out.jpg", "a/../../out.jpg", "..\\out.jpg", "{}/out.jpg"])
def test_path_traversal_is_rejected(tmp_path, name):
    name = name.format(tmp_path)
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr(name, make_image_bytes())
    for source in (tmp_path / "a.zip", write_tar(tmp_path / "a.tar", {name: make_image_bytes()})):
        assert "leads outside its directory" in get_import_error(source)
    assert not list(tmp_path.rglob("out.jpg"))


def test_tar_links_are_followed_only_within_the_archive(tmp_path):
    inside = write_tar(
        tmp_path / "a.tar", {"cat/a.jpg": make_image_bytes()}, {"dog/b.jpg": "../cat/a.jpg", "ox": "cat"}
    )
    assert import_source(inside).labels == ["cat", "dog", "ox"]
    outside = write_tar(tmp_path / "b.tar", {"up/out.jpg": make_image_bytes()}, {"up": str(tmp_path)})
    assert "leads outside its directory" in get_import_error(outside)
    assert not (tmp_path / "out.jpg").exists()


def test_nested_archive_is_reported(tmp_path):
    write_files(tmp_path, {"set/train/a.jpg": None})
    write_tar(tmp_path / "set/test.tar", {"b.jpg": make_image_bytes()})
    result = import_source(tmp_path / "set")
    assert result.names == ["a.jpg"]
    assert result.has_warning("Archives inside the source, which were not read: 1 (test.tar).")


@pytest.mark.parametrize("kind", ["zip", "tar"])
def test_images_are_read_without_extraction(tmp_path, temporary_directory, kind):
    files = {
        "a.jpg": make_image_bytes(seed=1),
        "a.xml": make_voc_xml(CAT),
        "again/a.jpg": make_image_bytes(seed=1),
        "again/a.xml": make_voc_xml(CAT),
    }
    archive = shutil.make_archive(tmp_path / "made", kind, write_files(tmp_path / "set", files))
    dataset = open_dataset(archive, SourceOptions())
    assert [bytes(row) for batch in dataset.iter_batches() for row in batch["image"]] == [
        make_image_bytes(seed=1)
    ]
    assert sorted(path.name for path in temporary_directory.rglob("a.*")) == ["a.xml", "a.xml"]


def test_corrupt_zip_member_is_detected(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("a.jpg", make_image_bytes())
    (tmp_path / "a.zip").write_bytes((tmp_path / "a.zip").read_bytes().replace(b"JFIF", b"JFIX"))
    assert "a.zip is truncated or corrupt (Bad CRC-32" in get_import_error(tmp_path / "a.zip")
