"""Each source's baseline fetches exactly the dataset's images, through the layout's library."""

import itertools
import pickle
import shutil

import numpy as np
import pytest

from formatbench.sources.open_source import SourceOptions, open_dataset
from makers.truth import FIXTURES
from row_files import (
    make_arrow,
    make_datum,
    make_labeled_rows,
    make_parquet,
    make_shard,
    make_table,
    write_lmdb,
)
from source_files import make_image_bytes, write_files

SOURCES = {
    "parquet": (
        "datasets",
        lambda path: write_files(
            path, {f"{n}.parquet": make_parquet(make_labeled_rows(9)[n::2]) for n in (0, 1)}
        ),
    ),
    "parquet, in part without labels": (
        "datasets",
        lambda path: write_files(
            path,
            {
                "a.parquet": make_parquet(make_labeled_rows(8)),
                "b.parquet": make_parquet([{"image": make_image_bytes()}]),
            },
        ),
    ),
    "parquet, in part with empty labels": (
        "datasets",
        lambda path: write_files(
            path,
            {
                "a.parquet": make_parquet([{"image": make_image_bytes(), "label": None}]),
                "b.parquet": make_parquet(make_labeled_rows(8)),
            },
        ),
    ),
    "arrow file": ("datasets", lambda path: write_files(path, {"a.arrow": make_arrow(make_labeled_rows(9))})),
    "arrow streams": (
        "datasets",
        lambda path: write_files(
            path, {f"{n}.arrow": make_arrow(make_labeled_rows(9)[n::2], True) for n in (0, 1)}
        ),
    ),
    "shards": (
        "webdataset",
        lambda path: write_files(path, {f"{n}.tar": make_shard(range(n, 9, 3)) for n in range(3)}),
    ),
    "gzipped shard": (
        "webdataset",
        lambda path: write_files(path, {"0.tar.gz": make_shard(range(9), "w:gz")}),
    ),
    "lance": (
        "lance",
        lambda path: pytest.importorskip("lance").write_dataset(make_table(make_labeled_rows(9)), path),
    ),
    "lmdb": (
        "lmdb",
        lambda path: write_lmdb(
            path, {str(n): make_datum(data=make_image_bytes(seed=n), encoded=True) for n in range(9)}
        ),
    ),
}


def read_baseline_and_dataset(source, scratch_directory, **options):
    dataset = open_dataset(str(source), SourceOptions(**options))
    expected = [bytes(row) for batch in dataset.iter_batches() for row in batch["image"]]
    baseline = pickle.loads(pickle.dumps(dataset.get_baseline().prepare(scratch_directory)))
    assert all((baseline.directory / name).is_file() for name in baseline.files)
    if baseline.random_access:
        return baseline.label, list(baseline.read_images(np.arange(len(expected))[::-1]))[::-1], expected
    pairs = sorted(pair for worker in (0, 1) for pair in baseline.stream_images(worker, 2, seed=1))
    assert [number for number, _ in pairs] == list(range(len(expected)))
    return baseline.label, [data for _, data in pairs], expected


@pytest.mark.parametrize("samples", [None, 4])
@pytest.mark.parametrize("name", SOURCES)
def test_the_library_gives_the_same_images(tmp_path, name, samples):
    module, make = SOURCES[name]
    pytest.importorskip(module)
    make(tmp_path / "set")
    before = sorted((tmp_path / "set").rglob("*"))
    label, actual, expected = read_baseline_and_dataset(
        tmp_path / "set", tmp_path / "scratch", samples=samples
    )
    assert (label, len(actual), actual) == (f"your files ({module})", samples or 9, expected)
    assert sorted((tmp_path / "set").rglob("*")) == before


def test_webdataset_reads_one_sample_per_output_after_the_first(tmp_path, monkeypatch):
    webdataset = pytest.importorskip("webdataset")
    baseline = open_dataset(
        str(write_files(tmp_path, {"0.tar": make_shard(range(2))})), SourceOptions()
    ).get_baseline()
    counter, sample = itertools.count(), {"jpg": make_image_bytes()}
    monkeypatch.setattr(webdataset, "WebDataset", lambda *_, **__: (sample for _ in counter))
    stream = baseline.stream_images(0, 1, seed=0)
    next(stream)
    before = next(counter)
    list(itertools.islice(stream, 200))
    assert next(counter) - before - 1 == 200


@pytest.mark.parametrize("kind", ["zip", "tar"])
def test_an_archive_is_its_own_baseline(tmp_path, kind):
    directory = write_files(
        tmp_path / "set", {f"cat/{number}.jpg": make_image_bytes(seed=number) for number in range(3)}
    )
    label, actual, expected = read_baseline_and_dataset(
        shutil.make_archive(tmp_path / "a", kind, directory), tmp_path
    )
    assert (label, actual) == ("your archive", expected)


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("mds-zstd", "its library would run its pickles"),
        ("mds-br", "would unpack its shards into your directory"),
        ("litdata-pil", "would unpack its chunks into your directory"),
        ("recordio-faces", "mxnet is not installed; pip install mxnet"),
    ],
)
def test_missing_baseline_is_explained_in_a_note(monkeypatch, name, reason):
    dataset = open_dataset(str(FIXTURES / name), SourceOptions())
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    assert dataset.get_baseline() is dataset.get_baseline() is None
    assert [note for note in dataset.info.notes if reason in note] == dataset.info.notes[-1:] != []


@pytest.mark.parametrize("name", ["mds-plain", "litdata-plain", "recordio-faces"])
def test_library_baseline_is_picklable(monkeypatch, name):
    dataset = open_dataset(str(FIXTURES / name), SourceOptions())
    monkeypatch.setattr("importlib.util.find_spec", lambda name: True)
    monkeypatch.setattr("formatbench.formats.library.Library.load", lambda self: None)
    baseline = pickle.loads(pickle.dumps(dataset.get_baseline()))
    assert sum(len(rows) for _, rows in baseline.selected_rows) == 5
