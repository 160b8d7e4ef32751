"""Assign splits to image files from annotations, or else from list files, or else from their paths."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain, compress, pairwise

from formatbench.core.columns import Indices
from formatbench.core.splits import match_splits
from formatbench.sources.annotations.entry_table import EntryAttributes, EntryTable
from formatbench.sources.files.image_resolver import ImageResolver
from formatbench.sources.files.paths import (
    fold_text,
    get_basename,
    get_directory,
    get_stem,
    infer_split,
    infer_split_tuple,
    normalize_declared_splits,
    split_words,
)
from formatbench.sources.files.text import read_lines
from formatbench.sources.files.tree import SourceTree
from formatbench.sources.import_log import ImportLog

_LIST_WORDS = {"list", "files", "names", "ids", "split", "images"}

Splits = tuple[str, ...]


def assign_splits(
    tree: SourceTree,
    table: EntryTable,
    starts: Indices,
    images: list[str],
    requested: str | None,
    log: ImportLog,
) -> list[Splits]:
    """Return each image's splits: inferred ones if no annotation declares the `requested` split."""

    def merge_by_image(row_splits: Iterable[Splits]) -> list[Splits]:
        rows = list(row_splits)
        if len(rows) == len(images):
            return rows
        return [_merge_splits(rows[start:stop]) for start, stop in pairwise(starts)]

    declared = normalize_declared_splits(merge_by_image(row.splits for row in table.attributes))
    if all(declared) and _has_split(requested, declared):
        return declared
    row_splits = map(_infer_splits, table.images, table.files, table.attributes, strict=True)
    fallback = inferred = merge_by_image(row_splits)
    if listed := read_split_lists(tree, images, log):
        fallback = [listed.get(image) or splits for image, splits in zip(images, inferred, strict=True)]
    preferred = [a or b for a, b in zip(declared, fallback, strict=True)] if any(declared) else fallback
    return next(filter(partial(_has_split, requested), (preferred, fallback, inferred)), preferred)


def _has_split(name: str | None, splits: Iterable[Splits]) -> bool:
    names = set(chain.from_iterable(set(splits))) if name else set()
    return not name or all(match_splits(part.strip(), names) for part in name.split(","))


def read_split_lists(tree: SourceTree, images: list[str], log: ImportLog) -> dict[str, Splits]:
    """Return the splits by image from lists such as `ImageSets/Main/train.txt`. VOC's `Main` wins."""
    texts = log.used_files.iter_missing(tree.list_nearby_files("txt"))
    files = [file for file in texts if _is_split_list(tree, file)]
    if not files:
        return {}
    resolver = ImageResolver(images, tree.image_root.name)
    splits_by_priority: dict[bool, dict[str, Splits]] = {False: defaultdict(tuple), True: defaultdict(tuple)}
    for file in files:
        base, is_voc, relative_path = fold_text(file).partition("imagesets/")
        lines = list(iter_list_references(tree, file))
        resolved = resolver.resolve_references(lines, [file] * len(lines), log)
        if any(resolved) and tree.list_files("image"):
            kind = "Lines of lists that name no sample, so that their split is smaller"
            count_loss = log.get_loss_counter(infer_split_tuple(get_basename(file)))
            for line in compress(lines, (not image for image in resolved)):
                count_loss(kind, f"{line} in {file}", remedy="Add or unlist them.")
        matches = [image for image in resolved if image and (not is_voc or _is_in_dataset(image, base, tree))]
        splits = splits_by_priority[bool(is_voc) and get_directory(relative_path) in ("", "main")]
        for image in dict.fromkeys(matches):
            splits[image] = _merge_splits([splits[image], infer_split_tuple(get_basename(file))])
        log.mark_used(file)
        if not matches and not tree.has_explicit_files:
            log.count_stray("Lists which gave no image its split", file)
    for tie in resolver.ties:
        remedy = "Write each with its directory."
        log.count_loss("Lines of lists that fit several images, and gave none its split", tie, remedy=remedy)
    return splits_by_priority[False] | splits_by_priority[True]


def iter_list_references(tree: SourceTree, file: str) -> Iterator[str]:
    """Yield the image references in the list `file`. Some tools append the annotation's path to each."""
    for _, line in read_lines(tree.root / file, None):
        first, *rest = line.split()
        yield first if rest and line.lower().endswith((".xml", ".png")) and "." in first[1:] else line


def _is_split_list(tree: SourceTree, file: str) -> bool:
    """Return whether `file` lists a split, unlike `cat_val.txt` (one class) or `test_001.txt` (one image)."""
    stem = get_stem(file)
    has_list_name = stem.isalnum() or (set(split_words(stem)) <= _LIST_WORDS and not stem[-1].isdigit())
    has_list_name &= stem.isalnum() or "imagesets/" not in fold_text(file)
    return has_list_name and infer_split(get_basename(file)) is not None and not tree.has_image(file)


def _is_in_dataset(image: str, base: str, tree: SourceTree) -> bool:
    """Return whether `image` can belong to the dataset in `base`, one of several sibling datasets."""
    return tree.image_root != tree.root or fold_text(image).startswith(base)


def _infer_splits(image: str, file: str, attributes: EntryAttributes) -> Splits:
    """Infer splits from paths. A multi-image `file` may name its split, unlike a per-image `test_7.xml`."""
    file_splits = () if attributes.is_per_image else infer_split_tuple(file)
    if attributes.inferred_splits is not None:
        return attributes.inferred_splits or file_splits
    return file_splits or infer_split_tuple(get_directory(image)) or infer_split_tuple(get_directory(file))


def _merge_splits(splits: list[Splits]) -> Splits:
    return splits[0] if len(splits) == 1 else tuple(dict.fromkeys(chain.from_iterable(splits)))
