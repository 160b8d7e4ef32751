"""The dataset object around a generator."""

from collections.abc import Callable, Iterator

import numpy as np

from formatbench.core.batch import Batch
from formatbench.core.columns import Array, Ragged
from formatbench.sources.dataset import Dataset, DatasetInfo

# Small images are generated in full blocks, so that a sample never depends on the requested sample count.
BLOCK_SAMPLE_COUNT = 256


class GeneratedDataset(Dataset):
    def __init__(self, info: DatasetInfo, stream: Callable[[], Iterator[Batch]]) -> None:
        self.info = info
        self._stream = stream

    def iter_batches(self) -> Iterator[Batch]:
        return self._stream()


def format_sample_name(index: int, suffix: str = "") -> str:
    return f"{index:08d}{suffix}"


def stream_blocks(make_block: Callable[[int, int], Batch], sample_count: int, seed: int) -> Iterator[Batch]:
    for first_id in range(0, sample_count, BLOCK_SAMPLE_COUNT):
        yield make_block(seed, first_id).slice(0, min(BLOCK_SAMPLE_COUNT, sample_count - first_id))


def build_block(first_id: int, images: Array, labels: Array, boxes: Ragged, classes: Ragged) -> Batch:
    ids = np.arange(first_id, first_id + len(images), dtype=np.int64)
    return Batch(
        {
            "id": ids,
            "name": Ragged.from_text([format_sample_name(index) for index in ids.tolist()]),
            "image": images,
            "size": np.tile(np.array(images.shape[1:], np.int32), (len(images), 1)),
            "label": labels.astype(np.int64),
            "boxes": boxes,
            "classes": classes,
        }
    )
