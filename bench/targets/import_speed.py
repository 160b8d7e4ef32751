"""How fast datasets import: COCO against pycocotools, VOC as it grows tenfold, and an earlier release.

    pip install pycocotools
    python bench/targets/import_speed.py [--rounds 3] [--dir SCRATCH] [--against OTHER_VENV/bin/python]
    python bench/targets/import_speed.py --large 200000 [--against OTHER_VENV/bin/python]

`--large` gives the memory that each further sample takes, and the time of `run --quick` on that many files.

The datasets are generated, and kept under --dir if it is given. Each trial is a new process, timed from
start to exit, and the two sides of a ratio run back to back in alternating order.
"""

import argparse
import importlib.util
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

# COCO train2017, whose polygons have about 24 points, and BCCD.
COCO_IMAGES, COCO_BOXES, POINTS = 118_000, 860_000, 24
VOC_IMAGES, VOC_BOXES_EACH = 364, 13
SUBSET = 2000
# A file can have only so many hard links.
PHOTOS = 64

IMPORT = """
import sys
from formatbench.sources.open_source import SourceOptions, open_dataset
sample_count = int(sys.argv[2])
dataset = open_dataset(sys.argv[1], SourceOptions(samples=sample_count, strict=True))
assert sum(map(len, dataset.iter_batches())) == sample_count
"""
# Every annotation and polygon of every image, as the columns of batches. Like pycocotools, it opens no image.
ANNOTATIONS = f"""
import gc, os, sys
import numpy as np
from pathlib import Path
from formatbench.sources.detect_layout import detect_layout
from formatbench.sources.files.tree import scan_directory
from formatbench.sources.options import SourceOptions
from formatbench.collation.batch_builder import stream_batches
from formatbench.core.sample import Sample
tree = scan_directory(Path(sys.argv[1]), None)
tree.read_image = lambda image: b""
gc.disable()  # As open_dataset does, for these two steps.
_, listing, import_log = detect_layout(tree, SourceOptions())
listing.infer_metadata(every := np.arange(len(listing)), import_log)
gc.enable()
items = listing.iter_items(every)
samples = (Sample(i.name, b"", (480, 640, 3), i.label, i.boxes, i.classes, i.extras) for i in items)
points = sum(len(batch["polygons"].values) for batch in stream_batches(samples, extras=listing.extras))
assert points == {COCO_BOXES * POINTS}
os._exit(0)
"""
PYCOCOTOOLS = f"""
import os, sys
from pycocotools.coco import COCO
coco = COCO(sys.argv[1])
assert len(coco.anns) == {COCO_BOXES}
os._exit(0)  # Freeing millions of objects is not part of loading them.
"""
# As `convert` does before it writes: every annotation is read, and the first batch is made.
LISTING = """
import os, sys
from formatbench.sources.open_source import SourceOptions, open_dataset
next(iter(open_dataset(sys.argv[1], SourceOptions()).iter_batches()))
os._exit(0)
"""
QUICK = """
import sys
from formatbench.cli.app import main
source, output, formats = sys.argv[1:]
sys.argv[1:] = ["run", source, "--quick", "-f", formats, "-o", output + "/r.json", "--report", output + "/r"]
main()
"""
PHOTOGRAPHS = f"""
import sys
from PIL import Image
for number in range({PHOTOS}):
    noise = Image.effect_noise((160, 120), 40).convert("RGB")
    noise.resize((640, 480), Image.Resampling.BICUBIC).save(f"{{sys.argv[1]}}/{{number}}.jpg", quality=90)
"""


def link_photos(scratch: Path, directory: Path, count: int) -> None:
    directory.mkdir(parents=True)
    for number in range(count):
        os.link(scratch / f"{number % PHOTOS}.jpg", directory / f"{number:012}.jpg")


def make_coco(scratch: Path, directory: Path) -> None:
    """Written as a stream, since a child's peak memory starts from its parent's."""
    rng = random.Random(0)
    link_photos(scratch, directory / "train2017", COCO_IMAGES)
    polygons = [json.dumps([round(rng.uniform(0, 480), 2) for _ in range(2 * POINTS)]) for _ in range(1000)]
    with (directory / "instances_train2017.json").open("w") as file:
        file.write('{"images": [')
        for number in range(COCO_IMAGES):
            name = f"{number:012}.jpg"
            image = {"license": 1, "file_name": name, "height": 480, "width": 640, "id": number}
            image |= {"coco_url": f"http://example.org/train2017/{name}", "date_captured": "2013-11-14 11:18"}
            file.write("," * bool(number) + json.dumps(image))
        file.write('], "annotations": [')
        for number in range(COCO_BOXES):
            box = [round(rng.uniform(1, 240), 2) for _ in range(4)]
            file.write(
                f'{"," * bool(number)}{{"segmentation": [{rng.choice(polygons)}], "area": {box[2] * box[3]}, '
                f'"iscrowd": 0, "image_id": {rng.randrange(COCO_IMAGES)}, "bbox": {box}, '
                f'"category_id": {rng.randrange(80)}, "id": {number}}}'
            )
        file.write(f'], "categories": {json.dumps([{"id": n, "name": f"class {n}"} for n in range(80)])}}}')


def make_voc(scratch: Path, directory: Path, count: int) -> None:
    link_photos(scratch, directory / "JPEGImages", count)
    (directory / "Annotations").mkdir()
    box = "<bndbox><xmin>10</xmin><ymin>20</ymin><xmax>110</xmax><ymax>120</ymax></bndbox>"
    one = f"<object><name>RBC</name><pose>Unspecified</pose><difficult>0</difficult>{box}</object>\n"
    for number in range(count):
        (directory / f"Annotations/{number:012}.xml").write_text(
            f"<annotation>{one * VOC_BOXES_EACH}</annotation>"
        )


