"""The HTML report, as a browser shows it."""

import re

import pytest
from msgspec.structs import replace

from formatbench.reports.html.reports import render_run_page, render_side_by_side_page
from formatbench.reports.side_by_side.matching import LabeledRun
from formatbench.reports.wording.text import to_printable
from full_results import TWENTY_FORMATS, UNSAFE_STRINGS, make_full_result
from runs import make_case, make_result
from searches import make_search_result

PHONE, LAPTOP = 375, 1366
COLD_AND_WARM = (("shuffled", "cold", "tensor"), ("shuffled", "warm", "tensor"))
NOT_MEASURED = "This was not measured for the dataset and workload that are selected."
EXPAND_ALL = "document.querySelectorAll('details').forEach(fold => fold.open = true)"
# For each chart: the figure's bounding box, and the bounding box and font size of each text.
CHART_TEXTS = """() => [...document.querySelectorAll('figure')].map(figure => ({
    box: figure.getBoundingClientRect().toJSON(),
    texts: [...figure.querySelectorAll('text, .bar > span, .axis span, .format')]
        .filter(text => text.getBoundingClientRect().width)
        .map(text => ({
            words: text.textContent,
            pixels: parseFloat(getComputedStyle(text).fontSize) * (text.getScreenCTM?.().a ?? 1),
            ...text.getBoundingClientRect().toJSON(),
        })),
}))"""


@pytest.fixture(scope="module")
def two_dataset_html():
    return render_run_page(make_full_result(("raw", "hdf5", "float32"), datasets=("cells", "birds")))


@pytest.fixture(scope="module")
def small_html():
    rates = {"f10": 950, "f9": 1_200_000, "f2": 20_000, "plain-read": 50_000}
    result = make_result(
        *(make_case(name, [rate] * 6) for name, rate in rates.items()),
        make_case("wide", [7] * 6, form="pixels"),
        make_case("wider", [3_000_000] * 6, form="pixels"),
    )
    result.stores[0].size_breakdown, result.stores[1].size_breakdown = (
        {"image": 2_000_000},
        {"compressed": 4_000_000},
    )
    result.stores[0].uncompressed_size_breakdown = result.stores[1].uncompressed_size_breakdown = {"image": 9}
    result.request = replace(result.request, sources=("cells",))
    return render_run_page(result)


def find_table(page, title):
    return page.locator(".table", has=page.locator("summary", has_text=title)).first


def get_row_labels(table_locator):
    return table_locator.locator("tbody th").all_text_contents()


def get_visible_texts(page, selector):
    return page.locator(selector).evaluate_all(
        "all => all.filter(e => e.checkVisibility()).map(e => e.textContent)"
    )


def test_a_column_sorts_by_value_within_each_form_with_the_limit_last(visit, small_html):
    reads = find_table(visit(small_html), "Read sequential")
    reads.get_by_role("button", name="samples/s").click()
    assert get_row_labels(reads) == [
        "encoded form:",
        "f9",
        "f2",
        "f10",
        "plain-read",
        "pixels form:",
        "wider",
        "wide",
    ]
    assert reads.locator("[aria-sort=descending]").all_text_contents() == ["samples/s"]
    reads.get_by_role("button", name="samples/s").click()
    assert get_row_labels(reads) == [
        "encoded form:",
        "f10",
        "f2",
        "f9",
        "plain-read",
        "pixels form:",
        "wide",
        "wider",
    ]
    sizes = find_table(reads.page, "Size, and write")
    sizes.get_by_role("button", name="size").click()
    assert get_row_labels(sizes)[0] == "f10"


def test_the_keyboard_sorts_and_filters(visit, small_html):
    page = visit(small_html)
    reads = find_table(page, "Read sequential")
    reads.locator("summary").focus()
    for key in ("Tab", "Tab", "Enter"):
        page.keyboard.press(key)
    assert get_row_labels(reads)[1:4] == ["f2", "f9", "f10"]
    page.locator("nav a").last.focus()
    for key in ("Tab", "Tab", "ArrowDown"):
        page.keyboard.press(key)
    assert page.locator("#workload option:checked").text_content() == "sequential, warm, as stored"


