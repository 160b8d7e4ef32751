"""Each adapter through a filesystem that is not local. tests/s3 has what needs a server."""

import gc
import secrets

import numpy as np
import pytest
from crc32c import crc32c

import samples
from formatbench.errors import DamagedError, RemoteError
from formatbench.formats.common.prefetch import Prefetcher
from formatbench.formats.common.prefetch_cache import PrefetchCache
from formatbench.storage.factory import create_location
from formatbench.storage.remote import traffic
from formatbench.stores.size_breakdown import compute_size_breakdown
from formatbench.stores.store import Store
from samples import assert_batches_equal, make_batch, parse_test_format, split_batch
from source_files import require_format

pytest.importorskip("fsspec")

DEFAULTS = ["tfrecord", "raw", "float32", "jpeg", "hdf5", "webdataset", "parquet", "arrow", "npy", "zarr"]
VARIANTS = [
    "tfrecord:shards=3",
    "tfrecord:shards=3,compression=gzip",
    "hdf5:stock_reader",
    "hdf5:reader=bypass",
    "hdf5:chunk=4",
    "hdf5:compression=gzip,chunk=2",
    "webdataset:shard=4,stock_reader",
    "webdataset:preset=stock",
    "parquet:row_group=4,checksum=true",
    "parquet:preset=stock",
    "arrow:batch=4",
    "zarr:chunk=2,shard=3",
    "zarr:chunk=2,shard=3,checksum=true,compression=zstd",
    "zarr:preset=stock",
    "lance",
    "mds:shard=4",
    "litdata",
]
ONLY_KIND = {"float32": "tensor", "jpeg": "clips"}


@pytest.fixture
def location():
    location = create_location(f"memory://adapters/{secrets.token_hex(4)}")
    yield location
    location.remove()


def write_remote_store(location, text, batch, schema):
    require_format(text)
    store = samples.write_test_store(location, text, schema, split_batch(batch, 50))
    assert not store.requires_download
    return store


def scan_all(store):
    with store.open() as reader:
        return list(reader.scan(reader.parts, 4))


@pytest.mark.parametrize(
    ("text", "kind"),
    [
        *((text, ONLY_KIND.get(text, "pixels")) for text in DEFAULTS),
        *((text, "clips") for text in VARIANTS),
        ("jpeg:annotations=json", "encoded"),
    ],
)
def test_reads_in_place_what_was_written(location, tmp_path, text, kind):
    batch, schema = make_batch(kind)
    store = write_remote_store(location, text, batch, schema)
    assert_batches_equal(scan_all(store), batch)
    if store.format.abilities.random_access:
        indices = np.array([20, 3, 3, 0, 7, 4])
        with store.open() as reader:
            assert_batches_equal(reader.take(indices), batch.take(indices))
            assert_batches_equal(
                list(reader.scan([range(17, 19), range(1, 7)], 4)), batch.take(np.r_[17:19, 1:7])
            )
    location.download(tmp_path)
    assert compute_size_breakdown(store) == compute_size_breakdown(Store.load(tmp_path))


