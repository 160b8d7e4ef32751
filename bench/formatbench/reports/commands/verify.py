"""The output of `formatbench verify`."""

from collections.abc import Iterator, Sequence

from formatbench.reports.wording.text import format_size, pluralize
from formatbench.stores.integrity_check import MAX_REPORTED_SAMPLES, IntegrityReport

_MAX_ITEMS = 20


def describe_integrity(report: IntegrityReport) -> Iterator[str]:
    if report.outcome == "damaged":
        yield f"{report.store} is damaged."
        yield from _describe_corruption(report)
    elif report.outcome == "undecided":
        yield f"{report.store} can be read, but its format rounds boxes, so its fingerprint is of no use."
    elif report.has_checksums:
        size = format_size(report.bytes)
        yield f"{report.store} is intact: checked {pluralize(report.files, 'file')} of {size}."
    else:
        yield f"{report.store} is intact: its samples match the fingerprint in its manifest."
    if not report.has_checksums:
        yield (
            "It has no checksums, since an older release wrote it, so corruption cannot be traced to a file "
            "or a sample. Convert it again to get them."
        )
    if report.other_files:
        yield f"Not part of the store, and not checked: {_format_truncated_list(report.other_files)}."


def _describe_corruption(report: IntegrityReport) -> Iterator[str]:
    files = [f"  {name} {fault}." for name, fault in report.damaged_files.items()]
    yield from files[:_MAX_ITEMS]
    if len(files) > _MAX_ITEMS:
        yield f"  And {len(files) - _MAX_ITEMS:,} more files, which --json lists."
    if samples := report.damaged_samples:
        count = pluralize(len(samples), "sample")
        count = f"At least {count}" if len(samples) == MAX_REPORTED_SAMPLES else count
        yield f"{count} cannot be read as written, by id: {_format_truncated_list(samples)}."
    if report.read_error:
        yield report.read_error
    elif files:
        yield "Copy the damaged files again, or write the store again."


def _format_truncated_list(items: Sequence[object]) -> str:
    joined = ", ".join(map(str, items[:_MAX_ITEMS]))
    return f"{joined} and {len(items) - _MAX_ITEMS:,} more" if len(items) > _MAX_ITEMS else joined
