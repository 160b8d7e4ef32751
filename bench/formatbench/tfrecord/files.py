"""Read the records of local files."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO

from formatbench.errors import InputError
from formatbench.tfrecord.compression import Decompressor, detect_compression
from formatbench.tfrecord.framing import HEADER_BYTES, parse_payload_length
from formatbench.tfrecord.records import Records
from formatbench.tfrecord.stream import RecordStream

type PathLike = str | os.PathLike[str]


def read_records(path: PathLike, *, check_crc: bool = True) -> Iterator[bytes]:
    """Yield the payload of each record. GZIP and ZLIB are detected from the content.

    Corruption raises `DamagedError`, after the valid records before it have been yielded.
    """
    for records in read_record_chunks(path, check_crc=check_crc):
        yield from records


def is_tfrecord(path: PathLike) -> bool:
    """Return whether the file starts with a valid record header, compressed or not. False if it is empty."""
    if not os.path.isfile(path):
        return False
    try:
        with open(path, "rb") as file:
            head = file.read(HEADER_BYTES)
            if (compression := detect_compression(head)) != "none":
                decompressor, head = Decompressor(file, head, compression), b""
                while len(head) < HEADER_BYTES and (data := decompressor.read(HEADER_BYTES - len(head))):
                    head += data
    except OSError:
        return False
    return parse_payload_length(head) is not None


def read_record_chunks(path: PathLike, *, check_crc: bool = True) -> Iterator[Records]:
    with open_file(path) as file:
        yield from RecordStream(file, to_path_string(path), check_crc=check_crc)


@contextmanager
def open_file(path: PathLike) -> Iterator[BinaryIO]:
    name = to_path_string(path)
    try:
        with open(name, "rb") as file:
            yield file
    except OSError as error:
        is_pattern = isinstance(error, FileNotFoundError) and ("*" in name or "?" in name)
        remedy = " A pattern is not expanded: give read_batches sorted(glob.glob(pattern))." * is_pattern
        raise InputError(f"{name} cannot be read: {error.strerror or error}.{remedy}") from error


def to_path_string(path: object) -> str:
    if not isinstance(path, str | bytes | os.PathLike):
        raise InputError(f"Expected the path of one file, not {type(path).__name__}.")
    return os.fsdecode(path)
