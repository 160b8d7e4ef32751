"""Printing tables and results to standard output."""

import shlex
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

from rich.console import Console, RenderableType

from formatbench.process.configuration import pause_garbage_collector
from formatbench.reports.render.terminal import WIDTH

if TYPE_CHECKING:
    from formatbench.api.result import Result


def print_renderables(renderables: Iterable[RenderableType]) -> None:
    """Print `renderables` at `WIDTH` columns. A narrower terminal wraps lines, so no number is truncated."""
    console = Console(width=WIDTH, highlight=False)
    with console.capture() as capture:
        for renderable in renderables:
            console.print(renderable)
    text = "".join(line.rstrip() + "\n" for line in capture.get().splitlines())
    sys.stdout.write(text.encode(console.encoding, "replace").decode(console.encoding))
    sys.stdout.flush()


@contextmanager
def print_results_on_save(verbose: bool) -> Iterator[None]:
    """Within the block, print the result of `run` or `tune` once it is saved, and then its report's path."""
    from formatbench.api.call import Call, cli_call
    from formatbench.storage.urls import redact_secrets

    with ExitStack() as stack:

        def print_result(result: Result) -> None:
            print_renderables(result._build_renderables(verbose))
            if result.path:
                print(f"\nResult: {result.path}", flush=True)
            if result.report:
                stack.enter_context(pause_garbage_collector(skip_final_collection=True))
                stack.push(lambda error_type, *_: None if error_type else print(f"Report: {result.report}"))

        command = redact_secrets(shlex.join(["formatbench", *sys.argv[1:]]))
        stack.callback(cli_call.reset, cli_call.set(Call(command, print_result)))
        yield
