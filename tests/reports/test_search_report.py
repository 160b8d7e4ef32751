"""The report of `tune`."""

import base64

import msgspec
import numpy as np
import pandas as pd
import pytest
from msgspec.structs import replace
from PIL import Image

from formatbench.reports.charts.plans import build_plan_chart
from formatbench.reports.html.reports import render_run_page
from formatbench.reports.render.markdown import render_markdown_report
from formatbench.results.file import encode_result
from saved_runs import run_in_process
from searches import make_search_result


def run_report(directory, result, *flags):
    """Report on a file that holds the crops of `result`, as those of 0.2.0 do."""
    (directory / "t.json").write_bytes(msgspec.json.encode(result))
    return run_in_process("report", "t.json", "-o", "out", *flags, cwd=directory)


def test_throughput_is_plotted_against_size_and_colored_by_fidelity():
    (plot,) = build_plan_chart(make_search_result()).panels
    bands = {segment.color: segment.name for segment in plot.legend}
    assert [(p.mark.name, p.mark.value_text, bands.get(p.mark.color), p.on_front) for p in plot.points] == [
        ("224×224 pixels [1]", "9.00k", "the same inputs", True),
        ("short 256 JPEG 90 [2]", "3.00k (38.2 dB, chosen)", "36 to 40 dB", True),
        ("same bytes [3]", "1.50k (47.0 dB)", "44 dB or more", False),
        ("short 256 WebP 80 [4]", "900 (35.9 dB)", "under the minimum of 36 dB", True),
        ("your files", "400", None, False),
    ]
    assert (plot.points[-1].mark.shape, plot.points[-1].mark.size_bytes) == ("baseline", 10**7)


def test_the_tables_compare_each_plan_with_the_source():
    markdown = render_markdown_report(make_search_result(), {}).replace("**", "")
    assert (
        "| 256 px, JPEG 90, in raw (chosen) | 3.00k | 2.70k–3.30k | 7.5× | 5.00 MB | 0.50× | 1 | warm |"
        in markdown
    )
    assert "| 256 px, WebP 80, in lmdb | no | 35.9 dB | 35.9 dB |" in markdown


def test_the_source_is_marked_as_chosen_when_no_plan_is():
    result = make_search_result()
    result.verdict = [replace(result.verdict[0], choice=None)]
    assert "**your files (chosen)**" in render_markdown_report(result, {})


def test_a_result_file_has_no_crops_and_no_names_of_images():
    result = make_search_result()
    crop, content = result.search.crops[0], encode_result(result)
    assert (base64.b64encode(crop.original) in content, crop.name.encode() in content) == (False, False)
    assert result.search.crops == [crop]


def test_crops_are_shown_until_no_images_removes_every_one(tmp_path):
    result, output_directory = make_search_result(), tmp_path / "out"
    assert "Store at 256 px" in run_report(tmp_path, result).stdout
    pixels = np.asarray(Image.open(output_directory / "crops.png"))
    red, blue = (np.nonzero((pixels == color).all(axis=2))[1] for color in ((255, 0, 0), (0, 0, 255)))
    assert red.max() < blue.min()
    encoded_crop = base64.b64encode(result.search.crops[0].original).decode()
    assert encoded_crop in (output_directory / "report.html").read_text()
    assert list(pd.read_csv(output_directory / "stores.csv")["psnr_median_decibels"].dropna()) == [
        38.26,
        35.99,
        47,
    ]

    assert run_report(tmp_path, result, "--no-images").returncode == 0
    assert sorted(path.name for path in output_directory.glob("*.png")) == [
        "size-throughput.png",
        "throughput.png",
    ]
    assert "<img" not in (output_directory / "report.html").read_text()
    assert "crops.png" not in (output_directory / "report.md").read_text()


@pytest.mark.parametrize(
    ("flags", "expected_text"), [(["--need", "5"], "to `formatbench tune`"), ([], "Add --no-images")]
)
def test_goal_flags_for_a_search_and_a_corrupt_crop_are_rejected(tmp_path, flags, expected_text):
    result = make_search_result()
    result.search.crops = [replace(result.search.crops[0], stored=b"not a picture")]
    process = run_report(tmp_path, result, *flags)
    assert (process.returncode, expected_text in " ".join(process.stderr.split())) == (2, True)


def test_an_interrupted_search_has_a_page_and_no_verdict_of_a_run():
    result = make_search_result()
    result.verdict, result.finished, result.reads = [], None, []
    page = render_run_page(result)
    assert "formatbench tune --resume" in page
    assert "Nothing is recommended" not in page
