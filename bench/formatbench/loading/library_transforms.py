"""Adapt a torchvision, timm or Albumentations pipeline to a function of a sample's dict.

torchvision v2 and Albumentations transform boxes and masks with the image. A field that depends on the
geometry, and that the pipeline cannot transform, is removed from the sample, since it would be misaligned.
"""

import importlib
import random
import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from formatbench.core.columns import Array
from formatbench.core.schema import Field
from formatbench.errors import InputError
from formatbench.images.spatial_fields import may_be_spatial

type _Sample = dict[str, Any]
type _Output = tuple[Any, list[Any], Any, Any]
"""The image, the masks, the boxes, and each box's index in the input. The last two may be None."""

_LIBRARIES = ("torchvision.transforms.v2", "torchvision", "timm", "torch.nn", "albumentations")
_UNSUPPORTED_ROLES = ("points", "polygons", "rle", "area")


def get_library(transform: object) -> str | None:
    """Return the entry of `_LIBRARIES` that defines the class of `transform`, or None."""
    modules = [f"{base.__module__}." for base in type(transform).__mro__]
    # A user's own module is a function of a sample, although it inherits from `torch.nn.Module`.
    modules = [module for module in modules if module != "torch.nn.modules.module."]
    return next((name for name in _LIBRARIES if any(m.startswith(f"{name}.") for m in modules)), None)


def _to_pillow(pixels: Array) -> Any:
    from PIL import Image

    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def adapt_transform(transform: Any, fields: Sequence[Field]) -> Callable[[_Sample], Any]:
    """Return `transform` as a function of a sample with `fields`."""
    if not (library := get_library(transform)):
        return transform  # type: ignore[no-any-return]
    mask_keys = [field.key for field in fields if field.role == "mask"]
    has_boxes = any(field.name == "boxes" and field.total for field in fields)
    if library == "albumentations":
        run = partial(_run_albumentations, transform)
    else:
        # A pipeline that normalizes without first converting to a tensor was written for tensors.
        steps = repr(transform)
        takes_tensors = re.search("Dtype|Normalize", steps) and not re.search("ToImage|ToTensor", steps)
        convert = _to_tensor if takes_tensors else _to_pillow
        has_targets = library == "torchvision.transforms.v2" and (has_boxes or mask_keys)
        run = partial(_run_torchvision if has_targets else _run_on_image, transform, convert)

    def transform_sample(sample: _Sample) -> _Sample:
        if sample["image"].ndim != 3:
            raise InputError("a library's pipeline does not take clips. Wrap it in a function of a sample")
        image, masks, boxes, indices = run(sample["image"], [sample[k] for k in mask_keys], sample["boxes"])
        output = sample | {"image": image}
        for field in fields:
            is_per_box = field.meaning.per == "box" and bool(has_boxes)
            is_spatial = field.role in (*_UNSUPPORTED_ROLES, "mask") or may_be_spatial(field)
            if is_spatial or (is_per_box and boxes is None):
                del output[field.key]
            elif is_per_box:
                output[field.key] = (
                    boxes if field.name == "boxes" else [sample[field.key][i] for i in indices]
                )
        return output | dict(zip(mask_keys, map(np.asarray, masks), strict=False))

    return transform_sample


def _to_tensor(pixels: Array) -> Any:
    return importlib.import_module("torchvision.tv_tensors").Image(pixels.transpose(2, 0, 1).copy())


def _run_on_image(pipeline: Any, convert: Any, image: Array, masks: list[Array], boxes: Array) -> _Output:
    return pipeline(convert(image)), [], None, None


def _run_torchvision(pipeline: Any, convert: Any, image: Array, masks: list[Array], boxes: Array) -> _Output:
    torch, tv_tensors = map(importlib.import_module, ("torch", "torchvision.tv_tensors"))
    target = {
        "boxes": tv_tensors.BoundingBoxes(boxes.copy(), format="XYXY", canvas_size=image.shape[:2]),
        "labels": torch.arange(len(boxes)),
        "masks": [tv_tensors.Mask(mask.copy()) for mask in masks],
    }
    output, target = pipeline(convert(image), target)
    return output, target["masks"], target["boxes"].numpy(), target["labels"].tolist()


def _run_albumentations(pipeline: Any, image: Array, masks: list[Array], boxes: Array) -> _Output:
    # It has a generator of its own, which would repeat itself in every worker and epoch.
    pipeline.set_random_seed(random.getrandbits(32))
    inputs: _Sample = {"image": image} | ({"masks": np.stack(masks)} if masks else {})
    if not (processor := getattr(pipeline, "processors", {}).get("bboxes")):
        output = pipeline(**inputs)
        return output["image"], list(output.get("masks", ())), None, None
    if processor.params.format != "pascal_voc":
        raise InputError(f"its BboxParams has the format {processor.params.format!r}. Use 'pascal_voc'")
    indices = np.arange(len(boxes))
    inputs |= dict.fromkeys(processor.params.label_fields or (), indices)
    output = pipeline(bboxes=np.column_stack([boxes, indices]), **inputs)
    rows = np.reshape(output["bboxes"], (-1, 5))
    return output["image"], list(output.get("masks", ())), rows[:, :4], rows[:, 4].astype(int).tolist()
