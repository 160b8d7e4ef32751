"""Build a model's input as a plain dataset does: Pillow opens and resizes one image at a time.

The fit, the flip, the transform and the annotations are those of `Loader`, so the two do the same work.
"""

import io
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from formatbench.benchmark.drivers.workers import UnstackedBatch
from formatbench.collation.python_values import collate_field
from formatbench.core.batch import Batch
from formatbench.core.columns import Array
from formatbench.core.schema import Schema
from formatbench.images.annotations import check_keypoint_pairs, drop_invalid_boxes, transform_annotations
from formatbench.images.fit import PADDING_LEVEL, Geometry
from formatbench.images.geometry import Placement
from formatbench.images.pipeline import ORIGINAL_SIZE
from formatbench.loading.user_transform import Transform, apply_transform
from formatbench.results.schema import LoaderSettings


class PillowPipeline:
    def __init__(
        self, schema: Schema, settings: LoaderSettings, transform: Transform | None, seed: int
    ) -> None:
        assert schema.tensor is not None
        self._schema, self._transform = schema, transform
        width, height = settings.size or (schema.tensor.width, schema.tensor.height)
        self.size = height, width
        self._geometry = Geometry(self.size, seed=seed, **settings.geometry_keywords).validate()
        self._filter = Image.Resampling[settings.interpolation.upper()]
        self._mode = "RGB" if len(schema.tensor.mean) == 3 else "L"
        if self._geometry.flip:
            check_keypoint_pairs(schema.fields)

    def prepare_batch(self, annotations: Batch, epoch: int) -> tuple[Placement, dict[str, Any]]:
        """Return the placement of a batch's images, and its transformed and collated annotations."""
        fields, sizes = self._schema.annotations, annotations["size"]
        placement = self._geometry.compute_placement(annotations, epoch)
        transformed = transform_annotations(annotations, self._schema, placement, "pixels")
        transformed = drop_invalid_boxes(transformed, self._schema)
        values = {field.key: collate_field(transformed, field) for field in fields}
        values.setdefault(ORIGINAL_SIZE, sizes)
        return placement, values

    def __call__(self, images: Iterable[bytes | Array], annotations: Batch, epoch: int) -> UnstackedBatch:
        """Transform a batch. Each item of `images` is encoded bytes or a pixel array."""
        placement, values = self.prepare_batch(annotations, epoch)
        fitted: Iterable[Array] = self._iter_fitted_images(images, placement)
        if self._transform:
            pixels = [np.array(image.transpose(1, 2, 0)) for image in fitted]
            fitted, _, values = apply_transform(self._transform, pixels, values, self._schema.annotations)
            if fitted.dtype == np.float32:
                return list(fitted), values
        return [self._normalize_image(image) for image in fitted], values

    def _iter_fitted_images(self, images: Iterable[bytes | Array], placement: Placement) -> Iterator[Array]:
        """Yield each image as channels × height × width."""
        rows = placement.source, placement.window, placement.target, placement.size, placement.flip
        for data, source, window, target, (height, width), flip in zip(
            images, *(row.tolist() for row in rows), strict=True
        ):
            left, top, right, bottom = target
            image = self._open_image(data, (source[1], source[0]))
            image = image.resize((right - left, bottom - top), self._filter, tuple(window))
            if image.size != (width, height):
                canvas = Image.new(self._mode, (width, height), (PADDING_LEVEL,) * len(self._mode))
                canvas.paste(image, (left, top))
                image = canvas
            yield np.atleast_3d(np.asarray(ImageOps.mirror(image) if flip else image)).transpose(2, 0, 1)

    def _open_image(self, data: bytes | Array, size: tuple[int, int]) -> Image.Image:
        if not isinstance(data, bytes):
            return Image.fromarray(data[..., 0] if self._mode == "L" else data)
        image: Image.Image = Image.open(io.BytesIO(data))
        if self._schema.apply_exif or image.size != size:
            image = ImageOps.exif_transpose(image)
        return image if image.mode == self._mode else image.convert(self._mode)

    def _normalize_image(self, image: Array) -> Array:
        normalized = image.astype(np.float32, order="C")
        normalized /= 255
        return normalized
