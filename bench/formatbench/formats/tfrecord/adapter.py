"""The `tfrecord` format and its options. `shards` lays out the files, and `layout` the keys of a record."""

import importlib.util
import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal, Self

from formatbench.core.batch import Batch
from formatbench.core.schema import FORMS, Field, Form, Schema
from formatbench.errors import InputError, UnsupportedError
from formatbench.formats.base import USE_STOCK_READER, Abilities, Format, Reader, StockReader
from formatbench.formats.size_breakdown import Inventory, Ledger
from formatbench.formats.tfrecord import detection
from formatbench.formats.tfrecord.layout import Boxes, Layout, Pixels, build_tutorial_layout
from formatbench.formats.tfrecord.readers import IndexedReader, RemoteReader, StreamReader
from formatbench.formats.tfrecord.shards import Shards
from formatbench.storage.location import Location
from formatbench.tfrecord import compiled
from formatbench.tfrecord.compression import Compression

# TensorFlow's guide asks for files of 100 MB or more where the dataset allows.
SHARD_BYTES = 128 << 20
# An unindexed file cannot be split, so a single file would leave all workers but one idle.
UNINDEXED_SHARDS = 8
# File names have five digits.
MAX_SHARDS = 99_999

_FORMS_BY_PIXEL_TYPE: dict[Pixels, tuple[Form, ...]] = {
    "bytes": FORMS,
    "int64": ("pixels",),
    "float": ("pixels", "tensor"),
}


