"""Stores that are corrupt, or that change while they are open."""

import json
import multiprocessing
import os
import re
import resource
import shutil
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np
import pytest

import formatbench
import saved_runs
from fake_remote import count_traffic, far  # noqa: F401
from fork_warnings import allow_fork_warnings
from formatbench.core.batch import Batch
from formatbench.core.columns import Ragged, lengths_to_offsets
from formatbench.core.schema_builder import SchemaBuilder
from formatbench.errors import DamagedError, InputError
from formatbench.formats.registry import list_format_names, parse_format
from formatbench.stores.checksums import add_checksums, compute_sample_checksums
from formatbench.stores.manifest import Manifest
from formatbench.stores.store import plan_manifest, write_store
from samples import assert_batches_equal, infer_schema, make_batch, parse_test_format, split_batch
from truncation import read_while_truncating

SAMPLE_COUNT = 40
PIXELS = np.random.default_rng(0).integers(0, 256, (4, 40, 40, 3), np.uint8)


def write_noise_store(path_or_url, text, seed=0, checksums=True):
    """Write images of a few pages of noise, so that each can be located in the store's files."""
    form, rng = "tensor" if text == "float32" else "encoded", np.random.default_rng(seed)
    batch = make_batch(form, SAMPLE_COUNT)[0]
    if form == "encoded":
        offsets = lengths_to_offsets(rng.integers(4000, 9000, SAMPLE_COUNT))
        batch = batch.replace(image=Ragged(rng.integers(1, 256, offsets[-1], np.uint8), offsets))
    (builder := SchemaBuilder(form)).add(batch)
    schema = infer_schema(batch, form)
    source = Manifest(
        format="", options={}, dataset="test", fingerprint=builder.compute_fingerprint(), schema=schema
    )
    store = write_store(path_or_url, *plan_manifest(*parse_test_format(text), source), split_batch(batch, 16))
    if checksums:
        add_checksums(store, [compute_sample_checksums(batch, schema, store.format)])
    return batch


def write_pixel_store(directory, text):
    """Write a store that `Loader` can read, and return its images as a column."""
    storage = f"{text}{',' if ':' in text else ':'}form=pixels"
    formatbench.write(directory, [{"image": image} for image in PIXELS], storage).close()
    return {"image": PIXELS}


