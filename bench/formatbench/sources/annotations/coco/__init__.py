"""Import COCO JSON: many images per file, with boxes as x, y, width and height in pixels."""

import re
import statistics
from collections import defaultdict
from contextlib import suppress
from functools import partial
from itertools import chain, islice, pairwise, repeat
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np

from formatbench.core.columns import Array, lengths_to_offsets
from formatbench.core.extra_fields import create_keypoint_spec, get_standard_spec, infer_flip_order
from formatbench.core.field_roles import FieldSpec
from formatbench.errors import InputError
from formatbench.sources.annotations.coco.document import (
    Annotation,
    Category,
    Document,
    Id,
    parse_document,
    read_categories,
    record_to_dict,
)
from formatbench.sources.annotations.coco.extra_fields import (
    ExtraFieldLoader,
    compute_enclosing_box,
    parse_keypoints,
)
from formatbench.sources.annotations.entries import Entry
from formatbench.sources.annotations.image_files import ImageFileListing, build_entry_table
from formatbench.sources.files.paths import get_basename, get_natural_sort_key
from formatbench.sources.files.sibling_splits import iter_sibling_trees
from formatbench.sources.files.text import normalize_text
from formatbench.sources.files.tree import SourceTree
from formatbench.sources.import_log import ImportLog
from formatbench.sources.listing import Listing, to_xyxy
from formatbench.sources.options import SourceOptions
from formatbench.sources.rows.box_order import find_box_formats

# Git LFS pointers and HTML pages match too, so that the error can identify a failed download.
_SIGNATURE = re.compile(
    rb'(?s)[^\[{]*\{.*"(?:(?:images|annotations|categories|licenses)"\s*:\s*\[|info"\s*:\s*\{)'
    rb"|version https://git-lfs|(?i:\s*<(!doctype html|html))"
)
# Companion files add fields to the images of `instances_*.json`. Files of other tasks are ignored.
_COMPANION_PREFIXES = ("captions", "person_keypoints")
_OTHER_TASKS = re.compile(r"(stuff|panoptic|image_info)(?![a-z])")
# Detectron2's BoxMode, by number.
_BOX_MODES = ("XYXY_ABS", "XYWH_ABS", "XYXY_REL", "XYWH_REL")
_PROBE_COUNT = 100
_PROBE_BOX_COUNT = 2000


def find_files(tree: SourceTree) -> list[str]:
    files = tree.filter_by_signature(_SIGNATURE, tree.list_files("json"))
    files = [file for file in files if not _OTHER_TASKS.match(get_basename(file))] or files
    return sorted(files, key=lambda file: get_basename(file).startswith(_COMPANION_PREFIXES))


def read_listing(tree: SourceTree, files: list[str], options: SourceOptions, log: ImportLog) -> Listing:
    builder = _CocoEntryBuilder(options, log)
    for file in files:
        document, categories = parse_document(tree.root / file)
        if document.images:
            builder.add_document(tree.root / file, file, document, categories)
        else:
            log.used_files.remove([file])
    for sibling in iter_sibling_trees(tree.source_paths, options.images):
        for file in find_files(sibling):
            for category in read_categories(sibling.root / file):
                builder.register_category(category)
    builder.sort_classes()
    images = build_entry_table(tree, builder.entries, log)
    listing = ImageFileListing(tree, images, options, log, tuple(builder.class_indices))
    specs = listing.fields.declared_specs
    specs["keypoints"] = builder.build_keypoint_spec()
    if builder.has_integer_ids:
        specs["category_id"] = get_standard_spec("category_id", about=builder.metadata)
    return listing


