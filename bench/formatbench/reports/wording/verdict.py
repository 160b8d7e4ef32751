"""The verdict of `run` and `tune` in words: what to use, why, and at what throughput."""

import math
import shlex
import textwrap
from collections.abc import Iterator
from statistics import median

from formatbench.analysis.cautions import benefits_from_cache
from formatbench.analysis.ranking import MAX_TIE_RATIO, estimate_throughput
from formatbench.analysis.scaling import count_cores_per_host, is_single_machine
from formatbench.analysis.statistics.estimates import MIN_ROUNDS
from formatbench.analysis.verdict.candidates import Candidate, is_end_to_end
from formatbench.analysis.verdict.criteria import SPEED_OBJECTIVES
from formatbench.analysis.verdict.findings import Findings, compute_findings
from formatbench.analysis.verdict.selection import (
    MAX_EQUAL_SIZE_RATIO,
    Selection,
    find_smallest,
    is_faster_than_source,
)
from formatbench.reports.wording import plans, reasons, text
from formatbench.reports.wording.reasons import CACHES, TO_RUN
from formatbench.results.schema import Goal, ReadRecord, Result
from formatbench.results.verdict import Baseline, Verdict
from formatbench.results.workload import PEERS

_ACCESSES = {
    "shuffled": "shuffled reading",
    "buffered": "buffered reading",
    "sequential": "sequential reading",
}
_FORMS = {"encoded": "encoded images", "pixels": "pixels", "tensor": "tensors"}
# A gap this small saves at most one worker in six, which is not worth another run.
_NEGLIGIBLE_GAP = 0.2
_MAX_ADVISED_SECONDS = 15 * 60
_MAX_ADVISED_ROUNDS = 50


def compute_verdicts(result: Result, goal: Goal | None = None) -> list[Verdict]:
    """Return a verdict for each dataset of `result`. `goal` defaults to that of its request."""
    all_findings = (compute_findings(result, dataset, goal) for dataset in result.datasets)
    return [findings.to_verdict(tuple(_describe_findings(findings))) for findings in all_findings]


def get_verdicts(result: Result) -> list[Verdict]:
    """Return the saved verdicts of `result` or, for an interrupted run, those of its trials so far."""
    return result.verdict or ([] if result.search else compute_verdicts(result))


def format_loader_call(verdict: Verdict, width: float = math.inf) -> str | None:
    """Return the `Loader` call that reads the store as measured, wrapped between arguments to `width`."""
    if not (verdict.command and verdict.loader):
        return None
    values = {key: repr(tuple(v) if isinstance(v, list) else v) for key, v in verdict.loader.items()}
    comment = ""
    if transform := verdict.loader.get("transform"):
        # The result holds `file.py:function`, and `Loader` takes the function itself.
        file, _, values["transform"] = transform.rpartition(":")
        comment = f"  # with {values['transform']} from {file}"
    lines = [f"formatbench.Loader({shlex.split(verdict.command)[3]!r}"]
    for argument in (f"{key}={value}" for key, value in values.items()):
        if len(f"{lines[-1]}, {argument}){comment}") > width:
            lines[-1:] = [f"{lines[-1]},", f"    {argument}"]
        else:
            lines[-1] += f", {argument}"
    lines[-1] += f"){comment}"
    if len(verdict.splits) > 1 and "split" not in verdict.loader:
        warning = f"Add split= with the one to train on. The splits are {text.join_names(verdict.splits)}."
        lines += [f"# {line}" for line in textwrap.wrap(warning, int(min(width - 2, len(warning))))]
    # Reports escape line breaks like any control character, so without `width` this is one line.
    return ("  " if width == math.inf else "\n").join(map(text.to_printable, lines))


