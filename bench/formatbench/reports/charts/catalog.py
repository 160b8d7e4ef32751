"""The charts of a result, in page order. The HTML page and the PNG files both draw these."""

from collections.abc import Callable
from typing import Any, NamedTuple

from formatbench.reports.charts.model import Chart
from formatbench.reports.charts.plans import build_plan_chart, build_plan_trials_chart
from formatbench.reports.charts.reads import build_cache_chart, build_throughput_chart
from formatbench.reports.charts.scaling import build_scaling_chart, build_stage_chart
from formatbench.reports.charts.scatter import build_scatter_chart
from formatbench.reports.charts.stores import build_size_chart, build_write_chart
from formatbench.reports.charts.sweeps import build_sweep_chart
from formatbench.reports.tables.size_breakdown import build_breakdown_chart
from formatbench.results.schema import Result


class ChartEntry(NamedTuple):
    anchor: str
    """The id of its section of the page."""
    link_text: str
    file_name: str
    build: Callable[[Result], Chart[Any]]


RUN_CHARTS = (
    ChartEntry("tradeoff", "Size against throughput", "size-throughput.png", build_scatter_chart),
    ChartEntry("trials", "Every trial", "throughput.png", build_throughput_chart),
    ChartEntry("cache", "Cold and warm", "cold-and-warm.png", build_cache_chart),
    ChartEntry("scaling", "Workers", "scaling.png", build_scaling_chart),
    ChartEntry("stages", "Stages", "stages.png", build_stage_chart),
    ChartEntry("sweeps", "Sweeps", "sweeps.png", build_sweep_chart),
    ChartEntry("size", "Size", "size.png", build_size_chart),
    ChartEntry("ledger", "Bytes", "ledger.png", build_breakdown_chart),
    ChartEntry("writes", "Writing", "write-time.png", build_write_chart),
)
SEARCH_CHARTS = (
    ChartEntry("tradeoff", "Speed against size", "size-throughput.png", build_plan_chart),
    ChartEntry("trials", "Every trial", "throughput.png", build_plan_trials_chart),
)


def get_chart_entries(result: Result) -> tuple[ChartEntry, ...]:
    return SEARCH_CHARTS if result.search else RUN_CHARTS
