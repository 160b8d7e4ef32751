"""Identify a row's image, name, label and boxes. All other columns are extra fields."""

import base64
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from formatbench.core.columns import Array
from formatbench.errors import InputError
from formatbench.images.file_suffix import SIGNATURE_BYTES, detect_image_suffix
from formatbench.sources.arrays import pixels
from formatbench.sources.column_roles import (
    KEY,
    infer_column_roles,
    is_standard_image,
    is_standard_label,
    normalize_column_name,
    select_image_column,
)
from formatbench.sources.field_inference import RESERVED_KEYS, parse_shape_fields, to_extra_fields
from formatbench.sources.import_log import ImportLog, format_truncated_list
from formatbench.sources.options import SourceOptions
from formatbench.sources.rows.parts import Row

# What COCO and the guides of Hugging Face call the fields of a box.
_BOX_RENAMES = {"id": "annotation_id", "iscrowd": "crowd", "is_crowd": "crowd", "segmentation": "polygons"}
_BOX_FIELD_NAMES = ("area", "crowd", "iscrowd", "is_crowd", "difficult", "truncated", "keypoints", "polygons")


@dataclass
class Annotations:
    """A row without its image. Classes are still the source's numbers or names."""

    name: str = ""
    label: Any = None
    labels: list[Any] | None = None
    label_key: str = ""
    boxes: Array = field(default_factory=lambda: np.empty((0, 4)))
    """The source's coordinates. `box_format` is their order, if the column names imply one."""
    box_key: str = ""
    box_format: str | None = None
    classes: list[Any] | None = None
    class_key: str = ""
    group: str = ""
    """The column that holds the boxes with their fields, if one does."""
    extras: dict[str, Any] = field(default_factory=dict)
    box_fields: dict[str, Sequence[Any]] = field(default_factory=dict)


def is_file_struct(value: Any) -> bool:
    """Return whether `value` is a Hugging Face image struct, with `bytes`, `path` or both."""
    return isinstance(value, dict) and value.keys() == {"bytes", "path"}


def is_list(value: Any) -> bool:
    return isinstance(value, list) or (isinstance(value, np.ndarray) and value.ndim > 0)


def extract_image(value: Any) -> Any:
    """Return `value` as an encoded image, encoded frames or a pixel array, or None if it is none of these."""
    if is_file_struct(value):
        value = value["bytes"]
    if isinstance(value, list) and len(value) >= pixels.MIN_IMAGE_SIDE and isinstance(value[0], list):
        with suppress(ValueError):
            value = numbers if (numbers := np.asarray(value)).dtype.kind in "iuf" else None
    if isinstance(value, np.ndarray) and value.ndim in (2, 3):
        sides = sorted(value.shape)
        has_image_rank = value.ndim == 2 or sides[0] in pixels.CHANNEL_COUNTS
        return value if has_image_rank and sides[-2] >= pixels.MIN_IMAGE_SIDE else None
    if isinstance(value, np.ndarray) and value.dtype == np.uint8:
        value = value.tobytes()
    if isinstance(value, list) and value and isinstance(extract_image(value[0]), bytes):
        frames = list(map(extract_image, value))
        return frames if all(isinstance(frame, bytes) for frame in frames) else None
    return value if isinstance(value, bytes) and detect_image_suffix(value[:SIGNATURE_BYTES]) else None


def find_image_columns(
    rows: Sequence[Row], error_context: str, options: SourceOptions
) -> tuple[str | None, str | None]:
    """Return the image column and the mask column, inferred from `rows`."""
    keys = list(dict.fromkeys(key for row in rows for key in row))
    candidates = [key for key in keys if any(_holds_image(key, row.get(key)) for row in rows)]
    if options.image_key and options.image_key not in keys:
        listed = format_truncated_list(keys, 20)
        raise InputError(f"--image-key is {options.image_key!r}, but {error_context} has only {listed}.")
    image = options.image_key or select_image_column(candidates, error_context)
    return image, next((key for key in infer_column_roles(tuple(candidates)).masks if key != image), None)


def _holds_image(key: str, value: Any) -> bool:
    if isinstance(image := extract_image(value), np.ndarray):
        is_mask = bool(infer_column_roles((key,)).masks)
        return image.dtype == np.uint8 or is_standard_image(key) or is_mask
    return image is not None or (is_file_struct(value) and value["bytes"] is None)


