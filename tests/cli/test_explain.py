"""`formatbench explain`, as a user calls it."""

import json

from formatbench.tfrecord import TFRecordWriter
from saved_runs import run_in_process


def test_tables_and_json(tmp_path):
    with TFRecordWriter(tmp_path / "a.tfrecord") as writer:
        writer.write_batch({"[red]\x1b": [-1] * 10})
    explanation = json.loads(run_in_process("explain", "*.tfrecord", "--json", cwd=tmp_path).stdout)
    assert explanation["bytes"] == sum(explanation["ledger"].values()) == 440
    assert explanation["features"]["[red]\x1b"]["varint_growth_bytes"] == 90
    assert {advice["remedy"]: advice["projected_saving_bytes"] for advice in explanation["advice"]}[
        "zigzag"
    ] == 90
    output = run_in_process("explain", "a.tfrecord", cwd=tmp_path).stdout
    assert "440 bytes in 1 file, 10 records" in output
    assert "10 negative integers in '[red]\\x1b'" in output


def test_an_empty_file_has_no_bytes_and_another_kind_is_refused(tmp_path):
    (tmp_path / "empty").touch()
    (tmp_path / "notes").write_text("This is not a file of records.")
    assert "0 bytes in 1 file, 0 records" in run_in_process("explain", "empty", cwd=tmp_path).stdout
    refused = run_in_process("explain", "notes", cwd=tmp_path)
    assert (refused.returncode, refused.stdout) == (2, "")
    assert "probably not a TFRecord file" in refused.stderr
