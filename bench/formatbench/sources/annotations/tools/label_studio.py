"""Import Label Studio's JSON export: a list of tasks, whose regions are in percent of the image size."""

import re
from typing import Any

import msgspec

from formatbench.sources.annotations.entries import Entry
from formatbench.sources.annotations.image_files import build_listing
from formatbench.sources.annotations.tools.shapes import add_points, add_rectangle, skip_shape
from formatbench.sources.field_inference import to_extra_fields
from formatbench.sources.files.file_types import IMAGE_SUFFIX
from formatbench.sources.files.paths import get_basename
from formatbench.sources.files.text import decode_json, read_text, to_class_name, translate_json_errors
from formatbench.sources.files.tree import SourceTree
from formatbench.sources.import_log import ImportLog
from formatbench.sources.listing import Listing
from formatbench.sources.options import SourceOptions

_SIGNATURE = re.compile(rb'(?s)[^\[{]*\[\s*\{.*"(result"\s*:\s*\[|data"\s*:\s*\{)')
# The prefix that Label Studio adds to the name of an uploaded file.
_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-")


class _Value(msgspec.Struct):
    x: float | None = None
    y: float = 0
    width: float = 0
    height: float = 0
    rotation: float = 0
    points: list[tuple[float, float]] = []


class _Result(msgspec.Struct):
    type: str
    id: str | int | None = None
    from_name: str = ""
    value: dict[str, Any] = {}
    original_width: float | None = None
    original_height: float | None = None


class _Annotation(msgspec.Struct):
    result: list[_Result] = []
    was_cancelled: bool = False


class _Task(msgspec.Struct):
    data: dict[str, Any]
    id: int | str | None = None
    annotations: list[_Annotation] = []
    predictions: list[Any] = []


def find_files(tree: SourceTree) -> list[str]:
    return tree.filter_by_signature(_SIGNATURE, tree.list_files("json"))


def read_listing(tree: SourceTree, files: list[str], options: SourceOptions, log: ImportLog) -> Listing:
    entries = []
    for file in files:
        with translate_json_errors(tree.root / file, "Label Studio"):
            text = read_text(tree.root / file, None)
            for task in decode_json(text, list[_Task], strict=False):
                entries += _parse_task(tree, file, task, log)
    listing = build_listing(tree, entries, options, log)
    listing.assumes_exif = True
    return listing


def _parse_task(tree: SourceTree, file: str, task: _Task, log: ImportLog) -> list[Entry]:
    """Return an entry for each annotator's annotation of `task`."""
    key = next((key for key, value in task.data.items() if re.search(IMAGE_SUFFIX, str(value))), None)
    if key is None:
        log.count_skip("Tasks that name no image file", f"task {task.id} in {file}")
        return []
    image = str(task.data.pop(key))
    if not tree.has_image(image) and _UPLOAD_PREFIX.match(get_basename(image)):
        image = get_basename(image)[9:]
    if task.predictions:
        log.count_stray("Tasks with a model's predictions, which are not annotations", f"task {task.id}")
    extras = {"source_id": task.id} | to_extra_fields(task.data, log)
    entries = []
    for annotation in [item for item in task.annotations if not item.was_cancelled] or [_Annotation()]:
        entries.append(Entry(image, file, is_normalized=True, extras=dict(extras)))
        regions: dict[object, list[_Result]] = {}
        for index, result in enumerate(annotation.result):
            regions.setdefault(result.id or index, []).append(result)
        for results in regions.values():
            _add_region(entries[-1], results, log)
    return entries


def _add_region(entry: Entry, results: list[_Result], log: ImportLog) -> None:
    """Add the region of `results`, which share an ID. The first has the shape, and any may add attributes."""
    first = results[0]
    values_by_control = {result.from_name or result.type: result.value for result in results}
    value, kind = msgspec.convert(first.value, _Value, strict=False), first.type.removesuffix("labels")
    items = (item for content in values_by_control.values() for item in content.items())
    names = [name for key, labels in items if key.endswith("labels") for name in labels]
    texts = {key: content.get("text") or content.get("choices") for key, content in values_by_control.items()}
    fields = to_extra_fields({key: content for key, content in texts.items() if content}, log)
    name = to_class_name(names[0]) if names else "unnamed"
    if first.original_height and first.original_width:
        entry.declared_size = first.original_height, first.original_width
    if kind == "choices":
        entry.labels = [*entry.labels, *map(to_class_name, first.value.get("choices") or ())]
    elif kind == "textarea":
        entry.extras |= fields
    elif kind == "polygon" and value.points:
        add_points(entry, name, kind, [number / 100 for point in value.points for number in point], fields)
    elif kind == "keypoint" and value.x is not None:
        add_points(entry, name, "point", [value.x / 100, value.y / 100], fields)
    elif kind == "rectangle" and value.x is not None and (entry.declared_size or not value.rotation):
        # A rectangle rotates about its first corner, which must be computed in pixels, not percent.
        height, width = entry.declared_size or (1, 1)
        x, y, rotated = value.x * width, value.y * height, Entry("")
        box = [x, y, x + value.width * width, y + value.height * height]
        add_rectangle(rotated, name, box, value.rotation, (x, y), {})
        coordinates = rotated.box_fields["polygons"][0][0] if rotated.box_fields else box
        normalized = [number / 100 / (height if i % 2 else width) for i, number in enumerate(coordinates)]
        (entry.add_polygon if rotated.box_fields else entry.add_box)(name, normalized, fields)
    else:
        skip_shape(first.type, entry.annotation_file, log)
