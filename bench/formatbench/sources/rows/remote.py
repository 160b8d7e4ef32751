"""Open a remote source without downloading it, if its layout supports range reads."""

import importlib
from collections import defaultdict

from formatbench.sources.detect_layout import MAX_PREVIEW_COUNT
from formatbench.sources.files.file_types import KIND_BY_SUFFIX
from formatbench.sources.files.paths import get_basename
from formatbench.sources.import_log import ImportLog
from formatbench.sources.imported_dataset import ImportedDataset
from formatbench.sources.options import LAYOUTS, SourceOptions
from formatbench.sources.rows.files import SourceFiles
from formatbench.sources.rows.rows import Container
from formatbench.storage.location import Location
from formatbench.stores.manifest import MANIFEST_NAME

_ROW_KINDS = {"tar": "tar", "tgz": "tar", "parquet": "parquet", "arrow": "arrow", "feather": "arrow"}
_KINDS = KIND_BY_SUFFIX | _ROW_KINDS | {"rec": "recordio"}
_DATA_KINDS = {*_ROW_KINDS.values(), "recordio", "csv", "jsonl", "xml"}


def open_remote_rows(
    location: Location, sizes: dict[str, int], has_named_files: bool, options: SourceOptions
) -> ImportedDataset | None:
    """Open the files of `sizes`, or return None. `has_named_files` is false if the user named a prefix."""
    kinds = defaultdict(list)
    for name in sizes:
        if not get_basename(name).startswith("."):
            suffix = name.removesuffix(".gz").rpartition(".")[2].lower()
            kinds[_KINDS.get(suffix, "other")].append(name)
    holds_store = not options.layout and any(get_basename(name) == MANIFEST_NAME for name in sizes)
    if holds_store or len(kinds.get("image", ())) > MAX_PREVIEW_COUNT:
        return None
    files = SourceFiles(location, dict(kinds), has_named_files, sizes)
    for layout, entry in LAYOUTS.items():
        if options.layout not in (None, layout) or not entry.module.startswith("rows."):
            continue
        container: Container = importlib.import_module(f"formatbench.sources.{entry.module}").LAYOUT
        if names := container.select_files(files):
            log = ImportLog()
            log.mark_used(*names)
            listing = container.build_listing(files, names, options, log)
            for kind in [kind for kind in kinds if kind != "aside"]:
                for name in log.used_files.iter_missing(kinds[kind]):
                    if kind in _DATA_KINDS and not options.layout:
                        log.count_loss("Files that were not read, and may hold samples or annotations", name)
                    else:
                        log.count_stray("Files that were not read", name, may_hold_data=kind != "other")
            title = get_basename(names[0] if has_named_files and len(names) == 1 else location.url)
            return ImportedDataset(title, layout, listing, options, log)
    return None
