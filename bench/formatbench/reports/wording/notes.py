"""The labels and notes that accompany a run's measurements in every output."""

from collections.abc import Iterable, Sequence

from formatbench.analysis.cautions import (
    Caution,
    count_retries,
    detect_cautions,
    is_cold_start,
    is_weak_shuffle,
)
from formatbench.analysis.ranking import MAX_TIE_RATIO, MIN_SPEEDUP, list_ranked_cases
from formatbench.analysis.scaling import is_single_machine
from formatbench.analysis.statistics.estimates import MIN_ROUNDS
from formatbench.images.spec import ImageSpec
from formatbench.reports.wording.text import Failure, add_qualifiers, format_size, group_notes, pluralize
from formatbench.results.schema import DatasetRecord, ReadRecord, Result, StoreRecord, Workload

_DELIVERIES = {"stored": "as stored", "pixels": "to pixels", "tensor": "to tensor"}
# Shown instead of a worker count, by the basis of the estimate.
NOT_PROJECTED = {
    "past the limit": "past plain-read",
    "stalled": "stopped scaling",
    "cold start": "unknown",
    "copy first": "unknown",
}
_CAUTIONS: dict[Caution, str] = {
    "cold start": "A cold start: over a quarter of the store was cached by the end of a pass, so project "
    "nothing from it to data larger than memory.",
    "copied": "Mapped or reused memory ({copied}) was copied once, inside the timer.",
    "weak shuffle": "A weak shuffle, which is less work than a full one. A larger --buffer strengthens it.",
    "few batches": "A full shuffle, which scores well under 1 only by chance, in so few batches.",
    "copy first": "Copy first: it needs local files, so each worker copies the whole store on opening, which "
    "is timed. It then reads that fresh copy from the page cache, where a larger dataset would not stay.",
    "disturbed": "Warm trials spent much of their time off the CPU, most likely because other work shared "
    "the core. Run again on a quieter machine.",
    "cores": "More than one core was used by a worker, where the others had one.",
    "threads": "Several threads ran, and their CPU time is counted.",
    "device": "Part of a warm trial was read from the device.",
    "skew": "The workers started over a tenth of a pass apart, which lowers their total. More --samples make "
    "a pass longer.",
    "retries": "{retries} had to be retried, inside the timer.",
}
_BASELINE_CAUTIONS: dict[Caution, str] = {
    "few batches": "Its shuffle is its library's own, which may be weaker than a full one."
}


def format_workload(workload: Workload) -> str:
    cache = "cache unknown" if workload.cache == "unknown" else workload.cache
    name = f"{workload.access}, {cache}, {_DELIVERIES[workload.deliver]}"
    name += "" if workload.through == "reader" else f", through {workload.through}"
    return name if workload.workers == workload.hosts == 1 else f"{name}, {format_reader_count(workload)}"


def format_reader_count(workload: Workload) -> str:
    workers = pluralize(workload.workers, "worker")
    return workers if workload.hosts == 1 else f"{workload.hosts:,} hosts × {workers}"


def describe_dataset(dataset: DatasetRecord) -> str:
    """Return text such as `364 samples from the voc layout, 4,888 boxes, encoded images of 640×480`."""
    samples = f"{pluralize(dataset.samples, 'sample')} from the {dataset.layout} layout"
    if dataset.layout == "generated":
        samples = pluralize(dataset.samples, "generated sample")
    images = {"encoded": "encoded images", "pixels": "raw pixels", "tensor": "tensors"}[dataset.form]
    if dataset.image_size:
        size_text = "{1}×{0}".format(*dataset.image_size)
        images += f" of many sizes, {size_text} at the median" if dataset.sizes_vary else f" of {size_text}"
    return f"{samples}, {pluralize(dataset.boxes, 'box')}, {images}"


def format_image_spec(spec: ImageSpec) -> str:
    return spec.form if spec == ImageSpec(spec.form) else str(spec)


def format_spec_heading(spec: ImageSpec | None) -> str:
    """Return the heading for the cases that store the same image bytes."""
    if spec is None:
        return ""
    return f"{spec.form} form" if spec == ImageSpec(spec.form) else str(spec)


