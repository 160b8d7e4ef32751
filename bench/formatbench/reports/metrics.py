"""The metrics of a case or a store. The tables, the CSV files and the glossary are generated from these.

To add a metric, add a `Metric`. Its `key` is its CSV column. With `table` it is also a column of that table
in the terminal, Markdown and HTML, and with `help` it is in the glossary.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from operator import attrgetter
from statistics import median
from typing import Any

from formatbench.analysis.cautions import count_retries, is_cold_start
from formatbench.analysis.ranking import MAX_TIE_RATIO, MIN_SPEEDUP, RankedCase
from formatbench.analysis.stages import STAGES, compute_stage_fractions
from formatbench.analysis.statistics.estimates import Estimate, estimate_median
from formatbench.reports.tables.layout import Cell
from formatbench.reports.wording import text
from formatbench.results.schema import StoreRecord, Trial


@dataclass(frozen=True)
class Metric[Subject: (RankedCase, StoreRecord)]:
    key: str
    """The CSV column, or empty if the metric only presents other metrics differently."""
    getter: Callable[[Subject], Any]
    """Returns a number, an `Estimate` or a string, or None if it was not measured."""
    table: str = ""
    header: str = ""
    formatter: Callable[[Any], str] = "{:,}".format
    help: str = ""
    """The rest of a sentence that begins with the header."""

    def build_cell(self, subject: Subject) -> Cell:
        value = self.getter(subject)
        if value is None or isinstance(value, str):
            return value or ""
        return self.formatter(value), value.value if isinstance(value, Estimate) else value


def build_metric_cells[Subject: (RankedCase, StoreRecord)](
    metrics: Iterable[Metric[Subject]], table: str, subject: Subject
) -> dict[str, Cell]:
    """Return the cells of `subject` in `table`, by header."""
    return {metric.header: metric.build_cell(subject) for metric in metrics if metric.table == table}


def _make_median_getter(field: str | Callable[[Trial], float | None]) -> Callable[[RankedCase], float | None]:
    """Return a getter for the median over a case's trials of `field`, an attribute name or a function."""
    get_trial_value = attrgetter(field) if isinstance(field, str) else field

    def compute_median(entry: RankedCase) -> float | None:
        values = [value for value in map(get_trial_value, entry.case.trials) if value is not None]
        return median(values) if values else None

    return compute_median


def _make_optional_getter(parent_path: str, name: str) -> Callable[[Any], Any]:
    """Return a getter for the attribute `name` of `parent_path`, which gives None if the parent is None."""
    get_parent = attrgetter(parent_path)
    return lambda subject: None if (parent := get_parent(subject)) is None else getattr(parent, name)


def _make_psnr_getter(name: str) -> Callable[[StoreRecord], Any]:
    """Return a getter for the PSNR `name` of a store's fidelity, which gives None for identical inputs."""
    return lambda store: (
        None if not store.fidelity or store.fidelity.identical else getattr(store.fidelity, name)
    )


def _make_stage_metric(name: str) -> Metric[RankedCase]:
    key = f"{name}_share"
    return Metric(
        key, lambda e: compute_stage_fractions(e.case).get(name), "stages", name, _format_stage_fraction
    )


def _format_stage_fraction(fraction: float) -> str:
    return text.format_percent(fraction) if fraction else ""


_get_megabytes_per_second = _make_median_getter(lambda trial: trial.bytes / trial.seconds / 1e6)


def _get_comparable_megabytes_per_second(entry: RankedCase) -> float | None:
    # `plain-read` does not decode, so its bytes are not comparable with decoded bytes.
    is_comparable = not entry.case.is_limit or entry.case.deliver == "stored"
    return _get_megabytes_per_second(entry) if is_comparable else None


def _get_max_reads_in_flight(entry: RankedCase) -> int | None:
    return max((trial.reads_in_flight for trial in entry.case.trials if trial.reads_in_flight), default=None)


def _compute_cores_per_worker(entry: RankedCase) -> float:
    case = entry.case
    return median(t.cpu_seconds / t.seconds for t in case.trials) / (case.workers * case.hosts)


