"""The result file: raw trials, and the settings that identify each case."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from formatbench.core.choices import Preference as Preference
from formatbench.core.choices import ThroughOrPeer
from formatbench.core.schema import Form, TensorSettings
from formatbench.images.spec import ImageSpec, Loss
from formatbench.results.search import Fidelity, Search
from formatbench.results.verdict import Verdict
from formatbench.results.workload import PLAIN_READ as PLAIN_READ
from formatbench.results.workload import Access as Access
from formatbench.results.workload import Cache as Cache
from formatbench.results.workload import Deliver as Deliver
from formatbench.results.workload import LoaderSettings as LoaderSettings
from formatbench.results.workload import ReadSettings as ReadSettings
from formatbench.results.workload import StockReader as StockReader
from formatbench.results.workload import Through as Through
from formatbench.results.workload import Workload as Workload

SCHEMA_VERSION = 2
# The limit with --budget, unless --rounds is also given.
MAX_ROUNDS = 1000

type Status = Literal["ok", "skipped", "failed"]
type CorruptionOutcome = Literal["noticed", "wrong data", "unaffected", "crashed", "hung"]

type _Count = Annotated[int, Meta(gt=0)]
type _Seconds = Annotated[float, Meta(gt=0)]


class Goal(Struct, frozen=True, kw_only=True):
    """The criteria by which the verdict selects a candidate."""

    need: float | None = None
    """Samples a second, delivered as tensors."""
    prefer: Preference | None = None
    max_size_bytes: int | None = None


class Request(Struct, frozen=True, kw_only=True):
    """The requested options. A field that is empty or None takes its default."""

    sources: tuple[str, ...] = ()
    source_options: dict[str, Any] = {}
    formats: tuple[str, ...] = ()
    access: tuple[Access, ...] = ()
    cache: tuple[Cache, ...] = ()
    deliver: tuple[Deliver, ...] = ()
    workers: tuple[int, ...] = ()
    hosts: tuple[int, ...] = ()
    buffer_samples: int | None = None
    step_seconds: float | None = None
    budget_seconds: float | None = None
    goal: Goal = Goal()
    rounds: int | None = None
    writes: int | None = None
    batch_size: int | None = None
    tensor_size: tuple[int, int] | None = None
    """Height and width."""
    quick: bool = False
    through: tuple[ThroughOrPeer, ...] = ()
    loader: LoaderSettings = LoaderSettings()


class Settings(Struct, frozen=True, kw_only=True):
    """How much is measured, with the request's defaults filled in."""

    rounds: int
    """With a budget, the maximum. The length of `DatasetRecord.round_seconds` is the actual count."""
    writes: int
    seed: int
    trial_seconds: float
    """A pass is repeated until its trial has lasted this long."""
    pass_seconds: float
    """A pass is as many samples as the slowest case reads in this time."""
    quick: bool = False


class Machine(Struct, frozen=True, kw_only=True):
    system: str
    processor: str
    cores: int
    memory_bytes: int
    filesystem: str
    """Of the scratch directory."""
    device: str
    cache_eviction_error: str | None = field(default=None, name="cold_obstacle")
    """Why the page cache could not be evicted, or None if it could."""
    remote: str | None = None
    """The protocol, such as `s3`, if the stores were not on a disk of this machine."""
    hidden_cache: bool = False
    """Whether the scratch filesystem has its own cache, which cannot be inspected or evicted."""


class Host(Struct, frozen=True, kw_only=True):
    """One worker of a Dask cluster. Hosts with the same `machine` share its cores, memory and cache."""

    name: str
    machine: str
    processor: str
    cores: int
    memory_bytes: int


