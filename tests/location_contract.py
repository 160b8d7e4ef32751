"""The contract of `Location`. A subclass provides the `location` fixture, which must be empty."""

import multiprocessing
import pickle

import numpy as np
import pytest

from fake_remote import count_traffic
from fork_warnings import allow_fork_warnings
from formatbench.errors import DamagedError, InputError
from formatbench.storage.remote.files import PART_BYTES
from formatbench.storage.usage import measure_disk_usage

DATA = np.random.default_rng(0).bytes(300_000)
ODD_NAME = "a folder/é +%20&=~#1.bin"


class LocationContract:
    @pytest.fixture
    def filled_location(self, location):
        location.write_files([("a", DATA), (ODD_NAME, DATA[::-1]), ("empty", b"")])
        return location

    def test_listing_is_current_and_limited_to_its_directory(self, filled_location):
        assert list(filled_location.sizes().items()) == [("a", 300_000), (ODD_NAME, 300_000), ("empty", 0)]
        filled_location.child("b").write_file("c", np.arange(4, dtype=np.int16))
        filled_location.child("b-old").write_file("d", b"x")
        assert (filled_location.child("b").sizes(), measure_disk_usage(filled_location).apparent_bytes) == (
            {"c": 8},
            600_009,
        )
        filled_location.child("b").remove()
        assert filled_location.list() == ["a", ODD_NAME, "b-old/d", "empty"]

    def test_ranges_come_in_the_order_given(self, filled_location):
        requests = [("a", 9, 5), ("a", 14, 3), (ODD_NAME, 17, 2), ("a", 0, 0), ("a", 9, 5), ("a", 299_999, 1)]
        expected = [
            (DATA if name == "a" else DATA[::-1])[offset : offset + size] for name, offset, size in requests
        ]
        assert filled_location.fetch(requests).tobytes() == b"".join(expected)
        assert [chunk.tobytes() for chunk in filled_location.stream(requests * 30)] == expected * 30
        assert filled_location.fetch([]).size == 0
        rows = np.random.default_rng(1).integers(0, 2000, 150)
        table = np.frombuffer(DATA, np.uint8)[7:200_007].reshape(-1, 100)
        file = filled_location.ranges("a")
        assert (file.size_bytes, file.rows(rows, 100, 7).tobytes()) == (300_000, table[rows].tobytes())
        file.close()
        contents = filled_location.read_files([ODD_NAME, "empty", "a"], np.array([300_000, 0, 300_000]))
        assert contents.tobytes() == DATA[::-1] + DATA

    @pytest.mark.parametrize(
        ("start", "size"), [(299_999, 2), (300_000, 1), (10**6, 5), (-1, 2), (5, -2), (0, 1 << 50)]
    )
    def test_range_outside_its_file_raises_damaged_error(self, filled_location, start, size):
        with pytest.raises(DamagedError, match="/a has 300,000 bytes, but its store refers to byte"):
            filled_location.fetch([("a", 0, 1), ("a", start, size)])

    def test_missing_or_resized_file_raises_damaged_error(self, filled_location):
        for read in (
            lambda: filled_location.fetch([("b", 0, 1)]),
            lambda: filled_location.open("b").read(),
            lambda: filled_location.ranges("b").size_bytes,
        ):
            with pytest.raises(DamagedError, match="/b is missing"):
                read()
        for name, size in (("a", 299_999), ("a", 300_001), ("a", 0), ("empty", 1)):
            with pytest.raises(DamagedError, match="is no longer"):
                filled_location.read_files([name], np.array([size]))

    def test_a_stream_reads_and_seeks(self, filled_location):
        with filled_location.open("a") as file:
            assert file.read(10) + file.read(100_000) + file.read(0) == DATA[:100_010]
            assert (file.seek(-5, 2), file.read(50), file.read(), file.read(1)) == (
                299_995,
                DATA[-5:],
                b"",
                b"",
            )
            file.seek(3)
            assert (file.readinto(buffer := bytearray(4)), buffer, file.tell()) == (4, DATA[3:7], 7)
            assert file.read() == DATA[7:]
        with filled_location.open("a") as file, filled_location.open("empty") as empty:
            assert (file.seek(10**6), file.read(1), empty.read(1), empty.read()) == (10**6, b"", b"", b"")

    def test_upload_and_download_round_trip(self, location, tmp_path):
        files = {"large": np.random.default_rng(2).bytes(PART_BYTES + 11), "x/small": b"s", "x/empty": b""}
        (tmp_path / "up/x").mkdir(parents=True)
        for name, data in files.items():
            (tmp_path / "up" / name).write_bytes(data)
        location.upload(tmp_path / "up")
        location.download(tmp_path / "down")
        assert all((tmp_path / "down" / name).read_bytes() == data for name, data in files.items())

    def test_memory_may_be_reused_between_files(self, location):
        buffer = np.zeros(3, np.uint8)
        location.write_files((f"{index:02}", np.add(buffer, 1, out=buffer)) for index in range(70))
        assert location.read_files(location.list(), np.full(70, 3))[::3].tolist() == list(range(1, 71))


class RemoteLocationContract(LocationContract):
    def test_requests_are_few_and_always_the_same(self, filled_location):
        file = filled_location.ranges("a")
        for _ in range(2):
            with count_traffic() as traffic_counts:
                file.rows(np.array([3, 4, 5, 9, 0, 1]), 100)
            assert traffic_counts == [3, 600, 0]
        with count_traffic() as traffic_counts, filled_location.open("a") as stream:
            stream.read(1)
            stream.read(1000)
        assert traffic_counts == [1, 1 << 16, 0]

    def test_stream_prefetches_a_fixed_window_and_is_counted_when_abandoned(self, filled_location):
        with count_traffic() as traffic_counts:
            stream = filled_location.stream(("a", offset, 10) for offset in range(0, 10_000, 20))
            next(stream), next(stream)
            stream.close()
        assert traffic_counts == [65, 650, 0]

    def test_a_file_whose_writer_failed_is_not_made(self, location):
        def write_and_fail():
            with location.open("a", "wb") as file:
                file.write(b"half")
                raise KeyError

        with pytest.raises(KeyError):
            write_and_fail()
        location.open("b", "wb").write(b"never closed")
        assert location.list() == []

    def test_rollback_removes_only_its_own_files(self, location):
        def write_and_fail():
            with location.write_with_rollback() as target:
                target.write_files((f"ours/{index}", b"x") for index in range(5))
                location.write_file("theirs", b"y")
                with target.open("unfinished", "wb") as file:
                    file.write(bytes(PART_BYTES + 1))
                    raise KeyError

        with pytest.raises(KeyError):
            write_and_fail()
        assert location.list() == ["theirs"]
        with pytest.raises(InputError, match="already has files"):
            write_and_fail()

    @allow_fork_warnings
    def test_it_pickles_and_survives_a_fork(self, filled_location):
        assert pickle.loads(pickle.dumps(filled_location)).fetch([("a", 0, 4)]).tobytes() == DATA[:4]
        file, context = filled_location.ranges("a"), multiprocessing.get_context("fork")
        parent_end, child_end = context.Pipe()
        child = context.Process(target=lambda: child_end.send(file.read(5, 9).tobytes()), daemon=True)
        child.start()
        assert parent_end.poll(60)
        assert parent_end.recv() == DATA[5:14]
        child.join()
        with count_traffic() as traffic_counts:
            assert file.read(1, 2).tobytes() == DATA[1:3]
        assert traffic_counts == [1, 2, 0]
