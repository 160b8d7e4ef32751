"""Render a Jinja template with its style sheet and script inlined."""

import base64
import hashlib
from collections.abc import Iterable, Sequence
from importlib import resources
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from formatbench.reports.charts import crops, scatter
from formatbench.reports.charts import model as charts
from formatbench.reports.charts.reads import RATE_UNIT
from formatbench.reports.tables.layout import Table
from formatbench.reports.wording.notes import format_workload
from formatbench.reports.wording.text import Failure, format_decibels, to_printable
from formatbench.reports.wording.verdict import format_loader_call
from formatbench.results.schema import Workload
from formatbench.results.verdict import Verdict

_PACKAGE = "formatbench.reports.html"
# With more workloads than this, the less relevant panels start collapsed.
_MAX_EXPANDED_PANELS = 4


class Filters:
    """The options of the dataset and workload filters. The page identifies each by index, never by name."""

    def __init__(
        self, datasets: Iterable[str], workloads: Iterable[Workload], verdicts: Iterable[Verdict] = ()
    ) -> None:
        self.datasets, self.workloads = list(datasets), list(dict.fromkeys(workloads))
        self._verdict_workloads = {v.dataset: v.ranked_workload or v.workload for v in verdicts}

    def build_attributes(
        self, dataset: str | None, workloads: Iterable[Workload | None] = ()
    ) -> dict[str, str | None]:
        """Return the HTML attributes that tie an element to `dataset` and `workloads`."""
        indices = [str(self.workloads.index(w)) for w in workloads if w in self.workloads]
        return {
            "data-dataset": str(self.datasets.index(dataset)) if dataset in self.datasets else None,
            "data-workload": " ".join(indices) or None,
        }

    def partition_panels[Panel: (charts.Panel, scatter.ScatterPlot)](
        self, panels: Sequence[Panel]
    ) -> tuple[list[Panel], list[Panel]]:
        """Split `panels` into the expanded ones, most relevant to each verdict, and the collapsed ones."""
        expanded, collapsed = [], []
        for dataset in self.datasets:
            matches = sorted((p for p in panels if p.dataset == dataset), key=self._get_relevance_key)
            count = len(matches) if len(matches) <= _MAX_EXPANDED_PANELS else 2
            expanded += matches[:count]
            collapsed += matches[count:]
        return expanded, collapsed

    def is_collapsed(self, dataset: str | None, table: Table) -> bool:
        is_long = len(self.workloads) > _MAX_EXPANDED_PANELS and dataset in self._verdict_workloads
        return table.report_only or (
            is_long and table.workload not in (None, self._verdict_workloads.get(dataset or ""))
        )

    def _get_relevance_key(self, panel: charts.Panel | scatter.ScatterPlot) -> tuple[bool, bool]:
        to_tensor = any(workload.deliver == "tensor" for workload in panel.workloads)
        return self._verdict_workloads.get(panel.dataset) not in panel.workloads, not to_tensor


def render_page(template: str, filters: Filters, **context: Any) -> str:
    environment = Environment(
        loader=PackageLoader(_PACKAGE),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=_escape_unprintable,
        trim_blocks=True,
        lstrip_blocks=True,
        # A template is rendered once, so optimizing it costs more than it saves.
        optimized=False,
    )
    environment.filters.update(percent=_to_css_percent, breakable=_insert_word_breaks)
    environment.filters.update(workload_name=format_workload, loader_call=format_loader_call)
    environment.filters.update(data_url=_to_data_url, decibels=format_decibels)
    environment.tests.update(failure=lambda note: isinstance(note, Failure))
    environment.globals.update(crop_text=crops, filters=filters, colors=charts, rate_unit=RATE_UNIT)
    script = _load_asset("report.js")
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    page = environment.get_template(template)
    return page.render(style=_load_asset("report.css"), script=script, script_digest=digest, **context) + "\n"


def _load_asset(name: str) -> Markup:
    return Markup((resources.files(_PACKAGE) / "templates" / name).read_text(encoding="utf-8"))


def _escape_unprintable(value: object) -> object:
    """Escape control characters and non-UTF-8 bytes in `value`, which autoescaping leaves as they are."""
    if isinstance(value, str) and not isinstance(value, Markup) and not value.isprintable():
        return to_printable(value)
    return value


def _insert_word_breaks(label: str) -> Markup:
    return Markup("<wbr>").join(charts.split_at_line_breaks(label)).replace(Markup(" <wbr>"), " ")


def _to_data_url(png: bytes) -> str:
    return f"data:image/png;base64,{base64.b64encode(png).decode()}"


def _to_css_percent(fraction: float) -> str:
    return f"{round(100 * fraction, 2):g}%"
