# The public names. `__init__.py` reads this file, and imports each name on first use.

from .api.convert import convert as convert
from .api.inspect import inspect as inspect
from .api.inspection import Inspection as Inspection
from .api.result import Result as Result
from .api.run import run as run
from .api.tune import tune as tune
from .conversion.write import write as write
from .core.batch import Batch as Batch
from .core.columns import Nested as Nested
from .core.columns import Ragged as Ragged
from .core.schema import Field as Field
from .core.schema import Schema as Schema
from .errors import DamagedError as DamagedError
from .errors import FormatbenchError as FormatbenchError
from .errors import InputError as InputError
from .errors import RemoteError as RemoteError
from .errors import UnsupportedError as UnsupportedError
from .errors import VerificationError as VerificationError
from .formats.base import Abilities as Abilities
from .formats.base import Format as Format
from .formats.base import Reader as Reader
from .formats.base import SliceReader as SliceReader
from .formats.base import StockReader as StockReader
from .formats.size_breakdown import Inventory as Inventory
from .formats.size_breakdown import Ledger as Ledger
from .loading.loader import Loader as Loader
from .loading.samples import Samples as Samples
from .loading.samples import open as open
from .results.verdict import Verdict as Verdict
from .storage.location import Location as Location
from .storage.location import RangeReader as RangeReader

__version__: str
