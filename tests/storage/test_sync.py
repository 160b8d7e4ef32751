import pytest

from formatbench.storage import sync


@pytest.mark.parametrize("syncfs", [True, False])
def test_every_file_and_directory_is_synced(tmp_path, monkeypatch, syncfs):
    if not syncfs:
        monkeypatch.setattr(sync, "_libc", object())
    (tmp_path / "deep").mkdir()
    for index in range(3):
        (tmp_path / "deep" / str(index)).write_bytes(b"x")
    synced = set()
    monkeypatch.setattr(sync, "sync_file", synced.add)
    monkeypatch.setattr(
        sync, "sync_filesystem", lambda directory: synced.update(map(str, [directory, *directory.rglob("*")]))
    )
    sync.sync_tree(tmp_path)
    assert synced == {str(path) for path in [tmp_path, *tmp_path.rglob("*")]}


def test_a_failed_write_keeps_the_old_file(tmp_path, monkeypatch):
    def raise_disk_full(path):
        raise OSError(28, "No space left on device")

    (tmp_path / "result").write_bytes(b"old")
    monkeypatch.setattr(sync, "sync_file", raise_disk_full)
    with pytest.raises(OSError, match=r"No space.*/result'"):
        sync.write_atomically(tmp_path / "result", b"new")
    assert [(path.name, path.read_bytes()) for path in tmp_path.iterdir()] == [("result", b"old")]
