"""What `Loader` needs of torch's process group and of Accelerate. It imports neither."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from formatbench.errors import InputError

# How long rank 0 waits, before its last batch, for the other ranks to start the same loop.
_JOIN_TIMEOUT_SECONDS = 30
_POLL_SECONDS = 0.01


def get_default_rank() -> tuple[int, int]:
    """Return the rank and world size of torch's process group, or else those that torchrun has set."""
    if group := _get_process_group():
        return group.rank(), group.size()
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    return 0, 1


def _get_process_group() -> Any:
    distributed = sys.modules.get("torch.distributed")
    return distributed.group.WORLD if distributed and distributed.is_available() else None


def announce_loop(key: str) -> None:
    """On a rank other than 0, count a started loop over the samples that `key` names. It does not block."""
    if (group := _get_process_group()) and group.rank():
        # The key-value store ends with rank 0, which may have left its loop early and exited.
        with suppress(RuntimeError):
            group.get_group_store().add(f"formatbench/{key}", 1)


def require_all_ranks(key: str) -> None:
    """On rank 0, raise unless every other rank has announced this loop.

    No other rank waits, since it is usually rank 0 that is late, after it has written a checkpoint.
    """
    if not (group := _get_process_group()) or group.rank():
        return
    store, deadline = group.get_group_store(), time.monotonic() + _JOIN_TIMEOUT_SECONDS
    while store.add(f"formatbench/{key}", 0) < group.size() - 1:
        if time.monotonic() > deadline:
            raise InputError(
                f"This Loader gives rank 0 only 1/{group.size()} of the samples, and not every other rank "
                f"started its loop within {_JOIN_TIMEOUT_SECONDS} s. Pass world_size=1 to a Loader that one "
                "rank runs alone. If the other ranks are only late, pass rank= and world_size=."
            )
        time.sleep(_POLL_SECONDS)
    store.add(f"formatbench/{key}", 1 - group.size())


def is_accelerate_active(world_size: int) -> bool:
    """Return whether an `Accelerator` of `world_size` processes was created."""
    state = sys.modules.get("accelerate.state")
    return bool(state and state.is_initialized() and state.PartialState().num_processes == world_size)


@dataclass(eq=False)
class LoopState:
    """The attributes that Accelerate reads from the data loader whose loop is running."""

    remainder: int
    """The number of samples in the last step of all ranks, without padding. 0 if nothing is padded."""
    end_of_dataloader: bool = False

    @contextmanager
    def register_with_accelerate(self) -> Iterator[None]:
        """Make `gather_for_metrics` drop the padding, and `accumulate` step on the last batch."""
        gradient_state = sys.modules["accelerate.state"].GradientState()
        gradient_state._add_dataloader(self)
        try:
            yield
        finally:
            gradient_state._remove_dataloader(self)
