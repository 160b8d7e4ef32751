"""Pair the cases of a run with their baselines, and report those that did not run."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from statistics import median

from formatbench.analysis.ranking import estimate_speedup
from formatbench.analysis.statistics.estimates import Estimate
from formatbench.claims.experiments import DISPLAY_NAMES
from formatbench.claims.finding import Finding, Measurement, build_finding
from formatbench.results.schema import ReadRecord, Result, StoreRecord


@dataclass(frozen=True)
class CasePair:
    """One case against its baseline, under the same workload and in the same rounds."""

    case: ReadRecord
    base: ReadRecord
    store: StoreRecord
    base_store: StoreRecord
    samples: int

    @property
    def ratio(self) -> Estimate | None:
        return None if self.blocking_record else estimate_speedup(self.case, self.base)

    @property
    def blocking_record(self) -> ReadRecord | StoreRecord | None:
        records: list[ReadRecord | StoreRecord] = [self.store, self.base_store, self.case, self.base]
        unsuccessful = [record for record in records if record.status != "ok"]
        return min(unsuccessful, key=lambda record: record.status != "failed", default=None)

    @property
    def workload(self) -> str:
        return f"{'in order' if self.case.access == 'sequential' else self.case.access}, {self.case.cache}"

    def to_rows(
        self, labels: Measurement, predicate: Callable[[Estimate], bool | None] | None
    ) -> list[Measurement]:
        """Return one table row, whose `holds` is None if the case failed, or no rows if it was skipped."""
        if not (ratio := self.ratio):
            is_skipped = self.blocking_record and self.blocking_record.status == "skipped"
            return [] if is_skipped else [labels | {"holds": None}]
        rates = [[round(trial.rate, 1) for trial in read.trials] for read in (self.case, self.base)]
        measured = {"rate": round(median(rates[0])), "base_rate": round(median(rates[1])), "rounds": rates}
        interval = {"ratio": ratio.value, "low": ratio.low, "high": ratio.high}
        return [labels | measured | interval | ({"holds": predicate(ratio)} if predicate else {})]


def iter_pairs(result: Result, format: str, baseline: str) -> Iterator[CasePair]:
    stores = {store.id: store for store in result.stores}
    samples = {dataset.name: dataset.samples for dataset in result.datasets}
    bases = {(read.dataset, read.workload): read for read in result.reads if read.format == baseline}
    for case in result.reads:
        if case.format == format:
            base = bases[case.dataset, case.workload]
            yield CasePair(case, base, stores[case.store], stores[base.store], samples[case.dataset])


def build_paired_finding(
    claim_id: int,
    tables: dict[str, list[Measurement]],
    pairs: Sequence[CasePair],
    *,
    rule: str,
    summary: str,
    crossover: str | None,
    notes: Sequence[str],
) -> Finding:
    records = []
    for pair in pairs:
        for record in [pair.blocking_record] if pair.blocking_record else (pair.case, pair.base):
            name = DISPLAY_NAMES.get(record.format, record.format)
            records.append((f"{name} ({pair.case.dataset}, {pair.workload})", record))
    return build_finding(
        claim_id,
        tables,
        rule=rule,
        summary=summary or "Nothing could be measured.",
        crossover=crossover if any(pair.ratio and pair.ratio.is_interval for pair in pairs) else None,
        notes=notes,
        records=records,
        failed=any(pair.blocking_record and pair.blocking_record.status == "failed" for pair in pairs),
    )
