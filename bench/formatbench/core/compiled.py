"""Load the optional C module. Without it `native` is None, and callers compute the same values in Python."""

import importlib
import os
from typing import Any

DISABLING_VARIABLE = "FORMATBENCH_NO_C"


def load_native_module() -> Any:
    """Return the module built from `native/`, or None if it is missing or `DISABLING_VARIABLE` is set."""
    if os.environ.get(DISABLING_VARIABLE, "0") not in ("", "0"):
        return None
    try:
        return importlib.import_module("formatbench.core._native")
    except ImportError:
        return None


native = load_native_module()