@dataclass(frozen=True, kw_only=True)
class TFRecord(Format):
    """TensorFlow's checksummed records, an `Example` for each sample, in indexed shards."""

    libraries = ("protobuf", "crc32c", "tensorflow", "tensorflow-cpu")
    stock_reader = StockReader("tf.data", USE_STOCK_READER, random_access=False)

    keys: Literal["tutorial", "object-detection"] = "tutorial"
    """The tutorial's keys with exact pixel boxes, or those that the Object Detection API reads."""
    boxes: Boxes = "list"
    """Variable-length lists, lists padded to the dataset's largest count, or one bytes value."""
    pixels: Pixels = "bytes"
    """An image as one bytes value, an int64 list or a float list."""
    compression: Compression = "none"
    shards: int | None = None
    """The number of files. By default one for each 128 MiB, and at least 8 where there is no index."""
    index: bool | None = None
    """Whether each file gets a sidecar index for random access. By default, wherever one can be used."""
    crc: bool = True
    """Whether reading checks each payload's checksum. It is always written."""
    reader: Literal["ours", "protobuf"] = "ours"
    """`ours` uses the C module if it is built, and `protobuf` is plain Python."""

    def __post_init__(self) -> None:
        if self.shards is not None and not 1 <= self.shards <= MAX_SHARDS:
            raise InputError(f"shards must be from 1 to {MAX_SHARDS:,}, not {self.shards}.")
        if self.index and self.compression != "none":
            raise InputError("a compressed file cannot be read by index. Leave out index or compression.")
        if self.keys == "object-detection" and (self.boxes, self.pixels) != ("list", "bytes"):
            raise InputError("keys=object-detection fixes how boxes and pixels are stored. Leave those out.")
        if self.form and self.form not in self.abilities.forms:
            raise InputError(self._format_form_error(self.form))
        if compiled.native is None:
            # Imported before any timer starts: importing them takes longer than writing a small store.
            importlib.import_module("crc32c")
            importlib.import_module("formatbench.tfrecord.messages")

    @property
    def abilities(self) -> Abilities:
        return Abilities(
            forms=("encoded",) if self.keys == "object-detection" else _FORMS_BY_PIXEL_TYPE[self.pixels],
            random_access=self._is_indexed,
            checksums=self.crc or self.use_stock_reader,
            remote=not self.use_stock_reader,
        )

    def resolve(self, schema: Schema) -> Self:
        if schema.form not in self.abilities.forms:
            raise UnsupportedError(self._format_form_error(schema.form))
        if self.use_stock_reader and importlib.util.find_spec("tensorflow") is None:
            raise UnsupportedError("tf.data needs TensorFlow: pip install tensorflow")
        self.build_layout(schema)
        return replace(self, shards=self._compute_shard_count(schema), index=self._is_indexed)

    def code_path(self) -> str:
        if self.use_stock_reader:
            return "tensorflow"
        return compiled.code_path() if self.reader == "ours" else self.reader

    def get_warnings(self) -> tuple[str, ...]:
        if self.reader == "ours" and self.code_path() == "protobuf":
            return ("It ran slowly, since formatbench's C module is missing: reinstall with a C compiler.",)
        return ()

    def notes(self) -> tuple[str, ...]:
        if self.use_stock_reader:
            return (
                "Reading includes converting tf.data's tensors to NumPy batches, and opening includes "
                "starting its iterator. Writing is by formatbench's own writer.",
            )
        notes = [
            "These figures are for formatbench's own TFRecord reader. Add --through stock to time tf.data."
        ]
        if compiled.native is None:
            notes.append(
                "formatbench's C module is not in use, so TFRecord was read and written by its much slower "
                "protobuf path. Install formatbench with a C compiler present to build it."
            )
        return tuple(notes)

    def has_record_checksums(self) -> bool:
        return self.abilities.checksums

    def tolerance(self, field: Field) -> float:
        return detection.TOLERANCE if self.keys == "object-detection" and field.name == "boxes" else 0.0

    def estimate_bytes(self, schema: Schema) -> int:
        # Deflate can expand incompressible data, and each file occupies whole disk blocks.
        max_bytes = self.build_layout(schema).compute_max_bytes(schema)
        return int(max_bytes * 1.01) + 8192 * self._compute_shard_count(schema)

    def build_layout(self, schema: Schema) -> Layout:
        if self.keys == "object-detection":
            return detection.build_detection_layout(schema)
        return build_tutorial_layout(schema, self.boxes, self.pixels)

    def itemise(self, store: Inventory) -> Ledger:
        # Imported here, so that a measuring process does not load it.
        from formatbench.formats.tfrecord.size_breakdown import compute_shards_breakdown

        shards = self._create_shards(store.location, store.schema)
        layout, is_padded = self.build_layout(store.schema), self.boxes == "padded"
        return compute_shards_breakdown(store, shards, layout, indexed=self._is_indexed, padded=is_padded)

    def write(self, location: Location, schema: Schema, batches: Iterable[Batch]) -> None:
        self._create_shards(location, schema).write(self.build_layout(schema), batches, self._is_indexed)
        if self.keys == "object-detection":
            location.write_file("label_map.pbtxt", detection.encode_label_map(schema.class_names))

    def open(self, location: Location, schema: Schema) -> Reader:
        shards, layout = self._create_shards(location, schema), self.build_layout(schema)
        if self.use_stock_reader:
            from formatbench.formats.tfrecord.tfdata import TfDataReader

            return TfDataReader(shards, layout)
        indexed_class = IndexedReader if location.path else RemoteReader
        reader_class = indexed_class if self._is_indexed else StreamReader
        return reader_class(shards, layout, check_crc=self.crc, fast=self.reader == "ours")

    @property
    def _is_indexed(self) -> bool:
        return self.index is not False and self.compression == "none" and not self.use_stock_reader

    def _create_shards(self, location: Location, schema: Schema) -> Shards:
        return Shards(location, schema.samples, self._compute_shard_count(schema), self.compression)

    def _compute_shard_count(self, schema: Schema) -> int:
        min_count = 1 if self._is_indexed else UNINDEXED_SHARDS
        requested = self.shards or max(min_count, math.ceil(schema.payload_bytes / SHARD_BYTES))
        return max(1, min(requested, schema.samples, MAX_SHARDS))

    def _format_form_error(self, form: Form) -> str:
        option = "keys=object-detection" if self.keys == "object-detection" else f"pixels={self.pixels}"
        return f"{option} cannot hold the {form} form. Use form={' or form='.join(self.abilities.forms)}."
