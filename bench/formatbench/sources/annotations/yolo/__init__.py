"""Import YOLO in the Ultralytics and Darknet layouts: a text file per image, with a row per box."""

import re
from functools import cache
from itertools import compress, count, filterfalse, islice
from typing import Any

import numpy as np

from formatbench.core.columns import Indices
from formatbench.core.field_roles import FieldSpec
from formatbench.core.splits import match_splits
from formatbench.errors import InputError
from formatbench.sources.annotations.entry_table import EntryAttributes, EntryTable
from formatbench.sources.annotations.image_files import (
    ImageFileListing,
    add_unannotated_images,
    append_unannotated_rows,
    drop_predictions,
    resolve_images,
)
from formatbench.sources.annotations.sidecars import find_masks
from formatbench.sources.annotations.splits import read_split_lists
from formatbench.sources.annotations.yolo.config import IGNORE_LABEL, YoloConfig, read_config
from formatbench.sources.annotations.yolo.declarations import Declarations
from formatbench.sources.annotations.yolo.labels import LabelLoader
from formatbench.sources.annotations.yolo.maps import find_maps, read_depth, read_mask
from formatbench.sources.annotations.yolo.rows import starts_with_row
from formatbench.sources.files.path_index import PathIndex, PathSet, search_sorted
from formatbench.sources.files.paths import (
    fold_text,
    get_basename,
    get_directory,
    get_stem,
    group_by_directory,
    infer_split_tuple,
    strip_suffix,
)
from formatbench.sources.files.text import CLASS_LIST_FILE_NAMES
from formatbench.sources.files.tree import SourceTree
from formatbench.sources.import_log import ImportLog
from formatbench.sources.listing import Listing
from formatbench.sources.options import SourceOptions

type MapFiles = dict[str, dict[str, str]]

_CONFIG_SIGNATURE = re.compile(rb"(?ms)(?=.*^(names|nc|masks_dir|depth_scale):).*^(train|val):")
_PROBE_FILE_COUNT = 20
_PER_IMAGE_ATTRIBUTES = EntryAttributes(is_per_image=True)
# The directories in which Ultralytics saves predictions.
_RUNS_DIRECTORY = re.compile(r"(^|/)runs/(detect|segment|pose|obb|val|predict)/")
_ANNOTATIONS_DIRECTORY = re.compile(r"(^|/)annotations/")


def find_files(tree: SourceTree) -> list[str]:
    """Return the config that the user named, or else the text files of directories that hold YOLO rows."""
    if tree.has_explicit_files and tree.list_files("yaml"):
        return tree.list_files("yaml")
    return _find_label_files(tree, tree.list_files("txt")) or _find_map_configs(tree)


def read_listing(tree: SourceTree, files: list[str], options: SourceOptions, log: ImportLog) -> Listing:
    if files[0] in tree.list_files("yaml"):
        files = _find_label_files(tree, tree.list_nearby_files("txt"))
    declarations = Declarations(tree, log)
    table = _pair_labels(tree, files, log) if files else EntryTable()
    if declarations.split_images:
        _select_declared_images(tree, table, declarations, options.split, log)
    elif len(table):
        add_unannotated_images(tree, table, log)
    else:
        raise InputError(f"{tree.root} has no label files, and no images at its config's paths.")
    maps = _match_maps(tree, table, declarations, log) if declarations.split_images else {}
    label_loader = LabelLoader(tree, table, declarations, options)
    reader, table.loader = label_loader.reader, label_loader.load_entry
    # A subset loads only its own files, unless class names or prediction detection depend on all of them.
    load_all = options.strict or not (options.samples or options.auto_sample)
    load_all |= label_loader.matches_by_name
    load_all = load_all or reader.has_named_classes or reader.has_scores or _has_repeated_images(table)
    for row in compress(count(), table.files) if load_all else ():
        label_loader.load_entry(entry := table[row], log)
        table[row] = entry
    drop_predictions(table, log)
    listing = _YoloListing(tree, table, options, log, None if reader.has_named_classes else ())
    listing.label_loader = label_loader
    listing.add_maps(maps, declarations.config_by_directory, has_labels=bool(files))
    if reader.keypoint_spec:
        listing.fields.declared_specs["keypoints"] = reader.keypoint_spec
    return listing


