"""Errors that a user can act on. Each message names the location, the cause and the remedy."""


class FormatbenchError(Exception):
    """Base of every error that the command line prints as one message, without a traceback."""


class InputError(FormatbenchError, ValueError):
    """An argument, an option or a file is invalid."""


class DamagedError(InputError):
    """Stored data is corrupt: it is truncated, fails a checksum or is inconsistent."""


class UnsupportedError(FormatbenchError):
    """A format does not support this dataset or workload. A run lists the case as skipped."""


class VerificationError(FormatbenchError):
    """A format returned data that differs from what was written, or broke a fairness rule."""


class RemoteError(FormatbenchError):
    """Remote storage refused a request, or could not be reached. The message never holds a credential."""


class WorkerError(FormatbenchError):
    """A child process raised an exception that is not a `FormatbenchError`."""
