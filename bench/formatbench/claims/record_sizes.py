"""Write TFRecord files and measure their sizes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from formatbench.claims import formula
from formatbench.claims.formula import Example
from formatbench.tfrecord.features import Feature
from formatbench.tfrecord.files import read_records
from formatbench.tfrecord.parsing import parse_single_example
from formatbench.tfrecord.writer import TFRecordWriter

type Writer = Callable[[Path, Sequence[Example | bytes]], None]


def write_records(path: Path, records: Sequence[Example | bytes]) -> None:
    with TFRecordWriter(path) as writer:
        for record in records:
            writer.write(record)


@dataclass(frozen=True)
class RecordSizeMeter:
    """Measures records by writing them to `path`. Each measurement overwrites the previous file."""

    directory: Path
    writer: Writer = write_records

    @property
    def path(self) -> Path:
        return self.directory / "claim.tfrecord"

    def measure_size(self, records: Sequence[Example | bytes], name: str = "bytes") -> dict[str, int]:
        """Write `records`, and return the file's size under the key `name`, with the predicted size."""
        self.writer(self.path, records)
        predicted_key = "predicted" if name == "bytes" else f"{name}_predicted"
        return {name: self.path.stat().st_size, predicted_key: formula.compute_file_bytes(records)}

    def parse_records(self, spec: dict[str, Feature]) -> list[dict[str, Any]]:
        return [parse_single_example(payload, spec) for payload in read_records(self.path)]
