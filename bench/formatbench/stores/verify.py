"""Compare every field of every sample of a store with its source, using the reader that is timed."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from formatbench.core.batch import Batch
from formatbench.core.columns import Array, Column, Indices, Nested, Ragged, get_column_arrays, slice_column
from formatbench.core.schema import Field
from formatbench.errors import VerificationError
from formatbench.formats.base import Reader
from formatbench.stores.buffer_ownership import is_file_mapped
from formatbench.stores.store import Store

_COLUMN_TYPES = {"fixed": np.ndarray, "ragged": Ragged, "nested": Nested}
# A relative tolerance that allows float16 rounding, but is too small to hide a wrong value.
_MAX_TOLERANCE = 1e-3


@dataclass(frozen=True)
class BorrowedFields:
    """The fields that a reader returns in memory-mapped or reused buffers, which must be copied."""

    scan: tuple[str, ...]
    take: tuple[str, ...]


def verify_store(
    store: Store,
    source: Store,
    batch_size: int,
    progress: Callable[[], None] = lambda: None,
    *,
    view: Callable[[Batch], Batch] = lambda batch: batch,
    window_samples: int | None = None,
) -> BorrowedFields:
    """Read `store` sequentially and, with random access, shuffled with repeats. Raises `VerificationError`.

    `view(batch)` must equal the same samples of `source`. With `window_samples`, the shuffled read covers
    that many adjacent samples at a time, which keeps it fast on a store that is larger than memory.
    """
    sample_count = source.schema.samples
    for field in store.schema.fields:
        if store.format.tolerance(field) > (_MAX_TOLERANCE if field.dtype.startswith("float") else 0):
            raise VerificationError(
                f"it asks for a tolerance on '{field.name}', but only floats may be rounded, "
                f"and by at most {_MAX_TOLERANCE:g} of their value"
            )
    with source.open() as reference:
        checker = BatchVerifier(store, reference, progress, view)
        with store.open() as reader:
            batches = reader.scan(reader.parts, batch_size)
            scan_fields = checker.verify_batches(batches, np.arange(sample_count), "in order")
        if not store.format.abilities.random_access:
            return BorrowedFields(scan_fields, ())
        generator = np.random.default_rng(0)
        order = generator.permutation(sample_count)
        if window_samples:
            last_window = sample_count // window_samples
            window_ranks = generator.permutation(last_window + 1).astype(np.min_scalar_type(last_window))
            order = order[window_ranks[order // window_samples].argsort(kind="stable")]
        order = np.concatenate([order[:1], order[:1], order])
        with store.open() as reader:
            batches = map(reader.take, np.split(order, range(batch_size, len(order), batch_size)))
            return BorrowedFields(scan_fields, checker.verify_batches(batches, order, "by index"))


def check_ids(actual_ids: Indices, expected_ids: Indices, read_mode: str) -> None:
    """Raise `VerificationError` unless `actual_ids` equals `expected_ids`. `read_mode` is for the message."""
    if np.array_equal(actual_ids, expected_ids):
        return
    common_count = min(len(actual_ids), len(expected_ids))
    mismatches = np.flatnonzero(actual_ids[:common_count] != expected_ids[:common_count])
    if not len(mismatches):
        raise VerificationError(
            f"read {read_mode}, it returned {len(actual_ids):,} samples; expected {len(expected_ids):,}"
        )
    index = mismatches[0]
    duplicate_note = "duplicate " if actual_ids[index] in actual_ids[:index] else ""
    raise VerificationError(
        f"read {read_mode}, it returned {duplicate_note}sample {actual_ids[index]} at index {index}; "
        f"expected sample {expected_ids[index]}"
    )


class BatchVerifier:
    """Compares the batches that are read from `store` with the same samples from `reference`."""

    def __init__(
        self,
        store: Store,
        reference: Reader,
        progress: Callable[[], None],
        view: Callable[[Batch], Batch] = lambda batch: batch,
    ) -> None:
        self._store = store
        self._view = view
        self._reference = reference
        self._progress = progress

    def verify_batches(self, batches: Iterable[Batch], order: Indices, read_mode: str) -> tuple[str, ...]:
        """Compare `batches` with the samples whose ids are `order`, and return the borrowed fields."""
        fields, borrowed = self._store.schema.fields, set[str]()
        ids, read_count = [order[:0]], 0
        previous: tuple[Batch, Batch] | None = None
        for batch in batches:
            self._check_types(batch)
            if not len(batch):
                continue
            ids.append(batch["id"].copy())
            expected_ids = order[read_count : read_count + len(batch)]
            read_count += len(batch)
            if not np.array_equal(ids[-1], expected_ids):
                check_ids(np.concatenate(ids), order[:read_count], read_mode)
            expected, actual = self._reference.take(expected_ids), self._view(batch)
            for field in fields:
                if not self._is_equal(field, actual[field.name], expected[field.name]):
                    mismatch = self._describe_mismatch(field, batch, actual, expected)
                    raise VerificationError(f"read {read_mode}, {mismatch}")
                name = field.name
                if name not in borrowed and (
                    is_file_mapped(batch[name])
                    or (previous and not self._is_equal(field, previous[0][name], previous[1][name]))
                ):
                    borrowed.add(field.name)
            previous = Batch(dict(actual.columns)), expected
            self._progress()
        check_ids(np.concatenate(ids), order, read_mode)
        return tuple(sorted(borrowed))

    def _check_types(self, batch: object) -> None:
        if not isinstance(batch, Batch):
            raise VerificationError(f"the reader returned a {type(batch).__name__}, not a Batch")
        for field in self._store.schema.fields:
            if field.name not in batch.columns:
                raise VerificationError(f"the field '{field.name}' is missing")
            column = batch[field.name]
            arrays = get_column_arrays(column)
            is_numpy = all(isinstance(array, np.ndarray) for array in arrays)
            if not is_numpy or not isinstance(column, _COLUMN_TYPES[field.kind]):
                raise VerificationError(
                    f"'{field.name}' is a {type(column).__name__}, not a {field.kind} column "
                    "of NumPy arrays: a lazy object would defer the read"
                )
            if arrays[0].dtype != field.dtype or arrays[0].shape[1:] != field.shape:
                raise VerificationError(
                    f"'{field.name}' came back as {arrays[0].dtype}{list(arrays[0].shape[1:])}, "
                    f"not {field.dtype}{list(field.shape)}"
                )

    def _is_equal(self, field: Field, actual: Column, expected: Column) -> bool:
        values, *offsets = get_column_arrays(actual)
        expected_values, *expected_offsets = get_column_arrays(expected)
        has_equal_shape = values.shape == expected_values.shape
        if not has_equal_shape or not all(map(np.array_equal, offsets, expected_offsets, strict=True)):
            return False
        if tolerance := self._store.format.tolerance(field):
            return bool(np.allclose(values, expected_values, rtol=tolerance, atol=0, equal_nan=True))
        return bool(np.array_equal(_view_as_bits(values), _view_as_bits(expected_values)))

    def _describe_mismatch(self, field: Field, batch: Batch, viewed: Batch, expected: Batch) -> str:
        actual_column, expected_column = viewed[field.name], expected[field.name]
        for row in range(min(len(actual_column), len(expected_column))):
            rows = (slice_column(column, row, row + 1) for column in (actual_column, expected_column))
            if not self._is_equal(field, *rows):
                name_source = expected if isinstance(expected["name"], Ragged) else batch
                name = name_source["name"][row].tobytes().decode(errors="replace")
                is_encoded = field.name == "image" and self._store.schema.form == "encoded"
                hint = "; encoded images must never be re-encoded" if is_encoded else ""
                return f"'{field.name}' of sample {batch['id'][row]} ({name}) differs from the source{hint}"
        return f"'{field.name}' has the wrong number of rows, or offsets that do not start at 0"


def _view_as_bits(array: Array) -> Array:
    """View a float `array` as integers, so that NaN equals NaN and -0.0 does not equal 0.0."""
    return array.view(f"u{array.itemsize}") if array.dtype.kind == "f" else array
