"""Truncated, mutated and inconsistent files give samples or one clear error, under a memory limit."""

import gzip
import json
import os
import pickle
import shutil
import subprocess
import sys
import tarfile

import pytest

from makers.truth import FIXTURES
from row_files import (
    make_arrow,
    make_datum,
    make_labeled_rows,
    make_parquet,
    make_tar,
    pack_uint32,
    write_lmdb,
)
from source_files import make_image_bytes, write_files

pytest.importorskip("pyarrow")
pytest.importorskip("lmdb")
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap on memory")

FUZZ_ITERATIONS = int(os.environ.get("FUZZ_TRIES", 12))
FUZZED_LAYOUTS = [
    *("mds-plain", "mds-zstd", "mds-pil", "mds-snappy", "litdata-plain", "litdata-framed", "litdata-sample"),
    *(
        "litdata-arrow",
        "litdata-pil",
        "recordio-boxes",
        "recordio-faces",
        "tar",
        "tar.gz",
        "parquet",
        "arrow",
        "lmdb",
    ),
]
MEMORY_LIMITED_SCRIPT = """
import json, random, resource, sys
from pathlib import Path
import pyarrow.parquet
from formatbench.sources.open_source import SourceOptions, open_dataset
from formatbench.errors import InputError

resource.setrlimit(resource.RLIMIT_DATA, (700 << 20, 700 << 20))

def read_outcome(directory):
    try:
        return sum(map(len, open_dataset(str(directory), SourceOptions(box_format="xyxy")).iter_batches()))
    except InputError as error:
        return "MemoryError" if isinstance(error.__cause__, MemoryError) else f"refused: {error}"
    except Exception as error:
        return repr(error)

def fuzz(directory, seed):
    draw = random.Random(seed)
    path = draw.choice(sorted(directory.iterdir()))
    original = path.read_bytes()
    at = draw.randrange(min(len(original), draw.choice((64, 1024, len(original)))))
    at = draw.choice((at, at, len(original) - 1 - at))
    new = draw.choice((draw.randbytes(1), b"\\xff\\xff\\xff\\x7f", bytes(4), b"99999999", None))
    path.write_bytes(original[:at] + (new + original[at + len(new) :] if new else b""))
    try:
        return read_outcome(directory)
    finally:
        path.write_bytes(original)

root, tries = Path(sys.argv[1]), int(sys.argv[2])
outcomes = {directory.name: read_outcome(directory) for directory in (root / "lies").iterdir()}
outcomes |= {path.name: [fuzz(path, seed) for seed in range(tries)] for path in (root / "fuzzed").iterdir()}
print(json.dumps(outcomes))
"""


def edit_fixture(fixture, old, new):
    files = {path.name: path.read_bytes() for path in (FIXTURES / fixture).iterdir()}
    assert any(old in data for data in files.values())
    return {name: data.replace(old, new, 1) for name, data in files.items()}


def truncate_fixture(fixture, name):
    files = edit_fixture(fixture, b"", b"")
    return files | {name: files[name][:-40]}


def make_oversized_member(kind):
    member = tarfile.TarInfo("b.jpg")
    member.size, member.type = 1 << 32, kind
    return make_tar({"a.cls": "1"})[:1024] + member.tobuf()


