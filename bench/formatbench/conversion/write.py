"""`formatbench.write`: store any iterable of dicts."""

import array
import os
import pickle
import re
import tempfile
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from formatbench import conversion
from formatbench.core.columns import Indices
from formatbench.core.extra_fields import STANDARD_FIELDS, create_keypoint_spec
from formatbench.core.sample import NO_LABEL
from formatbench.core.schema import CORE_FIELDS
from formatbench.errors import InputError
from formatbench.formats.registry import parse_storage
from formatbench.loading.samples import Samples
from formatbench.sources.arrays.pixels import check_shape, to_channels_last
from formatbench.sources.class_numbering import assign_name_numbers
from formatbench.sources.field_inference import MASK_KEYS, FieldInferrer
from formatbench.sources.import_log import ImportLog
from formatbench.sources.imported_dataset import ImportedDataset
from formatbench.sources.listing import Item, Listing
from formatbench.sources.options import SourceOptions
from formatbench.sources.pixel_format import is_drawn_in_alpha
from formatbench.storage.scratch import create_scratch_directory
from formatbench.storage.urls import to_local_path
from formatbench.stores.modification_guard import GuardedStore

_CATEGORY_NAME_PARAMETERS = {"label": "label_names", "labels": "label_names", "classes": "class_names"}
# Importer errors suggest command-line flags, which a caller of `write` cannot pass.
_FLAG_HINT_PATTERN = re.compile(r" (Pass --drop-channels|Correct it, or leave) .*", re.DOTALL)


def write(
    folder: str | os.PathLike[str],
    samples: Iterable[Mapping[str, Any]],
    format: str = "raw",
    *,
    label_names: Sequence[str] = (),
    class_names: Sequence[str] = (),
    keypoint_names: Sequence[str] = (),
    per_box: Collection[str] = (),
    overwrite: bool = False,
    skip_invalid: bool = False,
) -> Samples:
    """Write `samples` as a verified store in the directory or URL `folder`, and open it.

    `format` is as for `-f`. Each sample is a dict with an `image`: encoded bytes, a path, a Pillow image, an
    array, or a list of encoded frames. Its other keys are those of docs/fields.md, or custom. Classes and
    labels are numbers or names. `per_box` lists the custom keys that have one value per box, which a crop
    removes with the box. `samples` is read once, into a temporary file next to `folder`. An
    unreadable image or an invalid mask is an error, unless `skip_invalid` allows leaving it out.
    """
    name, parsed_format, images = parse_storage(format)
    path_or_url = os.path.expanduser(folder)
    conversion.check_destination_available(path_or_url, overwrite)
    path = to_local_path(path_or_url)
    scratch_parent = Path(tempfile.gettempdir()) if path is None else Path(path).resolve().parent
    fields = FieldInferrer()
    fields.declared_specs["labels"] = STANDARD_FIELDS["labels"]
    if keypoint_names:
        fields.declared_specs["keypoints"] = create_keypoint_spec(len(keypoint_names), keypoint_names)
    if isinstance(samples, Samples):
        fields.declared_specs |= (schema := samples.schema).extras
        label_names, class_names = label_names or schema.label_names, class_names or schema.class_names
    specs = {**STANDARD_FIELDS, **fields.declared_specs}
    box_keys = {"keypoints", *per_box, *(key for key, spec in specs.items() if spec.per == "box")}
    with create_scratch_directory(scratch_parent) as scratch:
        names = {"label_names": label_names, "class_names": class_names}
        listing = _DictListing(samples, scratch / "samples", names, fields, box_keys)
        if unknown := sorted(set(per_box) - listing.extras.keys()):
            raise InputError(f"per_box names {unknown[0]!r}, which no sample has.")
        dataset = ImportedDataset(Path(path_or_url).name, "dicts", listing, SourceOptions(), ImportLog())
        try:
            # An iterable has no signature, so it cannot be compared with an interrupted call's.
            store = conversion.convert_dataset(
                dataset,
                path_or_url,
                name,
                parsed_format,
                images=images,
                overwrite=overwrite,
                resume="never",
                skip_invalid=skip_invalid,
            )
        except InputError as error:
            error.args = (
                _FLAG_HINT_PATTERN.sub("", str(error)).replace("--skip-invalid", "skip_invalid=True"),
            )
            raise
    for warning in dataset.info.warnings:
        warnings.warn(warning, stacklevel=2)
    return Samples(GuardedStore.from_store(store, is_verified=True), store.schema.form)


