"""Convert the keys of a record other than its image, label and boxes to extra fields."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from formatbench.core.extra_fields import Extras, create_keypoint_spec
from formatbench.errors import InputError
from formatbench.images.file_suffix import SIGNATURE_BYTES, detect_image_suffix
from formatbench.images.masks import decode_mask, encode_rle
from formatbench.sources.column_roles import infer_column_roles
from formatbench.sources.field_inference import FieldInferrer, parse_scalar, to_extra_fields
from formatbench.sources.import_log import ImportLog
from formatbench.sources.tfrecord.keys import KeyRoles, Record

_BOX_PREFIXES = ("image/object/", "objects/")
# The Object Detection API's names, and those of TensorFlow Datasets, less the prefix.
_BOX_KEYS = {
    **{name: name for name in ("difficult", "truncated", "area")},
    **{f"is_{name}": name for name in ("difficult", "truncated", "crowd")},
    "id": "annotation_id",
    "mask": "rle",
}
_KEYPOINT_KEYS = [f"image/object/keypoint/{part}" for part in ("x", "y", "visibility")]
_CONTROL = re.compile(r"[\0-\x08\x0e-\x1f\udc80-\udcff]")


class ExtraFieldReader:
    """Infers from all records whether each key is scalar or a list, text or binary, per box or per sample."""

    def __init__(self, image_key: str) -> None:
        self._image_key = image_key
        self._fields = FieldInferrer()
        self._records: list[tuple[Record, int]] = []
        self._list_keys: set[str] = set()
        self._binary_keys: set[str] = set()
        self._sample_keys: set[str] = set()
        self._mask_key: str | None = None
        self._keypoint_count = 0

    def add_record(self, record: Record, keys: KeyRoles, box_count: int) -> None:
        stripped_record: Record = {}
        for key, values in self._get_remaining_features(record, keys).items():
            if len(values) > 1:
                self._list_keys.add(key)
            if not (key.startswith(_BOX_PREFIXES) and len(values) == box_count):
                self._sample_keys.add(key)
            if isinstance(values[0], bytes) and any(map(_is_binary, values)):
                self._binary_keys.add(key)
                is_mask = len(values) == 1 and key in self._sample_keys and infer_column_roles((key,)).masks
                is_image = detect_image_suffix(values[0][:SIGNATURE_BYTES])
                if is_mask and is_image and self._mask_key in (None, key):
                    self._mask_key = key
                    self._fields.masks.add_mask("mask", values[0])
                values = [b""] * len(values)
            stripped_record[key] = values if isinstance(values[0], bytes) else np.array(values[:])  # type: ignore[assignment]
        if box_count and (count := len(record.get(_KEYPOINT_KEYS[0], ()))):
            self._keypoint_count = self._keypoint_count or count // box_count
        self._records.append((stripped_record, box_count))

    def infer_specs(self, log: ImportLog) -> Extras:
        for record, box_count in self._records:
            sample_fields, box_fields = self._convert_features(record, box_count, log)
            sample_fields.pop("mask", None)
            self._fields.add_sample(sample_fields, box_fields if box_count else None)
        self._records.clear()
        self._fields.declared_specs["keypoints"] = create_keypoint_spec(self._keypoint_count)
        return self._fields.infer_specs()

    def read_fields(self, record: Record, keys: KeyRoles, box_count: int) -> dict[str, Any]:
        features = self._get_remaining_features(record, keys)
        sample_fields, box_fields = self._convert_features(features, box_count, ImportLog())
        if "rle" in box_fields:
            try:
                box_fields["rle"] = [encode_rle(decode_mask(mask, "int32") > 0) for mask in box_fields["rle"]]
            except InputError as error:
                raise InputError(f"An object's mask cannot be read: {error}. Write the file again.") from None
        return sample_fields | box_fields

    def _get_remaining_features(self, record: Record, keys: KeyRoles) -> Record:
        name = keys.name if keys.name != "image/source_id" else None
        consumed_keys = {self._image_key, name, keys.shape, keys.count, "image/format", *keys.size, *keys.box}
        for class_keys in (keys.labels, keys.classes):
            # The first key of integers and the first key of text give the classes.
            key_by_type = {isinstance(record[key][0], bytes): key for key in reversed(class_keys)}
            consumed_keys.update(key_by_type.values())
        return {key: values for key, values in record.items() if key not in consumed_keys}

    def _convert_features(
        self, record: Record, box_count: int, log: ImportLog
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        sample_fields: dict[str, Any] = {}
        box_fields: dict[str, Any] = {}
        record, columns = dict(record), dict[str, Any]()
        point_count = box_count * self._keypoint_count
        if point_count and all(len(record.get(key, ())) == point_count for key in _KEYPOINT_KEYS[:2]):
            x, y, visibility = (np.array(record.pop(key, ())[:], np.float64) for key in _KEYPOINT_KEYS)
            flags = visibility if len(visibility) == len(x) else 2 * (x == x)
            points = np.nan_to_num(np.column_stack([x, y, flags]))
            box_fields["keypoints"] = list(points.reshape(box_count, -1, 3))
        for key, raw_values in record.items():
            values, is_binary = self._convert_values(key, raw_values), key in self._binary_keys
            if key == self._mask_key:
                sample_fields["mask"] = values[0]
            elif key not in self._sample_keys and (not is_binary or key == "image/object/mask"):
                name = _BOX_KEYS.get(key.removeprefix(_BOX_PREFIXES[0]).removeprefix(_BOX_PREFIXES[1]), key)
                name = key if name == "rle" and not is_binary else name
                box_fields[name] = values.tolist() if isinstance(values, np.ndarray) else values
            elif is_binary and key in self._list_keys:
                remedy = "A field holds one string of bytes a sample."
                log.count_field_skip((key,), "Keys with lists of bytes, in records", key, remedy)
            elif key == "image/source_id" and not is_binary:
                columns[key] = parse_scalar(str(values[0]))
            else:
                columns[key] = values if key in self._list_keys else values[0]
        renamed = {} if "image/source_id" in self._binary_keys else {"image/source_id": "source_id"}
        return sample_fields | to_extra_fields(columns, log, renamed), box_fields

    def _convert_values(self, key: str, values: Sequence[Any]) -> Any:
        if isinstance(values[0], bytes):
            return list(values if key in self._binary_keys else map(_decode_text, values))
        numbers = np.asarray(values[:])
        return numbers.astype(np.float32) if numbers.dtype.kind == "f" else numbers


def _is_binary(value: bytes) -> bool:
    """Return whether `value` starts with binary data. The slice drops a possibly split last character."""
    return bool(_CONTROL.search(_decode_text(value[:1024])[:250]))


def _decode_text(value: bytes) -> str:
    return value.decode(errors="surrogateescape")
