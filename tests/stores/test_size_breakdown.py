"""A store's size breakdown adds up to the size of its files, and each category is correct."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from formatbench.core.columns import Ragged
from formatbench.errors import DamagedError, VerificationError
from formatbench.formats.base import Format
from formatbench.formats.raw import Raw
from formatbench.formats.registry import CLASSIC_FORMATS, list_format_names
from formatbench.formats.size_breakdown import PARTS, Ledger
from formatbench.storage.usage import measure_disk_usage
from formatbench.stores.size_breakdown import compute_size_breakdown
from formatbench.stores.store import Store
from samples import KINDS, infer_schema, make_batch, split_batch, write_test_store
from source_files import list_supported_kinds, require_format

EXACT_FORMATS = [
    "raw",
    "float32",
    "float32:byte_order=big",
    "jpeg",
    "jpeg:annotations=json",
    "tfrecord",
    "tfrecord:boxes=padded,shards=3",
    "tfrecord:boxes=bytes,index=false",
    "tfrecord:pixels=int64",
    "tfrecord:pixels=float",
    "tfrecord:keys=object-detection",
    "tfrecord:compression=gzip",
    "tfrecord:compression=zlib,shards=1",
]
LIBRARY_FORMATS = [
    "hdf5",
    "hdf5:chunk=4",
    "hdf5:compression=gzip",
    "hdf5:compression=lzf",
    "hdf5:layout=vlen",
]
OTHER_FORMATS = [name for name in list_format_names() if name not in CLASSIC_FORMATS]
METADATA_FILES = ("manifest.json", "layout.json", "label_map.pbtxt")
FORM_BY_KIND = {kind: make_batch(kind, 1)[1].form for kind in KINDS}
EXTRA_FIELDS = st.lists(
    st.tuples(
        st.sampled_from(["uint8", "int16", "int64", "float32", "float64"]), st.booleans(), st.integers(1, 3)
    ),
    max_size=3,
)


def require_supported_kinds(text):
    require_format(text)
    return list_supported_kinds(text)


def write_sample_store(tmp_path, text, kind, count=21):
    batch, schema = make_batch(kind, count)
    return write_test_store(tmp_path / "store", text, schema, [batch]), batch


@pytest.mark.parametrize("text", EXACT_FORMATS + LIBRARY_FORMATS + OTHER_FORMATS)
@given(data=st.data(), count=st.integers(0, 70), seed=st.integers(0, 99), extras=EXTRA_FIELDS)
@settings(max_examples=8, deadline=None)
@pytest.mark.slow
def test_adds_up_for_random_schemas(text, data, count, seed, extras):
    batch, schema = make_batch(data.draw(st.sampled_from(require_supported_kinds(text))), count, seed)
    rng = np.random.default_rng(seed)
    for index, (dtype, ragged, width) in enumerate(extras):
        lengths = rng.integers(0, 4, count) if ragged else np.ones(count, int)
        rows = [rng.integers(-200, 200, (length, width)).astype(dtype) for length in lengths]
        column = Ragged.from_rows(rows, dtype, (width,))
        batch = batch.replace(**{f"extra{index}": column if ragged else column.values})
    schema = infer_schema(batch, schema.form)
    with tempfile.TemporaryDirectory() as parent:
        store = write_test_store(directory := Path(parent, "store"), text, schema, split_batch(batch, 16))
        breakdown = compute_size_breakdown(store)
        assert sum(breakdown.parts.values()) == measure_disk_usage(directory).apparent_bytes
        metadata_bytes = sum(
            (directory / name).stat().st_size for name in METADATA_FILES if (directory / name).exists()
        )
    assert tuple(breakdown.parts)[: len(PARTS)] == PARTS
    assert min(breakdown.parts.values()) >= 0
    if text in OTHER_FORMATS:
        return
    assert (
        breakdown.parts["container"] == metadata_bytes
        if text in EXACT_FORMATS
        else breakdown.parts["container"] > metadata_bytes
    )
    image = schema["image"]
    assert (breakdown.before_compression or breakdown.parts)["image"] == image.total * image.value_bytes


def test_raw_has_only_data_and_offsets(tmp_path):
    store, batch = write_sample_store(tmp_path, "raw", "pixels")
    parts, boxes = compute_size_breakdown(store).parts, len(batch["boxes"].values)
    assert parts["annotations"] == 21 * (8 + 12 + 8) + boxes * (16 + 8) + len(batch["name"].values)
    assert parts["index"] == 3 * 22 * 8
    assert parts["padding"] == parts["keys"] == parts["encoding"] == parts["framing"] == 0


@pytest.mark.parametrize(("text", "bytes_per_box"), [("float32", 20), ("tfrecord:boxes=padded", 17)])
def test_padding_is_the_missing_boxes(tmp_path, text, bytes_per_box):
    store, batch = write_sample_store(tmp_path, text, "tensor")
    assert (
        compute_size_breakdown(store).parts["padding"]
        == (21 * 3 - len(batch["boxes"].values)) * bytes_per_box
    )


def test_tfrecord_keys_framing_and_index(tmp_path):
    store, _ = write_sample_store(tmp_path, "tfrecord", "pixels")
    parts = compute_size_breakdown(store).parts
    keys = "id name image_raw height width depth label bboxes labels objects_number"
    assert parts["keys"] == 21 * len(keys.replace(" ", ""))
    assert (parts["framing"], parts["index"]) == (21 * 16, 22 * 8 + 21)


def test_json_annotations_are_counted_separately_from_json_syntax(tmp_path):
    batch, _ = make_batch("encoded", 1)
    batch = batch.replace(name=Ragged.from_text(['a", "files": [']))
    store = write_test_store(
        tmp_path / "store", "jpeg:annotations=json", infer_schema(batch, "encoded"), [batch]
    )
    parts = compute_size_breakdown(store).parts
    height, width, _ = batch["size"][0]
    assert parts["keys"] == len("id name size label boxes classes files suffix bytes".replace(" ", ""))
    assert parts["annotations"] == len(rf"0a\", \"files\": [{height}{width}3-1")
    assert parts["index"] == len(f"jpg{len(batch['image'][0])}")


def test_compression_is_shown_before_and_after(tmp_path):
    batch, schema = make_batch("pixels")
    batch["image"][:] = 0
    breakdowns = {
        text: compute_size_breakdown(write_test_store(tmp_path / text, text, schema, [batch]))
        for text in ("tfrecord:compression=gzip", "tfrecord:index=false", "hdf5:compression=gzip", "hdf5")
    }
    wrapped, uncompressed, filtered, contiguous = breakdowns.values()
    assert uncompressed.before_compression is contiguous.before_compression is None
    assert wrapped.before_compression | {"container": 0} == uncompressed.parts | {"container": 0}
    assert wrapped.parts["compressed"] + wrapped.parts["container"] == wrapped.size_bytes
    assert filtered.parts["image"] < filtered.before_compression["image"] / 10


@pytest.mark.parametrize("text", ["raw", "float32", "jpeg", "tfrecord", "hdf5"])
def test_a_truncated_file_is_named(tmp_path, text):
    store, _ = write_sample_store(tmp_path, text, require_supported_kinds(text)[0])
    largest = max(tmp_path.rglob("*.jpg" if text == "jpeg" else "*.*"), key=lambda path: path.stat().st_size)
    largest.write_bytes(largest.read_bytes()[:100])
    with pytest.raises(DamagedError, match="images" if text == "jpeg" else largest.name):
        compute_size_breakdown(store)


def make_reporting_format(breakdown):
    @dataclass(frozen=True, kw_only=True)
    class Plugin(Raw):
        def itemise(self, store):
            return Format.itemise(self, store) if breakdown is None else breakdown

    return Plugin()


@pytest.mark.parametrize(("reported", "image"), [(None, 0), (Ledger({"image": 100}), 100)])
def test_unreported_bytes_count_as_container(tmp_path, reported, image):
    store, _ = write_sample_store(tmp_path, "raw", "pixels")
    parts = compute_size_breakdown(
        Store(store.location, store.manifest, make_reporting_format(reported))
    ).parts
    assert (parts["image"], parts["container"]) == (
        image,
        measure_disk_usage(tmp_path).apparent_bytes - image,
    )


@pytest.mark.parametrize("parts", [{"image": 10**9}, {"image": -1}, {"pixels": 1}, {"image": 0.5}])
def test_an_invalid_breakdown_is_rejected(tmp_path, parts):
    store, _ = write_sample_store(tmp_path, "raw", "pixels")
    with pytest.raises(VerificationError, match="its size breakdown"):
        compute_size_breakdown(Store(store.location, store.manifest, make_reporting_format(Ledger(parts))))
