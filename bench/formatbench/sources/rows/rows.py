"""The listing of every layout whose files hold rows."""

import errno
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from formatbench.core.columns import Array, Indices
from formatbench.core.extra_fields import get_standard_spec
from formatbench.core.field_roles import FieldSpec
from formatbench.errors import DamagedError, InputError, UnsupportedError
from formatbench.sources.arrays import pixels
from formatbench.sources.baseline import Baseline
from formatbench.sources.class_numbering import ClassNumbering
from formatbench.sources.column_roles import is_standard_image
from formatbench.sources.files.paths import (
    infer_split_tuple,
    normalize_declared_splits,
)
from formatbench.sources.files.tree import SourceTree
from formatbench.sources.import_log import ImportLog, NoSamplesError, format_truncated_list
from formatbench.sources.listing import (
    ClassNames,
    Item,
    Listing,
    are_boxes_normalized,
    group_by_part,
    report_missing_shards,
    to_xyxy,
)
from formatbench.sources.options import SourceOptions
from formatbench.sources.rows import columns
from formatbench.sources.rows.baselines import LibraryBaseline
from formatbench.sources.rows.box_order import ImageSize, infer_box_format, read_image_size
from formatbench.sources.rows.columns import Annotations, RowParser
from formatbench.sources.rows.data_files import infer_keyword_splits, select_data_files
from formatbench.sources.rows.files import SourceFiles, translate_corruption_errors
from formatbench.sources.rows.parts import Part, Row
from formatbench.sources.rows.survey import AnnotationSummary

_PROBE_ROW_COUNT = 16
_NO_SUCH_FILE = {errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.ELOOP, errno.ENAMETOOLONG, errno.EACCES}


class Container(NamedTuple):
    """A row layout. Its module exports this as `LAYOUT`, with its `find_files` and `read_listing`."""

    select_files: Callable[[SourceFiles], list[str]]
    """Returns the candidate files of this layout, using cheap checks."""
    open_parts: Callable[[SourceFiles, list[str], SourceOptions, ImportLog], Iterable[Part]]
    baseline: type[LibraryBaseline[Any]]
    is_hub_layout: bool = False
    """Whether Hugging Face's `datasets` loads the layout, so that its rules select files and splits."""

    def find_files(self, tree: SourceTree) -> list[str]:
        return self.select_files(SourceFiles.from_tree(tree))

    def read_listing(
        self, tree: SourceTree, names: list[str], options: SourceOptions, log: ImportLog
    ) -> Listing:
        return self.build_listing(SourceFiles.from_tree(tree), names, options, log)

    def build_listing(
        self, files: SourceFiles, names: list[str], options: SourceOptions, log: ImportLog
    ) -> RowListing:
        declared = select_data_files(files, names, log) if self.is_hub_layout else dict.fromkeys(names, ())
        names = [name for name in names if name in declared]
        if not files.has_named_files:
            report_missing_shards(names, log)
        parts = [part for part in self.open_parts(files, names, options, log) if part.row_count]
        if not parts:
            raise NoSamplesError(f"{files.get_full_path(names[0])} holds no samples.")
        splits = normalize_declared_splits([declared.get(part.name, ()) for part in parts])
        for part, part_splits in zip(parts, splits, strict=True):
            part.splits = part_splits
        return RowListing(parts, self.baseline, options)


