"""`formatbench explain`."""

import json
import sys
from typing import Annotated

import typer


def explain(
    paths: Annotated[
        list[str],
        typer.Argument(
            metavar="PATH", help="A store, or TFRecord files, directories or globs. Each may be a URL."
        ),
    ],
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of tables.")] = False,
) -> None:
    """Break down the size of a store or of TFRecord files.

    For TFRecord, also list the changes that would reduce it.
    """
    from formatbench.api.progress import open_progress_bar
    from formatbench.cli import console
    from formatbench.explain.size_explanation import explain_size
    from formatbench.reports.commands.explanation import build_explanation_sections, explanation_to_json
    from formatbench.reports.render.terminal import render_sections

    with open_progress_bar() as progress:
        explanation = explain_size(paths, progress if sys.stderr.isatty() else lambda *_: None)
    if as_json:
        typer.echo(json.dumps(explanation_to_json(explanation), indent=2))
    else:
        console.print_renderables(render_sections(build_explanation_sections(explanation)))
