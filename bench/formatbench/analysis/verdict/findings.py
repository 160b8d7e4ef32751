"""The structured findings for each dataset, which `reports/wording` renders as text."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from statistics import median

from msgspec.structs import replace

from formatbench.analysis.ranking import (
    MIN_SPEEDUP,
    Outcome,
    Ranking,
    count_rankings,
    estimate_speedup,
    estimate_throughput,
    list_measured_cases,
    rank_workloads,
)
from formatbench.analysis.scaling import ScalingCurve, build_scaling_curves
from formatbench.analysis.stages import compute_stage_fractions, is_codec_bound
from formatbench.analysis.verdict.candidates import (
    Candidate,
    build_candidates,
    find_baseline_case,
    get_target_throughput,
    list_source_cases,
    project_store_size,
)
from formatbench.analysis.verdict.conversion import (
    build_convert_command,
    build_loader_keywords,
    get_format_argument,
)
from formatbench.analysis.verdict.criteria import Constraints, get_objective
from formatbench.analysis.verdict.readers import get_native_options
from formatbench.analysis.verdict.sample_size import SampleSizeEstimate, estimate_sample_size
from formatbench.analysis.verdict.selection import (
    MAX_EQUAL_SIZE_RATIO,
    Selection,
    rank_candidates,
    select_candidate,
)
from formatbench.results.schema import DatasetRecord, Goal, ReadRecord, Result, StoreRecord, Workload
from formatbench.results.verdict import Baseline, Verdict

# An alternative is reported if it is at least this many times as fast, or as small.
_NOTABLE_RATIO = 1.5


@dataclass(frozen=True)
class Alternative:
    """A store that was not chosen, though it is much faster or much smaller than the choice."""

    candidate: Candidate
    outcome: Outcome
    """Against the choice alone."""
    speedup: float
    """Its rate over the choice's."""
    is_smallest: bool = False
    """It is named for its size, and not for its speed."""
    meets_missed_target: bool = False
    """It meets the target throughput, and the choice does not."""
    is_too_large: bool = False


