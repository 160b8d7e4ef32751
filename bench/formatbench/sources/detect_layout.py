"""Detect the layout of a source."""

import importlib
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple, Protocol, cast

import numpy as np

from formatbench.errors import InputError
from formatbench.sources.files.duplicate_datasets import remove_gzipped_duplicates
from formatbench.sources.files.file_types import DATA_KINDS, describe_non_data, read_head
from formatbench.sources.files.path_index import PathSet
from formatbench.sources.files.paths import get_basename
from formatbench.sources.files.sibling_splits import iter_sibling_trees
from formatbench.sources.files.tree import SourceTree
from formatbench.sources.import_log import ImportLog, MissingKeyError, NoSamplesError, format_truncated_list
from formatbench.sources.listing import ClassNames, Listing, ProbeImage
from formatbench.sources.options import LAYOUTS, SourceOptions
from formatbench.sources.unused_files import report_unread_files

# More image files than this are a dataset in their own right, not previews.
MAX_PREVIEW_COUNT = 10
_RECORD_NAME = re.compile(r"(?i)\.(tfrec|record)")


class _Importer(Protocol):
    def find_files(self, tree: SourceTree) -> list[str]:
        """Return the candidate files of this layout, using cheap checks. They are marked as used."""

    def read_listing(
        self, tree: SourceTree, files: list[str], options: SourceOptions, log: ImportLog
    ) -> Listing: ...


class ImportResult(NamedTuple):
    layout: str
    listing: Listing
    log: ImportLog


def detect_layout(tree: SourceTree, options: SourceOptions) -> ImportResult:
    """Import `tree` as the first layout that covers most of its images, and report any other layouts."""
    files_by_layout = dict(_iter_candidate_layouts(tree, options))
    image_count = len(tree.list_files("image"))
    results: list[ImportResult] = []
    failures: dict[str, InputError] = {}
    for layout, files in files_by_layout.items():
        if layout == "folder" and any(_has_boxes(result) for result in results):
            break
        try:
            result = _import_layout(layout, tree, files, options)
        except InputError as error:
            has_images = LAYOUTS[layout].is_container and image_count > MAX_PREVIEW_COUNT
            if not (results or has_images or isinstance(error, NoSamplesError)):
                raise
            failures[layout] = error
            continue
        results.append(result)
        if 2 * result.listing.annotated_count >= image_count:
            break
    if not results:
        raise next(iter(failures.values()), None) or _make_no_layout_error(tree, options)
    best = max(results, key=lambda result: result.listing.annotated_count or len(result.listing))
    for layout, failure in failures.items():
        if best.layout == "folder" and LAYOUTS[layout].is_container and image_count <= MAX_PREVIEW_COUNT:
            raise failure
        if any(best.log.used_files.iter_missing(files_by_layout[layout])):
            best.log.add_note(tree.extractor.restore_archive_paths(f"Not read as {layout}: {failure}"))
    for layout, files in files_by_layout.items():
        if layout not in (best.layout, "folder", "binary", "cifar", *failures):
            _report_alternative_layout(layout, tree, files, options, best)
    report_unread_files(tree, best.layout, files_by_layout[best.layout], options, best.log)
    # The log outlives the tree, and must not keep its paths in memory.
    best.log.used_files = PathSet()
    return best


def _import_layout(layout: str, tree: SourceTree, files: list[str], options: SourceOptions) -> ImportResult:
    log = ImportLog(options.kept_fields, options.split)
    log.used_files.add(files)
    files = remove_gzipped_duplicates(files, log)
    listing = _load_importer(layout).read_listing(tree, files, options, log)
    listing.read_sibling_names = partial(_read_sibling_names, layout, tree.source_paths, options)
    listing.iter_sibling_images = partial(
        _iter_sibling_images, layout, tree.source_paths, options, listing.form
    )
    return ImportResult(layout, listing, log)


def _iter_sibling_listings(layout: str, paths: Sequence[Path], options: SourceOptions) -> Iterator[Listing]:
    for tree in iter_sibling_trees(paths, options.images):
        with suppress(NoSamplesError, MissingKeyError):
            if files := _load_importer(layout).find_files(tree):
                yield _import_layout(layout, tree, files, options).listing


def _iter_sibling_images(
    layout: str, paths: Sequence[Path], options: SourceOptions, form: str
) -> Iterator[ProbeImage]:
    """Yield the images of the splits beside `paths`, so that all splits get one pixel format."""
    # A corrupt sibling, like a corrupt image, does not count.
    with suppress(InputError):
        for listing in _iter_sibling_listings(layout, paths, options):
            if listing.form == form:
                yield from listing.iter_probe_images(np.arange(len(listing)))


