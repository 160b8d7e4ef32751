"""An `Entry` holds one file's annotations of one image. Entries for the same image are merged."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from formatbench.sources.import_log import ImportLog

# Boxes in two files are duplicates within these tolerances, since each file may have rounded them.
_PIXEL_TOLERANCE = 0.051
_NORMALIZED_TOLERANCE = 1e-4


@dataclass(slots=True)
class Entry:
    image: str
    """The annotation's reference to the image, replaced by its path once resolved."""
    annotation_file: str = ""
    splits: tuple[str, ...] = ()
    """The splits that the annotation declares."""
    inferred_splits: tuple[str, ...] | None = None
    """The splits that the importer inferred from the image's directories. They override inference by name."""
    labels: Sequence[str] = ()
    boxes: Any = ()
    """Rows of xmin, ymin, xmax and ymax."""
    classes: Any = ()
    """Class names, or indices into the names that the layout declares."""
    is_normalized: bool = False
    declared_size: tuple[float, float] | None = None
    """Height and width."""
    is_per_image: bool = False
    """Whether each image has its own file, so that an image without one is a sample with no boxes."""
    is_prediction: bool = False
    """Whether the boxes or labels have a model's scores."""
    extras: dict[str, Any] = field(default_factory=dict)
    box_fields: dict[str, list[Any]] = field(default_factory=dict)
    """Extra fields with a value, or None, for each box."""
    loader: Callable[[Entry, ImportLog], None] | None = None
    """Loads the extra fields lazily, for only the samples that are read."""

    def add_box(self, name: str | int, box: Sequence[float], fields: dict[str, Any] | None = None) -> None:
        """Append `box` with the class `name` and the extra `fields`."""
        if not isinstance(self.boxes, list):
            self.boxes, self.classes = list(self.boxes), list(self.classes)
        if fields or self.box_fields:
            for key in fields or ():
                if key not in self.box_fields:
                    self.box_fields[key] = [None] * len(self.boxes)
            for key, values in self.box_fields.items():
                values.append(fields.get(key) if fields else None)
        self.boxes.append(box)
        self.classes.append(name)

    def add_polygon(self, name: str | int, points: Sequence[float], fields: dict[str, Any]) -> None:
        """Append a polygon of flat x, y `points`, with its bounding box."""
        self.add_box(name, compute_bounding_box(points), fields | {"polygons": [points]})


def compute_bounding_box(points: Sequence[float]) -> list[float]:
    """Return xmin, ymin, xmax and ymax of flat x, y `points`."""
    xs, ys = points[::2], points[1::2]
    return [min(xs), min(ys), max(xs), max(ys)]


def merge_entries(entries: list[Entry], log: ImportLog) -> Entry:
    """Load the `entries` of one image and merge them into the first. Duplicate boxes count once."""
    for entry in entries:
        if entry.loader:
            entry.loader(entry, log)
    first = entries[0]
    for other in entries[1:]:
        first.labels = list(dict.fromkeys([*first.labels, *other.labels]))
        first.declared_size = first.declared_size or other.declared_size
        for key, value in other.extras.items():
            if (existing := first.extras.get(key)) is None:
                first.extras[key] = value
            elif key == "captions" and isinstance(existing, list) and isinstance(value, list):
                existing += [caption for caption in value if caption not in existing]
            elif value is not None and value != existing and key != "source_id":
                log.count_warning("Fields whose files disagree on an image, taken from the first", key)
        if len(other.boxes):
            _merge_boxes(first, other, log)
    return first


def _merge_boxes(first: Entry, other: Entry, log: ImportLog) -> None:
    box_count = len(first.boxes)
    if box_count and first.is_normalized != other.is_normalized:
        kind = "Annotations in other units than the first for their image"
        log.count_skip(kind, other.annotation_file, 1, "Name one file at a time.", len(other.boxes))
        return
    first.is_normalized = other.is_normalized
    existing_boxes, existing_classes = np.reshape(first.boxes, (-1, 4)), np.array(first.classes, object)
    is_unmatched = np.ones(box_count, bool)
    tolerance = _NORMALIZED_TOLERANCE if other.is_normalized else _PIXEL_TOLERANCE
    for row, (box, name) in enumerate(zip(other.boxes, other.classes, strict=True)):
        fields = {key: values[row] for key, values in other.box_fields.items()}
        is_close = np.abs(existing_boxes - box).max(axis=1) <= tolerance
        if not len(duplicates := np.flatnonzero(is_unmatched & is_close & (existing_classes == name))):
            first.add_box(name, box, fields)
            continue
        is_unmatched[duplicates[0]] = False
        for key, value in fields.items():
            values = first.box_fields.setdefault(key, [None] * len(first.boxes))
            values[duplicates[0]] = value if values[duplicates[0]] is None else values[duplicates[0]]
    if not is_unmatched.all():
        log.count_warning("Annotations that repeat an image's boxes, counted once", other.annotation_file)
    if box_count and len(first.boxes) > box_count:
        kind = "Annotations that add to an image's boxes from another file, merged"
        remedy = "If they are versions of one another, name just one file or directory as the source."
        log.count_warning(kind, other.annotation_file, remedy=remedy)
