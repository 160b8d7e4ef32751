"""Resolve and validate the paths of a run's scratch directory, result file and report."""

import itertools
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from formatbench.errors import FormatbenchError, InputError
from formatbench.results.file import load_result
from formatbench.storage.faults import find_disk_full_message
from formatbench.storage.lockfile import try_lock
from formatbench.storage.urls import is_under_prefix, to_local_path, validate_url
from formatbench.stores.manifest import MANIFEST_NAME


@dataclass(frozen=True)
class OutputPaths:
    scratch: str | None
    """A directory or a URL."""
    output: Path | None
    report: Path | None
    no_report: bool
    scheduler: str | None = None

    def get_report_directory(self, output: Path) -> Path | None:
        return None if self.no_report else self.report or derive_report_directory(output)


def build_output_paths(
    scratch: str | os.PathLike[str] | None,
    output: str | os.PathLike[str] | None,
    report: str | os.PathLike[str] | None,
    no_report: bool,
    scheduler: str | None = None,
) -> OutputPaths:
    if report and no_report:
        raise InputError("--report and --no-report contradict each other. Give one of them.")
    output, report = (None if path is None else Path(path).expanduser() for path in (output, report))
    scratch = None if scratch is None else os.path.expanduser(scratch)
    return OutputPaths(scratch, output, report, no_report, scheduler)


def find_base_directory(sources: Sequence[Path]) -> Path:
    """Return the working directory, or its nearest ancestor that is outside all `sources`."""
    cwd = Path.cwd().resolve()
    base = next((path for path in (cwd, *cwd.parents) if not _find_containing_source(path, sources)), cwd)
    return Path(os.path.relpath(base))


def check_outside_sources(path: Path, flag: str, sources: Sequence[Path]) -> None:
    if source := _find_containing_source(path, sources):
        raise InputError(f"{path} is inside the source {source}, which is never written to. Change {flag}.")


def check_output_paths(scratch: Path, output: Path, report: Path | None, sources: Sequence[Path]) -> None:
    for directory, flag in ((scratch, "--dir"), (output.parent, "-o"), (report, "--report")):
        if directory:
            check_outside_sources(directory, flag, sources)
            check_writable(directory, flag)


def find_existing_ancestor(directory: Path) -> Path:
    return next(path for path in (directory, *directory.absolute().parents) if path.exists())


def check_writable(directory: Path, flag: str) -> None:
    """Raise `InputError`, naming `flag`, if `directory` cannot be created or written to."""
    ancestor = find_existing_ancestor(directory)
    if not ancestor.is_dir() or not os.access(ancestor, os.W_OK | os.X_OK):
        problem = "is not writable" if ancestor.is_dir() else "is not a directory"
        raise InputError(f"{ancestor} {problem}. Choose another path with {flag}.")


def check_url_outside_sources(url: str, sources: Sequence[str]) -> None:
    """Raise `InputError` if `url`, a remote --dir, is inside one of the remote `sources`."""
    for source in (source for source in sources if to_local_path(source) is None):
        prefix = validate_url(source).removesuffix(f"/{MANIFEST_NAME}")
        if is_under_prefix(url, prefix.partition("*")[0].rpartition("/")[0] if "*" in prefix else prefix):
            raise InputError(f"{url} is inside the source {source}, which is never written to. Change --dir.")


@contextmanager
def translate_disk_full_error(directory: Path, remedy: str) -> Iterator[None]:
    """Convert a disk-full `OSError` that has no file name into an `InputError` that names `directory`."""
    try:
        yield
    except Exception as error:
        cause = find_disk_full_message(error)
        if not cause or isinstance(error, FormatbenchError) or getattr(error, "filename", None):
            raise
        raise InputError(f"{directory.absolute()} is full ({cause}). Free some space, or {remedy}.") from None


def iter_result_paths(base: Path, command: str = "run") -> Iterator[Path]:
    stem = time.strftime(f"{command}-%Y%m%d-%H%M%S")
    names = itertools.chain([stem], (f"{stem}-{index}" for index in itertools.count(2)))
    return (base / "results" / f"{name}.json" for name in names)


@contextmanager
def lock_new_result_path(base: Path, command: str = "run") -> Iterator[Path]:
    """Lock and yield an unused result path, distinct even from that of a run started in the same second."""
    (base / "results").mkdir(exist_ok=True)
    for path in iter_result_paths(base, command):
        with try_lock(path) as is_acquired:
            if is_acquired and not path.exists():
                yield path
                return


@contextmanager
def lock_result_path(path: Path) -> Iterator[Path]:
    path.parent.mkdir(parents=True, exist_ok=True)
    with try_lock(path) as is_acquired:
        if not is_acquired:
            raise InputError(f"{path} is being written by another run. Wait for that, or change -o.")
        yield path


def check_replaceable(path: Path) -> None:
    """Raise `InputError` unless `path` is absent, empty, or a result that is finished or has no datasets."""
    if not path.exists() or (path.is_file() and not path.stat().st_size):
        return
    try:
        previous = load_result(path)
    except InputError:
        raise InputError(f"{path} exists and is not a result file, so it is left alone. Change -o.") from None
    if previous.datasets and not previous.finished:
        raise InputError(f"{path} holds an interrupted run. Add --resume to finish it, or delete it.")


def find_interrupted_result(base: Path, command: str = "run") -> Path:
    skip_note = ""
    for path in sorted((base / "results").glob(f"{command}-*.json"), reverse=True):
        try:
            result = load_result(path)
        except InputError as error:
            skip_note = skip_note or f" One file was skipped: {error}"
            continue
        if not (result.finished and result.verdict):
            with try_lock(path) as is_acquired:
                if is_acquired:
                    return path
    raise InputError(
        f"There is no interrupted run in {base / 'results'}. Name its result file with -o. "
        f"To draw the report of a finished one, use `formatbench report`.{skip_note}"
    )


def derive_report_directory(result_path: Path) -> Path:
    """Return `reports/NAME` for `results/NAME.json`, and a sibling `NAME-report` for any other path."""
    if result_path.parent.name == "results":
        return result_path.parent.with_name("reports") / result_path.stem
    return result_path.with_name(f"{result_path.stem}-report")


def _find_containing_source(path: Path, sources: Sequence[Path]) -> Path | None:
    return next((source for source in sources if path.resolve().is_relative_to(source.resolve())), None)
