import pytest
from msgspec.structs import replace

from formatbench.reports.wording.notes import list_record_notes
from runs import make_case


def render_notes(cache="warm", **trial):
    case = make_case("raw", [1000] * 6, cache=cache, access="shuffled")
    case.trials = [replace(old, **{"cpu_seconds": 1.0} | trial) for old in case.trials]
    return " ".join(list_record_notes(case))


@pytest.mark.parametrize(
    ("within_threshold", "beyond_threshold", "expected_text"),
    [
        ({"cpu_seconds": 0.85}, {"cpu_seconds": 0.5}, "other work shared the core"),
        ({"cache": "cold", "cpu_seconds": 0.5}, {"cache": "cold", "cpu_seconds": 1.5}, "More than one core"),
        ({"disk_bytes": 4096}, {"disk_bytes": 100_000}, "read from the device"),
        ({"start_skew_seconds": 0.05}, {"start_skew_seconds": 0.2}, "a tenth of a pass apart"),
        ({"cache": "cold", "cached_share": 0.25}, {"cache": "cold", "cached_share": 0.26}, "cold start"),
    ],
)
def test_a_caution_appears_only_past_its_threshold(within_threshold, beyond_threshold, expected_text):
    assert render_notes(**within_threshold) == ""
    assert expected_text in render_notes(**beyond_threshold)


def test_cpu_is_judged_for_each_worker():
    def render_worker_notes(cpu_seconds, crowded=False):
        case = make_case("raw", [1000] * 6, workers=4)
        case.trials = [replace(old, cpu_seconds=cpu_seconds) for old in case.trials]
        return " ".join(list_record_notes(case, crowded))

    assert render_worker_notes(3.9) == render_worker_notes(2, crowded=True) == ""
    assert "off the CPU" in render_worker_notes(2)
    assert "More than one core" in render_worker_notes(6)
