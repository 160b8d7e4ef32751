"""`formatbench convert`."""

from pathlib import Path
from typing import Any

import typer

import formatbench
from formatbench.cli.flags import add_flags
from formatbench.storage.urls import to_local_path


@add_flags(formatbench.convert)
def convert(**keywords: Any) -> None:
    """Write a dataset as a verified store, ready for training."""
    from formatbench.reports.commands.inspection import describe_store
    from formatbench.reports.wording.text import to_printable

    store, path = formatbench.convert(**keywords)._store, to_local_path(keywords["folder"])
    for line in describe_store(store, store.location.url if path is None else Path(path)):
        typer.echo(to_printable(line))
