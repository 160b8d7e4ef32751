"""Read an LMDB file in a child process, since a corrupt page can crash LMDB's library.

The child imports this module for every read, so its imports are few.
"""

import math
import os
from collections.abc import Generator, Iterator
from contextlib import closing
from functools import partial
from itertools import islice

from formatbench.errors import DamagedError, WorkerError
from formatbench.process.isolation import iterate_in_subprocess

_GROUP_BYTES = 64 << 10


def read_database(path: str, keys: list[bytes] | None = None) -> Generator[bytes]:
    """Yield the values of `keys`, or every key if that is None. Raises `ValueError` for a corrupt file."""
    from formatbench.process.child import ChildExitedError

    try:
        with closing(iterate_in_subprocess(partial(_read_groups, path, keys), math.inf)) as groups:
            for group in groups:
                yield from group
    except (DamagedError, WorkerError) as error:
        raise ValueError(str(error)) from None
    except ChildExitedError as error:
        raise ValueError(f"LMDB's library failed: {error.cause}") from None


def _read_groups(path: str, keys: list[bytes] | None) -> Iterator[list[bytes]]:
    """Yield the results of `read_database` in lists, since a message for each small item would be slow."""
    import lmdb

    with lmdb.open(path, subdir=False, readonly=True, lock=False) as environment:
        statistics, size_bytes = environment.stat(), os.path.getsize(path)
        if size_bytes < (expected_bytes := (environment.info()["last_pgno"] + 1) * statistics["psize"]):
            raise DamagedError(f"it has {size_bytes:,} bytes, but {expected_bytes:,} were written")
        with environment.begin() as transaction:
            if keys is None:
                # Corrupt pages can form a cycle, which one key more than the expected count reveals.
                cursor, expected_count = transaction.cursor().iternext(values=False), statistics["entries"]
                actual_keys = dict.fromkeys(islice(cursor, min(expected_count, size_bytes) + 1))
                if len(actual_keys) != expected_count:
                    raise DamagedError(f"it claims {expected_count:,} keys, but has {len(actual_keys):,}")
                yield list(actual_keys)
                return
            group, group_bytes = [], 0
            for key in keys:
                if (value := transaction.get(key)) is None:
                    raise DamagedError(f"the key {key[:40]!r} has no value")
                group.append(value)
                if (group_bytes := group_bytes + len(value)) >= _GROUP_BYTES:
                    yield group
                    group, group_bytes = [], 0
            yield group