def _read_sibling_names(layout: str, paths: Sequence[Path], options: SourceOptions) -> ClassNames:
    """Return the class names of the splits beside `paths`, so that all splits number a class alike."""
    label_names, class_names = set[str](), set[str]()
    try:
        for listing in _iter_sibling_listings(layout, paths, options):
            with suppress(NoSamplesError, MissingKeyError):
                labels, classes = listing.scan_class_names()
                label_names |= labels
                class_names |= classes
    except InputError as error:
        raise InputError(
            f"The class numbers of {paths[0]} depend on the splits beside it, and one cannot be read: "
            f"{error} Or move it to another directory."
        ) from error
    return label_names, class_names


def _report_alternative_layout(
    layout: str, tree: SourceTree, files: list[str], options: SourceOptions, best: ImportResult
) -> None:
    """Log the unread `files` of `layout`. They count as a loss only if they describe more than `best`."""
    unread = list(best.log.used_files.iter_missing(files))
    report: Callable[..., None] = best.log.count_stray
    if unread:
        try:
            alternative = _import_layout(layout, tree, files, options).listing
        except InputError:
            return
        has_more_labels = bool(alternative.label_names) and not best.listing.label_names
        has_more_images = alternative.annotated_count > best.listing.annotated_count
        if has_more_labels or has_more_images or alternative.box_count > best.listing.box_count:
            report = best.log.count_loss
    for file in unread:
        kind = f"Read as {best.layout}. Also found: {layout}, whose files were not read"
        report(kind, file, remedy=f"--layout {layout} reads those instead.")
    best.log.mark_used(*unread)


def _has_boxes(result: ImportResult) -> bool:
    return result.layout in ("coco", "voc", "yolo") or bool(
        result.listing.box_count or result.listing.class_names
    )


def _load_importer(name: str) -> _Importer:
    return cast(_Importer, importlib.import_module(f"{__package__}.{LAYOUTS[name].module}"))


def _iter_candidate_layouts(tree: SourceTree, options: SourceOptions) -> Iterator[tuple[str, list[str]]]:
    for layout in [options.layout] if options.layout else LAYOUTS:
        # Any bytes can be fixed-length records, and with --shape they are not CIFAR's.
        if not options.layout and layout == ("cifar" if options.shape else "binary"):
            continue
        if not options.layout and options.shape and _are_raw_files(tree) and layout != "binary":
            continue
        if files := _load_importer(layout).find_files(tree):
            yield layout, files


def _are_raw_files(tree: SourceTree) -> bool:
    """Return whether the named files may be raw pixels, which can match any short signature by chance."""
    return tree.has_explicit_files and not tree.list_files(*DATA_KINDS, "zip", "tar")


def _make_no_layout_error(tree: SourceTree, options: SourceOptions) -> InputError:
    source_files = tree.list_files(*tree.source_files)
    source = tree.root / source_files[0] if tree.has_explicit_files and source_files else tree.root
    for file in tree.list_files("non-data"):
        return InputError(f"{tree.root / file} is {describe_non_data(read_head(tree.root / file))}.")
    empty = [tree.root / file for file in tree.list_files("empty")]
    # A TFRecord file has no header, so only its name identifies an empty one.
    if shards := [path for path in empty if options.layout == "tfrecord" or _RECORD_NAME.search(path.name)]:
        from formatbench.sources.tfrecord import NoImagesInRecordsError

        remedy = "If it should have some, download or write it again."
        return NoImagesInRecordsError(f"{shards[0]} is a TFRecord file of no records. {remedy}", shards)
    if options.layout:
        return InputError(f"{source} has no files of the {options.layout} layout. Leave out --layout.")
    if archives := tree.list_files("zip", "tar"):
        listed = format_truncated_list(archives)
        return InputError(f"{source} holds archives ({listed}). Name one of them, or unpack them.")
    if files := tree.list_files("binary"):
        return InputError(
            f"{tree.root / files[0]} is in no layout that is understood, or its header is corrupt. If it "
            "holds fixed-length records, describe them with --shape, --dtype and --byte-order. "
            "Pickles are never read."
        )
    if empty:
        return InputError(f"{empty[0]} is empty. Download or write it again.")
    names = [get_basename(file) for file in tree.list_files(*tree.source_files)]
    return InputError(
        f"{source} has no images, and no annotations in a layout that is understood (found: "
        f"{format_truncated_list(names) or 'no files'}). The layouts are: {', '.join(LAYOUTS)}."
    )
