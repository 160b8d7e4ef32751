"""The exact claims: formulas match files, verdicts follow the inputs, and TensorFlow's writer agrees."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from formatbench.claims import decoding, overhead, shapes, values
from formatbench.claims.record_sizes import RecordSizeMeter, write_records
from formatbench.claims.suite import SIZE_CLAIMS
from formatbench.reports.commands.claims import format_claims_json


@pytest.fixture(scope="module")
def findings(tmp_path_factory):
    meter = RecordSizeMeter(tmp_path_factory.mktemp("claims"))
    return {number: experiment(meter) for number, experiment in SIZE_CLAIMS.items()}


def test_verdicts(findings):
    verdicts = "holds holds depends holds holds fails holds depends depends fails"
    assert " ".join(finding.verdict for finding in findings.values()) == verdicts


@pytest.mark.parametrize("number", SIZE_CLAIMS)
def test_every_prediction_is_exact(findings, number):
    measured_key = "as_float32" if number == 10 else "bytes"
    pairs = [
        (case[measured_key if key == "predicted" else key.removesuffix("_predicted")], case[key])
        for cases in findings[number].measured.values()
        for case in cases
        for key in case
        if key.endswith("predicted")
    ]
    assert pairs
    assert all(measured == predicted for measured, predicted in pairs)


def test_both_byte_orders_are_shown(findings):
    (cases,) = findings[10].measured.values()
    assert [case["as_float32"] for case in cases] == ["-1.8440715e+18", "-3.3360025e-13"]


@pytest.mark.parametrize(
    ("experiment", "inputs", "verdict"),
    [
        (
            overhead.evaluate_csv_ratio,
            {"widths": [1], "cells": {"d": overhead.CELL_GENERATORS["digits"]}},
            "holds",
        ),
        (
            overhead.evaluate_csv_ratio,
            {"widths": [9], "cells": {"f": overhead.CELL_GENERATORS["full floats"]}},
            "fails",
        ),
        (values.evaluate_small_integers, {"values": [0, 5]}, "fails"),
        (values.evaluate_negative_integers, {"values": [-1, 1]}, "depends"),
        (shapes.evaluate_variable_lengths, {"skews": [0], "dtype": "<i8"}, "fails"),
        (shapes.evaluate_image_shapes, {"sides": [64]}, "holds"),
        (shapes.evaluate_image_shapes, {"sides": [4]}, "fails"),
        (decoding.evaluate_decoded_sizes, {"sources": ["thumbs"]}, "holds"),
        (values.evaluate_float_reinterpretation, {"data": bytes(4)}, "holds"),
    ],
)
def test_another_input_changes_the_verdict(tmp_path, findings, experiment, inputs, verdict):
    finding = experiment(RecordSizeMeter(tmp_path), **inputs)
    assert finding.verdict == verdict != findings[finding.id].verdict


def test_another_writer_changes_the_verdict(tmp_path):
    def write_key_once(path, rows):
        write_records(path, [rows[0], *[{"": np.array([7])}] * (len(rows) - 1)])

    assert overhead.evaluate_key_names(RecordSizeMeter(tmp_path, write_key_once)).verdict == "fails"


@pytest.mark.needs("tensorflow")
def test_tensorflows_writer_gives_the_same_sizes(tmp_path, findings):
    script = Path(__file__).with_name("tensorflow_writer.py")
    process = subprocess.run([sys.executable, script, tmp_path], capture_output=True, text=True, check=True)
    assert json.loads(process.stdout) == json.loads(
        format_claims_json([findings[number] for number in range(1, 9)])
    )
