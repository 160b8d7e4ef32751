"""Estimate size savings, by applying each remedy to a sample of records and measuring the result."""

import string
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count, product
from typing import Any

import numpy as np

from formatbench.core.columns import Array
from formatbench.errors import FormatbenchError
from formatbench.explain.record_images import (
    find_declared_shape,
    infer_square_shape,
    is_encoded,
    iter_features,
)
from formatbench.images import codec
from formatbench.images.file_suffix import SIGNATURE_BYTES, detect_image_suffix
from formatbench.tfrecord.framing import frame_payload
from formatbench.tfrecord.inspection.feature_statistics import KeyStatistics
from formatbench.tfrecord.inspection.summary import classify_payload
from formatbench.tfrecord.messages import SequenceExample, get_dtype_and_values

# A shorter list of small integers is probably labels or sizes, which are not worth packing as bytes.
_MIN_PACKED_LIST_LENGTH = 32
# Each remedy costs a pass over the sample, so only the largest keys are evaluated individually.
_MAX_EVALUATED_KEYS = 8
_MAX_JPEG_SIDE = 65_500


@dataclass(frozen=True)
class Saving:
    remedy: str
    """`bytes`, `jpeg`, `zigzag`, `short-keys` or `gzip`."""
    keys: tuple[str, ...]
    advice: str
    lossy: bool
    sample_bytes: int
    sample_bytes_after: int

    @property
    def saved_fraction(self) -> float:
        return 1 - self.sample_bytes_after / self.sample_bytes


@dataclass(frozen=True)
class _Remedy:
    name: str
    keys: tuple[str, ...]
    advice: str
    transform: Callable[[Any], None]
    lossy: bool = False


class SampledRecords:
    """A sample of records. If `compressed` is true, all sizes are measured after compression."""

    def __init__(self, payloads: Sequence[bytes], compressed: bool) -> None:
        self._payloads, self._compressed = payloads, compressed
        self._parsed = [classify_payload(payload)[1] for payload in payloads]
        self.messages = [message for message in self._parsed if message is not None]

    def estimate_savings(self, keys: Mapping[str, KeyStatistics], image_keys: Sequence[str]) -> list[Saving]:
        """Return a `Saving` for every applicable remedy, largest first, including those that save nothing."""
        if not self._payloads:
            return []
        savings = []
        baseline_bytes = _measure_file_bytes(self._transform_payloads(lambda _: None), self._compressed)
        for remedy in self._iter_remedies(keys, image_keys):
            size_bytes = _measure_file_bytes(self._transform_payloads(remedy.transform), self._compressed)
            sizes = baseline_bytes, size_bytes
            savings.append(Saving(remedy.name, remedy.keys, remedy.advice, remedy.lossy, *sizes))
        if not self._compressed:
            advice = "Compress the files with gzip. They can then only be read sequentially, and more slowly."
            sizes = _measure_file_bytes(self._payloads, False), _measure_file_bytes(self._payloads, True)
            savings.append(Saving("gzip", (), advice, False, *sizes))
        return sorted(savings, key=lambda saving: -saving.saved_fraction)

    def _transform_payloads(self, transform: Callable[[Any], None]) -> list[bytes]:
        payloads = []
        for payload, message in zip(self._payloads, self._parsed, strict=True):
            if message is not None:
                transform(copy := SequenceExample.FromString(payload))
                payload = copy.SerializeToString(deterministic=True)
            payloads.append(payload)
        return payloads

    def _iter_remedies(
        self, keys: Mapping[str, KeyStatistics], image_keys: Sequence[str]
    ) -> Iterator[_Remedy]:
        for key in sorted(keys, key=lambda key: -keys[key].size_bytes)[:_MAX_EVALUATED_KEYS]:
            yield from self._iter_key_remedies(key, keys[key], key in image_keys)
        if negative_keys := tuple(key for key, statistics in keys.items() if statistics.negatives):
            count = sum(keys[key].negatives for key in negative_keys)
            advice = (
                f"{count:,} negative integers in {_format_key_list(negative_keys)} take 10 bytes each. "
                "Shift them, or store 2n for n ≥ 0 and -2n - 1 otherwise (zigzag)."
            )
            yield _Remedy("zigzag", negative_keys, advice, _make_transform(negative_keys, _encode_zigzag))
        if keys:
            advice = "Key names are repeated in every record. Shorten them to a letter or two."
            yield _Remedy("short-keys", (), advice, _make_key_shortener(keys))

    def _iter_key_remedies(self, key: str, statistics: KeyStatistics, is_image: bool) -> Iterator[_Remedy]:
        to_pixels: Callable[[Array], Array] | None = None
        is_long = statistics.values >= _MIN_PACKED_LIST_LENGTH * statistics.records
        if is_long and statistics.kind in ("int64", "float"):
            features = (feature for message in self.messages for feature in iter_features(message, key))
            values = np.concatenate([np.empty(0), *map(_to_float_array, features)])
            if not len(values) or statistics.beyond_uint8 or not np.isfinite(values).all():
                return
            to_pixels, method, lossy = _choose_uint8_conversion(values)
            if not is_image and lossy:
                return
            article = "an" if statistics.integers else "a"
            advice = f"'{key}' is {article} {statistics.kind} list. Store it as uint8 {method}."
            yield _Remedy("bytes", (key,), advice, _make_transform([key], _make_packer(to_pixels)), lossy)
        if is_image and (to_pixels or statistics.kind == "bytes"):
            contents = "images that are not JPEG" if is_encoded(statistics) else "decoded pixels"
            encoder = _JpegEncoder(to_pixels, is_encoded(statistics))
            if any(encoder.can_encode(message, key) for message in self.messages[:16]):
                problem = f"'{key}' holds {contents}{encoder.assumption}."
                advice = f"{problem} Store JPEG at quality {codec.JPEG_QUALITY}."
                yield _Remedy("jpeg", (key,), advice, _make_transform([key], encoder), lossy=True)


