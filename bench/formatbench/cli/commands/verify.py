"""`formatbench verify`."""

import sys
from typing import Annotated

import typer

_EXIT_CODES = {"sound": 0, "damaged": 1, "undecided": 3}


def verify(
    store: Annotated[str, typer.Argument(metavar="STORE", help="A store's directory or URL.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of text.")] = False,
) -> None:
    """Verify a store against its checksums, and list what is corrupt.

    Exits with 0 if it is intact, 1 if it is corrupt, and 3 if undecided.
    """
    import msgspec

    from formatbench.api.progress import open_progress_bar
    from formatbench.reports.commands.verify import describe_integrity
    from formatbench.reports.wording.text import to_printable
    from formatbench.stores.integrity_check import check_store_integrity

    with open_progress_bar() as progress:
        report = check_store_integrity(store, progress if sys.stderr.isatty() else lambda *_: None)
    if as_json:
        typer.echo(msgspec.json.format(msgspec.json.encode(report)))
    else:
        typer.echo("\n".join(map(to_printable, describe_integrity(report))))
    raise typer.Exit(_EXIT_CODES[report.outcome])
