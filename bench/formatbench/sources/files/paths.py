"""Parse file and directory names. Paths here are strings with forward slashes."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from functools import lru_cache
from itertools import groupby

IMAGE_DIRECTORIES = ("images", "image", "imgs", "img", "jpegimages")

_MASK_WORDS = ("mask", "segmentation", "trimap", "panoptic", "groundtruth", "ground_truth", "semantic")
_SPLIT = re.compile(
    r"(?<![a-z])(trainval|train|val|test|t10k|eval)(?:ing|id|idation|uation)?(?:set)?(\d{4}(?!\d))?(?![a-z])"
)
_MASK_DIRECTORY = re.compile(r"(?i)masks|trimaps|segmentation(class|object)\w*|(panoptic|stuff)_\w+")
_MASK_SUFFIX = re.compile(r"(?i)[-_. ](mask|seg|segmentation|gt|label)s?$")
_SPLIT_ALIASES = {"t10k": "test"}


def get_directory(path: str) -> str:
    return path.rpartition("/")[0]


def get_basename(path: str) -> str:
    return path.rpartition("/")[2]


def get_stem(path: str) -> str:
    name = path.rpartition("/")[2]
    return name.rpartition(".")[0] or name


def strip_suffix(path: str) -> str:
    return path.rpartition(".")[0]


def group_by_directory(paths: Iterable[str]) -> dict[str, list[str]]:
    directories: dict[str, list[str]] = {}
    for directory, group in groupby(paths, get_directory):
        directories.setdefault(directory, []).extend(group)
    return directories


def get_folded_stem(path: str) -> str:
    name = path.rpartition("/")[2]
    return fold_text(name.rpartition(".")[0] or name)


def fold_text(text: str) -> str:
    """Return `text` normalized for comparison: case, Unicode composition and kinds of space are ignored."""
    return text.lower() if text.isascii() else unicodedata.normalize("NFKC", text).lower()


def get_natural_sort_key(text: str) -> list[str | tuple[int, str]]:
    """Return a sort key that orders 2 before 10."""
    return [(len(part), part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", text))]


def is_split_name(name: str) -> bool:
    """Return whether `name` is a split and nothing else, unlike `test_tube`."""
    return bool(_SPLIT.fullmatch(name.lower()))


@lru_cache(maxsize=4096)
def infer_split(path: str) -> str | None:
    """Return the split in `path`: `val` for `valid/images`, `train2017` for `instances_train2017.json`.

    A component that is exactly a split takes precedence, so `my_training_data/val` gives `val`. Otherwise the
    innermost name decides, since outer names are those of projects and archives.
    """
    parts = path.lower().split("/")
    for part in [*filter(is_split_name, parts), *reversed(parts)]:
        splits: set[str] = {_SPLIT_ALIASES.get(word, word) + year for word, year in _SPLIT.findall(part)}
        # A name such as `train_test_data` holds several splits, and is none of them.
        if len(splits) == 1:
            return splits.pop()
    return None


def normalize_split(name: str) -> str:
    """Normalize a declared split: `Validation` becomes `val`, and `holdout` is unchanged."""
    return (is_split_name(name) and infer_split(name)) or name


def normalize_declared_splits(rows: list[tuple[str, ...]]) -> list[tuple[str, ...]]:
    """Apply `normalize_split` to each sample's splits, except where it would merge `val` and `valid`."""
    distinct_rows = set(rows)
    counts = Counter(map(normalize_split, {name.lower() for row in distinct_rows for name in row}))

    def normalize_name(name: str) -> str:
        return name.lower() if counts[standard := normalize_split(name)] > 1 else standard

    normalized = {row: tuple(dict.fromkeys(map(normalize_name, row))) for row in distinct_rows}
    return [normalized[row] for row in rows]


@lru_cache(maxsize=4096)
def infer_split_tuple(path: str) -> tuple[str, ...]:
    split = infer_split(path)
    return (split,) if split else ()


def strip_split(name: str) -> str:
    """Return `name` without its split: `Cats_train` becomes `Cats`."""
    return re.sub(_SPLIT.pattern, "", name, flags=re.IGNORECASE).strip("-_. ")


def strip_year(split: str) -> str:
    return split.rstrip("0123456789")


def split_words(text: str) -> list[str]:
    """Return the lowercase words of `text`, without numbers and splits: `trainSet_X1` gives `x`."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", text).lower()
    return [word for word in re.findall(r"[^\W\d_]+", _SPLIT.sub(" ", spaced)) if word != "set"]


def strip_mask_suffix(stem: str) -> str:
    return _MASK_SUFFIX.sub("", stem)


def is_mask_directory(directory: str) -> bool:
    return any(word in directory.lower() for word in _MASK_WORDS)


def is_definite_mask(image: str) -> bool:
    """Return whether `image` is a PNG in a masks-only directory, unlike `with_mask/` or `face-masks/`."""
    is_png = image.lower().endswith(".png")
    return is_png and bool(_MASK_DIRECTORY.fullmatch(get_basename(get_directory(image))))
