"""Select claims and run their experiments."""

import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from msgspec.structs import replace

from formatbench.benchmark.run import Run
from formatbench.benchmark.schedule import ProgressCallback
from formatbench.claims import decoding, overhead, shapes, speed, values
from formatbench.claims.experiments import plan_experiments
from formatbench.claims.finding import CLAIMS, Finding
from formatbench.claims.record_sizes import RecordSizeMeter
from formatbench.errors import InputError
from formatbench.results.schema import Result

SIZE_CLAIMS: dict[int, Callable[[RecordSizeMeter], Finding]] = {
    1: overhead.evaluate_framing,
    2: overhead.evaluate_key_names,
    3: overhead.evaluate_csv_ratio,
    4: values.evaluate_small_integers,
    5: values.evaluate_negative_integers,
    6: values.evaluate_float_sizes,
    7: shapes.evaluate_variable_lengths,
    8: shapes.evaluate_image_shapes,
    9: decoding.evaluate_decoded_sizes,
    10: values.evaluate_float_reinterpretation,
}
_SPEED_CLAIMS: dict[int, Callable[[Mapping[str, Result]], Finding]] = {
    11: lambda results: speed.evaluate_tfrecord_speed(results["containers"]),
    12: lambda results: speed.evaluate_file_grouping(results["files"]),
    13: lambda results: speed.evaluate_hdf5_speed(results["containers"]),
    14: lambda results: speed.evaluate_precomputation(results["decoding"], results["augmenting"]),
}
_QUICK_SCALE = 0.05
_TIMEOUT_SECONDS = 120


@dataclass
class Suite:
    findings: list[Finding]
    results: dict[str, Result] = field(default_factory=dict)
    """The timed runs, by name."""


def select_claims(only: list[str]) -> set[int]:
    groups = {str(claim_id): {claim_id} for claim_id in CLAIMS}
    groups |= {"size": {*SIZE_CLAIMS}, "speed": {*_SPEED_CLAIMS}}
    claim_ids = set() if only else set(CLAIMS)
    for token in (token.strip().lower() for text in only for token in text.split(",")):
        if token not in groups:
            raise InputError(
                f"--only cannot be '{token}'. Give size, speed, or numbers from 1 to {len(CLAIMS)}."
            )
        claim_ids |= groups[token]
    return claim_ids


def run_claims(
    claim_ids: set[int],
    scratch: Path,
    command: str,
    progress: ProgressCallback,
    rounds: int | None = None,
    quick: bool = False,
) -> Suite:
    """Evaluate `claim_ids`. `scratch` is an empty directory on the disk to measure."""
    suite, experiments = Suite([]), plan_experiments(claim_ids)
    for claim_id in sorted(claim_ids & SIZE_CLAIMS.keys()):
        progress("sizes", 0 if experiments else len(suite.findings) / len(claim_ids))
        suite.findings.append(SIZE_CLAIMS[claim_id](RecordSizeMeter(scratch)))
    start, total_seconds = 0.0, sum(experiment.estimated_seconds for experiment in experiments.values())
    for name, experiment in experiments.items():
        width = experiment.estimated_seconds / total_seconds
        experiment_progress = _scale_progress(progress, name, start, width)
        start += width
        (directory := scratch / name).mkdir()
        request = replace(experiment.request, rounds=rounds, writes=1, quick=quick)
        run = Run(request, experiment.make_datasets(_QUICK_SCALE if quick else 1), directory, command)
        run.measure(directory / "result.json", _TIMEOUT_SECONDS, experiment_progress)
        suite.results[name] = run.result
        shutil.rmtree(directory)
    suite.findings += evaluate_speed_claims(claim_ids, suite.results)
    return suite


def evaluate_speed_claims(claim_ids: set[int], results: Mapping[str, Result]) -> list[Finding]:
    return [evaluate(results) for claim_id, evaluate in _SPEED_CLAIMS.items() if claim_id in claim_ids]


def _scale_progress(progress: ProgressCallback, name: str, start: float, width: float) -> ProgressCallback:
    return lambda stage, fraction: progress(f"{name}, {stage}", start + fraction * width)
