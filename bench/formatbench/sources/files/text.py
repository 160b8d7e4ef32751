"""Read annotation files as text, and parse the numbers in them."""

import json
import math
import os
import re
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import charset_normalizer
import msgspec
import yaml

from formatbench.errors import InputError
from formatbench.sources.files.file_types import describe_non_data

# The limit for a per-image annotation file or a class list. The largest real ones are under 2 MB.
MAX_SMALL_FILE_BYTES = 8 << 20
# Annotations nest about five deep.
MAX_DEPTH = 64
# The limit after expanding aliases. The class names of ImageNet-21k take 44,000 values.
MAX_YAML_VALUES = 500_000

CLASS_LIST_FILE_NAMES = ("classes.txt", "_classes.txt", "labels.txt", "names.txt", "predefined_classes.txt")

_AMBIGUOUS_NUMBER = re.compile(r"-?[1-9]\d{0,2}([.,])\d{3}")
_STRING_OR_NON_FINITE = re.compile(rb'(?s)("(?:[^"\\]++|\\.)*+"?)|NaN|-?Infinity')
FLOAT32_MAX = 3.4e38


def read_bytes(path: Path, limit: int | None = MAX_SMALL_FILE_BYTES) -> bytes:
    with open(path, "rb", buffering=0) as file:
        if limit and os.fstat(file.fileno()).st_size > limit:
            raise InputError(f"{path} is over {limit >> 20} MiB, the limit for this kind of annotation file.")
        data = file.read()
    if cause := describe_non_data(data):
        raise InputError(f"{path} is {cause}.")
    return data


def decode_text(data: bytes, path: Path, code_page: str = "cp1252") -> str:
    """Decode `data`, the content of `path`, by its byte-order mark, as UTF-8, or else as `code_page`."""
    # With a one-character sample the library does no statistical detection, which misreads short files.
    match = charset_normalizer.from_bytes(
        data, 1, 1, math.inf, ["utf_8", "utf_16", "utf_32", code_page], preemptive_behaviour=False
    ).best()
    if match is None:
        raise InputError(f"{path} is not text in UTF-8, UTF-16 or {code_page}. Save it as UTF-8.")
    return normalize_text(str(match))


def normalize_text(text: str) -> str:
    """Return `text` in NFC with no-break spaces replaced, so that visually equal class names are equal."""
    return unicodedata.normalize("NFC", text).replace("\xa0", " ")


def to_class_name(value: object) -> str:
    """Return the class name for a JSON `value`: ` cat ` gives `cat`, and 3.0 gives `3`."""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return normalize_text(str(value)).strip()


def read_text(path: Path, limit: int | None = MAX_SMALL_FILE_BYTES) -> str:
    return decode_text(read_bytes(path, limit), path)


def stream_lines(path: Path) -> Iterator[str]:
    """Yield the lines of `path`, of any size, each ending in a line feed."""
    for line in re.finditer(r"(?=.|\n)([^\r\n]*)(?:\r\n?|\n|$)", read_text(path, None)):
        yield line[1] + "\n"


def read_lines(path: Path, limit: int | None = MAX_SMALL_FILE_BYTES) -> list[tuple[int, str]]:
    """Return the line number and stripped text of each line, except blank lines and comments."""
    lines = enumerate((line.strip() for line in read_text(path, limit).splitlines()), 1)
    return [(line_number, line) for line_number, line in lines if line and not line.startswith("#")]


def read_class_names(path: Path) -> dict[int, str]:
    """Return the class names in `path`, one per line. `#` is no comment: it is a class in OCR datasets."""
    return dict(enumerate(filter(None, map(str.strip, read_text(path).splitlines()))))


def parse_yaml(text: str, path: Path | str) -> dict[str, Any]:
    """Parse the mapping in `text`, the content of `path`. Top-level keys are converted to lowercase."""
    try:
        _check_yaml_limits(text, path)
        # This loader keeps every value as text, so that a class called `no` or `007` stays so.
        document = yaml.load(text, yaml.BaseLoader)
    except yaml.YAMLError as error:
        cause = " ".join(str(error).replace('in "<unicode string>",', "at").split())
        raise InputError(f"{path} is not valid YAML: {cause}") from None
    items = document.items() if isinstance(document, dict) else ()
    return {key.strip().lower(): value for key, value in items}


def _check_yaml_limits(text: str, path: Path | str) -> None:
    value_count = 0
    anchor_sizes: dict[str | None, int] = {}
    open_collections: list[tuple[str | None, int]] = []
    for event in yaml.parse(text, yaml.BaseLoader):
        value_count += anchor_sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if isinstance(event, yaml.CollectionStartEvent):
            open_collections.append((event.anchor, value_count))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = open_collections.pop()
            anchor_sizes[anchor] = value_count - start
        if len(open_collections) > MAX_DEPTH:
            raise InputError(f"{path} is nested over {MAX_DEPTH} deep, which is the limit.")
        if value_count > MAX_YAML_VALUES:
            raise InputError(f"{path} has over {MAX_YAML_VALUES:,} values once its aliases are expanded.")


def decode_json(text: str | bytes, value_type: Any = Any, strict: bool = True) -> Any:
    """Decode `text` to `value_type`. The NaN and Infinity that Python's `json` writes are read as null."""
    try:
        return msgspec.json.decode(text, type=value_type, strict=strict)
    except msgspec.ValidationError:
        raise
    except msgspec.DecodeError:
        data = text.encode() if isinstance(text, str) else text
        data = _STRING_OR_NON_FINITE.sub(lambda match: match[1] or b"null", data)
        return msgspec.json.decode(data, type=value_type, strict=strict)


@contextmanager
def translate_json_errors(error_context: object, layout: str) -> Iterator[None]:
    """Convert a JSON parsing failure into an `InputError` that names `error_context` and the cause."""
    try:
        yield
    except msgspec.ValidationError as error:
        raise InputError(f"{error_context} is not valid {layout}: {error}. Fix that entry.") from None
    except (msgspec.DecodeError, json.JSONDecodeError) as error:
        if "truncated" in str(error):
            raise InputError(f"{error_context} is truncated JSON. Download it again.") from None
        raise InputError(f"{error_context}: {error}. JSON has no comments or trailing commas.") from None
    except RecursionError:
        raise InputError(f"{error_context} is nested too deeply to be annotations.") from None


def find_ambiguous_separator(text: str) -> str | None:
    """Return the mark in a number such as 1,024 or 1.024, which may be a decimal or thousands separator."""
    return match[1] if (match := _AMBIGUOUS_NUMBER.fullmatch(text.strip())) else None


def parse_coordinate(text: str) -> float:
    """Parse `text`, with a decimal point or comma. Raise `ValueError` unless it is finite in float32."""
    value = float(text.replace(",", "."))
    if not abs(value) < FLOAT32_MAX:
        raise ValueError(text)
    return value
