"""Infer the roles of columns from their names: table headers, record keys and array names."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache

from formatbench.errors import InputError
from formatbench.sources.files.paths import get_basename, split_words
from formatbench.sources.import_log import format_truncated_list

KEY = "__key__"
"""The column for the key under which a container stores a row."""

# Tuples hold names after `normalize_column_name`, in order of preference. Sets hold words of names.
PATH_NAMES = (
    *("filename", "filepath", "imagepath", "imgpath", "imagefile", "imagefilename", "path", "imagename"),
    *("imgname", "image", "img", "file", "fname", "frame", "imageid", "imgid", "imageurl", "url"),
    *("name", "id"),
)
_SAMPLE_NAMES = ("imagefilename", "name", KEY, "filename", "imagename")
_ID_NAMES = ("imagesourceid", "path", "imageid", "id")
_SPLIT_NAMES = ("split", "subset", "set", "partition", "phase", "usage", "datasplit", "datasetsplit")
_SIZE_PREFIXES = ("image", "img", "")
_HEIGHT_NAMES = tuple(prefix + name for name in ("height", "rows", "h") for prefix in _SIZE_PREFIXES)
_WIDTH_NAMES = tuple(prefix + name for name in ("width", "cols", "columns", "w") for prefix in _SIZE_PREFIXES)

# The columns of a tuple are named `0` and `1`.
_IMAGE_NAMES = ("image", "img", "jpg", "jpeg", "imagebytes", "imgbytes", "imagedata", "pixelvalues", "x", "0")
_IMAGE_WORDS = {"image", "img", "pixel", "frame", "rgb", "photo", "picture"}
_GENERIC_DATA_WORDS = {"x", "data", "raw", "feature", "input"}
_MASK_WORDS = {"mask", "seg", "segmentation", "annotation", "label", "gt", "trimap"}
_AUXILIARY_WORDS = {"depth", "thumbnail", "mean", "std", "weight", "kernel", "embedding"}

_LABEL_NAMES = (
    *("label", "cls", "class", "lbl", "target", "category", "categories", "labels", "classes"),
    *("classid", "labelid", "categoryid", "classname", "labelname", "categoryname"),
)
# A text table has no declared class names, so there a column of names precedes a column of numbers.
_TEXT_LABEL_NAMES = (
    *("classname", "labelname", "categoryname", "class", "label", "category", "labels", "classes", "name"),
)
_FALLBACK_LABEL_NAMES = ("object", "objectname", "type", "tag", "species")
# These match the words of a name: `fine_label`, `image/class/text`, `cell_type`, but not `label_score`.
_COMPOUND_LABEL = re.compile(
    r"(?!(.* )?(num|count|n|mask|seg|segmentation|is|has) )(.* )?"
    r"(\w*labels?|\w*class(es)?|\w*category|categories|cls|lbls?|targets?(?! text)|y)"
    r"( (ids?|idx|index|names?|text|int|str|raw|data|array|true|one|hot|onehot|v|fine|coarse))*"
    r"|(?!.* (path|file|dir|url|count|mask))(.* )?labels .*"
)
_COMPOUND_TYPE = re.compile(r"(?!(.* )?(mime|content|file|media|data|d|image|img) ?type).+type")

_PACKED_BOX_NAMES = ("bbox", "box", "boxes", "bboxes", "boundingbox", "coordinates")
_BOX_WORDS = {"box", "boxe", "bbox", "bboxe"}
_STARTS = [("xmin", "ymin"), ("minx", "miny"), ("left", "top"), ("x0", "y0"), ("x1", "y1"), ("x", "y")]
_ENDS = [("xmax", "ymax"), ("maxx", "maxy"), ("right", "bottom"), ("x2", "y2"), ("x1", "y1")]
_CENTERS = [("cx", "cy"), ("xc", "yc"), ("xcenter", "ycenter"), ("centerx", "centery")]
_EXTENTS = [("w", "h"), ("width", "height")]
_BOX_FORMATS = [
    *(((*start, *end), "xyxy") for start in _STARTS for end in _ENDS if start != end),
    *(((*center, *extent), "cxcywh") for center in _CENTERS for extent in _EXTENTS),
    *(((*start, *extent), "xywh") for start in _STARTS for extent in _EXTENTS),
]
_BOX_PREFIX = re.compile(r"^(?:.*(?:bbox|box|bb)|roi|rect|region|object|obj)(?=.)")


@dataclass(frozen=True)
class ColumnRoles:
    """The candidate columns for each role, best first. Callers check that the values fit the role."""

    images: tuple[str, ...]
    """Named for image data, such as `image_raw`."""
    generic_data: tuple[str, ...]
    """Named for a model's input, such as `x`."""
    masks: tuple[str, ...]
    auxiliary: tuple[str, ...]
    """Named for arrays that are neither image nor mask, such as `depth`."""
    paths: tuple[str, ...]
    """Named for a reference to an image file."""
    sample_names: tuple[str, ...]
    ids: tuple[str, ...]
    labels: tuple[str, ...]
    box: tuple[str, ...]
    """Four columns of coordinates, one column of four coordinates, or none."""
    box_format: str | None
    box_arrays: tuple[str, ...]
    """Named for boxes in any way, such as `gt_boxes`."""
    height: str | None
    width: str | None
    split: str | None
    confidence: str | None


