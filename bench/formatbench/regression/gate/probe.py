"""Run one loader in this process, on the parent's commands of when and how much to read.

Run as `python probe.py SOCKET REQUEST`. It needs only the standard library of Python 3.8 or later, and stays
one file, because it runs in environments that have no formatbench.

Each side sends lines of JSON. After each response the probe suspends its whole process group, so that a
prefetching loader gains nothing while it waits. Times come from a clock that the parent shares.
"""

from __future__ import annotations

import importlib.util
import json
import math
import os
import signal
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

# Waits are counted in bins 1% wide, so that an endless loader needs no more memory than a short one.
BINS_PER_E = 100
# Up to this many similar arrays of one length are treated as fields (image, mask), not as samples.
_MAX_FIELD_COUNT = 3


class UnusableError(Exception):
    """The target, an argument or a batch is invalid."""


def get_time() -> float:
    return time.clock_gettime(time.CLOCK_MONOTONIC)


def load_target(target: str) -> Any:
    """Return the callable that `target` names, as `module:name` or `file.py:name`."""
    location, _, name = target.rpartition(":")
    value: Any = _load_file(location) if location.endswith(".py") else _load_module(location)
    for part in name.split("."):
        if not hasattr(value, part):
            raise UnusableError(f"{location} has no '{name}'. Name a function in it.")
        value = getattr(value, part)
    if not callable(value):
        raise UnusableError(f"'{name}' is a {type(value).__name__}. Name a function that returns it.")
    return value


