"""The listing for all layouts with one file per image. Their importers only parse annotations to entries."""

import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import pairwise, product
from typing import Any

import numpy as np

from formatbench.core.columns import Indices
from formatbench.core.extra_fields import get_standard_spec
from formatbench.core.sample import NO_LABEL
from formatbench.sources.annotations.entries import Entry, merge_entries
from formatbench.sources.annotations.entry_table import EntryAttributes, EntryTable
from formatbench.sources.annotations.sidecars import find_masks, match_captions, match_masks
from formatbench.sources.annotations.splits import assign_splits
from formatbench.sources.baseline import Baseline, ImageFilesBaseline
from formatbench.sources.class_numbering import assign_text_numbers
from formatbench.sources.field_inference import FieldInferrer
from formatbench.sources.files.archives import ArchiveBaseline
from formatbench.sources.files.disk_backed_list import DiskBackedList
from formatbench.sources.files.image_resolver import ImageResolver, References
from formatbench.sources.files.path_index import PathIndex, PathSet
from formatbench.sources.files.paths import (
    IMAGE_DIRECTORIES,
    get_basename,
    get_directory,
    get_stem,
    infer_split,
    infer_split_tuple,
    is_mask_directory,
    is_split_name,
    normalize_declared_splits,
    strip_suffix,
)
from formatbench.sources.files.text import read_text
from formatbench.sources.files.tree import SourceTree
from formatbench.sources.import_log import ImportLog, NoSamplesError
from formatbench.sources.listing import ClassNames, Item, Listing
from formatbench.sources.options import SourceOptions


class ImageFileListing(Listing):
    """Samples are ordered by path. Each is named by its file name, or by its path if file names repeat.

    `class_names` and `label_names` are complete lists in the layout's order. Otherwise classes and labels
    are numbered by `assign_text_numbers`, with `declared_names`.
    """

    def __init__(
        self,
        tree: SourceTree,
        table: EntryTable,
        options: SourceOptions,
        log: ImportLog,
        class_names: Sequence[str] | None = None,
        label_names: Sequence[str] = (),
        declared_names: Mapping[int, str] | None = None,
    ) -> None:
        self._table, self._row_offsets = table, table.sort_by_image()
        first_rows = self._row_offsets[:-1] if len(self._row_offsets) <= len(table) else slice(None)
        self._paths: list[str] = table.images[first_rows].tolist()
        self._annotated_count = int(np.count_nonzero(table.files[first_rows]))
        self._has_unique_names = not PathIndex(self._paths, get_basename).has_duplicate_keys()
        self.label_names, self.class_names = tuple(label_names), tuple(class_names or ())
        self._label_indices = {label: index for index, label in enumerate(label_names)}
        self._class_indices: dict[str, int] = {}
        self._declared_names = declared_names or {}
        labels = set() if label_names else {label for row in set(table.attributes) for label in row.labels}
        box_rows = np.flatnonzero(table.box_counts) if class_names is None else ()
        self._used_names = labels, {name for row in box_rows for name in table[row].classes}
        self._number_classes(set(), set())
        self.box_count, self.has_sizes = int(table.box_counts.sum()), table.has_sizes
        self.fields = FieldInferrer()
        self._is_multi_label, self._conflicting_keys = False, set[str]()
        self.splits = assign_splits(tree, table, self._row_offsets, self._paths, options.split, log)
        log.used_files.add(self._paths)
        self._masks = match_masks(tree, self._paths, log)
        self._captions = match_captions(tree, self._paths, log)
        if not tree.source_files.get("image"):
            _report_unlisted_images(tree, self._paths, log)
        self._tree = replace(tree, source_files={}, nearby_files={}, images=[])

    @property
    def annotated_count(self) -> int:
        return self._annotated_count

    def scan_class_names(self) -> ClassNames:
        return self._used_names

    def infer_metadata(self, indices: Indices, log: ImportLog) -> None:
        if any(self._used_names):
            self._number_classes(*self.read_sibling_names())
        table, sample_keys, box_keys = self._table, set[str](), set[str]()
        for index in indices:
            first_row, end_row = self._row_offsets[index : index + 2].tolist()
            entries = [table[row] for row in range(first_row, end_row)]
            caption = self._captions.get(entries[0].image)
            is_modified = len(entries) > 1 or entries[0].loader or caption
            entry = merge_entries(entries, log)
            if caption:
                entry.extras.setdefault("caption", read_text(self._tree.root / caption).strip())
            if is_modified:
                table[first_row] = entry
            self._is_multi_label |= len(entry.labels) > 1
            sample_keys.update(entry.extras)
            box_keys.update(entry.box_fields)
        self._conflicting_keys = sample_keys & box_keys
        for index in indices if sample_keys or box_keys or self._is_multi_label or self._masks else ():
            entry = table[self._row_offsets[index]]
            box_fields = self._get_box_fields(entry) if len(entry.boxes) else None
            self.fields.add_sample(self._get_sample_fields(entry), box_fields)
        self.fields.declared_specs["labels"] = get_standard_spec("labels", names=self.label_names)
        self.extras = self.fields.infer_specs()
        if self._is_multi_label:
            log.add_note("Some images have several labels: `label` is the first, and `labels` has them all.")
        # No annotation file is read after this, so release their names.
        table.files[:] = ""

    def get_baseline(self, indices: Indices) -> Baseline:
        paths = [self._paths[index] for index in indices.tolist()]
        extractor, root = self._tree.extractor, self._tree.image_root
        if (archive := extractor.archive) and extractor.members and root == self._tree.root:
            images = [extractor.members.get(root / path, root / path) for path in paths]
            return ArchiveBaseline("your archive", archive.path.parent, [archive.path.name], archive, images)
        return ImageFilesBaseline("your files", root, paths)

    def iter_probe_items(self, selected_indices: Indices, extra_indices: Indices) -> Iterator[Item]:
        return self.iter_items(np.union1d(selected_indices, extra_indices))

    def iter_probe_images(self, indices: Indices) -> Iterator[bytes | OSError]:
        return (self._tree.read_image(self._paths[index]) for index in indices)

    def iter_items(self, indices: Indices) -> Iterator[Item]:
        class_indices = self._class_indices
        for index in indices:
            entry = self._table[self._row_offsets[index]]
            yield Item(
                get_basename(entry.image) if self._has_unique_names else entry.image,
                self._tree.read_image(entry.image),
                self._label_indices[entry.labels[0]] if entry.labels else NO_LABEL,
                entry.boxes,
                [class_indices[name] for name in entry.classes] if class_indices else entry.classes,
                entry.is_normalized,
                entry.declared_size,
                self._get_sample_fields(entry) | self._get_box_fields(entry) if self.extras else {},
            )

    def _number_classes(self, sibling_labels: set[str], sibling_classes: set[str]) -> None:
        (labels, classes), declared = self._used_names, self._declared_names
        if labels:
            self._label_indices, self.label_names = assign_text_numbers(labels | sibling_labels, declared)
        if classes:
            self._class_indices, self.class_names = assign_text_numbers(classes | sibling_classes, declared)

    def _get_sample_fields(self, entry: Entry) -> dict[str, Any]:
        indices = self._label_indices
        labels = {"labels": [indices[name] for name in entry.labels]} if self._is_multi_label else {}
        masks = self._masks.get(entry.image, {})
        return (
            entry.extras
            | labels
            | {key: self._read_mask(key, file, entry.image) for key, file in masks.items()}
        )

    def _read_mask(self, key: str, file: str, image: str) -> Any:
        """Return the value of the field `key` of `image`, which is stored in `file`."""
        return self._tree.read_image(file)

    def _get_box_fields(self, entry: Entry) -> dict[str, Any]:
        fields = dict(entry.box_fields)
        for key in self._conflicting_keys & fields.keys():
            fields[f"box_{key}"] = fields.pop(key)
        return fields