class DatasetRecord(Struct, kw_only=True):
    name: str
    samples: _Count
    boxes: int
    fingerprint: str
    layout: str
    form: Form
    population: int | None = None
    """The samples of the whole source, when these are a subset of it."""
    tensor: TensorSettings | None = None
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    has_skipped_data: bool = False
    """Whether a sample, an annotation or a shard was left out, so that `convert` needs `--skip-invalid`."""
    setup_seconds: float = 0.0
    """Wall time before the first round: preparing, writing, verifying and pilots."""
    round_seconds: list[float] = []
    """The wall time of each finished round."""
    image_size: tuple[int, int] | None = None
    """The height and width of the image with the median area."""
    sizes_vary: bool = False
    working_directory_depth: int = field(default=0, name="levels_inside")
    """The number of parent steps from the working directory to outside the source. 0 if it was outside."""
    extras: tuple[str, ...] = ()
    """The extra fields that its stores hold."""
    extras_fingerprint: str | None = None
    """Of those fields, which `fingerprint` leaves out."""
    splits: tuple[str, ...] = ()


class _ImageSpecMixin:
    """Provides `spec` to a record that has `image_spec` and `form`."""

    __slots__ = ()
    image_spec: ImageSpec | None
    form: Form | None
    """None if the format could not be planned."""

    @property
    def spec(self) -> ImageSpec:
        assert self.form is not None
        return self.image_spec or ImageSpec(self.form)


class StoreRecord(Struct, _ImageSpecMixin, kw_only=True):
    id: str
    dataset: str
    format: str
    """A label: the name and the options that the user gave."""
    adapter: str
    options: dict[str, str | int | float | bool | None] = {}
    form: Form | None = None
    image_spec: ImageSpec | None = None
    """The sizes and the codec that were asked for, if any were."""
    code_path: str = ""
    status: Status = "ok"
    reason: str | None = None
    verified: bool = False
    bytes: int = 0
    allocated_bytes: int = 0
    files: int = 0
    write_seconds: list[_Seconds] = []
    write_cpu_seconds: list[float] = []
    size_breakdown: dict[str, int] = field(default_factory=dict, name="ledger")
    """Bytes by category. The values sum to `bytes`."""
    uncompressed_size_breakdown: dict[str, int] | None = field(default=None, name="ledger_before_compression")
    flipped_byte: CorruptionOutcome | None = None
    """What reading the store did after one image byte was inverted."""
    cut_file: CorruptionOutcome | None = None
    """The same, after the file that holds that byte lost its second half."""
    losses: tuple[Loss, ...] = ()
    fidelity: Fidelity | None = None
    """Measured by `tune`, with the loader's settings of this store's case."""
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    """Problems with the installation, which the verdict repeats."""
    stock_reader: StockReader | None = None

    @property
    def lossy(self) -> tuple[str, ...]:
        """The description of each of `losses`."""
        return tuple(loss.description for loss in self.losses)


class Stages(Struct, frozen=True, kw_only=True, rename="{}_seconds".format):
    """Seconds in each stage, summed over the workers. Each stored key has the suffix `_seconds`."""

    storage: float
    """Waiting for the device or the server, and time in the kernel."""
    parsing: float
    """The rest of the reader: finding, checking, copying, shuffling and batching."""
    decoding: float = 0.0
    resizing: float = 0.0
    """Including normalization."""


class Traffic(Struct, frozen=True, kw_only=True):
    """The requests made to a remote store."""

    requests: int = 0
    """Retries included."""
    bytes: int = 0
    retries: int = 0


class Worker(Struct, frozen=True, kw_only=True):
    """The measurements of one reader process in a trial. The fields are defined as in `Trial`."""

    host: int = 0
    """An index into `Result.hosts`."""
    core: int | None = None
    samples: int
    seconds: float
    cpu_seconds: float
    first_batch_seconds: float
    batch_p50_seconds: float
    batch_p99_seconds: float
    peak_memory_bytes: int


