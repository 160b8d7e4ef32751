"""The options that several commands share, and helpers that declare common kinds of option."""

import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import Annotated, Any, Literal

from formatbench.api import parsers
from formatbench.api.option import ARGUMENTS, EVERYDAY, Option
from formatbench.core.choices import Fit, Interpolation, Preference
from formatbench.type_hints import get_type_arguments

SELECTION = "What to choose"
WORKLOAD = "What to measure"
TRAINING = "Loaders and training"
OUTPUT = "Output"

type PathOrUrl = str | os.PathLike[str]
type Size = int | str | Sequence[int]
type Counts = int | str | Sequence[int | str]
type Strings = str | Sequence[str]


def declare_choice(group: str, help: str, literal: Any, is_repeatable: bool = False) -> Option:
    """Declare an option that takes a word of the `Literal` type `literal`, or several if `is_repeatable`."""
    parse = parsers.parse_choices if is_repeatable else parsers.parse_choice
    help = help.format(choices=", ".join(get_type_arguments(literal)))
    metavar = "A,B" if is_repeatable else "NAME"
    return Option(group, help, metavar, partial(parse, literal=literal), is_repeatable=is_repeatable)


def declare_count(group: str, help: str, minimum: int = 1, field: str = "") -> Option:
    return Option(group, help, "N", partial(parsers.parse_integer, minimum=minimum), field=field)


def declare_process_counts(group: str, help: str) -> Option:
    return Option(group, help, "1,2,4", parsers.parse_process_counts, is_repeatable=True)


def declare_duration(group: str, help: str, example: str, field: str) -> Option:
    """Declare an option that takes a duration, such as `example`, or a number of seconds."""
    parse = partial(parsers.parse_seconds, example=example)
    return Option(group, help, "TIME", parse, field=field, to_text=lambda seconds: f"{float(seconds):f}s")


def declare_size(group: str, help: str) -> Option:
    """Declare an option that takes a width and a height, and gives `tensor_size` as `(height, width)`."""
    to_text = partial(parsers.join_items, separator="x")
    return Option(group, help, "WxH", parsers.parse_size, field="tensor_size", to_text=to_text)


def _declare_range(help: str) -> Option:
    return Option(TRAINING, f"For random-resized-crop: {help}", "MIN,MAX", parsers.parse_floats)


def declare_formats(group: str, help: str) -> Option:
    parse = parsers.build_list_parser(parsers.parse_format)
    return Option(group, help, "FORMAT", parse, flags=("-f", "--format"), is_repeatable=True)


SOURCE = Option(
    ARGUMENTS,
    "A directory, an annotation or data file, a glob, an archive, a store, a URL or a dataset's name.",
    "SOURCE",
    parsers.parse_source,
)
_parse_need = partial(
    parsers.parse_float, expected="the samples a second that training takes, like 2400", minimum=1e-15
)
_parse_directory = partial(parsers.parse_text, expected="a path or a URL")
_parse_report = partial(parsers.parse_path, expected="a path (to write none, pass no_report=True)")

type InputSizeOption = Annotated[
    Size | None, declare_size(EVERYDAY, "Of the model's input. Default: at most 224x224.")
]
type FitOption = Annotated[
    Fit | Literal["none"] | None,
    Option(
        TRAINING,
        f"How a loader gives an image that size: {', '.join(get_type_arguments(Fit))}, or none to leave it "
        "to --transform.",
        "NAME",
        lambda flag, value: None if value == "none" else parsers.parse_choice(flag, value, Fit),
    ),
]
type ScaleOption = Annotated[
    str | Sequence[float] | None, _declare_range("the fraction of the area. Default: 0.08,1.")
]
type RatioOption = Annotated[
    str | Sequence[float] | None, _declare_range("the aspect ratio. Default: 0.75,1.333.")
]
type CropPctOption = Annotated[
    float | None,
    Option(
        TRAINING,
        "For center-crop: timm's crop fraction, like 0.875.",
        "FRACTION",
        partial(parsers.parse_float, expected="a fraction up to 1, like 0.875"),
    ),
]
type InterpolationOption = Annotated[
    Interpolation | None, declare_choice(TRAINING, "A loader's resize filter: {choices}.", Interpolation)
]
type FlipOption = Annotated[bool, Option(TRAINING, "For loaders: mirror half of the images.")]
type TransformOption = Annotated[
    str | Callable[..., Any] | None,
    Option(TRAINING, "For loaders: apply it to each fitted sample.", "FILE.py:NAME", parsers.parse_function),
]
type NeedOption = Annotated[
    float | None, Option(EVERYDAY, "Target throughput, in samples a second.", "RATE", _parse_need)
]
type PreferOption = Annotated[
    Preference | None, declare_choice(SELECTION, "What to optimize: {choices}.", Preference)
]
type MaxSizeOption = Annotated[
    int | str | None,
    Option(
        SELECTION,
        "The maximum size of the full dataset, like 500GB.",
        "SIZE",
        parsers.parse_bytes,
        field="max_size_bytes",
        to_text=lambda size_bytes: f"{round(size_bytes)}B",
    ),
]
type BatchSizeOption = Annotated[int | None, declare_count(WORKLOAD, "Default: 256, or 32 for photographs.")]
type DirOption = Annotated[
    PathOrUrl | None,
    Option(
        EVERYDAY, "A directory on the disk to measure, or a URL. Default: here.", "SCRATCH", _parse_directory
    ),
]
type OutputOption = Annotated[
    PathOrUrl | None,
    Option(OUTPUT, "Default: a new file in results/.", "FILE", parsers.parse_path, flags=("-o", "--output")),
]
type ReportOption = Annotated[
    PathOrUrl | None, Option(OUTPUT, "Default: a new directory in reports/.", "FOLDER", _parse_report)
]
type NoReportOption = Annotated[bool, Option(OUTPUT, "Write only the result file.")]
type ResumeOption = Annotated[bool, Option(OUTPUT, "Finish the result in -o, or the last interrupted one.")]
