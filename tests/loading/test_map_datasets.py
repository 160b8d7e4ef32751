"""`Dataset` against `ImageFolder`, and `DetectionDataset` against what torchvision's detectors require."""

import pickle

import numpy as np
import pytest
from PIL import Image

import formatbench
from formatbench import InputError, UnsupportedError
from formatbench.core import extra_fields
from formatbench.core.sample import Sample
from loader_stores import create_store, make_numbered_samples

pytestmark = pytest.mark.needs("torchvision")


def test_dataset_gives_what_image_folder_gives(tmp_path):
    import torch
    from torchvision import datasets, transforms

    from formatbench.torch import Dataset

    noise = np.random.default_rng(0).integers(0, 256, (20, 24, 3), np.uint8)
    for index, name in enumerate(["train/cat/0.jpg", "train/dog/1.jpg", "val/cat/2.jpg", "val/dog/3.png"]):
        (path := tmp_path / "files" / name).parent.mkdir(parents=True)
        Image.fromarray(noise[index:]).convert("L" if index == 2 else "RGB").save(path)
    formatbench.convert(tmp_path / "files", tmp_path / "store", "raw")
    functions = transforms.Compose([transforms.Resize((8, 9)), transforms.ToTensor()]), float
    expected = datasets.ImageFolder(tmp_path / "files/val", *functions)
    actual = pickle.loads(pickle.dumps(Dataset(tmp_path / "store", *functions, split="val")))
    for name in "classes", "class_to_idx", "targets":
        assert getattr(actual, name) == getattr(expected, name)
    batches = [list(torch.utils.data.DataLoader(dataset, 2)) for dataset in (actual, expected)]
    torch.testing.assert_close(*batches, rtol=0, atol=0)
    with pytest.raises(InputError, match="split="):
        Dataset(tmp_path / "store")


@pytest.mark.parametrize(("mode", "suffix"), [("RGB", "jpg"), ("L", "jpg"), ("RGB", "png")])
def test_crops_of_a_lazy_image_equal_those_of_the_file(tmp_path, mode, suffix):
    from formatbench.torch import Dataset

    boxes, decode_counts = [(3, 37, 50, 70), (5, 9, 21, 33), (-2, 1, 60, 9), (0.6, 1, 8, 9.4)], []

    def crop_image(image):
        crops = [np.asarray(image.crop(box)) for box in boxes]
        decode_counts.append(getattr(image, "decode_count", None))
        return [*crops, np.asarray(pickle.loads(pickle.dumps(image)))]

    (path := tmp_path / f"files/a.{suffix}").parent.mkdir()
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (70, 50, 3), np.uint8)).convert(mode).save(path)
    formatbench.convert(path.parent, tmp_path / "store", "raw")
    dataset, expected = Dataset(tmp_path / "store", crop_image), crop_image(Image.open(path).convert("RGB"))
    np.testing.assert_equal([dataset[0][0], dataset[0][0]], [expected] * 2)
    assert decode_counts == [None, 3, 1]


def test_dataset_reads_tensors_respects_a_subclass_and_needs_random_access(tmp_path):
    from formatbench.torch import Dataset

    class IndexedDataset(Dataset):
        def __getitem__(self, index):
            return super().__getitem__(index)[0].size, index

    samples = make_numbered_samples(3)
    dataset = IndexedDataset(create_store(tmp_path / "tensors", samples, "float32"))
    assert (dataset.__getitems__([2]), dataset.classes) == ([((10, 8), 2)], ["0", "1", "2"])
    with pytest.raises(UnsupportedError, match="only be read in order"):
        Dataset(create_store(tmp_path / "stream", samples, "tfrecord:compression=gzip"))


def test_detection_targets_have_no_empty_boxes_and_labels_from_one(tmp_path):
    import torch
    from torchvision import transforms
    from torchvision.transforms import v2

    from formatbench.torch import DetectionDataset

    pixels, boxes = np.full((20, 20, 3), 51, np.uint8), [(6, 6, 6, 9), (0, 0, 2, 2), (6, 7, 9, 12)]
    samples = [
        Sample("a", pixels, pixels.shape, 0, boxes, [2, 1, 0], {"crowd": [False, False, True]}),
        Sample("b", pixels, pixels.shape, 0, [], [], {"crowd": []}),
    ]
    store = create_store(tmp_path / "store", samples, extras={"crowd": extra_fields.STANDARD_FIELDS["crowd"]})
    assert DetectionDataset(store)[0][1]["labels"].tolist() == [2, 1]
    (image, target), (_, empty_target) = DetectionDataset(store, v2.CenterCrop(10))
    torch.testing.assert_close(image, torch.full((3, 10, 10), 0.2))
    expected = {"boxes": [[1.0, 2.0, 4.0, 7.0]], "labels": [1], "iscrowd": [1], "area": [15.0]}
    torch.testing.assert_close(
        target, {key: torch.tensor(v) for key, v in expected.items()} | {"image_id": 0}
    )
    assert (empty_target["boxes"].shape, empty_target["labels"].dtype) == ((0, 4), torch.int64)
    with pytest.raises(InputError, match="cannot move boxes"):
        DetectionDataset(store, transforms.CenterCrop(10))[0]
