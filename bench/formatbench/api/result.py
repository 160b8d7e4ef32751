"""The return type of `run` and `tune`."""

import os
import shlex
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from msgspec.structs import replace

from formatbench.errors import InputError
from formatbench.reports.render import terminal
from formatbench.reports.tables.layout import Section
from formatbench.reports.wording.verdict import get_verdicts
from formatbench.results import schema
from formatbench.results.file import load_result
from formatbench.results.verdict import Verdict

if TYPE_CHECKING:
    import pandas as pd
    from rich.console import RenderableType


class Result:
    """The measurements of `run` or `tune`. `Result(path)` opens a saved result file.

    Its `repr` is the command's output. In a notebook it also plots throughput against size.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        file = Path(path).expanduser()
        self._set_record(load_result(file), file)

    def _set_record(self, record: schema.Result, path: Path | None, report: Path | None = None) -> None:
        self._record, self._path, self._report = record, path, report

    @property
    def path(self) -> Path | None:
        """The result file, which holds every trial. None after a dry run."""
        return self._path

    @property
    def report(self) -> Path | None:
        """The HTML page that this call wrote, if it wrote one."""
        return self._report and self._report / "report.html"

    @property
    def verdicts(self) -> list[Verdict]:
        """A verdict for each dataset."""
        # The file's `choice` is a label, which may be numbered, or lack an option that `convert` needs.
        verdicts = get_verdicts(self._record)
        return [replace(verdict, choice=verdict.format or verdict.choice) for verdict in verdicts]

    @property
    def verdict(self) -> Verdict:
        """The verdict, if there is one dataset.

        Its `choice` is the format of its `command`, for `convert`, or None if there is nothing to convert to.
        Its `loader` has the keywords for `Loader` that gave its `samples_per_second`, or is None if no loader
        was measured. A `transform` among those is only named: pass the function in its place.
        """
        if len(verdicts := self.verdicts) != 1:
            raise InputError(f"This result has {len(verdicts)} verdicts, not one. Use `verdicts`.")
        return verdicts[0]

    @property
    def failed(self) -> bool:
        """Whether a format crashed, hung or returned wrong data. The command then exits with 1."""
        return self._record.failed

    def to_pandas(self, table: Literal["reads", "stores", "trials", "workers"] = "reads") -> pd.DataFrame:
        """A table with the columns of the report's CSV file of that name.

        `reads` has a row for each way in which a store was read. It also has that store's size, write time
        and fidelity and, after `tune`, the name of its `plan`.
        """
        from formatbench.reports.render.csv_export import build_data_frame

        return build_data_frame(self._record, table)

    def __repr__(self) -> str:
        renderables = self._build_renderables(verbose=False, details_hint=self._format_details_hint())
        return terminal.render_plain_text(renderables).strip("\n")

    def _format_details_hint(self) -> str:
        """Return a sentence that says where the omitted details are, since Python has no `--verbose`."""
        if self.report:
            return f"The report has every table and note: {self.report}"
        return f"`formatbench report {shlex.quote(str(self.path))} --verbose` gives every table and note."

    def _build_renderables(
        self, verbose: bool, details_hint: str = terminal.VERBOSE_HINT
    ) -> Iterable[RenderableType]:
        return terminal.render_result(self._record, verbose, details_hint)

    def _repr_html_(self) -> str | None:
        from formatbench.reports.html.notebook import render_notebook_html

        return render_notebook_html(self._record, self._format_details_hint())


class DryRun(Result):
    """The cases that a run would measure."""

    def __init__(self, record: schema.Result, sections: list[Section]) -> None:
        self._set_record(record, None)
        self._sections = sections

    def _build_renderables(self, verbose: bool, details_hint: str = "") -> Iterable[RenderableType]:
        return terminal.render_sections(self._sections)

    def _repr_html_(self) -> None:
        return None


def wrap_result(record: schema.Result, path: Path, report: Path | None) -> Result:
    """Return a `Result` for `record`, without reading it from `path`."""
    result = Result.__new__(Result)
    result._set_record(record, path, report)
    return result
