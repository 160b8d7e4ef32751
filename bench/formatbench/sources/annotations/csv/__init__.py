"""Import delimited tables and text lists: a row per box, or rows of labels and other columns per image."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import chain, compress, groupby, pairwise
from typing import Any

import numpy as np

from formatbench.core.columns import Array
from formatbench.errors import InputError
from formatbench.sources.annotations.csv.rows import Row
from formatbench.sources.annotations.csv.table import EMPTY_CELLS, Table
from formatbench.sources.annotations.dataset_card import apply_dataset_card
from formatbench.sources.annotations.entries import Entry
from formatbench.sources.annotations.entry_table import EntryTable
from formatbench.sources.annotations.image_files import ImageFileListing, build_entry_table
from formatbench.sources.annotations.image_folder import build_directory_listing
from formatbench.sources.column_roles import normalize_column_name
from formatbench.sources.field_inference import assign_field_keys, parse_scalar
from formatbench.sources.files.file_types import IMAGE_SUFFIX
from formatbench.sources.files.paths import get_basename, get_directory, is_split_name
from formatbench.sources.files.text import parse_coordinate, read_class_names
from formatbench.sources.files.tree import SourceTree
from formatbench.sources.import_log import ImportLog, NoSamplesError, format_truncated_list
from formatbench.sources.listing import Listing, are_boxes_normalized, to_xyxy
from formatbench.sources.options import SourceOptions

_OTHER_WIDTH = re.compile(r"(?!image|img|frame|orig).+width")
_TABLE_SIGNATURE = re.compile(rf"(?s).*?{IMAGE_SUFFIX}\"?[ \t,;|]+\S".encode())
# Kaggle's example of a submission is filled with placeholders, and CelebA's partition numbers the splits.
_IGNORED_FILES = re.compile(r"(?i)submission|partition[^/]*\.txt$")
# A score strictly between 0 and 1. Human annotators write exactly 0 or 1.
_SCORE = re.compile(r"0?[.,]0*[1-9]")
_OPEN_IMAGES_COLUMNS = {"imageid", "labelname", "confidence"}
_BOX_FIELD_KEYS = {"iscrowd": "crowd", **{name: name for name in ("crowd", "difficult", "truncated", "area")}}


def find_files(tree: SourceTree) -> list[str]:
    if tree.has_explicit_files:
        return tree.list_files("csv", "txt")
    texts = [file for file in tree.list_files("txt") if file in tree.unpaired_text_files]
    texts = tree.filter_by_signature(_TABLE_SIGNATURE, texts)
    return [file for file in [*tree.list_files("csv"), *texts] if not _IGNORED_FILES.search(file)]


def read_listing(tree: SourceTree, files: list[str], options: SourceOptions, log: ImportLog) -> Listing:
    tables = _load_tables(tree, files, options, log)
    per_row_columns = {name for table in tables.values() for name in _find_per_row_columns(table)}
    entries = (_iter_entries(file, table, per_row_columns, options, log) for file, table in tables.items())
    images = build_entry_table(tree, chain.from_iterable(entries), log)
    annotated_files = {file for file, table in tables.items() if _has_annotations(table)}
    annotated_files.update(compress(images.files, (attributes.labels for attributes in images.attributes)))
    if not annotated_files:
        return build_directory_listing(tree, images, options, log)
    # A table with neither labels nor boxes adds fields to the other tables' samples, but no samples.
    starts = images.sort_by_image()
    is_annotated = [file in annotated_files for file in images.files[starts[:-1]]]
    images.select_rows(np.repeat(is_annotated, np.diff(starts)))
    apply_dataset_card(tree, images, log)
    names = _resolve_class_names(tree, images, tables, log)
    return ImageFileListing(tree, images, options, log, declared_names=names)


def _has_annotations(table: Table) -> bool:
    return bool(table.columns.box) or table.columns.label is not None


def _get_sort_key(table: Table) -> tuple[bool, bool, bool]:
    return not table.columns.box, not table.columns.box_format, not _has_annotations(table)


def _load_tables(
    tree: SourceTree, files: list[str], options: SourceOptions, log: ImportLog
) -> dict[str, Table]:
    """Return the usable tables by file: box tables first, starting with those whose box format is known."""
    candidates = {file: table for file in files if (table := Table.from_file(tree.root / file, options))}
    tables: dict[str, Table] = {}
    for file, table in sorted(candidates.items(), key=lambda item: _get_sort_key(item[1])):
        is_ambiguous = table.columns.box and not (table.columns.box_format or options.box_format)
        is_optional_list = file.endswith(".txt") and not tree.has_explicit_files
        # Skip a table that needs --box-format if it is only a text list or duplicates other tables.
        if is_ambiguous and (is_optional_list or _is_duplicate(table, tables.values())):
            continue
        references = table.rows.iter_references()
        if _has_annotations(table) or tree.has_explicit_files or any(map(tree.has_image, references)):
            _check_columns(file, table, options, log)
            tables[file] = table
    log.used_files.remove(set(files) - set(tables))
    if not tables:
        raise NoSamplesError(
            f"{tree.root / files[0]} does not say which columns hold the image, and a box or a label. "
            "Name them with --columns, such as image,xmin,ymin,xmax,ymax,class, or pick them from a header "
            "with --image-key, --label-key and --box-key A,B,C,D."
        )
    return tables


def _is_duplicate(table: Table, other_tables: Iterable[Table]) -> bool:
    """Return whether `other_tables` list every image of `table`."""
    known_references = {reference for other in other_tables for reference in other.rows.iter_references()}
    return all(reference in known_references for reference in table.rows.iter_references())


def _check_columns(file: str, table: Table, options: SourceOptions, log: ImportLog) -> None:
    if table.is_headerless:
        kind = f"Tables without a header, read as {', '.join(table.header)}"
        log.count_warning(kind, file, remedy="--columns gives another order.")
    extra_columns = table.list_extra_columns()
    width_columns = [name for name in extra_columns if _OTHER_WIDTH.fullmatch(normalize_column_name(name))]
    box_columns = [normalize_column_name(table.header[index]) for index in table.columns.box]
    if width_columns and not options.box_key and "width" in box_columns:
        raise InputError(
            f"{table.path}: a box's width could be under width or {width_columns[0]}. Name the box's columns "
            "with --box-key A,B,C,D, and their order with --box-format."
        )
    _, first_cells = next(iter(table.rows), (0, None))
    numeric = [name for name, i in extra_columns.items() if first_cells and first_cells[i][:1].isdigit()]
    if not table.columns.box and table.columns.label is not None and len(numeric) >= 4:
        names = format_truncated_list(numeric, 8)
        log.add_note(f"{file} gives no boxes. If four of {names} are one, name them with --box-key.")


def _find_per_row_columns(table: Table) -> list[str]:
    """Return the extra columns whose values belong to a row rather than to all rows of an image."""
    columns, extra_columns = table.columns, table.list_extra_columns()
    constant_indices = set(extra_columns.values())
    for name, index in extra_columns.items() if columns.box else ():
        if normalize_column_name(name) in _BOX_FIELD_KEYS or index == columns.confidence:
            constant_indices.remove(index)
    for chunk in table.rows.iter_chunks() if constant_indices else ():
        for (_, previous_cells), (_, cells) in pairwise(chunk):
            if previous_cells[columns.image] == cells[columns.image]:
                constant_indices = {i for i in constant_indices if cells[i] == previous_cells[i]}
    return [name for name, index in extra_columns.items() if index not in constant_indices]


def _iter_entries(
    file: str, table: Table, per_row_columns: set[str], options: SourceOptions, log: ImportLog
) -> Iterator[Entry]:
    columns, extra_columns = table.columns, table.list_extra_columns()
    parsers, class_columns = _build_cell_parsers(table), _find_class_columns(table, extra_columns)
    keys = _map_field_keys([name for name in extra_columns if name not in class_columns], table, log)
    scores = () if columns.confidence is None else (cells[columns.confidence] for _, cells in table.rows)
    is_prediction = any(map(_SCORE.match, scores))
    # In Open Images, a confidence of 0 means that an annotator verified the class to be absent.
    is_open_images = _OPEN_IMAGES_COLUMNS.issubset(map(normalize_column_name, table.header))
    confidence = columns.confidence if not columns.box or (is_open_images and not is_prediction) else None
    box_format, is_normalized = "xyxy", False
    if columns.box and len(sampled_boxes := table.sample_boxes()):
        is_normalized = are_boxes_normalized(sampled_boxes, options, log)
        box_format = _infer_box_format(table, sampled_boxes, is_normalized, options, log)

    def build_entry(reference: str, rows: list[Row], boxes: Iterator[Any]) -> Entry:
        if not reference:
            raise InputError(f"{table.path}, line {rows[0][0]}: the row names no image. Fill in every row.")
        entry = Entry(reference, file, is_normalized=is_normalized, is_prediction=is_prediction)
        entry.boxes, entry.classes = [], []
        box_rows, absent_labels = [], list[str]()
        labels = [name for name in class_columns if rows[0][1][extra_columns[name]] == "1"]
        for line, cells in rows:
            name, box = "" if columns.label is None else cells[columns.label], next(boxes)
            if confidence is not None and name and parse_scalar(cells[confidence]) == 0:
                absent_labels.append(name)
                if box:
                    kind = "Boxes whose Confidence of 0 says that their class is absent"
                    log.count_skip(kind, f"{file}, line {line}", remedy="Write 1 to keep one.")
            elif box:
                box_rows.append(cells)
                entry.boxes.append(box)
                entry.classes.append(name or "unnamed")
            elif name and not columns.box:
                labels.append(name)
        entry.labels = list(dict.fromkeys(labels))
        if absent_labels := [name for name in absent_labels if name not in entry.classes]:
            entry.extras["absent_labels"] = absent_labels
        for name, key in keys.items():
            index = extra_columns[name]
            if name not in per_row_columns:
                entry.extras[key] = parsers[index](rows[0][1][index])
            elif columns.box:
                entry.box_fields[key] = [parsers[index](cells[index]) for cells in box_rows]
            else:
                entry.extras[key] = [parsers[index](cells[index]) for _, cells in rows]
        if columns.split is not None:
            split_names = filter(None, (cells[columns.split] for _, cells in rows))
            entry.splits = tuple(dict.fromkeys(split_names))
        if columns.size:
            with suppress(ValueError):
                height, width = (parse_coordinate(rows[0][1][index]) for index in columns.size)
                entry.declared_size = height, width
        return entry

    for chunk in table.rows.iter_chunks():
        texts = list(map(table.get_box_cells, chunk))
        values = iter(to_xyxy(table.parse_boxes(texts), box_format).tolist())
        boxes = (text and next(values) for text in texts)
        for reference, rows in groupby(chunk, lambda row: row[1][columns.image]):
            yield build_entry(reference, list(rows), boxes)


def _map_field_keys(names: list[str], table: Table, log: ImportLog) -> dict[str, str]:
    keys = {"imageid": "source_id", "imgid": "source_id"} | (_BOX_FIELD_KEYS if table.columns.box else {})
    renamed = {name: key for name in names if (key := keys.get(normalize_column_name(name)))}
    return assign_field_keys(names, log, renamed)


def _build_cell_parsers(table: Table) -> dict[int, Callable[[str], Any]]:
    """Return a parser for each extra column, by index. A column is numeric only if all its cells are."""
    decimal_mark, column_indices = "," if table.delimiter != "," else ".", table.list_extra_columns().values()
    parse_number = lru_cache(1024)(
        lambda cell: None if cell.lower() in EMPTY_CELLS else parse_scalar(cell.replace(decimal_mark, "."))
    )
    numeric_indices = set(column_indices)
    for chunk in table.rows.iter_chunks() if column_indices else ():
        for index in list(numeric_indices):
            if str in map(type, map(parse_number, {cells[index] for _, cells in chunk})):
                numeric_indices.remove(index)
    return {i: parse_number if i in numeric_indices else lambda cell: cell or None for i in column_indices}


def _find_class_columns(table: Table, extra_columns: dict[str, int]) -> list[str]:
    """Return the extra columns if they are all 0/1 class indicators and `table` has no other annotations."""
    flags = (cells[index] in ("0", "1") for _, cells in table.rows for index in extra_columns.values())
    is_candidate = len(extra_columns) > 1 and not _has_annotations(table)
    return list(extra_columns) if is_candidate and all(flags) else []


def _resolve_class_names(
    tree: SourceTree, images: EntryTable, tables: dict[str, Table], log: ImportLog
) -> dict[int, str]:
    """Name the class numbers of headerless lists from a nearby `classes.txt` or directories.

    Return the names by number, or none if the lists conflict, so that classes are matched by name.
    """
    rows = np.flatnonzero([tables[file].is_headerless for file in images.files])
    directories = set(map(get_directory, images.files[rows]))
    search_path = directories | {""}
    name_files = [file for file in tree.list_class_files() if get_directory(file) in search_path]
    name_files = [file for file in name_files if file not in tables and not file.endswith(".labels")]
    names: dict[str, dict[str, str]] = {}
    for directory in sorted(directories) if name_files else ():
        file = max(name_files, key=lambda file: (get_directory(file) == directory, not get_directory(file)))
        names[directory] = {str(number): name for number, name in read_class_names(tree.root / file).items()}
        log.mark_used(file)
    pairs = set[tuple[str, str]]()
    for image, attributes in zip(images.images[rows], images.attributes[rows], strict=True):
        pairs.update((label, get_basename(get_directory(image))) for label in attributes.labels)
    names = names or dict.fromkeys(directories, _map_numbers_to_directories(pairs))
    declared = max(names.values(), key=len, default={})
    if not all(names_by_number.items() <= declared.items() for names_by_number in names.values()):
        declared = {}
    elif len(set(declared.values())) < len(declared) or any(map(str.isdecimal, declared.values())):
        # Such names do not identify a class, so the entries keep their numbers.
        names = {}
    for row in rows if any(names.values()) else ():
        entry = images[row]
        names_by_number = names[get_directory(entry.annotation_file)]
        entry.labels = [names_by_number.get(label, label) for label in entry.labels]
        entry.classes = [names_by_number.get(name, name) for name in entry.classes]
        images[row] = entry
    return {int(number): name for number, name in declared.items()}


def _map_numbers_to_directories(pairs: set[tuple[str, str]]) -> dict[str, str]:
    """Map class numbers to directory names if that is one-to-one, ignoring splits such as `val/`."""
    labels = {label for label, _ in pairs}
    pairs = {(label, directory) for label, directory in pairs if directory and not is_split_name(directory)}
    is_one_to_one = len(pairs) == len(labels) == len(dict(pairs)) == len({name for _, name in pairs}) > 1
    is_numbered = is_one_to_one and all(map(str.isdecimal, labels))
    return dict(pairs) if is_numbered else {}


def _infer_box_format(
    table: Table, values: Array, is_normalized: bool, options: SourceOptions, log: ImportLog
) -> str:
    columns = table.columns
    names = ", ".join(table.header[index].strip() for index in columns.box)
    if options.box_format:
        return options.box_format
    if columns.box_format == "xywh" and columns.has_bare_xy:
        if not is_normalized:
            log.add_note(f"{names} start at the top left corner; --box-format cxcywh starts at the center.")
            return "xywh"
    elif columns.box_format:
        return columns.box_format
    elif not is_normalized and (values[:, 2:] < values[:, :2]).any(axis=1).mean() > 0.25:
        log.add_note(f"{names} cannot be two corners, and is read as x, y, width, height (see --box-format).")
        return "xywh"
    raise InputError(
        f"{table.path}: the columns ({names}) do not say what a box's numbers mean. Pass --box-format xyxy "
        "(two corners), xywh (top left corner and size) or cxcywh (center and size)."
    )
