"""Convert any layout's listing to samples, validating, sizing and rotating images the same way for all."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import numpy as np

from formatbench.collation.batch_builder import stream_batches
from formatbench.core.batch import Batch
from formatbench.core.columns import Array, Indices
from formatbench.core.extra_fields import STANDARD_FIELDS, pack_polygons
from formatbench.core.sample import Sample
from formatbench.errors import DamagedError, FormatbenchError, InputError
from formatbench.images import codec
from formatbench.images.file_suffix import SIGNATURE_BYTES, detect_image_suffix
from formatbench.images.masks import MASK_DTYPES, cast_mask, rotate_mask
from formatbench.sources import subset
from formatbench.sources.arrays.pixels import PixelConversion, has_fourth_band
from formatbench.sources.baseline import Baseline
from formatbench.sources.dataset import Dataset, DatasetInfo
from formatbench.sources.files.file_types import KIND_BY_SUFFIX, describe_non_data
from formatbench.sources.files.paths import get_basename
from formatbench.sources.files.tree import BrokenLinkError
from formatbench.sources.image_properties import ImageProperties
from formatbench.sources.import_log import ImportLog, LossError
from formatbench.sources.listing import Item, Listing
from formatbench.sources.options import SourceOptions
from formatbench.sources.pixel_format import DroppedChannelsError, PixelFormat

# A fraction written with six decimals can put an edge this far past the frame.
_TOLERANCE_PIXELS = 0.01
_CANONICAL_SUFFIXES = {"jpeg": "jpg", "jpe": "jpg", "jfif": "jpg", "mpo": "jpg", "tiff": "tif"}
_CANONICAL_SUFFIXES |= {"ppm": "pnm", "pgm": "pnm", "pbm": "pnm", "j2k": "jp2", "jpx": "jp2", "jpf": "jp2"}


class ImportedDataset(Dataset):
    def __init__(
        self, name: str, layout: str, listing: Listing, options: SourceOptions, log: ImportLog
    ) -> None:
        self.info = info = DatasetInfo(name, layout, listing.form, len(listing), notes=listing.notes)
        self._listing = listing
        self._log = log
        self._unreadable: dict[int, str] | None = None
        self._skipped_indices = set[int]()
        indices = subset.find_split_indices(listing.splits, options.split, info.name)
        self._indices = subset.select_subset(indices, options, self._iter_sizes, info)
        for warning in options.warn_unused_flags(info.layout):
            log.add_note(warning)
        listing.infer_metadata(self._indices, log)
        if options.strict:
            log.enable_strict_mode()
        self._decode_log = log.copy_with_counts("{}")
        self._properties = ImageProperties(listing, self._indices, options.exif)
        self._conversion = None
        self._pixel_format = PixelFormat(listing, self._indices, info, options.drop_channels)
        if listing.form != "encoded":
            self._conversion = PixelConversion.from_listing(listing, self._indices, info.name, log)
            info.form = self._conversion.form
            if self._conversion.white_level:
                self._pixel_format.set_range("uint16", (0, self._conversion.white_level))
        info.label_names, info.class_names = listing.label_names, listing.class_names
        info.splits = dict(Counter(split for i in map(int, self._indices) for split in listing.splits[i]))
        info.extras = ({"split": STANDARD_FIELDS["split"]} if info.splits else {}) | dict(listing.extras)
        info.warnings, info.skipped = log.format_lines(), log.list_skipped()

    def iter_batches(self) -> Iterator[Batch]:
        """Yield the samples. Only the first pass decodes images to check them; later ones reuse that."""
        log = self._log.copy_with_counts(self._log.to_json())
        unreadable = dict(self._unreadable or {})
        samples = self._iter_samples(self._indices, log, unreadable, check=self._unreadable is None)
        yield from self._collate_samples(samples, log)
        if len(unreadable) == len(self._indices):
            cause = next(iter(unreadable.values()))
            raise InputError(f"{self.info.name} has no readable image. In the first, {cause}.")
        self._unreadable = unreadable
        self._skipped_indices.update(unreadable)

    def iter_unchecked_batches(self, checkpoint: str = "") -> Iterator[tuple[Batch, str]]:
        """Yield batches whose IDs index the listing. A checkpoint is the item count and the log as JSON."""
        count, _, counts_json = checkpoint.partition(":")
        log = self._log.copy_with_counts(counts_json or self._log.to_json())
        read_count, unreadable = int(count or 0), dict[int, str]()
        indices = self._indices[read_count:]
        readable_indices = (index for index in map(int, indices) if index not in unreadable)
        samples = self._iter_samples(indices, log, unreadable, check=False)
        for batch in self._collate_samples(samples, log):
            read_count += len(batch)
            batch = batch.replace(id=np.fromiter(readable_indices, np.int64, len(batch)))
            yield batch, f"{read_count + len(unreadable)}:{log.to_json()}"
        self._skipped_indices.update(unreadable)

    def skip_sample(self, sample_id: int, name: str, cause: str, box_count: int) -> None:
        if sample_id in self._skipped_indices:
            return
        self._skipped_indices.add(sample_id)
        with self.amend_log() as log:
            _skip_unreadable(name, cause, box_count, log)

    @contextmanager
    def amend_log(self) -> Iterator[ImportLog]:
        """Yield a log for the entries that reading does not find, and then add them to `info`."""
        info, log = self.info, self._decode_log
        old_lines, old_skipped = log.format_lines(), log.list_skipped()
        yield log
        info.warnings[:] = [line for line in info.warnings if line not in old_lines] + log.format_lines()
        info.skipped = [entry for entry in info.skipped if entry not in old_skipped] + log.list_skipped()

    def _collate_samples(self, samples: Iterator[Sample], log: ImportLog) -> Iterator[Batch]:
        same_size = self._conversion is None or self._conversion.same_size
        for batch in stream_batches(samples, same_size=same_size, extras=self.info.extras):
            _count_box_anomalies(batch, log)
            self.info.skipped = log.list_skipped() + self._decode_log.list_skipped()
            yield batch
        self.info.skipped = log.list_skipped() + self._decode_log.list_skipped()
        self.info.warnings[:] = log.format_lines() + self._decode_log.format_lines()

    def get_baseline(self) -> Baseline | None:
        indices = np.setdiff1d(self._indices, list(self._skipped_indices))
        return self._listing.get_baseline(indices.astype(np.int64))

    def _iter_sizes(self, indices: Indices) -> Iterator[tuple[int, int, int, int]]:
        for item in self._listing.iter_items(indices):
            if isinstance(item.image, np.ndarray):
                yield 1, item.image.shape[0], item.image.shape[1], item.image.shape[2]
                continue
            with suppress(InputError):
                frames = _get_frames(item)
                header = codec.read_header(frames[0])
                yield len(frames), header.height, header.width, 1 if header.is_gray else 3

    def _iter_samples(
        self, indices: Indices, log: ImportLog, unreadable: dict[int, str], check: bool
    ) -> Iterator[Sample]:
        """Yield the samples at `indices`. `unreadable` maps indices to causes, and is updated."""
        seen_hashes = set[int]()
        for index, item in zip(map(int, indices), self._listing.iter_items(indices), strict=True):
            try:
                if index in unreadable:
                    raise DamagedError(unreadable[index])
                sample = self._build_sample(item, self._listing.splits[index], log, check)
            except DamagedError as error:
                unreadable[index] = str(error)
                _skip_unreadable(item.name, str(error), np.size(item.boxes) // 4, log)
            except LossError, DroppedChannelsError:
                raise
            except InputError as error:
                raise InputError(f"{self.info.name}, {item.name}: {error}. Remove or fix it.") from error
            else:
                _count_duplicate(item, seen_hashes, log)
                yield sample

    def _build_sample(self, item: Item, splits: tuple[str, ...], log: ImportLog, check: bool) -> Sample:
        image: bytes | list[bytes] | Array
        rotated_header = None
        if self._conversion and isinstance(item.image, np.ndarray):
            if has_fourth_band(item.image):
                self._pixel_format.drop_content(item.name, "the fourth channel, a band or alpha")
            image = self._conversion.convert(item.image)
            (height, width, _), channels = item.image.shape, self._conversion.channels
        else:
            frames = _get_frames(item)
            header, *other_headers = map(codec.validate_image if check else codec.read_header, frames)
            if any(other[:2] != header[:2] for other in other_headers):
                raise DamagedError("the frames of the clip differ in size")
            height, width, channels = header.height, header.width, self._pixel_format.channel_count
            _count_image_anomalies(item.name, frames[0], header, channels, log)
            for frame, frame_header in zip(frames, [header, *other_headers], strict=True):
                self._pixel_format.add_image(item.name, frame, frame_header)
            image = frames if isinstance(item.image, list) else frames[0]
            if isinstance(image, bytes) and self._properties.should_apply_exif(item, header, log):
                rotated_header = header
                if header.is_transposed:
                    height, width = width, height
                else:
                    # The size does not reveal this rotation, so readers must check the tag of every image.
                    self.info.apply_exif = True
        if item.annotated_size not in (None, (height, width)):
            log.count_warning("Images whose annotated size is wrong, sized from the image itself", item.name)
        boxes = np.asarray(item.boxes, np.float64).reshape(-1, 4)
        if item.is_normalized:
            boxes = boxes * (width, height, width, height)
        item = self._rotate_masks(item, rotated_header)
        extras = self._convert_extras(item, (height, width), log) | {"split": ",".join(splits)}
        return Sample(item.name, image, (height, width, channels), item.label, boxes, item.classes, extras)

    def _rotate_masks(self, item: Item, header: codec.ImageHeader | None) -> Item:
        """Return `item` with its masks aligned with its image, which has `header` if it is rotated."""
        for key, spec in self.info.extras.items():
            mask = item.extras.get(key) if spec.role == "mask" else None
            if (
                mask is not None
                and (orientation := self._properties.choose_mask_orientation(item, mask, header)) > 1
            ):
                # `_convert_extras` reports an unreadable mask.
                with suppress(InputError):
                    item = replace(
                        item, extras={**item.extras, key: rotate_mask(mask, spec.dtype, orientation)}
                    )
        return item

    def _convert_extras(self, item: Item, size: tuple[int, int], log: ImportLog) -> dict[str, Any]:
        """Return the extra fields of `item` in pixel units, without any mask whose size is not `size`."""
        extras, scale = dict(item.extras), (size[1], size[0], 1)
        for key, value in item.extras.items():
            role = self.info.extras[key].role if key in self.info.extras and value is not None else None
            if role == "mask" and not _check_mask(value, size, f"{key} of {item.name}", log):
                del extras[key]
            elif role == "rle":
                extras[key] = [
                    r if r and _check_mask_size(r["size"], size, item.name, log) else None for r in value
                ]
            elif role == "polygons" and item.is_normalized:
                extras[key] = pack_polygons(value) * scale
            elif role == "points" and item.is_normalized:
                extras[key] = [None if row is None else np.reshape(row, (-1, 3)) * scale for row in value]
        return extras


def _skip_unreadable(name: str, cause: str, box_count: int, log: ImportLog) -> None:
    log.count_skip(f"Unreadable images, because {cause}", name, 1, "Replace them to keep them.", box_count)


def _check_mask(mask: bytes | Array | OSError, size: tuple[int, int], name: str, log: ImportLog) -> bool:
    try:
        if isinstance(mask, np.ndarray):
            actual = cast_mask(mask, MASK_DTYPES[-1]).shape
        else:
            actual = codec.validate_image(_get_frames(Item(name, mask))[0])[:2]
    except InputError as error:
        remedy = "Their samples are kept with no mask."
        log.count_skip(f"Unreadable masks, because {error}", name, remedy=remedy)
        return False
    return _check_mask_size(actual, size, name, log)


def _check_mask_size(actual: Any, size: tuple[int, int], name: str, log: ImportLog) -> bool:
    if tuple(actual) != size:
        example = f"{name} is {actual[1]}×{actual[0]}, not {size[1]}×{size[0]}"
        remedy = "Their samples are kept without them. Save each at its image's size to keep it."
        log.count_skip("Masks whose size is not their image's", example, remedy=remedy)
    return tuple(actual) == size


def _get_frames(item: Item) -> list[bytes]:
    if isinstance(error := item.image, OSError):
        # A listed file existed, so any other error is a storage fault, and the sample may be valid.
        if not isinstance(error, PermissionError | BrokenLinkError):
            raise FormatbenchError(
                f"{error.filename or item.name} could not be read ({error.strerror}), though it was there at "
                "the start. Check that the source is mounted and that nothing changes it, and try again."
            )
        raise DamagedError(f"the file cannot be opened ({error.strerror})")
    assert not isinstance(item.image, np.ndarray | OSError)
    frames = item.image if isinstance(item.image, list) else [item.image]
    if not frames or not frames[0]:
        raise DamagedError("the image is empty")
    if cause := describe_non_data(frames[0]):
        raise DamagedError(f"the file is {cause}")
    return frames


def _count_duplicate(item: Item, seen_hashes: set[int], log: ImportLog) -> None:
    """Detect partial or external copies of the dataset. Sample names are paths only if file names repeat."""
    if "/" in item.name and isinstance(item.image, bytes):
        if (key := hash((get_basename(item.name), item.image))) in seen_hashes:
            log.count_warning(
                "Images with the name and bytes of one in another directory, read twice", item.name
            )
        seen_hashes.add(key)


def _count_image_anomalies(
    name: str, data: bytes, header: codec.ImageHeader, channels: int, log: ImportLog
) -> None:
    suffix = name.rpartition(".")[2].lower()
    actual_suffix = detect_image_suffix(data[:SIGNATURE_BYTES])
    if KIND_BY_SUFFIX.get(suffix) == "image" and _CANONICAL_SUFFIXES.get(suffix, suffix) != actual_suffix:
        log.count_warning("Images whose suffix names another codec, identified by their bytes", name)
    if header.mode != ("RGB" if channels == 3 else "L"):
        log.count_warning(f"Images that become 8-bit {'RGB' if channels == 3 else 'gray'} when decoded", name)


def _count_box_anomalies(batch: Batch, log: ImportLog) -> None:
    boxes = batch["boxes"].values
    if not len(boxes):
        return
    sample_indices = np.arange(len(batch)).repeat(batch["boxes"].lengths)
    image_bounds = batch["size"][sample_indices][:, [1, 0, 1, 0]]
    is_outside = (boxes < -_TOLERANCE_PIXELS) | (boxes > image_bounds + _TOLERANCE_PIXELS)
    anomalies = {
        "Boxes that are not finite numbers": ~np.isfinite(boxes),
        "Boxes with no area": boxes[:, 2:] <= boxes[:, :2],
        "Boxes that reach outside their image": is_outside,
    }
    for kind, is_anomalous in anomalies.items():
        for sample_index, count in Counter(sample_indices[is_anomalous.any(axis=1)].tolist()).items():
            name = batch["name"][sample_index].tobytes().decode(errors="replace")
            log.count_warning(f"{kind}, kept as written", name, count)