def _describe_findings(findings: Findings) -> Iterator[str]:
    """Yield the sentences of the verdict: the selection, its throughput, and then the command's own notes."""
    selection, search = findings.selection, findings.result.search
    if selection:
        yield from (_describe_keeping if selection.keeps_source else _describe_choice)(findings, selection)
        yield from _describe_peer(findings.peer, selection.choice.name) if findings.peer else ()
    elif search:
        yield f"Nothing is recommended, since {plans.explain_no_plan(findings, search)}."
    elif transform := findings.failed_transform:
        yield f"Nothing is recommended, since every case failed that ran --transform {transform}."
        return
    else:
        yield from _explain_no_selection(findings)
    if selection and selection.is_preliminary:
        yield f"This is preliminary: a 95% interval takes {MIN_ROUNDS} rounds. Raise --budget."
    if search:
        yield from plans.describe_search(findings, search)
        return
    if selection:
        explain = reasons.explain_keeping_source if selection.keeps_source else reasons.explain_choice
        yield from explain(findings, selection)
    yield from reasons.explain_unranked(findings)


def _describe_choice(findings: Findings, selection: Selection) -> Iterator[str]:
    choice, reason = selection.choice, _explain_choice(findings, selection)
    if choice.finalist:
        yield f"Use {choice.name}: {plans.summarize_plan(choice, findings.constraints.source_bytes)}."
        yield f"It {reason}."
    else:
        yield f"Use {choice.name}: it {reason}."
    yield from _compare_with_leaders(selection)
    yield from _advise_more_rounds(findings)
    yield from _describe_throughput(findings, choice)
    if (baseline := findings.baseline) and (source := choice.baseline):
        throughput = text.format_throughput(baseline.samples_per_second)
        if (round_count := len(source.case.trials)) < len(choice.case.trials):
            throughput += f" in {text.pluralize(round_count, 'round')}"
        workers = text.pluralize(baseline.workers, "worker")
        workers += reasons.format_other_cache(source.case, choice.case)
        caveat = "" if is_faster_than_source(choice) else ", which is not significant"
        yield f"Your files gave {throughput} with {workers}: a gain of {_format_gain(baseline)}{caveat}."
        if source.meets_target:
            workers = text.pluralize(source.case.workers, "worker")
            yield f"Your files meet the target too, with {workers}, so converting is optional."
    if choice.finalist and choice.case.access == "buffered" and choice.case.shuffle:
        quality = f"{choice.case.shuffle.quality:.2f} out of 1"
        yield f"Streaming has a shuffle quality of {quality}. A larger dataset needs a larger buffer."
    yield from _describe_accelerator_use(findings, choice)


def _explain_choice(findings: Findings, selection: Selection) -> str:
    """Return the predicate that says why `selection.choice` won, such as `is the smallest of ...`."""
    choice, finalists, objective = selection.choice, selection.finalists, selection.objective
    kind, workload = _format_kind(findings, selection), _describe_workload(choice.case)
    if len(selection.eligible) == 1:
        return f"is the only {kind} that was measured for {workload}"
    if objective in SPEED_OBJECTIVES and selection.leaders == [choice]:
        second = selection.eligible[1]
        lead = text.format_factor(selection.get_lead_over(second))
        return f"is the fastest {kind} for {workload}, {lead} as fast as {second.name}"
    is_projected = choice.can_meet_target and not choice.meets_target
    meeting = f"{'may' if choice.is_cache_inflated else 'can'} meet the target throughput"
    meeting += " with more workers" if is_projected else ""
    if len(finalists) == 1:
        return f"is the only {kind} that {meeting}"
    group = f"the {len(finalists)} {_format_kind(findings, selection, 's')} that "
    if selection.is_narrowed_by_target:
        group += meeting
    else:
        group += "were not shown to differ in speed" if objective in SPEED_OBJECTIVES else "were ranked"
    if objective in ("size", "speed then size"):
        if (count := len(find_smallest(finalists))) == 1:
            return f"is the {'smaller' if len(finalists) == 2 else 'smallest'} of {group}"
        tolerance = f"{MAX_EQUAL_SIZE_RATIO - 1:.0%}"
        return f"measured fastest of the {count} within {tolerance} of the smallest size, among {group}"
    return {
        "speed": f"measured fastest of {group}",
        "write": f"has the shortest write time of {group}",
        "fidelity": f"has the highest fidelity of {group}",
        "speed then fidelity": f"wins the tie-break by fidelity and simplicity among {group}",
    }[objective]


