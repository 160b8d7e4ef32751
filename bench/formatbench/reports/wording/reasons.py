"""The verdict sentences that give reasons, trade-offs and caveats."""

from collections.abc import Iterator

from formatbench.analysis.cautions import is_weak_shuffle
from formatbench.analysis.ranking import estimate_speedup, estimate_throughput, is_gain
from formatbench.analysis.stages import compute_stage_fractions
from formatbench.analysis.verdict.candidates import Candidate, get_host_memory_bytes
from formatbench.analysis.verdict.conversion import build_tune_command
from formatbench.analysis.verdict.findings import Alternative, Findings
from formatbench.analysis.verdict.readers import get_native_options, uses_builtin_reader
from formatbench.analysis.verdict.selection import Selection
from formatbench.reports.wording import text
from formatbench.results.schema import ReadRecord, StoreRecord, Through
from formatbench.type_hints import get_type_arguments

# A verdict is also printed by `formatbench report`, so a flag in it names its command.
TO_RUN = "to `formatbench run`"
CACHES = {"cold": "cold storage", "warm": "a warm cache", "unknown": "storage whose cache is unknown"}
_SHUFFLE_QUALITY_TOLERANCE = 0.1
_CPU_CONTENTION_NOTE = (
    "Other work kept readers off the CPU, so these rates are low: run again on a quieter machine."
)


def format_driver_name(case: ReadRecord, store: StoreRecord) -> str:
    stock = store.stock_reader.name if store.stock_reader else "the library's reader"
    names = {"loader": "formatbench.Loader", "dataloader": "PyTorch's DataLoader", "stock": stock}
    return "its reader alone" if case.through == "reader" else names.get(case.through, case.through)


def format_other_cache(case: ReadRecord, reference: ReadRecord) -> str:
    """Return a clause that names the cache state of `case`, if it differs from that of `reference`."""
    return "" if case.cache == reference.cache else f", from {CACHES[case.cache]}"


def explain_choice(findings: Findings, selection: Selection) -> Iterator[str]:
    choice = selection.choice
    yield from _describe_other_drivers(findings, choice)
    yield _explain_cache_state(findings, choice)
    yield from _describe_stage_times(findings, selection)
    if findings.is_codec_bound:
        command = _format_tune_command(findings)
        yield f"The size and codec of the stored images matter more: {command} finds the best."
    yield from (_describe_trade_off(a, choice) for a in findings.iter_alternatives(selection))
    yield from _describe_caveats(findings, selection)
    yield from _describe_shuffle(findings, choice)
    yield from _compare_remote_accesses(findings, choice)
    if choice.case.copy_first:
        yield f"{choice.name} cannot read a remote store in place: each worker copies all of it first."
    yield from _describe_reader(findings, choice)


def explain_keeping_source(findings: Findings, selection: Selection) -> Iterator[str]:
    """Yield what else might be faster than the source: an excluded store, or another image spec."""
    for alternative in findings.iter_alternatives(selection):
        if not alternative.is_smallest:
            yield f"Against {selection.choice.name}, {_describe_trade_off(alternative, selection.choice)}"
    command = _format_tune_command(findings)
    yield f"Images stored at another size or in another codec may be faster: {command} tries them."
    if selection.choice.is_disturbed:
        yield _CPU_CONTENTION_NOTE


def explain_unranked(findings: Findings) -> Iterator[str]:
    if unranked := findings.smaller_unranked_store:
        (store, size_bytes), case = unranked, findings.pool[0].case
        reason = "it was not read in the same way"
        if case.deliver == "stored" and store.spec != case.spec:
            reason = f"it holds other bytes for its images: add --deliver tensor {TO_RUN}"
        name = text.add_qualifiers(store.format, {"lossy": store.lossy})
        yield f"{name} takes only {text.format_size(size_bytes)}, but is not ranked, since {reason}."
    if findings.failed:
        yield f"{text.join_names(findings.failed)} failed, and cannot be recommended."


def _format_tune_command(findings: Findings) -> str:
    return f"`{build_tune_command(findings.result, findings.dataset, findings.goal)}`"


def _describe_other_drivers(findings: Findings, choice: Candidate) -> Iterator[str]:
    for through in get_type_arguments(Through):
        if through in ("reader", choice.case.through):
            continue
        if case := findings.find_similar_case(choice.reported_case, through=through):
            differences = {
                getattr(case, k): getattr(case, k) != getattr(choice.case, k) for k in ("access", "cache")
            }
            throughput = text.format_throughput(estimate_throughput(case).value)
            measurement = f"{throughput} with {text.pluralize(case.workers, 'worker')}"
            measurement = text.add_qualifiers(measurement, {**differences, "one host": choice.case.hosts > 1})
            yield f"Through {format_driver_name(case, choice.store)}, it gave {measurement}."


