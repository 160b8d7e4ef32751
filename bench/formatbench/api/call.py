"""The start of every call: parse its arguments, and record the equivalent command."""

import inspect
import shlex
import traceback
from collections.abc import Callable, Iterator, Mapping, Sized
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from formatbench.api.option import ARGUMENTS, get_options
from formatbench.api.parsers import to_list
from formatbench.errors import InputError
from formatbench.storage.urls import redact_secrets

if TYPE_CHECKING:
    from formatbench.api.result import Result

# The modules that import a user's file, for a function or for a format in it.
_USER_CODE_IMPORTERS = ("formatbench.benchmark.user_code", "formatbench.formats.registry")


@dataclass(frozen=True)
class Call:
    command: str
    """The command line that the result file records."""
    on_result: Callable[[Result], None] = lambda result: None
    """Called with the result after it is saved, and before its report is rendered."""


# The command line sets this, so that a result records what was typed, and is printed without delay.
cli_call: ContextVar[Call | None] = ContextVar("cli_call", default=None)


def begin_call(function: Callable[..., object], arguments: Mapping[str, Any]) -> tuple[Call, dict[str, Any]]:
    """Return the call of `function` and its parsed values, by `Option.field`.

    `arguments` are the function's `locals()` on entry. An argument that is None has no parsed value.
    """
    from formatbench.formats.registry import suggest_choices

    modules = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None))
    if any(module in _USER_CODE_IMPORTERS for module in modules):
        # Otherwise each measuring process would start another run, recursively.
        raise InputError(
            f"it calls formatbench.{function.__name__} as it is imported. Move what is to be loaded into a "
            "file of its own"
        )
    options = get_options(function)
    keywords = arguments.get(inspect.getfullargspec(function).varkw or "", {})
    for name in keywords.keys() - options.keys():
        raise TypeError(f"{function.__name__}() has no keyword '{name}'. {suggest_choices(name, options)}")
    values, command_arguments = {}, ["formatbench", function.__name__]
    for name, option in options.items():
        value = keywords.get(name, arguments.get(name))
        if value is None and not option.is_required:
            continue
        if isinstance(value, Iterator):
            raise InputError(f"{name} is an iterator, which can be read only once. Pass a list.")
        if isinstance(value, Sized) and not (isinstance(value, str) or len(value) or option.allows_empty):
            raise InputError(f"{name} is empty. Give at least one, or None for the default.")
        parsed = values[option.field] = option.parse(option.flags[-1], value)
        flag = [] if option.group == ARGUMENTS else [option.flags[0]]
        if isinstance(parsed, bool):
            command_arguments += flag if parsed else []
        elif isinstance(parsed, str):
            command_arguments += [*flag, parsed]
        else:
            for item in to_list(value) if option.is_repeatable else [value]:
                command_arguments += [*flag, item if isinstance(item, str) else option.to_text(item)]
    return cli_call.get() or Call(redact_secrets(shlex.join(command_arguments))), values
