"""HDF5 files, with datasets of any name in any groups."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import h5py

from formatbench.errors import InputError
from formatbench.sources.arrays.roles import NamedArray, build_array_listing
from formatbench.sources.files.tree import SourceTree
from formatbench.sources.import_log import ImportLog
from formatbench.sources.listing import Listing
from formatbench.sources.options import SourceOptions

_EXTERNAL_DATA_WARNING = "HDF5 datasets whose bytes lie in other files"


def find_files(tree: SourceTree) -> list[str]:
    return tree.list_files("hdf5")


def read_listing(tree: SourceTree, files: list[str], options: SourceOptions, log: ImportLog) -> Listing:
    arrays = [array for file in files for array in _list_datasets(tree.root, file, log)]
    return build_array_listing(arrays, str(tree.root / files[0]), options, log)


def _list_datasets(root: Path, file: str, log: ImportLog) -> list[NamedArray]:
    arrays = []

    def visit_node(key: str, node: Any) -> None:
        if not isinstance(node, h5py.Dataset) or node.shape is None:
            return
        # A virtual dataset reads a file that is missing as zeros.
        if node.external or node.is_virtual:
            log.count_skip(_EXTERNAL_DATA_WARNING, f"{file}/{key}")
        else:
            opener = partial(_open_node, root / file, key)
            arrays.append(NamedArray(file, key, node.shape, node.dtype, opener))

    def visit_link(key: str, link: Any) -> None:
        if isinstance(link, h5py.ExternalLink):
            log.count_skip(_EXTERNAL_DATA_WARNING, f"{file}/{key}")

    with _open_node(root / file, "/") as top:
        top.visititems(visit_node)
        top.visititems_links(visit_link)
    return arrays


@contextmanager
def _open_node(path: Path, key: str) -> Iterator[Any]:
    try:
        with h5py.File(path, "r", locking=False) as file:
            yield file[key]
    except (OSError, RuntimeError, KeyError, TypeError) as error:
        raise InputError(
            f"{path} is truncated, corrupt, or compressed by a filter that is not installed ({error})."
        ) from error
