"""Parse a YOLO dataset config: Ultralytics' YAML file, or Darknet's `.data` file."""

import math
import os
import posixpath
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from formatbench.core.extra_fields import create_keypoint_spec
from formatbench.core.field_roles import FieldSpec
from formatbench.errors import InputError
from formatbench.sources.class_numbering import MAX_CLASSES
from formatbench.sources.files.paths import infer_split, is_split_name, normalize_split
from formatbench.sources.files.text import parse_yaml, read_class_names, read_lines, read_text

MAX_KEYPOINTS = 10_000
IGNORE_LABEL = 255
"""The mask value that Ultralytics reserves for pixels without a class."""

_NULL_TEXTS = ("", "~", "null", "None")

_VAL = re.compile(r"\bval(id|idation)?\b")


@dataclass
class YoloConfig:
    path: Path
    names: dict[int, str]
    split_paths: list[tuple[str, Path]]
    """(split, image directory or list file) for each declared path that exists."""
    missing_paths: list[tuple[str, str]]
    """(split, path as written) for each declared path that does not exist."""
    is_relocated: bool
    """Whether the `path` key does not exist, so that split paths were resolved relative to the config."""
    keypoint_spec: FieldSpec | None
    values_per_keypoint: int
    """The number of values for each keypoint in a label row."""
    masks_directory: str
    label_mapping: dict[int, int]
    """The class for each mask value that is not its own class."""
    depth_scale: float
    """The value of one meter in a depth map."""

    @property
    def data_directory(self) -> Path:
        """The directory of the images and labels: the config's own, unless its paths point elsewhere."""
        paths = [split_path for _, split_path in self.split_paths]
        if all(split_path.is_relative_to(self.path.parent) for split_path in paths):
            return self.path.parent
        roots = [f"{path.as_posix()}/".rpartition("/images/")[0] or path.parent for path in paths]
        return Path(os.path.commonpath(roots))


def read_config(path: Path) -> YoloConfig | None:
    """Parse the config at `path`. Return None if it declares no class names, splits or keypoints."""
    document = _load_darknet(path) if path.suffix == ".data" else parse_yaml(read_text(path), path)
    root = str(document.get("path") or "").replace("\\", "/")
    roots = _list_root_candidates(path.parent, root)
    resolve_path = partial(_resolve_path, allow_bare_suffix=path.name.startswith("data"))
    declared_paths = [
        (normalize_split(key), split_path.replace("\\", "/"))
        for key, value in document.items()
        if (is_split_name(key) or key == "minival") and (path.suffix != ".data" or key != "eval")
        for split_path in (value if isinstance(value, list) else [value])
        if split_path and isinstance(split_path, str)
    ]
    values = [value for _, value in declared_paths]
    declared_root = next((root for root in roots if any(resolve_path(root, value) for value in values)), None)
    if not (declared_root or any(resolve_path(path.parent, value) for value in values)):
        # Training often starts in the parent directory, as with `yolov5/data/pets.yaml`.
        parent_root = Path(os.path.normpath(path.parent.parent / root))
        declared_root = parent_root if any(os.path.exists(parent_root / value) for value in values) else None
    base = declared_root or path.parent
    resolved_paths = [(split, value, resolve_path(base, value)) for split, value in declared_paths]
    names = _parse_class_names(document, path)
    if not (names or declared_paths or "kpt_shape" in document):
        return None
    keypoint_spec, values_per_keypoint = _parse_keypoint_spec(document, path)
    return YoloConfig(
        path,
        names,
        [(split, resolved) for split, _, resolved in resolved_paths if resolved],
        [(split, split_path) for split, split_path, resolved in resolved_paths if not resolved],
        bool(declared_paths) and not declared_root and roots[0].name != path.parent.name,
        keypoint_spec,
        values_per_keypoint,
        *_parse_map_settings(document, path),
    )


def find_data_directory(path: Path) -> Path:
    """Return the directory of the dataset that the config at `path` describes."""
    config = read_config(path)
    if config and config.missing_paths and not config.split_paths:
        raise InputError(
            f"{path} describes a dataset that is not here: none of its paths exists, such as "
            f"{config.missing_paths[0][1]}. Correct them, or name the dataset's directory instead."
        )
    return config.data_directory if config else path.parent


