"""Name a source's extra fields, and infer their specs from their values."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from formatbench.core.extra_fields import (
    STANDARD_FIELDS,
    create_keypoint_spec,
    infer_field_spec,
)
from formatbench.core.field_roles import Cardinality, FieldSpec
from formatbench.core.schema import CORE_FIELDS
from formatbench.images.masks import MaskSurvey
from formatbench.sources.import_log import ImportLog

MASK_KEYS = ("mask", "instance_mask")
_SHAPE_KEYS = ("polygons", "rle", "keypoints")
RESERVED_KEYS = {*CORE_FIELDS, *MASK_KEYS, *_SHAPE_KEYS, "split", "labels", "original_size"}
type _Examples = dict[str, dict[object, Any]]
# Matches canonical spellings only, so that `007` and `1e5`, which may be names, stay text.
_NUMBER = re.compile(r"-?(?:0|[1-9]\d{0,17})(\.\d+(?:[eE][-+]?\d+)?)?")
_MAX_EXACT_FLOAT_INTEGER = 1 << 53
# Per-box values are deduplicated in batches of this size, which is much faster than one by one.
_MAX_PENDING_VALUES = 10_000


def get_field_key(name: str, log: ImportLog) -> str:
    """Return the field key for the source column `name`, prefixed with `source_` if `name` is reserved."""
    if name not in RESERVED_KEYS:
        return name
    if name != "id":
        log.count_warning("Columns named like one of a sample's own keys, kept as source_NAME", name)
    return f"source_{name}"


def assign_field_keys(
    names: Collection[str], log: ImportLog, renamed: Mapping[str, str] | None = None
) -> dict[str, str]:
    """Return a unique field key for each column of `names`. `renamed` has the layout's preferred keys."""
    keys: dict[str, str] = {}
    for name in names:
        key = preferred = (renamed or {}).get(name) or get_field_key(name, log)
        while key != name and (key in names or key in keys.values()):
            key = f"{key}_" if name in RESERVED_KEYS else name
        if key not in (preferred, name):
            log.add_note(f"The column {name} is kept as {key}, since another is kept as {preferred}.")
        keys[name] = key
    return keys


def to_extra_fields(
    values: Mapping[str, Any], log: ImportLog, renamed: Mapping[str, str] | None = None
) -> dict[str, Any]:
    """Return `values` under the keys that `assign_field_keys` gives."""
    return dict(zip(assign_field_keys(values, log, renamed).values(), values.values(), strict=True))


def parse_shape_fields(key: str, values: list[Any]) -> dict[str, list[Any]]:
    """Return the fields for the per-box column `key`, if it holds COCO-style polygons or keypoints."""
    if key in ("segmentation", "polygons") and all(map(_is_segmentation, values)):
        return {
            "polygons": [value if isinstance(value, list) else None for value in values],
            "rle": [value if isinstance(value, dict) else None for value in values],
        }
    if key == "keypoints" and all(map(_is_keypoints, values)):
        return {key: [np.reshape(value, (-1, 3)) if value else None for value in values]}
    return {}


def _is_polygon(value: Any) -> bool:
    # A list of pairs is the points of one polygon, not a list of polygons.
    return isinstance(value, list) and len(value) != 2 and all(isinstance(x, int | float) for x in value)


def _is_segmentation(value: Any) -> bool:
    if isinstance(value, dict):
        return value.keys() == {"size", "counts"}
    return value is None or (isinstance(value, list) and all(map(_is_polygon, value)))


def _is_keypoints(value: Any) -> bool:
    """Return whether `value` is COCO keypoints: x, y and a visibility of 0, 1 or 2, flat or in triples."""
    with suppress(TypeError, ValueError):
        points = np.asarray(value or [], np.float64)
        return points.shape[1:] in ((), (3,)) and bool(np.isin(points.reshape(-1, 3)[:, 2], (0, 1, 2)).all())
    return False


def parse_scalar(text: str) -> str | int | float | None:
    """Parse the text of a cell or an XML element as a number, a string, or None if empty."""
    if number := _NUMBER.fullmatch(text):
        return float(text) if number[1] else int(text)
    return text or None


