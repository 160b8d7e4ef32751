"""Plan a dataset's cases: the workloads of each store, plus the raw I/O limits and the baseline."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from importlib.util import find_spec
from typing import cast

from msgspec.structs import asdict, replace

from formatbench.conversion.size_estimate import SizeEstimate
from formatbench.core.schema import FORMS, Schema
from formatbench.formats.base import Format
from formatbench.images.spec import ImageSpec
from formatbench.loading.sampler import NO_RANDOM_ACCESS_MESSAGE
from formatbench.loading.shuffle_buffer import compute_measured_buffer_samples, round_up_to_batch_size
from formatbench.results.schema import Machine, ReadRecord, Request, StoreRecord
from formatbench.results.workload import (
    BASELINE,
    PEERS,
    PLAIN_READ,
    Access,
    Cache,
    ReadSettings,
    Through,
    Workload,
)

# Samples of up to this many values (64×64×3) are small records. Larger ones are treated as photographs.
_MAX_SMALL_RECORD_VALUES = 64 * 64 * 3
_SMALL_RECORD_BATCH_SIZE = 256
_PHOTO_BATCH_SIZE = 32
_DEFAULT_WORKLOADS = (
    Workload("sequential", "warm", "stored"),
    Workload("shuffled", "cold", "stored"),
    Workload("shuffled", "cold", "tensor"),
)
# Training takes tensors: from storage if the dataset is larger than memory, and warm if not.
_TRAINING_WORKLOADS = (Workload("shuffled", "cold", "tensor"), Workload("shuffled", "warm", "tensor"))
# The same limit as `Loader`'s default worker count.
_MAX_DEFAULT_WORKERS = 8
_PEER_MODULES = {"dali": ["nvidia.dali"], "torchcodec": ["torchcodec", "torchvision"], "spdl": ["spdl"]}


def list_read_paths(request: Request) -> tuple[Through, ...]:
    """Return the `--through` values. A target throughput adds `loader`, unless they are just `reader`.

    A peer is compared with `loader`, and so stands for it.
    """
    modes = ("loader" if mode in PEERS else cast(Through, mode) for mode in request.through or ["reader"])
    requested = tuple(dict.fromkeys(modes))
    if (request.goal.need or request.step_seconds) and request.through != ("reader",):
        return tuple(dict.fromkeys([*requested, "loader"]))
    return requested


def plan_read_settings(
    request: Request, estimate: SizeEstimate, machine: Machine, may_outgrow_memory: bool
) -> list[ReadSettings]:
    """Return the read settings of each workload, which all stores share."""
    schema = estimate.source_schema
    is_small_record = estimate.pixel_values <= _MAX_SMALL_RECORD_VALUES * schema.samples
    is_photo_sized = not is_small_record and schema.form != "tensor"
    batch_size = request.batch_size or (_SMALL_RECORD_BATCH_SIZE if is_small_record else _PHOTO_BATCH_SIZE)
    buffer_samples = request.buffer_samples or compute_measured_buffer_samples(schema.samples)
    buffer_samples = round_up_to_batch_size(buffer_samples, batch_size)
    size = (schema.tensor.width, schema.tensor.height) if schema.tensor else None
    workloads: list[Workload] = []
    for through in list_read_paths(request):
        if through == "reader":
            workloads += _iter_reader_workloads(request, machine, is_photo_sized)
        else:
            workloads += _iter_loader_workloads(request, machine, through, may_outgrow_memory)
    return [
        ReadSettings(
            **asdict(workload),
            batch_size=batch_size,
            buffer_samples=buffer_samples if workload.access == "buffered" else None,
            loader=None if workload.through == "reader" else replace(request.loader, size=size),
        )
        for workload in dict.fromkeys(workloads)
    ]


def _iter_reader_workloads(request: Request, machine: Machine, is_photo_sized: bool) -> Iterator[Workload]:
    """Yield the default workloads, with each dimension that `request` sets replacing the default's."""
    training_workloads = _TRAINING_WORKLOADS if request.goal.need or request.step_seconds else ()
    return (
        Workload(access, _resolve_cache_state(cache, machine), deliver, workers, hosts)
        for default in (*_DEFAULT_WORKLOADS[: 3 if is_photo_sized else 2], *training_workloads)
        for access in request.access or [default.access]
        for cache in request.cache or ["warm" if machine.cache_eviction_error else default.cache]
        for deliver in request.deliver or [default.deliver]
        for hosts in sorted(request.hosts or [1])
        for workers in sorted(request.workers or [1])
    )


def _iter_loader_workloads(
    request: Request, machine: Machine, through: Through, may_outgrow_memory: bool
) -> Iterator[Workload]:
    """Yield one training process's workloads. Remote stores and `stock` also get `buffered` access."""
    streams = machine.remote or through == "stock"
    accesses: Sequence[Access] = ("shuffled", "buffered") if streams else ("shuffled",)
    reads_cold = may_outgrow_memory and not machine.cache_eviction_error
    caches: Sequence[Cache] = ("cold", "warm") if reads_cold else ("warm",)
    return (
        Workload(access, _resolve_cache_state(cache, machine), "tensor", workers, through=through)
        for access in request.access or accesses
        for cache in request.cache or caches
        for workers in sorted(request.workers or {1, min(machine.cores, _MAX_DEFAULT_WORKERS)})
    )


