"""The text of a `-f` argument: `NAME:key=value,key=value`, where a key with several values is a sweep."""

import itertools
import math
from dataclasses import dataclass

from formatbench.errors import InputError

# Each variant needs a store on disk and a process in memory.
MAX_VARIANTS = 64


@dataclass(frozen=True)
class FormatSpec:
    name: str
    """A registered name, or `file.py:Class`."""
    options: dict[str, list[str]]

    @classmethod
    def parse(cls, text: str) -> FormatSpec:
        file, separator, rest = text.partition(".py:")
        name, _, items = (rest if separator else text).partition(":")
        options: dict[str, list[str]] = {}
        for item in filter(None, map(str.strip, items.split(","))):
            key, equals, value = (piece.strip() for piece in item.partition("="))
            if not equals and not options:
                raise InputError(f"-f {text}: write options as key=value, separated by commas, not '{item}'.")
            if equals and key in options:
                raise InputError(f"-f {text}: the option '{key}' is given twice.")
            if equals:
                options[key] = [value]
            else:
                options[next(reversed(options))].append(item)
        if (count := math.prod(map(len, options.values()))) > MAX_VARIANTS:
            raise InputError(f"-f {text} makes {count:,} formats. Sweep at most {MAX_VARIANTS} at once.")
        return cls(file + separator + name if separator else name, options)

    def __str__(self) -> str:
        options = ",".join(f"{key}={','.join(values)}" for key, values in self.options.items())
        return f"{self.name}:{options}" if options else self.name

    @property
    def swept_options(self) -> list[str]:
        return [key for key, values in self.options.items() if len(values) > 1]

    def list_variants(self, unexpanded_option: str | None = None) -> list[FormatSpec]:
        """Return a spec for each combination of values. `unexpanded_option` keeps all its values in each."""
        choices = [[v] if key == unexpanded_option else [[x] for x in v] for key, v in self.options.items()]
        combinations = itertools.product(*choices)
        return [FormatSpec(self.name, dict(zip(self.options, c, strict=True))) for c in combinations]
