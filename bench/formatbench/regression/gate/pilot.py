"""The discarded first pair, which checks that base and head do the same work and sizes the later pairs."""

from dataclasses import dataclass
from pathlib import Path

from formatbench.regression.gate.loader_process import LoaderProcess, LoaderSpec, start_loader
from formatbench.regression.gate.revision import find_changed_files, find_leaked_files, find_shared_copies
from formatbench.regression.gate.single import MIN_BATCHES, read_steady_state
from formatbench.results.loader_gate import LoaderRecord, LoaderTrial


class NotComparableError(Exception):
    """Base and head do different work, so their throughputs cannot be compared."""


@dataclass(frozen=True)
class Pilot:
    records: tuple[LoaderRecord, LoaderRecord]
    trials: tuple[LoaderTrial, LoaderTrial]
    samples: int
    """The number of samples that each process of a pair reads."""
    seconds: float
    """The slower process's read time."""
    notes: list[str]


def run_pilot(
    base: LoaderSpec, head: LoaderSpec, seconds: float, count_seconds: float, timeout_seconds: float
) -> Pilot:
    # Start the head first, so that an error common to both is reported as the head's.
    with start_loader(head, timeout_seconds) as new, start_loader(base, timeout_seconds) as old:
        for process in (old, new):
            process.run_turn(seconds=count_seconds, timed=False, to_end=True)
        samples = min(read_steady_state(process, seconds) for process in (old, new))
        for process, other in ((old, new), (new, old)):
            if other.record.epoch_samples:
                process.run_turn(other.record.epoch_samples + 1, timed=False, to_end=True)
        head_trial, base_trial = new.finish(describe=True), old.finish(describe=True)
    notes = _check_epoch_lengths(old, new, count_seconds) + _check_base_imports(base, old, new)
    samples = max(samples, *(MIN_BATCHES * process.record.batch_samples for process in (old, new)))
    slower_seconds = max(old.sum_turns("wall_seconds"), new.sum_turns("wall_seconds"))
    return Pilot((old.record, new.record), (base_trial, head_trial), samples, slower_seconds, notes)


def _check_epoch_lengths(old: LoaderProcess, new: LoaderProcess, count_seconds: float) -> list[str]:
    if old.record.epoch_samples != new.record.epoch_samples:
        base, head = (
            f"{count:,}" if (count := side.record.epoch_samples) else f"at least {side.samples_read:,}"
            for side in (old, new)
        )
        raise NotComparableError(f"An epoch of the base has {base} samples, and one of the head has {head}.")
    if old.record.epoch_samples:
        return []
    note_prefix = f"Neither loader ended an epoch within {count_seconds:g} s (--count-seconds), so"
    if old.record.declared_batches is None or new.record.declared_batches is None:
        return [f"{note_prefix} their numbers of samples were NOT compared."]
    sizes = [old.record.batch_samples, new.record.batch_samples]
    # The last batch may be short.
    if abs(old.record.declared_batches * sizes[0] - new.record.declared_batches * sizes[1]) >= max(sizes):
        raise NotComparableError(
            f"By len(), the base has {old.record.declared_batches:,} batches of {sizes[0]:,} samples, "
            f"and the head has {new.record.declared_batches:,} of {sizes[1]:,}."
        )
    return [f"{note_prefix} their numbers of samples were compared by len(), to within a batch."]


def _check_base_imports(base: LoaderSpec, old: LoaderProcess, new: LoaderProcess) -> list[str]:
    if not base.redirect:
        return []
    if leaked := find_leaked_files(old.imported_files, *base.redirect):
        raise NotComparableError(
            f"The base imported {leaked[0]} from the working tree, not from its own revision. "
            "Import it by name, or by a relative path."
        )
    if copies := find_shared_copies(old.imported_files, new.imported_files, Path(base.redirect[0])):
        raise NotComparableError(
            f"Both sides imported {copies[0]}, an installed copy of the project's code, so the revisions "
            "were not compared. Install the project with `pip install -e`, or put its source on PYTHONPATH."
        )
    if changed := find_changed_files(old.imported_files, *base.redirect):
        suffix = f" and {len(changed) - 5} more" if len(changed) > 5 else ""
        return [f"Of the files that the base imported, these have changed: {', '.join(changed[:5])}{suffix}."]
    return ["No file that the base imported has changed."]
