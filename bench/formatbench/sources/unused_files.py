"""Account for every file of a source that its importer did not use."""

import re
from functools import partial

from formatbench.sources.files.file_types import IMAGE_SUFFIX, describe_non_data, read_head
from formatbench.sources.files.paths import get_basename
from formatbench.sources.files.tree import SourceTree
from formatbench.sources.import_log import ImportLog
from formatbench.sources.options import LAYOUTS, SourceOptions

_ARCHIVE_NAME = re.compile(r"(?i)\.(zip|tar|tgz)\b")
_NON_DATASET_NAME = re.compile(r"(?i)\.(htm|php|ckpt|onnx|safetensors|weights|mp4|mov|avi|log)$")
_ANNOTATION_KEY = re.compile(rb'"(bbox|boxes)"\s*:\s*\[|"image_id"|<(bndbox|box)\b')
_IMAGE_NAME = re.compile(rf"\w{IMAGE_SUFFIX}".encode())
_TEXT_KINDS = ("json", "jsonl", "xml", "csv", "txt", "text")
_TABLE_REMEDY = "To read a table or a list, name it as the source, with --columns if it has no header."


def report_unread_files(
    tree: SourceTree, layout: str, layout_files: list[str], options: SourceOptions, log: ImportLog
) -> None:
    """Log the unread files of `tree`: as losses if they are shards or annotations, and otherwise as strays.

    `--layout` declares that the files of other layouts are not part of the dataset.
    """
    count_other_data = partial(log.count_stray, may_hold_data=not options.layout)
    shard_suffixes = set(map(get_suffix, layout_files)) - {""} if LAYOUTS[layout].is_container else set()
    for copy in tree.duplicate_directories:
        log.count_stray("Directories that repeat the dataset around them, which were not read", copy)
    for kind, files in tree.source_files.items():
        # With --images, the used paths are relative to another directory.
        if kind == "image" and tree.image_root != tree.root and layout != "folder":
            continue
        for file in log.used_files.iter_missing(files):
            if kind == "image":
                remedy = "Annotate or list them to keep them, or read all images with --layout folder."
                count_other_data("Images that no annotation lists, which are not samples", file, remedy)
            elif kind in ("non-data", "unreadable"):
                cause = kind == "non-data" and describe_non_data(read_head(tree.root / file))
                message = f"Files that are each {cause}" if cause else "Files that cannot be opened"
                if _NON_DATASET_NAME.search(file):
                    log.count_stray(f"{message}, which were not read", file, may_hold_data=True)
                else:
                    log.count_skip(message, file)
            elif kind in ("empty", "binary") and get_suffix(file) in shard_suffixes:
                log.count_skip(
                    "Shards that are empty or corrupt", file, remedy="Copy or download them again."
                )
            elif kind == "store":
                log.count_stray("Stores inside the source, which were not read", file)
            elif kind in ("zip", "tar") and _ARCHIVE_NAME.search(file):
                remedy = "Unpack them to add them."
                count_other_data("Archives inside the source, which were not read", file, remedy)
            elif _is_annotation(tree, kind, file, layout):
                message = f"Annotations in {_describe_suffix(file)} files that were not read"
                remedy = _TABLE_REMEDY if kind in ("txt", "csv") else _format_layout_remedy()
                # A log or a script mentions images too.
                is_stray = options.layout or (kind == "text" and not tree.has_image(file))
                report = count_other_data if is_stray else log.count_loss
                report(f"{message}, so no sample has what they say", file, remedy=remedy)
            else:
                log.count_stray(f"Other files ({_describe_suffix(file)}), which were not read", file)
    if layout == "folder" and tree.root.name.lower() in ("images", "jpegimages") and not options.layout:
        for labels in (tree.root.parent / "labels", tree.root.parent / "Annotations"):
            if labels.is_dir():
                log.add_note(f"Only the images were read. For the boxes in {labels}, name its parent.")


def _is_annotation(tree: SourceTree, kind: str, file: str, layout: str) -> bool:
    """Return whether `file` is named after an image, or is text that mentions images or boxes."""
    if kind == "aside":
        return False
    if tree.has_image(file):
        return True
    try:
        head = read_head(tree.root / file) if kind in _TEXT_KINDS else b""
    except OSError:
        return True
    head = head.replace(b"\0", b"")
    # Beside annotations that were read, a JSON file that only names images is a report or statistics.
    may_list_labels = kind != "json" or layout == "folder"
    return bool(_ANNOTATION_KEY.search(head) or (may_list_labels and _IMAGE_NAME.search(head)))


def get_suffix(file: str) -> str:
    """Return the lowercase suffix of `file` with its dot, or "" if it has none or a numeric one."""
    _, dot, suffix = get_basename(file).rpartition(".")
    suffix = re.sub(r"-\d+-of-\d+$", "", suffix)
    return f".{suffix.lower()}" if dot and not suffix.isdecimal() else ""


def _describe_suffix(file: str) -> str:
    return get_suffix(file) or "suffixless"


def _format_layout_remedy() -> str:
    names = [name for name, layout in LAYOUTS.items() if "images" in layout.flags and not layout.is_container]
    return f"To keep them, export them in one of these layouts: {', '.join(names)}."
