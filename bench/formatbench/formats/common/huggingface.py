"""Parquet or Arrow files as Hugging Face's `datasets` loads them: `Image`, `ClassLabel`, and splits.

The columns are those of `arrow_columns`, except that images and masks are `struct<bytes, path>` and `name`
is text. `README.md` lists the files of each split, as a dataset on the Hub does.
"""

import json
import re
from collections.abc import Sequence
from itertools import compress
from typing import Any

import numpy as np

from formatbench.core.batch import Batch
from formatbench.core.schema import Field, Form, Schema
from formatbench.errors import UnsupportedError
from formatbench.formats.common.arrow_columns import ArrowCodec
from formatbench.formats.common.table_files import TableFile, plan_numbered_files
from formatbench.formats.library import count_samples_in
from formatbench.storage.location import Location

FORMS: tuple[Form, ...] = ("encoded",)

_FILE_BYTES = 500_000_000  # The size at which `datasets` starts a new file.
_MAX_FILE_COUNT = 100  # A reader keeps every file open.
_DEFAULT_SPLIT = "train"
_UNASSIGNED_SPLIT = "other"


def check_supported(schema: Schema) -> None:
    if schema.clips:
        raise UnsupportedError("preset=huggingface holds single images, not clips; leave it out")
    if len(set(map(_sanitize_split_name, schema.splits))) < len(schema.splits):
        raise UnsupportedError("two splits differ only in characters that Hugging Face refuses; rename one")


def plan_split_files(schema: Schema, suffix: str, group_rows: int, max_group_count: int) -> list[TableFile]:
    """Assign samples to files by their exact set of splits, so that each sample is stored once."""
    splits = {_sanitize_split_name(name): indices for name, indices in schema.splits.items()}
    membership = np.zeros((schema.samples, len(splits) + 1), bool)
    for column, indices in enumerate(splits.values()):
        membership[indices, column] = True
    membership[:, -1] = ~membership.any(axis=1)
    names = [*splits, _UNASSIGNED_SPLIT if splits else _DEFAULT_SPLIT]
    file_rows = max(count_samples_in(_FILE_BYTES, schema), -(-schema.samples // _MAX_FILE_COUNT))
    file_rows = group_rows * min(-(-file_rows // group_rows), max_group_count)
    packed = np.packbits(membership, axis=1)
    _, first_indices, combinations = np.unique(packed.view(f"V{packed.shape[1]}").ravel(), True, True)
    files = []
    for combination in first_indices.argsort().tolist():
        split_names = tuple(compress(names, membership[first_indices[combination]]))
        stem, indices = f"data/{'+'.join(split_names)}", np.flatnonzero(combinations == combination)
        files += plan_numbered_files(stem, suffix, indices, file_rows, split_names)
    return files or plan_numbered_files(f"data/{_DEFAULT_SPLIT}", suffix, range(0), 1, (_DEFAULT_SPLIT,))


def write_dataset_card(location: Location, files: Sequence[TableFile]) -> None:
    splits = dict.fromkeys(split for file in files for split in file.splits)
    data_files = [{"split": split, "path": [f.name for f in files if split in f.splits]} for split in splits]
    # JSON is valid YAML.
    configs = json.dumps([{"config_name": "default", "data_files": data_files}])
    location.write_file("README.md", f"---\nconfigs: {configs}\n---\n".encode())


def _sanitize_split_name(name: str) -> str:
    """Return a valid split name: Hugging Face allows only word characters, and reserves `all`."""
    sanitized = re.sub(r"\W", "_", name, flags=re.ASCII)
    return f"{sanitized}_" if sanitized.lower() in ("all", _UNASSIGNED_SPLIT) else sanitized


def create_codec(schema: Schema, preset: str) -> ArrowCodec:
    return _HuggingFaceCodec(schema) if preset == "huggingface" else ArrowCodec(schema.fields)


class _HuggingFaceCodec(ArrowCodec):
    def __init__(self, schema: Schema) -> None:
        super().__init__(schema.fields)
        pa, self._base_codec = self._pa, ArrowCodec(schema.fields)
        self._image_fields = {field.name for field in schema.fields if field.role in ("image", "mask")}
        self._image_type = pa.struct({"bytes": pa.binary(), "path": pa.string()})
        types = dict.fromkeys(self._image_fields, self._image_type) | {"name": pa.large_string()}
        features = {f.name: feature for f in schema.fields if (feature := _get_feature(f, schema))}
        # `datasets` uses a feature only if its field is exactly what it would write itself: nullable.
        self.schema = pa.schema(
            [(field.name, types.get(field.name, field.type)) for field in self._base_codec.schema],
            {"huggingface": json.dumps({"info": {"features": features}})},
        )

    def to_arrow(self, batch: Batch) -> Any:
        pa, arrays = self._pa, []
        for field, array in zip(self.schema, self._base_codec.to_arrow(batch).columns, strict=True):
            if field.name in self._image_fields:
                absent = pa.compute.invert(pa.compute.binary_length(array).cast(pa.bool_()))
                parts = [array.cast(pa.binary()), pa.nulls(len(array), pa.string())]
                arrays.append(pa.StructArray.from_arrays(parts, fields=list(self._image_type), mask=absent))
                continue
            try:
                arrays.append(array.cast(field.type))
            except pa.ArrowInvalid:
                raise UnsupportedError(
                    "a sample's name is not UTF-8, as Hugging Face needs; rename it"
                ) from None
        return pa.RecordBatch.from_arrays(arrays, schema=self.schema)

    def from_arrow(self, data: Any) -> Batch:
        pa = self._pa
        if isinstance(data, pa.Table):
            (data,) = data.combine_chunks().to_batches()
        arrays = [
            array.field(0).cast(pa.large_binary()) if name in self._image_fields else array
            for name, array in zip(data.schema.names, data.columns, strict=True)
        ]
        return self._base_codec.from_arrow(pa.RecordBatch.from_arrays(arrays, data.schema.names))


def _get_feature(field: Field, schema: Schema) -> dict[str, Any] | None:
    """Return the `datasets` feature of `field`, or None if its Arrow type is sufficient."""
    if field.role in ("image", "mask"):
        return {"_type": "Image"}
    names = {"label": schema.label_names, "classes": schema.class_names}.get(field.name, field.meaning.names)
    # `ClassLabel` rejects duplicate names.
    has_unique_names = 0 < len(set(names)) == len(names)
    if (field.role, field.dtype, field.shape) != ("category", "int64", ()) or not has_unique_names:
        return None
    label = {"_type": "ClassLabel", "names": list(names)}
    return {"_type": "LargeList", "feature": label} if field.depth else label
