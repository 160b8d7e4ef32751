"""The breakdown of a case's time by pipeline stage."""

from statistics import fmean

from formatbench.results.schema import ReadRecord

STAGES = ("storage", "parsing", "decoding", "resizing")
# Above this fraction in decoding and resizing, even a zero-cost container would gain at most a third.
_CODEC_BOUND_FRACTION = 0.75


def compute_stage_fractions(case: ReadRecord) -> dict[str, float]:
    """Return each stage's fraction of the time, in the order of `STAGES`. Empty if no stage was timed."""
    timings = [[getattr(trial.stages, name) for name in STAGES] for trial in case.trials if trial.stages]
    fractions = [[seconds / sum(trial) for seconds in trial] for trial in timings if sum(trial) > 0]
    return dict(zip(STAGES, map(fmean, zip(*fractions, strict=True)), strict=True)) if fractions else {}


def is_codec_bound(case: ReadRecord) -> bool:
    fractions = compute_stage_fractions(case)
    return bool(fractions) and fractions["decoding"] + fractions["resizing"] >= _CODEC_BOUND_FRACTION
