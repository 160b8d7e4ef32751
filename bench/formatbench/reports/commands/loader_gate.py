"""A loader's measurements and the gate's decision, as sections."""

from collections.abc import Callable
from statistics import median

from formatbench.analysis.statistics.estimates import MIN_ROUNDS, estimate_paired_ratio
from formatbench.reports.tables.layout import Row, Section, Table
from formatbench.reports.wording.text import (
    format_count,
    format_duration,
    format_number,
    format_signed_percent,
    format_size,
    pluralize,
)
from formatbench.results.loader_gate import Decision, LoaderRecord, LoaderResult
from formatbench.results.runs import list_version_changes

# (row title, trial attribute, formatter)
_METRICS: tuple[tuple[str, str, Callable[[float], str]], ...] = (
    ("steady samples/s", "rate", format_count),
    ("start-up", "startup_seconds", format_duration),
    ("first batch", "first_batch_seconds", format_duration),
    ("stall p50", "stall_p50_seconds", format_duration),
    ("stall p99", "stall_p99_seconds", format_duration),
    ("CPU", "cpu_share", "{:.0%}".format),
    ("peak memory", "peak_memory_bytes", format_size),
    ("processes", "processes", "{:.0f}".format),
)
_SHORT_EPOCH_BATCHES = 20
# A smaller increase in first-batch latency is imperceptible, so it is not reported.
_MIN_REPORTED_DELAY_SECONDS = 0.1


def build_loader_sections(result: LoaderResult) -> list[Section]:
    head, base, decision = result.head, result.base, result.decision
    if base is None or decision is None:
        rows = [Row([title, _format_median(head, name, formatter)]) for title, name, formatter in _METRICS]
        title = "One process" if len(head.trials) == 1 else f"Medians of {len(head.trials)} processes"
        table = Table(title, ["", "value"], "lr", [rows], _describe_sample_counting(head))
        return [Section(_describe_loader(head), [], [table])]
    notes = [decision.reason or _describe_decision(decision), f"Base: {_describe_loader(base, head)}"]
    notes += [f"Head: {_describe_loader(head, base)}", *result.notes]
    if base.versions and (changed := list_version_changes(base.versions, head.versions)):
        notes.append(f"Versions that differ: {', '.join(changed)}.")
    tables = []
    if head.trials:
        rows = [
            Row([title, *(_format_median(side, name, formatter) for side in (base, head))])
            for title, name, formatter in _METRICS
        ]
        title = (
            f"Medians of {pluralize(len(head.trials), 'pair')}, in {format_duration(result.elapsed_seconds)}"
        )
        remarks = _describe_startup_delay(base, head, decision.threshold) + _describe_sample_counting(head)
        tables.append(Table(title, ["", "base", "head"], "lrr", [rows], remarks))
    return [Section(f"Loader gate: {decision.outcome}", notes, tables)]


def _describe_decision(decision: Decision) -> str:
    threshold, pairs = f"{decision.threshold * 100:g}%", pluralize(decision.pairs, "pair")
    if decision.slowdown is None or decision.low is None or decision.high is None:
        if decision.pairs >= MIN_ROUNDS:
            return f"The base's times vary too much for {pairs} to bound a slowdown. Raise --budget."
        return (
            f"Time ran out after {pairs}, too few to see a slowdown of any size: that takes {MIN_ROUNDS}. "
            "Raise --budget, or lower --count-seconds, which comes out of it."
        )
    measure = "Over all pairs" if decision.measure == "total time" else "In the typical pair"
    slowdown, low, high = map(format_signed_percent, (decision.slowdown, decision.low, decision.high))
    finding = f"{measure}, the head's time for a sample is {slowdown} against the base's"
    finding += f" (95% interval {low} to {high})"
    if decision.outcome == "undecided" and decision.high < decision.threshold:
        return (
            f"{finding}. But time ran out after {pairs}, and a pass takes {decision.min_pairs}, since fewer "
            "could miss a slowdown that affects only some processes. Raise --budget, or lower --min-pairs."
        )
    if decision.outcome == "undecided":
        sensitivity = ""
        if smallest := decision.detectable:
            sensitivity = f" The smallest slowdown of every process that these {pairs} could have seen"
            sensitivity += f" is {smallest:.0%}."
        return (
            f"{finding}, which neither shows nor rules out a slowdown of {threshold}.{sensitivity} "
            "Raise --budget or --seconds."
        )
    if decision.outcome == "pass":
        return f"{finding}, which rules out a slowdown of {threshold}."
    return f"{finding}, which reaches the threshold of {threshold}."


def _describe_loader(record: LoaderRecord, other: LoaderRecord | None = None) -> str:
    parts = [record.target, *(f"{key}={value}" for key, value in record.arguments.items())]
    if other and other.checked_out:
        parts.append("in the working tree")
    elif other and record.commit and (record.checked_out or record.commit != other.commit):
        parts.append(f"at {record.commit[:12]}")
    if other and record.python != other.python:
        parts.append(f"with {record.python}")
    return " ".join(parts)


def _format_median(record: LoaderRecord, attribute: str, formatter: Callable[[float], str]) -> str:
    return formatter(median(getattr(trial, attribute) for trial in record.trials))


def _describe_startup_delay(base: LoaderRecord, head: LoaderRecord, threshold: float) -> list[str]:
    """Report a slower first batch, since work moved before it inflates the steady-state throughput."""
    base_seconds, head_seconds = (
        [t.startup_seconds + t.first_batch_seconds for t in side.trials] for side in (base, head)
    )
    ratio = estimate_paired_ratio(head_seconds, base_seconds)
    delay = median(head_seconds) - median(base_seconds)
    if ratio.is_interval and ratio.low > 1 + threshold and delay > _MIN_REPORTED_DELAY_SECONDS:
        return [f"The head's first batch comes {format_duration(delay)} later. Start-up is not gated."]
    return []


def _describe_sample_counting(record: LoaderRecord) -> list[str]:
    epoch_size = record.epoch_samples
    notes = [
        f"Samples are counted as {record.counted_by}, which is {record.batch_samples:,} for the first batch. "
        + (f"An epoch has {pluralize(epoch_size, 'sample')}." if epoch_size else "No epoch was seen to end.")
    ]
    if epoch_size and epoch_size < _SHORT_EPOCH_BATCHES * record.batch_samples:
        notes.append(
            f"An epoch is only {format_number(epoch_size / record.batch_samples)} batches, and its first is "
            "never timed as steady. That overstates a multi-worker loader's throughput: give it more data."
        )
    return notes
