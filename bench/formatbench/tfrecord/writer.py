"""Write TFRecord files from dicts, batches or serialized payloads."""

import os
import warnings
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, Self, cast

from formatbench.core.batch import Batch
from formatbench.core.columns import Array
from formatbench.errors import InputError
from formatbench.tfrecord.compression import WINDOW_BITS, Compression
from formatbench.tfrecord.encoding import RecordSink, check_record_size, encode_records
from formatbench.tfrecord.files import PathLike, to_path_string
from formatbench.tfrecord.framing import FRAMING_BYTES, HEADER_BYTES, frame_payload
from formatbench.tfrecord.values import to_feature_column


def serialize_example(features: Mapping[str, Any]) -> bytes:
    """Serialize `features` as an `Example`, deterministically. Arrays are flattened, and text is UTF-8."""
    return _encode_example(features)[HEADER_BYTES : HEADER_BYTES - FRAMING_BYTES].tobytes()


class TFRecordWriter:
    """Use it in a `with` block. The file appears atomically on closing, and not at all after an error."""

    def __init__(self, path: PathLike, compression: str | None = None) -> None:
        # TensorFlow's TFRecordOptions has it as an attribute.
        compression = getattr(compression, "compression_type", compression)
        kind = str(compression or "none").lower()
        if kind != "none" and kind not in WINDOW_BITS:
            raise InputError(f'compression is "GZIP", "ZLIB" or None, not {compression!r}.')
        self._path = Path(os.path.realpath(to_path_string(path)))
        if self._path.exists() and not self._path.is_file():
            raise InputError(f"{os.fspath(path)} cannot be written: it is not a regular file.")
        self._temporary_path = self._path.with_name(f".{os.urandom(8).hex()}.partial")
        try:
            self._file = self._temporary_path.open("xb")
        except OSError as error:
            raise InputError(f"{os.fspath(path)} cannot be written: {error.strerror}.") from error
        self._sink = RecordSink(self._file, cast(Compression, kind))
        self._finalizer = weakref.finalize(
            self, _discard_unclosed_file, self._file, self._temporary_path, self._path, os.getpid()
        )

    def write(self, record: bytes | Mapping[str, Any]) -> None:
        """Write one record: a dict is encoded as an `Example`, and bytes are written unchanged."""
        if isinstance(record, bytes | bytearray | memoryview):
            self._write_framed(frame_payload(check_record_size(bytes(record))))
        else:
            self._write_framed(_encode_example(record))

    def write_batch(self, columns: Mapping[str, Any] | Batch) -> None:
        """Write an `Example` for each row of `columns`. This is many times faster than `write`."""
        input_columns = columns.columns if isinstance(columns, Batch) else _validate_mapping(columns)
        feature_columns = {key: to_feature_column(key, column) for key, column in input_columns.items()}
        row_counts = {key: len(column.offsets) - 1 for key, column in feature_columns.items()}
        if len(set(row_counts.values())) > 1:
            raise InputError(f"Every key of a batch needs the same number of rows, but got {row_counts}.")
        self._write_framed(encode_records(feature_columns, max(row_counts.values(), default=0)).values)

    def flush(self) -> None:
        """Flush the buffer, for compatibility with TensorFlow. The file still appears only on closing."""
        with self._discard_on_error():
            self._file.flush()

    def close(self) -> None:
        if self._file.closed:
            return
        with self._discard_on_error():
            self._sink.finish()
            self._file.close()
            self._temporary_path.replace(self._path)
        self._finalizer.detach()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type is None:
            self.close()
        else:
            self._discard_file()

    def _write_framed(self, framed: bytes | Array) -> None:
        with self._discard_on_error():
            self._sink.write(framed)

    @contextmanager
    def _discard_on_error(self) -> Iterator[None]:
        """Discard the file if the block raises, since a failed write may leave a partial record."""
        if self._file.closed:
            raise InputError(f"The writer of {self._path} is closed.")
        try:
            yield
        except BaseException as error:
            self._discard_file()
            if isinstance(error, OSError):
                raise InputError(f"{self._path} cannot be written: {error.strerror or error}.") from error
            raise

    def _discard_file(self) -> None:
        self._finalizer.detach()
        _remove_temporary_file(self._file, self._temporary_path)


def _remove_temporary_file(file: BinaryIO, temporary_path: Path) -> None:
    temporary_path.unlink(missing_ok=True)
    with suppress(OSError):
        file.close()


def _discard_unclosed_file(file: BinaryIO, temporary_path: Path, path: Path, owner_pid: int) -> None:
    """Remove the file and warn.

    Closing it, as TensorFlow does, would make a failed job's file look complete.
    """
    if os.getpid() == owner_pid:
        _remove_temporary_file(file, temporary_path)
        message = f"{path} was not written, because its TFRecordWriter was never closed. Use a `with` block."
        warnings.warn(message, RuntimeWarning, stacklevel=1)


def _encode_example(features: Mapping[str, Any]) -> Array:
    columns = {key: to_feature_column(key, [value]) for key, value in _validate_mapping(features).items()}
    return encode_records(columns, 1).values


def _validate_mapping(features: Mapping[str, Any]) -> Mapping[str, Any]:
    if not isinstance(features, Mapping):
        raise InputError(f"Expected a dict from key to values, not {type(features).__name__}.")
    return features
