"""The data model of sections and tables, shared by all renderers."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from formatbench.results.schema import Workload

type Cell = str | tuple[str, float | None]
"""Text, or a number as its formatted text and its sort key."""


def make_number_cell(value: float | None, formatter: Callable[[float], str]) -> Cell:
    return "" if value is None else (formatter(value), value)


@dataclass(frozen=True)
class Row:
    cells: list[str]
    emphasis: bool = False
    is_auxiliary: bool = False
    """True for a row that is not a candidate, such as a limit or a subheading."""
    sort_keys: list[float | None] = field(default_factory=list)
    """Empty, or each cell's sort key, which is None for a text or empty cell."""
    headers: tuple[str, ...] = ()
    """Each cell's column header, as `Table.from_rows` requires."""

    @classmethod
    def from_cells(cls, cells: Iterable[Cell], *, emphasis: bool = False, is_auxiliary: bool = False) -> Row:
        pairs = [(cell, None) if isinstance(cell, str) else cell for cell in cells]
        return cls([cell_text for cell_text, _ in pairs], emphasis, is_auxiliary, [key for _, key in pairs])

    @classmethod
    def from_mapping(
        cls, cells: Mapping[str, Cell], *, emphasis: bool = False, is_auxiliary: bool = False
    ) -> Row:
        return replace(
            cls.from_cells(cells.values(), emphasis=emphasis, is_auxiliary=is_auxiliary), headers=tuple(cells)
        )


@dataclass(frozen=True)
class Table:
    title: str
    headers: list[str]
    alignment: str
    """`l` or `r` for each column."""
    groups: list[list[Row]]
    notes: list[str] = field(default_factory=list)
    workload: Workload | None = None
    """The workload of all rows, if they have the same one."""
    report_only: bool = False
    """True for a detail table, which the terminal omits."""
    droppable_columns: tuple[str, ...] = ()
    """The headers of columns that the terminal leaves out, in this order, until the table fits."""
    largest_first: bool = False
    """Whether the page first sorts numbers in descending order, as for throughputs."""

    @classmethod
    def from_rows(
        cls, title: str, groups: list[list[Row]], notes: Iterable[str] = (), **options: Any
    ) -> Table:
        """Build a table from rows with `headers`, dropping empty columns and right-aligning numbers."""
        rows = [row for group in groups for row in group]
        headers = list(dict.fromkeys(header for row in rows for header in row.headers))
        numeric_headers = {
            h for row in rows for h, key in zip(row.headers, row.sort_keys, strict=True) if key is not None
        }

        def fill_row(row: Row) -> Row:
            cell_by_header = dict(zip(row.headers, zip(row.cells, row.sort_keys, strict=True), strict=True))
            cells = (cell_by_header.get(header, "") for header in headers)
            return Row.from_cells(cells, emphasis=row.emphasis, is_auxiliary=row.is_auxiliary)

        alignment = "".join("r" if header in numeric_headers else "l" for header in headers)
        filled_groups = [list(map(fill_row, group)) for group in groups]
        table = cls(title, headers, alignment, filled_groups, list(notes), **options)
        return table.drop_empty_columns()

    def drop_empty_columns(self) -> Table:
        rows = [row for group in self.groups for row in group]
        return self.drop_columns(
            name for k, name in enumerate(self.headers) if not any(row.cells[k] for row in rows)
        )

    def drop_columns(self, headers: Iterable[str]) -> Table:
        dropped = set(headers)
        indices = [k for k, header in enumerate(self.headers) if header not in dropped]

        def select_cells(row: Row) -> Row:
            sort_keys = [row.sort_keys[k] for k in indices if row.sort_keys]
            return replace(row, cells=[row.cells[k] for k in indices], sort_keys=sort_keys)

        return replace(
            self,
            headers=[self.headers[k] for k in indices],
            alignment="".join(self.alignment[k] for k in indices),
            groups=[[select_cells(row) for row in rows] for rows in self.groups],
        )


@dataclass(frozen=True)
class Section:
    title: str
    notes: list[str]
    tables: list[Table]
