import importlib.util
import itertools
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from formatbench import tfrecord
from formatbench.core.batch import Batch
from formatbench.core.columns import Nested, Ragged, get_column_arrays, lengths_to_offsets
from formatbench.core.compiled import DISABLING_VARIABLE
from formatbench.errors import DamagedError, InputError, UnsupportedError
from formatbench.formats.registry import parse_format
from formatbench.formats.tfrecord import TFRecord
from formatbench.storage.local.location import LocalLocation
from formatbench.tfrecord import FixedLenFeature, VarLenFeature, compiled
from samples import KINDS, assert_batches_equal, infer_schema, make_batch, split_batch

FIRST_SHARD = "data-00000-of-00001.tfrecord"


class Store:
    def __init__(self, directory, options="", kind="pixels", count=21, data=None):
        self.batch, self.schema = data or make_batch(kind, count)
        self.format = parse_format(f"tfrecord:{options}")[1].resolve(self.schema)
        self.location = LocalLocation(directory)
        self.format.write(self.location, self.schema, split_batch(self.batch, 5))

    def open(self):
        return self.format.open(self.location, self.schema)

    def scan(self, batch_size=4):
        with self.open() as reader:
            return list(reader.scan(reader.parts, batch_size))

    def take(self, indices):
        with self.open() as reader:
            return reader.take(np.array(indices))

    def read_files(self):
        return {name: (self.location.path / name).read_bytes() for name in self.location.list()}

    def assert_round_trip(self):
        batches, count = self.scan(), len(self.batch)
        assert list(map(len, batches)) == list(map(len, split_batch(self.batch, 4)))
        assert self.format.estimate_bytes(self.schema) >= sum(map(len, self.read_files().values()))
        if count:
            assert_batches_equal(batches, self.batch)
        if count and self.format.abilities.random_access:
            indices = np.random.default_rng(0).integers(0, count, 30)
            assert_batches_equal(self.take(indices), self.batch.take(indices))


