"""The pages of the manual, and the code in them."""

import re
import shlex
from functools import cache
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[1]
PAGES = [
    "README.md",
    "CONTRIBUTING.md",
    *sorted(
        str(page.relative_to(ROOT))
        for directory in ("docs", "docs/guides", "formats", "datasets", "results", "reports")
        for page in (ROOT / directory).glob("*.md")
    ),
]


@cache
def parse_page(page):
    return MarkdownIt().enable("table").parse((ROOT / page).read_text(encoding="utf-8"))


def list_inline_tokens(page, *kinds):
    return [child for token in parse_page(page) for child in token.children or () if child.type in kinds]


def list_python_blocks(page):
    return [token.content for token in parse_page(page) if token.type == "fence" and token.info == "python"]


def iter_shell_lines(page):
    """The commands of `sh` blocks, and of unlabelled blocks that start with one, less their comments."""
    blocks = [
        token.content.replace("\\\n", " ")
        for token in parse_page(page)
        if token.type == "fence"
        and (token.info in ("sh", "bash") or (not token.info and re.match(r"formatbench |py", token.content)))
    ]
    lines = (re.sub(r"(^|\s+)# .*", "", line) for block in blocks for line in block.splitlines())
    return [line for line in lines if line.strip()]


def is_synopsis(line):
    """It has placeholders in capitals or brackets, so it can be checked but not run."""
    words = shlex.split(line)
    return any(re.fullmatch(r"\[.*|[A-Z]+(\.json)?(\.\.\.)?|…", word) for word in words) or len(words) < 3


def list_anchors(page):
    """As GitHub makes them."""
    actual, listed = [], parse_page(page)
    for position, token in enumerate(listed):
        if token.type == "heading_open":
            title = "".join(child.content for child in listed[position + 1].children)
            actual.append(re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-"))
    return {f"{name}-{n}" if n else name for name in actual for n in range(actual.count(name))}