class FieldInferrer:
    """Infers the specs of extra fields from samples, keeping one example of each type signature."""

    def __init__(self) -> None:
        self.declared_specs = {key: STANDARD_FIELDS[key] for key in ("polygons", "rle")}
        """Specs that the source declares. Each is used only if some sample has a value for it."""
        self.mask_fill = 0
        """The mask value that the layout reserves for pixels without a class, if any."""
        self.masks = MaskSurvey()
        self._examples: dict[Cardinality, _Examples] = {"sample": defaultdict(dict), "box": defaultdict(dict)}
        # Each set of keys that a sample had, which shows the fields that some samples lack.
        self._keys: dict[Cardinality, set[tuple[str, ...]]] = {"sample": set(), "box": set()}
        self._pending: dict[str, list[Any]] = defaultdict(list)

    def add_sample(
        self, extras: Mapping[str, Any], box_fields: Mapping[str, Sequence[Any]] | None = None
    ) -> None:
        """Record one sample's values. `box_fields` has a value per box, and is None if there are no boxes."""
        self._keys["sample"].add(tuple(extras))
        for key, value in extras.items():
            if key in MASK_KEYS:
                self.masks.add_mask(key, value)
            else:
                example = b"" if isinstance(value, bytes) else value
                self._examples["sample"][key][_get_type_signature(value)] = example
        if box_fields is not None:
            self._keys["box"].add(tuple(box_fields))
            for points in () if "keypoints" in self.declared_specs else box_fields.get("keypoints", ()):
                if points is not None:
                    spec = create_keypoint_spec(max(1, np.size(points) // 3))
                    self.declared_specs.setdefault("keypoints", spec)
            for key, values in box_fields.items():
                self._pending[key] += values
                if len(self._pending[key]) > _MAX_PENDING_VALUES:
                    self._flush_pending(key)

    def infer_specs(self) -> dict[str, FieldSpec]:
        for key in list(self._pending):
            self._flush_pending(key)
        specs = self.masks.infer_specs(self.mask_fill)
        for per, fields in self._examples.items():
            for key, examples in fields.items():
                if values := [value for value in examples.values() if value is not None]:
                    is_absent = any(key not in keys for keys in self._keys[per])
                    has_missing = is_absent or len(values) < len(examples)
                    specs[key] = self.declared_specs.get(key) or _infer_spec(key, values, has_missing, per)
        return specs

    def _flush_pending(self, key: str) -> None:
        values = self._pending.pop(key)
        by_type = dict(zip(map(type, values), values, strict=True))
        if key in self.declared_specs or by_type.keys().isdisjoint((int, list, np.ndarray)):
            self._examples["box"][key].update(by_type.items())
        else:
            values = [min(values), max(values)] if by_type.keys() == {int} else values
            self._examples["box"][key].update(zip(map(_get_type_signature, values), values, strict=True))


def _get_type_signature(value: Any) -> object:
    """Return a key that is equal for values that always infer the same spec."""
    value_type = type(value)
    if value_type is int:
        return (value_type, 0 <= value <= 1) if abs(value) < _MAX_EXACT_FLOAT_INTEGER else value
    if value_type is list:
        return len(value), frozenset(map(_get_type_signature, value))
    return (value.dtype, value.shape) if value_type is np.ndarray else value_type


def _infer_spec(key: str, values: list[Any], has_missing: bool, per: Cardinality) -> FieldSpec:
    """Return the standard spec for `key` if `values` fit it, and otherwise the simplest lossless one."""
    if (spec := STANDARD_FIELDS.get(key)) and (spec.per == "box") == (per == "box"):
        if spec.dtype == "bool":
            fits = all(isinstance(value, int | np.integer | np.bool_) and value in (0, 1) for value in values)
        elif spec.content_type == "numbers" and per == "box":
            fits = _are_all_instances(values, int if spec.dtype == "int64" else int | float)
        else:
            fits = spec.role == "text" and _are_all_instances(values, list if spec.per == "list" else str)
        if fits:
            return spec
    return infer_field_spec([*values, None] if has_missing else values, per)


def _are_all_instances(values: Iterable[Any], expected: Any) -> bool:
    return all(isinstance(v, expected) and not (isinstance(v, int) and v.bit_length() > 63) for v in values)