def flip_bit(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("count", [0, 1, 21])
@pytest.mark.parametrize("kind", KINDS)
def test_every_encoding_round_trips_with_every_builtin_reader(tmp_path, kind, count):
    data = make_batch(kind, count)
    for boxes, pixels in itertools.product(["list", "padded", "bytes"], ["bytes", "int64", "float"]):
        if data[1].form in TFRecord(pixels=pixels).abilities.forms:
            for reader in ("ours", "protobuf"):
                options = f"boxes={boxes},pixels={pixels},reader={reader},shards=2"
                Store(tmp_path / options, options, data=data).assert_round_trip()


@pytest.mark.parametrize("count", [0, 1, 21])
@pytest.mark.parametrize(
    "options", ["", "shards=50", "index=off", "compression=gzip", "compression=zlib,shards=2"]
)
def test_every_container_round_trips(tmp_path, options, count):
    Store(tmp_path, options, "encoded", count).assert_round_trip()


def test_written_records_never_need_the_protobuf_fallback(tmp_path, monkeypatch):
    if compiled.native is None:
        pytest.skip("the C module is not built")
    monkeypatch.setattr("formatbench.tfrecord.lists.collect_column", None)
    for kind in KINDS:
        Store(tmp_path / kind, kind=kind).assert_round_trip()
    with pytest.raises(TypeError):
        Store(tmp_path / "slow", "reader=protobuf").scan()


@pytest.mark.parametrize("options", ["", "compression=gzip", "keys=object-detection"])
def test_bytes_depend_on_neither_batching_nor_path(tmp_path, monkeypatch, options):
    first = Store(tmp_path / "a", options, "encoded")
    monkeypatch.setattr(compiled, "native", None)
    second = Store(tmp_path / "b", options, "encoded")
    second.format.write(second.location, second.schema, [second.batch])
    assert first.read_files() == second.read_files()


@pytest.mark.parametrize(
    ("options", "kind", "key", "feature"),
    [
        ("", "pixels", "image_raw", FixedLenFeature([], "bytes")),
        ("", "pixels", "bboxes", VarLenFeature("float32")),
        ("", "clips", "frames", VarLenFeature("bytes")),
        ("", "clips", "numframes", FixedLenFeature([], "int64")),
        ("boxes=padded", "pixels", "bboxes", FixedLenFeature([12], "float32")),
        ("boxes=bytes", "pixels", "bboxes", FixedLenFeature([], "bytes")),
        ("pixels=int64", "pixels", "image_raw", FixedLenFeature([576], "int64")),
        ("pixels=float", "varying", "image_raw", VarLenFeature("float32")),
    ],
)
def test_options_change_the_records(tmp_path, options, kind, key, feature):
    Store(tmp_path, options, kind)
    assert tfrecord.infer_spec(tmp_path / FIRST_SHARD)[key] == feature


def test_tutorial_keys_hold_the_expected_values(tmp_path):
    batch = Store(tmp_path).batch
    [actual] = tfrecord.read_batches(tmp_path / FIRST_SHARD, tfrecord.infer_spec(tmp_path / FIRST_SHARD))
    assert " ".join(actual) == "bboxes depth height id image_raw label labels name objects_number width"
    assert [actual[key][0] for key in ("height", "width", "depth")] == [12, 16, 3]
    assert actual["objects_number"].tolist() == batch["boxes"].lengths.tolist()
    assert actual["bboxes"].values.tobytes() == batch["boxes"].values.tobytes()
    assert actual["image_raw"][3] == batch["image"][3].tobytes()


def test_files_and_indexes(tmp_path):
    files = Store(tmp_path / "a", "shards=2").read_files()
    assert list(files) == [
        f"data-0000{n}-of-00002.{suffix}" for n in "01" for suffix in ("index", "tfrecord")
    ]
    sizes = [len(record) + 16 for record in tfrecord.read_records(tmp_path / "a" / list(files)[3])]
    assert len(sizes) == 11
    assert files["data-00001-of-00002.index"] == lengths_to_offsets(sizes).astype("<i8").tobytes()
    zipped = Store(tmp_path / "b", "compression=gzip")
    assert list(zipped.read_files()) == [f"data-0000{n}-of-00008.tfrecord.gz" for n in range(8)]
    assert (zipped.format.shards, zipped.format.index, zipped.format.abilities.random_access) == (
        8,
        False,
        False,
    )


def make_noise_data(sample_count, max_image_bytes):
    rng = np.random.default_rng(0)
    offsets = lengths_to_offsets(rng.integers(0, max_image_bytes, sample_count))
    batch = make_batch("encoded", sample_count)[0]
    batch = batch.replace(image=Ragged(rng.integers(0, 256, offsets[-1], np.uint8), offsets))
    return batch, infer_schema(batch, "encoded")


@pytest.mark.parametrize("options", ["", "shards=3", "crc=off"])
@pytest.mark.parametrize(("sample_count", "max_image_bytes"), [(200, 3000), (60, 400_000)])
def test_scanned_batches_are_independent(tmp_path, monkeypatch, options, sample_count, max_image_bytes):
    store = Store(tmp_path, options, data=make_noise_data(sample_count, max_image_bytes))
    if compiled.native:
        monkeypatch.delattr("formatbench.formats.tfrecord.readers.IndexedReader._read_runs")
    batches = store.scan(7)
    assert list(map(len, batches)) == list(map(len, split_batch(store.batch, 7)))
    retained, expected = batches[::2], list(split_batch(store.batch, 7))[::2]
    for batch in batches[1::2] if compiled.native else ():
        for array in (array for column in batch.columns.values() for array in get_column_arrays(column)):
            array[...] = 0
    del batches
    store.scan(11)
    assert_batches_equal(retained, Batch.join(expected))


def test_every_batch_before_a_corrupt_record_is_delivered(tmp_path):
    store, ids = Store(tmp_path, data=make_noise_data(100, 3000)), []
    flip_bit(tmp_path / FIRST_SHARD, np.fromfile(tmp_path / "data-00000-of-00001.index", "<i8")[91] + 20)
    with store.open() as reader, pytest.raises(DamagedError, match="record 91"):
        ids.extend(index for batch in reader.scan(reader.parts, 2) for index in batch["id"])
    assert ids == list(range(90))


def test_any_ranges_can_be_scanned_with_an_index_and_only_shards_without(tmp_path, monkeypatch):
    monkeypatch.setattr("formatbench.storage.local.ranges.MAX_OPEN_FILES", 2)
    store, parts = Store(tmp_path / "a", "shards=4"), [range(17, 21), range(3, 3), range(2, 13), range(1)]
    with store.open() as reader:
        batches = list(reader.scan(parts, 3))
    assert list(map(len, batches)) == [3, 3, 3, 3, 3, 1]
    assert_batches_equal(batches, store.batch.take(np.array([n for part in parts for n in part])))
    with Store(tmp_path / "b", "shards=4,index=off").open() as reader:
        assert Batch.join(list(reader.scan(reader.parts[::-2], 3)))["id"].tolist() == [
            *range(15, 21),
            *range(5, 10),
        ]
        with pytest.raises(InputError, match="whole shards"):
            list(reader.scan(parts, 3))
        with pytest.raises(UnsupportedError):
            reader.take(np.array([0]))


def test_extra_fields_keep_their_names_and_exact_values(tmp_path):
    batch, _ = make_batch("pixels", 3)
    batch = batch.replace(
        weight=np.array([0.1, 1e300, -0.0]),
        score=np.array([0.1, np.nan, np.inf], np.float32),
        hash=np.array([0, 2**64 - 1, 2**63], np.uint64),
        crowd=np.array([[True, False]] * 3),
        caption=Ragged.from_text(["a\0", "", "é"]),
        points=Ragged.from_rows([[1, -2], [], [3, 4, 5, 6]], np.int16, (2,)),
        masks=Nested.from_bytes([[b"a", b""], [], [b"bc"]]),
    )
    store = Store(tmp_path, data=(batch, infer_schema(batch, "pixels")))
    store.assert_round_trip()
    spec = tfrecord.infer_spec(tmp_path / FIRST_SHARD)
    assert (spec["score"], spec["points"]) == (FixedLenFeature([], "float32"), VarLenFeature("int64"))
    with pytest.raises(UnsupportedError, match="'height'"):
        TFRecord().resolve(infer_schema(batch.replace(height=batch["id"]), "pixels"))


@pytest.mark.parametrize("reader", ["ours", "protobuf"])
def test_object_detection_keys(tmp_path, reader):
    store = Store(tmp_path, f"keys=object-detection,reader={reader}", "encoded", 200)
    batch, actual = store.batch, Batch.join(store.scan())
    assert_batches_equal(actual.replace(boxes=batch["boxes"]), batch)
    error = np.abs(actual["boxes"].values.astype(float) / batch["boxes"].values - 1).max()
    assert 0 < error <= store.format.tolerance(store.schema["boxes"])
    assert store.format.tolerance(store.schema["image"]) == TFRecord().tolerance(store.schema["boxes"]) == 0
    assert store.format.estimate_bytes(store.schema) >= sum(map(len, store.read_files().values()))

    record = list(tfrecord.read_records(tmp_path / FIRST_SHARD))[1]
    actual = tfrecord.parse_single_example(record, tfrecord.infer_spec(tmp_path / FIRST_SHARD))
    (height, width, _), [box], [class_index] = batch["size"][1], batch["boxes"][1], batch["classes"][1]
    corners = [actual[f"image/object/bbox/{name}"].values[0] for name in ("xmin", "ymin", "xmax", "ymax")]
    assert corners == pytest.approx(box / [width, height, width, height])
    assert actual["image/object/class/label"].values.tolist() == [class_index + 1]
    assert actual["image/object/class/text"].values.tolist() == [
        store.schema.class_names[class_index].encode()
    ]
    assert (actual["image/format"].item(), actual["image/source_id"].item()) == (b"jpeg", b"1")
    assert (
        (tmp_path / "label_map.pbtxt").read_text().endswith('item {\n  id: 3\n  name: "\\303\\251meu"\n}\n')
    )


@pytest.mark.parametrize("options", ["", "reader=protobuf", "index=off,shards=1"])
def test_flipped_byte_is_located_unless_crc_is_off(tmp_path, options):
    store = Store(tmp_path, options)
    start = sum(len(record) + 16 for record in list(tfrecord.read_records(tmp_path / FIRST_SHARD))[:6])
    flip_bit(tmp_path / FIRST_SHARD, start + 400)
    message = (
        f"{FIRST_SHARD}, record 6 at byte {start:,}: "
        "the checksum of its data .* The 6 records before it are valid"
    )
    with pytest.raises(DamagedError, match=message):
        store.scan()
    if store.format.index:
        with pytest.raises(DamagedError, match=message):
            store.take([9, 6])
    store.format = parse_format(f"tfrecord:crc=off,{options}")[1].resolve(store.schema)
    assert not store.format.abilities.checksums
    assert np.count_nonzero(Batch.join(store.scan())["image"] != store.batch["image"]) == 1


@pytest.mark.parametrize("offset", [0, 24, 31, -8])
def test_corrupt_index_is_named_in_the_error(tmp_path, offset):
    store = Store(tmp_path)
    flip_bit(tmp_path / "data-00000-of-00001.index", offset)
    for read in (lambda: store.scan(3), lambda: store.take([3])):
        with pytest.raises(DamagedError, match="index does not match"):
            read()


@pytest.mark.parametrize("options", ["", "index=off,shards=1"])
def test_truncation_between_records_is_detected(tmp_path, options):
    store = Store(tmp_path, options)
    os.truncate(tmp_path / FIRST_SHARD, len(next(tfrecord.read_records(tmp_path / FIRST_SHARD))) + 16)
    with pytest.raises(DamagedError, match="has 1 records, but 21 were written"):
        store.scan()


def test_truncation_while_open_is_detected(tmp_path):
    with Store(tmp_path).open() as reader:
        batches = reader.scan(reader.parts, 4)
        next(batches)
        os.truncate(tmp_path / FIRST_SHARD, 100)
        for read in (lambda: next(batches), lambda: reader.take(np.array([20]))):
            with pytest.raises(DamagedError, match="is truncated"):
                read()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"image_raw": b"short"}, "'image_raw' is not 576 bytes long"),
        ({"label": [1, 2]}, "'label' does not hold 1 value"),
        ({"label": 0.5}, "the key 'label' is not int64"),
        ({"bboxes": [0.5]}, "'bboxes' does not divide into values of 4"),
        ({"labels": None}, "the key 'labels' is missing"),
    ],
)
def test_valid_record_that_does_not_fit_the_schema_is_named(tmp_path, change, message):
    store = Store(tmp_path, "index=off,shards=1")
    records, spec = (
        list(tfrecord.read_records(tmp_path / FIRST_SHARD)),
        tfrecord.infer_spec(tmp_path / FIRST_SHARD),
    )
    changed = tfrecord.parse_single_example(records[6], spec) | change
    records[6] = {key: value for key, value in changed.items() if value is not None}
    with tfrecord.TFRecordWriter(tmp_path / FIRST_SHARD) as writer:
        for record in records:
            writer.write(record)
    with pytest.raises(DamagedError, match=f"{FIRST_SHARD}, record 6: {message}"):
        store.scan()