class _CocoEntryBuilder:
    """Collects the entries of several COCO files, matching their classes by name."""

    def __init__(self, options: SourceOptions, log: ImportLog) -> None:
        self._options, self._log = options, log
        self.entries: list[Entry] = []
        self.class_indices: dict[str, int] = {}
        self.metadata: dict[str, Any] = {}
        """Dataset-level keys of the files, such as `categories` and `licenses`."""
        self.has_integer_ids = True
        self._declared_ids = defaultdict[str, set[str]](set)
        self._class_arrays: list[Array] = []
        """Each file's classes, of which its entries hold views."""
        self._keypoint_names: dict[int, list[str]] = {}
        self._max_keypoint_count = [0]

    def add_document(self, path: Path, file: str, document: Document, categories: list[Category]) -> None:
        rows: dict[Id | None, int] = {}
        for row, image in enumerate(document.images):
            if rows.setdefault(image.id, row) != row:
                raise InputError(f"{path}: two images have the id {image.id!r}. Give each a unique id.")
        _add_id_aliases(rows)
        annotations, captions = self._partition_annotations(path, document.annotations or [], rows)
        image_ids = map(attrgetter("image_id"), annotations)
        image_rows = np.fromiter(map(rows.get, image_ids, repeat(-1)), np.int64)
        for index in np.flatnonzero(image_rows < 0).tolist():
            example = f"image_id {annotations[index].image_id} in {path.name}"
            self._log.count_skip("Annotations without an image", example, remedy="List their images too.")
        order = np.argsort(image_rows, kind="stable")[np.count_nonzero(image_rows < 0) :]
        classes = self._map_classes(annotations, image_rows >= 0, categories)[order]
        self._class_arrays.append(classes)
        boxes = self._convert_boxes(path, annotations, image_rows, document)[order]
        keypoint_counts = self._count_keypoints(annotations, categories)
        field_loader = ExtraFieldLoader(annotations, captions, keypoint_counts, self._max_keypoint_count)
        scores = [annotation.score for annotation in annotations[:_PROBE_COUNT]]
        is_prediction = all(isinstance(score, int | float) for score in scores) and any(s < 1 for s in scores)
        is_normalized = self._options.box_units == "fractions"
        offsets = lengths_to_offsets(np.bincount(image_rows[order], minlength=len(document.images))).tolist()
        for row, (image, (start, stop)) in enumerate(zip(document.images, pairwise(offsets), strict=True)):
            entry = Entry(
                image.file_name or image.filename or image.coco_url or str(image.id),
                file,
                boxes=boxes[start:stop],
                classes=classes[start:stop],
                is_normalized=is_normalized,
                is_prediction=is_prediction,
                loader=partial(field_loader.load_fields, row, image, order[start:stop]),
            )
            if image.height is not None and image.width is not None:
                entry.declared_size = image.height, image.width
            self.entries.append(entry)
        self._collect_metadata(path, document)

    def register_category(self, category: Category) -> int:
        """Return the index of `category`, which is provisional until `sort_classes`."""
        name = normalize_text(str(category.name or category.id)).strip()
        self._declared_ids[name].add(str(category.id))
        return self.class_indices.setdefault(name, len(self.class_indices))

    def sort_classes(self) -> None:
        """Renumber the classes by their lowest id, whatever the files' order. Undeclared ones come last."""

        def get_sort_key(name: str) -> tuple[Any, ...]:
            ids = self._declared_ids[name]
            return not ids, min(map(get_natural_sort_key, ids or [name])), name

        names = sorted(self.class_indices, key=get_sort_key)
        new_indices = np.argsort([self.class_indices[name] for name in names])
        for classes in self._class_arrays:
            classes[:] = new_indices[classes]
        self._keypoint_names = {int(new_indices[i]): points for i, points in self._keypoint_names.items()}
        self.class_indices = {name: index for index, name in enumerate(names)}

    def build_keypoint_spec(self) -> FieldSpec:
        keypoint_count, names = self._max_keypoint_count[0], self._keypoint_names
        if len(set(map(tuple, names.values()))) <= 1:
            return create_keypoint_spec(keypoint_count, next(iter(names.values()), ()))
        flips = [infer_flip_order(names.get(i, ()), keypoint_count) for i in self.class_indices.values()]
        has_pairs = any(order != tuple(range(keypoint_count)) for order in flips)
        return create_keypoint_spec(keypoint_count, flips=flips if has_pairs else ())

    def _partition_annotations(
        self, path: Path, annotations: list[Annotation], rows: dict[Id | None, int]
    ) -> tuple[list[Annotation], dict[int, list[Annotation]]]:
        """Return the annotations that have a box (derived if necessary), and the captions by image row."""
        captions = defaultdict(list)
        with suppress(TypeError):
            if set(map(len, map(attrgetter("bbox"), annotations))) <= {4}:
                return annotations, {}
        irregular = [pair for pair in enumerate(annotations) if not pair[1].bbox or len(pair[1].bbox) != 4]
        for index, annotation in irregular:
            example = f"image_id {annotation.image_id} in {path.name}"
            if bbox := annotation.bbox:
                raise InputError(f"{path}, annotation {index}: a bbox has 4 numbers, not {len(bbox)}.")
            if annotation.caption is not None and annotation.image_id in rows:
                captions[rows[annotation.image_id]].append(annotation)
            elif box := compute_enclosing_box(annotation):
                annotation.bbox, annotation.bbox_mode = tuple(box), 0
                self._log.count_warning("Annotations without a bbox, given their points' extent", example)
            else:
                self._log.count_skip("Annotations without a bbox", example, remedy="Add a box or a polygon.")
        return [annotation for annotation in annotations if annotation.bbox], captions

    def _map_classes(
        self, annotations: list[Annotation], has_image: Array, categories: list[Category]
    ) -> Array:
        classes: dict[Id | None, int] = {item.id: self.register_category(item) for item in categories}
        _add_id_aliases(classes)
        ids = list(map(attrgetter("category_id"), annotations))
        used_ids = dict.fromkeys(ids if has_image.all() else np.array(ids, object)[has_image].tolist())
        self.has_integer_ids &= all(isinstance(key, int) and abs(key) < 1 << 63 for key in used_ids)
        for key in used_ids:
            if key not in classes:
                self._log.count_warning("Categories that are not declared, named by their id", str(key))
                classes[key] = self.class_indices.setdefault(str(key), len(self.class_indices))
        first_ids: dict[int, Id] = {}
        used_id_strings = set(map(str, used_ids))
        for category in categories:
            is_used = str(category.id) in used_id_strings
            if is_used and first_ids.setdefault(classes[category.id], category.id) != category.id:
                kind = "Categories with the name of another, read as one class"
                self._log.count_warning(kind, str(category.name))
        return np.fromiter(map(classes.get, ids, repeat(-1)), np.int64)

    def _convert_boxes(
        self, path: Path, annotations: list[Annotation], image_rows: Array, document: Document
    ) -> Array:
        """Return the boxes as corners, applying each annotation's `bbox_mode` where it has one."""
        raw_values = np.fromiter(chain.from_iterable(map(attrgetter("bbox"), annotations)), np.float64)
        boxes = to_xyxy(raw_values, self._options.box_format or "xywh")
        modes = list(map(attrgetter("bbox_mode"), annotations))
        for mode in set(modes) - {None}:
            name = dict(enumerate(_BOX_MODES)).get(mode) or str(mode).removeprefix("BoxMode.")
            if name not in _BOX_MODES:
                raise InputError(f"{path}: bbox_mode is {mode!r}. Write 0 for xyxy, or 1 for COCO's xywh.")
            rows = np.flatnonzero(np.array(modes, object) == mode)
            boxes[rows] = to_xyxy(raw_values.reshape(-1, 4)[rows], name[:4].lower())
            if name.endswith("REL"):
                sizes = np.array([(image.width, image.height) * 2 for image in document.images], np.float64)
                boxes[rows] *= sizes[image_rows[rows]]
        if len(boxes) and self._options.box_units is None and boxes.max() <= 1 and (boxes % 1).any():
            raise InputError(f"{path}: no box exceeds 1, but COCO uses pixels. Pass --box-units fractions.")
        if not (self._options.box_format or self._options.box_units) and set(modes) == {None}:
            _check_box_format(path, annotations, image_rows, document)
        return boxes

    def _count_keypoints(
        self, annotations: list[Annotation], categories: list[Category]
    ) -> dict[Id | None, int]:
        """Return the keypoint count by category ID. If none is declared, use the mode of the first lists."""
        counts: dict[Id | None, int] = {}
        for category in categories:
            if category.keypoints:
                counts[category.id] = len(category.keypoints)
                self._keypoint_names[self.register_category(category)] = list(map(str, category.keypoints))
        keypoint_lists = filter(None, map(parse_keypoints, filter(attrgetter("keypoints"), annotations)))
        lengths = [] if counts else [len(numbers) for numbers in islice(keypoint_lists, _PROBE_COUNT)]
        modal_count = -(-statistics.mode(lengths) // 3) if lengths else 0
        self._max_keypoint_count[0] = max(*self._max_keypoint_count, modal_count, *counts.values())
        _add_id_aliases(counts)
        return counts

    def _collect_metadata(self, path: Path, document: Document) -> None:
        for key, value in record_to_dict(document).items():
            if key in ("categories", "licenses"):
                known_ids = {str(item.get("id")) for item in self.metadata.setdefault(key, [])}
                items = [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []
                self.metadata[key] += [item for item in items if str(item.get("id")) not in known_ids]
            elif key in ("images", "annotations") or not value:
                continue
            elif isinstance(value, list) and len(value) > _PROBE_COUNT:
                kind = "Entries of non-standard COCO lists"
                self._log.count_skip(kind, f"{key} in {path.name}", len(value), "No sample can hold them.")
            else:
                self.metadata.setdefault(key, value)


def _check_box_format(
    path: Path, annotations: list[Annotation], image_rows: Array, document: Document
) -> None:
    """Raise `InputError` if the boxes lie inside their images as corners, but not as COCO's xywh."""
    indices = np.flatnonzero(image_rows >= 0)[:: len(annotations) // _PROBE_BOX_COUNT + 1].tolist()
    images = (document.images[row] for row in image_rows[indices])
    sizes = np.array([(image.width or np.inf, image.height or np.inf) for image in images]).reshape(-1, 2)
    boxes = np.array([annotations[index].bbox for index in indices])
    formats = find_box_formats(boxes, sizes, (annotations[i].area for i in indices)) if indices else []
    if "xyxy" in formats and "xywh" not in formats:
        raise InputError(
            f"{path}: the boxes fit their images as two corners, but not as COCO's x, y, width and height. "
            "Pass --box-format xyxy, or --box-format xywh to read them as COCO's."
        )


def _add_id_aliases(mapping: dict[Id | None, int]) -> None:
    """Add both forms of each key to `mapping`: some writers use 7 in one list and "7" in another."""
    for key, value in list(mapping.items()):
        if isinstance(key, int):
            mapping.setdefault(str(key), value)
        elif isinstance(key, str) and key.isdecimal() and len(key) < 20:
            mapping.setdefault(int(key), value)
