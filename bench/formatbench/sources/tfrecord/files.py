"""Count the records of a TFRecord file, and read selected ones, seeking where possible."""

from array import array
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from formatbench.core.columns import Indices
from formatbench.errors import DamagedError
from formatbench.sources.tfrecord.keys import Record
from formatbench.tfrecord.files import read_records
from formatbench.tfrecord.framing import FRAMING_BYTES, HEADER_BYTES, frame_payload, parse_payload_length
from formatbench.tfrecord.inspection.summary import classify_payload
from formatbench.tfrecord.messages import get_dtype_and_values


class RecordFile:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._offsets = _scan_offsets(path)
        # A file that cannot be indexed is compressed or corrupt. Streaming counts it, or reports the error.
        self.count = len(self._offsets) - 1 if self._offsets else sum(1 for _ in read_records(path))

    def iter_records(self, rows: Indices) -> Iterator[Record]:
        """Yield the records at the ascending indices `rows`."""
        payloads = self._read_by_offset(self._offsets, rows) if self._offsets else self._scan_payloads(rows)
        return map(parse_record, payloads)

    def _read_by_offset(self, offsets: array[int], rows: Indices) -> Iterator[bytes]:
        with self._path.open("rb") as file:
            for row in rows.tolist():
                file.seek(offsets[row])
                framed = file.read(offsets[row + 1] - offsets[row])
                payload = framed[HEADER_BYTES : HEADER_BYTES - FRAMING_BYTES]
                if frame_payload(payload) != framed:
                    raise DamagedError(
                        f"{self._path}, record {row} at byte {offsets[row]:,}: the checksum of its data does "
                        "not match. Copy or write the file again."
                    )
                yield payload

    def _scan_payloads(self, rows: Indices) -> Iterator[bytes]:
        requested = set(rows.tolist())
        payloads = islice(read_records(self._path), int(rows[-1]) + 1)
        return (payload for row, payload in enumerate(payloads) if row in requested)


def parse_record(payload: bytes) -> Record:
    _, message = classify_payload(payload)
    if message is None:
        return {}
    features = message.context.feature
    record: Record = {key: get_dtype_and_values(feature)[1] for key, feature in features.items()}
    for key, steps in message.feature_lists.feature_list.items():
        record[key] = [value for feature in steps.feature for value in get_dtype_and_values(feature)[1]]
    return {key: values for key, values in record.items() if len(values)}


def _scan_offsets(path: Path) -> array[int] | None:
    """Return the record boundaries of `path`, or None if the file is compressed or corrupt."""
    offsets, size = array("q", [0]), path.stat().st_size
    with path.open("rb") as file:
        while offsets[-1] < size:
            file.seek(offsets[-1])
            length = parse_payload_length(file.read(HEADER_BYTES))
            if length is None or offsets[-1] + length + FRAMING_BYTES > size:
                return None
            offsets.append(offsets[-1] + length + FRAMING_BYTES)
    return offsets