class _YoloListing(ImageFileListing):
    assumes_exif = True
    label_loader: LabelLoader

    def add_maps(self, maps: MapFiles, configs: dict[str, YoloConfig], has_labels: bool) -> None:
        """Add the files of `maps` to their images. `configs` has the config of each image directory."""
        self._configs = configs
        for image, files in maps.items():
            self._masks.setdefault(image, {}).update(files)
            config = configs[get_directory(image)]
            # Beside label files, `masks/` may be from another tool, whose 255 is the foreground.
            if "mask" in files and (config.masks_directory or not has_labels):
                self.fields.mask_fill = IGNORE_LABEL
            if "depth" in files and "depth" not in self.fields.declared_specs:
                about = {"depth_scale": config.depth_scale}
                self.fields.declared_specs["depth"] = FieldSpec("mask", dtype="uint16", about=about)
        self._annotated_count = max(self._annotated_count, len(maps))

    def _read_mask(self, key: str, file: str, image: str) -> Any:
        if not (config := self._configs.get(get_directory(image))) or key not in ("mask", "depth"):
            return super()._read_mask(key, file, image)
        return (
            read_mask(self._tree, file, config)
            if key == "mask"
            else read_depth(self._tree, file, image, config)
        )

    def infer_metadata(self, indices: Indices, log: ImportLog) -> None:
        super().infer_metadata(indices, log)
        if not self.label_loader.reader.has_named_classes:
            self.class_names = self.label_loader.list_class_names(log)


def _find_map_configs(tree: SourceTree) -> list[str]:
    """Return the configs of semantic segmentation and depth datasets, which have no label files."""
    files = []
    for file in tree.filter_by_signature(_CONFIG_SIGNATURE, tree.list_files("yaml")):
        config = read_config(tree.root / file)
        if (
            config
            and config.split_paths
            and not find_maps(tree, config).keys().isdisjoint(map(strip_suffix, tree.images))
        ):
            files.append(file)
    return files


def _match_maps(tree: SourceTree, table: EntryTable, declarations: Declarations, log: ImportLog) -> MapFiles:
    """Return each image's map files. Without label files, drop images that have none, like Ultralytics."""
    maps_by_config = {config.path: find_maps(tree, config) for config in declarations.configs}
    maps = {}
    for image in table.images if any(maps_by_config.values()) else ():
        config = declarations.config_by_directory.get(get_directory(image))
        if config and (files := maps_by_config[config.path].get(strip_suffix(image))):
            maps[image] = files
    log.mark_used(*(file for files in maps.values() for file in files.values()))
    if any(file.endswith(".npy") for files in maps.values() for file in files.values()):
        log.add_note("The depth maps in .npy files are rounded to multiples of 1 / `depth_scale` meters.")
    if maps and not table.files.any():
        for image in filterfalse(maps.__contains__, table.images):
            log.mark_used(image)
            log.count_skip("Images without a mask or a depth map", image, remedy="Add one to keep them.")
        table.select_rows(np.array([image in maps for image in table.images]))
    return maps


def _has_repeated_images(table: EntryTable) -> bool:
    """Return whether any image has several label files."""
    images = np.sort(table.images, kind="stable")
    return bool((images[1:] == images[:-1]).any())


def _find_label_files(tree: SourceTree, texts: list[str]) -> list[str]:
    files, all_probe_results, unpaired = list[str](), set[bool | None](), tree.unpaired_text_files
    for directory, paths in group_by_directory(texts).items():
        if _RUNS_DIRECTORY.search(f"{directory}/"):
            continue
        paths = [path for path in paths if get_basename(path).lower() not in CLASS_LIST_FILE_NAMES]
        paired = list(islice(filterfalse(unpaired.__contains__, paths), _PROBE_FILE_COUNT))
        if paired or tree.has_explicit_files or "labels" in directory.lower().split("/"):
            probe_results = [starts_with_row(tree.root / file) for file in paired]
            all_probe_results.update(probe_results)
            if 2 * probe_results.count(True) >= len(probe_results) - probe_results.count(None):
                files += (path for path in paths if path not in unpaired or starts_with_row(tree.root / path))
    # If the only non-empty files are captions, a directory of empty files does not hold labels.
    return [] if False in all_probe_results and True not in all_probe_results else sorted(files)


def _pair_labels(tree: SourceTree, files: list[str], log: ImportLog) -> EntryTable:
    """Pair `files` with images: by stem only in `annotations/`, or if no path follows YOLO's rule."""
    table, unpaired = _pair_by_path(tree.images, files)
    if not len(table) or tree.image_root != tree.root:
        return _pair_by_stem(tree, files, log)
    annotations = [file for file in unpaired if _ANNOTATIONS_DIRECTORY.search(fold_text(file))]
    if annotations := list(filter(tree.has_image, annotations)):
        stem_table = _pair_by_stem(tree, annotations, log)
        table.add_rows(stem_table.images, stem_table.files, _PER_IMAGE_ATTRIBUTES)
        unpaired = list(PathSet(annotations).iter_missing(unpaired))
    directories = set(map(get_directory, table.files)) if unpaired else set()
    for file in unpaired:
        box_count = sum(bool(line.strip()) for line in (tree.root / file).read_bytes().splitlines())
        if get_directory(file) in directories or not tree.has_image(file):
            log.count_skip("Label files without an image", file, 1, "Add their images.", box_count)
        else:
            kind = "Label files that are neither beside their image nor in the `labels` that mirrors it"
            log.count_skip(kind, file, 1, "If they are not predictions, move them there.", box_count)
    return table