@lru_cache(maxsize=4096)
def normalize_column_name(name: str) -> str:
    """Return `name` without its case, punctuation and unit."""
    if name == KEY:
        return name
    return re.sub(r"\(.*\)|\[.*\]|[\W_]", "", name.lower()).replace("centre", "center")


@lru_cache(maxsize=1024)
def infer_column_roles(
    names: tuple[str, ...],
    label_key: str | None = None,
    box_key: str | None = None,
    is_text_table: bool = False,
) -> ColumnRoles:
    """Return the roles that `names` suggest. Leave the image column out once it is known.

    `label_key` and `box_key` are the user's flags, which replace inference. `is_text_table` is true for CSV.
    """
    words = {name: {word.removesuffix("s") for word in split_words(name)} for name in names}

    def match_words(expected: set[str]) -> tuple[str, ...]:
        return tuple(name for name in names if words[name] & expected)

    box, box_format = _infer_box(names, box_key)
    others = [name for name in names if name not in box]

    def match_first(expected: Sequence[str]) -> str | None:
        return next(iter(match_names(others, expected)), None)

    return ColumnRoles(
        images=match_words(_IMAGE_WORDS),
        generic_data=match_words(_GENERIC_DATA_WORDS),
        masks=match_words(_MASK_WORDS),
        auxiliary=match_words(_AUXILIARY_WORDS),
        paths=match_names(names, PATH_NAMES),
        sample_names=match_names(names, _SAMPLE_NAMES),
        ids=match_names(names, _ID_NAMES),
        labels=match_flag(names, label_key) if label_key else _infer_labels(others, is_text_table),
        box=box,
        box_format=box_format,
        box_arrays=tuple(name for name in match_words(_BOX_WORDS) if not words[name] & {"num", "count", "n"}),
        height=match_first(_HEIGHT_NAMES),
        width=match_first(_WIDTH_NAMES),
        split=match_first(_SPLIT_NAMES),
        confidence=match_first(("confidence", "score", "conf")),
    )


def select_image_column(candidates: Sequence[str], error_context: str) -> str | None:
    """Return the image column among `candidates`, which all hold images. Raise `InputError` if ambiguous."""
    roles = infer_column_roles(tuple(candidates))
    images = [name for name in candidates if name not in roles.masks + roles.auxiliary] or candidates
    preferred = match_names(images, _IMAGE_NAMES)
    if len(images) > 1 and not preferred:
        listed = format_truncated_list(list(images), 8)
        raise InputError(f"{error_context} has images under {listed}. Choose with --image-key.")
    return next(iter(preferred or images), None)


