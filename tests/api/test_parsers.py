import pytest

from formatbench.api.parsers import parse_bytes, parse_process_counts, parse_seconds
from formatbench.cli.commands.report import build_goal
from formatbench.errors import InputError


@pytest.mark.parametrize(("text", "seconds"), [("10m", 600), ("1h30m", 5400), ("50 ms", 0.05), (".5S", 0.5)])
def test_times(text, seconds):
    assert parse_seconds("--budget", text, "10m") == pytest.approx(seconds)


@pytest.mark.parametrize("text", ["", "10", "0s", "-1s", "10x", "m", "1m5", "1e3s"])
def test_invalid_duration_is_rejected(text):
    with pytest.raises(InputError, match=r"--budget is .* like 10m"):
        parse_seconds("--budget", text, "10m")


def test_sizes():
    sizes = [parse_bytes("-s", text) for text in ("500MB", "1.5 gb", "2KiB", "3T", "7b")]
    assert sizes == [500e6, 1.5e9, 2048, 3e12, 7]
    for text in ("500", "0GB", "GB", "5 parsecs"):
        with pytest.raises(InputError, match="with its unit"):
            parse_bytes("-s", text)


def test_counts():
    assert parse_process_counts("--workers", ["4, 1", "2,4"]) == (1, 2, 4)
    for text in ("0", "1,", "two", "-1", "1.5", "5000", "²"):
        with pytest.raises(InputError, match="--workers cannot be"):
            parse_process_counts("--workers", [text])


@pytest.mark.parametrize("flags", [(0, None), (float("nan"), None), (float("inf"), None), (None, "sise")])
def test_invalid_goal_is_rejected(flags):
    with pytest.raises(InputError, match=r"--need|Did you mean"):
        build_goal(*flags, None)
