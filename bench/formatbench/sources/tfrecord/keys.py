"""Infer the roles of an `Example`'s keys, for well-known schemas and custom ones that resemble them."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from formatbench.errors import InputError
from formatbench.images.file_suffix import SIGNATURE_BYTES, detect_image_suffix
from formatbench.sources.column_roles import infer_column_roles, normalize_column_name, select_image_column
from formatbench.sources.files.paths import split_words
from formatbench.sources.options import SourceOptions

type Record = dict[str, Sequence[Any]]
"""The values of each key that has any. The steps of a feature list are joined."""

_TEXT_WORDS = {"filename", "name", "id", "path", "sha", "key", "object", "text"}
_MIN_RAW_VALUE_COUNT = 16

_TEXT = re.compile(rb"[^\0-\x08\x0e-\x1f]{0,1024}")
_DEPTHS = re.compile(r"(image|img)?(depth|n?channels|numchannels|c)")
_SHAPES = re.compile(r"(image|img)?(shape|size)")
_COUNTS = re.compile(r"objectsnumber|num(objects|boxes)")
_OBJECT_WORDS = {"object", "objects", "bbox", "box", "labels", "classes", "categories"}


@dataclass(frozen=True)
class ImageKey:
    key: str
    is_encoded: bool
    is_clip: bool


@dataclass(frozen=True)
class KeyRoles:
    """The keys of one record, by role."""

    name: str | None
    size: tuple[str | None, str | None, str | None]
    shape: str | None
    count: str | None
    box: tuple[str, ...]
    box_format: str | None
    labels: tuple[str, ...]
    classes: tuple[str, ...]


def find_image_key(records: Sequence[Record], path: str, options: SourceOptions) -> ImageKey | None:
    """Return the key that holds a file's images, inferred from its first `records`."""
    merged: Record = {}
    for record in reversed(records):
        merged |= record
    encoded = [key for key in merged if any(_is_encoded(record.get(key)) for record in records)]
    if options.image_key:
        key = options.image_key if options.image_key in merged else None
    else:
        key = select_image_column(encoded or _find_raw_images(merged, options), path)
    if key is None:
        return None
    has_frames = isinstance(merged[key][0], bytes) and any(len(record.get(key, ())) > 1 for record in records)
    if has_frames and key not in encoded:
        raise InputError(f"{path}: {key!r} holds several raw frames a record. Clips must be encoded frames.")
    return ImageKey(key, key in encoded, has_frames or (key in encoded and "frames" in split_words(key)))


def get_annotation_keys(record: Record, options: SourceOptions) -> frozenset[str]:
    """Return the keys that hold numbers or text. Binary data is never a class, even a mask named `label`."""
    byte_keys = (key for key, values in record.items() if isinstance(values[0], bytes))
    binary_keys = {key for key in byte_keys if not _TEXT.fullmatch(record[key][0])}
    return frozenset(record.keys() - (binary_keys - {"bboxes", options.box_key}))


@lru_cache(maxsize=256)
def infer_key_roles(present: frozenset[str], label_key: str | None, box_key: str | None) -> KeyRoles:
    keys = sorted(present)
    roles = infer_column_roles(tuple(keys), label_key if label_key in present else None, box_key)
    box, box_format = roles.box, roles.box_format
    if len(box) == 1 and not box_key:
        is_tutorial = box == ("bboxes",) and "objects_number" in present
        is_tfds = box[0].endswith(("objects/bbox", "faces/bbox"))
        box_format = "xyxy" if is_tutorial else "yxyx" if is_tfds else None
    class_keys = [key for key in roles.labels if _OBJECT_WORDS & set(split_words(key))]
    return KeyRoles(
        name=next(iter(roles.sample_names + roles.ids), None),
        size=(roles.height, roles.width, _find_key(_DEPTHS, keys)),
        shape=_find_key(_SHAPES, keys),
        count=_find_key(_COUNTS, keys),
        box=box,
        box_format=box_format,
        labels=tuple(key for key in roles.labels if key not in class_keys),
        classes=tuple(class_keys),
    )


def _find_key(pattern: re.Pattern[str], keys: Iterable[str]) -> str | None:
    return next((key for key in keys if pattern.fullmatch(normalize_column_name(key))), None)


def _is_encoded(values: Sequence[Any] | None) -> bool:
    return bool(values and isinstance(values[0], bytes) and detect_image_suffix(values[0][:SIGNATURE_BYTES]))


def _find_raw_images(record: Record, options: SourceOptions) -> list[str]:
    """Return the keys of `record` whose names and lengths suggest raw pixels."""
    roles = infer_column_roles(tuple(record))
    has_shape = options.shape is not None or (roles.height and roles.width)
    return [
        key
        for key, values in record.items()
        if (key in roles.images or (has_shape and key in roles.generic_data))
        and len(values[0] if isinstance(values[0], bytes) else values) >= _MIN_RAW_VALUE_COUNT
        and _TEXT_WORDS.isdisjoint(split_words(key))
    ]
