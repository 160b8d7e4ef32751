"""Pass a dataset's baseline to the measuring processes, with a fallback if the dataset has none."""

import pickle
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from formatbench.collation.python_values import get_field_values
from formatbench.core.columns import Array, Indices
from formatbench.formats.base import Reader
from formatbench.sources.baseline import Baseline, ImageFilesBaseline
from formatbench.storage.sync import sync_tree
from formatbench.stores.store import Store

FALLBACK_BASELINE_LABEL = "plain dataset"


def save_baseline(baseline: Baseline | None, source: Store, directory: Path) -> Path:
    """Pickle the baseline into `directory` on first use, and return the file's path."""
    path = directory / "baseline.pickle"
    if not path.exists():
        scratch = directory / "baseline"
        prepared = baseline.prepare(scratch) if baseline else _create_fallback_baseline(source, scratch)
        if prepared.directory == scratch:
            sync_tree(scratch)
        path.write_bytes(pickle.dumps(prepared))
    return path


def _create_fallback_baseline(source: Store, directory: Path) -> Baseline:
    """Return a baseline over the source's images: one file each or, if they are pixels, one array."""
    schema = source.schema
    if schema.form != "encoded":
        return _PixelArrayBaseline(FALLBACK_BASELINE_LABEL, source.location.path, ["image.bin"], source)
    directory.mkdir(exist_ok=True)
    field, names = schema["image"], [str(index) for index in range(schema.samples)]
    images = (image for batch in source.iter_batches() for image in get_field_values(batch, field, "encoded"))
    for name, image in zip(names, images, strict=True):
        (directory / name).write_bytes(image)
    return ImageFilesBaseline(FALLBACK_BASELINE_LABEL, directory, names)


@dataclass(frozen=True)
class _PixelArrayBaseline(Baseline):
    source: Store

    def read_images(self, ids: Indices) -> Iterator[Array]:
        return iter(get_field_values(self._reader.take(ids), self.source.schema["image"], "pixels"))

    @cached_property
    def _reader(self) -> Reader:
        return self.source.open()
