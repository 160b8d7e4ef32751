"""`formatbench compare`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from formatbench.api.parsers import parse_percentage
from formatbench.cli.shared_flags import (
    AsJson,
    BenchmarkFile,
    JsonFile,
    MarkdownFile,
    Threshold,
    parse_threshold,
)

_DRIFT_HELP = "The standard deviation of identical code between runs. Default: measured, or 15%."


def compare(
    base: Annotated[Path, Argument(metavar="BASE.json", help="From run, loader or pytest-benchmark.")],
    head: Annotated[Path, Argument(metavar="HEAD.json", help="The later run.")],
    threshold: Threshold = None,
    drift: Annotated[str | None, Option(metavar="PERCENT", help=_DRIFT_HELP)] = None,
    as_json: AsJson = False,
    output: JsonFile = None,
    markdown: MarkdownFile = None,
    benchmark_json: BenchmarkFile = None,
) -> None:
    """Compare two saved runs.

    Exits with 0 for a pass, 1 for a regression, 3 if undecided and 4 if not comparable.
    """
    from formatbench.cli.outputs import OutputWriter
    from formatbench.regression.comparison import compare_runs
    from formatbench.reports.commands.comparison import build_comparison_sections
    from formatbench.results.benchmark_json import export_run
    from formatbench.results.loader_gate import EXIT_CODES
    from formatbench.results.saved import load_run

    threshold_fraction = parse_threshold(threshold)
    drift_fraction = None if drift is None else parse_percentage("--drift", drift)
    outputs = OutputWriter(as_json, output, markdown, benchmark_json)
    outputs.validate_paths([base, head])
    base_run, head_run = load_run(base), load_run(head)
    comparison = compare_runs(base_run, head_run, threshold_fraction, drift_fraction)
    outputs.write(build_comparison_sections(comparison), comparison, export_run(head_run))
    raise typer.Exit(EXIT_CODES[comparison.outcome])
