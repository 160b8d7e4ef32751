"""A contact sheet of samples with their annotations, decoded as every format's reader would."""

import colorsys
import io
import math
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from formatbench.core.batch import Batch
from formatbench.core.columns import Array
from formatbench.core.field_roles import FieldSpec
from formatbench.core.sample import NO_LABEL
from formatbench.images import forms
from formatbench.images.geometry import Placement
from formatbench.images.masks import decode_rle, rasterize_instance
from formatbench.reports.commands.inspection import get_class_name, get_extra_field_values
from formatbench.reports.wording.text import to_printable
from formatbench.sources.dataset import DatasetInfo
from formatbench.storage.sync import write_atomically

_TILE_COUNT = 20
_COLUMN_COUNT = 5
_TILE_SIDE = 320
_MARGIN = 8
_CAPTION_HEIGHT = 18
_DOT_RADIUS = 3
_BACKGROUND_COLOR = (32, 32, 32)
# A golden-ratio hue step gives consecutive class IDs distinct colors.
_HUE_STEP = 0.618


class ContactSheet:
    """Collects thumbnails of evenly spaced samples from a stream of batches."""

    def __init__(self, info: DatasetInfo) -> None:
        self._info = info
        self._sample_ids = np.unique(np.arange(_TILE_COUNT) * info.samples // _TILE_COUNT)
        self._tiles: list[Image.Image] = []

    def add_batch(self, batch: Batch) -> None:
        for row in np.flatnonzero(np.isin(batch["id"], self._sample_ids)).tolist():
            self._tiles.append(self._draw_tile(batch.slice(row, row + 1)))

    def save(self, path: Path) -> None:
        column_count = min(_COLUMN_COUNT, len(self._tiles))
        width, height = self._tiles[0].size
        row_count = math.ceil(len(self._tiles) / column_count)
        sheet = Image.new("RGB", (column_count * width, row_count * height), _BACKGROUND_COLOR)
        for index, tile in enumerate(self._tiles):
            sheet.paste(tile, (index % column_count * width, index // column_count * height))
        sheet.save(encoded := io.BytesIO(), "PNG")
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, encoded.getvalue())

    def _draw_tile(self, sample: Batch) -> Image.Image:
        info = self._info
        pixels = _to_rgb_uint8(next(forms.iter_images(sample, info.form, info.apply_exif, info.pixel_ranges)))
        scale = _TILE_SIDE / max(pixels.shape[:2])
        size = max(1, round(pixels.shape[1] * scale)), max(1, round(pixels.shape[0] * scale))
        resampling = Image.Resampling.NEAREST if scale > 2 else Image.Resampling.BILINEAR
        side = _TILE_SIDE + 2 * _MARGIN
        tile = Image.new("RGB", (side, side + _CAPTION_HEIGHT), _BACKGROUND_COLOR)
        thumbnail = np.array(Image.fromarray(pixels).resize(size, resampling))
        info = self._info
        extra_values = [
            (spec, get_extra_field_values(sample, key, info)[0]) for key, spec in info.extras.items()
        ]
        for spec, value in extra_values:
            _overlay_regions(thumbnail, sample, spec, value)
        tile.paste(Image.fromarray(thumbnail), (_MARGIN, _MARGIN))
        draw = ImageDraw.Draw(tile)
        boxes = np.nan_to_num(sample["boxes"].values.astype(float)) * scale + _MARGIN
        boxes = boxes.clip(0, tile.width - 1)
        labeled_classes = set()
        class_ids = sample["classes"].values.tolist()
        for (left, top, right, bottom), class_id in zip(boxes, class_ids, strict=True):
            color = _get_color(class_id)
            draw.line([left, top, right, top, right, bottom, left, bottom, left, top], color, 2)
            # Label only the first box of each class; the color identifies the others.
            if class_id not in labeled_classes:
                labeled_classes.add(class_id)
                name = to_printable(str(get_class_name(class_id, self._info.class_names)))[:30]
                draw.text((left + 3, top + 2), name, color, _load_font(), stroke_width=2, stroke_fill="black")
        for spec, value in extra_values:
            for points in value if spec.role == "points" else ():
                _draw_points(draw, points, scale)
        caption = to_printable(sample["name"].to_text()[0])[-40:]
        if (label := int(sample["label"][0])) != NO_LABEL:
            name = to_printable(str(get_class_name(label, self._info.label_names)))
            caption = f"{name[:30]}: {caption}"
        draw.text((_MARGIN, _MARGIN + size[1] + 3), caption, "white", _load_font())
        return tile


def _overlay_regions(thumbnail: Array, sample: Batch, spec: FieldSpec, value: Any) -> None:
    """Tint the area of a mask, or of each box's polygons or RLE. A mask's 0 and fill value are skipped."""
    placement, regions = Placement.from_sizes(sample["size"], thumbnail.shape[:2]), []
    if spec.role == "mask" and value is not None:
        mask = placement.resample_mask(0, value)
        regions = [(mask == n, n) for n in np.unique(mask).tolist() if n not in (0, spec.fill)]
    elif spec.role in ("polygons", "rle"):
        for shape, class_id in zip(value, sample["classes"].values.tolist(), strict=True):
            if spec.role == "polygons":
                outlines = [np.nan_to_num(outline) * placement.scale for outline in shape]
                region = rasterize_instance((thumbnail.shape[0], thumbnail.shape[1]), outlines)
                regions.append((region, class_id))
            elif shape:
                regions.append((placement.resample_mask(0, decode_rle(shape)), class_id))
    for region, class_id in regions:
        thumbnail[region] = thumbnail[region] // 2 + np.array(_get_color(class_id), np.uint8) // 2


def _draw_points(draw: ImageDraw.ImageDraw, points: Array, scale: float) -> None:
    """Draw each labeled keypoint as a dot, colored by index, or as a ring if it is occluded."""
    for index, (x, y, visibility) in enumerate(np.nan_to_num(points).tolist()):
        if visibility > 0:
            x, y, color = x * scale + _MARGIN, y * scale + _MARGIN, _get_color(index)
            fill, outline = (None, color) if visibility == 1 else (color, "black")
            draw.ellipse((x - _DOT_RADIUS, y - _DOT_RADIUS, x + _DOT_RADIUS, y + _DOT_RADIUS), fill, outline)


def _to_rgb_uint8(image: Array) -> Array:
    if image.dtype != np.uint8:
        image = np.nan_to_num(image)
        image = ((image - image.min()) * (255 / (np.ptp(image) or 1))).astype(np.uint8)
    return image.repeat(3 // image.shape[2], axis=2)


def _get_color(index: int) -> tuple[int, ...]:
    return tuple(round(255 * c) for c in colorsys.hsv_to_rgb((index * _HUE_STEP + 0.15) % 1, 0.85, 1))


@cache
def _load_font() -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    return ImageFont.load_default(12)
