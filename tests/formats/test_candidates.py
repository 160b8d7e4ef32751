from dataclasses import replace

import pytest

from formatbench.formats.registry import list_format_names, load_format_class
from formatbench.testing.datasets import make_dataset
from source_files import require_format


@pytest.mark.parametrize("name", list_format_names())
def test_candidates_are_valid_and_distinct(name):
    require_format(name)
    format = load_format_class(name)()
    schema = make_dataset(format.abilities.forms[0], "one size", 8).schema
    default = replace(format, form=schema.form).resolve(schema)
    candidates = [
        replace(format, form=schema.form, **options).resolve(schema) for options in format.candidates(schema)
    ]
    assert len({default, *candidates}) == 1 + len(candidates)
    assert candidates or name not in ("parquet", "webdataset", "hdf5", "zarr")
