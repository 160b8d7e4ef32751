"""Claims 1 to 3: the size overhead of a record."""

import csv
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from formatbench.claims.finding import (
    MUCH_LARGER_RATIO,
    PARITY_RATIO,
    Finding,
    Measurement,
    build_finding,
    format_range,
)
from formatbench.claims.formula import Example, Values
from formatbench.claims.record_sizes import RecordSizeMeter
from formatbench.core.columns import Array

CellGenerator = Callable[[np.random.Generator, tuple[int, int]], Array]

CELL_GENERATORS: Mapping[str, CellGenerator] = {
    "digits": lambda rng, shape: rng.integers(0, 10, shape),
    "6-digit integers": lambda rng, shape: rng.integers(100_000, 1_000_000, shape),
    "-1 or 1": lambda rng, shape: rng.choice([-1, 1], shape),
    "floats like 3.14": lambda rng, shape: rng.uniform(0, 10, shape).round(2).astype(np.float32),
    "full floats": lambda rng, shape: rng.standard_normal(shape).astype(np.float32),
    "40-letter text": lambda rng, shape: rng.integers(97, 123, (*shape, 40), np.uint8).view("S40")[..., 0],
}
KEYS = ("y", "label", "image/class/label", "image/object/class/label/from/the/second/annotation/pass")

_KEY_PER_COLUMN = "key per column"
_ONE_LIST = "one list"
_TABLE_ROW_COUNT = 50


def evaluate_framing(
    meter: RecordSizeMeter, payload_sizes: Sequence[int] = (0, 1, 100, 10_000, 1_000_000)
) -> Finding:
    cases: list[Measurement] = []
    for count, size in enumerate(payload_sizes, 3):
        sizes = meter.measure_size([bytes(size)] * count)
        cases.append({"payload": size, "records": count, **sizes, "framing": sizes["bytes"] / count - size})
    costs = [case["framing"] for case in cases]
    cases = [case | {"holds": case["framing"] == costs[0]} for case in cases]
    return build_finding(
        1,
        {"Bytes of framing for each record": cases},
        rule="A file is larger than its payloads by the same number of bytes a record at every payload size.",
        summary=f"Framing took {format_range(costs)} bytes a record, "
        f"for payloads of {format_range(payload_sizes, ',')} bytes.",
        crossover=f"It adds over 10% to payloads under {max(costs) / (PARITY_RATIO - 1):.0f} bytes.",
    )


def evaluate_key_names(meter: RecordSizeMeter, keys: Sequence[str] = KEYS, count: int = 1000) -> Finding:
    cases: list[Measurement] = []
    for key in keys:
        sizes = meter.measure_size([{key: np.array([7])}] * count)
        # Include the length prefix and the following tag, so that a short key does not match by chance.
        copies = meter.path.read_bytes().count(b"%c%s\x12" % (len(key), key.encode()))
        percent = 100 * copies * len(key) / sizes["bytes"]
        cases.append(
            {"key_length": len(key), "records": count, **sizes, "copies": copies}
            | {"percent_of_file": percent, "holds": copies == count}
        )
    other_bytes = cases[0]["bytes"] / count - cases[0]["key_length"]
    counts = format_range((case["copies"] for case in cases), ",")
    percents = format_range((case["percent_of_file"] for case in cases), ".0f")
    return build_finding(
        2,
        {"One small integer under one key": cases},
        rule="The key occurs in the file once for each record.",
        summary=f"{count:,} records held {counts} copies of their key, "
        f"which made up {percents}% of the file.",
        crossover=f"Beside one small integer, a key of over {other_bytes:g} characters is most of the file.",
    )


def evaluate_csv_ratio(
    meter: RecordSizeMeter,
    cells: Mapping[str, CellGenerator] = CELL_GENERATORS,
    widths: Sequence[int] = (1, 10, 100),
) -> Finding:
    tables: dict[str, list[Measurement]] = {}
    crossings = []
    for layout, title in ((_KEY_PER_COLUMN, "A key for each column"), (_ONE_LIST, "One list for each row")):
        tables[title] = [
            {"cells": name, **_measure_table(meter, generate_cells, width, layout)}
            for name, generate_cells in cells.items()
            for width in widths
        ]
        for name, generate_cells in cells.items():
            cell_cases = [case for case in tables[title] if case["cells"] == name]
            failing_widths = [case["columns"] for case in cell_cases if not case["holds"]]
            if cell_cases[0]["holds"] and failing_widths:
                measure = partial(_measure_table, meter, generate_cells, layout=layout)
                width = next(n for n in range(2, failing_widths[0] + 1) if not measure(n)["holds"])
                crossings.append(f"{width} columns of {name} ({layout})")
    per_column_ratios, one_list_ratios = ([case["times_csv"] for case in cases] for cases in tables.values())
    crossover = f"It first falls under {MUCH_LARGER_RATIO:g}× at {'; '.join(crossings)}."
    return build_finding(
        3,
        tables,
        rule=f"The TFRecord file is at least {MUCH_LARGER_RATIO:g}× the CSV file, header included.",
        summary=f"With a key for each column, TFRecord was {format_range(per_column_ratios, '.2f')}× the "
        f"CSV. With one list for each row, it was {format_range(one_list_ratios, '.2f')}×.",
        crossover=crossover if crossings else None,
        notes=[
            f"Tables have {_TABLE_ROW_COUNT} rows, and columns named c0, c1 and so on. "
            "CSV has each float32's shortest form."
        ],
    )


def _measure_table(
    meter: RecordSizeMeter, generate_cells: CellGenerator, width: int, layout: str
) -> Measurement:
    table = generate_cells(np.random.default_rng(0), (_TABLE_ROW_COUNT, width))
    names, path = [f"c{column}" for column in range(width)], meter.directory / "claim.csv"
    with path.open("w", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows([names, *table.astype(str).tolist()])
    records: list[Example] = [
        {name: _to_feature_values(row[k : k + 1]) for k, name in enumerate(names)}
        if layout == _KEY_PER_COLUMN
        else {"c": _to_feature_values(row)}
        for row in table
    ]
    sizes, csv_bytes = meter.measure_size(records), path.stat().st_size
    ratio = sizes["bytes"] / csv_bytes
    holds = ratio >= MUCH_LARGER_RATIO
    return {"columns": width, "csv": csv_bytes, **sizes, "times_csv": ratio, "holds": holds}


def _to_feature_values(row: Any) -> Values:
    values: Values = row.tolist() if row.dtype.kind == "S" else row
    return values
