"""Third-party TFRecord files, with any feature keys."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from formatbench.core.columns import Array, Indices
from formatbench.core.extra_fields import get_standard_spec
from formatbench.core.sample import NO_LABEL
from formatbench.errors import InputError
from formatbench.sources.arrays.pixels import RAW_REMEDY
from formatbench.sources.class_numbering import ClassNumbering
from formatbench.sources.files.paths import infer_split_tuple
from formatbench.sources.files.text import read_class_names, read_text
from formatbench.sources.files.tree import SourceTree
from formatbench.sources.import_log import ImportLog, MissingKeyError, NoSamplesError, format_truncated_list
from formatbench.sources.listing import (
    ClassNames,
    Item,
    Listing,
    are_boxes_normalized,
    group_by_part,
    make_box_format_error,
    report_missing_shards,
    to_xyxy,
)
from formatbench.sources.options import SourceOptions
from formatbench.sources.tfrecord import items as record_items
from formatbench.sources.tfrecord.extra_fields import ExtraFieldReader
from formatbench.sources.tfrecord.files import RecordFile, parse_record
from formatbench.sources.tfrecord.keys import (
    ImageKey,
    KeyRoles,
    Record,
    find_image_key,
    get_annotation_keys,
    infer_key_roles,
)
from formatbench.sources.unused_files import get_suffix
from formatbench.tfrecord.files import read_records

_PROBE_RECORD_COUNT = 8
_TFDS_NAMES = "label.labels.txt"


class NoImagesInRecordsError(NoSamplesError):
    """The records are valid, but hold no images. `inspect` describes `files` instead."""

    def __init__(self, message: str, files: list[Path]) -> None:
        super().__init__(message)
        self.files = files


def find_files(tree: SourceTree) -> list[str]:
    return tree.list_files("tfrecord")


def read_listing(tree: SourceTree, files: list[str], options: SourceOptions, log: ImportLog) -> Listing:
    images: dict[str, ImageKey] = {}
    keys: set[str] = set()
    for file in files:
        probe_records = list(map(parse_record, islice(read_records(tree.root / file), _PROBE_RECORD_COUNT)))
        keys.update(*probe_records)
        if image := find_image_key(probe_records, str(tree.root / file), options):
            images[file] = image
            _check_raw_type(probe_records, image, tree.root / file, options)
    if not images:
        paths = [tree.root / file for file in files]
        raise NoImagesInRecordsError(_format_no_images_message(paths[0], keys), paths)
    if len(kinds := {(image.key, image.is_encoded): file for file, image in images.items()}) > 1:
        listed = format_truncated_list([f"{key!r} in {file}" for (key, _), file in kinds.items()])
        raise InputError(f"{tree.root} holds different datasets ({listed}). Name one, or pass --image-key.")
    for flag, requested in (("--label-key", options.label_key), ("--box-key", options.box_key)):
        if requested and not keys.issuperset(requested.split(",")):
            listed = format_truncated_list(sorted(keys), 20)
            raise MissingKeyError(f"{flag} is {requested!r}, but the first records have only {listed}.")
    for file in files:
        if file not in images:
            log.count_skip("Record files without images", file)
    log.mark_used(*tree.list_files("binary", "empty"))
    for file in tree.list_files("binary"):
        kind = "Files beside the records that do not start like records"
        if get_suffix(file) in map(get_suffix, files):
            log.count_skip(kind, file)
        else:
            log.count_stray(f"{kind}, which were not read", file, may_hold_data=True)
    if not tree.has_explicit_files:
        report_missing_shards(files, log)
    name_files = [file for file in tree.list_files("txt") if file.endswith(_TFDS_NAMES)]
    log.mark_used(*tree.list_files("pbtxt"), *name_files)
    image = max(images.values(), key=lambda image: image.is_clip)
    return _RecordListing(tree.root, list(images), image, options, log)


def _format_no_images_message(path: Path, keys: set[str]) -> str:
    if not keys:
        return f"{path} is a TFRecord file, but its records are not Examples, so it has no images to read."
    if "image/encoded" in keys:
        return f"{path} has no images: in its first records, 'image/encoded' is empty or is no image."
    return f"{path} has no images among its keys ({format_truncated_list(sorted(keys), 12)}). {RAW_REMEDY}"


def _check_raw_type(probe_records: list[Record], image: ImageKey, path: Path, options: SourceOptions) -> None:
    values = [record[image.key][0] for record in probe_records if image.key in record]
    raw = not image.is_encoded and options.dtype is None and all(isinstance(value, bytes) for value in values)
    if raw and record_items.is_plausible_float32(b"".join(values)):
        raise InputError(
            f"{path}: the bytes of {image.key!r} look like floats. Pass --dtype float32 or uint8."
        )


class _RecordListing(Listing):
    def __init__(
        self, root: Path, files: list[str], image: ImageKey, options: SourceOptions, log: ImportLog
    ) -> None:
        self._root, self._names, self._image = root, files, image
        self._options, self._log = options, log
        self._files = [RecordFile(root / file) for file in files]
        self._labels, self._classes = ClassNumbering(), ClassNumbering()
        self._is_normalized = False
        self._fractional_keys: set[str] = set()
        self._extra_fields: ExtraFieldReader | None = None
        self.form = "encoded" if image.is_encoded else "pixels"
        counts = {name: file.count for name, file in zip(files, self._files, strict=True)}
        self.splits = [splits for name in files for splits in [infer_split_tuple(name)] * counts[name]]

    def scan_class_names(self) -> ClassNames:
        self._add_classes(np.arange(len(self)))
        return self._labels.names, self._classes.names

    def infer_metadata(self, indices: Indices, log: ImportLog) -> None:
        boxes, extra_fields = [np.empty((0, 4))], ExtraFieldReader(self._image.key)
        is_normalized = is_multilabel = False
        self._labels, self._classes, unclassified_boxes = ClassNumbering(), ClassNumbering(), []
        for name, context, record, keys in self._iter_records(indices):
            if fractional := [key for key in keys.labels + keys.classes if _has_fraction(record[key])]:
                # Such a key holds no class in any record, so start again without it.
                self._fractional_keys.update(fractional)
                self.infer_metadata(indices, log)
                return
            boxes.append(record_items.read_boxes(record, keys, context))
            label, classes = record_items.read_classes(record, keys, len(boxes[-1]), context)
            is_multilabel |= label.size > 1
            self._labels.add_pairs(*label)
            self._classes.add_pairs(*classes)
            if len(boxes[-1]) and not any(classes):
                unclassified_boxes.append((name, len(boxes[-1])))
            is_normalized |= any(key.startswith(("image/object/bbox/", "objects/bbox")) for key in keys.box)
            extra_fields.add_record(record, keys, len(boxes[-1]))
        for name, box_count in unclassified_boxes:
            log.count_warning("Boxes without a class, given class 0", name, box_count)
        self._is_normalized = are_boxes_normalized(np.concatenate(boxes), self._options, log, is_normalized)
        directory = (self._root / self._names[0]).parent
        sibling_labels, sibling_classes = set[str](), set[str]()
        # Any record's class text can contradict the numbers. The stores of a benchmark are temporary, so
        # their numbers do not justify reading every record.
        if (self._labels.names or self._classes.names) and not self._options.auto_sample:
            self._add_classes(np.setdiff1d(np.arange(len(self)), indices))
            if self._labels.is_numbered_by_name or self._classes.is_numbered_by_name:
                sibling_labels, sibling_classes = self.read_sibling_names()
        label_names = _read_tfds_names(directory / _TFDS_NAMES)
        self.label_names = self._labels.assign_numbers(label_names, log, sibling_labels)
        declared_names = _read_label_map(directory) or _read_tfds_names(directory / f"objects-{_TFDS_NAMES}")
        class_names = declared_names if len(boxes) > 1 else {}
        self.class_names = self._classes.assign_numbers(class_names, log, sibling_classes)
        self._extra_fields, self.extras = extra_fields, extra_fields.infer_specs(log)
        if is_multilabel:
            self.extras = {**self.extras, "labels": get_standard_spec("labels", names=self.label_names)}

    def iter_probe_images(self, indices: Indices) -> Iterator[bytes | list[bytes] | Array]:
        for _, context, record, keys in self._iter_records(indices):
            yield record_items.read_image(record, self._image, keys, context, self._options, self._log)

    def iter_items(self, indices: Indices) -> Iterator[Item]:
        for name, context, record, keys in self._iter_records(indices):
            image = record_items.read_image(record, self._image, keys, context, self._options, self._log)
            boxes = record_items.read_boxes(record, keys, context)
            label, classes = record_items.read_classes(record, keys, len(boxes), context)
            box_format = self._options.box_format or keys.box_format
            if len(boxes) and box_format is None:
                raise make_box_format_error(f"{context}: {', '.join(keys.box)}")
            labels = self._labels.get_numbers(*label)
            extras = {}
            if self._extra_fields and self.extras:
                extras = self._extra_fields.read_fields(record, keys, len(boxes))
            yield Item(
                name,
                image,
                labels[0] if labels else NO_LABEL,
                to_xyxy(boxes, box_format or "xyxy"),
                self._classes.get_numbers(*classes) or [0] * len(boxes),
                self._is_normalized,
                record_items.get_declared_size(record, keys),
                extras | {"labels": labels},
            )

    def _add_classes(self, indices: Indices) -> None:
        for _, context, record, keys in self._iter_records(indices):
            box_count = len(record_items.read_boxes(record, keys, context))
            label, classes = record_items.read_classes(record, keys, box_count, context)
            self._labels.add_pairs(*label)
            self._classes.add_pairs(*classes)

    def _iter_records(self, indices: Indices) -> Iterator[tuple[str, str, Record, KeyRoles]]:
        """Yield each record's sample name, error context, features and key roles."""
        for part, rows in group_by_part(indices, [file.count for file in self._files]):
            file, path = self._names[part], self._root / self._names[part]
            for row, record in zip(rows.tolist(), self._files[part].iter_records(rows), strict=True):
                present = get_annotation_keys(record, self._options) - {self._image.key}
                keys = infer_key_roles(present, self._options.label_key, self._options.box_key)
                if self._fractional_keys:
                    labels = tuple(key for key in keys.labels if key not in self._fractional_keys)
                    classes = tuple(key for key in keys.classes if key not in self._fractional_keys)
                    keys = replace(keys, labels=labels, classes=classes)
                value = record[keys.name][0] if keys.name else b""
                name = value.decode(errors="surrogateescape") if isinstance(value, bytes) else str(value)
                yield name or f"{file}:{row}", f"{path}, record {row}", record, keys


def _has_fraction(values: Sequence[Any]) -> bool:
    return any(isinstance(value, float) and not value.is_integer() for value in values)


def _read_label_map(directory: Path) -> dict[int, str]:
    """Return the class names in the Object Detection API's `label_map.pbtxt` in `directory`."""
    names = {}
    for path in sorted(directory.glob("*.pbtxt"))[:1]:
        for item in read_text(path).split("}"):
            number = re.search(r"\bid\s*:\s*(\d{1,5})\b", item)
            texts = dict(pair[::2] for pair in re.findall(r"""(\w*name)\s*:\s*(["'])(.*?)\2""", item))
            if number and (name := texts.get("display_name") or texts.get("name")):
                names[int(number[1])] = name
    return names


def _read_tfds_names(path: Path) -> dict[int, str]:
    return read_class_names(path) if path.is_file() else {}
