"""The peers: other loading libraries, which read the user's unconverted files as the baseline does.

| Driver       | Is set up, as its documentation advises, with                                     |
|--------------|-----------------------------------------------------------------------------------|
| `torchcodec` | `decode_image` and torchvision's v2 functions on uint8, in `DataLoader`'s workers |
| `dali`       | a prefetching CPU pipeline that decodes only the window, with a thread per worker |
| `spdl`       | a pipeline with a thread per worker, in which FFmpeg's filters crop and scale     |

Each gets the windows and flips that `Loader` draws, rounded to pixels, and delivers the same float32 batches.
"""

import importlib
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import islice
from typing import Any, ClassVar

import numpy as np

from formatbench.benchmark.drivers.consumer import Batches
from formatbench.benchmark.drivers.dataloader import BaselineDriver
from formatbench.benchmark.drivers.pillow import PillowPipeline
from formatbench.core.columns import Array
from formatbench.core.schema import TensorSettings
from formatbench.errors import UnsupportedError
from formatbench.images.fit import PADDING_LEVEL
from formatbench.images.geometry import Placement
from formatbench.images.normalization import normalize


def _round_windows(placement: Placement) -> Array:
    """Return the left, top, width and height of each window, in whole pixels."""
    sides = np.maximum(np.rint(placement.window[:, 2:] - placement.window[:, :2]), 1)
    corners = np.minimum(np.rint(placement.window[:, :2]), placement.source[:, ::-1] - sides)
    return np.hstack([corners, sides]).astype(np.int32)


class _PeerDriver(BaselineDriver):
    """A peer that does not load, or cannot decode these files, is skipped and does not fail the run."""

    module_names: ClassVar[tuple[str, ...]]

    def __init__(self, *arguments: Any) -> None:
        try:
            self._modules: list[Any] = list(map(importlib.import_module, self.module_names))
        except (ImportError, OSError, RuntimeError) as error:
            raise _to_unsupported_error(error) from error
        super().__init__(*arguments)

    def iter_batches(self, epoch: int, cycle_count: int | None) -> Batches:
        try:
            yield from self._iter_peer_batches(epoch, cycle_count)
        except Exception as error:
            raise _to_unsupported_error(error) from error

    def _iter_peer_batches(self, epoch: int, cycle_count: int | None) -> Batches:
        return super().iter_batches(epoch, cycle_count)

    def _iter_inputs(
        self, epoch: int, cycle_count: int | None, pending_values: deque[dict[str, Any]]
    ) -> Iterator[tuple[list[Any], Placement]]:
        """Yield each batch's encoded images and placement, and append its annotations to `pending_values`."""
        batch_count = cycle_count and cycle_count * self._settings.workers
        for images, annotations in islice(self._iter_source_batches(epoch, 0, 1), batch_count):
            placement, values = self._pillow_pipeline.prepare_batch(annotations, epoch)
            pending_values.append(values)
            yield list(images), placement

    @property
    def _channel_count(self) -> int:
        return int(self._annotations["size"][0, 2])


def _to_unsupported_error(error: Exception) -> UnsupportedError:
    return UnsupportedError(f"the library raised {type(error).__name__}: {' '.join(str(error).split()):.300}")


class _TorchcodecPipeline(PillowPipeline):
    def _iter_fitted_images(self, images: Iterable[bytes | Array], placement: Placement) -> Iterator[Array]:
        decoders, v2 = map(importlib.import_module, TorchcodecDriver.module_names)
        functions, interpolation = v2.functional, v2.InterpolationMode(self._geometry.interpolation)
        rows = _round_windows(placement), placement.target, placement.size, placement.flip
        for data, window, target, size, flip in zip(images, *(row.tolist() for row in rows), strict=True):
            (x, y, width, height), (left, top, right, bottom) = window, target
            image = decoders.decode_image(data, mode="RGB" if self._mode == "RGB" else "GRAY")
            image = functions.resized_crop(
                image, y, x, height, width, [bottom - top, right - left], interpolation
            )
            if any(padding := [left, top, size[1] - right, size[0] - bottom]):
                image = functions.pad(image, padding, PADDING_LEVEL)
            yield (functions.horizontal_flip(image) if flip else image).numpy()


class TorchcodecDriver(_PeerDriver):
    module_names = "torchcodec.decoders", "torchvision.transforms.v2"
    pipeline_class = _TorchcodecPipeline


