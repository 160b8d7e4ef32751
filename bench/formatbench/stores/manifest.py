"""`manifest.json`: the versioned metadata file of a store."""

import json
import math
import re
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path

import msgspec
import numpy as np
from crc32c import crc32c

from formatbench.core.schema import CORE_FIELDS, Field, Schema
from formatbench.errors import DamagedError, InputError
from formatbench.formats.registry import Option
from formatbench.images.spec import ImageSpec, Loss
from formatbench.storage.factory import create_location
from formatbench.storage.local.location import LocalLocation
from formatbench.storage.location import Location
from formatbench.stores.migrations import migrate_manifest

MANIFEST_NAME = "manifest.json"
MANIFEST_VERSION = 3
_OPTIONAL_KEYS = ("losses", "image_spec", "skipped", "checksums")
# In a manifest with checksums, the last key holds the CRC-32C of all the bytes before it.
_MANIFEST_CHECKSUM_PATTERN = re.compile(rb'(.*),"manifest_crc32c":(\d+)\}\n', re.DOTALL)


class Checksums(msgspec.Struct, frozen=True):
    """The CRC-32C of each section of `manifest.checksums`. `stores/checksums.py` has its layout."""

    samples: int
    files: int


class Skipped(msgspec.Struct, frozen=True):
    """The samples, annotations or shards of a source that were left out for one reason."""

    reason: str
    count: int
    examples: tuple[str, ...]
    """The names of the first 100."""
    box_count: int = 0
    remedy: str = ""


class Manifest(msgspec.Struct, frozen=True, kw_only=True):
    formatbench_store: int = MANIFEST_VERSION
    format: str
    options: dict[str, Option]
    """The resolved value of every format option."""
    dataset: str
    fingerprint: str
    """A hash of the samples that were passed to the format."""
    schema: Schema
    losses: tuple[Loss, ...] = ()
    """Each lossy step between the source and this store."""
    image_spec: ImageSpec | None = None
    """The requested sizes and codec, if any."""
    skipped: tuple[Skipped, ...] = ()
    """What `--skip-invalid` left out."""
    checksums: Checksums | None = None
    """None in the stores of the first release, and in a benchmark's stores that no loader reads."""

    @property
    def lossy(self) -> tuple[str, ...]:
        """The description of each of `losses`."""
        return tuple(loss.description for loss in self.losses)


class _Version(msgspec.Struct):
    formatbench_store: int


def write_manifest(location: Location, manifest: Manifest) -> None:
    # Unused keys are omitted, since `compare` requires the exact size of a store to stay the same.
    entries = msgspec.to_builtins(manifest).items()
    content = {key: value for key, value in entries if value or key not in _OPTIONAL_KEYS}
    data = json.dumps(content, separators=(",", ":")).encode()
    if manifest.checksums:
        data = b'%s,"manifest_crc32c":%d}' % (data[:-1], crc32c(data[:-1]))
    location.write_file(MANIFEST_NAME, data + b"\n")


def verify_manifest_checksum(location: Location) -> None:
    """Raise `DamagedError` if the manifest at `location` has a checksum and does not match it."""
    data = _read_manifest_bytes(location)
    if match := _MANIFEST_CHECKSUM_PATTERN.fullmatch(data):
        is_corrupt = crc32c(match[1]) != int(match[2])
    else:
        is_corrupt = b'"manifest_crc32c":' in data or b'"checksums":{"samples":' in data
    if is_corrupt:
        raise DamagedError(f"{location}/{MANIFEST_NAME} fails its checksum. Copy or write the store again.")


def has_manifest(location: Location) -> bool:
    """Return whether `location` has a store's manifest. Other tools write a `manifest.json` too."""
    try:
        with location.open(MANIFEST_NAME) as file:
            return b'"formatbench_store"' in file.read(1 << 16)
    except DamagedError, NotADirectoryError, IsADirectoryError:
        return False


def is_store(directory: Path) -> bool:
    return (directory / MANIFEST_NAME).is_file() and has_manifest(LocalLocation(directory))


def check_manifest_not_truncated(directory: Path) -> None:
    """Raise `DamagedError` for a truncated manifest, whose store would be mistaken for another layout."""
    if (path := directory / MANIFEST_NAME).is_file():
        with path.open("rb") as file:
            prefix = file.read(1 << 16).rstrip(b"\0")
        if b'{"formatbench_store"'.startswith(prefix):
            raise DamagedError(
                f"{path} is empty or truncated. If this is a store, copy or write it again. "
                "If not, remove that file or pass --layout."
            )