@dataclass
class RowParser:
    """Extracts annotations from rows. Roles are inferred per row, since JSON rows may differ in keys."""

    image: str
    mask: str | None
    declared: Collection[str]
    """The columns that the source declares to hold classes."""
    options: SourceOptions
    log: ImportLog
    has_labels: bool = True
    has_names: bool = True
    """Whether a column may name the sample. Otherwise its image file does."""

    def parse_annotations(self, row: Row) -> Annotations:
        rest, annotations = dict(row), Annotations()
        image = rest.pop(self.image, None)
        names = infer_column_roles(tuple(rest)).sample_names if self.has_names else ()
        name = next((key for key in names if isinstance(rest.get(key), str)), None)
        path = image["path"] if is_file_struct(image) else None
        annotations.name = rest.pop(name) if name else path or ""
        if path and path != annotations.name:
            rest.setdefault("image_path", path)
        if KEY in rest:
            rest.setdefault("key", rest.pop(KEY))
        if self.mask is None:
            # A mask column may be absent from any number of leading rows.
            mask_keys = infer_column_roles(tuple(rest)).masks
            self.mask = next((key for key in mask_keys if _holds_image(key, rest[key])), None)
        if (mask := rest.pop(self.mask or "", None)) is not None:
            annotations.extras["mask"] = mask
        self._extract_boxes(rest, annotations)
        self._extract_label(rest, annotations)
        if isinstance(rest.get("split", ""), str | None):
            rest.pop("split", None)
        if "id" not in rest and "source_id" not in rest and "image_id" in rest:
            rest["id"] = rest.pop("image_id")
        fields = {key: _to_field_value(value) for key, value in rest.items()}
        annotations.extras |= to_extra_fields(fields, self.log)
        return annotations

    def _extract_label(self, rest: Row, annotations: Annotations) -> None:
        group = annotations.group
        columns = [key for key in rest if not (group and key.startswith(f"{group}."))]
        key = self._select_label_column(columns, "", self.options.label_key)
        if key and self.has_labels:
            annotations.label_key, value = key, rest.pop(key)
            annotations.label, annotations.labels = (None, list(value)) if is_list(value) else (value, None)

    def _extract_boxes(self, rest: Row, annotations: Annotations) -> None:
        requested = self.options.box_key
        if self._pop_boxes(rest, requested, annotations):
            count = len(annotations.boxes)
            lists = {key: value for key, value in rest.items() if is_list(value) and len(value) == count}
            annotations.class_key = class_key = self._select_class_column(lists, "") or ""
            columns = {key: rest.pop(key) for key in lists if key in (*_BOX_FIELD_NAMES, class_key)}
            self._read_box_fields(columns, class_key, annotations, rest)
            return
        for group, value in rest.items():
            columns = _to_columns(value)
            nested_key = requested and requested.removeprefix(f"{group}.")
            if columns and self._pop_boxes(columns, nested_key, annotations):
                del rest[group]
                annotations.group, annotations.box_key = group, f"{group}.{annotations.box_key}"
                for key, values in list(columns.items()):
                    if not (is_list(values) and len(values) == len(annotations.boxes)):
                        rest[f"{group}.{key}"] = columns.pop(key)
                key = self._select_class_column(columns, f"{group}.") or ("name" if "name" in columns else "")
                annotations.class_key = key and f"{group}.{key}"
                self._read_box_fields(columns, key, annotations, rest)
                return

    def _pop_boxes(self, columns: Row, requested: str | None, annotations: Annotations) -> bool:
        """Move the boxes from `columns` to `annotations`, and return whether there is a box column."""
        roles = infer_column_roles(tuple(columns), box_key=requested)
        keys, box_format = roles.box, roles.box_format
        if not keys or (normalize_column_name(keys[0]) == "coordinates" and not requested):
            return False
        if (boxes := _to_box_array([columns[key] for key in keys])) is None:
            self.log.count_warning(
                "Columns that do not give four numbers a box, kept as plain fields", keys[0]
            )
            return False
        annotations.boxes, annotations.box_format, annotations.box_key = boxes, box_format, ",".join(keys)
        for key in keys:
            del columns[key]
        return True

    def _select_class_column(self, columns: Row, prefix: str) -> str | None:
        """Return the column of box classes among `columns`, which are nested under `prefix`."""
        if (requested := (self.options.label_key or "").removeprefix(prefix)) in columns:
            return requested
        declared = (key for key in columns if prefix + key in self.declared)
        return next(declared, None) or self._select_label_column(columns, prefix, None)

    def _select_label_column(self, keys: Collection[str], prefix: str, label_key: str | None) -> str | None:
        """Return the column `label_key`, or else infer one. Declared classes precede vague names."""
        labels = infer_column_roles(tuple(keys), label_key).labels
        declared = [key for key in keys if prefix + key in self.declared and not label_key]
        if labels and (is_standard_label(labels[0]) or labels[0] in declared):
            return labels[0]
        return next(iter(declared or labels), None)

    def _read_box_fields(self, columns: Row, class_key: str, annotations: Annotations, rest: Row) -> None:
        if class_key:
            annotations.classes = list(columns.pop(class_key))
        for key, column in columns.items():
            values = column.tolist() if isinstance(column, np.ndarray) else _to_json_value(column)
            field_key = _BOX_RENAMES.get(key, key)
            if shapes := parse_shape_fields(field_key, values):
                annotations.box_fields |= shapes
            else:
                if field_key in RESERVED_KEYS or field_key in rest:
                    field_key = f"{annotations.group or 'boxes'}.{key}"
                annotations.box_fields[field_key] = values


def _to_columns(value: Any) -> Row:
    """Convert `value`, a list of dicts or a dict of lists, to a dict of lists."""
    if isinstance(value, list) and all(isinstance(item, dict) for item in value):
        return {key: [item.get(key) for item in value] for key in dict.fromkeys(k for e in value for k in e)}
    return dict(value) if isinstance(value, dict) else {}


def _to_box_array(columns: list[Any]) -> Array | None:
    if all(column is None for column in columns):
        return np.empty((0, 4))
    with suppress(TypeError, ValueError):
        values = np.asarray(columns[0]) if len(columns) == 1 else np.column_stack(columns)
        has_four_columns = values.size % 4 == 0 if values.ndim == 1 else values.shape[1:] == (4,)
        if not values.size or (values.dtype.kind in "iuf" and has_four_columns):
            return values.astype(np.float64).reshape(-1, 4)
    return None


def _to_field_value(value: Any) -> Any:
    if is_file_struct(value):
        return value["path"] if value["bytes"] is None else value["bytes"]
    return value if isinstance(value, bytes | np.ndarray | np.generic) else _to_json_value(value)


def _to_json_value(value: Any) -> Any:
    """Convert `value` to JSON types: bytes become base64, and dates, decimals and the like become text."""
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, dict):
        return {str(key): _to_json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_to_json_value, value))
    if isinstance(value, np.ndarray | np.generic):
        return _to_json_value(value.tolist())
    return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)