def test_a_child_row_is_sorted_with_its_parent(visit, small_html):
    breakdown = find_table(visit(small_html), "Where the bytes go")
    breakdown.evaluate("table => table.querySelector('details').open = true")
    breakdown.get_by_role("button", name="format").click()
    assert get_row_labels(breakdown) == ["f9", "↳ uncompressed", "f10", "↳ uncompressed"]


def test_the_filters_narrow_every_chart_table_and_verdict(visit, two_dataset_html):
    page = visit(two_dataset_html)
    initial_texts = get_visible_texts(page, "figcaption, table")
    assert get_visible_texts(page, ".verdict h3") == ["cells", "birds"]
    page.get_by_label("Dataset").select_option(label="birds")
    assert get_visible_texts(page, ".verdict h3") == ["birds"]
    assert {title.split(":")[0] for title in get_visible_texts(page, "figcaption, h3.dataset")} == {"birds"}

    workload = "sequential, warm, as stored, 2 workers"
    page.get_by_label("Workload").select_option(label=workload)
    for chart in ("tradeoff", "trials", "stages"):
        assert get_visible_texts(page, f"#{chart} figcaption") == [f"birds: {workload}"]
    assert get_visible_texts(page, "#scaling figcaption") == ["birds: sequential, warm, as stored"]
    (title,) = [title for title in get_visible_texts(page, "#tables summary") if title.startswith("Read ")]
    assert workload in title
    assert get_visible_texts(page, "#cache .missing") == [NOT_MEASURED]
    assert get_visible_texts(page, "#trials .missing") == []
    assert len(get_visible_texts(page, "#size figure")) == 1

    page.get_by_label("Dataset").select_option(label="All datasets")
    page.get_by_label("Workload").select_option(label="All workloads")
    assert get_visible_texts(page, "figcaption, table") == initial_texts


def click_without_scrolling(page, control):
    """Click `control` with the mouse, since Playwright's `click` would first scroll to it."""
    box = control.bounding_box()
    page.mouse.click(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)


@pytest.mark.parametrize("name", ["Dataset", "Workload"])
def test_opening_a_filter_does_not_scroll(visit, two_dataset_html, name):
    page = visit(two_dataset_html)
    page.get_by_role("link", name="Stages").click()
    before, filters = page.evaluate("scrollY"), page.locator("#filters").bounding_box()
    assert page.locator("#stages h2").bounding_box()["y"] >= filters["y"] + filters["height"]
    click_without_scrolling(page, page.get_by_label(name))
    page.keyboard.press("Escape")
    page.keyboard.press("Tab" if name == "Dataset" else "Shift+Tab")
    assert page.evaluate("[document.activeElement.tagName, scrollY]") == ["SELECT", before]


def test_the_filters_survive_a_link_and_a_reload(visit, two_dataset_html):
    page = visit(two_dataset_html)
    page.get_by_label("Dataset").select_option(label="birds")
    page.get_by_role("link", name="Tables").click()
    page.reload()
    assert page.locator("#dataset option:checked").text_content() == "birds"
    assert get_visible_texts(page, ".verdict h3") == ["birds"]
    del visit.requests[1:]


def test_an_unmeasured_filter_selection_shows_a_notice(visit):
    cases = make_case("raw", [5] * 6), make_case("raw", [5] * 6, "birds", cache="cold")
    page = visit(render_run_page(make_result(*cases)))
    assert get_visible_texts(page, ".unmatched") == []
    page.get_by_label("Dataset").select_option(label="cells")
    page.get_by_label("Workload").select_option(label="sequential, cold, as stored")
    assert [get_visible_texts(page, f"#{part} .unmatched") for part in ("trials", "tables")] == [
        [NOT_MEASURED]
    ] * 2


def test_on_a_phone_the_focus_never_hides_under_the_first_column(visit, small_html):
    page = visit(small_html, PHONE)
    reads = find_table(page, "Read sequential")
    headings = reads.locator("thead th")
    reads.locator("thead button").last.focus()
    for index in reversed(range(1, headings.count() - 1)):
        page.keyboard.press("Shift+Tab")
        page.evaluate("new Promise(requestAnimationFrame)")
        first, focused = headings.first.bounding_box(), headings.nth(index).bounding_box()
        assert headings.nth(index).locator(":focus").count() == 1
        assert focused["x"] >= first["x"] + first["width"] - 1


