"""Detect an encoded image's codec from its magic bytes, never from a file name."""

import re

_SIGNATURES = {
    "jpg": rb"\xff\xd8\xff",
    "png": rb"\x89PNG\r\n\x1a\n",
    "webp": rb"RIFF....WEBP",
    "bmp": rb"BM....\0\0\0\0",
    "gif": rb"GIF8[79]a",
    "tif": rb"II[*+]\0|MM\0[*+]",
    "pnm": rb"P[1-6]\s",
    "avif": rb"....ftypavif",
    "jp2": rb"\0\0\0\x0cjP  \r\n\x87\n|\xff\x4f\xff\x51",
}
_PATTERN = re.compile(b"|".join(b"(%s)" % signature for signature in _SIGNATURES.values()), re.DOTALL)

SUFFIXES = tuple(_SIGNATURES)
SIGNATURE_BYTES = 12


def detect_image_suffix(head: bytes) -> str | None:
    """Return the file suffix of the image that starts with `head`, or None if it is not an image."""
    match = _PATTERN.match(head)
    return SUFFIXES[match.lastindex - 1] if match and match.lastindex else None