@dataclass(frozen=True)
class Findings:
    result: Result
    dataset: DatasetRecord
    goal: Goal
    constraints: Constraints
    pool: list[Candidate]
    selection: Selection | None
    """None if nothing can be recommended."""

    @cached_property
    def _cases(self) -> list[ReadRecord]:
        return list_measured_cases(self.result, self.dataset.name)

    @property
    def target_throughput(self) -> float | None:
        return self.constraints.target_throughput

    @property
    def failed(self) -> tuple[str, ...]:
        """The labels of the formats that failed, in writing or in any workload."""
        records: list[StoreRecord | ReadRecord] = [*self.result.stores]
        records += [read for read in self.result.reads if read.has_store]
        dataset_records = (record for record in records if record.dataset == self.dataset.name)
        return tuple(dict.fromkeys(record.format for record in dataset_records if record.status == "failed"))

    @property
    def failed_transform(self) -> str | None:
        """The user's transform, if it is the likely cause: exactly the cases that used it failed."""
        reads = [r for r in self.result.reads if r.dataset == self.dataset.name and r.status != "skipped"]
        written_ids = {store.id for store in self.result.stores if store.status == "ok"}
        reads = [read for read in reads if read.store in written_ids or read.is_baseline]
        if reads and all((read.status == "failed") == bool(read.loader) for read in reads):
            return self.result.request.loader.transform if any(read.loader for read in reads) else None
        return None

    @cached_property
    def sample_size(self) -> SampleSizeEstimate | None:
        # A search has a fixed maximum of rounds, which no budget raises.
        if not self.selection or self.result.search:
            return None
        return estimate_sample_size(self.result, self.dataset, self.selection)

    @property
    def smaller_unranked_store(self) -> tuple[StoreRecord, int] | None:
        """If size decides, the smallest store of another workload and its bytes, if it beats `pool`."""
        result, pool = self.result, self.pool
        if not pool or not (self.goal.prefer == "size" or not any(map(self.constraints.allows_size, pool))):
            return None
        store_ids = {case.store for case in self._cases} - {candidate.store.id for candidate in pool}
        stores = [s for s in result.stores if s.id in store_ids and s.format not in self.failed]
        sizes = [(store, project_store_size(result, self.dataset, store)[0]) for store in stores]
        min_pool_bytes = min(candidate.full_bytes for candidate in pool)
        smallest = min(sizes, key=lambda pair: pair[1], default=None)
        return smallest if smallest and smallest[1] * MAX_EQUAL_SIZE_RATIO < min_pool_bytes else None

    @property
    def all_miss_target(self) -> bool:
        """Whether every measured store is known to miss the target throughput."""
        measured_ids = {case.store for case in self._cases if case.has_store}
        return measured_ids == {candidate.store.id for candidate in self.pool if candidate.cannot_meet_target}

    @property
    def meets_target(self) -> bool | None:
        """Whether the selected candidate meets the target throughput. None if the run cannot tell."""
        selected = self.selection.selected if self.selection else None
        if not (selected and selected.worker_estimate):
            return None
        is_unknown = selected.is_disturbed or selected.worker_estimate.basis in ("cold start", "copy first")
        return selected.meets_target or (None if is_unknown else False)

    @cached_property
    def baseline(self) -> Baseline | None:
        """The best store against the source. None if the source was not timed beside it."""
        return self._compare_with_source(is_peer=False)

    @cached_property
    def peer(self) -> Baseline | None:
        """The best store against the fastest peer."""
        return self._compare_with_source(is_peer=True)

    def _compare_with_source(self, is_peer: bool) -> Baseline | None:
        if not (selection := self.selection):
            return None
        # A source that is kept is reported with the most workers, however few the store required.
        case = selection.choice.case if selection.keeps_source else selection.choice.reported_case
        sources = [other for other in list_source_cases(self.result, case) if other.is_peer == is_peer]
        source = max(sources, key=lambda other: estimate_throughput(other).value, default=None)
        if not source or not (gain := estimate_speedup(case, source)):
            return None
        return Baseline(
            samples_per_second=estimate_throughput(source).value,
            workers=source.workers,
            gain=gain.value,
            gain_low=gain.low,
            gain_high=gain.high,
            keep=selection.keeps_source,
            driver=source.driver,
        )

    def compute_startup_fraction(self, case: ReadRecord) -> float | None:
        """Return the fraction of time that `case` spent starting epochs, if a subset inflated it.

        `Loader` starts its workers in every epoch, whereas the baseline's workers persist.
        """
        samples, baseline_case = self.dataset.samples, find_baseline_case(self.result, case)
        if not baseline_case or (self.dataset.population or 0) <= samples:
            return None
        case_fraction, baseline_fraction = (
            median(t.open_seconds * t.epoch_share / t.seconds for t in timed_case.trials)
            for timed_case in (case, baseline_case)
        )
        return case_fraction if 1 - baseline_fraction > MIN_SPEEDUP * (1 - case_fraction) else None

    def find_similar_case(self, case: ReadRecord, **settings: object) -> ReadRecord | None:
        """Return the case of the same store that has `settings` and is otherwise most similar to `case`."""
        settings["store"] = case.store
        matches = [c for c in self._cases if all(getattr(c, key) == settings[key] for key in settings)]
        keys = ("through", "access", "cache", "deliver", "workers", "hosts")
        return max(matches, key=lambda c: [getattr(c, k) == getattr(case, k) for k in keys], default=None)

    def find_profiled_case(self, case: ReadRecord) -> ReadRecord:
        """Return the case whose stage timings apply to `case`. Only a reader's stages are timed."""
        settings = {"through": "reader", "deliver": case.deliver, "cache": case.cache}
        return case if compute_stage_fractions(case) else self.find_similar_case(case, **settings) or case

    @property
    def is_codec_bound(self) -> bool:
        selection = self.selection
        return selection is not None and is_codec_bound(self.find_profiled_case(selection.choice.case))

    @cached_property
    def rankings(self) -> dict[Workload, list[Ranking]]:
        """Each workload's ranking, without the excluded candidates, and with the selected case marked."""
        selection = self.selection
        excluded = {c.store.id: c for c in self.pool if selection and c not in selection.eligible}

        def is_excluded(case: ReadRecord) -> bool:
            # A cold start inflates only its own case.
            entry = excluded.get(case.store)
            return entry is not None and (
                entry.case is case or not entry.is_cache_inflated or bool(entry.store.lossy)
            )

        rankings = rank_workloads(self.result, self.dataset.name, is_excluded)
        selected_case = selection.selected.case if selection else None
        for ranking in rankings[selected_case.workload] if selected_case else ():
            ranking.ranked_cases[:] = [
                dataclasses.replace(entry, is_selected=entry.case is selected_case)
                for entry in ranking.ranked_cases
            ]
        return rankings

    def list_scaling_curves(self) -> list[ScalingCurve]:
        """Return the scaling curves, ordered by the rank of each one's case with the most workers."""
        rankings = (ranking for group in self.rankings.values() for ranking in group)
        ranked = (ranked_case for ranking in rankings for ranked_case in ranking.ranked_cases)
        ranks = {id(ranked_case.case): rank for rank, ranked_case in enumerate(ranked)}
        curves = build_scaling_curves(self.result, self.dataset.name)
        return sorted(curves, key=lambda curve: ranks[id(curve.points[-1].case)])

    def iter_alternatives(self, selection: Selection) -> Iterator[Alternative]:
        """Yield the fastest and the smallest other candidate, if either differs notably from the choice."""
        choice = selection.choice
        others = [candidate for candidate in self.pool if candidate is not choice and not candidate.failed]
        if not others:
            return
        fastest = max(others, key=lambda candidate: candidate.throughput)
        smallest = min(others, key=lambda candidate: candidate.full_bytes)
        outcome, speedup = self._compare_with_choice(fastest, choice)
        is_leader = fastest is selection.leader and choice not in selection.leaders
        meets_missed_target = fastest.meets_target and not choice.meets_target
        is_too_large = not self.constraints.allows_size(fastest)
        is_notable = not is_leader and (speedup >= _NOTABLE_RATIO or is_too_large)
        if outcome == "fastest" and (meets_missed_target or is_notable):
            yield Alternative(
                fastest, outcome, speedup, meets_missed_target=meets_missed_target, is_too_large=is_too_large
            )
            if smallest is fastest:
                return
        if smallest.full_bytes * _NOTABLE_RATIO <= choice.full_bytes:
            yield Alternative(smallest, *self._compare_with_choice(smallest, choice), is_smallest=True)

    def list_buffered_cases(self, case: ReadRecord) -> list[tuple[ReadRecord, float]]:
        """Return the buffered cases of stores outside `pool`, each with its speedup over `case`."""
        pool_ids = {candidate.store.id for candidate in self.pool}
        return [
            (other, ratio.value)
            for other in self._cases
            if other.has_store
            and other.store not in pool_ids
            and other.workload == replace(case.workload, access="buffered")
            and (case.deliver != "stored" or other.spec == case.spec)
            and (ratio := estimate_speedup(other, case))
        ]

    def to_verdict(self, sentences: tuple[str, ...]) -> Verdict:
        """Return the `Verdict` that the result file stores."""
        name, target = self.dataset.name, self.target_throughput
        verdict = Verdict(dataset=name, sentences=sentences, need=target, failed=self.failed)
        if not (selection := self.selection):
            return verdict
        selected, sample_size = selection.selected, self.sample_size
        case, estimate = selected.reported_case, selected.worker_estimate
        verdict = replace(
            verdict,
            workload=case.workload,
            ranked_workload=selected.case.workload,
            baseline=self.baseline,
            peer=self.peer,
            samples_per_second=estimate_throughput(case).value,
            full_size_bytes=selected.full_bytes or None,
            fits_in_memory=selected.fits_in_memory if selected.full_bytes else None,
            meets_need=self.meets_target,
            workers=estimate.workers if estimate else None,
            workers_projected=bool(estimate and estimate.basis == "projected"),
            workers_range=estimate.worker_range if estimate else None,
            more_workers_than_cores=selected.exceeds_cores,
        )
        if selection.keeps_source:
            return verdict
        store, options = selected.store, get_native_options(selected.store, case)
        loader_keywords = build_loader_keywords(self.result, self.dataset, store, case)
        return replace(
            verdict,
            choice=store.format,
            format=get_format_argument(store, options),
            command=build_convert_command(self.result, self.dataset, store, options),
            loader=loader_keywords if case.through == "loader" else None,
            splits=self.dataset.splits,
            outcome=selection.ranked_cases[selected].outcome,
            leaders=() if selection.is_preliminary else tuple(c.case.format for c in selection.leaders),
            lossy=store.lossy,
            settling_rounds=sample_size.rounds if sample_size else None,
            settling_budget_seconds=sample_size.budget_seconds if sample_size else None,
        )

    def _compare_with_choice(self, alternative: Candidate, choice: Candidate) -> tuple[Outcome, float]:
        ranked = rank_candidates(self.pool, [alternative, choice], count_rankings(self.result))
        first, second = ranked.values()
        assert second.ratio is not None
        if first.case is alternative.case:
            return first.outcome, 1 / second.ratio.value
        return second.outcome, second.ratio.value


def compute_findings(result: Result, dataset: DatasetRecord, goal: Goal | None = None) -> Findings:
    """Apply the selection rule to `dataset`. `goal` defaults to that of the request in `result`."""
    goal, search = goal or result.request.goal, result.search
    pool, constraints = build_candidates(result, dataset, goal), Constraints.from_goal(goal, search)
    if pool:
        target = get_target_throughput(result, goal, pool[0].case)
        constraints = dataclasses.replace(constraints, target_throughput=target)
    selection = select_candidate(pool, constraints, get_objective(goal, search), count_rankings(result))
    # A search has narrowed its candidates already, so it reports a preliminary selection. A run does not.
    if selection and not search and (selection.is_preliminary or result.settings.quick):
        selection = None
    return Findings(result, dataset, goal, constraints, pool, selection)
