"""Load the extra fields of a COCO image: custom keys, captions, segmentations and keypoints."""

import struct
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np

from formatbench.errors import InputError
from formatbench.images.masks import decode_rle, parse_rle_counts
from formatbench.sources.annotations.coco.document import Annotation, Id, Image, record_to_dict
from formatbench.sources.annotations.entries import Entry, compute_bounding_box
from formatbench.sources.field_inference import to_extra_fields
from formatbench.sources.import_log import ImportLog

_CORE_KEYS = {"file_name", "filename", "height", "width", "image_id", "bbox", "bbox_mode", "num_keypoints"}
_RENAMED_KEYS = {"id": "annotation_id", "iscrowd": "crowd"}


class _Rle(msgspec.Struct):
    size: tuple[int, int]
    counts: list[int] | str


_SEGMENTATION_DECODER = msgspec.json.Decoder(list[list[float]] | _Rle | None, strict=False)
_NUMBER_LIST_DECODER = msgspec.json.Decoder(list[float] | None, strict=False)


@dataclass
class ExtraFieldLoader:
    """Loads the extra fields for the images of one COCO file."""

    annotations: Sequence[Annotation]
    captions: dict[int, list[Annotation]]
    """By image row."""
    keypoint_counts: dict[Id | None, int]
    """The number of keypoints that each category declares."""
    max_keypoint_count: list[int]
    """The keypoint count to which each box is padded, in a one-item list that a source's files share."""

    def load_fields(self, row: int, image: Image, indices: Any, entry: Entry, log: ImportLog) -> None:
        items = record_to_dict(image).items()
        image_fields = {key: value for key, value in items if key not in _CORE_KEYS and value is not None}
        entry.extras = to_extra_fields(image_fields, log)
        if captions := self.captions.get(row):
            entry.extras["captions"] = [str(annotation.caption) for annotation in captions]
            entry.extras["caption_ids"] = [annotation.id for annotation in captions]
        if not (annotations := [self.annotations[index] for index in indices.tolist()]):
            return
        custom_fields = {}
        columns = zip(*map(msgspec.structs.astuple, annotations), strict=True)
        for key, values in zip(annotations[0].__struct_encode_fields__, columns, strict=True):
            if key == "segmentation":
                self._load_segmentations(annotations, entry, log)
            elif key == "keypoints":
                if any(values):
                    entry.box_fields[key] = [self._load_keypoints(item, entry, log) for item in annotations]
            elif key not in _CORE_KEYS and values.count(None) < len(values):
                custom_fields[key] = list(values)
        entry.box_fields |= to_extra_fields(custom_fields, log, _RENAMED_KEYS)
        if "crowd" in entry.box_fields:
            entry.box_fields["crowd"] = list(map(bool, entry.box_fields["crowd"]))
        if crowd_count := sum(entry.box_fields.get("crowd", ())):
            log.count_warning("Crowd boxes, kept", entry.image, crowd_count, "The field `crowd` marks them.")

    def _load_segmentations(self, annotations: list[Annotation], entry: Entry, log: ImportLog) -> None:
        for index, annotation in enumerate(annotations):
            try:
                value = parse_segmentation(annotation)
            except ValueError as error:
                error_context = f"annotation {annotation.id} of {entry.image}"
                kind = f"Segmentations that {error}"
                log.count_field_skip(("polygons", "rle"), kind, error_context, "Their boxes are kept.")
                continue
            if value:
                key = "rle" if isinstance(value, dict) else "polygons"
                if key not in entry.box_fields:
                    entry.box_fields[key] = [None] * len(annotations)
                entry.box_fields[key][index] = value

    def _load_keypoints(self, annotation: Annotation, entry: Entry, log: ImportLog) -> Any:
        numbers, padded_count = parse_keypoints(annotation), self.max_keypoint_count[0]
        if numbers is not None and not numbers:
            return None
        expected_count = self.keypoint_counts.get(annotation.category_id) or padded_count
        if numbers is None or len(numbers) != 3 * expected_count:
            error_context = f"annotation {annotation.id} of {entry.image} has {len(numbers or ())} numbers"
            kind = f"Keypoint lists that are not x, y and visibility for each of {expected_count} points"
            remedy = "Their boxes are kept. Write 0, 0, 0 for a point that is unknown."
            log.count_field_skip(("keypoints",), kind, error_context, remedy)
            return None
        return np.array(numbers + [0] * 3 * (padded_count - expected_count), np.float32).reshape(-1, 3)


def parse_segmentation(annotation: Annotation) -> list[array[float]] | dict[str, Any] | None:
    """Return polygons or an RLE. Otherwise raise `ValueError` with a clause that gives the reason."""
    if not annotation.segmentation:
        return None
    try:
        value = _SEGMENTATION_DECODER.decode(annotation.segmentation)
    except msgspec.ValidationError:
        try:
            # Some tools write a single polygon without the outer list.
            value = [_NUMBER_LIST_DECODER.decode(annotation.segmentation) or []]
        except msgspec.ValidationError:
            raise ValueError("are neither polygons nor run lengths (RLE)") from None
    if isinstance(value, _Rle):
        rle = {"size": list(value.size), "counts": value.counts}
        counts = parse_rle_counts(rle)
        if sum(counts) != value.size[0] * value.size[1] or min(counts, default=0) < 0:
            raise ValueError("have run lengths which do not add up to their size")
        return rle
    polygons = []
    for polygon in filter(None, value or ()):
        if len(polygon) % 2:
            raise ValueError("have a polygon which is not pairs of x and y")
        # array() converts a list several times slower than this.
        polygons.append(array("d", struct.pack(f"{len(polygon)}d", *polygon)))
    return polygons


def parse_keypoints(annotation: Annotation) -> list[float] | None:
    """Return the keypoint values of `annotation`, or None if they are not a list of numbers."""
    try:
        return (_NUMBER_LIST_DECODER.decode(annotation.keypoints) if annotation.keypoints else None) or []
    except msgspec.ValidationError:
        return None


def compute_enclosing_box(annotation: Annotation) -> list[float] | None:
    """Return the box around the segmentation of `annotation`, or else its labeled keypoints."""
    try:
        segmentation = parse_segmentation(annotation)
        if isinstance(segmentation, dict):
            rows, columns = np.nonzero(decode_rle(segmentation))
            return [int(columns.min()), int(rows.min()), int(columns.max()) + 1, int(rows.max()) + 1]
        if segmentation:
            return compute_bounding_box([number for part in segmentation for number in part])
        points = np.reshape(parse_keypoints(annotation) or [], (-1, 3))
        return compute_bounding_box(points[points[:, 2] > 0, :2].ravel().tolist())
    except ValueError, InputError:
        return None
