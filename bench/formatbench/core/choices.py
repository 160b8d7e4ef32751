"""The values of the options that take one of several words. `--help` imports this, so it imports no NumPy."""

from typing import Literal

type Fit = Literal["stretch", "letterbox", "center-crop", "random-crop", "random-resized-crop"]
type Interpolation = Literal["bilinear", "bicubic", "lanczos"]
type Access = Literal["sequential", "shuffled", "buffered"]
type Cache = Literal["cold", "warm", "unknown"]
type Deliver = Literal["stored", "pixels", "tensor"]
type Through = Literal["reader", "loader", "dataloader", "stock"]
type ThroughOrPeer = Literal["reader", "loader", "dataloader", "stock", "dali", "torchcodec", "spdl"]
type Preference = Literal["size", "speed", "write"]
type ModelOutput = Literal["scores", "embeddings"]

# The defaults of torchvision's `RandomResizedCrop`.
DEFAULT_SCALE = (0.08, 1.0)
DEFAULT_RATIO = (3 / 4, 4 / 3)
