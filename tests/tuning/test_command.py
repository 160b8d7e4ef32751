"""`formatbench tune` on small real files. Nothing here depends on which plan was the fastest."""

import base64
import html
import io
import re
import shlex

import numpy as np
import pytest
from PIL import Image

import formatbench
from forks import use_fork_server
from formatbench.api import execution
from formatbench.conversion.prepared_source import PreparedSource
from formatbench.images.spec import ImageSpec
from formatbench.results.file import load_result
from formatbench.sources.open_source import SourceOptions, open_dataset
from formatbench.tuning import tune
from formatbench.tuning.fidelity import FidelityMeter, Model
from saved_runs import run_in_process as command
from searches import configure_tuning

FLAGS = ("--size", "16x16", "--workers", 1, "--batch-size", 4, "-o", "result.json", "--budget", "10m")


@pytest.fixture(autouse=True)
def brief_trials(monkeypatch):
    monkeypatch.setattr(execution, "Tuning", configure_tuning())


def write_images(directory, suffix="jpg", mode="RGB", side=96):
    (directory / "data/cat").mkdir(parents=True)
    for index in range(8):
        coarse = np.random.default_rng(index).integers(90, 160, (3, 4, 3), np.uint8)
        image = Image.fromarray(coarse).resize((side * 4 // 3, side), Image.Resampling.BICUBIC)
        image.convert(mode).save(directory / f"data/cat/{index}.{suffix}")
    return directory / "data"


def run_tune(directory, *flags, source="data"):
    process = command("tune", source, *FLAGS, *flags, cwd=directory)
    assert process.returncode == 0, process.stderr
    return process, load_result(directory / "result.json")


def load_inputs(store, **keywords):
    loader = formatbench.Loader(store, **keywords | {"shuffle": False, "dtype": "uint8"})
    return np.concatenate([batch["image"] for batch in loader]).astype(float)


@use_fork_server()
def test_the_command_and_the_loader_line_give_what_was_measured(tmp_path, monkeypatch):
    monkeypatch.setattr(execution, "Tuning", configure_tuning(measures_baseline=True))
    write_images(tmp_path)
    process, result = run_tune(tmp_path, "-f", "raw", "--prefer", "size", "--fit", "letterbox")
    [verdict] = result.verdict
    [store] = [store for store in result.stores if store.format == verdict.choice]
    assert len(process.stdout.splitlines()) <= 40
    assert "Same model inputs" in process.stdout
    assert "fit='letterbox'" in process.stdout
    arguments = shlex.split(verdict.command)
    assert command(*arguments[1:], cwd=tmp_path).returncode == 0
    assert command("convert", "data", "plain", "-f", "raw", cwd=tmp_path).returncode == 0
    errors = (
        load_inputs(tmp_path / arguments[3], **verdict.loader)
        - load_inputs(tmp_path / "plain", **verdict.loader)
    ) ** 2
    # The top two rows and the bottom two are letterbox padding.
    psnr = np.median(10 * np.log10(255**2 / errors[:, :, 2:-2].mean(axis=(1, 2, 3))))
    assert 36 <= store.fidelity.psnr_median_decibels == pytest.approx(psnr, abs=0.01)
    written = sum(path.stat().st_size for path in (tmp_path / arguments[3]).iterdir())
    # The projection leaves out only the checksums of whole files: some 30 bytes for each.
    assert 0 <= written - verdict.full_size_bytes < 500
    assert result.search.crops == []
    crop_text = re.search(r'base64,([^"]+)', (tmp_path / "result-report/report.html").read_text())[1]
    assert Image.open(io.BytesIO(base64.b64decode(html.unescape(crop_text)))).size == (16, 12)
    assert (tmp_path / "result-report/crops.png").exists()
    assert [read.driver for read in result.reads].count("baseline") == 1
    assert not list(tmp_path.glob(".formatbench-*"))


@use_fork_server()
@pytest.mark.slow
@pytest.mark.parametrize(("suffix", "mode", "side"), [("png", "RGB", 48), ("jpg", "L", 48), ("png", "L", 9)])
def test_other_image_types_get_a_plan_that_meets_min_psnr(tmp_path, suffix, mode, side):
    write_images(tmp_path, suffix, mode, side)
    _, result = run_tune(tmp_path, "-f", "raw", "--no-report", "--no-images", "--prefer", "speed")
    assert result.verdict[0].samples_per_second > 0
    assert all(store.verified and store.fidelity.psnr_median_decibels >= 36 for store in result.stores)
    assert any(store.fidelity.identical for store in result.stores)
    assert any(store.spec.resizes for store in result.stores) == (side > 16)
    assert result.search.crops == []


@use_fork_server()
@pytest.mark.slow
def test_clips_are_tuned_without_a_baseline(tmp_path):
    _, result = run_tune(tmp_path, "-f", "raw", "--no-report", "--samples", 2, source="clips")
    assert result.verdict[0].baseline is None
    assert any(store.spec.resizes and store.verified for store in result.stores)


@use_fork_server()
def test_plugin_variants_are_screened_and_a_broken_plugin_is_isolated(tmp_path):
    write_images(tmp_path, side=9)
    (tmp_path / "mine.py").write_text(
        "from dataclasses import dataclass\nfrom formatbench.formats.raw import Raw\n"
        "@dataclass(frozen=True, kw_only=True)\nclass Mine(Raw):\n    block: int = 1\n"
        "    def candidates(self, schema): return [{'block': 7}, {'nonsense': 1}]\n"
        "class Broken(Raw):\n    def write(self, *_): 1 / 0\n    def candidates(self, schema): 1 / 0\n"
    )
    _, result = run_tune(tmp_path, "-f", "mine.py:Mine", "-f", "mine.py:Broken", "--no-report")
    problems = {entry.plan.format: entry.problem for entry in result.search.screened}
    assert problems["mine.py:Mine:block=7"] is None
    assert "ZeroDivisionError" in problems["mine.py:Broken"]


@use_fork_server()
@pytest.mark.parametrize(
    "activity", [pytest.param("screening", marks=pytest.mark.slow), "confirming, round 2"]
)
def test_an_interrupted_search_is_resumed(tmp_path, monkeypatch, activity):
    write_images(tmp_path, side=9)

    def interrupt_at(self, now):
        if now == activity:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(tune.Budget, "report_progress", interrupt_at)
        process = command("tune", "data", *FLAGS, "-f", "raw", "--no-report", cwd=tmp_path)
    assert process.returncode == 130
    assert "formatbench tune --resume -o result.json --no-report" in process.stderr
    before = load_result(tmp_path / "result.json")
    assert "tune --resume" in command("run", "--resume", "-o", "result.json", cwd=tmp_path).stderr
    assert (
        "same source"
        in command("tune", "--resume", "-o", "result.json", "--min-psnr", 50, cwd=tmp_path).stderr
    )
    assert command("tune", "--resume", "-o", "result.json", "--no-report", cwd=tmp_path).returncode == 0
    after = load_result(tmp_path / "result.json")
    assert after.search.examined == before.search.examined != []
    assert all(then.trials[0] == now.trials[0] for then, now in zip(before.reads, after.reads, strict=False))
    assert {len(read.trials) for read in after.reads} == {2}


@pytest.mark.parametrize("fit", ["stretch", "letterbox", "center-crop"])
def test_exact_pixels_give_the_very_same_inputs_and_other_plans_do_not(tmp_path, fit):
    prepared = PreparedSource(open_dataset(str(write_images(tmp_path)), SourceOptions()), tmp_path)
    meter = FidelityMeter(prepared.source_store, {"size": (24, 16), "fit": fit})
    assert meter.measure(prepared.get_store(ImageSpec("pixels", exact="24x16", fit=fit)), False).identical
    assert not meter.measure(prepared.source_store, True).identical


def test_letterbox_padding_does_not_raise_the_psnr(tmp_path):
    (tmp_path / "data").mkdir()
    for index, shape in enumerate([(16, 64, 3), (64, 16, 3)] * 3):
        noise = np.random.default_rng(index).integers(0, 256, shape, np.uint8)
        Image.fromarray(noise).save(tmp_path / f"data/{index}.png")
    prepared = PreparedSource(open_dataset(str(tmp_path / "data"), SourceOptions()), tmp_path)
    store = prepared.get_store(ImageSpec("encoded", codec="jpeg", quality=50))
    # At this size, the letterboxed images are not resized.
    before, after = (
        formatbench.open(sample_store.location.path, "pixels")
        for sample_store in (prepared.source_store, store)
    )
    errors = [
        np.mean((before[index]["image"].astype(float) - after[index]["image"]) ** 2) for index in range(6)
    ]
    meter = FidelityMeter(prepared.source_store, {"size": 64, "fit": "letterbox"})
    expected = np.median(10 * np.log10(255**2 / np.array(errors)))
    assert meter.measure(store, False).psnr_median_decibels == pytest.approx(expected, abs=0.01)


def test_fidelity_is_of_the_same_random_crops_and_counts_what_the_model_says(tmp_path):
    prepared = PreparedSource(open_dataset(str(write_images(tmp_path)), SourceOptions()), tmp_path)
    fine, coarse = (prepared.get_store(ImageSpec("pixels", short=side)) for side in (64, 1))

    def measure_fidelity(store, output):
        model = Model(
            "m",
            lambda batch: batch["image"][:, 0].reshape(len(batch["id"]), 4, -1).mean(axis=2) - 0.5,
            output,
        )
        return FidelityMeter(prepared.source_store, {"size": 16, "fit": "random-crop"}, model).measure(
            store, False
        )

    assert (
        measure_fidelity(fine, "scores").psnr_p5_decibels
        > 45
        > 36
        > measure_fidelity(coarse, "scores").psnr_median_decibels
    )
    assert (
        measure_fidelity(fine, "scores").agreement == 1 > 0.6 > measure_fidelity(coarse, "scores").agreement
    )
    assert (
        measure_fidelity(fine, "embeddings").agreement
        > 0.99
        > 0.9
        > measure_fidelity(coarse, "embeddings").agreement
    )


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("1 / 0", "ZeroDivisionError"),
        ("[1, 2, 3]", "of shape (3,) for 8"),
        ("batch['id'] / 3", "names no prediction"),
    ],
)
def test_a_model_that_cannot_be_used_stops_the_search_at_its_first_batch(tmp_path, body, message):
    write_images(tmp_path)
    (tmp_path / "model.py").write_text(f"def predict(batch): return {body}")
    process = command("tune", "data", *FLAGS, "--model", "model.py:predict", cwd=tmp_path)
    assert process.returncode == 2
    assert message in process.stderr
    assert "screening" not in process.stderr


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--fit crop", "--fit cannot be 'crop'"),
        ("--min-psnr nan", "--min-psnr is nan"),
        ("--min-psnr -1", "--min-psnr is -1"),
        ("--budget 10", "--budget is '10'"),
        ("--full-size 14M", "--full-size is '14M'"),
        ("--full-size 0", "--full-size is '0'"),
        ("--prices storage=$1", "--prices cannot have 'storage=$1'"),
        ("--prices disk=1", "--prices cannot have 'disk=1'"),
        ("--model absent.py:fn", "there is no file absent.py"),
        ("--min-agreement 90%", "Add --model"),
        ("--model m.py:f --min-agreement 120%", "at most 100%"),
        ("--model m.py:f --model-output logits", "cannot be 'logits'"),
        ("-f raw:short=8", "tune chooses how images are stored"),
        ("-f rwa", "Did you mean 'raw'"),
        ("--report r --no-report", "contradict"),
        ("--resume", "no interrupted run"),
    ],
)
def test_bad_options_are_refused_before_the_source_is_opened(tmp_path, flags, message):
    process = command("tune", "no-such-data", *flags.split(), cwd=tmp_path)
    assert (process.returncode, list(tmp_path.iterdir())) == (2, [])
    assert message in process.stderr


def test_a_format_that_holds_only_tensors_is_refused_before_the_search(tmp_path):
    write_images(tmp_path)
    process = command("tune", "data", "-f", "float32", cwd=tmp_path)
    assert (process.returncode, list(tmp_path.rglob("*.json"))) == (2, [])
    assert "holds only tensors" in process.stderr


def test_nothing_is_written_into_the_source(tmp_path):
    write_images(tmp_path)
    process = command("tune", "data", "--dir", "data/scratch", cwd=tmp_path)
    assert "inside the source" in process.stderr
    assert [path.name for path in (tmp_path / "data").iterdir()] == ["cat"]
