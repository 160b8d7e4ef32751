"""Validate a store's destination, and move the store there once it is complete."""

import os
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING

from formatbench.conversion.spool import Spool
from formatbench.errors import InputError
from formatbench.process.signals import raise_if_interrupted
from formatbench.sources.import_log import format_truncated_list
from formatbench.storage.local.location import LocalLocation
from formatbench.storage.remote.cleanup import remove_on_exit
from formatbench.storage.sync import sync_file
from formatbench.storage.urls import is_under_prefix, to_local_path, validate_url
from formatbench.stores.file_list import list_store_files
from formatbench.stores.manifest import (
    MANIFEST_NAME,
    Manifest,
    has_manifest,
    is_store,
    read_manifest,
    write_manifest,
)

if TYPE_CHECKING:
    from formatbench.storage.remote.location import RemoteLocation


def check_destination(path_or_url: Path | str, overwrite: bool) -> None:
    """Raise `InputError` unless `path_or_url` is absent, empty or, with `overwrite`, a store."""
    if (path := to_local_path(path_or_url)) is None:
        return _check_prefix(_create_remote_location(path_or_url), overwrite)
    resolved_path = (directory := Path(path)).resolve()
    if resolved_path.is_mount():
        raise InputError(
            f"{directory} is a mount point, where a store cannot be created atomically. Use a subdirectory."
        )
    if not resolved_path.exists() or (resolved_path.is_dir() and not any(resolved_path.iterdir())):
        return None
    return _check_replaceable(directory, is_store(resolved_path), overwrite)


def check_paths_disjoint(path_or_url: Path | str, source: Path | None) -> None:
    """Raise `InputError` if the local destination `path_or_url` is inside `source`, or contains it."""
    if source is None or (directory := to_local_path(path_or_url)) is None:
        return
    if (resolved_path := Path(directory).resolve()).is_relative_to(source.resolve()):
        raise InputError(
            f"{directory} is inside the source {source}, which is never written to. Use another directory."
        )
    if source.resolve().is_relative_to(resolved_path):
        raise InputError(f"{directory} contains the source {source}. Use another directory.")


def check_urls_disjoint(url: str, source: str) -> None:
    """Raise `InputError` if `url` and `source` are both URLs, and one contains the other."""
    if to_local_path(url) is None and to_local_path(source) is None:
        url, source = validate_url(url), validate_url(source).removesuffix(f"/{MANIFEST_NAME}")
        if is_under_prefix(url, source) or is_under_prefix(source, url):
            raise InputError(
                f"{url} overlaps the source {source}, which is never written to. Use another URL."
            )


def _check_prefix(location: RemoteLocation, overwrite: bool) -> None:
    if not location.is_empty():
        _check_replaceable(location, not location.is_bucket and has_manifest(location), overwrite)


def _check_replaceable(destination: object, contains_store: bool, overwrite: bool) -> None:
    if not contains_store:
        raise InputError(
            f"{destination} exists and is not a store, so it is never replaced. Use a new directory."
        )
    if not overwrite:
        raise InputError(f"{destination} already holds a store. Pass --overwrite to replace it.")


def _create_remote_location(url: Path | str) -> RemoteLocation:
    from formatbench.storage.remote.location import RemoteLocation

    return RemoteLocation(str(url))


def upload_store(spool: Spool, manifest: Manifest, url: str, overwrite: bool) -> RemoteLocation:
    """Upload the store in `spool` to `url`, deleting only an old store's files or an earlier attempt's.

    The old manifest is deleted first and the new one is written last, so a mixture is never a valid store.
    """
    raise_if_interrupted()
    location, old_names = _create_remote_location(url), spool.load_claimed_names()
    new_names = {*LocalLocation(spool.store_directory).list(), MANIFEST_NAME}
    if not old_names:
        _check_prefix(location, overwrite)
    if has_manifest(location):
        # An interrupted conversion may have completed its upload.
        if not (overwrite or (old_names and read_manifest(location).checksums == manifest.checksums)):
            _check_prefix(location, overwrite)
        old_names |= list_store_files(location)
    _check_no_conflict(location, (set(location.list()) - old_names) & new_names)
    spool.save_claimed_names(old_names | new_names)
    if old_names:
        location.delete_files([MANIFEST_NAME])
        location.delete_files(sorted(old_names))
    (spool.store_directory / MANIFEST_NAME).unlink(missing_ok=True)
    with remove_on_exit(location, lambda: location.delete_files(sorted(new_names)), on_success=False):
        location.upload(spool.store_directory)
        location.verify_upload(spool.store_directory)
        write_manifest(location, manifest)
    return location


def _check_no_conflict(destination: object, conflicting_names: Collection[str]) -> None:
    if conflicting_names:
        raise InputError(
            f"{destination} holds other files than its store's, under names that the new store needs "
            f"({format_truncated_list(sorted(conflicting_names))}). They are never replaced: move them away."
        )


def replace_directory(spool: Spool, directory: Path) -> None:
    """Rename the store in `spool` to `directory`. Entries there that are not an old store's are kept."""
    raise_if_interrupted()
    try:
        if is_store(directory):
            names = _list_user_entries(directory)
            _check_no_conflict(directory, [name for name in names if _is_taken(spool.store_directory, name)])
            directory.rename(_get_backup_directory(directory))
        spool.store_directory.rename(directory)
    finally:
        finish_replacement(directory, spool)
    sync_file(directory.parent)


def finish_replacement(path_or_url: Path | str, spool: Spool) -> None:
    """Move the user's entries from a replaced store to the new one, or restore it if there is no new one.

    It also recovers from a process that was killed in `replace_directory`.
    """
    if (path := to_local_path(path_or_url)) is None:
        return
    if not is_store(backup := _get_backup_directory(directory := Path(path).resolve())):
        return
    if not is_store(directory):
        backup.rename(directory)
        return
    names = _list_user_entries(backup)
    _check_no_conflict(backup, [name for name in names if _is_taken(directory, name)])
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (backup / name).rename(directory / name)
    backup.rename(spool.directory / "old")


def _get_backup_directory(directory: Path) -> Path:
    """Return where an old store waits. It may hold the user's files, so it is outside the spool."""
    return directory.with_name(f".{directory.name}.replaced")


def _is_taken(directory: Path, name: str) -> bool:
    return os.path.lexists(directory / name) or any(
        (directory / path).is_file() for path in Path(name).parents
    )


def _list_user_entries(directory: Path) -> list[str]:
    """Return the outermost files, links and directories in `directory` that hold nothing of its store."""
    store_files = list_store_files(LocalLocation(directory))
    parents = {os.path.dirname(name) for name in store_files}
    store_directories = parents | {str(path) for parent in parents for path in Path(parent).parents}
    names = []
    for parent, subdirectories, files in directory.walk():
        prefix = "" if parent == directory else f"{parent.relative_to(directory)}/"
        names += [prefix + name for name in files if prefix + name not in store_files]
        names += [prefix + name for name in subdirectories if prefix + name not in store_directories]
        subdirectories[:] = [name for name in subdirectories if prefix + name in store_directories]
    return names
