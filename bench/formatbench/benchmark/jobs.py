"""The messages between the runner and a measuring process: jobs and their responses."""

import json
from collections.abc import Sequence
from typing import Any, Literal, TypeGuard

import msgspec
from msgspec import Struct

from formatbench.benchmark.worker.stopwatch import Cost
from formatbench.formats.registry import Option
from formatbench.results.schema import ReadSettings, Shuffle


class _Message(Struct, frozen=True, kw_only=True, tag=True):
    pass


class StoreReference(Struct, frozen=True):
    path_or_url: str
    adapter: str
    options: dict[str, Option]
    origin: str | None = None


class WriteJob(_Message, frozen=True):
    store: StoreReference
    source: str


class VerifyJob(_Message, frozen=True):
    store: StoreReference
    source: str
    batch_size: int
    is_corrupted: bool = False
    """The store was corrupted on purpose, so only its samples are checked."""
    adds_checksums: bool = False
    """A loader will read the store, and must verify checksums as it does for users."""


class WorkerRank(Struct, frozen=True, kw_only=True):
    """One process's position among those that share an epoch."""

    worker: int = 0
    worker_count: int = 1
    """On all hosts together."""
    owns_page_cache: bool = True
    """Whether it manages its host's page cache."""
    local_rank: int = 0
    """Its index among the processes on its machine, which selects its core."""
    clock_offset: float = 0.0
    """What to add to its clock to get the runner's."""


class ReadJob(_Message, frozen=True):
    store: StoreReference
    settings: ReadSettings
    pass_samples: int
    """Of all workers together. It is 0 if the driver chooses."""
    seed: int
    round: int
    seconds: float
    """The minimum duration of a trial, or the maximum of a pilot."""
    sizes_path: str
    """A `.npy` file of each sample's bytes: a row as stored, and a row as delivered."""
    can_evict: bool = True
    pass_seconds: float = 1.0
    """How long a pass may take, for a driver that chooses the length of its own."""
    baseline_path: str | None = None
    """The file of a pickled `Baseline`, for the driver of that name."""
    purpose: Literal["trial", "pilot", "count"] = "trial"
    rank: WorkerRank = WorkerRank()


class ProbeJob(_Message, frozen=True):
    """Load a plug-in and make the calls that planning will. `store.adapter` is its whole `-f` argument."""

    store: StoreReference


type Job = ProbeJob | WriteJob | VerifyJob | ReadJob


def is_loader_job(job: Job) -> TypeGuard[ReadJob]:
    """Return whether `job` times a loader, and so runs in one process with the user's own environment."""
    return isinstance(job, ReadJob) and job.settings.through != "reader"


class Heartbeat(_Message, frozen=True):
    """Sent whenever the process makes progress."""


class BarrierArrival(_Message, frozen=True):
    """Sent once the process has loaded all it needs, and then whenever it reaches a barrier."""

    payload: tuple[float, ...] = ()


class BarrierRelease(_Message, frozen=True):
    start_time: float
    """A time by which all workers will have received this, on the runner's clock."""
    payloads: list[tuple[float, ...]]


class WriteResponse(_Message, frozen=True):
    seconds: float
    cpu_seconds: float
    disk_bytes: int


class VerifyResponse(_Message, frozen=True):
    borrowed_sequential: tuple[str, ...]
    borrowed_by_index: tuple[str, ...]
    size_breakdown: dict[str, int] = {}
    uncompressed_breakdown: dict[str, int] | None = None
    notes: tuple[str, ...] = ()


class PilotResponse(_Message, frozen=True):
    sample_count: int


class WorkerLog(Struct, frozen=True, kw_only=True):
    """One worker's part in a trial. Lists have an entry for each pass, and the rest are totals."""

    core: int | None
    pass_samples: float
    """The mean. Only the passes of a loader that streams can differ."""
    start_times: list[float]
    """When reading started, on the runner's clock."""
    read_seconds: list[float]
    open_seconds: list[float]
    arrivals: list[list[float]]
    """The seconds from the start to each batch."""
    open_cost: Cost
    read_cost: Cost
    convert_cost: Cost
    decoding_seconds: float
    counts_disk: bool
    cached_fractions: list[float]
    """Only of cold passes, and only from the worker that owns the page cache."""
    cache_bytes: int
    sums: dict[str, Any]
    """Fields of the `Trial`, by name, that are added up over its workers."""
    peaks: dict[str, Any]
    """Fields that are the maximum over the workers. None if this worker did not measure one."""


class TrialResponse(_Message, frozen=True):
    logs: list[WorkerLog]
    shuffle: Shuffle | None = None


class FailureResponse(_Message, frozen=True):
    cause: Literal["unsupported", "wrong", "broken", "crashed", "hung", "full", "remote", "void"]
    reason: str


type Response = WriteResponse | VerifyResponse | PilotResponse | TrialResponse | FailureResponse
type Report = Response | BarrierArrival


def merge_responses(responses: Sequence[Report]) -> Response:
    """Combine the responses of all the workers of one job."""
    first = responses[0]
    if isinstance(first, TrialResponse):
        logs = [log for response in responses if isinstance(response, TrialResponse) for log in response.logs]
        return TrialResponse(logs=logs, shuffle=first.shuffle)
    assert not isinstance(first, BarrierArrival)
    return first


def encode_message(message: Job | Report | Heartbeat | BarrierRelease) -> bytes:
    return json.dumps(msgspec.to_builtins(message)).encode() + b"\n"


def decode_message(line: bytes, message_type: Any) -> Any:
    return msgspec.convert(json.loads(line), message_type)
