"""Select the finalists: evaluate image specs, screen the other settings, and prune along the way.

This is a coordinate search: one setting varies at a time, with the others fixed at the best so far. The
`Search` record caches every measurement, so an interrupted search resumes without repeating any.
"""

import bisect
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Protocol

from msgspec.structs import replace

from formatbench.analysis.verdict.criteria import (
    SPEED_OBJECTIVES,
    Constraints,
    Metrics,
    get_objective,
    get_sort_key,
    score_fidelity,
)
from formatbench.images.spec import CODECS, CodecName, ImageSpec
from formatbench.results.schema import Goal
from formatbench.results.search import Plan, ScreeningResult, Search, SpecEvaluation
from formatbench.tuning.search_space import Container, has_higher_quality, list_quality_levels

# The fraction of the budget by which each phase must end. The rest is for confirmation.
_EVALUATION_DEADLINE = 0.25
_SCREENING_DEADLINE = 0.38
# Short trials of identical code vary by about this ratio, so a smaller difference is ignored.
_NOISE_RATIO = 1.12
# Plans are screened a few at a time, beside the best so far, which cancels the machine's drift.
_GROUP_SIZE = 6
# Screening from a disk or a server is slow, so only this many plans are timed regardless of the budget.
_MIN_SCREENED_PLANS = 3


class Evaluator(Protocol):
    """The source of a search's measurements."""

    source_spec: ImageSpec
    """The spec of the unconverted images."""
    sizes: Sequence[ImageSpec]
    can_scale_decode: bool
    has_jpeg_source: bool
    crops_randomly: bool
    """Whether the loader crops at random, which restart markers make faster."""
    workers: Sequence[int]
    scale: float
    """The size of the whole dataset over that of the sample."""

    def iter_containers(self, images: ImageSpec) -> Iterable[Container]:
        """Return the containers that can hold `images`, the simplest first."""

    def fits_in_memory(self, size_bytes: float) -> bool:
        """Return whether the full dataset is read from memory, if the sample takes `size_bytes`."""

    def estimate_max_bytes(self, images: ImageSpec, size_bytes: int) -> float:
        """Return the upper bound of the full dataset's size, if the sample's store takes `size_bytes`."""

    def evaluate_spec(self, images: ImageSpec, scaled_decode: bool, thorough: bool) -> SpecEvaluation: ...

    def screen_plans(self, plans: Sequence[Plan]) -> list[ScreeningResult]:
        """Time `plans` in interleaved rounds."""

    def get_spent_fraction(self) -> float:
        """Return the fraction of the budget that is spent."""


class _OutOfTimeError(Exception):
    pass


