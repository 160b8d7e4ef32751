import multiprocessing
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

import formatbench
from fork_warnings import allow_fork_warnings
from formatbench.conversion import convert_dataset
from formatbench.formats.registry import parse_format
from formatbench.images import codec
from formatbench.sources.open_source import SourceOptions, open_dataset
from samples import assert_batches_equal, make_batch
from samples import write_test_store as write_store
from source_files import list_installed_formats, make_image_bytes, make_voc_xml, write_files

SAMPLE_COUNT = 23
FORMATS = list_installed_formats()
FORK_UNSAFE_FORMATS = ("lance", "arrayrecord", "zarr")
every_format = pytest.mark.parametrize("format", FORMATS)


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    root = tmp_path_factory.mktemp("stores")
    for n in range(SAMPLE_COUNT):
        write_files(
            root / "set",
            {
                f"{n:02}.jpg": make_image_bytes(seed=n),
                f"{n:02}.xml": make_voc_xml(*[("cat", n, 1, 30, 9)] * (n % 3)),
            },
        )
    for format in (*FORMATS, "tfrecord:compression=gzip"):
        convert_dataset(
            open_dataset(str(root / "set"), SourceOptions()), root / format, *parse_format(format)
        )
    return root


def list_sample_ids(batches):
    return [sample_id for batch in batches for sample_id in batch["id"].tolist()]


@every_format
def test_indexing(stores, format):
    with formatbench.open(stores / format) as samples:
        sample = samples[np.int64(5)]
        assert (len(samples), sample["name"], sample["label"], samples[-1]["id"]) == (
            SAMPLE_COUNT,
            "05.jpg",
            -1,
            22,
        )
        assert (sample["boxes"].tolist(), samples.schema.class_names) == ([[5, 1, 30, 9]] * 2, ("cat",))
        assert (
            sample["image"].shape == (20, 40, 3)
            if format == "float32"
            else sample["image"] == make_image_bytes(seed=5)
        )
        assert list_sample_ids([samples[[3, 3, 0]], samples[20:], samples[:0]]) == [3, 3, 0, 20, 21, 22]
        assert [sample["id"] for sample in samples] == list(range(SAMPLE_COUNT))
        with pytest.raises(IndexError):
            samples[SAMPLE_COUNT]
        with pytest.raises(TypeError):
            samples[[1.5]]


@every_format
def test_shards_partition_one_seeded_epoch(stores, format):
    samples = formatbench.open(stores / format)
    epoch_ids = list_sample_ids(samples.batches(4, shuffle=True, seed=1))
    assert sorted(epoch_ids) == list_sample_ids(samples.batches(4)) == list(range(SAMPLE_COUNT)) != epoch_ids
    assert epoch_ids != list_sample_ids(samples.batches(4, shuffle=True, seed=1, epoch=1))
    assert [
        n
        for s in range(3)
        for n in list_sample_ids(samples.batches(4, shuffle=True, seed=1, shard=s, shards=3))
    ] == epoch_ids
    assert [len(batch) for batch in samples.batches(10)] == [10, 10, 3]


@every_format
def test_returned_arrays_may_be_modified(stores, format):
    samples = formatbench.open(stores / format)
    samples[1]["boxes"][:] = 0
    next(samples.batches())["boxes"].values[:] = 0
    assert samples[1]["boxes"].tolist() == [[1, 1, 30, 9]]


def test_delivery_and_clips(stores, tmp_path):
    assert np.array_equal(
        formatbench.open(stores / "raw", "pixels")[2]["image"], codec.decode_image(make_image_bytes(seed=2))
    )
    tensors = formatbench.open(stores / "jpeg", "tensor")[2], formatbench.open(stores / "float32")[2]
    assert np.array_equal(*(sample["image"] for sample in tensors))
    convert_dataset(open_dataset("clips", SourceOptions(samples=1)), tmp_path / "clips", *parse_format("raw"))
    frames = formatbench.open(tmp_path / "clips")[0]["image"]
    assert np.array_equal(
        formatbench.open(tmp_path / "clips", "pixels")[0]["image"], [*map(codec.decode_image, frames)]
    )


