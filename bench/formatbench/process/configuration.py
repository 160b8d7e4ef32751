"""Process-wide settings. They belong to formatbench's own processes, and no library call applies them."""

import atexit
import gc
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

# glibc raises its mmap and trim thresholds to the largest block freed so far, if that is below 32 MiB.
_MALLOC_THRESHOLD_BYTES = 31 << 20

_is_configured = False


def configure_process() -> None:
    """Apply the allocator, warning and logging settings of the command and of `Loader`'s worker processes.

    Measuring processes do not call this: their settings are fairness rules, which the runner chooses.
    """
    global _is_configured
    _is_configured = True
    retain_freed_memory()
    warnings.filterwarnings("ignore", module=r"PIL\.")
    warnings.filterwarnings("ignore", "Glyph .* missing from|constrained_layout not applied")
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")


def retain_freed_memory() -> None:
    """Stop malloc from unmapping each image's buffers, whose page faults take a third of a resize's time."""
    bytes(_MALLOC_THRESHOLD_BYTES)


def is_configured() -> bool:
    """Return whether `configure_process` was called, which is never so in a user's program."""
    return _is_configured


@contextmanager
def pause_garbage_collector(skip_final_collection: bool = False) -> Iterator[None]:
    """Disable garbage collection in a block that allocates many long-lived objects.

    This has no effect unless `configure_process` was called. If `skip_final_collection` is true, the
    collection at interpreter exit is skipped too.
    """
    if not (is_configured() and gc.isenabled()):
        yield
        return
    gc.disable()
    if skip_final_collection:
        atexit.register(gc.freeze)
    try:
        yield
    finally:
        if not gc.get_freeze_count():
            # Move the new objects to the oldest generation without traversing them.
            gc.freeze()
            gc.unfreeze()
        gc.enable()
