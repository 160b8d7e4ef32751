"""What the conformance suite omits: options, corruption, size breakdowns and the documented examples."""

import builtins
import multiprocessing
import os
import re
import sys
from pathlib import Path

import numpy as np
import pytest
from msgspec.structs import replace

import formatbench
import samples
from formatbench.core.columns import Nested, Ragged
from formatbench.errors import DamagedError, InputError, UnsupportedError
from formatbench.formats.common.packed import PackedCodec
from formatbench.formats.library import Library
from formatbench.formats.lmdb import Lmdb
from formatbench.formats.registry import (
    CLASSIC_FORMATS,
    list_format_names,
    parse_format,
)
from formatbench.storage.spans import to_byte_strings
from formatbench.stores.size_breakdown import compute_size_breakdown
from formatbench.testing.datasets import make_dataset
from runs import run_benchmark
from samples import assert_batches_equal, infer_schema, make_batch, split_batch
from source_files import require_format

PAGES = Path(__file__).parents[2] / "formats"
LIBRARY_FORMATS = [name for name in list_format_names() if name not in CLASSIC_FORMATS]
VARIANTS = [
    *(f"{name}:preset=stock" for name in ("webdataset", "lmdb", "parquet", "lance", "zarr", "arrayrecord")),
    "npy:stock_reader",
    "arrayrecord:stock_reader",
    "mds:shard=4",
    "litdata:shard=4",
    "webdataset:shard=4,stock_reader",
    "webdataset:annotations=json,shard=100",
    "parquet:row_group=4,compression=zstd,checksum=true",
    "arrow:batch=4",
    "arrow:batch=4,stock_reader",
    "lance:compression=zstd",
    "zarr:chunk=2,shard=3,checksum=true",
    "zarr:chunk=4,shard=2,compression=zstd,stock_reader",
    "arrayrecord:group=4,compression=snappy",
]


def write_store(directory, text, batch, schema):
    require_format(text)
    return samples.write_test_store(directory, text, schema, split_batch(batch, 5))


def read_all(store):
    with store.open() as reader:
        return list(reader.scan(reader.parts, 4))


def find_largest_file(store):
    files = [store.location.path / name for name in store.location.list() if not name.endswith(".json")]
    return max(files, key=lambda path: path.stat().st_size)


@pytest.mark.parametrize("text", VARIANTS)
@pytest.mark.parametrize("kind", ["pixels", "encoded", "clip-tensor"])
def test_options_keep_every_sample(tmp_path, text, kind):
    batch, schema = make_batch(kind)
    store = write_store(tmp_path / "store", text, batch, schema)
    assert_batches_equal(read_all(store), batch)
    if store.format.abilities.random_access:
        indices = np.array([20, 3, 3, 0, 7, 4])
        with store.open() as reader:
            assert_batches_equal(reader.take(indices), batch.take(indices))
            assert_batches_equal(
                list(reader.scan([range(5, 8), range(17, 19)], 2)), batch.take(np.r_[5:8, 17:19])
            )
    breakdown = compute_size_breakdown(store)
    assert (breakdown.before_compression or breakdown.parts)["image"] == schema["image"].total * schema[
        "image"
    ].value_bytes


@pytest.mark.parametrize("text", [*LIBRARY_FORMATS, "webdataset:preset=stock", "arrow:batch=1"])
def test_round_trips_empty_images_and_special_values(tmp_path, text):
    batch, _ = make_batch("clips", 4)
    batch["boxes"].values[0] = [np.nan, -0.0, np.inf, 1e-40]
    batch = batch.replace(
        image=Nested.from_bytes([[b"", b"a"], [], [b""], [b"bc"]]), name=Ragged.from_bytes([b"\xff\xfe"] * 4)
    )
    store = write_store(tmp_path / "store", text, batch, infer_schema(batch, "encoded"))
    assert_batches_equal(read_all(store), batch)
    if store.format.abilities.random_access:
        with store.open() as reader:
            for indices in map(np.array, ([1], [2], [3, 2, 1, 0])):
                assert_batches_equal(reader.take(indices), batch.take(indices))


@pytest.mark.parametrize("name", LIBRARY_FORMATS)
def test_the_page_reads_a_store_without_formatbench(tmp_path, monkeypatch, name):
    batch, schema = make_batch("encoded")
    write_store(tmp_path / "store", name, batch, schema)
    monkeypatch.chdir(tmp_path)

    def import_except_formatbench(module, *args):
        assert not module.startswith("formatbench")
        return builtins.__import__(module, *args)

    namespace = {"__builtins__": vars(builtins) | {"__import__": import_except_formatbench}}
    exec(re.search(r"```python\n(.*?)```", (PAGES / f"{name}.md").read_text(), re.DOTALL)[1], namespace)
    assert bytes(namespace["image"]) == batch["image"][7].tobytes()
    assert np.array_equal(np.reshape(namespace["boxes"], (3, 4)), batch["boxes"][7])


