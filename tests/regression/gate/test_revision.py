"""`--base-rev`, on repositories made here. Each side's number of samples shows whose code it ran."""

import json
import subprocess
import tempfile

import pytest

from formatbench.errors import InputError
from formatbench.regression.gate.loader_process import LoaderSpec
from formatbench.regression.gate.paired import GateSettings, run_gate
from formatbench.regression.gate.revision import checkout_revision, find_shared_copies

LOADER = """
from pathlib import Path
{}
def make():
    return [[0] * int(Path("data/size").read_text())] * BATCHES
"""
IMPORTS = "from project.settings import BATCHES"
# What setuptools installs for an editable project that is not in its own directory.
FINDER = """
import importlib.util, sys
class Finder:
    def find_spec(self, name, path, target=None):
        return importlib.util.spec_from_file_location(name, {!r}) if name == "project" else None
sys.meta_path.append(Finder())
"""


def run_git(*arguments):
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    subprocess.run(["git", *identity, *arguments], check=True, capture_output=True)


def write_files(directory, files):
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)


def snapshot_files(directory):
    return {
        path: (path.stat().st_mtime_ns, path.read_bytes()) for path in directory.rglob("*") if path.is_file()
    }


@pytest.fixture
def repository(tmp_path, monkeypatch):
    """The commit has 10 batches and the working tree 7. The data is ignored by git."""
    directory = tmp_path / "repository"
    files = {"load.py": LOADER.format(IMPORTS), "src/project/settings.py": "BATCHES = 10", "data/size": "3"}
    write_files(directory, {**files, "src/project/__init__.py": "", ".gitignore": "data"})
    monkeypatch.chdir(directory)
    monkeypatch.setenv("PYTHONPATH", str(directory / "src"))
    (tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "scratch"))
    for command in (["init"], ["add", "."], ["commit", "-m", "First"]):
        run_git(*command)
    write_files(directory, {"src/project/settings.py": "BATCHES = 7"})
    return directory


def run_gate_against_head(target):
    head = LoaderSpec(target)
    with checkout_revision(head, "HEAD") as base:
        return run_gate(base, head, GateSettings(seconds=0.005, budget_seconds=0))


@pytest.mark.parametrize("target", ["load.py:make", "load:make", "{}/load.py:make", "untracked.py:make"])
@pytest.mark.slow
def test_the_base_runs_its_own_code_on_shared_data_and_nothing_is_touched(repository, target):
    write_files(repository, {"untracked.py": LOADER.format(IMPORTS)})
    before = snapshot_files(repository)
    reason = run_gate_against_head(target.format(repository)).decision.reason
    assert reason == "An epoch of the base has 30 samples, and one of the head has 21."
    assert snapshot_files(repository) == before
    assert not list((repository.parent / "scratch").iterdir())


def test_an_editable_installs_finder_does_not_lead_the_base_to_the_heads_code(repository, monkeypatch):
    site = repository.parent / "site"
    write_files(site, {"sitecustomize.py": FINDER.format(str(repository / "src/project/__init__.py"))})
    monkeypatch.setenv("PYTHONPATH", str(site))
    assert "base has 30 samples" in run_gate_against_head("load:make").decision.reason


def test_a_base_that_imports_from_the_working_tree_is_not_comparable(repository):
    path = str(repository / "src/project/settings.py")
    by_path = (
        "import importlib.util as util, sys\n"
        f"spec = util.spec_from_file_location('s', {path!r})\n"
        "s = sys.modules['s'] = util.module_from_spec(spec); spec.loader.exec_module(s); BATCHES = s.BATCHES"
    )
    write_files(repository, {"other.py": LOADER.format(by_path)})
    assert (
        "imported src/project/settings.py from the working tree"
        in run_gate_against_head("other:make").decision.reason
    )


@pytest.mark.parametrize(
    ("text", "message"), [("", "No file that"), (" # new", "changed: src/project/settings.py")]
)
def test_changed_imported_files_are_reported(repository, text, message):
    write_files(repository, {"src/project/settings.py": "BATCHES = 10" + text})
    assert message in run_gate_against_head("load:make").notes[0]


@pytest.mark.parametrize("site", ["../site", ".venv/site"])
@pytest.mark.parametrize("installed", ["BATCHES = 7", "BATCHES = 5"])
def test_an_installed_copy_that_both_sides_import_is_not_comparable(repository, monkeypatch, site, installed):
    write_files(repository / site, {"project/__init__.py": "", "project/settings.py": installed})
    monkeypatch.setenv("PYTHONPATH", str((repository / site).resolve()))
    decision = run_gate_against_head("load:make").decision
    assert (decision.outcome, "an installed copy" in decision.reason) == ("not comparable", True)


@pytest.mark.parametrize("editable", [False, True])
def test_an_installed_extension_module_of_the_project_is_a_copy(repository, editable):
    site, origin = (
        repository.parent / "site",
        {"url": repository.as_uri(), "dir_info": {"editable": editable}},
    )
    records = {"RECORD": "fast.so,,", "METADATA": "Name: fast", "direct_url.json": json.dumps(origin)}
    write_files(site, {"fast.so": "", "other.so": ""})
    write_files(site / "fast-1.dist-info", records)
    write_files(repository, {"pyproject.toml": ""})
    run_git("add", "pyproject.toml")
    imported = [str(site / "fast.so"), str(site / "other.so")]
    assert find_shared_copies(imported, imported, repository) == ([] if editable else [site / "fast.so"])


def test_a_library_that_only_shares_a_name_with_a_tracked_module_is_no_copy(repository, monkeypatch):
    write_files(repository.parent / "site", {"library.py": "BATCHES = 4"})
    files = {
        "scripts/library.py": "x = 1",
        "src/signal.py": "",
        "other.py": LOADER.format("from library import *"),
    }
    write_files(repository, files)
    run_git("add", "scripts", "src/signal.py")
    monkeypatch.setenv("PYTHONPATH", str(repository.parent / "site"))
    assert run_gate_against_head("other:make").decision.outcome == "undecided"


def test_a_loader_that_the_base_lacks_is_not_comparable(repository):
    write_files(repository, {"new.py": LOADER.format(IMPORTS)})
    run_git("add", "new.py")
    decision = run_gate_against_head("new.py:make").decision
    assert (decision.outcome, "there is no file new.py" in decision.reason) == ("not comparable", True)


@pytest.mark.parametrize("revision", ["nowhere", "--all", ""])
def test_an_unknown_revision_is_bad_input(repository, revision):
    with (
        pytest.raises(InputError, match="names no commit"),
        checkout_revision(LoaderSpec("load:make"), revision),
    ):
        pass
