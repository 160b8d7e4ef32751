"""`formatbench.inspect`, `run`, `tune` and `convert`, called from Python."""

import dataclasses
import inspect
import json
import pydoc
import re
import shlex
import subprocess
import sys
from pathlib import Path
from typing import Annotated, get_type_hints

import numpy as np
import pytest
import typer
from typer.testing import CliRunner

import formatbench
import saved_runs
from forks import use_fork_server
from formatbench.api.call import begin_call
from formatbench.api.shared_options import declare_count
from formatbench.api.source import SourceKeywords
from formatbench.cli.app import app
from formatbench.cli.flags import add_flags
from formatbench.formats.raw import Raw
from formatbench.results.file import encode_result, load_result
from formatbench.sources.options import SourceOptions
from formatbench.tfrecord import serialize_example
from formatbench.tfrecord.framing import frame_payload
from runs import BAD_FORMAT_PREFIX, make_case, make_result
from source_files import make_image_bytes, make_voc_xml, write_files

TINY = {"samples": 20, "quick": True, "no_report": True}


@pytest.fixture(autouse=True)
def cells(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for index in range(6):
        write_files(
            tmp_path / "cells",
            {f"{index}.jpg": make_image_bytes(seed=index), f"{index}.xml": make_voc_xml(("a", 1, 1, 9, 9))},
        )
    return tmp_path / "cells"


@pytest.mark.parametrize("name", ["inspect", "run", "tune", "convert"])
def test_every_flag_is_a_keyword(name):
    flags = {max(item.opts, key=len) for item in typer.main.get_command(app).commands[name].params}
    keywords = {*inspect.signature(getattr(formatbench, name)).parameters, *SourceKeywords.__annotations__}
    keywords |= {"format"} if "formats" in keywords else set()
    missing = {flag.lstrip("-").replace("-", "_") for flag in flags} - keywords
    assert missing <= {"verbose", "json", "list", "record"}
    assert {*SourceKeywords.__annotations__, "auto_sample"} == {
        f.name for f in dataclasses.fields(SourceOptions)
    }


@pytest.mark.parametrize("name", ["inspect", "run", "tune", "convert"])
def test_help_and_type_hints_work_on_the_annotated_signatures(name):
    function = getattr(formatbench, name)
    assert "source_options" in pydoc.render_doc(function)
    assert get_type_hints(function)["return"].__name__ in ("Inspection", "Result", "Samples")


def test_importing_everything_does_not_hide_pythons_inspect():
    assert ("inspect" in formatbench.__all__, "tune" in formatbench.__all__) == (False, True)


def test_inspect_gives_what_the_command_prints(cells, tmp_path, capsys):
    inspection = formatbench.inspect(cells, preview="sheet.png")
    assert (capsys.readouterr().out, (tmp_path / "sheet.png").exists()) == ("", True)
    assert f"{inspection}\n" == saved_runs.run_in_process("inspect", cells, cwd=tmp_path).stdout
    assert inspection.summary == json.loads(
        saved_runs.run_in_process("inspect", cells, "--json", cwd=tmp_path).stdout
    )
    assert inspection.to_pandas()["classes"].tolist() == [["a"]] * 6


def test_inspect_describes_the_records_of_a_tfrecord_file(tmp_path):
    (tmp_path / "a.tfrecord").write_bytes(
        frame_payload(serialize_example({"image/encoded": [make_image_bytes()]}))
    )
    inspection = formatbench.inspect("a.tfrecord")
    assert f"{inspection}\n" == saved_runs.run_in_process("inspect", "a.tfrecord", cwd=tmp_path).stdout
    assert "image/encoded" in repr(inspection).partition("\n\n")[2]
    assert "image/encoded" in json.dumps(inspection.summary["records"])


def test_a_loader_takes_an_open_store_with_its_split(cells):
    store = formatbench.convert(cells, "store", "raw", make_splits={"train": 0.5, "val": 0.5})
    val = formatbench.open("store", split="val")
    for samples, split in ((store, "all"), (val, None)):
        ids = [
            index for batch in formatbench.Loader(samples, 2, size=8, split=split) for index in batch["id"]
        ]
        assert ids == [sample["id"] for sample in samples]
    assert 0 < len(ids) < len(store)


@pytest.mark.parametrize(
    ("directory", "size", "message"),
    [(None, None, "folder takes a path"), ("store", 0, "--size"), ("store", np.array([0, 4]), "--size")],
)
def test_convert_does_not_take_a_bad_value_for_none_at_all(cells, directory, size, message):
    with pytest.raises(formatbench.InputError, match=message):
        formatbench.convert(cells, directory, "raw", size=size)


def test_missing_metric_is_nan(tmp_path):
    (tmp_path / "r.json").write_bytes(encode_result(make_result(make_case("raw", [300]))))
    result = formatbench.Result("r.json")
    assert np.isnan(result.to_pandas()[["samples_per_second_low", "epoch_bytes"]]).all(axis=None)
    assert isinstance(result.verdict, formatbench.Verdict)


def test_convert_opens_its_store(cells, tmp_path):
    store = formatbench.convert(
        cells,
        tmp_path / "store",
        "raw:exact=8x4",
        make_splits={"train": 0.5, "val": 0.5},
        mean=(0.2, 0.4, 1),
        std=[0.5] * 3,
    )
    assert (len(store), store.schema.image_shape, store.schema.tensor.mean) == (6, (4, 8, 3), (51, 102, 255))
    assert set(formatbench.open("store").schema.splits) == {"train", "val"}


@use_fork_server()
def test_run_returns_what_it_saved_and_records_a_command_that_asks_for_the_same(tmp_path, capsys):
    keywords = {
        "cache": "warm",
        "deliver": ["tensor"],
        "size": (8, 4),
        "max_size": 10**9,
        "need": np.int64(5),
    }
    result = formatbench.run("digits", formats=["raw", BAD_FORMAT_PREFIX + "Crashing"], **keywords, **TINY)
    assert (capsys.readouterr().out, result.report, result.failed) == ("", None, True)
    saved, table = load_result(result.path), result.to_pandas().query("format == 'raw'")
    assert saved.request.tensor_size == (4, 8)
    assert table["bytes"].tolist() == [saved.stores[0].bytes] * len(table) != []
    assert table["samples_per_second"].iloc[0] == saved.reads[0].trials[0].rate
    assert result.verdict == saved.verdict[0]
    assert repr(formatbench.Result(result.path)) == repr(result)
    assert "FAILED" in repr(result)
    resumed = saved_runs.run_in_process(
        *shlex.split(saved.command)[1:], "--resume", "-o", result.path, cwd=tmp_path
    )
    assert "had finished" in resumed.stderr


def test_a_dry_run_lists_its_cases_and_writes_nothing(tmp_path):
    result = formatbench.run("digits", formats="raw", workers=[1, 2], dry_run=True, samples=2000)
    assert (result.path, set(result.to_pandas()["workers"]), "In all" in repr(result)) == (None, {1, 2}, True)
    assert [path.name for path in tmp_path.iterdir()] == ["cells"]


def test_tune_reads_python_values_as_the_command_reads_its_flags(monkeypatch, tmp_path):
    def record_request(request, *_, search, **__):
        requests.append((request, search))
        raise formatbench.InputError

    requests, model = [], f"{make_image_bytes.__code__.co_filename}:make_image_bytes"
    monkeypatch.setattr("formatbench.api.execution.execute_request", record_request)
    keywords = {"size": (64, 32), "budget": 90, "workers": 2, "min_agreement": 0.95}
    keywords["full_size"] = "5000 samples"
    with pytest.raises(formatbench.InputError):
        formatbench.tune(
            "cells", model=make_image_bytes, prices={"storage": 0.5}, fields=[], no_images=True, **keywords
        )
    flags = (
        "--size 64x32 --budget 1m30s --workers 2 --min-agreement 95% --full-size 5000 --prices storage=0.5"
    )
    flags += " --fields none --no-images"
    saved_runs.run_in_process("tune", "cells", "--model", model, *flags.split(), cwd=tmp_path)
    assert requests[0] == requests[1]


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"rounds": 0}, "--rounds is 0"),
        ({"batch_size": 2.5}, "whole number"),
        ({"samples": "many"}, "whole number"),
        ({"need": "fast"}, "--need is fast"),
        ({"size": (1, 2, 3)}, "--size"),
        ({"budget": -1}, "above zero"),
        ({"report": False}, "no_report=True"),
        ({"transform": lambda sample: sample}, "file of its own"),
        ({"formats": ["rae"]}, "Did you mean"),
        ({"formats": []}, "formats is empty"),
        ({"formats": [Raw()]}, "takes text"),
        ({"workers": map(int, "12")}, "Pass a list"),
        ({"quick": "no"}, "True or False"),
        ({"timeout": 0.1}, "--timeout is 0.1"),
        ({"dir": 3}, "takes a path"),
    ],
)
def test_a_bad_value_raises_before_any_work(keywords, message, tmp_path):
    with pytest.raises(formatbench.InputError, match=message):
        formatbench.run("cells", **keywords)
    assert [path.name for path in tmp_path.iterdir()] == ["cells"]


