"""`formatbench.run`, whose signature declares the flags of `formatbench run`."""

from collections.abc import Sequence
from functools import partial
from typing import Annotated, Unpack

import formatbench
from formatbench.api import parsers
from formatbench.api import shared_options as shared
from formatbench.api.call import begin_call
from formatbench.api.option import ARGUMENTS, EVERYDAY, Option
from formatbench.api.shared_options import TRAINING, WORKLOAD, Counts, PathOrUrl, Strings, declare_count
from formatbench.api.source import SourceKeywords
from formatbench.core.choices import Access, Cache, Deliver, ThroughOrPeer
from formatbench.errors import InputError
from formatbench.sources.options import to_flag
from formatbench.storage.urls import is_url

_DURATION = "How long"
_HOSTS = "Many hosts"
_TIMEOUT_SECONDS = 120.0
_TIMEOUT_HELP = f"Fail a case that makes no progress for this long. Default: {_TIMEOUT_SECONDS:g}."
_parse_timeout = partial(parsers.parse_float, expected="0.5 to 1,000,000 seconds", minimum=0.5, maximum=1e6)
_declare_choices = partial(shared.declare_choice, is_repeatable=True)


def run(
    sources: Annotated[
        PathOrUrl | Sequence[PathOrUrl] | None,
        Option(
            ARGUMENTS,
            "digits, thumbs, scenes, clips, photos, a recipe, or your dataset. Default: thumbs and photos.",
            "SOURCE",
            parsers.build_list_parser(parsers.parse_source),
            is_repeatable=True,
        ),
    ] = None,
    *,
    formats: Annotated[
        Strings | None,
        shared.declare_formats(
            EVERYDAY,
            "Such as raw, hdf5:compression=gzip, the sweep hdf5:chunk=1,64, or all. Repeat it for several. "
            "Default: all for your own data, and otherwise tfrecord, raw, float32, hdf5 and jpeg.",
        ),
    ] = None,
    need: shared.NeedOption = None,
    prefer: shared.PreferOption = None,
    max_size: shared.MaxSizeOption = None,
    size: shared.InputSizeOption = None,
    quick: Annotated[bool, Option(EVERYDAY, "A preliminary run of seconds, which ranks nothing.")] = False,
    access: Annotated[
        Strings | None, _declare_choices(WORKLOAD, "The read order: {choices}.", Access)
    ] = None,
    cache: Annotated[
        Strings | None, _declare_choices(WORKLOAD, "cold (from the disk), warm (from memory).", Cache)
    ] = None,
    deliver: Annotated[
        Strings | None, _declare_choices(WORKLOAD, "How far an image is processed: {choices}.", Deliver)
    ] = None,
    workers: Annotated[
        Counts | None, shared.declare_process_counts(WORKLOAD, "Processes that share an epoch. Default: 1.")
    ] = None,
    batch_size: shared.BatchSizeOption = None,
    buffer: Annotated[
        int | None,
        declare_count(
            WORKLOAD, "Samples in a shuffle buffer. Default: a tenth, up to 1,000.", field="buffer_samples"
        ),
    ] = None,
    through: Annotated[
        Strings | None,
        _declare_choices(
            TRAINING,
            "What reads a store: reader (the format's alone), loader (formatbench's), dataloader "
            "(PyTorch's), stock (the library's reader). Default: reader, and with --need also loader. "
            "dali, torchcodec and spdl read your files beside loader. Default: those that are installed.",
            ThroughOrPeer,
        ),
    ] = None,
    fit: shared.FitOption = None,
    scale: shared.ScaleOption = None,
    ratio: shared.RatioOption = None,
    crop_pct: shared.CropPctOption = None,
    interpolation: shared.InterpolationOption = None,
    flip: shared.FlipOption = False,
    transform: shared.TransformOption = None,
    step_time: Annotated[
        float | str | None,
        shared.declare_duration(TRAINING, "Simulate a training step, like 50ms.", "50ms", "step_seconds"),
    ] = None,
    budget: Annotated[
        float | str | None,
        shared.declare_duration(_DURATION, "Run as many rounds as fit, like 10m.", "10m", "budget_seconds"),
    ] = None,
    rounds: Annotated[
        int | None, declare_count(_DURATION, "Trials of each case. Default: 6, the fewest that can rank.")
    ] = None,
    writes: Annotated[int | None, declare_count(_DURATION, "Timed writes a store. Default: 3.")] = None,
    timeout: Annotated[float | None, Option(_DURATION, _TIMEOUT_HELP, "SECONDS", _parse_timeout)] = None,
    dir: shared.DirOption = None,
    scheduler: Annotated[
        str | None, Option(_HOSTS, "Read on this Dask cluster, or `local`.", "ADDRESS", parsers.parse_text)
    ] = None,
    hosts: Annotated[
        Counts | None,
        shared.declare_process_counts(_HOSTS, "Hosts that share an epoch. Default: 1, and all."),
    ] = None,
    output: shared.OutputOption = None,
    report: shared.ReportOption = None,
    no_report: shared.NoReportOption = False,
    dry_run: Annotated[bool, Option(_DURATION, "List the cases and the disk they need.")] = False,
    resume: shared.ResumeOption = False,
    **source_options: Unpack[SourceKeywords],
) -> "formatbench.Result":
    """Measure the size and speed of formats on one source or several, and say which to use.

    Each keyword is a flag of docs/running.md. With no `sources`, it measures two generated datasets.

    It saves a result file and a report. A format that crashes or hangs fails its own cases and raises
    nothing: see `Result.failed`. With `dry_run`, the result lists the cases and has no figures.
    """
    call, values = begin_call(run, locals())
    from formatbench.api.execution import build_request, execute_request
    from formatbench.api.output_paths import build_output_paths
    from formatbench.benchmark.cases import list_read_paths

    request, paths = build_request(values), build_output_paths(dir, output, report, no_report, scheduler)
    if quick and budget:
        raise InputError("--quick and --budget contradict each other: a quick run ranks nothing. Give one.")
    through_modes = list_read_paths(request)
    if through_modes == ("reader",) and not resume and (fit or request.loader.keywords):
        flag = to_flag("fit" if fit else next(iter(request.loader.keywords)))
        raise InputError(f"{flag} only has an effect on loaders. Add --through loader, or leave it out.")
    if "reader" not in through_modes and (request.hosts or scheduler or set(request.deliver) - {"tensor"}):
        raise InputError(
            "A loader delivers tensors on this machine. For other deliveries or hosts, add --through reader."
        )
    uses_streaming = "stock" in through_modes or ("loader" in through_modes and is_url(paths.scratch or ""))
    if buffer and "buffered" not in request.access and (request.access or not uses_streaming):
        raise InputError("--buffer only has an effect with --access buffered. Add that, or leave it out.")
    timeout = values.get("timeout", _TIMEOUT_SECONDS)
    return execute_request(request, paths, call, dry_run=dry_run, resume=resume, timeout_seconds=timeout)
