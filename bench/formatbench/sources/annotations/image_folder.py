"""Import plain images or one directory per class, with or without split directories."""

import os
from collections import Counter
from dataclasses import replace
from functools import cache
from pathlib import Path

from formatbench.sources.annotations.dataset_card import apply_dataset_card, list_undescribed_images
from formatbench.sources.annotations.entry_table import EntryAttributes, EntryTable
from formatbench.sources.annotations.image_files import ImageFileListing
from formatbench.sources.annotations.sidecars import find_masks
from formatbench.sources.files.path_index import PathSet
from formatbench.sources.files.paths import (
    IMAGE_DIRECTORIES,
    get_basename,
    get_directory,
    infer_split,
    is_split_name,
    split_words,
    strip_split,
)
from formatbench.sources.files.sibling_splits import iter_sibling_trees
from formatbench.sources.files.tree import SourceTree
from formatbench.sources.import_log import ImportLog, format_truncated_list
from formatbench.sources.listing import Listing
from formatbench.sources.options import SourceOptions

# Words that mark directories as parts of one split, as in `train_part2`, rather than as classes.
_SHARD_WORDS = {"part", "batch", "chunk", "shard", "fold", "data", "extra", "v", *IMAGE_DIRECTORIES}
_MAX_SPLIT_COUNT = 4


def find_files(tree: SourceTree) -> list[str]:
    return tree.list_files("image")


def read_listing(tree: SourceTree, files: list[str], options: SourceOptions, log: ImportLog) -> Listing:
    log.used_files = PathSet()
    tree = replace(tree, image_root=tree.root, images=files)
    return build_directory_listing(tree, EntryTable(), options, log)


def build_directory_listing(
    tree: SourceTree, table: EntryTable, options: SourceOptions, log: ImportLog
) -> ImageFileListing:
    """Return a listing of the images in `tree` and `table`, labeled by their directories."""
    files = tree.list_files("image") if tree.image_root == tree.root else []
    masks = find_masks(files)
    unlisted = [image for image in PathSet(table.images).iter_missing(files) if image not in masks]
    table.add_rows(list_undescribed_images(table, unlisted))
    has_card = apply_dataset_card(tree, table, log)
    assignments = infer_splits_and_labels(set(map(get_directory, table.images)))
    if has_card:
        # The outer directories may be splits of any name, so the class is the innermost, as in `datasets`.
        assignments = {key: (splits, get_basename(label)) for key, (splits, label) in assignments.items()}
    labels = _infer_labels_with_siblings(tree, set(assignments)) if files else {}
    for directory, (splits, label) in assignments.items():
        assignments[directory] = splits, labels.setdefault(tree.root / directory, label)
    used_labels = {label for _, label in assignments.values()} - {""}
    # This is the order of torchvision's `ImageFolder`: 1, 10, 2.
    label_names = sorted(set(labels.values()) - {""})
    if used_labels and (added := [name for name in label_names if name not in used_labels]):
        listed = format_truncated_list(added)
        log.add_note(f"Classes that only the splits beside it have, which keep their numbers: {listed}.")

    @cache
    def apply_directory(attributes: EntryAttributes, directory: str) -> EntryAttributes:
        splits, label = assignments[directory]
        return attributes._replace(inferred_splits=splits, labels=(label,) if label else attributes.labels)

    for row in table.sort_by_image()[:-1]:
        directory = get_directory(image := table.images[row])
        table.attributes[row] = apply_directory(table.attributes[row], directory)
        if used_labels and not assignments[directory][1]:
            log.count_warning("Images outside the class directories, kept with no label", image)
    return ImageFileListing(tree, table, options, log, label_names=label_names)


