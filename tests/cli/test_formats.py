import re
from pathlib import Path

from runs import run_cli_subprocess
from saved_runs import run_in_process as in_process

UNSOUND = Path(__file__).parents[1] / "unsound_formats.py"
SQLITE = Path(__file__).parents[2] / "formats" / "sqlite-plugin"


def hide_modules(directory, *modules):
    """Return environment variables under which `modules` cannot be imported."""
    (directory / "sitecustomize.py").write_text(f"import sys\nsys.modules.update(dict.fromkeys({modules}))\n")
    return {"PYTHONPATH": f"{directory}:{SQLITE}"}


def test_lists_built_in_formats_plug_ins_and_what_is_wrong_with_them(tmp_path):
    (package := tmp_path / "mine-1.dist-info").mkdir()
    (package / "METADATA").write_text("Name: mine\nVersion: 1\n")
    (package / "entry_points.txt").write_text(
        "[formatbench.formats]\nsqlite = formatbench_sqlite:Sqlite\nbroken = broken:X\nexits = exits:X\n"
    )
    (tmp_path / "broken.py").write_text("1 / 0")
    (tmp_path / "exits.py").write_text("raise SystemExit('no licence')")
    process = run_cli_subprocess(
        "formats", cwd=tmp_path, **hide_modules(tmp_path, "pyarrow", "lance", "zarr")
    )
    assert (process.returncode, process.stderr) == (0, "")
    for line in (
        r"float32 +yes +tensor +yes +no",
        r"parquet +no +encoded, pixels, tensor",
        r"parquet: pyarrow\S* is not installed; pip install pyarrow",
        r"row_group=N +compression=none\|snappy\|zstd",
        r"sqlite +yes",
        r"sqlite +A row of blobs for each sample",
        r"page_size=N\|16384\*",
        r"broken: .*ZeroDivisionError",
        r"exits: .*no licence",
    ):
        assert re.search(line, process.stdout), line


def test_a_check_exits_with_its_outcome(tmp_path):
    passing = in_process("formats", "--check", "float32", cwd=tmp_path)
    assert (passing.returncode, "FAILED" in passing.stdout, passing.stdout.count("passed")) == (0, False, 11)
    failing = in_process("formats", "--check", f"{UNSOUND}:Unsound:fault=strips,form=tensor", cwd=tmp_path)
    assert failing.returncode == 1
    assert re.findall(r"(\w+ \w+) +FAILED", failing.stdout) == ["trailing NULs"]
    missing = run_cli_subprocess("formats", "--check", "lmdb", cwd=tmp_path, **hide_modules(tmp_path, "lmdb"))
    assert (missing.returncode, missing.stdout) == (2, "")
    assert missing.stderr == "Error: lmdb cannot be checked: lmdb is not installed; pip install lmdb\n"
