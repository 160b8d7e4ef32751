"""Write the files of today's release that every later one must open.

    python tests/release/make_fixtures.py tests/release/fixtures/NAME

The folder must be new. Once released it is never remade: a new version of a file gets a folder of its own.
The stores are in one archive, since git keeps neither empty folders nor the holes of a sparse file.
"""

import io
import json
import shlex
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from formatbench.collation.batch_builder import build_batch
from formatbench.conversion import convert_dataset
from formatbench.core.extra_fields import STANDARD_FIELDS, create_keypoint_spec
from formatbench.core.field_roles import FieldSpec
from formatbench.core.sample import Sample
from formatbench.core.schema import TensorSettings
from formatbench.errors import UnsupportedError
from formatbench.formats.registry import is_plugin, list_format_names, parse_format
from formatbench.sources.dataset import Dataset, DatasetInfo

FORM_OF = {
    "encoded": "encoded",
    "clips": "encoded",
    "pixels": "pixels",
    "varying": "pixels",
    "tensor": "tensor",
    "annotated": "encoded",
    "annotated-pixels": "pixels",
}
# Each role, and each count of values that a sample can have.
EXTRAS = {
    **{
        key: STANDARD_FIELDS[key]
        for key in ("split", "mask", "polygons", "rle", "captions", "labels", "crowd", "area")
    },
    "keypoints": create_keypoint_spec(2, ("left_eye", "right_eye")),
    "taken at": FieldSpec("number", "optional", "float64"),
    "notes": FieldSpec("json"),
    "sound": FieldSpec("blob"),
}
NAMES = ("a.jpg", "", "画像 2", "folder/b c.png", "e")
LABEL_NAMES, CLASS_NAMES = ("day", "night"), ("cat", "dog", "émeu")
# Beside each format's defaults, the options that lay the bytes out in another way.
LAYOUTS = (
    *(
        "tfrecord:keys=object-detection",
        "tfrecord:boxes=padded,pixels=int64",
        "tfrecord:boxes=bytes,shards=2",
    ),
    *("tfrecord:compression=gzip,pixels=float", "tfrecord:compression=zlib", "tfrecord:index=false"),
    *("float32:byte_order=big", "jpeg:annotations=json"),
    *("hdf5:layout=vlen", "hdf5:compression=gzip,chunk=2", "hdf5:compression=lzf"),
    *("webdataset:shard=2", "parquet:row_group=2,compression=zstd,checksum=true", "arrow:batch=2"),
    *("zarr:chunk=2,compression=zstd,checksum=true", "arrayrecord:group=2,compression=zstd"),
    "lance:compression=zstd",
    *(f"{name}:preset=stock" for name in ("webdataset", "lmdb", "parquet", "lance", "zarr", "arrayrecord")),
)
COMMANDS = {
    "result.json": "run thumbs --samples 256 -f raw -f tfrecord --access shuffled,buffered --deliver tensor "
    "--workers 1,2 --batch-size 32 --step-time 1ms --need 20000 --no-report",
    "tune.json": "tune scenes --samples 48 --size 32x32 -f raw --workers 1 --budget 30s --no-report",
    "loader.json": "loader data.py:batches --arg work=4000 --base-arg work=1000 --seconds 0.05",
}
RESIZED = "convert scenes resized --samples 5 -f raw:exact=16x12,fit=letterbox,codec=webp"
LOADER = "def batches(work):\n    return ([sum(range(work))] * 4 for _ in range(50))\n"


def make_sample(kind, index):
    size = (4, 6, 3) if kind in ("pixels", "tensor") else (4 + index, 9 - index, 3)
    pixels = ((np.arange(np.prod(size)) * 7 + index * 31) % 256).astype(np.uint8).reshape(size)
    if kind == "clips":
        image = [encode_image(pixels + frame, "JPEG") for frame in range(1 + index % 3)]
    elif kind == "encoded":
        image = encode_image(pixels, "PNG" if index == 3 else "JPEG")
    elif kind == "annotated":
        image = encode_image(pixels, ("JPEG", "WEBP", "AVIF", "PNG")[index % 4])
    else:
        image = (pixels.astype(np.float32) - 128) / 64 if kind == "tensor" else pixels
    boxes = [[0.25 * box, 0.5 + box, 2.75 + index / 8, 3.5] for box in range(index % 3)]
    classes = [(index + box) % 3 for box in range(len(boxes))]
    extras = make_extras(kind, index, pixels[..., 0] % 4, len(boxes)) if "annotated" in kind else {}
    return Sample(NAMES[index], image, size, index % 3 - 1, boxes, classes, extras)


