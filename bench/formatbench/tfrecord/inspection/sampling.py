"""Reservoir sampling of a stream of records, in bounded memory."""

import numpy as np

from formatbench.tfrecord.records import Records

MAX_SAMPLE_RECORDS = 1000
MAX_SAMPLE_BYTES = 16 << 20


class RecordReservoir:
    """Gives each record a seeded random priority, and keeps the lowest priorities that fit the limits."""

    def __init__(self) -> None:
        self._rng = np.random.default_rng(0)
        self._entries: list[tuple[float, int, bytes]] = []
        self._priority_limit = 1.0
        self._record_count = 0

    def add(self, records: Records) -> None:
        priorities = self._rng.random(len(records))
        # Skip a record that exceeds the byte limit: it would evict every record with a higher priority.
        rows = np.flatnonzero((priorities < self._priority_limit) & (records.spans[:, 2] <= MAX_SAMPLE_BYTES))
        indices = (rows + self._record_count).tolist()
        self._entries += zip(priorities[rows].tolist(), indices, records.take(rows), strict=True)
        self._record_count += len(records)
        self._entries.sort()
        sizes = np.cumsum([len(payload) for _, _, payload in self._entries])
        capacity = min(MAX_SAMPLE_RECORDS, int(np.searchsorted(sizes, MAX_SAMPLE_BYTES, "right")))
        if capacity < len(self._entries):
            self._priority_limit = self._entries[capacity][0]
            del self._entries[capacity:]

    @property
    def payloads(self) -> list[bytes]:
        """The sampled payloads, in stream order."""
        return [payload for _, _, payload in sorted(self._entries, key=lambda entry: entry[1])]
