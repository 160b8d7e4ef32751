"""`formatbench claims`, as a user calls it."""

import json

import pytest

from forks import use_fork_server
from saved_runs import run_in_process


def test_json_and_report(tmp_path):
    process = run_in_process("claims", "--only", "1,8", "--json", "--report", "out", cwd=tmp_path)
    findings = json.loads(process.stdout)
    assert [(finding["id"], finding["verdict"]) for finding in findings] == [(1, "holds"), (8, "depends")]
    assert findings[0].keys() >= {"id", "claim", "verdict", "measured"}
    assert sorted(path.name for path in tmp_path.rglob("*")) == [
        "claim-8.png",
        "claims.json",
        "out",
        "report.md",
    ]
    assert "| 1,000,000 | 7 | 7,000,112 | 7,000,112 | 16 | yes |" in (tmp_path / "out/report.md").read_text()


@use_fork_server()
@pytest.mark.slow
def test_quick_speed_claim_is_verified_and_inconclusive(tmp_path):
    process = run_in_process(
        "claims", "--only", "14", "--quick", "--no-report", "--results", "kept", cwd=tmp_path
    )
    assert process.returncode == 0, process.stderr
    assert "Verdict: inconclusive. Tensors took" in process.stdout
    on_loading, copies = json.loads((tmp_path / "kept/claims-augmenting.json").read_text())["stores"]
    assert on_loading["verified"]
    assert 3.9 < copies["bytes"] / on_loading["bytes"] < 4


def test_an_unknown_claim(tmp_path):
    process = run_in_process("claims", "--only", "15", cwd=tmp_path)
    assert process.returncode == 2
    assert "size, speed, or numbers from 1 to 14" in process.stderr


def test_url_is_rejected_as_scratch_directory(tmp_path):
    process = run_in_process("claims", "--only", "1", "--dir", "memory://scratch", cwd=tmp_path)
    assert (process.returncode, list(tmp_path.iterdir())) == (2, [])
    assert "--dir is a URL" in process.stderr