def test_failed_and_skipped_cases_are_listed_and_follow_the_filter(visit):
    failed = make_case("lmdb", [], status="failed", reason="it crashed")
    skipped = make_case("zarr", [], "birds", status="skipped", reason="install zarr")
    successful = [make_case("raw", [5] * 6, name) for name in ("cells", "birds")]
    page = visit(render_run_page(make_result(*successful, failed, skipped)))
    page.get_by_role("link", name="Skipped cases").click()
    assert get_visible_texts(page, "#skipped .failed") == [
        "lmdb (sequential, warm, as stored): FAILED, it crashed."
    ]
    assert "lmdb failed, and cannot be recommended." in get_visible_texts(page, ".reasons li")
    page.get_by_label("Dataset").select_option(label="birds")
    assert get_visible_texts(page, "#skipped li") == [
        "zarr (sequential, warm, as stored): skipped, install zarr."
    ]


def test_runs_side_by_side_sort_and_filter(visit):
    def make_run(letter, **rates):
        cases = [make_case(name, [rate] * 6, d) for name, rate in rates.items() for d in ("cells", "birds")]
        return LabeledRun(letter, f"{letter}.json", make_result(*cases))

    page = visit(
        render_side_by_side_page([make_run("A", raw=900, lmdb=300), make_run("B", raw=100, lmdb=600)])
    )
    reads = find_table(page, "Read sequential")
    assert get_row_labels(reads) == ["raw", "lmdb"]
    reads.get_by_role("button", name="B samples/s").click()
    assert get_row_labels(reads) == ["lmdb", "raw"]
    page.get_by_label("Dataset").select_option(label="birds")
    assert get_visible_texts(page, ".verdict h3") == ["A (A.json): birds", "B (B.json): birds"]


@pytest.mark.parametrize("width", [PHONE, LAPTOP])
def test_a_search_shows_legible_plans_and_its_crops(visit, width):
    page = visit(render_run_page(make_search_result(UNSAFE_STRINGS[2])), width)
    page.get_by_role("link", name="Worst crops").click()
    original, stored = page.locator("#crops img").all()
    assert [image.evaluate("image => image.naturalWidth") for image in (original, stored)] == [16, 16]
    assert original.bounding_box()["y"] == stored.bounding_box()["y"]
    assert get_visible_texts(page, ".crops p") == [f"{UNSAFE_STRINGS[2]}: 31.5 dB"]
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    for figure in page.evaluate(CHART_TEXTS):
        box, texts = figure["box"], figure["texts"]
        assert [t["words"] for t in texts if t["left"] < box["left"] or t["right"] > box["right"]] == []


def test_the_verdict_comes_first_and_its_command_can_be_copied(visit, small_html):
    page = visit(small_html)
    assert page.locator("section").first.get_attribute("id") == "verdict"
    page.locator("#verdict").get_by_role("button", name="Copy").click()
    page.get_by_text("Copied").wait_for()
    assert re.fullmatch(
        r"formatbench convert cells \S+ -f f9", page.evaluate("navigator.clipboard.readText()")
    )


def test_without_javascript_figures_are_visible_and_controls_are_hidden(visit, small_html):
    page = visit(re.sub("<script>.*</script>", "", small_html, flags=re.DOTALL))
    assert page.locator("#trials figure").is_visible()
    assert not page.locator("#filters").is_visible()


def test_bars_and_trials_are_drawn_to_the_scale_of_their_axis(visit):
    trials = [900, 1000, 1100, 1000, 1000, 2000]
    page = visit(render_run_page(make_result(make_case("raw", trials))))

    def get_center_x(shape):
        box = shape.bounding_box()
        return box["x"] + box["width"] / 2

    chart = page.locator("#trials")
    zero, thousand = (
        get_center_x(chart.locator(".axis").get_by_text(tick, exact=True)) for tick in ("0", "1k")
    )
    dots = [1000 * (get_center_x(dot) - zero) / (thousand - zero) for dot in chart.locator("circle").all()]
    assert dots == pytest.approx(trials, abs=5)
    assert chart.locator("rect").bounding_box()["width"] == pytest.approx(thousand - zero, abs=1)


