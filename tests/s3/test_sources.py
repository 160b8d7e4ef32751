"""Sources of rows are read from the server in place, and give what the same local files give."""

import pytest

from formatbench.storage.factory import create_location
from makers.truth import FIXTURES
from row_files import make_arrow, make_labeled_rows, make_parquet, make_shard, make_table, write_lmdb
from samples import assert_batches_equal
from source_files import get_import_error, import_source, make_image_bytes, write_files

FILES = {
    "parquet": lambda: {
        "data/val-00000-of-00001.parquet": make_parquet(make_labeled_rows(), row_group_size=2)
    },
    "arrow": lambda: {
        "a.arrow": make_arrow(make_labeled_rows()),
        "b.arrow": make_arrow(make_labeled_rows(), stream=True),
    },
    "tar": lambda: {"0.tar": make_shard(range(3)), "1.tar.gz": make_shard(range(3, 6), "w:gz")},
}


@pytest.mark.parametrize(
    "name", [*FILES, "lance", "mds-plain", "mds-zstd", "litdata-framed", "litdata-arrow", "recordio-faces"]
)
def test_a_source_is_streamed(tmp_path, url, monkeypatch, name):
    monkeypatch.setattr("formatbench.sources.downloads.TemporaryDownload", None)
    directory = write_files(tmp_path, FILES[name]()) if name in FILES else FIXTURES / name
    if name == "lance":
        pytest.importorskip("lance").write_dataset(
            make_table(make_labeled_rows()), (directory := tmp_path) / "a.lance"
        )
    create_location(url).upload(directory)
    for options in ({}, {"samples": 2}):
        remote, local = import_source(url, strict=True, **options), import_source(directory, **options)
        assert_batches_equal(remote.batch, local.batch)
        assert (remote.info.layout, remote.info.splits) == (local.info.layout, local.info.splits)


def test_a_file_a_glob_or_a_brace_range(tmp_path, url):
    create_location(url).upload(
        write_files(tmp_path, {f"{index}.tar": make_shard([index]) for index in range(3)})
    )
    assert import_source(f"{url}/1.tar").names == ["001"]
    assert import_source(f"{url}/{{1..2}}.tar").names == ["001", "002"]
    assert import_source(f"{url}/*.tar").names == ["000", "001", "002"]
    assert "1 are missing (3.tar)" in get_import_error(f"{url}/{{1..3}}.tar")


def test_a_subset_of_parquet_fetches_only_its_row_groups(tmp_path, url, relay):
    rows = [{"image": make_image_bytes(400, 300, seed=index)} for index in range(80)]
    create_location(url).write_file(
        "a.parquet", data := make_parquet(rows, row_group_size=1, write_statistics=False)
    )
    relay.get_counts(reset=True)
    assert len(import_source(url, samples=2).batch) == 2
    assert relay.get_counts()["bytes"] < len(data) / 2


def test_lmdb_is_downloaded_with_a_note(tmp_path, url):
    create_location(url).upload(write_lmdb(tmp_path, {"0": make_image_bytes()}))
    source = import_source(url)
    assert source.info.layout == "lmdb"
    assert "all of it was downloaded" in source.info.notes[-1]
