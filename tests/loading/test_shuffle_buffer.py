import numpy as np
import pytest

import formatbench
from formatbench.core.batch import Batch
from formatbench.loading import shuffle_buffer
from formatbench.loading.shuffle_buffer import shuffle_batches
from samples import assert_batches_equal, make_batch, split_batch, write_test_store


def concatenate_ids(batches):
    return np.concatenate([batch["id"] for batch in batches])


@pytest.mark.parametrize("kind", ["pixels", "encoded", "clips", "tensor"])
@pytest.mark.parametrize("long_row_bytes", [0, 10**9])
@pytest.mark.parametrize("buffer", [1, 6, 100])
def test_every_sample_is_yielded_intact_and_once(monkeypatch, kind, long_row_bytes, buffer):
    monkeypatch.setattr(shuffle_buffer, "_LONG_ROW_BYTES", long_row_bytes)
    batch, _ = make_batch(kind, 83)
    batches = list(shuffle_batches(split_batch(batch, 4), buffer, 4, np.random.default_rng(0)))
    order = concatenate_ids(batches)
    assert [len(output_batch) for output_batch in batches] == [4] * 20 + [3]
    assert sorted(order) == list(range(83)) != list(order)
    assert_batches_equal(batches, batch.take(order))


def test_no_sample_advances_by_more_than_the_buffer_size():
    ids = Batch({"id": np.arange(5000)})
    order = concatenate_ids(shuffle_batches(split_batch(ids, 10), 100, 10, np.random.default_rng(0)))
    displacement = order - np.arange(5000)
    assert 100 <= displacement.max() < 110
    assert displacement.min() < -300


@pytest.mark.parametrize("text", ["raw", "webdataset", "tfrecord:compression=gzip"])
@pytest.mark.parametrize("shards", [1, 3, 40])
def test_workers_partition_a_buffered_epoch(tmp_path, text, shards):
    batch, schema = make_batch("encoded", 37)
    write_test_store(tmp_path / "a", text, schema, [batch])

    def read_epoch(epoch):
        with formatbench.open(tmp_path / "a") as samples:
            options = {"shuffle": True, "buffer": 8, "epoch": epoch, "shards": shards}
            return [
                output_batch
                for shard in range(shards)
                for output_batch in samples.batches(4, shard=shard, **options)
            ]

    order = concatenate_ids(read_epoch(0))
    assert sorted(order) == list(range(37)) != list(order)
    assert_batches_equal(read_epoch(0), batch.take(order))
    assert list(concatenate_ids(read_epoch(1))) != list(order)


@pytest.mark.parametrize("options", [{"buffer": 8}, {"buffer": 0, "shuffle": True}])
def test_a_buffer_that_would_not_shuffle_is_refused(tmp_path, options):
    batch, schema = make_batch("encoded")
    write_test_store(tmp_path / "a", "raw", schema, [batch])
    with pytest.raises(formatbench.InputError, match="shuffle=True and buffer"):
        formatbench.open(tmp_path / "a").batches(**options)
