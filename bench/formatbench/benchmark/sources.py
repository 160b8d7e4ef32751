"""Open the datasets of a request."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import msgspec

from formatbench.benchmark.plan import make_unique_name
from formatbench.errors import InputError
from formatbench.results.schema import Request
from formatbench.sources.builtin import is_photos_available
from formatbench.sources.dataset import Dataset
from formatbench.sources.open_source import SourceOptions, open_dataset

# How many samples a quick run takes of small records, and of anything else.
_QUICK_SAMPLES = {"thumbs": 2000, "digits": 2000}
_DEFAULT_QUICK_SAMPLES = 100


def options_to_json(options: SourceOptions) -> dict[str, Any]:
    """Return the options that differ from their defaults, as the result file stores them."""
    defaults, values = SourceOptions(), dataclasses.asdict(options)
    changed = {name: value for name, value in values.items() if value != getattr(defaults, name)}
    json_options: dict[str, Any] = json.loads(json.dumps(changed, default=str))
    return json_options


def open_sources(request: Request) -> list[Dataset]:
    saved_options = request.source_options
    if unknown := sorted(saved_options.keys() - {field.name for field in dataclasses.fields(SourceOptions)}):
        raise InputError(f"The run has the option '{unknown[0]}', which this formatbench lacks. Upgrade it.")
    try:
        options = msgspec.convert(
            saved_options | {"auto_sample": True}, SourceOptions, dec_hook=lambda _, text: Path(text)
        )
    except msgspec.ValidationError as error:
        raise InputError(f"The run's source options are damaged ({error}). Start a new run.") from None
    defaults = {"thumbs": 10_000, "photos" if is_photos_available() else "scenes": 500}
    datasets: list[Dataset] = []
    for source in request.sources or defaults:
        sample_count = options.samples
        if sample_count is None and request.quick:
            sample_count = _QUICK_SAMPLES.get(source, _DEFAULT_QUICK_SAMPLES)
        elif sample_count is None and not request.sources:
            sample_count = defaults[source]
        dataset = open_dataset(source, dataclasses.replace(options, samples=sample_count))
        dataset.info.name = make_unique_name(dataset.info.name, (other.info.name for other in datasets))
        datasets.append(dataset)
    return datasets


def compute_working_directory_depth(root: Path | None) -> int:
    """Return how many levels above the working directory are needed to leave `root`, or 0 if outside it."""
    if root and Path.cwd().is_relative_to(root.resolve()):
        return len(Path.cwd().parts) - len(root.resolve().parts) + 1
    return 0
