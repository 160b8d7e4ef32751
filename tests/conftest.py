"""Which tests run. The slow ones, and those that need more than pip installs, wait for `--everything`."""

import compileall
import gc
import importlib.util
import os
import re
import shutil
import signal
import tempfile
from pathlib import Path

import pytest

from skips import PUBLIC_DATA_DIRECTORY, NotApplicable

pytest_plugins = ["pytester"]

TESTS = Path(__file__).parent
OPT_IN_DIRECTORIES = {TESTS / name for name in ("s3", "cluster", "browser", "examples")}
# Their conformance cases wait for `--everything`. tests/formats covers every format by default.
SLOW_FORMATS = {"lance", "parquet", "zarr"}
# So do their cases in tests of other layers, which `raw`, `tfrecord`, `hdf5` and `jpeg` represent by default.
OPT_IN_FORMATS = SLOW_FORMATS | {
    "arrow",
    "arrayrecord",
    "float32",
    "litdata",
    "lmdb",
    "mds",
    "npy",
    "webdataset",
}
LEFT_OUT = (
    "Left out: S3, Dask, Chromium, TensorFlow, PyTorch, actionlint, the docs' commands and slow tests.\n"
    "Run those too with `make test ARGS=--everything`. CONTRIBUTING.md says what to install."
)


def pytest_addoption(parser):
    parser.addoption(
        "--everything",
        action="store_true",
        help="Also run the opt-in tests, and fail any test whose program, library or data is missing.",
    )
    parser.addoption(
        "--without-public-data", action="store_true", help="With --everything, skip the public datasets."
    )


def pytest_configure(config):
    if not hasattr(config, "workerinput"):
        # Hundreds of processes import the package, and PYTHONDONTWRITEBYTECODE would have each compile it.
        compileall.compile_dir(Path(importlib.util.find_spec("formatbench").origin).parent, quiet=2)
    # NumPy starts a thread for each core as it loads, and these spin on the cores of other tests.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Each installed peer would add seconds to every run with a baseline. `--through` still selects one.
    os.environ["FORMATBENCH_NO_PEERS"] = "1"


def pytest_ignore_collect(collection_path, config):
    """pytest does not ask about a folder that is named on the command line, so that opts in too."""
    return (collection_path in OPT_IN_DIRECTORIES and not config.option.everything) or None


def pytest_collection_modifyitems(config, items):
    if not config.option.everything:
        config.hook.pytest_deselected(items=[item for item in items if _is_opt_in(item)])
        items[:] = [item for item in items if not _is_opt_in(item)]


def pytest_collection_finish():
    # What has been imported stays for good, so no later collection need walk it.
    gc.freeze()


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    if item.get_closest_marker("public_data") and not PUBLIC_DATA_DIRECTORY.is_dir():
        skip = NotApplicable if item.config.option.without_public_data else pytest.skip.Exception
        raise skip(f"the public datasets are not in {PUBLIC_DATA_DIRECTORY}; see --without-public-data")
    for marker in item.iter_markers("needs"):
        (name,) = marker.args
        if not (importlib.util.find_spec(name) or shutil.which(name)):
            pytest.skip(f"{name} is not installed")


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _fail_if_skipped((yield), collector.config)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item, call):
    report = yield
    is_platform_skip = call.when == "setup" and any(marker.args[0] for marker in item.iter_markers("skipif"))
    is_not_applicable = call.excinfo is not None and call.excinfo.errisinstance(NotApplicable)
    return report if is_platform_skip or is_not_applicable else _fail_if_skipped(report, item.config)


def pytest_terminal_summary(terminalreporter, config):
    if not config.option.everything and config.args_source != pytest.Config.ArgsSource.ARGS:
        terminalreporter.write_line(LEFT_OUT, yellow=True)


@pytest.fixture(scope="session", autouse=True)
def _signals_not_ignored():
    """`nohup` and `make test &` ignore signals, and so would every command that a test starts and signals.

    A handler that does nothing shields this process just as well, and no new program inherits it.
    """
    for number in (signal.SIGINT, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda number, frame: None)


@pytest.fixture(scope="session")
def server_port():
    """The S3 port of a SeaweedFS on loopback. It takes seconds to start, so all tests share it."""
    import s3_server

    pytest.importorskip("s3fs")
    if not s3_server.is_installed():
        pytest.skip(s3_server.NOT_INSTALLED_REASON)
    with s3_server.run_seaweedfs() as port:
        yield port


@pytest.fixture(scope="session")
def disk(tmp_path_factory, pytestconfig):
    """Makes new folders, on the first disk whose pages can be evicted, or else where pytest makes its own."""
    from formatbench.storage.local.page_cache import check_cache_eviction

    usual = tmp_path_factory.mktemp("disk")
    for path in (usual, "/var/tmp", pytestconfig.rootpath):
        if os.access(path, os.W_OK):
            with tempfile.TemporaryDirectory(prefix=".formatbench-", dir=path) as root:
                if not check_cache_eviction(Path(root)):
                    yield lambda: Path(tempfile.mkdtemp(dir=root))
                    return
    yield lambda: Path(tempfile.mkdtemp(dir=usual))


@pytest.fixture(scope="session")
def cold_disk(disk):
    """`disk`, for a test that shows nothing unless pages can be evicted."""
    from formatbench.storage.local.page_cache import check_cache_eviction

    if obstacle := check_cache_eviction(disk()):
        pytest.skip(f"no disk can be read cold: {obstacle}")
    return disk


@pytest.fixture
def cold_folder(cold_disk):
    return cold_disk()


def _is_opt_in(item):
    if any(marker.name in ("needs", "slow") for marker in item.iter_markers()):
        return True
    if item.path.parent == TESTS / "formats" or item.path.is_relative_to(TESTS / "sources"):
        return False
    opt_in_formats = SLOW_FORMATS if item.path.name == "test_testing.py" else OPT_IN_FORMATS
    return not opt_in_formats.isdisjoint(re.findall(r"\w+", item.name.partition("[")[2]))


def _fail_if_skipped(report, config):
    if config.option.everything and report.skipped and isinstance(report.longrepr, tuple):
        reason = report.longrepr[2].removeprefix("Skipped: ")
        report.outcome, report.longrepr = "failed", f"--everything cannot skip this: {reason}"
    return report
