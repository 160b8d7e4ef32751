from unittest import mock

import msgspec
import pytest
from msgspec.structs import replace

from formatbench.formats.tfrecord import TFRecord
from formatbench.reports.wording.verdict import compute_verdicts
from formatbench.results.schema import Goal, Request, Shuffle, Stages, Workload
from formatbench.results.verdict import Verdict
from runs import make_result, make_training_case

RESIZED = ("resized to 224×224",)
NOISY = [1000, 1150, 850, 1100, 900, 980]
WILD = [1000, 1220, 790, 1150, 850, 980]


def make_case(*arguments, cpu_utilization=1.0, **fields):
    through = "reader" if fields.get("deliver") == "stored" or fields.get("hosts") else "loader"
    record = make_training_case(*arguments, **{"through": through} | fields)
    readers = record.workers * record.hosts
    record.trials = [
        replace(trial, cpu_seconds=cpu_utilization * readers * trial.seconds) for trial in record.trials
    ]
    return record


def make_sized_result(*cases, megabytes=(), **dataset):
    """Build a result on a machine with 1 GB and two cores. By default, stores take 2, 4, 6… MB."""
    result = make_result(*cases, **dataset)
    for store, size in zip(result.stores, megabytes, strict=False):
        store.bytes = int(size * 1e6)
    return result


def compute_verdict(result, **goal):
    (verdict,) = compute_verdicts(result, Goal(**goal))
    assert msgspec.convert(msgspec.to_builtins(verdict), Verdict) == verdict
    return verdict, " ".join(verdict.sentences)


def test_a_clear_winner():
    verdict, _ = compute_verdict(
        make_sized_result(make_case("raw", 500), make_case("lmdb", 1000), megabytes=(4, 4))
    )
    assert verdict.sentences == (
        "Use lmdb: it is the fastest format for shuffled reading to tensors from a warm cache, "
        "2.0× as fast as raw.",
        "lmdb gave 1,000 samples/s with 1 worker through formatbench.Loader.",
        "The dataset takes 4.00 MB and fits in 1.00 GB of memory, so the warm rate counts.",
    )
    assert (verdict.outcome, verdict.leaders, verdict.samples_per_second) == ("fastest", ("lmdb",), 1000)
    assert verdict.command == "formatbench convert cells cells-raw -f lmdb"


def test_tie_is_reported_with_its_tie_break():
    verdict, text = compute_verdict(
        make_sized_result(make_case("hdf5", 300), make_case("lmdb", 980), make_case("tfrecord", 1000))
    )
    assert (verdict.choice, verdict.outcome, verdict.leaders) == ("lmdb", "tie", ("tfrecord", "lmdb"))
    assert verdict.sentences[:2] == (
        "Use lmdb: it is the smaller of the 2 formats that were not shown to differ in speed.",
        "tfrecord and lmdb tie for shuffled reading to tensors from a warm cache.",
    )
    assert "hdf5 is 2.0× smaller but 3.3× slower" in text
    assert verdict.settling_rounds is None


def test_negligible_size_difference_breaks_no_tie():
    verdict, text = compute_verdict(
        make_sized_result(make_case("a", 980), make_case("b", 1000), megabytes=(100, 101))
    )
    assert verdict.choice == "b"
    assert "it measured fastest of the 2 within 2% of the smallest size, among the 2 formats" in text


def test_a_choice_among_stores_of_one_size_gives_its_real_reason():
    verdict, text = compute_verdict(
        make_sized_result(
            make_case("a", 980), make_case("b", 990), make_case("c", 1000), megabytes=(100, 101, 150)
        )
    )
    assert verdict.choice == "b"
    assert "fastest of the 2 within 2% of the smallest size, among the 3 formats" in text


def test_too_close_to_call_estimates_the_required_rounds():
    result = make_sized_result(
        make_case("a", NOISY), make_case("b", 1000), setup_seconds=60, round_seconds=[10.0] * 6
    )
    verdict, text = compute_verdict(result)
    assert (verdict.outcome, verdict.leaders) == ("too close to call", ("b", "a"))
    # A spread of 0.115 and a gap of 0.009 tie within 10% after (2.84 × 0.115 / 0.086)² rounds.
    assert (verdict.settling_rounds, verdict.settling_budget_seconds) == (15, 240)
    assert "The choice among them hardly matters: noise could hide a gap of 1." in text
    assert "--budget" not in text


