"""Batches as tuples, and the messages for users who come from PyTorch's `DataLoader`."""

import pytest

from formatbench import InputError, Loader
from loader_stores import create_store, make_numbered_samples


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return create_store(tmp_path_factory.mktemp("stores") / "raw", make_numbered_samples(3))


def test_as_tuple_gives_images_and_labels_or_the_named_keys(store):
    ((images, labels),) = Loader(store, as_tuple=True)
    assert (images.shape, labels.tolist()) == ((3, 3, 8, 10), [0, 1, 2])
    ((names, boxes),) = Loader(store, as_tuple=["name", "boxes"])
    assert (names, boxes.lengths.tolist()) == (["0.jpg", "1.jpg", "2.jpg"], [0, 1, 2])


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"as_tuple": ["image", "mask"]}, "names 'mask', but a batch has only: image, id"),
        ({"as_tuple": "image"}, "must be True or keys"),
        ({"num_workers": 4}, "Write workers=4"),
        ({"pin_memory": True}, "Write device='cuda'"),
        ({"device": "cuda"}, "from formatbench.torch import Loader"),
    ],
)
def test_an_invalid_keyword_gets_a_remedy(store, keywords, message):
    with pytest.raises(InputError, match=message):
        list(Loader(store, **keywords))


def test_an_unknown_keyword_is_a_type_error(store):
    with pytest.raises(TypeError, match="'shufle'"):
        Loader(store, shufle=True)


def test_a_directory_that_is_no_store_gets_the_convert_command(tmp_path):
    (directory := tmp_path / "my images").mkdir()
    with pytest.raises(InputError, match=r"formatbench convert '.*/my images' my-store -f raw"):
        Loader(directory)
