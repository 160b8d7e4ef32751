"""How the probe counts samples and keeps time."""

import ast
import sys
from pathlib import Path

import numpy as np
import pytest

from formatbench.regression.gate import probe
from loaders import HERE
from samples import make_batch

IMAGE, IMAGES, LABELS = np.zeros((3, 5, 5)), np.zeros((8, 3, 5, 5)), np.zeros(8, int)
TARGET = {"boxes": np.zeros((3, 4)), "labels": np.zeros(3)}


@pytest.mark.parametrize(
    ("batch", "samples"),
    [
        (IMAGES, 8),
        ((IMAGES, LABELS), 8),
        ([IMAGES, LABELS], 8),
        ([IMAGES], 8),
        ([IMAGES, IMAGES], 8),
        ((IMAGES,) * 5, 8),
        (((IMAGES, IMAGES), LABELS), 8),
        ([IMAGES, ["name"] * 8], 8),
        ({"image": IMAGES, "name": ["a"] * 8, "epoch": 3, "more": {"label": LABELS}}, 8),
        ([IMAGE] * 8, 8),
        ([(IMAGE, 1)] * 8, 8),
        ([(IMAGE, 1)] * 3, 3),
        ([TARGET] * 2, 2),
        (((IMAGE,) * 8, (TARGET,) * 8), 8),
        ([[IMAGE] * 8, [TARGET] * 8], 8),
        ([[IMAGE] * 8, [1] * 8], 8),
        (([IMAGE] * 2, [1, 2]), 2),
        ([b"jpeg"] * 8, 8),
        ((1, 2, 3), 3),
        (make_batch("pixels", 8)[0], 8),
    ],
)
def test_samples_are_counted(batch, samples):
    assert probe.build_sample_counter(batch, None)[0](batch) == samples


def test_a_short_last_batch_is_counted_as_the_first_was():
    assert probe.build_sample_counter([IMAGE] * 8, None)[0]([IMAGE] * 2) == 2


@pytest.mark.parametrize(
    "batch",
    [
        7,
        b"jpeg",
        np.float32(1),
        (IMAGE, 1),
        {"image": IMAGES, "boxes": np.zeros((20, 4))},
        (IMAGES, LABELS[:5]),
    ],
)
def test_an_ambiguous_batch_is_rejected(batch):
    with pytest.raises(probe.UnusableError, match="--count"):
        probe.build_sample_counter(batch, None)


@pytest.mark.parametrize(
    ("override", "samples"), [("5", 5), ("batch", 2), ("batch.1.boxes", 3), ("loaders:count_twice", 4)]
)
def test_the_count_can_be_overridden(override, samples):
    batch = (IMAGES, TARGET)
    assert probe.build_sample_counter(batch, override)[0](batch) == samples


def test_an_override_that_names_no_field_is_refused():
    with pytest.raises(probe.UnusableError, match=r"len\(batch\['image'\]\) does not count"):
        probe.build_sample_counter(TARGET, "batch.image")[0](TARGET)


def test_the_first_batch_of_every_epoch_is_left_out_of_the_steady_time(monkeypatch):
    clock = [0.0]

    def iter_epoch():
        for seconds in (50, 1, 1, 2):
            clock[0] += seconds
            yield [0] * 10

    monkeypatch.setattr(probe, "get_time", lambda: clock[0])
    monkeypatch.setattr(probe, "load_target", lambda _: iter_epoch)
    reader = probe.EpochReader({"target": HERE, "arguments": {}, "count": None})
    assert (reader.startup_response["ready_at"], reader.startup_response["first_at"]) == (0, 50)
    turn = reader.run_turn(at=50, samples=80, seconds=0, to_end=False, timed=True)
    assert turn == {
        "samples": 60,
        "seconds": 8,
        "batches": 6,
        "wall_seconds": 58,
        "read": 80,
        "epoch_samples": 40,
    }
    assert reader.wait_histogram == {0: 4, 69: 2}


def test_it_needs_only_the_standard_library_of_an_old_python():
    nodes = list(ast.walk(ast.parse(Path(probe.__file__).read_text(), feature_version=(3, 8))))
    names = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    names += [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    assert {name.partition(".")[0] for name in names} <= sys.stdlib_module_names
