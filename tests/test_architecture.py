"""What docs/architecture.md promises."""

import ast
import re
from graphlib import CycleError, TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import pytest

from forks import use_fork_server
from runs import run_benchmark

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "bench" / "formatbench"
PAGE = (ROOT / "docs" / "architecture.md").read_text()


def iter_imported_packages(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = [(prefix + alias.name).split(".") for alias in node.names]
            yield from (name[1] for name in names if name[0] == "formatbench" and len(name) > 1)


def test_a_package_imports_only_from_those_above_it():
    order = re.findall(r"^\| `(\w+)(?:/|\.py)` \|", PAGE, re.MULTILINE)
    assert set(order) == {"errors", "type_hints"} | {
        path.parent.name for path in PACKAGE.glob("*/__init__.py")
    }
    upward = [
        (str(path.relative_to(PACKAGE)), imported)
        for position, directory in enumerate(order)
        for path in (PACKAGE / directory).rglob("*.py")
        for imported in iter_imported_packages(path)
        if imported in order[position + 1 :]
    ]
    assert upward == []


def find_import_cycle(package):
    """Return the modules of one import cycle in the directory `package`, or []. Nested imports count."""
    paths = {
        ".".join(path.relative_to(package.parent).with_suffix("").parts).removesuffix(".__init__"): path
        for path in package.rglob("*.py")
    }
    graph = {module: set() for module in paths}
    for module, path in paths.items():
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                graph[module] |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                parent = ".".join(path.relative_to(package.parent).parent.parts)
                source = resolve_name("." * node.level + (node.module or ""), parent)
                names = [f"{source}.{alias.name}" for alias in node.names]
                graph[module] |= {name if name in paths else source for name in names}
    # The root exports lazily: its import statements are for type checkers, and never run.
    graph[package.name] = set()
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        return error.args[1]
    return []


def test_the_package_has_no_import_cycle():
    assert find_import_cycle(PACKAGE) == []


@pytest.mark.parametrize("statement", ["import pkg.a", "from pkg import a", "from .a import name"])
def test_a_cycle_through_a_function_level_import_is_found(tmp_path, statement):
    (package := tmp_path / "pkg").mkdir()
    (package / "a.py").write_text("from pkg.b import load")
    (package / "b.py").write_text(f"def load():\n    {statement}")
    assert set(find_import_cycle(package)) == {"pkg.a", "pkg.b"}


@use_fork_server()
def test_the_example_adapter_works(tmp_path):
    (tmp_path / "npz.py").write_text(re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1])
    result = run_benchmark(tmp_path, formats=(f"{tmp_path}/npz.py:Npz:compress=true",))
    assert {(read.status, len(read.trials)) for read in result.reads} == {("ok", 1)}