def make_corrupt_sources():
    pickled = b"\x80\x04\x8e" + (1 << 33).to_bytes(8, "little")
    return {
        "mds count": (
            edit_fixture("mds-plain", b'"samples": 4', b'"samples": 4000000000'),
            "claims 4,000,000,000",
        ),
        "mds small count": (
            edit_fixture("mds-plain", b'"samples": 4', b'"samples": 3'),
            "index.json gives it 3",
        ),
        "mds path": (
            edit_fixture("mds-plain", b"shard.00000", b"../shard.00000"),
            "leads outside its directory",
        ),
        "mds missing": (
            {"index.json": (FIXTURES / "mds-plain/index.json").read_bytes()},
            "shard.00000.mds is missing",
        ),
        "mds cut": (truncate_fixture("mds-plain", "shard.00001.mds"), "but it has only"),
        "mds cut index": (truncate_fixture("mds-plain", "index.json"), "index.json is truncated or corrupt"),
        "mds cut zstd": (truncate_fixture("mds-zstd", "shard.00000.mds.zstd"), "truncated or corrupt"),
        "litdata count": (
            edit_fixture("litdata-plain", b'"chunk_size": 2', b'"chunk_size": 2000'),
            "claims 2,000",
        ),
        "litdata cut": (truncate_fixture("litdata-framed", "chunk-0-1.bin"), "a frame lies outside it"),
        "litdata secret": (
            edit_fixture("litdata-plain", b'"encryption": null', b'"encryption": {"a": 1}'),
            "encrypted",
        ),
        "recordio cut": (truncate_fixture("recordio-boxes", "train.rec"), "does not end where"),
        "recordio index": (
            edit_fixture("recordio-boxes", b"\n4\t", b"\n4\t99999"),
            "past the end of train.rec",
        ),
        "recordio length": ({"a.rec": pack_uint32(0xCED7230A, (1 << 29) - 1)}, "it ends early"),
        "tar member": ({"0.tar": make_oversized_member(tarfile.REGTYPE)}, "0.tar is truncated or corrupt"),
        "tar header": (
            {"0.tar.gz": gzip.compress(make_oversized_member(tarfile.XHDTYPE))},
            # A newer tarfile reads a long header in pieces, so it meets the end before our limit does.
            "(empty header)" if hasattr(tarfile, "_safe_read") else "claims 4,294,967,296 bytes",
        ),
        "pickle length": (
            {"0.tar": make_tar({"a.cls": "1", "a.jpg": make_image_bytes(), "a.pyd": pickled})},
            "a.pyd: expected",
        ),
        "parquet cut": (
            {"a.parquet": make_parquet(make_labeled_rows())[:-40]},
            "a.parquet is truncated or corrupt",
        ),
        "arrow cut": (
            {"a.arrow": make_arrow(make_labeled_rows(), stream=True)[:-8]},
            "end-of-stream marker is missing",
        ),
    }


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    root = tmp_path_factory.mktemp("damage")
    for name, (files, _) in make_corrupt_sources().items():
        write_files(root / "lies" / name, files)
    sample = {
        "a.cls": "1",
        "a.jpg": make_image_bytes(8, 8),
        "a.json": '{"b": [1]}',
        "a.pyd": pickle.dumps({"c": [b"d", 1.5]}),
    }
    generated_files = {"tar": make_tar(sample)[:5120], "tar.gz": make_tar(sample, "w:gz")}
    generated_files |= {
        "parquet": make_parquet(make_labeled_rows(2)),
        "arrow": make_arrow(make_labeled_rows(2), stream=True),
    }
    for name in FUZZED_LAYOUTS:
        if name in generated_files:
            write_files(root / "fuzzed" / name, {f"0.{name}": generated_files[name]})
        elif name == "lmdb":
            pairs = {
                "0": pickle.dumps((make_image_bytes(), 1)),
                "1": make_datum(data=make_image_bytes(), label=1, encoded=True),
            }
            write_lmdb(root / "fuzzed" / name, pairs, lock=False)
        else:
            shutil.copytree(FIXTURES / name, root / "fuzzed" / name)
    # pyarrow's own allocator reserves a gigabyte at once.
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1", "ARROW_DEFAULT_MEMORY_POOL": "system"}
    command = [sys.executable, "-c", MEMORY_LIMITED_SCRIPT, root, str(FUZZ_ITERATIONS)]
    return json.loads(subprocess.check_output(command, env=environment, timeout=300))


@pytest.mark.parametrize("name", make_corrupt_sources())
@pytest.mark.slow
def test_corrupt_file_raises_a_clear_error(outcomes, name):
    assert make_corrupt_sources()[name][1] in outcomes[name]
    assert outcomes[name].startswith("refused: ")


@pytest.mark.parametrize("name", FUZZED_LAYOUTS)
def test_mutated_bytes_give_samples_or_a_clear_error(outcomes, name):
    messages = [outcome for outcome in outcomes[name] if isinstance(outcome, str)]
    assert messages
    assert [message for message in messages if not message.startswith("refused: ")] == []
