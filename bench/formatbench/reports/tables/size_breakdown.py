"""The size breakdown of each store, as a table and as stacked bars."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from formatbench.reports.charts.model import Bar, BarGroup, Chart, Panel, Segment
from formatbench.reports.tables.layout import Row, Table, make_number_cell
from formatbench.reports.wording.notes import format_label, list_verified_stores
from formatbench.reports.wording.text import format_count, group_notes
from formatbench.results.schema import Result

# (name, short header, color) of each part. Data is gray, so that overhead stands out.
PART_STYLES = {
    "image": ("image data", "image", "#c9c9c9"),
    "masks": ("mask data", "masks", "#a3a3a3"),
    "annotations": ("annotation data", "annot.", "#7d7d7d"),
    "padding": ("padding", "pad.", "#CC79A7"),
    "keys": ("key names", "keys", "#E69F00"),
    "encoding": ("encoding overhead", "encod.", "#D55E00"),
    "framing": ("framing and checksums", "framing", "#0072B2"),
    "index": ("index", "index", "#009E73"),
    "container": ("container", "container", "#56B4E9"),
    "compressed": ("compressed stream", "packed", "#332288"),
    "unparsed": ("unparsed payload", "unparsed", "#999933"),
}
OVERHEAD_PARTS = ("padding", "keys", "encoding", "framing", "index", "container")


@dataclass(frozen=True)
class _SampleBreakdown:
    """A store's size breakdown, in bytes per sample."""

    label: str
    parts: Mapping[str, float]
    slack: float | None = None

    @property
    def overhead(self) -> float | None:
        """The bytes that are not data, or None if the size of the image data is unknown."""
        if self.parts.get("compressed") or not self.parts.get("image"):
            return None
        return sum(self.parts.get(part, 0) for part in OVERHEAD_PARTS)


def build_breakdown_table(result: Result, dataset_name: str) -> Table | None:
    if not (breakdowns := list(_iter_breakdowns(result, dataset_name))):
        return None
    all_parts = ("image", "masks", "annotations", *OVERHEAD_PARTS)
    parts = [part for part in all_parts if any(breakdown.parts.get(part) for breakdown in breakdowns)]
    rows = []
    for breakdown in breakdowns:
        sizes = [*(breakdown.parts.get(part, 0) for part in parts), breakdown.overhead, breakdown.slack or 0]
        cells = ["?" if size is None else make_number_cell(size, format_bytes_per_sample) for size in sizes]
        rows.append(Row.from_cells([breakdown.label, *cells], is_auxiliary=breakdown.slack is None))
    notes = ["Overhead is all but image and annotation data. Slack is disk beyond the files' own bytes."]
    unknown_overheads = []
    for breakdown in (b for b in breakdowns if b.overhead is None):
        note = "It does not itemise its image data, so container includes it."
        if compressed := breakdown.parts.get("compressed"):
            note = f"Compressed as a whole, to {format_bytes_per_sample(compressed)} bytes a sample."
        unknown_overheads.append((breakdown.label, note))
    notes += group_notes(unknown_overheads)
    headers = ["format", *(PART_STYLES[part][1] for part in parts), "overhead", "slack"]
    alignment = "l" + "r" * (len(headers) - 1)
    return Table("Where the bytes go, for each sample", headers, alignment, [rows], notes)


def build_breakdown_chart(result: Result) -> Chart[Panel]:
    panels = [
        Panel(dataset.name, title, "bytes a sample", [BarGroup([build_bar(b) for b in breakdowns])])
        for dataset in result.datasets
        if (breakdowns := list(_iter_breakdowns(result, dataset.name)))
        for title, build_bar in (("everything", _build_total_bar), ("overhead alone", _build_overhead_bar))
    ]
    caption = (
        "First all that a sample takes, then the same without image and annotation data, on its own scale. "
        "Slack is the disk that the filesystem takes beyond the files' own bytes."
    )
    return Chart("Where the bytes go", caption, panels, "No store has a size breakdown.")


def format_bytes_per_sample(size_bytes: float) -> str:
    """Format `size_bytes` in at most six characters. Zero gives an empty string."""
    if size_bytes == 0:
        return ""
    if abs(size_bytes) < 99.95:
        return "<0.1" if 0 < size_bytes < 0.05 else f"{size_bytes:.1f}"
    return f"{size_bytes:,.0f}" if size_bytes < 99_999.5 else format_count(size_bytes)


def _iter_breakdowns(result: Result, dataset_name: str) -> Iterator[_SampleBreakdown]:
    sample_count = next((dataset.samples for dataset in result.datasets if dataset.name == dataset_name), 1)
    for store in list_verified_stores(result, dataset_name):
        if store.size_breakdown:
            slack = (store.allocated_bytes - store.bytes) / sample_count
            parts = {part: size / sample_count for part, size in store.size_breakdown.items()}
            yield _SampleBreakdown(format_label(result, store), parts, slack)
        if uncompressed := store.uncompressed_size_breakdown:
            parts = {part: size / sample_count for part, size in uncompressed.items()}
            yield _SampleBreakdown("↳ uncompressed", parts)


def _build_segments(breakdown: _SampleBreakdown, parts: Iterable[str]) -> list[Segment]:
    styles = ((breakdown.parts.get(part), *PART_STYLES[part]) for part in parts)
    return [Segment(size, color, name) for size, name, _, color in styles if size]


def _build_total_bar(breakdown: _SampleBreakdown) -> Bar:
    segments, total = _build_segments(breakdown, PART_STYLES), sum(breakdown.parts.values())
    caption = format_bytes_per_sample(total) or "0"
    if breakdown.slack and breakdown.slack > 0.02 * total:
        segments.append(Segment(breakdown.slack, "#7d7d7d", "filesystem slack", hollow=True))
        caption += f" + {format_bytes_per_sample(breakdown.slack)} slack"
    return Bar(breakdown.label, caption, segments)


def _build_overhead_bar(breakdown: _SampleBreakdown) -> Bar:
    if breakdown.overhead is None:
        return Bar(breakdown.label, "not known", [])
    fraction = breakdown.overhead / sum(breakdown.parts.values())
    caption = f"{format_bytes_per_sample(breakdown.overhead) or 0} ({fraction:.1%})"
    return Bar(breakdown.label, caption, _build_segments(breakdown, OVERHEAD_PARTS))