class Trial(Struct, frozen=True, kw_only=True):
    """Counts and times are totals over the trial's passes and workers, unless they say otherwise."""

    round: int
    samples: _Count
    bytes: int
    """Of the delivered fields, without offsets."""
    seconds: _Seconds
    """Reading, plus `epoch_share` of `open_seconds`. Workers share a window: first start to last end."""
    cpu_seconds: float
    """Of the same work."""
    disk_bytes: int | None
    """Read from the device. None where the system does not count them."""
    first_batch_seconds: float
    """The median over passes, opening included."""
    peak_memory_bytes: int
    """Of the largest measuring process, with all the processes that it started."""
    stored_bytes: int = 0
    """Of the same fields in the form that is stored."""
    passes: int = 1
    epoch_share: float = 1.0
    """The fraction of the dataset that one pass reads, and of the opening cost that it is charged."""
    open_seconds: float = 0.0
    open_disk_bytes: int = 0
    """The part of `disk_bytes` that was read while opening."""
    cached_share: float | None = None
    """The median fraction of the store that was cached by the end of a cold pass."""
    threads: int = 1
    core: int | None = None
    """The core that the first worker was pinned to."""
    batches: int = 0
    batch_p50_seconds: float | None = None
    """A worker's time for one batch. None for `plain-read`, which has no batches."""
    batch_p99_seconds: float | None = None
    stages: Stages | None = None
    busy_share: float | None = None
    """With `step_seconds`, the fraction of the time that each host's accelerator would be busy."""
    traffic: Traffic | None = None
    """Opening included."""
    start_skew_seconds: float | None = None
    """The median over passes of the time from the first worker's start to the last one's."""
    workers: tuple[Worker, ...] = ()
    """Each worker's own figures, if there were several. Only a case through `reader` has them."""
    startup_seconds: float | None = None
    """From making a loader to its very first batch. It is no part of `seconds`."""
    reads_in_flight: int | None = None
    """The peak of concurrent range reads. None if all were cached, sequential or issued by a library."""

    @property
    def rate(self) -> float:
        return self.samples / self.seconds

    @property
    def fetched_bytes(self) -> float:
        """Device bytes, with opening charged as it is in `seconds`."""
        return (self.disk_bytes or 0) - self.open_disk_bytes * (1 - self.epoch_share)


class Shuffle(Struct, frozen=True, kw_only=True):
    """How well a whole epoch's order is shuffled."""

    quality: float
    """How widely a batch samples the dataset: 0 for stored order, and 1 for a full shuffle."""
    correlation: float
    """Of the delivered order with the stored order."""


class EpochTraffic(Struct, frozen=True, kw_only=True):
    """Counted apart from the trials, in one fixed order and without retries, so it has no noise."""

    requests: int
    bytes: int
    counted_samples: int
    """If these are not the whole dataset, the rest of the epoch is projected from them."""


class ReadRecord(ReadSettings, _ImageSpecMixin, kw_only=True):
    """One case: its settings, what it read, and its trials."""

    store: str
    dataset: str
    format: str
    form: Form | None = None
    image_spec: ImageSpec | None = None
    """The sizes and the codec that were asked for, if any were."""
    code_path: str = ""
    """The resizer of a case whose reader's batches are converted to tensors. Empty up to 0.2.0: Pillow."""
    pass_samples: int = 0
    status: Status = "ok"
    reason: str | None = None
    lossy: tuple[str, ...] = ()
    shuffle: Shuffle | None = None
    copy_first: bool = False
    """The format needs local files, so opening copies the whole remote store."""
    epoch_traffic: EpochTraffic | None = None
    void_trials: list[str] = field(default_factory=list)
    """The reason for each discarded trial."""
    trials: list[Trial] = field(default_factory=list)

    @property
    def settings(self) -> ReadSettings:
        return ReadSettings(**{name: getattr(self, name) for name in ReadSettings.__struct_fields__})


class Result(Struct, kw_only=True):
    schema: int = SCHEMA_VERSION
    verdict: list[Verdict] = []
    """One for each dataset, derived from the rest once the run has finished."""
    machine: Machine
    hosts: list[Host] = []
    """Empty without a cluster. A case of N hosts ran on the first N."""
    versions: dict[str, str]
    command: str
    commit: str | None
    """Of the git checkout that the run was started in."""
    started: str
    finished: str | None = None
    resumed: list[str] = []
    request: Request
    settings: Settings
    datasets: list[DatasetRecord] = []
    stores: list[StoreRecord] = []
    reads: list[ReadRecord] = []
    search: Search | None = None
    """Only in a result of `tune`, whose stores and cases are its finalists."""

    @property
    def failed(self) -> bool:
        return "failed" in [store.status for store in self.stores] + [read.status for read in self.reads]
