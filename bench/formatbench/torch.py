"""For PyTorch: `Loader` with tensors in its batches, and datasets for `DataLoader`."""

import os

from formatbench.loading import loader

try:
    import torch
except ModuleNotFoundError as error:
    error.add_note("formatbench.torch needs PyTorch: pip install torch. formatbench.Loader does without it.")
    raise

from formatbench.loading.map_datasets import Dataset, DetectionDataset
from formatbench.loading.tensor_delivery import RaggedTensor, create_tensor_delivery

__all__ = ["Dataset", "DetectionDataset", "Loader", "RaggedTensor"]


class Loader(loader.Loader):
    """`formatbench.Loader` with tensors on `device`. `seed` defaults to that of `torch.manual_seed`."""

    _create_delivery = staticmethod(create_tensor_delivery)

    @staticmethod
    def _get_default_seeds() -> tuple[int, int]:
        # Without `manual_seed`, the initial seed is 64 random bits. Ranks are often seeded differently, but
        # must agree on the order, so they use only the seed of Lightning's `seed_everything`.
        seed = torch.initial_seed()
        return seed if seed < 1 << 32 else 0, int(os.environ.get("PL_GLOBAL_SEED", 0))
