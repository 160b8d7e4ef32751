"""Resolve an annotation's reference to an image file.

The exact path wins. Otherwise one match must remain among the files of that name, after narrowing them to the
reference's directories, the annotation's split, the annotation's directories and image directories.
"""

import posixpath
import re
from array import array
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property, lru_cache, partial
from itertools import filterfalse
from urllib.parse import unquote

from formatbench.errors import InputError
from formatbench.sources.files.disk_backed_list import DiskBackedList
from formatbench.sources.files.path_index import PathIndex, Strings
from formatbench.sources.files.paths import (
    IMAGE_DIRECTORIES,
    fold_text,
    get_basename,
    get_directory,
    get_folded_stem,
    get_stem,
    group_by_directory,
    infer_split,
    is_definite_mask,
    is_mask_directory,
    strip_year,
)
from formatbench.sources.import_log import ImportLog, format_truncated_list

# Label Studio serves a local file at a URL that ends in `?d=` and its path.
_URL_QUERY = re.compile(r"^.*\?d=|\?.*")

_MOVED_WARNING = "Images that are not in their annotated directory, found by their name alone"
_RENAMED_WARNING = "Images that have another suffix than the annotated one"
_OUTLIER_WARNING = "Images outside their annotation file's usual directory, found by their name alone"
_REMEDY = "If they are unrelated images of the same name, name the right directory with --images."

# Caching every name that `train/`, `val/` and `masks/` share would cost memory and save no time.
_MAX_UNCACHED_CANDIDATES = 8

type References = Strings | DiskBackedList[str]


type _Property = tuple[str, str | None]


class _Candidates:
    """Images with the same name. `index` maps each property to the source's directories that have it."""

    def __init__(self, images: list[str], index: dict[_Property, set[str]]) -> None:
        self.images, self._index = images, index
        self._subsets: dict[_Property, _Candidates | None] = {}

    @cached_property
    def directories(self) -> dict[str, list[str]]:
        return group_by_directory(self.images)

    def select(self, *keys: _Property) -> _Candidates | None:
        """Return the images that have the first of `keys` that any image has, or None."""
        return next(filter(None, map(self._intersect, keys)), None)

    def _intersect(self, key: _Property) -> _Candidates | None:
        """Return the images that have `key`. It iterates the smaller set, and caches costly results."""
        if key in self._subsets:
            return self._subsets[key]
        indexed = self._index.get(key, set())
        matches = sorted(self.directories.keys() & indexed)
        images = [image for directory in matches for image in self.directories[directory]]
        subset = _Candidates(images, self._index) if images else None
        if min(len(indexed), len(self.directories)) > _MAX_UNCACHED_CANDIDATES:
            self._subsets[key] = subset
        return subset

    def narrow(self, keys: Iterable[_Property]) -> _Candidates:
        """Filter by each of `keys` in turn, skipping a key that no remaining image has."""
        remaining = self
        for key in keys:
            if len(remaining.images) > 1:
                remaining = remaining.select(key) or remaining
        return remaining


