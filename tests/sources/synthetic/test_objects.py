import numpy as np
import pytest
from PIL import Image

from formatbench.core.batch import Batch
from formatbench.images.codec import decode_image
from formatbench.sources.builtin import open_builtin
from formatbench.sources.synthetic.canvas import draw_objects, to_bands
from formatbench.sources.synthetic.objects import (
    APPEARANCE_COUNT,
    COLORS,
    ObjectSampler,
    SceneObject,
    get_appearance,
    make_class_names,
)
from formatbench.sources.synthetic.recipe import Boxes
from formatbench.sources.synthetic.stable_random import StableRandom


def sample_images(image_count=3000, skew=0, **changes):
    boxes = Boxes(**{"mean": 6, "size": (0.05, 0.5)} | changes)
    sampler, rng = ObjectSampler(boxes, 5, skew), StableRandom("test")
    return [sampler.sample_objects(rng, 200, 100) for _ in range(image_count)]


@pytest.mark.parametrize(
    ("count", "mean"), [((1, 90), 7.3), ((0, 8), 1), ((2, 10), 9), ((1, 8), 1), ((1, 8), 8), ((3, 3), 3)]
)
def test_counts_keep_their_range_and_mean(count, mean):
    counts = np.array([len(objects) for objects in sample_images(count=count, mean=mean)])
    assert count[0] <= counts.min() <= counts.max() <= count[1]
    assert counts.mean() == pytest.approx(mean, rel=0.06)


def test_empty_image_fraction():
    assert np.mean([not objects for objects in sample_images(empty=0.3)]) == pytest.approx(0.3, abs=0.03)


@pytest.mark.parametrize("skew", [0, 1])
def test_classes_follow_the_skew(skew):
    counts = np.bincount(
        [scene_object.class_index for objects in sample_images(skew=skew) for scene_object in objects]
    )
    assert counts / counts[0] == pytest.approx(1 / np.arange(1, 6) ** skew, rel=0.1)


def test_classes_differ_in_appearance_and_name():
    assert (
        len({get_appearance(class_index) for class_index in range(APPEARANCE_COUNT)})
        == APPEARANCE_COUNT
        == 1000
    )
    assert len(set(make_class_names(2500))) == 2500


@pytest.mark.parametrize("scale", [1, 2])
@pytest.mark.parametrize("box", [(3, 5, 7, 9), (10, 2, 47, 31), (0, 0, 50, 40)])
def test_every_shape_fills_its_box_to_the_pixel(box, scale):
    for class_index in (*range(10), *range(100, 110)):
        canvas = Image.new("CMYK", (50 * scale, 40 * scale))
        draw_objects(StableRandom("test"), canvas, [SceneObject(*box, class_index)], scale)
        rows, columns = np.nonzero(to_bands(canvas).any(axis=0))
        actual = (columns.min(), rows.min(), columns.max() + 1, rows.max() + 1)
        assert actual == tuple(side * scale for side in box)


@pytest.mark.parametrize(("name", "samples"), [("thumbs", 256), ("scenes", 12), ("clips", 6)])
def test_delivered_boxes_enclose_exactly_what_was_drawn(name, samples, monkeypatch):
    """On a black background without texture, every nonzero pixel belongs to an object."""
    module = f"formatbench.sources.synthetic.{'thumbs' if name == 'thumbs' else 'scenes'}"
    monkeypatch.setattr(f"{module}.draw_background", lambda _, w, h, patch_count: Image.new("CMYK", (w, h)))
    monkeypatch.setattr(f"{module}.render_texture", lambda _, bands, surface: np.moveaxis(bands[:3], 0, -1))
    if name != "thumbs":
        monkeypatch.setattr(f"{module}.add_grain", lambda _, pixels: pixels)
        monkeypatch.setattr(f"{module}.encode_jpeg", lambda pixels, _: pixels.tobytes())
    batch = Batch.join(list(open_builtin(name, samples).iter_batches()))
    assert len(batch["boxes"].values) > samples
    for image, size, boxes in zip(batch["image"], batch["size"], batch["boxes"], strict=True):
        frames = image.values if name == "clips" else image
        drawn = frames.reshape(-1, *size).any(axis=(0, 3))
        covered = np.zeros_like(drawn)
        for box in boxes:
            (left, top), (right, bottom) = np.ceil(box[:2]).astype(int), box[2:].astype(int)
            inside = drawn[top:bottom, left:right]
            assert all(edge.any() for edge in (inside[0], inside[-1], inside[:, 0], inside[:, -1]))
            covered[top:bottom, left:right] = True
        assert not (drawn & ~covered).any()


@pytest.mark.parametrize(("name", "samples"), [("thumbs", 256), ("scenes", 40)])
def test_box_color_matches_its_class_name(name, samples):
    dataset = open_builtin(name, samples)
    batch, palette, is_correct = Batch.join(list(dataset.iter_batches())), np.array(list(COLORS.values())), []
    for image, boxes, classes in zip(batch["image"], batch["boxes"], batch["classes"], strict=True):
        pixels = image if name == "thumbs" else decode_image(image)
        for box, class_index in zip(boxes, classes, strict=True):
            x, y = ((box[:2] + box[2:]) / 2).astype(int)
            actual_color = list(COLORS)[np.square(palette - pixels[y, x]).sum(axis=1).argmin()]
            is_correct.append(actual_color == dataset.info.class_names[class_index].split()[0])
    # Some centres are hidden by a smaller thing, or lie in deep shade. Chance is one in ten.
    assert np.mean(is_correct) > 0.7


def test_the_label_is_the_class_of_the_largest_box():
    batch = next(open_builtin("thumbs", 256).iter_batches())
    for label, boxes, classes in zip(batch["label"], batch["boxes"], batch["classes"], strict=True):
        areas = (boxes[:, 2:] - boxes[:, :2]).prod(axis=1)
        assert label == (classes[areas.argmax()] if len(boxes) else -1)
