"""Every built-in format passes the conformance suite, and each check catches what it is meant to."""

from pathlib import Path

import pytest

from formatbench.formats.registry import list_format_names
from formatbench.testing import FormatTests

SQLITE = Path(__file__).parents[1] / "formats" / "sqlite-plugin" / "formatbench_sqlite.py"
UNSOUND = f"{Path(__file__).with_name('unsound_formats.py')}:"


class TestBuiltIn(FormatTests):
    @pytest.fixture(autouse=True, params=list_format_names())
    def builtin_format(self, request):
        self.format = request.param


class TestExample(FormatTests):
    format = f"{SQLITE}:Sqlite:page_size=1024"


@pytest.mark.parametrize(
    ("fault", "check", "message"),
    [
        ("rounds", "round trips", "'boxes' of sample"),
        ("listed_fields", "extra fields", "weight"),
        ("listed_fields", "every role", "split"),
        ("needs_a_batch", "no samples", "raised"),
        ("squeezes", "one sample", "'size' came back as"),
        ("needs_boxes", "blank samples", "raised ValueError"),
        ("strips", "trailing NULs", "'name' of sample 0"),
        ("sorts", "repeated indices", "returned 1 samples; expected 3"),
        ("this_process", "workers", "another process could not read"),
        ("swallows", "failed write", "did not propagate it"),
        pytest.param(
            "leaks",
            "closing",
            "after close(), image.bin is still open",
            marks=pytest.mark.skipif(not Path("/proc/self").exists(), reason="open files are found in /proc"),
        ),
    ],
)
def test_a_check_catches_its_fault(fault, check, message):
    suite = FormatTests()
    suite.format = f"{UNSOUND}Unsound:fault={fault}"
    with pytest.raises(AssertionError) as caught:
        suite.test_conforms(check)
    assert message in str(caught.value)
