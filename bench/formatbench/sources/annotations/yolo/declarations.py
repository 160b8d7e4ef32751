"""Select the YOLO configs of a source, and resolve the images, splits and class names that they declare."""

import os
from functools import cache
from itertools import compress, repeat
from pathlib import Path
from typing import NamedTuple

import numpy as np

from formatbench.core.columns import Array
from formatbench.errors import InputError
from formatbench.sources.annotations.splits import iter_list_references
from formatbench.sources.annotations.yolo.config import YoloConfig, read_config
from formatbench.sources.files.image_resolver import ImageResolver
from formatbench.sources.files.path_index import search_sorted
from formatbench.sources.files.paths import get_basename, get_directory, infer_split
from formatbench.sources.files.text import read_class_names
from formatbench.sources.files.tree import SourceTree
from formatbench.sources.import_log import ImportLog


class SplitImages(NamedTuple):
    split: str
    image_indices: Array
    """Indices into `SourceTree.images`."""


class Declarations:
    def __init__(self, tree: SourceTree, log: ImportLog) -> None:
        self._tree, self._log = tree, log
        self.configs: list[YoloConfig] = []
        self.split_images: list[SplitImages] = []
        """Empty if no config declares any images."""
        self.config_by_directory: dict[str, YoloConfig] = {}
        """By image directory."""
        self._names_by_directory: dict[str, dict[int, str]] = {}
        """Class names from files that declare no images, by the directory of each file."""
        is_explicit = tree.has_explicit_files and bool(tree.list_files("yaml"))
        files = _list_config_files(tree, is_explicit)
        configs = {file: config for file in files if (config := self._try_read_config(file, is_explicit))}
        log.mark_used(*configs)
        # A config without image paths may belong to any dataset, so class name files take precedence.
        pathless = [file for file, item in configs.items() if not (item.split_paths or item.missing_paths)]
        deferred = [file for file in pathless if not (is_explicit or _has_export_name(file))]
        for file in sorted(configs, key=lambda file: (configs[file].is_relocated, _get_precedence(file))):
            if file not in deferred:
                self._add_config(file, configs[file], is_explicit)
        for file in sorted(tree.list_class_files(), key=_get_precedence):
            log.mark_used(file)
            if not any(config.names and self._covers_path(config, file) for config in self.configs):
                self._add_names(file, read_class_names(tree.root / file))
        for file in sorted(deferred, key=_get_precedence):
            self._add_config(file, configs[file], is_explicit)

    def _try_read_config(self, file: str, is_explicit: bool) -> YoloConfig | None:
        """Return the config in `file`, or None if it is invalid and may be another program's YAML file."""
        try:
            return read_config(self._tree.root / file)
        except InputError as error:
            if is_explicit or _has_export_name(file) or len(self._tree.list_nearby_files("yaml")) == 1:
                raise
            self._log.add_note(f"Not read as a config: {error}")
            return None

    def get_class_names(self, image_directory: str, label_directory: str) -> dict[int, str]:
        """Return the names in the images' config, or else in the nearest file above the labels."""
        if (config := self.config_by_directory.get(image_directory)) and config.names:
            return config.names
        prefix = f"{label_directory}/"
        ancestors = [path for path in self._names_by_directory if not path or prefix.startswith(f"{path}/")]
        if ancestors:
            return self._names_by_directory[max(ancestors, key=len)]
        all_names = [*(config.names for config in self.configs), *self._names_by_directory.values()]
        return next(filter(None, all_names), {})

    def compute_splits(self) -> tuple[Array, Array]:
        """Return the declared splits of each image in the tree, and a sort key for the declared order."""
        image_count = len(self._tree.images)
        splits = np.fromiter(repeat((), image_count), object)
        order = np.arange(image_count, 2 * image_count, dtype=np.int32)
        declared_indices = np.concatenate([indices for _, indices in self.split_images])[::-1]
        order[declared_indices] = np.arange(0, -len(declared_indices), -1, dtype=np.int32)
        for split, images in self.split_images:
            add_split = cache(lambda names, split=split: names if split in names else (*names, split))
            splits[images] = np.fromiter(map(add_split, splits[images]), object)
        return splits, order

    def is_governed(self, directory: str) -> bool:
        """Return whether a config selects the samples in `directory`, as it does not in a sibling dataset."""
        return any(config.split_paths and self._covers_path(config, directory) for config in self.configs)

    def _covers_path(self, config: YoloConfig, path: str) -> bool:
        covers_all = self._tree.has_explicit_files or not config.split_paths
        return covers_all or (self._tree.root / path).is_relative_to(os.path.normpath(config.data_directory))

    def _add_config(self, file: str, config: YoloConfig, is_explicit: bool) -> None:
        if not config.split_paths and not config.missing_paths:
            self.configs.append(config)
            self._add_names(file, config.names)
            return
        has_separate_images = self._tree.image_root != self._tree.root
        # A stock config can declare `images/train` too. Exported configs are recognized by the name `data*`.
        is_applicable = is_explicit or not config.is_relocated or _has_export_name(file)
        split_images = self._resolve_splits(config) if is_applicable and not has_separate_images else []
        if not (split_images or (is_applicable and has_separate_images) or is_explicit):
            kind = "Configs whose paths are not here, so that their class names and splits were not used"
            remedy = "If one describes this dataset, correct its paths or name it as the source."
            self._log.count_stray(kind, file, remedy=remedy)
        elif (self._compute_coverage(split_images) & self._compute_coverage(self.split_images)).any():
            kind = f"Configs that describe the same images as {self.configs[-1].path.name}, and were not used"
            self._log.count_stray(kind, file, remedy="Name one as the source to read what it declares.")
        else:
            self.configs.append(config)
            self.split_images += split_images
            images = compress(self._tree.images, self._compute_coverage(split_images))
            self.config_by_directory |= dict.fromkeys(map(get_directory, images), config)
            if config.is_relocated:
                self._log.add_note(f"The `path` in {file} does not exist, so its directory is used instead.")
            for split, split_path in config.missing_paths:
                kind = f"Paths in {file} that do not exist, and give no images"
                # Exports declare a test split that they do not have, and Ultralytics trains without it.
                report = self._log.count_stray if split == "test" else self._log.get_loss_counter([split])
                report(kind, f"{split}: {split_path}")

    def _add_names(self, file: str, names: dict[int, str]) -> None:
        directory = "" if file.startswith("../") else get_directory(file)
        if names and self._names_by_directory.setdefault(directory, names) != names:
            kind = "Lists of classes that differ from another in their directory, and were not used"
            self._log.count_stray(kind, file, remedy="Remove the one that is wrong.")

    def _compute_coverage(self, split_images: list[SplitImages]) -> Array:
        is_covered = np.zeros(len(self._tree.images), bool)
        for _, images in split_images:
            is_covered[images] = True
        return is_covered

    def _resolve_splits(self, config: YoloConfig) -> list[SplitImages]:
        tree, split_images = self._tree, []
        for split, split_path in config.split_paths:
            relative_path = Path(os.path.relpath(split_path, tree.root)).as_posix()
            if split_path.is_file():
                images = search_sorted(tree.images, self._read_image_list(relative_path))
            elif tree.root.is_relative_to(split_path):
                images = np.arange(len(tree.images), dtype=np.int32)
            else:
                # In sorted paths, "0" is the first character after "/".
                start, stop = search_sorted(tree.images, [f"{relative_path}/", f"{relative_path}0"])
                images = np.arange(start, stop, dtype=np.int32)
            split_images += [SplitImages(split, images)] if len(images) else []
        return split_images

    def _read_image_list(self, file: str) -> list[str]:
        references = list(iter_list_references(self._tree, file))
        resolver = ImageResolver(self._tree.images, self._tree.image_root.name)
        images = resolver.resolve_references(references, [file] * len(references), self._log)
        resolver.check_ambiguity(self._tree.root)
        self._log.mark_used(file)
        for reference, image in zip(references, images, strict=True):
            if image is None and not file.startswith("../"):
                kind = f"Images in {file} that are missing"
                self._log.count_skip(kind, reference, remedy="Add or unlist them.")
        return list(filter(None, images))


def _list_config_files(tree: SourceTree, is_explicit: bool) -> list[str]:
    """Return the candidate config files. If the root is a split, include those in its parent directory."""
    if is_explicit:
        return tree.list_files("yaml")
    parent_configs = sorted(tree.root.parent.glob("data*.y*ml")) if infer_split(tree.root.name) else []
    darknet = [file for file in tree.list_nearby_files("text") if file.endswith(".data")]
    return [*tree.list_nearby_files("yaml"), *darknet, *(f"../{path.name}" for path in parent_configs)]


def _has_export_name(file: str) -> bool:
    return get_basename(file).startswith("data")


def _get_precedence(file: str) -> tuple[int, bool, bool, int]:
    return file.count("/"), not _has_export_name(file), file.endswith(".txt"), len(file)
