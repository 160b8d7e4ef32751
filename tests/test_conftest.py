"""Opt-in tests are left out in so many words, and `--everything` never skips for want of a program."""

import os
from pathlib import Path
from unittest import mock

import pytest

TESTS = """
import pytest
from skips import NotApplicable

def test_plain(): pass

def test_not_applicable(): raise NotApplicable("pip install is not a remedy")

def test_skip_in_any_words(): pytest.skip("whatever")

@pytest.mark.skipif(True, reason="another platform")
def test_platform(): pass

@pytest.mark.public_data
def test_public_data(): pass

@pytest.mark.needs("json")
def test_present(): pass

@pytest.mark.needs("no_such_thing")
def test_absent(): pass
"""


@pytest.fixture
def suite(pytester):
    pytester.makeconftest(Path(__file__).with_name("conftest.py").read_text())
    pytester.makeini("[pytest]\nmarkers =\n needs\n public_data")
    files = {
        "s3/test_server": "import pytest\ndef test_it(): pytest.skip('needs `weed` on PATH')",
        "cluster/test_hosts": "import pytest\npytest.importorskip('no_such_thing')",
        "browser/test_page": "def test_it(): pass",
    }
    pytester.makepyfile(test_some=TESTS, **files)
    with (
        mock.patch.dict(os.environ, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1"),
        mock.patch("compileall.compile_dir"),
        mock.patch("skips.PUBLIC_DATA_DIRECTORY", pytester.path / "absent"),
    ):
        yield pytester


def test_opt_in_tests_are_left_out_and_it_says_so(suite):
    completed = suite.runpytest()
    completed.assert_outcomes(passed=1, skipped=4, deselected=2)
    assert "make test ARGS=--everything" in completed.stdout.str()


def test_naming_a_directory_runs_it(suite):
    suite.runpytest("browser").assert_outcomes(passed=1)


@pytest.mark.parametrize(("flags", "skipped_count"), [((), 2), (("--without-public-data",), 3)])
def test_with_everything_only_a_declared_skip_passes(suite, flags, skipped_count):
    completed = suite.runpytest("--everything", "--continue-on-collection-errors", *flags)
    completed.assert_outcomes(passed=3, skipped=skipped_count, failed=2, errors=5 - skipped_count)
    assert "cannot skip this: no_such_thing is not installed" in completed.stdout.str()
