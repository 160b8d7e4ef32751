"""Assign numbers to the classes of a source."""

import re
from collections.abc import Iterable, Mapping
from itertools import zip_longest
from typing import Any

import numpy as np

from formatbench.core.sample import NO_LABEL
from formatbench.sources.files.paths import get_natural_sort_key
from formatbench.sources.import_log import ImportLog

# Class names are stored in a list, whose length the highest class number determines.
MAX_CLASSES = 100_000
# pandas writes the integers of a column with missing values as `3.0`.
_INTEGER = re.compile(r"(-?[0-9]{1,18})(?:\.0*)?")


def assign_name_numbers(names: Iterable[str]) -> dict[str, int]:
    """Number the distinct `names` in natural sort order, independent of their input order."""
    return {name: number for number, name in enumerate(sorted(set(names), key=get_natural_sort_key))}


def list_class_names(names: Mapping[int, str], used_numbers: Iterable[int]) -> tuple[str, ...]:
    """Return a name for every class number up to the highest. The default name is the number."""
    return tuple(names.get(number, str(number)) for number in range(max([-1, *names, *used_numbers]) + 1))


def assign_text_numbers(
    texts: set[str], declared: Mapping[int, str]
) -> tuple[dict[str, int], tuple[str, ...]]:
    """Return the number of each of `texts`, and the class names, for files that store every class as text.

    Integers keep their numbers, and `declared` names get theirs. Other texts are numbered by name.
    """
    digits = {text: match[1] for text in texts if (match := _INTEGER.fullmatch(text))}
    names = {int(value): value for value in digits.values()}
    # `0` and `00` are two classes, and `unnamed` is the importers' class for a box without one.
    are_integers = len(names) == len(set(digits.values())) > 0 and texts - {"unnamed"} == digits.keys()
    if not (are_integers or (declared and texts)):
        numbers = assign_name_numbers(texts)
        return numbers, tuple(numbers)
    names |= declared
    numbers = {name: number for number, name in names.items()} | {k: int(v) for k, v in digits.items()}
    for text in assign_name_numbers(texts - numbers.keys()):
        numbers[text] = max(-1, *names) + 1
        names[numbers[text]] = text
    return numbers, list_class_names(names, ()) if max(names) < MAX_CLASSES else ()


class ClassNumbering:
    """Keeps a source's class numbers, unless they are missing or contradict its class names."""

    def __init__(self) -> None:
        self._pairs: set[tuple[int | None, str | None]] = set()
        self._number_by_name: dict[str, int] | None = None
        self._is_assigned = False
        self.is_valid = True
        """Whether every added value was a name, an integer or missing."""

    @property
    def names(self) -> set[str]:
        return {name for _, name in self._pairs if name is not None}

    @property
    def is_numbered_by_name(self) -> bool:
        """Whether a name lacks a valid number, or shares it, so that every number depends on all names."""
        numbers = [number for number, name in self._pairs if name is not None]
        return len({n for n in numbers if n is not None and 0 <= n < MAX_CLASSES}) < len(numbers)

    def add_pairs(self, numbers: Iterable[int], names: Iterable[str]) -> None:
        """Record classes given as parallel `numbers` and `names`. Either may be empty."""
        self._pairs.update(zip_longest(numbers, names))

    def add_values(self, values: Iterable[Any]) -> None:
        """Record `values`, each of which is a class name, a class number, None or NaN."""
        for value in values:
            if isinstance(value, str):
                self._pairs.add((None, value))
            elif (
                isinstance(value, int | float | np.integer | np.floating | np.bool_)
                and value % 1 == 0
                and abs(int(value)) < 1 << 63
            ):
                self._pairs.add((int(value), None))
            elif value is not None and not (isinstance(value, float | np.floating) and np.isnan(value)):
                self.is_valid = False

    def assign_numbers(
        self, declared: Mapping[int, str], log: ImportLog, sibling_names: Iterable[str] = ()
    ) -> tuple[str, ...]:
        """Number the recorded classes and return their names. `declared` has the source's names by number."""
        self._is_assigned = True
        used = {number for number, _ in self._pairs if number is not None}
        if not self.is_numbered_by_name:
            names = {number: name for number, name in self._pairs if number is not None and name is not None}
            in_range = max(used, default=0) < MAX_CLASSES
            return list_class_names({**declared, **names}, used if in_range and (declared or names) else ())
        if used:
            log.add_note("Class numbers and class texts disagree, so the classes are numbered by their text.")
        all_names = (str(number) if name is None else name for number, name in self._pairs)
        self._number_by_name = assign_name_numbers([*all_names, *sibling_names])
        return tuple(self._number_by_name)

    def get_number(self, value: Any) -> int:
        """Return the number of the class `value`, or `NO_LABEL` if it is missing."""
        # Items are read for their image sizes before the numbers are assigned.
        if not self._is_assigned or value is None or value != value:
            return NO_LABEL
        if self._number_by_name is None:
            return int(value)
        return self._number_by_name[value if isinstance(value, str) else str(int(value))]

    def get_numbers(self, numbers: list[int], names: list[str]) -> list[int]:
        """Return the numbers of classes that were given to `add_pairs` as `numbers` and `names`."""
        return numbers if self._number_by_name is None else list(map(self.get_number, names or numbers))
