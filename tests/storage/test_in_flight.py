"""Reading by index prefetches a batch's ranges, and nothing else."""

import mmap
import os

import numpy as np
import pytest

from formatbench.collation.batch_builder import build_batch
from formatbench.core.sample import Sample
from formatbench.storage import in_flight
from formatbench.storage.local import location as local_location
from formatbench.storage.local.ranges import LocalRangeReader, prefetch_ranges
from formatbench.storage.remote.location import RemoteLocation
from samples import infer_schema, write_test_store
from skips import NotApplicable
from source_files import list_installed_formats

pytestmark = pytest.mark.skipif(not hasattr(os, "posix_fadvise"), reason="this system takes no such advice")

PREFETCHING_FORMATS = [
    *("raw", "raw:reader=pread", "raw:reader=mmap", "npy", "arrow", "hdf5", "hdf5:reader=bypass"),
    *("tfrecord", "tfrecord:shards=4", "webdataset", "jpeg", "mds", "litdata", "parquet:row_group=1"),
]
IMAGE_BYTES = 40 * 40 * 3
INDICES = np.array([31, 2, 17, 5, 38, 11, 26, 20, 8])


@pytest.mark.parametrize(
    "format", [each for each in PREFETCHING_FORMATS if each.partition(":")[0] in list_installed_formats()]
)
@pytest.mark.parametrize("form", ["pixels", "encoded"])
def test_exactly_the_images_of_an_uncached_batch_are_prefetched(tmp_path, monkeypatch, format, form):
    if (format, form) == ("jpeg", "pixels"):
        raise NotApplicable("it holds only encoded images")
    noise = np.random.default_rng(0).integers(0, 256, (40, 40, 40, 3), np.uint8)
    images = [image if form == "pixels" else b"\xff\xd8\xff" + image.tobytes()[3:] for image in noise]
    batch = build_batch([Sample(str(n), image, (40, 40, 3)) for n, image in enumerate(images)])
    store, prefetched, prefetch_range = (
        write_test_store(tmp_path / "store", format, infer_schema(batch, form), [batch]),
        [],
        LocalRangeReader.prefetch_range,
    )

    def record_prefetch(file, start, size):
        prefetched.append(os.pread(file._descriptor, size, start))
        prefetch_range(file, start, size)

    with store.open() as reader:
        monkeypatch.setattr(LocalRangeReader, "prefetch_range", record_prefetch)
        in_flight.pop_max_depth()
        reader.take(INDICES)
        assert (prefetched, in_flight.pop_max_depth()) == ([], 0)
    with store.open() as reader:
        monkeypatch.setattr(local_location, "_read_if_cached", lambda descriptor, buffers: -1)
        monkeypatch.setattr(LocalRangeReader, "is_cached", lambda file, positions: False)
        assert reader.take(INDICES)["id"].tolist() == INDICES.tolist()
    assert in_flight.pop_max_depth() == len(INDICES)
    prefetched_indices = [
        n for n, image in enumerate(noise) if any(image.tobytes()[3:] in data for data in prefetched[:9])
    ]
    assert prefetched_indices == sorted(INDICES)
    assert max(map(len, prefetched)) < IMAGE_BYTES + mmap.PAGESIZE


def test_probe_interval_grows_until_a_cache_miss(tmp_path, monkeypatch):
    (tmp_path / "data").write_bytes(bytes(10))
    file, probed = LocalRangeReader(str(tmp_path / "data")), []
    monkeypatch.setattr(file, "is_cached", lambda positions: probed.append(batch) or batch < 70)
    for batch in range(98):  # noqa: B007
        prefetch_ranges(lambda: [(file, 0, 10)])
    file.close()
    assert probed == [0, 1, 3, 7, 15, 31, 63, 95, 96, 97]


def test_remote_requests_are_counted_as_they_are_in_flight():
    location = RemoteLocation("memory://tests/in-flight")
    location.write_file("data", bytes(100))
    in_flight.pop_max_depth()
    location.fetch([("data", start, 5) for start in (0, 20, 40)])
    location.remove()
    # This filesystem is not asynchronous, so it serves one at a time.
    assert (in_flight.pop_max_depth(), in_flight.pop_max_depth()) == (1, 0)
