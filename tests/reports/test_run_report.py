import io

import pandas as pd
import pytest
from msgspec.structs import replace
from PIL import Image
from rich.console import Console

from forks import use_fork_server
from formatbench.reports.render.terminal import WIDTH, render_result
from formatbench.reports.report_directory import write_report
from formatbench.reports.wording import text
from runs import make_case, make_result
from saved_runs import run_in_process

HOSTILE = "=cmd()|<script>[bold]$\\frac$ \x1b[31m\n画像\udcff"


@pytest.fixture
def result():
    return make_result(
        make_case("raw", [4000, 4100, 3900, 4000, 4000, 4000]),
        make_case("hdf5", [3920, 4100, 3900, 3960, 3960, 3960]),
        make_case("jpeg", [1000, 1025, 975, 1000, 800, 1000], lossy=("encoded as JPEG",)),
        make_case("plain-read", [80_000] * 6),
        population=10_000,
    )


def render_terminal(result):
    console = Console(file=io.StringIO(), width=WIDTH)
    for renderable in render_result(result, verbose=True):
        console.print(renderable)
    return console.file.getvalue()


def render_rows(result):
    return [" ".join(line.split()) for line in render_terminal(result).splitlines()]


def test_the_table_shows_ratios_intervals_and_ties(result):
    assert {
        "raw 4.00k 3.90k–4.10k 4.00 50% 0% 1 tie, chosen",
        "hdf5 3.96k 3.90k–4.10k 3.96 50% 0% 0.99 (0.98–1.00) tie",
        "jpeg (lossy) 1.00k 800–1.02k 1.00 50% 0% 0.25 (0.20–0.25) excluded",
        "plain-read 80.0k 80.0k–80.0k 80.0 50% 0% 20 (20–21) limit",
        "hdf5 encoded 4.00 MB 2.0× 4.20 MB 3 500 ms 250 ms–2.00 s",
    } <= set(render_rows(result))


def test_a_subset_is_projected_and_labelled(result):
    assert {"Projection to all 10,000 samples", "raw 20.0 MB 21.0 MB 5.00 s"} <= set(render_rows(result))


def test_a_cold_case_shows_its_read_amplification():
    case = make_case("raw", [1000] * 6, cache="cold", deliver="tensor")
    case.trials = [replace(trial, disk_bytes=3_600_000, stored_bytes=100_000) for trial in case.trials]
    assert "raw 1.00k 1.00k–1.00k 1.00 50% 0% 36× only case, chosen" in render_rows(make_result(case))


def test_a_case_above_the_raw_io_limit_has_a_note():
    cases = [
        make_case(name, [rate] * 6) for name, rate in (("raw", 900), ("memo", 9000), ("plain-read", 1000))
    ]
    assert "- memo: Faster than a plain read" in render_terminal(make_result(*cases))


def test_a_long_label_wraps_and_cuts_no_number():
    label = "hdf5:" + "compression=gzip," * 8
    result = make_result(make_case(label, [1e6, 2e6] * 3), make_case("raw", [1.5e6] * 6))
    assert max(map(len, render_terminal(result).splitlines())) <= 100
    assert "1.00M–2.00M" in render_terminal(result)
    assert "…" not in render_terminal(result)


def test_report_files_have_the_same_values_as_the_table(tmp_path, result):
    markdown = write_report(result, tmp_path).with_suffix(".md").read_text()
    assert "| jpeg (lossy) | 1.00k | 800–1.02k | 1.00 | 50% | 0% | 0.25 (0.20–0.25) | excluded |" in markdown
    for name in ("size", "write-time", "throughput", "size-throughput"):
        assert f"]({name}.png)" in markdown
        with Image.open(tmp_path / f"{name}.png") as image:
            assert image.width > 800
    reads = pd.read_csv(tmp_path / "reads.csv").set_index("format")
    assert list(reads.loc["jpeg", ["samples_per_second", "ratio_to_best"]]) == pytest.approx([1000, 0.25])
    assert list(reads.loc["jpeg", ["outcome", "lossy"]]) == ["slower", "encoded as JPEG"]
    assert list(pd.read_csv(tmp_path / "stores.csv")["bytes"]) == [2_000_000, 4_000_000, 6_000_000]
    assert len(pd.read_csv(tmp_path / "trials.csv")) == 24


def test_names_are_escaped_in_every_output(tmp_path):
    result = make_result(make_case(HOSTILE, [5] * 6, dataset=HOSTILE))
    assert "[bold]$\\frac$ \\x1b[31m\\n画像" in render_terminal(result)
    assert "\x1b" not in render_terminal(result)
    markdown = write_report(result, tmp_path).with_suffix(".md").read_text()
    # A fenced block needs no escaping, and the command must be verbatim.
    assert "<script>" not in "".join(markdown.split("\n```\n")[::2])
    assert "=cmd()\\|&lt;script&gt;" in markdown
    assert pd.read_csv(tmp_path / "reads.csv")["dataset"][0].startswith("'=cmd()")


def test_an_interrupted_run_with_nothing_measured_still_reports(tmp_path, result):
    result.finished = None
    for store in result.stores:
        store.verified, store.write_seconds = False, []
    for read in result.reads:
        read.trials = []
    assert "interrupted" in write_report(result, tmp_path).with_suffix(".md").read_text()


@pytest.mark.parametrize(
    ("actual", "expected"),
    [
        (text.format_count(999.6), "1.00k"),
        (text.format_count(99.96), "100"),
        (text.format_count(2_345_678), "2.35M"),
        (text.format_size(999), "999 B"),
        (text.format_size(999_600), "1.00 MB"),
        (text.format_duration(0.9996), "1.00 s"),
        (text.format_duration(0.00042), "0.420 ms"),
        (text.format_duration(5400), "90.0 min"),
        (text.pluralize(4888, "box"), "4,888 boxes"),
    ],
)
def test_numbers_round_to_three_digits(actual, expected):
    assert actual == expected


@pytest.mark.parametrize(
    ("widths", "expected_text"),
    [((30, 30), "images of 30×20"), ((90, 10, 40), "images of many sizes, 40×20 at the median")],
)
@use_fork_server()
def test_a_dataset_is_described_with_its_image_size(tmp_path, widths, expected_text):
    (tmp_path / "images").mkdir()
    for number, width in enumerate(widths):
        Image.new("RGB", (width, 20), (number, 0, 0)).save(tmp_path / "images" / f"{number}.png")
    process = run_in_process(
        "run", "images", "-f", "raw", "--quick", "--no-report", "-o", "r.json", cwd=tmp_path
    )
    assert expected_text in " ".join(process.stdout.split())
