"""Support for formats that use an optional library: loading it, and translating its errors."""

import importlib
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, Self

from formatbench.core.schema import Schema
from formatbench.errors import DamagedError, FormatbenchError, InputError, RemoteError, UnsupportedError
from formatbench.formats.base import Format
from formatbench.storage.location import Location

# A library builds a group or a chunk in memory, and reads it back whole.
_MAX_GROUP_BYTES = 2 << 30


class Library:
    """An optional library. `load` imports all `modules` and returns the first."""

    blocks_optional_imports = False
    """Set only in a measuring process: libraries cache a failed import, and a user may need the module."""

    def __init__(
        self, packages: str, *modules: str, survives_fork: bool = True, needs_torch: bool = False
    ) -> None:
        self._needs_torch = needs_torch
        self._packages, self._modules, self._survives_fork = packages, modules, survives_fork
        self._module: Any = None
        self._owner_pid: int | None = None

    def load(self) -> Any:
        if self._module is None:
            if _OptionalImportBlocker in sys.meta_path:
                sys.meta_path.remove(_OptionalImportBlocker)
            if self.blocks_optional_imports and not self._needs_torch:
                sys.meta_path.insert(0, _OptionalImportBlocker)
            try:
                self._module, *_ = [importlib.import_module(name) for name in self._modules]
            except Exception as error:
                # A library that was built for another NumPy or protobuf can fail in any way.
                cause = f"its library does not load ({error})"
                if isinstance(error, ModuleNotFoundError) and error.name:
                    cause = f"{error.name} is not installed"
                raise UnsupportedError(f"{cause}; pip install {self._packages}") from error
        return self._module

    def get_module(self) -> Any:
        """Call `load` before work that may start library threads, on which a forked child would hang."""
        self._owner_pid = self._owner_pid or os.getpid()
        if not self._survives_fork and self._owner_pid != os.getpid():
            raise UnsupportedError(
                f"{self._modules[0]} was used before this process was forked, and would hang here; "
                "start workers with multiprocessing_context='spawn'"
            )
        return self.load()


class _OptionalImportBlocker:
    """Stops pyarrow from importing pandas, and webdataset PyTorch, which would inflate memory use."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> None:
        if name in ("pandas", "torch"):
            raise ModuleNotFoundError(f"a measuring process does not import {name}", name=name)


@dataclass(frozen=True, kw_only=True)
class LibraryFormat(Format):
    """A format that loads its library on construction, before any timer starts."""

    library: ClassVar[Library]

    preset: Literal["tuned", "stock"] = "tuned"
    """`stock` uses the library's own defaults for the options that are omitted."""

    def __post_init__(self) -> None:
        with suppress(UnsupportedError):
            self.library.load()

    def resolve(self, schema: Schema) -> Self:
        self.library.load()
        return self

    def _apply_defaults(self, **defaults: tuple[Any, Any]) -> Self:
        """Return a copy with each unset option taken from its `(tuned, stock)` pair in `defaults`."""
        is_stock = self.preset == "stock"
        unset = {name: pair[is_stock] for name, pair in defaults.items() if getattr(self, name) is None}
        return replace(self, **unset)

    def _check_counts(self, *names: str) -> None:
        for name in names:
            if (value := getattr(self, name)) is not None and not 1 <= value < 1 << 31:
                raise InputError(f"{name} is a number of samples, from 1 to {(1 << 31) - 1:,}; got {value}.")


def count_samples_in(size_bytes: int, schema: Schema) -> int:
    """Return how many samples of mean size fit in `size_bytes`, and at least 1."""
    return max(1, size_bytes * schema.samples // max(schema.payload_bytes, 1))


def check_group_size(option: str, sample_count: int, schema: Schema) -> None:
    if min(sample_count, schema.samples) > count_samples_in(_MAX_GROUP_BYTES, schema):
        raise UnsupportedError(
            f"{option}={sample_count} would hold over 2 GiB in memory at once; lower {option}="
        )


def get_local_path(location: Location, name: str) -> str:
    if location.path is None:
        raise UnsupportedError("this format's library needs a local directory")
    return f"{location.path}/{name}"


@contextmanager
def translate_read_errors(
    error_context: object, template: str = "{} cannot be read ({}). Copy or write the store again."
) -> Iterator[None]:
    """Raise `DamagedError` for any error of a library.

    `template` is formatted with `error_context` and the cause.
    """
    try:
        yield
    except FormatbenchError, MemoryError:
        raise
    except BaseException as error:
        # A library in Rust, such as Lance, raises its panics as a class that is no `Exception`.
        if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
            raise
        # A library that reads through formatbench's stream may wrap its `RemoteError`.
        if isinstance(remote_error := error.__cause__ or error.__context__, RemoteError):
            raise remote_error from None
        cause = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
        raise DamagedError(template.format(error_context, cause)) from error
