"""The output of `formatbench inspect` for any TFRecord file, or for one of its records."""

import json
import os
from collections.abc import Mapping, Sequence
from typing import Any

from formatbench.errors import InputError
from formatbench.reports.wording.text import pluralize
from formatbench.tfrecord.features import Feature
from formatbench.tfrecord.files import PathLike, read_records
from formatbench.tfrecord.inspection.summary import FileSummary, KeySummary, classify_payload, summarize
from formatbench.tfrecord.messages import get_dtype_and_values
from formatbench.tfrecord.mismatch_errors import format_feature_preview

_MAX_STEPS = 3
_MAX_SHOWN_BYTES = 48


def describe_records(path: PathLike) -> list[str]:
    """Return plain-text lines with the keys of `path`, their types and lengths, and a feature spec."""
    summary = summarize(path)
    compression = "not compressed" if summary.compression == "none" else summary.compression.upper()
    kinds = ", ".join(f"{count:,} {kind}" for kind, count in summary.messages.most_common())
    lines = [
        f"{_escape_name(os.fspath(path))}: TFRecord, {compression}",
        f"{pluralize(summary.records, 'record')}{f' ({kinds})' if kinds else ''}, "
        f"{pluralize(summary.payload_bytes, 'byte')} of payload, every checksum good",
    ]
    for title, keys in (("Key", summary.features), ("Feature list", summary.feature_lists)):
        if keys:
            lines += ["", *_format_key_table(title, keys)]
    for warning in _list_warnings(summary):
        lines += ["", warning]
    return lines + _format_spec_code(summary)


def summarize_as_json(path: PathLike) -> dict[str, Any]:
    summary = summarize(path)
    return {
        "compression": summary.compression,
        "records": summary.records,
        "payload_bytes": summary.payload_bytes,
        "messages": dict(summary.messages),
        "features": _keys_to_json(summary.features, summary.spec),
        "feature_lists": _keys_to_json(summary.feature_lists, summary.sequence_spec),
        "warnings": _list_warnings(summary),
    }


def describe_record(path: PathLike, index: int) -> list[str]:
    """Return the keys, types and truncated values of the record at the zero-based `index`."""
    payload = _find_record(path, index)
    kind, message = classify_payload(payload)
    title = f"{_escape_name(os.fspath(path))}, record {index}: {pluralize(len(payload), 'byte')}"
    if message is None:
        prefix = f"{payload[:_MAX_SHOWN_BYTES]!r}{'...' if len(payload) > _MAX_SHOWN_BYTES else ''}"
        return [f"{title}, neither an Example nor a SequenceExample", "", prefix]
    rows = [_format_value_row(_escape_name(k), v) for k, v in sorted(message.context.feature.items())]
    for key, steps in sorted(message.feature_lists.feature_list.items()):
        rows.append([_escape_name(key), "list", f"{len(steps.feature):,}", "steps"])
        rows += [_format_value_row(f"  step {n}", step) for n, step in enumerate(steps.feature[:_MAX_STEPS])]
        rows += [["  ...", "", "", ""]] * (len(steps.feature) > _MAX_STEPS)
    headers = ["Key", "Type", "Count", "Values"]
    table = _format_table([headers, *rows], right_aligned=(2,)) if rows else ["It has no keys."]
    return [f"{title}, {kind}", "", *table]


def _find_record(path: PathLike, index: int) -> bytes:
    count = 0
    for count, payload in enumerate(read_records(path), 1):
        if count > index:
            return payload
    remedy = f" Choose from 0 to {count - 1}." if count else ""
    raise InputError(f"{os.fspath(path)} has {pluralize(count, 'record')}, so no record {index}.{remedy}")


def _format_value_row(name: str, feature: Any) -> list[str]:
    dtype, values = get_dtype_and_values(feature)
    return [name, dtype or "no kind", f"{len(values):,}", format_feature_preview(feature)]


def _format_key_table(title: str, keys: Mapping[str, KeySummary]) -> list[str]:
    has_steps = any(stats.steps for stats in keys.values())
    rows = [[title, "Type", "Records", "Steps", "Values a step" if has_steps else "Values", "Bytes a value"]]
    for key, stats in keys.items():
        ranges = map(_format_range, (stats.steps, stats.lengths, stats.value_bytes))
        dtypes = " or ".join(stats.dtypes) or "no kind"
        rows.append([_escape_name(key), dtypes, f"{stats.records:,}", *ranges])
    return _format_table([row if has_steps else row[:3] + row[4:] for row in rows], right_aligned=range(2, 6))


def _list_warnings(summary: FileSummary) -> list[str]:
    warnings = [
        f"The key {key!r} is {' and '.join(stats.dtypes)} in different places, so the spec leaves it out."
        for keys in (summary.features, summary.feature_lists)
        for key, stats in keys.items()
        if len(stats.dtypes) > 1
    ]
    if foreign_count := summary.messages["other"]:
        warnings.append(
            f"No spec parses the {pluralize(foreign_count, 'record')} of another kind than Example or "
            "SequenceExample. formatbench.tfrecord.read_records gives the bytes."
        )
    return warnings


def _format_spec_code(summary: FileSummary) -> list[str]:
    specs = {"spec": summary.spec}
    if summary.feature_lists:
        specs = {"context_spec": summary.spec, "sequence_spec": summary.sequence_spec}
    names = sorted({type(feature).__name__ for spec in specs.values() for feature in spec.values()})
    if not names:
        return []
    lines = ["", f"from formatbench.tfrecord import {', '.join(names)}"]
    for name, spec in specs.items():
        entries = [f"    {_to_string_literal(key)}: {feature!r}," for key, feature in spec.items()]
        lines += ["", f"{name} = {{", *entries, "}"]
    return lines


def _keys_to_json(keys: Mapping[str, KeySummary], spec: Mapping[str, Feature]) -> dict[str, Any]:
    return {
        key: {
            "dtypes": stats.dtypes,
            "records": stats.records,
            **{
                name: list(bounds)
                for name in ("steps", "lengths", "value_bytes")
                if (bounds := getattr(stats, name))
            },
            "spec": repr(spec[key]) if key in spec else None,
        }
        for key, stats in keys.items()
    }


def _format_table(rows: Sequence[Sequence[str]], right_aligned: Sequence[int]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    aligners = [str.rjust if index in right_aligned else str.ljust for index in range(len(widths))]
    return ["  ".join(aligners[i](cell, widths[i]) for i, cell in enumerate(row)).rstrip() for row in rows]


def _format_range(bounds: tuple[int, int] | None) -> str:
    return " to ".join(f"{bound:,}" for bound in dict.fromkeys(bounds or ()))


def _escape_name(name: str) -> str:
    """Return `name`, or its repr if it is empty or has control characters that could reach the terminal."""
    return name if name and name.isprintable() else repr(name)


def _to_string_literal(key: str) -> str:
    return json.dumps(key, ensure_ascii=False) if key.isprintable() else repr(key)
