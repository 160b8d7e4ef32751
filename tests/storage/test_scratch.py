import shutil
import tempfile
from unittest import mock

import pytest

from formatbench.errors import InputError
from formatbench.storage.scratch import create_scratch_directory


def test_only_abandoned_scratch_of_our_own_is_removed(tmp_path):
    (tmp_path / ".formatbench-mine").mkdir()
    with create_scratch_directory(tmp_path) as live_directory:
        (live_directory / "store").write_text("data")
        abandoned = shutil.copytree(live_directory, tmp_path / ".formatbench-abandoned")
        with create_scratch_directory(tmp_path):
            assert ((live_directory / "store").exists(), abandoned.exists()) == (True, False)
    assert [path.name for path in tmp_path.iterdir()] == [".formatbench-mine"]


def test_a_removal_that_is_interrupted_is_finished(tmp_path):
    interrupting = mock.patch("shutil.rmtree", wraps=shutil.rmtree)
    with (
        pytest.raises(KeyboardInterrupt),
        interrupting as rmtree,
        create_scratch_directory(tmp_path) as directory,
    ):
        rmtree.side_effect = [KeyboardInterrupt, *[mock.DEFAULT] * 9]
    assert not directory.exists()


def test_unwritable_temporary_directory_error_names_tmpdir(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "file/below"))
    with pytest.raises(InputError, match="with TMPDIR"), create_scratch_directory():
        pass
