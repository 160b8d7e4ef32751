"""`formatbench run --dir URL`, from the command line to the result file."""

from functools import partial
from unittest import mock

import pytest

import s3_server
from formatbench import Loader
from formatbench.benchmark.run import Run
from formatbench.conversion import passes
from formatbench.loading.sampler import Sampler
from formatbench.results.file import load_result
from formatbench.stores.store import Store
from saved_runs import run_in_process

DATASET_FLAGS = ("thumbs", "--samples", 96)
WORKLOAD_FLAGS = ("--deliver", "stored", "--batch-size", 16, "-o", "out.json")


@pytest.fixture
def command(tmp_path):
    """No secret may be in what it prints or saves."""

    def run_and_check_secrets(*arguments):
        process = run_in_process(*arguments, cwd=tmp_path)
        saved = [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
        for text in (process.stdout.encode(), process.stderr.encode(), *saved):
            assert not any(word.encode() in text for word in (s3_server.KEY, s3_server.SECRET, "Signature="))
        return process

    return run_and_check_secrets


def test_a_run_counts_what_the_relay_counts_and_deletes_only_its_own(
    command, url, relay, keys_under, plain_client, tmp_path
):
    prefix, formats = url.split("/", 3)[3], ("raw", "tfrecord", "lmdb")
    for key in ("/theirs", "/formatbench-0123456789abcdef/a", "-old/b"):
        plain_client.put_object(Bucket=s3_server.BUCKET, Key=prefix + key, Body=b"x")
    before = keys_under(url)
    flags = [word for format in formats for word in ("-f", format)]
    process = command(
        "run",
        *DATASET_FLAGS,
        *flags,
        *WORKLOAD_FLAGS,
        "--access",
        "sequential,shuffled",
        "--quick",
        "--dir",
        url,
    )
    assert (process.returncode, keys_under(url)) == (0, before), process.stderr
    result = load_result(tmp_path / "out.json")
    assert (result.machine.remote, {read.cache for read in result.reads}) == ("s3", {"unknown"})
    # As a run writes its stores: without checksums, which a format that is copied first would fetch too.
    with mock.patch.object(passes, "add_checksums", lambda store, *_: store.manifest):
        for format in formats:
            assert command("convert", *DATASET_FLAGS, f"{url}/{format}", "-f", format).returncode == 0
    cases = [read for read in result.reads if not read.is_limit]
    assert len(cases) == 6
    for case in cases:
        store = Store.load(f"{url}/{case.format}")
        relay.get_counts(reset=True)
        sampler = Sampler.from_store(
            store, batch_size=16, shuffle=case.access == "shuffled", seed=result.settings.seed
        )
        with store.open() as reader:
            list(sampler.read_batches(reader, 0))
        relay_counts, epoch = relay.get_counts(), case.epoch_traffic
        assert (case.copy_first, epoch.requests, epoch.bytes) == (
            case.format == "lmdb",
            relay_counts["requests"],
            relay_counts["bytes"],
        ), case
        for trial in case.trials:
            assert trial.traffic.requests > trial.traffic.retries == 0
            if trial.epoch_share == 1:
                assert trial.traffic.bytes == trial.passes * relay_counts["bytes"]


def test_each_failure_keeps_finished_trials_and_the_run_resumes(
    command, url, relay, keys_under, tmp_path, monkeypatch
):
    pending_faults, save = {1: "deny", 2: "vanish"}, Run.save_result

    def save_and_fail(run, output):
        save(run, output)
        if fault := pending_faults.pop(sum(len(read.trials) for read in run.result.reads), None):
            relay.set_behavior(fault=fault)

    def load_trials():
        return [trial for read in load_result(tmp_path / "out.json").reads for trial in read.trials]

    def assert_stopped(message, kept_trials, process):
        relay.set_behavior()
        (error,) = [line for line in process.stderr.splitlines() if line.startswith("Error")]
        assert (process.returncode, message in error, len(load_trials())) == (2, True, kept_trials), (
            process.stderr
        )
        return error

    monkeypatch.setattr(Run, "save_result", save_and_fail)
    resume = partial(command, "run", "--resume", "-o", "out.json", "--no-report", "--dir")
    first = (
        "run",
        *DATASET_FLAGS,
        "-f",
        "raw",
        *WORKLOAD_FLAGS,
        "--access",
        "sequential",
        "--rounds",
        2,
        "--no-report",
    )
    error = assert_stopped("denied", 1, command(*first, "--dir", url))
    leftover_prefixes = {key.split("/")[1] for key in keys_under(url)}
    assert [f"{url}/{name}/ could not be removed" in error for name in leftover_prefixes] == [True]
    with s3_server.connect_to_port(relay.port, AWS_ACCESS_KEY_ID=None, AWS_SECRET_ACCESS_KEY=None):
        assert_stopped("no credentials", 1, resume(url))
    assert_stopped("no bucket called absent", 1, resume("s3://absent/runs"))
    assert_stopped("could not be reached", 2, resume(url))
    kept_trials, before = load_trials(), keys_under(url)
    assert resume(url).returncode == 0
    assert (len(load_trials()), all(trial in load_trials() for trial in kept_trials), keys_under(url)) == (
        4,
        True,
        before,
    )


def test_target_throughput_is_measured_shuffled_and_buffered_with_the_loaders_requests(
    command, url, relay, tmp_path
):
    flags = ("-f", "raw", "--through", "loader", "--need", 10, "--workers", 2, "--buffer", 32, "--quick")
    process = command("run", *DATASET_FLAGS, *flags, *WORKLOAD_FLAGS[2:], "--no-report", "--dir", url)
    assert process.returncode == 0, process.stderr
    assert command("convert", *DATASET_FLAGS, f"{url}/raw", "-f", "raw").returncode == 0
    cases = load_result(tmp_path / "out.json").reads
    assert [(case.access, case.cache) for case in cases] == [("shuffled", "unknown"), ("buffered", "unknown")]
    for case in cases:
        # Prefetching into the next epoch would add requests that are not this epoch's.
        no_lookahead = mock.patch.object(Loader, "_isolates_loops", True)
        with no_lookahead, Loader(f"{url}/raw", **case.loader_keywords) as loader:
            relay.get_counts(reset=True)
            assert sum(len(batch["id"]) for batch in loader) == 96
        assert case.epoch_traffic.requests == relay.get_counts()["requests"]
        assert case.trials[0].traffic.requests
        assert case.shuffle.quality > 0
