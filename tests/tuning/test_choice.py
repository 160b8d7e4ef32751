"""The selection of `tune` and its wording, from synthetic confirmation rounds."""

from typing import NamedTuple

import numpy as np
import pytest
from msgspec.structs import replace

from formatbench.analysis.projection import Population
from formatbench.analysis.verdict.findings import compute_findings
from formatbench.analysis.verdict.selection import select_candidate
from formatbench.errors import InputError
from formatbench.images.spec import ImageSpec
from formatbench.reports.wording.plans import format_plan_name
from formatbench.reports.wording.verdict import compute_verdicts
from formatbench.results.schema import Goal, LoaderSettings, Preference, Request
from formatbench.results.search import (
    Fidelity,
    Finalist,
    LocalCopyEstimate,
    Plan,
    Prices,
    ScreeningResult,
    Search,
    SearchRequest,
    SpecEvaluation,
)
from formatbench.tuning.evaluator import to_format_argument
from formatbench.type_hints import get_type_arguments
from runs import make_case, make_result

SOURCE_SPEC, SOURCE_BYTES = ImageSpec("encoded"), 60_000_000


class Row(NamedTuple):
    images: ImageSpec
    rate: float
    size: float
    psnr: float = 100
    format: str = "raw"
    agreement: float | None = None


JPEG = Row(ImageSpec("encoded", short=256, codec="jpeg", quality=90), 3500, 1 / 6, 38.4)
FINE = Row(ImageSpec("encoded", short=256, codec="jpeg", quality=95, chroma="444"), 2600, 0.4, 43)
PIXELS = Row(ImageSpec("pixels", exact="224x224"), 12_000, 2.5)
SAME = Row(SOURCE_SPEC, 1200, 1.001)
ROWS = (JPEG, FINE, PIXELS, SAME)
DEFAULT_REQUEST = SearchRequest()


