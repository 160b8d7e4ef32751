"""A real S3 server on loopback, with dummy keys, and a counting relay in front of it.

    with run_seaweedfs() as port, Relay(port) as relay, connect_to_port(relay.port):
        relay.set_behavior(delay=0.02)
        ...  # s3://bench/... now goes through the relay
        relay.get_counts()["requests"]

A script outside tests/ imports this after putting that directory on `sys.path`.
"""

import json
import os
import random
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest import mock

import psutil

BUCKET = "bench"
KEY, SECRET = "DUMMYKEYFORTESTS", "dummy-secret-for-tests"
READER_KEY, READER_SECRET = "DUMMYREADERFORTESTS", "dummy-reader-secret"
LOOPBACK = "127.0.0.1"
NOT_INSTALLED_REASON = "needs SeaweedFS's `weed` on PATH (conda-forge has it, as seaweedfs)"
_STARTUP_TIMEOUT_SECONDS = 90
_IDENTITIES = [
    ("test", KEY, SECRET, ["Admin", "Read", "Write", "List"]),
    ("reader", READER_KEY, READER_SECRET, ["Read", "List"]),
]


def is_installed():
    return shutil.which("weed") is not None


def create_client_environment(port):
    """All that a client needs. With these it reads no file of the user's, and asks no other address."""
    return {
        "AWS_ENDPOINT_URL": f"http://{LOOPBACK}:{port}",
        "AWS_REGION": "us-east-1",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ALLOW_HTTP": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "BOTO_CONFIG": os.devnull,
        "FSSPEC_CONFIG_DIR": os.devnull,
    }


def _create_clean_environment():
    return {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("AWS_", "FSSPEC_")) and not name.lower().endswith("_proxy")
    }


@contextmanager
def connect_to_port(port, *, timeout_seconds=None, **changes):
    """Point this process and its children at a port on loopback. A change to None unsets a variable."""
    import fsspec.config

    from formatbench.storage.remote.event_loop import close_clients

    s3 = {"config_kwargs": {"read_timeout": timeout_seconds}} if timeout_seconds else {}
    environment = (
        _create_clean_environment()
        | create_client_environment(port)
        | {"FSSPEC_S3": json.dumps(s3)}
        | changes
    )
    with (
        mock.patch.dict(
            os.environ, {name: value for name, value in environment.items() if value}, clear=True
        ),
        mock.patch.dict(fsspec.config.conf, {"s3": s3}, clear=True),
    ):
        close_clients()
        try:
            yield
        finally:
            close_clients()


def create_botocore_client(port, timeout_seconds=30):
    """Return a botocore client, to inspect the server without going through formatbench."""
    import botocore.config
    import botocore.session

    with mock.patch.dict(
        os.environ, _create_clean_environment() | create_client_environment(port), clear=True
    ):
        config = botocore.config.Config(
            retries={"total_max_attempts": 1}, read_timeout=timeout_seconds, proxies={}
        )
        endpoint = create_client_environment(port)["AWS_ENDPOINT_URL"]
        return botocore.session.Session().create_client("s3", endpoint_url=endpoint, config=config)


