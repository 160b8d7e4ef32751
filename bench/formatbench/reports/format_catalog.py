"""The summary, capabilities and options of each registered format."""

import dataclasses
import inspect
import typing
from dataclasses import dataclass, replace
from typing import Any, Literal

from formatbench.errors import UnsupportedError
from formatbench.formats.base import Abilities, Format
from formatbench.formats.registry import get_option_types, list_format_names, load_format_class
from formatbench.testing.datasets import SHAPES, make_dataset


@dataclass(frozen=True)
class OptionEntry:
    name: str
    values: tuple[str, ...]
    """The allowed values, or an uppercase placeholder for the type."""
    default: str | None
    """None if the default is resolved for each dataset."""


@dataclass(frozen=True)
class FormatEntry:
    name: str
    summary: str = ""
    abilities: Abilities | None = None
    """With the default options. None if the format does not load."""
    options: tuple[OptionEntry, ...] = ()
    problem: str | None = None
    """Why the format is unavailable, with the remedy."""


def list_format_entries() -> list[FormatEntry]:
    return [build_format_entry(name) for name in list_format_names()]


def build_format_entry(name: str) -> FormatEntry:
    entry = FormatEntry(name)
    try:
        format_type = load_format_class(name)
        entry = FormatEntry(name, _get_summary(format_type), options=_list_options(format_type))
        entry = replace(entry, abilities=format_type().abilities)
        _check_resolvable(format_type())
    except UnsupportedError as error:
        return replace(entry, problem=str(error))
    except (Exception, SystemExit) as error:
        # A plugin can raise anything, and that must affect only its own entry.
        return replace(entry, problem=f"it does not load ({type(error).__name__}: {error})")
    return entry


def _check_resolvable(format: Format) -> None:
    """Raise `UnsupportedError` if `format` rejects every dataset, as it does if its library is missing."""
    errors = []
    for form, layout in SHAPES:
        if form in format.abilities.forms:
            try:
                replace(format, form=form).resolve(make_dataset(form, layout, 2).schema)
                return
            except UnsupportedError as error:
                errors.append(error)
    raise errors[0] if errors else UnsupportedError("it holds no form")


def _get_summary(format_type: type[Format]) -> str:
    """Return the first line of the docstring of `format_type`, or else of its module."""
    docstring = format_type.__doc__ or ""
    # A dataclass without a docstring is given its signature as one.
    if docstring.startswith(f"{format_type.__name__}("):
        docstring = getattr(inspect.getmodule(format_type), "__doc__", None) or ""
    return docstring.strip().partition("\n")[0]


def _list_options(format_type: type[Format]) -> tuple[OptionEntry, ...]:
    hints = get_option_types(format_type)
    return tuple(
        OptionEntry(
            field.name,
            _list_allowed_values(hints[field.name]),
            None if field.default is None else _format_value(field.default),
        )
        for field in dataclasses.fields(format_type)
        if field.name in hints and field.name != "form"
    )


def _list_allowed_values(hint: Any) -> tuple[str, ...]:
    if typing.get_origin(hint) is Literal:
        return tuple(map(_format_value, typing.get_args(hint)))
    return ("true", "false") if hint is bool else ("N" if hint in (int, float) else "TEXT",)


def _format_value(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)
