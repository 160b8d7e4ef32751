"""The size and the write time of each store."""

from collections.abc import Callable

from formatbench.analysis.statistics.estimates import estimate_median
from formatbench.reports.charts.model import Bar, BarGroup, Chart, Panel, Segment, assign_colors
from formatbench.reports.wording import text
from formatbench.reports.wording.notes import format_label, list_verified_stores
from formatbench.results.schema import Result, StoreRecord

NO_STORES = "No store was written and verified."
_MIN_SLACK_FRACTION = 0.02


def build_size_chart(result: Result) -> Chart[Panel]:
    outlines = "" if result.machine.remote else " Outlines are the blocks that they take on disk."
    caption = f"Bars are the bytes of all files.{outlines} An arrow runs far off the scale."
    panels = _build_panels(result, "megabytes", build_size_bar)
    return Chart("Size (smaller is better)", caption, panels, NO_STORES)


def build_size_bar(store: StoreRecord, name: str, color: str) -> Bar:
    caption, segments = text.format_size(store.bytes), [Segment(store.bytes / 1e6, color)]
    slack_bytes = store.allocated_bytes - store.bytes
    if abs(slack_bytes) > _MIN_SLACK_FRACTION * store.bytes:
        caption += f" ({text.format_size(store.allocated_bytes)} on disk)"
        segments += [Segment(slack_bytes / 1e6, color, hollow=True)] if slack_bytes > 0 else []
    return Bar(name, caption, segments)


def build_write_chart(result: Result) -> Chart[Panel]:
    def build_write_bar(store: StoreRecord, name: str, color: str) -> Bar:
        seconds = estimate_median(store.write_seconds)
        segments = [Segment(seconds.value, color)]
        return Bar(name, text.format_duration(seconds.value), segments, points=store.write_seconds)

    event = "uploaded" if result.machine.remote else "synced"
    caption = (
        f"Until the data is {event}, without decoding or encoding. A dot is a write, and a bar their median."
    )
    panels = _build_panels(result, "seconds", build_write_bar)
    return Chart("Write time (shorter is better)", caption, panels, NO_STORES)


def _build_panels(result: Result, unit: str, bar: Callable[[StoreRecord, str, str], Bar]) -> list[Panel]:
    colors, panels = assign_colors(result), []
    for dataset in result.datasets:
        stores = list_verified_stores(result, dataset.name)
        bars = [bar(s, f"{format_label(result, s)}, {s.form}", colors[s.format]) for s in stores]
        if bars:
            group = BarGroup(sorted(bars, key=lambda bar: bar.segments[0].size))
            panels.append(Panel(dataset.name, text.pluralize(dataset.samples, "sample"), unit, [group]))
    return panels
