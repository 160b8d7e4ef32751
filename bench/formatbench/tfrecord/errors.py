"""The errors that this package exports. Its stub can name only modules inside the package."""

from formatbench.errors import DamagedError as DamagedError
from formatbench.errors import InputError as InputError
