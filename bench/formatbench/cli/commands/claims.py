"""`formatbench claims`."""

import shlex
import sys
import time
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from formatbench.errors import InputError


def claims(
    only: Annotated[
        list[str] | None,
        Option(metavar="WHICH", help="size, speed, or numbers such as 3,12. Default: all 14."),
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON instead of tables.")] = False,
    rounds: Annotated[
        int | None, Option(min=1, metavar="N", help="Default: 6, the minimum to decide a speed claim.")
    ] = None,
    quick: Annotated[bool, Option("--quick", help="Preliminary timings, which decide nothing.")] = False,
    place: Annotated[
        str | None,
        Option("--dir", metavar="SCRATCH", help="On the disk to measure. Default: the working directory."),
    ] = None,
    report: Annotated[
        Path | None, Option(metavar="FOLDER", help="Default: a new directory in reports/.")
    ] = None,
    no_report: Annotated[bool, Option("--no-report", help="Only print.")] = False,
    results: Annotated[
        Path | None, Option(metavar="FOLDER", help="Keep the result file of each timed run here.")
    ] = None,
) -> None:
    """Test well-known claims about TFRecord and its alternatives."""
    from formatbench.api import output_paths
    from formatbench.api.progress import open_progress_bar
    from formatbench.claims.suite import run_claims, select_claims
    from formatbench.cli import console
    from formatbench.reports.commands.claims import (
        build_claims_sections,
        format_claims_json,
        write_claims_report,
    )
    from formatbench.reports.render.terminal import render_sections
    from formatbench.results.file import encode_result
    from formatbench.storage.scratch import create_scratch_directory
    from formatbench.storage.sync import write_atomically
    from formatbench.storage.urls import to_local_path

    if report and no_report:
        raise InputError("--report and --no-report contradict each other. Give one of them.")
    if quick and rounds:
        raise InputError("--quick times one round of small datasets. Leave out --quick or --rounds.")
    if (path := to_local_path(place or ".")) is None:
        raise InputError("--dir is a URL, but claims are tested on a disk. Give a local directory.")
    scratch_parent = Path(path)
    selected_claims, command = select_claims(only or []), shlex.join(["formatbench", *sys.argv[1:]])
    report = None if no_report else report or Path("reports", time.strftime("run-%Y%m%d-%H%M%S-claims"))
    for directory, flag in ((scratch_parent, "--dir"), (report, "--report"), (results, "--results")):
        if directory:
            output_paths.check_writable(directory, flag)
    with create_scratch_directory(scratch_parent) as directory, open_progress_bar() as progress:
        suite = run_claims(selected_claims, directory, command, progress, rounds, quick)
    if results:
        results.mkdir(parents=True, exist_ok=True)
        for name, result in suite.results.items():
            write_atomically(results / f"claims-{name}.json", encode_result(result))
    if as_json:
        typer.echo(format_claims_json(suite.findings).encode(), nl=False)
    else:
        console.print_renderables(render_sections(build_claims_sections(suite.findings, suite.results)))
    if report:
        page_path = write_claims_report(suite.findings, suite.results, command, report)
        typer.echo(f"\nReport: {page_path}", err=as_json)
    raise typer.Exit(int(any(finding.failed for finding in suite.findings)))
