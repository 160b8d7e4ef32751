"""Single samples, for code that generates or imports them one at a time, and the size limits of a batch."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from formatbench.core.batch import Batch
from formatbench.core.columns import Array, Nested

NO_LABEL = -1

# A streamed batch ends at whichever limit it reaches first, which bounds the memory for large images.
STREAM_SAMPLES = 1024
STREAM_BYTES = 4 << 20
STREAM_PIXELS = 16 << 20


@dataclass(frozen=True, slots=True)
class Sample:
    """One sample, whose `image` is encoded bytes, a list of encoded frames, or height × width × channels."""

    name: str
    image: bytes | list[bytes] | Array
    size: tuple[int, int, int]
    label: int = NO_LABEL
    boxes: ArrayLike = ()
    classes: ArrayLike = ()
    extras: Mapping[str, Any] = field(default_factory=dict)
    """Its extra fields, as `core/extra_fields.py` describes them. A missing one is omitted, or None."""


def group_samples(samples: Iterable[Sample]) -> Iterator[list[Sample]]:
    """Split `samples` into lists that end at `STREAM_SAMPLES`, `STREAM_BYTES` or `STREAM_PIXELS`."""
    group: list[Sample] = []
    size_bytes = pixel_count = 0
    for sample in samples:
        group.append(sample)
        frames = sample.image if isinstance(sample.image, list) else [sample.image]
        for value in (*frames, *sample.extras.values()):
            size_bytes += len(value) if isinstance(value, bytes) else getattr(value, "nbytes", 0)
        pixel_count += len(frames) * sample.size[0] * sample.size[1]
        if len(group) == STREAM_SAMPLES or size_bytes >= STREAM_BYTES or pixel_count >= STREAM_PIXELS:
            yield group
            group, size_bytes, pixel_count = [], 0, 0
    if group:
        yield group


def split_by_pixel_count(batch: Batch) -> Iterator[Batch]:
    """Split `batch` into slices of about `STREAM_PIXELS`, since a few MB of JPEG can decode to far more."""
    frame_counts = batch["image"].lengths if isinstance(batch["image"], Nested) else 1
    pixel_counts = batch["size"][:, :2].prod(axis=1, dtype=np.int64) * frame_counts
    slice_indices = (pixel_counts.cumsum() - pixel_counts) // STREAM_PIXELS
    starts = np.flatnonzero(np.diff(slice_indices, prepend=-1)).tolist()
    return (batch.slice(start, stop) for start, stop in pairwise([*starts, len(batch)]))
