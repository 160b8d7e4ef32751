"""Encode, load and validate result files."""

import json
import math
from collections import Counter
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from formatbench.errors import InputError
from formatbench.results.migrations import migrate_result
from formatbench.results.schema import SCHEMA_VERSION, Result


class _Version(msgspec.Struct):
    schema: int


def encode_result(result: Result) -> bytes:
    """Return the content of a result file. It is meant to be shared, so it omits the crops of images."""
    if result.search and result.search.crops:
        result = replace(result, search=replace(result.search, crops=[]))
    try:
        return msgspec.json.format(msgspec.json.encode(result), indent=1) + b"\n"
    except UnicodeEncodeError:
        # Python's own encoder is far slower, but escapes file names that are not valid UTF-8.
        return json.dumps(msgspec.to_builtins(result), indent=1).encode() + b"\n"


def read_json(path: Path) -> Any:
    """Parse the JSON in `path`. Raise `ValueError` for NaN or infinity, which `json` accepts by default."""
    return json.loads(path.read_bytes(), parse_float=_parse_finite_float, parse_constant=_parse_finite_float)


def load_result(path: Path) -> Result:
    if not path.is_file():
        raise InputError(f"{path} is not a file. Give the JSON file that `formatbench run` wrote.")
    try:
        content = read_json(path)
        version = msgspec.convert(content, _Version).schema
        result = msgspec.convert(migrate_result(content), Result) if version <= SCHEMA_VERSION else None
    except (ValueError, msgspec.ValidationError, RecursionError) as error:
        raise _build_invalid_result_error(path, str(error)) from None
    if result is None:
        raise InputError(f"{path} has schema {version}, newer than this formatbench reads. Upgrade it.")
    if violation := next(_iter_violations(result), None):
        raise _build_invalid_result_error(path, violation)
    return result


def _iter_violations(result: Result) -> Iterator[str]:
    """Yield a message for each invariant that `result` violates and that its types cannot express."""
    datasets = [dataset.name for dataset in result.datasets]
    stores = {store.id: store for store in result.stores}
    try:
        datetime.fromisoformat(result.started)
    except ValueError:
        yield f"it was started at '{result.started}', which is not a time"
    if result.settings.seed < 0:
        yield "its seed is negative"
    yield from _describe_duplicates("the dataset", datasets)
    yield from _describe_duplicates("the store", [store.id for store in result.stores])
    for name in {store.dataset for store in result.stores} | {read.dataset for read in result.reads}:
        if name not in datasets:
            yield f"the dataset '{name}' is used but not listed"
    for store in result.stores:
        if store.verified and not (store.bytes > 0 and store.write_seconds):
            yield f"the store '{store.id}' is verified but was never written"
    for read in result.reads:
        if min(read.workers, read.hosts, read.batch_size) < 1:
            yield f"a case of '{read.store}' has no workers, hosts or batch size"
        if read.status == "ok" and not read.form:
            yield f"a case of '{read.store}' has no form"
        if read.has_store and read.store not in stores:
            yield f"the store '{read.store}' is used but not listed"
        elif read.has_store and read.format != stores[read.store].format:
            yield f"a case of '{read.store}' has another format than its store"
        rounds = [str(trial.round) for trial in read.trials]
        yield from _describe_duplicates(f"in a case of '{read.store}', round", rounds)
        if any(min(t.round, t.bytes, t.stored_bytes, t.disk_bytes or 0, t.passes) < 0 for t in read.trials):
            yield f"a trial of '{read.store}' holds a negative count"
    for (store_id, _), count in Counter((read.store, read.workload) for read in result.reads).items():
        if count > 1:
            yield f"a case of '{store_id}' is listed twice"


def _describe_duplicates(kind: str, names: list[str]) -> Iterator[str]:
    return (f"{kind} '{name}' is listed twice" for name, count in Counter(names).items() if count > 1)


def _parse_finite_float(text: str) -> float:
    if not math.isfinite(index := float(text)):
        raise ValueError(f"it holds {text}, which is not a number")
    return index


def _build_invalid_result_error(path: Path, cause: str) -> InputError:
    return InputError(f"{path} is not a valid result file ({cause}). Give one that `formatbench run` wrote.")
