"""The data of the charts, independent of the renderer."""

import itertools

import pytest
from msgspec.structs import replace

from formatbench.images.spec import ImageSpec
from formatbench.reports.charts.model import assign_colors
from formatbench.reports.charts.reads import build_cache_chart, build_throughput_chart
from formatbench.reports.charts.scaling import build_scaling_chart, build_stage_chart
from formatbench.reports.charts.scatter import build_scatter_chart
from formatbench.reports.charts.stores import build_size_chart, build_write_chart
from formatbench.reports.charts.sweeps import build_sweep_chart
from formatbench.reports.html.reports import render_run_page
from formatbench.reports.tables.run import build_run_sections
from formatbench.results.schema import Goal, Request, Shuffle, Stages
from full_results import TWENTY_FORMATS, make_full_result
from runs import make_case, make_result


def make_constant_case(label, rate, **fields):
    return make_case(label, [rate] * 6, **fields)


def list_bars(chart):
    return [bar for panel in chart.panels for group in panel.groups for bar in group.bars]


def test_a_format_has_one_color_and_bar_lengths_equal_the_values():
    result = make_result(make_case("raw", [10, 30, 20]), make_case("lmdb", [5, 6, 7]))
    charts = [
        list_bars(chart(result)) for chart in (build_size_chart, build_write_chart, build_throughput_chart)
    ]
    assert {tuple(bar.segments[0].color for bar in chart) for chart in charts} == {("#0072B2", "#56B4E9")}
    assert [[bar.segments[0].size for bar in chart] for chart in charts] == [[2, 4], [0.5, 0.5], [20, 6]]
    assert charts[2][0].points == pytest.approx([10, 30, 20])
    assert len(set(map(assign_colors(make_full_result(workers=(1,))).get, TWENTY_FORMATS))) == 20


def test_as_stored_each_form_has_its_own_axis_and_a_distant_limit_is_clipped():
    result = make_result(
        make_constant_case("raw", 1000),
        make_constant_case("plain-read", 50_000),
        make_constant_case("npy", 10, form="pixels"),
    )
    encoded, pixels = build_throughput_chart(result).panels[0].groups
    assert (encoded.heading, pixels.heading) == ("encoded form", "pixels form")
    assert (encoded.axis_max, pixels.axis_max) == pytest.approx((1020, 10.2))
    assert [encoded.is_clipped(bar) for bar in encoded.bars] == [False, True]


def test_a_buffered_bar_shows_its_shuffle_quality():
    weak = make_constant_case("raw", 1000, access="buffered", shuffle=Shuffle(quality=0.4, correlation=0.5))
    assert "shuffle 0.40" in list_bars(build_throughput_chart(make_result(weak)))[0].caption


def test_cold_is_paired_with_the_most_similar_warm_case():
    cold, sequential = (
        make_constant_case("raw", 100, access="shuffled", cache="cold"),
        make_constant_case("raw", 900),
    )
    extremes = build_cache_chart(make_result(cold, sequential))
    assert [(bar.series, bar.caption) for bar in list_bars(extremes)] == [
        ("cold", "100"),
        ("warm", "900 (9.0× cold)"),
    ]
    assert "the order differs" in extremes.caption
    matched = build_cache_chart(
        make_result(cold, sequential, make_constant_case("raw", 400, access="shuffled"))
    )
    assert [bar.length for bar in list_bars(matched)] == [100, 400]
    assert "the order differs" not in matched.caption


def test_a_cold_start_does_not_meet_the_target_for_a_large_dataset():
    cold_start = make_constant_case(
        "raw", 5000, access="shuffled", cache="cold", deliver="tensor", through="loader"
    )
    cold_start.trials = [replace(trial, cached_share=0.9) for trial in cold_start.trials]
    for population, captions in ((None, ["5.00k"]), (10**6, ["5.00k", "unknown"])):
        result = make_result(cold_start, population=population)
        result.request = Request(goal=Goal(need=2400))
        assert [bar.caption for bar in list_bars(build_scaling_chart(result))] == captions


