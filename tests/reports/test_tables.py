import io
import subprocess

import pandas as pd
import pytest
from msgspec.structs import replace
from rich.console import Console

from formatbench.reports.html.reports import render_run_page
from formatbench.reports.metrics import CASE_METRICS, Metric
from formatbench.reports.render import csv_export
from formatbench.reports.render.csv_export import render_csv_files
from formatbench.reports.render.markdown import render_markdown_report
from formatbench.reports.render.terminal import WIDTH, render_result
from formatbench.reports.tables import reads
from formatbench.reports.tables.run import build_run_sections
from formatbench.reports.wording.limitations import describe_limitations
from formatbench.reports.wording.notes import format_label
from formatbench.results.schema import EpochTraffic, Goal, Host, Request, Shuffle, Stages, Traffic, Worker
from formatbench.results.verdict import Verdict
from runs import make_result
from runs import make_training_case as case

TRIAL = {
    "batches": 40,
    "batch_p50_seconds": 0.02,
    "batch_p99_seconds": 0.05,
    "peak_memory_bytes": 80_000_000,
    "busy_share": 0.4,
    "stages": Stages(storage=1, parsing=1, decoding=6, resizing=2),
}


def make_worker(host, seconds):
    times = dict.fromkeys(("first_batch_seconds", "batch_p50_seconds", "batch_p99_seconds"), 0.01)
    return Worker(host=host, samples=500, seconds=seconds, cpu_seconds=seconds, peak_memory_bytes=1, **times)


@pytest.fixture
def local_result():
    weak = {
        "through": "loader",
        "access": "buffered",
        "shuffle": Shuffle(quality=0.3, correlation=0.9),
        "buffer_samples": 64,
    }
    rates = {1: 1000, 2: 1800, 4: 1600}
    result = make_result(*(case("raw", rate, trial=TRIAL, workers=n, **weak) for n, rate in rates.items()))
    result.request = Request(goal=Goal(need=2400))
    return result


@pytest.fixture
def cluster_result():
    epoch = EpochTraffic(requests=1200, bytes=5_000_000, counted_samples=100)
    remote = {"cache": "unknown", "copy_first": True, "epoch_traffic": epoch}
    trial = {"workers": (make_worker(0, 0.5), make_worker(1, 0.625)), "start_skew_seconds": 0.004}
    trial["traffic"] = Traffic(requests=9, retries=1)
    two = case("lmdb", 1600, hosts=2, trial=trial, void_trials=["a worker died"], **remote)
    result = make_result(case("lmdb", 1000, **remote), two)
    result.machine = replace(result.machine, remote="s3", cache_eviction_error="it is remote")
    result.hosts = [Host(name=n, machine="m", processor="", cores=2, memory_bytes=10**9) for n in ("a", "=b")]
    return result


def render_terminal(result):
    console = Console(file=io.StringIO(), width=WIDTH)
    for renderable in render_result(result, verbose=True):
        console.print(renderable)
    return console.file.getvalue()


def test_the_verdict_comes_first_and_a_saved_one_is_kept(local_result):
    assert render_terminal(local_result).startswith("\nVerdict for cells\nUse raw")
    local_result.verdict = [Verdict(dataset="cells", sentences=("Use <b>.",), command="a ``` b")]
    assert render_markdown_report(local_result, {}).startswith(
        "# formatbench report\n\n## Verdict for cells\n\n**Use &lt;b&gt;.**\n\n````\na ``` b\n````\n"
    )


@pytest.mark.parametrize("source", ["a/" * 40, "it's 画像/" * 30, "'" * 70])
def test_a_long_command_can_be_pasted(local_result, source):
    local_result.request = Request(sources=(source,))
    command = render_terminal(local_result).partition("  formatbench convert")[2].partition("\n\n")[0]
    arguments = subprocess.run(
        ["sh", "-c", f"printf '%s\\n' {command}"], capture_output=True, text=True
    ).stdout
    assert arguments.splitlines() == [source, "cells-raw", "-f", "raw"]


def test_the_report_has_the_detail_tables(local_result):
    report = render_markdown_report(local_result, {})
    for expected in (
        "### Read buffered, warm, to tensor, through loader, 2 workers",
        "| **raw (weak shuffle)** | **1.80k** | **1.80k–1.80k** | **0.30** |",
        "| raw (weak shuffle) | 1.00 ms | 20.0 ms | 50.0 ms | 0.25 | 80.0 MB | 40% |",
        "too few for a p99",
        "| raw (weak shuffle) | 10% | 10% | 60% | 20% |",
        "| raw (weak shuffle) | 1.00k | 1.80k (90%) | 1.60k (40%) | 3 or more (projected) |",
        "More workers than cores (2)",
    ):
        assert expected in report
    output = render_terminal(local_result)
    assert (output.count("Read buffered"), "1.80k (90%)" in output, "p99" in output) == (1, True, False)


def test_an_inconclusive_comparison_has_a_note():
    cases = [case(name, [1000, 1300, 800, 1200, 750, 1000]) for name in "ab"]
    cases += [case("c", [900, 1170, 720, 1080, 675, 900]), case("d", [700, 1400, 1000, 800, 1000, 1000])]
    report = render_markdown_report(make_result(*cases), {})
    assert "| 0.90 (0.90–0.90) | too close to call |" in report
    assert "a gap to the best of 1.5× for d, 1.11× for c." in report
    assert "- c: Slower by its own interval, but not by enough to rule out chance" in report


