"""Write the output of `loader`, `compare` and `history` to the terminal, JSON and Markdown."""

import json
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec

from formatbench.api import output_paths
from formatbench.cli import console
from formatbench.errors import InputError
from formatbench.reports.render.markdown import render_markdown_sections
from formatbench.reports.render.terminal import render_sections
from formatbench.reports.tables.layout import Section
from formatbench.storage.sync import write_atomically


@dataclass(frozen=True)
class OutputWriter:
    as_json: bool
    json_file: Path | None
    markdown_file: Path | None
    benchmark_file: Path | None = None

    def validate_paths(self, input_paths: Sequence[Path] = ()) -> None:
        """Raise `InputError` if an output file is not writable, is named twice, or is in `input_paths`."""
        used_paths = {path.resolve() for path in input_paths}
        flags = {
            "-o": self.json_file,
            "--markdown": self.markdown_file,
            "--benchmark-json": self.benchmark_file,
        }
        for flag, path in flags.items():
            if path is None:
                continue
            if path.is_dir() or path.resolve() in used_paths:
                problem = "is a directory" if path.is_dir() else "is already one of this command's files"
                raise InputError(f"{path} {problem}. Name another file with {flag}.")
            if not path.exists():
                output_paths.check_writable(path.parent, flag)
            elif not os.access(path, os.W_OK):
                raise InputError(f"{path} cannot be written to. Name another file with {flag}.")
            used_paths.add(path.resolve())

    def write(self, sections: list[Section], content: object, benchmarks: object = None) -> None:
        if self.as_json:
            sys.stdout.write(_encode_json(content))
        else:
            console.print_renderables(render_sections(sections))
        for path, value in ((self.json_file, content), (self.benchmark_file, benchmarks)):
            if path:
                path.parent.mkdir(parents=True, exist_ok=True)
                # A pipe or a device is written to, never replaced.
                write = Path.write_bytes if path.exists() and not path.is_file() else write_atomically
                write(path, _encode_json(value).encode())
        if self.markdown_file:
            self.markdown_file.parent.mkdir(parents=True, exist_ok=True)
            with self.markdown_file.open("a", encoding="utf-8") as file:
                file.write("\n\n".join(render_markdown_sections(sections)) + "\n\n")


def _encode_json(content: object) -> str:
    return json.dumps(msgspec.to_builtins(content), indent=1) + "\n"