class _DictListing(Listing):
    """The caller's samples, spooled to a file since they are read more than once."""

    def __init__(
        self,
        samples: Iterable[Mapping[str, Any]],
        spool_path: Path,
        names: Mapping[str, Sequence[str]],
        fields: FieldInferrer,
        per_box: Collection[str],
    ) -> None:
        self._spool_path, self._fields, self._per_box = spool_path, fields, per_box
        self._offsets = array.array("q")
        self._seen_names: dict[str, set[str | None]] = {parameter: set() for parameter in names}
        splits, forms = [], set()
        with spool_path.open("wb") as spool:
            for index, sample in enumerate(samples):
                try:
                    parsed = self._parse_sample(index, sample)
                    self._offsets.append(spool.tell())
                    pickle.dump(parsed, spool)
                except (ValueError, TypeError, OSError, pickle.PicklingError) as error:
                    raise InputError(f"Sample {index}: {str(error).rstrip('.')}.") from error
                forms.add((isinstance(parsed["image"], np.ndarray), isinstance(parsed["image"], list)))
                if len(forms) > 1:
                    raise InputError(
                        f"Sample {index} has another kind of image than those before it. Give all as "
                        "files or bytes, all as arrays or Pillow images, or all as lists of frames."
                    )
                splits.append(tuple(filter(None, parsed.get("split", "").split(","))))
        if not splits:
            raise InputError("There are no samples to write.")
        self.splits, self.form = splits, "pixels" if forms.pop()[0] else "encoded"
        self._category_ids = {key: self._assign_category_ids(key, names[key]) for key in names}
        self.label_names, self.class_names = (tuple(self._category_ids[parameter]) for parameter in names)
        specs = fields.infer_specs()
        self.extras = {key: fields.declared_specs.get(key, spec) for key, spec in specs.items()}

    def iter_items(self, indices: Indices) -> Iterator[Item]:
        with self._spool_path.open("rb") as spool:
            for index in indices.tolist():
                spool.seek(self._offsets[index])
                sample = pickle.load(spool)
                for key in _CATEGORY_NAME_PARAMETERS.keys() & sample.keys():
                    category_ids = self._category_ids[_CATEGORY_NAME_PARAMETERS[key]]
                    sample[key] = [category_ids.get(value, value) for value in sample[key]]
                name, image, boxes = sample.pop("name"), sample.pop("image"), sample.pop("boxes")
                (label,), classes = sample.pop("label", [NO_LABEL]), sample.pop("classes", [0] * len(boxes))
                yield Item(name, image, label, boxes, classes, extras=sample)

    def _parse_sample(self, index: int, raw_sample: Mapping[str, Any]) -> dict[str, Any]:
        """Validate `raw_sample` and convert it to basic types, without None values, `id` and `size`."""
        if not isinstance(raw_sample, Mapping) or raw_sample.get("image") is None:
            raise InputError("it must be a dict with an 'image'")
        sample = {key: _to_basic_type(value) for key, value in raw_sample.items() if value is not None}
        if invalid_keys := [key for key in sample if not isinstance(key, str)]:
            raise InputError(f"its key {invalid_keys[0]!r} is not text")
        _drop_derived_keys(sample, index)
        is_path = isinstance(sample["image"], str | os.PathLike)
        sample["name"] = str(sample.get("name", Path(sample["image"]).name if is_path else f"{index:08d}"))
        sample["image"] = _parse_image(sample["image"])
        sample["boxes"] = boxes = np.asarray(sample.get("boxes", ()), np.float64)
        if boxes.size and boxes.shape[1:] != (4,):
            raise InputError(
                f"its 'boxes' have the shape {boxes.shape}, but each must be xmin, ymin, xmax, ymax"
            )
        for key in sample.keys() & MASK_KEYS:
            is_path = isinstance(sample[key], str | os.PathLike)
            mask = Path(sample[key]).read_bytes() if is_path else sample[key]
            sample[key] = mask if isinstance(mask, bytes) else np.asarray(mask)
        for key in sample.keys() & {"labels", "classes", *self._per_box}:
            if isinstance(sample[key], str | bytes | Mapping) or not isinstance(sample[key], Iterable):
                raise InputError(f"its '{key}' is {sample[key]!r:.40}, and must be a list")
        for key in sample.keys() & _BOX_VALUE_PARSERS.keys():
            sample[key] = [None if value is None else _BOX_VALUE_PARSERS[key](value) for value in sample[key]]
        if not isinstance(sample.get("split", ""), str):
            raise InputError(f"its 'split' is {sample['split']!r}, and must be text")
        for key in _CATEGORY_NAME_PARAMETERS.keys() & sample.keys():
            values = [sample[key]] if key == "label" else sample[key]
            sample[key] = [_parse_category(key, value) for value in values]
            self._seen_names[_CATEGORY_NAME_PARAMETERS[key]].update(
                value if isinstance(value, str) else None for value in sample[key] if value != NO_LABEL
            )
        self._infer_fields(sample)
        return sample

    def _infer_fields(self, sample: Mapping[str, Any]) -> None:
        extra_values = {key: value for key, value in sample.items() if key not in (*CORE_FIELDS, "split")}
        box_values = {key: list(extra_values.pop(key)) for key in list(extra_values) if key in self._per_box}
        for key, values in box_values.items():
            if len(values) != len(sample["boxes"]):
                raise InputError(f"its '{key}' has {len(values)} values for {len(sample['boxes'])} boxes")
        self._fields.add_sample(extra_values, box_values if len(sample["boxes"]) else None)

    def _assign_category_ids(self, parameter: str, declared_names: Sequence[str]) -> dict[str, int]:
        seen = {name for name in self._seen_names[parameter] if name is not None}
        if not declared_names and seen and None in self._seen_names[parameter]:
            raise InputError(f"Some categories are given as names and some as numbers. Pass {parameter}.")
        if declared_names and (unknown := sorted(seen - set(declared_names))):
            raise InputError(f"{unknown[0]!r} is not in {parameter}.")
        if len(set(declared_names)) < len(declared_names):
            raise InputError(f"{parameter} lists a name twice.")
        return {name: index for index, name in enumerate(declared_names)} or assign_name_numbers(seen)


