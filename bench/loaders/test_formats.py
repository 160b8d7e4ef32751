"""Every installed format's write and warm read, for pytest-benchmark.

These follow one format over commits. They share a process and run one after another, so to rank formats
against each other, use `formatbench run`. `extra_info` tells `formatbench compare` what work was done.
"""

import shutil
import zlib

import numpy as np
import pytest

import formatbench
from formatbench.benchmark.drivers.plain_read import PlainDriver
from formatbench.benchmark.drivers.read_order import PassPlan
from formatbench.benchmark.jobs import ReadJob, StoreReference
from formatbench.benchmark.worker.barrier import Barrier
from formatbench.conversion.pipeline import check_form_conversion
from formatbench.formats.registry import list_format_names, parse_format
from formatbench.loading.sampler import generate_permutation
from formatbench.results.schema import ReadSettings
from formatbench.storage.usage import measure_disk_usage
from formatbench.stores.store import plan_manifest, resolve_image_spec, write_store
from formatbench.stores.verify import verify_store

BATCH_SIZE = 32
WRITES = 5

pytestmark = pytest.mark.benchmark(warmup=True, warmup_iterations=1)


class Subject:
    """One format, and the prepared samples that it is given."""

    def __init__(self, name, prepared, directory):
        _, format = parse_format(name)
        spec = resolve_image_spec(format, prepared.info.form)
        check_form_conversion(prepared.info.form, spec)
        self.source, self.directory = prepared.get_store(spec), directory
        self.format, self.manifest = plan_manifest(name, format, self.source.manifest)

    def write(self):
        return write_store(self.directory, self.format, self.manifest, self.source.iter_batches())

    def remove(self):
        shutil.rmtree(self.directory, ignore_errors=True)

    def describe(self, benchmark, work):
        benchmark.group = f"{self.manifest.dataset}: {work}"
        benchmark.extra_info.update(
            samples=self.source.schema.samples,
            fingerprint=self.manifest.fingerprint,
            options={**self.manifest.options, "code path": self.format.code_path(), "batch size": BATCH_SIZE},
        )


@pytest.fixture(params=list_format_names())
def subject(request, prepared, tmp_path):
    try:
        subject = Subject(request.param, prepared, tmp_path / "store")
    except formatbench.UnsupportedError as error:
        pytest.skip(str(error))
    yield subject
    subject.remove()


def test_write(benchmark, subject):
    subject.describe(benchmark, "write")
    store = benchmark.pedantic(subject.write, setup=subject.remove, rounds=WRITES, warmup_rounds=1)
    benchmark.extra_info.update(
        bytes=measure_disk_usage(subject.directory).apparent_bytes, control_group="write"
    )
    verify_store(store, subject.source, BATCH_SIZE)


@pytest.mark.parametrize("access", ["sequential", "shuffled"])
def test_read(benchmark, subject, access):
    shuffle, samples = access == "shuffled", subject.source.schema.samples
    if shuffle and not subject.format.abilities.random_access:
        pytest.skip("the format can only be read in order")

    def read_store():
        with formatbench.open(subject.directory) as store:
            return [batch["id"] for batch in store.batches(BATCH_SIZE, shuffle=shuffle)]

    subject.write()
    subject.describe(benchmark, f"{access} read")
    ids = np.concatenate(benchmark(read_store))
    assert np.array_equal(ids, generate_permutation(samples, 0, 0) if shuffle else np.arange(samples))


def test_plain_read(benchmark, prepared):
    """A control for memory and the kernel: the same bytes, read bare."""
    samples = prepared.source_store.schema.samples
    settings = ReadSettings(access="sequential", cache="warm", deliver="stored", batch_size=BATCH_SIZE)
    job = ReadJob(StoreReference("", "raw", {}), settings, samples, seed=0, round=0, seconds=0, sizes_path="")
    passes = PlainDriver(
        prepared.source_store, job, Barrier(job.rank), prepared.compute_sample_bytes(prepared.source_spec)
    )
    benchmark.group = f"{prepared.info.name}: sequential read"
    benchmark.extra_info.update(
        control=True, samples=samples, fingerprint=prepared.source_store.manifest.fingerprint
    )
    assert len(benchmark(passes.run_pass, PassPlan(np.arange(samples))).ids) == samples


def test_plain_computation(benchmark):
    """A control for the processor."""
    data = np.random.default_rng(0).integers(0, 16, 200_000, np.uint8).tobytes()
    benchmark.extra_info["control"] = True
    assert zlib.decompress(benchmark(zlib.compress, data)) == data
