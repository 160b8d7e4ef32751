"""`formatbench history`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from formatbench.cli.shared_flags import AsJson, MarkdownFile, parse_threshold


def history(
    folder: Annotated[
        Path, Argument(metavar="FOLDER", help="JSON files from run, loader or pytest-benchmark.")
    ],
    threshold: Annotated[
        str | None, Option(metavar="PERCENT", help="The smallest change of time to mark. Default: 10%.")
    ] = None,
    output: Annotated[
        Path | None,
        Option("-o", "--output", metavar="FOLDER", help="For the plots. Default: FOLDER/history."),
    ] = None,
    as_json: AsJson = False,
    markdown: MarkdownFile = None,
) -> None:
    """Plot each case over saved runs, and mark its lasting changes."""
    from formatbench.api import output_paths
    from formatbench.cli.outputs import OutputWriter
    from formatbench.regression.history import build_history
    from formatbench.reports.commands.history import build_history_sections, write_history
    from formatbench.results.saved import load_runs

    threshold_fraction, plot_directory = parse_threshold(threshold), output or folder / "history"
    runs, load_errors = load_runs(folder)
    outputs = OutputWriter(as_json, None, markdown)
    outputs.validate_paths([folder / file for file in runs])
    output_paths.check_writable(plot_directory, "-o")
    run_history = build_history(runs, threshold_fraction, load_errors)
    outputs.write(build_history_sections(run_history), run_history)
    typer.echo(f"\nPlots: {write_history(run_history, plot_directory)}", err=as_json)
