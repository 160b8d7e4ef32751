"""`formatbench inspect`."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

import formatbench
from formatbench.api.call import begin_call
from formatbench.api.option import EVERYDAY
from formatbench.api.source import build_source_options
from formatbench.cli.flags import add_flags
from formatbench.errors import InputError

if TYPE_CHECKING:
    from formatbench.sources.dataset import Dataset


@add_flags(formatbench.inspect)
def inspect(
    as_json: Annotated[
        bool, Option("--json", help="Print the summary as JSON.", rich_help_panel=EVERYDAY)
    ] = False,
    as_list: Annotated[
        bool, Option("--list", help="Print one line of JSON for each sample.", rich_help_panel=EVERYDAY)
    ] = False,
    record: Annotated[
        int | None,
        Option(
            min=0, metavar="N", help="Print one record of a TFRecord file, from 0.", rich_help_panel=EVERYDAY
        ),
    ] = None,
    **keywords: Any,
) -> None:
    """Summarize a source, with every repair and skipped item."""
    from formatbench.reports.commands.tfrecord_files import describe_record
    from formatbench.sources.open_source import open_dataset
    from formatbench.sources.tfrecord import NoImagesInRecordsError
    from formatbench.storage.urls import is_url, to_local_path, validate_url
    from formatbench.tfrecord.files import is_tfrecord

    _, values = begin_call(formatbench.inspect, keywords)
    source, preview = values["source"], values.get("preview")
    # Validate the URL first, so that no later message can include a password.
    source = to_local_path(source) or validate_url(source) if is_url(source) else source
    if as_json + as_list + (record is not None) > 1 or (preview and record is not None):
        raise InputError("--json, --list and --record each ask for another output. Give one of them.")
    options = build_source_options(values)
    if record is not None:
        if not is_tfrecord(source):
            raise InputError(f"--record needs one TFRecord file on this machine, and {source} is not one.")
        return _print_lines(describe_record(source, record))
    record_files = [Path(source)] if is_tfrecord(source) else []
    try:
        _print_dataset(source, open_dataset(source, options), as_json, as_list, preview)
    except InputError as error:
        # Describe the records even if they form no dataset, so that the user can find the flag to pass.
        record_files = error.files if isinstance(error, NoImagesInRecordsError) else record_files
        if as_list or preview or not record_files:
            raise
        is_fatal = not isinstance(error, NoImagesInRecordsError) or options.image_key
        if not (is_fatal and as_json):
            _print_records(record_files, str(error), as_json)
        if is_fatal:
            raise
        _print_lines([] if as_json else [f"Note: {error}"], to_stderr=True)
    return None


def _print_dataset(source: str, dataset: Dataset, as_json: bool, as_list: bool, preview: Path | None) -> None:
    from formatbench.api.inspection import Inspection
    from formatbench.reports.commands.inspection import format_source_notes

    def print_rows(rows: Iterable[dict[str, Any]]) -> None:
        typer.echo("\n".join(map(json.dumps, rows)))

    inspection = Inspection(source, dataset, preview, print_rows if as_list else None)
    if as_list:
        _print_lines(format_source_notes(dataset.info), to_stderr=True)
    elif as_json:
        typer.echo(json.dumps(inspection.summary, indent=2))
    else:
        typer.echo(repr(inspection))
    if preview:
        _print_lines([f"Wrote {preview}"], to_stderr=True)


def _print_records(files: list[Path], reason: str, as_json: bool) -> None:
    from formatbench.reports.commands.inspection import summarize_imageless_files
    from formatbench.reports.commands.tfrecord_files import describe_records, summarize_as_json

    if as_json:
        summary = summarize_imageless_files({str(file): summarize_as_json(file) for file in files}, reason)
        typer.echo(json.dumps(summary, indent=2))
    else:
        _print_lines([line for file in files for line in ("", *describe_records(file))][1:])


def _print_lines(lines: Iterable[str], to_stderr: bool = False) -> None:
    from formatbench.reports.wording.text import to_printable

    for line in lines:
        typer.echo(to_printable(line), err=to_stderr)