def test_one_declaration_gives_a_keyword_its_flag_help_and_parser():
    def export(
        max_side: Annotated[int | None, declare_count("Images", "Of the long side.", field="side")] = None,
    ):
        parsed.append(begin_call(export, {"max_side": max_side}))

    parsed, command = [], typer.Typer(rich_markup_mode=None)
    command.command("export")(add_flags(export)(lambda **keywords: export(**keywords)))
    assert "--max-side N  Of the long side." in re.sub(
        r"  +", "  ", CliRunner().invoke(command, ["--help"]).output
    )
    CliRunner().invoke(command, ["--max-side", "640"])
    export(np.int64(640))
    assert [(call.command, values) for call, values in parsed] == [
        ("formatbench export --max-side 640", {"side": 640})
    ] * 2


@pytest.mark.parametrize("function", [formatbench.run, formatbench.tune])
def test_the_recorded_command_gives_the_same_values_as_the_call(function):
    keywords = {"size": (64, 32), "budget": 0.25, "max_size": 10**9, "workers": [2, 1], "need": 2400.5}
    keywords |= {"formats": ["raw", "hdf5:chunk=1,64"], "shape": (4, 2), "make_splits": {"a": 0.5, "b": 0.5}}
    keywords |= {"output": Path("a b.json"), "no_report": True, "fields": []}
    if function is formatbench.tune:
        keywords |= {"model": make_image_bytes, "min_agreement": 0.95, "prices": {"storage": 1e-5}}
    call, expected = begin_call(function, keywords)
    command = typer.main.get_command(app).commands[function.__name__]
    _, actual = begin_call(function, command.make_context("", shlex.split(call.command)[2:]).params)
    assert {name: actual[name] for name in expected} == expected