def is_standard_image(name: str) -> bool:
    """Return whether `name` is an image's name in full, such as `image`, unlike `image_features`."""
    return normalize_column_name(name) in _IMAGE_NAMES


def is_standard_label(name: str) -> bool:
    """Return whether `name` is a label's name in full, such as `label`, unlike `coarse_label`."""
    return normalize_column_name(name) in _LABEL_NAMES


def match_names(names: Iterable[str], expected: Sequence[str]) -> tuple[str, ...]:
    """Return the `names` that normalize to one of `expected`, in the order of `expected`."""
    matches = (name for name in names if normalize_column_name(name) in expected)
    return tuple(sorted(matches, key=lambda name: expected.index(normalize_column_name(name))))


def match_flag(names: Sequence[str], value: str) -> tuple[str, ...]:
    """Return the one of `names` that a flag's `value` selects, or an empty tuple."""
    return (value,) if value in names else match_names(names, [normalize_column_name(value)])[:1]


def _infer_labels(names: list[str], is_text_table: bool) -> tuple[str, ...]:
    """Return the label columns among `names`. `type` and the like count only without a standard one."""
    phrases = {name: " ".join(split_words(name)) for name in names}
    # Beside an `x` that is not the image, `y` is a coordinate.
    has_x = any("x" in phrase.split() for phrase in phrases.values())
    # `class_0` and `class_1` have the same words, and are one-hot columns.
    phrase_counts = Counter(phrases.values())
    compound = [name for name, phrase in phrases.items() if _COMPOUND_LABEL.fullmatch(phrase)]
    compound = [name for name in compound if phrase_counts[phrases[name]] == 1]
    compound = [name for name in compound if not (has_x and "y" in phrases[name].split())]
    if is_text_table:
        standard = match_names(names, (*_TEXT_LABEL_NAMES, *_FALLBACK_LABEL_NAMES, *_LABEL_NAMES))
    else:
        standard = match_names(names, _LABEL_NAMES)
    if standard or any(is_standard_label(get_basename(name)) for name in compound):
        return tuple(dict.fromkeys([*standard, *compound]))
    # CIFAR-100's `fine_label` precedes its `coarse_label`.
    compound.sort(key=lambda name: normalize_column_name(name) != "finelabel")
    types = [name for name, phrase in phrases.items() if _COMPOUND_TYPE.fullmatch(phrase)]
    tuple_label = ["1"] if "1" in names and not is_text_table else []
    return match_names(names, _FALLBACK_LABEL_NAMES)[:1] or tuple(compound or tuple_label or types[:1])


def _infer_box(names: Sequence[str], box_key: str | None) -> tuple[tuple[str, ...], str | None]:
    """Return the columns of a box's coordinates among `names`, and the box format if the names give it."""
    if box_key:
        matches = [match_flag(names, key) for key in box_key.split(",")]
        return (tuple(match[0] for match in matches) if len(matches) in (1, 4) and all(matches) else ()), None
    # `image/width` is not a box's width. Nor is `width` beside `bbox_width`.
    normalized = {name: normalize_column_name(name) for name in names}
    size_names = _HEIGHT_NAMES + _WIDTH_NAMES
    names = [name for name in names if "/" not in name or normalized[name] not in size_names]
    columns = {normalize_column_name(get_basename(name)): name for name in reversed(names)}
    packed = next(((columns[name],) for name in _PACKED_BOX_NAMES if name in columns), ())
    prefixed = [name for name in names if _BOX_PREFIX.match(normalized[name])]
    columns |= {_BOX_PREFIX.sub("", normalized[name]): name for name in prefixed}
    for coordinates, box_format in _BOX_FORMATS:
        if "x3" not in columns and all(name in columns for name in coordinates):
            return tuple(columns[name] for name in coordinates), box_format
    return packed, None
