"""Open a dataset from a name, a path, a pattern or a URL."""

import glob
import os
import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from braceexpand import braceexpand

from formatbench.core.schema_builder import SchemaBuilder
from formatbench.errors import InputError
from formatbench.formats.offset_shards.layout import INDEX_NAME
from formatbench.formats.registry import suggest_choices
from formatbench.process.configuration import pause_garbage_collector
from formatbench.sources import builtin, downloads
from formatbench.sources.annotations.yolo.config import find_data_directory
from formatbench.sources.arrays.numpy_files import is_npz
from formatbench.sources.dataset import Dataset
from formatbench.sources.detect_layout import detect_layout
from formatbench.sources.field_selection import open_with_selection
from formatbench.sources.files.archives import ArchiveExtractor
from formatbench.sources.files.file_types import DATA_KINDS, detect_file_kind
from formatbench.sources.files.paths import get_basename
from formatbench.sources.files.tree import SourceTree, scan_directory, scan_files
from formatbench.sources.import_log import format_truncated_list
from formatbench.sources.imported_dataset import ImportedDataset
from formatbench.sources.listing import report_missing_shards
from formatbench.sources.options import LAYOUTS, SourceOptions
from formatbench.sources.rows.files import SourceFiles
from formatbench.sources.rows.webdataset import is_shard
from formatbench.sources.store_dataset import StoreDataset
from formatbench.storage.factory import create_location
from formatbench.storage.local.location import LocalLocation
from formatbench.storage.location import Location
from formatbench.storage.urls import is_web_url, to_local_path, validate_url
from formatbench.stores.manifest import (
    MANIFEST_NAME,
    check_manifest_not_truncated,
    find_remote_store,
    is_store,
)

__all__ = ["SourceOptions", "open_dataset"]

_BRACES = re.compile(r"\{[^{}]*(\.\.|,)")


def open_dataset(source: str, options: SourceOptions) -> Dataset:
    """Open `source`: a built-in or downloadable name, a recipe, a directory, file, glob, archive or store."""
    return open_with_selection(lambda source_options: _open_source(source, source_options), options)


def _open_source(source: str, options: SourceOptions) -> Dataset:
    if (local := to_local_path(source)) is None:
        return _open_url(validate_url(source), options)
    source = local
    path = Path(os.path.abspath(os.path.expanduser(source)))
    if source in builtin.BUILT_IN:
        dataset = builtin.open_builtin(source, options.samples, options.seed)
        dataset.info.warnings += options.warn_unused_flags(dataset.info.layout)
        if path.exists():
            dataset.info.warnings.append(f"This is the built-in {source}. For your own, write ./{source}")
        return dataset
    if source in downloads.DOWNLOADS and not path.exists():
        return _open_paths(source, downloads.fetch_dataset(source, _compute_fingerprint), options)
    if path.suffix.lower() == ".toml" and path.is_file():
        dataset = builtin.open_recipe(path, options.samples, options.seed)
        dataset.info.warnings += options.warn_unused_flags(dataset.info.layout)
        return dataset
    if source and path.exists():
        return _open_paths(path.name, [path], options)
    matches = [Path(os.path.abspath(match)) for match in _expand_pattern(os.path.expanduser(source))]
    if files := sorted(filter(Path.is_file, matches)):
        dataset = _open_paths(path.parent.name if len(files) > 1 else files[0].name, files, options)
        return _check_series(dataset, map(str, files), source)
    if matches:
        raise InputError(f"{source} matches only directories. Name their parent, and use --split.")
    names = suggest_choices(source, [*builtin.BUILT_IN, *downloads.DOWNLOADS])
    raise InputError(f"{source!r} matches no file or directory, and is not the name of a dataset. {names}")


def _check_series(dataset: Dataset, files: Iterable[str], pattern: str) -> Dataset:
    """Log the shards that the glob `pattern` would match, but that are not among its matching `files`."""
    if isinstance(dataset, ImportedDataset) and LAYOUTS[dataset.info.layout].is_container:
        with dataset.amend_log() as log:
            report_missing_shards(files, log, get_basename(pattern))
    return dataset


def _expand_pattern(source: str) -> list[str]:
    """Return the paths of a glob or a brace range such as `shard-{000..099}.tar`, which must be complete."""
    patterns = _expand_braces(source)
    matches_by_pattern = {pattern: glob.glob(pattern, recursive=True) for pattern in patterns}
    _check_range(source, [pattern for pattern in patterns if not matches_by_pattern[pattern]], len(patterns))
    return list(dict.fromkeys(match for matches in matches_by_pattern.values() for match in matches))


def _expand_braces(source: str) -> list[str]:
    if not _BRACES.search(source):
        return [source]
    try:
        return list(braceexpand(source, escape=False))
    except ValueError:
        raise InputError(f"{source} has a brace that is not closed. Write a range as {{000..099}}.") from None


def _check_range(source: str, missing: list[str], total: int) -> None:
    if 0 < len(missing) < total:
        listed = format_truncated_list(missing)
        raise InputError(f"{source} names {total:,} files, of which {len(missing):,} are missing ({listed}).")


