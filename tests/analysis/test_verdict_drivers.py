"""A verdict's throughput for each driver, and its comparison with the baseline."""

import ast

import pytest
from msgspec.structs import replace

from formatbench.formats.registry import load_format_class, parse_format
from formatbench.reports.html.reports import render_run_page
from formatbench.reports.render.markdown import render_markdown_report
from formatbench.reports.wording.verdict import compute_verdicts, format_loader_call
from formatbench.results.schema import EpochTraffic, Goal, Request, Shuffle, Stages
from formatbench.results.workload import LoaderSettings
from runs import make_result, make_training_case


def make_reader_case(label, rate, **fields):
    case = make_training_case(label, rate, **fields)
    case.trials = [
        replace(trial, cpu_seconds=trial.seconds * case.workers * case.hosts) for trial in case.trials
    ]
    return case


def make_loader_case(label, rate, **fields):
    settings = LoaderSettings(size=(320, 240), fit="letterbox")
    return make_training_case(label, rate, **{"through": "loader", "loader": settings} | fields)


def make_baseline_case(rate, **fields):
    return make_loader_case("your files", rate, driver="baseline", **fields)


def compute_verdict(*cases, remote=None, population=None, **goal):
    result = make_result(*cases, population=population)
    result.request = Request(goal=Goal(**goal), loader=LoaderSettings(fit="letterbox"))
    result.machine = replace(result.machine, remote=remote)
    (verdict,) = compute_verdicts(result)
    return verdict, " ".join(verdict.sentences)


def test_reader_throughput_is_not_compared_with_the_target():
    verdict, text = compute_verdict(make_reader_case("raw", 250_000), need=100_000)
    assert (verdict.choice, verdict.meets_need, verdict.workers, verdict.loader) == ("raw", None, None, None)
    assert "not an end-to-end throughput: add --through loader" in text
    assert "meets" not in text


def test_the_loader_decides_and_the_other_drivers_are_quoted():
    cases = [
        make_reader_case("raw", 250_000),
        make_reader_case("lmdb", 100_000),
        make_loader_case("raw", 20_000),
        make_loader_case("lmdb", 40_000),
    ]
    verdict, text = compute_verdict(*cases, make_loader_case("lmdb", 5000, through="dataloader"), need=30_000)
    assert (verdict.choice, verdict.samples_per_second, verdict.meets_need) == ("lmdb", 40_000, True)
    assert "Through PyTorch's DataLoader, it gave 5,000 samples/s with 1 worker." in text
    assert "250,000" not in text


@pytest.mark.parametrize(("need", "workers", "rate"), [(None, 2, 1800), (900, 1, 1000), (1500, 2, 1800)])
def test_the_rate_the_workers_and_the_keywords_are_of_one_case(need, workers, rate):
    verdict, _ = compute_verdict(
        make_loader_case("raw", 1000), make_loader_case("raw", 1800, workers=2), need=need
    )
    assert (verdict.samples_per_second, verdict.workload.workers) == (rate, workers)
    assert verdict.ranked_workload.workers == 2
    assert verdict.loader == {
        "batch_size": 32,
        "size": (320, 240),
        "fit": "letterbox",
        "shuffle": True,
        "workers": workers,
    }


def test_a_projection_from_one_count_spans_the_noise_of_this_run():
    verdict, text = compute_verdict(make_loader_case("raw", [800, 1000, 1000, 1000, 1000, 1250]), need=5000)
    assert (verdict.workers, verdict.workers_range) == (5, (4, 7))
    assert "takes 4 to 7 workers (projected)" in text
    assert "assumes perfect scaling" in text


def test_io_limit_is_ignored_if_the_loader_exceeded_it():
    assert (
        compute_verdict(make_loader_case("raw", 1000), make_reader_case("plain-read", 2000), need=3000)[
            0
        ].meets_need
        is False
    )
    assert (
        compute_verdict(make_loader_case("raw", 1000), make_reader_case("plain-read", 500), need=3000)[
            0
        ].workers
        == 3
    )


def test_the_gain_over_the_files_is_stated():
    verdict, text = compute_verdict(make_loader_case("raw", 900), make_baseline_case(300), need=200)
    assert (verdict.choice, verdict.baseline.keep, verdict.leaders) == ("raw", False, ("raw",))
    assert (verdict.baseline.gain, verdict.baseline.samples_per_second) == pytest.approx((3, 300))
    assert "Your files gave 300 samples/s with 1 worker: a gain of 3.0× (3.0 to 3.0)." in text
    assert "Your files meet the target too" in text


@pytest.mark.parametrize("rate", [200, 310, [250, 500, 280, 450, 400, 290]])
def test_without_a_gain_it_says_to_keep_the_files(rate):
    verdict, text = compute_verdict(make_loader_case("raw", rate), make_baseline_case(300), need=250)
    assert (verdict.choice, verdict.command, verdict.loader, verdict.baseline.keep) == (
        None,
        None,
        None,
        True,
    )
    assert (verdict.samples_per_second, verdict.meets_need) == (300, True)
    assert text.startswith("Keep your files")
    assert "formatbench tune cells" in text
    assert ("Noise could hide a gain" in text) == isinstance(rate, list)


