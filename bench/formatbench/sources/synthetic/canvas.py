"""The flat drawing of a generated image: overlapping background patches, with objects on top.

A canvas has four bands: red, green, blue and surface roughness. `texture` renders it to pixels.
"""

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw

from formatbench.core.columns import Array
from formatbench.sources.synthetic.objects import Outline, SceneObject, get_appearance
from formatbench.sources.synthetic.stable_random import StableRandom

# Four bands to which Pillow gives no meaning. With RGBA it would blend by the fourth.
MODE = "CMYK"


def draw_background(rng: StableRandom, width: int, height: int, patch_count: int) -> Image.Image:
    """Draw `patch_count` patches of varied size in muted, related colors, for edges like a photograph's."""
    unit = rng.draw_unit
    light, warmth, green = rng.draw_uniform(75, 170), rng.draw_uniform(-18, 28), rng.draw_uniform(-8, 12)

    def pick_fill() -> tuple[int, int, int, int]:
        level = light + 130 * (unit() - 0.5)
        warm = (warmth + 40 * (unit() - 0.5)) * level / 128
        roughness = int(255 * unit() * unit())
        return int(level + warm), int(level + green * unit()), int(level - warm), roughness

    canvas = Image.new(MODE, (width, height), pick_fill())
    draw = ImageDraw.Draw(canvas)
    for patch in range(patch_count):
        patch_size = (width + height) * 0.9 / (1 + patch) ** 0.62
        x, y = unit() * width - patch_size / 2, unit() * height - patch_size / 2
        corners = [(int(x + patch_size * unit()), int(y + patch_size * unit())) for _ in range(4)]
        draw.polygon(corners, pick_fill())
    return canvas


def draw_objects(
    rng: StableRandom, canvas: Image.Image, objects: Sequence[SceneObject], scale: int = 1
) -> None:
    """Draw `objects`, each touching all four sides of its box. `scale` is canvas pixels per box pixel."""
    draw = ImageDraw.Draw(canvas)
    for scene_object in objects:
        outline, color, center = get_appearance(scene_object.class_index)
        left, top = scene_object.left * scale, scene_object.top * scale
        span_x, span_y = scene_object.right * scale - left - 1, scene_object.bottom * scale - top - 1
        light, roughness = rng.draw_uniform(0.8, 1.1), rng.draw_integer(20, 120)
        fill = (int(color[0] * light), int(color[1] * light), int(color[2] * light), roughness)
        draw.polygon(_fit_outline(outline, left, top, span_x, span_y), fill)
        if center != color:
            inner = _fit_outline(outline, left + span_x // 3, top + span_y // 3, span_x // 3, span_y // 3)
            draw.polygon(inner, (*center, roughness))


def to_bands(canvas: Image.Image) -> Array:
    """Return `canvas` as an array of band × height × width."""
    return np.stack([np.asarray(band) for band in canvas.split()])


def _fit_outline(outline: Outline, left: int, top: int, span_x: int, span_y: int) -> list[tuple[int, int]]:
    return [(left + int(x * span_x + 0.5), top + int(y * span_y + 0.5)) for x, y in outline]
