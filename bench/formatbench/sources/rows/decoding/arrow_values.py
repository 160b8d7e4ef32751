"""Convert Arrow record batches to rows, and read Hugging Face's metadata from an Arrow schema."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from formatbench.core.columns import Indices
from formatbench.formats.common.arrow_columns import PYARROW
from formatbench.sources.rows.parts import Part, Row

BATCH_ROW_COUNT = 64
_JSON_TYPE_NAME = "extension<arrow.json>"
_LIST_TYPES = ("List", "LargeList", "Sequence")


class TablePart(Part):
    """A file with an Arrow schema."""

    def set_schema(self, schema: Any) -> None:
        """Store `schema`, and read its Hugging Face `ClassLabel` and `Image` features, if any."""
        self.schema, self.column_count = _remove_view_types(schema), len(schema)
        self.has_view_types = self.schema != schema
        declared = json.loads((schema.metadata or {}).get(b"huggingface", b"{}"))
        features = dict(_iter_leaf_features((declared.get("info") or {}).get("features") or {}, ""))
        self.class_names = {
            path: tuple(map(str, feature["names"]))
            for path, feature in features.items()
            if feature["_type"] == "ClassLabel" and feature.get("names")
        }
        self.assumes_exif = any(feature["_type"] == "Image" for feature in features.values())


def _iter_leaf_features(feature: Any, path: str) -> Iterator[tuple[str, dict[str, Any]]]:
    if isinstance(feature, list):
        yield from _iter_leaf_features(feature[0], path)
    elif feature.get("_type") in _LIST_TYPES:
        yield from _iter_leaf_features(feature["feature"], path)
    elif isinstance(feature.get("_type"), str):
        yield path, feature
    else:
        for name, inner in feature.items():
            yield from _iter_leaf_features(inner, f"{path}.{name}" if path else name)


def select_rows(batches: Iterable[Any], indices: Indices) -> Iterator[Any]:
    """Yield small batches of the rows at the ascending `indices`, counted across `batches`."""
    start_index = 0
    for batch in batches:
        first, last = indices.searchsorted([start_index, start_index + len(batch)])
        batch_rows = indices[first:last] - start_index
        if len(batch_rows):
            # pyarrow trusts a file's offsets, and would read out of bounds on corrupt ones.
            batch.validate(full=True)
        for start in range(0, len(batch_rows), BATCH_ROW_COUNT):
            yield _take_rows(batch, batch_rows[start : start + BATCH_ROW_COUNT])
        start_index += len(batch)
        if start_index > indices[-1]:
            return


def _take_rows(batch: Any, indices: Indices) -> Any:
    if (schema := _remove_view_types(batch.schema)) == batch.schema:
        return batch.take(indices)
    # pyarrow has no `take` for the view types, which Polars writes.
    return PYARROW.get_module().concat_batches([batch.slice(i, 1) for i in indices.tolist()]).cast(schema)


def _remove_view_types(schema: Any) -> Any:
    """Return `schema` with `binary_view` and `string_view` replaced by the large types, at any depth."""
    pa = PYARROW.get_module()

    def convert_field(field: Any) -> Any:
        if "_view" not in str(arrow_type := field.type):
            return field
        if pa.types.is_struct(arrow_type):
            return field.with_type(pa.struct(map(convert_field, arrow_type)))
        if pa.types.is_dictionary(arrow_type):
            value_type = convert_field(field.with_type(arrow_type.value_type)).type
            return field.with_type(pa.dictionary(arrow_type.index_type, value_type))
        if hasattr(arrow_type, "value_field"):
            return field.with_type(pa.large_list(convert_field(arrow_type.value_field)))
        large_types = {"binary_view": pa.large_binary(), "string_view": pa.large_string()}
        return field.with_type(large_types.get(str(arrow_type), arrow_type))

    return pa.schema(map(convert_field, schema), schema.metadata)


def _parse_json_values(value: Any, arrow_type: Any) -> Any:
    """Parse the parts of `value` that have the JSON extension type, which stores them as text."""
    if value is None or _JSON_TYPE_NAME not in str(arrow_type):
        return value
    if isinstance(value, dict):
        return {field.name: _parse_json_values(value[field.name], field.type) for field in arrow_type}
    if isinstance(value, list) and hasattr(arrow_type, "value_type"):
        return [_parse_json_values(item, arrow_type.value_type) for item in value]
    return json.loads(value) if isinstance(value, str) else value


def to_rows(table: Any) -> list[Row]:
    columns = dict(zip(table.schema.names, map(_to_values, table.columns), strict=True))
    return [{name: values[row] for name, values in columns.items()} for row in range(len(table))]


def _to_values(column: Any) -> list[Any]:
    """Convert `column` to a list. Numbers and lists of numbers keep their dtype, as NumPy values."""
    types, arrow_type = PYARROW.get_module().types, column.type
    if _JSON_TYPE_NAME in str(arrow_type):
        return [_parse_json_values(value, arrow_type) for value in column.to_pylist()]
    if types.is_floating(arrow_type) or (types.is_integer(arrow_type) and arrow_type.bit_width < 64):
        scalar_type = np.dtype(arrow_type.to_pandas_dtype()).type
        return [None if value is None else scalar_type(value) for value in column.to_pylist()]
    is_list = types.is_nested(arrow_type) or hasattr(arrow_type, "shape")
    inner = getattr(arrow_type, "value_type", None) if is_list else None
    if inner is None or not (types.is_floating(inner) or types.is_integer(inner)):
        return list(column.to_pylist())
    dtype, shape = inner.to_pandas_dtype(), getattr(arrow_type, "shape", -1)
    rows = column.to_pylist()
    return [row if row is None or None in row else np.array(row, dtype).reshape(shape) for row in rows]
