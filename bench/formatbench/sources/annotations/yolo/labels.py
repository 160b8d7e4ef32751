"""Read label files into entries, and name the classes that they use."""

from itertools import compress

from formatbench.sources.annotations.entries import Entry
from formatbench.sources.annotations.entry_table import EntryTable
from formatbench.sources.annotations.yolo.declarations import Declarations
from formatbench.sources.annotations.yolo.rows import RowReader, read_rows
from formatbench.sources.class_numbering import list_class_names
from formatbench.sources.files.paths import get_directory
from formatbench.sources.files.tree import SourceTree
from formatbench.sources.import_log import ImportLog
from formatbench.sources.options import SourceOptions

# The number of evenly spaced files that are read to detect the row type.
_PROBE_FILE_COUNT = 200


class LabelLoader:
    def __init__(
        self, tree: SourceTree, table: EntryTable, declarations: Declarations, options: SourceOptions
    ) -> None:
        self._root, self._options = tree.root, options
        probe_files = table.files[table.files.astype(bool)]
        probe_files = probe_files[:: len(probe_files) // _PROBE_FILE_COUNT + 1].tolist()
        rows = [row for file in probe_files for row in read_rows(tree.root / file, options)]
        self.reader = RowReader(rows, declarations.configs, str(tree.root), options)
        pairs = zip(map(get_directory, table.images), map(get_directory, table.files), strict=True)
        directory_pairs = sorted(set(compress(pairs, table.files)) or {("", "")})
        self._class_lists = {pair: declarations.get_class_names(*pair) for pair in directory_pairs}
        self._names = max(self._class_lists.values(), key=len)
        self._used_classes: set[int] = set()
        self._class_indices: dict[str, int] | None = None
        """New class indices, if the class lists of several directories conflict."""
        if not all(names.items() <= self._names.items() for names in self._class_lists.values()):
            all_names = dict.fromkeys(name for names in self._class_lists.values() for name in names.values())
            self._class_indices = {name: number for number, name in enumerate(all_names)}

    @property
    def matches_by_name(self) -> bool:
        """Whether class lists conflict, so that a class without a name is numbered as it is loaded."""
        return self._class_indices is not None

    def load_entry(self, entry: Entry, log: ImportLog) -> None:
        self.reader.fill_entry(entry, read_rows(self._root / entry.annotation_file, self._options), log)
        entry.loader = None
        if self._class_indices is not None and not self.reader.has_named_classes:
            class_list = self._class_lists[get_directory(entry.image), get_directory(entry.annotation_file)]
            names = (class_list.get(number, str(number)) for number in entry.classes)
            entry.classes = [self._class_indices.setdefault(name, len(self._class_indices)) for name in names]
        self._used_classes.update(entry.classes)

    def list_class_names(self, log: ImportLog) -> tuple[str, ...]:
        """Return a name for every class that is declared or that a loaded file uses."""
        if self._class_indices is not None:
            log.add_note("The directories have different class lists, so the classes are matched by name.")
            return tuple(self._class_indices)
        for number in sorted(self._used_classes - self._names.keys()) if self._names else ():
            log.count_warning("Classes that have no name, called by their number", str(number))
        return list_class_names(self._names, self._used_classes)