def _load_module(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        raise UnusableError(f"there is no module '{name}'. Install it, or write file.py:factory.") from None


def _load_file(path: str) -> Any:
    if not os.path.isfile(path):
        raise UnusableError(f"there is no file {path}. Give its path from the working directory.")
    directory, file = os.path.split(os.path.abspath(path))
    # With its own name and its directory on sys.path, spawned workers can import the module.
    sys.path.insert(0, directory)
    name = file[:-3]
    if name in sys.modules:
        if getattr(sys.modules[name], "__file__", None) == os.path.join(directory, file):
            return sys.modules[name]
        name += "_target"
    spec: Any = importlib.util.spec_from_file_location(name, os.path.join(directory, file))
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


class CheckoutFinder:
    """An import finder that redirects working tree imports, including editable installs, to a checkout."""

    def __init__(self, tree: str, checkout: str) -> None:
        self._tree, self._checkout = tree, checkout
        sys.path[:] = [self._redirect_path(entry) for entry in sys.path]

    def _redirect_path(self, path: str) -> str:
        real_path = os.path.realpath(path)
        if not real_path.startswith(self._tree + os.sep) and real_path != self._tree:
            return path
        # An untracked path, such as a virtual environment, is only a symlink to the working tree.
        redirected = self._checkout + real_path[len(self._tree) :]
        is_tracked = os.path.exists(redirected) and os.path.realpath(redirected) == redirected
        return redirected if is_tracked else path

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        finders = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        if spec is None or not spec.has_location or self._redirect_path(spec.origin or "") == spec.origin:
            return spec
        origin = self._redirect_path(spec.origin or "")
        if path is None:
            # Spawned workers inherit the path, but not this finder.
            directory = os.path.dirname(origin)
            sys.path.append(os.path.dirname(directory) if spec.submodule_search_locations else directory)
        return importlib.util.spec_from_file_location(name, origin)


def build_sample_counter(batch: Any, override: str | None) -> tuple[Callable[[Any], int], str]:
    """Return a function that counts a batch's samples, and its description. `batch` is the first batch."""
    if override and ":" in override:
        return load_target(override), f"{override}(batch)"
    if override and override.isdigit():
        size = int(override)
        return (lambda _: size), f"{size} a batch"
    if override:
        keys = tuple(int(key) if key.isdigit() else key for key in override.split(".")[1:])
    else:
        keys = next(iter(_infer_sample_counts(batch, is_top_level=True).values()), None)  # type: ignore[arg-type]
    if keys is None:
        raise UnusableError(
            f"the samples in a batch (a {type(batch).__name__}) cannot be counted, as it has no length or "
            "its fields differ in length. Say how with --count, such as --count batch.image or --count 32."
        )
    expression = "len(batch" + "".join(f"[{key!r}]" for key in keys) + ")"

    def count_samples(batch: Any) -> int:
        try:
            for key in keys:
                batch = batch[key] if hasattr(batch, "__getitem__") else getattr(batch, str(key))
            return int(batch.shape[0]) if hasattr(batch, "shape") else len(batch)
        except (LookupError, TypeError, AttributeError):
            raise UnusableError(f"{expression} does not count every batch. Say how with --count.") from None

    return count_samples, expression


def _infer_sample_counts(value: Any, is_top_level: bool = False) -> dict[int, tuple[Any, ...]]:
    """Map each plausible sample count of `value`, most likely first, to the keys of the field that has it."""
    if _is_scalar(value):
        return {}
    if isinstance(value, Mapping):
        return _find_common_counts({key: field for key, field in value.items() if not _is_scalar(field)})
    if not isinstance(value, (list, tuple)):
        return {int(value.shape[0]) if hasattr(value, "shape") else len(value): ()}
    as_fields, as_samples = _find_common_counts(dict(enumerate(value))), {len(value): ()}
    if not _is_homogeneous(value) and not all(map(_is_scalar, value)):
        return as_fields if is_top_level else {**as_fields, **as_samples}
    is_columnar = len(value) <= _MAX_FIELD_COUNT and all(
        hasattr(item, "shape") or _is_homogeneous(item) for item in value
    )
    if is_columnar or (is_top_level and isinstance(value, tuple)):
        return {**as_fields, **as_samples}
    return {**as_samples, **as_fields}


def _is_homogeneous(items: Any) -> bool:
    if not isinstance(items, (list, tuple)):
        return False
    kinds = {(type(item), len(getattr(item, "shape", ())), str(getattr(item, "dtype", ""))) for item in items}
    return len(kinds) <= 1


def _is_scalar(value: Any) -> bool:
    if hasattr(value, "shape"):
        return len(value.shape) == 0
    return isinstance(value, (str, bytes)) or not hasattr(value, "__len__")


def _find_common_counts(fields: dict[Any, Any]) -> dict[int, tuple[Any, ...]]:
    field_counts = [(key, _infer_sample_counts(field)) for key, field in fields.items()]
    return {
        count: (key, *keys)
        for key, first_counts in field_counts[:1]
        for count, keys in first_counts.items()
        if all(count in other_counts for _, other_counts in field_counts)
    }


class EpochReader:
    """Reads a loader epoch after epoch. The first batch of each epoch is excluded from steady-state time."""

    def __init__(self, request: dict[str, Any]) -> None:
        factory = load_target(request["target"])
        self._create_loader: Callable[[], Any] = lambda: factory(**request["arguments"])
        self._loader = self._create_loader()
        ready_time = get_time()
        self._batches, batch = self._start_epoch()
        first_batch_time = get_time()
        self._count_samples, counted_by = build_sample_counter(batch, request["count"])
        self._samples_read = self._get_sample_count(batch)
        self._epoch_samples: int | None = None
        self.wait_histogram: Counter[int] = Counter()
        self.startup_response = {
            "ready_at": ready_time,
            "first_at": first_batch_time,
            "samples": self._samples_read,
            "counted_by": counted_by,
        }

    def _start_epoch(self) -> tuple[Iterator[Any], Any]:
        if not hasattr(self._loader, "__iter__") and not hasattr(self._loader, "__getitem__"):
            raise UnusableError(
                f"it returned a {type(self._loader).__name__}. Return an iterable of batches."
            )
        batches = iter(self._loader)
        for batch in batches:
            return batches, batch
        raise UnusableError("it yields no batches. Check the path of its data, and its arguments.")

    def _get_sample_count(self, batch: Any) -> int:
        count = self._count_samples(batch)
        if not hasattr(count, "__index__") or count < 0:
            raise UnusableError(f"--count gave {count!r} for a batch. Make it return a number of samples.")
        return int(count)

    def _restart_epoch(self) -> int:
        try:
            self._batches, batch = self._start_epoch()
        except (UnusableError, RuntimeError):
            # The loader is single-use, like a generator.
            self._loader = self._create_loader()
            self._batches, batch = self._start_epoch()
        return self._get_sample_count(batch)

    def run_turn(self, at: float, samples: int, seconds: float, to_end: bool, timed: bool) -> dict[str, Any]:
        """Read until the total reaches `samples` and `seconds` have passed.

        `to_end` stops at the epoch's end.
        """
        previous_time, steady_samples, steady_seconds, batches = at, 0, 0.0, 0
        while (self._samples_read < samples or previous_time - at < seconds) and not (
            to_end and self._epoch_samples
        ):
            try:
                count = self._get_sample_count(next(self._batches))
            except StopIteration:
                self._epoch_samples = self._epoch_samples or self._samples_read
                self._samples_read += self._restart_epoch()
                previous_time = get_time()
                continue
            arrival_time = get_time()
            wait, previous_time = arrival_time - previous_time, arrival_time
            self._samples_read += count
            steady_samples += count
            steady_seconds += wait
            batches += 1
            if timed:
                self.wait_histogram[round(math.log(max(wait, 1e-9)) * BINS_PER_E)] += 1
        return {
            "samples": steady_samples,
            "seconds": steady_seconds,
            "batches": batches,
            "wall_seconds": previous_time - at,
            "read": self._samples_read,
            "epoch_samples": self._epoch_samples,
        }

    def get_declared_batch_count(self) -> int | None:
        try:
            return len(self._loader)
        except (TypeError, NotImplementedError):
            return None


def describe_imports() -> dict[str, Any]:
    """Return the imported files, and the versions of the distributions that they belong to."""
    files = {str(getattr(module, "__dict__", {}).get("__file__")) for module in list(sys.modules.values())}
    imported = {name.partition(".")[0] for name in sys.modules}
    from importlib import metadata

    versions = {"python": ".".join(map(str, sys.version_info[:3]))}
    for package in metadata.distributions():
        file_listing = package.read_text("top_level.txt") or package.read_text("RECORD") or ""
        if imported & {line.split("/")[0].split(".")[0] for line in file_listing.splitlines()}:
            versions.setdefault(str(package.metadata["Name"]).lower(), package.version)
    return {"versions": versions, "files": sorted(files - {"None"})}


def _build_error_response(error: BaseException) -> dict[str, Any]:
    if isinstance(error, UnusableError):
        return {"error": str(error), "unusable": True}
    import traceback

    stack = traceback.extract_tb(error.__traceback__)
    frames = [frame for frame in stack if frame.filename != __file__ and not frame.filename.startswith("<")]
    library_prefixes = sys.prefix, sys.base_prefix
    user_frames = [frame for frame in frames if not frame.filename.startswith(library_prefixes)] or frames
    # A worker's error comes wrapped in its traceback, whose last line is the cause.
    cause = (str(error).strip().splitlines() or [""])[-1].rstrip(".")
    error_context = f" at {user_frames[-1].filename}, line {user_frames[-1].lineno}" if user_frames else ""
    remedy = "Fix the loader, or its --arg values."
    return {"error": f"it raised {type(error).__name__}{error_context}: {cause}. {remedy}"}


def _serve_commands(channel: int, request: dict[str, Any]) -> None:
    commands = os.fdopen(os.dup(channel))

    def send_response(response: dict[str, Any]) -> None:
        line = json.dumps(response).encode() + b"\n"
        while line:
            line = line[os.write(channel, line) :]

    def respond_and_suspend(response: dict[str, Any]) -> Any:
        send_response(response)
        os.killpg(0, signal.SIGSTOP)
        return json.loads(commands.readline())

    try:
        reader = EpochReader(request)
        command = respond_and_suspend(reader.startup_response)
        while "describe" not in command:
            command = respond_and_suspend(reader.run_turn(**command))
        details = {}
        if command["describe"]:
            details = {**describe_imports(), "declared_batches": reader.get_declared_batch_count()}
        send_response({"waits": list(reader.wait_histogram.items()), **details})
    except BaseException as error:
        send_response(_build_error_response(error))


def main() -> None:
    channel, request = int(sys.argv[1]), json.loads(sys.argv[2])
    os.set_inheritable(channel, False)
    del sys.argv[1:]
    script_directory = os.path.dirname(os.path.realpath(__file__))
    sys.path[:] = [os.getcwd(), *(entry for entry in sys.path if os.path.realpath(entry) != script_directory)]
    if request["redirect"]:
        sys.meta_path.insert(0, CheckoutFinder(*request["redirect"]))
    _serve_commands(channel, request)


if __name__ == "__main__":
    main()
