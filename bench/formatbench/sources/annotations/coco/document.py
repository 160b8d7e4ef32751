"""Parse a COCO file, which may reach gigabytes, into small records that keep every key."""

import re
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Raw, Struct

from formatbench.errors import InputError
from formatbench.sources.files.text import decode_json, decode_text, read_bytes, translate_json_errors

# Each newly discovered key costs another parse of the file.
MAX_CUSTOM_KEYS = 200

_UNKNOWN_FIELD_ERROR = re.compile(r"(?s)unknown field `(.*?)`(?: - at `\$\.(images|annotations)\[\d+\]`)?$")

type Id = int | str | float


class Image(Struct, gc=False, forbid_unknown_fields=True):
    id: Id
    file_name: str = ""
    filename: str = ""
    height: float | None = None
    width: float | None = None
    coco_url: str | None = None


class Annotation(Struct, gc=False, forbid_unknown_fields=True):
    """One object. Polygons and keypoints remain undecoded JSON until their sample is read."""

    image_id: Id
    category_id: Id | None = None
    bbox: tuple[float, ...] | None = None
    bbox_mode: int | str | None = None
    segmentation: Raw = Raw()
    keypoints: Raw = Raw()
    iscrowd: int | bool | None = None
    id: Any = None
    area: Any = None
    score: Any = None
    caption: Any = None


class Category(Struct):
    id: Id
    name: Id | None = None
    keypoints: list[Id] | None = None


class Document(Struct, forbid_unknown_fields=True):
    images: list[Image] = []
    annotations: list[Annotation] | None = None
    categories: list[dict[str, Any]] | None = None
    info: Any = None
    licenses: Any = None
    type: Any = None


class _CategoryDocument(Struct):
    categories: list[Category] | None = None


def read_categories(path: Path) -> list[Category]:
    """Return the categories in `path`, without building its images and annotations."""
    with translate_json_errors(path, "COCO"):
        document: _CategoryDocument = decode_json(_read_utf8(path), _CategoryDocument, strict=False)
    return document.categories or []


def parse_document(path: Path) -> tuple[Document, list[Category]]:
    """Parse `path` into records that have a field for each custom key, which `record_to_dict` returns."""
    text = _read_utf8(path)
    custom_keys: dict[str | None, list[str]] = {"images": [], "annotations": [], None: []}
    with translate_json_errors(path, "COCO"):
        for _ in range(MAX_CUSTOM_KEYS):
            try:
                document: Document = decode_json(text, _build_type(custom_keys), strict=False)
                return document, msgspec.convert(document.categories or [], list[Category], strict=False)
            except msgspec.ValidationError as error:
                if unknown := _UNKNOWN_FIELD_ERROR.search(str(error)):
                    custom_keys[unknown[2]].append(unknown[1])
                elif b'"image_id"' in text:
                    raise
                else:
                    break
    if b'"image_id"' in text:
        raise InputError(f"{path} has over {MAX_CUSTOM_KEYS} non-standard keys, which is the limit.")
    return Document(), []


def record_to_dict(record: Struct) -> dict[str, Any]:
    return dict(zip(record.__struct_encode_fields__, msgspec.structs.astuple(record), strict=True))


def _read_utf8(path: Path) -> bytes:
    text = read_bytes(path, None)
    # The parser takes UTF-8, which ASCII already is, and a copy of such a file costs seconds.
    return text if text.isascii() else decode_text(text, path).encode()


def _build_type(custom_keys: dict[str | None, list[str]]) -> Any:
    image = _extend_struct(Image, custom_keys["images"])
    annotation = _extend_struct(Annotation, custom_keys["annotations"])
    list_type: Any = list
    lists: Any = [("images", list_type[image], []), ("annotations", list_type[annotation] | None, None)]
    return _extend_struct(msgspec.defstruct("Document", lists, bases=(Document,)), custom_keys[None])


def _extend_struct(base: type[Struct], keys: list[str]) -> Any:
    names = {f"own_{index}": key for index, key in enumerate(keys)}
    fields = [(name, Any, None) for name in names]
    return msgspec.defstruct(base.__name__, fields, bases=(base,), rename=names)
