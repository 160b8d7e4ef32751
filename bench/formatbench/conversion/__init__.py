"""Convert a dataset to a store: in parallel, resumably, and verified before it is published."""

from formatbench.conversion.passes import convert_dataset
from formatbench.conversion.pipeline import JobPool
from formatbench.conversion.resume import check_destination_available, find_resumable_spool

__all__ = ["JobPool", "check_destination_available", "convert_dataset", "find_resumable_spool"]