@pytest.mark.parametrize("text", [*LIBRARY_FORMATS, "webdataset:index=false", "npy:stock_reader"])
@pytest.mark.parametrize("corruption", ["cut", "remove"])
def test_truncated_or_missing_file_raises_damaged_error(tmp_path, text, corruption):
    store = write_store(tmp_path / "store", text, *make_batch("pixels"))
    path = find_largest_file(store)
    os.truncate(
        path, min(path.stat().st_size // 2, 1024 if "webdataset" in text else 1 << 20)
    ) if corruption == "cut" else path.unlink()
    with pytest.raises(DamagedError, match=re.escape(str(tmp_path))):
        read_all(store)


@pytest.mark.parametrize("text", ["arrayrecord", "parquet:checksum=true", "zarr:checksum=true"])
def test_checksum_detects_a_flipped_byte(tmp_path, text):
    batch, schema = make_batch("pixels")
    store = write_store(tmp_path / "store", text, batch, schema)
    data = bytearray(find_largest_file(store).read_bytes())
    data[data.index(batch["image"][9].tobytes()) + 5] ^= 1
    find_largest_file(store).write_bytes(data)
    assert store.format.abilities.checksums
    with pytest.raises(DamagedError):
        read_all(store)
    with pytest.raises(DamagedError), store.open() as reader:
        reader.take(np.array([9]))


@pytest.mark.parametrize("text", ["parquet", "zarr", "arrayrecord", "lance"])
@pytest.mark.parametrize("form", ["encoded", "pixels"])
def test_compression_shrinks_compressible_images(tmp_path, text, form):
    batch, _ = make_batch("grey", 4)
    if form == "encoded":
        batch = batch.replace(image=Ragged.from_bytes([bytes([row, 9]) * 100_000 for row in range(4)]))
    else:
        images = np.repeat(np.arange(40, dtype=np.uint8), 20_000).reshape(4, 400, 500, 1)
        batch = batch.replace(image=images, size=np.full_like(batch["size"], images.shape[1:]))
    uncompressed, compressed = (
        compute_size_breakdown(
            write_store(tmp_path / name, f"{text}:compression={name}", batch, infer_schema(batch, form))
        )
        for name in ("none", "zstd")
    )
    assert uncompressed.parts["image"] == compressed.before_compression["image"] == 800_000
    assert compressed.size_bytes < uncompressed.size_bytes / 3


@pytest.mark.parametrize(
    ("text", "probe", "expected"),
    [
        ("webdataset", lambda directory: len(list(directory.glob("*.tar"))), 7),
        ("webdataset:shard=10", lambda directory: len(list(directory.glob("*.tar"))), 3),
        ("webdataset:index=false", lambda directory: list(directory.glob("index*")), []),
        (
            "webdataset:annotations=json",
            lambda directory: b'"id":0' in (directory / "shard-000000.tar").read_bytes(),
            True,
        ),
        ("zarr:chunk=2,shard=3", lambda directory: len(list(directory.glob("data.zarr/image/c.*"))), 4),
        ("zarr:chunk=2,shard=0", lambda directory: len(list(directory.glob("data.zarr/image/c.*"))), 11),
        (
            "parquet:row_group=4",
            lambda directory: (
                sys.modules["pyarrow.parquet"].read_metadata(directory / "data.parquet").num_row_groups
            ),
            6,
        ),
        (
            "arrow:batch=8",
            lambda directory: (
                sys.modules["pyarrow.ipc"].open_file(directory / "data.arrow").num_record_batches
            ),
            3,
        ),
        (
            "arrayrecord:group=4",
            lambda directory: b"group_size:4" in (directory / "data.array_record").read_bytes(),
            True,
        ),
    ],
)
def test_option_changes_the_file_layout(tmp_path, text, probe, expected):
    write_store(tmp_path / "store", text, *make_batch("pixels"))
    assert probe(tmp_path / "store") == expected


def test_size_breakdown_of_tar_shards(tmp_path):
    tuned, unindexed, stock = (
        compute_size_breakdown(
            write_store(tmp_path / str(index), f"webdataset:{options}", *make_batch("pixels"))
        ).parts
        for index, options in enumerate(["index=true", "index=false", "preset=stock,index=true"])
    )
    assert (tuned["framing"], tuned["index"], stock["framing"]) == (42 * 512, 42 * 16 + 22 * 8, 42 * 1536)
    assert tuned["encoding"] == 21 * (128 + 12)
    assert unindexed | {"index": 0, "container": 0} == tuned | {"index": 0, "container": 0}


@pytest.mark.parametrize(
    ("option", "flags"), [("auto", [True, False]), ("on", [True, True]), ("off", [False, False])]
)
def test_lmdb_applies_the_readahead_option(tmp_path, option, flags):
    with write_store(tmp_path / "store", f"lmdb:readahead={option}", *make_batch("pixels")).open() as reader:
        assert [
            reader.get_environment(scattered).flags()["readahead"] for scattered in (False, True)
        ] == flags


def test_lmdb_grows_its_map(tmp_path, monkeypatch):
    monkeypatch.setattr(Lmdb, "estimate_bytes", lambda self, schema: 0)
    batch, _ = make_batch("encoded", 6)
    batch = batch.replace(image=Ragged.from_bytes([bytes([row]) * 700_000 for row in range(6)]))
    assert_batches_equal(
        read_all(write_store(tmp_path / "store", "lmdb", batch, infer_schema(batch, "encoded"))), batch
    )


def test_zarr_holds_a_shard_of_black_images(tmp_path):
    dataset = make_dataset("pixels", "one size", 9, "blank")
    assert_batches_equal(
        read_all(write_store(tmp_path / "store", "zarr:shard=2", dataset.all_samples, dataset.schema)),
        dataset.all_samples,
    )


@pytest.mark.parametrize(
    "change", [lambda r: r[:-1], lambda r: r + b"\0", lambda r: r[:9], lambda r: r[:28] + b"\xff" + r[29:]]
)
@pytest.mark.parametrize("valid_count", [1, 99])
def test_a_record_must_fit_its_header(change, valid_count):
    batch, schema = make_batch("clips", 2)
    codec = PackedCodec(schema.fields)
    first, second = codec.pack(batch)
    assert codec.compute_size_breakdown(2).size_bytes == len(first + second)
    with pytest.raises(DamagedError, match="here has a record"):
        codec.unpack(to_byte_strings([change(first), *[second] * valid_count]), "here")


@pytest.mark.parametrize(
    "text",
    [
        "parquet:row_group=0",
        "arrow:batch=-1",
        "arrayrecord:group=0",
        "zarr:chunk=0,shard=2",
        "zarr:chunk=-1",
    ],
)
def test_refuses_options_that_cannot_work(text):
    with pytest.raises(InputError, match=text.partition(":")[2].partition("=")[0]):
        parse_format(text)


def test_refuses_a_group_that_would_fill_memory(tmp_path):
    pytest.importorskip("pyarrow")
    _, schema = make_batch("pixels")
    huge = replace(schema, fields=tuple(replace(field, total=field.total << 20) for field in schema.fields))
    with pytest.raises(UnsupportedError, match="lower row_group="):
        parse_format("parquet:preset=stock")[1].resolve(huge)


@pytest.mark.parametrize("has_fileno", [True, False])
def test_parquet_turns_read_ahead_off_on_pyarrows_own_file(tmp_path, monkeypatch, has_fileno):
    pyarrow = pytest.importorskip("pyarrow")

    class FileWithoutFileno(pyarrow.OSFile):
        def fileno(self):
            raise AttributeError("'pyarrow.lib.OSFile' object has no attribute 'handle'")

    store, advised = write_store(tmp_path, "parquet", *make_batch("pixels")), []
    if not has_fileno:
        monkeypatch.setattr(pyarrow, "OSFile", FileWithoutFileno)
    monkeypatch.setattr(
        "formatbench.formats.parquet.set_access_pattern", lambda *advice: advised.append(advice)
    )
    with store.open() as reader:
        reader.take(np.array([3, 1]))
        ((descriptor, scattered),) = advised
        assert scattered
        assert os.path.samestat(os.fstat(descriptor), (store.location.path / "data.parquet").stat())


def test_a_missing_library_names_its_install_command():
    with pytest.raises(UnsupportedError, match=r"^nowhere is not installed; pip install the-package$"):
        Library("the-package", "nowhere").load()


@pytest.mark.parametrize("name", LIBRARY_FORMATS)
@pytest.mark.filterwarnings("ignore:.*fork")
def test_forked_worker_reads_or_raises_an_error_advising_spawn(tmp_path, name):
    batch, schema = make_batch("pixels")
    write_store(tmp_path / "store", name, batch, schema)
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)

    def read_in_child():
        try:
            sender.send(store[[3, 1]]["id"].tolist())
        except Exception as error:
            sender.send(str(error))

    with formatbench.open(tmp_path / "store") as store:
        store[0]
        (worker := context.Process(target=read_in_child, daemon=True)).start()
        result = receiver.recv() if receiver.poll(30) else "it hung"
        worker.kill()
        worker.join()
    assert "spawn" in result if name in ("lance", "zarr", "arrayrecord") else result == [3, 1]


def test_a_measuring_process_loads_lance_before_any_timer_and_never_pandas(tmp_path):
    pytest.importorskip("lance")
    (tmp_path / "watched.py").write_text(
        "import sys\n"
        "from formatbench.formats.lance import Lance\n"
        "class Watched(Lance):\n"
        "    def open(self, location, schema):\n"
        "        assert 'lance' in sys.modules\n"
        "        assert not {'pandas', 'scipy', 'matplotlib', 'torch'} & sys.modules.keys()\n"
        "        return super().open(location, schema)\n"
    )
    result = run_benchmark(tmp_path, formats=(f"{tmp_path}/watched.py:Watched",))
    assert {(read.status, read.reason) for read in result.reads} == {("ok", None)}


def test_lmdb_detects_more_samples_than_its_manifest_counts(tmp_path):
    store = write_store(tmp_path / "store", "lmdb", *make_batch("pixels"))
    with (
        store.format.open(store.location, make_batch("pixels", 20)[1]) as reader,
        pytest.raises(DamagedError, match="21 keys for the 20 samples"),
    ):
        reader.take(np.array([0]))
