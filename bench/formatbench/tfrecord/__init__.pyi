# The public names. `__init__.py` reads this file, and imports each name on first use.

from .compiled import code_path as code_path
from .errors import DamagedError as DamagedError
from .errors import InputError as InputError
from .features import FixedLenFeature as FixedLenFeature
from .features import FixedLenSequenceFeature as FixedLenSequenceFeature
from .features import SparseArray as SparseArray
from .features import VarLenFeature as VarLenFeature
from .files import is_tfrecord as is_tfrecord
from .files import read_records as read_records
from .inspection.summary import infer_spec as infer_spec
from .inspection.summary import summarize as summarize
from .parsing import parse_example as parse_example
from .parsing import parse_single_example as parse_single_example
from .parsing import read_batches as read_batches
from .raw import decode_raw as decode_raw
from .raw import read_fixed_length as read_fixed_length
from .sequences import parse_sequence_example as parse_sequence_example
from .sequences import parse_single_sequence_example as parse_single_sequence_example
from .writer import TFRecordWriter as TFRecordWriter
from .writer import serialize_example as serialize_example
