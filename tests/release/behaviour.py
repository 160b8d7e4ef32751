"""The part of the public surface that is found by running the commands: exit codes, and the keys of JSON."""

import json
import shutil
import tempfile
from functools import cache
from pathlib import Path

import msgspec
from msgspec import inspect

from forks import use_fork_server
from formatbench.claims.finding import Finding
from formatbench.cli.app import app
from formatbench.regression.comparison import Comparison
from formatbench.regression.history import History
from formatbench.results.loader_gate import EXIT_CODES, LoaderResult
from formatbench.results.schema import Result
from formatbench.stores.manifest import Manifest
from formatbench.tfrecord import TFRecordWriter
from saved_runs import run_in_process, write_benchmarks

TESTS = Path(__file__).parents[1]
SMALL = "thumbs --samples 8"
# Each exit code of each command. They run in this order, in one folder.
COMMANDS = (
    "--version",
    f"run {SMALL} --dry-run",
    f"run {SMALL} -f crashes.py:Format --quick --no-report",
    "run no-such-data",
    "report result.json loader.json",
    f"convert {SMALL} store -f tfrecord:pixels=int64",
    f"convert {SMALL} store -f raw",
    f"convert {SMALL} other -f bad.py:Dropping",
    f"convert {SMALL} other -f interrupted.py:Format",
    f"inspect {SMALL} --json",
    f"inspect {SMALL} --list",
    "inspect numbers.tfrecord --json",
    "inspect shards --json",
    "inspect no-such-data",
    "verify store --json",
    "verify no-such-store",
    "tune no-such-data",
    "explain store --json",
    "explain no-such-store",
    "formats",
    "formats --check unsound.py:Unsound:fault=rounds",
    "formats --check no-such-format",
    "claims --only 3 --json --no-report",
    "claims --only 99",
    "loader data.py:batches --seconds 0.005 --json",
    "loader data.py:batches --seconds 0.005 --base-arg count=10",
    "loader data.py:absent",
    "compare result.json result.json --json --benchmark-json exported.json",
    "compare loader.json loader.json",
    "compare runs/base.json runs/tenfold.json",
    "compare runs/base.json runs/a-little-slower.json",
    "compare result.json other-data.json",
    "compare result.json absent.json",
    "history runs --json",
    "history no-such-folder",
)
TYPED_OUTPUTS = {"claims": list[Finding], "loader": LoaderResult, "compare": Comparison, "history": History}
TYPED_FILES = {"result file": Result, "manifest": Manifest}
# The keys of these objects are the user's own names, or a format's.
OPEN_ENDED = (
    "classes",
    "labels",
    "splits",
    "image_types",
    "features",
    "feature_lists",
    "records_by_file",
    "measured",
    "versions",
    "options",
)
FILES = {
    "data.py": "def batches(count=30): return [[0]] * count",
    "interrupted.py": "raise KeyboardInterrupt",
    "crashes.py": "from formatbench.formats.raw import Raw\nclass Format(Raw):\n  def write(*_): 1 / 0",
    "bad.py": (TESTS / "bad_formats.py").read_text(),
    "unsound.py": (TESTS / "unsound_formats.py").read_text(),
}
JSON_TYPES = {bool: "true or false", int: "a number", float: "a number", str: "text"}
SIMPLE_TYPES = {inspect.BoolType: bool, inspect.IntType: int, inspect.FloatType: float, inspect.StrType: str}


def write_inputs(directory):
    shutil.copytree(TESTS / "release/fixtures/v1", directory, dirs_exist_ok=True)
    for name, text in FILES.items():
        (directory / name).write_text(text)
    result = json.loads((directory / "result.json").read_text())
    result["datasets"][0]["fingerprint"] = "v1:other"
    (directory / "other-data.json").write_text(json.dumps(result))
    for day, (name, seconds) in enumerate({"base": 1, "a-little-slower": 1.1, "tenfold": 10}.items(), 1):
        write_benchmarks(directory / "runs" / f"{name}.json", {"read": seconds}, day)
    with TFRecordWriter(directory / "numbers.tfrecord") as writer:
        writer.write({"label": 1, "name": "cat"})
    (directory / "shards").mkdir()
    for name in ("a.tfrecord", "b.tfrecord"):
        shutil.copy(directory / "numbers.tfrecord", directory / "shards" / name)


@cache
def run_commands():
    """What each command did, and the file that --benchmark-json wrote."""
    mistakes = [f"{command.callback.__name__} --no-such-flag" for command in app.registered_commands]
    with tempfile.TemporaryDirectory() as directory, use_fork_server():
        write_inputs(Path(directory))
        completed = {line: run_in_process(*line.split(), cwd=directory) for line in (*COMMANDS, *mistakes)}
        return completed, json.loads(Path(directory, "exported.json").read_text())


def iter_exit_codes():
    yield from (
        f"formatbench {line} exits with {completed.returncode}"
        for line, completed in run_commands()[0].items()
    )
    yield from (f"a gate's outcome '{outcome}' exits with {code}" for outcome, code in EXIT_CODES.items())


def iter_json_keys():
    completed, exported = run_commands()
    for name, kind in TYPED_FILES.items():
        yield from _iter_declared_keys(f"{name}: ", inspect.type_info(kind))
    yield from _iter_observed_keys("--benchmark-json: ", exported)
    for line, done in completed.items():
        command, *words = line.split()
        if "--list" in words:
            yield from _iter_observed_keys(f"{command} --list: ", json.loads(done.stdout.splitlines()[0]))
        elif "--json" in words:
            content = json.loads(done.stdout)
            yield from _iter_observed_keys(f"{command} --json: ", content)
            if command in TYPED_OUTPUTS:
                # Its type also has the keys that this one output leaves out.
                msgspec.convert(content, TYPED_OUTPUTS[command])
                yield from _iter_declared_keys(
                    f"{command} --json: ", inspect.type_info(TYPED_OUTPUTS[command])
                )


def _iter_declared_keys(path, kind):
    if isinstance(kind, inspect.StructType | inspect.DataclassType):
        for field in kind.fields:
            yield f"{path}.{field.encode_name}"
            yield from _iter_declared_keys(f"{path}.{field.encode_name}", field.type)
    elif isinstance(kind, inspect.UnionType):
        yield from (line for member in kind.types for line in _iter_declared_keys(path, member))
    elif isinstance(kind, inspect.CollectionType):
        yield from _iter_declared_keys(f"{path}[]", kind.item_type)
    elif isinstance(kind, inspect.DictType):
        yield from _iter_declared_keys(f"{path}.*", kind.value_type)
    elif isinstance(kind, inspect.LiteralType):
        yield from (f"{path} may be {json.dumps(value)}" for value in kind.values)
    elif type(kind) in SIMPLE_TYPES:
        yield f"{path} may be {JSON_TYPES[SIMPLE_TYPES[type(kind)]]}"


def _iter_observed_keys(path, value):
    if isinstance(value, dict):
        for key, item in value.items():
            inner = f"{path}.{'*' if path.rpartition('.')[2] in OPEN_ENDED else key}"
            yield inner
            yield from _iter_observed_keys(inner, item)
    elif isinstance(value, list):
        yield from (line for item in value for line in _iter_observed_keys(f"{path}[]", item))
    elif value is not None:
        yield f"{path} may be {JSON_TYPES[type(value)]}"
