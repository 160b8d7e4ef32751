"""Trials read the samples that they read in release 0.2.0, so results of both can be compared.

The hashes were recorded with that release.
"""

import hashlib
import json
from itertools import islice, product

import pytest

from formatbench.benchmark.drivers.read_order import ReadOrder
from formatbench.benchmark.jobs import ReadJob, StoreReference, WorkerRank
from formatbench.results.schema import ReadSettings

SAMPLE_COUNT = 101
PARTS = {"random access": None, "streamed": [range(50), range(50, 60), range(60, 77), range(77, 101)]}
EXPECTED_HASHES = {
    ("sequential", None, "random access"): "76d30d3febce620c",
    ("sequential", None, "streamed"): "4a17c1eb8dfacd25",
    ("shuffled", None, "random access"): "3c06fca577f008af",
    ("buffered", 16, "random access"): "5a26504ba3159623",
    ("buffered", 16, "streamed"): "ed46491a56a63ce5",
    ("buffered", 200, "random access"): "e0216696e1a23482",
    ("buffered", 200, "streamed"): "7c6a70ecfe221367",
}


def compute_order_hash(access, buffer_samples, parts):
    orders = []
    ranks = (0, 1), (0, 3), (2, 3), (4, 5)
    for cache, (worker, worker_count), pass_samples in product(("cold", "warm"), ranks, (40, SAMPLE_COUNT)):
        job = ReadJob(
            store=StoreReference("", "", {}),
            settings=ReadSettings(
                access=access, cache=cache, deliver="stored", batch_size=8, buffer_samples=buffer_samples
            ),
            pass_samples=pass_samples,
            seed=7,
            round=3,
            seconds=0,
            sizes_path="",
            rank=WorkerRank(worker=worker, worker_count=worker_count),
        )
        order = ReadOrder(job, SAMPLE_COUNT, parts)
        for pass_plan in islice(order.iter_pass_plans(), 3):
            orders.append([pass_plan.ids.tolist(), [(part.start, part.stop) for part in pass_plan.ranges]])
        orders.append([batch.tolist() for batch in order.list_epoch_batches()])
    return hashlib.sha256(json.dumps(orders).encode()).hexdigest()[:16]


@pytest.mark.parametrize(("access", "buffer_samples", "layout"), EXPECTED_HASHES)
def test_matches_the_recorded_order(access, buffer_samples, layout):
    expected = EXPECTED_HASHES[access, buffer_samples, layout]
    assert compute_order_hash(access, buffer_samples, PARTS[layout]) == expected
