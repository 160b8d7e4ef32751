"""Files that earlier releases wrote still open, and give what they were given."""

import json
import tarfile
from functools import partial
from pathlib import Path
from unittest import mock

import msgspec
import pytest

import formatbench
from formatbench.formats.registry import is_plugin, list_format_names
from formatbench.results.file import load_result
from formatbench.results.loader_gate import LoaderResult
from formatbench.results.saved import load_run
from formatbench.results.schema import SCHEMA_VERSION
from formatbench.storage.local.location import LocalLocation
from formatbench.stores import file_list
from formatbench.stores.manifest import read_manifest
from release.make_fixtures import to_json_value
from saved_runs import run_in_process as command
from source_files import list_installed_formats

VERSIONS = sorted((Path(__file__).parent / "fixtures").iterdir())
EXPECTED = {version: json.loads((version / "stores.json").read_text()) for version in VERSIONS}
IMAGE_TYPES = {"pixels": "uint8", "tensor": "float32"}
every_version = pytest.mark.parametrize("version", VERSIONS, ids=lambda version: version.name)
since_tune = pytest.mark.parametrize("version", VERSIONS[1:], ids=lambda version: version.name)


def format_of(store):
    return Path(store).name.partition(",")[0]


def select_written_keys(actual, written):
    """What was found, less the keys that have been added since the file was written."""
    if isinstance(written, dict):
        return {key: select_written_keys(actual[key], value) for key, value in written.items()}
    return (
        [select_written_keys(*pair) for pair in zip(actual, written, strict=True)]
        if isinstance(written, list)
        else actual
    )


def assert_result_keeps_values(path, written):
    """Check that loading `path` keeps every value of `written`. A store's `lossy` is now in `losses`."""
    actual = json.loads(msgspec.json.encode(load_result(path)))
    for store in actual["stores"]:
        store["lossy"] = [loss["description"] for loss in store["losses"]]
    assert select_written_keys(actual, written) == written | {"schema": SCHEMA_VERSION}


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    directory = tmp_path_factory.mktemp("released")
    for version in VERSIONS:
        with tarfile.open(version / "stores.tar.xz") as archive:
            archive.extraction_filter = getattr(tarfile, "data_filter", None)
            archive.extractall(directory / version.name)
    return directory


def test_the_first_release_left_a_store_of_each_of_its_formats():
    formats = {format_of(store) for store in EXPECTED[VERSIONS[0]]["stores"]}
    assert len(formats) == 13
    assert formats <= {name for name in list_format_names() if not is_plugin(name)}


@pytest.mark.parametrize(
    ("version", "store"),
    [(version, store) for version in VERSIONS for store in EXPECTED[version]["stores"]],
    ids=lambda value: getattr(value, "name", value),
)
def test_a_store_gives_every_field_of_every_sample(unpacked, version, store):
    if format_of(store) not in list_installed_formats():
        pytest.skip(f"the library of {format_of(store)} is not installed")
    expected, directory = EXPECTED[version]["kinds"][Path(store).parent.name], unpacked / version.name / store
    manifest = json.loads((directory / "manifest.json").read_text())
    with formatbench.open(directory) as samples:
        schema, actual, expected_sample = samples.schema, list(samples), expected["samples"]
        assert list(read_manifest(LocalLocation(directory)).lossy) == manifest["lossy"]
        if manifest["options"].get("index") is not False:
            actual, expected_sample = (
                actual + [samples[index] for index in (4, 0, 2)],
                expected_sample + [expected_sample[n] for n in (4, 0, 2)],
            )
    rows = [{field: to_json_value(value) for field, value in sample.items()} for sample in actual]
    if rounded := manifest["lossy"]:
        assert all(step.startswith("boxes rounded") for step in rounded)
        for row, truth in zip(rows, expected_sample, strict=True):
            assert row["boxes"] == [pytest.approx(box, rel=1e-6) for box in truth["boxes"]]
            row["boxes"] = truth["boxes"]
    assert select_written_keys(rows, expected_sample) == expected_sample
    assert {(sample["boxes"].dtype.name, sample["classes"].dtype.name) for sample in actual} == {
        ("float32", "int64")
    }
    if schema.form in IMAGE_TYPES:
        assert {sample["image"].dtype.name for sample in actual} == {IMAGE_TYPES[schema.form]}
    described = json.loads(msgspec.json.encode(schema))
    assert select_written_keys(described, manifest["schema"]) == manifest["schema"]
    assert all(described[key] == expected[key] for key in ("form", "label_names", "class_names"))
    if "checksums" in manifest:
        assert command("verify", directory, cwd=unpacked).returncode == 0


