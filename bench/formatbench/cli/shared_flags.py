"""Flags that several commands share, and that are not keywords of a function in `api`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from formatbench.api.parsers import parse_percentage
from formatbench.api.shared_options import OUTPUT

Verbose = Annotated[
    bool, Option("-v", "--verbose", help="Print every table and note.", rich_help_panel=OUTPUT)
]
Threshold = Annotated[
    str | None, Option(metavar="PERCENT", help="The extra time that counts as a regression. Default: 10%.")
]
AsJson = Annotated[bool, Option("--json", help="Print JSON instead of tables.")]
JsonFile = Annotated[Path | None, Option("-o", "--output", metavar="FILE", help="Also write the JSON here.")]
MarkdownFile = Annotated[
    Path | None, Option(metavar="FILE", help="Append the tables as Markdown, as to $GITHUB_STEP_SUMMARY.")
]
BenchmarkFile = Annotated[
    Path | None, Option(metavar="FILE", help="Write the head's trials in pytest-benchmark's shape.")
]


def parse_threshold(text: str | None) -> float:
    return parse_percentage("--threshold", "10%" if text is None else text)
