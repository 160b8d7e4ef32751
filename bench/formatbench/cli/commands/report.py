"""`formatbench report`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from formatbench.api.call import begin_call
from formatbench.api.option import build_struct
from formatbench.api.shared_options import MaxSizeOption, NeedOption, PreferOption
from formatbench.cli.flags import add_flags
from formatbench.cli.shared_flags import Verbose
from formatbench.errors import InputError
from formatbench.process.configuration import pause_garbage_collector

if TYPE_CHECKING:
    from formatbench.results.schema import Goal, Result


def build_goal(need: NeedOption = None, prefer: PreferOption = None, max_size: MaxSizeOption = None) -> Any:
    """Return the `Goal` that `need`, `prefer` and `max_size` describe."""
    _, values = begin_call(build_goal, locals())
    from formatbench.results.schema import Goal

    return build_struct(Goal, values)


@add_flags(build_goal)
@pause_garbage_collector(skip_final_collection=True)
def report(
    files: Annotated[
        list[Path],
        typer.Argument(
            metavar="RESULT.json",
            help="A result file of `formatbench run` or `tune`, or several to set side by side.",
        ),
    ],
    output: Annotated[
        Path | None, typer.Option("-o", "--output", metavar="FOLDER", help="Default: as for `run`.")
    ] = None,
    no_images: Annotated[
        bool, typer.Option("--no-images", help="Omit the crops that an older `tune` saved in its result.")
    ] = False,
    verbose: Verbose = False,
    **goal_keywords: Any,
) -> None:
    """Redraw the report of a run, or set several runs side by side."""
    from formatbench.api import output_paths
    from formatbench.cli import console
    from formatbench.reports.render.terminal import render_result, render_sections
    from formatbench.reports.report_directory import write_report, write_side_by_side
    from formatbench.reports.side_by_side.matching import LETTERS, label_runs
    from formatbench.reports.side_by_side.report import iter_side_by_side_sections
    from formatbench.results.file import load_result

    if len(files) > len(LETTERS):
        raise InputError(
            f"{len(files)} result files are too many to set side by side. Give at most {len(LETTERS)}, "
            "or follow them over time with `formatbench history`."
        )
    goal = build_goal(**goal_keywords)
    results = [_apply_goal(load_result(file), goal) for file in files]
    for search in (result.search for result in results if result.search and no_images):
        search.crops = []
    report_directory = output or output_paths.derive_report_directory(_derive_report_path(files))
    output_paths.check_writable(report_directory, "-o")
    if len(results) == 1:
        console.print_renderables(render_result(results[0], verbose))
        page_path = write_report(results[0], report_directory)
    else:
        # Reports get shared, so include directories only if the file names are ambiguous.
        has_distinct_names = len({file.name for file in files}) == len(files)
        names = [file.name if has_distinct_names else str(file) for file in files]
        sides = label_runs(names, results)
        console.print_renderables(render_sections(iter_side_by_side_sections(sides)))
        page_path = write_side_by_side(sides, report_directory)
    typer.echo(f"\nReport: {page_path}")


def _apply_goal(result: Result, goal: Goal) -> Result:
    """Recompute the verdict of `result`. Fields of `goal` that are None keep the run's values."""
    from msgspec.structs import asdict, replace

    from formatbench.reports.wording.verdict import compute_verdicts

    overrides = {name: value for name, value in asdict(goal).items() if value is not None}
    if result.search and not overrides:
        return result
    if result.search:
        raise InputError(
            "The goal of a `tune` result cannot be changed, since it determined the finalists. "
            "Give --need, --prefer or --max-size to `formatbench tune`."
        )
    result.request = replace(result.request, goal=replace(result.request.goal, **overrides))
    result.verdict = compute_verdicts(result)
    return result


def _derive_report_path(files: list[Path]) -> Path:
    """Return `a.json` for one file, `a-vs-b.json` for two, and `a-vs-3-runs.json` for four."""
    first, *other_files = files
    if not other_files:
        return first
    suffix = other_files[0].stem if len(other_files) == 1 else f"{len(other_files)}-runs"
    return first.with_name(f"{first.stem}-vs-{suffix}.json")
