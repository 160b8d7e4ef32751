"""A store: one dataset in one format, in a directory with a manifest."""

import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

from formatbench.core.batch import Batch
from formatbench.core.columns import Indices
from formatbench.core.sample import STREAM_BYTES, STREAM_SAMPLES
from formatbench.core.schema import FORMS, Form, Schema
from formatbench.core.schema_builder import SchemaBuilder
from formatbench.errors import DamagedError, InputError
from formatbench.formats.base import Format, Reader
from formatbench.formats.registry import build_format, get_options
from formatbench.images.spec import DEFAULT_IMAGE_SPEC, ImageSpec, Loss
from formatbench.storage.factory import create_location
from formatbench.storage.local.location import LocalLocation
from formatbench.storage.location import Location
from formatbench.storage.remote.staging import stage_download, stage_upload
from formatbench.storage.sync import create_partial_path, sync_file, sync_tree
from formatbench.stores.manifest import MANIFEST_VERSION, Manifest, read_manifest, write_manifest

type _StorePath = str | os.PathLike[str] | Location


@dataclass(frozen=True)
class Store:
    """A store's location, manifest and format. It has no open files, so it can be sent to another process."""

    location: Location
    manifest: Manifest
    format: Format

    @classmethod
    def load(cls, path_or_url: _StorePath, format: Format | str | None = None) -> Store:
        """Load the store at `path_or_url`. If a `file.py:Class` format wrote it, pass that as `format`."""
        location = create_location(path_or_url)
        manifest = read_manifest(location)
        if format is None and ".py:" in manifest.format:
            raise InputError(
                f"{location} was written by {manifest.format}, and a manifest is never trusted to name code "
                "to run. In Python, name it yourself with format=. For a command, install that format as a "
                "plug-in, and write the store with it."
            )
        if isinstance(format, str):
            class_name = format.partition(".py:")[2]
            if not manifest.format.endswith(f".py:{class_name}"):
                raise InputError(
                    f"{location} was written by {manifest.format}, not by {format}. "
                    "format= is only for the file.py:Class that wrote a store, without its options."
                )
            format = build_format(os.path.abspath(os.path.expanduser(format)), manifest.options)
        return cls(location, manifest, format or build_format(manifest.format, manifest.options))

    @property
    def schema(self) -> Schema:
        return self.manifest.schema

    @property
    def requires_download(self) -> bool:
        """Whether opening downloads the whole store: it is remote, and its format needs local files."""
        return self.location.path is None and not self.format.abilities.remote

    def open(self) -> Reader:
        if self.requires_download:
            return _LocalCopyReader(self)
        return self.format.open(self.location, self.schema)

    @contextmanager
    def download(self) -> Iterator[Store]:
        """Yield a copy of this store in a temporary directory."""
        with stage_download(self.location) as location:
            yield Store(location, self.manifest, self.format)

    def iter_batches(self, batch_size: int | None = None) -> Iterator[Batch]:
        """Yield all samples in order, by default a few MB per batch. A batch is valid until the next one."""
        batch_size = batch_size or compute_stream_batch_size(self.schema.payload_bytes, self.schema.samples)
        with self.open() as reader:
            yield from reader.scan(reader.parts, batch_size)

    def check_fingerprint(self, builder: SchemaBuilder) -> None:
        """Raise `DamagedError` unless the samples added to `builder` match the manifest's fingerprints."""
        expected = self.schema.extras_fingerprint
        fingerprint = builder.compute_fingerprint(self.schema.apply_exif, self.schema.pixel_ranges)
        is_intact = fingerprint == self.manifest.fingerprint
        if not is_intact or (expected and expected != builder.build_schema().extras_fingerprint):
            raise DamagedError(
                f"{self.location}: its samples no longer match the fingerprint in its manifest. "
                "Copy or write the store again."
            )


class DelegatingReader(Reader):
    """Delegates to `_reader` every method that a subclass does not override."""

    _reader: Reader

    @property
    def parts(self) -> Sequence[range]:
        return self._reader.parts

    def scan(self, parts: Sequence[range], batch_size: int) -> Iterator[Batch]:
        return self._reader.scan(parts, batch_size)

    def take(self, indices: Indices) -> Batch:
        return self._reader.take(indices)

    def close(self) -> None:
        self._reader.close()


