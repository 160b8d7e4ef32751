"""Run by `test_converting.py` in the hub's namespace, with the names of the hosts' namespaces."""

import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import distributed

import s3_server
from formatbench.conversion.progress import PassProgress
from formatbench.storage.factory import create_location
from saved_runs import run_in_process
from source_files import make_image_bytes, make_voc_xml, write_files

HUB, FORMAT = "10.99.0.1", "tfrecord:short=32"
SOURCE, STORE = (f"s3://{s3_server.BUCKET}/{name}" for name in ("source", "store"))


def read_files(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def run_convert(*arguments):
    process = run_in_process("convert", *arguments, cwd=".")
    assert process.returncode == 0, process.stderr


def main(hosts, stack):
    scheduler = distributed.LocalCluster(
        n_workers=0, host=HUB, dashboard_address=None, scheduler_kwargs={"dashboard_address": f"{HUB}:0"}
    )
    address, workers = stack.enter_context(scheduler).scheduler_address, {}
    for index, host in enumerate(hosts, 2):
        dask = [sys.executable, "-m", "distributed.cli.dask_worker", address, "--host", f"10.99.0.{index}"]
        flags = ["--name", host, "--nthreads", "1", "--no-nanny", "--no-dashboard"]
        workers[host] = stack.enter_context(subprocess.Popen(["ip", "netns", "exec", host, *dask, *flags]))
        stack.callback(workers[host].kill)
    stack.enter_context(s3_server.connect_to_port(stack.enter_context(s3_server.run_seaweedfs())))
    stack.enter_context(mock.patch("formatbench.core.sample.STREAM_PIXELS", 2 * 640 * 480))
    for index in range(48):
        write_files(
            Path("in"),
            {
                f"{index}.jpg": make_image_bytes(640, 480, seed=index),
                f"{index}.xml": make_voc_xml(("a", 1, 1, 99, 99), size=(640, 480)),
            },
        )
    run_convert("in", SOURCE, "-f", "raw")
    run_convert(SOURCE, "alone", "-f", FORMAT, "--jobs", 1)
    scheduler.wait_for_workers(len(hosts), timeout=120)

    advance, killed = PassProgress.advance, []

    def kill_a_busy_worker(passes, samples):
        busy = [
            worker.name
            for worker in scheduler.scheduler.workers.values()
            if worker.processing or worker.has_what
        ]
        if passes._stage == "Reading" and passes._processed_samples >= 8 and busy and not killed:
            killed.append(busy[0])
            workers[busy[0]].kill()
        advance(passes, samples)

    with mock.patch.object(PassProgress, "advance", kill_a_busy_worker):
        run_convert(SOURCE, STORE, "-f", FORMAT, "--scheduler", address)
    assert len(killed) == len(scheduler.scheduler.workers) == 1
    create_location(STORE).download(Path("together"))
    assert read_files(Path("together")) == read_files(Path("alone")) != {}


if __name__ == "__main__":
    with ExitStack() as stack:
        main(sys.argv[1:], stack)