def test_a_short_run_is_advised_for_a_wide_gap():
    result = make_sized_result(
        make_case("a", WILD), make_case("b", 1000), setup_seconds=60, round_seconds=[1.0] * 6
    )
    verdict, text = compute_verdict(result)
    advice = f"--budget {verdict.settling_budget_seconds / 60:.0f}m (about {verdict.settling_rounds} rounds)"
    assert f"{advice} may settle it" in text
    result.request = Request(rounds=6)
    assert f"{advice} in place of --rounds may settle it" in compute_verdict(result)[1]
    result.datasets[0].round_seconds = []
    assert f"--rounds {verdict.settling_rounds} may settle it" in compute_verdict(result)[1]


def test_budget_estimate_includes_other_datasets():
    others = [make_case(name, 1000, dataset="birds") for name in "abcd"]
    result = make_sized_result(
        make_case("a", NOISY), make_case("b", 1000), *others, setup_seconds=60, round_seconds=[10.0] * 6
    )
    result.datasets[1].round_seconds = [0.1] * 6
    # Two of six cases get a third of the budget, and need 60 + 15 × 10 seconds.
    assert compute_verdicts(result)[0].settling_budget_seconds == 660


def test_busy_machine_is_reported_and_leaves_the_target_unknown():
    cases = [make_case("raw", 141), make_case("raw", 148, workers=2)]
    verdict, text = compute_verdict(make_sized_result(*cases), need=400)
    assert (verdict.meets_need, "No format reaches" in text, "quieter" in text) == (False, True, False)
    verdict, text = compute_verdict(
        make_sized_result(*cases, make_case("raw", 90, through="reader", cpu_utilization=0.4)), need=400
    )
    assert (verdict.meets_need, "No format reaches" in text, "quieter" in text) == (None, False, True)


def test_no_format_meets_the_target():
    verdict, text = compute_verdict(
        make_sized_result(make_case("a", 500), make_case("b", 250), make_case("plain-read", 2000)), need=2400
    )
    assert (verdict.choice, verdict.meets_need, verdict.workers) == ("a", False, None)
    assert "misses the target of 2,400 samples/s" in text
    assert "No format reaches it" in text
    assert "plain read of its bytes gave only 2,000" in text
    stream = make_case("tar", 3000, access="buffered")
    text = compute_verdict(
        make_sized_result(make_case("a", 500), make_case("plain-read", 2000), stream), need=2400
    )[1]
    assert ("misses the target" in text, "No format reaches" in text) == (True, False)


def test_only_a_lossy_format_meets_the_target():
    result = make_sized_result(
        make_case("raw", 500),
        make_case("float32", 3000, form="tensor", lossy=RESIZED),
        make_case("plain-read", 2000),
    )
    verdict, text = compute_verdict(result, need=2400)
    assert (verdict.choice, verdict.lossy, verdict.meets_need) == ("float32", RESIZED, True)
    assert "No lossless format reaches the target, and float32 is lossy: resized to 224×224." in text


def test_a_lossy_format_is_otherwise_a_trade_off():
    result = make_sized_result(
        make_case("raw", 1000), make_case("float32", 3000, form="tensor", lossy=RESIZED), megabytes=(1, 12)
    )
    result.reads[0].lossy = RESIZED
    verdict, text = compute_verdict(result, need=2400)
    assert (verdict.choice, verdict.lossy) == ("raw", ())
    assert (verdict.workers, verdict.workers_projected, verdict.more_workers_than_cores) == (3, True, True)
    assert "3 or more workers (projected), more than this machine's 2 cores" in text
    assert (
        "float32 (lossy: resized to 224×224) is 3.0× as fast but 12× larger, "
        "and meets the target with 1 worker."
    ) in text


def test_measured_workers_come_before_projected_ones():
    result = make_sized_result(make_case("raw", 1000), make_case("raw", 1600, workers=2))
    verdict, text = compute_verdict(result, need=1500)
    assert (verdict.workers, verdict.workers_projected, verdict.workload.workers) == (2, False, 2)
    assert "projected" not in text
    verdict, text = compute_verdict(result, need=3000)
    assert (verdict.workers, verdict.workers_projected) == (5, True)
    assert verdict.workers_range == (4, 5)
    assert "3,000 samples/s, which takes 4 to 5 workers (projected)" in text