@since_tune
def test_a_resized_store_keeps_its_spec_and_its_original_sizes(unpacked, version):
    with formatbench.open(unpacked / version.name / "resized", deliver="pixels") as samples:
        assert [sample["image"].shape for sample in samples] == [(12, 16, 3)] * 5
        assert [sample["original_size"].tolist() for sample in samples][:2] == [[532, 317, 3], [302, 555, 3]]


@since_tune
def test_a_search_keeps_every_value_and_its_answer(version, tmp_path):
    written = json.loads((version / "tune.json").read_text())
    assert_result_keeps_values(version / "tune.json", written)
    assert written["search"]
    completed = command("report", version / "tune.json", "-o", "out", cwd=tmp_path)
    assert completed.returncode == 0, completed.stderr
    assert written["verdict"][0]["choice"] in (tmp_path / "out/report.md").read_text()


@pytest.mark.parametrize(
    ("version", "kind"),
    [(version, kind) for version in VERSIONS for kind in EXPECTED[version]["kinds"]],
    ids=lambda value: getattr(value, "name", value),
)
def test_the_same_samples_still_have_the_same_fingerprint(unpacked, tmp_path, version, kind):
    old = unpacked / version.name / kind / "raw"
    completed = command("convert", old, "new", "-f", "hdf5", cwd=tmp_path)
    assert completed.returncode == 0, completed.stderr
    before, after = (json.loads((store / "manifest.json").read_text()) for store in (old, tmp_path / "new"))
    assert before["fingerprint"] == after["fingerprint"]
    with formatbench.open(old) as first, formatbench.open(tmp_path / "new") as second:
        assert first.schema.extras_fingerprint == second.schema.extras_fingerprint


@every_version
def test_a_result_file_keeps_every_value(version):
    written = json.loads((version / "result.json").read_text())
    assert_result_keeps_values(version / "result.json", written)
    assert {(read["access"], read["workers"]) for read in written["reads"]} >= {
        ("buffered", 2),
        ("shuffled", 1),
    }
    assert written["verdict"][0]["choice"]


@every_version
def test_a_loader_result_keeps_every_value(version):
    written = json.loads((version / "loader.json").read_text())
    assert (
        select_written_keys(msgspec.to_builtins(msgspec.convert(written, LoaderResult)), written) == written
    )
    (case,) = load_run(version / "loader.json").cases.values()
    assert case.seconds == pytest.approx(
        [item["seconds"] / item["samples"] for item in written["head"]["trials"]]
    )


@every_version
@pytest.mark.slow
def test_a_result_file_still_makes_its_report(version, tmp_path):
    completed = command("report", version / "result.json", "-o", "out", cwd=tmp_path)
    assert completed.returncode == 0, completed.stderr
    assert {".html", ".md", ".csv", ".png"} <= {file.suffix for file in (tmp_path / "out").iterdir()}
    written = json.loads((version / "result.json").read_text())
    for text in (
        completed.stdout,
        *((tmp_path / "out" / name).read_text() for name in ("report.html", "report.md")),
    ):
        assert "formatbench convert thumbs" in text
        assert all(store["format"] in text for store in written["stores"])


@every_version
def test_overwrite_recognizes_exactly_the_files_of_each_store(unpacked, version, monkeypatch):
    """The names follow from the format too, for a store whose checksums are absent or corrupt."""
    monkeypatch.setattr(file_list, "read_file_checksums", mock.Mock(side_effect=formatbench.InputError))
    for manifest_path in (unpacked / version.name).glob("*/*/manifest.json"):
        names = (location := LocalLocation(manifest_path.parent)).list()
        monkeypatch.setattr(location, "list", partial(list, [*names, "mine.bin", "images/mine.jpg"]))
        assert file_list.list_store_files(location) == {*names, "manifest.checksums"}, location
