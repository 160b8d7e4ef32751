"""Every built-in format, with every option, returns exactly the data that was written."""

import numpy as np
import pytest

from formatbench.core.columns import Ragged
from formatbench.errors import DamagedError
from formatbench.stores.buffer_ownership import is_file_mapped
from samples import (
    KINDS,
    assert_batches_equal,
    infer_schema,
    make_batch,
    parse_test_format,
    split_batch,
    write_test_store,
)

FORMATS = [
    "raw",
    "raw:reader=pread",
    "float32",
    "float32:byte_order=big",
    "float32:reader=mmap",
    "hdf5",
    "hdf5:chunk=4",
    "hdf5:chunk=1000",
    "hdf5:compression=gzip",
    "hdf5:compression=lzf,chunk=3",
    "hdf5:layout=vlen",
    "hdf5:layout=vlen,chunk=2,stock_reader",
    "hdf5:stock_reader",
    "hdf5:reader=bypass",
    "jpeg",
    "jpeg:annotations=json",
]
CASES = [
    (text, kind)
    for text in FORMATS
    for kind in KINDS
    if make_batch(kind, 1)[1].form in parse_test_format(text)[1].abilities.forms
    and not (text.startswith("float32") and kind == "clip-tensor")
]
REPRESENTATIVE_CASES = [
    ("raw", "encoded"),
    ("float32", "tensor"),
    ("hdf5", "pixels"),
    ("jpeg", "encoded"),
    ("jpeg:annotations=json", "encoded"),
]


@pytest.mark.parametrize(("text", "kind"), CASES)
@pytest.mark.parametrize("count", [1, 21])
def test_reads_sequentially_and_by_index(tmp_path, text, kind, count):
    batch, schema = make_batch(kind, count)
    indices = np.array([20, 3, 3, 0, 7, 4]) % count
    with write_test_store(tmp_path / "store", text, schema, split_batch(batch, 5)).open() as reader:
        scanned, taken = list(reader.scan(reader.parts, 4)), reader.take(indices)
        rescanned = list(reader.scan(reader.parts, 100))
    assert_batches_equal(scanned, batch)
    assert_batches_equal(taken, batch.take(indices))
    assert_batches_equal(rescanned, batch)
    assert not any(map(is_file_mapped, [*scanned[0].columns.values(), *taken.columns.values()]))


@pytest.mark.parametrize(("text", "kind"), CASES)
def test_holds_no_samples(tmp_path, text, kind):
    _, schema = make_batch(kind, 0)
    assert list(write_test_store(tmp_path / "store", text, schema, []).iter_batches()) == []


@pytest.mark.parametrize(("text", "kind"), REPRESENTATIVE_CASES)
def test_holds_a_dataset_without_boxes(tmp_path, text, kind):
    batch, schema = make_batch(kind)
    batch = batch.replace(
        boxes=Ragged.from_rows([[]] * 21, np.float32, (4,)), classes=Ragged.from_rows([[]] * 21, np.int64)
    )
    assert_batches_equal(
        list(
            write_test_store(
                tmp_path / "store", text, infer_schema(batch, schema.form), [batch]
            ).iter_batches()
        ),
        batch,
    )


@pytest.mark.parametrize(("text", "kind"), REPRESENTATIVE_CASES)
def test_round_trips_extra_fields_and_special_values(tmp_path, text, kind):
    batch, schema = make_batch(kind)
    batch["boxes"].values[0] = [np.nan, -0.0, np.inf, 1e-40]
    batch = batch.replace(
        name=Ragged.from_bytes([b"not utf-8 \xff\xfe"] * 21),
        pairs=Ragged.from_rows(np.arange(21 * 6).reshape(21, 3, 2), np.int32, (2,)),
        weight=np.linspace(0, 1, 21, dtype=np.float32),
        points=Ragged.from_rows([np.ones((row % 3, 2)) for row in range(21)], np.int16, (2,)),
    )
    assert_batches_equal(
        list(
            write_test_store(
                tmp_path / "store", text, infer_schema(batch, schema.form), [batch]
            ).iter_batches()
        ),
        batch,
    )


@pytest.mark.parametrize(("text", "kind"), REPRESENTATIVE_CASES)
@pytest.mark.parametrize("corruption", ["cut", "remove"])
def test_error_names_any_truncated_or_missing_file(tmp_path, text, kind, corruption):
    batch, schema = make_batch(kind, 3)
    store = write_test_store(tmp_path / "store", text, schema, [batch])
    for name in set(store.location.list()) - {"manifest.json", "layout.json"}:
        path = store.location.path / name
        original = path.read_bytes()
        path.write_bytes(original[: len(original) // 2]) if corruption == "cut" else path.unlink()
        with pytest.raises(DamagedError, match=name):
            list(store.iter_batches())
        path.write_bytes(original)


@pytest.mark.parametrize(("text", "kind"), REPRESENTATIVE_CASES)
def test_writes_the_same_bytes_every_time(tmp_path, text, kind):
    batch, schema = make_batch(kind)
    first, second = (
        write_test_store(tmp_path / name, text, schema, split_batch(batch, 5)).location for name in "ab"
    )
    assert first.list() == second.list()
    assert all((first.path / name).read_bytes() == (second.path / name).read_bytes() for name in first.list())
