"""`formatbench.inspect`, whose signature declares the flags of `formatbench inspect`."""

from typing import Annotated, Unpack

import formatbench
from formatbench.api.call import begin_call
from formatbench.api.option import EVERYDAY, Option
from formatbench.api.parsers import parse_path
from formatbench.api.shared_options import SOURCE, PathOrUrl
from formatbench.api.source import SourceKeywords, build_source_options


def inspect(
    source: Annotated[PathOrUrl, SOURCE],
    *,
    preview: Annotated[
        PathOrUrl | None,
        Option(EVERYDAY, "Draw a contact sheet with the boxes, masks and keypoints.", "FILE.png", parse_path),
    ] = None,
    **source_options: Unpack[SourceKeywords],
) -> "formatbench.Inspection":
    """Read all of `source`, and return a summary with every repair and skipped item.

    `preview` names a PNG file, in which some samples are drawn with their boxes, masks and keypoints.
    TFRecord files without images raise `InputError`: `formatbench.tfrecord.summarize` describes those.
    """
    _, values = begin_call(inspect, locals())
    from formatbench.api.inspection import Inspection
    from formatbench.sources.open_source import open_dataset

    dataset = open_dataset(values["source"], build_source_options(values))
    return Inspection(values["source"], dataset, values.get("preview"))
