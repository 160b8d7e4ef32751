"""Find the images, labels and boxes among named arrays, whether HDF5 or NumPy holds them."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from formatbench.core.columns import Array, Ragged
from formatbench.core.sample import NO_LABEL
from formatbench.errors import InputError
from formatbench.images.codec import MAX_PIXELS
from formatbench.images.file_suffix import SIGNATURE_BYTES, detect_image_suffix
from formatbench.images.masks import cast_mask
from formatbench.sources.annotations.image_folder import infer_splits_and_labels
from formatbench.sources.arrays import pixels
from formatbench.sources.arrays.stacks import ArrayListing, ImageStack, Opener, check_sample_count
from formatbench.sources.column_roles import ColumnRoles, infer_column_roles, is_standard_label
from formatbench.sources.field_inference import get_field_key
from formatbench.sources.files.paths import (
    get_basename,
    get_directory,
    get_stem,
    infer_split,
    infer_split_tuple,
    split_words,
    strip_split,
)
from formatbench.sources.import_log import ImportLog, MissingKeyError, NoSamplesError, format_truncated_list
from formatbench.sources.listing import are_boxes_normalized, make_box_format_error, to_xyxy
from formatbench.sources.options import SourceOptions

# Labels and boxes are loaded into memory.
MAX_ANNOTATION_BYTES = 1 << 30

# `np.savez` gives its first unnamed array this key.
_UNNAMED_KEY = "arr_0"


@dataclass(frozen=True, eq=False)
class NamedArray:
    file: str
    key: str
    """The path inside the file. Empty for a file that is one array."""
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    open: Opener
    is_only_array: bool = False
    """Whether its file holds no other array, so that its labels are in a sibling file."""

    @property
    def name(self) -> str:
        return f"{self.file}/{self.key}" if self.key else self.file

    @property
    def column_name(self) -> str:
        """The key, or the file's stem if the array has no key of its own."""
        is_unnamed = not self.key or (self.is_only_array and self.key == _UNNAMED_KEY)
        return get_stem(self.file) if is_unnamed else self.key

    @property
    def words(self) -> set[str]:
        return {word.removesuffix("s") for word in split_words(self.column_name)}

    @property
    def roles(self) -> ColumnRoles:
        """The roles that the array's name suggests on its own."""
        return infer_column_roles((strip_split(self.column_name),))

    def matches_name(self, requested: str) -> bool:
        key = self.key or get_stem(self.file)
        return requested.strip("/") in (self.name, key, get_basename(key), *split_words(key))

    def load(self) -> Array:
        if math.prod(self.shape) * self.dtype.itemsize > MAX_ANNOTATION_BYTES:
            raise InputError(f"{self.name} is over 1 GiB, which is the limit for labels and boxes.")
        with self.open() as array:
            return np.array(array[()])


def is_annotation_file(file: str) -> bool:
    """Return whether the name of `file` indicates labels or boxes."""
    roles = infer_column_roles((strip_split(get_stem(file)),))
    return bool(roles.labels or roles.box_arrays)


def build_array_listing(
    arrays: Sequence[NamedArray], source: str, options: SourceOptions, log: ImportLog
) -> ArrayListing:
    counts = Counter(array.file for array in arrays)
    arrays = [replace(array, is_only_array=counts[array.file] == 1) for array in arrays]
    images = _choose_images(arrays, source, options)
    unread = dict.fromkeys(arrays)
    for array in images:
        del unread[array]
    arrays_by_group = defaultdict(list)
    for array in unread:
        arrays_by_group[_get_group_key(array)].append(array)
    stacks = []
    for array in images:
        group = _get_group_key(array)
        related = arrays_by_group[group] or (list(unread) if len(images) == 1 == counts[array.file] else [])
        related = [other for other in related if _get_group_key(other)[:2] == group[:2]]
        stack = _build_stack(array, related, len(images) > 1, options, log)
        used = _attach_annotations(stack, array, related, options, log)
        for other in related:
            if other not in used and _add_field(stack, other, log):
                used.append(other)
        for other in used:
            unread.pop(other, None)
        stacks.append(stack)
    listing = ArrayListing(stacks)
    if all(stack.is_single_image and stack.labels is None for stack in stacks):
        listing.has_class_directories = True
        directories = [get_directory(array.key or array.file) for array in images]
        directory_labels = infer_splits_and_labels(set(directories))
        for stack, directory in zip(stacks, directories, strict=True):
            if label := directory_labels[directory][1]:
                stack.labels = np.array([label])
    if options.label_key and all(stack.labels is None and stack.classes is None for stack in stacks):
        raise MissingKeyError(
            f"{source} has no array called {options.label_key!r} with a value for each image."
        )
    for array in unread:
        kind = "Arrays that were not read (see --image-key and --label-key)"
        log.count_loss(kind, array.name, remedy="An array is kept as a field if it has a row for each image.")
    return listing