def test_unsupported_reads_and_invalid_arguments_are_rejected(stores):
    stream = formatbench.open(stores / "tfrecord:compression=gzip")
    assert list_sample_ids(stream.batches()) == list(range(SAMPLE_COUNT))
    for attempt in (lambda: stream[0], lambda: stream.batches(shuffle=True)):
        with pytest.raises(formatbench.UnsupportedError, match="only be read in order"):
            attempt()
    with pytest.raises(formatbench.InputError, match="shard=2"):
        stream.batches(shard=2, shards=2)
    with pytest.raises(formatbench.InputError, match="not a store"):
        formatbench.open(stores / "set")


@every_format
@allow_fork_warnings
def test_threads_pickles_and_forks_of_an_open_store(stores, format):
    samples = formatbench.open(stores / format)

    def read_content(source=samples):
        return [(source[n]["name"], bytes(source[n]["image"])) for n in range(SAMPLE_COUNT)]

    expected = read_content()
    with ThreadPoolExecutor(4) as pool:
        assert (
            list(pool.map(read_content, [samples] * 3 + [pickle.loads(pickle.dumps(samples))]))
            == [expected] * 4
        )

    def check_in_child():
        try:
            sys.exit(read_content() != expected)
        except formatbench.UnsupportedError as error:
            sys.exit(format not in FORK_UNSAFE_FORMATS or "'spawn'" not in str(error))

    child = multiprocessing.get_context("fork").Process(target=check_in_child, daemon=True)
    child.start()
    child.join(60)
    assert (child.exitcode, read_content()) == (0, expected)


def run_script(directory, code, *arguments):
    (directory / "script.py").write_text(code)
    result = subprocess.run(
        [sys.executable, "script.py", *map(str, arguments)], cwd=directory, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


DATA_LOADER_SCRIPT = """
import sys, formatbench
from torch.utils.data import DataLoader

def summarize_sample(sample):
    return sample["name"], bytes(sample["image"]), sample["boxes"].tolist()

# One loader for all formats, since a spawned worker takes seconds to import torch.
class CombinedStores:
    def __init__(self, stores):
        self.stores = stores
    def __len__(self):
        return len(self.stores[0])
    def __getitems__(self, indices):
        return [summarize_sample(sample) for store in self.stores for sample in store.__getitems__(indices)]

if __name__ == "__main__":
    stores = [formatbench.open(directory) for directory in sys.argv[2:]]
    loader = DataLoader(
        CombinedStores(stores), 4, True, num_workers=2, collate_fn=list, multiprocessing_context=sys.argv[1],
        timeout=60,
    )
    actual = sorted(sample for batch in loader for sample in batch)
    expected = sorted(summarize_sample(store[n]) for store in stores for n in range(len(store)))
    print(len(expected), actual == expected)
"""


@pytest.mark.needs("torch")
@pytest.mark.parametrize("start", ["forkserver", "fork", "spawn"])
def test_a_torch_data_loader_with_workers(stores, tmp_path, start):
    output = run_script(tmp_path, DATA_LOADER_SCRIPT, start, *(stores / format for format in FORMATS))
    assert output == f"{len(FORMATS) * SAMPLE_COUNT} True\n"


def test_the_package_exports_lazily():
    code = "import sys, formatbench; print(formatbench.__version__[0].isdigit(), 'numpy' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "True False\n"
    assert all(getattr(formatbench, name).__name__ == name for name in formatbench.__all__)


@pytest.mark.parametrize("format", ["tfrecord:shards=128", "webdataset:shard=8"])
def test_many_shards_fit_the_256_descriptors_that_macos_allows(tmp_path, format):
    if format.partition(":")[0] not in FORMATS:
        pytest.skip("its library is not installed")
    batch, schema = make_batch("grey", 1024)
    write_store(tmp_path / "store", format, schema, [batch])
    before = psutil.Process().num_fds()
    with formatbench.open(tmp_path / "store") as opened:
        for start in range(0, 1024, 8):
            assert_batches_equal(opened[start : start + 8], batch.slice(start, start + 8))
        assert psutil.Process().num_fds() - before <= 200
