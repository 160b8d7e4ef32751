"""Crop and flip augmentation for claim 14: a dataset of copies, and a format that computes them on read.

Sample `n` is copy `n % COPY_COUNT` of original `n // COPY_COUNT`, and copy 0 is the original. A copy depends
only on its id, so the harness can verify computed copies against stored ones, byte for byte.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np
from msgspec import structs
from numpy.lib.stride_tricks import sliding_window_view

from formatbench.core.batch import Batch
from formatbench.core.columns import Array, Indices, Ragged
from formatbench.core.schema import Schema
from formatbench.formats.base import Abilities, Format, Reader, SliceReader
from formatbench.formats.raw import Raw
from formatbench.sources.dataset import Dataset
from formatbench.storage.location import Location

COPY_COUNT = 4
# The usual recipe for CIFAR-10: pad by four pixels, crop back to size, and flip half of the time.
_PADDING = 4
_OFFSET_COUNT = 2 * _PADDING + 1
# A prime, so that neighbouring ids get unrelated crops.
_HASH_MULTIPLIER = 7919


class AugmentedDataset(Dataset):
    """Each sample of a dataset of same-size pixel images, followed by its augmented copies."""

    def __init__(self, originals: Dataset) -> None:
        self._originals = originals
        self.info = replace(originals.info, samples=originals.info.samples * COPY_COUNT)

    def iter_batches(self) -> Iterator[Batch]:
        for batch in self._originals.iter_batches():
            rows = np.arange(len(batch) * COPY_COUNT)
            yield augment_batch(batch.take(rows // COPY_COUNT), rows + batch["id"][0] * COPY_COUNT)


@dataclass(frozen=True, kw_only=True)
class AugmentOnRead(Format):
    """A `raw` store of the originals, which are augmented when read."""

    @property
    def abilities(self) -> Abilities:
        return Abilities(forms=("pixels",))

    def write(self, location: Location, schema: Schema, batches: Iterable[Batch]) -> None:
        originals = (batch.take(np.flatnonzero(batch["id"] % COPY_COUNT == 0)) for batch in batches)
        Raw().write(location, _get_originals_schema(schema), originals)

    def open(self, location: Location, schema: Schema) -> Reader:
        return _AugmentingReader(Raw().open(location, _get_originals_schema(schema)), schema.samples)


class _AugmentingReader(SliceReader):
    def __init__(self, originals: Reader, samples: int) -> None:
        super().__init__(samples)
        self._originals = originals

    def read(self, start: int, stop: int) -> Batch:
        return self.take(np.arange(start, stop))

    def take(self, indices: Indices) -> Batch:
        return augment_batch(self._originals.take(indices // COPY_COUNT), indices)

    def close(self) -> None:
        self._originals.close()


def augment_batch(originals: Batch, ids: Indices) -> Batch:
    """Return the copies with `ids`, given the original of each. Boxes are transformed with the image."""
    flips, crops = np.divmod(ids * _HASH_MULTIPLIER % (2 * _OFFSET_COUNT**2), _OFFSET_COUNT**2)
    is_augmented = ids % COPY_COUNT != 0
    tops, lefts = (np.where(is_augmented, shift, _PADDING) for shift in np.divmod(crops, _OFFSET_COUNT))
    flipped = is_augmented & (flips == 1)
    boxes, width = originals["boxes"], originals["image"].shape[2]
    box_offsets = (_PADDING - np.stack([lefts, tops, lefts, tops], axis=1)).astype(np.float32)
    corners, mirrored = (
        boxes.values + box_offsets.repeat(boxes.lengths, axis=0),
        flipped.repeat(boxes.lengths),
    )
    corners[mirrored, ::2] = width - corners[mirrored, 2::-2]
    images = _crop_and_flip(originals["image"], tops, lefts, flipped)
    return originals.replace(id=ids.astype(np.int64), image=images, boxes=Ragged(corners, boxes.offsets))


def _crop_and_flip(images: Array, tops: Indices, lefts: Indices, flipped: Array) -> Array:
    # Rows are kept flat: NumPy moves three channels at a time several times more slowly.
    count, height, width, channels = images.shape
    row_length, margin = width * channels, _PADDING * channels
    padded = np.zeros((count, height + 2 * _PADDING, row_length + 2 * margin), np.uint8)
    padded[:, _PADDING:-_PADDING, margin:-margin] = images.reshape(count, height, row_length)
    crops: Array = sliding_window_view(padded, (height, row_length), (1, 2))[
        np.arange(count), tops, lefts * channels
    ]
    flip_indices = np.arange(row_length).reshape(width, channels)[::-1].reshape(-1)
    crops[flipped] = crops[flipped].take(flip_indices, axis=2)
    return crops.reshape(images.shape)


def _get_originals_schema(schema: Schema) -> Schema:
    fields = tuple(structs.replace(field, total=field.total // COPY_COUNT) for field in schema.fields)
    return structs.replace(schema, samples=schema.samples // COPY_COUNT, fields=fields)
