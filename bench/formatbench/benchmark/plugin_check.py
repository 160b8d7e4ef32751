"""Probe each plug-in in a subprocess, before planning runs its code in the runner."""

from collections.abc import Iterable
from contextlib import closing, suppress
from dataclasses import replace

import numpy as np

from formatbench.benchmark import jobs
from formatbench.benchmark.runner.pool import MIN_LOAD_TIMEOUT_SECONDS, WorkerPool
from formatbench.collation.batch_builder import build_batch
from formatbench.core.sample import Sample
from formatbench.core.schema_builder import SchemaBuilder
from formatbench.formats.registry import is_plugin, parse_storage
from formatbench.formats.spec import FormatSpec

_PROBE_RESULTS: dict[str, str | None] = {}


def find_fatal_errors(arguments: Iterable[str]) -> dict[str, str]:
    """Return the reason for each `-f` argument whose plug-in crashes or hangs before it writes anything."""
    plugins = [spec for spec in dict.fromkeys(arguments) if is_plugin(FormatSpec.parse(spec).name)]
    unprobed = [argument for argument in plugins if argument not in _PROBE_RESULTS]
    probe_jobs = [jobs.ProbeJob(store=jobs.StoreReference(argument, argument, {})) for argument in unprobed]
    with closing(WorkerPool(MIN_LOAD_TIMEOUT_SECONDS)) as pool:
        for argument, response in zip(unprobed, pool.run_jobs(probe_jobs), strict=True):
            _PROBE_RESULTS[argument] = response.reason if isinstance(response, jobs.FailureResponse) else None
    return {argument: reason for argument in plugins if (reason := _PROBE_RESULTS[argument])}


def probe_plugin(argument: str) -> jobs.PilotResponse:
    """Load the plug-in in a measuring process. Exceptions are ignored, since the runner can catch those."""
    builder = SchemaBuilder("pixels")
    builder.add(build_batch([Sample("", np.zeros((1, 1, 3), np.uint8), (1, 1, 3))]))
    with suppress(Exception):
        format = parse_storage(argument)[1]
        replace(format, form=format.form or format.abilities.forms[0]).resolve(builder.build_schema())
    return jobs.PilotResponse(sample_count=0)
