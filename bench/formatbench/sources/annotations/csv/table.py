"""Parse a delimited table or text list into a header and rows, and its box cells into numbers."""

import csv
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path

import numpy as np

from formatbench.core.columns import Array
from formatbench.errors import InputError
from formatbench.sources.annotations.csv.columns import Columns, index_columns
from formatbench.sources.annotations.csv.rows import GroupedRows, Row
from formatbench.sources.column_roles import PATH_NAMES, normalize_column_name
from formatbench.sources.files.file_types import IMAGE_SUFFIX
from formatbench.sources.files.text import (
    FLOAT32_MAX,
    find_ambiguous_separator,
    parse_coordinate,
    stream_lines,
)
from formatbench.sources.options import SourceOptions

_DELIMITERS = ",;\t|"
_MAX_HEADER_LINES = 30
_PROBE_BOX_COUNT = 5000
EMPTY_CELLS = {"", "nan", "na", "n/a", "null", "none", "[]", "-"}
_NUMBER = re.compile(r"-?[\d.,]+")
_PACKED_BOX = re.compile(r"(-?[\d.]+,){4}\S+")
_LIST_LINE = re.compile(rf"(.*?{IMAGE_SUFFIX})(?:\s+(.*))?")
_BOX_COLUMNS = ["1st", "2nd", "3rd", "4th"]
# Common headerless layouts, by the cell types after the image: n is a number, t text, - empty.
_HEADERLESS_LAYOUTS = {
    "[nt]": ["label"],
    "[n-]{4}": _BOX_COLUMNS,
    "[n-]{4}.": [*_BOX_COLUMNS, "class"],
    "tn{4}": ["class", *_BOX_COLUMNS],
    "[n-]{4}.nn": [*_BOX_COLUMNS, "class", "image_width", "image_height"],
}


