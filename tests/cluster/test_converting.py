"""`convert --scheduler`, from S3 to S3, with each Dask worker on a network of its own."""

import os
import secrets
import subprocess
import sys
from pathlib import Path

import pytest

import s3_server
from saved_runs import run_in_process
from skips import NotApplicable
from source_files import make_image_bytes, write_files

pytest.importorskip("distributed")


def run_ip(*arguments):
    subprocess.run(["ip", *arguments], check=True, capture_output=True)


@pytest.fixture
def namespaces():
    """A hub, and two hosts on its bridge. None has a route to anywhere else."""
    if os.geteuid():
        raise NotApplicable("only root can make network namespaces")
    names = hub, *hosts = [f"formatbench-{secrets.token_hex(4)}" for _ in range(3)]
    try:
        for name in names:
            run_ip("netns", "add", name)
            run_ip("-n", name, "link", "set", "lo", "up")
        run_ip("-n", hub, "link", "add", "hub", "up", "type", "bridge")
        run_ip("-n", hub, "address", "add", "10.99.0.1/24", "dev", "hub")
        for index, host in enumerate(hosts, 2):
            run_ip(
                "-n",
                hub,
                "link",
                "add",
                f"to{index}",
                "up",
                "master",
                "hub",
                "type",
                "veth",
                "peer",
                "eth",
                "netns",
                host,
            )
            run_ip("-n", host, "address", "add", f"10.99.0.{index}/24", "dev", "eth")
            run_ip("-n", host, "link", "set", "eth", "up")
        yield names
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], capture_output=True)


@pytest.mark.needs("ip")
def test_a_worker_that_is_killed_changes_nothing_in_the_store(namespaces, tmp_path):
    if not s3_server.is_installed():
        pytest.skip(s3_server.NOT_INSTALLED_REASON)
    script, (hub, *hosts) = Path(__file__).with_name("converting_on_hosts.py"), namespaces
    environment = os.environ | {"PYTHONPATH": str(script.parents[1]), "TMPDIR": str(tmp_path)}
    command = ["ip", "netns", "exec", hub, sys.executable, script, *hosts]
    process = subprocess.run(
        command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=300
    )
    assert process.returncode == 0, process.stderr


def test_an_address_with_no_scheduler_is_named_before_any_work(tmp_path):
    write_files(tmp_path, {"in/a.jpg": make_image_bytes()})
    process = run_in_process("convert", "in", "out", "-f", "raw", "--scheduler", "nonsense://", cwd=tmp_path)
    assert (process.returncode, "No Dask scheduler" in process.stderr, os.listdir(tmp_path)) == (
        2,
        True,
        ["in"],
    )
