"""Round trips through the libraries that are too heavy for CI: `python tests/makers/round_trip.py NAME...`.

For `mds` and `litdata`, run it where formatbench, mosaicml-streaming and litdata are installed. It has each
library rewrite `fixtures/NAME-*`, and read our stores, with every field compared. For `recordio`, run it
where mxnet is installed: that only writes. `test_fixtures.py` then checks that we read what they wrote.
"""

import re
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import truth
from PIL import Image

ROOT = Path(__file__).parents[2]
INDICES = range(truth.COUNT)


def clear_fixture(name):
    shutil.rmtree(truth.FIXTURES / name, ignore_errors=True)
    return str(truth.FIXTURES / name)


def make_objects(index):
    return {"bbox": truth.make_boxes(index), "category": truth.classes(index)}


def write_mds():
    from streaming import MDSWriter

    scalar_columns = {"label": "int", "caption": "str", "score": "float64"}
    kinds = {
        "plain": ({"image": "jpeg", "objects": "json", "embedding": "ndarray"}, None),
        "zstd": ({"image": "bytes", "objects": "pkl", "embedding": "ndarray:float32"}, "zstd:7"),
        "pil": ({"image": "pil", "objects": "json", "embedding": "ndarray:float32:2,3"}, "gz"),
        **{
            codec: ({"image": "jpeg", "objects": "json", "embedding": "ndarray"}, codec)
            for codec in ("br", "bz2", "snappy")
        },
    }
    for kind, (columns, compression) in kinds.items():
        settings = {"columns": columns | scalar_columns, "compression": compression}
        with MDSWriter(
            out=clear_fixture(f"mds-{kind}"), size_limit=2500 if kind == "plain" else None, **settings
        ) as out:
            for index in INDICES:
                image = Image.fromarray(truth.pixels(index)) if kind == "pil" else truth.jpeg(index)
                sample = {"image": image, "objects": make_objects(index), "embedding": truth.embedding(index)}
                out.write(sample | truth.fields(index))


def make_litdata_sample(kind, index):
    import torch

    if kind == "tuple":
        return Image.open(truth.jpeg_path(index)), truth.fields(index)["label"]
    if kind == "arrow":
        return {"image": truth.jpeg(index), "objects": make_objects(index)} | truth.fields(index)
    if kind == "pil":
        image, embedding = Image.fromarray(truth.pixels(index)), torch.from_numpy(truth.embedding(index))
    else:
        image, embedding = Image.open(truth.jpeg_path(index)), truth.embedding(index)
    annotations = make_objects(index)
    if kind == "sample":
        annotations = [
            dict(zip(annotations, values, strict=True)) for values in zip(*annotations.values(), strict=True)
        ]
    return {"image": image, "objects": annotations, "embedding": embedding} | truth.fields(index)


def write_litdata():
    from litdata.streaming import Cache

    kinds = {
        **{kind: {} for kind in ("plain", "tuple", "arrow")},
        "pil": {"compression": "zstd", "compression_level": "chunk"},
        "framed": {"compression": "zstd", "compression_level": "batch", "compression_batch_size": 2},
        "sample": {"compression": "zstd", "compression_level": "sample"},
    }
    for kind, settings in kinds.items():
        cache = Cache(clear_fixture(f"litdata-{kind}"), chunk_size=3, **settings)
        for index in INDICES:
            cache[index] = make_litdata_sample(kind, index)
        cache.done()
        cache.merge()


def write_recordio():
    from mxnet import recordio

    def write_records(kind, records):
        Path(directory := clear_fixture(f"recordio-{kind}")).mkdir()
        file = recordio.MXIndexedRecordIO(f"{directory}/train.idx", f"{directory}/train.rec", "w")
        for key, label, data in records:
            file.write_idx(key, recordio.pack(recordio.IRHeader(0, label, key, 0), data))
        file.close()

    def make_detection_label(index):
        scale = np.array([truth.WIDTH, truth.HEIGHT] * 2)
        rows = [
            [class_index, *(box / scale)]
            for class_index, box in zip(truth.classes(index), truth.make_boxes(index), strict=True)
        ]
        return [4, 5, truth.WIDTH, truth.HEIGHT, *np.ravel(rows)]

    labels = [truth.fields(index)["label"] for index in INDICES]
    write_records("labels", [(index, labels[index], truth.with_mark(truth.jpeg(index))) for index in INDICES])
    write_records("boxes", [(index, make_detection_label(index), truth.jpeg(index)) for index in INDICES])
    faces = [(index + 1, [labels[index], 1], truth.jpeg(index)) for index in INDICES]
    write_records(
        "faces", [*faces, (0, [truth.COUNT + 1, truth.COUNT + 2], b""), (truth.COUNT + 1, [1, 3], b"")]
    )


