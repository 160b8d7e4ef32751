"""The size breakdown of TFRecord files from any writer, computed by scanning every record."""

from collections.abc import Callable, Iterable, Iterator
from typing import BinaryIO

from formatbench.formats.size_breakdown import Inventory, Ledger, sum_breakdowns
from formatbench.formats.tfrecord.detection import INSTANCE_MASKS
from formatbench.formats.tfrecord.layout import Layout
from formatbench.formats.tfrecord.shards import Shards
from formatbench.tfrecord.framing import FRAMING_BYTES
from formatbench.tfrecord.inspection.feature_statistics import ExampleStatistics, KeyStatistics
from formatbench.tfrecord.records import Records
from formatbench.tfrecord.stream import RecordStream

IMAGE_KEYS = ("image_raw", "frames", "image/encoded")

_COUNT_KEYS = ("objects_number", "numframes")
_OFFSET_BYTES = 8
# Enough records to amortize NumPy's overhead if they are large, and little memory if they are small.
_GROUP_BYTES = 8 << 20
_GROUP_RECORDS = 2048


class RecordCounter:
    """Scans files, and counts compressed and uncompressed ones separately."""

    def __init__(self, on_records: Callable[[Records], None] = lambda _: None) -> None:
        self.uncompressed, self.decompressed = ExampleStatistics(), ExampleStatistics()
        self.compressed_bytes = 0
        self._on_records = on_records

    def add_file(self, file: BinaryIO, name: str) -> None:
        stream = RecordStream(file, name)
        statistics = self.uncompressed if stream.compression == "none" else self.decompressed
        for records in _group_records(stream):
            statistics.add(records)
            self._on_records(records)
        if statistics is self.decompressed:
            self.compressed_bytes += file.tell()

    @property
    def record_count(self) -> int:
        return self.uncompressed.records + self.decompressed.records

    @property
    def keys(self) -> dict[str, KeyStatistics]:
        keys = self.uncompressed.keys
        for key, count in self.decompressed.keys.items():
            keys[key] = KeyStatistics(*map(sum, zip(count, keys[key], strict=True))) if key in keys else count
        return keys

    def compute_size_breakdown(self, split: Callable[[str, KeyStatistics], dict[str, int]]) -> Ledger:
        """Return the totals. `split` assigns the `data_bytes` of a key to parts."""
        uncompressed = _to_breakdown(self.uncompressed, split)
        if not self.compressed_bytes:
            return uncompressed
        decompressed = _to_breakdown(self.decompressed, split)
        return uncompressed + Ledger({"compressed": self.compressed_bytes}, decompressed.parts)


def _to_breakdown(
    statistics: ExampleStatistics, split: Callable[[str, KeyStatistics], dict[str, int]]
) -> Ledger:
    overhead = {
        "framing": statistics.framing_bytes,
        "encoding": statistics.envelope_bytes,
        "unparsed": statistics.unparsed_bytes,
    }
    return Ledger(overhead) + sum_breakdowns(
        Ledger({"keys": count.key_bytes, "encoding": count.encoding_bytes, "unparsed": count.unparsed_bytes})
        + Ledger(split(key, count))
        for key, count in statistics.keys.items()
    )


def _group_records(pieces: Iterable[Records]) -> Iterator[Records]:
    pending: list[Records] = []
    size_bytes = count = 0
    for piece in pieces:
        pending.append(piece)
        count += len(piece)
        size_bytes += int(piece.spans[:, 2].sum()) + FRAMING_BYTES * len(piece)
        if size_bytes >= _GROUP_BYTES or count >= _GROUP_RECORDS:
            yield Records.join(pending)
            pending, size_bytes, count = [], 0, 0
    if pending:
        yield Records.join(pending)


def _count_shards(store: Inventory, shards: Shards, counter: RecordCounter) -> None:
    for shard, indices in enumerate(shards.ranges):
        before = counter.record_count
        with store.location.open(shards.get_name(shard)) as file:
            counter.add_file(file, shards.get_path(shard))
        if counter.record_count - before != len(indices):
            raise shards.make_count_error(shard, f"{counter.record_count - before:,}")


def compute_shards_breakdown(
    store: Inventory, shards: Shards, layout: Layout, *, indexed: bool, padded: bool
) -> Ledger:
    """Return the size breakdown of a store in the `tfrecord` format, whose keys are known."""
    schema, counter = store.schema, RecordCounter(lambda _: store.progress())
    _count_shards(store, shards, counter)
    image_keys = {key for part in layout.parts["image"] for key in part.keys}.intersection(IMAGE_KEYS)
    masks = {field.name for field in schema.fields if field.role == "mask"}
    mask_keys = {INSTANCE_MASKS, *(key for name in masks for part in layout.parts[name] for key in part.keys)}

    def split_key_bytes(key: str, key_count: KeyStatistics) -> dict[str, int]:
        if key in mask_keys:
            return {"masks": key_count.data_bytes}
        if key in image_keys:
            # A uint8 in a float list is still one byte of image.
            widening = 3 * key_count.floats if schema.form == "pixels" else 0
            return {"image": key_count.data_bytes - widening, "encoding": widening}
        padding = 0
        if padded and key in ("bboxes", "labels"):
            # A zero takes four bytes as a float and one as an integer.
            boxes = schema["boxes"].total
            padding = 4 * (key_count.floats - 4 * boxes) if key == "bboxes" else key_count.integers - boxes
        part = "index" if key in _COUNT_KEYS else "annotations"
        return {part: key_count.data_bytes - padding, "padding": padding}

    sidecars = sum(
        store.size_of(shards.get_index_name(shard), (len(indices) + 1) * _OFFSET_BYTES)
        for shard, indices in enumerate(shards.ranges)
        if indexed
    )
    return counter.compute_size_breakdown(split_key_bytes) + Ledger({"index": sidecars})
