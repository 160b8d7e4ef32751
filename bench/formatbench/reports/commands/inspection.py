"""The dataset summaries that `formatbench inspect` and `convert` print."""

import math
import textwrap
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from formatbench.collation.python_values import get_column_values
from formatbench.core.batch import Batch
from formatbench.core.columns import Nested, compute_row_bytes
from formatbench.core.extra_fields import to_column_name
from formatbench.core.sample import NO_LABEL
from formatbench.core.schema import CORE_FIELDS, TensorSettings
from formatbench.images.annotations import iter_masks
from formatbench.images.file_suffix import SIGNATURE_BYTES, detect_image_suffix
from formatbench.reports.wording.text import format_size, pluralize, to_printable
from formatbench.sources.dataset import DatasetInfo
from formatbench.stores.store import Store

_WIDTH = 100
_INDENT = 10
_MAX_LISTED_CLASSES = 20


class DatasetStatistics:
    """Statistics accumulated over a dataset's batches. No image data is retained."""

    def __init__(self, info: DatasetInfo) -> None:
        self._info = info
        self._size_counts: Counter[tuple[int, ...]] = Counter()
        self._type_counts: Counter[str] = Counter()
        self._boxes_per_image: Counter[int] = Counter()
        self._frames_per_clip: Counter[int] = Counter()
        self._class_counts: Counter[int] = Counter()
        self._label_counts: Counter[int] = Counter()
        self._image_bytes = 0
        self._non_empty_counts: Counter[str] = Counter()

    def add_batch(self, batch: Batch) -> None:
        image = batch["image"]
        self._size_counts.update(map(tuple, batch["size"].tolist()))
        self._boxes_per_image.update(batch["boxes"].lengths.tolist())
        self._class_counts.update(batch["classes"].values.tolist())
        self._label_counts.update(label for label in batch["label"].tolist() if label != NO_LABEL)
        self._image_bytes += int(compute_row_bytes(image).sum())
        for key in self._info.extras:
            row_bytes = compute_row_bytes(batch[to_column_name(key)])
            self._non_empty_counts[key] += int(np.count_nonzero(row_bytes))
        if isinstance(image, Nested):
            self._frames_per_clip.update(image.lengths.tolist())
            image = image.items
        if self._info.form == "encoded":
            suffixes = (detect_image_suffix(data[:SIGNATURE_BYTES].tobytes()) for data in image)
            self._type_counts.update(suffix or "unknown" for suffix in suffixes)
        else:
            self._type_counts["uint8" if self._info.form == "pixels" else "float32"] += len(image)

    def to_json(self) -> dict[str, Any]:
        """Return the summary. `classes` counts boxes by class or, if there are no boxes, samples by label."""
        info, labels = self._info, _count_by_name(self._label_counts, self._info.label_names)
        heights, widths, channels = zip(*self._size_counts, strict=True)
        return {
            "layout": info.layout,
            "samples": self._size_counts.total(),
            "boxes": self._class_counts.total(),
            "classes": _count_by_name(self._class_counts, info.class_names) or labels,
            "warnings": info.warnings,
            "labels": labels,
            "notes": [*info.notes, *(f"Lossy: {step}." for step in info.lossy)],
            "population": info.population,
            "splits": info.splits,
            "form": info.form,
            "image_types": dict(self._type_counts.most_common()),
            "image_bytes": self._image_bytes,
            "width": [min(widths), max(widths)],
            "height": [min(heights), max(heights)],
            "channels": channels[0],
            "boxes_per_image": [min(self._boxes_per_image), max(self._boxes_per_image)],
            "fields": {
                key: {"role": spec.role, "per": spec.per, "samples": self._non_empty_counts[key]}
                for key, spec in info.extras.items()
            },
        }

    def format_lines(self) -> list[str]:
        info, summary = self._info, self.to_json()
        sizes = "×".join(_format_range(*summary[side]) for side in ("width", "height"))
        if len(self._size_counts) > 1:
            width, height = _format_range(*summary["width"]), _format_range(*summary["height"])
            sizes = f"{width} wide, {height} high, {len(self._size_counts):,} sizes"
        boxes = "none"
        if summary["boxes"]:
            box_range = _format_range(*summary["boxes_per_image"])
            mean = summary["boxes"] / summary["samples"]
            boxes = f"{summary['boxes']:,}: {box_range} an image, {mean:.1f} on average"
            if empty_count := self._boxes_per_image[0]:
                boxes += f"; {pluralize(empty_count, 'image')} with none"
        image_types, frames = _format_counts(summary["image_types"]), self._frames_per_clip
        rows = {
            "Source": info.name,
            "Layout": info.layout,
            "Samples": f"{summary['samples']:,}" + (f" of {info.population:,}" if info.population else ""),
            "Splits": _format_counts(info.splits),
            "Images": f"{sizes}, {'RGB' if summary['channels'] == 3 else 'grey'}",
            "Frames": f"{_format_range(min(frames), max(frames))} a clip" if frames else "",
            "Stored": f"{info.form}, {format_size(self._image_bytes)}: {image_types}",
            "Boxes": boxes,
            "Classes": _format_counts(
                _count_by_name(self._class_counts, info.class_names), include_total=True
            ),
            "Labels": _format_counts(summary["labels"], include_total=True),
            "Fields": _format_extra_fields(self._non_empty_counts, summary["samples"]),
        }
        lines = [line for title, value in rows.items() for line in _wrap_field(title, value)]
        notes = [line for note in summary["notes"] for line in _wrap_field("Note", note)]
        warnings = [line for warning in info.warnings for line in _wrap_field("Warning", warning)]
        return [*lines, "", *notes, *(warnings or ["Nothing was repaired or skipped."])]


