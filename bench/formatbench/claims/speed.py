"""Claims 11 to 14, as pure functions of the results of their runs."""

from collections.abc import Callable, Sequence
from functools import partial
from operator import itemgetter
from statistics import median

from formatbench.analysis.statistics.estimates import Estimate
from formatbench.claims.augmentation import COPY_COUNT
from formatbench.claims.experiments import DISPLAY_NAMES, H5PY, TENSORS, TF_DATA
from formatbench.claims.finding import (
    COMPETITIVE_RATIO,
    PARITY_RATIO,
    Finding,
    Measurement,
    format_range,
    is_above,
)
from formatbench.claims.pairs import CasePair, build_paired_finding, iter_pairs
from formatbench.results.schema import ReadRecord, Result, Trial

# Predefined, like the other thresholds. Larger files only locate the crossover.
VERY_SMALL_BYTES = 10_000


def evaluate_tfrecord_speed(result: Result) -> Finding:
    def is_no_faster(ratio: Estimate) -> bool | None:
        return None if (faster := is_above(ratio, PARITY_RATIO)) is None else not faster

    pairs = [pair for format in ("tfrecord", TF_DATA) for pair in iter_pairs(result, format, "raw")]
    cases = [row for pair in pairs for row in pair.to_rows(_get_reader_labels(pair), is_no_faster)]
    notes = [
        f"Our reader used formatbench's C module ({path})."
        if path != "protobuf"
        else "Our reader ran on its much slower protobuf path: reinstall formatbench with a C compiler."
        for path in {pair.store.code_path for pair in pairs if pair.case.format == "tfrecord"}
    ]
    if not any(pair.case.format == TF_DATA for pair in pairs):
        notes.append("tf.data was not measured, because TensorFlow is not installed: pip install tensorflow")
    elif timed_cases := [pair.case for pair in pairs if pair.case.format == TF_DATA and pair.ratio]:
        percents = (100 * median(map(_compute_first_batch_fraction, case.trials)) for case in timed_cases)
        notes.append(
            "tf.data is held to one core, and its figure includes conversion to NumPy. "
            f"The first batch of each pass took {format_range(percents, '.0f')}% of its time."
        )
    notes.append("TFRecord checks a CRC of every byte, and raw checks nothing.")
    return build_paired_finding(
        11,
        {"tfrecord against raw": cases},
        pairs,
        rule="The whole 95% interval of TFRecord's rate over raw's lies under 1.10.",
        summary=_summarize_by_reader(cases),
        crossover=_describe_crossover(cases, max, "TFRecord did best"),
        notes=notes + _describe_open_time(pairs, ("TFRecord", "raw")),
    )


def evaluate_file_grouping(result: Result) -> Finding:
    pairs = list(iter_pairs(result, "raw", "jpeg"))
    cases: list[Measurement] = []
    for pair in sorted(pairs, key=lambda pair: pair.case.cache):
        size = round(pair.store.bytes / pair.samples)
        allocation_ratio = pair.base_store.allocated_bytes / max(pair.store.allocated_bytes, 1)
        labels = {"cache": pair.case.cache, "sample_bytes": size, "disk_of_files": allocation_ratio}
        cases += pair.to_rows(labels, _is_faster if size <= VERY_SMALL_BYTES else None)
    summaries, crossovers = [], []
    for cache in ("cold", "warm"):
        if measured := _filter_measured_cases(cases, "cache", cache):
            first, last = measured[0], measured[-1]
            summaries.append(
                f"{cache.capitalize()}, one file was {first['ratio']:.1f}× as fast at "
                f"{first['sample_bytes']:,} bytes a sample, "
                f"and {last['ratio']:.2f}× at {last['sample_bytes']:,}."
            )
            crossovers.append(f"{cache.capitalize()}: {_describe_file_size_crossover(measured)}")
    return build_paired_finding(
        12,
        {"One file (raw) against a file for each sample (jpeg), in order": cases},
        pairs,
        rule=f"For samples of up to {VERY_SMALL_BYTES:,} bytes, the whole 95% interval of the grouped rate "
        "over the separate files' lies above 1.10.",
        summary=" ".join(summaries),
        crossover=" ".join(crossovers),
        notes=[
            "Both are read by our own readers, into one buffer a batch, and no image is decoded.",
            "Disk of files is the blocks that the separate files take, over those of the grouped store.",
            *_describe_open_time(pairs, ("one file", "the separate files")),
        ],
    )


def evaluate_hdf5_speed(result: Result) -> Finding:
    pairs = [pair for format in ("hdf5", H5PY) for pair in iter_pairs(result, format, "raw")]
    is_competitive = partial(is_above, threshold=COMPETITIVE_RATIO)
    cases = [row for pair in pairs for row in pair.to_rows(_get_reader_labels(pair), is_competitive)]
    return build_paired_finding(
        13,
        {"hdf5 against raw": cases},
        pairs,
        rule=f"The whole 95% interval of HDF5's rate over raw's lies above {COMPETITIVE_RATIO:g}.",
        summary=_summarize_by_reader(cases),
        crossover=_describe_crossover(cases, min, "HDF5 did worst"),
        notes=[
            "Our reader uses h5py's low-level calls. Portability is not measured.",
            *_describe_open_time(pairs, ("HDF5", "raw")),
        ],
    )