@dataclass
class Table:
    path: Path
    delimiter: str
    header: list[str]
    columns: Columns
    rows: GroupedRows
    """Without blank rows and repeats of the header."""
    is_headerless: bool = False
    """Whether the file has no header, so that the columns were inferred from their cells."""
    _thousands_pattern: re.Pattern[str] | None = None
    """Matches thousands separators. None if all box coordinates are plain numbers."""

    @classmethod
    def from_file(cls, path: Path, options: SourceOptions) -> Table | None:
        """Parse `path` from the first row that is a valid header, ignoring any preamble."""
        head = list(islice(remaining_lines := stream_lines(path), _MAX_HEADER_LINES))
        lines = chain(head, remaining_lines)
        header_candidates = [
            (columns.label is None and not columns.box, line_number, delimiter, cells)
            for line_number, line in enumerate(head, 1)
            for delimiter in _DELIMITERS
            if len(list(filter(None, cells := _split_line(line, delimiter)))) > 1
            and not re.search(IMAGE_SUFFIX, line)
            and (columns := index_columns(cells, options))
        ]
        if header_candidates and not options.columns:
            _, line_number, delimiter, header = min(header_candidates, key=lambda header: header[:2])
            rows = _iter_delimited_rows(path, lines, delimiter, line_number)
            return cls._from_rows(path, delimiter, header, rows, options)
        return cls._from_headerless_lines(path, lines, head, options)

    @classmethod
    def _from_headerless_lines(
        cls, path: Path, text: Iterable[str], head: list[str], options: SourceOptions
    ) -> Table | None:
        """Parse from the first row that names an image file, or else from the top if `--columns` is set."""
        lines = [(index, line.strip()) for index, line in enumerate(head) if line.strip()]
        image_lines = [(index, line) for index, line in lines if re.search(IMAGE_SUFFIX, line)]
        if not (lines := image_lines or (lines if options.columns else [])):
            return None
        (skip_count, first_line), header = lines[0], None
        after_image = re.split(IMAGE_SUFFIX, first_line, maxsplit=1)[-1].lstrip('" ')
        has_packed_boxes = any(
            _PACKED_BOX.fullmatch(line.split()[-1]) and _LIST_LINE.fullmatch(line) for _, line in lines
        )
        searched = first_line if options.columns else after_image[:1]
        delimiter = next((candidate for candidate in _DELIMITERS if candidate in searched), " ")
        delimiter = " " if has_packed_boxes and not options.columns else delimiter
        # A leading path may contain spaces, even if the delimiter is a space.
        first_column = normalize_column_name((options.columns or "image").split(",")[0])
        if delimiter == " " and first_column in PATH_NAMES:
            remaining_rows = _iter_list_rows(text, skip_count, has_packed_boxes)
        else:
            remaining_rows = _iter_delimited_rows(path, text, delimiter, skip_count)
        first_rows = list(islice(remaining_rows, _MAX_HEADER_LINES))
        rows = chain(first_rows, remaining_rows)
        if options.columns:
            header = [name.strip() for name in options.columns.split(",")]
            if not (table := cls._from_rows(path, delimiter, header, rows, options)):
                raise InputError(
                    f"--columns {options.columns!r} lacks `image` or a column that a flag names."
                )
            return table
        first_cells = first_rows[0][1]
        previous_cells = _split_line(head[skip_count - 1].strip(f"{delimiter}\n"), delimiter)
        if skip_count and len(previous_cells) == len(first_cells):
            # The previous line is a header with unrecognized column names.
            return None
        if has_packed_boxes and delimiter == " ":
            header = ["xmin", "ymin", "xmax", "ymax", "class"]
        example = max((cells[1:] for _, cells in first_rows), key=lambda cells: sum(map(bool, cells)))
        example = example[: max((index + 1 for index, cell in enumerate(example) if cell), default=0)]
        cell_types = "".join("n" if _NUMBER.fullmatch(cell) else "t" if cell else "-" for cell in example)
        layouts = (names for regex, names in _HEADERLESS_LAYOUTS.items() if re.fullmatch(regex, cell_types))
        if not (header := header or next(layouts, None)):
            return None
        # A second path, as in `a.jpg a.xml`, is no label.
        if not _LIST_LINE.fullmatch(first_cells[0]) or re.search(r"\.[a-zA-Z]{3,4}$", example[-1]):
            return None
        box_key = ",".join(_BOX_COLUMNS) if _BOX_COLUMNS[0] in header else None
        table = cls._from_rows(path, delimiter, ["image", *header], rows, SourceOptions(box_key=box_key))
        return table and replace(table, is_headerless=True)

    @classmethod
    def _from_rows(
        cls, path: Path, delimiter: str, header: list[str], rows: Iterable[Row], options: SourceOptions
    ) -> Table | None:
        rows = _pad_rows(header, rows, path, delimiter)
        first_rows = list(islice(rows, 1))
        if not (columns := index_columns(header, options, first_rows[0][1] if first_rows else ())):
            return None
        return cls(path, delimiter, header, columns, GroupedRows(chain(first_rows, rows), columns.image))

    def get_box_cells(self, row: Row) -> Row | None:
        """Return the line number and box cells of `row`, or None if it has no box."""
        texts = [row[1][index] for index in self.columns.box]
        if not texts or (texts[0].lower() in EMPTY_CELLS and EMPTY_CELLS.issuperset(map(str.lower, texts))):
            return None
        return row[0], re.split(r"[,;\s]+", texts[0].strip("[]() ")) if len(texts) == 1 else texts

    def sample_boxes(self) -> Array:
        """Detect the number format for `parse_boxes`, and return an evenly spaced sample of the boxes."""
        step = self.rows.row_count // _PROBE_BOX_COUNT + 1

        def parse_sampled_boxes() -> Array:
            chunks = (self.parse_boxes(map(self.get_box_cells, chunk)) for chunk in self.rows.iter_chunks())
            return np.concatenate([np.empty((0, 4)), *(boxes[::step].copy() for boxes in chunks)])

        # Plain numbers need no separator detection, unless the delimiter suggests decimal commas.
        if self.delimiter != ";":
            with suppress(ValueError):
                return parse_sampled_boxes()
        separator = self._infer_thousands_separator(filter(None, map(self.get_box_cells, self.rows)))
        self._thousands_pattern = re.compile(rf"(?<=\d)[\s{separator}](?=\d{{3}}(?!\d))")
        return parse_sampled_boxes()

    def parse_boxes(self, cells: Iterable[Row | None]) -> Array:
        boxes = list(filter(None, cells))
        if not self._thousands_pattern:
            values = np.array([texts for _, texts in boxes], np.float64).reshape(len(boxes), 4)
            if not (np.abs(values) < FLOAT32_MAX).all():
                raise ValueError("not plain numbers")
            return values
        numbers = []
        for line, texts in boxes:
            try:
                a, b, c, d = (parse_coordinate(self._thousands_pattern.sub("", text)) for text in texts)
            except ValueError:
                message = f"{self.path}, line {line}: a box needs four numbers, not {texts}."
                raise InputError(message) from None
            numbers.append([a, b, c, d])
        return np.array(numbers).reshape(-1, 4)

    def list_extra_columns(self) -> dict[str, int]:
        """Return the indices, by name, of the columns that are not the image, label, box, size or split."""
        columns = self.columns
        used_indices = {columns.image, columns.label, columns.split, *columns.box, *(columns.size or ())}
        extra_columns: dict[str, int] = {}
        for index, name in enumerate(self.header):
            if index not in used_indices and normalize_column_name(name):
                extra_columns[f"{name}_{index + 1}" if name in extra_columns else name] = index
        return extra_columns

    def _infer_thousands_separator(self, boxes: Iterable[Row]) -> str:
        """Return the thousands separator. 1,234 is ambiguous, so other numbers or the delimiter decide."""
        decimal_marks, ambiguous_numbers = set(), {}
        for line, texts in boxes:
            for text in texts:
                if grouped := find_ambiguous_separator(text):
                    ambiguous_numbers[grouped] = line, text
                elif (last := max(text.rfind("."), text.rfind(","))) >= 0:
                    decimal_marks.add(text[last])
        if len(decimal_marks) == 1:
            return "," if "." in decimal_marks else "."
        for mark, (line, text) in ambiguous_numbers.items():
            if mark == "," or self.delimiter == ";":
                raise InputError(
                    f"{self.path}, line {line}: {text} may hold a decimal mark or a thousands separator. "
                    "Save the file with decimal points and no thousands separators, separated by commas."
                )
        return ""


