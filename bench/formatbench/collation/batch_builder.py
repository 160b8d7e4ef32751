"""Build batches from single samples."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from formatbench.collation.field_encoding import encode_value
from formatbench.core.batch import Batch
from formatbench.core.columns import Column, Nested, Ragged, lengths_to_offsets
from formatbench.core.extra_fields import Extras, to_column_name
from formatbench.core.field_roles import FieldSpec
from formatbench.core.sample import Sample, group_samples
from formatbench.errors import InputError


def build_batch(
    samples: Sequence[Sample], first_id: int = 0, *, same_size: bool = True, extras: Extras | None = None
) -> Batch:
    """Build one batch from `samples`, with ids from `first_id`.

    Pass `same_size=False` when the arrays of the dataset, not only of this batch, differ in size. Only the
    extra fields that `extras` declares are kept.
    """
    boxes = Ragged.from_rows([sample.boxes for sample in samples], np.float32, (4,))
    classes = Ragged.from_rows([sample.classes for sample in samples], np.int64)
    for row in np.flatnonzero(boxes.lengths != classes.lengths).tolist():
        raise InputError(f"{samples[row].name} has {len(boxes[row])} boxes but {len(classes[row])} classes.")
    columns: dict[str, Column] = {
        "id": np.arange(first_id, first_id + len(samples), dtype=np.int64),
        "name": Ragged.from_text([sample.name for sample in samples]),
        "image": _build_image_column(samples, same_size),
        "size": np.array([sample.size for sample in samples], np.int32),
        "label": np.array([sample.label for sample in samples], np.int64),
        "boxes": boxes,
        "classes": classes,
    }
    for key, spec in (extras or {}).items():
        columns[to_column_name(key)] = build_extra_column(samples, key, spec, boxes.lengths.tolist())
    return Batch(columns)


def stream_batches(
    samples: Iterable[Sample], *, same_size: bool = True, extras: Extras | None = None
) -> Iterator[Batch]:
    """Group `samples` into batches of bounded size, with ids from 0. The keywords are `build_batch`'s."""
    first_id = 0
    for group in group_samples(samples):
        yield build_batch(group, first_id, same_size=same_size, extras=extras)
        first_id += len(group)


def build_extra_column(samples: Sequence[Sample], key: str, spec: FieldSpec, box_counts: list[int]) -> Column:
    """Build the column of the extra field `key`."""
    rows = []
    for sample, count in zip(samples, box_counts, strict=True):
        encoded = not isinstance(sample.image, np.ndarray)
        try:
            rows.append(encode_value(sample.extras.get(key), spec, count, sample.size[:2], encoded))
        except InputError as error:
            raise InputError(
                f"'{key}' of {sample.name}: {error}. Correct it, or leave '{key}' out with --fields."
            ) from error
    values = np.concatenate(rows)
    if (spec.content_type, spec.per) == ("numbers", "sample"):
        return values
    return Ragged(values, lengths_to_offsets([len(row) for row in rows]))


def _build_image_column(samples: Sequence[Sample], same_size: bool) -> Column:
    images: list[Any] = [sample.image for sample in samples]
    if isinstance(images[0], bytes):
        return Ragged.from_bytes(images)
    if isinstance(images[0], list):
        return Nested.from_bytes(images)
    return np.stack(images) if same_size else Ragged.from_rows(images, images[0].dtype)
