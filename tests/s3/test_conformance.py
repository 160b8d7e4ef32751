"""Every format's conformance suite through the server, with our counts beside the relay's."""

import pytest

from fake_remote import count_traffic
from formatbench.formats.registry import list_format_names
from formatbench.testing import check_format
from formatbench.testing.checks import CHECKS
from saved_runs import run_in_process


@pytest.mark.parametrize("format", list_format_names())
def test_conforms(format, url, keys_under):
    outcomes = check_format(format, url)
    assert [outcome for outcome in outcomes if outcome.status == "failed"] == []
    if all(outcome.status == "skipped" for outcome in outcomes):
        pytest.skip(outcomes[0].detail)
    assert sum(outcome.status == "passed" for outcome in outcomes) >= len(CHECKS) - 1
    assert keys_under(url) == []


@pytest.mark.parametrize("format", list_format_names())
def test_reading_is_counted_as_the_relay_counts_it(format, url, relay, tmp_path):
    from formatbench import open as open_store

    process = run_in_process("convert", "thumbs", url, "--samples", 60, "-f", format, cwd=tmp_path)
    if "pip install" in process.stderr:
        pytest.skip(process.stderr)
    assert process.returncode == 0, process.stderr
    counts = []
    for shuffle in (False, True, False, True):
        relay.get_counts(reset=True)
        with count_traffic() as traffic_counts, open_store(url) as samples:
            assert sum(map(len, samples.batches(16, shuffle=shuffle))) == 60
        relay_counts = relay.get_counts()
        assert traffic_counts == [relay_counts["requests"], relay_counts["bytes"], 0]
        counts.append(traffic_counts)
    assert counts[:2] == counts[2:]
