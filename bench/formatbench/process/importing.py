"""Import the file that a user names as `file.py:name`."""

import importlib.util
import sys
import zlib
from pathlib import Path
from types import ModuleType

from formatbench.errors import InputError


def import_from_path(path: Path) -> ModuleType:
    """Import the Python file at the absolute `path`, once. Its own exceptions propagate.

    The module is named after the file if `import` finds this file by that name, so that its functions can be
    pickled. Otherwise it gets a unique name, so that a `zarr.py` does not shadow the library.
    """
    name = f"formatbench_user_{zlib.crc32(bytes(path)):x}"
    if name not in sys.modules and _find_module_path(path.stem) == str(path):
        name = path.stem
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        if spec is None or spec.loader is None:
            raise InputError(f"{path} is not a Python file. Name a file that ends in .py.")
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _find_module_path(name: str) -> str | None:
    if name in sys.modules:
        return getattr(sys.modules[name], "__file__", None)
    # Searching for a dotted name would import its parent package.
    spec = None if "." in name else importlib.util.find_spec(name)
    return spec.origin if spec else None
