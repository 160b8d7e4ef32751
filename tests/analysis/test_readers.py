import pytest

from formatbench.analysis.verdict.readers import uses_builtin_reader
from formatbench.benchmark.plan import FormatChoice, PlannedStore
from formatbench.formats.registry import parse_format
from formatbench.results.schema import StoreRecord
from formatbench.stores.manifest import Manifest
from samples import make_batch

SOURCE = Manifest(format="", options={}, dataset="", fingerprint="", schema=make_batch("encoded", 4)[1])


def plan_record(label):
    adapter, format = parse_format(label)
    record = StoreRecord(id="", dataset="", format=label, adapter=adapter)
    PlannedStore(FormatChoice(label, adapter, format), record).resolve_options(SOURCE)
    assert record.status == "ok", record.reason
    return record


@pytest.mark.parametrize(
    ("label", "expected"),
    [
        ("hdf5", True),
        ("hdf5:reader=bypass", True),
        ("npy", True),
        ("jpeg", False),
        ("parquet", False),
        ("arrow", True),
        ("arrow:preset=huggingface", False),
        ("zarr", True),
        ("zarr:checksum=true", False),
        ("webdataset", True),
        ("webdataset:index=false", False),
    ],
)
def test_a_planned_store_tells_whether_our_reader_reads_it(label, expected):
    assert uses_builtin_reader(plan_record(label), "sequential") == expected
