"""The size breakdown in a run's report."""

from formatbench.reports.tables.size_breakdown import build_breakdown_chart, build_breakdown_table
from runs import make_case, make_result


def make_breakdown_result(*breakdowns):
    result = make_result(*(make_case(f"f{number}", [1.0]) for number in range(len(breakdowns))))
    for store, (breakdown, uncompressed) in zip(result.stores, breakdowns, strict=True):
        store.size_breakdown, store.uncompressed_size_breakdown = breakdown, uncompressed
    return result


def test_rows_are_bytes_for_each_sample_and_unknown_overhead_is_not_guessed():
    parts = {"image": 1_950_000, "keys": 34_000, "framing": 16_000}
    result = make_breakdown_result(
        (parts, None), ({"compressed": 4_000_000}, parts), ({"container": 6_000_000}, None)
    )
    table = build_breakdown_table(result, "cells")
    assert table.headers == ["format", "image", "keys", "framing", "container", "overhead", "slack"]
    assert [row.cells[1:] for row in table.groups[0]] == [
        ["1,950", "34.0", "16.0", "", "50.0", "100"],
        ["", "", "", "", "?", "200"],
        ["1,950", "34.0", "16.0", "", "50.0", ""],
        ["", "", "", "6,000", "?", "300"],
    ]
    assert table.groups[0][0].sort_keys == [None, 1950, 34, 16, 0, 50, 100]
    assert "f1: Compressed as a whole, to 4,000 bytes a sample." in table.notes
    overhead = build_breakdown_chart(result).panels[1].groups[0].bars
    assert [[(start, segment.size) for start, segment in bar.stack_segments()] for bar in overhead] == [
        [(0, 34), (34, 16)],
        [],
    ] * 2


def test_a_result_without_breakdowns_has_no_table_or_chart():
    result = make_breakdown_result(({}, None))
    assert build_breakdown_table(result, "cells") is None
    assert build_breakdown_chart(result).panels == []
