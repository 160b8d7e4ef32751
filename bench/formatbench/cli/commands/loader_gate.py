"""`formatbench loader`."""

import json
import os
import re
import shutil
import sys
import time
from contextlib import ExitStack
from dataclasses import replace
from typing import Annotated, Any

import typer
from typer import Option

from formatbench.api.parsers import parse_seconds
from formatbench.cli.shared_flags import (
    AsJson,
    BenchmarkFile,
    JsonFile,
    MarkdownFile,
    Threshold,
    parse_threshold,
)
from formatbench.errors import InputError

_TARGET_HELP = "module:factory or file.py:factory, a function that returns an iterable of batches."
_COUNT_HELP = "The samples in a batch: a number, a field such as batch.image or batch.0, or module:function."
_RepeatedText = list[str] | None


def _declare_seconds(help: str) -> Any:
    return Option(min=0.001, max=1_000_000, metavar="SECONDS", help=help)


def loader(
    target: Annotated[str, typer.Argument(metavar="TARGET", help=_TARGET_HELP)],
    arg: Annotated[
        _RepeatedText, Option(metavar="KEY=VALUE", help="For the factory. JSON, or else text.")
    ] = None,
    count: Annotated[str | None, Option(metavar="HOW", help=_COUNT_HELP)] = None,
    base: Annotated[str | None, Option(metavar="TARGET", help="Gate against another loader.")] = None,
    base_rev: Annotated[str | None, Option(metavar="REV", help="Gate against a git revision.")] = None,
    base_python: Annotated[
        str | None, Option(metavar="PYTHON", help="Gate against another environment.")
    ] = None,
    base_arg: Annotated[
        _RepeatedText, Option(metavar="KEY=VALUE", help="Gate against another --arg value.")
    ] = None,
    threshold: Threshold = None,
    budget: Annotated[
        str | None, Option(metavar="TIME", help="A gate starts no pair that would end later. Default: 10m.")
    ] = None,
    min_pairs: Annotated[
        int | None, Option(min=6, metavar="N", help="A gate passes on no fewer pairs. Default: 72.")
    ] = None,
    seconds: Annotated[
        float | None, _declare_seconds("How long a process reads. Default: 2, in a gate 0.3.")
    ] = None,
    count_seconds: Annotated[
        float | None, _declare_seconds("How long a gate waits to see each epoch end. Default: 5.")
    ] = None,
    no_turns: Annotated[
        bool, Option("--no-turns", help="Let each process of a pair read without a pause.")
    ] = False,
    rounds: Annotated[
        int | None, Option(min=1, metavar="N", help="Processes, without a base. Default: 1.")
    ] = None,
    timeout: Annotated[
        float, _declare_seconds("The limit on start-up, and on reading beyond --seconds.")
    ] = 120,
    as_json: AsJson = False,
    output: JsonFile = None,
    markdown: MarkdownFile = None,
    benchmark_json: BenchmarkFile = None,
) -> None:
    """Measure your own loader, or gate it against a base.

    A gate exits with 0 for a pass, 1 for a regression, 3 if undecided and 4 if not comparable.
    """
    from formatbench.benchmark.machine import get_git_commit
    from formatbench.cli.outputs import OutputWriter
    from formatbench.regression.gate.loader_process import LoaderSpec
    from formatbench.regression.gate.paired import GateSettings, run_gate
    from formatbench.regression.gate.revision import checkout_revision
    from formatbench.regression.gate.single import measure_loader
    from formatbench.reports.commands.loader_gate import build_loader_sections
    from formatbench.results.benchmark_json import export_run
    from formatbench.results.loader_gate import EXIT_CODES
    from formatbench.results.runs import from_loader

    threshold_fraction = parse_threshold(threshold)
    outputs = OutputWriter(as_json, output, markdown, benchmark_json)
    max_seconds = GateSettings.budget_seconds if budget is None else parse_seconds("--budget", budget, "2m")
    outputs.validate_paths()
    target, arguments = _parse_target("TARGET", target), _parse_arguments("--arg", arg)
    head = LoaderSpec(target, arguments, _parse_count(count), commit=get_git_commit())
    if base is None and base_rev is None and base_python is None and not base_arg:
        # Otherwise a CI job that lacks its base flag would always pass, while appearing to be a gate.
        if threshold or budget or min_pairs or count_seconds or no_turns:
            raise InputError(
                "--threshold, --budget, --min-pairs, --count-seconds and --no-turns are for a gate, and "
                "no base is named. Add --base-rev, --base, --base-arg or --base-python, or leave them out."
            )
        result = measure_loader(head, seconds or 2, rounds or 1, timeout)
    elif rounds:
        raise InputError("A gate chooses its own number of pairs. Drop --rounds, and set --budget.")
    else:
        base_loader = replace(
            head,
            target=head.target if base is None else _parse_target("--base", base),
            arguments={**head.arguments, **_parse_arguments("--base-arg", base_arg)},
            python=head.python if base_python is None else _find_interpreter(base_python),
        )
        settings = GateSettings(
            threshold=threshold_fraction,
            budget_seconds=max_seconds,
            min_pairs=min_pairs or GateSettings.min_pairs,
            seconds=seconds or GateSettings.seconds,
            count_seconds=count_seconds or GateSettings.count_seconds,
            timeout_seconds=timeout,
            take_turns=not no_turns,
        )
        start_seconds = time.monotonic()

        def print_progress(pair_count: int) -> None:
            if sys.stderr.isatty() or pair_count % 5 == 0:
                elapsed = time.monotonic() - start_seconds
                line = f"Pair {pair_count + 1}, after {elapsed:.0f} of at most {max_seconds:g} s"
                print(line, end="\r" if sys.stderr.isatty() else "\n", file=sys.stderr, flush=True)

        with ExitStack() as stack:
            if base_rev is not None:
                base_loader = stack.enter_context(checkout_revision(base_loader, base_rev))
            result = run_gate(base_loader, head, settings, print_progress)
    outputs.write(build_loader_sections(result), result, export_run(from_loader(result)))
    raise typer.Exit(EXIT_CODES[result.decision.outcome] if result.decision else 0)


