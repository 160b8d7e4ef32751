"""Import Apple's Create ML: a JSON list of images, whose boxes are a center and a size in pixels."""

import re
from typing import Any

import msgspec

from formatbench.sources.annotations.entries import Entry
from formatbench.sources.annotations.image_files import build_listing
from formatbench.sources.field_inference import to_extra_fields
from formatbench.sources.files.text import decode_json, read_text, to_class_name, translate_json_errors
from formatbench.sources.files.tree import SourceTree
from formatbench.sources.import_log import ImportLog
from formatbench.sources.listing import Listing
from formatbench.sources.options import SourceOptions

_SIGNATURE = re.compile(
    rb'(?s)[^\[{]*\[\s*\{(?=.*"image(filename)?"\s*:\s*").*"(coordinates"|annotations?"\s*:\s*\[\s*\])'
)


class _Box(msgspec.Struct):
    x: float
    y: float
    width: float
    height: float


def find_files(tree: SourceTree) -> list[str]:
    return tree.filter_by_signature(_SIGNATURE, tree.list_files("json"))


def read_listing(tree: SourceTree, files: list[str], options: SourceOptions, log: ImportLog) -> Listing:
    # labelImg writes a file for each image.
    entries, is_per_image = [], all(map(tree.has_image, files))
    for file in files:
        with translate_json_errors(tree.root / file, "Create ML"):
            for row in decode_json(read_text(tree.root / file, None), list[dict[str, Any]]):
                image = str(row.pop("image", "") or row.pop("imagefilename", ""))
                entry = Entry(image, file, is_per_image=is_per_image)
                objects = row.pop("annotations", None) or row.pop("annotation", None) or []
                for annotation in msgspec.convert(objects, list[dict[str, Any]]):
                    _add_annotation(entry, annotation, log)
                entry.extras = to_extra_fields(row, log)
                entries.append(entry)
    return build_listing(tree, entries, options, log)


def _add_annotation(entry: Entry, annotation: dict[str, Any], log: ImportLog) -> None:
    box = msgspec.convert(annotation.pop("coordinates", None), _Box, strict=False)
    name = annotation.pop("label", "unnamed")
    corners = [box.x - box.width / 2, box.y - box.height / 2, box.x + box.width / 2, box.y + box.height / 2]
    entry.add_box(to_class_name(name), corners, to_extra_fields(annotation, log))