def format_panel_title(result: Result, dataset: str, workload: Workload) -> str:
    """Return the name of `workload`, with the delivery losses that are common to all formats."""
    cases = (case for case in result.reads if (case.dataset, case.deliver) == (dataset, workload.deliver))
    steps = dict.fromkeys(step for case in cases for step in list_delivery_losses(result, case))
    return add_qualifiers(format_workload(workload), {f"all {', '.join(steps)}": steps})


def format_label(result: Result, record: StoreRecord | ReadRecord) -> str:
    """Return the format name of `record`, with qualifiers such as `lossy` that must accompany its numbers."""
    if isinstance(record, StoreRecord):
        return add_qualifiers(record.format, {"lossy": record.lossy})
    if record.is_limit:
        return (
            "plain-read" if record.deliver == "stored" else f"plain-read of {format_image_spec(record.spec)}"
        )
    qualifiers = {
        "lossy": len(record.lossy) > len(list_delivery_losses(result, record)),
        "cold start": is_cold_start(record),
        "weak shuffle": is_weak_shuffle(record),
        "copy first": record.copy_first,
    }
    return add_qualifiers(record.format, qualifiers)


def list_delivery_losses(result: Result, case: ReadRecord) -> list[str]:
    """Return the lossy steps of `case`, such as a resize, that occur on delivery and not in the store."""
    store_losses = next((store.lossy for store in result.stores if store.id == case.store), ())
    return [step for step in case.lossy if step not in store_losses]


def list_record_notes(case: ReadRecord | StoreRecord, oversubscribed: bool = False) -> list[str]:
    """Return why `case` has no measurements, or its cautions. The notes omit its name, to allow grouping."""
    if case.status != "ok" or isinstance(case, StoreRecord):
        reason = (case.reason or "").rstrip(".")
        return [Failure(f"FAILED, {reason}.") if case.status == "failed" else f"{case.status}, {reason}."]
    details = {"copied": ", ".join(case.copied), "retries": pluralize(count_retries(case) or 0, "request")}
    templates = _CAUTIONS | (_BASELINE_CAUTIONS if case.is_baseline else {})
    return [
        *(templates[c].format(**details) for c in detect_cautions(case, oversubscribed)),
        *(f"A trial was void, and is left out: {r.rstrip('.')}." for r in dict.fromkeys(case.void_trials)),
    ]


def list_verified_stores(result: Result, dataset: str) -> list[StoreRecord]:
    return [s for s in result.stores if s.dataset == dataset and s.status == "ok" and s.verified]


def list_caveats(result: Result) -> list[str]:
    """Return the notes of `result` that even the one-screen summary must include."""
    notes = []
    if not result.finished:
        command = "tune" if result.search else "run"
        notes.append(f"This run was interrupted. Finish it with `formatbench {command} --resume`.")
    if result.machine.remote:
        notes.append("The stores were remote, and what a server has cached is unknown.")
    elif result.machine.hidden_cache:
        notes.append(f"Each store was read beforehand, but {result.machine.cache_eviction_error}.")
    elif result.machine.cache_eviction_error:
        notes.append(f"Only a warm cache could be measured, because {result.machine.cache_eviction_error}.")
    if is_single_machine(result):
        notes.append("The hosts were all one machine: they shared its cores, memory and cache.")
    if result.machine.filesystem in ("tmpfs", "ramfs") and not result.machine.remote:
        notes.append("Write times are to memory, not to a disk.")
    return notes


