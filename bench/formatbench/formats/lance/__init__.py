"""A Lance dataset, `data.lance`, with the columns that `arrow_columns` describes."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Literal, Self

from formatbench.core.batch import Batch
from formatbench.core.columns import Indices
from formatbench.core.schema import Schema
from formatbench.formats.base import Abilities, Reader, StockReader
from formatbench.formats.common.arrow_columns import (
    PYARROW,
    ArrowCodec,
    BinaryImageCodec,
    compute_encoded_breakdown,
)
from formatbench.formats.common.streamed_columns import StreamedReader
from formatbench.formats.lance.client import Connection, can_read_in_place
from formatbench.formats.lance.remote import RemoteDataset
from formatbench.formats.library import Library, LibraryFormat, get_local_path, translate_read_errors
from formatbench.formats.size_breakdown import Inventory, Ledger
from formatbench.storage.location import Location
from formatbench.storage.remote.staging import stage_download, stage_upload

_LIBRARY = Library("pylance", "lance", "pyarrow.compute", survives_fork=False)
_DIRECTORY = "data.lance"
# By default Lance prefetches up to 2 GB in a scan, and continues after the scan is dropped.
_SCAN_OPTIONS = {"io_buffer_size": 32 << 20, "batch_readahead": 2}
# Ranges this close are coalesced. Lance's default on object storage, 64 KiB, spans many small images.
_REMOTE_OPTIONS = {"block_size": 4096}


@dataclass(frozen=True, kw_only=True)
class Lance(LibraryFormat):
    """A columnar table without row groups, built for random access."""

    library = _LIBRARY
    libraries = ("pylance", "pyarrow")
    stock_reader = StockReader("Lance")

    # No lz4: Lance accepts it, but then uses zstd for values of 256 bytes or more.
    compression: Literal["none", "auto", "zstd"] | None = None
    """For images. `auto` leaves it to Lance, which compresses large ones that vary in size."""

    @property
    def abilities(self) -> Abilities:
        return Abilities(remote=True)

    def resolve(self, schema: Schema) -> Self:
        return super().resolve(schema)._apply_defaults(compression=("none", "auto"))

    def notes(self) -> tuple[str, ...]:
        return ("Lance keeps several reads in flight with its own threads, and leaves read-ahead on.",)

    def remote_notes(self, location: Location) -> tuple[str, ...]:
        if not can_read_in_place(_LIBRARY.load(), location):
            return ("Opening copies the whole store: Lance reads in place only from s3://.",)
        return ("Lance reads it with its own client and threads. Its annotations are loaded on opening.",)

    def itemise(self, store: Inventory) -> Ledger:
        def read_field_sizes(dataset: Any) -> tuple[dict[int, int], list[Any]]:
            sizes = {field.id: field.bytes_on_disk for field in dataset.stats.data_stats().fields}
            return sizes, dataset.lance_schema.fields()

        if _is_read_in_place(store.location):
            remote = self._open_remote(store.location, store.schema)
            sizes, fields = remote.call_with_retries(read_field_sizes)
        else:
            reader = self._open_local(store.location, store.schema)
            with reader, translate_read_errors(store.location):
                sizes, fields = read_field_sizes(reader.dataset)

        def sum_field_bytes(field: Any) -> int:
            return int(sizes.get(field.id(), 0)) + sum(map(sum_field_bytes, field.children()))

        stored_bytes = {field.name(): sum_field_bytes(field) for field in fields}
        return compute_encoded_breakdown(store.schema.fields, stored_bytes, compressed=False)

    def write(self, location: Location, schema: Schema, batches: Iterable[Batch]) -> None:
        # Upload through formatbench's client, so that a failed write can be rolled back.
        with stage_upload(location) as directory:
            self._write_dataset(directory, schema, batches)

    def _write_dataset(self, location: Location, schema: Schema, batches: Iterable[Batch]) -> None:
        lance, pa = _LIBRARY.get_module(), PYARROW.get_module()
        codec = self._select_codec(schema)(schema.fields)
        columns, failures = codec.schema, list[BaseException]()
        if self.compression != "auto":
            image = _apply_compression(columns.field("image"), str(self.compression))
            columns = columns.set(columns.get_field_index("image"), image)

        def iter_record_batches() -> Iterator[Any]:
            try:
                for batch in filter(len, batches):
                    yield pa.RecordBatch.from_arrays(codec.to_arrow(batch).columns, schema=columns)
            except Exception as error:
                failures.append(error)
                raise

        try:
            reader = pa.RecordBatchReader.from_batches(columns, iter_record_batches())
            lance.write_dataset(reader, get_local_path(location, _DIRECTORY))
        except Exception:
            # Lance wraps the source's exception in one of its own, keeping only the message.
            if failures:
                raise failures[0] from None
            raise

    def open(self, location: Location, schema: Schema) -> Reader:
        if _is_read_in_place(location):
            remote = self._open_remote(location, schema)
            return StreamedReader(schema, remote.load_annotations(), remote.open_bulk_columns(), remote.close)
        return self._open_local(location, schema)

    def _select_codec(self, schema: Schema) -> type[ArrowCodec]:
        """Return the codec class for `schema`.

        Lance never compresses `fixed_size_binary` of 256 bytes or more.
        """
        is_fixed_size = schema["image"].kind == "fixed"
        return BinaryImageCodec if is_fixed_size and self.compression == "zstd" else ArrowCodec

    def _open_local(self, location: Location, schema: Schema) -> _Reader:
        scan_options = _SCAN_OPTIONS if self.preset == "tuned" else {}
        return _Reader(location, schema, self._select_codec(schema)(schema.fields), scan_options)

    def _open_remote(self, location: Location, schema: Schema) -> RemoteDataset:
        settings = _REMOTE_OPTIONS if self.preset == "tuned" else {}
        connection = Connection(_LIBRARY.get_module(), f"{location}/{_DIRECTORY}", settings)
        return RemoteDataset(connection, location, schema, self._select_codec(schema))


def _is_read_in_place(location: Location) -> bool:
    return location.path is None and can_read_in_place(_LIBRARY.get_module(), location)


def _apply_compression(field: Any, compression: str) -> Any:
    """Return `field` with `compression` set where the bytes are, which for a clip is the list's item."""
    pa = PYARROW.get_module()
    if pa.types.is_large_list(field.type):
        return field.with_type(pa.large_list(_apply_compression(field.type.value_field, compression)))
    return field.with_metadata({"lance-encoding:compression": compression})


