"""The output of `formatbench explain`, as tables and as JSON."""

from typing import Any

from formatbench.explain.savings import Saving
from formatbench.explain.size_explanation import Explanation, RecordDetails
from formatbench.reports.tables.layout import Row, Section, Table
from formatbench.reports.tables.size_breakdown import PART_STYLES, format_bytes_per_sample
from formatbench.reports.wording.text import format_size, pluralize
from formatbench.tfrecord.inspection.feature_statistics import KeyStatistics

# A smaller saving does not justify changing every reader of the files.
MIN_SAVING_FRACTION = 0.01
_MAX_LISTED_KEYS = 30
_REMEDY_NAMES = {
    "bytes": "one bytes value",
    "jpeg": "JPEG",
    "zigzag": "no negatives",
    "short-keys": "short keys",
    "gzip": "gzip",
}


def explanation_to_json(explanation: Explanation) -> dict[str, Any]:
    facts = explanation.records or RecordDetails()
    return {
        "bytes": explanation.breakdown.size_bytes,
        "allocated_bytes": explanation.allocated_bytes,
        "files": explanation.files,
        "samples": explanation.samples,
        "format": explanation.store_format or "tfrecord",
        "ledger": explanation.breakdown.parts,
        "ledger_before_compression": explanation.breakdown.before_compression,
        "features": {
            key: {
                "bytes": count.size_bytes,
                "dtypes": _list_dtypes(count),
                "image": key in facts.image_keys,
                "records": count.records,
                "values": count.values,
                "data_bytes": count.data_bytes,
                "key_bytes": count.key_bytes,
                "encoding_bytes": count.encoding_bytes,
                "varint_growth_bytes": count.growth_bytes,
                "unparsed_bytes": count.unparsed_bytes,
                "negatives": count.negatives,
            }
            for key, count in facts.keys.items()
        },
        "sampled_records": facts.sampled_record_count,
        "advice": [
            {
                "remedy": saving.remedy,
                "keys": saving.keys,
                "advice": saving.advice,
                "lossy": saving.lossy,
                "sample_bytes": saving.sample_bytes,
                "sample_bytes_after": saving.sample_bytes_after,
                "projected_saving_bytes": round(saving.saved_fraction * facts.sampled_file_bytes),
            }
            for saving in _filter_savings(facts)
        ],
        "notes": _list_notes(explanation),
    }


def build_explanation_sections(explanation: Explanation) -> list[Section]:
    facts, tables = explanation.records, [_build_breakdown_table(explanation)]
    if facts and facts.keys:
        tables.append(_build_feature_table(facts, explanation.breakdown.before_compression is not None))
    counts = pluralize(explanation.samples, "sample" if explanation.store_format else "record")
    title = (
        f"{explanation.name}: {explanation.breakdown.size_bytes:,} bytes in "
        f"{pluralize(explanation.files, 'file')}, "
        f"{counts}" + (f", stored as {explanation.store_format}" if explanation.store_format else "")
    )
    sections = [Section(title, _list_notes(explanation), tables)]
    if facts and facts.savings:
        sections.append(Section("What would help", _format_advice(facts, explanation), []))
    return sections


def _list_notes(explanation: Explanation) -> list[str]:
    facts, notes = explanation.records, []
    if skipped := explanation.skipped:
        names = ", ".join(skipped[:3]) + (", …" if len(skipped) > 3 else "")
        notes.append(f"Left out, as not TFRecord: {pluralize(len(skipped), 'file')} ({names}).")
    if facts and facts.foreign_records:
        notes.append(
            f"{facts.foreign_records:,} of {pluralize(facts.records, 'record')} hold neither an Example "
            "nor a SequenceExample, so their payloads are not broken down."
        )
    if facts and facts.keys and not explanation.store_format:
        images = ", ".join(f"'{key}'" for key in facts.image_keys[:_MAX_LISTED_KEYS])
        notes.append(
            f"Taken as image data: {images}. All other values count as annotation data."
            if images
            else "No key looks like an image, so all values count as annotation data."
        )
    return notes


