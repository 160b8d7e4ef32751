"""What the last release documented keeps working, unless the changelog gives the upgrade step."""

import pytest

from release import documented, surface

EMPTY_CHANGELOG = "# Changelog\n\n## 2.0\n\n"


@pytest.mark.parametrize(
    "part",
    [pytest.param(part, marks=[pytest.mark.needs(part)] * (part == "torch")) for part in surface.PARTS],
)
def test_nothing_that_is_pinned_has_gone(part):
    pinned = surface.read_pinned(part)
    assert pinned
    changelog = (surface.ROOT / "CHANGELOG.md").read_text()
    assert surface.find_breaks(part, pinned, set(surface.PARTS[part]()), changelog) == []


@pytest.mark.parametrize(
    ("changed", "breaks"),
    [
        (lambda path, size=1, more=None: ..., False),
        (lambda path="here", size=1: ..., False),
        (lambda path: ..., True),
        (lambda file, size=1: ..., True),
        (lambda path, size=2: ..., True),
        (lambda path, *, size=1: ..., True),
        (lambda path, more=None, size=1: ..., True),
        (lambda path, size=1, *, more: ..., True),
    ],
)
def test_a_signature_may_only_grow(changed, breaks):
    before, now = (
        {"f", *surface._describe_signature("f", each)} for each in (lambda path, size=1: ..., changed)
    )
    assert bool(surface.find_breaks("python", before, now, EMPTY_CHANGELOG)) == breaks


@pytest.mark.parametrize(
    ("entries", "is_allowed"),
    [
        ("- `--flip` is removed. **Upgrade:** pass `--mirror`.", True),
        ("- `--flip` is removed.\n  **Upgrade:** pass `--mirror`.", True),
        ("", False),
        ("- `--flip` is removed.", False),
        ("- `--flip` is removed.\n- `--fit` is removed. **Upgrade:** omit it.", False),
        ("- `run` has changed. **Upgrade:** pass `--flip-all`.", False),
        ("## 1.0\n\n- `--flip` is removed. **Upgrade:** pass `--mirror`.", False),
    ],
)
def test_a_removal_needs_an_upgrade_step_that_names_it(entries, is_allowed):
    now = {"formatbench run"}
    before = now | {"formatbench run takes --flip"}
    breaks = surface.find_breaks("commands", before, now, EMPTY_CHANGELOG + entries)
    assert breaks == ([] if is_allowed else ["no longer: formatbench run takes --flip"])


def test_the_upgrade_step_of_a_removed_function_covers_its_parameters():
    before = {"formatbench.load", "formatbench.load takes path at 0", "formatbench.save"}
    changelog = EMPTY_CHANGELOG + "- `load` is removed. **Upgrade:** call `open`."
    assert surface.find_breaks("python", before, set(), changelog) == ["no longer: formatbench.save"]


def test_only_code_on_hand_written_pages_is_pinned(tmp_path):
    (tmp_path / "docs").mkdir()
    (tmp_path / "README.md").write_text("Call `load(path)`, and then save.\n\n```sh\ntool --max-size 1\n```")
    (tmp_path / "docs/reference.md").write_text("`save`, `load(path, mode)`")
    expected = {
        "formatbench.load",
        "formatbench.load takes path at 0",
        "formatbench.load takes max_size at 1",
    }
    lines = expected | {"formatbench.save", "formatbench.load takes mode at 2"}
    assert documented.select_documented("python", lines, documented.read_manual(tmp_path)) == expected
