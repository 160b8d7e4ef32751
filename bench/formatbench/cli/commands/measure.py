"""`formatbench run` and `formatbench tune`."""

from collections.abc import Callable
from typing import Any

import typer

import formatbench
from formatbench.cli.flags import add_flags
from formatbench.cli.shared_flags import Verbose


@add_flags(formatbench.run)
def run(verbose: Verbose = False, **keywords: Any) -> None:
    """Measure the size and speed of formats, and say which to use."""
    _print_result(formatbench.run, keywords, verbose)


@add_flags(formatbench.tune)
def tune(verbose: Verbose = False, **keywords: Any) -> None:
    """Find the best size, codec and format to store a dataset in."""
    _print_result(formatbench.tune, keywords, verbose)


def _print_result(
    function: Callable[..., formatbench.Result], keywords: dict[str, Any], verbose: bool
) -> None:
    """Call `function` with `keywords`, print its result, and exit with 1 if a case failed."""
    from formatbench.cli.console import print_results_on_save

    with print_results_on_save(verbose):
        result = function(**keywords)
    raise typer.Exit(int(result.failed))
