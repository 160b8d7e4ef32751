"""`Option`, which annotates a parameter of a public function, and so declares its flag too."""

import inspect
import typing
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, replace
from typing import TYPE_CHECKING, Any

from formatbench.api.parsers import Parser, join_items, parse_switch
from formatbench.sources.options import to_flag
from formatbench.type_hints import resolve_alias

if TYPE_CHECKING:
    from msgspec import Struct


@dataclass(frozen=True)
class Option:
    """The declaration of a keyword and its flag, beside the parameter's name, type and default."""

    group: str
    """The heading in `--help`. `ARGUMENTS` makes it a positional argument."""
    help: str
    metavar: str | None = None
    parse: Parser = parse_switch
    _: KW_ONLY
    field: str = ""
    """The key of the parsed value, such as a field of `Request`. Default: the parameter's name."""
    flags: tuple[str, ...] = ()
    """Default: the parameter's name, as in `--max-size`."""
    is_repeatable: bool = False
    allows_empty: bool = False
    """Whether an empty collection is a valid value."""
    to_text: Callable[[Any], str] = join_items
    """Formats a Python value for the command that a result file records."""
    is_required: bool = False
    """`get_options` sets this for a parameter without a default."""

    def __repr__(self) -> str:
        # A notebook prints this inside the signature.
        return repr(self.help)


ARGUMENTS = "Arguments"
EVERYDAY = "Everyday"


def get_options(function: Callable[..., object]) -> dict[str, Option]:
    """Return the option of each parameter of `function`, and of each key of its `**keywords: Unpack[...]`."""
    hints: dict[str, Any] = {}
    required_names = set()
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.kind is parameter.VAR_KEYWORD:
            hints |= typing.get_type_hints(typing.get_args(parameter.annotation)[0], include_extras=True)
        else:
            hints[name] = parameter.annotation
            required_names |= {name} if parameter.default is parameter.empty else set()
    options = {}
    for name, hint in hints.items():
        (option,) = resolve_alias(hint).__metadata__
        flags = (name,) if option.group == ARGUMENTS else option.flags or (to_flag(name),)
        options[name] = replace(
            option, field=option.field or name, flags=flags, is_required=name in required_names
        )
    return options


def build_struct[T: Struct](struct_type: type[T], values: Mapping[str, Any], **fields: Any) -> T:
    """Build a `struct_type` from `fields`, and from those `values` whose keys are among its fields."""
    return struct_type(
        **{name: values[name] for name in struct_type.__struct_fields__ & values.keys()} | fields
    )
