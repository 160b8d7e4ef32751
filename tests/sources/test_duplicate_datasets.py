import gzip

import pytest

from formatbench.tfrecord import serialize_example
from formatbench.tfrecord.framing import frame_payload
from source_files import import_source, make_image_bytes, make_voc_xml, write_files

CAT = ("cat", 1, 2, 3, 4)
LAYOUTS = {
    "voc": {
        "img/a.jpg": None,
        "img/b.jpg": None,
        "ann/a.xml": make_voc_xml(CAT),
        "ann/b.xml": make_voc_xml(),
    },
    "folder": {"cat/a.jpg": None, "dog/b.jpg": None},
}


def add_prefix(prefix, files):
    return {prefix + name: content for name, content in files.items()}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("prefixes", [("", "set/"), ("v1/", "v1/old/set/"), ("", "set/", "set/set/")])
def test_nested_duplicate_is_reported_and_not_read(tmp_path, layout, prefixes):
    expected = import_source(write_files(tmp_path / "alone", LAYOUTS[layout]))
    for prefix in prefixes:
        write_files(tmp_path / "nested", add_prefix(prefix, LAYOUTS[layout]))
    result = import_source(tmp_path / "nested")
    assert (result.info.layout, result.rows) == (layout, expected.rows)
    assert result.has_warning(f"repeat the dataset around them, which were not read: {len(prefixes) - 1} (")


def test_other_images_under_the_same_names_and_sizes_are_samples(tmp_path):
    files = {"a.bmp": make_image_bytes(codec="BMP"), "more/a.bmp": make_image_bytes(codec="BMP", seed=1)}
    assert import_source(write_files(tmp_path, files)).names == list(files)


def test_a_copy_that_adds_annotations_is_read(tmp_path):
    result = import_source(
        write_files(tmp_path, {"a.jpg": None, "done/a.jpg": None, "done/a.xml": make_voc_xml(CAT)})
    )
    assert result.boxes == {"a.jpg": [CAT]}


@pytest.mark.parametrize("prefixes", [("", "set/"), ("set/", "set (1)/")])
def test_modified_or_sibling_duplicate_gives_a_warning(tmp_path, prefixes):
    files = {"cat/a.jpg": make_image_bytes(seed=1), "dog/a.jpg": make_image_bytes(seed=2)}
    write_files(tmp_path, add_prefix(prefixes[0], files | {"dog/b.jpg": None}))
    assert not import_source(tmp_path).has_warning("read twice")
    result = import_source(write_files(tmp_path, add_prefix(prefixes[1], files)))
    assert len(result.rows) == 5
    assert result.has_warning("in another directory, read twice: 2 (")


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("data_batch_1.bin", bytes(3073)),
        ("a.tfrecord", frame_payload(serialize_example({"image": make_image_bytes()}))),
    ],
    ids=["cifar", "tfrecord"],
)
def test_a_file_and_its_gzip_count_once(tmp_path, name, data):
    result = import_source(write_files(tmp_path, {name: data, f"{name}.gz": gzip.compress(data)}))
    assert len(result.rows) == 1
    assert result.has_warning(f"which were not read: 1 ({name}.gz)")