def test_workers_beyond_the_cores_do_not_decide():
    result = make_sized_result(
        make_case("a", 2000, workers=2),
        make_case("b", 1000, workers=2),
        make_case("a", 900, workers=8),
        make_case("b", 1800, workers=8),
    )
    assert compute_verdict(result)[0].choice == "a"
    result.reads[2] = make_case("a", 2500, workers=8)
    assert (
        "8 workers through formatbench.Loader, more than this machine's 2 cores: that meets"
        in compute_verdict(result, need=2400)[1]
    )


@pytest.mark.parametrize(
    ("goal", "choice", "expected_text"),
    [
        ({}, "tied", "smaller of the 2 formats that were not shown to differ in speed"),
        ({"prefer": "speed"}, "fast", "it measured fastest of the 2 formats that were not shown to differ"),
        ({"prefer": "size"}, "small", "smallest of the 4 formats that were ranked. fast is 4.0× as fast"),
        ({"prefer": "size", "need": 900}, "tied", "smaller of the 2 formats that can meet the target"),
        ({"prefer": "size", "need": 5000}, "fast", "measured fastest of the 2 formats"),
        ({"prefer": "write"}, "writer", "shortest write time of the 4 formats"),
        ({"max_size_bytes": 5_000_000}, "writer", "fastest format within 5.00 MB"),
        ({"max_size_bytes": 1_000_000}, None, "the smallest, small, would take 2.00 MB"),
    ],
)
def test_goal_determines_the_choice(goal, choice, expected_text):
    result = make_sized_result(
        make_case("small", 250), make_case("writer", 500), make_case("tied", 990), make_case("fast", 1000)
    )
    result.stores[1].write_seconds = [0.1]
    verdict, text = compute_verdict(result, **goal)
    assert verdict.choice == choice
    assert expected_text in text
    assert (verdict.outcome == "slower") == (goal in ({"prefer": "size"}, {"prefer": "write"}))


def test_the_goal_is_by_default_that_of_the_run():
    result = make_sized_result(make_case("small", 250), make_case("fast", 1000))
    result.request = Request(goal=Goal(prefer="size"))
    assert (compute_verdicts(result)[0].choice, compute_verdicts(result, Goal())[0].choice) == (
        "small",
        "fast",
    )


@pytest.mark.parametrize(
    ("population", "choice", "cache", "expected_text"),
    [
        (None, "b", "warm", "so the warm rate counts"),
        (300_000, "a", "warm", "All 300,000 samples would take 600 MB (projected) and fit in"),
        (1_000_000, "a", "cold", "too much to stay cached in 1.00 GB of memory, so the cold rate counts"),
    ],
)
def test_the_full_size_of_each_store_decides_its_cache(population, choice, cache, expected_text):
    cases = [
        make_case("a", 2000),
        make_case("b", 4000),
        make_case("a", 900, cache="cold"),
        make_case("b", 300, cache="cold"),
    ]
    verdict, text = compute_verdict(make_sized_result(*cases, population=population))
    assert (verdict.choice, verdict.workload.cache, verdict.fits_in_memory) == (
        choice,
        cache,
        cache == "warm",
    )
    assert expected_text in text
    assert ("cold rate of b, which would not fit" in text) == (population == 300_000)


def test_nothing_is_projected_from_a_cold_start():
    start = make_case("a", 5000, cache="cold", trial={"cached_share": 0.9})
    verdict, text = compute_verdict(make_sized_result(start, population=10**6), need=2400)
    assert (verdict.meets_need, verdict.workers) == (None, None)
    assert "cold start" in text
    verdict, text = compute_verdict(
        make_sized_result(start, make_case("b", 1000, cache="cold"), population=10**6)
    )
    assert verdict.choice == "b"
    assert "Excluded for a cold start" in text
    too_large = make_sized_result(
        start, make_case("b", 1000, cache="cold"), megabytes=(4, 2), population=10**6
    )
    assert "Excluded for a cold start" not in compute_verdict(too_large, max_size_bytes=3 * 10**9)[1]


