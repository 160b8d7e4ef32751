"""Infer a schema and a fingerprint from a stream of batches."""

import array
import hashlib
import math
from collections.abc import Iterable, Iterator

import msgspec
import numpy as np
from msgspec import UNSET
from msgspec.structs import replace

from formatbench.core.batch import Batch
from formatbench.core.columns import Column, Ragged, get_column_arrays
from formatbench.core.extra_fields import Extras, to_column_name
from formatbench.core.schema import (
    KINDS,
    ExtraFieldsMetadata,
    Field,
    Form,
    PixelRanges,
    Schema,
    TensorSettings,
    pack_split_bitmap,
)
from formatbench.errors import InputError

FINGERPRINT_VERSION = 1


class _FieldBuilder:
    def __init__(self, name: str, column: Column) -> None:
        self.name = name
        self.column_type = self._get_column_type(column)
        self.value_count = self.max_length = self.item_count = self.filled_count = 0
        # Values, row lengths and item counts are hashed separately, so the hash is independent of batching.
        self.digests = [hashlib.sha256() for _ in range(3)]

    @staticmethod
    def _get_column_type(column: Column) -> tuple[int, str, tuple[int, ...]]:
        values, *offset_arrays = get_column_arrays(column)
        return len(offset_arrays), values.dtype.name, values.shape[1:]

    def add(self, column: Column) -> None:
        if (actual := self._get_column_type(column)) != self.column_type:
            raise InputError(
                f"The field '{self.name}' changes from {self.column_type} to {actual} between batches."
            )
        values, *offset_arrays = get_column_arrays(column)
        lengths = np.diff(offset_arrays[0]) if offset_arrays else np.ones(len(values), np.int64)
        self.value_count += len(values)
        self.filled_count += int(np.count_nonzero(lengths))
        self.max_length = max(self.max_length, int(lengths.max(initial=0)))
        self.digests[0].update(np.ascontiguousarray(values, values.dtype.newbyteorder("<")).reshape(-1).data)
        # Lengths count scalars, so equal images have equal hashes in a fixed and in a ragged column.
        self.digests[1].update((lengths * math.prod(values.shape[1:])).astype("<i8").data)
        if len(offset_arrays) == 2:
            self.item_count += len(lengths)
            self.digests[2].update(np.diff(offset_arrays[1]).astype("<i8").data)

    def build_field(self) -> Field:
        depth, dtype, shape = self.column_type
        extents = self.value_count, self.max_length, self.item_count
        return Field(self.name, KINDS[depth], dtype, shape, *extents)


class _SplitIndex:
    """Records which samples are in each split, so that a reader need not scan a store to find them."""

    def __init__(self) -> None:
        self._value_ids: dict[str, int] = {}
        self._sample_value_ids = array.array("I")

    def add(self, column: Ragged) -> None:
        value_ids = self._value_ids
        self._sample_value_ids.extend(value_ids.setdefault(text, len(value_ids)) for text in column.to_text())

    def pack_splits(self) -> tuple[tuple[str, str], ...]:
        ids_by_split: dict[str, list[int]] = {}
        for text, value_id in self._value_ids.items():
            for split in filter(None, text.split(",")):
                ids_by_split.setdefault(split, []).append(value_id)
        return tuple(
            (split, pack_split_bitmap(np.isin(self._sample_value_ids, value_ids)))
            for split, value_ids in ids_by_split.items()
        )


class SchemaBuilder:
    """Infers a dataset's schema and fingerprint from all of its batches, added in id order.

    `extras` declares its extra fields: `DatasetInfo.extras`, or the `Schema.extras` of a store.
    """

    def __init__(self, form: Form, extras: Extras | None = None) -> None:
        self.form = form
        self._declared = {
            to_column_name(key): replace(field_spec, key="" if to_column_name(key) == key else key)
            for key, field_spec in (extras or {}).items()
        }
        split = self._declared.get("split")
        self._splits = _SplitIndex() if split and split.content_type == "text" else None
        self.sample_count = 0
        self._fields: dict[str, _FieldBuilder] = {}
        self._shape: tuple[int, int, int] | None = None

    def add(self, batch: Batch) -> None:
        if not self._fields:
            self._fields = {name: _FieldBuilder(name, column) for name, column in batch.columns.items()}
            for name, spec in self._declared.items():
                # A resize changes the shape of a map that has a number for each pixel.
                if spec.role == "number" and len(spec.shape) > 1 and name in self._fields:
                    self._declared[name] = replace(spec, shape=self._fields[name].column_type[2])
        for name, field in self._fields.items():
            field.add(batch[name])
        if self._splits:
            self._splits.add(batch["split"])
        if not self.sample_count and len(batch):
            height, width, channels = batch["size"][0].tolist()
            self._shape = height, width, channels
        if self._shape and (batch["size"] != self._shape).any():
            self._shape = None
        self.sample_count += len(batch)

    def observe_batches(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """Yield `batches` unchanged, adding each to the builder."""
        for batch in batches:
            self.add(batch)
            yield batch

    def build_schema(
        self,
        tensor: TensorSettings | None = None,
        label_names: tuple[str, ...] = (),
        class_names: tuple[str, ...] = (),
    ) -> Schema:
        fields = tuple(
            replace(field.build_field(), declared=self._declared.get(name, UNSET))
            for name, field in self._fields.items()
        )
        schema = Schema(self.form, self.sample_count, fields, self._shape, tensor, label_names, class_names)
        if not self._declared:
            return schema
        specs_json = msgspec.json.encode(self._declared, order="sorted").decode()
        fingerprint = f"x{FINGERPRINT_VERSION}:{self._hash_fields(specs_json, select_extras=True)}"
        filled_counts = tuple(
            (field.key, self._fields[field.name].filled_count) for field in fields if field.declared
        )
        splits = self._splits.pack_splits() if self._splits else ()
        return replace(schema, extras_metadata=ExtraFieldsMetadata(fingerprint, filled_counts, splits))

    def compute_fingerprint(self, apply_exif: bool = False, pixel_ranges: PixelRanges = ()) -> str:
        """Return a versioned SHA-256 of the samples, independent of their batching, path and format.

        It includes `apply_exif` and `pixel_ranges`, which change the decoded pixels, but no extra field.
        """
        header = f"{self.form} {self.sample_count}{' exif' if apply_exif else ''}"
        header += "".join(f" {dtype} {low!r} {high!r}" for dtype, (low, high) in pixel_ranges)
        return f"v{FINGERPRINT_VERSION}:{self._hash_fields(header, select_extras=False)}"

    def _hash_fields(self, header: str, select_extras: bool) -> str:
        digest = hashlib.sha256(header.encode())
        for name, field in sorted(self._fields.items()):
            if (name in self._declared) == select_extras:
                digest.update(f"\n{name} {field.column_type[1]} ".encode())
                for field_digest in field.digests:
                    digest.update(field_digest.digest())
        return digest.hexdigest()
