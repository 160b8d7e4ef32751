"""Import Pascal VOC: an XML file per image, with boxes as corners in pixels, kept as written."""

import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import filterfalse
from typing import Any
from xml.etree.ElementTree import Element

from formatbench.errors import InputError
from formatbench.sources.annotations.entries import Entry
from formatbench.sources.annotations.image_files import build_listing, choose_image_reference
from formatbench.sources.field_inference import get_field_key, parse_scalar
from formatbench.sources.files.text import MAX_DEPTH, find_ambiguous_separator, parse_coordinate
from formatbench.sources.files.tree import SourceTree
from formatbench.sources.files.xml_parsing import read_xml
from formatbench.sources.import_log import ImportLog
from formatbench.sources.listing import Listing
from formatbench.sources.options import SourceOptions

_SIGNATURE = re.compile(rb"(?is).*annotation(?!s)")
_CORNERS = ("xmin", "ymin", "xmax", "ymax")
# These tags hold the image's location at annotation time, and are dropped.
_PATH_TAGS = ("folder", "path")
# The mask value of pixels that belong to no class.
_VOID_MASK_VALUE = 255


def find_files(tree: SourceTree) -> list[str]:
    """Return the XML files with an image's stem, even malformed ones, and others with VOC's signature."""
    files = tree.list_files("xml")
    unpaired_files = list(filterfalse(tree.has_image, files))
    non_voc_files = set(unpaired_files).difference(tree.filter_by_signature(_SIGNATURE, unpaired_files))
    return sorted(file for file in files if file not in non_voc_files)


def read_listing(tree: SourceTree, files: list[str], options: SourceOptions, log: ImportLog) -> Listing:
    listing = build_listing(tree, _iter_entries(tree, files, log), options, log)
    listing.fields.mask_fill = _VOID_MASK_VALUE
    return listing


def _iter_entries(tree: SourceTree, files: list[str], log: ImportLog) -> Iterator[Entry]:
    non_voc_files = []
    for file in files:
        root = read_xml(tree.root / file)
        tags = (_normalize_tag(child.tag) for child in root)
        if _normalize_tag(root.tag) != "annotation" and "object" not in tags:
            non_voc_files.append(file)
            continue
        try:
            yield _parse_entry(tree, file, root, log)
        except InputError as error:
            raise InputError(f"{tree.root / file}{error}") from None
    log.used_files.remove(non_voc_files)


def _parse_entry(tree: SourceTree, file: str, root: Element, log: ImportLog) -> Entry:
    entry, filename, objects = Entry("", file, is_per_image=True), "", []
    for child in root:
        tag = _normalize_tag(child.tag)
        if tag == "object":
            objects.append(child)
        elif tag == "objects":
            objects += [element for element in child if _normalize_tag(element.tag) == "object"]
        elif tag == "filename":
            filename = (child.text or "").strip()
        elif tag == "size":
            entry.declared_size = _parse_size(child)
        elif tag not in _PATH_TAGS:
            _add_field(entry.extras, get_field_key(tag, log), _parse_element(child))
    for object_number, element in enumerate(objects, 1):
        name, boxes, fields = "", [], dict[str, Any]()
        for child in element:
            tag = _normalize_tag(child.tag)
            if tag == "name":
                name = name or (child.text or "").strip()
            elif tag == "bndbox":
                boxes.append(_parse_box(child, object_number))
            else:
                key = "annotation_id" if tag == "id" else get_field_key(tag, log)
                _add_field(fields, key, _parse_element(child))
        if not boxes:
            log.count_skip("Objects without a <bndbox>", file, remedy="Give each a box to keep it.")
        for box in boxes:
            entry.add_box(name or "unnamed", box, fields)
    entry.image = choose_image_reference(tree, file, filename)
    return entry


def _parse_box(element: Element, object_number: int) -> list[float]:
    texts_by_tag = {_normalize_tag(child.tag): child.text or "" for child in element}
    try:
        return [_parse_box_coordinate(texts_by_tag[corner]) for corner in _CORNERS]
    except KeyError, ValueError:
        actual = ", ".join(f"{corner}={texts_by_tag.get(corner, '').strip()[:20]!r}" for corner in _CORNERS)
        raise InputError(f", object {object_number}: a box needs four numbers, not {actual}.") from None


@lru_cache(maxsize=4096)
def _parse_box_coordinate(text: str) -> float:
    if "," in text and find_ambiguous_separator(text):
        raise ValueError(text)
    return parse_coordinate(text)


def _parse_size(size: Element) -> tuple[int, int] | None:
    texts_by_tag = {_normalize_tag(child.tag): child.text or "" for child in size}
    try:
        return int(parse_coordinate(texts_by_tag["height"])), int(parse_coordinate(texts_by_tag["width"]))
    except KeyError, ValueError:
        return None


def _parse_element(element: Element, depth: int = 2) -> Any:
    """Return the text or number in `element`, or a dict of its children."""
    if not len(element):
        return _parse_leaf(element.text or "")
    if depth >= MAX_DEPTH:
        raise InputError(f" is nested over {MAX_DEPTH} deep, which is the limit.")
    children: dict[str, Any] = {}
    for child in element:
        _add_field(children, _normalize_tag(child.tag), _parse_element(child, depth + 1))
    return children


def _add_field(fields: dict[str, Any], key: str, value: Any) -> None:
    """Set `fields[key]`, collecting the values of a repeated tag such as `<part>` in a list."""
    if key in fields:
        fields[key] = [*fields[key], value] if isinstance(fields[key], list) else [fields[key], value]
    else:
        fields[key] = value


@lru_cache(maxsize=4096)
def _parse_leaf(text: str) -> str | int | float | None:
    return parse_scalar(text.strip())


@lru_cache(maxsize=256)
def _normalize_tag(tag: str) -> str:
    return tag.rpartition("}")[2].lower()