def _resolve_cache_state(cache: Cache, machine: Machine) -> Cache:
    """Return `cache`, or "unknown" if that state cannot be verified on `machine`."""
    return "unknown" if machine.remote or (machine.hidden_cache and cache == "warm") else cache


def create_case(store: StoreRecord, settings: ReadSettings) -> ReadRecord:
    """Create a case that reads `store` with `settings`. It inherits the store's status and reason."""
    makes_tensors = settings.deliver == "tensor" and store.form != "tensor"
    return ReadRecord(
        **asdict(settings),
        store=store.id,
        dataset=store.dataset,
        format=store.format,
        form=store.form,
        image_spec=store.image_spec,
        code_path="cykooz" if makes_tensors and settings.driver in ("reader", "stock") else "",
        status=store.status,
        reason=store.reason,
    )


def plan_case(
    store: StoreRecord, format: Format | None, settings: ReadSettings, source_schema: Schema, machine: Machine
) -> ReadRecord:
    """Create a case, marked as skipped with a reason if it cannot run."""
    case = create_case(store, settings)
    if format is not None:
        case.copy_first = bool(machine.remote and not format.abilities.remote)
        if reason := next(_iter_skip_reasons(case, format, source_schema, machine), None):
            case.status, case.reason = "skipped", reason
    return case


def _iter_skip_reasons(case: ReadRecord, format: Format, schema: Schema, machine: Machine) -> Iterator[str]:
    if case.cache == "cold" and machine.cache_eviction_error:
        yield machine.cache_eviction_error
    if case.access == "shuffled" and not format.abilities.random_access:
        yield NO_RANDOM_ACCESS_MESSAGE
    if case.workers * case.hosts > schema.samples:
        yield "there are more workers than samples; raise --samples"
    if case.deliver != "stored" and FORMS.index(case.deliver) < FORMS.index(case.spec.form):
        yield f"the {case.form} form cannot be delivered as {case.deliver}; use --deliver {case.form}"
    if case.through == "dataloader" and not find_spec("torch"):
        yield "torch is not installed; pip install torch"
    if case.through in ("dataloader", "stock") and schema.clips:
        yield "a plain dataset does not support clips; use --through loader"
    if case.through == "stock":
        if not format.stock_reader:
            yield "the format has no library reader"
        elif case.access == "shuffled" and not format.stock_reader.random_access:
            yield f"{format.stock_reader.name} only reads sequentially; see --access buffered"


def plan_plain_reads(cases: Sequence[ReadRecord], source_schema: Schema) -> list[ReadRecord]:
    """Return a `plain-read` case for each image spec among `cases`, which share one workload."""
    limits = []
    for spec, case in {case.spec: case for case in cases if case.status == "ok"}.items():
        label = PLAIN_READ if spec == ImageSpec(source_schema.form) else f"{PLAIN_READ}:{spec}"
        store = StoreRecord(id=f"{case.dataset}/{label}", dataset=case.dataset, format=label, adapter="")
        store.form, store.image_spec = case.form, case.image_spec
        limits.append(create_case(store, replace(case.settings, driver=PLAIN_READ)))
    return limits


def plan_baseline_cases(
    cases: Sequence[ReadRecord], source_schema: Schema, label: str, through: Sequence[str]
) -> list[ReadRecord]:
    """Return the baseline's and the peers' cases for each cache state and worker count of `loader` `cases`.

    The baseline is always shuffled by index and decoded in full. Clips and stored tensors have none.
    The peers are those in `through`, or else all that can run.
    """
    cases_by_workload: dict[Workload, ReadRecord] = {}
    for case in cases:
        if case.loader and case.status == "ok" and not source_schema.clips and source_schema.form != "tensor":
            loader = replace(case.loader, scaled_decode=False)
            settings = replace(
                case.settings, driver=BASELINE, access="shuffled", buffer_samples=None, loader=loader
            )
            store = StoreRecord(id=f"{case.dataset}/{label}", dataset=case.dataset, format=label, adapter="")
            store.form = source_schema.form
            cases_by_workload.setdefault(settings.workload, create_case(store, settings))
    baselines, peers = list(cases_by_workload.values()), []
    requested_peers = [name for name in through if name in PEERS]
    for name in requested_peers or ([] if os.environ.get("FORMATBENCH_NO_PEERS") else PEERS):
        for case in baselines:
            if not (reason := _find_peer_skip_reason(name, case)) or requested_peers:
                peer_label = f"{label} ({name})"
                store = StoreRecord(
                    id=f"{case.dataset}/{peer_label}",
                    dataset=case.dataset,
                    format=peer_label,
                    adapter="",
                    form=case.form,
                )
                peers.append(peer := create_case(store, replace(case.settings, driver=name)))
                if reason:
                    peer.status, peer.reason = "skipped", reason
    return baselines + peers


def _find_peer_skip_reason(name: str, baseline: ReadRecord) -> str | None:
    if baseline.form != "encoded":
        return f"{name} decodes image files, and this source has pixels"
    if baseline.loader and baseline.loader.transform:
        return f"{name} does not run --transform"
    with suppress(ModuleNotFoundError):
        if all(map(find_spec, _PEER_MODULES[name])):
            return None
    return f"{name} is not installed; pip install 'formatbench[{name}]'"
