"""Detect a file's kind from its suffix or its first bytes."""

import re
import zlib
from pathlib import Path

from formatbench.images.file_suffix import detect_image_suffix
from formatbench.tfrecord.framing import HEADER_BYTES, parse_payload_length

type FilesByKind = dict[str, list[str]]

_HEAD_BYTES = 4096

# In a directory these suffixes are trusted, so that listing a dataset opens none of its images.
KIND_BY_SUFFIX = {
    **dict.fromkeys(("jpg", "jpeg", "jpe", "jfif", "mpo", "png", "webp", "bmp", "gif"), "image"),
    **dict.fromkeys(("tif", "tiff", "ppm", "pgm", "pbm", "pnm", "heic", "avif"), "image"),
    **dict.fromkeys(("jp2", "j2k", "jpx", "jpf"), "image"),
    **dict.fromkeys(("md", "pdf", "html", "py", "ipynb", "sh", "cache", "pt", "pth"), "aside"),
    **dict.fromkeys(("names", "labels"), "names"),
    **dict.fromkeys(("yaml", "yml"), "yaml"),
    **dict.fromkeys(("csv", "tsv"), "csv"),
    **dict.fromkeys(("jsonl", "ndjson"), "jsonl"),
    **{kind: kind for kind in ("json", "xml", "txt", "pbtxt", "manifest")},
}
IMAGE_SUFFIX = rf"\.(?i:{'|'.join(suffix for suffix, kind in KIND_BY_SUFFIX.items() if kind == 'image')})\b"
"""A pattern for the end of an image file's name."""
DATA_KINDS = ("tfrecord", "hdf5", "npy", "idx", "parquet", "arrow", "recordio", "lmdb")
"""The kinds of file that hold many samples and are detected by their signature."""
_SIGNATURES = {
    "hdf5": rb"(.{512})?\x89HDF\r\n\x1a\n",
    "parquet": rb"PAR1",
    # A file, or a stream, which starts with its schema. The root offset is 4 from Polars, 16 from pyarrow.
    "arrow": rb"ARROW1|\xff{4}...\0[\x04\x10]\0\0\0",
    "recordio": rb"\x0a\x23\xd7\xce",
    "lmdb": rb".{16}\xde\xc0\xef\xbe",
    "npy": rb"\x93NUMPY",
    "zip": rb"PK(\x03\x04|\x05\x06)",
    "tar": rb".{257}ustar|BZh\d1AY&SY|\xfd7zXZ\0",
    "idx": rb"\0\0[\x08\x09\x0b-\x0e][\x01-\x04]",
}
_TEXT = re.compile(rb"\xff\xfe[ -~\t\r\n]\0|\xfe\xff\0[ -~\t\r\n]|[^\0-\x08\x0e-\x19]*\Z")
_NON_DATA_SIGNATURES = {
    "a Git LFS pointer, not the data. Run `git lfs pull`": re.compile(rb"version https://git-lfs\."),
    "an HTML page, not the data. Download the file itself": re.compile(rb"(?i)\s*<(!doctype html|html)"),
}


def describe_non_data(head: bytes) -> str | None:
    """Return a description and remedy if `head` is typical of a failed download, or else None."""
    return next((cause for cause, pattern in _NON_DATA_SIGNATURES.items() if pattern.match(head)), None)


def read_head(path: Path, size_bytes: int | None = None) -> bytes:
    with path.open("rb") as file:
        return file.read(size_bytes or _HEAD_BYTES)


def detect_file_kind(path: Path) -> str:
    """Return the kind of `path` from its head, looking inside gzip and zlib. Unknown data is `binary`."""
    head = read_head(path)
    if not head:
        return "empty"
    if describe_non_data(head):
        return "non-data"
    if kind := _detect_container_kind(head):
        return kind
    if detect_image_suffix(head):
        return "image"
    if _TEXT.match(head):
        return "text"
    stream = zlib.decompressobj(zlib.MAX_WBITS | 32)
    try:
        decompressed = stream.decompress(head, _HEAD_BYTES)
    except zlib.error:
        return "binary"
    if stream.eof and not (decompressed or stream.unused_data):
        return "empty"
    return _detect_container_kind(decompressed) or "binary"


def _detect_container_kind(head: bytes) -> str | None:
    if parse_payload_length(head[:HEADER_BYTES]) is not None:
        return "tfrecord"
    return next((kind for kind, regex in _SIGNATURES.items() if re.match(regex, head, re.DOTALL)), None)