def find_remote_store(url: str) -> Location | None:
    """Return the location of the store whose prefix or manifest is `url`, or None if there is none."""
    location = create_location(url.removesuffix(f"/{MANIFEST_NAME}"))
    return location if "*" not in url and has_manifest(location) else None


def _derive_type(field: Field, schema: Schema) -> tuple[str, str, tuple[int, ...]]:
    """Return the kind, dtype and shape that `field.meaning` requires."""
    field_spec = field.meaning
    if not field.declared and field.name not in CORE_FIELDS:
        return field.kind, field.dtype, field.shape
    if field_spec.content_type == "numbers":
        return "fixed" if field_spec.per == "sample" else "ragged", field_spec.dtype, field_spec.shape
    is_decoded_mask = field_spec.role == "mask" and schema.form != "encoded"
    return "ragged", field_spec.dtype if is_decoded_mask else "uint8", ()


def _iter_validation_errors(manifest: Manifest) -> Iterator[str]:
    """Yield each violation of the invariants that readers assume and that the types cannot express."""
    schema = manifest.schema
    fields = {field.name: field for field in schema.fields}
    if len(fields) < len(schema.fields):
        yield "it lists a field twice"
    yield from (f"it lists no {name} field" for name in CORE_FIELDS if name not in fields)
    for field in schema.fields:
        if np.dtype(field.dtype).kind not in "biuf":
            yield f"the type of {field.name} is not a number"
        counts = schema.samples, field.total, field.longest, field.items, *field.shape
        if min(counts) < 0 or max(counts) > sys.maxsize:
            yield "it holds an impossible count"
        if field.kind == "fixed" and field.total != schema.samples:
            yield f"it counts {schema.samples:,} samples, but {field.total:,} of {field.name}"
        if field.name != "image" and (field.kind, field.dtype, field.shape) != _derive_type(field, schema):
            yield f"the type of {field.name} is wrong"
        if any(sorted(order) != list(range(math.prod(field.shape[:1]))) for order in field.meaning.flips):
            yield f"the flipped order of {field.name} is wrong"
    image = fields["image"]
    if manifest.options.get("form") not in (None, schema.form):
        yield "it names two forms"
    if (
        image.dtype != ("float32" if schema.form == "tensor" else "uint8")
        or len(image.shape) != (3 if image.kind == "fixed" else 0)
        or (image.kind == "fixed" and schema.form == "encoded")
    ):
        yield f"the type of image does not suit the {schema.form} form"
    if (tensor := schema.tensor) and not (
        min(tensor.height, tensor.width) > 0
        and len(tensor.mean) == len(tensor.std) > 0
        and np.isfinite([*tensor.mean, *tensor.std]).all()
        and min(tensor.std) > 0
    ):
        yield "its tensor settings are impossible"


def _read_manifest_bytes(location: Location) -> bytes:
    try:
        with location.open(MANIFEST_NAME) as file:
            return file.read()
    except DamagedError, NotADirectoryError:
        command = f"formatbench convert {shlex.quote(str(location))} my-store -f raw"
        raise InputError(
            f"{location} is not a store: it has no {MANIFEST_NAME}. "
            f"If it is a dataset, run `{command}`, and pass my-store instead."
        ) from None


def read_manifest(location: Location) -> Manifest:
    path, data = f"{location}/{MANIFEST_NAME}", _read_manifest_bytes(location)
    try:
        content = json.loads(data)
        version = msgspec.convert(content, _Version).formatbench_store
        if version <= MANIFEST_VERSION:
            content = migrate_manifest(content) if version < MANIFEST_VERSION else content
            manifest = msgspec.convert(content, Manifest)
            if problem := next(_iter_validation_errors(manifest), None):
                raise ValueError(problem)
            return manifest
    except (ValueError, TypeError, msgspec.ValidationError, RecursionError) as error:
        raise DamagedError(
            f"{path} is not a store's manifest ({error}). Copy or write the store again."
        ) from None
    raise InputError(f"{path} is version {version}, newer than this formatbench reads. Upgrade it.")
