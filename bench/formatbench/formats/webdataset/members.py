"""A sample as the members of a WebDataset shard, which share a key and differ in their suffix.

| Member                | Holds                                                                    |
|-----------------------|--------------------------------------------------------------------------|
| `KEY.jpg`, `KEY.png`… | an encoded image, untouched                                              |
| `KEY.npy`             | pixels or a tensor, as height × width × channels                         |
| `KEY.00000.jpg`…      | the same for each frame of a clip                                        |
| `KEY.mask.png`…       | each mask or blob that the sample has: as `.png`, `.npy` or `.bin`       |
| `KEY.rec`, `KEY.json` | the other fields: a record as `packed` describes, or one JSON object     |
| `KEY.cls`, `KEY.txt`  | with `native` annotations, the label and any caption once more, as text  |
"""

import functools
import json
from collections.abc import Iterable, Iterator
from itertools import pairwise

import numpy as np

from formatbench.core.batch import Batch
from formatbench.core.columns import Column, Indices, Ragged, build_column, lengths_to_offsets
from formatbench.core.schema import Schema
from formatbench.formats.common import json_rows
from formatbench.formats.common.named_arrays import build_npy_header
from formatbench.formats.common.packed import PackedCodec
from formatbench.formats.size_breakdown import Ledger, compute_values_breakdown
from formatbench.images.file_suffix import SIGNATURE_BYTES, detect_image_suffix
from formatbench.storage.spans import ByteStrings

DUPLICATE_SUFFIXES = ("cls", "txt")
"""The members that duplicate a field for other programs. They come first, and the index omits them."""

# A version 1 header stores the length of its text in the two bytes before this offset.
_NPY_PREFIX_BYTES = 10
_build_npy_header = functools.lru_cache(256)(build_npy_header)


class TarCodec:
    def __init__(self, schema: Schema, annotations: str) -> None:
        self._schema, self._image = schema, schema["image"]
        self._annotation_fields = [f for f in schema.annotations if f.meaning.content_type != "bytes"]
        masks = "png" if schema.form == "encoded" else "npy"
        self.attachments = {
            f"{field.name.lower()}.{masks if field.role == 'mask' else 'bin'}": field
            for field in schema.annotations
            if field.meaning.content_type == "bytes"
        }
        """The masks and blobs, by member suffix. They follow the images and precede the annotations."""
        self._packed = PackedCodec(self._annotation_fields) if annotations == "binary" else None
        self.suffix = "rec" if self._packed else "json"
        self._is_native = annotations == "native"
        texts = {field.key: field for field in schema.fields if field.role == "text"}
        self._caption = next((texts[key] for key in ("caption", "captions", "text") if key in texts), None)

    def pack(self, batch: Batch) -> Iterator[tuple[bytes, dict[str, bytes]]]:
        """Yield each sample's annotations, and its other members by suffix. An absent member is empty."""
        annotations = self._packed.pack(batch) if self._packed else self._encode_json(batch)
        samples = zip(annotations, batch["image"], batch["size"].tolist(), strict=True)
        for row, (annotation, image, size) in enumerate(samples):
            members = self._encode_duplicates(batch, row) if self._is_native else {}
            frames = list(image) if self._schema.clips else [image]
            digits = max(5, len(str(len(frames))))
            for frame_index, frame in enumerate(frames):
                data, prefix = frame.tobytes(), f"{frame_index:0{digits}d}." if self._schema.clips else ""
                if self._schema.form == "encoded":
                    members[prefix + (detect_image_suffix(data[:SIGNATURE_BYTES]) or "bin")] = data
                else:
                    shape = tuple(size) if frame.size == np.prod(size) else frame.shape
                    members[prefix + "npy"] = _build_npy_header(frame.dtype.str, shape) + data
            for suffix, field in self.attachments.items():
                values = batch[field.name][row]
                is_array = suffix.endswith(".npy") and len(values)
                header = _build_npy_header(values.dtype.str, tuple(size[:2])) if is_array else b""
                members[suffix] = header + values.tobytes()
            yield annotation, members

    def get_header_bytes(self, suffix: str, member: bytes) -> int:
        """Return the offset at which the values of `member` start."""
        if not (suffix.endswith("npy") and member):
            return 0
        return _NPY_PREFIX_BYTES + int.from_bytes(member[_NPY_PREFIX_BYTES - 2 : _NPY_PREFIX_BYTES], "little")

    def unpack(
        self,
        annotations: ByteStrings,
        images: ByteStrings,
        frame_counts: Indices,
        attachments: Iterable[ByteStrings],
        error_context: object,
    ) -> Batch:
        """Return a batch from its members. `frame_counts` is each sample's number of images."""
        field, columns = self._image, self._decode_annotations(annotations, error_context)
        counts, remainders = np.divmod(images.sizes, field.value_bytes)
        has_wrong_frames = field.depth < 2 and (frame_counts != 1).any()
        if remainders.any() or has_wrong_frames or (not field.depth and (counts != 1).any()):
            raise ValueError("an image is missing or cut short")
        offsets = lengths_to_offsets(counts)
        levels = [offsets, lengths_to_offsets(frame_counts)] if self._schema.clips else [offsets]
        values = np.ndarray((offsets.item(-1), *field.shape), field.dtype, images.concatenate_all())
        columns["image"] = build_column(values, *levels[: field.depth])
        for field, spans in zip(self.attachments.values(), attachments, strict=True):
            offsets = lengths_to_offsets(spans.sizes // field.value_bytes)
            values = np.ndarray(offsets.item(-1), field.dtype, spans.concatenate_all())
            columns[field.name] = Ragged(values, offsets)
        return Batch(columns)

    def compute_size_breakdown(self, annotation_bytes: int, array_count: int) -> Ledger:
        """Return the size breakdown of the members, `array_count` of them `.npy`. All JSON is annotations."""
        breakdown = compute_values_breakdown([self._image, *self.attachments.values()])
        breakdown += Ledger({"encoding": array_count * len(_build_npy_header("|u1", (1, 1, 1)))})
        if self._packed:
            return breakdown + self._packed.compute_size_breakdown(self._schema.samples)
        return breakdown + Ledger({"annotations": annotation_bytes})

    def _encode_duplicates(self, batch: Batch, row: int) -> dict[str, bytes]:
        members = {"cls": b"%d" % batch["label"][row]}
        if self._caption:
            members["txt"] = text = batch[self._caption.name][row].tobytes()
            if text and self._caption.meaning.content_type == "json":
                caption = json.loads(text)
                members["txt"] = ("\n".join(caption) if isinstance(caption, list) else caption).encode()
        return members

    def _encode_json(self, batch: Batch) -> Iterator[bytes]:
        rows = json_rows.to_rows(batch, self._annotation_fields)
        return (json.dumps(row, separators=(",", ":")).encode() for row in rows)

    def _decode_annotations(self, annotations: ByteStrings, error_context: object) -> dict[str, Column]:
        if self._packed:
            return self._packed.unpack(annotations, error_context)
        text = annotations.concatenate_all().tobytes()
        rows = [text[start:stop] for start, stop in pairwise(lengths_to_offsets(annotations.sizes).tolist())]
        return json_rows.from_rows(json.loads(b"[%s]" % b",".join(rows)), self._annotation_fields)
