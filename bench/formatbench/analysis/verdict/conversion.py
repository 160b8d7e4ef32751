"""Build a verdict's follow-ups: the `convert` command, the `Loader` keywords and the `tune` command."""

import re
import shlex
from collections.abc import Mapping
from typing import Any

from formatbench.core.splits import ALL_SPLITS, find_training_split
from formatbench.formats.spec import FormatSpec
from formatbench.results.schema import DatasetRecord, Goal, Result, StoreRecord
from formatbench.results.workload import ReadSettings
from formatbench.sources.options import to_flag


def build_convert_command(
    result: Result, dataset: DatasetRecord, store: StoreRecord, options: Mapping[str, object] | None = None
) -> str:
    """Return the command that converts the full source to `store`, with the format's `options` added."""
    source, flags = _build_source_arguments(result, dataset)
    label = get_format_argument(store, options)
    # Without --size, `convert` would take the size of the tensors from `exact`, which a run does not.
    if store.form == "tensor" and store.spec.exact and dataset.tensor and "--size" not in flags:
        flags += ["--size", f"{dataset.tensor.width}x{dataset.tensor.height}"]
    flags += ["--skip-invalid"] if dataset.has_skipped_data else []
    path = _build_store_path(dataset, store)
    return shlex.join(["formatbench", "convert", source, path, "-f", label, *flags])


def get_format_argument(store: StoreRecord, options: Mapping[str, object] | None = None) -> str:
    """Return the `-f` argument that writes `store`, with the format's `options` added."""
    label = re.sub(r" #\d+$", "", store.format)
    if not options:
        return label
    spec = FormatSpec.parse(label)
    return str(FormatSpec(spec.name, spec.options | {key: [str(value)] for key, value in options.items()}))


def build_loader_keywords(
    result: Result, dataset: DatasetRecord, store: StoreRecord, case: ReadSettings
) -> dict[str, Any]:
    """Return the keywords with which `Loader` reads the training split of `store` as `case` read `store`."""
    options, split = result.request.source_options, find_training_split(dataset.splits)
    # `convert` then writes only the samples that were requested, unless it divides them again.
    if dataset.splits and "make_splits" not in options and options.get("split", ALL_SPLITS) != ALL_SPLITS:
        split = options["split"]
    keywords = case.loader_keywords | ({"split": split} if split else {})
    return keywords | ({"format": store.adapter} if ".py:" in store.adapter else {})


def build_tune_command(result: Result, dataset: DatasetRecord, goal: Goal) -> str:
    source, flags = _build_source_arguments(result, dataset)
    for name, value in result.request.loader.keywords.items():
        text = ",".join(map(str, value)) if isinstance(value, tuple) else str(value or "none")
        flags += [to_flag(name)] if value is True else [to_flag(name), text]
    flags += ["--need", f"{goal.need:.10g}"] if goal.need else []
    return shlex.join(["formatbench", "tune", source, *flags])


def _build_source_arguments(result: Result, dataset: DatasetRecord) -> tuple[str, list[str]]:
    """Return the run's source argument, and the flags that read all of it with the same options."""
    request, index = result.request, result.datasets.index(dataset)
    source = request.sources[index] if index < len(request.sources) else dataset.name
    options = {name: value for name, value in request.source_options.items() if name != "samples"}
    # For a generator, the number of samples is not a subset: it says what the dataset is.
    if dataset.layout == "generated" and not dataset.population:
        options["samples"] = dataset.samples
    # A search's plan has its size in the format and in the loader's keywords.
    size = None if result.search else request.tensor_size
    flags = ["--size", "{1}x{0}".format(*size)] if size else []
    for name, value in options.items():
        text = "x".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
        flags += [to_flag(name)] if value is True else [to_flag(name), text]
    return f"./{source}" if source.startswith("-") else source, flags


def _build_store_path(dataset: DatasetRecord, store: StoreRecord) -> str:
    """Return a path for the store in the working directory, or above it if that is inside the source."""
    words = re.findall(r"\w+", f"{dataset.name} {store.adapter.rpartition(':')[2]}")
    return "../" * dataset.working_directory_depth + "-".join(words)