class DaliDriver(_PeerDriver):
    module_names = ("nvidia.dali",)

    def _iter_peer_batches(self, epoch: int, cycle_count: int | None) -> Batches:
        pending_values = deque[dict[str, Any]]()
        self._inputs = self._iter_inputs(epoch, cycle_count, pending_values)
        self._pipeline.reset()
        try:
            with suppress(StopIteration):
                while True:
                    (images,) = self._pipeline.run()
                    yield {"image": np.asarray(images.as_tensor()), **pending_values.popleft()}
        except GeneratorExit:
            # A pass that is cut short ends on its last batch. DALI resets only after raising StopIteration.
            with suppress(StopIteration):
                self._pipeline.run()
            raise

    def _get_next_inputs(self) -> Sequence[Any]:
        images, placement = next(self._inputs)
        windows, sides = _round_windows(placement), placement.target[:, 2:] - placement.target[:, :2]
        encoded = [np.frombuffer(data, np.uint8) for data in images]
        sizes, flips = sides[:, ::-1].astype(np.float32), placement.flip.astype(np.int32)
        return encoded, windows[:, :2].copy(), windows[:, 2:].copy(), sizes, flips

    @cached_property
    def _pipeline(self) -> Any:
        (dali,), settings = self._modules, self._loader_settings
        fn, types = dali.fn, dali.types
        filters = {
            "bilinear": types.INTERP_LINEAR,
            "bicubic": types.INTERP_CUBIC,
            "lanczos": types.INTERP_LANCZOS3,
        }
        pipeline = dali.Pipeline(self._settings.batch_size, self._settings.workers, device_id=None)
        with pipeline:
            encoded, corners, sides, sizes, flips = fn.external_source(lambda: self._get_next_inputs(), 5)
            images = fn.decoders.image_slice(
                encoded,
                start=corners,
                shape=sides,
                output_type=types.RGB if self._channel_count == 3 else types.GRAY,
                adjust_orientation=self._store.schema.apply_exif,
            )
            images = fn.resize(
                images, size=sizes, interp_type=filters[settings.interpolation], antialias=True
            )
            padding = {
                "out_of_bounds_policy": "pad",
                "fill_values": PADDING_LEVEL / 255,
                "rounding": "truncate",
            }
            size = self._pillow_pipeline.size
            pipeline.set_outputs(
                fn.crop_mirror_normalize(images, crop=size, mirror=flips, std=255.0, **padding)
            )
        pipeline.build()
        return pipeline


class SpdlDriver(_PeerDriver):
    module_names = "spdl.io", "spdl.pipeline"

    def _iter_peer_batches(self, epoch: int, cycle_count: int | None) -> Batches:
        (io, pipelines), settings = self._modules, self._settings
        pending_values, channel_count = deque[dict[str, Any]](), self._channel_count
        tensor = TensorSettings(*self._pillow_pipeline.size, (0,) * channel_count, (255,) * channel_count)
        items = (
            item
            for images, placement in self._iter_inputs(epoch, cycle_count, pending_values)
            for item in zip(images, self._iter_filters(placement), strict=True)
        )

        def decode_item(item: tuple[bytes, str]) -> Any:
            return io.decode_packets(io.demux_image(item[0]), filter_desc=item[1])

        def collate_frames(frames: list[Any]) -> Array:
            return normalize(io.to_numpy(io.convert_frames(frames)), tensor, channels_first=True)

        builder = pipelines.PipelineBuilder().add_source(items)
        builder = builder.pipe(decode_item, concurrency=settings.workers, output_order="input")
        builder = builder.aggregate(settings.batch_size).pipe(collate_frames).add_sink(2)
        pipeline = builder.build(num_threads=settings.workers, max_failures=0)
        with pipeline.auto_stop():
            for images in pipeline:
                yield {"image": images, **pending_values.popleft()}

    def _iter_filters(self, placement: Placement) -> Iterator[str]:
        """Yield each image's FFmpeg filter graph."""
        rows = _round_windows(placement), placement.target, placement.size, placement.flip
        pixel_format = "rgb24" if self._channel_count == 3 else "gray8"
        for window, target, (height, width), flip in zip(*(row.tolist() for row in rows), strict=True):
            left, top, right, bottom = target
            is_padded = (bottom - top, right - left) != (height, width)
            filters = [
                "crop={2}:{3}:{0}:{1}".format(*window),
                f"scale={right - left}:{bottom - top}:flags={self._loader_settings.interpolation}",
                f"format=pix_fmts={pixel_format}",
                f"pad={width}:{height}:{left}:{top}:0x{f'{PADDING_LEVEL:x}' * 3}" if is_padded else "",
                "hflip" if flip else "",
            ]
            yield ",".join(filter(None, filters))
