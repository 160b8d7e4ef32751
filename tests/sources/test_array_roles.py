import pickle

import h5py
import numpy as np
import pytest

from source_files import get_import_error, import_source, make_image_bytes

IMAGES = np.random.default_rng(0).integers(0, 256, (5, 8, 8, 3), np.uint8)
GRAYSCALE = IMAGES[..., :1]
LABELS = np.array([3, 1, 4, 1, 0])


def write_hdf5(root, **arrays):
    with h5py.File(root / "data.bin", "w") as file:
        for key, array in arrays.items():
            file[key] = array
    return root / "data.bin"


def write_npz(root, **arrays):
    np.savez_compressed(root / "data.npz", **arrays)
    return root / "data.npz"


def write_npy(root, **arrays):
    for key, array in arrays.items():
        (root / key).parent.mkdir(exist_ok=True)
        np.save(root / f"{key}.npy", array)
    return root


containers = pytest.mark.parametrize("save", [write_hdf5, write_npz, write_npy])


@containers
@pytest.mark.parametrize(
    ("arrays", "expected"),
    [
        ({"images": IMAGES, "labels": LABELS, "masks": GRAYSCALE}, IMAGES),
        ({"group/stuff": IMAGES.transpose(0, 3, 1, 2), "group/kind": LABELS}, IMAGES),
        ({"X": GRAYSCALE[..., 0].astype(np.int64), "Y": np.eye(5)[LABELS]}, GRAYSCALE),
        ({"data": GRAYSCALE.reshape(5, 64) / np.float32(255), "target": LABELS[:, None] * 1.0}, GRAYSCALE),
        ({"x": np.asfortranarray(IMAGES.astype(">u2") * 257), "y": LABELS}, IMAGES),
    ],
    ids=["plain", "channels first", "grey and one-hot", "flat floats", "16-bit"],
)
def test_images_and_labels_are_inferred(tmp_path, save, arrays, expected):
    actual = import_source(save(tmp_path, **arrays))
    assert (actual.info.form, actual.labels) == ("encoded" if "x" in arrays else "pixels", LABELS.tolist())
    assert np.array_equal(actual.decoded_images, expected)


@containers
def test_splits_keep_their_own_labels(tmp_path, save):
    source = save(tmp_path, x_train=IMAGES, y_train=LABELS, x_test=IMAGES[::-1], y_test=LABELS + 10)
    assert import_source(source).info.splits == {"train": 5, "test": 5}
    actual = import_source(source, split="test", samples=2)
    rows = [int(name.rpartition(":")[2]) for name in actual.names]
    assert actual.labels == (LABELS + 10)[rows].tolist()
    assert np.array_equal(actual.batch["image"], IMAGES[::-1][rows])


def test_npy_file_finds_sibling_labels(tmp_path):
    write_npy(tmp_path, x_train=IMAGES, y_train=LABELS, x_test=IMAGES, y_test=LABELS + 10)
    assert import_source(tmp_path / "x_train.npy").labels == LABELS.tolist()


def test_normalized_floats_are_unchanged(tmp_path):
    tensor = (IMAGES - np.float32(120)) / 60
    actual = import_source(write_hdf5(tmp_path, images=tensor))
    assert (actual.info.form, actual.batch["image"].tobytes()) == ("tensor", tensor.tobytes())


@containers
def test_ambiguity_error_names_the_flag(tmp_path, save):
    source = save(
        tmp_path, left=IMAGES.reshape(5, -1), right=IMAGES, fine_labels=LABELS, coarse_labels=LABELS * 0
    )
    assert "--image-key" in get_import_error(source)
    assert "--shape 8x8x3, or 3x8x8" in get_import_error(source, image_key="left")
    assert "--label-key" in get_import_error(source, image_key="left", shape=(8, 8, 3))
    actual = import_source(source, image_key="left", shape=(8, 8, 3), label_key="fine_labels")
    assert (actual.labels, np.array_equal(actual.batch["image"], IMAGES)) == (LABELS.tolist(), True)


def test_padded_boxes(tmp_path):
    boxes = [[[1, 2, 3, 4], [0, 0, 0, 0]], [[1, 1, 2, 2], [2, 2, 3, 3]]]
    source = write_hdf5(tmp_path, images=IMAGES[:2], boxes=boxes, classes=[[7, -1], [8, 9]])
    assert "--box-format" in get_import_error(source)
    actual = import_source(source, box_format="xywh")
    assert list(actual.boxes.values()) == [[(7, 1, 2, 4, 6)], [(8, 1, 1, 3, 3), (9, 2, 2, 5, 5)]]


