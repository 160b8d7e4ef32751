"""`formatbench history`, as a user calls it."""

import json

from PIL import Image

from saved_runs import run_in_process, write_benchmarks


def test_step_is_listed_and_plotted_and_outlier_is_not(tmp_path):
    for day in range(1, 11):
        seconds = {"stepped $x^": 1.5 if day >= 6 else 1, "blipped": 4 if day == 3 else 1}
        write_benchmarks(tmp_path / f"runs/{day}.json", seconds, day, f"{day:07d}", pillow=str(day // 6))
    process = run_in_process("history", "runs", "--markdown", "s.md", cwd=tmp_path)
    (line,) = (line for line in process.stdout.splitlines() if "time  " in line)
    assert " ".join(line.split()) == "stepped $x^ +50.0% time 2026-01-06 0000005..0000006 pillow 0 → 1"
    assert "0000005..0000006" in (tmp_path / "s.md").read_text()
    assert "(history-1.png)" in (tmp_path / "runs/history/history.md").read_text()
    process = run_in_process("history", "runs", "--json", "--threshold", "60%", "-o", "plots", cwd=tmp_path)
    assert [series["steps"] for series in json.loads(process.stdout)["series"]] == [[], []]
    for directory, is_marked in (("runs/history", True), ("plots", False)):
        colors = Image.open(tmp_path / directory / "history-1.png").convert("RGB").getcolors(1 << 24)
        assert ((0xD5, 0x5E, 0x00) in {color for _, color in colors}) == is_marked


def test_directory_without_runs_is_bad_input(tmp_path):
    process = run_in_process("history", ".", cwd=tmp_path)
    assert (process.returncode, "holds no saved run" in process.stderr) == (2, True)