def _format_ratio_interval(ratio: Estimate) -> str:
    if ratio.low == ratio.high == 1:
        return "1"
    return "{} ({}–{})".format(*map(text.format_ratio, (ratio.value, ratio.low, ratio.high)))


def _format_outcome(entry: RankedCase) -> str | None:
    if entry.ratio is None:
        return None
    slowdown = text.format_ratio(1 / entry.ratio.value)
    labels = {"alone": "only case", "set aside": "excluded", "slower": f"{slowdown}× slower"}
    if entry.is_selected:
        labels |= {"too close to call": "too close"}
    return labels.get(entry.outcome, entry.outcome) + (", chosen" if entry.is_selected else "")


def _format_duration_range(seconds: Estimate) -> str:
    low, high = text.format_duration(seconds.low), text.format_duration(seconds.high)
    return "" if seconds.low == seconds.high else f"{low.removesuffix(' ' + high.split()[1])}–{high}"


# fmt: off
CASE_METRICS: list[Metric[RankedCase]] = [
    Metric("samples_per_second", lambda entry: entry.rate.value, "rates", "samples/s", text.format_count,
           "is the median over rounds, for all workers together."),
    Metric("samples_per_second_low", lambda entry: entry.rate.low if entry.rate.is_interval else None),
    Metric("samples_per_second_high", lambda entry: entry.rate.high if entry.rate.is_interval else None),
    Metric("", lambda entry: entry.rate if len(entry.case.trials) > 1 else None, "rates", "95% interval",
           lambda rate: f"{text.format_count(rate.low)}–{text.format_count(rate.high)}"),
    Metric("shuffle_quality", _make_optional_getter("case.shuffle", "quality"), "rates", "shuffle",
           "{:.2f}".format,
           "is how much of the dataset a batch draws on: 0 in stored order, and 1 in a full shuffle."),
    Metric("shuffle_correlation", _make_optional_getter("case.shuffle", "correlation")),
    Metric("megabytes_per_second", _get_megabytes_per_second),
    Metric("", _get_comparable_megabytes_per_second, "rates", "MB/s", text.format_number,
           "counts the bytes of the delivered fields."),
    Metric("cpu_share", _make_median_getter(lambda t: t.cpu_seconds / t.seconds), "rates", "CPU",
           text.format_percent, "is CPU time over wall time, for all workers together."),
    Metric("opening_share", _make_median_getter(lambda t: t.open_seconds * t.epoch_share / t.seconds),
           "rates", "open", text.format_percent,
           "is the share of the time that opening the store takes, once an epoch."),
    Metric("read_amplification", lambda entry: entry.amplification, "rates", "fetch",
           lambda times: f"{text.format_ratio(times)}×",
           "is read amplification: the bytes that a cold trial fetched from the device for each byte of its "
           "samples, counted in the form that is stored and before any compression."),
    Metric("reads_in_flight", _get_max_reads_in_flight, "rates", "depth", "{:,}".format,
           "is the most reads that were asked of the device or the server at once. It is blank where all was "
           "cached or sequential, or where a format's library does the reading."),
    Metric("startup_seconds", _make_median_getter("startup_seconds"), "rates", "start-up",
           text.format_duration,
           "is the time from making a loader to its very first batch. It is no part of the rate."),
    Metric("ratio_to_best", _make_optional_getter("ratio", "value")),
    Metric("ratio_low", _make_optional_getter("ratio", "low")),
    Metric("ratio_high", _make_optional_getter("ratio", "high")),
    Metric("", lambda entry: None if entry.outcome == "alone" else entry.ratio, "rates", "vs best (95%)",
           _format_ratio_interval,
           "is a case's rate over the leader's, paired by round, with its 95% interval. Tables and charts "
           "are in its order, so a median may stand above a higher one."),
    Metric("outcome", lambda entry: entry.outcome),
    Metric("", _format_outcome, "rates", "outcome", str,
           f"is slower when that whole interval lies beyond {MIN_SPEEDUP - 1:.0%} and the gap is too wide "
           f"for chance among all of the run's pairs, a tie when it lies within {MAX_TIE_RATIO - 1:.0%}, and "
           "otherwise too close to call."),
    Metric("cold_start", lambda entry: is_cold_start(entry.case)),
    Metric("epoch_requests", _make_optional_getter("case.epoch_traffic", "requests"), "traffic", "requests"),
    Metric("epoch_bytes", _make_optional_getter("case.epoch_traffic", "bytes"), "traffic", "fetched",
           text.format_size),
    Metric("epoch_counted_samples", _make_optional_getter("case.epoch_traffic", "counted_samples"), "traffic",
           "counted on", lambda samples: text.pluralize(samples, "sample"),
           "is the part of an epoch whose requests were counted. The rest is projected from it."),
    Metric("retries", lambda entry: count_retries(entry.case), "traffic", "retries in trials"),
    Metric("first_batch_seconds", _make_median_getter("first_batch_seconds"), "workers", "first batch",
           text.format_duration),
    Metric("batch_p50_seconds", _make_median_getter("batch_p50_seconds"), "workers", "p50 batch",
           text.format_duration),
    Metric("batch_p99_seconds", _make_median_getter("batch_p99_seconds"), "workers", "p99 batch",
           text.format_duration),
    Metric("batches_a_trial", _make_median_getter("batches")),
    Metric("cores_a_worker", _compute_cores_per_worker, "workers", "cores", "{:.2f}".format),
    Metric("peak_memory_bytes", lambda entry: max(trial.peak_memory_bytes for trial in entry.case.trials),
           "workers", "memory", text.format_size),
    Metric("busy_share", _make_median_getter("busy_share"), "workers", "accelerator busy",
           text.format_percent),
    Metric("start_skew_seconds", _make_median_getter("start_skew_seconds"), "hosts", "start skew",
           text.format_duration),
    *map(_make_stage_metric, STAGES),
]