def _pair_by_path(images: list[str], files: list[str]) -> tuple[EntryTable, list[str]]:
    """Pair images with labels beside them or in the mirroring `labels/`. Return unpaired `files` too."""
    by_path, is_unpaired = PathIndex(files, fold_text), bytearray([True]) * len(files)
    directories = {fold_text(f"{directory}/".lstrip("/")) for directory in set(map(get_directory, files))}

    @cache
    def list_label_prefixes(directory: str) -> list[str]:
        sibling_prefix = fold_text(f"{directory}/".lstrip("/"))
        parent, separator, subpath = f"/{sibling_prefix}".rpartition("/images/")
        mirrored = [f"{parent}/labels/{subpath}"[1:]] if separator else []
        return [prefix for prefix in (*mirrored, sibling_prefix) if prefix in directories]

    @cache
    def list_common_parts(directory: str) -> list[str]:
        return [part for part in directory.split("/") if part.lower() not in ("", "images", "labels")]

    paired_images, labels = list[str](), list[str]()

    def pair_image(image: str, match_case: bool) -> bool:
        directory, _, name = image.rpartition("/")
        for stem in strip_suffix(name), name:
            for prefix in list_label_prefixes(directory):
                for row in by_path.find_rows(f"{prefix}{fold_text(stem)}.txt"):
                    parent, _, file = files[row].rpartition("/")
                    is_exact = file[:-4] == stem and list_common_parts(parent) == list_common_parts(directory)
                    if is_unpaired[row] and (is_exact or not match_case):
                        is_unpaired[row] = False
                        paired_images.append(image)
                        labels.append(files[row])
                        break
            if paired_images and paired_images[-1] is image:
                return True
        return False

    # A PNG file may be the mask of a photograph with its stem.
    pending_images = sorted(images, key=lambda image: image[-4:].lower() == ".png")
    # `ab.txt` is for `aB.jpg` only if there is no `ab.jpg`.
    for match_case in True, False:
        if any(is_unpaired):
            pending_images = [image for image in pending_images if not pair_image(image, match_case)]
    (table := EntryTable()).add_rows(paired_images, labels, _PER_IMAGE_ATTRIBUTES)
    return table, list(compress(files, is_unpaired))


def _pair_by_stem(tree: SourceTree, files: list[str], log: ImportLog) -> EntryTable:
    (table := EntryTable()).add_rows(list(map(get_stem, files)), files, _PER_IMAGE_ATTRIBUTES)
    resolve_images(tree, table, table.images, log)
    return table


def _select_declared_images(
    tree: SourceTree, table: EntryTable, declarations: Declarations, requested: str | None, log: ImportLog
) -> None:
    """Keep the images that the configs declare, and those that a list or directory puts in `requested`."""
    splits, order = declarations.compute_splits()
    if requested and not match_splits(requested, [split for split, _ in declarations.split_images]):
        listed = read_split_lists(tree, tree.images, log)
        for index, image in enumerate(tree.images):
            image_splits = listed.get(image) or infer_split_tuple(get_directory(image))
            if match_splits(requested, image_splits) and not _RUNS_DIRECTORY.search(image):
                splits[index] = image_splits
    image_indices, is_unlabeled = search_sorted(tree.images, table.images), splits.astype(bool)
    is_unlabeled[image_indices] = False
    unlabeled = [tree.images[index] for index in sorted(np.flatnonzero(is_unlabeled), key=order.__getitem__)]
    if not tree.source_files.get("image") and not (tree.has_explicit_files and tree.list_files("yaml")):
        # Only some label files were named, so other images must not be treated as having no boxes.
        directories = set() if tree.has_explicit_files else set(map(get_directory, table.images))
        unlabeled = [image for image in unlabeled if get_directory(image) in directories]
    masks = find_masks(tree.images) if unlabeled else set()
    unlabeled = [image for image in unlabeled if image not in masks]
    # A dataset of masks or depth maps has no label files to miss.
    has_maps = not len(table) and any(find_maps(tree, config) for config in declarations.configs)
    append_unannotated_rows(unlabeled, table, ImportLog() if has_maps else log)
    image_indices = np.concatenate([image_indices, search_sorted(tree.images, unlabeled)])
    report = log.count_stray if tree.has_explicit_files else log.count_loss
    is_governed, is_dropped = cache(declarations.is_governed), np.zeros(len(tree.images), bool)
    for index in np.unique(image_indices[~splits.astype(bool)[image_indices]]):
        if is_governed(get_directory(image := tree.images[index])):
            config_name = declarations.configs[0].path.name
            kind = f"Labelled images that {config_name} does not list, which are not samples"
            report(kind, image, remedy="Add them to one of its splits to keep them and their boxes.")
            log.mark_used(image)
            is_dropped[index] = True
    replace_splits = cache(lambda attributes, image_splits: attributes._replace(splits=image_splits))
    updated = map(replace_splits, table.attributes, splits[image_indices], strict=True)
    table.attributes = np.fromiter(updated, object, len(table))
    del splits, updated
    rows = np.argsort(order[image_indices], kind="stable")
    table.select_rows(rows[~is_dropped[image_indices][rows]])
