"""Match the cases of several runs, such as those of two machines or disks."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from msgspec.structs import replace

from formatbench.analysis.ranking import estimate_throughput, list_measured_cases
from formatbench.analysis.statistics.estimates import Estimate, estimate_median
from formatbench.images.spec import ImageSpec
from formatbench.regression.comparison import format_differences
from formatbench.reports.wording.notes import format_label, list_verified_stores
from formatbench.results.runs import from_result
from formatbench.results.schema import ReadRecord, Result, StoreRecord, Workload

LETTERS = "ABCDEFGH"
_DATA_KEYS = ("samples", "boxes", "fingerprint")
# The storage location is the variable being compared, so it is excluded from a case's identity.
_LOCATION_KEYS = ("storage", "copy first", "machines", "samples counted")


@dataclass(frozen=True)
class LabeledRun:
    letter: str
    file: str
    result: Result

    @property
    def name(self) -> str:
        return f"{self.letter} ({self.file})"


@dataclass(frozen=True)
class CaseMeasurement:
    """One run's throughput or write time for a case."""

    name: str
    record: ReadRecord | StoreRecord
    estimate: Estimate
    identity: dict[str, Any]


@dataclass(frozen=True)
class MatchedCase:
    entries: list[CaseMeasurement | None]
    """One for each run; None if that run lacks the case."""

    @property
    def record(self) -> ReadRecord | StoreRecord:
        return next(entry.record for entry in self.entries if entry)

    @property
    def label(self) -> str:
        """The longest label of any run, which has its qualifiers, such as `lossy`."""
        return max((entry.name for entry in self.entries if entry), key=len)

    @property
    def is_limit(self) -> bool:
        return isinstance(self.record, ReadRecord) and self.record.is_limit

    def describe_mismatch(self, run_index: int) -> str | None:
        """Return how the case of `run_index` differs from that of the first run that has it, or None."""
        first, other = next(entry for entry in self.entries if entry), self.entries[run_index]
        if other is None or first.identity == other.identity:
            return None
        if any(first.identity.get(key) != other.identity.get(key) for key in _DATA_KEYS):
            return "other data"
        return f"other work: {format_differences(first.identity, other.identity)}"

    def compute_ratio(self, index: int) -> Estimate | None:
        """Return the ratio to the first run, bounded by both intervals, or None if the cases differ."""
        first, other = self.entries[0], self.entries[index]
        if not first or not other or self.describe_mismatch(index):
            return None
        base, compared = first.estimate, other.estimate
        low, high = compared.low / base.high, compared.high / base.low
        return Estimate(compared.value / base.value, low, high, base.is_interval and compared.is_interval)


def label_runs(files: Sequence[str], results: Sequence[Result]) -> list[LabeledRun]:
    """Assign a letter to each result. Datasets with equal fingerprints take the earliest run's name."""
    sides: list[LabeledRun] = []
    for letter, file, result in zip(LETTERS, files, results, strict=False):
        for earlier_dataset in (dataset for side in sides for dataset in side.result.datasets):
            fingerprints = {dataset.name: dataset.fingerprint for dataset in result.datasets}
            new_names = [name for name in fingerprints if name not in list_dataset_names(sides)]
            copies = [name for name in new_names if fingerprints[name] == earlier_dataset.fingerprint]
            if copies and earlier_dataset.name not in fingerprints:
                result = _rename_dataset(result, copies[0], earlier_dataset.name)
        sides.append(LabeledRun(letter, file, result))
    return sides


def list_dataset_names(sides: Sequence[LabeledRun]) -> list[str]:
    return list(dict.fromkeys(dataset.name for side in sides for dataset in side.result.datasets))


def match_stores(sides: Sequence[LabeledRun], dataset: str) -> list[MatchedCase]:
    entries_by_format: dict[str, list[CaseMeasurement | None]] = {}
    for index, side in enumerate(sides):
        for store in list_verified_stores(side.result, dataset):
            label, identity = (
                format_label(side.result, store),
                _get_case_identity(side.result, store.id, None),
            )
            entry = CaseMeasurement(label, store, estimate_median(store.write_seconds), identity)
            entries_by_format.setdefault(store.format, [None] * len(sides))[index] = entry
    return [MatchedCase(entries) for entries in entries_by_format.values()]


