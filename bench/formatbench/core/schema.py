"""The schema of a store: its fields, their types and their extents."""

import base64
import math
import zlib
from typing import Literal

import msgspec
import numpy as np
from msgspec import UNSET, UnsetType

from formatbench.core.columns import Array, Column, build_column
from formatbench.core.field_roles import ROLES, FieldSpec, Role
from formatbench.core.splits import ALL_SPLITS, resolve_splits
from formatbench.errors import DamagedError, InputError

type Form = Literal["encoded", "pixels", "tensor"]
FORMS: tuple[Form, ...] = ("encoded", "pixels", "tensor")

type Kind = Literal["fixed", "ragged", "nested"]
KINDS: tuple[Kind, ...] = ("fixed", "ragged", "nested")

type PixelRanges = tuple[tuple[str, tuple[float, float]], ...]
"""For each dtype of more than 8 bits, the values that decode to 0 and to 255."""

CORE_FIELDS = {
    "id": FieldSpec("number"),
    "name": FieldSpec("text"),
    "image": FieldSpec("image"),
    "size": FieldSpec("number", dtype="int32", shape=(3,)),
    "label": FieldSpec("category"),
    "boxes": FieldSpec("boxes", "box", "float32", (4,)),
    "classes": FieldSpec("category", "box"),
}
"""The fields that every sample has. Any other field is an extra field."""

# A per-sample array of this size, such as an embedding or a depth map, is read per batch like images.
_BULK_VALUE_BYTES = 1024


class Field(msgspec.Struct, frozen=True):
    """One column. Its extents are known before a write, so a format can preallocate its files."""

    name: str
    kind: Kind
    dtype: str
    shape: tuple[int, ...]
    """The shape of one value. A fixed field has one value per sample; a box is one value of shape (4,)."""
    total: int
    """The number of values in the dataset."""
    longest: int
    """The maximum number of values in one row, or in one item of a nested field."""
    items: int = 0
    """The number of items (frames) in the dataset, for a nested field."""
    declared: FieldSpec | UnsetType = UNSET
    """The spec that the source declared for an extra field. Use `meaning`, which every field has."""

    @property
    def meaning(self) -> FieldSpec:
        if field_spec := self.declared or CORE_FIELDS.get(self.name):
            return field_spec
        if (self.kind, self.dtype, self.shape) == ("ragged", "uint8", ()):
            return FieldSpec("text")
        return FieldSpec("number", "list" if self.depth else "sample", self.dtype, self.shape)

    @property
    def role(self) -> Role:
        return self.meaning.role

    @property
    def key(self) -> str:
        """The user-facing name. It equals `name`, unless that was sanitized for use in file names."""
        return self.meaning.key or self.name

    @property
    def bulk(self) -> bool:
        """Whether a reader should fetch the field per batch, rather than keep all of it in memory."""
        is_large = bool(self.declared) and self.value_bytes >= _BULK_VALUE_BYTES
        return is_large or ROLES[self.meaning.role].bulk

    @property
    def value_bytes(self) -> int:
        return np.dtype(self.dtype).itemsize * math.prod(self.shape)

    @property
    def stored_dtype(self) -> np.dtype[np.generic]:
        """The little-endian dtype, which files use on every machine."""
        return np.dtype(self.dtype).newbyteorder("<")

    @property
    def is_text(self) -> bool:
        """Whether each row is UTF-8, as `name` and JSON are."""
        return self.meaning.content_type in ("text", "json")

    @property
    def depth(self) -> int:
        """The number of offset arrays in the column."""
        return KINDS.index(self.kind)

    def empty(self) -> Column:
        """Return a column with no rows."""
        values = np.empty((0, *self.shape), self.dtype)
        return build_column(values, *(np.zeros(1, np.int64) for _ in range(self.depth)))


class TensorSettings(msgspec.Struct, frozen=True):
    """A tensor is `(resized pixels - mean) / std`, channel by channel, on a scale of 0 to 255."""

    height: int
    width: int
    mean: tuple[float, ...]
    std: tuple[float, ...]
    held_out: bool | UnsetType = UNSET
    """True if `mean` and `std` were measured on held-out splits, because there is no training split."""

    def compute_scale_and_shift(self) -> tuple[Array, Array]:
        """Return the float32 coefficients of a normalized value, `pixel * scale - shift`."""
        scale = 1 / np.array(self.std, np.float32)
        return scale, np.array(self.mean, np.float32) * scale


