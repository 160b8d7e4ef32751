"""Input over a limit is rejected, in a process with too little memory to have expanded it."""

import io
import json
import os
import struct
import subprocess
import sys
import zipfile
import zlib

import h5py
import pytest

from source_files import make_image_bytes, write_files

MEMORY_LIMITED_SCRIPT = """
import contextlib, io, json, resource, sys
resource.setrlimit(resource.RLIMIT_DATA, (400 << 20, 400 << 20))
from formatbench.cli.app import main

for source in sys.argv[1:]:
    sys.argv[1:] = "inspect", source
    with contextlib.redirect_stderr(io.StringIO()) as stderr:
        try:
            main()
        except SystemExit as error:
            print(json.dumps([error.code, stderr.getvalue()]))
"""


def make_entity_bomb():
    levels = "".join(f'<!ENTITY e{n} "{f"&e{n - 1};" * 10}">' for n in range(1, 10))
    return f'<!DOCTYPE annotation [<!ENTITY e0 "ha">{levels}]><annotation>&e9;</annotation>'


def make_alias_bomb():
    levels = "".join(f"a{n}: &a{n} [{f'*a{n - 1}, ' * 10}]\n" for n in range(1, 10))
    return f"a0: &a0 [ha]\n{levels}names: *a9\n"


def make_oversized_png():
    data = make_image_bytes(codec="PNG")
    header = b"IHDR" + struct.pack(">II", 13000, 13000) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


def make_zip_bomb():
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a.jpg", bytes(1000))
        archive.filelist[0].file_size = 1 << 31
    return buffer.getvalue()


def make_oversized_hdf5(shape):
    with h5py.File(buffer := io.BytesIO(), "w") as file:
        file.create_dataset("images", shape, "u1", chunks=(1, 8, 8))
    return buffer.getvalue()


YOLO = {"a.jpg": None, "a.txt": "0 0.5 0.5 0.1 0.1"}
CASES = {
    "xml entities": ({"a.jpg": None, "a.xml": make_entity_bomb()}, "declares XML entities"),
    "xml nesting": (
        {"a.jpg": None, "a.xml": "<annotation>" * 100_000 + "</annotation>" * 100_000},
        "64 deep",
    ),
    "yaml aliases": (YOLO | {"data.yaml": make_alias_bomb()}, "aliases are expanded"),
    "yaml nesting": (YOLO | {"data.yaml": "names: " + "[" * 100_000}, "64 deep"),
    "json nesting": ({"a.json": '{"images": [], "x": ' + "[" * 1_000_000}, "nested too deeply"),
    "class number": (YOLO | {"a.txt": "4000000000 0.5 0.5 0.1 0.1"}, "not a class number"),
    "image": ({"a.png": make_oversized_png()}, "160,000,000 pixels"),
    "array image": ({"a.h5": make_oversized_hdf5((2, 90_000, 90_000))}, "160,000,000 pixels"),
    "array length": ({"a.h5": make_oversized_hdf5((10**12, 8, 8))}, "20,000,000"),
    "archive": ({"a.zip": make_zip_bomb()}, "200 times its size"),
}


@pytest.fixture(scope="module")
def errors_by_case(tmp_path_factory):
    """The exit code and the message for each case, from one process."""
    sources = [
        write_files(tmp_path_factory.mktemp("source"), files) / ("a.zip" if case == "archive" else "")
        for case, (files, _) in CASES.items()
    ]
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    output = subprocess.check_output(
        [sys.executable, "-c", MEMORY_LIMITED_SCRIPT, *sources], env=environment, timeout=300
    )
    return dict(zip(CASES, map(json.loads, output.splitlines()), strict=True))


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap on memory")
@pytest.mark.parametrize("case", CASES)
def test_input_is_rejected_within_the_memory_limit(errors_by_case, case):
    code, message = errors_by_case[case]
    assert code == 2
    assert CASES[case][1] in message
