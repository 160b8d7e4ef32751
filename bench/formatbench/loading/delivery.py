"""The last steps of a batch: normalization, and conversion to what the training loop receives."""

from dataclasses import dataclass
from typing import Any, Self

from formatbench.errors import InputError
from formatbench.loading.inputs import BatchPreprocessor, TransformedBatch


@dataclass(frozen=True)
class BatchDelivery:
    """Delivers NumPy arrays. Subclasses deliver tensors, and copy them to a device."""

    tuple_keys: tuple[str, ...] | None
    """The keys whose values are delivered as a tuple. None delivers the dict."""

    def bind_device(self) -> Self:
        """Return the delivery for new workers. It is called in the loop's thread, which has a current GPU."""
        return self

    def prepare_batch(self, preprocessor: BatchPreprocessor, batch: TransformedBatch) -> Any:
        """Do the part of the work that runs in a worker thread."""
        return self.select_keys(preprocessor.normalize_batch(batch))

    def start_transfer(self, prepared: Any) -> None:
        """Start to copy the batch that follows the one being delivered. This call may be omitted."""

    def finish_batch(self, prepared: Any) -> Any:
        """Return the batch for the loop, in the loop's thread."""
        return prepared if self.tuple_keys is None else tuple(prepared[key] for key in self.tuple_keys)

    def select_keys(self, batch: dict[str, Any]) -> dict[str, Any]:
        for key in self.tuple_keys or ():
            if key not in batch:
                raise InputError(f"as_tuple names {key!r}, but a batch has only: {', '.join(batch)}.")
        return {key: batch[key] for key in self.tuple_keys} if self.tuple_keys else batch
