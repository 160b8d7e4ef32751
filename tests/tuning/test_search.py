"""The search, with a fake evaluator whose measurements follow from a few constants."""

import numpy as np
import pytest
from msgspec.structs import replace

from formatbench.images.spec import ImageSpec
from formatbench.results.schema import Goal
from formatbench.results.search import Fidelity, ScreeningResult, Search, SearchRequest, SpecEvaluation
from formatbench.results.workload import LoaderSettings
from formatbench.tuning.search import Searcher
from formatbench.tuning.search_space import Container, list_candidate_sizes

SOURCE_SPEC, SIZES = ImageSpec("encoded"), np.array([[960, 1280, 3]])
SOURCE_BYTES = 400_000
CONTAINERS = (
    Container("raw"),
    Container("table", variants=(Container("table:group=1"), Container("table:group=64"))),
    Container("stream", random_access=False),
)


class FakeEvaluator:
    source_spec, can_scale_decode, workers, margin, scale = SOURCE_SPEC, True, (1, 2), 1, 1

    def __init__(self, disk=None, latency=0.0, noise=0.0, seed=0, fit="stretch", step=0.0, faster=None):
        """`disk` is in bytes a second, or None in memory. A call takes `step` of the budget."""
        self.sizes = list_candidate_sizes(SIZES, (224, 224), LoaderSettings(fit=fit))
        self.disk, self.latency, self.noise, self.step, self.faster = disk, latency, noise, step, faster or {}
        self.has_jpeg_source, self.crops_randomly = True, fit.startswith("random")
        self.random, self.calls = np.random.default_rng(seed), []

    def iter_containers(self, images):
        return CONTAINERS

    def fits_in_memory(self, size_bytes):
        return self.disk is None

    def estimate_max_bytes(self, images, size_bytes):
        return size_bytes * self.margin

    def get_spent_fraction(self):
        return self.step * len(self.calls)

    def compute_bytes(self, images):
        if replace(images, restarts=None) == SOURCE_SPEC:
            return SOURCE_BYTES
        size_ratios = {None: 1, "png": 0.6, "jpeg": 0.1, "webp": 0.06, "avif": 0.05}
        size_ratio = (
            size_ratios[images.codec] * ((images.quality or 90) / 90) ** 2 * (1.3 if images.chroma else 1)
        )
        return round(3 * int(images.compute_stored_sizes(SIZES).prod()) * size_ratio)

    def evaluate_spec(self, images, scaled_decode, thorough):
        self.calls.append((images, scaled_decode, thorough))
        psnr = (
            45.0 if scaled_decode else 100.0 if images.exact or not images.resizes else 20 + images.short / 12
        )
        if images.quality:
            psnr = min(psnr, 10 + 0.3 * images.quality + (3 if images.chroma else 0))
        fidelity = Fidelity(
            samples=1, identical=psnr == 100, psnr_median_decibels=psnr, psnr_p5_decibels=psnr - 2
        )
        return SpecEvaluation(
            images=images,
            scaled_decode=scaled_decode,
            thorough=thorough,
            bytes=self.compute_bytes(images),
            fidelity=fidelity,
        )

    def compute_true_rate(self, plan):
        costs = {None: 5 if plan.images.form == "encoded" else 1, "jpeg": 4 + (plan.images.quality or 0) / 90}
        seconds = 1e-9 * plan.images.compute_stored_sizes(SIZES).prod() * costs.get(plan.images.codec, 20)
        seconds /= plan.workers * (3 if plan.scaled_decode else 1) * self.faster.get(plan.format, 1)
        seconds *= 0.7 if plan.images.restarts else 1
        waiting = self.compute_bytes(plan.images) / self.disk if self.disk else 0
        return 1 / max(seconds, waiting + (self.latency if plan.access == "shuffled" else 0))

    def screen_plans(self, plans):
        self.calls.append(tuple(plans))
        drift = np.exp(self.random.normal(0, 3 * self.noise))
        return [
            ScreeningResult(
                plan=plan,
                rate=self.compute_true_rate(plan) * drift * np.exp(self.random.normal(0, self.noise)),
                bytes=self.compute_bytes(plan.images),
            )
            for plan in plans
        ]


def run_search(evaluator, record=None, min_psnr=36, save_record=lambda: None, **goal):
    record = record or Search(request=SearchRequest(min_psnr_decibels=min_psnr))
    record.source_bytes = SOURCE_BYTES
    return Searcher(evaluator, Goal(**goal), record, save_record).select_finalists()


def test_a_slow_disk_flips_the_choice_from_pixels_to_jpeg():
    assert run_search(FakeEvaluator())[0].images == ImageSpec("pixels", exact="224x224")
    assert run_search(FakeEvaluator(disk=5e9))[0].images.form == "pixels"
    slow = run_search(FakeEvaluator(disk=100e6))
    assert slow[0].images == ImageSpec("encoded", exact="224x224", codec="jpeg", quality=90)
    assert slow[1].images.codec == "png"
    assert run_search(FakeEvaluator(disk=1e6))[0].images.codec == "avif"


def test_restart_markers_are_searched_only_with_a_random_crop():
    cropping, stretching = FakeEvaluator(fit="random-crop"), FakeEvaluator()
    assert run_search(cropping, max_size_bytes=100_000)[0].images.restarts
    assert (replace(SOURCE_SPEC, restarts=True), False, True) in cropping.calls
    assert not any(plan.images.restarts for plan in run_search(stretching, max_size_bytes=100_000))


