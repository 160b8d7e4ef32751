"""Execute `run` or `tune`: resolve the paths, measure or resume, and save the result and the report."""

import math
import shlex
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from msgspec import structs
from msgspec.structs import asdict, replace

from formatbench.analysis.statistics.estimates import MIN_ROUNDS
from formatbench.analysis.verdict.candidates import get_host_memory_bytes
from formatbench.api import output_paths
from formatbench.api import result as public
from formatbench.api.call import Call
from formatbench.api.option import build_struct
from formatbench.api.output_paths import OutputPaths
from formatbench.api.progress import open_progress_bar, print_messages
from formatbench.api.source import build_source_options
from formatbench.benchmark.cluster.hosts import connect_cluster
from formatbench.benchmark.plan import parse_format_choices
from formatbench.benchmark.resume import CannotResumeError
from formatbench.benchmark.run import Run
from formatbench.benchmark.sources import open_sources, options_to_json
from formatbench.errors import FormatbenchError, InputError
from formatbench.images.fit import Geometry
from formatbench.reports.commands.dry_run import build_dry_run_section
from formatbench.reports.tables.layout import Section
from formatbench.reports.wording import text
from formatbench.reports.wording.verdict import compute_verdicts
from formatbench.results.file import encode_result, load_result
from formatbench.results.schema import Goal, LoaderSettings, ReadRecord, Request, Result
from formatbench.results.search import SearchRequest
from formatbench.storage.factory import create_location
from formatbench.storage.scratch import create_remote_scratch, create_scratch_directory
from formatbench.storage.sync import write_atomically
from formatbench.storage.urls import redact_secrets, to_local_path
from formatbench.tuning.tune import Tuning, check_request, open_sample, start_budget

# The private memory of a measuring process after it imports NumPy, and before it reads.
_MIN_WORKER_BYTES = 22_000_000
# The rest is needed for the workers' libraries and batches, and for the page cache.
_MAX_IDLE_MEMORY_FRACTION = 0.5


def build_request(values: Mapping[str, Any], **fields: Any) -> Request:
    """Put each of `values` in the field of its name in `Request`, `Goal` or `LoaderSettings`."""
    loader = build_struct(LoaderSettings, values)
    geometry = Geometry(**loader.geometry_keywords).validate()
    if not (loader.fit or loader.transform):
        raise InputError("--fit none leaves resizing to --transform. Add that, or choose another fit.")
    return build_struct(
        Request,
        values,
        source_options=options_to_json(build_source_options(values)),
        goal=build_struct(Goal, values),
        loader=structs.replace(loader, scale=geometry.scale, ratio=geometry.ratio),
        **fields,
    )


