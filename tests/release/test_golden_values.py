"""Seeded sample orders and stored bytes are those of release 0.2.0.

A saved `Loader.state_dict` depends on the orders. `golden_values.json` was recorded by running this file as a
script with that release. The stores hold raw pixels or source bytes, so no encoder's version affects them.
"""

import hashlib
import io
import json
import sys
import tempfile
from itertools import product
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import formatbench

GOLDEN_PATH = Path(__file__).with_name("golden_values.json")
SAMPLE_COUNT = 67
ORDER_FORMATS = ("raw", "tfrecord:shards=5", "tfrecord:compression=gzip,shards=5")
BYTE_FORMATS = (
    *("raw", "tfrecord", "tfrecord:keys=object-detection", "mds", "raw:form=pixels"),
    *("raw:form=pixels,short=8", "raw:form=pixels,long=9", "npy:form=pixels,exact=8x6,fit=letterbox"),
    *("tfrecord:form=pixels,exact=8x6,fit=center-crop", "raw:form=pixels,exact=8x6"),
)


def generate_samples():
    for index in range(SAMPLE_COUNT):
        height, width = 12 + index % 5, 20 - index % 7
        pixels = (np.arange(height * width * 3) * 7 + index * 31).astype(np.uint8)
        boxes = [[1.5 * box, 2.0, 9.25 + box, 11.0] for box in range(index % 3)]
        yield {
            "name": f"{index}.bmp",
            "image": encode_bmp(pixels.reshape(height, width, 3)),
            "label": index % 4,
            "boxes": boxes,
            "classes": [index % 2] * len(boxes),
            "split": "val" if index % 5 == 2 or index > 60 else "train",
        }


def encode_bmp(pixels):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "BMP")
    return file.getvalue()


def hash_json(value):
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


def compute_order_hashes(directory, format):
    formatbench.write(directory / "store", generate_samples(), format).close()
    hashes = {}
    for split, (shuffle, buffer) in product((None, "train"), ((False, None), (True, None), (True, 16))):
        order = {"shuffle": shuffle, "buffer": buffer, "seed": 7}
        if "gzip" in format and shuffle and not buffer:
            continue
        key = f"split={split} shuffle={shuffle} buffer={buffer}"
        orders = []
        with formatbench.open(directory / "store", split=split or "all") as samples:
            for epoch, (shard, shards) in product((0, 3), ((0, 1), (0, 3), (2, 3))):
                batches = samples.batches(8, epoch=epoch, shard=shard, shards=shards, **order)
                orders.append([batch["id"].tolist() for batch in batches])
        hashes[f"open {key}"] = hash_json(orders)
        orders = []
        for (rank, world_size), drop_last in product(((0, 1), (0, 3), (2, 3)), (False, True)):
            ranks = {"rank": rank, "world_size": world_size, "drop_last": drop_last, "split": split or "all"}
            augmentation = {"size": 8, "fit": "random-crop", "flip": True, "workers": 0}
            with formatbench.Loader(directory / "store", 8, **order, **ranks, **augmentation) as loader:
                loader.set_epoch(3)
                # The boxes show the seeded crops and flips.
                orders.append([(batch["id"].tolist(), batch["boxes"].values.tolist()) for batch in loader])
        hashes[f"Loader {key}"] = hash_json(orders)
    return hashes


def compute_file_hashes(directory, format):
    formatbench.write(directory / "source", generate_samples()).close()
    # The recorded manifests have the statistics of all samples, not only of the training split.
    unsplit_samples = (sample | {"split": None} for sample in generate_samples())
    with formatbench.write(directory / "unsplit", unsplit_samples) as samples:
        mean, std = np.array([samples.schema.tensor.mean, samples.schema.tensor.std]) / 255
    formatbench.convert(directory / "source", directory / "store", format, mean=list(mean), std=list(std))
    files = sorted(path for path in (directory / "store").rglob("*") if path.is_file())
    hashes = {path.name: hashlib.sha256(path.read_bytes()).hexdigest()[:16] for path in files}
    manifest = json.loads((directory / "store/manifest.json").read_text())
    return hashes | {"manifest.json": hash_json([manifest["fingerprint"], manifest["schema"]])}


CASES = {
    **{f"order {format}": (compute_order_hashes, format) for format in ORDER_FORMATS},
    **{f"bytes {format}": (compute_file_hashes, format) for format in BYTE_FORMATS},
}


@pytest.mark.parametrize("case", CASES)
def test_matches_the_recorded_values(tmp_path, case):
    compute_hashes, format = CASES[case]
    assert compute_hashes(tmp_path, format) == json.loads(GOLDEN_PATH.read_text())[case]


if __name__ == "__main__":
    values = {}
    for case, (compute_hashes, format) in CASES.items():
        with tempfile.TemporaryDirectory() as directory:
            values[case] = compute_hashes(Path(directory), format)
    json.dump(values, sys.stdout, indent=1)
