"""Claims 7 and 8: data whose size varies from record to record."""

from collections.abc import Sequence

import numpy as np

from formatbench.claims.finding import (
    MUCH_LARGER_RATIO,
    PARITY_RATIO,
    Finding,
    Measurement,
    build_finding,
    format_range,
)
from formatbench.claims.formula import Example
from formatbench.claims.record_sizes import RecordSizeMeter
from formatbench.core.columns import Array
from formatbench.tfrecord.features import FixedLenFeature
from formatbench.tfrecord.raw import decode_raw

_RECORD_COUNT = 500
_MEAN_BOX_COUNT = 6
_IMAGE_COUNT = 20
_SHAPE_KEYS = ("height", "width", "depth")


def evaluate_variable_lengths(
    meter: RecordSizeMeter, skews: Sequence[float] = (0, 0.25, 0.5, 1, 1.5), dtype: str = "<f4"
) -> Finding:
    cases: list[Measurement] = []
    for skew in skews:
        rng = np.random.default_rng(0)
        counts = (_MEAN_BOX_COUNT * rng.lognormal(-(skew**2) / 2, skew, _RECORD_COUNT)).round().astype(int)
        rows = [rng.integers(0, 500, 4 * count).astype(dtype) for count in counts]
        as_list = meter.measure_size([{"boxes": row} for row in rows], "list")
        padded = meter.measure_size([_build_padded_example(row, 4 * counts.max()) for row in rows], "padded")
        packed = meter.measure_size([{"boxes": [row.tobytes()]} for row in rows], "packed")
        parsed = meter.parse_records({"boxes": FixedLenFeature([], "bytes")})
        decoded = (decode_raw(example["boxes"], dtype) for example in parsed)
        is_exact = all(map(np.array_equal, decoded, rows, strict=True))
        cases.append(
            {"most_boxes": int(counts.max()), **as_list, **packed, **padded}
            | {"padded_ratio": padded["padded"] / as_list["list"]}
            | {"holds": is_exact and packed["packed"] <= PARITY_RATIO * as_list["list"]}
        )
    under = [case["most_boxes"] for case in cases if case["padded_ratio"] < MUCH_LARGER_RATIO]
    over = [case["most_boxes"] for case in cases if case["padded_ratio"] >= MUCH_LARGER_RATIO]
    title = f"{_RECORD_COUNT} records of about {_MEAN_BOX_COUNT} boxes"
    return build_finding(
        7,
        {f"{title}: a list, packed in one bytes value, and padded": cases},
        rule="The bytes value parses as a fixed-length feature, decodes exactly, and is within 10% of the "
        "list.",
        summary="One bytes value was "
        f"{format_range((case['packed'] / case['list'] for case in cases), '.3f')}× the list. "
        f"Padding was {format_range((case['padded_ratio'] for case in cases), '.1f')}×, "
        "as the largest record went from "
        f"{format_range(case['most_boxes'] for case in cases)} boxes.",
        crossover=f"Padding doubles the file when the largest record has between {max(under)} and "
        f"{min(over)} boxes."
        if under and over
        else None,
        notes=[
            "Box counts are log-normal, and more skewed in each row. A padded record also holds its count."
        ],
    )


def evaluate_image_shapes(meter: RecordSizeMeter, sides: Sequence[int] = (8, 16, 32, 64, 224)) -> Finding:
    spec = {"image": FixedLenFeature([], "bytes")} | dict.fromkeys(_SHAPE_KEYS, FixedLenFeature([], "int64"))
    cases: list[Measurement] = []
    for side in sides:
        rng = np.random.default_rng(0)
        sizes = rng.integers(side * 3 // 4, side * 5 // 4 + 1, (_IMAGE_COUNT, 2)).tolist()
        images = [rng.integers(0, 256, (*size, 3), np.uint8) for size in sizes]
        without_shape = meter.measure_size([{"image": [image.tobytes()]} for image in images], "bare")
        with_shape = meter.measure_size([_build_example_with_shape(image) for image in images], "shaped")
        decoded = map(_decode_image, meter.parse_records({**spec}))
        is_exact = all(map(np.array_equal, decoded, images, strict=True))
        ratio = with_shape["shaped"] / without_shape["bare"]
        shape_bytes = (with_shape["shaped"] - without_shape["bare"]) / _IMAGE_COUNT
        case: Measurement = {"side": side, **without_shape, **with_shape, "bytes_each": shape_bytes}
        case |= {"percent_more": 100 * (ratio - 1), "restored": is_exact}
        cases.append(case | {"holds": is_exact and ratio <= PARITY_RATIO})
    costs = [case["bytes_each"] for case in cases]
    restored = "Every image" if all(case["restored"] for case in cases) else "Not every image"
    return build_finding(
        8,
        {f"{_IMAGE_COUNT} colour images, whose sides vary by a quarter either way": cases},
        rule="Every image comes back exactly, and height, width and depth add at most 10% to the file.",
        summary=f"{restored} came back from FixedLenFeature([], bytes). "
        f"A shape took {format_range(costs, '.0f')} bytes, "
        f"which added {format_range((case['percent_more'] for case in cases), '.2f')}%.",
        crossover=f"Shapes add over 10% to records under {min(costs) / (PARITY_RATIO - 1):.0f} bytes.",
    )


def _decode_image(example: dict[str, Array]) -> Array:
    return decode_raw(example["image"], np.uint8).reshape([int(example[key]) for key in _SHAPE_KEYS])


def _build_padded_example(row: Array, length: int) -> Example:
    return {"boxes": np.pad(row, (0, length - len(row))), "count": np.array([len(row) // 4])}


def _build_example_with_shape(image: Array) -> Example:
    shape_features = {key: np.array([side]) for key, side in zip(_SHAPE_KEYS, image.shape, strict=True)}
    return {"image": [image.tobytes()], **shape_features}
