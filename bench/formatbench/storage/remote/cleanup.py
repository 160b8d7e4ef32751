"""Remove what was written under a remote prefix, and report what could not be removed."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from formatbench.errors import FormatbenchError, RemoteError
from formatbench.storage.location import Location


@contextmanager
def remove_on_exit(location: Location, remove: Callable[[], None], *, on_success: bool) -> Iterator[None]:
    """Call `remove` after the block. If that fails, the error names the prefix that was left behind."""
    failure: BaseException | None = None
    try:
        yield
    except BaseException as error:
        failure = error
        raise
    finally:
        try:
            if on_success or failure:
                remove()
        except RemoteError as removal_error:
            note = f"What was written under {location}/ could not be removed: delete that prefix yourself."
            if failure is None:
                raise RemoteError(f"{removal_error} {note}") from None
            if isinstance(failure, FormatbenchError):
                failure.args = (f"{failure} {note}",)
            else:
                failure.add_note(note)
