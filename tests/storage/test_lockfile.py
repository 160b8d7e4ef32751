from formatbench.storage.lockfile import try_lock


def test_lock_is_exclusive_and_stale_files_are_removed(tmp_path):
    for name in (".old.json.formatbench-lock", ".old.json.0a1b2c3d.partial", "old.json", ".mine"):
        (tmp_path / name).touch()
    path_a, path_b = tmp_path / "a.json", tmp_path / "b.json"
    with (
        try_lock(path_a) as first,
        try_lock(path_b) as other,
        try_lock(path_a) as second,
        try_lock(path_a) as third,
    ):
        assert (first, other, second, third) == (True, True, False, False)
    assert sorted(path.name for path in tmp_path.iterdir()) == [".mine", "old.json"]
