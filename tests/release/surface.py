"""The public surface as one fact a line, and the script that pins its documented part in `pinned/`.

    PYTHONPATH=tests python -m release.surface

A pinned line must stay true, unless CHANGELOG.md gives its upgrade step. A line with `requires` is the
reverse: it may be removed, but a pinned function or command may not gain one.
"""

import importlib
import inspect
import sys
import tomllib
import typing
from annotationlib import Format
from pathlib import Path

import typer

from formatbench.api.source import SourceKeywords
from formatbench.cli.app import app
from formatbench.core.schema import TensorSettings
from formatbench.formats.registry import get_option_types, load_format_class
from formatbench.reports.render.csv_export import render_csv_files
from formatbench.results.file import load_result
from formatbench.results.schema import Access, Cache, Deliver, Preference
from formatbench.sources.builtin import BUILT_IN
from formatbench.sources.downloads import DOWNLOADS
from formatbench.sources.options import CHOICES, to_flag
from formatbench.tfrecord.inspection.summary import FileSummary, KeySummary
from formatbench.type_hints import get_type_arguments, resolve_alias
from release import behaviour, documented

PINNED = Path(__file__).with_name("pinned")
ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
MODULES = ("formatbench", "formatbench.tfrecord", "formatbench.testing")
# Users pass or are handed these, though they cannot import them.
HANDED_OUT = {
    "source_options": SourceKeywords,
    "Schema.tensor": TensorSettings,
    "summarize()": FileSummary,
    "summarize().features[]": KeySummary,
}
# Users are handed these too, and import them for type hints. They neither make nor subclass one.
ONLY_FOR_HINTS = ("Samples", "Schema", "Field", "Location", "RangeReader", "Inventory", "Outcome")
ONLY_FOR_HINTS += ("Inspection", "Verdict", "RaggedTensor")
# Members that only formatbench's own code has a use for.
INTERNAL = {
    "formatbench.Field": ("stored_dtype", "declared"),
    "formatbench.Format": ("with_stock_reader", "use_stock_reader"),
    "formatbench.Schema": ("extras_metadata", "filled_counts", "get_split_indices", "require_single_split"),
    "Schema.tensor": ("compute_scale_and_shift",),
    "formatbench.Location": ("download", "upload", "remove"),
    "summarize().features[]": ("add", "add_steps", "feature", "sequence_feature", "fewest", "most"),
}
PROTOCOLS = ("__len__", "__iter__", "__getitem__", "__getitems__", "__contains__", "__enter__", "__exit__")
CONTRIBUTORS_EXTRAS = ("test", "lint")


def iter_python_names():
    exported = {
        f"formatbench.{name}": getattr(sys.modules["formatbench"], name) for name in ("open", "inspect")
    }
    yield from (f"formatbench.{name}" for name in dir(sys.modules["formatbench"]) if name == "__version__")
    yield from _describe_object(exported | _iter_exports(*MODULES))
    for name, kind in HANDED_OUT.items():
        yield from _iter_members(name, kind)


def iter_torch_names():
    return _describe_object(_iter_exports("formatbench.torch"))


def _iter_exports(*names):
    modules = map(importlib.import_module, names)
    return {f"{item.__name__}.{name}": getattr(item, name) for item in modules for name in item.__all__}


def _describe_object(exported):
    for name, value in exported.items():
        yield name
        if not inspect.isclass(value):
            yield from _describe_signature(name, value)
            continue
        bases = [
            base for base in value.__mro__[1:-1] if base in exported.values() or base.__module__ == "builtins"
        ]
        yield from (f"{name} is a {base.__name__}" for base in bases)
        if value.__name__ not in ONLY_FOR_HINTS and not issubclass(value, Exception):
            methods = getattr(value, "__abstractmethods__", ())
            yield from (f"{name} requires the method {method}" for method in methods)
            yield from _describe_signature(name, value)
        yield from _iter_members(name, value)


def _iter_members(name, kind):
    ours = [base for base in kind.__mro__ if base.__module__.startswith("formatbench")]
    for member in {member for base in ours for member in (*vars(base), *inspect.get_annotations(base))}:
        if member in PROTOCOLS or not (member.startswith("_") or member in INTERNAL.get(name, ())):
            yield f"{name}.{member}"
            method = getattr(kind, member, None)
            if inspect.isroutine(method) and callable(method) and member not in PROTOCOLS:
                yield from _describe_signature(f"{name}.{member}", method)


