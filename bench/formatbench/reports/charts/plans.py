"""The charts of a search: each plan's throughput against its size, colored by fidelity."""

from dataclasses import replace

from formatbench.analysis.plans import is_chosen, list_plans
from formatbench.analysis.verdict.candidates import Candidate
from formatbench.images.spec import CODECS
from formatbench.reports.charts.model import BASELINE_COLOR, BarGroup, Chart, Panel, Segment
from formatbench.reports.charts.reads import RATE_UNIT, build_throughput_bar
from formatbench.reports.charts.scatter import FRONT_CAPTION, Mark, ScatterPlot, lay_out_plot
from formatbench.reports.wording import text
from formatbench.results.schema import Result

NO_PLANS = "No plan was confirmed."
_BAND_DECIBELS = 4
# Steps of Matplotlib's viridis, darker for higher fidelity, so that the order survives in grayscale.
_IDENTICAL_COLOR = "#440154"
_BAND_COLORS = ("#31688e", "#21a585", "#9bd93c")
_LOW_PSNR_COLOR = "#D55E00"


def build_plan_chart(result: Result) -> Chart[ScatterPlot]:
    plans, marks, footnotes = list_plans(result), [], []
    for number, plan in enumerate((plan for plan in plans if plan.finalist), 1):
        marks.append(_build_mark(result, plan, f"{_abbreviate_image_spec(plan)} [{number}]"))
        footnotes.append(f"[{number}] {plan.name}")
    marks += [_build_mark(result, plan, plan.name) for plan in plans if not plan.finalist]
    caption = (
        f"{FRONT_CAPTION} The diamond is the baseline. Colour is fidelity: the median PSNR of the model's "
        "input against that made from the source. It does not prove accuracy after training."
    )
    plots = []
    if marks:
        dataset = result.datasets[0]
        axis_label = f"size of {text.pluralize(dataset.samples, 'sample')}"
        plot = lay_out_plot(marks, dataset.name, _format_title(result), (), axis_label, footnotes)
        plots.append(replace(plot, legend=[segment for _, segment in _list_psnr_bands(result)]))
    return Chart("Speed against size (up and left is better)", caption, plots, NO_PLANS)


def build_plan_trials_chart(result: Result) -> Chart[Panel]:
    bars = []
    for plan in list_plans(result):
        remarks = [f"{text.format_factor(plan.gain.value)} the baseline"] if plan.gain else []
        remarks += ["chosen"] if is_chosen(result, plan) else []
        bar = build_throughput_bar(
            plan.case, plan.rate, plan.name, _get_color(result, plan), remark=", ".join(remarks)
        )
        bars.append(replace(bar, emphasis=is_chosen(result, plan)))
    caption = (
        "A dot is a trial, a bar their median, and a line its 95% interval. No preliminary timing "
        "is shown. Colour is fidelity, as in the chart of speed against size."
    )
    title = _format_title(result)
    panels = [Panel(result.datasets[0].name, title, RATE_UNIT, [BarGroup(bars)])] if bars else []
    return Chart("Every trial of the finalists (longer is better)", caption, panels, NO_PLANS)


def _format_title(result: Result) -> str:
    loader = next((case.loader for case in result.reads if case.loader), None)
    return "to {}×{} by {}".format(*loader.size, loader.fit) if loader and loader.size else "to tensors"


def _build_mark(result: Result, plan: Candidate, name: str) -> Mark:
    fidelity = plan.fidelity if plan.finalist else None
    lossy = fidelity and not fidelity.identical
    remarks = {
        text.format_decibels(fidelity.psnr_median_decibels) if fidelity else "": lossy,
        "chosen": is_chosen(result, plan),
    }
    shape = "baseline" if plan.case.is_baseline else plan.case.spec.form
    value_text = text.add_qualifiers(text.format_count(plan.rate.value), remarks)
    color, size_bytes = _get_color(result, plan), round(plan.size_bytes)
    return Mark(name, plan.name, value_text, color, shape, size_bytes, plan.rate, plan.rate.value)


def _abbreviate_image_spec(plan: Candidate) -> str:
    """Return a point label that fits a phone screen, such as `short 256 JPEG 90`."""
    spec = plan.case.spec
    side = spec.short or spec.long
    size = side and f"{'short' if spec.short else 'long'} {side}"
    if spec.exact_size:
        size = "×".join(map(str, reversed(spec.exact_size)))
    codec = CODECS[spec.codec].title if spec.codec else "same bytes" if spec.form == "encoded" else spec.form
    return " ".join(str(word) for word in (size, codec, spec.quality, spec.restarts and "restarts") if word)


def _list_psnr_bands(result: Result) -> list[tuple[float, Segment]]:
    """Return each color's minimum PSNR, highest first. The first band is for identical inputs only."""
    assert result.search is not None
    min_psnr = result.search.min_psnr_decibels
    bands = [(float("inf"), Segment(0, _IDENTICAL_COLOR, "the same inputs"))]
    for steps, color in zip((2, 1, 0), _BAND_COLORS, strict=True):
        low = min_psnr + steps * _BAND_DECIBELS
        name = f"{low:g} dB or more" if steps == 2 else f"{low:g} to {low + _BAND_DECIBELS:g} dB"
        bands.append((low, Segment(0, color, name)))
    return [*bands, (float("-inf"), Segment(0, _LOW_PSNR_COLOR, f"under the minimum of {min_psnr:g} dB"))]


def _get_color(result: Result, plan: Candidate) -> str:
    if not (fidelity := plan.fidelity if plan.finalist else None):
        return BASELINE_COLOR
    decibels = float("inf") if fidelity.identical else fidelity.psnr_median_decibels
    return next(segment.color for low, segment in _list_psnr_bands(result) if decibels >= low)
