"""Select the data files of a Hugging Face dataset and their splits, by the rules of `datasets`."""

import glob
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, lru_cache
from typing import Any

import msgspec

from formatbench.errors import InputError
from formatbench.sources.files.paths import get_basename, get_directory, infer_split_tuple
from formatbench.sources.files.text import parse_yaml
from formatbench.sources.import_log import ImportLog, format_truncated_list
from formatbench.sources.rows.files import SourceFiles, translate_corruption_errors

type SplitsByFile = dict[str, tuple[str, ...]]

METADATA_NAMES = ("metadata.jsonl", "metadata.csv", "metadata.parquet")
"""The files that describe the images of an `imagefolder` dataset."""

_CARD_NAME = "README.md"
_FRONT_MATTER = re.compile(r"(?s)\s*---[\r\n]+(.*?)[\r\n]+---")
_SHARD_NAME = re.compile(r"(?P<directory>.*/|)(?P<split>[\w.]+)-\d{5}-of-\d{5}[^/]*")
# The keywords of `datasets` that `infer_split` does not map to the same split.
_SPLIT_KEYWORD = re.compile(r"(?<![^-._ 0-9/])(?:(dev)|eval|evaluation)(?=[-._ 0-9/])")


class _SplitPatterns(msgspec.Struct):
    split: str
    path: str | list[str]


class _Config(msgspec.Struct):
    config_name: str
    default: str = ""
    data_dir: str = ""
    data_files: str | list[str | _SplitPatterns] = []


def select_data_files(files: SourceFiles, names: list[str], log: ImportLog) -> SplitsByFile:
    """Return the `names` that `datasets` would load, each with its declared splits, if any."""
    if files.has_named_files:
        return {name: _get_shard_split(name) or _get_saved_split(files, name) for name in names}
    selected = _select_saved_shards(files, names) or match_dataset_card(files, names, log)
    selected = selected or _select_hub_shards(files, names)
    for name in names:
        if name not in selected:
            log.count_stray("Files that the Hugging Face dataset does not list, which were not read", name)
    return selected


@lru_cache(maxsize=4096)
def infer_keyword_splits(path: str) -> tuple[str, ...]:
    """Return the split that `path` implies. As in `datasets`, `dev` is `val` and `eval` is `test`."""
    return infer_split_tuple(_SPLIT_KEYWORD.sub(lambda match: "val" if match[1] else "test", path))


def match_dataset_card(files: SourceFiles, names: list[str], log: ImportLog) -> SplitsByFile:
    """Return the splits of the `names` in the card's default configuration. Empty if none lists any."""
    configs = [(config, match) for config in _read_configs(files) if (match := _match_config(config, names))]
    defaults = [pair for pair in configs if pair[0].config_name == "default" or _is_default(pair[0])]
    if len(candidates := defaults or configs) > 1:
        listed = format_truncated_list([config.config_name for config, _ in candidates], 8)
        raise InputError(
            f"{files.get_full_path(_CARD_NAME)} declares several configurations ({listed}) and no single "
            "default. Name the directory or the files of one, or give it `default: true`."
        )
    if len(configs) > 1:
        log.add_note(f"Only the default configuration, {candidates[0][0].config_name}, is read.")
    if not candidates:
        return {}
    config, splits = candidates[0]
    for _, pattern in _iter_patterns(config):
        if glob.escape(pattern) == pattern and not files.has_file(pattern):
            log.count_loss(f"Files in {_CARD_NAME} that are missing", pattern, remedy="Download them.")
    return splits


def _is_default(config: _Config) -> bool:
    return config.default.lower() in ("true", "yes", "on")


def _read_configs(files: SourceFiles) -> list[_Config]:
    if files.has_named_files or not files.has_file(_CARD_NAME):
        return []
    path = files.get_full_path(_CARD_NAME)
    match = _FRONT_MATTER.match(files.read(_CARD_NAME).decode("utf-8-sig", "replace"))
    if not match or "configs:" not in match[1]:
        return []
    try:
        configs = parse_yaml(match[1], path).get("configs") or []
        # Cards from before `data_files` existed list only the names.
        return msgspec.convert([config for config in configs if not isinstance(config, str)], list[_Config])
    except msgspec.ValidationError as error:
        raise InputError(f"{path} has invalid `configs`: {error}. Fix that entry.") from None


