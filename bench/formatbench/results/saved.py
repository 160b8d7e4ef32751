"""Load a run saved by `formatbench run`, `formatbench loader` or pytest-benchmark."""

from pathlib import Path

import msgspec

from formatbench.errors import InputError
from formatbench.results.benchmark_json import import_run
from formatbench.results.file import load_result, read_json
from formatbench.results.loader_gate import LOADER_SCHEMA_VERSION, LoaderResult
from formatbench.results.runs import SavedRun, from_loader, from_result

_PRODUCERS = "`formatbench run`, `formatbench loader -o` or pytest's --benchmark-json"


def load_run(path: Path) -> SavedRun:
    if not path.is_file():
        raise InputError(f"{path} is not a file. Give a JSON file from {_PRODUCERS}.")
    try:
        content = read_json(path)
        if not isinstance(content, dict) or not content.keys() & {"benchmarks", "schema"}:
            raise ValueError("it has neither `schema` nor `benchmarks`")
        if "benchmarks" in content:
            return import_run(content)
        if content.get("kind") == "loader":
            if (version := content["schema"]) != LOADER_SCHEMA_VERSION:
                raise InputError(
                    f"{path} has schema {version}, newer than this formatbench reads. Upgrade it."
                )
            return from_loader(msgspec.convert(content, LoaderResult))
        return from_result(load_result(path))
    except InputError:
        raise
    except (ValueError, msgspec.ValidationError, RecursionError) as error:
        raise InputError(
            f"{path} is not a valid saved run ({error}). Give a file from {_PRODUCERS}."
        ) from None


def load_runs(directory: Path) -> tuple[dict[str, SavedRun], list[str]]:
    """Return the runs under `directory` by relative path, oldest first, and other JSON files' errors."""
    if not directory.is_dir():
        raise InputError(f"{directory} is not a directory. Give one that holds JSON files from {_PRODUCERS}.")
    runs, load_errors = {}, []
    for path in sorted(directory.rglob("*.json")):
        try:
            runs[str(path.relative_to(directory))] = load_run(path)
        except InputError as error:
            load_errors.append(str(error))
    if not runs:
        raise InputError(f"{directory} holds no saved run. Put files from {_PRODUCERS} in it.")
    return dict(sorted(runs.items(), key=lambda item: item[1].started)), load_errors