@pytest.mark.parametrize("arguments", [{"prefer": "size"}, {"max_size_bytes": 10**9}, {"remote": "s3"}])
def test_the_files_are_not_kept_where_speed_is_not_all(arguments):
    verdict, text = compute_verdict(make_loader_case("raw", 300), make_baseline_case(300), **arguments)
    assert (verdict.choice, verdict.baseline.keep) == ("raw", False)
    assert "which is not significant" in text


@pytest.mark.parametrize(
    ("rate", "sentence"),
    [(600, "DALI is faster, without converting: it read"), (200, "The fastest peer, DALI, read")],
)
def test_the_verdict_compares_its_choice_with_the_fastest_peer(rate, sentence):
    peers = [
        make_loader_case(name, value, driver=name) for name, value in {"spdl": 150, "dali": rate}.items()
    ]
    verdict, text = compute_verdict(make_loader_case("raw", 300), *peers, make_baseline_case(100))
    assert (verdict.baseline.gain, verdict.peer.gain) == pytest.approx((3, 300 / rate))
    assert verdict.peer.driver == "dali"
    assert f"{sentence} your files at {rate} samples/s with 1 worker. Loader on raw gave" in text


def test_a_failed_baseline_is_no_failed_format():
    verdict, _ = compute_verdict(make_loader_case("raw", 300), make_baseline_case([], status="failed"))
    assert (verdict.choice, verdict.failed, verdict.baseline) == ("raw", (), None)


def test_single_host_loader_does_not_predict_a_cluster():
    verdict, text = compute_verdict(
        make_reader_case("raw", 9000, hosts=2), make_loader_case("raw", 3000), need=2000
    )
    assert (verdict.meets_need, verdict.workload.hosts) == (None, 2)
    assert "Through formatbench.Loader, it gave 3,000 samples/s with 1 worker (one host)." in text


@pytest.mark.parametrize(
    ("quality", "population", "access", "expected_text"),
    [
        (0.95, None, "buffered", "Use raw"),
        (0.40, None, "shuffled", "not chosen, since its shuffle is weak"),
        (0.95, 10**5, "shuffled", "was not measured on the whole dataset"),
    ],
)
def test_remote_store_compares_buffered_and_shuffled_access(quality, population, access, expected_text):
    def make_case(access, rate, quality, requests):
        traffic = EpochTraffic(requests=requests, bytes=1, counted_samples=1000)
        shuffle = Shuffle(quality=quality, correlation=0)
        return make_loader_case(
            "raw", rate, access=access, cache="unknown", shuffle=shuffle, epoch_traffic=traffic
        )

    cases = make_case("shuffled", 300, 1, 1000), make_case("buffered", 2400, quality, 14)
    verdict, text = compute_verdict(*cases, remote="s3", population=population)
    assert verdict.workload.access == access
    assert "Shuffled, it gave 300 samples/s (shuffle 1.00 out of 1, 1,000 requests an epoch)." in text
    assert f"it gave 2,400 samples/s (shuffle {quality:.2f} out of 1, 14 requests an epoch)." in text
    assert expected_text in text
    assert compute_verdict(*cases)[0].workload.access == "shuffled"


@pytest.mark.parametrize(
    ("decoding", "advice"),
    [(97, "formatbench tune cells --fit letterbox --need 500"), (1, "each meets the target.")],
)
def test_where_decoding_is_the_limit_it_points_to_tune_and_not_to_a_longer_run(decoding, advice):
    timed = make_reader_case("a", 900, trial={"stages": Stages(storage=1, parsing=2, decoding=decoding)})
    _, text = compute_verdict(
        timed, make_loader_case("a", [1000, 1150, 850, 1100, 900, 980]), make_loader_case("b", 1000), need=500
    )
    assert advice in text
    assert ("tune" in text) != ("choice among them" in text)


def test_the_report_has_a_table_for_each_driver_and_the_line_to_paste():
    result = make_result(make_reader_case("raw", 5000), make_loader_case("raw", 900), make_baseline_case(300))
    report = render_markdown_report(result, {})
    assert "### Read shuffled, warm, to tensor: " in report
    loaded = report.partition("### Read shuffled, warm, to tensor, through loader")[2]
    assert "| *0.33 (0.33–0.33)* | *baseline* |" in loaded
    line = "Loader('cells-raw', batch_size=32, size=(320, 240), fit='letterbox', shuffle=True, workers=1)"
    assert line in report
    assert line.replace("'", "&#39;") in render_run_page(result)


def test_keeping_the_files_names_a_lossy_store_that_would_be_faster():
    verdict, text = compute_verdict(
        make_loader_case("raw", 300),
        make_loader_case("small", 3000, lossy=("resized",)),
        make_baseline_case(300),
    )
    assert verdict.baseline.keep
    assert "no lossless format was shown to be faster" in text
    assert "Against raw, small (lossy: resized) is 10× as fast" in text