def test_a_step_time_shows_accelerator_utilization_in_the_terminal(local_result):
    local_result.request = Request(step_seconds=0.02)
    assert render_terminal(local_result).count("accelerator busy") == 1


def test_a_format_that_cannot_shuffle_is_named_once():
    skipped = [case("tar", [], workers=n, status="skipped", reason="it only streams") for n in (1, 2)]
    report = render_markdown_report(make_result(case("raw", 100), *skipped), {})
    assert "- tar (every shuffled workload): skipped, it only streams." in report


def test_a_resize_on_delivery_is_not_a_lossy_store():
    result = make_result(*(case(name, 1, lossy=("resized to 8×8",)) for name in ("whole", "small")))
    result.stores[0].losses = ()
    assert [format_label(result, read) for read in result.reads] == ["whole", "small (lossy)"]
    assert "- whole: Resized to 8×8 on delivery, not in the store." in render_markdown_report(result, {})


def test_a_metric_reaches_every_output_from_one_row(local_result, monkeypatch):
    added = Metric("luck_share", lambda ranked_case: 0.25, "rates", "luck", "{:.1%}".format)
    for module in (reads, csv_export):
        monkeypatch.setattr(module, "CASE_METRICS", [*CASE_METRICS, added])
    for output in (
        render_terminal(local_result),
        render_markdown_report(local_result, {}),
        render_run_page(local_result),
    ):
        assert "luck" in output
        assert "25.0%" in output
    assert set(pd.read_csv(io.StringIO(render_csv_files(local_result)["reads.csv"]))["luck_share"]) == {0.25}


def test_figures_sort_by_value(local_result):
    table = next(
        table for table in build_run_sections(local_result)[0].tables if table.title.startswith("Read")
    )
    row = table.groups[0][0]
    assert table.workload == local_result.reads[0].workload
    assert list(zip(row.cells, row.sort_keys, strict=True))[:2] == [
        ("raw (weak shuffle)", None),
        ("1.00k", 1000),
    ]


def test_remote_stores_and_hosts(cluster_result):
    report = render_markdown_report(cluster_result, {})
    for expected in (
        "### Hosts (one machine), shuffled, cache unknown, to tensor",
        "| lmdb (copy first) | 2 hosts × 1 worker | 1.60k | 80% | =b | 800 | 4.00 ms | 1 |",
        "| lmdb (copy first) | 1,200 | 5.00 MB | 100 samples | 6 |",
        "each worker copies the whole store",
        "reads that fresh copy from the page cache",
        "on each of 2 hosts (one machine)",
        "A trial was void, and is left out: a worker died.",
    ):
        assert expected in report
    assert "cold" not in render_terminal(cluster_result).lower()


def test_csv_files_have_scaling_stage_and_remote_columns(local_result, cluster_result):
    def get_last_row(result, name, *columns):
        return list(pd.read_csv(io.StringIO(render_csv_files(result)[name])).iloc[-1][list(columns)])

    columns = (
        "shuffle_quality",
        "scaling_efficiency",
        "decoding_share",
        "busy_share",
        "more_workers_than_cores",
    )
    assert get_last_row(local_result, "reads.csv", *columns) == pytest.approx([0.3, 0.4, 0.6, 0.4, True])
    assert get_last_row(local_result, "trials.csv", "workers", "decoding_seconds") == [4, 6]
    assert get_last_row(cluster_result, "reads.csv", "hosts", "epoch_requests", "retries", "void_trials") == [
        2,
        1200,
        6,
        1,
    ]
    assert get_last_row(cluster_result, "trials.csv", "remote_requests") == [9]
    assert get_last_row(cluster_result, "workers.csv", "host", "seconds") == [1, 0.625]


def test_limitations_are_derived_from_the_run(local_result, cluster_result):
    local_result.datasets[0].population = 5000
    outputs = [" ".join(describe_limitations(result)) for result in (local_result, cluster_result)]
    for expected_text in ("only a warm cache", "1,000 of its 5,000", "More than 2 workers", "Many hosts"):
        assert [expected_text in output_text for output_text in outputs] == [True, False]
    for expected_text in ("what a server has cached", "only 1 worker", "A real cluster"):
        assert [expected_text in output_text for output_text in outputs] == [False, True]


def test_the_read_table_has_queue_depth_and_startup_time():
    trial = {"reads_in_flight": 256, "startup_seconds": 0.25}
    result = make_result(case("raw", 900, through="loader", trial=trial), case("lmdb", 300, through="loader"))
    table = next(table for table in build_run_sections(result)[0].tables if table.title.startswith("Read"))
    rows = [dict(zip(table.headers, row.cells, strict=True)) for row in table.groups[0]]
    assert [(row["depth"], row["start-up"]) for row in rows] == [("256", "250 ms"), ("", "")]
    first = pd.read_csv(io.StringIO(render_csv_files(result)["reads.csv"])).iloc[0]
    assert list(first[["reads_in_flight", "startup_seconds", "through"]]) == [256, 0.25, "loader"]


def test_sizes_are_given_against_raw_and_not_against_a_smaller_lossy_store():
    result = make_result(case("jpeg", 1, lossy=("encoded as JPEG",)), case("tfrecord", 1), case("raw", 1))
    result.stores[1].bytes = 6_024_000
    table = build_run_sections(result)[0].tables[0]
    assert [row.cells[table.headers.index("vs raw")] for row in table.groups[0]] == [
        "0.33×",
        "+0.4%",
        "+0.0%",
    ]
