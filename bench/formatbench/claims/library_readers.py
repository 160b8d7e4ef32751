"""Formats that read with the library's reader, private to claims 11 and 13.

The claims pair these readers with `raw` in the same workload, without the loader that `--through stock` adds.
"""

from dataclasses import dataclass

from formatbench.formats.hdf5 import Hdf5
from formatbench.formats.tfrecord import TFRecord


@dataclass(frozen=True, kw_only=True)
class TfData(TFRecord):
    use_stock_reader: bool = True


@dataclass(frozen=True, kw_only=True)
class H5py(Hdf5):
    use_stock_reader: bool = True
