"""The `loader` driver: `formatbench.Loader`, constructed with the keywords that a verdict prints."""

from collections.abc import Sequence
from functools import cached_property

from formatbench.benchmark.drivers.consumer import Batches, ConsumerDriver
from formatbench.core.columns import Indices
from formatbench.core.splits import ALL_SPLITS
from formatbench.loading.loader import Loader


class _TimedLoader(Loader):
    """Batches that were prefetched between two passes would be counted, and their time would not."""

    _isolates_loops = True


class LoaderDriver(ConsumerDriver):
    @cached_property
    def _loader(self) -> Loader:
        keywords = self._settings.loader_keywords
        keywords["transform"] = self._transform
        # Every driver reads every sample of the store, so that their rates are comparable.
        return _TimedLoader(self._store, split=ALL_SPLITS, seed=self._seed, rank=0, world_size=1, **keywords)

    def iter_batches(self, epoch: int, cycle_count: int | None) -> Batches:
        self._loader.set_epoch(epoch)
        return iter(self._loader)

    def plan_batch_ids(self, epoch: int) -> Sequence[Indices]:
        self._loader.set_epoch(epoch)
        return self._loader.batch_ids()

    def release_resources(self) -> None:
        self._loader.close()
