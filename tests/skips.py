"""With `--everything`, a skip is a failure, unless it is a `skipif` on the platform or a `NotApplicable`."""

from pathlib import Path

import pytest

PUBLIC_DATA_DIRECTORY = Path(__file__).resolve().parents[2] / "shared" / "data"


class NotApplicable(pytest.skip.Exception):
    """Skips a case that no installation would make runnable."""
