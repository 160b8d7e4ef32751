"""The interface of every source of samples."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from formatbench.core.batch import Batch
from formatbench.core.checksums import compute_batch_checksum
from formatbench.core.field_roles import FieldSpec
from formatbench.core.sample import split_by_pixel_count
from formatbench.core.schema import Form, PixelRanges, TensorSettings
from formatbench.errors import DamagedError, InputError
from formatbench.sources.baseline import Baseline
from formatbench.stores.manifest import Skipped


@dataclass
class DatasetInfo:
    name: str
    layout: str
    """The source's layout, such as `generated`, `voc` or `folder`."""
    form: Form
    samples: int
    """The sample count, including samples that later prove unreadable."""
    population: int | None = None
    """The sample count of the full source, if this dataset is a subset."""
    label_names: tuple[str, ...] = ()
    class_names: tuple[str, ...] = ()
    tensor: TensorSettings | None = None
    """The normalization settings that the source declares, which a conversion inherits."""
    apply_exif: bool = False
    """As in `Schema`. Set before the first batch that needs it is yielded."""
    pixel_ranges: PixelRanges = ()
    """As in `Schema`. A range is added before the first batch that needs it is yielded."""
    lossy: tuple[str, ...] = ()
    """The lossy steps already applied to the source."""
    root: Path | None = None
    """The source's directory or file. Nothing may be written there."""
    remote_urls: list[str] = field(default_factory=list)
    """The files that are read directly from remote storage."""
    content_id: str = ""
    """Changes with the content of a store, whose files may be remote."""
    splits: dict[str, int] = field(default_factory=dict)
    """The sample count of each split, if the source has splits."""
    notes: list[str] = field(default_factory=list)
    """Caveats to show with this dataset's results, such as that its boxes are generated."""
    warnings: list[str] = field(default_factory=list)
    """Every repair and skip, with its count. Complete once `iter_batches` is exhausted."""
    skipped: list[Skipped] = field(default_factory=list)
    """The losses among `warnings`. It is updated after each batch."""
    extras: dict[str, FieldSpec] = field(default_factory=dict)
    """The extra fields of every batch, by name. See `core.extra_fields`."""

    def add_loss(self, description: str) -> None:
        if description not in self.lossy:
            self.lossy += (description,)


class Dataset(ABC):
    info: DatasetInfo
    temporary_resources: object = None
    """Objects that must live as long as the dataset, such as an unpacked archive."""

    def get_baseline(self) -> Baseline | None:
        """Return the source's usual reader, if known. Its IDs are valid once all samples have been read."""
        return None

    @abstractmethod
    def iter_batches(self) -> Iterator[Batch]:
        """Yield every sample with IDs 0, 1, 2…, identically on every call, in batches of a few megabytes.

        All images have the same number of channels: 1 or 3.
        """

    def iter_unchecked_batches(self, checkpoint: str = "") -> Iterator[tuple[Batch, str]]:
        """Yield batches for a caller that decodes every image itself, and reports failures to `skip_sample`.

        Each batch is small enough to decode at once, and is paired with a `checkpoint` that resumes after it.
        IDs need not be consecutive. By default, resuming rereads the earlier samples to verify that they are
        unchanged.
        """
        skip_count, count, checksum = int(checkpoint.partition(":")[0] or 0), 0, 0
        for chunk in (chunk for batch in self.iter_batches() for chunk in split_by_pixel_count(batch)):
            count, checksum = count + 1, compute_batch_checksum(chunk, checksum)
            if count > skip_count:
                yield chunk, f"{count}:{checksum}"
            elif count == skip_count and checkpoint != f"{count}:{checksum}":
                raise SourceChangedError(self.info.name)
        if count < skip_count:
            raise SourceChangedError(self.info.name)

    def skip_sample(self, sample_id: int, name: str, cause: str, box_count: int) -> None:
        """Skip the sample `sample_id` of `iter_unchecked_batches`, whose image cannot be decoded."""
        raise DamagedError(f"{name}: {cause}")


class SourceChangedError(InputError):
    def __init__(self, name: str) -> None:
        super().__init__(
            f"{name} has changed since this conversion began, so the work so far cannot be used. "
            "To restart, run the command again, without --resume."
        )
