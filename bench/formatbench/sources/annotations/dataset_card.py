"""Apply the rules of Hugging Face's `imagefolder` to image files that have a dataset card or metadata."""

from functools import cache

import numpy as np

from formatbench.sources.annotations.entry_table import EntryTable
from formatbench.sources.files.paths import get_basename, get_directory, infer_split_tuple
from formatbench.sources.files.tree import SourceTree
from formatbench.sources.import_log import ImportLog
from formatbench.sources.rows.data_files import METADATA_NAMES, infer_keyword_splits, match_dataset_card
from formatbench.sources.rows.files import SourceFiles


def apply_dataset_card(tree: SourceTree, table: EntryTable, log: ImportLog) -> bool:
    """Keep the rows of `table` that `datasets` loads, with its splits. Return whether a card lists them."""
    metadata_files = {file for file in set(table.files) if get_basename(file) in METADATA_NAMES}
    if not (metadata_files or (tree.root / "README.md").is_file()):
        return False
    # A row belongs to the split of its metadata file.
    paths = [
        file if file in metadata_files else image
        for file, image in zip(table.files, table.images, strict=True)
    ]
    declared = match_dataset_card(SourceFiles.from_tree(tree), list(dict.fromkeys(paths)), log)
    # Several declared splits override a `split` column.
    has_several = len(set(declared.values())) > 1
    set_splits = cache(
        lambda attributes, splits: attributes._replace(
            splits=splits if has_several else attributes.splits or splits
        )
    )
    for row, path in enumerate(paths):
        if declared and path not in declared:
            log.mark_used(table.images[row])
            log.count_stray("Images that README.md does not list, which are not samples", table.images[row])
        elif declared or (path in metadata_files and infer_keyword_splits(path) != infer_split_tuple(path)):
            splits = declared.get(path) or infer_keyword_splits(path)
            table.attributes[row] = set_splits(table.attributes[row], splits)
    if declared:
        table.select_rows(np.array([path in declared for path in paths]))
    return bool(declared)


def list_undescribed_images(table: EntryTable, images: list[str]) -> list[str]:
    """Return the `images` outside the directories of the metadata files, which list all their samples."""
    files = (file for file in set(table.files) if get_basename(file) in METADATA_NAMES)
    prefixes = tuple(f"{get_directory(file)}/".lstrip("/") for file in files)
    return [image for image in images if not image.startswith(prefixes)]