def test_the_policy_forbids_a_request(visit, small_html, tmp_path):
    page = visit(small_html)
    (tmp_path / "beside.svg").write_text('<svg xmlns="http://www.w3.org/2000/svg" width="1" height="1"/>')
    blocked = page.evaluate(
        """() => new Promise(done => {
            document.addEventListener('securitypolicyviolation', event => done(event.effectiveDirective));
            Object.assign(new Image(), {onload: () => done('loaded'), src: 'beside.svg'});
        })"""
    )
    assert blocked == "img-src"
    # This also proves that the `visit` fixture records console errors.
    assert "Content Security Policy" in visit.errors.pop()
    del visit.requests[1:]


@pytest.mark.parametrize("runs", [1, 2])
def test_names_are_escaped(visit, runs):
    def open_page(labels):
        result = make_full_result(labels, datasets=labels, workers=(1,), workloads=COLD_AND_WARM[:1])
        result.command, result.versions = " ".join(labels), dict.fromkeys(labels, labels[0])
        result.machine = replace(result.machine, processor=labels[0], filesystem=labels[2])
        result.reads[0].status, result.reads[0].reason = "failed", f"`{labels[2]}` {labels[3]}"
        sides = [LabeledRun(letter, name, result) for letter, name in zip("AB", labels[2:], strict=True)]
        return visit(render_run_page(result) if runs == 1 else render_side_by_side_page(sides))

    list_elements_script = """() => [...new Set([...document.querySelectorAll('*')].flatMap(
        e => [e.tagName, ...e.getAttributeNames().map(name => `${e.tagName} ${name}`)]))].sort()"""
    expected_elements = open_page([f"{name * 30}:x" for name in "abcd"]).evaluate(list_elements_script)
    page = open_page(UNSAFE_STRINGS)
    assert page.evaluate(list_elements_script) == expected_elements
    assert page.evaluate("[window.ran ?? 0, document.scripts.length]") == [0, 1]
    expected_names = set(map(to_printable, UNSAFE_STRINGS))
    assert expected_names <= set(page.locator("#dataset option").all_text_contents())
    assert expected_names <= set(page.locator("tbody th").all_text_contents())
    assert expected_names <= set(page.locator("#trials :is(.bar > span, .format)").all_text_contents())
    assert UNSAFE_STRINGS[0] in page.title()
    if runs == 1:
        titles = page.locator(".point title").all_text_contents()
        assert expected_names == {title.rpartition(": ")[0] for title in titles}
    page.get_by_label("Dataset").select_option(label=UNSAFE_STRINGS[2])
    assert [
        title.startswith(UNSAFE_STRINGS[2]) for title in get_visible_texts(page, "#trials figcaption")
    ] == [True]


@pytest.mark.parametrize("runs", [1, 2])
def test_twenty_formats_are_legible_on_a_phone_and_a_laptop(visit, runs):
    results = [
        make_full_result(TWENTY_FORMATS, workloads=COLD_AND_WARM, workers=(1, 2)[runs - 1 :], seed=n)
        for n in range(runs)
    ]
    sides = [LabeledRun(letter, "run.json", result) for letter, result in zip("AB", results, strict=False)]
    page = visit(render_run_page(results[0]) if runs == 1 else render_side_by_side_page(sides), PHONE)
    page.evaluate(EXPAND_ALL)
    assert page.locator(".scroll").evaluate_all(
        "all => all.some(table => table.scrollWidth > table.clientWidth)"
    )
    for width in (PHONE, LAPTOP):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        for figure in page.evaluate(CHART_TEXTS):
            box, texts = figure["box"], figure["texts"]
            assert len(texts) >= 20
            assert min(text["pixels"] for text in texts) >= 12
            assert [t["words"] for t in texts if t["left"] < box["left"] or t["right"] > box["right"]] == []
            assert [
                (a["words"], b["words"]) for k, a in enumerate(texts) for b in texts[:k] if has_overlap(a, b)
            ] == []


def has_overlap(a, b):
    overlap_width, overlap_height = (
        min(a[hi], b[hi]) - max(a[lo], b[lo]) for lo, hi in (("left", "right"), ("top", "bottom"))
    )
    return overlap_width > 1 and overlap_height > 1