def build_listing(
    tree: SourceTree, entries: Iterable[Entry], options: SourceOptions, log: ImportLog
) -> ImageFileListing:
    return ImageFileListing(tree, build_entry_table(tree, entries, log), options, log)


def build_entry_table(tree: SourceTree, entries: Iterable[Entry], log: ImportLog) -> EntryTable:
    """Return a table of `entries` with their images resolved. An iterator's are not held in memory."""
    table = EntryTable(entries, references := DiskBackedList[str]())
    resolve_images(tree, table, references, log)
    is_per_image = table.attributes[0].is_per_image
    drop_predictions(table, log)
    if is_per_image:
        add_unannotated_images(tree, table, log)
    return table


def resolve_images(tree: SourceTree, table: EntryTable, references: References, log: ImportLog) -> None:
    """Set each row's image from `references`, and drop the rows whose image is missing."""
    is_per_image = len(table) > 0 and table.attributes[0].is_per_image
    resolver = ImageResolver(tree.images, tree.image_root.name, is_per_image)
    images = resolver.resolve_references(references, table.files, log)
    resolver.check_ambiguity(tree.root)
    if not any(images):
        raise NoSamplesError(
            f"{tree.root / table.files[0]}: none of the annotated images, such as {references[0]}, "
            f"is under {tree.image_root}. Name their directory with --images."
            if len(table)
            else f"{tree.root} has no annotation file that lists images in a supported layout."
        )
    table.images = np.array(images, object)
    is_present = table.images.astype(bool)
    for row in map(int, np.flatnonzero(~is_present)):
        example = table.files[row] if is_per_image else references[row]
        remedy = "Add the images, or name their directory with --images."
        declared = table.attributes[row].splits
        splits = () if is_per_image else infer_split_tuple(table.files[row])
        count_loss = log.get_loss_counter(normalize_declared_splits([declared])[0] + declared + splits)
        kind = "Annotated images that are missing, skipped"
        count_loss(kind, example, remedy=remedy, box_count=int(table.box_counts[row]))
    table.select_rows(is_present)


