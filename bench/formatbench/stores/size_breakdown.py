"""Attribute every byte of a store to a category."""

from collections.abc import Callable
from contextlib import nullcontext

from formatbench.errors import VerificationError
from formatbench.formats.size_breakdown import OPTIONAL_PARTS, PARTS, Inventory, Ledger
from formatbench.storage.remote.staging import stage_download
from formatbench.stores.store import Store


def compute_size_breakdown(store: Store, progress: Callable[[], None] = lambda: None) -> Ledger:
    """Return the format's breakdown of `store`.

    Remaining bytes, such as the manifest, count as `container`.
    """
    with (stage_download if store.requires_download else nullcontext)(store.location) as location:
        progress()
        inventory = Inventory(location, store.schema, location.sizes(), progress)
        breakdown = store.format.itemise(inventory)
    for part, size in [*breakdown.parts.items(), *(breakdown.before_compression or {}).items()]:
        if part not in (*PARTS, *OPTIONAL_PARTS) or not isinstance(size, int) or size < 0:
            raise VerificationError(
                f"its size breakdown has {size!r} for '{part}'; expected an integer >= 0 for one of: "
                + ", ".join((*PARTS, *OPTIONAL_PARTS))
            )
    size_bytes = sum(inventory.sizes.values())
    if breakdown.size_bytes > size_bytes:
        raise VerificationError(
            f"its size breakdown totals {breakdown.size_bytes:,} bytes, but its files have {size_bytes:,}"
        )
    return breakdown + Ledger({"container": size_bytes - breakdown.size_bytes})
