"""`formatbench tune --dir URL`."""

from forks import use_fork_server
from formatbench.api import execution
from formatbench.results.file import load_result
from formatbench.tuning import evaluator
from saved_runs import run_in_process
from searches import configure_tuning


@use_fork_server()
def test_remote_search_compares_streaming_with_copying_and_cleans_up(url, keys_under, tmp_path, monkeypatch):
    monkeypatch.setattr(execution, "Tuning", configure_tuning(max_rounds=1, measures_baseline=True))
    monkeypatch.setattr(evaluator, "list_candidate_sizes", lambda *_: [])
    flags = "--samples", 64, "--batch-size", 8, "--workers", 1, "-f", "raw", "--budget", "10m", "--no-report"
    process = run_in_process("tune", "thumbs", *flags, "--dir", url, "-o", "out.json", cwd=tmp_path)
    assert (process.returncode, keys_under(url)) == (0, []), process.stderr
    result = load_result(tmp_path / "out.json")
    assert {candidate.plan.access for candidate in result.search.screened if candidate.rate} == {
        "shuffled",
        "buffered",
    }
    assert all(read.cache == "unknown" and read.epoch_traffic.requests for read in result.reads)
    assert result.verdict[0].baseline is None
    assert "copying it to a local disk first takes" in " ".join(result.verdict[0].sentences)