def flip_bit(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 0x10
    path.write_bytes(data)


def corrupt_image(directory, batch, sample_id):
    """Flip one bit of an image in place, and return the name of its file."""
    needle = batch["image"][sample_id].tobytes()[100:132]
    (path,) = (path for path in directory.rglob("*") if path.is_file() and needle in path.read_bytes())
    flip_bit(path, path.read_bytes().index(needle))
    return path.relative_to(directory).as_posix()


def run_verify(directory, *flags):
    return saved_runs.run_in_process("verify", directory.name, *flags, cwd=directory.parent)


@pytest.fixture(scope="module")
def child_process():
    """An executor for code whose crash must not end the tests."""
    with ProcessPoolExecutor(1) as executor:
        yield executor


def call_in_fork(function):
    """Call `function` in a forked child, and return the message of its `InputError`."""
    context = multiprocessing.get_context("fork")
    errors = context.SimpleQueue()

    def call_function():
        try:
            function()
        except InputError as error:
            errors.put(str(error))

    (child := context.Process(target=call_function)).start()
    child.join()
    assert child.exitcode == 0
    return "" if errors.empty() else errors.get()


@pytest.mark.parametrize("text", list_format_names())
def test_an_intact_store_of_any_format_passes_every_check(tmp_path, text):
    batch = write_noise_store(tmp_path / "store", text)
    result = run_verify(tmp_path / "store")
    assert (result.returncode, "is intact: checked" in result.stdout) == (0, True)
    with formatbench.open(tmp_path / "store") as samples:
        assert_batches_equal(list(samples.batches(7)), batch)
        assert_batches_equal(samples[[9, 3, 9]], batch.take(np.array([9, 3, 9])))


@pytest.mark.parametrize("text", ["raw", "hdf5", "lmdb", "jpeg", "arrow", "tfrecord"])
def test_a_changed_byte_is_traced_to_its_file_and_its_sample(tmp_path, text):
    name = corrupt_image(tmp_path / "store", write_noise_store(tmp_path / "store", text), 17)
    result = run_verify(tmp_path / "store", "--json")
    report = json.loads(result.stdout)
    assert (result.returncode, report["damaged_samples"]) == (1, [17])
    assert report["damaged_files"] == {name: "fails its checksum"}
    for read in (lambda samples: samples[17], list):
        with pytest.raises(DamagedError, match=r"checksum|CRC"):
            read(formatbench.open(tmp_path / "store"))


@pytest.mark.parametrize("text", ["raw", "lmdb", "tfrecord", "tfrecord:crc=off"])
def test_loader_verifies_checksums_by_default(tmp_path, text):
    batch = write_pixel_store(tmp_path / "store", text)
    corrupt_image(tmp_path / "store", batch, 2)
    with pytest.raises(DamagedError, match="checksum"):
        list(formatbench.Loader(tmp_path / "store", workers=1))


def test_checks_can_be_disabled_and_a_loader_inherits_that(tmp_path):
    corrupt_image(tmp_path / "store", write_pixel_store(tmp_path / "store", "raw"), 2)
    samples = formatbench.open(tmp_path / "store", check=False)
    assert len(list(samples)) == len(next(iter(formatbench.Loader(samples, workers=0)))["id"]) == 4
    with pytest.raises(DamagedError, match="sample 2 fails"):
        list(formatbench.Loader(samples, workers=0, check=True))


def test_the_store_that_write_returns_is_checked(tmp_path):
    samples = formatbench.write(tmp_path / "store", [{"image": image} for image in PIXELS], "raw:form=pixels")
    corrupt_image(tmp_path / "store", {"image": PIXELS}, 1)
    with pytest.raises(DamagedError, match="sample 1 fails"):
        list(samples)


def test_a_corrupt_remote_lmdb_is_downloaded_once_and_never_opened(far):  # noqa: F811
    corrupt_image(far / "store", write_pixel_store(far / "store", "lmdb"), 2)
    for reader in (formatbench.open, partial(formatbench.Loader, workers=0)):
        with count_traffic() as traffic, pytest.raises(DamagedError, match=r"data\.mdb fails"):
            list(reader("far://bucket/store"))
        assert traffic[1] < 2 * (far / "store/data.mdb").stat().st_size


@pytest.mark.parametrize("checksums", [True, False])
@pytest.mark.parametrize("text", ["raw", "jpeg", "tfrecord"])
def test_a_remote_store_that_is_replaced_between_two_reads_is_an_error(far, text, checksums):  # noqa: F811
    write_noise_store("far://bucket/store", text, checksums=checksums)
    with formatbench.open("far://bucket/store") as samples:
        samples[0]
        shutil.rmtree(far / "store")
        write_noise_store("far://bucket/store", text, seed=1, checksums=checksums)
        with pytest.raises(InputError, match="was replaced"):
            samples[1]


def count_samples_with_few_descriptors(directory):
    """Read `directory` with 8 readers at once, which would keep 320 files open without a shared limit."""
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (128, limits[1]))
    try:
        readers = [formatbench.open(directory) for _ in range(8)]
        return sum(len(samples[:]) + sum(map(len, samples.batches())) for samples in readers)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.mark.parametrize("text", ["tfrecord:shards=40", "webdataset:shard=1", "mds:shard=1"])
def test_all_readers_of_a_process_share_its_open_file_limit(tmp_path, text):
    write_noise_store(tmp_path / "store", text)
    assert len(os.listdir(tmp_path / "store")) > SAMPLE_COUNT
    with ProcessPoolExecutor(1) as executor:
        assert executor.submit(count_samples_with_few_descriptors, tmp_path / "store").result() == 640


def test_no_flipped_bit_passes_checked_reads_or_verify(tmp_path):
    batch, rng = write_noise_store(directory := tmp_path / "store", "raw"), np.random.default_rng(0)
    for path in (path for path in sorted(directory.iterdir()) if path.stat().st_size):
        for offset in rng.integers(0, path.stat().st_size, 8 if path.suffix == ".json" else 1):
            flip_bit(path, offset)
            result = run_verify(directory)
            assert (result.returncode, f"  {path.name} " in result.stdout) == (1, True), (
                result.stdout + result.stderr
            )
            try:
                with formatbench.open(directory) as samples:
                    assert_batches_equal(samples[:], batch)
                    assert samples.schema == infer_schema(batch, "encoded")
            except InputError:
                pass
            flip_bit(path, offset)


def test_verify_names_missing_truncated_and_unknown_files(tmp_path):
    write_noise_store(directory := tmp_path / "store", "jpeg")
    first, second, *_ = sorted(path for path in directory.rglob("*") if 4000 <= path.stat().st_size != 4096)
    (directory / "notes.txt").write_text("mine")
    assert (run_verify(directory).returncode, "not checked: notes.txt" in run_verify(directory).stdout) == (
        0,
        True,
    )
    first.unlink()
    os.truncate(second, 10)
    output = run_verify(directory).stdout
    assert f"{first.name} is missing" in output
    assert f"{second.name} has 10 bytes" in output