class ImageResolver:
    """Resolves the references in a source's annotation files to `images`.

    With `is_per_image`, each file annotates one image, and the files of a directory are resolved as a group.
    """

    def __init__(self, images: Sequence[str], root_name: str = "", is_per_image: bool = False) -> None:
        self._images = images
        self._root_name, self._is_per_image = root_name, is_per_image
        self._by_name = PathIndex(images, lambda image: fold_text(get_basename(image)))
        directories = set(map(get_directory, self._images))
        self._directory_names = {fold_text(get_basename(directory)) for directory in directories}
        self._splits = {_infer_yearless_split(directory) for directory in directories}
        self._index = defaultdict[_Property, set[str]](set)
        for directory in directories:
            for key in _list_properties(directory):
                self._index[key].add(directory)
        self._repeated_names: dict[str, _Candidates] = {}
        self.ties: list[str] = []
        """A message for each reference that is unresolved because several images match it equally well."""

    @cached_property
    def _photos(self) -> list[str]:
        # A mask has its photograph's stem, and must not replace a missing photograph.
        return list(filterfalse(is_definite_mask, self._images))

    @cached_property
    def _by_stem(self) -> PathIndex:
        return PathIndex(self._photos, get_folded_stem)

    @cached_property
    def _by_number(self) -> PathIndex:
        """An index without leading zeros, since spreadsheets and pandas save the ID `007` as `7`."""
        return PathIndex(self._photos, lambda image: get_folded_stem(image).lstrip("0"))

    def resolve_references(self, references: References, files: Strings, log: ImportLog) -> list[str | None]:
        """Return the image for each of `references` in the annotation `files`, or None if it is missing.

        A reference is a path or URL from any machine, with or without its suffix.
        """
        groups = defaultdict[str, "array[int]"](partial(array, "I"))
        for index, file in enumerate(files):
            groups[get_directory(file) if self._is_per_image else file].append(index)
        resolved: list[str | None] = [None] * len(references)
        warnings: dict[int, str] = {}
        for rows in groups.values():
            warnings |= sorted(self._match_group(rows, references, files, resolved).items())
        references_by_image = {resolved[index]: set[tuple[str, str]]() for index in warnings}
        for index, image in enumerate(resolved) if references_by_image else ():
            if image in references_by_image:
                path, _ = self._parse_reference(references[index])
                references_by_image[image].add((path, warnings.get(index, "")))
        for index, warning in warnings.items():
            # Reject an uncertain match if a different reference also resolves to that image.
            is_unique = len(references_by_image[resolved[index]]) == 1
            if is_unique or (warning == _RENAMED_WARNING and self._is_per_image):
                log.count_warning(warning, f"{resolved[index]} for {references[index]}", remedy=_REMEDY)
            else:
                resolved[index] = None
        return resolved

    def _match_group(
        self, rows: Sequence[int], references: References, files: Strings, resolved: list[str | None]
    ) -> dict[int, str]:
        """Fill in `resolved` for `rows`, and return a warning for each row whose match is uncertain.

        A directory that was rejected for one ambiguous name holds unrelated images with the same names, so it
        cannot supply those that the chosen directory lacks.
        """
        warnings, name_only_rows = {}, defaultdict[str, "array[int]"](partial(array, "I"))
        primary_directories, ambiguous_candidates = set[str](), set[_Candidates]()
        has_split = infer_split(get_directory(files[rows[0]])) is not None
        for index in rows:
            reference = references[index]
            # Most references are the name of exactly one image, and this shortcut is three times as fast.
            if (
                not has_split
                and "." in reference
                and reference not in self._repeated_names
                and len(images := self._by_name.find_paths(reference)) == 1
            ):
                resolved[index] = images[0]
                name_only_rows[get_directory(images[0])].append(index)
                continue
            path, candidates = self._parse_reference(reference)
            if not candidates or not (image := self._select_image(candidates, path, files[index])):
                continue
            resolved[index] = image
            directory, _, name = image.rpartition("/")
            if name != path and _has_other_suffix(name, get_basename(path)):
                warnings[index] = _RENAMED_WARNING
            if "/" not in path:
                name_only_rows[directory].append(index)
                if len(candidates.images) > 1:
                    primary_directories.add(directory)
                    ambiguous_candidates.add(candidates)
            elif not _count_shared_suffix(directory or self._root_name, get_directory(path)):
                warnings[index] = _MOVED_WARNING
        file = files[rows[0]]
        if (annotation_directory := get_directory(file)) in name_only_rows:
            primary_directories.add(annotation_directory)
        rejected_directories = set[str]()
        if name_only_rows.keys() - primary_directories:
            rejected_directories.update(*(candidates.directories for candidates in ambiguous_candidates))
            if annotation_directory and annotation_directory in name_only_rows:
                prefix = f"{annotation_directory}/"
                rejected_directories.update(path for path in name_only_rows if not path.startswith(prefix))
        primary_count = sum(len(name_only_rows[primary]) for primary in primary_directories)
        for directory, directory_rows in name_only_rows.items():
            is_rejected = directory in rejected_directories and directory not in primary_directories
            is_other_split = self._is_other_split(directory, file)
            for index in directory_rows if is_rejected or is_other_split else ():
                warnings[index] = _OUTLIER_WARNING
                if is_rejected and (is_other_split or len(directory_rows) <= primary_count):
                    resolved[index] = None
                    del warnings[index]
        return warnings

    def _parse_reference(self, reference: str) -> tuple[str, _Candidates | None]:
        """Return the path in `reference`, which may be a URL, and the images of that name."""
        path = reference.strip().replace("\\", "/")
        if not (candidates := self._find_by_name(get_basename(path))) or "?d=" in path:
            path = unquote(_URL_QUERY.sub("", path))
            candidates = self._find_by_name(get_basename(path))
        return path.removeprefix("./"), candidates

    def _find_by_name(self, name: str) -> _Candidates | None:
        """Return the images called `name`, or else those with its stem, or else with its number."""
        if (name := fold_text(name)) in self._repeated_names:
            return self._repeated_names[name]
        images = self._by_name.find_paths(name) or self._by_stem.find_paths(name)
        images = images or self._by_stem.find_paths(get_stem(name))
        if not images and name.isdecimal():
            images = self._by_number.find_paths(name.lstrip("0"))
            images = images if len(set(map(get_folded_stem, images))) == 1 else []
        if len(images) > _MAX_UNCACHED_CANDIDATES:
            return self._repeated_names.setdefault(name, _Candidates(images, self._index))
        return _Candidates(images, self._index) if images else None

    def _select_image(self, candidates: _Candidates, path: str, file: str) -> str | None:
        """Return the one of `candidates` that `path` in the annotation `file` refers to, or None."""
        directory = get_directory(file)
        if len(candidates.images) > 1:
            candidates = self._narrow_candidates(candidates, path, file)
        first_directory = get_directory(candidates.images[0])
        if "/" in path:
            # If `cats/1.jpg` is missing, `dogs/1.jpg` does not replace it.
            parent = fold_text(get_basename(get_directory(path)))
            if parent in self._directory_names and parent not in fold_text(first_directory).split("/"):
                return None
        elif infer_split(directory) and _are_different_splits(first_directory, directory):
            return None
        if len(candidates.images) == 1:
            return candidates.images[0]
        if len(candidates.directories) > 1:
            names = format_truncated_list(candidates.images)
            self.ties.append(f"{file}: {get_basename(path)} could be any of {names}")
            return None
        # Within one directory, a PNG file with a photograph's stem is usually its mask.
        name = get_basename(path)
        matches = [image for image in candidates.images if name in (get_basename(image), get_stem(image))]
        return min(matches or candidates.images, key=lambda image: image.lower().endswith(".png"))

    def _narrow_candidates(self, candidates: _Candidates, path: str, file: str) -> _Candidates:
        """Apply the module's rule to `candidates` for `path` in the annotation `file`."""
        directory, parent = get_directory(file), get_directory(path)
        exact = [get_directory(posixpath.normpath(posixpath.join(directory, path))), *filter(None, [parent])]
        if match := candidates.select(*(("directory", directory_name) for directory_name in exact)):
            return match
        if parent:
            component = "component", fold_text(get_basename(parent))
            candidates = candidates.select(*_list_suffixes(parent), component) or candidates
        if split := (self._is_per_image and infer_split(directory)) or infer_split(file):
            keys = ("split", split), ("yearless split", strip_year(split)), ("split", None)
            candidates = candidates.select(*keys[: 3 if infer_split(directory) else 2]) or candidates
        components = [("component", name) for name in fold_text(directory).split("/") if name]
        outer, inner = candidates.narrow(components), candidates.narrow(reversed(components))
        if outer is not inner and outer.images != inner.images:
            outer = _Candidates(sorted({*outer.images, *inner.images}), self._index)
        return outer.narrow([("content", "not masks"), ("content", "images")])

    def _is_other_split(self, directory: str, file: str) -> bool:
        """Whether `val.json` refers to an image in `train/`, although there is a `val/`."""
        split = None if self._is_per_image else _infer_yearless_split(get_basename(file))
        return bool(split) and split in self._splits and _infer_yearless_split(directory) not in (None, split)

    def check_ambiguity(self, root: object) -> None:
        if self.ties:
            raise InputError(f"{root}/{self.ties[0]}. Name the right directory with --images.")


