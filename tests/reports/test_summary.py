"""One screen for each dataset, in the terminal and in a notebook."""

import ast
import base64
import io
import re
from html import unescape

import pytest
from msgspec.structs import replace
from PIL import Image
from rich.console import Console

from formatbench import Result
from formatbench.reports.html.reports import render_run_page
from formatbench.reports.render.markdown import render_markdown_report
from formatbench.reports.render.terminal import render_plain_text, render_result
from formatbench.results.file import encode_result
from full_results import make_full_result
from runs import make_case, make_result
from saved_runs import run_in_process
from searches import make_search_result


def save_and_load(tmp_path, result):
    (tmp_path / "r.json").write_bytes(encode_result(result))
    return Result(tmp_path / "r.json")


def test_a_large_run_fits_one_screen_and_counts_omissions():
    result = make_full_result()
    result.datasets[0].warnings = [f"Oddity {number}." for number in range(30)]
    result.reads[-1].status, result.reads[-1].reason = "failed", "it crashed"
    screen, verbose_output = (
        render_plain_text(render_result(result)),
        render_plain_text(render_result(result, verbose=True)),
    )
    # The command adds a blank line, and the paths of the result and the report.
    assert screen.count("\n") + 3 <= 40 < verbose_output.count("\n")
    assert all(
        expected_text in screen for expected_text in ("FAILED, it crashed", "chosen", "formatbench convert")
    )
    assert re.search(r"\d+ more notes did not fit.*\nand \d+ more\n", screen, re.DOTALL)
    assert ("Oddity 29" in screen, "Oddity 29" in verbose_output) == (False, True)


def test_a_note_is_red_by_type_and_not_by_text():
    failed = make_case("lmdb", [], status="failed", reason="it crashed")
    result = make_result(make_case("raw", [900] * 6), failed)
    result.datasets[0].warnings = ["Left out: FAILED, final.jpg"]
    for verbose in (False, True):
        segments = [
            segment for part in render_result(result, verbose) for segment in Console(width=100).render(part)
        ]
        red = "".join(s.text for s in segments if s.style and s.style.color and s.style.color.name == "red")
        assert ("it crashed" in red, "final.jpg" in red) == (True, False)
    assert re.findall(r'class="failed">(\w+)', render_run_page(result)) == ["lmdb"]


def test_repr_names_the_command_for_verbose_output(tmp_path):
    result = save_and_load(tmp_path, make_result(make_case("raw", [900] * 6)))
    for rendered in (repr(result), result._repr_html_()):
        assert f"formatbenchreport{tmp_path}/r.json--verbose" in "".join(rendered.split())


def test_a_small_run_loses_no_sentence_or_format(tmp_path):
    result = save_and_load(tmp_path, make_result(make_case("raw", [900] * 6), make_case("npy", [300] * 6)))
    output = " ".join(repr(result).split())
    assert all(sentence in output for sentence in result.verdict.sentences)
    assert re.search(r"raw 2.00 MB .* 900 .*fastest, chosen npy 4.00 MB .* 300 .*slower", output)


def test_the_table_has_the_size_that_the_verdict_compares():
    result = make_result(make_case("jpeg", [910] * 6), make_case("raw", [900] * 6))
    result.stores[0].files, result.stores[0].allocated_bytes = 1000, 6_000_000
    output = " ".join(render_plain_text(render_result(result)).split())
    assert re.search(r"Use raw: it is the smaller .* jpeg on disk 6.00 MB .* raw 4.00 MB", output)


@pytest.mark.parametrize("is_reordered", [False, True])
def test_an_order_that_the_rates_do_not_show_is_explained(tmp_path, is_reordered):
    rates = [100, 200, 300, 400, 500, 600]
    other_rates = [95, 190, 390, 380, 475, 570] if is_reordered else [rate * 0.95 for rate in rates]
    result = save_and_load(tmp_path, make_result(make_case("raw", rates), make_case("npy", other_rates)))
    assert ["Rows go by" in rendered for rendered in (repr(result), result._repr_html_())] == [
        is_reordered
    ] * 2


def test_the_loader_line_can_be_pasted_from_every_page(tmp_path):
    search = make_search_result()
    line = {"command": "formatbench convert a b -f raw", "loader": {"workers": 2}, "splits": ("train", "val")}
    search.verdict = [replace(search.verdict[0], **line)]
    for page in (
        render_run_page(search),
        render_markdown_report(search, {}),
        save_and_load(tmp_path, search)._repr_html_(),
    ):
        pasted = unescape(re.search(r"formatbench\.Loader\([^<\n]*", page)[0])
        assert "Add split=" in pasted
        ast.parse(pasted)


def test_a_notebook_shows_the_verdict_and_a_figure_and_keeps_names_as_text(tmp_path):
    html = save_and_load(tmp_path, make_result(make_case("<script>", [900] * 6)))._repr_html_()
    assert ("Use &lt;script&gt;" in html, "<script>" in html) == (True, False)
    assert Image.open(io.BytesIO(base64.b64decode(re.search(r'base64,([^"]+)', html)[1]))).width > 500


def test_a_searchs_frame_names_its_plans(tmp_path):
    search = make_search_result()
    frame = save_and_load(tmp_path, search).to_pandas()
    assert set(frame["plan"]) == {"your files", *(finalist.name for finalist in search.search.finalists)}
    assert frame["psnr_median_decibels"].dtype == float


def test_help_does_not_truncate_command_summaries(tmp_path):
    assert "..." not in run_in_process("--help", cwd=tmp_path).stdout.partition("Commands:")[2]


@pytest.mark.parametrize("command", ["run", "tune", "convert", "inspect"])
def test_help_starts_with_examples_and_leaves_no_flag_out_of_a_group(tmp_path, command):
    page = run_in_process(command, "--help", cwd=tmp_path).stdout
    assert re.findall(r"^(\w.*):$", page, re.MULTILINE)[:3] == ["Examples", "Arguments", "Everyday"]
    assert re.findall(r"--[\w-]+", page.partition("\nOther:")[2]) == ["--help"]