def _infer_labels_with_siblings(tree: SourceTree, directories: set[str]) -> dict[Path, str]:
    """Return the labels of `directories` and of the sibling splits' directories. Empty without siblings."""
    paths = set[Path]()
    for sibling in () if tree.has_explicit_files else iter_sibling_trees(tree.source_paths, None):
        masks = find_masks(images := sibling.list_files("image"))
        sibling_directories = {get_directory(image) for image in images if image not in masks}
        paths.update(sibling.root / directory for directory in sibling_directories)
    if not paths:
        return {}
    paths.update(tree.root / directory for directory in directories)
    ancestor = os.path.commonpath(paths)
    keys = {path: path.relative_to(ancestor).as_posix() for path in paths}
    assignments = infer_splits_and_labels(set(keys.values()))
    return {path: assignments[key][1] for path, key in keys.items()}


def infer_splits_and_labels(directories: set[str]) -> dict[str, tuple[tuple[str, ...], str]]:
    """Return each directory's splits and label. `train` is a split beside `test`, a class beside `bus`."""
    children: dict[tuple[str, ...], set[str]] = {}
    for directory in filter(None, directories):
        parts = directory.split("/")
        for depth, part in enumerate(parts):
            children.setdefault(tuple(parts[:depth]), set()).add(part)
    split_levels = {parent for parent, names in children.items() if _are_split_directories(parent, children)}
    # Unpacking `unlabelled.zip` into a directory of the same name produces `unlabelled/unlabelled`.
    split_levels |= {key for key in children if key[:-1] in split_levels and children[key] == set(key[-1:])}
    splits, labels, remainders = {}, {}, {}
    for directory in directories:
        parts = directory.split("/") if directory else []
        levels = [(part, tuple(parts[:depth]) in split_levels) for depth, part in enumerate(parts)]
        split_parts = [part for part, is_split in levels if is_split]
        splits[directory] = tuple(infer_split(part) or part for part in split_parts[:1])
        remainders[directory] = [strip_split(part) for part in split_parts if infer_split(part)][:1]
        other_parts = [part for part, is_split in levels if not is_split]
        labels[directory] = [part for part in other_parts if part.lower() not in IMAGE_DIRECTORIES]
    # A directory that contains everything, as archives often create, is not a class.
    while len({parts[0] for parts in labels.values() if parts}) == 1:
        labels = {directory: parts[1:] for directory, parts in labels.items()}
    if not any(labels.values()):
        labels = _infer_classes_from_split_names(splits, remainders)
    return {directory: (splits[directory], "/".join(labels[directory])) for directory in directories}


def _infer_classes_from_split_names(
    splits: dict[str, tuple[str, ...]], remainders: dict[str, list[str]]
) -> dict[str, list[str]]:
    """Return the class in names such as `cats_train`, if a split also has another, such as `dogs_train`."""
    classes = {
        directory: [remainder for remainder in names if set(split_words(remainder)) - _SHARD_WORDS]
        for directory, names in remainders.items()
    }
    split_classes = {(splits[directory], *names) for directory, names in classes.items() if names}
    has_multiple_classes = len(split_classes) > len({split for split, *_ in split_classes})
    return {directory: names if has_multiple_classes else [] for directory, names in classes.items()}


def _are_split_directories(parent: tuple[str, ...], children: dict[tuple[str, ...], set[str]]) -> bool:
    """Return whether the children of `parent` are splits. Beside `airport`, `train station` is a class."""
    names = children[parent]
    split_names = [name for name in names if infer_split(name) or name.lower() == "dev"]
    if len(split_names) == len(names):
        return names != {"dev"}
    # Either two names differ only in their split, or a split has the same classes as its siblings.
    remainders = Counter(rest for rest, _ in {(strip_split(name), infer_split(name)) for name in split_names})
    classes = [children.get((*parent, name), set()) - set(IMAGE_DIRECTORIES) for name in names]
    are_alike = len(classes[0]) > 1 and classes.count(classes[0]) == len(names) <= _MAX_SPLIT_COUNT
    return max(remainders.values(), default=0) > 1 or (are_alike and any(map(is_split_name, split_names)))