def _parse_target(flag: str, text: str) -> str:
    module_or_path, _, name = text.rpartition(":")
    is_valid_module = module_or_path.endswith(".py") or re.fullmatch(r"[\w-]+(\.[\w-]+)*", module_or_path)
    if not is_valid_module or not all(part.isidentifier() for part in name.split(".")):
        raise InputError(f"{flag} is '{text}'. Write module:function or file.py:function.")
    return text


def _parse_count(text: str | None) -> str | None:
    if text is None or re.fullmatch(r"[1-9][0-9]{0,11}|batch(\.[^.:]+)*", text):
        return text
    if ":" in text:
        return _parse_target("--count", text)
    raise InputError(f"--count is '{text}'. Write a number, batch, batch.FIELD or module:function.")


def _parse_arguments(flag: str, items: _RepeatedText) -> dict[str, Any]:
    arguments: dict[str, Any] = {}
    for text in items or ():
        key, separator, value = text.partition("=")
        if not separator or not key.isidentifier() or key in arguments:
            raise InputError(f"{flag} is '{text}'. Write key=value, and each key once.")
        try:
            # The string "False" is truthy, so accept Python's literals as well as JSON's.
            value = {"True": "true", "False": "false", "None": "null"}.get(value, value)
            arguments[key] = json.loads(value, parse_constant=str)
        except ValueError, RecursionError:
            arguments[key] = value
    return arguments


def _find_interpreter(text: str) -> str:
    executable = shutil.which(os.path.join(text, "bin", "python") if os.path.isdir(text) else text)
    if not executable:
        raise InputError(f"--base-python {text} is not a program. Give an environment, or its bin/python.")
    # Do not resolve symlinks: the link's path selects the virtual environment.
    return os.path.abspath(executable)
