"""Apply `--fields` and `--make-splits` to a dataset of any kind."""

import hashlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from formatbench.core.batch import Batch
from formatbench.core.columns import Nested, Ragged
from formatbench.core.extra_fields import STANDARD_FIELDS, to_column_name
from formatbench.core.schema import CORE_FIELDS
from formatbench.core.splits import ALL_SPLITS
from formatbench.errors import InputError
from formatbench.sources.dataset import Dataset
from formatbench.sources.options import SourceOptions

if TYPE_CHECKING:
    from formatbench.sources.baseline import Baseline


def open_with_selection(open_source: Callable[[SourceOptions], Dataset], options: SourceOptions) -> Dataset:
    """Call `open_source`, then apply `options.fields` and `options.make_splits`."""
    fractions = options.split_fractions
    if ALL_SPLITS in fractions:
        raise InputError(f"--make-splits names {ALL_SPLITS!r}, which selects every split. Use another name.")
    is_merged = options.split == ALL_SPLITS
    dataset = open_source(replace(options, split=None) if fractions or is_merged else options)
    split = options.split if fractions and not is_merged else None
    if fractions and dataset.info.splits and not is_merged:
        if split is None:
            raise InputError(
                f"{dataset.info.name} has splits of its own ({', '.join(dataset.info.splits)}), which "
                "--make-splits would mix. Add --split with the one to divide, or with all."
            )
        dataset, split = open_source(options), None
    if split and split not in fractions:
        raise InputError(f"--make-splits has no split {split!r}. Choose from: {', '.join(fractions)}.")
    return _SelectedDataset(dataset, options, split) if fractions or options.fields is not None else dataset


class _SelectedDataset(Dataset):
    def __init__(self, dataset: Dataset, options: SourceOptions, split: str | None) -> None:
        self._dataset, self._split = dataset, split
        self._seed, self._fractions = options.seed, options.split_fractions
        self._excluded_fields = _list_excluded_fields(dataset, options)
        # A source builds only declared fields, so excluding a faulty field avoids its errors.
        for key in self._excluded_fields:
            del dataset.info.extras[key]
        self.info = dataset.info
        if self._excluded_fields:
            self.info.notes.append(f"Left out by --fields: {', '.join(self._excluded_fields)}.")
        if self._fractions:
            self.info.extras["split"] = STANDARD_FIELDS["split"]
            self.info.notes.append(f"Its splits are made ({options.make_splits}, seed {options.seed}).")
        if split:
            self.info.samples = max(1, round(self.info.samples * self._fractions[split]))

    def iter_batches(self) -> Iterator[Batch]:
        sample_count = 0
        for batch, _ in self._apply_selection((batch, "") for batch in self._dataset.iter_batches()):
            yield batch.replace(id=np.arange(sample_count, sample_count := sample_count + len(batch)))

    def iter_unchecked_batches(self, checkpoint: str = "") -> Iterator[tuple[Batch, str]]:
        batches = self._dataset.iter_unchecked_batches(checkpoint)
        return self._apply_selection(batches, from_start=not checkpoint)

    def skip_sample(self, sample_id: int, name: str, cause: str, box_count: int) -> None:
        self._dataset.skip_sample(sample_id, name, cause, box_count)

    def _apply_selection(
        self, batches: Iterable[tuple[Batch, str]], from_start: bool = True
    ) -> Iterator[tuple[Batch, str]]:
        dropped, counts = set(map(to_column_name, self._excluded_fields)), Counter[str]()
        for source, checkpoint in batches:
            batch = Batch({name: column for name, column in source.columns.items() if name not in dropped})
            if self._fractions:
                splits = self._assign_splits(batch)
                batch = batch.replace(split=Ragged.from_text(splits))
                if self._split:
                    batch = batch.take(np.flatnonzero(np.array(splits) == self._split))
                counts.update(batch["split"].to_text())
            if len(batch):
                yield batch, checkpoint
        if self._fractions and from_start:
            self._report_splits(counts)

    def _report_splits(self, counts: Counter[str]) -> None:
        self.info.splits = {name: counts[name] for name in self._fractions if counts[name]}
        for name in [self._split] if self._split else self._fractions:
            message = f"No sample of {self.info.name} falls in the split {name}. Raise its fraction."
            if not counts:
                raise InputError(message)
            if not counts[name] and message not in self.info.warnings:
                self.info.warnings.append(message)

    def get_baseline(self) -> Baseline | None:
        return None if self._split else self._dataset.get_baseline()

    def _assign_splits(self, batch: Batch) -> list[str]:
        """Return each sample's split, from only the seed and the image, so that duplicates share a split."""
        images = batch["image"]
        rows = (clip.values for clip in images) if isinstance(images, Nested) else images
        digests = (hashlib.sha256(b"%d " % self._seed + row.tobytes()).digest() for row in rows)
        draws = [int.from_bytes(digest[:6]) / (1 << 48) for digest in digests]
        names, bounds = list(self._fractions), np.cumsum(list(self._fractions.values()))[:-1]
        return [names[index] for index in bounds.searchsorted(draws, "right").tolist()]


def _list_excluded_fields(dataset: Dataset, options: SourceOptions) -> list[str]:
    """Return the extra fields that `--fields` omits. `split` and `crowd` qualify samples, so they stay."""
    keys, kept_fields = list(dataset.info.extras), options.kept_fields
    if kept_fields is None:
        return []
    if unknown := [key for key in kept_fields if key not in (*keys, "split", *CORE_FIELDS)]:
        available = f"Its extra fields are: {', '.join(keys)}" if keys else "It has no extra fields"
        raise InputError(f"{dataset.info.name} has no field called {unknown[0]!r}. {available}.")
    return [key for key in keys if key not in (*kept_fields, "split", "crowd")]