def iter_sample_entries(batch: Batch, info: DatasetInfo) -> Iterator[dict[str, Any]]:
    """Yield the `--list` entry of each sample in `batch`."""
    columns = batch["name"].to_text(), batch["size"].tolist(), batch["label"].tolist()
    extra_values = {key: _summarize_field_values(batch, key, info) for key in info.extras}
    for row, (name, size, label) in enumerate(zip(*columns, strict=True)):
        entry = {
            "name": name,
            "width": size[1],
            "height": size[0],
            "label": None if label == NO_LABEL else get_class_name(label, info.label_names),
            "boxes": _to_json_value(batch["boxes"][row]),
            "classes": [get_class_name(c, info.class_names) for c in batch["classes"][row].tolist()],
        }
        # An extra field named `width` or `height` must not overwrite the image's.
        yield entry | {f"field/{k}" if k in entry else k: values[row] for k, values in extra_values.items()}


def get_extra_field_values(batch: Batch, key: str, info: DatasetInfo) -> list[Any]:
    """Return the value of the extra field `key` for each sample in `batch`, with masks decoded."""
    name, spec = to_column_name(key), info.extras[key]
    if spec.role == "mask":
        return list(iter_masks(batch, name, spec, info.form))
    return get_column_values(batch, name, spec, info.form)


def _summarize_field_values(batch: Batch, key: str, info: DatasetInfo) -> list[Any]:
    """Return JSON values for `key`: a mask's pixel count by value, a blob's size, a category's name."""
    spec, values = info.extras[key], get_extra_field_values(batch, key, info)
    if spec.role == "mask":
        histograms = (None if mask is None else np.unique(mask, return_counts=True) for mask in values)
        return [h and {"pixels": dict(zip(map(str, h[0]), h[1].tolist(), strict=True))} for h in histograms]
    if spec.role == "blob":
        return [value and {"bytes": len(value)} for value in values]
    names = spec.names or (info.label_names if key == "labels" else ())
    if spec.role == "category" and names and not spec.shape:
        get_names = np.frompyfunc(lambda i: None if i is None else get_class_name(i, names), 1, 1)
        values = list(map(get_names, values))
    return list(map(_to_json_value, values))


def _to_json_value(value: Any) -> Any:
    """Convert `value` to JSON-compatible built-in types."""
    if isinstance(value, np.ndarray) and value.dtype.kind != "f":
        return value.tolist()
    if isinstance(value, list | np.ndarray):
        return list(map(_to_json_value, value))
    if isinstance(value, dict):
        return {key: _to_json_value(item) for key, item in value.items()}
    return _to_shortest_float(value) if isinstance(value, float | np.floating) else value


