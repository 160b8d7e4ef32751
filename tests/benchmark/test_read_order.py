from itertools import islice, product

import numpy as np
import pytest

from formatbench.benchmark.drivers.read_order import ReadOrder, compute_quotas
from formatbench.benchmark.drivers.shuffle_quality import measure_shuffle_quality
from formatbench.benchmark.jobs import ReadJob, StoreReference, WorkerRank
from formatbench.results.schema import ReadSettings


def create_read_order(
    access, sample_count, parts=None, worker=0, workers=1, batch_size=8, pass_samples=None, buffer=16
):
    job = ReadJob(
        store=StoreReference("", "", {}),
        settings=ReadSettings(
            access=access,
            cache="cold",
            deliver="stored",
            batch_size=batch_size,
            buffer_samples=buffer if access == "buffered" else None,
        ),
        pass_samples=pass_samples or sample_count,
        seed=0,
        round=0,
        seconds=0,
        sizes_path="",
        rank=WorkerRank(worker=worker, worker_count=workers),
    )
    return ReadOrder(job, sample_count, parts)


PARTS = [range(50), range(50, 60), range(60, 101)]


@pytest.mark.parametrize(
    ("access", "parts"), [("shuffled", None), *product(["sequential", "buffered"], [None, PARTS])]
)
@pytest.mark.parametrize("workers", [1, 2, 5])
@pytest.mark.parametrize("pass_samples", [40, 96, 101])
def test_no_sample_is_read_twice_in_a_pass(access, parts, workers, pass_samples):
    orders = [
        create_read_order(access, 101, parts, worker, workers, 8, pass_samples) for worker in range(workers)
    ]
    for pass_plans in islice(zip(*(item.iter_pass_plans() for item in orders), strict=True), 3):
        ids = np.concatenate([item.ids for item in pass_plans])
        assert len(ids) == len(set(ids.tolist()) & set(range(101))) == pass_samples
    assert sorted(np.concatenate(orders[0].list_epoch_batches())) == list(range(101))


def test_a_pass_is_split_as_the_epoch_is():
    assert compute_quotas([500, 500], 64, 32) == [32, 32]
    assert compute_quotas([750, 250, 0], 128, 32) == [96, 32, 0]
    assert compute_quotas([50, 50], 96, 32) == [50, 46]


def measure_quality(access, parts=None, **options):
    return measure_shuffle_quality(
        create_read_order(access, 20_000, parts, **{"batch_size": 32} | options).list_epoch_batches()
    )


@pytest.mark.parametrize("batch_size", [1, 32, 256])
def test_quality_runs_from_stored_order_to_a_full_shuffle(batch_size):
    stored, full = (measure_quality(access, batch_size=batch_size) for access in ("sequential", "shuffled"))
    assert (stored.quality, stored.correlation) == (0, 1)
    assert full.quality > 0.98
    assert abs(full.correlation) < 0.03


def test_a_larger_buffer_mixes_better_and_shuffled_shards_alone_hardly_at_all():
    one_shard = [
        measure_quality("buffered", [range(20_000)], buffer=size) for size in (32, 1000, 8000, 20_000)
    ]
    assert [shuffle.quality for shuffle in one_shard] == sorted(shuffle.quality for shuffle in one_shard)
    assert one_shard[1].correlation > 0.95
    assert one_shard[3].quality > 0.98
    shards = measure_quality(
        "buffered", [range(start, start + 200) for start in range(0, 20_000, 200)], buffer=32
    )
    assert abs(shards.correlation) < 0.3
    assert shards.quality < 0.1


@pytest.mark.parametrize("sample_count", [1, 2, 9])
def test_a_dataset_of_one_batch_is_either_in_order_or_shuffled(sample_count):
    assert measure_shuffle_quality([np.arange(sample_count)]).quality == 0
    assert measure_shuffle_quality([np.arange(sample_count)[::-1]]).quality == (sample_count > 1)