def _describe_signature(name, function):
    parameters = [
        item
        for item in inspect.signature(function, annotation_format=Format.STRING).parameters.values()
        if item.name != "self"
    ]
    for position, item in enumerate(parameters):
        if item.kind in (item.VAR_POSITIONAL, item.VAR_KEYWORD):
            yield f"{name} takes any {item.kind.description} arguments"
            continue
        if item.kind != item.KEYWORD_ONLY:
            yield f"{name} takes {item.name} at {position}"
        if item.kind != item.POSITIONAL_ONLY:
            yield f"{name} takes {item.name} by name"
        if item.default is item.empty:
            argument = item.name if item.kind == item.KEYWORD_ONLY else f"argument {position + 1}"
            yield f"{name} requires {argument}"
        elif item.default is None or isinstance(item.default, str | int | float | tuple):
            yield f"{name} defaults {item.name} to {item.default!r}"


def iter_commands():
    root = typer.main.get_command(app)
    words = {to_flag(field): choices for field, choices in CHOICES.items()}
    for flag, kind in {
        "--access": Access,
        "--cache": Cache,
        "--deliver": Deliver,
        "--prefer": Preference,
    }.items():
        words[flag] = get_type_arguments(kind)
    yield from (f"{flag} may be {word}" for flag, choices in words.items() for word in choices)
    yield from (f"SOURCE may be {name}" for name in (*BUILT_IN, *DOWNLOADS))
    yield from PROJECT["scripts"]
    for name, command in {"": root, **root.commands}.items():
        name = f"formatbench {name}".strip()
        yield name
        arguments = [item for item in command.params if item.param_type_name == "argument"]
        for item in command.params:
            what = f"argument {arguments.index(item) + 1}" if item in arguments else max(item.opts, key=len)
            if item.required:
                yield f"{name} requires {what}"
            if item.multiple or item.nargs == -1:
                yield f"{name} takes {what} many times"
            if item in arguments:
                yield f"{name} takes {what}"
                continue
            yield f"{name} takes {what}{'' if item.is_flag else ' VALUE'}"
            yield from (f"{name} takes {short} for {what}" for short in item.opts if short != what)
            yield from (f"{name} takes {opposite}" for opposite in item.secondary_opts)


def iter_formats():
    """Defaults are left out: they may be retuned, since a manifest records every option."""
    for group, points in PROJECT["entry-points"].items():
        yield f"entry-point group {group}"
        for name in points:
            yield name
            kind = load_format_class(name)
            hints = typing.get_type_hints(kind)
            for option in get_option_types(kind):
                yield from (f"{name}:{option}={value}" for value in _list_values(hints[option]))


def _list_values(hint):
    hint = resolve_alias(hint)
    if typing.get_origin(hint) is typing.Literal:
        return typing.get_args(hint)
    if members := typing.get_args(hint):
        return [value for member in members for value in _list_values(member)]
    return {bool: ["true", "false"], type(None): [], int: ["N"], float: ["X"], str: ["TEXT"]}[hint]


def iter_csv_columns():
    for name, content in render_csv_files(
        load_result(PINNED.with_name("fixtures") / "v1/result.json")
    ).items():
        yield from (f"{name} has {column}" for column in content.partition("\n")[0].split(","))


def iter_extras():
    return (name for name in PROJECT["optional-dependencies"] if name not in CONTRIBUTORS_EXTRAS)


PARTS = {
    "python": iter_python_names,
    "torch": iter_torch_names,
    "commands": iter_commands,
    "formats": iter_formats,
    "extras": iter_extras,
    "exit-codes": behaviour.iter_exit_codes,
    "json": behaviour.iter_json_keys,
    "csv": iter_csv_columns,
}


def read_pinned(part):
    return set((PINNED / f"{part}.txt").read_text().splitlines())


def find_breaks(part, before, now, changelog):
    """List the changes to `part` from `before` to `now` that break users and have no step in `changelog`."""
    changes = {line: "no longer" for line in before - now if " requires " not in line}
    changes |= {
        line: "newly"
        for line in now - before
        if " requires " in line and line.partition(" requires ")[0] in before
    }
    upgrade_words = documented.read_upgrade_words(changelog)
    return sorted(
        f"{change}: {line}"
        for line, change in changes.items()
        if not documented.has_upgrade_step(part, line, now, upgrade_words)
    )


def main():
    changelog, pages = (ROOT / "CHANGELOG.md").read_text(), documented.read_manual(ROOT)
    current = {part: set(describe()) for part, describe in PARTS.items()}
    breaks = [
        line for part in PARTS for line in find_breaks(part, read_pinned(part), current[part], changelog)
    ]
    if breaks:
        sys.exit("\n".join([*breaks, "Nothing was pinned. Undo these, or give their steps in CHANGELOG.md."]))
    for part, lines in current.items():
        lines = documented.select_documented(part, lines, pages)
        print(f"{part}: {len(lines)} lines, {len(lines - read_pinned(part))} of them new")
        (PINNED / f"{part}.txt").write_text("".join(f"{line}\n" for line in sorted(lines)))


if __name__ == "__main__":
    main()