def execute_request(
    request: Request,
    paths: OutputPaths,
    call: Call,
    *,
    resume: bool,
    search: SearchRequest | None = None,
    dry_run: bool = False,
    timeout_seconds: float = math.inf,
) -> public.Result:
    """Measure `request`, select a candidate, and write to `paths`.

    With `search`, the command is `tune`, which proposes the candidates itself. `dry_run` and
    `timeout_seconds` apply only to `run`.
    """
    command, output, previous = "tune" if search else "run", paths.output, None
    if resume and (search or not request.sources):
        output, previous = _load_interrupted_result(request, search, output, Path())
        request, search = previous.request, previous.search.request if previous.search else None
    budget = start_budget(request, draws_report=not paths.no_report)
    local_scratch = to_local_path(paths.scratch or "")
    remote = create_location(paths.scratch) if paths.scratch and local_scratch is None else None
    if remote:
        output_paths.check_url_outside_sources(remote.url, request.sources)
    if search:
        check_request(request, search)
        datasets = [open_sample(request)]
    else:
        parse_format_choices(request)
        datasets = open_sources(request)
    sources = [dataset.info.root for dataset in datasets if dataset.info.root]
    base = output_paths.find_base_directory(sources)
    if resume and not previous:
        output, previous = _load_interrupted_result(request, search, output, base)
        if request != previous.request:
            request, datasets = previous.request, open_sources(previous.request)
    uses_default_output = output is None
    output = output or next(output_paths.iter_result_paths(base, command))
    scratch = Path(local_scratch) if local_scratch else base
    output_paths.check_output_paths(scratch, output, paths.get_report_directory(output), sources)
    if previous and previous.finished:
        print_messages(f"The run in {output} had finished, at {previous.finished}.")
        if not previous.verdict and not dry_run:
            _save_verdicts(previous, output)
        return _publish_result(previous, output, paths.get_report_directory(output), call)
    _check_request(request, paths, is_remote=remote is not None)

    if dry_run:
        scratch = output_paths.find_existing_ancestor(scratch)
    with ExitStack() as stack:
        if not (dry_run or uses_default_output):
            stack.enter_context(output_paths.lock_result_path(output))
            if not previous:
                output_paths.check_replaceable(output)
            elif load_result(output) != previous:
                raise InputError(f"{output} has just been changed by another run. Run this again.")
        remedy = "run this on another disk" if remote else "choose another disk with --dir"
        stack.enter_context(output_paths.translate_disk_full_error(scratch, remedy))
        scratch_directory = stack.enter_context(create_scratch_directory(scratch))
        if remote and not dry_run:
            remote = stack.enter_context(create_remote_scratch(remote.url))
        cluster = None
        if paths.scheduler:
            host_count = max(request.hosts, default=len(previous.hosts) if previous else None)
            cluster = stack.enter_context(connect_cluster(paths.scheduler, host_count or None))
        run = (
            Tuning(request, search, datasets[0], scratch_directory, call.command, remote, budget)
            if search
            else Run(request, datasets, scratch_directory, call.command, remote, cluster)
        )
        if previous:
            run.resume(previous)
        if not isinstance(run, Tuning):
            _warn_of_low_memory(run)
            if dry_run:
                dry_run_result = _build_dry_run(run, scratch, remote.url if remote else None)
                call.on_result(dry_run_result)
                return dry_run_result
            _check_any_case_runs([read for plan in run.plans for read in plan.reads])
            _warn_of_skipped_formats(run)
        _warn_of_oversubscription(run.result)
        if uses_default_output:
            output = stack.enter_context(output_paths.lock_new_result_path(base, command))
        with _print_resume_hint_on_error(run.result, output, paths, command), open_progress_bar() as progress:
            if isinstance(run, Tuning):
                run.measure(output, progress)
            else:
                run.measure(output, timeout_seconds, progress, test_corruption=not request.quick)
            _save_verdicts(run.result, output)
    with _print_resume_hint_on_error(run.result, output, paths, command):
        return _publish_result(run.result, output, paths.get_report_directory(output), call)


@contextmanager
def _print_resume_hint_on_error(
    result: Result, output: Path, paths: OutputPaths, command: str
) -> Iterator[None]:
    """If the block is interrupted or fails after saving `output`, print the command that resumes it."""
    is_new = not output.exists()
    try:
        yield
    except (KeyboardInterrupt, OSError, FormatbenchError) as error:
        if is_new and not result.datasets and not isinstance(error, KeyboardInterrupt):
            # If no source could be prepared, there is nothing to resume.
            output.unlink(missing_ok=True)
        is_saved = output.exists() and (is_new or result.datasets)
        if is_saved and not isinstance(error, CannotResumeError | _AllCasesSkippedError):
            flags = {"-o": output, "--dir": paths.scratch, "--scheduler": paths.scheduler}
            flags |= {"--report": paths.report}
            arguments = [str(word) for flag in flags.items() if flag[1] for word in flag]
            arguments += ["--no-report"] if paths.no_report else []
            resume_command = redact_secrets(shlex.join(["formatbench", command, "--resume", *arguments]))
            print_messages(f"Stopped. Finished trials are kept. To resume: {resume_command}")
        raise


class _AllCasesSkippedError(InputError):
    """Every case was skipped. This is an error, so that a script does not treat the run as a success."""


def _check_any_case_runs(reads: Sequence[ReadRecord]) -> None:
    cases = [read for read in reads if read.has_store]
    if all(case.status == "skipped" for case in cases):
        reasons = dict.fromkeys(f"{case.format}: {str(case.reason).rstrip('.')}." for case in cases)
        raise _AllCasesSkippedError(" ".join(["No case can run.", *reasons]))


def _warn_of_skipped_formats(run: Run) -> None:
    """Warn, before measuring, of each requested format that is skipped."""
    for record in (store.record for plan in run.plans for store in plan.stores):
        if record.status == "skipped" and record.format in run.result.request.formats:
            print_messages(f"{record.id} is skipped: {str(record.reason).rstrip('.')}.")


def _check_request(request: Request, paths: OutputPaths, is_remote: bool) -> None:
    if request.hosts and not paths.scheduler:
        raise InputError("--hosts needs a Dask cluster. Add --scheduler with its address, or with `local`.")
    if "unknown" in request.cache and not is_remote:
        raise InputError("--cache unknown is the state of a remote store. For a disk, give cold or warm.")
    if is_remote and set(request.cache) - {"unknown"}:
        print_messages("A server's cache cannot be set or seen, so every case's cache is `unknown`.")


