import sys

import numpy as np
import pytest
from PIL import Image

from formatbench.errors import DamagedError
from formatbench.images.codec import decode_image
from formatbench.sources.builtin import is_photos_available, open_builtin
from formatbench.sources.synthetic.photos import PHOTOGRAPHS


@pytest.fixture
def photo_directory(tmp_path, monkeypatch):
    """A fake scikit-image package, whose nth photograph is small and has the nth of six colors."""
    data = tmp_path / "skimage" / "data"
    data.mkdir(parents=True)
    (data.parent / "__init__.py").write_text("raise RuntimeError('never imported')")
    for bits, file in enumerate(PHOTOGRAPHS.values(), 1):
        Image.new("RGB", (120, 90), tuple(200 * (bits >> n & 1) for n in range(3))).save(data / file)
    monkeypatch.delitem(sys.modules, "skimage", raising=False)
    monkeypatch.syspath_prepend(tmp_path)
    return data


def test_crops_come_from_the_labelled_photograph_and_are_never_enlarged(photo_directory):
    batch = next(open_builtin("photos", 100).iter_batches())
    assert set(batch["label"]) == set(range(6))
    assert (batch["size"] <= (90, 120, 3)).all()
    for image, label in zip(batch["image"], batch["label"], strict=True):
        assert np.dot(decode_image(image)[0, 0] > 100, (1, 2, 4)) == label + 1


def test_a_missing_photograph_makes_photos_unavailable(photo_directory):
    assert is_photos_available()
    (photo_directory / "coffee.png").unlink()
    assert not is_photos_available()


def test_corrupt_photograph_is_named(photo_directory):
    (photo_directory / "coffee.png").write_bytes(b"not a picture")
    with pytest.raises(DamagedError, match=r"coffee\.png: .*force-reinstall scikit-image"):
        open_builtin("photos", 1).iter_batches()