@pytest.mark.parametrize(
    ("population", "fraction", "expects_caveat"),
    [(50_000, 0.4, True), (None, 0.4, False), (50_000, 0.02, False)],
)
def test_keeping_the_source_has_a_caveat_if_subset_epochs_were_short(population, fraction, expects_caveat):
    store = make_loader_case("raw", 300)
    store.trials = [replace(trial, open_seconds=fraction * trial.seconds) for trial in store.trials]
    verdict, text = compute_verdict(store, make_baseline_case(300), population=population)
    assert verdict.baseline.keep
    assert ("of that store's time. The whole dataset would pay less" in text) == expects_caveat


@pytest.mark.parametrize(("files_status", "suspected"), [("failed", True), ("ok", False)])
def test_failing_transform_is_not_attributed_to_the_formats(files_status, suspected):
    result = make_result(make_reader_case("raw", 900), make_loader_case("raw", 300), make_baseline_case(300))
    result.request = Request(loader=LoaderSettings(transform="aug.py:jitter"))
    result.reads[1].status, result.reads[2].status = "failed", files_status
    text = " ".join(compute_verdicts(result)[0].sentences)
    assert ("--transform aug.py:jitter" in text, "raw failed" in text) == (suspected, not suspected)


def test_loader_snippet_passes_a_transform_as_a_function():
    verdict, _ = compute_verdict(
        make_loader_case("raw", 300, loader=LoaderSettings(transform="my/aug.py:jitter"))
    )
    assert verdict.loader["transform"] == "my/aug.py:jitter"
    assert "transform=jitter, shuffle=True, workers=1)  # with jitter from my/aug.py" in format_loader_call(
        verdict
    )


def test_loader_snippet_names_a_file_plugin():
    result = make_result(make_loader_case("raw", 300))
    assert "format=" not in format_loader_call(*compute_verdicts(result))
    result.stores[0].adapter = "/code/mine.py:Mine"
    assert "workers=1, format='/code/mine.py:Mine')" in format_loader_call(*compute_verdicts(result))


@pytest.mark.parametrize(
    ("splits", "options", "expected"),
    [
        ((), {}, None),
        (("trainval", "train", "val"), {}, "train"),
        (("val2017", "train2017"), {"split": "all"}, "train2017"),
        (("trainval", "test"), {}, "trainval"),
        (("trainval", "train", "val"), {"split": "trainval"}, "trainval"),
        (("train", "val"), {"split": "test", "make_splits": "train=0.5,val=0.5"}, "train"),
        (("train2014", "train2017"), {}, None),
        (("fit", "val"), {}, None),
    ],
)
def test_the_loader_call_names_the_training_split(splits, options, expected):
    result = make_result(make_loader_case("raw", 300))
    result.datasets[0].splits = splits
    result.request = replace(result.request, source_options=options)
    (verdict,) = compute_verdicts(result)
    call = format_loader_call(verdict, 98)
    assert (verdict.loader.get("split"), f"split={expected!r}" in call) == (expected, bool(expected))
    assert ("\n# Add split= " in call) == bool(splits and not expected)
    narrow = format_loader_call(*compute_verdicts(result), width=45)
    assert max(map(len, narrow.splitlines())) <= 45
    assert len(ast.parse(narrow).body) == 1


@pytest.mark.parametrize(("through", "noted"), [("loader", True), ("stock", False)])
def test_builtin_reader_note_is_omitted_if_only_the_library_reader_ran(through, noted):
    result = make_result(make_loader_case("hdf5", 300, through=through))
    result.stores[0].notes = ("It is read with low-level calls.",)
    assert ("low-level" in render_markdown_report(result, {})) == noted


def test_long_loader_snippet_wraps_between_arguments():
    verdict, _ = compute_verdict(make_loader_case("raw", 300))
    narrow = format_loader_call(verdict, width=45)
    assert max(map(len, narrow.splitlines())) <= 45
    assert ast.dump(ast.parse(narrow)) == ast.dump(ast.parse(format_loader_call(verdict)))


@pytest.mark.parametrize(
    ("label", "through", "written"),
    [
        ("webdataset", "stock", "webdataset:annotations=native"),
        ("webdataset:index=false #2", "stock", "webdataset:index=false,annotations=native"),
        ("webdataset:annotations=json", "stock", "webdataset:annotations=json"),
        ("webdataset", "loader", "webdataset"),
    ],
)
def test_verdict_for_the_library_reader_adds_native_options(label, through, written):
    result = make_result(make_loader_case(label, 300, through=through, access="buffered"))
    result.stores[0].stock_reader = load_format_class("webdataset").stock_reader
    (verdict,) = compute_verdicts(result)
    assert verdict.command.endswith(f" -f {written}")
    assert ("The command adds" in " ".join(verdict.sentences)) == written.endswith("native")
    assert parse_format(written)[0] == "webdataset"


def test_kept_source_is_compared_with_the_target_at_max_workers():
    cases = (
        make_loader_case("raw", 305),
        make_baseline_case(295),
        make_loader_case("raw", 600, workers=2),
        make_baseline_case(590, workers=2),
    )
    verdict, text = compute_verdict(*cases, need=300)
    assert (verdict.meets_need, verdict.workers, verdict.workload.workers) == (True, 2, 2)
    assert "they gave 590 samples/s with 2 workers" in text
