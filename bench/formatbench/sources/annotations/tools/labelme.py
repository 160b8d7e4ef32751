"""Import LabelMe: a JSON file per image, with shapes in pixels of the image after EXIF orientation."""

import math
import posixpath
import re
from typing import Any

import msgspec

from formatbench.sources.annotations.entries import Entry, compute_bounding_box
from formatbench.sources.annotations.image_files import build_listing, choose_image_reference
from formatbench.sources.annotations.tools.shapes import add_points, skip_shape
from formatbench.sources.field_inference import to_extra_fields
from formatbench.sources.files.paths import get_directory, get_stem
from formatbench.sources.files.text import decode_json, read_text, to_class_name, translate_json_errors
from formatbench.sources.files.tree import SourceTree
from formatbench.sources.import_log import ImportLog
from formatbench.sources.listing import Listing
from formatbench.sources.options import SourceOptions

_SIGNATURE = re.compile(rb'(?s)[^\[{]*\{.*"(shapes"\s*:\s*\[|image(Path|Data)")')
# `version` (of the tool) and `imageData` (a copy of the image) are dropped. The others are parsed.
_NON_EXTRA_KEYS = ("version", "imageData", "shapes", "imagePath", "imageHeight", "imageWidth", "flags")


class _Shape(msgspec.Struct):
    label: str | int
    points: list[tuple[float, float]]
    shape_type: str | None = None


class _File(msgspec.Struct, rename="camel"):
    shapes: list[dict[str, Any]] = []
    flags: dict[str, Any] | None = None
    image_path: str | None = None
    image_height: float | None = None
    image_width: float | None = None


def find_files(tree: SourceTree) -> list[str]:
    return tree.filter_by_signature(_SIGNATURE, tree.list_files("json"))


def read_listing(tree: SourceTree, files: list[str], options: SourceOptions, log: ImportLog) -> Listing:
    entries, images = [], set(tree.images)
    for file in files:
        with translate_json_errors(tree.root / file, "LabelMe"):
            raw_document = decode_json(read_text(tree.root / file, None))
            entries.append(_parse_entry(tree, images, file, raw_document, log))
    listing = build_listing(tree, entries, options, log)
    listing.assumes_exif = True
    return listing


def _parse_entry(tree: SourceTree, images: set[str], file: str, raw_document: Any, log: ImportLog) -> Entry:
    document = msgspec.convert(raw_document, _File, strict=False)
    declared_path = (document.image_path or "").replace("\\", "/")
    path = posixpath.normpath(posixpath.join(get_directory(file), declared_path))
    if path not in images or get_stem(path) != get_stem(file):
        path = choose_image_reference(tree, file, declared_path)
    entry = Entry(path, file, is_per_image=True)
    entry.labels = [name for name, is_set in (document.flags or {}).items() if is_set]
    extras = {key: value for key, value in raw_document.items() if value and key not in _NON_EXTRA_KEYS}
    entry.extras = to_extra_fields(extras, log)
    if document.image_height and document.image_width:
        entry.declared_size = document.image_height, document.image_width
    for raw_shape in document.shapes:
        shape = msgspec.convert(raw_shape, _Shape, strict=False)
        name, kind = to_class_name(shape.label), shape.shape_type or "polygon"
        points = [number for point in shape.points for number in point]
        items = (item for item in raw_shape.items() if item[0] not in _Shape.__struct_fields__)
        fields = to_extra_fields({key: value for key, value in items if value not in (None, "", {})}, log)
        if not points or kind == "mask":
            skip_shape(kind, file, log)
        elif kind == "rectangle":
            entry.add_box(name, compute_bounding_box(points), fields)
        elif kind == "circle":
            (x, y), radius = shape.points[0], math.dist(shape.points[0], shape.points[-1])
            entry.add_box(name, [x - radius, y - radius, x + radius, y + radius], fields | {"shape": kind})
        else:
            add_points(entry, name, kind, points, fields)
    return entry