def _compare_with_leaders(selection: Selection) -> Iterator[str]:
    choice, leader, workload = selection.choice, selection.leader, _describe_workload(selection.choice.case)
    tied = [candidate.name for candidate in selection.filter_by_outcome("tie")]
    inconclusive = [candidate.name for candidate in selection.filter_by_outcome("too close to call")]
    if choice not in selection.leaders:
        lead = text.format_factor(selection.get_lead_over(choice))
        yield f"{leader.name} is {lead} as fast for {workload}."
    elif tied or inconclusive:
        # A plan's name has commas, and the table of plans lists the leaders.
        other_names = tied or inconclusive
        names, suffix = [leader.name, *other_names], ""
        if choice.finalist:
            names = ["It", text.pluralize(len(other_names), "other plan")]
        elif tied and inconclusive:
            suffix = f", and {text.format_subject(inconclusive)} too close to call"
        yield f"{text.join_names(names)} {'tie' if tied else 'are too close to call'} for {workload}{suffix}."


def _format_kind(findings: Findings, selection: Selection, suffix: str = "") -> str:
    """Return a noun for the eligible candidates, qualified by what excluded the others, plus `suffix`."""
    if selection.choice.finalist:
        return f"eligible plan{suffix}"
    noun, excluded = (f"format{suffix}", [c for c in selection.pool if c not in selection.eligible])
    lossless = {candidate.is_lossless for candidate in selection.eligible}
    if len(lossless) == 1 and any(candidate.is_lossless not in lossless for candidate in excluded):
        noun = f"lossless {noun}" if True in lossless else f"lossy {noun}"
    if not all(map(findings.constraints.allows_size, excluded)):
        noun += f" within {text.format_size(findings.constraints.max_full_bytes)}"
    return f"usable {noun}" if any(c.failed or c.is_cache_inflated for c in excluded) else noun


def _explain_no_selection(findings: Findings) -> Iterator[str]:
    result, max_bytes = findings.result, findings.goal.max_size_bytes
    prefix = "Nothing is recommended, since"
    usable = [candidate for candidate in findings.pool if not candidate.failed]
    if not usable:
        reason = (
            "every format failed in some workload" if findings.pool else "no format was read successfully"
        )
        yield f"{prefix} {reason}."
        return
    if max_bytes is not None and not any(map(findings.constraints.allows_size, usable)):
        smallest = min(usable, key=lambda candidate: candidate.full_bytes)
        name = text.add_qualifiers(smallest.name, {"lossy": smallest.store.lossy})
        size = text.format_size(smallest.full_bytes)
        fits = f"no ranked format fits in {text.format_size(max_bytes)}"
        yield f"{prefix} {fits}: the smallest, {name}, would take {size}."
        return
    if result.settings.quick:
        yield f"{prefix} a quick run ranks nothing. Leave --quick out of `formatbench run`."
    else:
        flag = "a larger --budget" if result.request.budget_seconds else f"--rounds {MIN_ROUNDS}"
        remedy = f"Give `formatbench run` {flag}"
        if not result.finished:
            remedy = "Finish it with `formatbench run --resume`"
        yield f"{prefix} fewer than {MIN_ROUNDS} rounds rank nothing. {remedy}."
    rates, case = sorted(candidate.throughput for candidate in usable), usable[0].case
    span = f"{text.format_number(rates[0])} to " if len(rates) > 1 else ""
    span += text.format_throughput(rates[-1])
    summary = f"{_describe_workload(case)} ran at {span} with {text.format_workers(case.workers, case.hosts)}"
    if cached_names := [candidate.name for candidate in usable if benefits_from_cache(candidate.case)]:
        summary += f", though the page cache helped {text.join_names(cached_names)}"
    yield f"Preliminary: {summary}."


