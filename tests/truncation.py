"""Read a store while it is truncated. This may crash, so a child process imports and runs it."""

import os

import formatbench
from formatbench.stores.store import Store


def read_while_truncating(path, sequential, stock_reader):
    """Read one batch of the store that contains `path`, truncate `path`, and read the other batches."""
    format = Store.load(path.parent).format.with_stock_reader() if stock_reader else None
    with formatbench.open(path.parent, format=format) as samples:
        starts = range(0, len(samples), 4)
        batches = samples.batches(4) if sequential else (samples[start : start + 4] for start in starts)
        next(batches)
        os.truncate(path, path.stat().st_size // 3)
        list(batches)