def test_the_workload_nearest_to_training_decides():
    cases = [
        make_case("a", 100, through="reader", access="sequential"),
        make_case("b", 100, access="buffered", deliver="stored"),
        make_case("c", 100, through="reader", access="buffered"),
        make_case("d", 100, deliver="stored"),
        make_case("e", 100, through="reader"),
        make_case("f", 100, through="stock"),
        make_case("g", 100, through="dataloader"),
        make_case("h", 100),
    ]
    assert [compute_verdict(make_sized_result(*cases[:count]))[0].choice for count in range(1, 9)] == list(
        "abcdefgh"
    )


def test_stored_delivery_ranks_one_form_and_leaves_the_target_unknown():
    result = make_sized_result(
        make_case("raw", 5000, deliver="stored"), make_case("npy", 9000, deliver="stored", form="pixels")
    )
    verdict, text = compute_verdict(result, need=2400)
    assert (verdict.choice, verdict.meets_need) == ("raw", None)
    assert "Decoding was not timed" in text


@pytest.mark.parametrize("goal", [{"prefer": "size"}, {"max_size_bytes": 3_000_000}])
def test_a_smaller_store_that_was_not_ranked_is_named_where_size_decides(goal):
    result = make_sized_result(
        make_case("png", 90, deliver="stored", form="pixels"), make_case("raw", 5000, deliver="stored")
    )
    expected_text = "png takes only 2.00 MB, but is not ranked, since it holds other bytes"
    assert (
        expected_text in compute_verdict(result, **goal)[1],
        expected_text in compute_verdict(result)[1],
    ) == (True, False)


def test_a_failed_format_is_named_and_never_chosen():
    result = make_sized_result(make_case("wrong", 9000), make_case("hangs", 8000), make_case("raw", 100))
    result.stores[0].status = "failed"
    result.reads.append(make_case("hangs", [], cache="cold", status="failed"))
    verdict, text = compute_verdict(result)
    assert (verdict.choice, verdict.failed) == ("raw", ("wrong", "hangs"))
    assert "wrong and hangs failed" in text


@pytest.mark.parametrize(
    ("rounds", "quick", "remedy"), [(5, False, "--rounds 6"), (6, True, "Leave --quick out")]
)
def test_a_short_run_recommends_nothing(rounds, quick, remedy):
    result = make_sized_result(make_case("a", 100, rounds), make_case("b", 9000, rounds))
    result.settings = replace(result.settings, quick=quick)
    verdict, text = compute_verdict(result)
    assert (verdict.choice, verdict.command, verdict.outcome) == (None, None, "unranked")
    assert remedy in text


@pytest.mark.parametrize(
    ("cached_fraction", "ending"), [(0.1, ""), (0.9, ", though the page cache helped b")]
)
def test_preliminary_verdict_reports_a_cold_start(cached_fraction, ending):
    started = make_case("b", 9000, 1, cache="cold", trial={"cached_share": cached_fraction})
    verdict, _ = compute_verdict(make_sized_result(make_case("a", 100, 1, cache="cold"), started))
    assert verdict.sentences[1].endswith(f"cold storage ran at 100 to 9,000 samples/s with 1 worker{ending}.")


def test_step_time_implies_a_target_throughput():
    result = make_sized_result(make_case("raw", 400, trial={"busy_share": 0.625}))
    result.request = Request(step_seconds=0.05)
    verdict, text = compute_verdict(result)
    assert (verdict.need, verdict.workers) == (640, 2)
    assert "With a step of 50 ms and 1 worker, the accelerator would be busy 62% of the time." in text


@pytest.mark.parametrize(
    ("storage", "expected_text"),
    [
        (1, "Decoding and resizing are the limit, at 85% of the time, so the container hardly matters."),
        (31, "Of its time, 62% goes to storage, 4% to parsing, 24% to decoding and 10% to resizing."),
    ],
)
def test_verdict_reports_the_stage_breakdown(storage, expected_text):
    stages = Stages(storage=storage, parsing=2, decoding=12, resizing=5)
    assert (
        expected_text
        in compute_verdict(make_sized_result(make_case("raw", 400, trial={"stages": stages})))[0].sentences
    )


def test_container_is_not_called_irrelevant_if_another_is_slower():
    trial = {"stages": Stages(storage=1, parsing=2, decoding=17)}
    text = compute_verdict(make_sized_result(make_case("raw", 400, trial=trial), make_case("gzip", 100)))[1]
    assert "Decoding is the limit, at 85% of the time, so a faster container would hardly help." in text


