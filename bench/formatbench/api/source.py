"""The keywords that describe a source, which all four functions take."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Annotated, Any, TypedDict

from formatbench.api import parsers
from formatbench.api.option import Option
from formatbench.api.shared_options import PathOrUrl, Strings, declare_count
from formatbench.sources.options import CHOICES, SourceOptions

_SUBSET = "Which part of the source"
_PARSING = "If the source is misread"


def _declare_text(group: str, help: str, metavar: str) -> Option:
    """Declare an option that `SourceOptions` and result files hold as the text of its flag."""
    return Option(group, help, metavar, lambda _, value: parsers.join_items(value))


def _declare_choice(name: str, help: str) -> Option:
    """Declare the option `name`, whose choices and default `SourceOptions` checks and supplies."""
    suffix = f" Default: {default}." if (default := getattr(SourceOptions, name)) else ""
    return _declare_text(_PARSING, f"{help}: {', '.join(CHOICES[name])}.{suffix}", "NAME")


class SourceKeywords(TypedDict, total=False):
    """Each is the flag of its name. None is the same as leaving it out."""

    samples: Annotated[
        int | None, declare_count(_SUBSET, "Take a seeded random subset, or generate this many samples.")
    ]
    seed: Annotated[int | None, declare_count(_SUBSET, "The seed of everything random.", minimum=0)]
    split: Annotated[str | None, _declare_text(_SUBSET, "Read only this split, such as train.", "NAME")]
    make_splits: Annotated[
        str | Mapping[str, float] | None,
        _declare_text(_SUBSET, "Make seeded splits, such as train=0.8,val=0.2.", "SHARES"),
    ]
    fields: Annotated[
        Strings | None,
        Option(
            _SUBSET,
            "Keep only these extra fields, such as mask,caption, or none. Splits are always kept.",
            "A,B",
            lambda _, names: parsers.join_items(names) or "none",
            allows_empty=True,
        ),
    ]
    strict: Annotated[
        bool | None, Option(_SUBSET, "Refuse the source if an image, annotation or field would be left out.")
    ]
    drop_channels: Annotated[
        bool | None,
        Option(_SUBSET, "Allow dropping extra bands and pages, and an alpha channel that holds the content."),
    ]
    layout: Annotated[str | None, _declare_choice("layout", "Read the source as this layout")]
    images: Annotated[
        PathOrUrl | None, Option(_PARSING, "Where the annotations' images are.", "FOLDER", parsers.parse_path)
    ]
    exif: Annotated[
        str | None, _declare_choice("exif", "Rotate by the EXIF tag (auto: unless annotations disagree)")
    ]
    box_format: Annotated[str | None, _declare_choice("box_format", "The order of a box, if undeclared")]
    box_units: Annotated[str | None, _declare_choice("box_units", "The unit of boxes, if undeclared")]
    image_key: Annotated[
        str | None, _declare_text(_PARSING, "The key, array or column of the images.", "KEY")
    ]
    label_key: Annotated[
        str | None, _declare_text(_PARSING, "The key, array or column of the classes.", "KEY")
    ]
    box_key: Annotated[
        Strings | None,
        _declare_text(_PARSING, "The key, array or column of the boxes, or four of them.", "KEY"),
    ]
    columns: Annotated[
        Strings | None,
        _declare_text(_PARSING, "Name a table's columns, such as image,xmin,ymin,xmax,ymax,class.", "A,B"),
    ]
    shape: Annotated[
        str | Sequence[int] | None,
        Option(
            _PARSING,
            "The stored shape of raw pixels: 28x28, 32x32x3 or 3x32x32.",
            "HxWxC",
            parsers.parse_shape,
            to_text=partial(parsers.join_items, separator="x"),
        ),
    ]
    dtype: Annotated[str | None, _declare_text(_PARSING, "Of raw pixels, such as uint8 or float32.", "TYPE")]
    byte_order: Annotated[str | None, _declare_choice("byte_order", "Of raw pixels")]
    header_bytes: Annotated[
        int | None,
        declare_count(_PARSING, "Bytes before the first record of a fixed-length file.", minimum=0),
    ]
    label_bytes: Annotated[
        int | None,
        declare_count(_PARSING, "Bytes of label at the start of a fixed-length record.", minimum=0),
    ]


def build_source_options(values: Mapping[str, Any]) -> SourceOptions:
    """Build `SourceOptions` from the parsed `values` of a call, and enable progress bars for downloads."""
    from formatbench.api.progress import enable_download_progress

    enable_download_progress()
    return SourceOptions(**{name: values[name] for name in SourceKeywords.__optional_keys__ & values.keys()})
