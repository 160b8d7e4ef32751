"""Find sidecar files: masks and captions that are named after their images."""

import re
from collections import defaultdict
from functools import cache

from formatbench.sources.files.file_types import read_head
from formatbench.sources.files.image_resolver import ImageResolver
from formatbench.sources.files.path_index import PathIndex
from formatbench.sources.files.paths import (
    IMAGE_DIRECTORIES,
    get_basename,
    get_directory,
    get_stem,
    group_by_directory,
    is_definite_mask,
    is_mask_directory,
    split_words,
    strip_mask_suffix,
    strip_suffix,
)
from formatbench.sources.files.tree import SourceTree
from formatbench.sources.import_log import ImportLog

_MASK_WORDS = {"masks", "labels", "annotations", "gt", "truth", "groundtruth", "segmentation", "trimaps"}
_CAPTION_DIRECTORIES = ("captions", "caption", "text", "texts", "prompts")
_FOUR_NUMBERS = re.compile(rb"(?:[\d.]+[\s,;]+-?){3}[\d.]")
# The number of files per directory that are read to distinguish captions from boxes in an unknown layout.
_PROBE_FILE_COUNT = 20


def find_masks(images: list[str]) -> set[str]:
    """Return the `images` that are masks.

    A `masks` directory may be a class, so it must mirror an `images` directory. `labels/` and `ground_truth/`
    must mirror other directories and not be JPEG, which would blur a mask. `a_mask.png` is the mask of a
    sibling `a.png`.
    """
    directories = set(map(get_directory, images))
    mask_directories = set(filter(is_mask_directory, directories))
    photo_directories = {path for path in directories if _has_component(path, IMAGE_DIRECTORIES)}
    stems = _collect_stems(images, photo_directories - mask_directories) if mask_directories else set()
    candidates = {directory for directory in directories if _MASK_WORDS & set(split_words(directory))}
    other_stems = _collect_stems(images, directories - candidates) if candidates else set()
    paths = cache(lambda: PathIndex(images, strip_suffix))

    def is_mask(image: str) -> bool:
        directory, is_lossless = get_directory(image), not image.lower().endswith((".jpg", ".jpeg"))
        if not (is_lossless or directory in mask_directories):
            return False
        stem = strip_mask_suffix(get_stem(image))
        if directory in mask_directories and stem in stems:
            return True
        has_sibling = stem != get_stem(image) and f"{directory}/{stem}".lstrip("/") in paths()
        return is_lossless and (has_sibling or (directory in candidates and stem in other_stems))

    return set(filter(is_mask, images))


def match_masks(tree: SourceTree, samples: list[str], log: ImportLog) -> dict[str, dict[str, str]]:
    """Return each sample's mask files by field key. Only the first mask for a key is used."""
    images = tree.list_files("image") if tree.image_root == tree.root else []
    unused_images = set(log.used_files.iter_missing(images))
    masks = sorted(unused_images & find_masks(tree.images)) if unused_images else []
    masks.sort(key=lambda mask: not is_definite_mask(mask))
    masks_by_image: dict[str, dict[str, str]] = defaultdict(dict)
    stems = [strip_mask_suffix(get_stem(mask)) for mask in masks]
    for mask, image in _pair_with_images(masks, stems, samples, log):
        words = split_words(get_basename(get_directory(mask)))
        key = "mask" if {"object", "instance", "instances"}.isdisjoint(words) else "instance_mask"
        if masks_by_image[image].setdefault(key, mask) == mask:
            log.mark_used(mask)
            log.count_warning("Masks, kept with their images rather than as samples", mask)
    return masks_by_image


def match_captions(tree: SourceTree, samples: list[str], log: ImportLog) -> dict[str, str]:
    """Return each sample's caption file, from the image's directory or a directory named for captions."""
    texts = filter(tree.has_image, log.used_files.iter_missing(tree.list_files("txt")))
    directories = group_by_directory(texts)
    image_directories = set(map(get_directory, samples)) if directories else set()
    files: list[str] = []
    for directory, paths in directories.items():
        if directory in image_directories or _has_component(directory, _CAPTION_DIRECTORIES):
            heads = (read_head(tree.root / path) for path in paths[:_PROBE_FILE_COUNT])
            matches = list(map(_FOUR_NUMBERS.search, heads))
            files += paths if 2 * matches.count(None) > len(matches) else ()
    pairs = _pair_with_images(files, list(map(get_stem, files)), samples, log)
    captions_by_image = {image: file for file, image in pairs}
    log.mark_used(*captions_by_image.values())
    return captions_by_image


def _has_component(directory: str, names: tuple[str, ...]) -> bool:
    return any(part in names for part in directory.lower().split("/"))


def _collect_stems(images: list[str], directories: set[str]) -> set[str]:
    return {get_stem(image) for image in images if get_directory(image) in directories}


def _pair_with_images(
    files: list[str], stems: list[str], samples: list[str], log: ImportLog
) -> list[tuple[str, str]]:
    if not files:
        return []
    images = ImageResolver(samples, is_per_image=True).resolve_references(stems, files, log)
    return [(file, image) for file, image in zip(files, images, strict=True) if image]
