"""A Dask cluster of two workers on loopback."""

import os
import signal
import tempfile
import threading
import time
from types import SimpleNamespace

import psutil
import pytest
from msgspec.structs import replace

from formatbench.benchmark.cluster import agent
from formatbench.benchmark.cluster import hosts as cluster
from formatbench.benchmark.disk_space import check_host_space
from formatbench.benchmark.run import Run
from formatbench.errors import InputError
from formatbench.results.file import load_result
from formatbench.results.schema import Request
from runs import BAD_FORMAT_PREFIX, TinyDataset, make_case, run_cli_subprocess

distributed = pytest.importorskip("distributed")


@pytest.fixture(scope="module")
def local_cluster():
    with cluster.connect_cluster("local", 2) as hosts:
        yield hosts


@pytest.fixture
def hosts(local_cluster):
    local_cluster._client.wait_for_workers(2, timeout=60)
    return cluster.Cluster(local_cluster._client, 2)


def run_on_cluster(directory, hosts, /, **request):
    (directory / "scratch").mkdir()
    request = Request(**{"rounds": 1, "writes": 1, "batch_size": 8, "formats": ("raw",)} | request)
    run = Run(request, [TinyDataset(count=96)], directory / "scratch", "test", cluster=hosts)
    run.result.settings = replace(run.result.settings, trial_seconds=0.0, pass_seconds=30.0)
    run.measure(directory / "result.json", 60, lambda activity, fraction: None)
    return run.result


def list_measuring_processes():
    processes = []
    for process in psutil.Process().children(recursive=True):
        try:
            processes += [process] * ("formatbench.benchmark.worker.main" in process.cmdline())
        except psutil.Error:
            continue
    return processes


def test_local_cluster_listens_only_on_loopback_and_keeps_the_allocator_settings(local_cluster):
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    listening = [
        item for process in processes for item in process.net_connections() if item.status == "LISTEN"
    ]
    assert {item.laddr.ip for item in listening} == {"127.0.0.1"}
    assert "MALLOC_TRIM_THRESHOLD_" not in os.environ


def test_hosts_share_an_epoch_and_each_evicts(cold_folder, hosts):
    result = run_on_cluster(
        cold_folder, hosts, hosts=(1, 2), workers=(2,), access=("sequential",), cache=("cold", "warm")
    )
    assert len({host.machine for host in result.hosts}) == 1 < len({host.name for host in result.hosts})
    cases = [read for read in result.reads if read.hosts == 2 and read.trials]
    assert len(cases) == 4
    for case in cases:
        (trial,) = case.trials
        assert [(item.host, item.samples) for item in trial.workers] == [(0, 24), (0, 24), (1, 24), (1, 24)]
        assert trial.start_skew_seconds is not None
        assert case.cache == "warm" or trial.disk_bytes > trial.stored_bytes / 2
    assert not list_measuring_processes()


@pytest.fixture
def stalling_format(tmp_path, hosts):
    """A format that stalls mid-pass, after which its Dask worker is killed."""
    signal_file = tmp_path / "stalled"

    def kill_stalled_worker():
        for _ in range(1200):
            if signal_file.exists() and (pid := signal_file.read_text()):
                os.kill(psutil.Process(int(pid)).ppid(), signal.SIGKILL)
                return
            time.sleep(0.05)

    threading.Thread(target=kill_stalled_worker, daemon=True).start()
    return f"{BAD_FORMAT_PREFIX}StallsOnce:signal={signal_file}"


def test_a_trial_in_which_a_worker_died_is_void_and_run_again(tmp_path, hosts, stalling_format):
    formats = ("raw", stalling_format)
    result = run_on_cluster(
        tmp_path, hosts, formats=formats, hosts=(2,), access=("sequential",), cache=("warm",)
    )
    assert [(read.status, len(read.trials)) for read in result.reads] == [("ok", 1)] * 3
    assert [len(read.void_trials) for read in result.reads] == [0, 1, 0]
    assert result.reads[1].void_trials[0].startswith("round 1 of 1: the Dask worker at tcp://127.0.0.1")
    assert not list_measuring_processes()


def test_lost_host_stops_the_run_and_keeps_the_void_trial(tmp_path, hosts, stalling_format, monkeypatch):
    monkeypatch.setattr(cluster, "_RESTART_TIMEOUT_SECONDS", 0)
    with pytest.raises(InputError, match="has left the cluster"):
        run_on_cluster(
            tmp_path, hosts, formats=(stalling_format,), hosts=(2,), access=("sequential",), cache=("warm",)
        )
    case = load_result(tmp_path / "result.json").reads[0]
    assert (case.status, case.trials, len(case.void_trials)) == ("ok", [], 1)


def test_other_versions_are_refused(hosts, monkeypatch):
    local_versions = agent.get_versions()
    monkeypatch.setattr(agent, "get_versions", lambda: local_versions | {"numpy": "0.1"})
    with pytest.raises(InputError, match=rf"numpy {local_versions['numpy']} there, 0\.1 here"):
        cluster.Cluster(hosts._client, 2)


def test_too_few_hosts_and_storage_that_is_not_shared_are_refused(tmp_path, hosts):
    with pytest.raises(InputError, match="needs 3 of the cluster's workers, and it has 2"):
        cluster.Cluster(hosts._client, 3)
    with pytest.raises(InputError, match="a directory that all hosts share"):
        hosts.check_shared_storage(str(tmp_path), "absent")


def test_host_without_space_for_copies_is_rejected(hosts):
    case = make_case("lmdb", [1], copy_first=True, workers=2, hosts=2)
    store = SimpleNamespace(record=SimpleNamespace(id=case.store), estimated_bytes=1)
    plans = [SimpleNamespace(stores=[store], reads=[case])]
    check_host_space(hosts, plans)
    store.estimated_bytes = 10**15
    with pytest.raises(InputError, match=r"4,000,000,000 MB in .* of the host"):
        check_host_space(hosts, plans)


def test_the_command_reads_on_a_cluster_at_an_address(tmp_path, hosts):
    flags = ["--scheduler", hosts._client.scheduler.address, "--access", "sequential", "--no-report"]
    process = run_cli_subprocess(
        "run", "digits", "-f", "raw", "--quick", "-o", "r.json", *flags, cwd=tmp_path
    )
    assert process.returncode == 0, process.stderr
    assert {read.hosts for read in load_result(tmp_path / "r.json").reads if read.trials} == {1, 2}
    assert "one machine" in process.stdout


def test_a_local_cluster_leaves_no_files(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", None)
    with cluster.connect_cluster("local", 1):
        assert list(tmp_path.iterdir())
    assert list(tmp_path.iterdir()) == []


def test_local_cluster_workers_survive_sigint_and_sighup():
    with cluster.connect_cluster("local", 1) as hosts:
        before = hosts._client.run(os.getpid)
        for pid in before.values():
            os.kill(pid, signal.SIGINT)
            os.kill(pid, signal.SIGHUP)
        assert hosts._client.run(os.getpid) == before
