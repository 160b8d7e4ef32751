"""The indices of a table's columns, by role."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from formatbench.sources.column_roles import infer_column_roles, match_flag, normalize_column_name
from formatbench.sources.files.file_types import IMAGE_SUFFIX
from formatbench.sources.options import SourceOptions


@dataclass(frozen=True)
class Columns:
    image: int
    label: int | None
    box: tuple[int, ...]
    """Four columns, one that holds four numbers, or none in a table of labels."""
    box_format: str | None
    size: tuple[int, int] | None
    has_bare_xy: bool
    """Whether the box starts at columns called just x and y, which could be a corner or the center."""
    split: int | None
    confidence: int | None


def index_columns(
    header: Sequence[str], options: SourceOptions, example: Sequence[str] = ()
) -> Columns | None:
    """Return the columns of `header`, or None if it is not a header. `example` is a row under it."""
    key = options.image_key
    paths = match_flag(header, key) if key else infer_column_roles(tuple(header)).paths
    if not paths:
        return None
    # A column that holds file names precedes one that is only named for images, such as `image_id`.
    examples = dict(zip(header, example, strict=False))
    image = header.index(min(paths, key=lambda name: not re.search(IMAGE_SUFFIX, examples.get(name, ""))))
    names = (*header[:image], "", *header[image + 1 :])
    roles = infer_column_roles(names, options.label_key, options.box_key, is_text_table=True)
    if (options.box_key and not roles.box) or (options.label_key and not roles.labels):
        return None
    return Columns(
        image,
        names.index(roles.labels[0]) if roles.labels else None,
        tuple(map(names.index, roles.box)),
        roles.box_format,
        (names.index(roles.height), names.index(roles.width)) if roles.height and roles.width else None,
        bool(roles.box) and normalize_column_name(roles.box[0]) == "x",
        names.index(roles.split) if roles.split else None,
        names.index(roles.confidence) if roles.confidence else None,
    )