def _build_breakdown_table(explanation: Explanation) -> Table:
    breakdown, sample_count = explanation.breakdown, max(explanation.samples, 1)
    columns = [breakdown.parts, *([breakdown.before_compression] if breakdown.before_compression else [])]

    def format_cells(size_bytes: int, total_bytes: int) -> list[str]:
        if not size_bytes:
            return ["", "", ""]
        per_sample = format_bytes_per_sample(size_bytes / sample_count)
        return [f"{size_bytes:,}", _format_fraction(size_bytes, total_bytes), per_sample]

    rows = []
    for part, (name, _, _) in PART_STYLES.items():
        if any(parts.get(part) for parts in columns):
            cells = [c for parts in columns for c in format_cells(parts.get(part, 0), sum(parts.values()))]
            rows.append(Row([name, *cells]))
    totals = [sum(parts.values()) for parts in columns]
    rows.append(Row(["total", *(c for total in totals for c in format_cells(total, total))], emphasis=True))
    slack_bytes = explanation.allocated_bytes - breakdown.size_bytes
    slack_cells = [f"{slack_bytes:,}", "", format_bytes_per_sample(slack_bytes / sample_count)]
    slack_cells += ["", "", ""] * (len(columns) - 1)
    rows.append(Row(["filesystem slack, besides", *slack_cells], is_auxiliary=True))
    headers = ["part", "bytes", "share", "each", *["uncompressed", "share", "each"] * (len(columns) - 1)]
    return Table("Where the bytes go", headers, "l" + "r" * (len(headers) - 1), [rows])


def _build_feature_table(facts: RecordDetails, is_compressed: bool) -> Table:
    largest = sorted(facts.keys.items(), key=lambda item: -item[1].size_bytes)
    total_bytes = sum(count.size_bytes for _, count in largest)
    rows = []
    for key, count in largest[:_MAX_LISTED_KEYS]:
        tag_bytes = count.encoding_bytes - count.growth_bytes
        component_sizes = [count.data_bytes, count.key_bytes, tag_bytes, count.growth_bytes]
        sizes = [f"{count.size_bytes:,}", _format_fraction(count.size_bytes, total_bytes)]
        dtypes = " or ".join(_list_dtypes(count)) or "empty"
        per_record = [format_bytes_per_sample(size / facts.records) for size in component_sizes]
        rows.append(Row([key, dtypes, *sizes, *per_record]))
    notes = [
        "The last four columns are bytes a record. Growth is what varints add to the integers' own bytes."
    ]
    if omitted := largest[_MAX_LISTED_KEYS:]:
        size = sum(count.size_bytes for _, count in omitted)
        notes.append(f"{len(omitted):,} smaller features take {size:,} bytes. --json lists them all.")
    headers = ["key", "type", "bytes", "share", "data", "name", "tags", "growth"]
    title = "By feature, before compression" if is_compressed else "By feature"
    return Table(title, headers, "llrrrrrr", [rows], notes)


def _format_advice(facts: RecordDetails, explanation: Explanation) -> list[str]:
    lines = [
        f"Save {min(saving.saved_fraction, 0.99):.0%}, about "
        f"{format_size(saving.saved_fraction * facts.sampled_file_bytes)}"
        f"{' (lossy)' if saving.lossy else ''}: {saving.advice}"
        for saving in _filter_savings(facts)
    ]
    effective = {saving.remedy for saving in _filter_savings(facts)}
    if ineffective := dict.fromkeys(
        _REMEDY_NAMES[s.remedy] for s in facts.savings if s.remedy not in effective
    ):
        lines.append(f"Tried, and saved under {MIN_SAVING_FRACTION:.0%}: {', '.join(ineffective)}.")
    parts = explanation.breakdown.parts
    if parts.get("compressed") and parts.get("framing"):
        lines.append(
            "Some files are compressed and some are not. These shares are of the larger group alone, "
            f"which takes {format_size(facts.sampled_file_bytes)}."
        )
    records = pluralize(facts.records, "record")
    quantifier = (
        "all" if facts.sampled_record_count == facts.records else f"{facts.sampled_record_count:,} of the"
    )
    return [*lines, f"Each was measured alone, on {quantifier} {records}. They do not add up."]


def _list_dtypes(count: KeyStatistics) -> list[str]:
    """Return the dtypes that occur in `count`, named as in `inspect` and in a feature spec."""
    values = {"bytes": count.strings, "float32": count.floats, "int64": count.integers}
    return [dtype for dtype, value_count in values.items() if value_count]


def _filter_savings(facts: RecordDetails) -> list[Saving]:
    return [saving for saving in facts.savings if saving.saved_fraction >= MIN_SAVING_FRACTION]


def _format_fraction(size_bytes: int, total_bytes: int) -> str:
    return "<0.1%" if size_bytes < total_bytes / 2000 else f"{size_bytes / total_bytes:.1%}"
