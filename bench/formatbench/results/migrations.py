"""Convert the JSON content of a result file of an earlier release to the current schema."""

import contextlib
import shlex
from typing import Any

import msgspec

from formatbench.results.schema import SCHEMA_VERSION
from formatbench.results.workload import PLAIN_READ, StockReader

type JsonObject = dict[str, Any]

# Release 0.1.0 did not save `stock_reader`.
_STOCK_READERS = {
    "arrayrecord": StockReader("ArrayRecord", {"preset": "stock"}),
    "arrow": StockReader("pyarrow", {"reader": "pyarrow"}),
    "hdf5": StockReader("h5py", {"reader": "h5py"}),
    "npy": StockReader("NumPy", {"reader": "numpy"}),
    "tfrecord": StockReader("tf.data", {"reader": "tensorflow"}, random_access=False),
    "webdataset": StockReader("webdataset", {"reader": "webdataset"}, random_access=False),
    "zarr": StockReader("zarr-python", {"reader": "zarr"}),
}
# For each adapter, its options that selected the library's reader: new values by old, or None if removed.
_REPLACED_OPTIONS: dict[str, dict[str, dict[str, str] | None]] = {
    "arrow": {"reader": None, "preset": {"stock": "tuned"}},
    "hdf5": {"reader": {"h5py": "direct"}},
    "litdata": {"reader": None},
    "mds": {"reader": None},
    "npy": {"reader": None, "preset": None},
    "tfrecord": {"reader": {"tensorflow": "ours"}},
    "webdataset": {"reader": None},
    "zarr": {"reader": None},
}


def migrate_result(content: JsonObject) -> JsonObject:
    """Return `content`, a result of any supported schema, in the current schema.

    Raise `msgspec.ValidationError` if a key that is migrated has the wrong type.
    """
    if content["schema"] == SCHEMA_VERSION:
        return content
    keys = ("stores", "reads", "verdict")
    stores, reads, verdicts = (msgspec.convert(content.get(key, []), list[JsonObject]) for key in keys)
    return content | {
        "schema": SCHEMA_VERSION,
        "stores": [_migrate_store(store) for store in stores],
        "reads": [_migrate_read(read) for read in reads],
        "verdict": [_migrate_verdict(verdict) for verdict in verdicts],
    }


def migrate_store_keys(record: JsonObject, adapter: str) -> JsonObject:
    """Return `record`, a manifest or a result's store of `adapter`, with current `options` and `losses`."""
    options = dict(msgspec.convert(record.get("options", {}), JsonObject))
    for name, replacements in _REPLACED_OPTIONS.get(adapter, {}).items():
        if replacements is None:
            options.pop(name, None)
        elif name in options:
            options[name] = replacements.get(str(options[name]), options[name])
    # Release 0.1.0 wrote only `lossy`.
    descriptions = msgspec.convert(record.get("lossy", []), list[str])
    losses = record.get("losses") or [{"step": "earlier", "description": text} for text in descriptions]
    return record | {"options": options, "losses": losses}


def _migrate_store(store: JsonObject) -> JsonObject:
    adapter = str(store.get("adapter"))
    migrated = migrate_store_keys(store, adapter)
    saved_reader = msgspec.convert(store.get("stock_reader"), StockReader | None)
    if reader := saved_reader or _STOCK_READERS.get(adapter):
        options = store.get("options", {})
        missing = {name: value for name, value in reader.options.items() if options.get(name) != value}
        migrated["stock_reader"] = msgspec.structs.asdict(reader) | {"options": missing}
    return migrated


def _migrate_verdict(verdict: JsonObject) -> JsonObject:
    """Set the `format` of `verdict`, which earlier releases saved only as the `-f` of its `command`."""
    with contextlib.suppress(ValueError, IndexError):
        arguments = shlex.split(str(verdict.get("command")))
        return verdict | {"format": arguments[arguments.index("-f") + 1]}
    return verdict


def _migrate_read(read: JsonObject) -> JsonObject:
    """Set the `driver` of `read` if it is a plain read. Release 0.1.0 marked one only by its label."""
    is_plain_read = str(read.get("format")).partition(":")[0] == PLAIN_READ
    return {"driver": PLAIN_READ} | read if is_plain_read else read