class _LocalCopyReader(DelegatingReader):
    """Reads a copy of a remote store in a temporary directory, which `close` deletes."""

    def __init__(self, store: Store) -> None:
        with ExitStack() as stack:
            copy = stack.enter_context(store.download())
            self._reader = stack.enter_context(store.format.open(copy.location, store.schema))
            self._stack = stack.pop_all()
        self.reuses_buffers = self._reader.reuses_buffers

    def close(self) -> None:
        self._stack.close()


def compute_stream_batch_size(total_bytes: int, sample_count: int) -> int:
    """Return the number of samples in a batch of about `STREAM_BYTES`."""
    return max(1, min(STREAM_SAMPLES, STREAM_BYTES * sample_count // max(total_bytes, 1)))


def resolve_image_spec(
    format: Format, source_form: Form, images: ImageSpec = DEFAULT_IMAGE_SPEC
) -> ImageSpec:
    """Return `images` with the form that `format` stores: the requested one, or nearest to `source_form`."""
    forms = format.abilities.forms
    if format.form is not None and format.form not in forms:
        raise InputError(f"it holds the {' or '.join(forms)} form, not {format.form}.")
    needs_encoding = images.codec or images.restarts
    if needs_encoding and ("encoded" not in forms or format.form not in (None, "encoded")):
        raise InputError(
            f"the {format.form or ' or '.join(forms)} form has no codec, quality, chroma or restarts."
        )
    # A tie goes to the later form, since converting to an earlier one is lossy.
    source_index = FORMS.index(source_form)
    nearest = min(forms, key=lambda form: (abs(FORMS.index(form) - source_index), -FORMS.index(form)))
    return msgspec.structs.replace(images, form="encoded" if needs_encoding else format.form or nearest)


def plan_manifest(name: str, format: Format, source: Manifest) -> tuple[Format, Manifest]:
    """Return the resolved `format`, registered as `name`, and the manifest of its store of `source`."""
    schema = source.schema
    format = replace(format, form=schema.form).resolve(schema)
    rounding_losses = tuple(
        Loss("round", f"{field.name} rounded by up to {format.tolerance(field):.2g} of their value")
        for field in schema.fields
        if format.tolerance(field)
    )
    losses, options = source.losses + rounding_losses, get_options(format)
    return format, msgspec.structs.replace(
        source, formatbench_store=MANIFEST_VERSION, format=name, options=options, losses=losses
    )


@contextmanager
def create_directory_atomically(directory: Path) -> Iterator[Path]:
    """Yield a hidden directory, which is renamed to `directory` on success and removed on an exception."""
    temporary_directory = create_partial_path(directory)
    temporary_directory.mkdir()
    try:
        yield temporary_directory
        temporary_directory.rename(directory)
        sync_file(directory.parent)
    finally:
        shutil.rmtree(temporary_directory, ignore_errors=True)


def write_store(
    path_or_url: _StorePath, format: Format, manifest: Manifest, batches: Iterable[Batch]
) -> Store:
    """Write a new store without checksums. It appears atomically, and is durable on return."""
    location, manifest = create_location(path_or_url), msgspec.structs.replace(manifest, checksums=None)
    if location.path is None:
        from formatbench.storage.remote.location import RemoteLocation

        # Object storage has no rename, so the manifest is written last and commits the store.
        with RemoteLocation(location.url).write_with_rollback() as target:
            with nullcontext(target) if format.abilities.remote else stage_upload(target) as write_location:
                format.write(write_location, manifest.schema, batches)
            write_manifest(target, manifest)
    else:
        with create_directory_atomically(location.path) as temporary_directory:
            format.write(temporary_location := LocalLocation(temporary_directory), manifest.schema, batches)
            write_manifest(temporary_location, manifest)
            sync_tree(temporary_directory)
    return Store(location, manifest, format)
