"""MDS and LitData stores: their exact bytes, options, documented examples, and corruption."""

import json
import os
import re
import struct
from pathlib import Path

import numpy as np
import pytest

from formatbench.core.columns import Nested, Ragged
from formatbench.errors import DamagedError, InputError, UnsupportedError
from formatbench.formats.registry import parse_format
from formatbench.stores.size_breakdown import compute_size_breakdown
from formatbench.testing import check_format
from samples import KINDS, assert_batches_equal, infer_schema, make_batch, split_batch, write_test_store

FIRST_SHARD = {"mds": "shard.00000.mds", "litdata": "chunk-0-0.bin"}
pytestmark = pytest.mark.parametrize("name", FIRST_SHARD)


def write_sample_store(directory, text, kind="encoded"):
    batch, schema = make_batch(kind)
    return write_test_store(directory / "store", text, schema, split_batch(batch, 5)), batch


def read_all(store):
    with store.open() as reader:
        return list(reader.scan(reader.parts, 6))


def test_several_shards_conform(tmp_path, name):
    assert {outcome.status for outcome in check_format(f"{name}:shard=4", tmp_path)} == {"passed"}


@pytest.mark.parametrize("kind", KINDS)
def test_container_bytes_are_the_manifest_and_the_copied_settings(tmp_path, name, kind):
    store, _ = write_sample_store(tmp_path, f"{name}:shard=8", kind)
    directory, parts = store.location.path, compute_size_breakdown(store).parts
    count, first = struct.unpack_from("<II", (directory / FIRST_SHARD[name]).read_bytes())
    settings = first - 4 * (count + 2)
    assert (count, settings > 0) == (8, name == "mds")
    assert parts["container"] == (directory / "manifest.json").stat().st_size + 3 * settings
    assert parts["index"] == (directory / "index.json").stat().st_size + 4 * (21 + 2 * 3)


def test_a_shard_holds_a_set_number_of_bytes_by_default(tmp_path, monkeypatch, name):
    monkeypatch.setattr("formatbench.formats.offset_shards._SHARD_BYTES", 3000)
    store, batch = write_sample_store(tmp_path, name, "pixels")
    assert len([file for file in store.location.list() if not file.endswith(".json")]) == 6
    assert_batches_equal(read_all(store), batch)


def test_holds_empty_frames_and_empty_clips(tmp_path, name):
    batch = make_batch("clips", 4)[0].replace(
        image=Nested.from_bytes([[b"", b"a"], [], [b""], [b"bc"]]), name=Ragged.from_bytes([b"\xff"] * 4)
    )
    assert_batches_equal(
        read_all(write_test_store(tmp_path / "store", name, infer_schema(batch, "encoded"), [batch])), batch
    )


def test_images_can_be_declared_for_the_library_decoder(tmp_path, name):
    store, batch = write_sample_store(tmp_path, f"{name}:images=jpeg")
    assert '"jpeg"' in (store.location.path / "index.json").read_text()
    assert_batches_equal(read_all(store), batch)
    with pytest.raises(UnsupportedError, match="single encoded images"):
        write_sample_store(tmp_path / "other", f"{name}:images=jpeg", "pixels")


def test_a_shard_has_at_least_one_sample(name):
    with pytest.raises(InputError, match="shard is a number of samples"):
        parse_format(f"{name}:shard=0")


def test_the_page_reads_a_store_with_the_standard_library(tmp_path, monkeypatch, name):
    _, batch = write_sample_store(tmp_path, name)
    monkeypatch.chdir(tmp_path)
    code = re.search(
        r"(?s)```python\n(.*?)```", (Path(__file__).parents[2] / f"formats/{name}.md").read_text()
    )
    exec(code[1], namespace := {})
    assert "formatbench" not in code[1]
    assert namespace["image"] == batch["image"][7].tobytes()
    assert np.array_equal(np.reshape(namespace["boxes"], (3, 4)), batch["boxes"][7])


@pytest.mark.parametrize("corruption", ["cut", "remove", "count", "offset", "length", "index", "wrong total"])
def test_corruption_raises_an_error_that_names_the_store(tmp_path, name, corruption):
    store, _ = write_sample_store(tmp_path, name)
    shard, index = store.location.path / FIRST_SHARD[name], store.location.path / "index.json"
    data = bytearray(shard.read_bytes())
    if corruption == "cut":
        os.truncate(shard, len(data) // 2)
    elif corruption == "remove":
        shard.unlink()
    elif corruption == "index":
        index.write_text(index.read_text()[:-9])
    elif corruption == "wrong total":
        index.write_text(json.dumps(json.loads(index.read_text())).replace(": 21", ": 4000000000"))
    else:
        data[
            {"count": 0, "offset": 4 * 5 + 3, "length": struct.unpack_from("<I", data, 4)[0]}[corruption]
        ] ^= 0x40
        shard.write_bytes(data)
    with pytest.raises(DamagedError, match=re.escape(str(tmp_path))):
        read_all(store)