class _JpegEncoder:
    def __init__(self, to_pixels: Callable[[Array], Array] | None, encoded: bool) -> None:
        self._to_pixels, self._encoded = to_pixels, encoded
        self.assumption = ""

    def can_encode(self, message: Any, key: str) -> bool:
        items = (item for feature in iter_features(message, key) for item in self._get_items(feature))
        return any(self._decode_image(message, item) is not None for item in items)

    def __call__(self, message: Any, feature: Any) -> None:
        images = [self._decode_image(message, item) for item in self._get_items(feature)]
        if images and all(image is not None for image in images):
            feature.bytes_list.value[:] = [codec.encode_jpeg(image) for image in images if image is not None]

    def _get_items(self, feature: Any) -> list[bytes]:
        if self._to_pixels:
            return [self._to_pixels(_to_float_array(feature)).tobytes()]
        return list(feature.bytes_list.value)

    def _decode_image(self, message: Any, item: bytes) -> Array | None:
        if self._encoded:
            try:
                lossless = detect_image_suffix(item[:SIGNATURE_BYTES]) not in ("jpg", "webp")
                if not lossless:
                    return None
                image = codec.decode_image(item, 1 if codec.read_header(item).is_gray else 3)
            except FormatbenchError:
                return None
        elif shape := find_declared_shape(message, len(item)):
            image = np.frombuffer(item, np.uint8).reshape(shape)
        elif len(item) % 4 == 0 and (shape := find_declared_shape(message, len(item) // 4)):
            floats = np.nan_to_num(np.frombuffer(item, "<f4")).astype(np.float64)
            image, self.assumption = _rescale_to_uint8(floats).reshape(shape), ", taken to be float32"
        elif shape := infer_square_shape(len(item)):
            image = np.frombuffer(item, np.uint8).reshape(shape)
            self.assumption = f", taken to be {'×'.join(map(str, shape))}"
        else:
            return None
        is_encodable = image.shape[2] in (1, 3) and max(image.shape) <= _MAX_JPEG_SIDE
        return image if is_encodable else None


def _choose_uint8_conversion(values: Array) -> tuple[Callable[[Array], Array], str, bool]:
    """Return a function that converts `values` to uint8, its description, and whether it is lossy."""
    levels = np.unique(values)
    if levels[0] >= 0 and levels[-1] <= 255 and (levels == levels.round()).all():
        return lambda row: row.astype(np.uint8), "in one bytes value", False
    if len(levels) <= 256:
        description = (
            f"in one bytes value, and map it back on loading: the sample has {len(levels)} distinct values"
        )
        return lambda row: np.searchsorted(levels, row).astype(np.uint8), description, False
    return _rescale_to_uint8, "pixels in one bytes value, and normalize on loading", True


def _rescale_to_uint8(values: Array) -> Array:
    if not len(values) or not np.ptp(values):
        return np.zeros(len(values), np.uint8)
    rescaled: Array = ((values - values.min()) * (255 / np.ptp(values))).round().astype(np.uint8)
    return rescaled


def _to_float_array(feature: Any) -> Array:
    return np.array(get_dtype_and_values(feature)[1][:], np.float64)


def _make_transform(keys: Sequence[str], transform: Callable[[Any, Any], None]) -> Callable[[Any], None]:
    def transform_message(message: Any) -> None:
        for key in keys:
            for feature in iter_features(message, key):
                transform(message, feature)

    return transform_message


def _make_packer(to_pixels: Callable[[Array], Array]) -> Callable[[Any, Any], None]:
    def pack_feature(_: Any, feature: Any) -> None:
        data = to_pixels(_to_float_array(feature)).tobytes()
        feature.bytes_list.value[:] = [data]

    return pack_feature


def _encode_zigzag(_: Any, feature: Any) -> None:
    if values := feature.int64_list.value[:]:
        signed = np.array(values, np.int64)
        feature.int64_list.value[:] = ((signed << 1) ^ (signed >> 63)).tolist()


def _make_key_shortener(keys: Mapping[str, KeyStatistics]) -> Callable[[Any], None]:
    names = ("".join(name) for size in count(1) for name in product(string.ascii_letters, repeat=size))
    short_keys = dict(zip(keys, names, strict=False))

    def shorten_keys(message: Any) -> None:
        original = SequenceExample()
        original.CopyFrom(message)
        message.Clear()
        for key, feature in original.context.feature.items():
            message.context.feature[short_keys.get(key, key)].CopyFrom(feature)
        for key, steps in original.feature_lists.feature_list.items():
            message.feature_lists.feature_list[short_keys.get(key, key)].CopyFrom(steps)

    return shorten_keys


def _measure_file_bytes(payloads: Sequence[bytes], compressed: bool) -> int:
    data = b"".join(map(frame_payload, payloads))
    return len(zlib.compress(data, wbits=16 + zlib.MAX_WBITS)) if compressed else len(data)


def _format_key_list(keys: Sequence[str]) -> str:
    return ", ".join(f"'{key}'" for key in keys[:3]) + (f" and {len(keys) - 3} more" if len(keys) > 3 else "")
