"""Import and export pytest-benchmark's JSON files."""

import statistics
from typing import Annotated, Any

import msgspec
import numpy as np
from msgspec import Meta, Struct

from formatbench.results.runs import Case, SavedRun, parse_timestamp

_Seconds = Annotated[float, Meta(ge=0, le=1e9)]
# A round shorter than the clock's resolution is recorded as zero, which has no logarithm.
_MIN_SECONDS = 1e-12
# The release whose JSON schema is exported.
_PYTEST_BENCHMARK_VERSION = "5.1.0"


class _Stats(Struct):
    median: _Seconds
    data: list[_Seconds] = []


class _ExtraInfo(Struct):
    """The keys of a benchmark's `extra_info` that are used."""

    samples: int | None = None
    bytes: int | None = None
    fingerprint: str | None = None
    options: dict[str, Any] = {}
    control: bool = False
    control_group: str = ""
    unit: str = "call"


class _Benchmark(Struct):
    fullname: str
    stats: _Stats
    extra_info: _ExtraInfo = msgspec.field(default_factory=_ExtraInfo)


class _Processor(Struct):
    brand_raw: str | None = None
    count: int | None = None


class _Machine(Struct):
    system: str = ""
    release: str = ""
    machine: str = ""
    python_version: str = ""
    cpu: _Processor = msgspec.field(default_factory=_Processor)
    versions: dict[str, str] = {}


class _Commit(Struct):
    id: str | None = None


class _File(Struct):
    machine_info: _Machine
    benchmarks: list[_Benchmark]
    datetime: str
    commit_info: _Commit = msgspec.field(default_factory=_Commit)


def import_run(content: object) -> SavedRun:
    """Convert pytest-benchmark's `content` to a `SavedRun`. Raise `ValueError` if it has another schema."""
    file = msgspec.convert(content, _File)
    cases = {}
    for benchmark in file.benchmarks:
        stats, extra = benchmark.stats, benchmark.extra_info
        if benchmark.fullname in cases:
            raise ValueError(f"the benchmark '{benchmark.fullname}' is listed twice")
        cases[benchmark.fullname] = Case(
            # Files saved without --benchmark-save-data hold only the statistics.
            seconds=[max(value, _MIN_SECONDS) for value in stats.data or [stats.median]],
            unit=extra.unit,
            identity={**extra.options, "samples": extra.samples, "fingerprint": extra.fingerprint},
            sizes={} if extra.bytes is None else {"bytes": extra.bytes},
            is_control=extra.control,
            control_group=extra.control_group,
        )
    info, commit = file.machine_info, file.commit_info.id
    system = " ".join(filter(None, (info.system, info.release, info.machine)))
    return SavedRun(
        kind="pytest-benchmark",
        started=parse_timestamp(file.datetime),
        commit=None if commit in ("unversioned", "unknown") else commit,
        machine={"system": system, "processor": info.cpu.brand_raw, "cores": info.cpu.count},
        versions={"python": info.python_version, **info.versions},
        cases=cases,
    )


def export_run(run: SavedRun) -> dict[str, Any]:
    """Convert `run` to pytest-benchmark's schema. A trial is a round, so a read's `ops` is its throughput."""
    machine = {
        "system": run.machine["system"],
        "python_version": run.versions.get("python", ""),
        "cpu": {"brand_raw": run.machine["processor"], "count": run.machine["cores"]},
        "versions": run.versions,
    }
    return {
        "machine_info": machine,
        "commit_info": {"id": run.commit or "unversioned"},
        "benchmarks": [_export_case(name, case) for name, case in run.cases.items() if case.seconds],
        "datetime": run.started.isoformat(),
        "version": _PYTEST_BENCHMARK_VERSION,
    }


def _export_case(name: str, case: Case) -> dict[str, Any]:
    identity = dict(case.identity)
    extra = _ExtraInfo(
        samples=identity.pop("samples", None),
        bytes=case.sizes.get("bytes"),
        fingerprint=identity.pop("fingerprint", None),
        options=identity,
        control=case.is_control,
        control_group=case.control_group,
        unit=case.unit,
    )
    return {
        "group": None,
        "name": name,
        "fullname": name,
        "params": None,
        "param": None,
        "extra_info": msgspec.to_builtins(extra),
        "options": {"timer": "perf_counter"},
        "stats": _compute_statistics(case.seconds),
    }


def _compute_statistics(seconds: list[float]) -> dict[str, Any]:
    mean = statistics.fmean(seconds)
    q1, median, q3 = np.quantile(seconds, [0.25, 0.5, 0.75], method="hazen").tolist()
    standard_deviation = statistics.stdev(seconds) if len(seconds) > 1 else 0.0
    fence_distance = 1.5 * (q3 - q1)
    inliers = [value for value in seconds if q1 - fence_distance <= value <= q3 + fence_distance]
    stddev_outlier_count = sum(abs(value - mean) > standard_deviation for value in seconds)
    return {
        "min": min(seconds),
        "max": max(seconds),
        "mean": mean,
        "stddev": standard_deviation,
        "rounds": len(seconds),
        "median": median,
        "iqr": q3 - q1,
        "q1": q1,
        "q3": q3,
        "iqr_outliers": len(seconds) - len(inliers),
        "stddev_outliers": stddev_outlier_count,
        "outliers": f"{stddev_outlier_count};{len(seconds) - len(inliers)}",
        "ld15iqr": min(inliers),
        "hd15iqr": max(inliers),
        "ops": 1 / mean,
        "total": sum(seconds),
        "data": seconds,
        "iterations": 1,
    }