STORE_METRICS: list[Metric[StoreRecord]] = [
    Metric("bytes", lambda store: store.bytes, "size", "size", text.format_size,
           "is the bytes of all files, indexes and sidecars included."),
    Metric("allocated_bytes", lambda store: store.allocated_bytes, "size", "on disk", text.format_size,
           "is the blocks that those files take."),
    Metric("files", lambda store: store.files, "size", "files"),
    Metric("write_seconds", lambda store: median(store.write_seconds), "size", "write", text.format_duration),
    Metric("write_seconds_min", lambda store: min(store.write_seconds)),
    Metric("write_seconds_max", lambda store: max(store.write_seconds)),
    Metric("", lambda store: estimate_median(store.write_seconds), "size", "range", _format_duration_range),
    Metric("identical_inputs", _make_optional_getter("fidelity", "identical"), "fidelity", "same inputs",
           lambda same: "yes" if same else "no"),
    Metric("psnr_median_decibels", _make_psnr_getter("psnr_median_decibels"), "fidelity", "median PSNR",
           text.format_decibels,
           "compares a plan's model inputs with those made from the source. Higher is nearer."),
    Metric("psnr_p5_decibels", _make_psnr_getter("psnr_p5_decibels"), "fidelity", "worst 5%",
           text.format_decibels),
    Metric("small_box_share", _make_optional_getter("fidelity", "small_box_share"), "fidelity", "small boxes",
           "{:.1%}".format, "is the share of boxes that have a side under 8 pixels as stored."),
    Metric("agreement", _make_optional_getter("fidelity", "agreement"), "fidelity", "agreement",
           "{:.3f}".format,
           "is the share of a model's predictions that are unchanged, or the similarity of its embeddings."),
]
# fmt: on

# Each term begins its sentence.
GLOSSARY = {
    **{metric.header: metric.help for metric in CASE_METRICS if metric.help},
    **{metric.header: metric.help for metric in STORE_METRICS if metric.help},
    "as stored": "times the container alone, so only stores with the same image bytes are ranked together.",
    "plain-read": "is the raw I/O limit: as many bytes, read sequentially into one buffer, and not parsed.",
    "through": "names what read the store: its reader alone unless it says `loader` (formatbench.Loader), "
    "`dataloader` (PyTorch's) or `stock` (the library's reader). Only those three are end-to-end.",
    "your files": "is the baseline: the source, unconverted, read as people usually read it.",
    "excluded": "marks a store that the verdict could not choose, so the others are ranked without it.",
    "(lossy)": "marks a store that does not hold the source's data exactly.",
}
