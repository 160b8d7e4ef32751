"""Look up a format by name and parse its options: `hdf5:compression=gzip,chunk=1` or `file.py:Class`."""

import dataclasses
import difflib
import functools
import pkgutil
import types
import typing
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal

import msgspec

from formatbench.errors import InputError, UnsupportedError
from formatbench.formats.base import USE_STOCK_READER, Format
from formatbench.formats.spec import FormatSpec
from formatbench.images.spec import DEFAULT_IMAGE_SPEC, ImageSpec
from formatbench.process.importing import import_from_path
from formatbench.type_hints import get_type_arguments, resolve_alias

ENTRY_POINT_GROUP = "formatbench.formats"
CLASSIC_FORMATS = ("tfrecord", "raw", "float32", "hdf5", "jpeg")

type Option = str | int | float | bool | None
_BOOLEAN_VALUES = {"true": True, "on": True, "yes": True, "false": False, "off": False, "no": False}


def parse_format(text: str) -> tuple[str, Format]:
    """Return the name and the format of the `-f` argument `text`, which may not have image options."""
    name, format, images = parse_storage(text)
    if images != DEFAULT_IMAGE_SPEC:
        raise InputError(
            f"-f {text}: images are not resized or encoded here. Give only the format's options."
        )
    return name, format


def parse_storage(text: str) -> tuple[str, Format, ImageSpec]:
    """Return the name, the format and the image spec of the `-f` argument `text`.

    The spec's form is left unresolved. A plugin's own option, such as `quality`, takes precedence over the
    image option of the same name.
    """
    spec = FormatSpec.parse(text)
    file, separator, class_name = spec.name.partition(".py:")
    name = f"{Path(file + '.py').absolute()}:{class_name}" if separator else spec.name
    format_type = load_format_class(name)
    format_options = get_option_types(format_type)
    hints = typing.get_type_hints(ImageSpec)
    types_by_option = {key: _strip_none(hint) for key, hint in hints.items() if key not in format_options}
    types_by_option = format_options | types_by_option
    values: dict[str, Any] = {}
    for key, (value, *extra_values) in spec.options.items():
        if key not in types_by_option:
            raise InputError(
                f"-f {text}: there is no option '{key}'. {suggest_choices(key, types_by_option)}"
            )
        if extra_values:
            raise InputError(f"-f {text}: give {key} one value. Only `formatbench run` sweeps an option.")
        values[key] = _parse_value(value, types_by_option[key], f"-f {text}: {key}")
    try:
        images = {key: values.pop(key) for key in values.keys() - format_options.keys()}
        format = format_type(**values)
        return name, format, msgspec.structs.replace(DEFAULT_IMAGE_SPEC, **images).to_canonical()
    except InputError as error:
        raise InputError(f"-f {text}: {error}") from error


def build_format(name: str, options: Mapping[str, Option], origin: str | None = None) -> Format:
    """Construct a format from its saved `options`. Passing `origin` skips the search of entry points."""
    format_type = load_format_class(name, origin)
    if unknown := sorted(options.keys() - get_option_types(format_type).keys()):
        raise InputError(f"The format {name} has no option '{unknown[0]}' here. Upgrade formatbench.")
    # A plugin may resolve an option to a value outside its type hint.
    hints = typing.get_type_hints(format_type) if format_type.__module__.startswith("formatbench.") else {}
    for key, value in options.items():
        if key in hints and not _matches_hint(value, resolve_alias(hints[key])):
            raise InputError(
                f"The format {name} cannot have {key}={value} here. "
                "Upgrade formatbench, or write the store again."
            )
    return format_type(**options)  # type: ignore[arg-type]


def get_options(format: Format) -> dict[str, Option]:
    return {name: value for name, value in dataclasses.asdict(format).items() if name not in USE_STOCK_READER}


def get_option_types(format_type: type[Format]) -> dict[str, Any]:
    """Return the type of each option of `format_type`, without `None`."""
    hints = typing.get_type_hints(format_type)
    names = (field.name for field in dataclasses.fields(format_type))
    return {name: _strip_none(hints[name]) for name in names if name not in USE_STOCK_READER}


def list_format_names() -> list[str]:
    """Return the name of every registered format, `CLASSIC_FORMATS` first."""
    return list(dict.fromkeys([*CLASSIC_FORMATS, *sorted(_load_entry_points())]))


def get_origin(name: str) -> str | None:
    """Return the `module:Class` that `name` is registered as, if any."""
    return _load_entry_points().get(name)


def is_plugin(name: str) -> bool:
    """Return whether `name` refers to third-party code."""
    origin = get_origin(name)
    return ".py:" in name if origin is None else not origin.startswith("formatbench.")


@functools.cache
def load_format_class(name: str, origin: str | None = None) -> type[Format]:
    file, separator, class_name = name.partition(".py:")
    if not separator and not (origin := origin or get_origin(name)):
        raise InputError(f"There is no format '{name}'. {suggest_choices(name, list_format_names())}")
    try:
        if separator:
            format_type = _load_class_from_file(Path(file + ".py"), class_name)
        else:
            format_type = pkgutil.resolve_name(origin or "")
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        # Importing a plugin can raise anything, which must fail only that plugin's cases.
        raise UnsupportedError(
            f"the format {name} does not load ({type(error).__name__}: {error})"
        ) from error
    if not (isinstance(format_type, type) and issubclass(format_type, Format)):
        # A file is always requested explicitly, but `-f all` includes every installed package.
        raise (InputError if separator else UnsupportedError)(
            f"{name} is not a subclass of formatbench.Format."
        )
    return format_type


def suggest_choices(value: str, choices: Iterable[str]) -> str:
    choices = list(choices)
    matches = difflib.get_close_matches(value, choices, 1)
    return (f"Did you mean '{matches[0]}'? " if matches else "") + f"Choose from: {', '.join(choices)}."


@functools.cache
def _load_entry_points() -> dict[str, str]:
    # Imported lazily: the import and the search would be a fifth of each measuring process's startup.
    from importlib import metadata

    points = metadata.entry_points(group=ENTRY_POINT_GROUP)
    return {point.name: f"{point.module}:{point.attr or ''}" for point in points}


def _load_class_from_file(path: Path, class_name: str) -> object:
    if not path.is_file():
        raise InputError(f"{path} does not exist, so the format {class_name} cannot be loaded from it.")
    if not hasattr(module := import_from_path(path), class_name):
        raise InputError(f"{path} defines no class '{class_name}'.")
    return getattr(module, class_name)


def _strip_none(hint: Any) -> Any:
    hint = resolve_alias(hint)
    if typing.get_origin(hint) is typing.Union:
        return next(member for member in get_type_arguments(hint) if member is not types.NoneType)
    return hint


def _matches_hint(value: Option, hint: Any) -> bool:
    if typing.get_origin(hint) is typing.Union:
        return any(_matches_hint(value, member) for member in get_type_arguments(hint))
    return value in get_type_arguments(hint) if typing.get_origin(hint) is Literal else type(value) is hint


def _parse_value(value: str, hint: Any, error_context: str) -> Option:
    if hint is bool or typing.get_origin(hint) is Literal:
        choices = _BOOLEAN_VALUES if hint is bool else {str(c).lower(): c for c in get_type_arguments(hint)}
        if value.lower() not in choices:
            raise InputError(f"{error_context} cannot be '{value}'. {suggest_choices(value, choices)}")
        return choices[value.lower()]
    try:
        parsed: Option = hint(value)
    except ValueError:
        raise InputError(
            f"{error_context} takes a {'whole ' * (hint is int)}number, not '{value}'."
        ) from None
    return parsed
