"""The benchmark runs for claims 11 to 14. Each is a standard `Request`."""

import importlib.util
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from formatbench.claims import augmentation
from formatbench.collation.batch_builder import stream_batches
from formatbench.core.batch import Batch
from formatbench.core.sample import Sample
from formatbench.images.codec import encode_jpeg
from formatbench.results.schema import Request
from formatbench.sources.builtin import open_builtin
from formatbench.sources.dataset import Dataset, DatasetInfo
from formatbench.sources.synthetic.dataset import GeneratedDataset, format_sample_name

TF_DATA = f"{Path(__file__).with_name('library_readers.py')}:TfData"
H5PY = f"{Path(__file__).with_name('library_readers.py')}:H5py"
TENSORS = "raw:form=tensor"
AUGMENT_ON_READ = f"{augmentation.__file__}:{augmentation.AugmentOnRead.__name__}"
DISPLAY_NAMES = {TF_DATA: "tf.data", H5PY: "h5py indexing", AUGMENT_ON_READ: "augmenting on loading"}

# (side, sample count) of noise images whose JPEGs are about 1 kB, 8 kB, 60 kB and 1 MB.
_FILE_SWEEP = ((20, 2000), (88, 1000), (256, 400), (1050, 32))


@dataclass(frozen=True)
class Experiment:
    request: Request
    make_datasets: Callable[[float], list[Dataset]]
    """Builds the datasets, given a scale factor for their sample counts."""
    estimated_seconds: float
    """Used only to weight the progress bar."""


def has_tensorflow() -> bool:
    return importlib.util.find_spec("tensorflow") is not None


def plan_experiments(claims: set[int]) -> dict[str, Experiment]:
    """Return the experiments that `claims` require. Claims 11 and 13 share one run and its `raw` baseline."""
    formats = ["tfrecord", *[TF_DATA] * has_tensorflow()] if 11 in claims else []
    formats += ["hdf5", H5PY] if 13 in claims else []
    experiments = {}
    if formats:
        request = Request(formats=("raw", *formats), deliver=("stored",))
        seconds = 20 + 15 * len(formats) + 90 * (TF_DATA in formats)
        experiments["containers"] = Experiment(request, _make_container_datasets, seconds)
    if 12 in claims:
        request = Request(
            formats=("jpeg", "raw"), access=("sequential",), cache=("cold", "warm"), deliver=("stored",)
        )
        experiments["files"] = Experiment(request, _make_file_size_datasets, 75)
    if 14 in claims:
        make_request = partial(Request, access=("shuffled",), cache=("cold", "warm"), deliver=("tensor",))
        decoding = make_request(formats=("raw", TENSORS))
        augmenting = make_request(formats=(AUGMENT_ON_READ, "raw"))
        experiments["decoding"] = Experiment(decoding, _make_decoding_datasets, 25)
        experiments["augmenting"] = Experiment(augmenting, _make_augmentation_datasets, 20)
    return experiments


def _make_container_datasets(scale: float) -> list[Dataset]:
    return [
        open_builtin("thumbs", _scale_count(30_000, scale)),
        open_builtin("scenes", _scale_count(600, scale)),
    ]


def _make_decoding_datasets(scale: float) -> list[Dataset]:
    return [open_builtin("scenes", _scale_count(160, scale))]


def _make_augmentation_datasets(scale: float) -> list[Dataset]:
    return [augmentation.AugmentedDataset(open_builtin("thumbs", _scale_count(5000, scale)))]


def _make_file_size_datasets(scale: float) -> list[Dataset]:
    return [
        GeneratedDataset(
            DatasetInfo(f"noise-{side}", "generated", "encoded", _scale_count(count, scale)),
            partial(_generate_noise_batches, side, _scale_count(count, scale)),
        )
        for side, count in _FILE_SWEEP
    ]


def _generate_noise_batches(side: int, count: int) -> Iterator[Batch]:
    rng, size = np.random.default_rng(side), (side, side, 3)
    return stream_batches(
        Sample(format_sample_name(index, ".jpg"), encode_jpeg(rng.integers(0, 256, size, np.uint8)), size)
        for index in range(count)
    )


def _scale_count(samples: int, scale: float) -> int:
    return max(2, round(samples * scale))