def _warn_of_oversubscription(result: Result) -> None:
    workers = max(result.request.workers, default=1)
    cores = min(host.cores for host in result.hosts) if result.hosts else result.machine.cores
    if workers > cores:
        print_messages(
            f"{workers} workers will share {text.pluralize(cores, 'core')}, and be flagged for it."
        )


def _warn_of_low_memory(run: Run) -> None:
    """Warn if the reader processes may exhaust memory. A loader's workers share most of theirs."""
    cases = [case for plan in run.plans for case in plan.reads if case.status == "ok"]
    workers = max((case.workers for case in cases if case.through == "reader"), default=1)
    required_bytes, memory_bytes = workers * _MIN_WORKER_BYTES, get_host_memory_bytes(run.result)
    if required_bytes > _MAX_IDLE_MEMORY_FRACTION * memory_bytes:
        print_messages(
            f"{workers:,} workers are as many processes, "
            f"which take at least {text.format_size(required_bytes)} of memory, and "
            f"there is {text.format_size(memory_bytes)}. The system may kill the run. Lower --workers."
        )


def _load_interrupted_result(
    request: Request, search: SearchRequest | None, output: Path | None, base: Path
) -> tuple[Path, Result]:
    """Load `output`, or the last interrupted result under `base`, if it matches `request` and `search`."""
    output = output or output_paths.find_interrupted_result(base, "tune" if search else "run")
    previous = load_result(output)
    previous_search = previous.search.request if previous.search else None
    if bool(search) != bool(previous_search):
        command = "tune" if previous_search else "run"
        raise InputError(
            f"{output} was started by `{command}`. Finish it with `formatbench {command} --resume`."
        )
    saved = _flatten_settings(previous.request, previous_search)
    defaults = _flatten_settings(Request(), SearchRequest())
    requested = _flatten_settings(request, search)
    if any(value not in (saved.get(name), defaults.get(name)) for name, value in requested.items()):
        raise InputError(
            f"{output} was started as `{previous.command}`. "
            "Resume it with the same sources and settings, or leave them out."
        )
    return output, previous


def _flatten_settings(request: Request, search: SearchRequest | None) -> dict[str, object]:
    return (
        asdict(request)
        | {"source_options": None, "goal": None, "loader": None}
        | asdict(request.goal)
        | asdict(request.loader)
        | (asdict(search) if search else {})
        | {f"source {name}": value for name, value in request.source_options.items()}
    )


def _build_dry_run(run: Run, scratch: Path, url: str | None) -> public.Result:
    settings, eviction_error = run.result.settings, run.result.machine.cache_eviction_error
    cache = "an unknown" if run.result.machine.hidden_cache else "a warm"
    reads = [read for plan in run.plans for read in plan.reads]
    case_count = sum(read.status == "ok" for read in reads)
    budget = run.result.request.budget_seconds
    rounds_text = "as many rounds as fit" if budget else text.pluralize(settings.rounds, "round")
    notes = [
        f"{text.pluralize(case_count, 'case')}, {rounds_text}, "
        f"and {text.pluralize(settings.writes, 'timed write')} of each store.",
        f"About {text.format_size(run.disk_bytes)} of disk at the most, estimated from the first samples. "
        f"{scratch.absolute()} has {text.format_size(shutil.disk_usage(scratch).free)} free.",
        *([f"Only {cache} cache can be measured, because {eviction_error}."] if eviction_error else []),
    ]
    if budget:
        notes.append(
            f"The budget of {budget:,g} s includes preparing, writing and verifying. At least 1 round runs, "
            f"and at most {settings.rounds:,}. Ranking takes {MIN_ROUNDS}."
        )
    if url:
        size = text.format_size(max(plan.disk_bytes for plan in run.plans))
        notes.append(f"About {size} under a new prefix of {url}, which was not contacted.")
    if copied := ", ".join(dict.fromkeys(read.format for read in reads if read.copy_first)):
        notes.append(f"Copy first: {copied}. Copies take about {text.format_size(run.copy_bytes)} in TMPDIR.")
    stores = [store.record for plan in run.plans for store in plan.stores]
    planned = replace(run.result, datasets=[], verdict=[], stores=stores, reads=reads)
    return public.DryRun(planned, [*map(build_dry_run_section, run.plans), Section("In all", notes, [])])


def _save_verdicts(result: Result, output: Path) -> None:
    result.verdict = compute_verdicts(result)
    write_atomically(output, encode_result(result))


def _publish_result(result: Result, output: Path, report: Path | None, call: Call) -> public.Result:
    public_result = public.wrap_result(result, output, report)
    call.on_result(public_result)
    if report:
        from formatbench.reports.report_directory import write_report

        write_report(result, report)
    _check_any_case_runs(result.reads)
    return public_result
