import errno
import mmap
import os

import numpy as np
import psutil
import pytest

from formatbench.errors import DamagedError
from formatbench.storage.buffers import allocate_aligned
from formatbench.storage.local import page_cache
from formatbench.storage.local import ranges as local_ranges
from formatbench.storage.local.location import LocalLocation
from formatbench.storage.sync import sync_tree
from formatbench.stores.buffer_ownership import is_file_mapped

DATA = np.random.default_rng(0).integers(0, 256, 20_000, np.uint8)


@pytest.fixture
def file(tmp_path):
    LocalLocation(tmp_path).write_file("deep/data", DATA)
    file = LocalLocation(tmp_path).ranges("deep/data")
    yield file
    file.close()


def test_ranges(file):
    assert file.read(5, 100).tobytes() == DATA[5:105].tobytes()
    assert list(file.gather(np.array([9, 0, 9]), np.array([2, 0, 1]))) == list(DATA[[9, 10, 9]])


@pytest.mark.parametrize("access", ["auto", "pread", "mmap"])
def test_rows_and_a_file_that_shrinks(tmp_path, file, access):
    indices = np.array([1998, 0, 7, 7])
    assert file.rows(indices, 10, 3, access).tobytes() == DATA[3:19_993].reshape(-1, 10)[indices].tobytes()
    os.truncate(tmp_path / "deep/data", 100)
    with pytest.raises(DamagedError, match="has 100 bytes"):
        file.rows(indices, 10, 3, access)


@pytest.mark.parametrize("access", ["auto", "pread", "mmap"])
def test_scattered_ranges_and_a_file_that_shrinks(tmp_path, file, access):
    starts, sizes = np.array([19_990, 0, 7, 7, 20_000, 3, 9, 1]), np.array([10, 5, 0, 9, 0, 4000, 1, 2])
    actual = file.gather(starts, sizes, access)
    assert actual.tobytes() == b"".join(
        DATA[offset : offset + size] for offset, size in zip(starts, sizes, strict=True)
    )
    assert actual.flags.writeable
    assert not is_file_mapped(actual)
    assert len(file.gather(starts, sizes * 0, access)) == len(file.gather(starts[:0], sizes[:0], access)) == 0
    with pytest.raises(DamagedError, match="has 20,000 bytes"):
        file.gather(starts, sizes + 1, access)
    os.truncate(tmp_path / "deep/data", 100)
    with pytest.raises(DamagedError, match="has 100 bytes"):
        file.gather(starts, sizes, access)


@pytest.mark.parametrize("as_rows", [False, True])
@pytest.mark.parametrize(
    ("access", "count", "size", "cached", "reads"),
    [
        ("auto", 8, 100, True, 0),
        ("auto", 8, 100, False, 8),
        ("auto", 7, 100, True, 7),
        ("auto", 8, 17_000, True, 8),
        ("pread", 8, 100, True, 8),
        ("mmap", 2, 17_000, False, 0),
    ],
)
def test_only_many_small_cached_ranges_are_mapped(
    monkeypatch, file, as_rows, access, count, size, cached, reads
):
    calls, preadv = [], os.preadv
    monkeypatch.setattr(file, "is_cached", lambda offsets: cached)
    monkeypatch.setattr(os, "preadv", lambda *arguments: calls.append(1) or preadv(*arguments))
    zeros = np.zeros(count, np.int64)
    actual = file.rows(zeros, size, 0, access) if as_rows else file.gather(zeros, zeros + size, access)
    assert (actual.tobytes(), len(calls)) == (DATA[:size].tobytes() * count, reads)


@pytest.fixture(params=["as built", "no flag", "flag refused"])
def evicted_file(request, cold_folder, monkeypatch):
    """A file of 64 pages, none of them cached, on each kind of Python and filesystem."""
    preadv = os.preadv

    def reject_flags(descriptor, buffers, start, flags=0):
        if flags:
            raise OSError(errno.EOPNOTSUPP, "Operation not supported")
        return preadv(descriptor, buffers, start)

    if request.param == "no flag":
        monkeypatch.delattr(os, "RWF_NOWAIT", raising=False)
    elif request.param == "flag refused":
        monkeypatch.setattr(os, "preadv", reject_flags)
    (cold_folder / "data").write_bytes(os.urandom(64 * mmap.PAGESIZE))
    sync_tree(cold_folder)
    page_cache.PageCache(cold_folder).evict()
    file = LocalLocation(cold_folder).ranges("data")
    yield file
    file.close()


def test_cached_ranges_are_found_on_any_python_and_filesystem(cold_folder, evicted_file):
    page = mmap.PAGESIZE
    evicted_file.gather(np.array([5 * page, 9 * page]), np.array([page, page]), "pread")
    assert evicted_file.is_cached([5 * page + 1, 10 * page - 1])
    assert not evicted_file.is_cached([64 * page])
    if not evicted_file._nowait_flag:
        # A read that will not wait starts to fetch its page, and a quick device may have it there at once.
        assert not evicted_file.is_cached([5 * page, 40 * page])
    evicted_file.close()
    assert not [
        mapping for mapping in psutil.Process().memory_maps() if mapping.path == str(cold_folder / "data")
    ]