class Searcher:
    def __init__(
        self, evaluator: Evaluator, goal: Goal, record: Search, save: Callable[[], None] = lambda: None
    ) -> None:
        self._evaluator, self._goal, self._record, self._save = evaluator, goal, record, save
        self._constraints, self._objective = Constraints.from_goal(goal, record), get_objective(goal, record)
        self._plan_cost_fraction = 0.0
        """The fraction of the budget that screening one plan last took."""

    def select_finalists(self) -> list[Plan]:
        """Return the plans to confirm, in order of priority, since the budget may not cover all."""
        self._evaluate_spec(self._evaluator.source_spec, thorough=True, force=True)
        with suppress(_OutOfTimeError):
            self._evaluate_specs()
        default_plans = self._screen_specs()
        with suppress(_OutOfTimeError):
            if anchor := self._find_leader() or next(iter(self._list_valid_plans()), None):
                self._find_improvement(anchor, default_plans)
                self._screen_other_settings(default_plans)
        return self._build_shortlist()

    # Image specs

    def _evaluate_specs(self) -> None:
        evaluator, goal = self._evaluator, self._goal
        if not evaluator.sizes:
            return
        first, *larger = evaluator.sizes
        is_sufficient = self._try_size(first)
        if evaluator.can_scale_decode:
            self._admit_spec(evaluator.source_spec, scaled_decode=True)
        if evaluator.crops_randomly and evaluator.has_jpeg_source:
            self._admit_spec(replace(evaluator.source_spec, restarts=True))
        # These decode more slowly than JPEG, so they can win only where bytes count.
        compact_codecs = [name for name, codec in CODECS.items() if codec.default_quality and name != "jpeg"]
        is_cached = evaluator.fits_in_memory(self._record.source_bytes)
        if goal.prefer == "size" or goal.max_size_bytes or not is_cached:
            for codec in compact_codecs:
                self._try_codec(first, codec)
        for size in larger:
            # A larger image is slower and takes more space, so it can win only on fidelity.
            if is_sufficient and not goal.need:
                break
            is_sufficient = self._try_size(size)
        for lossless in (name for name, codec in CODECS.items() if not codec.default_quality):
            self._try_codec(first, lossless)

    def _try_size(self, size: ImageSpec) -> bool:
        """Return whether `size` gives an allowed plan that suits inputs of any size."""
        fidelity = self._evaluate_spec(size).fidelity
        if not (fidelity and self._constraints.allows_fidelity(fidelity)):
            return False
        admitted = [self._try_codec(size, "jpeg"), self._admit_spec(size)]
        return any(admitted) and not size.exact

    def _try_codec(self, size: ImageSpec, codec: CodecName) -> bool:
        """Admit the lowest quality of `codec` that meets the minimum fidelity, and up to two higher ones."""
        levels = list_quality_levels(size, codec)

        def meets_min_fidelity(images: ImageSpec, thorough: bool = False) -> bool:
            fidelity = self._evaluate_spec(images, thorough=thorough).fidelity
            return fidelity is not None and self._constraints.allows_fidelity(fidelity)

        for index in range(bisect.bisect_left(levels, True, key=meets_min_fidelity), len(levels)):
            if not self._is_small_enough(self._evaluate_spec(levels[index])):
                return False
            if meets_min_fidelity(levels[index], thorough=True):
                if codec == "jpeg" and self._evaluator.crops_randomly:
                    self._admit_spec(replace(levels[index], restarts=True))
                higher = levels[index + 1 :] if codec == "jpeg" else []
                for images in higher[-2:] if self._goal.need else higher[1:2]:
                    self._admit_spec(images)
                return True
        return False

    def _admit_spec(self, images: ImageSpec, scaled_decode: bool = False) -> bool:
        """Fully evaluate `images`, which queues it for screening, if its preliminary evaluation is viable."""
        preliminary = self._evaluate_spec(images, scaled_decode)
        if not self._is_viable(preliminary):
            return False
        evaluation = self._evaluate_spec(images, scaled_decode, thorough=True)
        return self._is_viable(evaluation) and self._is_small_enough(evaluation)

    def _is_viable(self, evaluation: SpecEvaluation) -> bool:
        """Return whether `evaluation` may be selected or reported. A lossless spec is viable at any size."""
        fidelity, images = evaluation.fidelity, evaluation.images
        if not (fidelity and self._constraints.allows_fidelity(fidelity)):
            return False
        is_source_encoded = self._evaluator.source_spec.form == "encoded"
        if fidelity.identical and images.quality and not images.resizes and is_source_encoded:
            # Every image kept its bytes, so this is the source under another name.
            return False
        return fidelity.identical or self._is_small_enough(evaluation)

    def _is_small_enough(self, evaluation: SpecEvaluation) -> bool:
        # A preliminary size has no interval, and only excludes what is clearly too large.
        max_bytes = evaluation.bytes * self._evaluator.scale
        if evaluation.thorough:
            max_bytes = self._estimate_max_bytes(evaluation.images, evaluation.bytes)
        return self._constraints.allows_size(self._build_metrics(evaluation, 0, evaluation.bytes, max_bytes))

    def _estimate_max_bytes(self, images: ImageSpec, size_bytes: int) -> float:
        """Return the size bound, or 0 without a limit: after a resume, it re-encodes the sample."""
        return self._evaluator.estimate_max_bytes(images, size_bytes) if self._goal.max_size_bytes else 0.0

    def _evaluate_spec(
        self, images: ImageSpec, scaled_decode: bool = False, *, thorough: bool = False, force: bool = False
    ) -> SpecEvaluation:
        """Return the cached evaluation of `images`, or compute it. `force` ignores the deadline."""
        for entry in reversed(self._record.examined):
            if (entry.images, entry.scaled_decode) == (images, scaled_decode) and entry.thorough >= thorough:
                return entry
        if not force:
            self._check_deadline(_EVALUATION_DEADLINE)
        evaluation = self._evaluator.evaluate_spec(images, scaled_decode, thorough)
        self._record.examined.append(evaluation)
        self._save()
        return evaluation

    # Screening

    def _screen_specs(self) -> list[Plan]:
        """Time each admitted spec in the simplest container, with the most workers."""
        admitted = [entry for entry in self._record.examined if entry.thorough and self._is_viable(entry)]
        plans = [
            Plan(
                images=entry.images,
                scaled_decode=entry.scaled_decode,
                format=default_container.format,
                access="shuffled" if default_container.random_access else "buffered",
                workers=max(self._evaluator.workers),
            )
            for entry in admitted
            if not any(_dominates(other, entry) for other in admitted)
            and (default_container := next(iter(self._evaluator.iter_containers(entry.images)), None))
        ]
        # The first of each kind comes first, in case there is time for no more.
        kinds = [(plan.images.form, plan.images.codec) for plan in plans]
        plans = sorted(plans, key=lambda plan: kinds[: plans.index(plan)].count(kinds[plans.index(plan)]))
        is_cached = self._evaluator.fits_in_memory(self._record.source_bytes)
        required_plans = plans if is_cached else plans[:_MIN_SCREENED_PLANS]
        self._screen_group([plan for plan in required_plans if not self._list_timings(plan)], None)
        return plans

    def _screen_other_settings(self, default_plans: Sequence[Plan]) -> None:
        if not (leader := self._find_leader()):
            return
        start: Plan = leader
        # A shuffle buffer mixes less well, so it is tried only if storage is the bottleneck.
        allows_buffered = not self._evaluator.fits_in_memory(self._get_metrics(start).size_bytes)

        tried: dict[str, Container] = {}

        def iter_plans(containers: Iterable[Container]) -> Iterator[Plan]:
            for container in containers:
                tried[container.format] = container
                if container.random_access:
                    yield replace(start, format=container.format, access="shuffled")
                if allows_buffered:
                    yield replace(start, format=container.format, access="buffered")

        def screen_other_specs(best: Plan) -> None:
            """If `best` is much faster than the leader, time the other specs with its settings too."""
            if self._get_rate(best) > _NOISE_RATIO**2 * self._get_rate(leader):
                supported = (plan for plan in default_plans if plan.images.form in tried[best.format].forms)
                plans = (replace(best, images=p.images, scaled_decode=p.scaled_decode) for p in supported)
                self._find_improvement(best, plans)

        remaining_containers = iter(self._evaluator.iter_containers(start.images))
        best = self._find_improvement(start, iter_plans(islice(remaining_containers, 1)))
        best = self._find_improvement(best, [replace(best, workers=n) for n in self._evaluator.workers])
        start = replace(start, workers=best.workers)
        screen_other_specs(best)
        best = self._find_improvement(best, iter_plans(remaining_containers))
        screen_other_specs(best)
        plans = (plan for plan in self._list_valid_plans() if _has_same_images(plan, best))
        rates = {plan.format: self._get_rate(plan) for plan in plans}
        by_speed = sorted(rates.keys() & tried.keys(), key=lambda format: (-rates[format], format))
        variants = [variant for format in by_speed for variant in tried[format].variants]
        screen_other_specs(self._find_improvement(best, iter_plans(variants)))

    def _find_improvement(self, best: Plan, plans: Iterable[Plan]) -> Plan:
        """Screen `plans`. Return `best`, unless one with the same images is clearly faster twice."""
        competitors, pending = [], []
        for plan in plans:
            competitors.append(plan)
            if not self._list_timings(plan):
                self._check_deadline(_SCREENING_DEADLINE - self._plan_cost_fraction * 2)
                pending.append(plan)
            if len(pending) == _GROUP_SIZE or (pending and self._is_last_group(len(pending))):
                self._screen_group(pending, best)
                pending = []
        self._screen_group(pending, best)
        valid = [plan for plan in self._list_valid_plans() if plan in competitors and self._is_allowed(plan)]
        top = self._pick_fastest([best, *(plan for plan in valid if _has_same_images(plan, best))])
        if top != best and len(self._list_timings(top)) == 1:
            # The best of many timings is biased upward, so a second timing replaces the first.
            self._screen_group([top], best)
        return self._pick_fastest([best, top])

    def _is_last_group(self, plan_count: int) -> bool:
        """Whether there would be no time to screen one more plan with these and their anchor."""
        cost_fraction = (plan_count + 2) * self._plan_cost_fraction
        return self._evaluator.get_spent_fraction() + cost_fraction > _SCREENING_DEADLINE

    def _screen_group(self, plans: Sequence[Plan], anchor: Plan | None) -> None:
        if not plans:
            return
        start_fraction = self._evaluator.get_spent_fraction()
        results = self._evaluator.screen_plans([*plans, anchor] if anchor else plans)
        self._plan_cost_fraction = (self._evaluator.get_spent_fraction() - start_fraction) / len(results)
        anchor_rate = results.pop().rate if anchor else 0
        drift = self._get_rate(anchor) / anchor_rate if anchor and anchor_rate else 1
        self._record.screened += [replace(entry, rate=entry.rate * drift) for entry in results]
        self._save()

    def _check_deadline(self, deadline_fraction: float) -> None:
        if self._evaluator.get_spent_fraction() > deadline_fraction:
            self._record.cut_short = True
            raise _OutOfTimeError

    # Queries of the record

    def _list_valid_plans(self) -> list[Plan]:
        latest = {entry.plan: entry for entry in self._record.screened}
        return [plan for plan, entry in latest.items() if not entry.problem]

    def _list_timings(self, plan: Plan) -> list[ScreeningResult]:
        return [entry for entry in self._record.screened if entry.plan == plan]

    def _get_metrics(self, plan: Plan) -> Metrics:
        """Return the metrics of `plan`, from its latest screening."""
        timed = self._list_timings(plan)[-1]
        examined = self._evaluate_spec(plan.images, plan.scaled_decode, thorough=True, force=True)
        max_full_bytes = self._estimate_max_bytes(plan.images, timed.bytes)
        return self._build_metrics(examined, timed.rate, timed.bytes, max_full_bytes)

    def _get_rate(self, plan: Plan) -> float:
        return self._list_timings(plan)[-1].rate

    def _is_allowed(self, plan: Plan) -> bool:
        return self._constraints.allows(self._get_metrics(plan))

    def _build_metrics(
        self, examined: SpecEvaluation, throughput: float, size_bytes: int, max_full_bytes: float
    ) -> Metrics:
        return Metrics(
            throughput=throughput,
            size_bytes=size_bytes,
            max_full_bytes=max_full_bytes,
            convert_seconds=examined.convert_seconds,
            fidelity=examined.fidelity,
            keeps_images=examined.images == self._evaluator.source_spec,
        )

    def _pick_fastest(self, plans: Sequence[Plan]) -> Plan:
        """Return the first of `plans`, which is the simplest, unless another is clearly faster."""
        top = max(plans, key=self._get_rate)
        return top if self._get_rate(top) > _NOISE_RATIO * self._get_rate(plans[0]) else plans[0]

    def _rank_plans(self, plans: Iterable[Plan], speed_factor: float = 1.0) -> list[Plan]:
        """Return the allowed `plans`, best first, with each throughput multiplied by `speed_factor`."""
        metrics = {plan: self._get_metrics(plan) for plan in plans}
        sort_keys = {}
        for plan, entry in metrics.items():
            # More bytes in one codec never decode faster, whatever a short trial says.
            caps = (0.99 * m.throughput for other, m in metrics.items() if has_higher_quality(plan, other))
            metrics[plan] = entry = dataclasses.replace(entry, throughput=min([entry.throughput, *caps]))
            misses_target = entry.throughput * speed_factor < (self._goal.need or 0)
            objective = "speed" if misses_target else self._objective
            sort_keys[plan] = misses_target, get_sort_key(entry, objective)
        return sorted(filter(self._is_allowed, metrics), key=sort_keys.__getitem__)

    def _find_leader(self) -> Plan | None:
        return next(iter(self._rank_plans(self._list_valid_plans())), None)

    def _build_shortlist(self) -> list[Plan]:
        plans_by_spec: dict[tuple[ImageSpec, bool], list[Plan]] = {}
        for plan in self._list_valid_plans():
            plans_by_spec.setdefault((plan.images, plan.scaled_decode), []).append(plan)
        # For each spec: the fastest plan, and the simplest, which it must beat in confirmation.
        simplest = [plans[0] for plans in plans_by_spec.values()]
        groups = plans_by_spec.values()
        best = [self._pick_fastest([*filter(self._is_allowed, plans)] or plans[:1]) for plans in groups]
        ranked = self._rank_plans(best)
        by_speed = sorted(best, key=lambda plan: -self._get_rate(plan))
        identical = [
            p for p in by_speed if (fidelity := self._get_metrics(p).fidelity) and fidelity.identical
        ]
        fallback = [plan for plan in simplest if ranked and _has_same_images(plan, ranked[0])]
        # A small lead over the simplest plan is meaningful only if both are confirmed.
        is_close = fallback and self._get_rate(ranked[0]) < _NOISE_RATIO**3 * self._get_rate(fallback[0])
        # A goal may select a store larger than the source, so also confirm the best one that is not.
        small = [plan for plan in ranked if self._constraints.is_within_source(self._get_metrics(plan))]
        seeks_speed = self._objective in SPEED_OBJECTIVES
        shortlist = [
            *(
                fallback
                if is_close and fallback[0] in self._rank_plans(fallback) and seeks_speed
                else ranked[:1]
            ),
            *identical[:1],
            *ranked[:1],
            *small[:1],
            *self._rank_plans(best, 1 / _NOISE_RATIO**2)[:1],
            *fallback,
            *self._rank_plans(best, _NOISE_RATIO)[:1],
            *(ranked[1:2] if seeks_speed else self._find_min_worker_plan(ranked[:1])),
            *[plan for plan in ranked if plan in identical][:1],
            *[plan for plan in ranked if not plan.images.exact][:1],
            *[plan for plan in by_speed if plan in ranked][:1],
            *sorted(ranked, key=lambda plan: self._get_metrics(plan).size_bytes)[:1],
        ]
        return list(dict.fromkeys(shortlist))

    def _find_min_worker_plan(self, leaders: Sequence[Plan]) -> list[Plan]:
        """Return, in a list, the variant of `leaders` with the fewest workers that meets the target."""
        target = self._goal.need
        variants = (p for p in self._list_valid_plans() if any(_has_same_images(p, q) for q in leaders))
        sufficient = [plan for plan in variants if target and self._get_rate(plan) >= target]
        return sorted(sufficient, key=lambda plan: plan.workers)[:1]


def _has_same_images(plan: Plan, other: Plan) -> bool:
    return (plan.images, plan.scaled_decode) == (other.images, other.scaled_decode)


def _dominates(evaluation: SpecEvaluation, other: SpecEvaluation) -> bool:
    """Return whether `evaluation` has the size and codec of `other`, fewer bytes and no lower fidelity."""
    if not (evaluation.fidelity and other.fidelity):
        return False
    first, second = (
        (replace(item.images, quality=None, chroma=None), item.scaled_decode) for item in (evaluation, other)
    )
    is_as_faithful = score_fidelity(evaluation.fidelity) >= score_fidelity(other.fidelity)
    return first == second and evaluation.bytes < other.bytes and is_as_faithful