def _has_other_suffix(name: str, expected: str) -> bool:
    return "." in expected and fold_text(expected) not in (fold_text(name), fold_text(get_stem(name)))


@lru_cache(maxsize=4096)
def _count_shared_suffix(directory: str, other: str) -> int:
    """Return the number of trailing components that `directory` and `other` have in common."""
    reversed_parts = [fold_text(path).split("/")[::-1] for path in (directory, other)]
    return len(posixpath.commonprefix(reversed_parts)) if other else 0


def _list_suffixes(directory: str) -> list[_Property]:
    """Return the trailing subpaths of `directory`, longest first."""
    names = fold_text(directory).split("/")
    return [("ending", "/".join(names[start:])) for start in range(len(names))]


def _list_properties(directory: str) -> set[_Property]:
    """Return the keys by which `_Candidates` selects the images in `directory`."""
    return {
        ("directory", directory),
        *_list_suffixes(directory),
        *(("component", name) for name in fold_text(directory).split("/")),
        ("split", infer_split(directory)),
        ("yearless split", _infer_yearless_split(directory)),
        ("content", "masks" if is_mask_directory(directory) else "not masks"),
        ("content", "images" if get_basename(directory).lower() in IMAGE_DIRECTORIES else None),
    }


@lru_cache(maxsize=4096)
def _are_different_splits(directory: str, other: str) -> bool:
    """Return whether `directory` and `other` are in different splits, ignoring their common ancestors."""
    shared_depth = len(posixpath.commonprefix([directory.split("/"), other.split("/")]))
    splits = {_infer_yearless_split("/".join(path.split("/")[shared_depth:])) for path in (directory, other)}
    return len(splits - {None}) > 1


def _infer_yearless_split(path: str) -> str | None:
    split = infer_split(path)
    return split and strip_year(split)
