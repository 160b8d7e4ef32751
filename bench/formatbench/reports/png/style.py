"""The Matplotlib style, panel grids, label wrapping and PNG encoding."""

import io
import math
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter
from PIL import Image

from formatbench.reports.charts.model import split_at_line_breaks
from formatbench.reports.wording.text import format_tick

_PANEL_INCHES = 6.2
_DOTS_PER_INCH = 120
_LABEL_WIDTH = 32


@contextmanager
def use_figure_style() -> Iterator[None]:
    """Apply the report's style within the context, ignoring the user's matplotlibrc."""
    with mpl.rc_context():
        mpl.rcdefaults()
        mpl.rcParams.update(
            {
                "text.parse_math": False,
                # Hinting takes a third of the text rendering time.
                "text.hinting": "no_hinting",
                "font.size": 9.5,
                "axes.titlesize": 10.5,
                # Set explicitly, to skip the automatic title placement.
                "axes.titley": 1.0,
                "figure.constrained_layout.h_pad": 0.07,
                "figure.constrained_layout.w_pad": 0.07,
                "axes.titlelocation": "left",
                "axes.titleweight": "bold",
                "axes.spines.top": False,
                "axes.spines.right": False,
                "axes.axisbelow": True,
                "legend.frameon": False,
                "grid.color": "#e6e6e6",
            }
        )
        yield


def create_captioned_figure(title: str, caption: str, column_count: int, height_inches: float) -> Figure:
    """Return an empty figure sized for `column_count` columns of panels, `height_inches` high in total."""
    width = _PANEL_INCHES * column_count if column_count > 1 else _PANEL_INCHES + 1.5
    lines = textwrap.wrap(caption, int(width * 15))
    figure = Figure(figsize=(width, height_inches + 0.6 + 0.15 * len(lines)), layout="constrained")
    figure.suptitle(title, x=0.01, ha="left", fontsize=13, fontweight="bold")
    figure.supxlabel("\n".join(lines), x=0.01, ha="left", fontsize=8.5, color="#555555")
    return figure


def create_panel_grid(
    title: str, caption: str, panel_count: int, height_inches: float
) -> tuple[Figure, list[Axes]]:
    """Return a figure and its `panel_count` axes, two to a row and each `height_inches` high."""
    column_count = min(panel_count, 2)
    row_count = math.ceil(panel_count / column_count)
    figure = create_captioned_figure(title, caption, column_count, row_count * height_inches)
    grid = figure.add_gridspec(row_count, column_count, hspace=0.06, wspace=0.05)
    return figure, [figure.add_subplot(grid[index]) for index in range(panel_count)]


def set_log_ticks(axis: Axis) -> None:
    low, high = axis.get_view_interval()
    steps = (1,) if high > 500 * low else (1, 2, 5) if high > 8 * low else (1, 1.5, 2, 3, 5, 7)
    axis.set_major_locator(LogLocator(subs=steps, numticks=20))
    axis.set_major_formatter(FuncFormatter(lambda value, _: format_tick(value)))
    axis.set_minor_formatter(NullFormatter())


def wrap_label(label: str, width: int = _LABEL_WIDTH) -> str:
    """Wrap `label` to at most three lines. The middle is elided, since the end may mark a lossy store."""
    lines = [""]
    for token in split_at_line_breaks(label):
        if len(lines[-1] + token.rstrip()) > width:
            lines += [token[start : start + width] for start in range(0, len(token), width)]
        else:
            lines[-1] += token
    lines = [line.strip() for line in lines if line.strip()] or [""]
    return "\n".join(lines if len(lines) <= 3 else [lines[0][:-1] + "…", *lines[-2:]])


def encode_png(figure: Figure) -> bytes:
    figure.set_dpi(_DOTS_PER_INCH)
    # `savefig` would measure all text a second time.
    canvas, buffer = FigureCanvasAgg(figure), io.BytesIO()
    canvas.draw()  # type: ignore[no-untyped-call]
    image = Image.fromarray(np.asarray(canvas.buffer_rgba()))  # type: ignore[no-untyped-call]
    image.convert("RGB").save(buffer, "png", compress_level=3)
    return buffer.getvalue()
