"""Import CVAT for images: one XML file, with an `<image>` for each image and its shapes in pixels."""

import re
from collections.abc import Iterable
from itertools import filterfalse
from typing import Any
from xml.etree.ElementTree import Element

from formatbench.errors import InputError
from formatbench.sources.annotations.entries import Entry
from formatbench.sources.annotations.image_files import build_listing
from formatbench.sources.annotations.tools.shapes import add_points, add_rectangle, skip_shape
from formatbench.sources.field_inference import parse_scalar, to_extra_fields
from formatbench.sources.files.paths import get_directory
from formatbench.sources.files.text import parse_coordinate
from formatbench.sources.files.tree import SourceTree
from formatbench.sources.files.xml_parsing import read_xml
from formatbench.sources.import_log import ImportLog
from formatbench.sources.listing import Listing
from formatbench.sources.options import SourceOptions

_SIGNATURE = re.compile(rb"(?s).*<annotations>.*<(meta>|image |track )")
_CORNERS = ("xtl", "ytl", "xbr", "ybr")
_GEOMETRY_ATTRIBUTES = ("label", "points", "rotation", *_CORNERS)


def find_files(tree: SourceTree) -> list[str]:
    return tree.filter_by_signature(_SIGNATURE, list(filterfalse(tree.has_image, tree.list_files("xml"))))


def read_listing(tree: SourceTree, files: list[str], options: SourceOptions, log: ImportLog) -> Listing:
    entries, images = [], set(tree.images)
    for file in files:
        root = read_xml(tree.root / file, None)
        for _ in root.iterfind("track"):
            log.count_skip("Tracks through a video", file, remedy="Export as CVAT for images to keep them.")
        for image in root.iterfind("image"):
            try:
                entries.append(entry := _parse_entry(file, image, log))
            except (KeyError, ValueError) as error:
                context = f"{tree.root / file}, image {image.get('name')}"
                raise InputError(f"{context}: {error} is missing or is not a number. Fix it.") from None
            # A project export has a directory for each subset, and names may repeat across them.
            path = f"{get_directory(file)}/images/{image.get('subset')}/{entry.image}".lstrip("/")
            if path in images:
                entry.image = path
    return build_listing(tree, entries, options, log)


def _parse_entry(file: str, image: Element, log: ImportLog) -> Entry:
    attributes = dict(image.attrib)
    entry, labels = Entry(attributes.pop("name"), file), []
    if "height" in attributes and "width" in attributes:
        height, width = attributes.pop("height"), attributes.pop("width")
        entry.declared_size = parse_coordinate(height), parse_coordinate(width)
    # CVAT writes `default` for a task without a subset.
    if (subset := attributes.pop("subset", "default")) not in ("", "default"):
        entry.splits = (subset,)
    entry.extras = to_extra_fields({key: parse_scalar(text) for key, text in attributes.items()}, log)
    for shape in image:
        name = shape.get("label", "unnamed")
        if shape.tag == "tag":
            labels.append(name)
            entry.extras |= _parse_attributes([], shape, log)
            continue
        pairs = [pair for pair in shape.items() if pair[0] not in _GEOMETRY_ATTRIBUTES]
        fields = _parse_attributes(pairs, shape.iterfind("attribute"), log)
        if shape.tag == "box":
            box = [parse_coordinate(shape.attrib[corner]) for corner in _CORNERS]
            center = (box[0] + box[2]) / 2, (box[1] + box[3]) / 2
            add_rectangle(entry, name, box, parse_coordinate(shape.get("rotation", "0")), center, fields)
        elif shape.tag in ("polygon", "polyline", "points"):
            points = [parse_coordinate(number) for number in re.split("[,;]", shape.attrib["points"])]
            add_points(entry, name, shape.tag, points[: len(points) // 2 * 2], fields)
        else:
            skip_shape(shape.tag, file, log)
    entry.labels = labels
    return entry


def _parse_attributes(
    pairs: list[tuple[str, str]], children: Iterable[Element], log: ImportLog
) -> dict[str, Any]:
    texts = dict(pairs) | {child.get("name", ""): child.text or "" for child in children}
    booleans = {"true": True, "false": False}
    fields = {key: booleans.get(text, parse_scalar(text)) for key, text in texts.items() if key}
    return to_extra_fields(fields, log)
