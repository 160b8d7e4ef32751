"""Field specs and roles. `images/annotations.py` says how each role is transformed with its image."""

import json
from dataclasses import dataclass
from typing import Any, Literal

import msgspec
import numpy as np

type Role = Literal[
    "image",
    "boxes",
    "mask",
    "points",
    "polygons",
    "rle",
    "area",
    "category",
    "number",
    "text",
    "json",
    "blob",
]
type Cardinality = Literal["sample", "optional", "list", "box"]

CONTINUES = -1
"""The marker of a polygon point that continues an outline. An outline's first point has its box's index."""
DEFAULT_IGNORE_INDEX = -100
"""The `ignore_index` of a mask that records no `fill`. It is also the default of PyTorch's losses."""


class FieldSpec(msgspec.Struct, frozen=True, omit_defaults=True):
    """The declaration of a field. `core/extra_fields.py` has the specs of the standard fields."""

    role: Role
    per: Cardinality = "sample"
    """The number of values per sample: exactly one, zero or one, any number, or one per box."""
    dtype: str = "int64"
    """The dtype of the numbers, or of a decoded mask."""
    shape: tuple[int, ...] = ()
    """The shape of one numeric value, such as (17, 3) for a box's keypoints."""
    names: tuple[str, ...] = ()
    """The name of each category, keypoint or mask class."""
    flips: tuple[tuple[int, ...], ...] = ()
    """The order of the keypoints after a flip: one order for all boxes, or one for each class."""
    fill: int = 0
    """A value that no class of a mask has, or 0 if the store records none. Use `ignore_index`."""
    about: dict[str, Any] = {}
    """Other field-level metadata from the source, such as COCO's `categories`."""
    key: str = ""
    """The field's original name, if that is not a valid column name. `SchemaBuilder` sets it."""

    def __hash__(self) -> int:
        return hash((self.role, self.per, self.dtype, self.shape))

    @property
    def ignore_index(self) -> int:
        """The value of a mask's padding, and of a missing mask. In a depth map, 0 means no measurement."""
        return self.fill or (0 if "depth_scale" in self.about else DEFAULT_IGNORE_INDEX)

    @property
    def content_type(self) -> Literal["numbers", "text", "json", "bytes"]:
        """The column's content. Text is stored as JSON unless there is exactly one string per sample."""
        content_type = ROLES[self.role].content_type
        return "json" if content_type == "text" and self.per != "sample" else content_type


@dataclass(frozen=True)
class RoleTraits:
    content_type: Literal["numbers", "text", "json", "bytes"]
    bulk: bool = False
    """Whether the field is too large to keep in memory, so that readers fetch it per batch."""


ROLES: dict[Role, RoleTraits] = {
    "image": RoleTraits("bytes", bulk=True),
    "mask": RoleTraits("bytes", bulk=True),
    "boxes": RoleTraits("numbers"),
    "points": RoleTraits("numbers"),
    "polygons": RoleTraits("numbers", bulk=True),
    "rle": RoleTraits("json"),
    "area": RoleTraits("numbers"),
    "category": RoleTraits("numbers"),
    "number": RoleTraits("numbers"),
    "text": RoleTraits("text"),
    "json": RoleTraits("json"),
    "blob": RoleTraits("bytes", bulk=True),
}


def to_json_text(value: object) -> str:
    """Return `value` as compact JSON that is valid UTF-8: a lone surrogate stays escaped."""
    text = json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=_to_builtin)
    return text.encode(errors="backslashreplace").decode()


def _to_builtin(value: object) -> object:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    raise TypeError(f"a {type(value).__name__} cannot be written as JSON")