def get_class_name(class_id: int, names: Sequence[str]) -> str | int:
    return names[class_id] if 0 <= class_id < len(names) else class_id


def summarize_imageless_files(files: dict[str, dict[str, Any]], reason: str) -> dict[str, Any]:
    """Return the summary of imageless records. `files` has the `summarize_as_json` of each path."""
    warnings = [reason, *(warning for file in files.values() for warning in file["warnings"])]
    summary = {"layout": "tfrecord", "samples": 0, "boxes": 0, "classes": {}, "warnings": warnings}
    return summary | (
        {"records": next(iter(files.values()))} if len(files) == 1 else {"records_by_file": files}
    )


def format_source_notes(info: DatasetInfo) -> list[str]:
    return [f"Note: {note}" for note in info.notes] + [f"Warning: {warning}" for warning in info.warnings]


def describe_store(store: Store, directory: Path | str) -> list[str]:
    schema, manifest = store.schema, store.manifest
    sizes = store.location.sizes().values()
    contents = f"{pluralize(schema.samples, 'sample')} and {pluralize(schema['boxes'].total, 'box')}"
    extra_fields = _format_extra_fields(schema.filled_counts, schema.samples)
    rows = {
        "Verified": ", ".join(filter(None, [*CORE_FIELDS, extra_fields])),
        "Splits": _format_counts({name: len(members) for name, members in schema.splits.items()}),
        "Format": f"{manifest.format}, {schema.form} form",
        "Size": f"{format_size(sum(sizes))} in {pluralize(len(sizes), 'file')}",
        "Lossy": "; ".join(manifest.lossy),
        "Tensors": _format_normalization_flags(schema.tensor) if schema.tensor else "",
        "Read it": f"formatbench.open({str(directory)!r})",
    }
    lines = [line for title, value in rows.items() for line in _wrap_field(title, value)]
    return [f"Wrote and verified {contents} in {directory}.", *lines]


def _format_normalization_flags(tensor: TensorSettings) -> str:
    """Return the flags that give another store, such as a validation set, the same normalization."""
    mean, std = (
        ",".join(f"{number / 255:.10g}" for number in values) for values in (tensor.mean, tensor.std)
    )
    return f"normalized with --mean {mean} --std {std}"


def _format_extra_fields(value_counts: Mapping[str, int], sample_count: int) -> str:
    """List the extra fields, each with its count of non-empty samples if that is below `sample_count`."""
    return ", ".join(
        key if count == sample_count else f"{key} ({pluralize(count, 'sample')})"
        for key, count in value_counts.items()
    )


def _count_by_name(counts: Counter[int], names: Sequence[str]) -> dict[str, int]:
    counts_by_name: Counter[str] = Counter()
    for class_id in sorted(counts):
        counts_by_name[str(get_class_name(class_id, names))] += counts[class_id]
    return dict(counts_by_name.most_common())


def _format_counts(counts: dict[str, int], include_total: bool = False) -> str:
    entries = [f"{name} ({count:,})" for name, count in list(counts.items())[:_MAX_LISTED_CLASSES]]
    suffix = f", and {len(counts) - len(entries):,} more" if len(counts) > len(entries) else ""
    return (f"{len(counts):,}: " if include_total and counts else "") + ", ".join(entries) + suffix


def _format_range(low: int, high: int) -> str:
    return str(low) if low == high else f"{low} to {high}"


def _wrap_field(title: str, value: str) -> list[str]:
    return textwrap.wrap(
        to_printable(value),
        _WIDTH,
        initial_indent=title.ljust(_INDENT),
        subsequent_indent=" " * _INDENT,
        break_long_words=False,
        break_on_hyphens=False,
    )


def _to_shortest_float(value: float | np.floating[Any]) -> float | None:
    """Return the shortest decimal that round-trips a float32 (0.1, not 0.10000000149); None if non-finite."""
    return float(str(value)) if math.isfinite(value) else None