def _explain_cache_state(findings: Findings, choice: Candidate) -> str:
    size, cache, dataset = text.format_size(choice.full_bytes), choice.case.cache, findings.dataset
    size_clause, fits = f"The dataset takes {size}", "fits"
    if dataset.population and dataset.population > dataset.samples:
        size_clause, fits = f"All {dataset.population:,} samples would take {size} (projected)", "fit"
    memory = f"{text.format_size(get_host_memory_bytes(findings.result))} of memory"
    if cache == "unknown":
        cache_owner = "server" if findings.result.machine.remote else "filesystem"
        return f"{size_clause}, and whether the {cache_owner} had it cached is unknown."
    if choice.fits_in_memory:
        effect = (
            "so the warm rate counts" if cache == "warm" else "so later epochs should beat this cold rate"
        )
        return f"{size_clause} and {fits} in {memory}, {effect}."
    effect = "so the cold rate counts" if cache == "cold" else "so training may be slower than this warm rate"
    return f"{size_clause}, too much to stay cached in {memory}, {effect}."


def _describe_stage_times(findings: Findings, selection: Selection) -> Iterator[str]:
    choice, case = selection.choice, findings.find_profiled_case(selection.choice.case)
    fractions = {stage: value for stage, value in compute_stage_fractions(case).items() if value >= 0.005}
    the_time, its_time = ("the time", "its time") if case is choice.case else ["its reader's time"] * 2
    if not choice.delivers_tensors:
        untimed = "Making tensors" if "pixels" in (choice.case.deliver, choice.store.form) else "Decoding"
        yield f"{untimed} was not timed, and can change this order: add --deliver tensor {TO_RUN}."
    elif findings.is_codec_bound:
        codec_fractions = {s: fractions[s] for s in ("decoding", "resizing") if s in fractions}
        # A slow container can still reduce throughput, as a slower store of the same form shows.
        has_slower = any(c.store.form == choice.store.form for c in selection.filter_by_outcome("slower"))
        effect = "a faster container would hardly help" if has_slower else "the container hardly matters"
        limit = f"{text.format_subject(codec_fractions).capitalize()} the limit"
        yield f"{limit}, at {sum(codec_fractions.values()):.0%} of {the_time}, so {effect}."
    elif fractions:
        parts = (f"{fractions[s]:.0%} {'to' if i else 'goes to'} {s}" for i, s in enumerate(fractions))
        yield f"Of {its_time}, {text.join_names(parts)}."


def _describe_trade_off(alternative: Alternative, choice: Candidate) -> str:
    candidate, ratio = alternative.candidate, alternative.candidate.full_bytes / choice.full_bytes
    qualifiers = {
        f"lossy: {'; '.join(candidate.store.lossy)}": candidate.store.lossy,
        "copy first" if candidate.case.copy_first else "cold start": candidate.is_cache_inflated,
        candidate.case.cache: candidate.case.cache != choice.case.cache and not candidate.is_cache_inflated,
    }
    name = text.add_qualifiers(candidate.name, qualifiers)
    smaller = f"{text.format_factor(1 / ratio)} smaller"
    if alternative.is_smallest:
        speed = {
            "fastest": f"and {text.format_factor(alternative.speedup)} as fast",
            "slower": f"but {text.format_factor(1 / alternative.speedup)} slower",
            "tie": "and about as fast",
        }
        return f"{name} is {smaller} {speed.get(alternative.outcome, 'and too close to call for speed')}."
    sentence = f"{name} is {text.format_factor(alternative.speedup)} as fast"
    if ratio >= 1.05 or alternative.is_too_large:
        sentence += f" but {text.format_factor(ratio)} larger"
        sentence += ", over --max-size" if alternative.is_too_large else ""
    elif ratio <= 1 / 1.05:
        sentence += f" and {smaller}"
    if alternative.meets_missed_target:
        sentence += f", and meets the target with {text.pluralize(candidate.reported_case.workers, 'worker')}"
    return f"{sentence}."


def _describe_caveats(findings: Findings, selection: Selection) -> Iterator[str]:
    choice = selection.choice
    if choice.is_disturbed:
        yield _CPU_CONTENTION_NOTE
    if choice.store.lossy:
        reason = "was measured this way"
        if lossless := [c for c in selection.pool if not (c.store.lossy or c.failed)]:
            is_any_allowed = any(map(findings.constraints.allows_size, lossless))
            reason = "reaches the target" if is_any_allowed else "is small enough"
        yield f"No lossless format {reason}, and {choice.name} is lossy: {'; '.join(choice.store.lossy)}."
    yield from describe_inflated(findings, selection)
    if other_cache := [c for c in selection.eligible if c.case.cache != choice.case.cache]:
        names, cache = text.join_names(candidate.name for candidate in other_cache), other_cache[0].case.cache
        fitting = "would fit" if other_cache[0].fits_in_memory else "would not fit"
        yield f"It was ranked against the {cache} rate of {names}, which {fitting} in memory."


