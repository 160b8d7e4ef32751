"""A Pillow image that is decoded on first use, so that a transform's crop needs only its own rows."""

from collections.abc import Callable
from typing import Any

from PIL import Image

from formatbench.core.columns import Array

_RAW_MODES = {1: "L", 3: "RGB", 4: "RGBX"}


class LazyImage(Image.Image):
    """An RGB image. `decode` returns contiguous gray, RGB or RGBX pixels that are valid in the given rows."""

    def __init__(self, width: int, height: int, decode: Callable[[slice], Array]) -> None:
        super().__init__()
        self._mode, self._size, self._decode = "RGB", (width, height), decode
        self.decode_count = 0

    def load(self) -> Any:
        if self._im is None:
            self.im = self._decode_window(0, 0, *self.size).im
        return super().load()

    def crop(self, box: tuple[float, float, float, float] | None = None) -> Image.Image:
        match box:
            case int(left), int(top), int(right), int(bottom) if self._im is None:
                if 0 <= left < right <= self.width and 0 <= top < bottom <= self.height:
                    return self._decode_window(left, top, right, bottom)
        return super().crop(box)

    def _decode_window(self, left: int, top: int, right: int, bottom: int) -> Image.Image:
        self.decode_count += 1
        pixels = self._decode(slice(top, bottom))
        channels, size = pixels.shape[2], (right - left, bottom - top)
        data = pixels[top:].reshape(-1)[left * channels :].data
        mode, stride = "L" if channels == 1 else "RGB", self.width * channels
        image = Image.frombytes(mode, size, data, "raw", _RAW_MODES[channels], stride)
        return image.convert("RGB") if channels == 1 else image