class ExtraFieldsMetadata(msgspec.Struct, frozen=True):
    fingerprint: str | None
    """None if the store omits some of the fields that were passed to it."""
    filled: tuple[tuple[str, int], ...] = ()
    """The number of samples that have a value, by field key."""
    splits: tuple[tuple[str, str], ...] = ()
    """Each split's name and membership bitmap, with one bit per sample: zlib, then base64."""


def pack_split_bitmap(is_member: Array) -> str:
    return base64.b64encode(zlib.compress(np.packbits(is_member).tobytes())).decode()


class Schema(msgspec.Struct, frozen=True):
    form: Form
    samples: int
    fields: tuple[Field, ...]
    image_shape: tuple[int, int, int] | None
    """Height, width and channels, when all images share them."""
    tensor: TensorSettings | None = None
    label_names: tuple[str, ...] = ()
    class_names: tuple[str, ...] = ()
    apply_exif: bool = False
    """Whether decoding applies every image's EXIF orientation, not only where `size` is the rotated size."""
    extras_metadata: ExtraFieldsMetadata | UnsetType = msgspec.field(default=UNSET, name="further")
    stored_ranges: PixelRanges | UnsetType = msgspec.field(default=UNSET, name="pixel_ranges")

    def __getitem__(self, name: str) -> Field:
        for field in self.fields:
            if field.name == name:
                return field
        raise KeyError(name)

    @property
    def pixel_ranges(self) -> PixelRanges:
        """The black and white levels of encoded images with more than 8 bits per channel, by dtype."""
        return self.stored_ranges or ()

    @property
    def clips(self) -> bool:
        return self["image"].kind == "nested"

    @property
    def annotations(self) -> tuple[Field, ...]:
        """Every field but the image. Those that are not `bulk` are small enough to keep in memory."""
        return tuple(field for field in self.fields if field.name != "image")

    @property
    def bulk(self) -> tuple[Field, ...]:
        """The image, and any other field that a reader should fetch per batch."""
        return tuple(field for field in self.fields if field.bulk)

    @property
    def extras(self) -> dict[str, FieldSpec]:
        """The extra fields, as their source declared them."""
        return {field.key: field.declared for field in self.fields if field.declared}

    @property
    def extras_fingerprint(self) -> str | None:
        """A hash of the extra fields, which the `v1:` fingerprint excludes."""
        return self.extras_metadata.fingerprint if self.extras_metadata else None

    @property
    def splits(self) -> dict[str, Array]:
        """The sample indices of each split."""
        bitmaps = self.extras_metadata.splits if self.extras_metadata else ()
        return {name: self._unpack_split_bitmap(packed) for name, packed in bitmaps}

    @property
    def filled_counts(self) -> dict[str, int]:
        """The number of samples that have a value, for each extra field."""
        return dict(self.extras_metadata.filled) if self.extras_metadata else {}

    def get_split_indices(self, split: str | None, error_context: object) -> Array | None:
        """Return the ascending sample indices of `split`, or None if `split` is None or `all`."""
        if split is None or split == ALL_SPLITS:
            return None
        splits = self.splits
        names = resolve_splits(split, splits, error_context)
        return np.unique(np.concatenate([splits[name] for name in names]))

    def require_single_split(self, function: str, error_context: object) -> None:
        """Raise `InputError` if reading every sample would mix a split with samples outside it."""
        splits = self.splits
        if any(len(indices) < self.samples for indices in splits.values()):
            sizes = [f"{name} ({len(indices):,})" for name, indices in splits.items()]
            raise InputError(
                f"{function} needs split=, because the {self.samples:,} samples of {error_context} are not "
                f"all in one split. Choose from: {', '.join(sizes)}; or {ALL_SPLITS!r} to merge them."
            )

    def _unpack_split_bitmap(self, packed: str) -> Array:
        decompressor = zlib.decompressobj()
        try:
            bits = decompressor.decompress(base64.b64decode(packed), self.samples // 8 + 2)
        except ValueError, zlib.error:
            bits = b""
        if not decompressor.eof or len(bits) != -(-self.samples // 8):
            raise DamagedError(
                "The list of splits in the manifest is damaged. Copy or write the store again."
            )
        return np.flatnonzero(np.unpackbits(np.frombuffer(bits, np.uint8))[: self.samples])

    @property
    def payload_bytes(self) -> int:
        return sum(field.total * field.value_bytes for field in self.fields)
