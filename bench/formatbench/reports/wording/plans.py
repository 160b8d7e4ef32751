"""The verdict sentences that are specific to `tune`: fidelity, alternatives and projections."""

from collections.abc import Iterator

from formatbench.analysis.plans import Advantage, find_alternatives
from formatbench.analysis.projection import estimate_copy_payoff, estimate_costs, estimate_epoch
from formatbench.analysis.verdict.candidates import Candidate
from formatbench.analysis.verdict.findings import Findings
from formatbench.images.spec import CODECS
from formatbench.reports.wording import reasons, text
from formatbench.results.schema import Result
from formatbench.results.search import SMALL_BOX_PIXELS, Plan, Projection, Search

_ADVANTAGES: dict[Advantage, str] = {
    "identical": "Same model inputs",
    "no larger": "No larger than your files",
    "any size": "For any input size",
    "faster": "Faster",
    "fidelity": "Higher PSNR",
    "smaller": "Smaller",
    "as fast": "About as fast",
}
_FORMS = {"encoded": "original bytes", "pixels": "pixels", "tensor": "tensors"}


def format_plan_name(plan: Plan) -> str:
    """Return the display name of `plan`, such as `short side 256, JPEG 90, packed binary (raw)`."""
    images = plan.images
    codec = [images.codec and CODECS[images.codec].title, images.quality, ":".join(images.chroma or "")]
    parts = [
        images.exact and images.exact.replace("x", "×"),
        images.short and f"short side {images.short}",
        images.long and f"long side {images.long}",
        " ".join(map(str, filter(None, codec))) or _FORMS[images.form],
        images.restarts and "restart markers",
        "packed binary (raw)" if plan.format == "raw" else plan.format,
        plan.scaled_decode and "scaled decoding",
        plan.access == "buffered" and "streamed",
    ]
    return ", ".join(map(str, filter(None, parts)))


def summarize_plan(plan: Candidate, source_bytes: float) -> str:
    """Return the gain, size and PSNR of `plan`, for a source of `source_bytes`."""
    fraction = plan.size_bytes / source_bytes
    size = text.format_factor(fraction) if fraction > 0.995 else f"{_format_percentage(fraction)} of"
    summary = f"{text.format_throughput(plan.throughput)} at {size} the size of your files"
    if plan.gain:
        summary = f"{text.format_factor(plan.gain.value)} the throughput of your files at {size} their size"
    if plan.fidelity and not plan.is_lossless:
        return f"{summary}, PSNR {_format_psnr(plan.fidelity.psnr_median_decibels)}"
    return f"{summary}, lossless"


def describe_search(findings: Findings, search: Search) -> Iterator[str]:
    """Yield what `search` adds to the verdict of `findings`, most important first."""
    selection, constraints = findings.selection, findings.constraints
    selected, alternatives = selection and selection.selected, find_alternatives(findings)
    if selected and not (findings.goal.max_size_bytes or constraints.is_within_source(selected)):
        source_bytes = search.source.size_bytes if search.source else search.source_bytes
        sizes = f"{text.format_size(selected.full_bytes)} against {text.format_size(source_bytes)}"
        yield f"That is larger than your files: about {sizes}. Add --max-size to limit it."
    if selected:
        yield from _describe_fidelity(findings, selected, search)
    for plan, advantage in alternatives.items():
        cache = reasons.format_other_cache(plan.case, selected.case) if selected else ""
        yield f"{_ADVANTAGES[advantage]}: {plan.name}: {summarize_plan(plan, search.source_bytes)}{cache}."
    if selection and selected and selected.projection:
        yield from reasons.describe_inflated(findings, selection)
        yield from _describe_projection(findings.result, search, selected, selected.projection)
    if search.cut_short and any(e.plan.images.resizes or e.plan.images.codec for e in search.screened):
        yield "The budget left some candidates untried."
    elif search.cut_short:
        yield "The budget ended before any other size or codec was timed, and those often gain the most."
    reported = [selected, *alternatives, selection and selection.choice.baseline]
    names = [plan.name for plan in reported if plan and plan.case.cache == "warm" and not plan.fits_in_memory]
    if names and (obstacle := findings.result.machine.cache_eviction_error):
        yield (
            f"Timed with a warm cache, though the whole dataset would be read cold: "
            f"{'; '.join(dict.fromkeys(names))}. That was not measured: {obstacle}."
        )
    if selected and findings.dataset.samples < 2 * selected.case.batch_size * selected.case.workers:
        yield "Each worker had under two batches an epoch, so a larger dataset may well load faster."
    for case in findings.result.reads:
        if case.status != "ok":
            yield f"{case.format} was not confirmed: {str(case.reason).rstrip('.')}."


