"""The options of a source. This module has few imports, since `--help` imports it."""

import re
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from formatbench.errors import InputError


class Layout(NamedTuple):
    module: str
    """The importer under `formatbench.sources`. It implements `detect_layout._Importer`."""
    flags: tuple[str, ...] = ()
    """The options that it supports, in addition to the common ones."""
    is_container: bool = False
    """Whether the images are inside the layout's files, rather than a file each."""


_BOX_FLAGS = ("box_format", "box_units")
_KEY_FLAGS = ("image_key", "label_key", "box_key", *_BOX_FLAGS)
_RAW_FLAGS = ("shape", "dtype", "byte_order")

# In order of preference.
LAYOUTS = {
    "coco": Layout("annotations.coco", ("images", *_BOX_FLAGS)),
    "voc": Layout("annotations.voc", ("images",)),
    "cvat": Layout("annotations.tools.cvat", ("images",)),
    "labelme": Layout("annotations.tools.labelme", ("images",)),
    "label-studio": Layout("annotations.tools.label_studio", ("images",)),
    "createml": Layout("annotations.tools.createml", ("images",)),
    "kitti": Layout("annotations.tools.kitti", ("images",)),
    "yolo": Layout("annotations.yolo", ("images", *_BOX_FLAGS)),
    "jsonl": Layout("annotations.jsonl", ("images", "image_key", "label_key", *_BOX_FLAGS)),
    "csv": Layout("annotations.csv", ("images", "columns", *_KEY_FLAGS)),
    **{
        name: Layout(f"rows.{name}", ("images", *_KEY_FLAGS, *_RAW_FLAGS), is_container=True)
        for name in ("mds", "litdata", "webdataset", "lance", "parquet", "arrow", "lmdb", "recordio")
    },
    "tfrecord": Layout("tfrecord", (*_KEY_FLAGS, *_RAW_FLAGS), is_container=True),
    "hdf5": Layout("arrays.hdf5", (*_KEY_FLAGS, "shape"), is_container=True),
    "numpy": Layout("arrays.numpy_files", (*_KEY_FLAGS, "shape"), is_container=True),
    "idx": Layout("arrays.idx", ("shape",), is_container=True),
    "cifar": Layout("arrays.cifar", is_container=True),
    "binary": Layout("arrays.fixed_length", (*_RAW_FLAGS, "header_bytes", "label_bytes"), is_container=True),
    "folder": Layout("annotations.image_folder"),
}

CHOICES = {
    "layout": tuple(LAYOUTS),
    "exif": ("auto", "apply", "ignore"),
    "box_format": ("xyxy", "xywh", "cxcywh", "yxyx"),
    "box_units": ("pixels", "fractions"),
    "byte_order": ("little", "big"),
}

_SPLIT_FRACTION = re.compile(r"([\w.-]+) *= *(\d*\.?\d+)%?")
_COMMON_FLAGS = ("split", "layout", "exif", "drop_channels")


@dataclass(frozen=True)
class SourceOptions:
    """Every field but `auto_sample` is a flag of the same name, declared in `api.source`."""

    samples: int | None = None
    seed: int = 0
    split: str | None = None
    layout: str | None = None
    strict: bool = False
    auto_sample: bool = False
    """Without `samples`, take a subset of a source that is too large for a run of a few minutes."""
    images: Path | None = None
    exif: str = "auto"
    drop_channels: bool = False
    box_format: str | None = None
    box_units: str | None = None
    image_key: str | None = None
    label_key: str | None = None
    box_key: str | None = None
    shape: tuple[int, ...] | None = None
    dtype: str | None = None
    byte_order: str = "little"
    header_bytes: int = 0
    label_bytes: int = 0
    fields: str | None = None
    make_splits: str | None = None
    columns: str | None = None

    def __post_init__(self) -> None:
        for name, choices in CHOICES.items():
            if (value := getattr(self, name)) not in (None, *choices):
                raise InputError(f"{to_flag(name)} is {value!r}. Choose from: {', '.join(choices)}.")
        for name, min_value in (("samples", 1), ("seed", 0), ("header_bytes", 0), ("label_bytes", 0)):
            if (value := getattr(self, name)) is not None and value < min_value:
                raise InputError(f"{to_flag(name)} is {value}, but must be at least {min_value}.")
        if self.shape is not None and (len(self.shape) not in (2, 3) or min(self.shape) < 1):
            raise InputError("--shape takes two or three sides above zero, such as 28x28 or 32x32x3.")

    @property
    def kept_fields(self) -> list[str] | None:
        """The extra fields that `--fields` names, or None for all."""
        if self.fields in (None, "all"):
            return None
        return [] if self.fields == "none" else [name.strip() for name in str(self.fields).split(",")]

    @property
    def split_fractions(self) -> dict[str, float]:
        """The splits that `--make-splits` requests, with fractions that sum to 1."""
        if self.make_splits is None:
            return {}
        matches = [_SPLIT_FRACTION.fullmatch(part.strip()) for part in self.make_splits.split(",")]
        fractions = {match[1]: float(match[2]) for match in matches if match}
        total = sum(fractions.values())
        if len(fractions) < len(matches) or 0 in fractions.values() or round(total, 2) not in (1, 100):
            raise InputError(
                f"--make-splits is {self.make_splits!r}. Name each split once, with fractions that add up "
                "to 1 or to 100, such as train=0.8,val=0.1,test=0.1."
            )
        return {name: fraction / total for name, fraction in fractions.items()}

    def warn_unused_flags(self, layout: str) -> list[str]:
        """Return a list with one warning if any flag that was set does not apply to `layout`."""
        supported = (*_COMMON_FLAGS, *LAYOUTS[layout].flags) if layout in LAYOUTS else ()
        all_options = dict.fromkeys(chain(_COMMON_FLAGS, *(entry.flags for entry in LAYOUTS.values())))
        non_default = [name for name in all_options if getattr(self, name) != getattr(SourceOptions, name)]
        flags = [to_flag(name) for name in non_default if name not in supported]
        return [f"Flags that do not apply to the {layout} layout: {', '.join(flags)}."] if flags else []


def to_flag(field: str) -> str:
    return "--" + field.replace("_", "-")
