"""Load a function that the user named as `file.py:function`."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from formatbench.errors import InputError
from formatbench.process.importing import import_from_path


def load_function(flag: str, text: str) -> Callable[..., Any]:
    """Return the function that `text`, the value of `flag`, names.

    The file's directory is appended to `sys.path`, since the function may import its neighbors as it runs.
    """
    file, _, name = text.rpartition(":")
    if not (name and file.endswith(".py")):
        raise InputError(f"{flag} is '{text}'. Give a file and a function in it, as in file.py:function.")
    if not (path := Path(file).expanduser().absolute()).is_file():
        raise InputError(f"{flag}: there is no file {file}. Give its path from the working directory.")
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    try:
        function: Callable[..., Any] | None = getattr(import_from_path(path), name, None)
    except (Exception, SystemExit) as error:
        raise InputError(f"{flag}: {file} does not load ({type(error).__name__}: {error}).") from error
    if not callable(function):
        raise InputError(f"{flag}: {file} has no function called '{name}'.")
    return function
