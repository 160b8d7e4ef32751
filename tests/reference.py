"""Make docs/reference.md from the signatures and docstrings of the public names.

    PYTHONPATH=tests python -m reference

It reads the source, so it needs no PyTorch. Members that `release.surface` calls internal are left out.
"""

import ast
import functools
import re
from pathlib import Path

from release.surface import INTERNAL

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs/reference.md"
MODULES = ("formatbench", "formatbench.torch", "formatbench.tfrecord", "formatbench.testing")
FIRST = ("inspect", "tune", "run", "convert", "Result", "Verdict", "Inspection", "Loader", "open", "write")
FIRST += ("Samples",)
# Users are handed these, and never make one.
HANDED = ("Inspection", "Samples", "Schema", "Field", "Location", "RangeReader", "Inventory", "RaggedTensor")
HANDED += ("Verdict",)
WIDTH = 100
SHARED_OPTIONS = "formatbench.api.shared_options"


class OptionRemover(ast.NodeTransformer):
    """Reduce each annotation that declares an option to its plain type."""

    def visit_Subscript(self, node):
        return node.slice.elts[0] if ast.unparse(node.value) == "Annotated" else node

    def visit_arg(self, node):
        if node.annotation and (alias := re.fullmatch(r"shared\.(\w+)", ast.unparse(node.annotation))):
            aliases = (item for item in parse_module(SHARED_OPTIONS).body if isinstance(item, ast.TypeAlias))
            node.annotation = next(item.value for item in aliases if item.name.id == alias[1])
        return self.generic_visit(node)


@functools.cache
def parse_module(module):
    path = ROOT / "bench" / module.replace(".", "/")
    candidates = (path / "__init__.pyi", path / "__init__.py", path.with_suffix(".py"))
    return OptionRemover().visit(ast.parse(next(filter(Path.exists, candidates)).read_text()))


def iter_public_names(module):
    """Each name's definition. A package's stub exports with `import x as x`, and a module with `__all__`."""
    nodes, actual = list(ast.walk(tree := parse_module(module))), {}
    for node in nodes:
        if isinstance(node, ast.ImportFrom):
            home = f"{module}.{node.module}" if node.level else node.module
            actual |= {
                a.name: find_definition(parse_module(home), a.name) for a in node.names if a.asname == a.name
            }
        elif isinstance(node, ast.Assign) and ast.unparse(node).startswith("__all__ = ["):
            actual |= {name: find_definition(tree, name) for name in ast.literal_eval(node.value)}
    order = sorted(
        actual, key=lambda name: (FIRST.index(name) if name in FIRST else len(FIRST), name.lower())
    )
    return {name: actual[name] for name in order}


def find_definition(tree, name):
    """The last of that name, which follows any overloads, or the one that is imported under it."""
    for node in reversed(tree.body):
        if getattr(node, "name", None) == name:
            return node
        if isinstance(node, ast.ImportFrom) and name in (alias.name for alias in node.names):
            return find_definition(parse_module(node.module), name)
    raise LookupError(name)


def format_signature(name, function, returns=True):
    call = ast.parse(f"def f({ast.unparse(function.args)}): ...").body[0].args
    call.args = [item for item in call.args if item.arg not in ("self", "cls")]
    parts, depth = [""], 0
    for piece in ast.unparse(call).split(", "):
        parts[-1] += piece
        depth += sum(map(piece.count, "([")) - sum(map(piece.count, ")]"))
        parts[-1:] = [f"{parts[-1]}, "] if depth else [parts[-1], ""]
    end = f") -> {ast.unparse(function.returns)}" if returns and function.returns else ")"
    end = re.sub(r"'formatbench\.(\w+)'", r"\1", end)
    line = f"{name}({', '.join(parts[:-1])}{end}"
    return line if len(line) <= WIDTH else "\n".join([f"{name}(", *(f"    {p}," for p in parts[:-1]), end])


def format_members(kind, internal=()):
    """A line for each public attribute and method."""
    lines = {}
    for node, after in zip(kind.body, [*kind.body[1:], None], strict=True):
        if isinstance(node, ast.AnnAssign):
            name, shown = ast.unparse(node.target), ast.unparse(node)
            about = ast.literal_eval(after.value) if isinstance(after, ast.Expr) else ""
        elif isinstance(node, ast.FunctionDef):
            name, about = node.name, ast.get_docstring(node) or ""
            shown = format_signature(name, node).replace("\n    ", " ").replace(",\n", "").replace("( ", "(")
            if any("property" in ast.unparse(item) for item in node.decorator_list):
                shown = f"{name}: {ast.unparse(node.returns)}"
        else:
            continue
        if not (name.startswith("_") or name in internal):
            lines[name] = f"- `{shown}`" + (f": {' '.join(about.split())}" if about else "")
    return "\n".join(lines.values())


def format_entry(module, name, node):
    yield f"### `{module}.{name}`"
    if isinstance(node, ast.FunctionDef):
        yield f"```pyi\n{format_signature(name, node)}\n```"
    elif name not in HANDED and any(getattr(item, "name", "") == "__init__" for item in node.body):
        yield f"```pyi\n{format_signature(name, find_definition(node, '__init__'), returns=False)}\n```"
    yield ast.get_docstring(node)
    if isinstance(node, ast.ClassDef):
        bases = [f"`{base}`" for base in map(ast.unparse, node.bases) if base != "ABC"]
        yield bases and f"It extends {' and '.join(bases)}."
        yield format_members(node, INTERNAL.get(f"{module}.{name}", ()))


def format_choices(text):
    """A line for each name in the text that stands for a choice of words."""
    sources = (path.read_text(encoding="utf-8") for path in (ROOT / "bench/formatbench").rglob("*.py"))
    alias = re.compile(r"^type ([A-Z]\w+) = Literal\[([^]]+)]", re.MULTILINE)
    for name, words in sorted({pair for source in sources for pair in alias.findall(source)}):
        if re.search(rf"(: |\[|\| ){name}\b", text) and f".{name}`" not in text:
            yield f"- `{name}`: {', '.join(f'`{word!r}`' for word in ast.literal_eval(f'[{words}]'))}"


def render_page():
    keywords = find_definition(parse_module("formatbench.api.source"), "SourceKeywords")
    blocks = [
        "# Python reference",
        "Every public name. Anything that is not on this page may change. [From Python](python.md) and "
        "[loading](loading.md) show them in use. `tests/reference.py` makes this page from the docstrings.",
        "In the signatures, a `PathOrUrl` is a `str` or a `Path`. A `Size` is `(width, height)`, one number "
        "for both, or text such as `640x480`. `Strings` and `Counts` are one value, a list, or text with "
        "commas. [`SourceKeywords`](#sourcekeywords) and the "
        "[choices of words](#choices), such as `Fit`, are listed last.",
    ]
    for module in MODULES:
        blocks.append(f"## `{module}`")
        blocks += [
            block
            for name, node in iter_public_names(module).items()
            for block in format_entry(module, name, node)
        ]
    blocks += ["## Choices", "\n".join(format_choices("\n".join(filter(None, blocks))))]
    blocks += ["## `SourceKeywords`", "These [describe a source](../datasets/README.md)."]
    return "\n\n".join(filter(None, [*blocks, ast.get_docstring(keywords), format_members(keywords)])) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render_page(), encoding="utf-8")
