import json

import numpy as np
import pytest
from PIL import Image
from typer.testing import CliRunner

from formatbench.cli.app import app
from formatbench.errors import InputError
from formatbench.tfrecord import serialize_example
from formatbench.tfrecord.framing import frame_payload
from source_files import make_image_bytes, make_voc_xml, run_cli_subprocess, write_files


@pytest.fixture
def source(tmp_path):
    files = {
        "a.jpg": None,
        "a.xml": make_voc_xml(("cat", 0.1, 2, 11, 12), ("dog", 1, 1, 1, 1)),
        "b.png": make_image_bytes(8, 9, "PNG"),
    }
    return write_files(tmp_path / "set", files)


def run_inspect(*arguments):
    return CliRunner().invoke(app, ["inspect", *map(str, arguments)], catch_exceptions=False).stdout


def test_the_summary(source):
    assert run_inspect(source).splitlines()[:4] == [
        "Source    set",
        "Layout    voc",
        "Samples   2",
        "Images    8 to 40 wide, 9 to 20 high, 2 sizes, RGB",
    ]
    summary = json.loads(run_inspect(source, "--json"))
    assert [summary[key] for key in ("layout", "samples", "boxes", "classes")] == [
        "voc",
        2,
        2,
        {"cat": 1, "dog": 1},
    ]
    assert summary["warnings"][1] == "Boxes with no area, kept as written: 1 (a.jpg)."


def test_the_list(source):
    boxes = [[0.1, 2, 11, 12], [1, 1, 1, 1]]
    assert [json.loads(line) for line in run_inspect(source, "--list").splitlines()] == [
        {
            "name": "a.jpg",
            "width": 40,
            "height": 20,
            "label": None,
            "boxes": boxes,
            "classes": ["cat", "dog"],
        },
        {"name": "b.png", "width": 8, "height": 9, "label": None, "boxes": [], "classes": []},
    ]


def test_the_preview_draws_boxes_where_they_are(tmp_path):
    write_files(tmp_path / "set", {"a.xml": make_voc_xml(("cat", 10, 5, 30, 15))})
    Image.new("RGB", (40, 20), "grey").save(tmp_path / "set/a.png")
    run_inspect(tmp_path / "set", "--preview", tmp_path / "sheet.png")
    rows, columns = np.nonzero(np.ptp(np.asarray(Image.open(tmp_path / "sheet.png")), axis=2) > 100)
    scale, margin = 8, 8
    drawn = (np.array([columns.min(), rows.min(), columns.max(), rows.max()]) - margin) / scale
    assert drawn == pytest.approx([10, 5, 30, 15], abs=0.3)
    with pytest.raises(InputError, match="inside the source"):
        run_inspect(tmp_path / "set", "--preview", tmp_path / "set/a.png")


def test_records_are_described_with_or_without_images(tmp_path):
    table, images = (
        frame_payload(serialize_example(example))
        for example in ({"mass": 4.5}, {"image": make_image_bytes()})
    )
    write_files(tmp_path, {"table/data": table, "images": images})
    assert '"mass": FixedLenFeature([], "float32")' in run_inspect(tmp_path / "table")
    assert json.loads(run_inspect(tmp_path / "table/data", "--json"))["records"]["records"] == 1
    assert "4.5" in run_inspect(tmp_path / "table/data", "--record", 0)
    assert all(
        expected_text in run_inspect(tmp_path / "images")
        for expected_text in ("40×20", '"image": FixedLenFeature')
    )


def test_flags_reach_the_importer(tmp_path):
    source = write_files(tmp_path, {"x": bytes(range(48))}) / "x"
    summary = json.loads(
        run_inspect(source, "--json", "--shape", "2x4x1", "--dtype", "uint16", "--samples", 2)
    )
    assert (summary["samples"], summary["population"], summary["width"]) == (2, 3, [4, 4])


def test_control_characters_are_escaped_and_bad_input_is_one_message(tmp_path):
    assert (
        "\x1b"
        not in run_cli_subprocess(
            "inspect", write_files(tmp_path, {"\x1b[2Jcat/a.jpg": None, "dog/b.jpg": "x"})
        ).stdout
    )
    process = run_cli_subprocess("inspect", tmp_path, "--strict")
    assert (process.returncode, process.stdout, len(process.stderr.splitlines())) == (2, "", 1)
