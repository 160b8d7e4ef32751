"""This process's cumulative remote traffic. Subtract two readings to measure an operation."""

import os
import threading
from collections.abc import Callable
from typing import NamedTuple


class TrafficCounts(NamedTuple):
    requests: int = 0
    """Every attempt, retries included."""
    bytes: int = 0
    """Fetched file contents. Excludes headers, listings, uploads and failed attempts."""
    retries: int = 0


_lock = threading.Lock()
_totals = TrafficCounts()
_listeners: list[Callable[[], None]] = []


def get_counts() -> TrafficCounts:
    return _totals


def add_listener(listener: Callable[[], None]) -> None:
    """Call `listener` on the request thread whenever a count grows. It must not block."""
    _listeners.append(listener)


def add_counts(requests: int = 0, bytes: int = 0, retries: int = 0) -> None:
    """Count the traffic of a library's own client. A `Location` counts its traffic itself."""
    global _totals
    with _lock:
        _totals = TrafficCounts(_totals.requests + requests, _totals.bytes + bytes, _totals.retries + retries)
    for listener in _listeners:
        listener()


def _reset_after_fork() -> None:
    """Replace the lock, since the thread that held it at the fork does not exist in the child."""
    global _lock
    _lock = threading.Lock()
    _listeners.clear()


os.register_at_fork(after_in_child=_reset_after_fork)
