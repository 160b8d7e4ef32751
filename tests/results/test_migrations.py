import json

import pytest

from formatbench.analysis.verdict.readers import uses_builtin_reader
from formatbench.errors import InputError
from formatbench.images.spec import Loss
from formatbench.results.file import encode_result, load_result
from runs import make_case, make_result


def load_schema_1(directory, **store_keys):
    """Load a result as release 0.1.0 wrote it, whose one store also has `store_keys`."""
    cases = make_case("hdf5", [1]), make_case("plain-read:pixels", [1], driver="plain-read")
    content = json.loads(encode_result(make_result(*cases))) | {"schema": 1}
    (store,) = content["stores"]
    del store["losses"], store["stock_reader"]
    store.update(store_keys)
    for read in content["reads"]:
        del read["driver"]
    (directory / "result.json").write_text(json.dumps(content))
    return load_result(directory / "result.json")


def test_lossy_becomes_losses(tmp_path):
    assert load_schema_1(tmp_path, lossy=["resized"]).stores[0].losses == (Loss("earlier", "resized"),)


def test_saved_losses_are_kept(tmp_path):
    result = load_schema_1(tmp_path, lossy=["resized"], losses=[{"step": "resize", "description": "resized"}])
    assert result.stores[0].losses == (Loss("resize", "resized"),)


def test_drivers_and_stock_readers_are_filled_in(tmp_path):
    result = load_schema_1(tmp_path, adapter="hdf5")
    assert result.stores[0].stock_reader.name == "h5py"
    assert [read.driver for read in result.reads] == ["reader", "plain-read"]


def test_lossy_of_the_wrong_type_is_refused(tmp_path):
    with pytest.raises(InputError, match="not a valid result file"):
        load_schema_1(tmp_path, lossy=3)


@pytest.mark.parametrize(("reader", "is_builtin"), [("direct", True), ("numpy", False)])
def test_removed_options_are_dropped_and_the_reader_is_still_known(tmp_path, reader, is_builtin):
    options = {"form": "encoded", "preset": "tuned", "reader": reader}
    (store,) = load_schema_1(tmp_path, adapter="npy", options=options).stores
    assert store.options == {"form": "encoded"}
    assert uses_builtin_reader(store, "shuffled") == is_builtin
