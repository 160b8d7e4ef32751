import pickle
import sys

import pytest

from formatbench.process.importing import import_from_path


def test_a_file_does_not_shadow_a_library_of_its_name(tmp_path, monkeypatch):
    monkeypatch.delitem(sys.modules, "colorsys", raising=False)
    (path := tmp_path / "colorsys.py").write_text("from colorsys import rgb_to_hls")
    assert import_from_path(path).rgb_to_hls.__module__ == "colorsys"
    assert import_from_path(path) is import_from_path(path) is not sys.modules["colorsys"]


def test_a_file_on_the_path_is_imported_under_its_own_name(tmp_path, monkeypatch):
    (path := tmp_path / "importable_transform.py").write_text("def transform(): pass")
    monkeypatch.syspath_prepend(tmp_path)
    assert b"importable_transform" in pickle.dumps(import_from_path(path).transform)


def test_a_failed_import_is_not_cached(tmp_path):
    (path := tmp_path / "failing.py").write_text("1 / 0")
    for _ in range(2):
        with pytest.raises(ZeroDivisionError):
            import_from_path(path)