def test_only_loaders_have_a_target_line_and_a_projection_is_hollow():
    cases = [
        make_constant_case("raw", 450 * n + 50, workers=n, deliver="tensor", through=driver)
        for driver in ("reader", "loader")
        for n in (1, 2)
    ]
    result = make_result(
        *cases, make_constant_case("raw", 1000, deliver="tensor", through="loader", workers=4)
    )
    result.request = Request(goal=Goal(need=2400))
    tensor, stored = (panel.groups[0] for panel in build_scaling_chart(result).panels)
    assert (tensor.target, stored.target, len(stored.bars)) == (2400, None, 2)
    assert [(bar.series, bar.caption, bar.segments[0].hollow) for bar in tensor.bars] == [
        ("1 worker", "500", False),
        ("2 workers", "950 (95% efficient)", False),
        ("4 workers", "1.00k (50% efficient, cores shared)", False),
        ("6 or more workers", "projected", True),
    ]


def test_stages_are_fractions_of_the_time():
    timed = make_constant_case("raw", 100, deliver="tensor")
    timed.trials = [replace(t, stages=Stages(storage=1, parsing=1, decoding=6)) for t in timed.trials]
    (bar,) = list_bars(build_stage_chart(make_result(timed)))
    assert [(p.name, p.size) for p in bar.segments] == [
        ("storage", 0.125),
        ("parsing", 0.125),
        ("decoding", 0.75),
    ]
    assert bar.caption == "75% decoding"


@pytest.mark.parametrize(("deliver", "front"), [("tensor", {"a", "c"}), ("stored", {"a", "b", "c", "e"})])
def test_the_front_is_of_one_form_as_stored_and_of_all_to_tensor(deliver, front):
    """Each store is larger than the one before."""
    rates = {"a": 100, "b": 50, "c": 300, "d": 200, "e": 60}
    forms = {"b": "pixels", "e": "pixels"}
    cases = (
        make_constant_case(name, rate, deliver=deliver, form=forms.get(name, "encoded"))
        for name, rate in rates.items()
    )
    (scatter,) = build_scatter_chart(make_result(*cases)).panels
    assert {point.mark.name for point in scatter.points if point.on_front} == front


def test_labels_do_not_overlap_when_all_points_coincide():
    (scatter,) = build_scatter_chart(
        make_result(*(make_constant_case(name, 100, lossy=("resized",)) for name in TWENTY_FORMATS))
    ).panels
    label_ys = [point.name_y * scatter.line_count for point in scatter.points]
    assert min(b - a for a, b in itertools.pairwise([-0.5, *label_ys, scatter.line_count + 0.5])) > 0.999
    assert all(point.mark.name.endswith("(lossy)") for point in scatter.points)
    assert scatter.footnotes[0] == "[1] parquet:row_group=1024 (lossy)"
    assert "parquet [1] (lossy)" in [point.mark.name for point in scatter.points]


def test_a_lossy_store_is_marked_in_every_chart():
    result = make_full_result(("raw", "jpeg:quality=75"))
    charts = [
        chart(result)
        for chart in (
            build_size_chart,
            build_write_chart,
            build_throughput_chart,
            build_cache_chart,
            build_stage_chart,
        )
    ]
    for chart in (*charts, build_scaling_chart(result)):
        assert {"(lossy)" in bar.label for bar in list_bars(chart) if "jpeg" in bar.label} == {True}


def test_a_resize_on_delivery_is_in_the_title_and_only_a_lossy_store_is_marked():
    result = make_result(
        *(make_constant_case(name, 100, deliver="tensor", lossy=("resized",)) for name in ("raw", "f32"))
    )
    result.stores[0].losses = ()
    chart = build_throughput_chart(result)
    assert [bar.label for bar in list_bars(chart)] == ["raw", "f32 (lossy)"]
    assert chart.panels[0].title == "sequential, warm, to tensor (all resized)"


