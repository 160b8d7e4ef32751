"""Read, parse and write TFRecord files as TensorFlow does, without TensorFlow."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from formatbench.errors import DamagedError as DamagedError
    from formatbench.errors import InputError as InputError
    from formatbench.tfrecord.compiled import code_path as code_path
    from formatbench.tfrecord.features import FixedLenFeature as FixedLenFeature
    from formatbench.tfrecord.features import FixedLenSequenceFeature as FixedLenSequenceFeature
    from formatbench.tfrecord.features import SparseArray as SparseArray
    from formatbench.tfrecord.features import VarLenFeature as VarLenFeature
    from formatbench.tfrecord.files import is_tfrecord as is_tfrecord
    from formatbench.tfrecord.files import read_records as read_records
    from formatbench.tfrecord.inspection.summary import infer_spec as infer_spec
    from formatbench.tfrecord.inspection.summary import summarize as summarize
    from formatbench.tfrecord.parsing import parse_example as parse_example
    from formatbench.tfrecord.parsing import parse_single_example as parse_single_example
    from formatbench.tfrecord.parsing import read_batches as read_batches
    from formatbench.tfrecord.raw import decode_raw as decode_raw
    from formatbench.tfrecord.raw import read_fixed_length as read_fixed_length
    from formatbench.tfrecord.sequences import parse_sequence_example as parse_sequence_example
    from formatbench.tfrecord.sequences import parse_single_sequence_example as parse_single_sequence_example
    from formatbench.tfrecord.writer import TFRecordWriter as TFRecordWriter
    from formatbench.tfrecord.writer import serialize_example as serialize_example

_EXPORTS = {
    "..errors": ("DamagedError", "InputError"),
    ".compiled": ("code_path",),
    ".features": ("FixedLenFeature", "FixedLenSequenceFeature", "SparseArray", "VarLenFeature"),
    ".files": ("is_tfrecord", "read_records"),
    ".parsing": ("parse_example", "parse_single_example", "read_batches"),
    ".raw": ("decode_raw", "read_fixed_length"),
    ".sequences": ("parse_sequence_example", "parse_single_sequence_example"),
    ".inspection.summary": ("infer_spec", "summarize"),
    ".writer": ("TFRecordWriter", "serialize_example"),
}
_MODULE_OF = {name: module for module, names in _EXPORTS.items() for name in names}

if not TYPE_CHECKING:
    __all__ = sorted(_MODULE_OF)

    def __getattr__(name: str) -> Any:
        if name not in _MODULE_OF:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = getattr(importlib.import_module(_MODULE_OF[name], __name__), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return __all__
