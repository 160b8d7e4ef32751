"""The text of `explain`'s advice."""

import gzip

from formatbench.explain.size_explanation import explain_size
from formatbench.reports.commands.explanation import build_explanation_sections
from formatbench.tfrecord.framing import frame_payload

RECORD = bytes(frame_payload(bytes(9_984)))


def get_advice(directory):
    return " ".join(build_explanation_sections(explain_size([str(directory)]))[-1].notes)


def test_a_saving_is_capped_at_99_percent(tmp_path):
    (tmp_path / "a.tfrecord").write_bytes(RECORD * 10)
    assert get_advice(tmp_path).startswith("Save 99%")


def test_advice_for_mixed_compression_names_the_measured_group(tmp_path):
    (tmp_path / "a.tfrecord").write_bytes(RECORD * 10)
    assert "larger group" not in get_advice(tmp_path)
    (tmp_path / "b.tfrecord.gz").write_bytes(gzip.compress(RECORD))
    assert "of the larger group alone, which takes 100 kB." in get_advice(tmp_path)