def test_a_negligible_size_gap_does_not_put_a_slow_store_on_the_front():
    result = make_result(make_constant_case("slow", 10), make_constant_case("fast", 100))
    result.stores[1].allocated_bytes = result.stores[0].allocated_bytes + 4096
    assert [point.mark.name for point in build_scatter_chart(result).panels[0].points if point.on_front] == [
        "fast"
    ]


def test_a_chart_without_data_names_what_would_measure_it():
    result = make_result(make_constant_case("raw", 100), make_constant_case("hdf5", 100))
    result.reads[1].status, result.reads[1].reason = "skipped", "install the thing"
    page = render_run_page(result)
    for flag in ("--cache cold,warm", "--workers 1,2,4", "--deliver tensor"):
        assert f"<code>{flag}</code>" in page
    assert "skipped, install the thing." in page.partition('id="skipped"')[2].partition("</section>")[0]
    result.machine = replace(result.machine, remote="s3")
    assert "neither cold nor warm" in build_cache_chart(result).empty_message


def test_a_sweep_has_a_bar_for_each_value_in_the_order_given():
    result = make_result(*(make_constant_case(f"hdf5:chunk={chunk}", 1000 / chunk) for chunk in (8, 1)))
    assert build_sweep_chart(result).panels == []
    result.request = Request(formats=("hdf5:chunk=1,4,8",))
    rates, sizes = (panel.groups[0].bars for panel in build_sweep_chart(result).panels)
    assert [(bar.label, bar.caption) for bar in rates] == [
        ("chunk=1", "1.00k"),
        ("chunk=4", "not run"),
        ("chunk=8", "125"),
    ]
    assert [bar.caption.split(" (")[0] for bar in sizes] == ["4.00 MB", "not run", "2.00 MB"]
    assert "chunk=4" in render_run_page(result).partition('id="sweeps"')[2].partition("</section>")[0]


def test_an_excluded_store_does_not_lead_or_set_the_axis():
    rates = {"a": 300, "b": 301, "c": 150}
    cases = [make_constant_case(name, rate, deliver="tensor") for name, rate in rates.items()]
    result = make_result(*cases, make_constant_case("f32", 14_000, deliver="tensor", lossy=("resized",)))
    (group,) = build_throughput_chart(result).panels[0].groups
    assert [(bar.label, bar.caption, group.is_clipped(bar)) for bar in group.bars] == [
        ("f32 (lossy)", "14.0k (excluded)", True),
        ("b", "301 (tie)", False),
        ("a", "300 (tie, chosen)", False),
        ("c", "150", False),
    ]


def test_bars_table_and_scatter_have_one_order_where_the_medians_have_another():
    drift = [100, 100, 100, 200, 200, 200]
    cases = [
        make_case("a", drift),
        make_case("b", [90, 90, 140, 180, 180, 180]),
        make_case("c", [50] * 6),
    ]
    result = make_result(*cases)
    table = next(table for table in build_run_sections(result)[0].tables if table.title.startswith("Read"))
    assert [row.cells[:2] for row in table.groups[0]] == [["a", "150"], ["b", "160"], ["c", "50.0"]]
    assert [bar.label for bar in list_bars(build_throughput_chart(result))] == ["a", "b", "c"]
    points = sorted(build_scatter_chart(result).panels[0].points, key=lambda point: point.name_y)
    assert [(point.mark.name, point.on_front) for point in points] == [
        ("a", True),
        ("b", False),
        ("c", False),
    ]


def test_as_stored_only_stores_with_the_same_image_spec_are_ranked_together():
    small = {"image_spec": ImageSpec("encoded", short=64)}
    limit = make_constant_case("plain-read", 90_000, **small)
    limit.store += ":short=64"
    result = make_result(
        make_constant_case("raw", 1000),
        make_constant_case("plain-read", 9000),
        make_constant_case("raw:short=64", 8000, **small),
        limit,
    )
    groups = build_throughput_chart(result).panels[0].groups
    assert [(group.heading, [bar.length for bar in group.bars]) for group in groups] == [
        ("encoded form", [1000, 9000]),
        ("form=encoded,short=64", [8000, 90_000]),
    ]
