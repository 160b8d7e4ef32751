"""The driver interface. Timing rules, the page cache and worker synchronization belong to the trial."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

from formatbench.benchmark.drivers.read_order import PassPlan, ReadOrder
from formatbench.benchmark.jobs import ReadJob
from formatbench.benchmark.worker.barrier import Barrier
from formatbench.benchmark.worker.stopwatch import Cost
from formatbench.core.columns import Indices
from formatbench.results.schema import Shuffle
from formatbench.storage.local.page_cache import PageCache
from formatbench.stores.store import Store
from formatbench.stores.verify import check_ids

BatchCallback = Callable[[float], bool]
"""Called after each batch with the seconds since opening. True ends the pass."""


class PassResult(NamedTuple):
    ids: Indices
    open_cost: Cost
    read_cost: Cost
    start_time: float
    """When reading started, on this process's clock."""
    arrivals: list[float]
    """The seconds from `start_time` to each batch."""
    convert_cost: Cost = Cost()
    """The part of `read_cost` that converted the batches to a later form."""
    decoding_seconds: float = 0.0


class Driver(ABC):
    """Reads one worker's part of a case. It is constructed before anything is timed."""

    startup_seconds: float | None = None
    """The time to a loader's very first batch. The warm-up pass sets it."""

    def __init__(self, store: Store, job: ReadJob, barrier: Barrier, stored_bytes: Indices) -> None:
        self._store, self._job, self._barrier, self._stored_bytes = store, job, barrier, stored_bytes

    @abstractmethod
    def run_warmup_pass(self, on_batch: BatchCallback) -> PassResult: ...

    @abstractmethod
    def run_timed_pass(self, on_batch: BatchCallback | None) -> PassResult:
        """Run the next pass. Raise `VerificationError` if it delivers the wrong samples."""

    def measure_shuffle(self) -> Shuffle | None:
        """Return the shuffle quality of a whole epoch, if that applies."""
        return None

    def create_page_cache(self) -> PageCache | None:
        """Return the `PageCache` of the files that it reads, or None if they are remote."""
        directory = self._store.location.path
        return PageCache(directory) if directory else None

    def release_resources(self) -> None:  # noqa: B027
        """Stop the workers and close the files kept between passes. A later pass reopens them."""


class OrderedDriver(Driver):
    """Reads the samples that the harness selects, in the harness's order."""

    def __init__(self, store: Store, job: ReadJob, barrier: Barrier, stored_bytes: Indices) -> None:
        super().__init__(store, job, barrier, stored_bytes)
        streamed_parts = None
        if not store.format.abilities.random_access:
            with store.open() as reader:
                streamed_parts = list(reader.parts)
        self._order = ReadOrder(job, store.schema.samples, streamed_parts)
        self._pass_plans = self._order.iter_pass_plans()
        self._warmup_plan = next(self._pass_plans)

    @abstractmethod
    def run_pass(self, pass_plan: PassPlan, on_batch: BatchCallback | None = None) -> PassResult: ...

    def run_warmup_pass(self, on_batch: BatchCallback) -> PassResult:
        return self.run_pass(self._warmup_plan, on_batch)

    def run_timed_pass(self, on_batch: BatchCallback | None) -> PassResult:
        pass_plan = next(self._pass_plans)
        result = self.run_pass(pass_plan, on_batch)
        check_ids(result.ids, pass_plan.ids, "in a timed trial")
        return result
