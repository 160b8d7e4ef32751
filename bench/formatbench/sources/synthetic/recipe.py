"""Recipes: the description of a generated dataset, and reading one from TOML."""

import difflib
import re
import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from formatbench.errors import InputError
from formatbench.images.codec import JPEG_QUALITY

MAX_SAMPLES = 1_000_000_000
MAX_RECIPE_BYTES = 1 << 20
# Drawing takes about 30 bytes a pixel, and a clip is held whole.
MAX_IMAGE_PIXELS = 40_000_000
MAX_CLIP_PIXELS = 1_000_000_000

type _Side = Annotated[int, Meta(ge=8, le=16_384)]
type _Fraction = Annotated[float, Meta(ge=0, le=1)]
type _Size = Annotated[float, Meta(ge=0.001, le=1)]
type _Count = Annotated[int, Meta(ge=0, le=10_000)]
type _Frames = Annotated[int, Meta(ge=1, le=10_000)]


class Images(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    width: tuple[_Side, _Side] = (400, 600)
    height: tuple[_Side, _Side] = (300, 450)
    portrait: _Fraction = 0.0
    channels: Literal[1, 3] = 3
    codec: Literal["jpeg", "png", "none"] = "jpeg"
    quality: Annotated[int, Meta(ge=1, le=100)] | None = None
    detail: Annotated[float, Meta(ge=0, le=2)] = 1.0
    frames: tuple[_Frames, _Frames] | None = None

    @property
    def jpeg_quality(self) -> int:
        return self.quality or JPEG_QUALITY


class Boxes(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    count: tuple[_Count, _Count] = (1, 60)
    mean: float | None = None
    empty: _Fraction = 0.0
    size: tuple[_Size, _Size] = (0.04, 0.5)


class Recipe(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    count: Annotated[int, Meta(ge=1, le=MAX_SAMPLES)]
    classes: Annotated[int, Meta(ge=1, le=100_000)] = 20
    skew: Annotated[float, Meta(ge=0, le=4)] = 0.0
    annotations: Literal["both", "boxes", "labels"] = "both"
    images: Images = Images()
    boxes: Boxes = Boxes()


_TABLES: dict[str, type[msgspec.Struct]] = {"": Recipe, "images": Images, "boxes": Boxes}
_RANGES = ("images.width", "images.height", "images.frames", "boxes.count", "boxes.size")
_SIDE_DESCRIPTION = "a whole number of pixels from 8 to 16,384, or a range such as [300, 500]"
_EXPECTED = {
    "count": f"a whole number of samples from 1 to {MAX_SAMPLES:,}",
    "classes": "a whole number from 1 to 100,000",
    "skew": "a number from 0 to 4",
    "annotations": '"both", "boxes" or "labels"',
    "images": "a table, begun by the line [images]",
    "images.width": _SIDE_DESCRIPTION,
    "images.height": _SIDE_DESCRIPTION,
    "images.portrait": "a fraction from 0 to 1",
    "images.channels": "1 or 3",
    "images.codec": '"jpeg", "png" or "none"',
    "images.quality": "a whole number from 1 to 100",
    "images.detail": "a number from 0 to 2",
    "images.frames": "a whole number from 1 to 10,000, or a range such as [4, 24]",
    "boxes": "a table, begun by the line [boxes]",
    "boxes.count": "a whole number from 0 to 10,000, or a range such as [1, 60]",
    "boxes.mean": "a number",
    "boxes.empty": "a fraction from 0 to 1",
    "boxes.size": "a fraction of the image's side from 0.001 to 1, or a range such as [0.05, 0.5]",
}


def read_recipe(path: Path) -> Recipe:
    document = _read_toml(path)
    try:
        _check_keys(document)
        recipe = _to_recipe(document)
        _check_ranges(recipe)
        _check_images(recipe.images)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    return recipe


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_RECIPE_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: cannot read the recipe ({error.strerror}). Check the path.") from None
    if len(data) > MAX_RECIPE_BYTES:
        raise InputError(f"{path}: a recipe is at most 1 MiB, and this file is larger. Check the path.")
    try:
        return tomllib.loads(data.decode("utf-8-sig"))
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: byte {error.start} is not UTF-8. Save the recipe as UTF-8.") from None
    except ValueError as error:
        raise InputError(f"{path}: this is not valid TOML: {error}.") from None
    except RecursionError:
        raise InputError(f"{path}: values are nested too deeply. A recipe needs only [low, high].") from None


def _check_keys(document: dict[str, Any]) -> None:
    for table, struct in _TABLES.items():
        values = document.get(table) if table else document
        for key in values if isinstance(values, dict) else ():
            if key not in struct.__struct_fields__:
                raise InputError(_format_unknown_key(table, key, struct.__struct_fields__))
    if "count" not in document:
        raise InputError("`count` is missing. Begin the recipe with its samples, such as `count = 1000`.")


def _format_unknown_key(table: str, key: str, valid_keys: tuple[str, ...]) -> str:
    error_context = f"in [{table}]" if table else "at the top"
    problem = f"unknown key {key!r} {error_context}."
    for other, struct in _TABLES.items():
        if key in struct.__struct_fields__:
            return f"{problem} Move it {f'under [{other}]' if other else 'above the first table'}."
    guess = "".join(f" Did you mean `{close}`?" for close in difflib.get_close_matches(key, valid_keys, 1))
    return f"{problem}{guess} The keys {error_context} are {', '.join(valid_keys)}."


def _expand_scalar_ranges(document: dict[str, Any]) -> dict[str, Any]:
    """Return a copy of `document` with [n, n] wherever a range is a single number.

    A union of the two would be neater, but msgspec 0.23 crashes on a bounded number beside a tuple.
    """
    expanded = dict(document)
    for table, key in (name.split(".") for name in _RANGES):
        values = expanded.get(table)
        if isinstance(values, dict) and isinstance(values.get(key), int | float):
            expanded[table] = values | {key: [values[key]] * 2}
    return expanded


def _to_recipe(document: dict[str, Any]) -> Recipe:
    try:
        return msgspec.convert(_expand_scalar_ranges(document), Recipe)
    except msgspec.ValidationError as error:
        match = re.search(r"at `\$\.([\w.]+)[^`]*`$", str(error))
        if match is None:
            raise InputError(f"{error}.") from None
        value: Any = document
        for part in match[1].split("."):
            value = value[part]
        value_text = msgspec.json.encode(value).decode() if isinstance(value, bool | str) else str(value)
        raise InputError(f"`{match[1]}` is {value_text:.60}, but must be {_EXPECTED[match[1]]}.") from None


def _check_ranges(recipe: Recipe) -> None:
    for table, values in (("images", recipe.images), ("boxes", recipe.boxes)):
        for key, value in msgspec.structs.asdict(values).items():
            if isinstance(value, tuple) and value[0] > value[1]:
                raise InputError(f"`{table}.{key}` is {list(value)}. Put the lower end first.")
    min_count, max_count = recipe.boxes.count
    if recipe.boxes.mean is not None and not min_count <= recipe.boxes.mean <= max_count:
        raise InputError(
            f"`boxes.mean` is {recipe.boxes.mean:g}, but must lie within `boxes.count`, "
            f"{min_count} to {max_count}."
        )


def _check_images(images: Images) -> None:
    if images.quality is not None and images.codec != "jpeg":
        raise InputError(f'`images.quality` has no effect with codec = "{images.codec}". Remove it.')
    if images.frames is not None and images.codec == "none":
        raise InputError('`images.frames` needs encoded frames. Set codec to "jpeg" or "png".')
    pixels = images.width[1] * images.height[1]
    if pixels > MAX_IMAGE_PIXELS:
        raise InputError(
            f"`images.width` and `images.height` allow {pixels:,} pixels an image, "
            f"and the limit is {MAX_IMAGE_PIXELS:,}. Lower one of them."
        )
    pixels *= images.frames[1] if images.frames else 1
    if pixels > MAX_CLIP_PIXELS:
        raise InputError(
            f"`images.frames` allows {pixels:,} pixels a clip, and the limit is {MAX_CLIP_PIXELS:,}. "
            "Use fewer or smaller frames."
        )
