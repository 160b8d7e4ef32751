"""YOLO sources give the samples, splits and annotations that Ultralytics gives."""

import io
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from formatbench.images.masks import decode_mask
from row_files import make_npy
from source_files import get_import_error, import_source, write_files

SPLIT_PATHS = "train: images/train\nval: images/val\n"
IMAGES = dict.fromkeys(["images/train/a.jpg", "images/train/b.jpg", "images/train/c.jpg", "images/val/d.jpg"])
# Importing Ultralytics patches Pillow and OpenCV, so it runs in a subprocess.
ULTRALYTICS_SCRIPT = """
import pickle
from pathlib import Path
from ultralytics.cfg import get_cfg
from ultralytics.data.build import build_yolo_dataset
from ultralytics.data import utils

utils.check_font = lambda font: None  # It would download one.
samples = {}
for task in "detect", "semantic", "depth":
    data = utils.check_det_dataset(str(Path(task, "data.yaml").resolve()), autodownload=False)
    for split in "train", "val":
        config = get_cfg(overrides={"task": task, "imgsz": 40})
        dataset = build_yolo_dataset(config, data[split], 1, data, "val")
        for index in range(len(dataset)):
            label = dataset.get_image_and_label(index)
            label["instances"].convert_bbox("xyxy")
            samples.setdefault(task, {})[Path(label["im_file"]).name] = {
                "split": split,
                "boxes": label["instances"].bboxes * (40, 20, 40, 20),
                "classes": label["cls"].ravel(),
                "mask": label.get("semantic_mask"),
                "depth": label.get("depth"),
            }
Path("expected.pickle").write_bytes(pickle.dumps(samples))
"""


def encode_png(values):
    Image.fromarray(values).save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()


def write_datasets(root):
    rng = np.random.default_rng(0)
    detect = {
        "data.yaml": "train: train.txt\nval: [images/val]\nnames: {0: ant, 1: bee, 2: cat}\n",
        "train.txt": "./images/train/a.jpg\n./images/train/b.jpg\n",
        "labels/train/a.txt": "2 0.5 0.5 0.25 0.5\n0 0.25 0.25 0.5 0.5\n",
        "labels/val/d.txt": "2 0.25 0.25 0.75 0.25 0.5 0.75\n",
    }
    mapping = "label_mapping: {-1: ignore_label, 0: ignore_label, 7: 0, 26: 1, 30: null}\n"
    semantic = {"data.yaml": f"{SPLIT_PATHS}names: [road, car]\nmasks_dir: annotations\n{mapping}"}
    for name in "train/a", "train/b", "val/d":
        semantic[f"annotations/{name}.png"] = encode_png(rng.choice(np.uint8([0, 1, 7, 26, 30]), (20, 40)))
    depth = {
        "data.yaml": f"{SPLIT_PATHS}nc: 1\nnames: [depth]\ndepth_scale: 256\n",
        "depth/train/a.png": encode_png(rng.integers(0, 9000, (20, 40), np.uint16)),
        "depth/train/b.png": encode_png(rng.integers(0, 9000, (10, 20), np.uint16)),
        "depth/val/d.npy": make_npy(rng.choice(np.float32([np.nan, 1.5, 80.25]), (20, 40))),
    }
    for task, files in {"detect": detect, "semantic": semantic, "depth": depth}.items():
        write_files(root / task, IMAGES | files)


@pytest.mark.needs("ultralytics")
def test_samples_equal_those_of_ultralytics(tmp_path, monkeypatch):
    write_datasets(tmp_path)
    monkeypatch.setenv("YOLO_OFFLINE", "1")
    monkeypatch.setenv("YOLO_CONFIG_DIR", str(tmp_path))
    subprocess.run([sys.executable, "-c", ULTRALYTICS_SCRIPT], cwd=tmp_path, check=True)
    for task, samples in pickle.loads((tmp_path / "expected.pickle").read_bytes()).items():
        for source in tmp_path / task, tmp_path / task / "data.yaml":
            actual = import_source(source)
            assert [Path(name).name for name in actual.names] == list(samples) == ["a.jpg", "b.jpg", "d.jpg"]
            assert actual.get_field("split") == [sample["split"] for sample in samples.values()]
            for index, expected in enumerate(samples.values()):
                np.testing.assert_allclose(actual.batch["boxes"][index], expected["boxes"])
                np.testing.assert_array_equal(actual.batch["classes"][index], expected["classes"])
                if task == "semantic":
                    np.testing.assert_array_equal(decode_mask(actual.batch["mask"][index]), expected["mask"])
                if task == "depth":
                    depth_scale = actual.info.extras["depth"].about["depth_scale"]
                    meters = np.divide(decode_mask(actual.batch["depth"][index], "uint16"), depth_scale)
                    np.testing.assert_array_equal(meters, expected["depth"])


@pytest.mark.parametrize(("task", "key", "fill"), [("semantic", "mask", 255), ("depth", "depth", 0)])
def test_maps_are_fields_and_an_image_without_one_is_a_loss(tmp_path, task, key, fill):
    write_datasets(tmp_path)
    result = import_source(tmp_path / task)
    assert (result.info.splits, result.info.extras[key].fill) == ({"train": 2, "val": 1}, fill)
    assert "without a mask or a depth map, skipped: 1" in get_import_error(tmp_path / task, strict=True)


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ("label_mapping: [1]", "`label_mapping` must map"),
        ("label_mapping: {1: 300}", "`label_mapping` must map"),
        ("depth_scale: 0", "`depth_scale` must be"),
        ("depth_scale: 1000", "at most 65.535 meters"),
    ],
)
def test_invalid_map_settings_are_refused(tmp_path, setting, expected):
    write_datasets(tmp_path)
    write_files(tmp_path / "depth", {"data.yaml": f"{SPLIT_PATHS}names: [depth]\n{setting}\n"})
    assert expected in get_import_error(tmp_path / "depth")
