"""`photos`: crops of the freely licensed color photographs in scikit-image's wheel."""

import importlib.util
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from formatbench.collation.batch_builder import stream_batches
from formatbench.core.batch import Batch
from formatbench.core.sample import Sample
from formatbench.errors import DamagedError, InputError
from formatbench.images.codec import decode_image, encode_jpeg
from formatbench.sources.dataset import DatasetInfo
from formatbench.sources.synthetic.dataset import GeneratedDataset, format_sample_name
from formatbench.sources.synthetic.objects import ObjectSampler
from formatbench.sources.synthetic.recipe import Boxes
from formatbench.sources.synthetic.stable_random import StableRandom

# Label and file. Gray photographs are left out: as RGB they would compress twice as well as color.
PHOTOGRAPHS = {
    "astronaut": "astronaut.png",
    "cat": "chelsea.png",
    "coffee": "coffee.png",
    "galaxies": "hubble_deep_field.jpg",
    "rocket": "rocket.jpg",
    "tissue": "ihc.png",
}
_REINSTALL = "Run `pip install --force-reinstall scikit-image`, or use `scenes`."


def find_photo_directory() -> Path | None:
    """Return the photographs' directory if it is complete, without the cost of importing scikit-image."""
    spec = importlib.util.find_spec("skimage")
    for package in (spec and spec.submodule_search_locations) or ():
        directory = Path(package, "data")
        if all((directory / file).is_file() for file in PHOTOGRAPHS.values()):
            return directory
    return None


def open_photos(samples: int, seed: int) -> GeneratedDataset:
    directory = find_photo_directory()
    if directory is None:
        raise InputError(
            "`photos` needs the photographs that come with scikit-image, and they are not installed. "
            "Run `pip install scikit-image`, or use `scenes`."
        )
    info = DatasetInfo(
        "photos",
        "generated",
        "encoded",
        samples,
        label_names=tuple(PHOTOGRAPHS),
        class_names=tuple(f"part of {label}" for label in PHOTOGRAPHS),
        notes=[
            f"The images are crops of {len(PHOTOGRAPHS)} real photographs. "
            "The boxes are generated, and mark no objects."
        ],
    )
    return GeneratedDataset(info, partial(_generate_batches, directory, samples, seed))


def _generate_batches(directory: Path, samples: int, seed: int) -> Iterator[Batch]:
    originals = [_load_image(directory / file) for file in PHOTOGRAPHS.values()]
    sampler = ObjectSampler(Boxes(count=(1, 60), mean=6, empty=0.05, size=(0.04, 0.5)), class_count=1)
    return stream_batches(_generate_sample(originals, sampler, seed, index) for index in range(samples))


def _load_image(path: Path) -> Image.Image:
    try:
        return Image.fromarray(decode_image(path.read_bytes()))
    except (OSError, DamagedError) as error:
        raise DamagedError(f"{path}: {error}. {_REINSTALL}") from error


def _generate_sample(originals: list[Image.Image], sampler: ObjectSampler, seed: int, index: int) -> Sample:
    rng = StableRandom("photos", seed, index)
    label = rng.draw_integer(0, len(originals) - 1)
    crop = _make_random_crop(rng, originals[label])
    objects = sampler.sample_objects(rng, crop.width, crop.height)
    return Sample(
        format_sample_name(index, ".jpg"),
        encode_jpeg(np.asarray(crop)),
        (crop.height, crop.width, 3),
        label,
        [scene_object[:4] for scene_object in objects],
        [label] * len(objects),
    )


def _make_random_crop(rng: StableRandom, original: Image.Image) -> Image.Image:
    """Return a random crop of `original`, slightly downscaled, with a random exposure.

    Unscaled crops would share whole rows of pixels, which a compressor with a long window would find.
    """
    reduction = rng.draw_uniform(1.02, 1.15)
    width = min(rng.draw_triangular(400, 600), int(original.width / reduction * rng.draw_uniform(0.9, 1)))
    height = min(rng.draw_triangular(300, 450), int(original.height / reduction * rng.draw_uniform(0.9, 1)))
    left = rng.draw_uniform(0, original.width - width * reduction)
    top = rng.draw_uniform(0, original.height - height * reduction)
    area = (left, top, left + width * reduction, top + height * reduction)
    crop = original.resize((width, height), Image.Resampling.LANCZOS, area)
    if rng.draw_unit() < 0.5:
        crop = crop.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    exposure, levels = rng.draw_uniform(0.95, 1.15), np.arange(256)
    curves = [levels * exposure * rng.draw_uniform(0.95, 1.05) + rng.draw_uniform(0, 6) for _ in range(3)]
    return crop.point(np.concatenate(curves).clip(0, 255).astype(int).tolist())