def explain_no_plan(findings: Findings, search: Search) -> str:
    """Return why `search` selected nothing."""
    if not (max_bytes := findings.goal.max_size_bytes):
        return "no plan could be confirmed"
    allows = findings.constraints.allows_fidelity
    sizes = [entry.bytes for entry in search.examined if entry.fidelity and allows(entry.fidelity)]
    scale = search.source.samples / findings.dataset.samples if search.source else 1
    min_bytes = min(sizes, default=search.source_bytes) * scale
    fits, caveat = ("fits", "") if min_bytes > max_bytes else ("is sure to fit", ", and may take more")
    return (
        f"no tested plan {fits} {text.format_size(max_bytes)} with a PSNR of {search.min_psnr_decibels:g} dB."
        f" The smallest takes about {text.format_size(min_bytes)}{caveat}. Raise --max-size, or lower "
        "--min-psnr"
    )


def _describe_fidelity(findings: Findings, selected: Candidate, search: Search) -> Iterator[str]:
    if (fidelity := selected.fidelity) and not fidelity.identical:
        caveat = "PSNR does not prove"
        if fidelity.agreement is not None:
            caveat = f"Your model predicts the same for {fidelity.agreement:.1%} of {fidelity.samples:,}."
            if search.request.model_output == "embeddings":
                caveat = f"Your model's embeddings have a mean similarity of {fidelity.agreement:.3f}."
            caveat += " Neither figure proves"
        psnr = _format_psnr(fidelity.psnr_p5_decibels)
        yield f"95% of the inputs reach PSNR {psnr}. {caveat} accuracy after training."
    if fidelity and selected.finalist:
        images = selected.finalist.plan.images
        if images.resizes and (fraction := fidelity.small_box_share):
            boxes = f"{_format_percentage(fraction)} of the boxes"
            yield f"The stored size leaves {boxes} under {SMALL_BOX_PIXELS} pixels."
        if images.exact:
            size = images.exact.replace("x", "×")
            yield f"The store suits only inputs of {size} with fit={images.fit or 'stretch'}."
    lossy = [entry.fidelity for entry in search.examined if entry.fidelity and not entry.fidelity.identical]
    if lossy and not any(map(findings.constraints.allows_fidelity, lossy)):
        max_psnr = max(entry.psnr_median_decibels for entry in lossy)
        minimum = f"PSNR {search.min_psnr_decibels:g} dB: the best reached {_format_psnr(max_psnr)}"
        minimum = minimum if max_psnr < search.min_psnr_decibels else "your model's --min-agreement"
        yield f"No tested lossy plan reaches {minimum}."


def _describe_projection(
    result: Result, search: Search, plan: Candidate, projection: Projection
) -> Iterator[str]:
    """Yield the full dataset's projected size in `plan` and, if it is large or remote, an epoch's cost."""
    request, sample_count = search.request, result.datasets[0].samples
    if projection.samples > sample_count:
        low, high = text.format_size(projection.size_low_bytes), text.format_size(projection.size_high_bytes)
        size = text.format_size(projection.size_bytes) + ("" if low == high else f" ({low} to {high})")
        count = projection.samples
        samples = f"about {text.format_number(count)}" if request.full_bytes else f"{count:,}"
        fits = "fits in" if projection.fits_in_memory else "exceeds"
        converting = f" Converting takes about {text.format_duration(projection.convert_seconds)}."
        yield (
            f"Projected from {sample_count:,} to {samples} samples: {size}, which {fits} "
            f"{text.format_size(result.machine.memory_bytes)} of memory.{converting if plan.finalist else ''}"
        )
    if not (request.full_bytes or request.full_samples or request.prices or result.machine.remote):
        return
    epoch = estimate_epoch(result, plan.case, plan.throughput, projection)
    condition = "" if result.machine.remote else " if each sample is fetched from a bucket"
    bandwidth, duration = text.format_size(epoch.bytes / epoch.seconds), text.format_duration(epoch.seconds)
    yield (
        f"Projected at {text.format_throughput(epoch.rate)}: {epoch.cores:.1f} cores, {bandwidth}/s, "
        f"and an epoch of {duration} and {epoch.requests:,.0f} requests{condition}."
    )
    if search.copying:
        target = result.request.goal.need
        seconds, epoch_count = estimate_copy_payoff(search.copying, epoch, projection, target)
        payoff = f"pays from epoch {epoch_count:,}" if epoch_count else "gains nothing over streaming"
        duration = text.format_duration(seconds)
        yield f"Projected: copying it to a local disk first takes {duration}, and {payoff}."
    elif not result.machine.remote:
        yield "To compare streaming from a bucket with copying it first, name the bucket with --dir."
    if request.prices:
        storage, streaming, copy = map(text.format_number, estimate_costs(request.prices, epoch, projection))
        yield (
            f"Projected cost, at your prices: {storage} a month to store, {streaming} for each epoch "
            f"streamed, {copy} to copy it once."
        )


def _format_psnr(psnr_decibels: float) -> str:
    """Round `psnr_decibels` down, so that a value under the minimum is never shown as equal to it."""
    return "over 60 dB" if psnr_decibels > 60 else f"{int(psnr_decibels)} dB"


def _format_percentage(fraction: float) -> str:
    """Format `fraction` with two significant digits and no exponent."""
    return f"{float(f'{100 * fraction:.2g}'):g}%"