def _advise_more_rounds(findings: Findings) -> Iterator[str]:
    # If decoding is the bottleneck, a longer run would not matter, and another sentence says so.
    if not (estimate := findings.sample_size) or findings.is_codec_bound or not findings.selection:
        return
    gap_text = f"Noise could hide a gap of {text.format_factor(1 + estimate.max_possible_gap)}"
    seconds = estimate.budget_seconds
    if all(candidate.meets_target for candidate in findings.selection.leaders):
        yield "The choice among them hardly matters, since each meets the target."
    elif estimate.max_possible_gap <= _NEGLIGIBLE_GAP:
        yield f"The choice among them hardly matters: {gap_text[0].lower()}{gap_text[1:]} at most."
    elif seconds > _MAX_ADVISED_SECONDS if seconds else estimate.rounds > _MAX_ADVISED_ROUNDS:
        yield f"{gap_text}. This machine is too noisy to settle that soon: a quieter one may."
    else:
        remedy = f"--rounds {estimate.rounds}"
        if seconds:
            remedy = f"--budget {seconds / 60:.0f}m (about {estimate.rounds:,} rounds)"
            remedy += " in place of --rounds" if findings.result.request.rounds else ""
        yield f"{gap_text}: `formatbench run` with {remedy} may settle it."


def _describe_keeping(findings: Findings, selection: Selection) -> Iterator[str]:
    choice, kind = selection.choice, _format_kind(findings, selection)
    if not selection.eligible:
        yield "Keep your files: no confirmed plan is within your limits."
    elif selection.objective == "size":
        yield f"Keep your files: no {kind} is smaller."
    elif selection.objective == "fidelity":
        yield "Keep your files: they already meet the target throughput."
    else:
        yield f"Keep your files: no {kind} was shown to be faster for {_describe_workload(choice.case)}."
    yield from _describe_throughput(findings, selection.selected)
    if not (baseline := findings.baseline):
        return
    yield f"Converted to {choice.name}, they gave {_format_gain(baseline)} that throughput."
    if selection.objective not in SPEED_OBJECTIVES or not selection.eligible:
        return
    if fraction := findings.compute_startup_fraction(choice.case):
        yield (
            f"Starting each short epoch of this subset took {fraction:.0%} of that store's time. The whole "
            "dataset would pay less, so converting may gain after all: raise --samples."
        )
    if baseline.gain_high > MAX_TIE_RATIO:
        remedy = "raise --budget" if choice.finalist else f"add more --rounds {TO_RUN}"
        yield f"Noise could hide a gain of {text.format_factor(baseline.gain_high)}: {remedy}."


def _describe_peer(peer: Baseline, choice_name: str) -> Iterator[str]:
    name, workers = PEERS[peer.driver], text.pluralize(peer.workers, "worker")
    measured = f"{text.format_throughput(peer.samples_per_second)} with {workers}"
    if peer.gain_high < 1:
        yield f"{name} is faster, without converting: it read your files at {measured}."
    else:
        yield f"The fastest peer, {name}, read your files at {measured}."
    caveat = ", which is not significant" if peer.gain_low <= 1 <= peer.gain_high else ""
    yield f"Loader on {choice_name} gave {_format_gain(peer)} that throughput{caveat}."


def _format_gain(baseline: Baseline) -> str:
    interval = f"{text.format_ratio(baseline.gain_low)} to {text.format_ratio(baseline.gain_high)}"
    return f"{text.format_factor(baseline.gain)} ({interval})"


