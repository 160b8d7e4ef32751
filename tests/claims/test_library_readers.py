import pytest

from formatbench.claims.experiments import H5PY, TF_DATA
from formatbench.formats.registry import build_format, get_options, parse_format


@pytest.mark.parametrize(("text", "expected_code_path"), [(H5PY, "h5py"), (TF_DATA, "tensorflow")])
def test_a_measuring_process_builds_the_librarys_reader(text, expected_code_path):
    name, format = parse_format(text)
    assert build_format(name, get_options(format)).code_path() == expected_code_path
