"""Infer a dataset-wide image property: the annotator's EXIF convention."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np

from formatbench.core.columns import Indices
from formatbench.errors import InputError
from formatbench.images import codec
from formatbench.sources.import_log import ImportLog
from formatbench.sources.listing import Item, Listing

# This many images from the full source are also probed, so that a subset or a split gets the same result.
_PROBE_IMAGE_COUNT = 500
_ROTATED_WARNING = (
    "Images turned by EXIF when decoded (--exif ignore keeps them). Their sizes and boxes fit the turned "
    "image, so another program that reads them encoded must apply the tag too, or be given codec=jpeg"
)


class ImageProperties:
    """Dataset-wide image properties. Each is computed on first use, since it takes a full scan."""

    def __init__(self, listing: Listing, indices: Indices, exif: str) -> None:
        self._listing, self._indices, self._exif = listing, indices, exif

    def should_apply_exif(self, item: Item, header: codec.ImageHeader, log: ImportLog) -> bool:
        """Return whether to rotate the image of `item` by its EXIF tag."""
        if header.orientation == 1:
            return False
        if header.orientation == 0:
            log.count_warning("Images with an invalid EXIF rotation, kept as stored", item.name)
            return False
        should_rotate = self._exif == "apply"
        if self._exif == "auto":
            evidence = self._get_rotation_evidence(item, header)
            should_rotate = False not in self._dataset_evidence if evidence is None else evidence
        ignored_warning = "Images with an EXIF rotation, kept as stored (--exif apply turns them)"
        log.count_warning(_ROTATED_WARNING if should_rotate else ignored_warning, item.name)
        return should_rotate

    def choose_mask_orientation(self, item: Item, mask: Any, header: codec.ImageHeader | None) -> int:
        """Return the EXIF orientation that aligns `mask` with its image. `header` is a rotated image's."""
        if self._exif == "ignore" or not (mask_header := _read_mask_header(mask)):
            return 1
        if header is None:
            if mask_header.orientation <= 1 or not (image := _read_mask_header(item.image)):
                return 1
            is_aligned = image.orientation <= 1 and image[:2] == mask_header.upright_size
            return mask_header.orientation if is_aligned else 1
        if mask_header.orientation > 1 and mask_header.upright_size == header.upright_size:
            return mask_header.orientation
        if header.is_transposed:
            return header.orientation if mask_header[:2] == header[:2] else 1
        # The size does not show whether the mask is upright. Boxes are never rotated, so it stays with those.
        is_declared_upright = self._exif == "apply" or self._listing.assumes_exif or np.size(item.boxes)
        return 1 if is_declared_upright or True in self._dataset_evidence else header.orientation

    @cached_property
    def _dataset_evidence(self) -> set[bool | None]:
        """The results of `_get_rotation_evidence` for all probed images."""
        listing = self._listing
        if not (listing.has_sizes or listing.box_count or listing.extras):
            return set()
        return {self._get_rotation_evidence(item, header) for item, _, header in self._iter_probe_images()}

    def _get_rotation_evidence(self, item: Item, header: codec.ImageHeader) -> bool | None:
        """Return True if the annotations fit only the rotated image, and False if only the stored one."""
        if not header.is_transposed:
            return None
        sizes = [item.annotated_size]
        for key, spec in self._listing.extras.items():
            if spec.role == "mask" and (mask := _read_mask_header(item.extras.get(key))):
                sizes.append(mask.upright_size)
            elif spec.role == "rle":
                sizes += [tuple(rle["size"]) for rle in item.extras.get(key) or () if rle]
        for size in sizes:
            if size in (header[:2], header.upright_size):
                return size == header.upright_size
        if item.is_normalized or self._listing.assumes_exif:
            return None
        # The tolerance is for coordinates that count from 1.
        x, y = np.reshape(item.boxes, (-1, 2)).max(axis=0, initial=0) - 1
        fits_upright = bool(x <= header.height and y <= header.width)
        return None if fits_upright == (x <= header.width and y <= header.height) else fits_upright

    def _iter_probe_images(self) -> Iterator[tuple[Item, bytes, codec.ImageHeader]]:
        probe_indices = np.linspace(0, len(self._listing) - 1, _PROBE_IMAGE_COUNT).astype(np.int64)
        for item in self._listing.iter_probe_items(self._indices, probe_indices):
            for data in item.image if isinstance(item.image, list) else [item.image]:
                with suppress(InputError):
                    if isinstance(data, bytes):
                        yield item, data, codec.read_header(data)


def _read_mask_header(mask: Any) -> codec.ImageHeader | None:
    """Return the header of the encoded or decoded `mask`, or None if it is missing or unreadable."""
    if isinstance(mask, np.ndarray) and mask.ndim > 1:
        return codec.ImageHeader(mask.shape[0], mask.shape[1], is_gray=True)
    with suppress(InputError):
        return codec.read_header(mask) if isinstance(mask, bytes) else None
    return None