def check_library_reads_stores(name, directory):
    """Compare every kind of store, sample by sample, as read by the library alone."""
    import litdata
    import streaming

    from formatbench.core.columns import Nested
    from formatbench.formats.registry import parse_format
    from formatbench.stores.manifest import Manifest
    from formatbench.stores.store import plan_manifest, write_store
    from formatbench.testing import check_format
    from formatbench.testing.datasets import SHAPES, make_dataset

    def write_and_open(path, text, dataset):
        source = Manifest(format="", options={}, dataset="", fingerprint="", schema=dataset.schema)
        write_store(path, *plan_manifest(*parse_format(text), source), dataset.iter_batches())
        call = re.search(r"`(\w+\.StreamingDataset\(.*?\))\[7\]`", (ROOT / f"formats/{name}.md").read_text())[
            1
        ]
        return eval(call.replace('"store"', repr(str(path))), {"streaming": streaming, "litdata": litdata})

    for index, shape in enumerate(SHAPES):
        dataset = make_dataset(*shape, 11, "extra fields")
        samples = list(write_and_open(directory / f"{name}-{index}", f"{name}:shard=4", dataset))
        assert sorted(sample["id"] for sample in samples) == list(range(11))
        for sample in samples:
            for field, column in dataset.all_samples.columns.items():
                actual, expected = sample[field], column[sample["id"]]
                if isinstance(column, Nested):
                    assert np.array_equal(sample[f"{field}.lengths"], expected.lengths)
                    expected = expected.values
                if isinstance(actual, str | bytes):
                    assert (actual.encode() if isinstance(actual, str) else actual) == expected.tobytes(), (
                        field
                    )
                else:
                    assert np.array_equal(actual, expected, equal_nan=True), field
    dataset = make_dataset("encoded", "varying sizes", 9)
    image = write_and_open(directory / f"{name}-jpeg", f"{name}:images=jpeg", dataset)[7]["image"]
    assert (
        list(image.size[::-1] if name == "mds" else image.shape[1:])
        == dataset.all_samples["size"][7, :2].tolist()
    )
    (plugin := directory / f"{name}_library.py").write_text(
        "from dataclasses import dataclass\n"
        "from formatbench.formats.registry import load_format_class\n"
        "@dataclass(frozen=True, kw_only=True)\n"
        f"class Library(load_format_class({name!r})):\n"
        "    use_stock_reader: bool = True\n"
    )
    outcomes = check_format(f"{plugin}:Library:shard=4", directory)
    assert all(outcome.status == "passed" for outcome in outcomes), outcomes


def check_baseline(name):
    """Check that the library's baseline returns each image that it wrote, and modifies no directory."""
    from formatbench.sources.open_source import SourceOptions, open_dataset

    for kind in {"mds": ["plain"], "litdata": ["plain", "tuple", "arrow", "framed"]}[name]:
        before = sorted((directory := truth.FIXTURES / f"{name}-{kind}").iterdir())
        baseline = open_dataset(str(directory), SourceOptions()).get_baseline()
        for index, image in zip((4, 0, 3), baseline.read_images(np.array([4, 0, 3])), strict=True):
            if isinstance(image, bytes):
                assert image == truth.jpeg(index)
            else:
                assert np.allclose(image, Image.open(truth.jpeg_path(index)), atol=8)
        assert sorted(directory.iterdir()) == before


if __name__ == "__main__":
    for name in sys.argv[1:] or ("mds", "litdata"):
        {"mds": write_mds, "litdata": write_litdata, "recordio": write_recordio}[name]()
        print(f"{name}: its library wrote the fixtures")
        if name != "recordio":
            with tempfile.TemporaryDirectory() as scratch:
                check_library_reads_stores(name, Path(scratch))
            check_baseline(name)
            print(f"{name}: its library read our stores, and every field was equal")
