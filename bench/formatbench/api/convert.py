"""`formatbench.convert`, whose signature declares the flags of `formatbench convert`."""

from collections.abc import Sequence
from functools import partial
from typing import Annotated, Unpack

import formatbench
from formatbench.api import parsers
from formatbench.api.call import begin_call
from formatbench.api.option import ARGUMENTS, EVERYDAY, Option
from formatbench.api.shared_options import SOURCE, PathOrUrl, Size, declare_count, declare_size
from formatbench.api.source import SourceKeywords
from formatbench.errors import InputError

_TENSORS = "Tensors"
_SCALE = "A large dataset"
_parse_destination = partial(parsers.parse_text, expected="a path or a URL")


def convert(
    source: Annotated[PathOrUrl, SOURCE],
    folder: Annotated[
        PathOrUrl,
        Option(ARGUMENTS, "For the store: an empty directory, or a URL.", "FOLDER", _parse_destination),
    ],
    format: Annotated[
        str | None,
        Option(
            EVERYDAY,
            "Such as raw, hdf5:chunk=1 or raw:short=256,quality=90.",
            "FORMAT",
            parsers.parse_format,
            flags=("-f", "--format"),
        ),
    ],
    *,
    size: Annotated[
        Size | None,
        declare_size(_TENSORS, "Of the tensors that are read. To resize stored images, use exact= in -f."),
    ] = None,
    mean: Annotated[
        float | str | Sequence[float] | None,
        Option(
            _TENSORS, "Mean of pixel / 255. Default: the training split's.", "R,G,B", parsers.parse_floats
        ),
    ] = None,
    std: Annotated[
        float | str | Sequence[float] | None,
        Option(_TENSORS, "The standard deviation that goes with --mean.", "R,G,B", parsers.parse_floats),
    ] = None,
    overwrite: Annotated[
        bool, Option(EVERYDAY, "Replace the store that is in FOLDER. Other files stay.")
    ] = False,
    skip_invalid: Annotated[
        bool,
        Option(
            EVERYDAY, "Leave out unreadable or missing samples, annotations and shards, rather than fail."
        ),
    ] = False,
    jobs: Annotated[int | None, declare_count(_SCALE, "Cores that decode and encode. Default: all.")] = None,
    resume: Annotated[
        bool, Option(_SCALE, "Fail, rather than restart, if an interrupted conversion cannot be resumed.")
    ] = False,
    scheduler: Annotated[
        str | None,
        Option(_SCALE, "Decode and encode on this Dask cluster, or `local`.", "ADDRESS", parsers.parse_text),
    ] = None,
    **source_options: Unpack[SourceKeywords],
) -> "formatbench.Samples":
    """Write a dataset as a verified store, in a directory or at a URL, and open it.

    `format` is as for `-f`, such as `"raw:short=256,quality=90"` or a verdict's `choice`. A verdict that
    chose nothing gives None, which is refused. A choice is only a format, so repeat any keywords that
    described the source, such as `box_format`.
    """
    if format is None:
        raise InputError(
            "The format is None: a verdict that keeps your files, or ranks nothing, has no choice."
        )
    _, values = begin_call(convert, locals())
    from formatbench.api.conversion import convert_source

    return convert_source(values)
