import subprocess
import sys

import pytest

from fake_remote import count_traffic, far, inject_failures  # noqa: F401
from formatbench.errors import InputError, RemoteError
from formatbench.storage.factory import create_location
from formatbench.storage.scratch import create_remote_scratch
from location_contract import LocationContract, RemoteLocationContract

pytestmark = pytest.mark.usefixtures("far")


class TestLocalLocation(LocationContract):
    @pytest.fixture
    def location(self, tmp_path):
        return create_location((tmp_path / "a store").as_uri())


class TestRemoteLocation(RemoteLocationContract):
    @pytest.fixture
    def location(self):
        return create_location("far://bucket/store/")


def test_retries_are_bounded_and_counted():
    location = create_location("far://bucket")
    location.write_file("a", b"abc")
    with count_traffic() as traffic_counts, inject_failures(ConnectionResetError(), times=2):
        assert location.fetch([("a", 1, 2)]).tobytes() == b"bc"
    assert traffic_counts == [3, 2, 2]
    with (
        count_traffic() as traffic_counts,
        inject_failures(TimeoutError()),
        pytest.raises(RemoteError, match="did not answer in time"),
    ):
        location.fetch([("a", 1, 2)])
    assert traffic_counts == [4, 0, 3]
    with (
        count_traffic() as traffic_counts,
        inject_failures(PermissionError()),
        pytest.raises(RemoteError, match="denied"),
    ):
        location.fetch([("a", 1, 2)])
    assert traffic_counts == [1, 0, 0]


def test_library_error_is_redacted_and_not_chained(monkeypatch):
    monkeypatch.setenv("FAR_SECRET", "hunter2hunter2")
    with (
        inject_failures(ValueError("key hunter2hunter2 at far://h/a?sig=abc")),
        pytest.raises(RemoteError) as raised,
    ):
        create_location("far://bucket").fetch([("a", 0, 1)])
    assert str(raised.value) == "far://bucket/a: the request failed (ValueError: key *** at far://h/a?***)."
    assert raised.value.__context__ is raised.value.__cause__ is None


def test_scratch_removes_only_its_own_prefix(tmp_path):
    create_location("far://bucket/runs").write_file("theirs", b"x")
    with (
        create_remote_scratch("far://bucket/runs") as first,
        create_remote_scratch("far://bucket/runs") as second,
    ):
        first.child("store").write_file("a/b", b"x")
        assert first.url != second.url
    assert [path.name for path in (tmp_path / "far/bucket/runs").iterdir()] == ["theirs"]
    with pytest.raises(InputError, match="whole bucket"):
        create_location("far://bucket").remove()


@pytest.mark.parametrize("failure", [None, InputError("Bad."), KeyboardInterrupt()])
def test_scratch_error_names_the_leftover_prefix(failure, tmp_path):
    def use_scratch():
        with create_remote_scratch("far://bucket"):
            failing_deletes.start()
            if failure:
                raise failure

    failing_deletes = inject_failures(ConnectionRefusedError(), ["delete"])
    try:
        with pytest.raises(type(failure) if failure else RemoteError) as raised:
            use_scratch()
    finally:
        failing_deletes.stop()
    (leftover,) = (tmp_path / "far/bucket").iterdir()
    assert raised.match(f"far://bucket/{leftover.name}/ could not be removed")


def test_download_rejects_path_traversal(tmp_path):
    with pytest.raises(InputError, match="cannot be the name of a file"):
        create_location("far://bucket").download(tmp_path / "copy", {"../outside": 0})


def test_a_missing_package_is_named(monkeypatch):
    with pytest.raises(InputError, match="no protocol called nonesuch"):
        create_location("nonesuch://bucket/a")
    monkeypatch.setitem(sys.modules, "fsspec", None)
    with pytest.raises(InputError, match=r"pip install 's3fs>="):
        create_location("far://bucket/a")


def test_local_work_imports_nothing_remote():
    code = (
        "import sys, formatbench.testing, formatbench.conversion, formatbench.sources.open_source\n"
        "print({'fsspec', 'botocore', 'formatbench.storage.remote.location'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
