"""The classes, boxes and extra fields collected in a scan of row annotations."""

from typing import Any

import numpy as np

from formatbench.sources.field_inference import FieldInferrer
from formatbench.sources.import_log import ImportLog
from formatbench.sources.rows.box_order import MAX_PROBE_IMAGES
from formatbench.sources.rows.columns import Annotations


class AnnotationSummary:
    def __init__(self) -> None:
        self.fields, self.column_log = FieldInferrer(), ImportLog()
        self.label_key = self.class_key = self.box_key = ""
        self.groups: set[str] = set()
        self.boxes = [np.empty((0, 4))]
        self.unclassified_boxes: list[tuple[str, int]] = []
        self.unknown_format_indices: list[int] = []
        """The first rows whose column names do not imply a box format."""

    def add_row(self, annotations: Annotations, index: int, name: str, extras: dict[str, Any]) -> None:
        self.label_key = self.label_key or annotations.label_key
        self.class_key = self.class_key or annotations.class_key
        self.box_key = self.box_key or annotations.box_key
        self.groups.add(annotations.group)
        self.fields.add_sample(extras, annotations.box_fields if len(annotations.boxes) else None)
        if len(annotations.boxes):
            self.boxes.append(annotations.boxes)
            if annotations.classes is None:
                self.unclassified_boxes.append((annotations.name or name, len(annotations.boxes)))
            if not annotations.box_format and len(self.unknown_format_indices) < MAX_PROBE_IMAGES:
                self.unknown_format_indices.append(index)
