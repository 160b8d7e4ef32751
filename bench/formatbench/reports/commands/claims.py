"""The claims as tables, JSON and a report directory."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import msgspec

from formatbench.analysis.statistics.estimates import MIN_ROUNDS
from formatbench.claims.finding import Finding, Measurement
from formatbench.reports.render.markdown import render_markdown_sections
from formatbench.reports.tables.layout import Row, Section, Table
from formatbench.reports.wording import text
from formatbench.reports.wording.notes import list_record_notes
from formatbench.reports.wording.text import group_notes
from formatbench.results.schema import Result
from formatbench.storage.sync import write_atomically

# These keys appear only in the ratio's cell or in the JSON.
_HIDDEN_KEYS = ("low", "high", "rounds")
_HEADERS = {"rate": "samples/s", "base_rate": "against", "times_csv": "× CSV", "times_bytes": "× bytes"}
_VERDICT_LEGEND = (
    "A claim holds if every case supports it, fails if none does, and depends if there are cases on both "
    "sides. Otherwise it is inconclusive: an interval spans its threshold."
)


def format_claims_json(findings: Sequence[Finding]) -> str:
    entries = [msgspec.structs.asdict(f) | {"notes": [*map(str, collect_claim_notes(f))]} for f in findings]
    for entry in entries:
        del entry["records"]
    return msgspec.json.format(msgspec.json.encode(entries), indent=1).decode() + "\n"


def collect_claim_notes(finding: Finding) -> list[str]:
    named_notes = ((name, note) for name, record in finding.records for note in list_record_notes(record))
    return [*finding.notes, *group_notes(named_notes)]


def build_claims_sections(findings: Sequence[Finding], results: Mapping[str, Result]) -> list[Section]:
    return [*map(_build_section, findings), _build_overview(findings, results)]


def write_claims_report(
    findings: Sequence[Finding], results: Mapping[str, Result], command: str, directory: Path
) -> Path:
    """Write the report and return the path of its Markdown file. Other files in `directory` are kept."""
    from formatbench.reports.png.claims import draw_claim
    from formatbench.reports.png.style import encode_png, use_figure_style

    directory.mkdir(parents=True, exist_ok=True)
    blocks = ["# Claims about TFRecord and its alternatives, tested", f"    {text.to_printable(command)}"]
    blocks += render_markdown_sections([_build_overview(findings, results)])
    for finding in findings:
        heading, notes, *tables = render_markdown_sections([_build_section(finding)])
        blocks += [heading, notes]
        with use_figure_style():
            if figure := draw_claim(finding):
                write_atomically(directory / (name := f"claim-{finding.id}.png"), encode_png(figure))
                blocks.append(f"![The measurements of claim {finding.id}]({name})")
        blocks += tables
    write_atomically(directory / "claims.json", format_claims_json(findings).encode())
    write_atomically(directory / "report.md", ("\n\n".join(blocks) + "\n").encode())
    return directory / "report.md"


def _build_overview(findings: Sequence[Finding], results: Mapping[str, Result]) -> Section:
    rows = [Row([str(finding.id), finding.verdict, finding.claim]) for finding in findings]
    notes = [_VERDICT_LEGEND, *_describe_conditions(results)]
    table = Table("Each claim", ["id", "verdict", "claim"], "rll", [rows], notes)
    return Section("Verdicts", [], [table])


def _describe_conditions(results: Mapping[str, Result]) -> Iterator[str]:
    if not results:
        return
    first_result = next(iter(results.values()))
    machine, round_count = first_result.machine, first_result.settings.rounds
    yield (
        f"Timed on one core of {machine.processor} ({text.pluralize(machine.cores, 'core')}, "
        f"{text.format_size(machine.memory_bytes)} of memory, {machine.filesystem}) in "
        f"{text.pluralize(round_count, 'round')}, on {first_result.started[:10]}. Ratios are paired by round."
    )
    if round_count < MIN_ROUNDS:
        yield f"Fewer than {MIN_ROUNDS} rounds give a range, not a 95% interval, and are inconclusive."
    if machine.cache_eviction_error:
        cache = "an unknown" if machine.hidden_cache else "a warm"
        yield f"Every figure is from {cache} cache, because {machine.cache_eviction_error}."
    else:
        yield "Cold means not in the page cache. Directory metadata and a host's cache are not evicted."
    yield ", ".join(f"{name} {version}" for name, version in first_result.versions.items()) + "."


def _build_section(finding: Finding) -> Section:
    notes = [f"Verdict: {finding.verdict}. {finding.summary}"]
    notes += [f"Crossover: {finding.crossover}"] if finding.crossover else []
    notes += [f"Test: {finding.rule}", *collect_claim_notes(finding)]
    tables = [_build_table(title, cases) for title, cases in finding.measured.items() if cases]
    return Section(f"{finding.id}. {finding.claim}", notes, tables)


def _build_table(title: str, cases: Sequence[Measurement]) -> Table:
    visible_keys = dict.fromkeys(key for case in cases for key in case if key not in _HIDDEN_KEYS)
    keys = sorted(visible_keys, key=lambda key: key == "holds")
    headers = ["formula" if k.endswith("predicted") else _HEADERS.get(k, k.replace("_", " ")) for k in keys]
    text_columns = [k == "holds" or any(isinstance(c.get(k), str | bool) for c in cases) for k in keys]
    rows = [Row([_format_cell(case, key) for key in keys]) for case in cases]
    return Table(title, headers, "".join("l" if is_text else "r" for is_text in text_columns), [rows])


def _format_cell(case: Measurement, key: str) -> str:
    if key not in case:
        return ""
    value = case[key]
    if value is None or isinstance(value, bool):
        return {True: "yes", False: "no", None: "unsettled"}[value]
    # One round has no range, and a zero-width range would imply certainty.
    if key == "ratio" and "low" in case and len(case["rounds"][0]) > 1:
        return "{} ({}–{})".format(*map(text.format_number, (value, case["low"], case["high"])))
    if key in ("rate", "base_rate"):
        return text.format_count(value)
    if isinstance(value, float):
        return f"{value:,.0f}" if value.is_integer() else text.format_number(value)
    return f"{value:,}" if isinstance(value, int) else str(value)
