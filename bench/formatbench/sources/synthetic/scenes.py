"""Photograph-sized images and clips, generated from a recipe. `scenes` and `clips` are two recipes."""

import io
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
from PIL import Image

from formatbench.collation.batch_builder import stream_batches
from formatbench.core.batch import Batch
from formatbench.core.columns import Array
from formatbench.core.sample import NO_LABEL, Sample
from formatbench.images.codec import encode_jpeg
from formatbench.sources.dataset import DatasetInfo
from formatbench.sources.synthetic.canvas import draw_background, draw_objects, to_bands
from formatbench.sources.synthetic.dataset import GeneratedDataset, format_sample_name
from formatbench.sources.synthetic.objects import ObjectSampler, SceneObject, get_label, make_class_names
from formatbench.sources.synthetic.recipe import Boxes, Images, Recipe
from formatbench.sources.synthetic.stable_random import StableRandom
from formatbench.sources.synthetic.texture import NoiseSpectrum, add_grain, render_texture

SCENES = Recipe(
    count=2000,
    skew=0.8,
    images=Images(width=(370, 580), height=(280, 430), portrait=0.2),
    boxes=Boxes(mean=6, empty=0.05),
)
CLIPS = Recipe(
    count=200,
    classes=10,
    images=Images(width=(320, 320), height=(240, 240), frames=(4, 24)),
    boxes=Boxes(count=(1, 12), mean=3, empty=0.05, size=(0.08, 0.5)),
)

_SUFFIXES = {"jpeg": ".jpg", "png": ".png", "none": ""}
_PIXELS_PER_PATCH = 2000
# The maximum camera movement in a clip, as a fraction of the frame.
_MAX_PAN_FRACTION = 0.12


def open_scenes(name: str, recipe: Recipe, samples: int, seed: int) -> GeneratedDataset:
    names = make_class_names(recipe.classes)
    info = DatasetInfo(
        name,
        "generated",
        "pixels" if recipe.images.codec == "none" else "encoded",
        samples,
        label_names=names if recipe.annotations != "boxes" else (),
        class_names=names if recipe.annotations != "labels" else (),
        notes=["The images and annotations are generated, and tuned to compress like photographs."],
    )
    return GeneratedDataset(info, partial(_generate_batches, recipe, samples, seed))


def _generate_batches(recipe: Recipe, samples: int, seed: int) -> Iterator[Batch]:
    images, sampler = recipe.images, ObjectSampler(recipe.boxes, recipe.classes, recipe.skew)
    sides = {*images.width, *images.height}
    fixed = all(low == high for low, high in (images.width, images.height))
    same_size = fixed and (images.portrait in (0, 1) or len(sides) == 1)
    generated_samples = (_generate_sample(recipe, sampler, seed, index) for index in range(samples))
    return stream_batches(generated_samples, same_size=same_size)


def _generate_sample(recipe: Recipe, sampler: ObjectSampler, seed: int, index: int) -> Sample:
    rng, images = StableRandom("scene", seed, index), recipe.images
    width, height = rng.draw_triangular(*images.width), rng.draw_triangular(*images.height)
    if rng.draw_unit() < images.portrait:
        width, height = height, width
    image: bytes | list[bytes] | Array
    if images.frames is None:
        objects = sampler.sample_objects(rng, width, height)
        pixels = _render_image(rng, images, width, height, objects)
        image = pixels if images.codec == "none" else _encode_image(pixels, images)
        name = format_sample_name(index, _SUFFIXES[images.codec])
    else:
        image, objects = _render_clip(rng, images, sampler, width, height, rng.draw_integer(*images.frames))
        name = format_sample_name(index)
    annotated_objects = objects if recipe.annotations != "labels" else []
    return Sample(
        name,
        image,
        (height, width, images.channels),
        get_label(objects) if recipe.annotations != "boxes" else NO_LABEL,
        _jitter_boxes(rng, annotated_objects, width, height),
        [scene_object.class_index for scene_object in annotated_objects],
    )


def _render_image(
    rng: StableRandom, images: Images, width: int, height: int, objects: Sequence[SceneObject]
) -> Array:
    detail = images.detail * rng.draw_log_uniform(0.27, 2.05)
    canvas = draw_background(rng, width, height, 3 + int(detail * width * height / _PIXELS_PER_PATCH))
    draw_objects(rng, canvas, objects)
    surface = NoiseSpectrum(
        light=(0, 0, 3, 6, 10, 16, 24, 32),
        tint=(0, 0, 2 * detail, 4, 5, 6, 8),
        texture=(34 * detail, 50 * detail, 45 * detail, 35 * detail),
    )
    pixels: Array = render_texture(rng, to_bands(canvas)[:, np.newaxis], surface)[0]
    if images.channels == 1:
        return np.asarray(Image.fromarray(pixels).convert("L"))[..., np.newaxis]
    return pixels


def _render_clip(
    rng: StableRandom, images: Images, sampler: ObjectSampler, width: int, height: int, frame_count: int
) -> tuple[list[bytes], list[SceneObject]]:
    """Pan across a larger image. Objects stay in view, and each returned box covers its whole trajectory."""
    max_pans = (int(side * _MAX_PAN_FRACTION) for side in (width, height))
    pan_x, pan_y = (rng.draw_integer(0, max_pan) if frame_count > 1 else 0 for max_pan in max_pans)
    objects = sampler.sample_objects(rng, width - pan_x, height - pan_y)
    drawn = [SceneObject(x0 + pan_x, y0 + pan_y, x1 + pan_x, y1 + pan_y, c) for x0, y0, x1, y1, c in objects]
    panorama = _render_image(rng, images, width + pan_x, height + pan_y, drawn)
    lefts, tops = (
        np.linspace(0, pan, frame_count).round().astype(int)[:: 1 if rng.draw_unit() < 0.5 else -1]
        for pan in (pan_x, pan_y)
    )
    windows = (panorama[y : y + height, x : x + width] for x, y in zip(lefts, tops, strict=True))
    swept_objects = [SceneObject(x0, y0, x1 + pan_x, y1 + pan_y, c) for x0, y0, x1, y1, c in objects]
    return [_encode_image(add_grain(rng, window), images) for window in windows], swept_objects


def _jitter_boxes(rng: StableRandom, objects: Sequence[SceneObject], width: int, height: int) -> Array:
    """Return boxes up to half a pixel loose, with two decimals as in COCO, so that they need floats."""
    tight = np.array([scene_object[:4] for scene_object in objects], float).reshape(-1, 4)
    slack = np.round(np.abs(rng.draw_signed(len(objects), 4)) / 2, 2) * (-1, -1, 1, 1)
    return np.asarray((tight + slack).clip(0, (width, height, width, height)), np.float32)


def _encode_image(pixels: Array, images: Images) -> bytes:
    if images.codec == "jpeg":
        return encode_jpeg(pixels, images.jpeg_quality)
    file = io.BytesIO()
    Image.fromarray(pixels[..., 0] if images.channels == 1 else pixels).save(file, "PNG")
    return file.getvalue()
