"""`thumbs`: 32×32 color images with 0 to 8 boxes, as hard to compress as CIFAR-10."""

from functools import partial

import numpy as np
from PIL import Image

from formatbench.core.batch import Batch
from formatbench.core.columns import Ragged, lengths_to_offsets
from formatbench.sources.dataset import DatasetInfo
from formatbench.sources.synthetic.canvas import MODE, draw_background, draw_objects, to_bands
from formatbench.sources.synthetic.dataset import (
    BLOCK_SAMPLE_COUNT,
    GeneratedDataset,
    build_block,
    stream_blocks,
)
from formatbench.sources.synthetic.objects import ObjectSampler, SceneObject, get_label, make_class_names
from formatbench.sources.synthetic.recipe import Boxes
from formatbench.sources.synthetic.stable_random import StableRandom
from formatbench.sources.synthetic.texture import NoiseSpectrum, render_texture

SIDE = 32
_CLASS_COUNT = 10
# Drawn larger and scaled down, as real thumbnails are, so that edges are soft.
_SCALE = 2
_NOISE_SPECTRUM = NoiseSpectrum(light=(1, 6, 18, 30, 40), tint=(0, 1, 2.5, 5, 9), texture=(22, 80, 80))


def open_thumbs(samples: int, seed: int) -> GeneratedDataset:
    names = make_class_names(_CLASS_COUNT)
    info = DatasetInfo(
        "thumbs",
        "generated",
        "pixels",
        samples,
        label_names=names,
        class_names=names,
        notes=["The images and boxes are generated, and tuned to compress like CIFAR-10."],
    )
    sampler = ObjectSampler(Boxes(count=(1, 8), mean=2.8, empty=0.1, size=(0.16, 0.55)), _CLASS_COUNT)
    return GeneratedDataset(info, partial(stream_blocks, partial(_generate_block, sampler), samples, seed))


def _generate_block(sampler: ObjectSampler, seed: int, first_id: int) -> Batch:
    rng = StableRandom("thumbs", seed, first_id)
    side = SIDE * _SCALE
    sheet = Image.new(MODE, (side, side * BLOCK_SAMPLE_COUNT))
    objects_by_image: list[list[SceneObject]] = []
    for row in range(BLOCK_SAMPLE_COUNT):
        objects_by_image.append(sampler.sample_objects(rng, SIDE, SIDE))
        canvas = draw_background(rng, side, side, patch_count=3)
        draw_objects(rng, canvas, objects_by_image[-1], _SCALE)
        sheet.paste(canvas, (0, row * side))
    bands = to_bands(sheet.reduce(_SCALE)).reshape(4, BLOCK_SAMPLE_COUNT, SIDE, SIDE)
    images = render_texture(rng, bands, _NOISE_SPECTRUM)
    table = np.array([row for objects in objects_by_image for row in objects], np.int64).reshape(-1, 5)
    offsets = lengths_to_offsets([len(objects) for objects in objects_by_image])
    boxes, classes = Ragged(table[:, :4].astype(np.float32), offsets), Ragged(table[:, 4].copy(), offsets)
    labels = np.array([get_label(objects) for objects in objects_by_image])
    return build_block(first_id, images, labels, boxes, classes)