def test_another_users_file_is_not_assumed_cached(tmp_path, monkeypatch):
    monkeypatch.delattr(os, "RWF_NOWAIT", raising=False)
    monkeypatch.setattr(os, "geteuid", lambda: -1)
    LocalLocation(tmp_path).write_file("data", DATA)
    for writable in (True, False):
        monkeypatch.setattr(os, "access", lambda path, mode, writable=writable: writable)
        file = LocalLocation(tmp_path).ranges("data")
        assert file.is_cached([0]) == writable
        file.close()


@pytest.mark.parametrize("size", [0, len(DATA)])
def test_cache_probe_uses_no_descriptor_and_supports_an_empty_file(tmp_path, monkeypatch, size):
    monkeypatch.delattr(os, "RWF_NOWAIT", raising=False)
    LocalLocation(tmp_path).write_file("data", DATA[:size])
    file = LocalLocation(tmp_path).ranges("data")
    before = psutil.Process().num_fds()
    assert file.is_cached([0]) == (size > 0)
    assert psutil.Process().num_fds() <= before
    file.close()


def test_huge_length_is_rejected_before_allocation(file):
    with pytest.raises(DamagedError):
        file.read(0, 1 << 50)
    with pytest.raises(DamagedError):
        file.gather(np.array([0]), np.array([1 << 50]))


def test_short_reads_are_continued(file, monkeypatch):
    preadv = os.preadv
    monkeypatch.setattr(os, "preadv", lambda fd, buffers, *rest: preadv(fd, [buffers[0][:7]], *rest))
    assert (
        file.read(1, 50).tobytes()
        == file.gather(np.array([1]), np.array([50])).tobytes()
        == DATA[1:51].tobytes()
    )


@pytest.mark.parametrize("size", [2, 4])
def test_a_whole_file_of_another_size_is_noticed(tmp_path, size):
    LocalLocation(tmp_path).write_file("a", b"abc")
    with pytest.raises(DamagedError, match="no longer"):
        LocalLocation(tmp_path).read_files(["a"], np.array([size]))


def test_buffers_have_the_page_offset_of_the_file():
    assert [
        allocate_aligned(9, offset).ctypes.data % mmap.PAGESIZE for offset in (0, 40, mmap.PAGESIZE + 64)
    ] == [
        0,
        32,
        64,
    ]


def test_removing_many_files_leaves_none_and_follows_no_link(tmp_path):
    for directory in ("store", "store/deep", "outside"):
        LocalLocation(tmp_path / directory).write_files((str(index), b"x") for index in range(50))
    (tmp_path / "store/folder").symlink_to(tmp_path / "outside")
    (tmp_path / "store/file").symlink_to(tmp_path / "outside/1")
    (tmp_path / "link").symlink_to(tmp_path / "outside")
    LocalLocation(tmp_path / "store").remove()
    with pytest.raises(OSError, match="symbolic link"):
        LocalLocation(tmp_path / "link").remove()
    assert sorted(os.listdir(tmp_path)) == ["link", "outside"]
    assert len(os.listdir(tmp_path / "outside")) == 50


def test_ranges_of_more_files_than_stay_open(tmp_path, monkeypatch):
    monkeypatch.setattr(local_ranges, "MAX_OPEN_FILES", 2)
    LocalLocation(tmp_path).write_files((name, name.encode() + b"123") for name in "abc")
    before, files = psutil.Process().num_fds(), local_ranges.LocalFiles(tmp_path)
    for scattered in (True, False):
        assert files.fetch([(name, 0, 2) for name in "abcab"], scattered).tobytes() == b"a1b1c1a1b1"
        assert psutil.Process().num_fds() == before + 2
    for start, size in ((-1, 1), (1, -1), (1, 4), (0, 1 << 50)):
        with pytest.raises(DamagedError, match="has 4 bytes"):
            files.fetch([("a", start, size)], True)
    os.truncate(tmp_path / "a", 1)
    with pytest.raises(DamagedError, match="has 1 byte"):
        files.fetch([("a", 0, 2)], True)
    files.close()
    assert psutil.Process().num_fds() == before


@pytest.mark.parametrize(
    ("ranges_per_file", "cached", "reads"), [(8, True, 0), (8, False, 16), (7, True, 14)]
)
def test_ranges_of_several_files_are_mapped_by_the_same_rule(
    tmp_path, monkeypatch, ranges_per_file, cached, reads
):
    LocalLocation(tmp_path).write_files((name, name.encode() + b"123") for name in "ab")
    calls, preadv = [], os.preadv
    monkeypatch.setattr(local_ranges.LocalRangeReader, "is_cached", lambda file, offsets: cached)
    monkeypatch.setattr(os, "preadv", lambda *arguments: calls.append(1) or preadv(*arguments))
    files, ranges = local_ranges.LocalFiles(tmp_path), [("b", 0, 2), ("a", 3, 1)] * ranges_per_file
    assert (files.fetch(ranges, True).tobytes(), len(calls)) == (b"b13" * ranges_per_file, reads)
    os.truncate(tmp_path / "a", 0)
    with pytest.raises(DamagedError, match="has 0 bytes"):
        files.fetch(ranges, True)
    files.close()


def test_a_missing_whole_file_is_named(tmp_path):
    LocalLocation(tmp_path).write_file("deep/a", b"abc")
    with pytest.raises(DamagedError, match=f"{tmp_path}/deep/b is missing"):
        LocalLocation(tmp_path).read_files(["deep/a", "deep/b"], np.array([3, 3]))