def _pad_rows(header: list[str], rows: Iterable[Row], path: Path, delimiter: str) -> Iterator[Row]:
    for line, cells in rows:
        if not any(cells) or cells == header:
            continue
        if len(cells) != len(header):
            if any(cells[len(header) :]):
                raise InputError(
                    f"{path}, line {line}: {len(cells)} cells under a header of {len(header)}. "
                    f"Put quotes around any value that holds {delimiter!r}, or name more with --columns."
                )
            cells += [""] * (len(header) - len(cells))
        yield line, cells


def _split_line(line: str, delimiter: str) -> list[str]:
    try:
        return list(map(str.strip, next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])))
    except csv.Error:
        return []


def _iter_delimited_rows(path: Path, lines: Iterable[str], delimiter: str, skip_count: int) -> Iterator[Row]:
    reader = csv.reader(islice(lines, skip_count, None), delimiter=delimiter, skipinitialspace=True)
    try:
        for row in reader:
            yield reader.line_num + skip_count, list(map(str.strip, row))
    except csv.Error as error:
        raise InputError(f"{path}, line {reader.line_num + skip_count}: {error}.") from None


def _iter_list_rows(lines: Iterable[str], skip_count: int, has_packed_boxes: bool) -> Iterator[Row]:
    """Yield rows from lines of a path (spaces allowed) followed by a label, numbers or comma-packed boxes."""
    for line_number, line in islice(enumerate(map(str.strip, lines), 1), skip_count, None):
        match = _LIST_LINE.fullmatch(line)
        if line.startswith("#") or not match:
            yield line_number, [] if line.startswith("#") else line.split()
        elif has_packed_boxes and match[2]:
            yield from ((line_number, [match[1], *box.split(",")]) for box in match[2].split())
        else:
            words = (match[2] or "").split()
            cells = words if any(map(_NUMBER.fullmatch, words[1:])) else [" ".join(words)]
            yield line_number, [match[1], *cells]