def test_plan_that_may_exceed_the_size_limit_is_skipped():
    sure, unsure = FakeEvaluator(), FakeEvaluator()
    limit = sure.compute_bytes(pixels := ImageSpec("pixels", exact="224x224"))
    unsure.margin = 1.01
    assert run_search(sure, max_size_bytes=limit)[0].images == pixels
    assert run_search(unsure, max_size_bytes=limit)[0].images.codec == "jpeg"


def test_buffered_access_is_chosen_only_for_slow_storage():
    assert run_search(FakeEvaluator(disk=100e6, latency=0.01))[0].access == "buffered"
    assert run_search(FakeEvaluator(disk=100e6, latency=0.01))[0].images.codec == "jpeg"
    assert {plan.access for plan in run_search(FakeEvaluator(faster={"stream": 9}))} == {"shuffled"}


def test_the_options_that_a_format_declares_are_found_and_must_then_beat_raw():
    finalists = run_search(FakeEvaluator(faster={"table:group=64": 1.5}))
    assert [plan.format for plan in finalists if plan.images == finalists[0].images] == [
        "table:group=64",
        "raw",
    ]


def test_best_plan_is_a_finalist_despite_noise():
    for seed in range(30):
        evaluator = FakeEvaluator(noise=0.1, seed=seed, disk=100e6)
        best = evaluator.compute_true_rate(run_search(FakeEvaluator(disk=100e6))[0])
        assert max(map(evaluator.compute_true_rate, run_search(evaluator))) >= 0.9 * best


def test_noise_never_favors_a_higher_quality_than_required():
    for seed in range(20):
        assert (
            run_search(FakeEvaluator(noise=0.15, seed=seed), max_size_bytes=20_000, min_psnr=30)[
                0
            ].images.quality
            == 75
        )


def test_a_random_crop_is_never_stored_and_needs_a_larger_size():
    finalists = run_search(FakeEvaluator(fit="random-crop"), min_psnr=40)
    assert not any(plan.images.exact for plan in finalists)
    assert finalists[0].images.short == 256


def test_unreachable_min_psnr_leaves_only_lossless_plans():
    evaluator = FakeEvaluator()
    finalists = run_search(evaluator, min_psnr=90)
    assert all(
        evaluator.evaluate_spec(plan.images, plan.scaled_decode, True).fidelity.identical
        for plan in finalists
    )
    assert SOURCE_SPEC in [plan.images for plan in finalists]


def test_goal_determines_the_first_finalist():
    assert run_search(FakeEvaluator(), prefer="size")[0].images.codec == "avif"
    assert run_search(FakeEvaluator(), max_size_bytes=20_000)[0].images.codec == "jpeg"
    assert run_search(FakeEvaluator(), need=50)[0].images == SOURCE_SPEC
    assert 1 in [plan.workers for plan in run_search(FakeEvaluator(), need=50) if plan.images == SOURCE_SPEC]
    faithful = run_search(FakeEvaluator(disk=100e6), need=3000)[0].images
    assert (faithful.quality, faithful.chroma) == (98, "444")


def test_best_small_plan_is_confirmed_after_a_large_leader():
    record, goal = Search(request=SearchRequest(), source_bytes=100_000), Goal(need=5000)
    first, second, *_ = Searcher(FakeEvaluator(), goal, record).select_finalists()
    assert first.images.form == "pixels"
    assert (second.images.codec, second.images.quality) == ("jpeg", 98)


def test_a_quality_that_leaves_every_image_its_bytes_is_not_timed():
    evaluator = FakeEvaluator()
    evaluator.sizes, same = [ImageSpec("pixels")], evaluator.evaluate_spec(SOURCE_SPEC, False, True)
    evaluator.evaluate_spec = lambda images, scaled, thorough: replace(
        same, images=images, scaled_decode=scaled
    )
    run_search(evaluator)
    assert not any(plan.images.quality for call in evaluator.calls[1:] for plan in call)
    assert any(plan.images.form == "pixels" for call in evaluator.calls[1:] for plan in call)


def test_spec_below_min_psnr_is_never_timed():
    run_search(evaluator := FakeEvaluator())
    timed = {plan.images for call in evaluator.calls if not isinstance(call[0], ImageSpec) for plan in call}
    assert {images.quality for images in timed if images.quality} == {90}


@pytest.mark.parametrize("step", [0.02, 0.1, 5])
def test_a_short_budget_cuts_the_search_and_still_gives_finalists(step):
    record, evaluator = Search(request=SearchRequest()), FakeEvaluator(step=step)
    assert run_search(evaluator, record)
    assert record.cut_short
    assert len(evaluator.calls) <= 2 + 0.4 / step


@pytest.mark.parametrize("saves", [1, 7, 20])
def test_resumed_search_repeats_no_measurement(saves):
    uninterrupted, evaluator, record = FakeEvaluator(), FakeEvaluator(), Search(request=SearchRequest())

    def save_record():
        if len(evaluator.calls) == saves:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_search(evaluator, record, save_record=save_record)
    assert run_search(evaluator, record) == run_search(uninterrupted)
    assert evaluator.calls == uninterrupted.calls


@pytest.mark.parametrize(
    ("source_size", "fit", "expected"),
    [
        ((32, 32), "stretch", ["form=pixels"]),
        ((240, 320), "stretch", ["form=pixels,exact=224x224", "form=pixels,short=224", "form=pixels"]),
        (
            (240, 250),
            "letterbox",
            ["form=pixels,exact=224x224,fit=letterbox", "form=pixels,long=224", "form=pixels"],
        ),
    ],
)
def test_no_size_is_tried_that_enlarges_the_images(source_size, fit, expected):
    assert (
        list(
            map(str, list_candidate_sizes(np.array([[*source_size, 3]]), (224, 224), LoaderSettings(fit=fit)))
        )
        == expected
    )
