"""The files of a report, and the figures among them."""

import io

import numpy as np
import pytest
from markdown_it import MarkdownIt
from PIL import Image

from formatbench.reports.charts.reads import build_throughput_chart
from formatbench.reports.charts.scatter import build_scatter_chart
from formatbench.reports.charts.stores import build_size_chart
from formatbench.reports.png.charts import draw_chart
from formatbench.reports.png.style import encode_png, use_figure_style, wrap_label
from formatbench.reports.report_directory import write_report
from full_results import UNSAFE_STRINGS, make_full_result
from runs import make_case, make_result


def test_a_report_writes_every_file_and_removes_stale_figures(tmp_path):
    result = make_full_result(
        UNSAFE_STRINGS, datasets=UNSAFE_STRINGS[3:], workloads=[("buffered", "unknown", "tensor")]
    )
    (tmp_path / "sweeps.png").write_text("not ours")
    assert write_report(result, tmp_path) == tmp_path / "report.html"
    figures = {"size-throughput", "throughput", "scaling", "stages", "size", "ledger", "write-time"}
    assert {path.stem for path in tmp_path.glob("*.png")} == figures | {"sweeps"}
    markdown = (tmp_path / "report.md").read_text()
    assert all(f"]({name}.png)" in markdown for name in figures)
    rendered = MarkdownIt().enable("table").render(markdown)
    assert "<td>&lt;script&gt;window.ran=1&lt;/script&gt;</td>" in rendered.replace("<strong>", "").replace(
        "</strong>", ""
    )
    assert not any(markup in rendered for markup in ("<script", "<img src=x", "</svg"))
    for table in (tmp_path / f"{name}.csv" for name in ("stores", "reads", "trials")):
        assert ",'=cmd()" in table.read_text()
        assert ",=cmd()" not in table.read_text()
    result.reads, result.stores = [], []
    write_report(result, tmp_path)
    assert [path.name for path in tmp_path.glob("*.png")] == ["sweeps.png"]


def test_bar_lengths_are_proportional_to_their_values():
    result = make_result(*(make_case(name, [1]) for name in ("tfrecord", "raw", "hdf5")))
    with use_figure_style():
        pixels = np.asarray(
            Image.open(io.BytesIO(encode_png(draw_chart(build_size_chart(result))))).convert("RGB")
        )
    rows = [
        (pixels == color).all(axis=2).sum(axis=1) for color in ((230, 159, 0), (0, 114, 178), (0, 158, 115))
    ]
    lengths = [np.median(row[row > 20]) for row in rows]
    assert [length / lengths[2] for length in lengths] == pytest.approx([1 / 3, 2 / 3, 1], abs=0.02)


def test_all_text_is_inside_a_figure_of_twenty_formats():
    result = make_full_result(workers=(1,), workloads=[("shuffled", "cold", "tensor")])
    with use_figure_style():
        for figure in (draw_chart(chart(result)) for chart in (build_throughput_chart, build_scatter_chart)):
            figure.draw_without_rendering()
            texts = [text for axes in figure.axes for text in (*axes.texts, *axes.get_yticklabels())]
            boxes = {text: text.get_window_extent() for text in (*figure.texts, *texts)}
            assert len(boxes) > 20
            assert [
                t for t, box in boxes.items() if not all(figure.bbox.contains(*p) for p in box.corners())
            ] == []


def test_a_long_label_wraps_between_options_and_keeps_its_qualifier():
    assert (
        wrap_label("hdf5:compression=gzip,chunk=64,form=pixels", 25)
        == "hdf5:compression=gzip,\nchunk=64,form=pixels"
    )
    assert wrap_label("x" * 500 + " (lossy)").endswith("(lossy)")
