"""Public record files, against what TensorFlow found in them."""

import hashlib
import json
from collections import Counter

import numpy as np
import pytest

from formatbench import tfrecord
from skips import PUBLIC_DATA_DIRECTORY

FILES = [
    pytest.param(truth.parent / name, expected, id=f"{truth.parent.name}/{name}")
    for truth in sorted(PUBLIC_DATA_DIRECTORY.glob("*/truth.json"))
    for name, expected in json.loads(truth.read_text(encoding="utf-8")).get("tfrecord", {}).items()
]
KINDS = {"bytes": "bytes_list", "float32": "float_list", "int64": "int64_list"}

pytestmark = [
    pytest.mark.public_data,
    pytest.mark.usefixtures("implementation"),
    pytest.mark.parametrize(("path", "truth"), FILES),
]


def test_payloads(path, truth):
    records = list(tfrecord.read_records(path))
    assert tfrecord.is_tfrecord(path)
    assert len(records) == truth["records"]
    assert hashlib.sha256(b"".join(records)).hexdigest() == truth["payload_sha256"]


def test_summary_and_values(path, truth):
    summary = tfrecord.summarize(path)
    assert summary.compression == truth["compression"].lower()
    assert summary.messages == {name.split()[0]: count for name, count in truth["message"].items()}
    assert {key: list(key_summary.steps) for key, key_summary in summary.feature_lists.items()} == truth[
        "sequence_steps"
    ]
    keys = summary.features | {
        f"feature_list:{key}": key_summary for key, key_summary in summary.feature_lists.items()
    }
    assert keys.keys() == truth["features"].keys()
    for key, expected in truth["features"].items():
        key_summary, kinds = keys[key], expected["type"].split("|")
        assert [KINDS[dtype] for dtype in key_summary.dtypes] == [kind for kind in kinds if kind != "None"]
        assert list(key_summary.value_bytes or ()) == expected.get("byte_length", [])
        assert key_summary.max_length == expected["length"][1]
        if "None" not in kinds:
            assert key_summary.min_length == expected["length"][0]
            assert key_summary.steps or key_summary.records == expected["occurrences"]

    if "other" in summary.messages:
        return
    records = list(tfrecord.read_records(path))
    parsed = tfrecord.parse_example(records, summary.spec)
    values = {key: np.ravel(getattr(array, "values", array)) for key, array in parsed.items()}
    for key, total in truth["box_sums"].items():
        assert len(values[key]) == truth["boxes"]
        assert values[key].sum(dtype=np.float64) == pytest.approx(total, rel=1e-12)
    for key, counts in truth["classes"].items():
        assert Counter(v.decode() if isinstance(v, bytes) else str(v) for v in values[key].tolist()) == counts
    if summary.feature_lists:
        _, _, lengths = tfrecord.parse_sequence_example(records, summary.spec, summary.sequence_spec)
        assert {key: [n.min(), n.max()] for key, n in lengths.items()} == truth["sequence_steps"]
