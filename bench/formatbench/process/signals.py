"""End a command on SIGINT, SIGTERM or SIGHUP, after its cleanup. Library calls install no handler.

The handler raises `KeyboardInterrupt`, which Python discards inside a finalizer or a weak reference's
callback, and which a library may suppress. So it also sets a flag, which `raise_if_interrupted` checks.
"""

import math
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic

INTERRUPTED_EXIT_CODE = 130
# `timeout` and a closing terminal each signal twice. A signal within this time of the last is ignored,
# so that it does not abort the cleanup. A later one still interrupts a command that is stuck.
_CLEANUP_SECONDS = 3.0
# Long enough to return from the finalizer that discarded an interrupt.
_RETRY_SECONDS = 0.05

_is_interrupted = False
_last_raise_time = -math.inf


@contextmanager
def handle_signals() -> Iterator[None]:
    """Raise `KeyboardInterrupt` on each signal, and then exit with 130, however the block ends."""
    global _is_interrupted, _last_raise_time
    previous_hook = sys.unraisablehook

    def retry_discarded_interrupt(unraisable: sys.UnraisableHookArgs) -> None:
        global _last_raise_time
        if unraisable.exc_type is KeyboardInterrupt and threading.current_thread() is threading.main_thread():
            _last_raise_time = -math.inf
            signal.signal(signal.SIGALRM, _handle_interrupt)
            signal.setitimer(signal.ITIMER_REAL, _RETRY_SECONDS)
        else:
            previous_hook(unraisable)

    _last_raise_time = -math.inf
    sys.unraisablehook = retry_discarded_interrupt
    try:
        for signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            # `nohup`, and a shell that starts a background job, ignore signals on purpose.
            if signal.getsignal(signal_number) != signal.SIG_IGN:
                signal.signal(signal_number, _handle_interrupt)
        yield
    finally:
        sys.unraisablehook = previous_hook
        if _is_interrupted:
            signal.setitimer(signal.ITIMER_REAL, 0)
            _is_interrupted = False
            sys.exit(INTERRUPTED_EXIT_CODE)


def raise_if_interrupted() -> None:
    """Raise `KeyboardInterrupt` if the command received a signal.

    Call it between batches and before a commit. It never raises in a library call, nor in cleanup code that
    runs while an exception is being handled.
    """
    global _last_raise_time
    if _is_interrupted and sys.exception() is None:
        _last_raise_time = monotonic()
        raise KeyboardInterrupt


def is_shutting_down() -> bool:
    """Return whether a command or a library call is cleaning up after an interrupt. Thread-safe."""
    main_exception = sys._current_exceptions().get(threading.main_thread().ident or 0)
    return _is_interrupted or isinstance(main_exception, KeyboardInterrupt)


def _handle_interrupt(signal_number: int, frame: object) -> None:
    global _is_interrupted, _last_raise_time
    _is_interrupted = True
    if monotonic() - _last_raise_time > _CLEANUP_SECONDS:
        _last_raise_time = monotonic()
        raise KeyboardInterrupt
