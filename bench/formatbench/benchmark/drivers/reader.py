"""The `reader` driver: open a store with its format's reader, and consume batches in the same process."""

from collections.abc import Iterable, Iterator
from functools import partial
from time import perf_counter

import numpy as np

from formatbench.benchmark.drivers.base import BatchCallback, OrderedDriver, PassResult
from formatbench.benchmark.drivers.read_order import PassPlan
from formatbench.benchmark.drivers.shuffle_quality import measure_shuffle_quality
from formatbench.benchmark.jobs import ReadJob
from formatbench.benchmark.worker.barrier import Barrier
from formatbench.benchmark.worker.stopwatch import Cost, Stopwatch, sum_costs
from formatbench.core.batch import Batch
from formatbench.core.columns import Indices
from formatbench.formats.base import Reader
from formatbench.loading.batch_reading import limit_samples, scan_batches, take_batches
from formatbench.results.schema import Shuffle
from formatbench.stores.store import Store


class ReaderDriver(OrderedDriver):
    def __init__(self, store: Store, job: ReadJob, barrier: Barrier, stored_bytes: Indices) -> None:
        super().__init__(store, job, barrier, stored_bytes)
        self._convert = self._log = None
        if job.settings.deliver not in ("stored", store.schema.form):
            from formatbench.images.pipeline import ImagePipeline, PipelineLog

            self._log = PipelineLog()
            form = job.settings.deliver
            pipeline = ImagePipeline.from_form(store.schema, "pixels" if form == "pixels" else "tensor")
            self._convert = partial(pipeline, log=self._log)

    def measure_shuffle(self) -> Shuffle:
        return measure_shuffle_quality(self._order.list_epoch_batches())

    def run_pass(self, pass_plan: PassPlan, on_batch: BatchCallback | None = None) -> PassResult:
        # Ids are kept as bytes: a view would keep its batch's memory from being used again.
        ids, arrivals, convert_costs = list[bytes](), list[float](), list[Cost]()
        decoding_seconds = self._log.decoding_seconds if self._log else 0.0
        stopwatch = Stopwatch()
        with self._store.open() as reader:
            open_cost = stopwatch.stop()
            self._barrier.wait_for_start()
            stopwatch = Stopwatch()
            # The scan is referenced until the stopwatch stops, since releasing it is part of closing.
            scan = self._read_batches(reader, pass_plan)
            batches = self._limit_and_shuffle(scan, len(pass_plan.ids))
            for batch in self._convert_batches(batches, convert_costs) if self._convert else batches:
                ids.append(batch.columns["id"].tobytes())  # type: ignore[union-attr]
                arrivals.append(perf_counter() - stopwatch.start)
                if on_batch and on_batch(arrivals[-1]):
                    break
            read_cost = stopwatch.stop()
            del batches, scan
            # Closing would take CPU time from workers that are still reading.
            self._barrier.wait_for_all()
        decoding_seconds = self._log.decoding_seconds - decoding_seconds if self._log else 0.0
        delivered_ids, convert_cost = np.frombuffer(b"".join(ids), np.int64), sum_costs(convert_costs)
        return PassResult(
            delivered_ids, open_cost, read_cost, stopwatch.start, arrivals, convert_cost, decoding_seconds
        )

    def _read_batches(self, reader: Reader, pass_plan: PassPlan) -> Iterator[Batch]:
        settings = self._job.settings
        if settings.access == "shuffled":
            return take_batches(reader, pass_plan.ids, settings.batch_size, settings.copied)
        return scan_batches(reader, pass_plan.ranges, settings.batch_size, settings.copied)

    def _limit_and_shuffle(self, scan: Iterator[Batch], sample_count: int) -> Iterator[Batch]:
        if self._job.settings.access == "shuffled":
            return scan
        return self._order.sampler.apply_buffer(limit_samples(scan, sample_count), self._job.round)

    def _convert_batches(self, batches: Iterable[Batch], costs: list[Cost]) -> Iterator[Batch]:
        assert self._convert
        for batch in batches:
            stopwatch = Stopwatch(count_io=False)
            converted = self._convert(batch)
            costs.append(stopwatch.stop())
            yield converted
