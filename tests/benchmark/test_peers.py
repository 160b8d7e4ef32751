"""The peers: when they are planned, and that each delivers the batches of `Loader`."""

import pickle

import numpy as np
import pytest
from PIL import Image

import formatbench
from formatbench.benchmark import cases, jobs
from formatbench.benchmark.drivers import peers
from formatbench.errors import UnsupportedError
from formatbench.results.workload import LoaderSettings, ReadSettings
from formatbench.sources.baseline import ImageFilesBaseline
from formatbench.stores.store import Store
from runs import make_case

SAMPLE_COUNT = 11
RECIPES = {"fit": "random-resized-crop", "scale": (0.5, 1), "interpolation": "bicubic"}, {"fit": "letterbox"}


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("peers")
    (files := directory / "files").mkdir()
    for index, pixels in enumerate(
        np.random.default_rng(0).integers(0, 256, (SAMPLE_COUNT, 2, 3, 3), np.uint8)
    ):
        Image.fromarray(pixels).resize((200, 90 + index)).save(files / f"{index:02}.jpg")
    formatbench.convert(files, directory / "store", "raw")
    baseline = ImageFilesBaseline("your files", files, sorted(path.name for path in files.iterdir()))
    (directory / "baseline.pickle").write_bytes(pickle.dumps(baseline))
    return directory


def create_driver(driver_class, directory, loader_settings):
    settings = ReadSettings(
        access="shuffled", cache="warm", deliver="tensor", workers=2, batch_size=2, loader=loader_settings
    )
    reference = jobs.StoreReference(str(directory / "store"), "raw", {})
    job = jobs.ReadJob(
        reference,
        settings,
        0,
        0,
        0,
        0.0,
        "",
        can_evict=False,
        baseline_path=str(directory / "baseline.pickle"),
    )
    return driver_class(Store.load(directory / "store"), job, None, None)


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded:DeprecationWarning")
@pytest.mark.parametrize(
    "driver_class",
    [
        pytest.param(peers.DaliDriver, marks=pytest.mark.needs("nvidia")),
        pytest.param(peers.TorchcodecDriver, marks=pytest.mark.needs("torchcodec")),
        pytest.param(peers.SpdlDriver, marks=pytest.mark.needs("spdl")),
    ],
)
def test_a_peer_delivers_the_batches_of_the_loader(directory, driver_class):
    for recipe in RECIPES:
        settings = LoaderSettings(size=(32, 24), flip=True, **recipe)
        driver = create_driver(driver_class, directory, settings)
        # Its passes are cut short, and must leave no batch for the next epoch.
        driver.run_warmup_pass(lambda seconds: False)
        batches = [
            (batch["id"], np.array(batch["image"].tolist())) for batch in driver.iter_batches(99, None)
        ]
        driver.release_resources()
        loader = formatbench.Loader(directory / "store", 2, shuffle=True, workers=0, **settings.keywords)
        loader.set_epoch(99)
        for (ids, images), expected in zip(batches, loader, strict=True):
            assert (ids.tolist(), images.shape) == (expected["id"].tolist(), expected["image"].shape)
            assert np.abs(images - expected["image"]).mean() < 6 / 255


def test_a_peer_that_does_not_load_is_skipped(directory, monkeypatch):
    monkeypatch.setattr(peers.DaliDriver, "module_names", ["no_such_module"])
    with pytest.raises(UnsupportedError, match="No module named 'no_such_module'"):
        create_driver(peers.DaliDriver, directory, LoaderSettings())


def test_installed_peers_are_planned_unless_some_are_named(directory, monkeypatch):
    def plan_drivers(through=(), **settings):
        case = make_case("raw", [], through="loader", loader=LoaderSettings(**settings))
        planned = cases.plan_baseline_cases([case], Store.load(directory / "store").schema, "files", through)
        return {case.driver: case.reason for case in planned[1:]}

    monkeypatch.setattr(cases, "find_spec", lambda name: name != "spdl")
    assert plan_drivers() == {}
    monkeypatch.delenv("FORMATBENCH_NO_PEERS")
    assert list(plan_drivers()) == ["dali", "torchcodec"]
    assert plan_drivers(["spdl"]) == {"spdl": "spdl is not installed; pip install 'formatbench[spdl]'"}
    assert plan_drivers(transform="a.py:f") == {}
    assert plan_drivers(["dali"], transform="a.py:f") == {"dali": "dali does not run --transform"}
