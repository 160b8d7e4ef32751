"""Write a report directory from saved results."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from formatbench.reports.charts import crops
from formatbench.reports.charts.catalog import RUN_CHARTS, get_chart_entries
from formatbench.reports.html.reports import render_run_page, render_side_by_side_page
from formatbench.reports.png.charts import draw_chart
from formatbench.reports.png.crops import draw_crops
from formatbench.reports.png.style import encode_png, use_figure_style
from formatbench.reports.render.csv_export import render_csv_files
from formatbench.reports.render.markdown import render_markdown_report, render_markdown_sections
from formatbench.reports.side_by_side.matching import LabeledRun
from formatbench.reports.side_by_side.report import iter_side_by_side_sections
from formatbench.results.schema import Result
from formatbench.storage.sync import write_atomically

_CROPS_FILE = "crops.png"


def write_report(result: Result, directory: Path) -> Path:
    """Write the report of `result` and return the page's path. Only report files are replaced or removed."""
    charts = {e.file_name: chart for e in get_chart_entries(result) if (chart := e.build(result)).panels}
    titles = {name: chart.title for name, chart in charts.items()}
    with use_figure_style():
        images = {name: encode_png(draw_chart(chart)) for name, chart in charts.items()}
        if crop_sets := crops.collect_crop_sets(result):
            images[_CROPS_FILE], titles[_CROPS_FILE] = encode_png(draw_crops(crop_sets)), crops.TITLE
    markdown = render_markdown_report(result, titles)
    texts = {**render_csv_files(result), "report.md": markdown, "report.html": render_run_page(result)}
    return _write_files(directory, images, texts)


def write_side_by_side(sides: Sequence[LabeledRun], directory: Path) -> Path:
    blocks = render_markdown_sections(iter_side_by_side_sections(sides))
    markdown = "\n\n".join(["# formatbench: runs side by side", *blocks]) + "\n"
    return _write_files(
        directory, {}, {"report.md": markdown, "report.html": render_side_by_side_page(sides)}
    )


def _write_files(directory: Path, images: Mapping[str, bytes], texts: Mapping[str, str]) -> Path:
    directory.mkdir(parents=True, exist_ok=True)
    previous_markdown = (directory / "report.md").read_bytes() if (directory / "report.md").is_file() else b""
    for name in {_CROPS_FILE, *(entry.file_name for entry in RUN_CHARTS)} - images.keys():
        if f"]({name})".encode() in previous_markdown:
            (directory / name).unlink(missing_ok=True)
    for name, content in {**images, **{name: text.encode() for name, text in texts.items()}}.items():
        write_atomically(directory / name, content)
    return directory / "report.html"
