"""Annotations as JSON values: an object for each sample, with a key for each field."""

import json
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any

import numpy as np

from formatbench.core.batch import Batch
from formatbench.core.columns import Column, Ragged, build_column, lengths_to_offsets
from formatbench.core.field_roles import to_json_text
from formatbench.core.schema import Field


def to_rows(batch: Batch, fields: Iterable[Field]) -> list[dict[str, Any]]:
    columns = {field.name: _to_json_values(field, batch[field.name]) for field in fields}
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _to_json_values(field: Field, column: Any) -> list[Any]:
    if field.meaning.content_type == "json":
        return [json.loads(text) if text else None for text in column.to_text()]
    return list(column.to_text()) if field.is_text else [row.tolist() for row in column]


def from_rows(rows: Sequence[dict[str, Any]], fields: Iterable[Field]) -> dict[str, Column]:
    return {field.name: _to_column(field, [row[field.name] for row in rows]) for field in fields}


def _to_column(field: Field, rows: list[Any]) -> Column:
    if field.meaning.content_type == "json":
        return Ragged.from_text(["" if row is None else to_json_text(row) for row in rows])
    if field.is_text:
        return Ragged.from_text(rows)
    values = np.array(list(chain.from_iterable(rows)) if field.depth else rows, field.dtype)
    levels = [lengths_to_offsets(list(map(len, rows)))] if field.depth else []
    return build_column(values.reshape(-1, *field.shape), *levels)
