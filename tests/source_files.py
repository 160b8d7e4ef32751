"""Write small datasets in the layouts that users bring, and read them back."""

import io
import json
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass
from functools import cache

import numpy as np
import pytest
from PIL import Image

from formatbench.collation.python_values import iter_sample_dicts
from formatbench.core.batch import Batch
from formatbench.core.field_roles import to_json_text
from formatbench.core.schema_builder import SchemaBuilder
from formatbench.errors import InputError, UnsupportedError
from formatbench.formats.library import LibraryFormat
from formatbench.formats.registry import list_format_names, load_format_class
from formatbench.images import forms
from formatbench.reports.commands.inspection import iter_sample_entries
from formatbench.sources.dataset import DatasetInfo
from formatbench.sources.open_source import SourceOptions, open_dataset
from samples import KINDS, make_batch, parse_test_format

ENCODINGS = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "utf-16": lambda text: text.encode("utf-16"),
    "latin-1": lambda text: text.encode("latin-1"),
    "blank-lines": lambda text: ("\n" + text.replace("\n", "  \n\n") + "\n").encode(),
}
LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"


def make_random_pixels(width=40, height=20, seed=0, channels=3):
    return np.random.default_rng(seed).integers(0, 256, (height, width, channels), np.uint8)


def make_image_bytes(width=40, height=20, codec="JPEG", seed=0, mode="RGB", orientation=None):
    buffer, save_options = io.BytesIO(), {}
    if orientation is not None:
        save_options["exif"] = Image.Exif()
        save_options["exif"][0x0112] = orientation
    Image.fromarray(make_random_pixels(width, height, seed)).convert(mode).save(buffer, codec, **save_options)
    return buffer.getvalue()


def write_files(root, files):
    """Write `files` (bytes, text or JSON values, by path) under `root`. None writes a 40×20 JPEG."""
    for name, content in files.items():
        content = make_image_bytes() if content is None else content
        content = content if isinstance(content, bytes | str) else json.dumps(content, ensure_ascii=False)
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return root


def make_voc_xml(*objects, filename="", size=(40, 20)):
    box = "<bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax></bndbox>"
    body = "".join(
        f"<object><name>{name}</name>\n{box.format(*coordinates)}</object>\n"
        for name, *coordinates in objects
    )
    coordinates = "<size><width>{}</width><height>{}</height></size>".format(*size)
    return f"<annotation>\n<filename>{filename}</filename>\n{coordinates}\n{body}</annotation>\n"


@dataclass
class ImportResult:
    info: DatasetInfo
    batch: Batch
    rows: list

    @property
    def boxes(self):
        """Each sample's boxes by its name, as (class, xmin, ymin, xmax, ymax)."""
        return {
            row["name"]: [
                (name, *(round(coordinate, 3) for coordinate in box))
                for name, box in zip(row["classes"], row["boxes"], strict=True)
            ]
            for row in self.rows
        }

    @property
    def labels(self):
        return [row["label"] for row in self.rows]

    @property
    def names(self):
        return [row["name"] for row in self.rows]

    @property
    def decoded_images(self):
        return list(
            forms.iter_images(self.batch, self.info.form, self.info.apply_exif, self.info.pixel_ranges)
        )

    def get_field(self, key):
        """Return each sample's value of the extra field `key`, as plain lists."""
        builder = SchemaBuilder(self.info.form, self.info.extras)
        builder.add(self.batch)
        values = [
            sample[key] for sample in iter_sample_dicts(self.batch, builder.build_schema(), self.info.form)
        ]
        return values if "mask" in key else json.loads(to_json_text(values))

    def has_warning(self, substring):
        return any(substring in warning for warning in self.info.warnings)


def import_source(source, **options):
    dataset = open_dataset(str(source), SourceOptions(**options))
    batch = Batch.join(list(dataset.iter_batches()))
    assert batch["id"].tolist() == list(range(len(batch)))
    return ImportResult(dataset.info, batch, list(iter_sample_entries(batch, dataset.info)))


def get_import_error(source, **options):
    with pytest.raises(InputError) as caught:
        import_source(source, **options)
    return str(caught.value)


def run_cli_subprocess(*arguments, setup="pass", **keywords):
    """Run the CLI with `arguments` in a new process, after the Python statement `setup`."""
    code = f"{setup}; from formatbench.cli.app import main; main()"
    process = subprocess.run(
        [sys.executable, "-c", code, *map(str, arguments)], capture_output=True, text=True, **keywords
    )
    assert "Traceback" not in process.stderr, process.stderr
    return process


def list_installed_formats():
    """Return the name of every format whose library is installed."""
    names = []
    for name in list_format_names():
        with suppress(UnsupportedError):
            adapter_class = load_format_class(name)
            if issubclass(adapter_class, LibraryFormat):
                adapter_class.library.load()
            names.append(name)
    return names


_OPTIONS_WITHOUT_CLIPS = ("keys=object-detection", "preset=huggingface", "images=jpeg")


def require_format(text):
    """Skip the test if the library of the `-f` argument `text` is missing. No other error causes a skip."""
    if (name := text.partition(":")[0]) not in list_installed_formats():
        pytest.skip(f"the library of {name} is not installed")


@cache
def list_supported_kinds(text):
    """Return the sample kinds that the format `text` can store without changing their form."""
    forms = parse_test_format(text)[1].abilities.forms
    refuses_clips = text.startswith("float32") or any(option in text for option in _OPTIONS_WITHOUT_CLIPS)
    schemas = {kind: make_batch(kind, 1)[1] for kind in KINDS}
    kinds = [
        kind
        for kind, schema in schemas.items()
        if schema.form in forms and not (refuses_clips and schema.clips)
    ]
    assert kinds, text
    return kinds
