"""Ground truth that is rebuilt from a store alone scores predictions as the original COCO file does."""

import copy
import json

import numpy as np
import pytest

import formatbench
from formatbench.conversion import convert_dataset
from formatbench.formats.registry import parse_format
from formatbench.images import masks
from formatbench.sources.open_source import SourceOptions, open_dataset
from source_files import list_installed_formats, make_image_bytes

coco_masks = pytest.importorskip("pycocotools.mask", reason="pip install pycocotools")
from pycocotools.coco import COCO  # noqa: E402
from pycocotools.cocoeval import COCOeval  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

# The float32 format stores only tensors, so images have the tensor size and are not resized.
WIDTH, HEIGHT, KEYPOINT_COUNT = 200, 150, 17


def make_annotation(rng, index, image_id):
    side = rng.choice([20, 60, 120]) * rng.uniform(0.9, 1.1, 2)
    corner = rng.uniform(0, [WIDTH, HEIGHT] - side)
    polygons = [(corner + rng.random((rng.integers(4, 9), 2)) * side).round(1) for _ in range(1 + index % 2)]
    segmentation = [polygon.ravel().tolist() for polygon in polygons]
    rle = coco_masks.merge(coco_masks.frPyObjects(segmentation, HEIGHT, WIDTH))
    if index % 5 == 0:
        segmentation = masks.encode_rle(coco_masks.decode(rle) > 0)
    elif index % 7 == 0:
        segmentation = {"size": rle["size"], "counts": rle["counts"].decode()}
    points = np.column_stack(
        [(corner + rng.random((KEYPOINT_COUNT, 2)) * side).round(), rng.integers(0, 3, KEYPOINT_COUNT)]
    )
    category = int(rng.choice([1, 1, 13, 90]))
    points[(points[:, 2] == 0) | (category != 1)] = 0
    return {
        "id": 900_100_000_000 + index,
        "image_id": image_id,
        "category_id": category,
        "bbox": [*corner.round(2).tolist(), *side.round(2).tolist()],
        "area": float(coco_masks.area(rle)) + 0.123,
        "iscrowd": int(index % 5 == 0),
        "segmentation": segmentation,
        "keypoints": points.ravel().astype(int).tolist(),
        "num_keypoints": int(np.count_nonzero(points[:, 2])),
    }


def build_coco_index(dataset):
    coco = COCO()
    coco.dataset = copy.deepcopy(dataset) | {"info": {}}
    coco.createIndex()
    return coco


def make_predictions(rng, ground_truth):
    """Return `ground_truth` shifted so that some predictions fall on each side of every threshold."""
    coco, results = build_coco_index(ground_truth), {"bbox": [], "segm": [], "keypoints": []}
    for record in ground_truth["annotations"] * 2:
        common = {"image_id": record["image_id"], "category_id": record["category_id"], "score": rng.random()}
        shift = rng.normal(0, 0.04 * record["bbox"][2], 2)
        shifted = np.roll(coco.annToMask(record), (shift / 2).round().astype(int), (1, 0))
        points = np.reshape(record["keypoints"], (-1, 3)) + np.array([*shift, 0])
        results["bbox"].append(common | {"bbox": [*(record["bbox"][:2] + shift), *record["bbox"][2:]]})
        results["segm"].append(common | {"segmentation": coco_masks.encode(np.asfortranarray(shifted))})
        results["keypoints"].append(common | {"keypoints": points.ravel().tolist()})
    return results


def compute_scores(ground_truth, predicted):
    stats_by_kind = {}
    for kind, results in predicted.items():
        coco = build_coco_index(ground_truth)
        evaluation = COCOeval(coco, coco.loadRes(copy.deepcopy(results)), kind)
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
        stats_by_kind[kind] = evaluation.stats.tolist()
    return stats_by_kind


def rebuild_ground_truth(directory):
    samples, images, annotations = formatbench.open(directory), [], []
    for sample in samples:
        height, width, _ = sample["size"].tolist()
        images.append({"id": sample["source_id"], "height": height, "width": width})
        for box, (x0, y0, x1, y1) in enumerate(sample["boxes"].tolist()):
            points = sample["keypoints"][box]
            annotations.append(
                {
                    "id": int(sample["annotation_id"][box]),
                    "image_id": sample["source_id"],
                    "category_id": int(sample["category_id"][box]),
                    "bbox": [x0, y0, x1 - x0, y1 - y0],
                    "area": float(sample["area"][box]),
                    "iscrowd": int(sample["crowd"][box]),
                    "segmentation": sample["rle"][box]
                    or [polygon.ravel().tolist() for polygon in sample["polygons"][box]],
                    "keypoints": points.ravel().tolist(),
                    "num_keypoints": int(np.count_nonzero(points[:, 2])),
                }
            )
    categories = samples.schema["category_id"].meaning.about["categories"]
    return {"images": images, "annotations": annotations, "categories": categories}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    directory, rng = tmp_path_factory.mktemp("coco"), np.random.default_rng(0)
    images = [
        {"id": 1000 - 7 * n, "file_name": f"{n}.jpg", "width": WIDTH, "height": HEIGHT} for n in range(7)
    ]
    person = {"id": 1, "name": "person", "keypoints": [f"point {n}" for n in range(KEYPOINT_COUNT)]}
    ground_truth = {
        "images": images,
        "annotations": [make_annotation(rng, n, images[n % 6]["id"]) for n in range(36)],
        "categories": [
            person,
            {"id": 13, "name": "sign"},
            {"id": 50, "name": "unused"},
            {"id": 90, "name": "brush"},
        ],
    }
    for record in images:
        (directory / record["file_name"]).write_bytes(make_image_bytes(WIDTH, HEIGHT, seed=record["id"]))
    (directory / "annotations.json").write_text(json.dumps(ground_truth))
    predicted = make_predictions(rng, ground_truth)
    expected = compute_scores(ground_truth, predicted)
    assert all(0.1 < stats[0] < 0.9 for stats in expected.values())
    return directory, ground_truth, predicted, expected


@pytest.mark.parametrize("text", [*list_installed_formats(), "tfrecord:keys=object-detection"])
@pytest.mark.slow
def test_scores_are_those_of_the_original_file(tmp_path, original, text):
    directory, ground_truth, predicted, expected = original
    convert_dataset(
        open_dataset(str(directory), SourceOptions(strict=True)), tmp_path / "store", *parse_format(text)
    )
    actual = rebuild_ground_truth(tmp_path / "store")
    assert actual["categories"] == ground_truth["categories"]
    assert compute_scores(actual, predicted) == expected


def test_masks_match_pycocotools(original):
    coco, mismatch_count, covered_count = build_coco_index(ground_truth := original[1]), 0, 0
    for record in ground_truth["annotations"]:
        expected, shape = coco.annToMask(record) > 0, record["segmentation"]
        if isinstance(shape, dict):
            assert np.array_equal(masks.decode_rle(shape), expected)
        else:
            actual = masks.rasterize_instance(
                (HEIGHT, WIDTH), [np.reshape(outline, (-1, 2)) for outline in shape]
            )
            mismatch_count, covered_count = (
                mismatch_count + (actual != expected).sum(),
                covered_count + expected.sum(),
            )
    # pycocotools first rounds each point to a fifth of a pixel.
    assert mismatch_count < 0.03 * covered_count
