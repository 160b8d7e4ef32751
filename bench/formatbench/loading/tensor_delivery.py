"""Deliver batches as PyTorch tensors, on the CPU or on a device. Only `formatbench.torch` imports this."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, Self

import numpy as np
import torch

from formatbench.core.columns import Array, Indices, Ragged
from formatbench.core.schema import TensorSettings
from formatbench.errors import InputError
from formatbench.loading.delivery import BatchDelivery
from formatbench.loading.inputs import BatchPreprocessor, TransformedBatch


class RaggedTensor(Sequence[Any]):
    """One tensor per sample, such as its boxes. `values` is their concatenation, split at `offsets`."""

    __slots__ = ("offsets", "values")

    def __init__(self, values: torch.Tensor, offsets: Indices) -> None:
        self.values = values
        self.offsets = offsets

    @property
    def lengths(self) -> torch.Tensor:
        return torch.from_numpy(np.diff(self.offsets)).to(self.values.device)

    def to(self, *arguments: Any, **keywords: Any) -> RaggedTensor:
        """Like `Tensor.to`, with one transfer for the whole batch."""
        return RaggedTensor(self.values.to(*arguments, **keywords), self.offsets)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, row: int | slice) -> Any:
        if isinstance(row, slice):
            return list(self)[row]
        row = range(len(self))[row]
        return self.values[self.offsets[row] : self.offsets[row + 1]]

    def __iter__(self) -> Iterator[torch.Tensor]:
        yield from self.values.split(np.diff(self.offsets).tolist())

    def __repr__(self) -> str:
        return f"RaggedTensor({len(self)} rows, values {self.values.dtype}{list(self.values.shape)})"


def create_tensor_delivery(tuple_keys: tuple[str, ...] | None, device: Any) -> BatchDelivery:
    try:
        device = torch.device("cpu" if device is None else device)
    except (RuntimeError, TypeError) as error:
        raise InputError(f"device must be a device such as 'cuda' or 'cuda:1', not {device!r}.") from error
    if device.type == "cuda" and (device.index or 0) >= (gpu_count := torch.cuda.device_count()):
        raise InputError(f"device is '{device}', but PyTorch finds {gpu_count} GPUs. Pass device='cpu'.")
    return TensorDelivery(tuple_keys) if device.type == "cpu" else DeviceDelivery(tuple_keys, device)


class TensorDelivery(BatchDelivery):
    """Wraps each array as a tensor, without a copy."""

    def prepare_batch(self, preprocessor: BatchPreprocessor, batch: TransformedBatch) -> Any:
        return _map_values(super().prepare_batch(preprocessor, batch), _wrap_array)


@dataclass
class _Transfer:
    values: dict[str, Any]
    """The batch: in host memory, and on the device once `is_started`."""
    has_pixels: bool
    """Whether `image` is still N × H × W × C of uint8."""
    normalization: TensorSettings | None
    frame_counts: Array | None
    is_started: bool = False
    copied_event: Any = None


@dataclass(frozen=True)
class DeviceDelivery(BatchDelivery):
    """Copies uint8 pixels to `device`, and normalizes them there.

    For CUDA, workers fill pinned memory, and a separate stream copies it. PyTorch's allocator of pinned
    memory does not reuse a buffer until its copy has completed.
    """

    device: torch.device
    stream: Any = None

    def bind_device(self) -> Self:
        if self.device.type != "cuda":
            return self
        stream = torch.cuda.Stream(self.device)
        return replace(self, device=stream.device, stream=stream)

    def prepare_batch(self, preprocessor: BatchPreprocessor, batch: TransformedBatch) -> _Transfer:
        if has_pixels := batch.images.dtype == np.uint8:
            values = {"image": batch.images.transpose(0, 2, 3, 1), **batch.values}
        else:
            values = preprocessor.normalize_batch(batch)
        # Pinning initializes the thread's current GPU, which is GPU 0 in a new thread.
        with torch.cuda.device(self.device) if self.stream else nullcontext():
            values = _map_values(self.select_keys(values), _pin_array if self.stream else _wrap_array)
        normalization = preprocessor.tensor if preprocessor.dtype == "float32" else None
        return _Transfer(values, has_pixels and "image" in values, normalization, batch.frame_counts)

    def start_transfer(self, prepared: _Transfer) -> None:
        if prepared.is_started:
            return
        is_async, prepared.is_started = bool(self.stream), True
        with torch.cuda.stream(self.stream) if is_async else nullcontext():
            prepared.values = _map_values(
                prepared.values, lambda tensor: tensor.to(self.device, non_blocking=is_async)
            )
        prepared.copied_event = self.stream.record_event() if is_async else None

    def finish_batch(self, prepared: _Transfer) -> Any:
        self.start_transfer(prepared)
        values = prepared.values
        if self.stream:
            loop_stream = torch.cuda.current_stream(self.device)
            loop_stream.wait_event(prepared.copied_event)
            # Otherwise a later copy could overwrite a freed tensor that a queued step has yet to read.
            _map_values(values, lambda tensor: tensor.record_stream(loop_stream))
        if prepared.has_pixels:
            images = _normalize_pixels(values["image"], prepared.normalization)
            counts = prepared.frame_counts
            values["image"] = images if counts is None else list(images.split(counts.tolist()))
        return super().finish_batch(values)


def _normalize_pixels(pixels: torch.Tensor, settings: TensorSettings | None) -> torch.Tensor:
    """Return N × C × H × W. Multiplying and subtracting separately gives the CPU's exact values."""
    planes = pixels.permute(0, 3, 1, 2)
    if settings is None:
        return planes.contiguous()
    scale, shift = _get_coefficients(settings, pixels.device)
    images = torch.empty(planes.shape, dtype=torch.float32, device=pixels.device)
    return torch.mul(planes, scale, out=images).sub_(shift)


@lru_cache(maxsize=16)
def _get_coefficients(settings: TensorSettings, device: torch.device) -> list[torch.Tensor]:
    return [
        torch.tensor(values, device=device).view(-1, 1, 1) for values in settings.compute_scale_and_shift()
    ]


def _map_values(value: Any, convert: Callable[[Any], Any]) -> Any:
    """Return `value` with `convert` applied to each numeric array or tensor in it."""
    if isinstance(value, dict):
        return {
            key: item if key == "name" and isinstance(item, list) else _map_values(item, convert)
            for key, item in value.items()
        }
    if isinstance(value, Ragged | RaggedTensor):
        return RaggedTensor(_map_values(value.values, convert), value.offsets)
    if isinstance(value, list):
        return [_map_values(item, convert) for item in value]
    is_numeric = isinstance(value, np.ndarray) and value.dtype.kind in "biufc"
    return convert(value) if is_numeric or isinstance(value, torch.Tensor) else value


def _wrap_array(array: Any) -> torch.Tensor:
    if isinstance(array, torch.Tensor):
        return array
    # A transform may return a view that has negative strides or is read-only, which a tensor cannot wrap.
    return torch.from_numpy(array if array.flags.carray else array.copy())


def _pin_array(array: Any) -> torch.Tensor:
    if isinstance(array, torch.Tensor):
        return array.pin_memory()
    # `Tensor.pin_memory` would start a team of OpenMP threads in each worker.
    pinned = torch.empty(array.shape, dtype=getattr(torch, array.dtype.name), pin_memory=True)
    pinned.numpy()[...] = array
    return pinned
