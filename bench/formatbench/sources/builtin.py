"""Open generated datasets: the built-in ones, and recipes."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from formatbench.errors import InputError
from formatbench.sources.dataset import Dataset
from formatbench.sources.synthetic.digits import open_digits
from formatbench.sources.synthetic.photos import find_photo_directory, open_photos
from formatbench.sources.synthetic.recipe import MAX_SAMPLES, read_recipe
from formatbench.sources.synthetic.scenes import CLIPS, SCENES, open_scenes
from formatbench.sources.synthetic.thumbs import open_thumbs

# Each dataset's opener, which takes a sample count and a seed, and its default sample count.
_SOURCES: dict[str, tuple[Callable[[int, int], Dataset], int]] = {
    "digits": (open_digits, 60_000),
    "thumbs": (open_thumbs, 50_000),
    "scenes": (partial(open_scenes, "scenes", SCENES), SCENES.count),
    "clips": (partial(open_scenes, "clips", CLIPS), CLIPS.count),
    "photos": (open_photos, 500),
}
BUILT_IN: tuple[str, ...] = tuple(_SOURCES)


def open_builtin(name: str, samples: int | None = None, seed: int = 0) -> Dataset:
    """Open the dataset `name`. A sample depends only on `seed` and its ID, so smaller counts are prefixes."""
    if name not in _SOURCES:
        raise InputError(f"There is no built-in dataset {name!r}. Choose from {', '.join(BUILT_IN)}.")
    opener, default = _SOURCES[name]
    return opener(_resolve_sample_count(name, samples, default), seed)


def open_recipe(path: Path, samples: int | None = None, seed: int = 0) -> Dataset:
    """Open the dataset that the TOML file `path` describes, named after the file."""
    recipe = read_recipe(path)
    dataset = open_scenes(path.stem, recipe, _resolve_sample_count(str(path), samples, recipe.count), seed)
    dataset.info.root = path
    if dataset.info.samples < recipe.count:
        dataset.info.population = recipe.count
    return dataset


def is_photos_available() -> bool:
    return find_photo_directory() is not None


def _resolve_sample_count(source: str, samples: int | None, default: int) -> int:
    if samples is not None and not 1 <= samples <= MAX_SAMPLES:
        raise InputError(f"{source}: cannot make {samples:,} samples. Ask for 1 to {MAX_SAMPLES:,}.")
    return default if samples is None else samples