@pytest.mark.parametrize("text", [*DEFAULTS, "webdataset:stock_reader", "tfrecord:index=false"])
@pytest.mark.parametrize("corruption", ["cut", "remove", "disconnect"])
def test_corruption_and_connection_loss_raise_different_errors(location, monkeypatch, text, corruption):
    store = write_remote_store(location, text, *make_batch(ONLY_KIND.get(text, "pixels")))
    sizes = {name: size for name, size in location.sizes().items() if not name.endswith(".json")}
    name = max(sizes, key=sizes.get)

    async def raise_remote_error(*args):
        raise RemoteError("the server went away")

    if corruption == "cut":
        location.write_file(name, location.fetch([(name, 0, sizes[name] // 8)]))
    elif corruption == "remove":
        location.delete_files([name])
    else:
        with store.open() as reader:
            monkeypatch.setattr("formatbench.storage.remote.client.Client.get", raise_remote_error)
            with pytest.raises(RemoteError, match=r"^the server went away$"):
                list(reader.scan(reader.parts, 4))
    with pytest.raises(RemoteError if corruption == "disconnect" else DamagedError):
        scan_all(store)


@pytest.mark.parametrize(
    "text",
    [
        *("lmdb", "arrayrecord", "raw:reader=mmap", "float32:reader=mmap", "hdf5:layout=vlen"),
        *("npy:stock_reader", "arrow:stock_reader", "tfrecord:stock_reader"),
    ],
)
def test_options_that_need_a_path_are_not_remote(text):
    assert not parse_test_format(text)[1].abilities.remote


def test_a_deep_chunk_index_is_fetched_a_level_at_a_time(location, monkeypatch):
    batch, schema = make_batch("grey", 1500)
    store, fetches = write_remote_store(location, "hdf5:chunk=1", batch, schema), []
    fetch = type(location).fetch
    monkeypatch.setattr(type(location), "fetch", lambda *args: fetches.append(args[1]) or fetch(*args))
    with store.open() as reader:
        assert len(fetches) < 12 < max(map(len, fetches))
        fetches.clear()
        assert_batches_equal(reader.take(indices := np.array([1499, 0, 700])), batch.take(indices))
    assert not fetches


def test_adjacent_ranges_are_coalesced_into_growing_requests(location):
    data = np.random.default_rng(0).integers(0, 256, 24 << 20, np.uint8)
    location.write_file("a", data)
    starts, before = range(0, len(data), 100_000), traffic.get_counts()
    groups = [[("a", start, min(100_000, len(data) - start))] for start in starts]
    assert np.array_equal(np.concatenate(list(Prefetcher(location).fetch_groups(groups))), data)
    assert traffic.get_counts().bytes - before.bytes == len(data)
    assert 3 < traffic.get_counts().requests - before.requests < 24


def test_cached_bytes_are_fetched_once_and_misses_on_demand(location):
    location.write_file("a", bytes(range(100)))
    cache, before, reads = PrefetchCache(location), traffic.get_counts(), []
    for _ in cache.cache_each_group([[("a", 0, 10), ("a", 10, 10)], [("a", 10, 10)]]):
        reads.append(cache.read("a", 15, 10 if reads else 5).tolist())
    assert reads == [list(range(15, 20)), list(range(15, 25))]
    assert traffic.get_counts().bytes - before.bytes == 25


def test_zarr_shard_chunks_are_sorted(tmp_path):
    pytest.importorskip("zarr")
    from formatbench.formats.zarr.arrays import sort_shard_chunks

    def build_shard(chunks, *entries):
        index = np.array(entries, "<i8").tobytes()
        return chunks + index + crc32c(index).to_bytes(4, "little")

    (tmp_path / "c.0").write_bytes(build_shard(b"cccabb", (3, 1), (4, 2), (-1, -1), (0, 3)))
    sort_shard_chunks(tmp_path / "c.0", 4)
    assert (tmp_path / "c.0").read_bytes() == build_shard(b"abbccc", (0, 1), (1, 2), (-1, -1), (3, 3))


def test_error_inside_a_tar_keeps_its_message(location, monkeypatch):
    store = write_remote_store(location, "webdataset:shard=100,stock_reader", *make_batch("pixels"))

    def stream_then_fail(self, requests):
        for name, start, _ in requests:
            yield self.fetch([(name, start, 20_000)])
            raise RemoteError("the server went away")

    monkeypatch.setattr("formatbench.formats.common.prefetch._FILE_BLOCK_BYTES", 1000)
    monkeypatch.setattr(type(location), "stream", stream_then_fail)
    with pytest.raises(RemoteError, match=r"^the server went away$"):
        scan_all(store)


def test_no_garbage_is_collected_while_h5py_waits_with_its_lock(location, monkeypatch):
    store, gc_states = write_remote_store(location, "hdf5:stock_reader", *make_batch("pixels")), set()
    fetch = type(location).fetch
    monkeypatch.setattr(type(location), "fetch", lambda *args: gc_states.add(gc.isenabled()) or fetch(*args))
    scan_all(store)
    assert gc_states == {False}
    assert gc.isenabled()
