"""Human-readable number formatting, and escaping of user-supplied text."""

import math
import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping

_MAX_LISTED_NAMES = 4
_SIZE_UNITS = (" B", " kB", " MB", " GB", " TB")
_MARKDOWN_SPECIALS = re.compile(r"([\\`*_\[\]|#~$!])")
_FORMULA_STARTS = ("=", "+", "-", "@")
_BIDI_CONTROLS = frozenset("\u202a\u202b\u202c\u202d\u202e\u2066\u2067\u2068\u2069")


class Failure(str):
    """A note about a case that failed, which the terminal and the page show in red."""

    __slots__ = ()


def add_prefix(prefix: str, note: str) -> str:
    """Return `prefix + note` with the type of `note`, so that a `Failure` stays one."""
    return type(note)(prefix + note)


def to_printable(text: str) -> str:
    """Return `text` on one line with control characters escaped, so that it is safe to print."""
    if text.isprintable():
        return text
    return "".join(
        ascii(char)[1:-1] if unicodedata.category(char) in ("Cc", "Cs") or char in _BIDI_CONTROLS else char
        for char in text
    )


def escape_markdown(text: str) -> str:
    escaped = _MARKDOWN_SPECIALS.sub(r"\\\1", to_printable(text))
    return escaped.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def escape_csv_cell(text: str) -> str:
    """Escape `text` so that a spreadsheet does not evaluate it as a formula."""
    text = to_printable(text)
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) else text


def format_percent(fraction: float) -> str:
    return f"{fraction:.0%}"


def format_signed_percent(fraction: float) -> str:
    return f"{fraction:+,.1%}"


def format_tick(value: float) -> str:
    """Format a round `value` for an axis: `0.5`, `20k`, `1.5M`."""
    scale, unit = (1e6, "M") if value >= 1e6 else (1e3, "k") if value >= 1e3 else (1, "")
    return f"{value / scale:g}{unit}"


def format_size_tick(size_bytes: float) -> str:
    """Format a round `size_bytes` for an axis: `1.5 MB`, `20 GB`."""
    exponent = min(max(int(math.log10(size_bytes) // 3), 0), len(_SIZE_UNITS) - 1)
    return f"{size_bytes / 1000**exponent:g}{_SIZE_UNITS[exponent]}"


def join_names(names: Iterable[str]) -> str:
    """Join `names` as `a, b and c`, or as `a, b, c and 9 others`."""
    unique_names = list(dict.fromkeys(names))
    if len(unique_names) > _MAX_LISTED_NAMES:
        unique_names[_MAX_LISTED_NAMES - 1 :] = [f"{len(unique_names) - _MAX_LISTED_NAMES + 1} others"]
    return " and ".join(filter(None, [", ".join(unique_names[:-1]), unique_names[-1]]))


def format_subject(names: Collection[str]) -> str:
    """Return `a is` or `a and b are`."""
    return f"{join_names(names)} {'is' if len(names) == 1 else 'are'}"


def add_qualifiers(name: str, qualifiers: Mapping[str, object]) -> str:
    """Return `name`, followed in parentheses by the keys of `qualifiers` whose values are true."""
    applicable = [qualifier for qualifier, applies in qualifiers.items() if applies]
    return f"{name} ({', '.join(applicable)})" if applicable else name


def group_notes(notes: Iterable[tuple[str, str]]) -> list[str]:
    """Return each distinct note of the (name, note) pairs once, prefixed by all of its names."""
    names_by_note: dict[str, dict[str, None]] = {}
    for name, note in notes:
        names_by_note.setdefault(note, {})[name] = None
    return [add_prefix(f"{', '.join(names)}: ", note) for note, names in names_by_note.items()]


def format_throughput(value: float) -> str:
    return f"{format_number(value)} samples/s"


def format_target_throughput(value: float) -> str:
    """Format a user-supplied throughput, with all of its integer digits."""
    return f"{value:,.0f} samples/s" if value >= 100 else f"{value:.3g} samples/s"


def format_workers(worker_count: int, host_count: int) -> str:
    return pluralize(worker_count, "worker") + (f" on each of {host_count:,} hosts" if host_count > 1 else "")


def format_factor(value: float) -> str:
    return f"{value:.1f}×" if 1.15 <= value < 2 else f"{format_ratio(value)}×"


def format_number(value: float) -> str:
    """Format `value` with three significant digits and no exponent."""
    rounded = float(f"{value:.3g}")
    if rounded >= 100 or rounded == 0:
        return f"{rounded:,.0f}"
    return f"{rounded:#.3g}" if rounded >= 0.001 else f"{rounded:.6f}"


def format_count(value: float) -> str:
    """Format `value` with an SI prefix: `912`, `45.3k`, `1.20M`."""
    return _format_scaled(value, ("", "k", "M", "G"))


def format_size(size_bytes: float) -> str:
    """Format `size_bytes` in decimal units: 1 MB is 1,000,000 bytes."""
    return f"{size_bytes:.0f} B" if size_bytes < 999.5 else _format_scaled(size_bytes, _SIZE_UNITS)


def format_duration(seconds: float) -> str:
    if seconds < 0.9995:
        return f"{format_number(seconds * 1000)} ms"
    if seconds < 120:
        return f"{format_number(seconds)} s"
    return f"{format_number(seconds / 60)} min" if seconds < 7200 else f"{format_number(seconds / 3600)} h"


def pluralize(number: float, noun: str) -> str:
    return f"{number:,.12g} {noun}" + ("" if number == 1 else "es" if noun.endswith(("x", "s")) else "s")


def format_ratio(value: float) -> str:
    """Format `value` as `0.042`, `1.25`, `3.1` or `12`."""
    if value < 0.095:
        return f"{value:.2g}" if value >= 0.001 else f"{value:.5f}"
    return f"{value:.2f}" if value < 1.995 else f"{value:.1f}" if value < 9.95 else f"{value:,.0f}"


def _format_scaled(value: float, units: tuple[str, ...]) -> str:
    exponent = 0
    while value >= 999.5 and exponent < len(units) - 1:
        value, exponent = value / 1000, exponent + 1
    return format_number(value) + units[exponent]


def format_range(bounds: tuple[int, int]) -> str:
    """Format a projected count as `3 to 5`, or as `3 or more` if `bounds` are equal."""
    return f"{bounds[0]:,} or more" if bounds[0] == bounds[1] else f"{bounds[0]:,} to {bounds[1]:,}"


def format_size_ratio(value: float) -> str:
    """Format a size ratio, as a signed percentage if it is near 1, since overhead is often under 1%."""
    return format_signed_percent(value - 1) if 0.9 < value < 1.1 else f"{format_ratio(value)}×"


def format_decibels(psnr: float) -> str:
    """Format `psnr` rounded down, so that a value under the minimum is never shown as equal to it."""
    return f"{math.floor(10 * psnr) / 10:.1f} dB"
