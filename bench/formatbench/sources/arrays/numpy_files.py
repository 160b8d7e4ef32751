"""`.npy` and `.npz` files. Arrays are mapped rather than loaded, and nothing is unpickled."""

import tokenize
import zipfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path

import numpy as np

from formatbench.core.columns import Array
from formatbench.errors import InputError
from formatbench.sources.arrays.roles import NamedArray, build_array_listing, is_annotation_file
from formatbench.sources.files.tree import SourceTree
from formatbench.sources.import_log import ImportLog, NoSamplesError
from formatbench.sources.listing import Listing
from formatbench.sources.options import SourceOptions


def find_files(tree: SourceTree) -> list[str]:
    return tree.list_files("npy") + [file for file in tree.list_files("zip") if is_npz(tree.root / file)]


def is_npz(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            names = archive.namelist()
    except zipfile.BadZipFile, NotImplementedError, ValueError:
        return path.suffix == ".npz"
    return bool(names) and all(name.endswith(".npy") for name in names)


def read_listing(tree: SourceTree, files: list[str], options: SourceOptions, log: ImportLog) -> Listing:
    arrays, pickles = [], []
    label_files = list(filter(is_annotation_file, tree.list_siblings("npy")))
    for file, key, path in _iter_arrays(tree, files + label_files):
        try:
            mapped = np.lib.format.open_memmap(path, "r")
        except (ValueError, OverflowError, SyntaxError, tokenize.TokenError) as error:
            if "Python objects" not in str(error):
                raise InputError(f"{tree.root / file} is truncated or corrupt ({error}).") from None
            pickles.append(f"{file}/{key}" if key else file)
            log.count_skip("Arrays of pickled objects, which are never loaded", pickles[-1])
        else:
            arrays.append(NamedArray(file, key, mapped.shape, mapped.dtype, partial(_open_memmap, path)))
    try:
        return build_array_listing(arrays, str(tree.root / files[0]), options, log)
    except NoSamplesError:
        if not pickles:
            raise
    raise NoSamplesError(
        f"{tree.root / pickles[0]} holds pickled objects, which are never loaded, since they can run code. "
        "Save the images as an array of numbers."
    )


def _iter_arrays(tree: SourceTree, files: list[str]) -> Iterator[tuple[str, str, Path]]:
    npy_files = set(files) - set(tree.list_files("zip"))
    for file in files:
        if file in npy_files:
            yield file, "", tree.extractor.decompress_file(tree.root / file)
        else:
            directory = tree.extractor.extract_archive(tree.root / file)
            for path in sorted(directory.rglob("*.npy")):
                yield file, path.relative_to(directory).as_posix().removesuffix(".npy"), path


def _open_memmap(path: Path) -> AbstractContextManager[Array]:
    return nullcontext(np.lib.format.open_memmap(path, "r"))