def make_tune_result(
    rows=ROWS, files=500, noise=0.01, seed=0, rounds=8, search_request=DEFAULT_REQUEST, **goal
):
    random = np.random.default_rng(seed)
    drift = np.exp(random.normal(0, noise, rounds))
    settings = {"access": "shuffled", "deliver": "tensor", "through": "loader", "workers": 2}
    settings["loader"] = LoaderSettings(size=(224, 224))

    def make_noisy_case(label, rate, **fields):
        return make_case(
            label, (rate * drift * np.exp(random.normal(0, noise, rounds))).tolist(), **settings, **fields
        )

    plans = [Plan(images=row.images, format=row.format, workers=2) for row in rows]
    result = make_result(
        *(
            make_noisy_case(
                to_format_argument(plan, SOURCE_SPEC), row.rate, form=row.images.form, image_spec=row.images
            )
            for plan, row in zip(plans, rows, strict=True)
        )
    )
    result.reads += [make_noisy_case("your files", files, driver="baseline")] if files else []
    result.request = Request(sources=("my data",), goal=Goal(**goal), tensor_size=(224, 224))
    sample_bytes = np.full(1000, SOURCE_BYTES // 1000)
    population = Population.from_sample(sample_bytes, None, search_request, result.machine.memory_bytes)
    result.search = search = Search(
        request=search_request,
        source_bytes=SOURCE_BYTES,
        source=population.project_store(sample_bytes, SOURCE_BYTES, 0, 0),
    )
    for row, plan, store in zip(rows, plans, result.stores, strict=True):
        store.bytes = round(SOURCE_BYTES * row.size)
        store.fidelity = Fidelity(
            samples=500,
            identical=row.psnr == 100,
            psnr_median_decibels=row.psnr,
            psnr_p5_decibels=row.psnr - 3,
            small_box_share=0.02,
            agreement=row.agreement,
        )
        projection = population.project_store(
            sample_bytes * row.size, store.bytes, 0, 10 if row.images.codec else 4 + row.size
        )
        search.finalists.append(
            Finalist(store=store.id, name=format_plan_name(plan), plan=plan, projection=projection)
        )
        search.examined.append(
            SpecEvaluation(images=row.images, thorough=True, bytes=store.bytes, fidelity=store.fidelity)
        )
    return result


def get_verdict(result):
    [verdict] = compute_verdicts(result)
    return verdict


def join_sentences(verdict):
    return "\n".join(verdict.sentences)


def test_selects_the_fastest_plan_within_the_size_and_fidelity_limits():
    verdict = get_verdict(
        make_tune_result((*ROWS, JPEG._replace(rate=9000, psnr=35.9, format="lmdb")), noise=0)
    )
    assert verdict.sentences[0] == (
        "Use short side 256, JPEG 90, packed binary (raw): "
        "7.0× the throughput of your files at 17% of their size, PSNR 38 dB."
    )
    assert verdict.command == "formatbench convert 'my data' cells-raw -f raw:short=256,codec=jpeg,quality=90"
    assert verdict.loader == {"batch_size": 32, "size": (224, 224), "shuffle": True, "workers": 2}
    assert (verdict.outcome, round(verdict.baseline.gain)) == ("fastest", 7)
    assert "Same model inputs: 224×224, pixels, packed binary (raw): 24× the throughput" in join_sentences(
        verdict
    )
    assert "at 2.5× their size, lossless" in join_sentences(verdict)
    assert "PSNR does not prove accuracy" in join_sentences(verdict)
    assert "leaves 2% of the boxes under 8 pixels" in join_sentences(verdict)
    assert "lmdb" not in join_sentences(verdict)


@pytest.mark.parametrize(
    ("goal", "row", "meets"),
    [
        ({"need": 1000}, SAME, True),
        ({"need": 2400}, PIXELS, True),
        ({"need": 2400, "max_size_bytes": SOURCE_BYTES}, FINE, True),
        ({"need": 3000, "max_size_bytes": SOURCE_BYTES}, JPEG, True),
        ({"need": 50_000}, PIXELS, False),
        ({"need": 1000, "prefer": "size"}, JPEG, True),
        ({"prefer": "speed"}, PIXELS, None),
        ({"prefer": "write"}, SAME, None),
        ({"max_size_bytes": 3 * SOURCE_BYTES}, PIXELS, None),
    ],
)
def test_goal_determines_the_choice(goal, row, meets):
    verdict = get_verdict(make_tune_result(**goal))
    assert (verdict.choice, verdict.meets_need) == (
        to_format_argument(Plan(images=row.images), SOURCE_SPEC),
        meets,
    )
    assert ("suits only inputs of 224×224" in join_sentences(verdict)) == (row is PIXELS)
    assert ("misses the target" in join_sentences(verdict)) == (meets is False)
    warned = "larger than your files: about 150 MB against 60.0 MB" in join_sentences(verdict)
    assert warned == (row is PIXELS and "max_size_bytes" not in goal)


@pytest.mark.parametrize("changes", [{"need": 400}, {"files": 3450}, {"files": 9000}])
def test_unconverted_source_is_a_candidate(changes):
    verdict = get_verdict(make_tune_result(**changes))
    assert verdict.sentences[0].startswith("Keep your files")
    assert (verdict.choice, verdict.command, verdict.baseline.keep) == (None, None, True)
    assert "Same model inputs" in join_sentences(verdict)


@pytest.mark.parametrize("noise", [0.02, 0.15])
def test_noise_alone_produces_no_winner(noise):
    rows = [JPEG._replace(format=name) for name in ("raw", "lmdb", "hdf5", "npy")]
    among_plans = [get_verdict(make_tune_result(rows, noise=noise, seed=seed)) for seed in range(60)]
    assert sum(verdict.outcome == "fastest" for verdict in among_plans) <= 1
    assert sum(verdict.choice.startswith("raw") for verdict in among_plans) >= 57
    against_files = [
        get_verdict(make_tune_result(rows, files=JPEG.rate, noise=noise, seed=seed)) for seed in range(60)
    ]
    assert sum(verdict.choice is not None for verdict in against_files) <= 3


def test_of_equally_fast_plans_the_more_faithful_is_chosen():
    verdict = get_verdict(make_tune_result((JPEG, FINE._replace(rate=3450))))
    assert "quality=95" in verdict.choice
    assert "It and 1 other plan tie" in join_sentences(verdict)
    noisy = [
        get_verdict(make_tune_result((JPEG, FINE._replace(rate=3000)), noise=0.12, seed=seed))
        for seed in range(40)
    ]
    assert sum("quality=95" in verdict.choice for verdict in noisy) <= 1


def convert_to_run(result):
    """Return the measurements of a search as the result of a run."""
    stores = [
        replace(store, write_seconds=[plan.projection.convert_seconds])
        for store, plan in zip(result.stores, result.search.finalists, strict=True)
    ]
    return replace(result, search=None, stores=stores)


LOSSLESS_ROWS = [
    Row(ImageSpec("pixels"), rate, size, format=name)
    for name, rate, size in [("raw", 3000, 0.9), ("lmdb", 3050, 0.8), ("hdf5", 2000, 0.5), ("npy", 900, 0.3)]
]


@pytest.mark.parametrize("need", [None, 1000, 1990, 2500, 9000])
@pytest.mark.parametrize("files", [500, 3000])
def test_run_and_tune_select_the_same_candidate_under_the_same_objective(need, files):
    search = make_tune_result(LOSSLESS_ROWS, files, need=need)
    both = [compute_findings(result, result.datasets[0]) for result in (search, convert_to_run(search))]
    selected = set()
    for objective in (*get_type_arguments(Preference), "fidelity", "speed then size", "speed then fidelity"):
        of_tune, of_run = (select_candidate(entry.pool, entry.constraints, objective) for entry in both)
        assert of_tune.selected.case is of_run.selected.case, objective
        selected.add(of_run.selected.case.format)
    assert len(selected) > 1 or (need, files) == (9000, 3000)


@pytest.mark.parametrize("prefer", ["size", "speed", "write"])
@pytest.mark.parametrize(("need", "meets"), [(2900, True), (2950, False)])
def test_both_commands_meet_a_target_by_the_low_end_of_the_interval(prefer, need, meets):
    search = make_tune_result(LOSSLESS_ROWS[:1], noise=0, need=need, prefer=prefer)
    trials = search.reads[0].trials
    trials[0] = replace(trials[0], seconds=1000 / 2901)
    for verdict in map(get_verdict, (search, convert_to_run(search))):
        assert (verdict.meets_need, verdict.samples_per_second) == (meets, pytest.approx(3000))
        assert ("the low end of that misses the target" in join_sentences(verdict)) != meets


def test_without_an_interval_every_round_must_meet_the_target():
    result = make_tune_result((JPEG,), noise=0, rounds=3, need=3400)
    assert get_verdict(result).meets_need
    result.reads[0].trials[0] = replace(result.reads[0].trials[0], seconds=1000 / 3300)
    assert get_verdict(result).meets_need is False


def test_a_cold_start_keeps_the_objective_and_leaves_the_target_unknown():
    result = make_tune_result(need=1000, search_request=SearchRequest(full_bytes=150 * 10**9))
    for case in result.reads:
        case.cache, case.trials = "cold", [replace(trial, cached_share=0.6) for trial in case.trials]
    verdict = get_verdict(result)
    assert (verdict.choice, verdict.meets_need) == ("raw", None)
    assert "but in a cold start" in join_sentences(verdict)


def test_the_files_are_kept_if_every_plan_is_larger():
    verdict = get_verdict(make_tune_result((PIXELS,)))
    assert (verdict.choice, verdict.baseline.keep) == (None, True)
    assert verdict.sentences[0] == "Keep your files: no confirmed plan is within your limits."


def test_model_agreement_has_its_own_minimum():
    rows = JPEG._replace(agreement=0.85), FINE._replace(agreement=0.97)
    assert "the same for 97.0% of 500. Neither figure proves" in join_sentences(
        get_verdict(make_tune_result(rows))
    )
    assert (
        "quality=90"
        in get_verdict(make_tune_result(rows, search_request=SearchRequest(min_agreement=0.8))).choice
    )


def test_unmet_limits_are_reported_with_the_closest_plan():
    verdict = get_verdict(make_tune_result(search_request=SearchRequest(min_psnr_decibels=50)))
    assert verdict.choice == "raw"
    assert "No tested lossy plan reaches PSNR 50 dB: the best reached 43 dB" in join_sentences(verdict)
    verdict = get_verdict(make_tune_result(max_size_bytes=1000))
    assert (verdict.choice, verdict.samples_per_second) == (None, None)
    assert "The smallest takes about 10.0 MB" in verdict.sentences[0]


def test_baseline_with_fewer_rounds_does_not_affect_the_ranking():
    result = make_tune_result()
    del result.reads[-1].trials[2:]
    verdict = get_verdict(result)
    assert (verdict.outcome, round(verdict.baseline.gain)) == ("fastest", 7)
    assert " in 2 rounds with 2 workers: a gain of" in join_sentences(verdict)


def test_a_sample_too_small_to_keep_the_workers_busy_is_called_so():
    result = make_tune_result()
    assert "under two batches" not in join_sentences(get_verdict(result))
    result.datasets[0].samples = 100
    assert "under two batches" in join_sentences(get_verdict(result))


def test_truncated_search_reports_only_tried_plans():
    result = make_tune_result((SAME,), rounds=1, need=9000)
    result.search.cut_short = True
    text = join_sentences(get_verdict(result))
    assert "that misses the target of 9,000" in text
    assert "before any other size or codec was timed" in text
    result.search.screened.append(ScreeningResult(plan=Plan(images=JPEG.images), rate=1))
    assert "left some candidates untried" in join_sentences(get_verdict(result))


def test_what_was_timed_cold_beside_a_warm_choice_is_called_so():
    result = make_tune_result(noise=0)
    for case in result.reads:
        case.cache = "cold" if case.is_baseline or "pixels" in case.format else "warm"
    text = join_sentences(get_verdict(result))
    assert "Your files gave 500 samples/s with 2 workers, from cold storage:" in text
    assert "at 2.5× their size, lossless, from cold storage." in text


def test_all_that_was_timed_warm_and_outgrows_memory_is_named():
    result = make_tune_result((JPEG, PIXELS), search_request=SearchRequest(full_bytes=2 * 10**9))
    result.machine = replace(result.machine, cache_eviction_error="no eviction")
    assert "read cold: 224×224, pixels, packed binary (raw); your files. That was not" in join_sentences(
        get_verdict(result)
    )


def test_100_percent_has_no_exponent():
    result = make_tune_result()
    result.stores[0].fidelity = replace(result.stores[0].fidelity, small_box_share=1.0)
    assert "leaves 100% of the boxes" in join_sentences(get_verdict(result))


def test_too_few_rounds_rank_nothing():
    verdict = get_verdict(make_tune_result(rounds=2))
    assert (verdict.outcome, verdict.choice[:13]) == ("unranked", "raw:short=256")
    assert "This is preliminary" in join_sentences(verdict)
    far_ahead = get_verdict(make_tune_result((JPEG, JPEG._replace(format="lmdb", rate=9000)), rounds=1))
    assert far_ahead.choice.startswith("lmdb")


def test_preliminary_verdict_has_no_leaders():
    assert get_verdict(make_tune_result(rounds=1)).leaders == ()


def test_the_whole_dataset_is_projected_and_priced():
    prices = Prices(storage=0.02, requests=0.4, transfer=0.1)
    result = make_tune_result(
        (JPEG, SAME), noise=0, search_request=SearchRequest(full_bytes=150 * 10**9, prices=prices)
    )
    result.search.copying = LocalCopyEstimate(bytes_per_second=25e6, local_samples_per_second=7000)
    verdict = get_verdict(result)
    assert (verdict.full_size_bytes, verdict.fits_in_memory) == (25 * 10**9, False)
    for text in (
        "to about 2,500,000 samples: 25.0 GB",
        "exceeds 1.00 GB of memory. Converting takes about 6.94 h",
        "0.5 cores, 35.0 MB/s, and an epoch of 11.9 min and 2,500,000 requests",
        "takes 16.7 min, and pays from epoch 3",
        "0.500 a month to store, 3.50 for each epoch streamed, 2.50 to copy it once",
    ):
        assert text in join_sentences(verdict)
    result.request = replace(result.request, goal=Goal(max_size_bytes=24 * 10**9))
    assert get_verdict(result).choice is None


def test_a_plan_fits_a_limit_only_if_the_whole_interval_of_its_size_does():
    result = make_tune_result(
        (JPEG, FINE._replace(rate=9000)), noise=0, search_request=SearchRequest(full_samples=10_000)
    )
    for index, entry in enumerate(finalists := result.search.finalists):
        projection = replace(entry.projection, size_high_bytes=round(entry.projection.size_bytes * 1.1))
        finalists[index] = replace(entry, projection=projection)

    def get_verdict_within(megabytes):
        result.request = replace(result.request, goal=Goal(max_size_bytes=megabytes * 10**6))
        return get_verdict(result)

    # They are projected to 100 and 240 MB.
    assert "quality=95" in get_verdict_within(264).choice
    assert "quality=90" in get_verdict_within(263).choice
    assert get_verdict_within(105).choice is None
    assert "is sure to fit 105 MB" in join_sentences(get_verdict_within(105))
    assert "about 100 MB, and may take more" in join_sentences(get_verdict_within(105))


@pytest.mark.parametrize("known", ["full_samples", "full_bytes"])
def test_projected_size_interval_covers_the_true_size(known):
    random = np.random.default_rng(0)
    source = random.lognormal(11, 0.4, 4000).round()
    stored = (source * random.normal(0.2, 0.02, 4000)).round()
    search_request, covered_count, widths = (
        SearchRequest(**{known: 4000 if known == "full_samples" else int(source.sum())}),
        0,
        [],
    )
    for _ in range(300):
        ids = random.choice(4000, 400, replace=False)
        projection = Population.from_sample(source[ids], None, search_request, 10**9).project_store(
            stored[ids], stored[ids].sum() + 900, 900, 1
        )
        covered_count += projection.size_low_bytes <= stored.sum() + 900 <= projection.size_high_bytes
        widths.append(projection.size_high_bytes / projection.size_bytes - 1)
    assert 0.91 < covered_count / 300 < 0.99
    assert np.median(widths) < (0.05 if known == "full_samples" else 0.015)


def test_a_full_size_below_the_sample_is_refused():
    with pytest.raises(InputError, match="--full-size is less than the 100 samples"):
        Population.from_sample(np.full(100, 1000), None, SearchRequest(full_samples=5), 10**9)