def _match_config(config: _Config, names: list[str]) -> SplitsByFile:
    if not config.data_files:
        prefix = posixpath.normpath(posixpath.join(config.data_dir, "x"))[:-1]
        paths = {name: name.removeprefix(prefix) for name in names if name.startswith(prefix)}
        return {name: _get_shard_split(path) or infer_keyword_splits(path) for name, path in paths.items()}
    splits: SplitsByFile = {}
    for split, pattern in _iter_patterns(config):
        for name in filter(re.compile(glob.translate(pattern, recursive=True, seps="/")).match, names):
            splits[name] = tuple(dict.fromkeys([*splits.get(name, ()), split]))
    return splits


def _iter_patterns(config: _Config) -> Iterator[tuple[str, str]]:
    """Yield the split and the glob pattern, relative to the card, of each path in `config.data_files`."""
    for entry in _to_list(config.data_files) if config.data_files else ():
        split, paths = ("train", entry) if isinstance(entry, str) else (entry.split, entry.path)
        yield from ((split, posixpath.normpath(posixpath.join(config.data_dir, p))) for p in _to_list(paths))


def _to_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _get_shard_split(name: str) -> tuple[str, ...]:
    """Return the split in a name such as `data/holdout-00000-of-00002.parquet`."""
    match = _SHARD_NAME.fullmatch(name)
    is_hub_shard = match and get_basename(match["directory"][:-1]) == "data" and match["split"] != "data"
    return (match["split"],) if match and is_hub_shard else ()


def _select_hub_shards(files: SourceFiles, names: list[str]) -> SplitsByFile:
    """Return the shards in `data/`, or else all `names`, unless those are several configurations."""
    splits = {name: _get_shard_split(name) for name in names}
    if shards := {name: split for name, split in splits.items() if split and get_directory(name) == "data"}:
        return shards
    directories = defaultdict(set)
    for match in filter(None, map(_SHARD_NAME.fullmatch, names)):
        if match["split"] in ("train", "validation", "test"):
            directories[match["split"]].add(match["directory"] or "./")
    if repeated := sorted({path for paths in directories.values() if len(paths) > 1 for path in paths}):
        raise InputError(
            f"{files.location} has the same splits in {format_truncated_list(repeated, 8)}, as the "
            "configurations of a Hugging Face dataset do. Name one directory, or join them with a glob."
        )
    return splits


def _get_saved_split(files: SourceFiles, name: str) -> tuple[str, ...]:
    """Return the split of a `save_to_disk` shard: its directory, if that is beside `dataset_dict.json`."""
    parent, _, directory = get_directory(name).rpartition("/")
    return (directory,) if directory and files.has_file(posixpath.join(parent, "dataset_dict.json")) else ()


def _select_saved_shards(files: SourceFiles, names: list[str]) -> SplitsByFile:
    """Return the shards that `load_from_disk` reads. `save_to_disk` leaves those of earlier calls behind."""

    @cache
    def read_list(directory: str, file_name: str, key: str) -> list[Any]:
        if files.has_file(name := posixpath.join(directory, file_name)):
            with translate_corruption_errors(files.get_full_path(name)), suppress(KeyError):
                return list(msgspec.json.decode(files.read(name))[key])
        return []

    def is_listed(name: str) -> bool:
        directory = get_directory(name)
        if {"filename": get_basename(name)} not in read_list(directory, "state.json", "_data_files"):
            return False
        parent, splits = get_directory(directory), _get_saved_split(files, name)
        if splits and read_list(parent, "state.json", "_data_files"):
            return False
        return not splits or splits[0] in read_list(parent, "dataset_dict.json", "splits")

    return {name: _get_saved_split(files, name) for name in names if is_listed(name)}