def describe_inflated(findings: Findings, selection: Selection) -> Iterator[str]:
    """Name the candidates of `selection` whose throughput the page cache inflated."""
    choice = selection.choice
    allowed = filter(findings.constraints.allows, selection.pool)
    if inflated := [c for c in allowed if c.is_cache_inflated and c not in selection.eligible]:
        names = text.join_names(candidate.name for candidate in inflated)
        cause = _format_inflation_cause(inflated[0])
        yield f"Excluded for {cause}, which inflates a large dataset's rate: {names}."
    elif choice.is_cache_inflated and choice.worker_estimate is None:
        remedy = "" if choice.case.copy_first else ": raise --samples"
        cause = _format_inflation_cause(choice)
        yield f"That is from {cause}, which inflates a large dataset's rate{remedy}."


def _format_inflation_cause(candidate: Candidate) -> str:
    return "reading a copy that was in memory" if candidate.case.copy_first else "a cold start"


def _describe_shuffle(findings: Findings, choice: Candidate) -> Iterator[str]:
    case = choice.case
    if case.access == "sequential":
        yield f"Training shuffles, which can change this order: add --access shuffled,buffered {TO_RUN}."
        return
    if case.shuffle:
        choice_quality = case.shuffle.quality
        qualities = {c.name: c.case.shuffle.quality for c in findings.pool if c.case.shuffle}
        dissimilar = [
            f"{name} ({q:.2f})"
            for name, q in qualities.items()
            if abs(q - choice_quality) > _SHUFFLE_QUALITY_TOLERANCE
        ]
        if dissimilar or is_weak_shuffle(case):
            verb_phrase = "is weak, with" if is_weak_shuffle(case) else "has"
            effect = ""
            if dissimilar:
                effect = f", so the ranking against {text.join_names(dissimilar)} is not like for like"
            yield f"Its shuffle {verb_phrase} a quality of {choice_quality:.2f} out of 1{effect}."
    if streams := findings.list_buffered_cases(case):
        best, speed_ratio = max(streams, key=lambda pair: pair[1])
        quality = f"quality {best.shuffle.quality:.2f} out of 1" if best.shuffle else "unknown quality"
        verb, subject = ("is", "it") if len(streams) == 1 else ("are", best.format)
        names, ratio = text.join_names(other.format for other, _ in streams), text.format_ratio(speed_ratio)
        yield (
            f"{names} can only stream, and {verb} not ranked: through a buffer, {subject} read at {ratio}× "
            f"this rate, with a shuffle of {quality}."
        )


def _compare_remote_accesses(findings: Findings, choice: Candidate) -> Iterator[str]:
    """Compare shuffled reading with buffered streaming, which sends far fewer requests."""
    criteria = {"through": choice.case.through, "deliver": choice.case.deliver}
    shuffled = findings.find_similar_case(choice.reported_case, access="shuffled", **criteria)
    buffered = findings.find_similar_case(choice.reported_case, access="buffered", **criteria)
    if not (findings.result.machine.remote and shuffled and buffered):
        return

    def format_measurement(case: ReadRecord) -> str:
        # Requests are counted for a reader, and a loader makes the same ones.
        reader_case = findings.find_similar_case(case, access=case.access, through="reader")
        epoch = case.epoch_traffic or (reader_case and reader_case.epoch_traffic)
        qualifiers = [f"shuffle {case.shuffle.quality:.2f} out of 1"] if case.shuffle else []
        qualifiers += [f"{text.pluralize(epoch.requests, 'request')} an epoch"] if epoch else []
        throughput = text.format_throughput(estimate_throughput(case).value)
        return text.add_qualifiers(throughput, dict.fromkeys(qualifiers, True))

    shuffled_text, buffered_text = format_measurement(shuffled), format_measurement(buffered)
    yield f"Shuffled, it gave {shuffled_text}. Streamed through a buffer, it gave {buffered_text}."
    if choice.case.access == "shuffled" and is_gain(estimate_speedup(buffered, shuffled)):
        reason = f"its shuffle is weak: add a larger --buffer {TO_RUN}"
        if not is_weak_shuffle(buffered):
            reason = "its shuffle was not measured on the whole dataset, which the buffer would mix less well"
        yield f"Streaming is faster, but is not chosen, since {reason}."


def _describe_reader(findings: Findings, choice: Candidate) -> Iterator[str]:
    yield from text.group_notes((c.name, warning) for c in findings.pool for warning in c.store.warnings)
    if extra_options := get_native_options(choice.store, choice.case):
        options = ",".join(f"{key}={value}" for key, value in extra_options.items())
        driver = format_driver_name(choice.case, choice.store)
        yield f"The command adds {options}, which {driver} expects. The store was measured without that."
    stock_case = findings.find_similar_case(choice.case, through="stock")
    if stock_case or not uses_builtin_reader(choice.store, choice.case.access):
        return
    sentence = f"{choice.name} was timed with formatbench's own reader"
    stock = choice.store.stock_reader
    if stock and (stock.random_access or choice.case.access != "shuffled"):
        yield f"{sentence}: add --through stock {TO_RUN} to time {stock.name}."
    else:
        yield f"{sentence}: the library itself only reads sequentially."