def evaluate_precomputation(decoding: Result, augmenting: Result) -> Finding:
    on_read_format = next(store.format for store in augmenting.stores if store.format != "raw")
    pairs_by_title = {
        "Stored tensors against decoding JPEG": list(iter_pairs(decoding, TENSORS, "raw")),
        "Stored copies against augmenting on loading": list(iter_pairs(augmenting, "raw", on_read_format)),
    }
    tables = {
        title: [row for pair in pairs for row in pair.to_rows(_get_size_labels(pair), _is_faster)]
        for title, pairs in pairs_by_title.items()
    }
    sentences = [
        f"{name} took {measured_cases[0]['times_bytes']:.1f}× the bytes, and were read "
        + " and ".join(f"{case['ratio']:.2f}× as fast {case['cache']}" for case in measured_cases)
        + "."
        for name, cases in zip(("Tensors", "Augmented copies"), tables.values(), strict=True)
        if (measured_cases := [case for case in cases if "ratio" in case])
    ]
    tensors = _filter_measured_cases(tables["Stored tensors against decoding JPEG"], "cache", "warm")
    return build_paired_finding(
        14,
        tables,
        [pair for pairs in pairs_by_title.values() for pair in pairs],
        rule="The whole 95% interval of the stored version's rate over the computed one's lies above 1.10.",
        summary=" ".join(sentences),
        crossover=_describe_break_even(tensors[0]) if tensors else None,
        notes=[
            "Reads are shuffled and deliver normalized float32. Tensors are scenes resized to 224×224, "
            "which is lossy.",
            f"Each of thumbs is stored {COPY_COUNT} times: as it is, and padded, cropped and flipped with "
            "NumPy. Both sides deliver the same bytes, though augmenting on loading could give new copies "
            "every epoch.",
            "Copies take more space but no more reading, since both sides fetch one image for each sample. "
            "So slower storage narrows the gap between them, and does not reverse it.",
        ],
    )


def _describe_break_even(case: Measurement) -> str | None:
    """Describe the bandwidth at which reading the extra bytes takes as long as the computation they save."""
    extra_bytes = case["sample_bytes"] * (1 - 1 / case["times_bytes"])
    saved_seconds = (1 - 1 / case["ratio"]) / case["base_rate"]
    if min(extra_bytes, saved_seconds) <= 0:
        return None
    return (
        "Projected from the warm rates, not measured: tensors lose on storage that delivers under "
        f"{extra_bytes / saved_seconds / 1e6:,.0f} MB/s a core."
    )


def _compute_first_batch_fraction(trial: Trial) -> float:
    """Return the fraction of `trial` spent on first batches, excluding open time, which has its own note."""
    return max(0.0, trial.first_batch_seconds * trial.passes - trial.open_seconds) / trial.seconds


def _compute_open_percent(read: ReadRecord) -> float:
    return 100 * median(trial.open_seconds * trial.epoch_share / trial.seconds for trial in read.trials)


def _describe_open_time(pairs: Sequence[CasePair], names: tuple[str, str]) -> list[str]:
    """Return a note with the fraction of the timed duration spent opening, for each side of `pairs`."""
    timed_pairs = [pair for pair in pairs if pair.ratio]
    if not timed_pairs:
        return []
    sizes = dict.fromkeys(f"{pair.samples:,} {pair.case.dataset}" for pair in timed_pairs)
    case_percent = format_range((_compute_open_percent(pair.case) for pair in timed_pairs), ".0f")
    base_percent = format_range((_compute_open_percent(pair.base) for pair in timed_pairs), ".0f")
    return [
        f"Stores hold {', '.join(sizes)}. Opening is charged once an epoch: it took {case_percent}% of the "
        f"time for {names[0]}, and {base_percent}% for {names[1]}."
    ]


def _is_faster(ratio: Estimate) -> bool | None:
    return is_above(ratio, PARITY_RATIO)


def _get_reader_labels(pair: CasePair) -> Measurement:
    return {
        "reader": DISPLAY_NAMES.get(pair.case.format, "our reader"),
        "dataset": pair.case.dataset,
        "workload": pair.workload,
    }


def _get_size_labels(pair: CasePair) -> Measurement:
    return {
        "cache": pair.case.cache,
        "sample_bytes": round(pair.store.bytes / pair.samples),
        "times_bytes": pair.store.bytes / max(pair.base_store.bytes, 1),
    }


def _filter_measured_cases(cases: Sequence[Measurement], key: str, value: str) -> list[Measurement]:
    return [case for case in cases if case[key] == value and "ratio" in case]


def _summarize_by_reader(cases: Sequence[Measurement]) -> str:
    return " ".join(
        f"With {reader}, it ran at {format_range((case['ratio'] for case in measured_cases), '.2f')}× "
        "the rate of raw."
        for reader in dict.fromkeys(case["reader"] for case in cases)
        if (measured_cases := _filter_measured_cases(cases, "reader", reader))
    )


def _describe_crossover(
    cases: Sequence[Measurement], select_extreme: Callable[..., Measurement], prefix: str
) -> str | None:
    """Describe the cases where the claim fails or, if there are none, the case that comes closest."""

    def describe_case(case: Measurement) -> str:
        return f"{case['dataset']}, {case['workload']}, with {case['reader']} ({case['ratio']:.2f}×)"

    if failing_cases := [case for case in cases if case["holds"] is False]:
        return f"The claim fails on {'; '.join(map(describe_case, failing_cases))}."
    extreme = select_extreme((case for case in cases if "ratio" in case), key=itemgetter("ratio"), default={})
    return f"None was shown. {prefix} on {describe_case(extreme)}." if extreme else None


def _describe_file_size_crossover(cases: Sequence[Measurement]) -> str:
    for index, case in enumerate(cases):
        if case["low"] <= PARITY_RATIO:
            if not index:
                return "grouping is not shown to win even for the smallest samples."
            return (
                f"grouping wins up to {cases[index - 1]['sample_bytes']:,} bytes, "
                f"and is not shown to at {case['sample_bytes']:,}."
            )
    return f"grouping still wins at {cases[-1]['sample_bytes']:,} bytes, the largest size tried."
