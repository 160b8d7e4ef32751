import socket
import threading
from types import SimpleNamespace

from formatbench.benchmark import jobs
from formatbench.benchmark.runner.process import LocalProcessManager
from formatbench.benchmark.worker import main as worker
from formatbench.storage.remote import traffic


def test_remote_requests_send_heartbeats_without_blocking(monkeypatch):
    copied = threading.Event()

    def simulate_download(*_):
        # Far more than a socket holds while the runner listens to another worker.
        for _ in range(30_000):
            traffic.add_counts(requests=1)
        copied.set()
        raise ValueError("done")

    monkeypatch.setattr(traffic, "_listeners", [])
    monkeypatch.setattr(worker, "sys", SimpleNamespace(platform="any"))
    monkeypatch.setattr(worker, "_HEARTBEAT_INTERVAL_SECONDS", -1)
    monkeypatch.setattr(worker, "prepare_task", simulate_download)
    runner_socket, worker_socket = socket.socketpair()
    thread = threading.Thread(target=worker.main, args=[worker_socket.fileno()], daemon=True)
    worker_socket.detach()
    thread.start()
    with runner_socket, runner_socket.makefile("rb") as lines:
        runner_socket.sendall(jobs.encode_message(jobs.ProbeJob(store=jobs.StoreReference("", "raw", {}))))
        assert copied.wait(60)
        assert lines.readline() == jobs.encode_message(jobs.Heartbeat())
        assert b"done" in next(line for line in lines if line != jobs.encode_message(jobs.Heartbeat()))
    thread.join()


def test_the_copy_of_a_killed_process_is_removed(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    (tmp_path / ".formatbench-killed").mkdir()
    (tmp_path / ".formatbench-killed/formatbench-scratch.lock").touch()
    LocalProcessManager().close_all()
    assert not list(tmp_path.iterdir())
