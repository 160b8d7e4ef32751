"""The optional C module's TFRecord functions. Without it, protobuf gives the same results."""

from collections.abc import Sequence
from typing import Any, Protocol, cast

from formatbench.core import compiled
from formatbench.core.columns import Array, Indices


class NativeModule(Protocol):
    """The functions of `core/native/module.c`, which documents them."""

    CRC: str

    def crc32c(self, data: bytes | Array, by_table: bool, /) -> int: ...

    def frame(self, data: Array, start: int, spans: Indices, check_crc: bool, /) -> tuple[int, int, int]: ...

    def scan(
        self, descriptor: int, offsets: Indices, key: bytes, check_crc: bool, /, *outputs: Array
    ) -> bool: ...

    def parse(
        self, blocks: Sequence[bytes | Array], spans: Indices, keys: Sequence[tuple[bytes, int]], /
    ) -> list[Any] | None: ...

    def encode(self, columns: Sequence[Any], records: int, /) -> tuple[Array, Indices] | None: ...


native = cast(NativeModule | None, compiled.native)


def code_path() -> str:
    """Return the parser implementation in use: `c-sse4.2`, `c-armv8`, `c-table` or `protobuf`."""
    return f"c-{native.CRC}" if native else "protobuf"
