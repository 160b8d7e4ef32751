"""JPEG decoding with simplejpeg: of a whole image or a range of its rows, with detection of corrupt data.

A baseline JPEG is coded top to bottom, in rows of minimum coded units (MCUs). Lowering the height in its
frame header therefore skips the rows below a range. Restart markers reset the coder, so with them the rows
above it can be cut too.
"""

import io
import math
from contextlib import suppress

import numpy as np
import simplejpeg

from formatbench.core.columns import Array
from formatbench.errors import DamagedError

START_OF_SCAN = b"\xff\xda"
_END_OF_IMAGE = b"\xff\xd9"
_SEQUENTIAL_FRAME_CODES = (0xC0, 0xC1)
_RESTART_INTERVAL_CODE = 0xDD
_FIRST_RESTART_CODE = 0xD0
# Chroma upsampling reads the neighboring chroma row, which covers two rows of pixels.
_UPSAMPLING_MARGIN_ROWS = 2
_MODE_BY_CHANNEL_COUNT = {1: "GRAY", 3: "RGB", 4: "RGBX"}
# libjpeg's warnings when it substitutes gray blocks or zero coefficients for data that it cannot read.
_CORRUPTION_WARNINGS = ("end of data segment", "bad huffman code", "bad arithmetic code", "instead of rst")
_TRAILING_BYTES_WARNING = "extraneous bytes before marker 0xd9"
# Arbitrary scan data without a marker.
_SCAN_PADDING = bytes(range(1, 255))


def decode_pixels(data: bytes | Array, out: Array) -> None:
    """Decode the JPEG `data` into `out`, which has its size, or 1/2, 1/4 or 1/8 of that.

    Raises `ValueError` on any warning but one about bytes after the last row.
    """
    height, width, channels = out.shape
    try:
        # With both fast modes off, simplejpeg's pixels are identical to Pillow's.
        simplejpeg.decode_jpeg(
            data, _MODE_BY_CHANNEL_COUNT[channels], False, False, height, width, buffer=out
        )
    except ValueError as error:
        if _TRAILING_BYTES_WARNING not in str(error):
            raise


def decode_rows(data: Array, height: int, out: Array, rows: slice, scale_divisor: int) -> None:
    """Decode at least `rows` of `out`, which is 1 / `scale_divisor` of the JPEG `data` of `height` rows."""
    start = max(0, rows.start - _UPSAMPLING_MARGIN_ROWS) * scale_divisor
    stop = min(height, (rows.stop + _UPSAMPLING_MARGIN_ROWS) * scale_divisor)
    if stop - start < height:
        data, start, stop = _cut_rows(data, start, stop) or (data, 0, height)
    decode_pixels(data, out[start // scale_divisor : -(-stop // scale_divisor)])


def add_restart_markers(data: Array) -> Array:
    """Losslessly rewrite a JPEG as baseline, with a marker after each MCU row. Other `data` is unchanged."""
    from imagecodecs import JpegError, jpeg_transcode

    with suppress(ValueError, JpegError):
        if simplejpeg.decode_jpeg_header(data)[2] in ("Gray", "YCbCr"):
            transcoded = jpeg_transcode(
                data.tobytes(), restart=1, optimize=True, progressive=False, copy="all"
            )
            return np.frombuffer(transcoded, np.uint8)
    return data


def _cut_rows(data: Array, start: int, stop: int) -> tuple[Array, int, int] | None:
    """Return a JPEG that covers the rows `start` to `stop`, and its range. None if it has several scans."""
    view, offset, frame, interval = data.data, 2, 0, 0
    while view[offset] == 0xFF and (code := view[offset + 1]) != START_OF_SCAN[1]:
        if code in _SEQUENTIAL_FRAME_CODES:
            frame = offset
        elif code == _RESTART_INTERVAL_CODE:
            interval = int.from_bytes(view[offset + 4 : offset + 6])
        offset += 2 + int.from_bytes(view[offset + 2 : offset + 4])
    component_count = view[frame + 9]
    if not frame or view[offset] != 0xFF or view[offset + 4] != component_count:
        return None
    scan_start, first_row = offset + 2 + int.from_bytes(view[offset + 2 : offset + 4]), 0
    scan = data[scan_start:]
    if interval:
        # A scan of one component has MCUs of one block, whatever its sampling factors.
        factors = view[frame + 11 : frame + 10 + 3 * component_count : 3] if component_count > 1 else [0x11]
        mcu_width, mcu_height = 8 * max(f >> 4 for f in factors), 8 * max(f & 0xF for f in factors)
        mcus_per_row = -(-int.from_bytes(view[frame + 7 : frame + 9]) // mcu_width)
        # The first row must start a restart interval.
        row_step = math.lcm(interval, mcus_per_row) // mcus_per_row * mcu_height
        first_row = start - start % row_step
        first_mcu, stop_mcu = first_row // mcu_height * mcus_per_row, -(-stop // mcu_height) * mcus_per_row
        scan = _cut_intervals(scan, first_mcu // interval, -(-stop_mcu // interval))
    cut = np.concatenate([data[:scan_start], scan])
    cut.data[frame + 5 : frame + 7] = (stop - first_row).to_bytes(2)
    return cut, first_row, stop


def _cut_intervals(scan: Array, start: int, stop: int) -> Array:
    """Return the restart intervals `start` to `stop` of `scan`, with their markers renumbered from 0."""
    codes = np.flatnonzero(scan[:-1] == 0xFF) + 1
    codes = codes[scan[codes] & 0xF8 == _FIRST_RESTART_CODE]
    first_byte = codes[start - 1] + 1 if start else 0
    cut = scan[first_byte : codes[stop - 1] + 1 if stop <= len(codes) else None].copy()
    codes = codes[start:stop] - first_byte
    # Shifting the numbers, rather than assigning them, lets libjpeg detect a missing marker.
    cut[codes] = _FIRST_RESTART_CODE + (cut[codes] - start % 8) % 8
    if stop - start == len(codes):
        cut[-1] = _END_OF_IMAGE[1]
    return cut


def check_scan_data(data: bytes) -> None:
    """Raise `DamagedError` if the scan data of the JPEG `data` is corrupt or ends before the last block."""
    try:
        # The smallest scale still reads every coefficient, at a fraction of the cost.
        simplejpeg.decode_jpeg(data, "GRAY", min_height=1, min_width=1)
    except ValueError as error:
        warning = str(error).lower()
        is_corrupt = any(text in warning for text in _CORRUPTION_WARNINGS)
        if is_corrupt or (_TRAILING_BYTES_WARNING not in warning and _is_truncated(data)):
            raise DamagedError("the image's data is truncated or corrupt") from error


def _is_truncated(data: bytes) -> bool:
    """Return whether padding the last scan changes the pixels.

    libjpeg reports only its first warning, so a harmless one in the header would hide a truncation.
    """
    from PIL import Image

    end = data.rfind(_END_OF_IMAGE)
    if end < data.rfind(START_OF_SCAN):
        # Without an end marker, Pillow detects missing data itself.
        return False
    padded = data[:end] + _SCAN_PADDING + data[end:]
    return Image.open(io.BytesIO(data)).tobytes() != Image.open(io.BytesIO(padded)).tobytes()
