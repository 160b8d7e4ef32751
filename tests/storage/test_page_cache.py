import mmap
import os

import pytest

from formatbench.errors import UnsupportedError
from formatbench.storage.local import page_cache
from formatbench.storage.sync import sync_tree


@pytest.fixture(params=["best", "mincore"])
def cache(request, cold_folder, monkeypatch):
    if request.param == "mincore":
        monkeypatch.setattr(page_cache, "_has_cachestat", lambda directory, names: False)
    for name, size in (("a", 3 << 20), ("b", 1 << 20), ("empty", 0)):
        (cold_folder / name).write_bytes(os.urandom(size))
    sync_tree(cold_folder)
    return page_cache.PageCache(cold_folder)


def test_evicting_and_warming_are_seen(cold_folder, cache):
    cache.evict()
    cache.warm()
    assert (cache.evict(), cache.measure_cached_fraction()) == (1, 0)
    (cold_folder / "b").read_bytes()
    assert cache.measure_cached_fraction() == 0.25


def test_eviction_fails_if_pages_stay_mapped(cold_folder, cache, monkeypatch):
    monkeypatch.setattr(page_cache.time, "sleep", lambda seconds: None)
    with (
        (cold_folder / "a").open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapping,
    ):
        mapping.read()
        with pytest.raises(UnsupportedError, match="stayed in memory"):
            cache.evict()


def test_warming_fails_if_pages_are_not_cached(cache, monkeypatch):
    monkeypatch.setattr(cache, "_read_files", lambda *arguments: None)
    cache.evict()
    with pytest.raises(UnsupportedError, match="only 0% of the store"):
        cache.warm()


def test_pages_that_the_kernel_drops_while_warming_are_read_again(cache, monkeypatch):
    read, attempts = cache._read_files, []
    monkeypatch.setattr(
        cache, "_read_files", lambda *arguments: read(*arguments) if attempts else attempts.append(1)
    )
    cache.evict()
    cache.warm()
    assert cache.measure_cached_fraction() == 1


def test_missing_eviction_support_is_reported(tmp_path, monkeypatch):
    monkeypatch.delattr(os, "posix_fadvise", raising=False)
    monkeypatch.setattr(page_cache.sys, "platform", "darwin")
    assert "darwin cannot drop" in page_cache.check_cache_eviction(tmp_path)
