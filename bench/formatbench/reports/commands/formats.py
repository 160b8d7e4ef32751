"""The output of `formatbench formats`: the list of formats, and conformance results."""

from collections.abc import Iterable, Sequence

from formatbench.images.spec import CODECS
from formatbench.reports.format_catalog import FormatEntry, OptionEntry
from formatbench.reports.tables.layout import Row, Section, Table

_DEFAULT_MARK = "*"


def build_catalog_sections(entries: Sequence[FormatEntry]) -> list[Section]:
    capability_table = Table(
        "Capabilities, with the default options",
        ["format", "installed", "forms", "random access", "checksums", "remote"],
        "llllll",
        [[Row([e.name, _format_boolean(not e.problem), *_format_capabilities(e)]) for e in entries]],
        [f"{e.name}: {e.problem}" for e in entries if e.problem],
    )
    option_table = Table(
        "Options",
        ["format", "what it is, and its options"],
        "ll",
        [_build_option_rows(entry) for entry in entries if entry.abilities],
        [
            f"{_DEFAULT_MARK} marks a default. The other defaults depend on the dataset or on the preset.",
            "Every format also takes form=encoded|pixels|tensor. Write -f hdf5:compression=gzip,chunk=1.",
            "And an image spec: short=N, long=N, or exact=WxH with fit=stretch|letterbox|center-crop; "
            f"codec={'|'.join(CODECS)}, quality=N, chroma=420|444 and restarts=true.",
        ],
    )
    return [Section("Formats", [], [capability_table, option_table])]


def build_conformance_sections(format: str, outcomes: Iterable[tuple[str, str, str]]) -> list[Section]:
    """Build the conformance table of `format` from `outcomes`, each a (check name, status, detail)."""
    rows = [
        Row([check, "FAILED" if status == "failed" else status, detail]) for check, status, detail in outcomes
    ]
    return [Section("Conformance", [], [Table(format, ["check", "outcome", "detail"], "lll", [rows])])]


def _format_capabilities(entry: FormatEntry) -> list[str]:
    if (capabilities := entry.abilities) is None:
        return [""] * 4
    remote = "in place" if capabilities.remote else "copy first"
    flags = map(_format_boolean, (capabilities.random_access, capabilities.checksums))
    return [", ".join(capabilities.forms), *flags, remote]


def _build_option_rows(entry: FormatEntry) -> list[Row]:
    options = "  ".join(map(_format_option, entry.options))
    return [Row([entry.name, entry.summary]), *([Row(["", options], is_auxiliary=True)] if options else [])]


def _format_option(option: OptionEntry) -> str:
    values = list(option.values)
    if option.default is not None and option.default not in values:
        values.append(option.default)
    return f"{option.name}=" + "|".join(v + _DEFAULT_MARK if v == option.default else v for v in values)


def _format_boolean(value: bool) -> str:
    return "yes" if value else "no"
