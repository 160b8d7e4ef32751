"""Does a measuring process's imports once, and then forks one for each request of `forks.py`."""

import gc
import importlib
import os
import pkgutil
import sys
import tempfile
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle

from formatbench.benchmark.drivers import DRIVERS
from formatbench.benchmark.worker import main as worker
from formatbench.errors import UnsupportedError
from formatbench.formats.library import Library

PRELOADED_MODULES = (
    *("benchmark.worker.trial", "benchmark.plugin_check", "stores.verify", "stores.size_breakdown"),
    *("formats.float32", "formats.jpeg", "formats.hdf5", "formats.tfrecord.adapter"),
)
# None that starts a thread as it loads, as Lance does.
LIBRARIES = {
    "tuned": ("pyarrow.compute", "pyarrow.parquet", "webdataset", "zarr"),
    "ordinary": ("torch",),
}


def preload_modules(kind):
    for name in PRELOADED_MODULES:
        importlib.import_module(f"formatbench.{name}")
    for name in DRIVERS.values():
        pkgutil.resolve_name(name)
    Library.blocks_optional_imports, finders = kind == "tuned", sys.meta_path.copy()
    for name in LIBRARIES[kind] + ("s3fs",) * ("FSSPEC_S3" in os.environ):
        with suppress(UnsupportedError):
            Library(name, name).load()
    sys.meta_path[:] = finders
    gc.freeze()


def start_process(requests, directory, environment):
    channel, log = recv_handle(requests), recv_handle(requests)
    detached, detaching = os.pipe()
    if pid := os.fork():
        for descriptor in (channel, log, detaching):
            os.close(descriptor)
        # The runner signals the process's group, so that must exist first.
        os.read(detached, 1)
        os.close(detached)
        return pid
    try:
        os.setsid()
        for stream in (1, 2):
            os.dup2(log, stream)
        for descriptor in (log, detached, detaching):
            os.close(descriptor)
        requests.close()
        os.chdir(directory)
        os.environ.clear()
        os.environ.update(environment)
        tempfile.tempdir = None
        worker.main(channel)
    except SystemExit as error:
        os._exit(error.code if isinstance(error.code, int) else int(error.code is not None))
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def reap_process(requests, pid, flags):
    ended_pid, status = os.waitpid(pid, flags)
    return os.waitstatus_to_exitcode(status) if ended_pid else None


def main(descriptor, kind):
    preload_modules(kind)
    requests = Connection(int(descriptor))
    with suppress(EOFError, ConnectionError):
        while True:
            name, *arguments = requests.recv()
            requests.send({"start": start_process, "reap": reap_process}[name](requests, *arguments))
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
