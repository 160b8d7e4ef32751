"""Annotation files give the same class names in each encoding that people save them in."""

import pytest

from source_files import get_import_error, import_source, make_voc_xml, write_files

FILES = {
    "labels.csv": "image,label\na.jpg,{}\n",
    "metadata.jsonl": '{"file_name": "a.jpg", "label": "{}"}\n',
    "coco.json": '{"images": [{"id": 1, "file_name": "a.jpg"}], "annotations": [], '
    '"categories": [{"id": 1, "name": "{}"}]}',
    "a.xml": make_voc_xml(("{}", 1, 2, 3, 4)),
    "classes.txt": "{}\n",
}


@pytest.mark.parametrize("file", FILES)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_class_name_is_decoded(tmp_path, file, encoding):
    write_files(tmp_path, {file: FILES[file].replace("{}", "café").encode(encoding), "a.jpg": None})
    if file == "classes.txt":
        write_files(tmp_path, {"a.txt": "0 0.5 0.5 0.5 0.5\n"})
    info = import_source(tmp_path).info
    assert [*info.label_names, *info.class_names] == ["café"]


def test_undecodable_file_is_refused(tmp_path):
    write_files(tmp_path, {"labels.csv": b"image,label\na.jpg,\x81\x8d\n", "a.jpg": None})
    assert "labels.csv is not text in UTF-8, UTF-16 or cp1252" in get_import_error(tmp_path)