def choose_image_reference(tree: SourceTree, file: str, declared_name: str = "") -> str:
    """Return the image reference of a per-image `file`, whose stem overrides a stale `declared_name`."""
    if not tree.has_image(file):
        return declared_name or get_stem(file)
    name = get_basename(declared_name.replace("\\", "/"))
    return name if get_stem(name) == get_stem(file) else get_stem(file)


def add_unannotated_images(tree: SourceTree, table: EntryTable, log: ImportLog) -> None:
    """Add the images without an annotation file that are in an annotated directory or in another split."""
    if tree.has_explicit_files or not (unannotated := list(PathSet(table.images).iter_missing(tree.images))):
        return
    directories = set(map(get_directory, table.images))
    stems, paths = (cache(partial(PathIndex, table.images, key)) for key in (get_stem, strip_suffix))
    splits = set(map(infer_split, directories))
    known_components = {part for directory in directories for part in directory.split("/")}
    roots = {root[:depth] for root in map(_find_split_root, directories) for depth in range(len(root) + 1)}
    source_images, masks = PathSet(tree.list_files("image")), find_masks(tree.images)

    def is_sample(image: str) -> bool:
        if (directory := get_directory(image)) in directories:
            return not (image.lower().endswith(".png") and strip_suffix(image) in paths())
        # A name that annotated directories share, such as `face-masks/`, does not indicate masks.
        if is_mask_directory("/".join(part for part in directory.split("/") if part not in known_components)):
            return False
        if (split := infer_split(directory)) is None or (split in splits and get_stem(image) in stems()):
            return False
        return image in source_images and _find_split_root(directory) in roots

    samples = [image for image in unannotated if image not in masks and is_sample(image)]
    append_unannotated_rows(samples, table, log)


def append_unannotated_rows(images: list[str], table: EntryTable, log: ImportLog) -> None:
    for image in images:
        log.count_warning("Images without an annotation file, kept with no boxes", image)
    table.add_rows(images)


def _find_split_root(directory: str) -> tuple[str, ...]:
    """Return the components above the split, which distinguish `test/` from plots in `runs/detect/train/`."""
    parts = directory.split("/")
    depths = [depth for depth, part in enumerate(parts) if infer_split(part)] or [len(parts)]
    depth = next((depth for depth, part in enumerate(parts) if is_split_name(part)), depths[-1])
    return tuple(part for part in parts[:depth] if part and part.lower() not in IMAGE_DIRECTORIES)


def drop_predictions(table: EntryTable, log: ImportLog) -> None:
    """Drop each file or directory whose annotations all have scores, if an unscored one shares an image.

    Boxes are compared only with boxes, and labels only with labels.
    """
    if not any(attributes.is_prediction for attributes in table.attributes):
        return
    starts = table.sort_by_image()
    pairs = zip(table.files, table.attributes, strict=True)
    origins = [sys.intern(get_directory(file)) if row.is_per_image else file for file, row in pairs]

    def iter_annotated_rows() -> Iterator[tuple[str, EntryAttributes, int]]:
        rows = zip(origins, table.attributes, map(int, table.box_counts), strict=True)
        return (row for row in rows if row[2] or row[1].labels)

    box_origins = {origin for origin, _, box_count in iter_annotated_rows() if box_count}
    truth_origins = {origin for origin, row, _ in iter_annotated_rows() if not row.is_prediction}
    scored_origins = {origin for origin, _, _ in iter_annotated_rows()} - truth_origins
    prediction_origins = set[str]()
    for start, end in pairwise(starts):
        image_origins = set(origins[start:end])
        for scored, truth in product(image_origins & scored_origins, image_origins & truth_origins):
            if (scored in box_origins) == (truth in box_origins):
                prediction_origins.add(scored)
    for origin, _, box_count in iter_annotated_rows():
        if origin in prediction_origins:
            kind = "Annotations whose scores mark them as a model's predictions"
            remedy = "Name them as the source to read them."
            log.count_stray(f"{kind}, skipped", origin, remedy, box_count, may_hold_data=True)
        elif origin in scored_origins:
            log.count_warning("Annotations that have scores, and so may be a model's predictions", origin)
    table.select_rows(np.array([origin not in prediction_origins for origin in origins]))


def _report_unlisted_images(tree: SourceTree, images: list[str], log: ImportLog) -> None:
    """Count the unlisted images beside `images`. If only annotations were named, they are not a data loss."""
    directories = set(map(get_directory, images)) if len(images) < len(tree.images) else set()
    for image in log.used_files.iter_missing(tree.images) if directories else ():
        if get_directory(image) in directories:
            log.count_stray("Images that no annotation lists, which are not samples", image)