def _drop_derived_keys(sample: dict[str, Any], index: int) -> None:
    """Remove `id` and `size` from `sample`. Raise `InputError` if they hold data that would be lost."""
    for key in sample.keys() & {"size", "original_size"}:
        size = np.asarray(sample[key])
        if size.shape != (3,) or not (size.dtype == np.int32 or (size.dtype.kind in "iu" and size[2] <= 4)):
            raise InputError(
                f"its '{key}' conflicts with the reserved key for height, width and channels. Rename it"
            )
    # A sample that was read from a store has its index there as `id`, and an int32 `size`.
    is_from_store = getattr(sample.pop("size", None), "dtype", None) == np.int32
    if str(sample.pop("id", index)) != str(index) and not is_from_store:
        raise InputError(
            "its 'id' conflicts with the reserved key for its index. Rename it, such as to 'source_id'"
        )


def _validate_keypoints(points: Any) -> Any:
    if np.ndim(points) != 1 and np.shape(points)[1:] != (3,):
        raise InputError(
            f"the 'keypoints' of a box have the shape {np.shape(points)}, but each point must be x, y and "
            "visibility. Give 2 for a point that is visible"
        )
    return points


def _validate_polygons(outlines: Any) -> Any:
    if any(np.shape(outline) in ((), (2,)) for outline in outlines):
        raise InputError("its 'polygons' must have a list of outlines for each box, even of a single one")
    return outlines


def _parse_rle(rle: Any) -> dict[str, Any]:
    """Validate `rle`, and decode the bytes `counts` of pycocotools to text."""
    if not isinstance(rle, Mapping) or not rle.keys() >= {"size", "counts"}:
        raise InputError("its 'rle' must have a dict of 'size' and 'counts', or None, for each box")
    return {**rle, "counts": rle["counts"].decode()} if isinstance(rle["counts"], bytes) else dict(rle)


_BOX_VALUE_PARSERS: dict[str, Callable[[Any], Any]] = {
    "keypoints": _validate_keypoints,
    "polygons": _validate_polygons,
    "rle": _parse_rle,
}


def _to_basic_type(value: Any) -> Any:
    """Convert a tensor or a Pillow image to an array, and a buffer to bytes."""
    if isinstance(value, bytearray | memoryview):
        return bytes(value)
    if getattr(value, "mode", "L") not in ("L", "RGB") and hasattr(value, "convert"):
        return value
    is_array = hasattr(value, "__array__") or hasattr(value, "__array_interface__")
    return np.asarray(value)[()] if is_array else value


def _parse_image(image: Any) -> Any:
    if isinstance(image, str | os.PathLike):
        return Path(image).read_bytes()
    is_clip = isinstance(image, list) and all(isinstance(frame, bytes) for frame in image)
    if is_clip or isinstance(image, bytes):
        return image
    if hasattr(image, "convert"):
        if image.has_transparency_data and is_drawn_in_alpha(np.asarray(image.convert("RGBA"))):
            raise InputError("its 'image' has its content in its alpha channel. Convert it to gray or RGB")
        # Without a conversion, Pillow returns palette indices or CMYK channels.
        image = image if image.mode[0] in "IF" else image.convert("RGB")
    pixels = np.asarray(image)
    if pixels.ndim not in (2, 3) or pixels.dtype.kind not in "buif":
        raise InputError(
            "its 'image' must be encoded bytes, a path, a Pillow image, an array of height × width × "
            "channels, or a list of encoded frames"
        )
    check_shape(pixels.shape, "its 'image'")
    return to_channels_last(pixels)


def _parse_category(key: str, value: Any) -> int | str:
    if isinstance(value, str):
        return str(value)
    if np.ndim(value) or value != int(value):
        hint = ". For several labels, use 'labels'" if key == "label" and np.ndim(value) else ""
        raise InputError(f"its '{key}' holds {value!r}, which is neither a name nor an integer{hint}")
    return int(value)