def make_extras(kind, index, mask, boxes):
    rle = {"size": list(mask.shape), "counts": [3, 4, mask.size - 7]}
    return {
        "split": "val" if index == 2 else "train",
        "mask": None if index == 3 else encode_image(mask, "PNG") if kind == "annotated" else mask,
        "polygons": [[[[0.1, 0.5], [2.7, 0.5 + box], [1.3, 3.5]]] * (box + 1) for box in range(boxes)],
        "rle": [rle if box else None for box in range(boxes)],
        "captions": ["an émeu", "two\nlines"][: index % 3],
        "labels": list(range(index % 3)),
        "crowd": [bool(box) for box in range(boxes)],
        "area": [2.1 + box for box in range(boxes)],
        "keypoints": [[[1.5, 2.25 + box, 2], [0, 0, 0]] for box in range(boxes)],
        "taken at": index / 3 if index % 2 else None,
        "notes": {"tags": ["a", index]},
        "sound": bytes(range(index + 1)),
    }


def encode_image(pixels, codec):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, codec, optimize=True)
    return file.getvalue()


class Written(Dataset):
    def __init__(self, kind):
        self.kind, self.samples = kind, [make_sample(kind, index) for index in range(len(NAMES))]
        self.info = DatasetInfo(kind, "generated", FORM_OF[kind], len(NAMES), None, LABEL_NAMES, CLASS_NAMES)
        self.info.extras = EXTRAS if "annotated" in kind else {}
        if kind == "tensor":
            self.info.tensor = TensorSettings(4, 6, (128.0,) * 3, (64.0,) * 3)

    def iter_batches(self):
        yield build_batch(self.samples, same_size=self.kind in ("pixels", "tensor"), extras=self.info.extras)

    def get_expected_values(self):
        """Taken from the samples themselves, never from a reader."""
        rows = [
            {
                "id": index,
                "name": sample.name,
                "image": to_json_value(sample.image),
                "size": sample.size,
                "label": sample.label,
                "boxes": sample.boxes,
                "classes": sample.classes,
                **{key: to_json_value(value) for key, value in sample.extras.items()},
            }
            for index, sample in enumerate(self.samples)
        ]
        return {
            "form": self.info.form,
            "label_names": LABEL_NAMES,
            "class_names": CLASS_NAMES,
            "samples": rows,
        }


def to_json_value(value):
    """A field of a sample as JSON holds it."""
    if isinstance(value, list):
        return [to_json_value(item) for item in value]
    return value.hex() if isinstance(value, bytes) else value.tolist() if hasattr(value, "tolist") else value


def write_stores(datasets, directory):
    """Yields the name of each, `KIND/FORMAT`."""
    for dataset in datasets:
        (directory / dataset.kind).mkdir()
        for text in (*(name for name in list_format_names() if not is_plugin(name)), *LAYOUTS):
            name, format = parse_format(text)
            store = f"{dataset.kind}/{text.replace(':', ',')}"
            if dataset.info.form in format.abilities.forms:
                try:
                    convert_dataset(dataset, directory / store, name, format)
                    yield store
                except UnsupportedError as error:
                    print(f"Left out {store}: {error}")


def clear_owner(member):
    member.uid = member.gid = member.mtime = 0
    member.uname = member.gname = ""
    return member


def run_commands(directory):
    (directory / "data.py").write_text(LOADER)
    for name, command in COMMANDS.items():
        arguments = [sys.executable, "-m", "formatbench", *shlex.split(command), "-o", name]
        completed = subprocess.run(arguments, cwd=directory, capture_output=True, text=True)
        # The loader is slowed on purpose, so that its file holds a decision.
        if completed.returncode != (name == "loader.json"):
            sys.exit(
                f"formatbench {command} exited with "
                f"{completed.returncode}:\n{completed.stdout}{completed.stderr}"
            )
        yield name, json.loads((directory / name).read_text().replace(sys.executable, "python"))


def main(target):
    if target.exists():
        sys.exit(f"{target} exists. If it was never released, delete it first.")
    datasets = [Written(kind) for kind in FORM_OF]
    with tempfile.TemporaryDirectory() as scratch:
        stores = list(write_stores(datasets, Path(scratch)))
        files = dict(run_commands(Path(scratch)))
        subprocess.run([sys.executable, "-m", "formatbench", *RESIZED.split()], cwd=scratch, check=True)
        files["stores.json"] = {
            "stores": stores,
            "kinds": {item.kind: item.get_expected_values() for item in datasets},
        }
        target.mkdir(parents=True)
        with tarfile.open(target / "stores.tar.xz", "w:xz") as archive:
            for store in (*stores, "resized"):
                archive.add(Path(scratch, store), store, filter=clear_owner)
    for name, content in files.items():
        (target / name).write_text(json.dumps(content, separators=(",", ":")) + "\n")
    size_bytes = sum(file.stat().st_size for file in target.iterdir())
    print(f"Wrote {len(stores)} stores and {len(COMMANDS)} results, {size_bytes:,} bytes in all.")


if __name__ == "__main__":
    main(Path(sys.argv[1])) if len(sys.argv) == 2 else sys.exit(__doc__)