def _open_remote(url: str, options: SourceOptions) -> Dataset | None:
    from formatbench.sources.rows.remote import open_remote_rows
    from formatbench.storage.remote.download import find_files

    if len(urls := _expand_braces(url)) == 1:
        location: Location
        location, sizes, is_prefix = find_files(url.removesuffix(f"/{INDEX_NAME}"))
    else:
        parent, is_prefix = url.partition("{")[0].rpartition("/")[0], False
        names, location = [file_url[len(parent) + 1 :] for file_url in urls], create_location(parent)
        listed_sizes = location.sizes()
        sizes = {name: listed_sizes[name] for name in names if name in listed_sizes}
        _check_range(url, [name for name in names if name not in listed_sizes], len(names))
    if dataset := open_remote_rows(location, sizes, not is_prefix, options):
        dataset.info.remote_urls = [f"{location.url}/{name}" for name in sizes]
        if not is_prefix:
            _check_series(dataset, sizes, url)
    return dataset


def _open_url(url: str, options: SourceOptions) -> Dataset:
    """Open `url`. Stores and row containers are read remotely; other layouts are downloaded first."""
    if not options.layout and not _BRACES.search(url) and (store := find_remote_store(url)):
        return StoreDataset(store, options)
    if not is_web_url(url) and (streamed := _open_remote(url, options)):
        return streamed
    copy = downloads.TemporaryDownload(url)
    first, name = copy.paths[0], get_basename(copy.parent)
    try:
        dataset = _open_paths(first.name if len(copy.paths) == 1 else name, copy.paths, options)
    except InputError as error:
        error.args = (copy.restore_source_paths(str(error)),)
        raise
    dataset.temporary_resources = (dataset.temporary_resources, copy)
    dataset.info.notes.append(
        f"{url} is not a store, so all of it was downloaded ({copy.size_bytes / 1e6:,.1f} MB). "
        "The copy is not kept."
    )
    return dataset


def _open_paths(name: str, paths: list[Path], options: SourceOptions) -> Dataset:
    first, extractor = paths[0], ArchiveExtractor()
    is_archive = len(paths) == 1 and first.is_file() and _is_archive(first, options)
    try:
        tree = _build_tree([extractor.extract_archive(first)] if is_archive else paths, options, extractor)
        tree = replace(tree, extractor=extractor, source_paths=() if is_archive else paths)
        dataset = _open_tree(name, tree, options)
    except InputError as error:
        error.args = (extractor.restore_archive_paths(str(error)),)
        raise
    dataset.temporary_resources = extractor
    # The root of an annotation file is its directory. A file that embeds its images is its own root.
    layout = LAYOUTS.get(dataset.info.layout)
    embeds_images = layout is not None and (layout.is_container or "images" not in layout.flags)
    dataset.info.root = first if is_archive or (embeds_images and first.is_file()) else tree.root
    return dataset


def _is_archive(path: Path, options: SourceOptions) -> bool:
    if (kind := detect_file_kind(path)) != "tar":
        return kind == "zip" and not is_npz(path)
    if options.layout:
        return options.layout != "webdataset"
    return not is_shard(SourceFiles(LocalLocation(path.parent), {}), path.name)


def _build_tree(paths: list[Path], options: SourceOptions, extractor: ArchiveExtractor) -> SourceTree:
    first = paths[0]
    if first.name == MANIFEST_NAME and is_store(first.parent):
        first = first.parent
    if first.is_dir():
        if not options.layout:
            if is_store(first):
                return SourceTree(first, {"store": [""]}, {}, first, [])
            check_manifest_not_truncated(first)
        return scan_directory(first, options.images, extractor)
    if not first.is_file():
        raise InputError(f"{first} is a pipe or a device. A source is read more than once, so save it first.")
    if len(paths) > 1 or first.suffix.lower() not in (".yaml", ".yml", ".data"):
        return scan_files(paths, options.images)
    # A YOLO config selects its whole dataset.
    tree = scan_directory(find_data_directory(first), options.images)
    config = {"yaml": [os.path.relpath(first, tree.root)]}
    return replace(tree, source_files=config, has_explicit_files=True, duplicate_directories=[])


def _open_tree(name: str, tree: SourceTree, options: SourceOptions) -> Dataset:
    if (stores := tree.list_files("store")) and not tree.list_files("image", *DATA_KINDS):
        if len(stores) > 1:
            listed = format_truncated_list(stores)
            raise InputError(f"{tree.root} holds several stores ({listed}). Name one of them.")
        return StoreDataset(tree.root / stores[0], options)
    # A listing can be millions of long-lived objects.
    with pause_garbage_collector():
        layout, listing, log = detect_layout(tree, options)
        return ImportedDataset(name, layout, listing, options, log)


def _compute_fingerprint(path: Path) -> str:
    dataset = _open_paths(path.name, [path], SourceOptions())
    builder = SchemaBuilder(dataset.info.form, dataset.info.extras)
    for _ in builder.observe_batches(dataset.iter_batches()):
        pass
    return builder.compute_fingerprint()