def test_a_weak_shuffle_is_never_ranked_silently():
    weak = make_case("tar", 2000, access="buffered", shuffle=Shuffle(quality=0.3, correlation=0.9))
    full = make_case("raw", 1000, access="buffered", shuffle=Shuffle(quality=0.98, correlation=0))
    assert (
        "weak, with a quality of 0.30 out of 1, so the ranking against raw (0.98)"
        in compute_verdict(make_sized_result(weak, full))[1]
    )
    verdict, text = compute_verdict(make_sized_result(weak, full, make_case("raw", 500)))
    assert verdict.choice == "raw"
    assert "through a buffer, it read at 4.0× this rate, with a shuffle of quality 0.30" in text


def test_a_remote_run_on_hosts_is_never_called_cold():
    remote = {"cache": "unknown", "copy_first": True}
    verdict, text = compute_verdict(
        make_sized_result(
            make_case("lmdb", 500, hosts=1, **remote), make_case("lmdb", 900, hosts=2, **remote)
        ),
        need=800,
    )
    assert verdict.workload == Workload("shuffled", "unknown", "tensor", 1, 2)
    assert "1 worker on each of 2 hosts" in text
    assert "each worker copies all of it first" in text
    assert "cold" not in text
    assert "a copy that was in memory" not in text
    assert (
        "a copy that was in memory"
        in compute_verdict(make_sized_result(make_case("lmdb", 500, **remote), population=10**6))[1]
    )


def test_cached_copy_of_a_large_dataset_is_excluded():
    cases = make_case("lmdb", 5000, cache="unknown", copy_first=True), make_case("raw", 1000, cache="unknown")
    assert compute_verdict(make_sized_result(*cases))[0].choice == "lmdb"
    verdict, text = compute_verdict(make_sized_result(*cases, population=10**6))
    assert (verdict.choice, verdict.leaders) == ("raw", ("raw",))
    assert (
        "Excluded for reading a copy that was in memory, which inflates a large dataset's rate: lmdb." in text
    )
    assert "lmdb (copy first) is 5.0× as fast" in text
    verdict, text = compute_verdict(make_sized_result(cases[0], population=10**6), need=2400)
    assert (verdict.choice, verdict.meets_need, verdict.workers) == ("lmdb", None, None)
    assert "from a fresh copy" in text


def test_a_file_for_each_sample_counts_the_blocks_that_it_takes():
    result = make_sized_result(
        make_case("jpeg", 1000), make_case("raw", 1000), megabytes=(1.2, 1.3), population=100_000
    )
    result.stores[0].files, result.stores[0].allocated_bytes = 1002, 4_096_000
    assert compute_verdict(result, prefer="size")[0].choice == "raw"
    assert compute_verdict(result, max_size_bytes=125_000_000)[0].choice is None
    del result.stores[1], result.reads[1]
    assert compute_verdict(result)[0].full_size_bytes == 409_600_000


def test_verdict_reports_use_of_the_builtin_reader():
    result = make_sized_result(make_case("tfrecord", 1000))
    assert "own reader" not in compute_verdict(result)[1]
    store = result.stores[0]
    store.adapter, store.options, store.stock_reader = "tfrecord", {"reader": "ours"}, TFRecord.stock_reader
    assert "the library itself only reads sequentially" in compute_verdict(result)[1]
    result.reads[0].access = "buffered"
    assert "add --through stock to `formatbench run` to time tf.data." in compute_verdict(result)[1]
    assert "C module" not in compute_verdict(result)[1]
    with mock.patch("formatbench.tfrecord.compiled.code_path", return_value="protobuf"):
        result.stores[0].warnings = TFRecord().get_warnings()
    assert "tfrecord: It ran slowly, since formatbench's C module is missing" in compute_verdict(result)[1]


def test_no_long_run_is_advised():
    result = make_sized_result(
        make_case("a", WILD), make_case("b", 1000), setup_seconds=60, round_seconds=[300.0] * 6
    )
    verdict, text = compute_verdict(result)
    assert verdict.settling_budget_seconds > 3600
    assert ("too noisy to settle" in text, "--budget" in text) == (True, False)
    assert "hardly matters, since each meets the target" in compute_verdict(result, need=100)[1]
