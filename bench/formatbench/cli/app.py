"""The `formatbench` command: its subcommands, and the conversion of errors to exit codes."""

import sys
from typing import Annotated

import typer

from formatbench.cli.commands.claims import claims
from formatbench.cli.commands.compare import compare
from formatbench.cli.commands.convert import convert
from formatbench.cli.commands.explain import explain
from formatbench.cli.commands.formats import formats
from formatbench.cli.commands.history import history
from formatbench.cli.commands.inspect import inspect
from formatbench.cli.commands.loader_gate import loader
from formatbench.cli.commands.measure import run, tune
from formatbench.cli.commands.report import report
from formatbench.cli.commands.verify import verify
from formatbench.cli.help import GroupedHelp
from formatbench.errors import FormatbenchError, VerificationError
from formatbench.process.configuration import configure_process
from formatbench.process.signals import handle_signals

EXIT_FAILURE = 1
EXIT_BAD_INPUT = 2

# Plain help keeps Rich, and its import time, out of `--help`.
app = typer.Typer(
    no_args_is_help=True, rich_markup_mode=None, pretty_exceptions_enable=False, add_completion=False
)
app.command(cls=GroupedHelp)(inspect)
app.command(cls=GroupedHelp)(tune)
app.command(cls=GroupedHelp)(convert)
app.command(cls=GroupedHelp)(run)
app.command()(report)
app.command()(loader)
app.command()(compare)
app.command()(history)
app.command()(formats)
app.command()(verify)
app.command()(explain)
app.command()(claims)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib import metadata

        typer.echo(f"formatbench {metadata.version('formatbench')}")
        raise typer.Exit


@app.callback()
def _handle_root_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Benchmark storage formats to find the best one for an image dataset.

    Start with `formatbench tune my-data`, which prints the `convert` command to run next.
    """


def main() -> None:
    configure_process()
    try:
        with handle_signals():
            app(prog_name="formatbench")
    except FormatbenchError as error:
        _exit_with_error(str(error), EXIT_FAILURE if isinstance(error, VerificationError) else EXIT_BAD_INPUT)
    except OSError as error:
        message = f"{error.filename}: {error.strerror}." if error.filename else str(error)
        _exit_with_error(message, EXIT_BAD_INPUT)


def _exit_with_error(message: str, exit_code: int) -> None:
    from formatbench.reports.wording.text import to_printable

    typer.echo("Error: " + "\n".join(map(to_printable, message.split("\n"))), err=True)
    sys.exit(exit_code)