class _Reader(Reader):
    reuses_buffers = False

    def __init__(
        self, location: Location, schema: Schema, codec: ArrowCodec, scan_options: dict[str, int]
    ) -> None:
        self._path, self._codec = f"{location}/{_DIRECTORY}", codec
        self._sample_count, self._scan_options = schema.samples, scan_options
        with ExitStack() as stack, translate_read_errors(self._path):
            directory = location if location.path else stack.enter_context(stage_download(location))
            self.dataset = _LIBRARY.get_module().dataset(get_local_path(directory, _DIRECTORY))
            codec.check_file(self.dataset.schema, self.dataset.count_rows(), schema.samples, self._path)
            self._local_copy = stack.pop_all()

    @property
    def parts(self) -> Sequence[range]:
        return [range(self._sample_count)]

    def scan(self, parts: Sequence[range], batch_size: int) -> Iterator[Batch]:
        for part in filter(None, parts):
            span = {} if len(part) == self._sample_count else {"offset": part.start, "limit": len(part)}
            with translate_read_errors(self._path):
                batches = self.dataset.to_batches(batch_size=batch_size, **span, **self._scan_options)
                yield from map(self._codec.from_arrow, filter(len, batches))

    def take(self, indices: Indices) -> Batch:
        with translate_read_errors(self._path):
            return self._codec.from_arrow(self.dataset.take(indices.tolist()))

    def close(self) -> None:
        """Drop the dataset, which makes Lance close its files."""
        self.dataset = None
        self._local_copy.close()
