"""Generate a command's flags from the options that a function of `api` declares."""

import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer

from formatbench.api.option import ARGUMENTS, Option, get_options
from formatbench.api.parsers import parse_switch


def add_flags[T: Callable[..., None]](function: Callable[..., object]) -> Callable[[T], T]:
    """Return a decorator that gives a command the options of `function`, as text in its `**keywords`."""

    def decorate(command: T) -> T:
        parameters = [_build_parameter(name, option) for name, option in get_options(function).items()]
        parameters += [
            parameter.replace(kind=parameter.KEYWORD_ONLY)
            for parameter in inspect.signature(command).parameters.values()
            if parameter.kind is not parameter.VAR_KEYWORD
        ]
        command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return command

    return decorate


def _build_parameter(name: str, option: Option) -> inspect.Parameter:
    """Build the parameter from which Typer makes the flag or the argument of `option`."""
    is_switch = option.parse is parse_switch
    hint: Any = bool if is_switch else list[str] if option.is_repeatable else str
    details: Any = {"metavar": option.metavar, "help": option.help, "rich_help_panel": option.group}
    flag = typer.Argument(**details) if option.group == ARGUMENTS else typer.Option(*option.flags, **details)
    default = inspect.Parameter.empty if option.is_required else False if is_switch else None
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[hint, flag]
    )