def _choose_images(arrays: Sequence[NamedArray], source: str, options: SourceOptions) -> list[NamedArray]:
    shapes = [f"{array.name} {pixels.format_shape(array.shape)}" for array in arrays]
    listed = format_truncated_list(shapes, 6) or "none"
    candidates = [array for array in arrays if _is_image_candidate(array, options)]
    if options.image_key:
        candidates = [array for array in candidates if array.matches_name(options.image_key)]
    else:
        candidates = [array for array in candidates if not (array.roles.auxiliary or array.roles.box_arrays)]
        # An array named for labels may be the only one with an image's shape.
        candidates = [a for a in candidates if (len(a.shape) > 2 if a.roles.labels else not a.roles.masks)]
        preferred = [array for array in candidates if array.roles.images or array.words & {"x", "data"}]
        candidates = preferred or candidates
        have_same_words = len({frozenset(array.words) for array in candidates}) == 1
        if candidates and not have_same_words and not all(_is_single_image(array) for array in candidates):
            names = format_truncated_list([array.name for array in candidates], 6)
            raise InputError(f"{source} has several arrays of images ({names}). Choose with --image-key.")
    if not candidates:
        raise NoSamplesError(
            f"{source} has no array of images that could be told (arrays: {listed}). Name it with "
            "--image-key, and give --shape if its rows are flat."
        )
    return candidates


def _is_image_candidate(array: NamedArray, options: SourceOptions) -> bool:
    if not math.prod(array.shape):
        return False
    if len(array.shape) < 2:
        return _is_encoded(array)
    is_large_enough = len(array.shape) > 2 or array.shape[1] >= 64 or options.shape is not None
    return array.dtype.kind in "uifb" and len(array.shape) <= 4 and is_large_enough


def _is_encoded(array: NamedArray) -> bool:
    if len(array.shape) > 2 or not (array.dtype.kind in "OSV" or array.dtype == np.uint8):
        return False
    with array.open() as data:
        is_single_file = len(array.shape) == 1 and array.dtype == np.uint8
        first = data[:SIGNATURE_BYTES] if is_single_file else data[0 if array.shape else ()]
        if isinstance(first, np.ndarray):
            first = first[:SIGNATURE_BYTES]
        head = first.tobytes() if isinstance(first, np.ndarray | np.void) else first
        return isinstance(head, bytes) and detect_image_suffix(head) is not None


def _is_single_image(array: NamedArray) -> bool:
    flat = not array.shape or (len(array.shape) == 1 and array.dtype == np.uint8)
    return flat or (len(array.shape) == 3 and array.shape[2] in (3, 4))


def _build_stack(
    array: NamedArray, related: list[NamedArray], is_one_of_many: bool, options: SourceOptions, log: ImportLog
) -> ImageStack:
    splits = infer_split_tuple(array.key) or infer_split_tuple(array.file)
    shape: tuple[int, ...] | None
    if _is_encoded(array):
        is_single_image, shape = _is_single_image(array), None
    elif options.shape:
        is_single_image, shape = math.prod(array.shape[1:]) != math.prod(options.shape), options.shape
        if math.prod(array.shape if is_single_image else array.shape[1:]) != math.prod(shape):
            actual = pixels.format_shape(array.shape)
            raise InputError(f"{array.name} is {actual}, which --shape does not fit.")
    elif len(array.shape) == 2:
        is_single_image, shape = False, pixels.infer_row_shape(array.shape[1], array.name, log)
    else:
        has_labels = any(other.shape[:1] == array.shape[:1] and other.roles.labels for other in related)
        is_planar = len(array.shape) == 3 and array.shape[0] == 3 and (is_one_of_many or "rgb" in array.words)
        is_single_image = not has_labels and (_is_single_image(array) or is_planar)
        shape = array.shape if is_single_image else array.shape[1:]
        if is_single_image:
            log.count_warning("Arrays read as one color image each (--shape HxW reads gray ones)", array.name)
    if shape:
        pixels.check_shape(shape, array.name)
    check_sample_count(count := 1 if is_single_image else array.shape[0], array.name)
    return ImageStack(array.name, array.open, count, shape, splits, is_single_image)


def _get_group_key(array: NamedArray) -> tuple[object, ...]:
    """Return the key that `array` shares with its labels: the file or directory, split and shard number."""
    if not array.is_only_array:
        return array.file, infer_split(array.key)
    name = get_basename(array.file)
    return get_directory(array.file), infer_split(name), *re.findall(r"\d+", get_stem(name))


def _attach_annotations(
    stack: ImageStack, images: NamedArray, related: list[NamedArray], options: SourceOptions, log: ImportLog
) -> list[NamedArray]:
    """Set the labels and boxes of `stack`, and return the arrays that they came from."""
    if stack.is_single_image:
        related = [other for other in related if math.prod(other.shape) == 1 and other.roles.labels]
    else:
        related = [a for a in related if a.shape[:1] == (stack.count,) or _is_column(a, stack)]
    directory = get_directory(images.key)
    related = [other for other in related if get_directory(other.key) == directory] or related
    boxes = _select_array(related, options.box_key, "--box-key", lambda roles: roles.box_arrays)
    related = [a for a in related if a is not boxes and (len(a.shape) <= 2 or _is_column(a, stack))]
    labels = _select_array(related, options.label_key, "--label-key", lambda roles: roles.labels)
    vectors = [other for other in related if len(other.shape) == 1 and other.dtype.kind in "ui"]
    if not labels and not options.label_key and len(vectors) == 1 and not vectors[0].words & {"id", "index"}:
        labels = vectors[0]
        log.count_warning("Arrays taken for labels by their shape alone", labels.name)
    if boxes:
        _add_boxes(stack, boxes, labels, options, log)
    elif labels:
        _add_labels(stack, labels)
    return [array for array in (boxes, labels) if array and (boxes or stack.labels is not None)]