def test_a_store_without_checksums_is_reported_and_verified_by_fingerprint(tmp_path):
    batch = write_noise_store(directory := tmp_path / "store", "raw", checksums=False)
    with pytest.raises(InputError, match="has no checksums"):
        formatbench.open(directory, check=True)
    assert_batches_equal(list(formatbench.open(directory).batches()), batch)
    assert (run_verify(directory).returncode, "has no checksums" in run_verify(directory).stdout) == (0, True)
    corrupt_image(directory, batch, 3)
    assert (
        run_verify(directory).returncode,
        "no longer match the fingerprint" in run_verify(directory).stdout,
    ) == (
        1,
        True,
    )


def test_verify_survives_a_library_crash(tmp_path, monkeypatch):
    corrupt_image(tmp_path / "store", write_noise_store(tmp_path / "store", "lmdb"), 1)
    (tmp_path / "sitecustomize.py").write_text(
        "import os, formatbench.formats.lmdb as lmdb\nlmdb._Reader.take = lambda *_: os.kill(os.getpid(), 9)"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    result = run_verify(tmp_path / "store")
    assert (result.returncode, "data.mdb fails" in result.stdout, "(Killed)" in result.stdout) == (
        1,
        True,
        True,
    )


def test_sample_checksums_are_stable_across_releases():
    batch = Batch(
        {"id": np.array([0, 1]), "name": Ragged(np.frombuffer(b"abc", np.uint8), np.array([0, 1, 3]))}
    )
    fields = [field for field in make_batch("encoded")[1].fields if field.name in batch.columns]
    schema = type("Schema", (), {"fields": fields})
    assert compute_sample_checksums(batch, schema, parse_format("raw")[1]).tolist() == [
        1845291098,
        1503222065,
    ]


@pytest.mark.parametrize(
    "text", ["hdf5", "hdf5:chunk=8", "lmdb", "arrow", "npy:stock_reader", "raw:reader=mmap"]
)
@pytest.mark.parametrize("sequential", [False, True])
def test_truncating_an_open_store_is_an_error(tmp_path, child_process, text, sequential):
    write_noise_store(tmp_path / "store", text)
    largest = max((tmp_path / "store").iterdir(), key=lambda path: path.stat().st_size)

    with pytest.raises(InputError, match=re.escape(largest.name)):
        child_process.submit(read_while_truncating, largest, sequential, "stock" in text).result()


@allow_fork_warnings
@pytest.mark.parametrize("text", ["raw", "jpeg", "lmdb"])
def test_a_store_that_is_replaced_while_it_is_open_is_an_error_in_every_process(tmp_path, text):
    write_noise_store(directory := tmp_path / "store", text)
    samples, loader = formatbench.open(directory), formatbench.Loader(directory, workers=1)
    samples[0]
    shutil.rmtree(directory)
    write_noise_store(directory, text, seed=1)
    assert "was replaced" in call_in_fork(lambda: samples[0])
    for read in (partial(samples.__getitem__, 0), partial(list, loader)):
        with pytest.raises(InputError, match="was replaced"):
            read()


def test_a_touched_or_identically_rewritten_store_is_still_read(tmp_path):
    batch = write_noise_store(directory := tmp_path / "store", "hdf5")
    with formatbench.open(directory) as samples:
        samples[0]
        for path in directory.iterdir():
            os.utime(path, (0, 0))
        assert_batches_equal(samples[:], batch)
        shutil.rmtree(directory)
        write_noise_store(directory, "hdf5")
        assert_batches_equal(samples[:], batch)


def test_a_remote_store_is_checked_and_guarded_too(far, tmp_path, monkeypatch):  # noqa: F811
    # `verify` reads samples in a new interpreter, which must know the protocol too.
    (tmp_path / "sitecustomize.py").write_text(
        f"import fake_remote\nfake_remote.FakeRemoteFileSystem.root = {str(far.parent)!r}"
    )
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}:{os.path.dirname(saved_runs.__file__)}", prepend=":")
    batch = write_noise_store("far://bucket/store", "raw")
    samples = formatbench.open("far://bucket/store")
    assert_batches_equal(list(samples.batches()), batch)
    corrupt_image(far / "store", batch, 5)
    report = json.loads(saved_runs.run_in_process("verify", "far://bucket/store", "--json", cwd=far).stdout)
    assert report["damaged_samples"] == [5]
    shutil.rmtree(far / "store")
    write_noise_store("far://bucket/store", "raw", seed=1)
    with pytest.raises(InputError, match="was replaced"):
        list(samples.batches())
