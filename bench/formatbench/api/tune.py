"""`formatbench.tune`, whose signature declares the flags of `formatbench tune`."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Annotated, Any, Unpack

import formatbench
from formatbench.api import parsers
from formatbench.api import shared_options as shared
from formatbench.api.call import begin_call
from formatbench.api.option import EVERYDAY, Option, build_struct
from formatbench.api.shared_options import OUTPUT, SELECTION, WORKLOAD, Counts, PathOrUrl, Strings
from formatbench.api.source import SourceKeywords
from formatbench.core.choices import ModelOutput
from formatbench.errors import InputError

_FIDELITY = "Fidelity"
_PROJECTION = "A larger dataset"


def tune(
    source: Annotated[PathOrUrl | None, shared.SOURCE] = None,
    *,
    size: shared.InputSizeOption = None,
    fit: shared.FitOption = None,
    scale: shared.ScaleOption = None,
    ratio: shared.RatioOption = None,
    crop_pct: shared.CropPctOption = None,
    interpolation: shared.InterpolationOption = None,
    flip: shared.FlipOption = False,
    transform: shared.TransformOption = None,
    need: shared.NeedOption = None,
    prefer: shared.PreferOption = None,
    max_size: shared.MaxSizeOption = None,
    budget: Annotated[
        float | str | None,
        shared.declare_duration(EVERYDAY, "The time limit. Default: 3m.", "3m", "budget_seconds"),
    ] = None,
    min_psnr: Annotated[
        float | None,
        Option(
            _FIDELITY,
            "The minimum median PSNR of the model's inputs. Default: 36.",
            "DB",
            partial(parsers.parse_float, expected="decibels from 0 up, like 40"),
            field="min_psnr_decibels",
        ),
    ] = None,
    model: Annotated[
        str | Callable[..., Any] | None,
        Option(_FIDELITY, "A function from a batch to its outputs.", "FILE.py:NAME", parsers.parse_function),
    ] = None,
    model_output: Annotated[
        ModelOutput | None,
        shared.declare_choice(_FIDELITY, "What it returns: {choices}. Default: scores.", ModelOutput),
    ] = None,
    min_agreement: Annotated[
        float | str | None,
        Option(
            _FIDELITY,
            "The model's minimum agreement. Default: 90% for scores, 99% for embeddings.",
            "PERCENT",
            partial(parsers.parse_percentage, maximum=1),
            to_text=lambda fraction: f"{100 * float(fraction):g}%",
        ),
    ] = None,
    full_size: Annotated[
        str | None,
        Option(
            _PROJECTION,
            "Plan for this size, like 150GB or 1200000 (samples).",
            "SIZE",
            parsers.parse_dataset_size,
        ),
    ] = None,
    prices: Annotated[
        str | Mapping[str, float] | None,
        Option(
            _PROJECTION,
            "For a GB-month, a million requests and a GB read. Adds the cost.",
            "storage=X,requests=Y,transfer=Z",
            parsers.parse_prices,
        ),
    ] = None,
    workers: Annotated[
        Counts | None,
        shared.declare_process_counts(WORKLOAD, "The loader's, or several to try. Default: up to the cores."),
    ] = None,
    batch_size: shared.BatchSizeOption = None,
    formats: Annotated[
        Strings | None, shared.declare_formats(SELECTION, "Try only this format. Repeat it for several.")
    ] = None,
    dir: shared.DirOption = None,
    output: shared.OutputOption = None,
    report: shared.ReportOption = None,
    no_report: shared.NoReportOption = False,
    no_images: Annotated[
        bool, Option(OUTPUT, "Keep images of the data out of the report. A result file never has any.")
    ] = False,
    resume: shared.ResumeOption = False,
    **source_options: Unpack[SourceKeywords],
) -> "formatbench.Result":
    """Find the best image size, codec and format to store a dataset in, and confirm it through `Loader`.

    It saves a result file and a report. Each keyword is a flag of docs/tune.md. `size` and `fit` describe
    the model's input, `need` is in samples a second, and `min_agreement` is a fraction, such as 0.9.
    `full_size` is text that names its unit, such as `"150GB"` or `"1200000 samples"`.
    """
    call, values = begin_call(tune, locals())
    from formatbench.api.execution import build_request, execute_request
    from formatbench.api.output_paths import build_output_paths
    from formatbench.results.search import SearchRequest

    if source is None and not resume:
        raise InputError("Name the dataset to tune, as in `formatbench tune my-data`.")
    if not model and (model_output or min_agreement):
        raise InputError(
            "--model-output and --min-agreement are about a model. Add --model, or leave them out."
        )
    sources = () if source is None else (values["source"],)
    request = build_request(values, sources=sources, through=("loader",))
    search_request = build_struct(SearchRequest, values, crops=not no_images, **values.get("full_size", {}))
    paths = build_output_paths(dir, output, report, no_report)
    return execute_request(request, paths, call, resume=resume, search=search_request)
