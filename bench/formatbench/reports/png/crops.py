"""Draw the worst crops of each plan's model inputs next to their originals."""

import io

from matplotlib.figure import Figure
from PIL import Image

from formatbench.errors import InputError
from formatbench.reports.charts.crops import CAPTION, TITLE, CropSet
from formatbench.reports.png.style import create_captioned_figure, wrap_label
from formatbench.reports.wording import text

_ROW_INCHES = 2.1
_CROPS_PER_ROW = 4


def draw_crops(groups: list[CropSet]) -> Figure:
    figure = create_captioned_figure(TITLE, CAPTION, 2, len(groups) * _ROW_INCHES)
    rows = figure.subfigures(len(groups), 1, squeeze=False)[:, 0]
    for row, (plan_name, crops) in zip(rows, groups, strict=True):
        row.suptitle(wrap_label(plan_name, 100), x=0.01, ha="left", fontweight="bold")
        all_axes = row.subplots(
            1, 2 * _CROPS_PER_ROW, subplot_kw={"xticks": [], "yticks": [], "frame_on": False}
        )
        for crop, left, right in zip(crops, all_axes[::2], all_axes[1::2], strict=False):
            for axes, png in ((left, crop.original), (right, crop.stored)):
                axes.imshow(_decode_png(png), interpolation="nearest")
            left.set_xlabel(wrap_label(crop.name, 22), fontsize=8.5)
            right.set_xlabel(f"stored, {text.format_decibels(crop.psnr_decibels)}", fontsize=8.5)
    return figure


def _decode_png(png: bytes) -> Image.Image:
    try:
        return Image.open(io.BytesIO(png), formats=["PNG"]).convert("RGB")
    except (OSError, Image.DecompressionBombError) as error:
        raise InputError(
            "A crop in the result file is not a valid PNG. Add --no-images to omit the crops."
        ) from error
