"""Read type hints at run time. `typing.get_args` returns `()` for a `type` alias, so use these instead."""

import typing
from typing import Any


def resolve_alias(hint: Any) -> Any:
    """Return the value of `hint` if it is a `type` alias, and otherwise `hint`."""
    return resolve_alias(hint.__value__) if isinstance(hint, typing.TypeAliasType) else hint


def get_type_arguments(hint: Any) -> tuple[Any, ...]:
    """Return the values of a `Literal` or the members of a union, with `type` aliases resolved."""
    return tuple(map(resolve_alias, typing.get_args(resolve_alias(hint))))
