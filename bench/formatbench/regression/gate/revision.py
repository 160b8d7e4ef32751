"""Check out a revision of the user's repository in a temporary directory, without changing the repository."""

import filecmp
import os
import subprocess
import sys
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from importlib import metadata
from pathlib import Path

from formatbench.errors import InputError
from formatbench.regression.gate.loader_process import LoaderSpec
from formatbench.storage.scratch import create_scratch_directory

_SOURCE_DIRECTORIES = ("src", "lib", "python")
_PROJECT_FILES = ("pyproject.toml", "setup.py")


@contextmanager
def checkout_revision(loader: LoaderSpec, revision: str) -> Iterator[LoaderSpec]:
    """Yield `loader`, set to run in a checkout of `revision`. Untracked files are shared through symlinks."""
    current_directory = Path.cwd().resolve()
    no_repository_message = f"--base-rev needs a git repository, and {current_directory} is not in one"
    top_level = _run_git(current_directory, no_repository_message, "rev-parse", "--show-toplevel")
    tree = Path(top_level.rstrip("\n")).resolve()
    no_commit_message = f"--base-rev {revision} names no commit in {tree}. In a shallow clone, fetch it first"
    arguments = "rev-parse", "-q", "--verify", "--end-of-options", f"{revision}^{{commit}}"
    commit = _run_git(tree, no_commit_message, *arguments).strip()
    with create_scratch_directory() as scratch:
        checkout = scratch.resolve() / "base" / (tree.name or "checkout")
        checkout.mkdir(parents=True)
        # A private index leaves nothing in .git if this process is killed, unlike `git worktree`.
        checkout_message, index = f"--base-rev {revision} cannot be checked out", f"{checkout}.index"
        _run_git(tree, checkout_message, "-c", "core.splitIndex=false", "read-tree", commit, index=index)
        _run_git(tree, checkout_message, "checkout-index", "--all", f"--prefix={checkout}/", index=index)
        untracked = _run_git(tree, checkout_message, "ls-files", "-z", "--others", "--directory")
        _link_untracked(tree, checkout, untracked)
        directory = checkout / current_directory.relative_to(tree)
        directory.mkdir(parents=True, exist_ok=True)
        yield replace(
            loader,
            target=_relocate_target(loader.target, tree),
            count=loader.count and _relocate_target(loader.count, tree),
            working_directory=directory,
            redirect=(str(tree), str(checkout)),
            commit=commit,
        )


def find_leaked_files(imported: Iterable[str], tree: str, checkout: str) -> list[str]:
    """Return the files imported from the working tree that have different contents in the checkout."""
    return _find_differing_files(imported, Path(tree), Path(checkout), must_exist=True)


def find_changed_files(imported: Iterable[str], tree: str, checkout: str) -> list[str]:
    """Return the files imported from the checkout that are different or missing in the working tree."""
    return _find_differing_files(imported, Path(checkout), Path(tree), must_exist=False)


def find_shared_copies(base_files: Iterable[str], head_files: Collection[str], tree: Path) -> list[Path]:
    """Return the files that both sides imported, and that are installed copies of modules tracked in `tree`.

    A library can share a name with a tracked module. So a copy also has the module's content or, since it may
    be outdated, the module is in a directory from which projects are installed.
    """
    head_paths = {Path(file).resolve() for file in head_files if os.path.isabs(file)}
    shared_paths = head_paths.intersection(Path(file).resolve() for file in base_files if os.path.isabs(file))
    shared_by_name = {path.relative_to(_find_import_root(path)): path for path in shared_paths}
    names = _run_git(tree, f"git cannot list {tree}", "ls-files", "-z", "*.py", "*.toml").split("\0")[:-1]
    project_urls = {(tree / name).parent.as_uri() for name in names if Path(name).name in _PROJECT_FILES}
    copies = shared_paths.intersection(_iter_installed_files(shared_paths, project_urls))
    for name in names:
        root = _find_import_root(path := tree / name)
        module_path = path.relative_to(root)
        copy, is_standard = (
            shared_by_name.get(module_path),
            Path(module_path.parts[0]).stem in sys.stdlib_module_names,
        )
        if copy and not is_standard and path.is_file() and path.resolve() not in head_paths:
            is_installable = (
                root == tree
                or root.name in _SOURCE_DIRECTORIES
                or any((root / file).exists() for file in _PROJECT_FILES)
            )
            if is_installable or (path.stat().st_size and filecmp.cmp(path, copy, False)):
                copies.add(copy)
    return sorted(copies)


def _iter_installed_files(paths: Iterable[Path], project_urls: Collection[str]) -> Iterator[Path]:
    """Yield the files, compiled ones too, of non-editable installs of `project_urls` beside `paths`."""
    for distribution in metadata.distributions(path=list({str(_find_import_root(path)) for path in paths})):
        is_editable = getattr(getattr(origin := distribution.origin, "dir_info", None), "editable", False)
        if origin and origin.url in project_urls and not is_editable:
            yield from (Path(file.locate()).resolve() for file in distribution.files or ())


def _find_import_root(path: Path) -> Path:
    """Return the directory above the outermost package that contains the module at `path`."""
    return next((parent for parent in path.parents if not (parent / "__init__.py").exists()), path.parent)


def _find_differing_files(files: Iterable[str], root: Path, other_root: Path, must_exist: bool) -> list[str]:
    paths = (Path(file).resolve() for file in files if os.path.isabs(file) and os.path.isfile(file))
    names = sorted({path.relative_to(root) for path in paths if path.is_relative_to(root)})
    differing = []
    for name in names:
        other = other_root / name
        if not filecmp.cmp(root / name, other, False) if other.is_file() else not must_exist:
            differing.append(str(name))
    return differing


def _relocate_target(target: str, tree: Path) -> str:
    file, _, name = target.rpartition(":")
    path = Path(file).resolve()
    if not file.endswith(".py"):
        return target
    if not path.is_relative_to(tree):
        return f"{path}:{name}"
    return f"{os.path.relpath(path, Path.cwd().resolve())}:{name}"


def _link_untracked(tree: Path, checkout: Path, listing: str) -> None:
    for name in map(Path, filter(None, listing.split("\0"))):
        link = checkout / name
        # Skip a link whose parent is a file in the revision, or a symlink that leads out of the checkout.
        parent = next(directory for directory in link.parents if os.path.lexists(directory))
        is_in_checkout = parent.is_dir() and parent.resolve().is_relative_to(checkout)
        if is_in_checkout and "__pycache__" not in name.parts and not os.path.lexists(link):
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(tree / name)


def _run_git(directory: Path, error_message: str, *arguments: str, index: str | None = None) -> str:
    environment = {**os.environ, "GIT_INDEX_FILE": index} if index else None
    try:
        process = subprocess.run(["git", *arguments], cwd=directory, env=environment, capture_output=True)
    except FileNotFoundError:
        raise InputError(
            "--base-rev needs git, which is not on the PATH. Install it, or use --base."
        ) from None
    if process.returncode:
        stderr_lines = process.stderr.decode(errors="replace").strip().splitlines()
        detail = f" (git says: {stderr_lines[0]})" if stderr_lines else ""
        raise InputError(f"{error_message}{detail}.")
    return os.fsdecode(process.stdout)