class RowListing(Listing):
    def __init__(
        self, parts: Sequence[Part], baseline: type[LibraryBaseline[Any]], options: SourceOptions
    ) -> None:
        self.parts, self._baseline, self._options = parts, baseline, options
        # A test split often lacks the label and mask columns, so the roles come from the widest part.
        first = max(parts, key=lambda part: part.column_count)
        self._class_names: dict[str, tuple[str, ...]] = {}
        for part in parts:
            if part.row_count > part.size_bytes:
                raise DamagedError(
                    f"{part.full_path} claims {part.row_count:,} samples, but has only {part.size_bytes:,} "
                    "bytes. Copy or download it again."
                )
            if any(
                self._class_names.setdefault(key, names) != names for key, names in part.class_names.items()
            ):
                raise InputError(
                    f"{part.full_path} declares other classes than an earlier file, so they are different "
                    "datasets. Name the directory or the files of one."
                )
        with translate_corruption_errors(first.full_path):
            probed = list(first.iter_rows(np.arange(min(first.row_count, _PROBE_ROW_COUNT))))
        for key in filter(is_standard_image, list(probed[0])):
            if all(row.get(key) is None for row in probed):
                probed.append({key: self._find_first_value(key, probed[0])})
        image, mask = columns.find_image_columns(probed, first.full_path, options)
        if image is None:
            path, listed = first.full_path, format_truncated_list(list(probed[0]), 12)
            raise NoSamplesError(f"{path} has no images among its columns ({listed}). {pixels.RAW_REMEDY}")
        self.image_key, self.assumes_exif = image, first.assumes_exif
        self._parser = RowParser(image, mask, self._class_names, options, ImportLog())
        images = [columns.extract_image(row.get(image)) for row in probed]
        arrays = [value for value in images if isinstance(value, np.ndarray)]
        has_files = any(isinstance(value, bytes) for value in images)
        self._has_8_bit_images = has_files or any(array.dtype == np.uint8 for array in arrays)
        self.form = "pixels" if arrays or options.shape else "encoded"
        # An image's path is read with its bytes, and is needed early only as a field beside another name.
        has_paths = any("image_path" in self._parser.parse_annotations(row).extras for row in probed)
        self._unscanned_columns = () if has_paths else (image,)
        self.splits = self._read_splits(probed[0])
        self._labels, self._classes = ClassNumbering(), ClassNumbering()
        self._box_format, self._is_normalized = options.box_format or first.box_format, False

    def scan_class_names(self) -> ClassNames:
        self._scan_annotations(np.arange(len(self)))
        return self._labels.names, self._classes.names

    def infer_metadata(self, indices: Indices, log: ImportLog) -> None:
        summary = self._scan_annotations(indices)
        if not self._labels.is_valid:
            log.add_note(f"'{summary.label_key}' holds other values than classes, so it is an extra field.")
            self._parser.has_labels = False
            summary = self._scan_annotations(indices)
        sibling_labels, sibling_classes = set[str](), set[str]()
        # The stores of a benchmark are temporary, so their numbers do not justify reading every row.
        if (self._labels.names or self._classes.names) and not self._options.auto_sample:
            self._scan_annotations(np.setdiff1d(np.arange(len(self)), indices), reset=False)
            sibling_labels, sibling_classes = self.read_sibling_names()
        self._check_flags(summary)
        for key in summary.column_log.format_lines():
            log.add_note(key)
        for name, count in summary.unclassified_boxes:
            log.count_warning("Boxes without a class, given class 0", name, count)
        names = self._class_names
        label_names = dict(enumerate(names.get(summary.label_key, ())))
        self.label_names = self._labels.assign_numbers(label_names, log, sibling_labels)
        class_names = dict(enumerate(names.get(summary.class_key, ())))
        self.class_names = self._classes.assign_numbers(class_names, log, sibling_classes)
        summary.fields.declared_specs["labels"] = get_standard_spec("labels", names=self.label_names)
        specs = {key: spec for key, spec in summary.fields.infer_specs().items() if key not in summary.groups}
        self.extras = {key: _attach_class_names(spec, names.get(key)) for key, spec in specs.items()}
        if len(boxes := np.concatenate(summary.boxes)):
            self._is_normalized = are_boxes_normalized(boxes, self._options, log, self.parts[0].is_normalized)
            if summary.unknown_format_indices and not self._box_format:
                self._box_format = self._infer_box_format(summary, log)

    def iter_probe_images(self, indices: Indices) -> Iterator[bytes | list[bytes] | Array | OSError]:
        rows = self._iter_rows(indices)
        return (self._read_image(row.get(self.image_key), part, row_index) for part, row_index, row in rows)

    def iter_items(self, indices: Indices) -> Iterator[Item]:
        for part, row_index, row in self._iter_rows(indices):
            annotations = self._parser.parse_annotations(row)
            classes = [0] * len(annotations.boxes) if annotations.classes is None else annotations.classes
            box_format = self._options.box_format or annotations.box_format or self._box_format or "xyxy"
            box_fields = annotations.box_fields if len(annotations.boxes) else {}
            yield Item(
                annotations.name or f"{part.name}:{row_index}",
                self._read_image(row.get(self.image_key), part, row_index),
                self._labels.get_number(annotations.label),
                to_xyxy(annotations.boxes, box_format),
                classes if annotations.classes is None else list(map(self._classes.get_number, classes)),
                self._is_normalized,
                extras=self._convert_extras(annotations, part) | box_fields,
            )

    def get_baseline(self, indices: Indices) -> Baseline | None:
        try:
            if not self._has_8_bit_images or self._options.shape:
                raise UnsupportedError("its rows hold neither image files nor arrays of 8-bit pixels")
            return self._baseline.from_parts(self.parts, indices, self.image_key)
        except UnsupportedError as error:
            note = f"The source is not timed through its own library, because {error}."
            if note not in self.notes:
                self.notes.append(note)
            return None

    def _iter_rows(self, indices: Indices, exclude: Collection[str] = ()) -> Iterator[tuple[Part, int, Row]]:
        for part_index, local_indices in group_by_part(indices, [part.row_count for part in self.parts]):
            part, row_count = self.parts[part_index], 0
            with translate_corruption_errors(part.full_path):
                for row_count, row in enumerate(part.iter_rows(local_indices, exclude), 1):
                    yield part, local_indices.item(row_count - 1), row
                if row_count < len(local_indices):
                    raise ValueError("it has fewer samples than it claims")

    def _find_first_value(self, key: str, first: Row) -> Any:
        """Return the first value of the column `key` that is not null, if any. `first` is the first row."""
        rows = self._iter_rows(np.arange(sum(part.row_count for part in self.parts)), first.keys() - {key})
        return next((row[key] for _, _, row in rows if row.get(key) is not None), None)

    def _read_splits(self, first: Row) -> list[tuple[str, ...]]:
        """Return each row's splits. A `split` column takes precedence, unless several are declared."""
        file_splits = [row for part in self.parts for row in [_infer_file_splits(part)] * part.row_count]
        has_column = "split" in first and isinstance(self._find_first_value("split", first), str)
        if len({part.splits for part in self.parts} - {()}) > 1 or not has_column:
            return file_splits
        rows = self._iter_rows(np.arange(len(file_splits)), first.keys() - {"split"})
        split_values = (str(row.get("split") or "") for _, _, row in rows)
        declared = normalize_declared_splits([tuple(filter(None, v.split(","))) for v in split_values])
        return [splits or file for splits, file in zip(declared, file_splits, strict=True)]

    def _scan_annotations(self, indices: Indices, reset: bool = True) -> AnnotationSummary:
        summary = AnnotationSummary()
        if reset:
            self._labels, self._classes = ClassNumbering(), ClassNumbering()
        self._parser.log = summary.column_log
        rows = self._iter_rows(indices, self._unscanned_columns)
        for index, (part, row_index, row) in zip(indices.tolist(), rows, strict=True):
            annotations = self._parser.parse_annotations(row)
            self._labels.add_values([annotations.label] if annotations.labels is None else annotations.labels)
            self._classes.add_values(annotations.classes or ())
            if not self._classes.is_valid:
                raise InputError(
                    f"{part.full_path}, row {row_index}: '{annotations.class_key}' holds other values than "
                    "classes. Name the classes of the boxes with --label-key."
                )
            extras = self._convert_extras(annotations, part, numbered=False)
            summary.add_row(annotations, index, f"{part.name}:{row_index}", extras)
        self._parser.log = ImportLog()
        return summary

    def _convert_extras(self, annotations: Annotations, part: Part, numbered: bool = True) -> dict[str, Any]:
        extras = dict(annotations.extras)
        if annotations.labels is not None:
            extras["labels"] = list(map(self._labels.get_number, annotations.labels)) if numbered else [0]
        mask: Any = extras.get("mask")
        if columns.is_file_struct(mask):
            extras["mask"] = mask["bytes"] or self._read_referenced_file(mask["path"], part)
        elif isinstance(mask, np.ndarray) and mask.ndim == 3 and 1 in (mask.shape[0], mask.shape[2]):
            extras["mask"] = pixels.to_channels_last(mask)[..., 0]
        return extras

    def _check_flags(self, summary: AnnotationSummary) -> None:
        label = ("--label-key", self._options.label_key, summary.label_key or summary.class_key)
        for flag, requested, key in (label, ("--box-key", self._options.box_key, summary.box_key)):
            if requested and not key and self._parser.has_labels:
                others = format_truncated_list(sorted(summary.fields.infer_specs()), 20) or "no other columns"
                raise InputError(f"{flag} is {requested!r}, but {self.parts[0].full_path} has {others}.")

    def _infer_box_format(self, summary: AnnotationSummary, log: ImportLog) -> str:
        def read_size(part: Part, row_index: int, row: Row) -> ImageSize | None:
            image = self._read_image(row.get(self.image_key), part, row_index)
            return (1, 1) if self._is_normalized else read_image_size(image, self.assumes_exif)

        rows = self._iter_rows(np.array(summary.unknown_format_indices))
        samples = ((self._parser.parse_annotations(row), read_size(part, i, row)) for part, i, row in rows)
        return infer_box_format(samples, self.parts[0].full_path, log)

    def _read_image(self, value: Any, part: Part, row_index: int) -> bytes | list[bytes] | Array | OSError:
        if self.form == "pixels":
            return self._to_pixels(value, f"{part.full_path}, row {row_index}")
        if columns.is_file_struct(value):
            data = value["bytes"]
            return data if isinstance(data, bytes) else self._read_referenced_file(value["path"], part)
        image = value if isinstance(value, bytes) else columns.extract_image(value)
        return image if isinstance(image, bytes | list) else b""

    def _to_pixels(self, value: Any, error_context: str) -> Array:
        shape = self._options.shape
        try:
            if isinstance(value, bytes):
                value = np.frombuffer(value, pixels.parse_raw_dtype(self._options))
            array = np.reshape(value, shape) if shape else np.asarray(value)
        except ValueError:
            array = np.empty(0)
        if array.ndim not in (2, 3) or array.dtype.kind not in "iuf":
            expected = "an array of pixels, as it is in the first rows"
            if shape:
                expected = f"{pixels.format_shape(shape)} values; check --shape and --dtype"
            raise InputError(f"{error_context}: '{self.image_key}' is not {expected}.")
        pixels.check_shape(array.shape, error_context)
        return pixels.to_channels_last(array)

    @cached_property
    def _path_suffix_counts(self) -> Counter[int]:
        """How many referenced paths end in each suffix, by its hash. A shared suffix identifies no file."""
        cells = (cell for _, _, row in self._iter_rows(np.arange(len(self))) for cell in row.values())
        paths = {cell["path"] for cell in cells if columns.is_file_struct(cell) and not cell["bytes"]}
        return Counter(hash(path[i:]) for path in set(map(_split_path, paths)) for i in range(len(path)))

    def _read_referenced_file(self, path: Any, part: Part) -> bytes | OSError:
        """Read the image at `path`, searching only within the source or `--images`."""
        root = self._options.images or part.files.location.path
        components = _split_path(path)
        for start in range(len(components) if root else 0):
            if start and self._path_suffix_counts[hash(components[start:])] > 1:
                break
            try:
                return Path(root or "", *components[start:]).read_bytes()
            except (OSError, ValueError) as error:
                # After a storage fault, neither skip the sample nor use another file of the same name.
                if isinstance(error, OSError) and error.errno not in _NO_SUCH_FILE:
                    return error
        message = "its path is not within the source; name its directory with --images"
        return PermissionError(errno.EACCES, message)


def _split_path(path: Any) -> tuple[str, ...]:
    return tuple(name for name in re.split(r"[/\\]", str(path or "")) if name not in ("", ".", ".."))


def _attach_class_names(spec: FieldSpec, names: tuple[str, ...] | None) -> FieldSpec:
    return replace(spec, role="category", names=names) if names and spec.role == "number" else spec


def _infer_file_splits(part: Part) -> tuple[str, ...]:
    infer_splits = infer_keyword_splits if part.name.endswith((".parquet", ".arrow")) else infer_split_tuple
    return part.splits or infer_splits(part.name)
