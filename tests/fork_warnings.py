"""The marker for a test whose subject is forking, in a process where other tests have started threads."""

import pytest

allow_fork_warnings = pytest.mark.filterwarnings(
    r"ignore:This process .* is multi-threaded, use of fork\(\):DeprecationWarning",
    "ignore:lance is not fork-safe:UserWarning",
)
