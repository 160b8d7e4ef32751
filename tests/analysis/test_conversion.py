import shlex
from pathlib import Path

import pytest
from PIL import Image
from typer.testing import CliRunner

import formatbench
from forks import use_fork_server
from formatbench.analysis.verdict.conversion import build_convert_command
from formatbench.benchmark.sources import compute_working_directory_depth
from formatbench.cli.app import app
from formatbench.results.schema import Request
from runs import TinyDataset, make_result, make_training_case, run_benchmark


def build_command(label="raw", layout="voc", population=None, depth=0, **request):
    result = make_result(make_training_case(label, 100), population=population, working_directory_depth=depth)
    result.request, result.datasets[0].layout = Request(**request), layout
    return build_convert_command(result, result.datasets[0], result.stores[0])


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"layout": "generated"}, "cells cells-raw -f raw --samples 1000"),
        ({"layout": "generated", "population": 5000, "sources": ("a.toml",)}, "a.toml cells-raw -f raw"),
        ({"sources": ("-x",), "label": "hdf5:chunk=1 #2"}, "./-x cells-raw -f hdf5:chunk=1"),
        ({"sources": ("*.tfrecord",), "depth": 1}, "'*.tfrecord' ../cells-raw -f raw"),
        ({"source_options": {"shape": [28, 28], "samples": 9}}, "cells cells-raw -f raw --shape 28x28"),
    ],
)
def test_the_command_repeats_all_but_the_subset(arguments, expected):
    assert build_command(**arguments) == f"formatbench convert {expected}"


@pytest.mark.parametrize(
    ("source", "working_directory"),
    [("it's $HOME", "."), (".", "it's $HOME"), ("../../it's $HOME", "it's $HOME/notes")],
)
def test_the_command_runs_and_converts_the_whole_source(tmp_path, monkeypatch, source, working_directory):
    (tmp_path / "it's $HOME" / "notes").mkdir(parents=True)
    for index in range(5):
        Image.new("RGB", (20, 20), (index, 0, 0)).save(tmp_path / "it's $HOME" / f"{index}.png")
    monkeypatch.chdir(tmp_path / working_directory)
    options = {"samples": 2, "strict": True}
    command_line = build_command(
        "raw:form=tensor #2",
        depth=compute_working_directory_depth(Path(source)),
        sources=(source,),
        source_options=options,
        tensor_size=(8, 16),
    )
    assert CliRunner().invoke(app, shlex.split(command_line)[1:]).exit_code == 0
    with formatbench.open(tmp_path / "cells-raw") as store:
        assert len(store) == 5
        assert next(iter(store.batches(5)))["image"].shape == (5, 8, 16, 3)


@use_fork_server()
def test_the_command_names_the_measured_size_of_tensors_with_an_exact_spec(tmp_path):
    result = run_benchmark(
        tmp_path, TinyDataset("varying"), formats=("float32:exact=16",), access=("sequential",)
    )
    command_line = build_convert_command(result, result.datasets[0], result.stores[0])
    assert command_line.endswith("--size 224x224")