@pytest.mark.parametrize(
    "options",
    [
        "shards=0",
        "index=on,compression=gzip",
        "keys=object-detection,boxes=padded",
        "keys=object-detection,form=pixels",
        "pixels=int64,form=tensor",
    ],
)
def test_options_that_contradict_are_refused(options):
    with pytest.raises(InputError, match=options.split("=")[0]):
        parse_format(f"tfrecord:{options}")


def test_unsupported_configurations_are_explained(tmp_path, monkeypatch):
    with pytest.raises(UnsupportedError, match="no clips"):
        Store(tmp_path, "keys=object-detection", "clips")
    with pytest.raises(UnsupportedError, match="Use form=pixels"):
        Store(tmp_path, "pixels=int64", "encoded")
    store = Store(tmp_path)
    for batches in ([store.batch.slice(0, 20)], [store.batch] * 2):
        with pytest.raises(InputError, match="made for 21 samples"):
            store.format.write(store.location, store.schema, batches)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(UnsupportedError, match="pip install tensorflow"):
        TFRecord().with_stock_reader().resolve(store.schema)


def test_code_path_and_notes_reflect_the_reader(monkeypatch):
    assert TFRecord().code_path().startswith("c-") == (compiled.native is not None)
    assert TFRecord(reader="protobuf").code_path() == "protobuf"
    assert TFRecord().with_stock_reader().code_path() == "tensorflow"
    assert "Add --through stock to time tf.data" in TFRecord().notes()[0]
    assert "converting" in TFRecord().with_stock_reader().notes()[0]
    monkeypatch.setattr(compiled, "native", None)
    assert TFRecord().code_path() == "protobuf"
    assert "C module is not in use" in TFRecord().notes()[1]


def test_without_the_c_module_a_timed_write_loads_no_library(tmp_path):
    code = (
        "import sys; from samples import make_batch\n"
        "from formatbench.formats.tfrecord import TFRecord\n"
        "from formatbench.storage.local.location import LocalLocation\n"
        "batch, schema = make_batch('pixels', 3)\n"
        "format, location = TFRecord().resolve(schema), LocalLocation(sys.argv[1])\n"
        "before = set(sys.modules)\n"
        "format.write(location, schema, [batch])\n"
        "print(format.code_path(), *set(sys.modules) - before)"
    )
    environment = os.environ | {DISABLING_VARIABLE: "1"}
    command = [sys.executable, "-c", code, tmp_path]
    output = subprocess.check_output(command, cwd=Path(__file__).parents[1], env=environment, text=True)
    assert output.split() == ["protobuf"]


def test_every_index_is_loaded_on_opening(tmp_path):
    store = Store(tmp_path, "shards=3")
    with store.open() as reader:
        for path in tmp_path.glob("*.index"):
            path.unlink()
        indices = np.array([20, 0, 9])
        assert_batches_equal(reader.take(indices), store.batch.take(indices))
    with pytest.raises(DamagedError, match="index is missing"):
        store.open()
