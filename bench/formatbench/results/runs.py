"""A common representation of all saved runs, as named cases, for `compare` and `history`."""

from collections import Counter
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from msgspec.structs import asdict

from formatbench.results.loader_gate import LoaderResult
from formatbench.results.schema import DatasetRecord, Host, Machine, ReadRecord, Result, StoreRecord


@dataclass(frozen=True)
class Case:
    seconds: list[float] = field(default_factory=list)
    """One value for each trial."""
    unit: str = "sample"
    """The unit of work in each of `seconds`: `sample`, `write` or `call`."""
    identity: dict[str, Any] = field(default_factory=dict)
    """The data, settings and counts. Two cases did the same work only if these are equal."""
    sizes: dict[str, int] = field(default_factory=dict)
    """Exact metrics, where lower is better."""
    is_control: bool = False
    """It runs none of the code under test, so a change in it is a change in the machine."""
    control_group: str = ""
    """The cases and controls of one group depend on the same hardware resource."""
    problem: str | None = None
    """Why it has no measurements."""
    failed: bool = False
    uncounted: bool = False
    """A loader that has no `len()` and was not seen to end."""
    extras: tuple[str, ...] = ()
    """The extra fields of its dataset."""
    extras_fingerprint: str | None = None


@dataclass(frozen=True)
class SavedRun:
    kind: str
    started: datetime
    commit: str | None
    machine: dict[str, Any]
    versions: dict[str, str]
    cases: dict[str, Case]
    unreliable_reason: str | None = None
    """Why its timings cannot decide a comparison."""


def parse_timestamp(text: str) -> datetime:
    parsed = datetime.fromisoformat(text)
    return parsed if parsed.tzinfo else parsed.replace(tzinfo=UTC)


def list_version_changes(base: dict[str, str], head: dict[str, str]) -> list[str]:
    return [
        f"{name} {base.get(name, 'absent')} → {head.get(name, 'absent')}"
        for name in sorted(base.keys() | head.keys())
        if base.get(name) != head.get(name)
    ]


def from_result(result: Result) -> SavedRun:
    stores = {store.id: store for store in result.stores}
    datasets = {dataset.name: dataset for dataset in result.datasets}
    cases = {
        f"{store.dataset} / {store.format} / write": _build_write_case(store, datasets[store.dataset], result)
        for store in result.stores
    }
    for read in result.reads:
        store = stores[read.store] if read.has_store else None
        cases[_format_read_name(read)] = _build_read_case(read, store, datasets[read.dataset], result)
    reason = "is a quick run" if result.settings.quick else None if result.finished else "was interrupted"
    cluster = {"storage": result.machine.remote, "hosts": _describe_hosts(result.hosts)}
    machine = _describe_machine(result.machine) | _drop_empty_values(cluster)
    started = parse_timestamp(result.started)
    return SavedRun("run", started, result.commit, machine, result.versions, cases, reason)


def from_loader(result: LoaderResult) -> SavedRun:
    head = result.head
    identity: dict[str, Any] = {"arguments": head.arguments, "samples": head.epoch_samples}
    if head.epoch_samples is None and head.declared_batches is not None:
        identity["samples by len()"] = head.declared_batches * head.batch_samples
    case = Case(
        seconds=[1 / trial.rate for trial in head.trials],
        identity=identity,
        uncounted=head.epoch_samples is None and head.declared_batches is None,
        problem=None if head.trials else "it has no trials",
    )
    machine = _describe_machine(result.machine)
    started = parse_timestamp(result.started)
    return SavedRun("loader", started, head.commit, machine, head.versions, {head.target: case})


def _build_write_case(store: StoreRecord, dataset: DatasetRecord, result: Result) -> Case:
    problem = _describe_problem(store, store) or (None if store.write_seconds else "it has no trials")
    return Case(
        seconds=[] if problem else store.write_seconds,
        unit="write",
        identity=_build_identity(store, dataset, is_tensor=store.form == "tensor")
        | _drop_empty_values({"storage": result.machine.remote}),
        sizes={} if problem else {"bytes": store.bytes, "files": store.files},
        control_group="write",
        problem=problem,
        failed=store.status == "failed",
        extras=dataset.extras,
        extras_fingerprint=dataset.extras_fingerprint,
    )


def _build_read_case(
    read: ReadRecord, store: StoreRecord | None, dataset: DatasetRecord, result: Result
) -> Case:
    problem = _describe_problem(read, store) or (None if read.trials else "it has no trials")
    identity = _build_identity(store, dataset, is_tensor="tensor" in (read.deliver, read.form))
    identity |= {"batch size": read.batch_size, "seed": result.settings.seed}
    traffic = None if problem else read.epoch_traffic
    conditions = {
        "storage": result.machine.remote,
        "resizer": read.code_path,
        "copy first": read.copy_first,
        "shuffle buffer": read.buffer_samples,
        "step seconds": result.request.step_seconds,
        "machines": len({host.machine for host in result.hosts[: read.hosts]}),
        **({} if read.loader is None else asdict(read.loader)),
        # Counts that were projected from other samples would differ with no change in the code.
        "samples counted": traffic and traffic.counted_samples,
    }
    return Case(
        seconds=[] if problem else [1 / trial.rate for trial in read.trials],
        identity=identity | _drop_empty_values(conditions),
        sizes={"requests": traffic.requests, "bytes fetched": traffic.bytes} if traffic else {},
        is_control=read.is_limit,
        control_group=read.cache,
        problem=problem,
        failed=read.status == "failed",
        extras=dataset.extras,
        extras_fingerprint=dataset.extras_fingerprint,
    )


def _format_read_name(read: ReadRecord) -> str:
    label = f"plain-read of {read.image_spec or read.form}" if read.is_limit else read.format
    qualifiers = [
        f"{count} {noun}" for count, noun in ((read.workers, "workers"), (read.hosts, "hosts")) if count > 1
    ]
    if read.through != "reader":
        qualifiers.append(f"through {read.through}")
    return f"{read.dataset} / {label} / {', '.join([read.access, read.cache, read.deliver, *qualifiers])}"


def _build_identity(store: StoreRecord | None, dataset: DatasetRecord, is_tensor: bool) -> dict[str, Any]:
    identity = {"samples": dataset.samples, "boxes": dataset.boxes, "fingerprint": dataset.fingerprint}
    if is_tensor and dataset.tensor:
        identity["tensor size"] = f"{dataset.tensor.width}x{dataset.tensor.height}"
    if store is None:
        return identity
    return {**identity, **store.options, "form": store.form, "code path": store.code_path}


def _describe_problem(record: StoreRecord | ReadRecord, store: StoreRecord | None) -> str | None:
    for part in (record, store):
        if part and part.status != "ok":
            return f"{part.status} ({(part.reason or 'no reason given').rstrip('.')})"
    return "it was not verified" if store and not store.verified else None


def _drop_empty_values(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value}


def _describe_hosts(hosts: list[Host]) -> str:
    """Describe `hosts` without their names, which change each time that a cluster starts."""
    host_counts = Counter(
        f"{host.processor}, {host.cores} cores, {host.memory_bytes / 2**30:.0f} GiB" for host in hosts
    )
    return "; ".join(f"{count} × {kind}" for kind, count in sorted(host_counts.items()))


def _describe_machine(machine: Machine) -> dict[str, Any]:
    """Return what must match for timings to be comparable. Device names and exact memory vary by boot."""
    return {
        "system": machine.system,
        "processor": machine.processor,
        "cores": machine.cores,
        "memory": f"{machine.memory_bytes / 2**30:.0f} GiB",
        "filesystem": machine.filesystem,
    }
