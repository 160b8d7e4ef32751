"""Hash a source's file metadata, to detect changes without reading local files."""

import hashlib
import os
from collections.abc import Iterator
from pathlib import Path

from formatbench.sources.dataset import DatasetInfo
from formatbench.storage.urls import to_local_path


def compute_source_signature(info: DatasetInfo, source: str, images: Path | None, import_ns: range) -> str:
    """Hash the name, size, mtime and ctime of every file. `source` is the path or URL that the user passed.

    A file whose mtime is within `import_ns` may have been read before it changed. In that case no
    later command gets the same signature.
    """
    # Class names and splits can come from files outside the root.
    contents = (
        info.samples,
        info.splits,
        info.label_names,
        info.class_names,
        _fetch_versions(info.remote_urls),
        info.content_id,
    )
    digest = hashlib.sha256(ascii((info.layout, info.form, contents)).encode())
    is_remote = to_local_path(source) is None
    for root in filter(None, (info.root, images)):
        for name, path in _walk_files(str(root), "", set()):
            # A downloaded file has a new mtime every time, so its content is hashed instead.
            is_download = is_remote and root == info.root
            signature = _hash_content(path) if is_download else _get_stat_signature(path, import_ns)
            digest.update(os.fsencode(f"\n{name} {signature}"))
    return digest.hexdigest()


def _fetch_versions(urls: list[str]) -> list[tuple[str, str]]:
    if not urls:
        return []
    from formatbench.storage.remote.event_loop import get_client, run_concurrently, run_coroutine

    client, versions = get_client(urls[0]), []

    async def fetch_version(url: str) -> None:
        versions.append((url, await client.get_version(url)))

    run_coroutine(run_concurrently(fetch_version, urls))
    return sorted(versions)


def _walk_files(path: str, name: str, ancestors: set[str]) -> Iterator[tuple[str, str]]:
    if not os.path.isdir(path):
        yield name, path
    elif (real_path := os.path.realpath(path)) not in ancestors and os.access(path, os.R_OK):
        with os.scandir(path) as entries:
            # Hidden files are never samples, and file managers modify them while browsing.
            children = sorted((entry.name, entry.is_dir()) for entry in entries if entry.name[0] != ".")
        for child, is_directory in children:
            if is_directory:
                yield from _walk_files(f"{path}/{child}", f"{name}/{child}", ancestors | {real_path})
            else:
                yield f"{name}/{child}", f"{path}/{child}"


def _get_stat_signature(path: str, import_ns: range) -> str:
    try:
        status = os.stat(path)
    except OSError as error:
        return str(error.errno)
    # ctime reveals a change of permissions, and a replacement that preserved the size and the mtime.
    times = status.st_mtime_ns, status.st_ctime_ns, status.st_mtime_ns in import_ns and import_ns
    return f"{status.st_size} {times}"


def _hash_content(path: str) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
