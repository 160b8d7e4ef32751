"""The baseline: a dataset's unconverted images, read as they usually are."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from formatbench.core.columns import Array, Indices

type IndexedImage = tuple[int, bytes | Array]


@dataclass(frozen=True)
class Baseline:
    """Fetches images only. The measuring process decodes them with Pillow, and has the annotations in memory.

    It is pickled and then used in forked workers, so it opens files lazily. An image is encoded bytes, or a
    uint8 array of height × width × channels. IDs are those of the dataset's batches.
    """

    random_access: ClassVar[bool] = True
    """Whether the subclass implements `read_images`. If not, it implements `stream_images`."""

    label: str
    """The name shown in tables, such as `your files`."""
    directory: Path | None
    """None if the data is remote."""
    files: Sequence[str]
    """The files read, relative to `directory`. They are evicted from, or loaded into, the page cache."""

    def prepare(self, scratch_directory: Path) -> Baseline:
        """Return the baseline to time. Runs once; a library may create `scratch_directory` for its cache."""
        return self

    def read_images(self, ids: Indices) -> Iterator[bytes | Array]:
        raise NotImplementedError

    def stream_images(self, worker_index: int, worker_count: int, seed: int) -> Iterator[IndexedImage]:
        """Yield `(id, image)` for one worker's shard of an epoch, in the library's usual shuffle order."""
        raise NotImplementedError


class ImageFilesBaseline(Baseline):
    """One file for each sample, in the order of the ids."""

    def read_images(self, ids: Indices) -> Iterator[bytes]:
        for sample_id in ids.tolist():
            with open(f"{self.directory}/{self.files[sample_id]}", "rb") as file:
                yield file.read()
