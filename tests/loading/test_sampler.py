from itertools import chain

import numpy as np
import pytest

from formatbench import Batch, DamagedError, SliceReader
from formatbench.loading.batch_reading import rebatch_samples
from formatbench.loading.sampler import Sampler, generate_permutation
from formatbench.stores.buffer_ownership import is_file_mapped
from samples import assert_batches_equal, make_batch, split_batch, write_test_store


@pytest.mark.parametrize("input_batch_size", [1, 3, 4, 9, 21])
def test_batches_are_rebatched_to_the_batch_size(input_batch_size):
    batch, _ = make_batch("clips")
    batches = list(rebatch_samples(split_batch(batch, input_batch_size), 4))
    assert list(map(len, batches)) == [4, 4, 4, 4, 4, 1]
    assert_batches_equal(batches, batch)


@pytest.mark.parametrize(
    ("text", "shuffle"), [("raw", False), ("raw", True), ("tfrecord:compression=gzip", False)]
)
@pytest.mark.parametrize("workers", [1, 4, 30])
def test_workers_partition_an_epoch(tmp_path, text, shuffle, workers):
    batch, schema = make_batch("encoded")
    store = write_test_store(tmp_path / "a", text, schema, [batch])
    with store.open() as reader:
        settings = {"batch_size": 4, "shuffle": shuffle, "world_size": workers}
        shards = [
            Sampler.from_store(store, rank=k, **settings).read_batches(reader, 0) for k in range(workers)
        ]
        ids = [int(id) for shard in shards for actual in shard for id in actual["id"]]
    assert sorted(ids) == list(range(21))
    assert workers > 1 or (ids != sorted(ids)) == shuffle


def test_a_file_mapping_is_detected_through_any_wrapper(tmp_path):
    (tmp_path / "a").write_bytes(bytes(64))
    mapped = np.memmap(tmp_path / "a", np.uint8, "r+")
    for owner, expected in ((mapped, True), (np.zeros(64, np.uint8), False)):
        wrapped = np.asarray(owner)[8:], np.frombuffer(owner.data, np.uint8), np.from_dlpack(owner)
        assert [is_file_mapped(array) for array in wrapped] == [expected] * 3
    assert not is_file_mapped(np.frombuffer(bytes(64), np.uint8))
    assert not is_file_mapped(mapped.copy())


def test_the_shuffled_order_is_stable_across_releases():
    assert generate_permutation(10, 3, 1).tolist() == [4, 1, 2, 8, 5, 0, 7, 9, 6, 3]


class RecordingReader(SliceReader):
    """Holds only ids, and records whether each read was a range or by index."""

    def __init__(self, sample_count):
        super().__init__(sample_count)
        self.methods = set()

    def read(self, start, stop):
        self.methods.add("read")
        return Batch({"id": np.arange(start, stop)})

    def take(self, indices):
        self.methods.add("take")
        return Batch({"id": indices})


SPLITS = {
    "all": None,
    "one run": np.arange(20, 70),
    "two runs": np.r_[5:40, 60:99],
    "sparse": np.arange(0, 99, 3),
}


@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize("equal_batch_counts", [False, True])
@pytest.mark.parametrize("order", [{}, {"shuffle": True}, {"shuffle": True, "buffer": 10}])
def test_ranks_read_the_planned_indices_and_each_selected_sample_once(split, equal_batch_counts, order):
    settings = {"split_members": SPLITS[split], "equal_batch_counts": equal_batch_counts, **order}
    ids = []
    for rank in range(3):
        sampler = Sampler(sample_count=99, batch_size=4, rank=rank, world_size=3, **settings)
        expected = [indices.tolist() for indices in sampler.iter_batch_indices(2)]
        for start_batch in range(len(expected)):
            batches = sampler.read_batches(RecordingReader(99), 2, start_batch)
            assert [batch["id"].tolist() for batch in batches] == expected[start_batch:]
        ids += chain(*expected)
    assert sorted(ids) == list(range(99) if split == "all" else SPLITS[split])


@pytest.mark.parametrize(("split", "method"), [("one run", "read"), ("two runs", "read"), ("sparse", "take")])
def test_a_buffered_split_is_scanned_unless_its_runs_are_short(split, method):
    sampler = Sampler(sample_count=99, split_members=SPLITS[split], batch_size=4, shuffle=True, buffer=12)
    list(sampler.read_batches(reader := RecordingReader(99), 0))
    assert reader.methods == {method}


def test_a_store_with_too_few_samples_is_an_error():
    sampler = Sampler(sample_count=20, batch_size=8, equal_batch_counts=True)
    with pytest.raises(DamagedError, match="ended after 18 samples; expected at least 20"):
        list(sampler.read_batches(RecordingReader(18), 0))
