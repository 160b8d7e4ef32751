"""The manual names only pages, commands, flags and options that exist. `examples/` runs its code."""

import re
from urllib.parse import unquote, urlsplit

import pytest
import typer

import formatbench
import manual
import reference
from formatbench.cli.app import app
from formatbench.errors import InputError
from formatbench.formats.registry import list_format_names, parse_storage
from formatbench.formats.spec import FormatSpec
from manual import PAGES, ROOT

ROOT_COMMAND = typer.main.get_command(app)
FLAGS = {
    name: {"--help", *(flag for item in command.params for flag in (*item.opts, *item.secondary_opts))}
    for name, command in {"": ROOT_COMMAND, **ROOT_COMMAND.commands}.items()
}
FLAG = re.compile(r"(?<![\w-])--?[a-z][\w-]*")
# Flags that stand alone in the text, and are other programs'.
OTHER_FLAGS = {
    "--everything",
    "--without-public-data",
    "--afresh",
    "--benchmark-save",
    "--benchmark-autosave",
    "--benchmark-save-data",
}
OTHER_FLAGS |= {
    flag for file in ROOT.glob("bench/[lt]*/*.py") for flag in re.findall(r'"(--[\w-]+)"', file.read_text())
}
every_page = pytest.mark.parametrize("page", PAGES)


def find_link_errors(page, link):
    path = urlsplit(link)
    if path.scheme:
        return
    target = (ROOT / page).parent / unquote(path.path) if path.path else ROOT / page
    if not target.exists():
        yield f"{link}: there is no such file"
    elif (
        path.fragment and target.suffix == ".md" and unquote(path.fragment) not in manual.list_anchors(target)
    ):
        yield f"{link}: there is no such heading"


def find_code_errors(code):
    """Of one command, or of a flag or a format as the text gives it."""
    words = code.split() or [""]
    known, formats = None, re.findall(r"(?:^|\s)-f (\w+:\S+)", code) or re.findall(r"^\w+:\w+=\S+$", code)
    if words[0] == "formatbench" and len(words) > 1:
        known = FLAGS.get("" if words[1].startswith("-") else words[1])
        if known is None and not words[1].isupper():
            yield f"{code}: there is no command {words[1]}"
    elif words[0] in FLAGS and words[0]:
        known = FLAGS[words[0]]
    elif words[0].startswith("--"):
        known = OTHER_FLAGS.union(*FLAGS.values())
    elif words[0] == "make":
        goals = re.findall(r"^(\w+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
        yield from (
            f"{code}: there is no goal {word}" for word in words[1:2] if word.islower() and word not in goals
        )
    if known:
        yield from (f"{code}: there is no flag {flag}" for flag in FLAG.findall(code) if flag not in known)
    for path in re.findall(r"(?<![\w/.])(?:bench|tests)/[\w/.-]*\w", code):
        if not (ROOT / path).exists():
            yield f"{code}: there is no file {path}"
    for text in formats:
        if text.partition(":")[0] in list_format_names() and not re.search(r"=[A-Z…]|\|", text):
            try:
                for variant in FormatSpec.parse(text).list_variants():
                    parse_storage(str(variant))
            except InputError as error:
                yield f"{code}: {error}"


@every_page
def test_links_lead_to_a_file_and_a_heading(page):
    links = [
        item.attrs.get("href") or item.attrs["src"]
        for item in manual.list_inline_tokens(page, "link_open", "image")
    ]
    assert [fault for link in links for fault in find_link_errors(page, link)] == []


@every_page
def test_commands_flags_and_format_options_exist(page):
    codes = [
        *(item.content for item in manual.list_inline_tokens(page, "code_inline")),
        *manual.iter_shell_lines(page),
    ]
    assert [fault for code in codes for fault in find_code_errors(code)] == []


@pytest.mark.parametrize("command", sorted(ROOT_COMMAND.commands))
def test_every_flag_is_in_the_manual(command):
    output = {flag for page in PAGES for flag in FLAG.findall((ROOT / page).read_text(encoding="utf-8"))}
    options = [item for item in ROOT_COMMAND.commands[command].params if item.param_type_name == "option"]
    assert [item.opts for item in options if output.isdisjoint([*item.opts, *item.secondary_opts])] == []


def test_the_reference_is_current_and_whole():
    page = reference.PAGE.read_text(encoding="utf-8")
    assert page == reference.render_page(), "remake it: PYTHONPATH=tests python -m reference"
    assert [name for name in dir(formatbench) if f"### `formatbench.{name}`" not in page] == ["__version__"]


@pytest.mark.parametrize("page", ["README.md", "docs/guides/walkthrough.md"])
def test_the_quoted_answer_is_that_of_the_reference_result(page):
    answer = formatbench.Result(ROOT / "results/bccd-tune.json").verdict.sentences[0]
    assert answer in " ".join((ROOT / page).read_text(encoding="utf-8").split())


@pytest.mark.parametrize(
    "code",
    [
        "formatbench walk",
        "formatbench explain x --quick",
        "explain --quick",
        "--quickly",
        "-f hdf5:compression=rar",
        "raw:colour=red",
        "make tea",
        "python bench/targets/absent.py",
    ],
)
def test_a_wrong_example_is_caught(code):
    assert len(list(find_code_errors(code))) == 1


@pytest.mark.parametrize("link", ["absent.md", "docs/architecture.md#absent", "#absent"])
def test_a_wrong_link_is_caught(link):
    assert len(list(find_link_errors("README.md", link))) == 1