@contextmanager
def run_seaweedfs():
    """Start SeaweedFS with one empty bucket, and give the port of its S3 service."""
    with (
        tempfile.TemporaryDirectory(prefix="seaweed-") as directory,
        Path(directory, "log").open("wb") as log,
    ):
        identities = [
            {"name": name, "credentials": [{"accessKey": key, "secretKey": secret}], "actions": actions}
            for name, key, secret, actions in _IDENTITIES
        ]
        Path(directory, "s3.json").write_text(json.dumps({"identities": identities}))
        names = [
            f"{service}.port{kind}"
            for service in ("s3", "master", "volume", "filer")
            for kind in ("", ".grpc")
        ]
        ports = _find_free_ports(len(names))
        command = [
            *("weed", "server", f"-dir={directory}", f"-ip={LOOPBACK}", f"-ip.bind={LOOPBACK}"),
            *("-master.telemetry=false", "-master.peers=none", "-master.volumeSizeLimitMB=256"),
            *(
                "-volume.max=100",
                "-volume.preStopSeconds=0",
                "-filer",
                "-s3",
                "-s3.port.iceberg=0",
                "-s3.iam=false",
                "-s3.config=s3.json",
            ),
            *(f"-{name}={port}" for name, port in zip(names, ports, strict=True)),
            *(f"-{service}.localSocket={directory}/{service}.sock" for service in ("filer", "s3")),
        ]
        # Left to itself, it spends much of a small request's time collecting garbage.
        environment = _create_clean_environment() | {"GOGC": "1000", "GOMEMLIMIT": "1GiB"}
        server = subprocess.Popen(command, cwd=directory, stdout=log, stderr=log, env=environment)
        try:
            _wait_until_writable(server, ports[0], Path(log.name))
            yield ports[0]
        finally:
            server.kill()
            server.wait()
            for name, port in zip(names, ports, strict=True):
                Path(f"/tmp/seaweedfs-{name.partition('.')[0]}-grpc-{port}.sock").unlink(missing_ok=True)


def measure_volume_bytes(port):
    """Return the bytes stored by the server that this process started on `port`."""
    (server,) = (child for child in psutil.Process().children() if f"-s3.port={port}" in child.cmdline())
    return sum(file.stat().st_size for file in Path(server.cwd()).glob("*.dat"))


def _find_free_ports(count):
    """Return ports below the ephemeral range, where an outgoing connection could take one first."""
    ports = []
    for port in random.SystemRandom().sample(range(20_000, 32_000), 1000):
        with suppress(OSError), socket.create_server((LOOPBACK, port)):
            ports.append(port)
        if len(ports) == count:
            return ports
    raise RuntimeError("There are no free ports on loopback.")


def _wait_until_writable(server, port, log):
    from botocore.exceptions import BotoCoreError, ClientError

    client, deadline = create_botocore_client(port, 1), time.monotonic() + _STARTUP_TIMEOUT_SECONDS
    while server.poll() is None and time.monotonic() < deadline:
        try:
            if not client.list_buckets()["Buckets"]:
                client.create_bucket(Bucket=BUCKET)
            client.put_object(Bucket=BUCKET, Key="ready", Body=bytes(1 << 16))
            client.delete_object(Bucket=BUCKET, Key="ready")
            return
        except BotoCoreError, ClientError:
            time.sleep(0.1)
    raise RuntimeError(f"SeaweedFS did not start:\n{log.read_text()[-2000:]}")


class Relay:
    """`s3_relay` in a process of its own, in front of a port on loopback.

    With a file that holds a certificate and its key, it speaks TLS.
    """

    def __init__(self, upstream, *certificate):
        command = [
            sys.executable,
            str(Path(__file__).with_name("s3_relay.py")),
            *map(str, [upstream, *_find_free_ports(1), *certificate]),
        ]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self.port = self._send_command()["port"]

    def set_behavior(self, delay=0, fault=None, after=0, times=None, demand=None, region=None):
        """Add `delay` seconds to each request. Let `after` pass, then give `times` (or all) a fault.

        The faults: `busy` (503), `deny` (403), `reset`, `cut` (half an answer), `silent`, and `vanish`,
        which drops every connection and refuses new ones until the next call.

        A request is denied unless a header holds `demand`, and redirected unless it is signed for `region`.
        """
        self._send_command(delay=delay, fault=fault, after=after, times=times, demand=demand, region=region)

    def get_counts(self, reset=False):
        """`requests`, `bytes` of files fetched, bytes `uploaded` and `most_at_once`, since the last reset."""
        response = self._send_command(reset=reset)
        return {name: response[name] for name in ("requests", "bytes", "uploaded", "most_at_once")}

    def get_log(self):
        """The method, path and range of each request since the last reset."""
        return self._send_command(log=True)["log"]

    def _send_command(self, **command):
        print(json.dumps(command), file=self._process.stdin, flush=True)
        return json.loads(self._process.stdout.readline())

    def __enter__(self):
        return self

    def __exit__(self, *details):
        self._process.kill()
        self._process.communicate()
