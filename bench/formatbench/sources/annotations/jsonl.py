"""Import one row per image from JSON Lines, or from the `metadata.parquet` of a Hugging Face image folder."""

import json
import re
from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np

from formatbench.core.field_roles import to_json_text
from formatbench.errors import InputError
from formatbench.sources.annotations.dataset_card import apply_dataset_card
from formatbench.sources.annotations.entries import Entry
from formatbench.sources.annotations.entry_table import EntryTable
from formatbench.sources.annotations.image_files import ImageFileListing, build_entry_table
from formatbench.sources.annotations.image_folder import build_directory_listing
from formatbench.sources.class_numbering import ClassNumbering
from formatbench.sources.column_roles import infer_column_roles
from formatbench.sources.field_inference import get_field_key
from formatbench.sources.files.file_types import IMAGE_SUFFIX
from formatbench.sources.files.paths import get_basename
from formatbench.sources.files.text import stream_lines, to_class_name, translate_json_errors
from formatbench.sources.files.tree import SourceTree
from formatbench.sources.import_log import ImportLog, NoSamplesError
from formatbench.sources.listing import Listing, are_boxes_normalized, to_xyxy
from formatbench.sources.options import SourceOptions
from formatbench.sources.rows.box_order import MAX_PROBE_IMAGES, infer_box_format, read_image_size
from formatbench.sources.rows.columns import Annotations, RowParser
from formatbench.sources.rows.files import SourceFiles, translate_corruption_errors
from formatbench.sources.rows.parquet import ParquetPart

_NON_FINITE = re.compile(r"[\[,](NaN|-?Infinity)[,\]]")
_SIGNATURE = re.compile(rf"(?s)[^{{]*\{{.*?{IMAGE_SUFFIX}".encode())


def find_files(tree: SourceTree) -> list[str]:
    tables = [file for file in tree.list_files("parquet") if get_basename(file) == "metadata.parquet"]
    return tree.filter_by_signature(_SIGNATURE, tree.list_files("jsonl")) + (tables if tree.images else [])


def read_listing(tree: SourceTree, files: list[str], options: SourceOptions, log: ImportLog) -> Listing:
    entries, box_entries, label_values, labels = [], [], [], ClassNumbering()
    columns = RowParser("", None, (), options, log, has_names=False)
    for file in files:
        for error_context, row in _iter_rows(tree, file):
            entry, annotations = _parse_entry(file, row, error_context, columns)
            entries.append(entry)
            if len(entry.boxes):
                box_entries.append((entry, annotations))
            labels.add_values(annotations.labels or [annotations.label])
            value: Any = annotations.label if annotations.labels is None else annotations.labels
            label_values.append((annotations.label_key, value))
    for entry, (key, value) in zip(entries, label_values, strict=True):
        if labels.is_valid:
            values = value if isinstance(value, list) else [value]
            entry.labels = [to_class_name(label) for label in values if label is not None]
        elif key:
            log.add_note(f"'{key}' holds other values than classes, so it is an extra field.")
            entry.extras[get_field_key(key, log)] = value
    images = build_entry_table(tree, entries, log)
    if box_entries:
        _convert_boxes(tree, images, box_entries, options, log)
    if box_entries or any(entry.labels for entry in entries):
        apply_dataset_card(tree, images, log)
        return ImageFileListing(tree, images, options, log)
    return build_directory_listing(tree, images, options, log)


def _iter_rows(tree: SourceTree, file: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each row of `file`, after its location for error messages."""
    if file.endswith(".parquet"):
        table = ParquetPart(SourceFiles.from_tree(tree), file)
        with translate_corruption_errors(table.full_path):
            for index, row in enumerate(table.iter_rows(np.arange(table.row_count))):
                yield f"{table.full_path}, row {index}", row
        return
    for line_number, line in enumerate(stream_lines(tree.root / file), 1):
        if line.strip():
            with translate_json_errors(
                error_context := f"{tree.root / file}, line {line_number}", "JSON Lines"
            ):
                # Unlike msgspec, `json` reads the NaN and Infinity that it writes.
                row = msgspec.convert(json.loads(line), dict[str, Any])
            yield error_context, row


def _convert_boxes(
    tree: SourceTree,
    table: EntryTable,
    pairs: list[tuple[Entry, Annotations]],
    options: SourceOptions,
    log: ImportLog,
) -> None:
    """Convert the boxes of the entries in `pairs` to corners. Hugging Face's guide writes them as xywh."""
    is_normalized = are_boxes_normalized(np.concatenate([entry.boxes for entry, _ in pairs]), options, log)
    default = options.box_format or "xywh"
    unknown = {id(entry): annotations for entry, annotations in pairs if not annotations.box_format}
    probed = [entry for row in range(len(table)) if id(entry := table[row]) in unknown]
    if probed and not options.box_format:
        probed = probed[:: len(probed) // MAX_PROBE_IMAGES + 1]
        sizes = ((1, 1) if is_normalized else read_image_size(tree.read_image(e.image), True) for e in probed)
        samples = zip((unknown[id(entry)] for entry in probed), sizes, strict=True)
        default = infer_box_format(samples, str(tree.root / probed[0].annotation_file), log, default)
    for entry, annotations in pairs:
        entry.boxes = to_xyxy(entry.boxes, options.box_format or annotations.box_format or default)
        entry.is_normalized = is_normalized


def _parse_entry(
    file: str, row: dict[str, Any], error_context: str, columns: RowParser
) -> tuple[Entry, Annotations]:
    """Return the entry for one `row` of `file`, without labels, and the row's annotations."""
    image_key = columns.options.image_key
    keys = (image_key,) if image_key else infer_column_roles(tuple(row)).paths
    if not (key := next((key for key in keys if isinstance(row.get(key), str)), None)):
        raise NoSamplesError(f"{error_context} has no `file_name`. Name the images' key with --image-key.")
    entry = Entry(row.pop(key), file)
    if isinstance(row.get("split"), str):
        entry.splits = (row["split"],)
    annotations = columns.parse_annotations(row)
    objects = row.get("objects")
    has_boxes = isinstance(objects, dict) and "bbox" in objects
    if has_boxes and (not annotations.group or any(key.startswith("objects.") for key in annotations.extras)):
        raise InputError(
            f"{error_context}: the lists under `objects` must each have a value for every box, "
            "and `bbox` four numbers."
        )
    shapes = [annotations.box_fields.get(key) for key in ("polygons", "keypoints")]
    if not np.isfinite(annotations.boxes).all() or _NON_FINITE.search(to_json_text(shapes)):
        raise InputError(f"{error_context}: a coordinate is NaN or infinite. Fix or remove that box.")
    if isinstance(annotations.label, float) and np.isnan(annotations.label):
        # pandas writes NaN for a missing value.
        annotations.label = None
    entry.boxes = annotations.boxes
    entry.classes = list(map(to_class_name, annotations.classes or ["unnamed"] * len(entry.boxes)))
    entry.box_fields = {key: list(values) for key, values in annotations.box_fields.items()}
    entry.extras = dict(item for item in annotations.extras.items() if item != ("objects", []))
    return entry, annotations
