"""Import KITTI object labels: a text file per image, with a class, a pixel box and a 3D pose in each row."""

import re
from collections.abc import Iterator

from formatbench.errors import InputError
from formatbench.sources.annotations.entries import Entry
from formatbench.sources.annotations.image_files import build_listing
from formatbench.sources.files.paths import get_directory, get_stem, group_by_directory
from formatbench.sources.files.text import parse_coordinate, read_lines
from formatbench.sources.files.tree import SourceTree
from formatbench.sources.import_log import ImportLog
from formatbench.sources.listing import Listing
from formatbench.sources.options import SourceOptions

_SIGNATURE = re.compile(rb"[^\w]*[A-Za-z][^\s:]*([ \t]+[-+\d.e]+){14,15}[ \t]*(\r|\n|$)")
_PROBE_FILE_COUNT = 20


def find_files(tree: SourceTree) -> list[str]:
    files: list[str] = []
    for paths in group_by_directory(tree.list_files("txt")).values():
        if tree.filter_by_signature(_SIGNATURE, paths[:_PROBE_FILE_COUNT]):
            files += (p for p in paths if tree.has_image(p) or tree.filter_by_signature(_SIGNATURE, [p]))
    return files


def read_listing(tree: SourceTree, files: list[str], options: SourceOptions, log: ImportLog) -> Listing:
    return build_listing(tree, _iter_entries(tree, files), options, log)


def _iter_entries(tree: SourceTree, files: list[str]) -> Iterator[Entry]:
    directories = set(map(get_directory, tree.images))
    for file in files:
        # `label_2` belongs to the camera `image_2`, and not to `image_3`.
        parent, _, name = get_directory(file).rpartition("/")
        directory = f"{parent}/{name.replace('label', 'image')}".lstrip("/")
        prefix = f"{directory}/" if directory and directory in directories else ""
        entry = Entry(prefix + get_stem(file), file, is_per_image=True)
        for line_number, line in read_lines(tree.root / file):
            try:
                _add_object(entry, *line.split())
            except ValueError:
                context = f"{tree.root / file}, line {line_number}"
                raise InputError(f"{context}: {line[:60]!r} is not a class and KITTI's 14 numbers.") from None
        entry.is_prediction = "score" in entry.box_fields
        yield entry


def _add_object(entry: Entry, name: str, *cells: str) -> None:
    if len(cells) not in (14, 15):
        raise ValueError(cells)
    values = list(map(parse_coordinate, cells))
    fields = {
        "truncated": values[0],
        "occluded": int(values[1]),
        "alpha": values[2],
        "dimensions": values[7:10],
        "location": values[10:13],
        "rotation_y": values[13],
    }
    entry.add_box(name, values[3:7], fields | ({"score": values[14]} if values[14:] else {}))
