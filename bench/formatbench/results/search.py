"""The part of a result file that `tune` adds: its request, its screened plans and its finalists."""

from msgspec import Struct

from formatbench.core.choices import ModelOutput as ModelOutput
from formatbench.images.spec import ImageSpec
from formatbench.results.workload import Access

# The PSNR recorded for identical images, since JSON has no infinity.
IDENTICAL_PSNR_DECIBELS = 100.0
# A stored box with a shorter side counts as small.
SMALL_BOX_PIXELS = 8


class Prices(Struct, frozen=True, kw_only=True):
    """In the user's own currency."""

    storage: float = 0.0
    """For a GB, each month."""
    requests: float = 0.0
    """For a million."""
    transfer: float = 0.0
    """For a GB that is read."""


class SearchRequest(Struct, frozen=True, kw_only=True):
    """The options that only `tune` has. The others are in `Result.request`."""

    min_psnr_decibels: float = 36.0
    model: str | None = None
    """`file.py:function`."""
    model_output: ModelOutput = "scores"
    min_agreement: float | None = None
    full_bytes: int | None = None
    full_samples: int | None = None
    """Either is the size of the real dataset, of which the source is a sample."""
    prices: Prices | None = None
    crops: bool = True
    """Whether the report may show images of the data."""


class Plan(Struct, frozen=True, kw_only=True):
    """A complete configuration for storing and loading a dataset."""

    images: ImageSpec
    scaled_decode: bool = False
    format: str = "raw"
    """The container with its own options, as `-f` takes it."""
    access: Access = "shuffled"
    workers: int = 1


class Fidelity(Struct, frozen=True, kw_only=True):
    """The similarity of a plan's model inputs to the source's, with the same fit and seed."""

    samples: int
    identical: bool
    psnr_median_decibels: float
    psnr_p5_decibels: float
    small_box_share: float | None = None
    """The fraction of boxes with a side under 8 pixels as stored. None without boxes."""
    agreement: float | None = None
    """With a model: the fraction of unchanged predictions, or the mean cosine similarity of embeddings."""


class SpecEvaluation(Struct, frozen=True, kw_only=True):
    """The size and fidelity of one image spec and decoding mode. Neither depends on timing."""

    images: ImageSpec
    scaled_decode: bool = False
    thorough: bool
    """Whether all measured samples were used, and not only a probe subset."""
    bytes: int = 0
    """Of the whole sample in `raw`."""
    fidelity: Fidelity | None = None
    convert_seconds: float = 0.0
    """To read the sample from its source, and to resize and encode it."""
    problem: str | None = None


class ScreeningResult(Struct, frozen=True, kw_only=True):
    """A preliminary timing that selects finalists. It is not reported, since the best of many is biased."""

    plan: Plan
    rate: float = 0.0
    bytes: int = 0
    problem: str | None = None


class LocalCopyEstimate(Struct, frozen=True, kw_only=True):
    """The speed of copying a remote store to a local disk, and of reading it there."""

    bytes_per_second: float
    local_samples_per_second: float


class Projection(Struct, frozen=True, kw_only=True):
    """A plan's metrics for the full dataset, extrapolated from the sample."""

    samples: int
    size_bytes: int
    size_low_bytes: int
    size_high_bytes: int
    """A 95% interval, which takes the sample to be a random one."""
    fits_in_memory: bool
    convert_seconds: float


class Finalist(Struct, frozen=True, kw_only=True):
    store: str
    """The id of its entry among the stores."""
    name: str
    plan: Plan
    projection: Projection


class Crop(Struct, frozen=True, kw_only=True):
    """The most changed part of one model input, from the source and from a store, each as a PNG."""

    store: str
    name: str
    psnr_decibels: float
    original: bytes
    stored: bytes


class Search(Struct, kw_only=True):
    request: SearchRequest
    source_bytes: int = 0
    """Of the sample with its images as they are."""
    source: Projection | None = None
    examined: list[SpecEvaluation] = []
    screened: list[ScreeningResult] = []
    finalists: list[Finalist] = []
    crops: list[Crop] = []
    """Worst first. Only the result files of 0.2.0 hold them."""
    copying: LocalCopyEstimate | None = None
    cut_short: bool = False
    """Whether the budget left candidates untried."""
    spent_seconds: float = 0.0

    @property
    def min_psnr_decibels(self) -> float:
        return self.request.min_psnr_decibels
