"""Claims 4, 5, 6 and 10: the encoded size of a number, and the interpretation of its bytes."""

import math
from collections.abc import Sequence
from itertools import groupby
from typing import Literal

import numpy as np

from formatbench.claims.finding import Finding, Measurement, build_finding, format_range
from formatbench.claims.record_sizes import RecordSizeMeter
from formatbench.core.columns import Array
from formatbench.sources.builtin import open_builtin
from formatbench.tfrecord.features import VarLenFeature
from formatbench.tfrecord.raw import decode_raw, read_fixed_length

NEGATIVES = (-1, -128, -(2**31), -(2**63))
FLOATS = (
    np.float32(0),
    np.float32(1),
    np.float32(3e38),
    np.float64(0.1),
    np.float64(math.pi),
    np.float64(2**24 + 1),
)

# For lists of this length and of twice this length, every enclosing length prefix is two bytes.
_COPY_COUNT = 200
_IMAGE_COUNT = 32
_METHOD_NOTE = (
    f"A value's cost is the difference between files of {_COPY_COUNT} and {2 * _COPY_COUNT} copies of it."
)


def evaluate_small_integers(meter: RecordSizeMeter, values: Sequence[int] = range(256)) -> Finding:
    costs = {value: _measure_value_size(meter, np.array(value)) for value in values}
    runs = [list(run) for _, run in groupby(values, lambda value: costs[value]["bytes_each"])]
    has_both_sizes = {cost["bytes_each"] for cost in costs.values()} == {1, 2}
    cases = [{"values": format_range(run), **costs[run[-1]], "holds": has_both_sizes} for run in runs]
    datasets = {name: open_builtin(name, _IMAGE_COUNT) for name in ("digits", "thumbs")}
    images = {name: next(dataset.iter_batches())["image"] for name, dataset in datasets.items()}
    images["noise"] = np.random.default_rng(0).integers(0, 256, (_IMAGE_COUNT, 784), np.uint8)
    image_cases = [_measure_list_and_bytes(meter, name, pixels) for name, pixels in images.items()]
    return build_finding(
        4,
        {"Every uint8": cases, f"{_IMAGE_COUNT} images as a list and as one bytes value": image_cases},
        rule="Some values take one byte, and all the others two.",
        summary="Bytes for each value: "
        + ", and ".join(f"{case['bytes_each']:g} for {case['values']}" for case in cases)
        + f". Images as a list were {format_range((case['ratio'] for case in image_cases), '.2f')}× "
        "their size as bytes.",
        crossover=f"The cost rises at {runs[1][0]}." if len(runs) > 1 else None,
        notes=[_METHOD_NOTE],
    )


def evaluate_negative_integers(meter: RecordSizeMeter, values: Sequence[int] = NEGATIVES) -> Finding:
    cases = [{"value": value, **_measure_value_size(meter, np.array(value))} for value in values]
    zero, largest = ({"value": n, **_measure_value_size(meter, np.array(n))} for n in (0, 2**63 - 1))
    cases = [case | {"holds": case["bytes_each"] == 10} for case in cases]
    return build_finding(
        5,
        {"Integers in an int64 list": [*cases, zero, largest]},
        rule="The value takes ten bytes.",
        summary=f"Values from {min(values):,} to {max(values):,} took "
        f"{format_range(case['bytes_each'] for case in cases)} "
        f"bytes each. The largest positive int64 took {largest['bytes_each']:g}.",
        crossover=f"At zero, which takes {zero['bytes_each']:g}.",
        notes=[_METHOD_NOTE],
    )


def evaluate_float_sizes(meter: RecordSizeMeter, values: Sequence[np.floating] = FLOATS) -> Finding:
    cases: list[Measurement] = []
    for value in values:
        cost = _measure_value_size(meter, np.array(value))
        parsed_value = float(meter.parse_records({"x": VarLenFeature("float32")})[0]["x"].values[0])
        bits = 8 * cost.pop("bytes_each")
        cases.append(
            {"given": f"{value.dtype} {value!s}", **cost, "bits_each": bits}
            | {"read_back": "the same" if parsed_value == float(value) else repr(parsed_value)}
        )
    widths = {case["bits_each"] for case in cases}
    changed_count = sum(case["read_back"] != "the same" for case in cases)
    varies = len(widths) > 1 and min(widths) >= 32 and max(widths) <= 64
    return build_finding(
        6,
        {"Floats in a float list": [case | {"holds": varies} for case in cases]},
        rule="The cost varies between 32 and 64 bits with the value or its type. One fixed width fails.",
        summary=f"Every float took {format_range(widths)} bits, whatever its type, and {changed_count} of "
        f"the {sum(value.itemsize == 8 for value in values)} float64 values came back changed.",
        notes=[_METHOD_NOTE],
    )


def evaluate_float_reinterpretation(
    meter: RecordSizeMeter, data: bytes = bytes.fromhex("AABBCCDD")
) -> Finding:
    path = meter.directory / "claim.bin"
    path.write_bytes(data)
    (record,) = read_fixed_length(path, len(data))
    cases: list[Measurement] = []
    orders: tuple[Literal["little", "big"], ...] = ("little", "big")
    for order in orders:
        (value,) = decode_raw(record, np.float32, order == "little")
        integer = int.from_bytes(data, order)
        cases.append(
            {"byte_order": order, "as_integer": integer, "as_float32": str(value)}
            | {"predicted": str(np.float32(_decode_ieee_754(integer))), "holds": float(value) == integer}
        )
    return build_finding(
        10,
        {f"The bytes {data.hex(' ').upper()}": cases},
        rule="The float32 equals the integer that the bytes spell in that order.",
        summary=f"{data.hex(' ').upper()} spells {cases[1]['as_integer']:,}. As a float32 it is "
        f"{cases[0]['as_float32']} little-endian, which is decode_raw's default, and "
        f"{cases[1]['as_float32']} big-endian.",
    )


def _measure_value_size(meter: RecordSizeMeter, value: Array) -> Measurement:
    short_file = meter.measure_size([{"x": np.full(_COPY_COUNT, value)}])
    long_file = meter.measure_size([{"x": np.full(2 * _COPY_COUNT, value)}])
    return {**long_file, "bytes_each": (long_file["bytes"] - short_file["bytes"]) / _COPY_COUNT}


def _measure_list_and_bytes(meter: RecordSizeMeter, name: str, images: Array) -> Measurement:
    as_list = meter.measure_size([{"image": image.astype(np.int64)} for image in images], "as_list")
    as_bytes = meter.measure_size([{"image": [image.tobytes()]} for image in images], "as_bytes")
    return {"images": name, **as_list, **as_bytes, "ratio": as_list["as_list"] / as_bytes["as_bytes"]}


def _decode_ieee_754(bits: int) -> float:
    sign, exponent, fraction = -1 if bits >> 31 else 1, bits >> 23 & 0xFF, bits & 0x7FFFFF
    if exponent == 0xFF:
        return math.nan if fraction else sign * math.inf
    return sign * math.ldexp(fraction + (1 << 23) * bool(exponent), max(exponent, 1) - 150)