def test_an_unknown_keyword_is_a_type_error():
    with pytest.raises(TypeError, match="Did you mean 'samples'"):
        formatbench.inspect("cells", sample=3)
    with pytest.raises(TypeError, match="Did you mean 'formats'"):
        formatbench.run("cells", format="raw")


def test_sources_that_would_be_misread_are_refused(cells):
    # Each of the first two would otherwise stand for the default datasets.
    for sources, message in ((cells.glob("*"), "Pass a list"), ([], "is empty"), ([np.ones(3)], "ndarray")):
        with pytest.raises(formatbench.InputError, match=message):
            formatbench.run(sources, dry_run=True)
    with pytest.raises(formatbench.InputError, match="type Samples"):
        formatbench.inspect(formatbench.convert(cells, "store", "raw"))


def test_a_full_size_needs_its_unit():
    with pytest.raises(formatbench.InputError, match="Name its unit"):
        formatbench.tune("cells", full_size=150 * 10**9)


def test_a_choice_with_a_numbered_label_can_be_converted(tmp_path):
    record = make_result(make_case("raw", [300] * 6), make_case("raw #2", [900] * 6))
    (tmp_path / "r.json").write_bytes(encode_result(record))
    verdict = formatbench.Result("r.json").verdict
    assert (verdict.leaders, verdict.choice) == (("raw #2",), "raw")
    assert len(formatbench.convert("cells", "store", verdict.choice)) == 6


def test_the_choice_of_an_earlier_release_has_the_options_of_its_command(tmp_path):
    content = json.loads((Path(__file__).parents[1] / "release/fixtures/v1/result.json").read_text())
    content["verdict"][0] |= {"choice": "mds #2", "command": "formatbench convert a b -f mds:columns=jpeg"}
    (tmp_path / "r.json").write_text(json.dumps(content))
    assert formatbench.Result("r.json").verdicts[0].choice == "mds:columns=jpeg"


def test_a_file_that_is_loaded_for_its_function_cannot_start_a_run(tmp_path):
    code = "import formatbench\ndef same(sample): return sample\nformatbench.run('cells', dry_run=True)"
    (tmp_path / "unguarded.py").write_text(code)
    with pytest.raises(formatbench.InputError, match="as it is imported"):
        formatbench.run("cells", through="loader", transform="unguarded.py:same", dry_run=True)


@pytest.mark.slow
def test_a_script_needs_no_guard(tmp_path):
    (tmp_path / "script.py").write_text(
        "import formatbench\nprint('once')\n"
        "formatbench.convert('cells', 'store', 'raw', scheduler='local', jobs=1)\n"
        "print(formatbench.run('cells', formats='raw', cache='warm', quick=True, no_report=True).failed)"
    )
    process = subprocess.run([sys.executable, "script.py"], capture_output=True, text=True)
    assert process.stdout == "once\nFalse\n", process.stderr