def test_encoded_images_of_variable_length_and_text_labels(tmp_path):
    encoded = [make_image_bytes(), make_image_bytes(8, 9, "PNG")]
    with h5py.File(tmp_path / "a.h5", "w") as file:
        rows = file.create_dataset("blobs", (2,), h5py.vlen_dtype(np.uint8))
        rows[0], rows[1] = (np.frombuffer(data, np.uint8) for data in encoded)
        file["label"] = ["dog", "cat"]
    actual = import_source(tmp_path)
    assert ([row.tobytes() for row in actual.batch["image"]], actual.labels) == (encoded, ["dog", "cat"])


def test_one_array_per_image_in_class_groups(tmp_path):
    actual = import_source(write_hdf5(tmp_path, **{"cat/tom": IMAGES[0], "dog/rex": IMAGES[1, :6]}))
    assert (actual.labels, actual.batch["size"].tolist()) == (["cat", "dog"], [[8, 8, 3], [6, 8, 3]])


@pytest.mark.parametrize("save", [write_hdf5, write_npz, lambda root, x: write_npy(root, x=x) / "x.npy"])
def test_truncated_file_is_rejected(tmp_path, save):
    path = save(tmp_path, x=IMAGES)
    path.write_bytes(path.read_bytes()[:-300])
    assert "truncated" in get_import_error(path)


def test_nothing_is_unpickled(tmp_path):
    class Marker:
        def __reduce__(self):
            return open, (str(tmp_path / "unpickled"), "w")

    objects = np.array([Marker()], object)
    assert "pickled objects" in get_import_error(write_npz(tmp_path, images=objects))
    assert "pickled objects" in get_import_error(write_npy(tmp_path, images=objects) / "images.npy")
    (tmp_path / "data_batch_1").write_bytes(pickle.dumps(Marker()))
    assert "Pickles are never read" in get_import_error(tmp_path / "data_batch_1")
    assert not (tmp_path / "unpickled").exists()


@pytest.mark.parametrize("shape", [(5,), (1, 5), (5, 1, 1, 1)])
def test_labels_in_a_separate_file(tmp_path, shape):
    for split, labels in (("test", LABELS), ("train", LABELS + 1)):
        np.savez(tmp_path / f"k-{split}-imgs.npz", IMAGES)
        np.savez(tmp_path / f"k-{split}-labels.npz", labels.reshape(shape))
        for key, array in (("x", IMAGES), ("y", labels.reshape(shape))):
            with h5py.File(tmp_path / f"level_2_{split}_{key}.h5", "w") as file:
                file[key] = array
    for layout in ("numpy", "hdf5"):
        assert import_source(tmp_path, layout=layout).labels == [*LABELS, *(LABELS + 1)]


def test_a_number_in_a_name_is_a_shard_only_among_several(tmp_path):
    assert import_source(write_npy(tmp_path, images_64=IMAGES, labels=LABELS)).labels == LABELS.tolist()
    assert import_source(write_npy(tmp_path, images_65=IMAGES)).labels == [None] * 10


def test_external_datasets_are_reported_and_not_read_as_zeros(tmp_path):
    path = write_hdf5(tmp_path, train_images=IMAGES, val_images=h5py.ExternalLink("gone.h5", "images"))
    layout = h5py.VirtualLayout(IMAGES.shape, IMAGES.dtype)
    layout[:] = h5py.VirtualSource("gone.h5", "images", IMAGES.shape)
    with h5py.File(path, "a") as file:
        file.create_virtual_dataset("test_images", layout)
    actual = import_source(path)
    assert np.array_equal(actual.batch["image"], IMAGES)
    assert actual.has_warning("in other files, skipped: 2 (data.bin/test_images, data.bin/val_images)")


@containers
def test_other_arrays_with_a_row_for_each_image_are_fields(tmp_path, save):
    hot = np.array([[1, 0, 1], [0, 0, 0], [0, 1, 0], [0, 1, 1], [1, 0, 0]])
    extra_arrays = {"train_masks": GRAYSCALE, "train_age": LABELS / 2, "train_city": np.array([b"Oslo"] * 5)}
    actual = import_source(save(tmp_path, train_images=IMAGES, train_labels=hot, **extra_arrays), strict=True)
    assert np.array_equal(actual.get_field("mask"), GRAYSCALE[..., 0])
    assert (actual.get_field("age"), actual.get_field("city")) == ([1.5, 0.5, 2, 0.5, 0], ["Oslo"] * 5)
    assert (actual.labels, actual.get_field("labels")) == ([0, None, 1, 1, 0], [[0, 2], [], [1], [1, 2], [0]])


def test_an_array_that_is_no_field_is_refused_by_strict(tmp_path):
    assert "data.bin/mean" in get_import_error(
        write_hdf5(tmp_path, images=IMAGES, mean=np.zeros(3)), strict=True
    )