def _add_field(stack: ImageStack, array: NamedArray, log: ImportLog) -> bool:
    """Add `array` as an extra field if it has a row per image. Its key is its name without the split."""
    if not (stack.is_single_image or array.shape[:1] == (stack.count,)) or not math.prod(array.shape):
        return False
    if array.dtype.kind not in "biufOSUV" or array.dtype.names or math.prod(array.shape[1:]) > MAX_PIXELS:
        return False
    name = get_basename(array.key) or get_stem(array.file)
    key = "mask" if "mask" not in stack.extras and _holds_masks(stack, array) else None
    key = key or get_field_key(strip_split(name) or name, log)
    return stack.extras.setdefault(key, array.open) is array.open


def _holds_masks(stack: ImageStack, array: NamedArray) -> bool:
    if array.roles.masks or array.roles.labels:
        if _is_encoded(array):
            return True
        with array.open() as values, suppress(InputError, TypeError):
            first = np.asarray(values[()] if stack.is_single_image else values[0])
            return cast_mask(first.squeeze(), "int32").size > 0 and first.ndim <= 3
    return False


def _is_column(array: NamedArray, stack: ImageStack) -> bool:
    """Return whether `array` has one value per image, ignoring axes of length 1 as from MATLAB or Keras."""
    return stack.count in array.shape and math.prod(array.shape) == stack.count


def _select_array(
    arrays: list[NamedArray],
    requested: str | None,
    flag: str,
    get_candidates: Callable[[ColumnRoles], Sequence[str]],
) -> NamedArray | None:
    """Return the array that `flag` names as `requested`, or else the one that `get_candidates` infers."""
    if requested:
        matches = [array for array in arrays if array.matches_name(requested)]
    else:
        names = [strip_split(array.column_name) for array in arrays]
        candidates = get_candidates(infer_column_roles(tuple(names)))
        candidates = candidates[:1] if candidates and is_standard_label(candidates[0]) else candidates
        matches = [array for array, name in zip(arrays, names, strict=True) if name in candidates]
    if len(matches) > 1:
        listed = format_truncated_list([array.name for array in matches])
        raise InputError(f"Any of {listed} could be meant. Choose with {flag}.")
    return matches[0] if matches else None


def _add_labels(stack: ImageStack, array: NamedArray) -> None:
    """Set the labels of `stack` if `array` holds text, integers or multi-hot vectors."""
    values = array.load().reshape(stack.count, -1)
    if values.dtype.kind in "OSU" and values.shape[1] == 1:
        texts = [v.decode(errors="replace") if isinstance(v, bytes) else str(v) for v in values[:, 0]]
        stack.labels = np.array(texts)
    elif values.dtype.kind in "uifb" and values.size:
        if values.shape[1] == 1 and (np.abs(values) < 2.0**63).all() and not (values % 1).any():
            stack.labels = values[:, 0].astype(np.int64)
        elif np.isin(values, (0, 1)).all():
            stack.labels = np.where(values.any(axis=1), values.argmax(axis=1), NO_LABEL)
            if (values.sum(axis=1) > 1).any():
                stack.extras["labels"] = array.open


def _add_boxes(
    stack: ImageStack, boxes: NamedArray, classes: NamedArray | None, options: SourceOptions, log: ImportLog
) -> None:
    if not options.box_format:
        raise make_box_format_error(boxes.name)
    try:
        rows = Ragged.from_rows(list(boxes.load()), np.float64, (4,))
        numbers = np.zeros(len(rows.values), np.int64)
        if classes:
            class_rows = zip(classes.load(), rows.lengths.tolist(), strict=True)
            numbers = np.concatenate([np.broadcast_to(np.ravel(row), length) for row, length in class_rows])
            numbers = numbers.astype(np.int64)
    except ValueError, TypeError:
        raise InputError(f"{boxes.name} does not hold four numbers and one class for each box.") from None
    is_box = (rows.values > 0).any(axis=1)
    if not is_box.all():
        padding_count = int((~is_box).sum())
        log.count_warning(
            "Rows of boxes with nothing above zero, taken for padding", boxes.name, padding_count
        )
    offsets = np.concatenate([[0], is_box.cumsum()])[rows.offsets]
    stack.boxes = Ragged(to_xyxy(rows.values[is_box], options.box_format), offsets)
    stack.classes = Ragged(numbers[is_box], offsets)
    stack.is_normalized = are_boxes_normalized(rows.values[is_box], options, log)