def match_reads(
    sides: Sequence[LabeledRun], dataset: str
) -> dict[Workload, dict[ImageSpec | None, list[MatchedCase]]]:
    """Match reads by workload and, as stored, by image spec. Common cases come first, and limits last."""
    entry_groups: dict[Workload, dict[tuple[str, ImageSpec | None], list[CaseMeasurement | None]]] = {}
    measured = [
        (i, case) for i, side in enumerate(sides) for case in list_measured_cases(side.result, dataset)
    ]
    local_workloads = dict.fromkeys(case.workload for _, case in measured if case.cache != "unknown")
    for index, case in measured:
        result = sides[index].result
        identity = _get_case_identity(result, case.store, case)
        entry = CaseMeasurement(format_label(result, case), case, estimate_throughput(case), identity)
        # A remote read has an unknown cache state, so it matches both cold and warm local reads.
        counterparts = [w for w in local_workloads if replace(w, cache="unknown") == case.workload]
        for workload in counterparts or [case.workload]:
            cases = entry_groups.setdefault(workload, {})
            cases.setdefault((case.format, case.spec), [None] * len(sides))[index] = entry
    return {w: _group_by_spec(w, list(map(MatchedCase, group.values()))) for w, group in entry_groups.items()}


def list_comparison_warnings(sides: Sequence[LabeledRun]) -> list[str]:
    """Return a warning for each difference between the runs other than their machines."""
    reasons = {side.letter: from_result(side.result).unreliable_reason for side in sides}
    messages = [f"{letter} {reason}." for letter, reason in reasons.items() if reason]
    for name in list_dataset_names(sides):
        messages += _iter_dataset_warnings(sides, name)
    return messages


def _rename_dataset(result: Result, old_name: str, new_name: str) -> Result:
    keys = {"datasets": "name", "stores": "dataset", "reads": "dataset", "verdict": "dataset"}
    lists = {
        name: [
            replace(r, **{key: new_name}) if getattr(r, key) == old_name else r for r in getattr(result, name)
        ]
        for name, key in keys.items()
    }
    return replace(result, **lists)


def _iter_dataset_warnings(sides: Sequence[LabeledRun], name: str) -> Iterator[str]:
    records = {side.letter: d for side in sides for d in side.result.datasets if d.name == name}
    if absent := [side.letter for side in sides if side.letter not in records]:
        yield f"{name} is not in {', '.join(absent)}."
    (first, data), *other_runs = (
        (k, {key: getattr(d, key) for key in _DATA_KEYS}) for k, d in records.items()
    )
    for letter, other in other_runs:
        if changed := format_differences(data, other):
            yield f"{name} is not the same data in {first} and {letter} ({changed}), so it has no ratios."
    reads = [m for specs in match_reads(sides, name).values() for group in specs.values() for m in group]
    for index, side in enumerate(sides):
        matches = [*match_stores(sides, name), *reads]
        mismatches = sorted(
            {(reason, m.record.format) for m in matches if (reason := m.describe_mismatch(index))}
        )
        for reason, pairs in groupby(mismatches, lambda pair: pair[0]):
            if reason != "other data":
                formats = ", ".join(pair[1] for pair in pairs)
                yield f"{name} in {side.letter}: {formats} did {reason}. Those cases have no ratio."
    if len(records) > 1 and reads and all(sum(map(bool, match.entries)) < 2 for match in reads):
        yield (
            f"No read of {name} was measured in two runs. Give them the same -f, --access, --cache, "
            "--deliver and --workers."
        )


def _group_by_spec(
    workload: Workload, matches: list[MatchedCase]
) -> dict[ImageSpec | None, list[MatchedCase]]:
    specs: dict[ImageSpec | None, list[MatchedCase]] = {}

    def get_sort_key(match: MatchedCase) -> tuple[bool, int, float]:
        rates = [entry.estimate.value for entry in match.entries if entry]
        return match.is_limit, -len(rates), -rates[0]

    for match in sorted(matches, key=get_sort_key):
        specs.setdefault(match.record.spec if workload.deliver == "stored" else None, []).append(match)
    return dict(sorted(specs.items(), key=lambda item: -len(item[1])))


def _get_case_identity(result: Result, store_id: str, read: ReadRecord | None) -> dict[str, Any]:
    """Return the fields that `compare` requires to be equal, for `read` or, if it is None, for the write."""
    stores = [store for store in result.stores if store.id == store_id]
    *_, case = from_result(replace(result, stores=stores, reads=[read] if read else [])).cases.values()
    return {key: value for key, value in case.identity.items() if key not in _LOCATION_KEYS}
