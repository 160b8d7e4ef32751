"""Find and read the semantic masks and depth maps of Ultralytics, whose directories mirror `images/`."""

from contextlib import suppress
from pathlib import Path

import numpy as np

from formatbench.core.columns import Array
from formatbench.errors import DamagedError, InputError
from formatbench.images.masks import decode_mask
from formatbench.sources.annotations.yolo.config import YoloConfig
from formatbench.sources.files.paths import strip_suffix
from formatbench.sources.files.tree import SourceTree
from formatbench.sources.rows.box_order import read_image_size
from formatbench.sources.rows.decoding.values import decode_npy

_MAX_VALUE = np.iinfo(np.uint16).max
# Ultralytics resizes a depth map to its image if the logarithms of their aspect ratios are this close.
_ASPECT_TOLERANCE = 0.02


def find_maps(tree: SourceTree, config: YoloConfig) -> dict[str, dict[str, str]]:
    """Return the map files by field key, for each image path without its suffix."""
    maps: dict[str, dict[str, str]] = {}
    arrays = [file for file in tree.list_nearby_files("npy") if file.endswith(".npy")]
    for key, directory in ("mask", config.masks_directory or "masks"), ("depth", "depth"):
        for file in (*tree.images, *arrays) if key == "depth" else tree.images:
            parent, separator, subpath = f"/{file}".rpartition(f"/{directory}/")
            if separator and (key == "mask" or file.endswith((".png", ".npy"))):
                files = maps.setdefault(strip_suffix(f"{parent}/images/{subpath}"[1:]), {})
                if key not in files or file.endswith(".png"):
                    files[key] = file
    return maps


def read_mask(tree: SourceTree, file: str, config: YoloConfig) -> bytes | Array | OSError:
    """Return the mask in `file` after `config.label_mapping`. A corrupt file is returned as it is."""
    data = tree.read_image(file)
    if config.label_mapping and isinstance(data, bytes):
        table = np.arange(_MAX_VALUE + 1, dtype=np.uint16)
        table[list(config.label_mapping)] = list(config.label_mapping.values())
        with suppress(DamagedError):
            return table[_decode_map(data, tree.root / file)]
    return data


def read_depth(tree: SourceTree, file: str, image: str, config: YoloConfig) -> bytes | Array | OSError:
    """Return the depth map in `file` at the size of `image`, in units of 1 / `config.depth_scale` meters."""
    data = tree.read_image(file)
    with suppress(DamagedError):
        if isinstance(data, bytes):
            size = read_image_size(tree.read_image(image), assumes_exif=True)
            if file.endswith(".npy"):
                return _resize_map(_quantize_depth(data, tree.root / file, config.depth_scale), size)
            if size != read_image_size(data, assumes_exif=False):
                return _resize_map(_decode_map(data, tree.root / file), size)
    return data


def _decode_map(data: bytes, path: Path) -> Array:
    try:
        return decode_mask(data, "uint16")
    except InputError as error:
        raise type(error)(f"{path}: {error}. Save it as a PNG file with one channel.") from None


def _quantize_depth(data: bytes, path: Path, depth_scale: float) -> Array:
    with suppress(ValueError):
        meters = decode_npy(data)
        if isinstance(meters, np.ndarray) and meters.ndim == 2 and meters.size:
            values = np.rint(np.nan_to_num(meters.astype(np.float64), posinf=0).clip(0) * depth_scale)
            if values.max() <= _MAX_VALUE:
                return np.asarray(values, np.uint16)
    raise InputError(
        f"{path} is not a height × width array of at most {_MAX_VALUE / depth_scale:g} meters, the limit of "
        f"`depth_scale: {depth_scale:g}`. Fix it, or lower `depth_scale`."
    )


def _resize_map(values: Array, size: tuple[int, int] | None) -> Array:
    """Resize `values` to the width and height `size` like OpenCV's `INTER_NEAREST`, if the shapes agree."""
    height, width = values.shape
    if not size or abs(np.log(width * size[1] / (height * size[0]))) > _ASPECT_TOLERANCE:
        return values
    return values[np.ix_(np.arange(size[1]) * height // size[1], np.arange(size[0]) * width // size[0])]
