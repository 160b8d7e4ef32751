"""Extrapolate the metrics of a sample to the full dataset."""

import math
from dataclasses import dataclass
from statistics import median

from formatbench.analysis.statistics.estimates import compute_critical_t
from formatbench.analysis.verdict.candidates import CACHEABLE_FRACTION
from formatbench.core.columns import Array, Indices
from formatbench.errors import InputError
from formatbench.results.schema import ReadRecord, Result
from formatbench.results.search import LocalCopyEstimate, Prices, Projection, SearchRequest

# A local disk must measure this much faster than streaming, since its trial was short.
_MIN_LOCAL_SPEEDUP = 1.1


@dataclass(frozen=True)
class Population:
    """The full dataset, as known from the sample and --full-size."""

    source_bytes: Indices
    """Of each sample that was measured, with its images as they are."""
    samples: float
    is_given_in_bytes: bool
    """Whether its size was given in bytes, which makes `samples` an estimate."""
    memory_bytes: int

    @classmethod
    def from_sample(
        cls, source_bytes: Indices, source_sample_count: int | None, request: SearchRequest, memory_bytes: int
    ) -> Population:
        """Build a population. `source_sample_count` is the size of the source, if a subset was measured."""
        requested_count = request.full_samples or (request.full_bytes or 0) / float(source_bytes.mean())
        # The files of a source hold a little more or less than its samples do.
        if requested_count and requested_count < 0.9 * len(source_bytes):
            raise InputError(
                f"--full-size is less than the {len(source_bytes):,} samples that were read "
                f"({source_bytes.sum() / 1e6:,.1f} MB). Give the size of the real dataset, or leave it out."
            )
        samples = max(requested_count or source_sample_count or 0, len(source_bytes))
        return cls(source_bytes, samples, request.full_bytes is not None, memory_bytes)

    @property
    def scale(self) -> float:
        return self.samples / len(self.source_bytes)

    def fits_in_memory(self, sample_bytes: float) -> bool:
        return sample_bytes * self.scale <= CACHEABLE_FRACTION * self.memory_bytes

    def project_store(
        self, sample_bytes: Indices, store_bytes: int, fixed_bytes: int, convert_seconds: float
    ) -> Projection:
        """Extrapolate `store_bytes`, of which `fixed_bytes` are constant, using `sample_bytes` for the
        interval.

        If the full size is given in bytes, this is a ratio estimate, which is tighter because large images
        stay large.
        """
        sample_count = len(sample_bytes)
        expected: Array | float = sample_bytes.mean()
        if self.is_given_in_bytes:
            expected = self.source_bytes * (sample_bytes.sum() / self.source_bytes.sum())
        size_bytes = (store_bytes - fixed_bytes) * self.scale + fixed_bytes
        unsampled = max(0.0, 1 - sample_count / self.samples)
        if sample_count > 1:
            error = float((sample_bytes - expected).std(ddof=1)) * math.sqrt(unsampled / sample_count)
            margin = error and compute_critical_t(sample_count - 1, 0.025) * error * self.samples
        else:
            margin = size_bytes * unsampled
        return Projection(
            samples=round(self.samples),
            size_bytes=round(size_bytes),
            size_low_bytes=round(max(0, size_bytes - margin)),
            size_high_bytes=round(size_bytes + margin),
            fits_in_memory=self.fits_in_memory(store_bytes),
            convert_seconds=convert_seconds * self.scale,
        )


@dataclass(frozen=True)
class EpochEstimate:
    """One pass over the full dataset."""

    rate: float
    seconds: float
    cores: float
    bytes: float
    requests: float


def estimate_epoch(result: Result, case: ReadRecord, rate: float, projection: Projection) -> EpochEstimate:
    """Estimate an epoch at `rate`, capped at the target. Without traffic counts, a sample is one request."""
    traffic, scale = case.epoch_traffic, projection.samples / result.datasets[0].samples
    rate = min(rate, result.request.goal.need or rate)
    return EpochEstimate(
        rate=rate,
        seconds=projection.samples / rate,
        cores=rate * median(trial.cpu_seconds / trial.samples for trial in case.trials),
        bytes=traffic.bytes * scale if traffic else projection.size_bytes,
        requests=traffic.requests * scale if traffic else projection.samples,
    )


def estimate_copy_payoff(
    copying: LocalCopyEstimate,
    streamed: EpochEstimate,
    projection: Projection,
    target_throughput: float | None,
) -> tuple[float, int | None]:
    """Return the seconds to copy the store, and the first epoch by whose end that is recovered, or None."""
    seconds = projection.size_bytes / copying.bytes_per_second
    rate = min(copying.local_samples_per_second, target_throughput or math.inf)
    if rate <= _MIN_LOCAL_SPEEDUP * streamed.rate:
        return seconds, None
    return seconds, math.floor(seconds / (streamed.seconds - projection.samples / rate)) + 1


def estimate_costs(
    prices: Prices, epoch: EpochEstimate, projection: Projection
) -> tuple[float, float, float]:
    """Return the costs of storing the dataset for a month, streaming one epoch, and copying it once."""
    gigabytes = projection.size_bytes / 1e9
    streaming_cost = epoch.bytes / 1e9 * prices.transfer + epoch.requests / 1e6 * prices.requests
    return gigabytes * prices.storage, streaming_cost, gigabytes * prices.transfer
