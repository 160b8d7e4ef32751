"""The limitations of a run, derived from what it measured."""

from collections.abc import Iterator

from formatbench.analysis.cautions import is_cold_start
from formatbench.analysis.scaling import is_oversubscribed, is_single_machine
from formatbench.analysis.statistics.estimates import MIN_ROUNDS
from formatbench.analysis.verdict.candidates import is_end_to_end
from formatbench.reports.wording import text
from formatbench.results.schema import ReadRecord, Result

# A drive reaches its full speed only on a store of about this size.
_SMALL_STORE_BYTES = 150e6
_MIN_ROUNDS_FOR_SMALL_GAPS = 12


def describe_limitations(result: Result) -> Iterator[str]:
    cases = [read for read in result.reads if read.status == "ok" and read.trials and read.has_store]
    if not cases:
        yield "How fast anything reads: no case was measured."
        return
    yield from _describe_noise_limits(result, cases)
    yield from _describe_storage_limits(result, cases)
    yield from _describe_data_limits(result)
    if result.search:
        yield "Accuracy after training: neither PSNR nor a model's agreement proves it."
        yield "Plans that were not finalists: they were only screened, and their figures are not reported."
    else:
        yield from _describe_training_limits(result, cases)


def _describe_noise_limits(result: Result, cases: list[ReadRecord]) -> Iterator[str]:
    rounds = min(len(case.trials) for case in cases)
    if result.settings.quick or rounds < MIN_ROUNDS:
        clause = "a quick run ranks" if result.settings.quick else f"fewer than {MIN_ROUNDS} rounds rank"
        yield f"Which format is faster: {clause} nothing."
    elif rounds < _MIN_ROUNDS_FOR_SMALL_GAPS:
        yield (f"Small gaps: on a noisy machine, {rounds} rounds separate only large ones. Raise --budget.")


def _describe_storage_limits(result: Result, cases: list[ReadRecord]) -> Iterator[str]:
    machine, caches = result.machine, {case.cache for case in cases}
    if machine.remote:
        yield "Cold against warm: what a server has cached is unknown, and these stores were new."
        yield "Another network, or the same server under other load."
        return
    if "cold" not in caches:
        reason = machine.cache_eviction_error or "only a warm cache was measured"
        yield f"Data that is larger than memory: {reason.rstrip('.')}."
    else:
        yield "The bare device: directory metadata, and the caches of a drive or a host, are never emptied."
    if cold_start_formats := [case.format for case in cases if is_cold_start(case)]:
        names = text.join_names(cold_start_formats)
        yield f"Data larger than memory in {names}: a cold pass cached much of the store."
    yield f"Other disks, or object storage, where the order can flip: this was {machine.filesystem}."


def _describe_data_limits(result: Result) -> Iterator[str]:
    for dataset in result.datasets:
        sizes = [store.bytes for store in result.stores if store.dataset == dataset.name and store.verified]
        if dataset.population and dataset.population > dataset.samples:
            yield (
                f"All of {dataset.name}: {dataset.samples:,} of its {dataset.population:,} samples "
                "were measured. Full sizes are projected, and a larger store takes longer to open."
            )
        if sizes and min(sizes) < _SMALL_STORE_BYTES:
            yield (
                f"A large store of {dataset.name}: the smallest was {text.format_size(min(sizes))}, too "
                "little to bring a drive to its full speed or to outgrow a processor's cache by much."
            )
    if generated_names := [dataset.name for dataset in result.datasets if dataset.layout == "generated"]:
        verb = "was" if len(generated_names) == 1 else "were"
        yield f"Your own images: {text.join_names(generated_names)} {verb} generated."


def _describe_training_limits(result: Result, cases: list[ReadRecord]) -> Iterator[str]:
    if all(case.access == "sequential" for case in cases):
        yield "What shuffling costs: everything was read sequentially. Add --access shuffled,buffered."
    if not any(map(is_end_to_end, cases)):
        yield "What a training loop gets: only readers were timed. Add --through loader."
    worker_counts = {case.workers for case in cases if not is_oversubscribed(result, case.workload)}
    if not worker_counts:
        yield "Workers with a core each: every case had more workers than cores."
    elif len(worker_counts) == 1:
        workers_text = text.pluralize(max(worker_counts), "worker")
        yield f"How workers scale: within the cores, only {workers_text} ran. Give --workers several counts."
    else:
        yield f"More than {max(worker_counts)} workers with a core each: beyond that, rates are projected."
    if is_single_machine(result):
        yield "A real cluster: the hosts were one machine, with no network between them."
    elif len(result.hosts) < 2:
        yield "Many hosts reading at once: this was one machine."
    has_transform = any(case.loader and case.loader.transform for case in cases)
    untimed_steps = "augmentation, and moving batches to the accelerator, are"
    if has_transform:
        untimed_steps = "moving batches to the accelerator is"
    yield f"The rest of your pipeline: {untimed_steps} not timed."
