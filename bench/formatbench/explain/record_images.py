"""Detect which keys of third-party records hold images, and infer their shapes."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from formatbench.tfrecord.inspection.feature_statistics import KeyStatistics
from formatbench.tfrecord.messages import get_dtype_and_values

# The word may be followed by a storage suffix, as in `image_raw`, but not by metadata, as in `image_id`.
_IMAGE_KEY_PATTERN = re.compile(
    r"(^|[^a-z])(image|img|pixel|frame|picture|photo)s?"
    r"([^a-z]?(raw|data|bytes|encoded|decoded|pixels|floats?|ints?|values|array|tensor|buffer))?$"
)
_DIMENSION_NAMES = (("height", "rows"), ("width", "cols"), ("depth", "channels"))
# An 8×8 grayscale image. A shorter value under such a key is more likely a name.
_MIN_IMAGE_VALUES = 64


def iter_features(message: Any, key: str) -> Iterator[Any]:
    """Yield the context feature `key` of a `SequenceExample`, and each step of its feature list `key`."""
    if key in message.context.feature:
        yield message.context.feature[key]
    if key in message.feature_lists.feature_list:
        yield from message.feature_lists.feature_list[key].feature


def find_image_keys(keys: Mapping[str, KeyStatistics], messages: Sequence[Any]) -> list[str]:
    """Return the keys that hold image files, have an image-like name, or match the declared shape."""
    image_keys = []
    for key, statistics in keys.items():
        is_large = statistics.data_bytes >= _MIN_IMAGE_VALUES * statistics.records
        has_image_name = _IMAGE_KEY_PATTERN.search(key.lower())
        if is_encoded(statistics) or (is_large and (has_image_name or _matches_shape(key, messages))):
            image_keys.append(key)
    return image_keys


def is_encoded(statistics: KeyStatistics) -> bool:
    return 2 * statistics.encoded_bytes > statistics.data_bytes


def find_declared_shape(message: Any, value_count: int) -> tuple[int, int, int] | None:
    """Return the record's height, width and channels, or None unless their product is `value_count`."""
    scalars = {
        re.split("[/_.]", key.lower())[-1]: feature.int64_list.value[0]
        for key, feature in sorted(message.context.feature.items(), reverse=True)
        if len(feature.int64_list.value) == 1
    }
    height, width, depth = (
        next((scalars[name] for name in names if name in scalars), 0) for names in _DIMENSION_NAMES
    )
    for channels in [depth] if depth else [1, 3, 4]:
        if min(height, width) > 0 and height * width * channels == value_count:
            return height, width, channels
    return None


def infer_square_shape(value_count: int) -> tuple[int, int, int] | None:
    for channels in (1, 3):
        side = math.isqrt(value_count // channels)
        if side and side * side * channels == value_count:
            return side, side, channels
    return None


def _matches_shape(key: str, messages: Sequence[Any]) -> bool:
    matches = []
    for message in messages[:16]:
        for feature in iter_features(message, key):
            dtype, values = get_dtype_and_values(feature)
            lengths = [len(value) for value in values] if dtype == "bytes" else [len(values)]
            matches += [find_declared_shape(message, length) is not None for length in lengths]
    return bool(matches) and all(matches)
