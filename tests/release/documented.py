"""Match the lines of the public surface against the code that the manual and the changelog show."""

import re

GENERATED_PAGES = ("reference.md",)
# These components of a dotted path are notation, not names that users write.
PLACEHOLDERS = ("formatbench", "source_options", "SOURCE", "N", "X", "TEXT", "true", "false")
CODE = re.compile(r"^ *```.*?^ *```|`[^`\n]+`", re.DOTALL | re.MULTILINE)


def extract_code_words(markdown):
    """Return the names and flags in the code spans and blocks of `markdown`. `--a-b` also gives `a_b`."""
    code = " ".join(CODE.findall(markdown))
    flags = re.findall(r"(?<![\w-])--?[a-z][\w-]*", code)
    keywords = [flag.lstrip("-").replace("-", "_") for flag in flags]
    return {*re.findall(r"\w+", code), *re.findall(r"\w[\w-]*", code), *flags, *keywords}


def read_manual(root):
    """Return the code words of each hand-written user page in the checkout at `root`."""
    pages = [root / "README.md"]
    pages += [page for name in ("docs", "formats", "datasets") for page in (root / name).rglob("*.md")]
    texts = [page.read_text() for page in pages if page.name not in GENERATED_PAGES]
    texts += [f"```\n{example.read_text()}\n```" for example in root.glob("formats/*/*.py")]
    return [extract_code_words(text) for text in texts]


def read_upgrade_words(changelog):
    """Return the code words of the newest release's entries in `changelog` that have an upgrade step."""
    entries = re.split(r"^(?=- |#)", changelog.split("\n## ")[1], flags=re.MULTILINE)
    return {word for entry in entries if "**Upgrade:**" in entry for word in extract_code_words(entry)}


def extract_names(part, line):
    """Return the names in a `line` of the pinned file `part`, outermost first."""
    if part in ("python", "torch"):
        path, _, predicate = line.partition(" ")
        detail = r"(?:takes|defaults|requires|is a) (?!any |argument )(?:the method )?(\w+)"
        names = re.findall(r"\w+", path) + re.findall(f"^{detail}", predicate)
    elif part == "commands":
        line = re.sub(r"(takes|requires|may be) |argument \d|VALUE|many times|for --.*", "", line)
        names = line.split()
    elif part == "json":
        path, _, value = line.partition(": ")[2].partition(" may be ")
        names = re.findall(r"\w+", path) + re.findall(r'^"(.*)"$', value)
    elif part == "exit-codes":
        names = [line.split()[1], line.split()[-1]]
    elif part == "csv":
        names = line.split()[-1:]
    else:
        names = re.findall(r"\w+", line.removeprefix("entry-point group "))
    return tuple(name for name in names if name not in PLACEHOLDERS and not name.endswith("__"))


def select_documented(part, lines, pages):
    """Return those `lines` of `part` that `pages`, the result of `read_manual`, show."""
    words = set().union(*pages)

    def is_documented(line):
        if part == "exit-codes":
            return True
        # An unpinned requirement would count as a new one.
        line = line.partition(" requires ")[0]
        names = extract_names(part, line)
        if part not in ("python", "torch") or len(names) < 2:
            return words.issuperset(names)
        if " " not in line:
            # The manual shows a member on an instance, often without the name of its class.
            return names[-1] in words
        is_flag = len(names) == 2 and names[0] in words and f"--{names[1].replace('_', '-')}" in words
        return is_flag or any(page.issuperset(names[-2:]) for page in pages)

    return set(filter(is_documented, lines))


def has_upgrade_step(part, line, current_lines, upgrade_words):
    """Return whether `upgrade_words` has the innermost name of `line`, or an outer one that was removed."""
    names = extract_names(part, line)
    current_names = {extract_names(part, each) for each in current_lines}
    return any(
        name in upgrade_words
        and (depth == len(names) or all(each[:depth] != names[:depth] for each in current_names))
        for depth, name in enumerate(names, 1)
    )