def _describe_throughput(findings: Findings, selected: Candidate) -> Iterator[str]:
    """Yield the throughput of `selected`, and whether it meets the target or how many workers would."""
    result, target = findings.result, findings.target_throughput
    estimate, case = selected.worker_estimate, selected.reported_case
    rate, is_colocated = estimate_throughput(case), case.hosts > 1 and is_single_machine(result)
    low, high = text.format_number(rate.low), text.format_number(rate.high)
    measured = text.format_throughput(rate.value) + ("" if low == high else f" ({low} to {high})")
    workers = text.format_workers(case.workers, case.hosts)
    measured += text.add_qualifiers(f" with {workers}", {"one machine": is_colocated})
    if not is_end_to_end(case):
        question = "what a training loop gets"
        if target:
            question = f"whether a training loop gets {text.format_target_throughput(target)}"
        remedy = f": add --through loader {TO_RUN} to see {question}"
        if case.hosts > 1:
            remedy = f", so this run cannot say {question} on {case.hosts:,} hosts"
        yield f"Its reader alone gave {measured}. That is not an end-to-end throughput{remedy}."
        return
    if case.is_baseline:
        measured = f"Unconverted, they gave {measured}"
    else:
        name = "It" if selected.finalist else selected.name
        measured = f"{name} gave {measured} through {reasons.format_driver_name(case, selected.store)}"
    if estimate is None or target is None:
        yield f"{measured}."
        return
    the_target = f"the target of {text.format_target_throughput(target)}"
    the_target = text.add_qualifiers(the_target, {"a batch a step": not findings.goal.need})
    unknown = f"so whether that meets {the_target} is unknown"
    # The median may be above a target that the low end of the interval misses.
    misses = f"{'the low end of that' if rate.value >= target else 'that'} misses {the_target}"
    if estimate.basis == "measured":
        yield f"{measured}{_format_oversubscription(result, selected)}: that meets {the_target}."
    elif estimate.basis == "cold start":
        yield f"{measured}, but in a cold start, {unknown}: raise --samples."
    elif estimate.basis == "copy first":
        yield f"{measured}, but from a fresh copy, {unknown}: measure it on the copy's disk."
    elif estimate.worker_range is None:
        obstacle = "More workers had stopped helping"
        if estimate.basis == "past the limit" and estimate.limit:
            obstacle = f"Even a plain read of its bytes gave only {text.format_number(estimate.limit)}"
        obstacle += ". No format reaches it" if findings.all_miss_target else ""
        yield f"{measured}: {misses}. {obstacle}."
    else:
        projected = f"{text.format_range(estimate.worker_range)} workers (projected)"
        projected += _format_oversubscription(result, selected)
        yield f"{measured}: {misses}, which takes {projected}."
        if estimate.assumes_scaling:
            yield "That assumes perfect scaling, so it may take more: measure more --workers to check."
        else:
            yield "That range spans this run's noise and scaling. Many workers often scale worse than few."


def _describe_accelerator_use(findings: Findings, choice: Candidate) -> Iterator[str]:
    case = choice.reported_case
    if is_end_to_end(case) and (busy := [t.busy_share for t in case.trials if t.busy_share is not None]):
        seconds, workers = findings.result.request.step_seconds, text.format_workers(case.workers, case.hosts)
        step = f"a step of {seconds * 1000:,g} ms" if seconds else "its step"
        yield f"With {step} and {workers}, the accelerator would be busy {median(busy):.0%} of the time."


def _format_oversubscription(result: Result, choice: Candidate) -> str:
    cores = count_cores_per_host(result, choice.case.hosts)
    owner = "each host's" if result.hosts else "this machine's"
    return f", more than {owner} {text.pluralize(cores, 'core')}" if choice.exceeds_cores else ""


def _describe_workload(case: ReadRecord) -> str:
    """Return the workload of `case` as a phrase: `shuffled reading to tensors from cold storage`."""
    delivery = (
        f"of {_FORMS[case.form or 'encoded']}" if case.deliver == "stored" else f"to {_FORMS[case.deliver]}"
    )
    through = {"dataloader": " through PyTorch's DataLoader", "stock": " with the library's reader"}
    return f"{_ACCESSES[case.access]} {delivery} from {CACHES[case.cache]}{through.get(case.through, '')}"
