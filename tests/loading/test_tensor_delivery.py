"""`device=` without a GPU: a simulated CUDA stream, whose copies stay pending until they are waited for."""

from contextlib import contextmanager, nullcontext
from dataclasses import replace

import numpy as np
import pytest

from formatbench import InputError
from loader_stores import create_store, make_numbered_samples

pytestmark = pytest.mark.needs("torch")


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return create_store(tmp_path_factory.mktemp("stores") / "raw", make_numbered_samples(12))


class SimulatedCuda:
    """Device memory is zero until the loop's stream waits for the event that follows its copy."""

    device = "cpu"

    def __init__(self):
        self.pending_copies, self.copied_dtypes, self.recorded_count = [], [], 0
        self.is_copy_stream_current = False

    @contextmanager
    def use_stream(self, stream):
        self.is_copy_stream_current = True
        yield
        self.is_copy_stream_current = False

    def copy_tensor(self, source, non_blocking):
        assert (self.is_copy_stream_current, non_blocking, source.is_pinned_copy) == (True, True, True)
        self.copied_dtypes += [source.dtype] * (source.ndim == 4)
        self.pending_copies.append((source.new_zeros(source.shape), source))
        return self.pending_copies[-1][0]

    def record_event(self):
        event, self.pending_copies = self.pending_copies, []
        return event

    def wait_event(self, event):
        for destination, source in event:
            destination.copy_(source)
        self.recorded_count -= len(event)

    def record_stream(self, stream):
        self.recorded_count += stream is self


@pytest.fixture
def cuda(monkeypatch):
    import torch

    simulated, allocate = SimulatedCuda(), torch.empty

    def allocate_tensor(*arguments, pin_memory=False, **keywords):
        tensor = allocate(*arguments, **keywords)
        tensor.is_pinned_copy = pin_memory
        return tensor

    monkeypatch.setattr(torch, "empty", allocate_tensor)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    monkeypatch.setattr(torch.cuda, "Stream", lambda device: simulated)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: simulated)
    monkeypatch.setattr(torch.cuda, "stream", simulated.use_stream)
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda _, stream: simulated.record_stream(stream))
    monkeypatch.setattr(
        torch.Tensor, "to", lambda tensor, device, non_blocking: simulated.copy_tensor(tensor, non_blocking)
    )
    return simulated


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("keywords", [{"dtype": "uint8"}, {"mean": (0.4, 0.5, 0.6), "std": 0.2}])
def test_pixels_are_copied_as_uint8_and_give_the_cpus_values(store, cuda, workers, keywords):
    import torch

    from formatbench.torch import Loader

    actual = list(Loader(store, 5, device="cuda", workers=workers, **keywords))
    for batch, expected in zip(actual, Loader(store, 5, **keywords), strict=True):
        assert (batch.pop("name"), batch["image"].is_contiguous()) == (expected.pop("name"), True)
        torch.testing.assert_close(
            *({key: list(value) for key, value in values.items()} for values in (batch, expected)),
            rtol=0,
            atol=0,
        )
    assert (set(cuda.copied_dtypes), cuda.recorded_count) == ({torch.uint8}, 0)


def test_clips_are_split_on_the_device(tmp_path, cuda):
    import torch

    from formatbench.torch import Loader

    samples = [
        replace(sample, image=[sample.image] * (1 + n)) for n, sample in enumerate(make_numbered_samples(3))
    ]
    clips = create_store(tmp_path / "clips", samples)
    ((actual,),), ((expected,),) = (
        Loader(clips, as_tuple=["image"], device=name) for name in ("cuda", "cpu")
    )
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert [len(clip) for clip in actual] == [1, 2, 3]


def test_every_tensor_arrives_on_the_device(store):
    from formatbench.torch import Loader

    def add_rows(sample):
        return sample | {"rows": np.arange(sample["id"])}

    (batch,) = Loader(store, device="meta", transform=add_rows, workers=0)
    tensors = batch["image"], batch["label"], batch["size"], batch["boxes"].values, *batch["rows"]
    assert {tensor.device.type for tensor in tensors} == {"meta"}


@pytest.mark.parametrize(("device", "message"), [("gpu", "not 'gpu'"), ("cuda:99", "PyTorch finds")])
def test_an_unavailable_device_is_refused(store, device, message):
    from formatbench.torch import Loader

    with pytest.raises(InputError, match=message):
        Loader(store, device=device)
