"""Map-style datasets for PyTorch's `DataLoader`, which `formatbench.torch` exports. They need PyTorch."""

import operator
import os
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any, SupportsIndex

import numpy as np
import torch

from formatbench.collation.python_values import iter_sample_dicts
from formatbench.core.batch import Batch
from formatbench.core.columns import Array
from formatbench.errors import InputError, UnsupportedError
from formatbench.formats.base import Format
from formatbench.images import codec
from formatbench.images.annotations import drop_invalid_boxes
from formatbench.images.lazy_image import LazyImage
from formatbench.images.pipeline import ImagePipeline
from formatbench.loading import samples
from formatbench.loading.user_transform import Transform, transform_sample


class _StoreDataset(torch.utils.data.Dataset):  # type: ignore[misc]
    """Reads a batch at once, and decodes one sample at a time, so that it is transformed while cached."""

    def __init__(self, root: str | os.PathLike[str], split: str | None, format: Format | str | None) -> None:
        self.root, self._samples = root, samples.open(root, format=format, split=split)
        self._samples._require_random_access()
        schema = self._samples.schema
        if split is None:
            schema.require_single_split(type(self).__name__, self._samples._store.location)
        if schema.clips or not schema.tensor or len(schema.tensor.mean) not in (1, 3):
            raise UnsupportedError(
                f"{root} does not hold gray or RGB images. Use Loader or formatbench.open."
            )
        self._pipeline = ImagePipeline(schema)

    def __len__(self) -> int:
        return len(self._samples)

    def __getitem__(self, index: SupportsIndex) -> tuple[Any, Any]:
        return self._read_items([operator.index(index)])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        # `DataLoader` prefers this method, which must not bypass the `__getitem__` of a subclass.
        if type(self).__getitem__ is not _StoreDataset.__getitem__:
            return [self[index] for index in indices]
        return self._read_items(indices)

    def _read_items(self, indices: Sequence[int]) -> list[tuple[Any, Any]]:
        batch = self._samples._take_samples(np.asarray(indices))
        return [self._build_item(batch.slice(row, row + 1)) for row in range(len(batch))]

    def _build_item(self, batch: Batch) -> tuple[Any, Any]:
        """Return the item of the one stored sample in `batch`."""
        raise NotImplementedError


class Dataset(_StoreDataset):
    """A store in place of torchvision's `ImageFolder`: each item is an RGB Pillow image and its label.

    `split` is required if the store has several. `format` is as in `formatbench.open`.
    """

    def __init__(
        self,
        root: str | os.PathLike[str],
        transform: Callable[[Any], Any] | None = None,
        target_transform: Callable[[int], Any] | None = None,
        *,
        split: str | None = None,
        format: Format | str | None = None,
    ) -> None:
        super().__init__(root, split, format)
        self.transform, self.target_transform = transform, target_transform
        self._is_lazy = True

    @cached_property
    def classes(self) -> list[str]:
        """The name of each label or, if the store has no names, its number."""
        names = self._samples.schema.label_names
        return list(names or map(str, range(self._store_labels.max(initial=-1) + 1)))

    @cached_property
    def class_to_idx(self) -> dict[str, int]:
        return {name: index for index, name in enumerate(self.classes)}

    @cached_property
    def targets(self) -> list[int]:
        """The label of each item."""
        labels: list[int] = self._store_labels[
            self._samples._sampler.to_store_indices(np.arange(len(self)))
        ].tolist()
        return labels

    @cached_property
    def _store_labels(self) -> Any:
        """The labels of all splits. Reading them scans the store, without decoding."""
        return np.concatenate([batch["label"].copy() for batch in self._samples._store.iter_batches()])

    def _build_item(self, batch: Batch) -> tuple[Any, Any]:
        (height, width, _), label = batch["size"][0].tolist(), batch["label"].item()
        image = LazyImage(width, height, partial(self._decode_rows, batch))
        if not self._is_lazy:
            image.load()
        output = image.copy() if self.transform is None else self.transform(image)
        # A transform that takes several crops is faster on one whole image.
        self._is_lazy &= image.decode_count <= 1
        return output, label if self.target_transform is None else self.target_transform(label)

    def _decode_rows(self, batch: Batch, rows: slice) -> Array:
        schema, size = self._samples.schema, batch["size"][0].tolist()
        if schema.form == "encoded":
            buffer = np.empty(size[0] * size[1] * 4, np.uint8)
            pixels = codec.decode_rows(batch["image"][0], size, buffer, rows, 1, schema.apply_exif)
            if pixels is not None:
                return pixels
        return np.ascontiguousarray(self._pipeline(batch)["image"][0]).reshape(size)


class DetectionDataset(_StoreDataset):
    """A store for torchvision's detectors: each item is a float32 image tensor and a target dict.

    The target has `boxes`, `labels`, `iscrowd`, `area` and `image_id`. Boxes without area are removed. Labels
    start at 1, since 0 is the background. `transform` is as in `Loader`, and gets the whole image.
    """

    def __init__(
        self,
        root: str | os.PathLike[str],
        transform: Transform | None = None,
        *,
        split: str | None = None,
        format: Format | str | None = None,
    ) -> None:
        super().__init__(root, split, format)
        self.transform = transform
        self.classes = ["__background__", *self._samples.schema.class_names]

    def _build_item(self, batch: Batch) -> tuple[Any, Any]:
        # Albumentations refuses a box without area, and any transform's crop can make more of them.
        batch = drop_invalid_boxes(self._pipeline(batch), self._samples.schema)
        (sample,) = iter_sample_dicts(batch, self._samples.schema, "pixels")
        if self.transform is not None:
            # Masks are not in the target, and may be missing.
            fields = [field for field in self._samples.schema.annotations if field.role != "mask"]
            sample = transform_sample(self.transform, sample, fields)
            if "boxes" not in sample:
                raise InputError("transform cannot move boxes. Use torchvision v2, or pass it BboxParams.")
        image = torch.tensor(sample["image"]).permute(2, 0, 1).contiguous()
        boxes = torch.tensor(sample["boxes"])
        sides = boxes[:, 2:] - boxes[:, :2]
        has_area = (sides > 0).all(dim=1)
        target = {
            "boxes": boxes,
            "labels": torch.tensor(sample["classes"]) + 1,
            "iscrowd": torch.tensor(sample.get("crowd", [0] * len(boxes)), dtype=torch.int64),
            "area": sides.prod(dim=1),
        }
        target = {key: values[has_area] for key, values in target.items()}
        return image if image.is_floating_point() else image / 255, target | {"image_id": sample["id"]}