def list_run_notes(result: Result) -> list[str]:
    """Return the notes that apply to the entire run."""
    notes, settings = list_caveats(result), result.settings
    counts = [count_completed_rounds(result, dataset.name) for dataset in result.datasets]
    if settings.quick or min([settings.rounds, *filter(None, counts)]) < MIN_ROUNDS:
        reason = "A quick run" if settings.quick else f"A run of fewer than {MIN_ROUNDS} rounds"
        notes.append(f"{reason} ranks nothing: its figures are preliminary.")
    outcomes = {entry.outcome for d in result.datasets for entry in list_ranked_cases(result, d.name)}
    if "too close to call" in outcomes and not result.search:
        notes.append(
            f"A case is slower only if its whole interval is over {MIN_SPEEDUP - 1:.0%} behind the best, "
            f"and ties only if that is within {MAX_TIE_RATIO - 1:.0%}. The rest are too close to call: "
            "more rounds narrow their intervals."
        )
    if result.resumed:
        notes.append("The run was resumed, so its rounds may be far apart. Compared cases ran in turn.")
    if any(t.core is None for read in result.reads if read.through == "reader" for t in read.trials):
        notes.append("This system cannot pin a process to a core, so a reader with threads may use several.")
    # A store's notes are about its own reader, which a case through `stock` does not use.
    own_reader_stores = {read.store for read in result.reads if read.through != "stock"}
    stores = (store for store in result.stores if store.verified and store.id in own_reader_stores)
    notes += group_notes((store.format, note) for store in stores for note in store.notes)
    if any(read.cache == "cold" and read.trials for read in result.reads):
        notes.append(
            "Cold means that none of the store was in the page cache. Directory metadata, and the caches of "
            "the drive, a virtual machine's host or a file server, are not evicted."
        )
    return notes


def describe_environment(result: Result) -> list[str]:
    """Return lines that describe the machine, the settings and the library versions."""
    machine, settings = result.machine, result.settings
    storage = f"remote storage ({machine.remote})" if machine.remote else machine.filesystem
    counts = sorted({count_completed_rounds(result, d.name) for d in result.datasets} or {0})
    rounds = pluralize(counts[-1], "round") if len(counts) == 1 else f"{counts[0]} to {counts[-1]} rounds"
    return [
        f"Started {result.started}" + (f", at commit {result.commit[:12]}." if result.commit else "."),
        f"{machine.processor}, {pluralize(machine.cores, 'core')}, "
        f"{format_size(machine.memory_bytes)} of memory, "
        f"{machine.system}. Stores on {storage}.",
        *(
            f"Host {host.name}, on {host.machine}: {host.processor}, {pluralize(host.cores, 'core')}, "
            f"{format_size(host.memory_bytes)} of memory."
            for host in result.hosts
        ),
        f"{rounds} of trials of at least {settings.trial_seconds:g} s, "
        f"{pluralize(settings.writes, 'timed write')}, seed {settings.seed}.",
        ", ".join(f"{name} {version}" for name, version in result.versions.items()) + ".",
        *(f"Fingerprint of {dataset.name}: {dataset.fingerprint}" for dataset in result.datasets),
    ]


def count_completed_rounds(result: Result, dataset: str) -> int:
    """Return the rounds run for `dataset`, which a budget or an interruption may have cut short."""
    return max((len(read.trials) for read in result.reads if read.dataset == dataset), default=0)


def describe_missing_in_dataset(result: Result, dataset: str) -> list[str]:
    stores = [store for store in result.stores if store.dataset == dataset]
    return describe_missing_cases(stores, [read for read in result.reads if read.dataset == dataset])


def describe_missing_cases(stores: Iterable[StoreRecord], reads: Sequence[ReadRecord]) -> list[str]:
    """Return a note, with the reason, for every skipped or failed store and case."""
    missing = {store.id: store for store in stores if store.status != "ok"}
    named_records: list[tuple[str, StoreRecord | ReadRecord]] = [
        (store.format, store) for store in missing.values()
    ]
    named_records += [
        (f"{read.format} ({_describe_scope(read, reads)})", read)
        for read in reads
        if read.status != "ok" and read.store not in missing
    ]
    return group_notes((name, note) for name, record in named_records for note in list_record_notes(record))


def _describe_scope(missing: ReadRecord, reads: Sequence[ReadRecord]) -> str:
    """Return the workload of `missing`, or only its access if several such cases all ended the same way."""
    siblings = [read for read in reads if (read.store, read.access) == (missing.store, missing.access)]
    if len(siblings) > 1 and all((r.status, r.reason) == (missing.status, missing.reason) for r in siblings):
        return f"every {missing.access} workload"
    return format_workload(missing.workload)
