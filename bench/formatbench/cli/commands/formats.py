"""`formatbench formats`."""

from dataclasses import astuple
from typing import Annotated

import typer

from formatbench.errors import InputError, UnsupportedError, VerificationError


def formats(
    check: Annotated[
        str | None, typer.Option(metavar="FORMAT", help="Run the conformance suite on one format.")
    ] = None,
    dir: Annotated[
        str | None, typer.Option(metavar="SCRATCH", help="Where --check writes: a directory or a URL.")
    ] = None,
) -> None:
    """List the formats and their capabilities, or check one."""
    from formatbench.cli.console import print_renderables
    from formatbench.reports.commands.formats import build_catalog_sections, build_conformance_sections
    from formatbench.reports.format_catalog import list_format_entries
    from formatbench.reports.render.terminal import render_sections
    from formatbench.testing import check_format

    if check is None:
        if dir is not None:
            raise InputError("--dir says where --check writes. Add --check FORMAT, or leave it out.")
        print_renderables(render_sections(build_catalog_sections(list_format_entries())))
        return
    outcomes = check_format(check, dir)
    if all(outcome.status == "skipped" for outcome in outcomes):
        raise UnsupportedError(f"{check} cannot be checked: {outcomes[0].detail}")
    print_renderables(render_sections(build_conformance_sections(check, map(astuple, outcomes))))
    if failure_count := sum(outcome.status == "failed" for outcome in outcomes):
        raise VerificationError(f"{check} fails {failure_count} of {len(outcomes)} checks.")
