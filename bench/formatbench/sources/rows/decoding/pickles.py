"""Read the plain data in a pickle without `pickle`, so that no code in it can run.

`pickletools` only lists a pickle's opcodes. Those that build numbers, text, bytes, lists, tuples, dicts and
numeric NumPy arrays are interpreted here. A pickle that names any other class or function is rejected.
"""

import math
import pickletools
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from formatbench.errors import InputError

_MAX_DEPTH = 32
# A pickle can reference one value many times, and so expand far beyond its size.
_MAX_EXPANSION = 16
_NUMBER_TYPE = re.compile(r"[biuf][1248]")

_LITERALS = re.compile(r"(BIN)?INT[12]?|LONG[14]?|(BIN)?FLOAT|(SHORT_)?(BIN)?(UNICODE|BYTES)8?|BYTEARRAY8")
_CONSTANTS: dict[str, Callable[[], Any]] = {
    "NONE": lambda: None,
    "NEWTRUE": lambda: True,
    "NEWFALSE": lambda: False,
    "EMPTY_LIST": list,
    "EMPTY_TUPLE": list,
    "EMPTY_DICT": dict,
}


@dataclass
class _Call:
    """A call in the pickle. It is never executed: `_evaluate_call` emulates the allowed ones."""

    name: str
    arguments: Any = None
    state: Any = None


class _UnsupportedPickleError(Exception):
    pass


def load_plain_pickle(data: bytes, error_context: str) -> Any:
    """Unpickle `data`, with lists for tuples. Raise `ValueError` or similar if it is corrupt."""
    try:
        return _ValueBuilder(len(data)).build(_parse_opcodes(data), 0)
    except _UnsupportedPickleError as error:
        raise InputError(
            f"{error_context} holds a pickle that needs {error}. That is refused, since a pickle can run any "
            "code: only numbers, text, bytes, lists, dicts and NumPy arrays are read. Rewrite it with those."
        ) from None


def _parse_opcodes(data: bytes) -> Any:
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[int, Any] = {}

    def pop_from(start: int) -> list[Any]:
        values, stack[start:] = stack[start:], []
        return values

    for operation, argument, _ in pickletools.genops(data):
        name, operand = operation.name, cast(Any, argument)
        if _LITERALS.fullmatch(name):
            stack.append(bytes(operand) if isinstance(operand, bytearray) else operand)
        elif name.endswith("STRING"):
            # Python 2 kept both bytes and text as these.
            stack.append(str(operand).encode("latin-1"))
        elif name in _CONSTANTS:
            stack.append(_CONSTANTS[name]())
        elif name == "MARK":
            marks.append(len(stack))
        elif name in ("TUPLE", "LIST", "TUPLE1", "TUPLE2", "TUPLE3"):
            stack.append(pop_from(-int(name[-1]) if name[-1].isdigit() else marks.pop()))
        elif name in ("APPEND", "APPENDS"):
            values = pop_from(-1 if name == "APPEND" else marks.pop())
            stack[-1].extend(values)
        elif name in ("SETITEM", "SETITEMS", "DICT"):
            values = pop_from(-2 if name == "SETITEM" else marks.pop())
            stack += [{}] if name == "DICT" else []
            stack[-1].update(zip(values[::2], values[1::2], strict=True))
        elif name.endswith("PUT") or name == "MEMOIZE":
            memo[len(memo) if name == "MEMOIZE" else int(operand)] = stack[-1]
        elif name.endswith("GET"):
            stack.append(memo[int(operand)])
        elif name in ("GLOBAL", "STACK_GLOBAL", "INST"):
            path = pop_from(-2) if name == "STACK_GLOBAL" else str(operand).split(" ", 1)
            stack.append(_resolve_global(*path))
        elif name == "REDUCE":
            function, arguments = pop_from(-2)
            stack.append({} if function.name == "OrderedDict" else _Call(function.name, arguments))
        elif name == "BUILD":
            state = stack.pop()
            stack[-1].state = state
        elif name not in ("PROTO", "FRAME", "STOP"):
            raise _UnsupportedPickleError(f"the instruction {name}")
    return stack.pop()


_ALLOWED = re.compile(
    r"numpy\.(dtype|ndarray)|numpy\._?core\.(multiarray\.(_reconstruct|scalar)|numeric\._frombuffer)"
    r"|_codecs\.encode|(builtins|__builtin__)\.(bytes|bytearray)|collections\.OrderedDict"
)


def _resolve_global(module: str, name: str) -> _Call:
    if not _ALLOWED.fullmatch(qualified_name := module + "." + name):
        raise _UnsupportedPickleError(repr(qualified_name[:100]))
    return _Call(name)


class _ValueBuilder:
    """Converts parsed opcodes to a tree of values, within limits on its depth and its size."""

    def __init__(self, size_bytes: int) -> None:
        self._remaining_budget = _MAX_EXPANSION * size_bytes

    def build(self, value: Any, depth: int) -> Any:
        self._remaining_budget -= 1 + (len(value) if isinstance(value, str | bytes) else 0)
        if self._remaining_budget < 0 or depth > _MAX_DEPTH:
            raise ValueError("a pickle in it is nested or repeated beyond the limit")
        if isinstance(value, list):
            return [self.build(item, depth + 1) for item in value]
        if isinstance(value, dict):
            return {_to_text(key): self.build(item, depth + 1) for key, item in value.items()}
        if not isinstance(value, _Call):
            return value
        if value.arguments is None:
            return value.name
        arguments, state = self.build(value.arguments, depth + 1), self.build(value.state, depth + 1)
        return _evaluate_call(value.name, arguments, state)


def _evaluate_call(name: str, arguments: list[Any], state: Any) -> Any:
    if name in ("encode", "bytes", "bytearray"):
        data_argument = arguments[0] if arguments else b""
        return data_argument if isinstance(data_argument, bytes) else data_argument.encode("latin-1")
    if name == "dtype":
        if not _NUMBER_TYPE.fullmatch(kind := _to_text(arguments[0])):
            raise _UnsupportedPickleError(f"a NumPy array of the type {kind[:20]!r}")
        return np.dtype(kind).newbyteorder(">" if _to_text(state[1]) == ">" else "<")
    if name == "scalar":
        return _decode_array(arguments[1], arguments[0], [], "C")[()]
    if name == "_frombuffer":
        return _decode_array(*arguments[:4])
    if name == "_reconstruct":
        _, shape, dtype, fortran, data = state
        return _decode_array(data, dtype, shape, "F" if fortran else "C")
    raise _UnsupportedPickleError(f"a call of numpy.{name}")


def _decode_array(data: bytes, dtype: Any, shape: list[int], order: Any) -> Any:
    if not isinstance(dtype, np.dtype) or math.prod(map(int, shape)) * dtype.itemsize != len(data):
        raise ValueError("a pickled array contradicts its shape")
    values = np.frombuffer(data, dtype).reshape(shape, order=order)
    return values.astype(dtype.newbyteorder("="), order="C")


def _to_text(value: Any) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)