def _list_root_candidates(directory: Path, path: str) -> list[Path]:
    """Return candidates for a config's `path`: Ultralytics starts at `datasets`; a move keeps the name."""
    fallbacks = [directory / "datasets" / path, directory / Path(path).name] if Path(path).name else []
    return [Path(os.path.normpath(root)) for root in (directory / path, *fallbacks)]


def _resolve_path(base: Path, path: str, allow_bare_suffix: bool = False) -> Path | None:
    """Resolve `path` as written, or else by its longest suffix in `base`, as after a move between machines.

    Roboflow writes `../valid/images` for `valid/images`, which users then rename to `val/images`. A bare
    `images` could be any dataset's, so it matches only with `allow_bare_suffix`, and never under a split.
    """
    parts = [part for part in path.split("/") if part not in ("", ".", "..")]
    is_specific = len(parts) == 1 or path.endswith((".txt", ".names")) or is_split_name("".join(parts[-1:]))
    min_depth = 1 if is_specific or (allow_bare_suffix and not infer_split("/".join(parts[-2:]))) else 2
    suffixes = ["/".join(parts[start:]) for start in range(len(parts) - min_depth + 1)]
    val_variants = [_VAL.sub(word, suffix) for suffix in suffixes for word in ("val", "valid", "validation")]
    candidates = [*suffixes[: path.startswith("../")], path, *suffixes, *val_variants]
    match = next(filter(os.path.exists, map(base.joinpath, candidates)), None)
    return match and Path(os.path.normpath(match))


def _load_darknet(path: Path) -> dict[str, Any]:
    pairs = (line.partition("=") for _, line in read_lines(path))
    return {key.strip().lower(): value.strip() for key, _, value in pairs}


def _parse_class_names(document: dict[str, Any], path: Path) -> dict[int, str]:
    names = document.get("names") or []
    if isinstance(names, str) and names.endswith((".names", ".txt")):
        file = _resolve_path(path.parent, names.replace("\\", "/"))
        return read_class_names(file) if file else {}
    pairs = list(names.items() if isinstance(names, dict) else enumerate(names))
    if isinstance(names, str) or not all(_is_valid_class(str(number), name) for number, name in pairs):
        raise InputError(f"{path}: `names` must be a list of names, or a map from class numbers to names.")
    return {int(number): name.strip() for number, name in pairs}


def _is_valid_class(number: str, name: object) -> bool:
    return isinstance(name, str) and number.isdecimal() and float(number) < MAX_CLASSES


def _parse_map_settings(document: dict[str, Any], path: Path) -> tuple[str, dict[int, int], float]:
    """Return `masks_dir`, `label_mapping` and `depth_scale`, with the defaults of Ultralytics."""
    settings = {key: value for key, value in document.items() if value not in _NULL_TEXTS}
    with suppress(AttributeError, TypeError, ValueError):
        mapping = {
            int(value): IGNORE_LABEL if label in ("ignore_label", *_NULL_TEXTS) else int(label)
            for value, label in settings.get("label_mapping", {}).items()
            # Cityscapes maps -1, which no pixel has.
            if 0 <= int(value) < 1 << 16
        }
        depth_scale = float(settings.get("depth_scale", 1000))
        if 0 < depth_scale < math.inf and all(0 <= label <= IGNORE_LABEL for label in mapping.values()):
            return posixpath.normpath(f"/{settings.get('masks_dir', '')}").strip("/"), mapping, depth_scale
    raise InputError(
        f"{path}: `label_mapping` must map mask values to classes from 0 to {IGNORE_LABEL} or to "
        "`ignore_label`, and `depth_scale` must be a positive number."
    )


def _parse_keypoint_spec(document: dict[str, Any], path: Path) -> tuple[FieldSpec | None, int]:
    if "kpt_shape" not in document:
        return None, 0
    try:
        keypoint_count, values_per_keypoint = map(int, document["kpt_shape"])
        flips = [int(index) for index in document.get("flip_idx") or ()]
        if values_per_keypoint not in (2, 3) or not 0 < keypoint_count <= MAX_KEYPOINTS:
            raise ValueError
        names = document.get("kpt_names") or ()
        names = next(iter(names.values())) if isinstance(names, dict) else names
        spec = create_keypoint_spec(keypoint_count, list(map(str, names)), [flips] if flips else ())
        return spec, values_per_keypoint
    except TypeError, ValueError, InputError:
        raise InputError(
            f"{path}: `kpt_shape` must be the number of keypoints and 2 or 3, such as [17, 3], and "
            "`flip_idx` must list each keypoint once."
        ) from None
