import hashlib
import os
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from formatbench.core.batch import Batch
from formatbench.core.columns import get_column_arrays
from formatbench.errors import InputError
from formatbench.images.codec import decode_image
from formatbench.sources.builtin import BUILT_IN, is_photos_available, open_builtin, open_recipe

RECIPES = Path(__file__).parents[2] / "datasets"
SAMPLE_COUNTS = {"digits": 300, "thumbs": 300, "scenes": 6, "clips": 3, "photos": 6}
NAMES = list(BUILT_IN)


def read_all(dataset):
    return Batch.join(list(dataset.iter_batches()))


def compute_digest(batch):
    arrays = [array for column in batch.columns.values() for array in get_column_arrays(column)]
    return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()


@pytest.mark.parametrize("name", NAMES)
def test_samples_have_every_field_and_agree_with_the_info(name):
    dataset = open_builtin(name, SAMPLE_COUNTS[name])
    batch, info = read_all(dataset), dataset.info
    assert (info.name, info.samples) == (name, SAMPLE_COUNTS[name])
    assert info.form == ("pixels" if name in ("digits", "thumbs") else "encoded")
    assert "generated" in info.notes[0]
    assert [(field, get_column_arrays(column)[0].dtype.name) for field, column in batch.columns.items()] == [
        ("id", "int64"),
        ("name", "uint8"),
        ("image", "uint8"),
        ("size", "int32"),
        ("label", "int64"),
        ("boxes", "float32"),
        ("classes", "int64"),
    ]
    assert batch["id"].tolist() == list(range(SAMPLE_COUNTS[name]))
    assert len(set(batch["name"].to_text())) == SAMPLE_COUNTS[name]
    assert set(batch["label"]) <= set(range(-1, len(info.label_names)))
    assert set(batch["classes"].values) <= set(range(len(info.class_names)))
    assert np.array_equal(batch["boxes"].offsets, batch["classes"].offsets)
    for image, size, boxes in zip(batch["image"], batch["size"], batch["boxes"], strict=True):
        for frame in image if name == "clips" else [image]:
            assert (frame if info.form == "pixels" else decode_image(frame)).shape == tuple(size)
        assert (boxes[:, :2] >= 0).all()
        assert (boxes[:, :2] < boxes[:, 2:]).all()
        assert (boxes[:, 2:] <= size[1::-1]).all()


@pytest.mark.parametrize("name", NAMES)
def test_a_sample_depends_on_its_seed_and_id_alone(name):
    dataset, fewer = open_builtin(name, SAMPLE_COUNTS[name]), SAMPLE_COUNTS[name] * 9 // 10
    batch = read_all(dataset)
    assert compute_digest(read_all(dataset)) == compute_digest(batch)
    assert compute_digest(read_all(open_builtin(name, fewer))) == compute_digest(batch.slice(0, fewer))
    assert compute_digest(read_all(open_builtin(name, fewer, seed=-1))) != compute_digest(
        batch.slice(0, fewer)
    )


def test_other_processes_make_the_same_bytes_without_importing_scikit_image():
    names = NAMES
    script = (
        "import runpy, sys; tests = runpy.run_path(sys.argv[1])\n"
        "for name in sys.argv[2:]: print(tests['compute_digest'](tests['read_all']("
        "tests['open_builtin'](name, 2))))\n"
        "assert 'skimage' not in sys.modules"
    )
    expected = [compute_digest(read_all(open_builtin(name, 2))) for name in names]
    for hash_seed in "12":
        environment = os.environ | {"PYTHONHASHSEED": hash_seed}
        printed = subprocess.check_output([sys.executable, "-c", script, __file__, *names], env=environment)
        assert printed.decode().split() == expected


@pytest.mark.parametrize(("name", "samples"), [("digits", 1000), ("thumbs", 300), ("scenes", 15)])
@pytest.mark.slow
def test_memory_stays_flat_when_a_dataset_grows_tenfold(name, samples, monkeypatch):
    monkeypatch.setattr("formatbench.core.sample.STREAM_BYTES", 1 << 18)
    peaks = []
    for count in (samples, 10 * samples):
        tracemalloc.start()
        try:
            assert sum(map(len, open_builtin(name, count).iter_batches())) == count
            peaks.append(tracemalloc.get_traced_memory()[1])
        finally:
            tracemalloc.stop()
    assert peaks[1] < 1.3 * peaks[0]


def test_default_sizes():
    assert [open_builtin(name).info.samples for name in BUILT_IN[:4]] == [60_000, 50_000, 2000, 200]


def test_bad_requests_are_refused():
    with pytest.raises(InputError, match=r"no built-in dataset 'mnist'\. Choose from digits, thumbs"):
        open_builtin("mnist")
    for samples in (0, -3, 10**12):
        with pytest.raises(InputError, match="thumbs: cannot make"):
            open_builtin("thumbs", samples)


def test_photos_without_scikit_image_name_the_remedy(monkeypatch):
    monkeypatch.setitem(sys.modules, "skimage", None)
    assert not is_photos_available()
    with pytest.raises(InputError, match="pip install scikit-image"):
        open_builtin("photos")


@pytest.mark.parametrize(
    ("name", "count", "labels", "classes"),
    [("coco-like", 118_000, 0, 80), ("imagenet-like", 1_280_000, 1000, 1000)],
)
def test_shipped_recipes(name, count, labels, classes):
    path = RECIPES / f"{name}.toml"
    full, part = open_recipe(path).info, open_recipe(path, 4)
    assert (full.name, full.samples, full.population, full.root) == (name, count, None, path)
    assert (len(full.label_names), len(full.class_names)) == (labels, classes)
    assert (len(read_all(part)), part.info.population) == (4, count)
