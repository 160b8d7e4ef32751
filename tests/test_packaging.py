"""What a user installs: the source distribution, the wheel built from it, and the Makefile's set-up."""

import os
import shutil
import subprocess
import sys
import tarfile
import zipfile

import pytest

from manual import ROOT

pytestmark = pytest.mark.slow
PYTHON_VERSION = (ROOT / ".python-version").read_text().strip()
NOT_SHIPPED = shutil.ignore_patterns(".*", "__pycache__", "*.so", "*.egg-info")


def build_distribution(kind, directory):
    code = f"from setuptools.build_meta import build_{kind}; build_{kind}('dist')"
    environment = os.environ | {"CC": "no-such-compiler"}
    subprocess.run([sys.executable, "-c", code], cwd=directory, env=environment, check=True)
    (output,) = (directory / "dist").iterdir()
    return output


def list_files(directory):
    return {str(path.relative_to(directory)) for path in directory.rglob("*") if path.is_file()}


def test_the_sdist_holds_the_whole_package_and_its_wheel_all_but_the_c_sources(tmp_path):
    pytest.importorskip("setuptools", minversion="84")
    clone = tmp_path / "clone"
    shutil.copytree(ROOT / "bench", clone / "bench", ignore=NOT_SHIPPED)
    for name in ("pyproject.toml", "setup.py", "MANIFEST.in", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, clone)
    package = list_files(clone / "bench/formatbench")

    with tarfile.open(build_distribution("sdist", clone)) as sdist:
        for member in filter(tarfile.TarInfo.isfile, sdist):
            path = tmp_path / "sdist" / member.name.partition("/")[2]
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(sdist.extractfile(member).read())
    assert list_files(tmp_path / "sdist/bench/formatbench") == package

    with zipfile.ZipFile(build_distribution("wheel", tmp_path / "sdist")) as wheel:
        names = wheel.namelist()
    expected = {f"formatbench/{name}" for name in package if not name.endswith((".c", ".h"))}
    assert {name for name in names if ".dist-info/" not in name} == expected
    assert "formatbench/py.typed" in names
    assert any(name.endswith(".dist-info/licenses/LICENSE") for name in names)


@pytest.mark.needs("make")
@pytest.mark.parametrize("built", [True, False])
def test_make_says_that_it_is_installing_and_whether_the_c_module_is_missing(tmp_path, built):
    shutil.copy(ROOT / "Makefile", tmp_path)
    shutil.copy(ROOT / ".python-version", tmp_path)
    programs = tmp_path / "env/bin"
    programs.mkdir(parents=True)
    for path in (tmp_path / "pyproject.toml", tmp_path / "setup.py", programs / f"pip{PYTHON_VERSION}"):
        path.touch()
    (programs / "python").write_text(f'#!/bin/sh\ncase "$*" in *_native*) exit {int(not built)};; esac\n')
    (programs / "python").chmod(0o755)
    command = ["make", "VENV=env", "env/.installed-photos"]
    alone = {"PATH": os.environ["PATH"]}
    output = subprocess.run(command, cwd=tmp_path, env=alone, check=True, capture_output=True, text=True)
    assert "Installing into env" in output.stdout
    assert ("install a C compiler and Python's headers, and delete env." in output.stderr) is not built


@pytest.mark.needs("make")
@pytest.mark.parametrize("python", ["no-such-python", "false"])
def test_make_says_how_to_get_a_missing_python(tmp_path, python):
    for name in ("Makefile", ".python-version", "pyproject.toml", "setup.py"):
        shutil.copy(ROOT / name, tmp_path)
    command, environment = ["make", "run", f"PYTHON={python}"], {"PATH": os.environ["PATH"]}
    completed = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert completed.returncode != 0
    assert f"uv python install {PYTHON_VERSION}" in completed.stderr.splitlines()[0]
    assert not (tmp_path / ".venv").exists()
