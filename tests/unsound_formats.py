"""`raw` with one fault at a time, for the conformance suite to catch."""

import os
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from formatbench import Batch, Ragged, SliceReader
from formatbench.core.schema import CORE_FIELDS
from formatbench.formats.raw import Raw

LEAKED = []


@dataclass(frozen=True, kw_only=True)
class Unsound(Raw):
    fault: str = ""

    def write(self, location, schema, batches):
        if self.fault == "needs_a_batch":
            batches = [Batch.join(list(batches))]
        if self.fault == "this_process":
            location.write_file("pid", str(os.getpid()).encode())
        with suppress(Exception if self.fault == "swallows" else ()):
            super().write(location, schema, batches)

    def open(self, location, schema):
        if self.fault == "this_process":
            assert (location.path / "pid").read_text() == str(os.getpid())
        if self.fault == "leaks":
            LEAKED.append(location.open("image.bin"))
        return FaultyReader(super().open(location, schema), schema.samples, self.fault)


class FaultyReader(SliceReader):
    def __init__(self, reader, samples, fault):
        super().__init__(samples)
        self.reader, self.fault, self.close = reader, fault, reader.close

    def take(self, indices):
        return self.reader.take(np.unique(indices) if self.fault == "sorts" else indices)

    def read(self, start, stop):
        batch = self.reader.read(start, stop)
        match self.fault:
            case "rounds":
                batch["boxes"].values.round(out=batch["boxes"].values)
            case "listed_fields":
                batch.columns = {name: batch[name] for name in CORE_FIELDS}
            case "squeezes":
                return batch.replace(size=batch["size"].squeeze())
            case "needs_boxes":
                batch["boxes"].values.max()
            case "strips":
                return batch.replace(
                    name=Ragged.from_text([name.rstrip("\0") for name in batch["name"].to_text()])
                )
        return batch