def make_others(scratch: Path, count: int) -> None:
    for layout in ("yolo", "csv", "folder"):
        link_photos(scratch, scratch / layout / "images", count)
    (scratch / "yolo/labels").mkdir()
    (scratch / "yolo/data.yaml").write_text("train: images\nnames: [cell]")
    with (scratch / "csv/boxes.csv").open("w") as table:
        table.write("filename,class,xmin,ymin,xmax,ymax\n")
        for number in range(count):
            (scratch / f"yolo/labels/{number:012}.txt").write_text("0 0.5 0.5 0.25 0.125\n" * VOC_BOXES_EACH)
            table.writelines(f"{number:012}.jpg,cell,{left},20,110,120\n" for left in range(VOC_BOXES_EACH))


def run_trial(python: object, code: str, *arguments: object) -> tuple[float, float]:
    """Seconds, and peak resident megabytes."""
    start = time.perf_counter()
    process = subprocess.Popen([str(python), "-c", code, *map(str, arguments)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("A trial failed.")
    return time.perf_counter() - start, usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)


def compare_importers(rounds: int, sides: dict[str, tuple]) -> None:
    trials: dict[str, list[tuple[float, float]]] = {name: [] for name in sides}
    for number in range(rounds):
        for name in list(sides)[:: -1 if number % 2 else 1]:
            trials[name].append(run_trial(*sides[name]))
    for name, own in trials.items():
        seconds, megabytes = map(statistics.median, zip(*own, strict=True))
        print(f"{name:<44}{seconds:7.2f} s{megabytes:8.0f} MB")
    for at, what in enumerate(("time", "memory")):
        ratios = [first[at] / second[at] for first, second in zip(*trials.values(), strict=True)]
        print(f"  ratio of {what}: {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})")


def measure_at_scale(scratch: Path, count: int, rounds: int, pythons: list[object]) -> None:
    """Memory a sample is the slope from a quarter of the samples to all, which leaves out the fixed part."""
    directories = [scratch / str(size) for size in (count // 4, count)]
    for directory in directories:
        if not directory.exists():
            directory.mkdir(parents=True)
            run_trial(sys.executable, PHOTOGRAPHS, directory)
            make_voc(directory, directory / "voc", int(directory.name))
            make_others(directory, int(directory.name))
    for python in pythons:
        print(python)
        for layout in ("yolo", "voc", "csv", "folder"):
            few, many = (run_trial(python, LISTING, directory / layout)[1] for directory in directories)
            print(f"  {layout}: {(many - few) * 1e6 / (count - count // 4):,.0f} bytes a sample", flush=True)
    for formats, python in [(formats, python) for formats in ("raw", "all") for python in pythons] * rounds:
        with tempfile.TemporaryDirectory() as output:
            seconds, _ = run_trial(python, QUICK, directories[1] / "yolo", output, formats)
        print(f"run --quick -f {formats} on {count:,} YOLO files: {seconds:.1f} s, {python}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--dir", type=Path)
    parser.add_argument("--against", type=Path, help="compare with this Python's formatbench instead")
    parser.add_argument("--large", type=int, metavar="SAMPLES")
    arguments = parser.parse_args()
    if not importlib.util.find_spec("pycocotools"):
        sys.exit("This benchmark compares with pycocotools: pip install pycocotools")
    with tempfile.TemporaryDirectory() as temporary:
        scratch = arguments.dir or Path(temporary)
        if arguments.large:
            pythons = [sys.executable, *filter(None, [arguments.against])]
            measure_at_scale(scratch, arguments.large, arguments.rounds, pythons)
            return
        coco, small, large = scratch / "coco", scratch / "voc", scratch / "voc-tenfold"
        if not large.exists():
            scratch.mkdir(parents=True, exist_ok=True)
            run_trial(sys.executable, PHOTOGRAPHS, scratch)
            make_coco(scratch, coco)
            make_voc(scratch, small, VOC_IMAGES)
            make_voc(scratch, large, 10 * VOC_IMAGES)
        if not (scratch / "csv").exists():
            make_others(scratch, 10 * VOC_IMAGES)
        if not arguments.rounds:
            return
        here = sys.executable
        if arguments.against:
            for name in ("coco", "voc-tenfold", "yolo", "csv", "folder"):
                pythons = {f"{name}, {SUBSET:,} images checked": here, "the other release": arguments.against}
                compare_importers(
                    arguments.rounds, {k: (v, IMPORT, scratch / name, SUBSET) for k, v in pythons.items()}
                )
            return
        file = coco / "instances_train2017.json"
        print(
            f"COCO: {COCO_IMAGES:,} images, {COCO_BOXES:,} boxes, {file.stat().st_size / 1e6:.0f} MB of JSON"
        )
        theirs = {"pycocotools": (here, PYCOCOTOOLS, file)}
        compare_importers(
            arguments.rounds, {"formatbench, every polygon": (here, ANNOTATIONS, coco)} | theirs
        )
        sizes = {large: 10 * VOC_IMAGES, small: VOC_IMAGES}
        compare_importers(
            arguments.rounds, {f"VOC, {n:,} images": (here, IMPORT, path, n) for path, n in sizes.items()}
        )


if __name__ == "__main__":
    main()
