"""The library's reader: a tuned tf.data pipeline, whose tensors are then turned into our batches."""

import functools
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from formatbench.core.batch import Batch
from formatbench.core.columns import Ragged
from formatbench.errors import DamagedError, UnsupportedError
from formatbench.formats.base import Reader
from formatbench.formats.tfrecord.layout import Layout
from formatbench.formats.tfrecord.parts import Key
from formatbench.formats.tfrecord.readers import StreamReader
from formatbench.formats.tfrecord.shards import Shards
from formatbench.tfrecord.compression import Compression
from formatbench.tfrecord.encoding import get_uniform_offsets
from formatbench.tfrecord.lists import FeatureColumn

try:
    import tensorflow as tf
except AttributeError as error:
    # This is how TensorFlow fails with a NumPy that is newer than it supports.
    raise UnsupportedError(
        f"TensorFlow does not import with NumPy {np.__version__} ({error}). "
        "TensorFlow 2.22 requires an older NumPy: pip install 'numpy<2.6'"
    ) from error

BUFFER_BYTES = 256 << 10

# The arguments of `build_pipeline` in this process's last scan, by directory.
_last_scans: dict[Path, tuple[Any, ...]] = {}


class TfDataReader(Reader):
    """Reads shards through tf.data.

    An iterator is started once per epoch, so its cost belongs to opening, when the batch size is unknown.
    Opening therefore starts the pipeline that last scanned this directory, which reads nothing until
    iterated.
    """

    reuses_buffers = False

    def __init__(self, shards: Shards, layout: Layout) -> None:
        if shards.location.path is None:
            raise UnsupportedError("tf.data reads only a local directory")
        self._directory = shards.location.path
        self._shards = shards
        self._layout = layout
        last = _last_scans.get(self._directory)
        self._started_iterators = {last: iter(build_pipeline(*last))} if last else {}

    @property
    def parts(self) -> Sequence[range]:
        return self._shards.ranges

    def scan(self, parts: Sequence[range], batch_size: int) -> Iterator[Batch]:
        shards, keys = self._shards, self._layout.keys
        paths = tuple(str(self._directory / shards.get_name(i)) for i in shards.find_whole_shards(parts))
        remaining = sum(map(len, parts))
        if not remaining:
            return
        _last_scans[self._directory] = arguments = paths, shards.compression, tuple(keys.items()), batch_size
        iterator = self._started_iterators.pop(arguments, None) or iter(build_pipeline(*arguments))
        cause = "its record count differs from the number written"
        try:
            for tensors in islice(iterator, -(-remaining // batch_size)):
                features = {name: _to_lists(key, tensors[name]) for name, key in keys.items()}
                batch = self._layout.decode(features)
                if len(batch) != min(remaining, batch_size):
                    break
                remaining -= len(batch)
                yield batch
        except (tf.errors.OpError, DamagedError) as error:
            cause = " ".join(str(error).split())
        if remaining:
            # TensorFlow's errors name no file or record, and it misses some truncations.
            for _ in StreamReader(shards, self._layout).scan(parts, batch_size):
                pass
            raise DamagedError(f"tf.data cannot read {shards.location}: {cause}")

    def close(self) -> None:
        self._started_iterators.clear()


@functools.lru_cache(maxsize=32)
def build_pipeline(
    paths: tuple[str, ...], compression: Compression, keys: tuple[tuple[str, Key], ...], batch_size: int
) -> Any:
    """Build the pipeline once, as a training job does. Each pass reopens and rereads the files."""
    spec = {name: _to_feature(key) for name, key in keys}

    @tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
    def parse_records(records: Any) -> dict[str, Any]:
        tensors: dict[str, Any] = tf.io.parse_example(records, spec)
        for name, key in keys:
            if key.item_bytes:
                tensors[name] = tf.io.decode_raw(tensors[name], tf.uint8)
            elif not key.length:
                tensors[name] = tensors[name].values, tensors[name].row_splits
        return tensors

    compression_type = "" if compression == "none" else compression.upper()
    options = tf.data.Options()
    # On a worker's one core, the tuner and the prefetching thread that it adds only cost time.
    options.autotune.enabled = False
    dataset = tf.data.TFRecordDataset(paths, compression_type, BUFFER_BYTES)
    return dataset.batch(batch_size).map(parse_records).with_options(options)


def _to_feature(key: Key) -> Any:
    dtype = tf.string if key.dtype == "bytes" else tf.as_dtype(key.dtype)
    # TensorFlow refuses a fixed length of 0, which padding has in a dataset without boxes.
    if not key.length:
        return tf.io.RaggedFeature(dtype, row_splits_dtype=tf.int64)
    return tf.io.FixedLenFeature([] if key.length == 1 else [key.length], dtype)


def _to_lists(key: Key, tensor: Any) -> FeatureColumn:
    if not key.length:
        values, offsets = tensor[0].numpy(), tensor[1].numpy()
        row_length = -1 if len(values) else 0
    else:
        values, row_length = tensor.numpy(), key.length
        offsets = get_uniform_offsets(len(values), row_length)
    if key.item_bytes:
        items = get_uniform_offsets(*values.shape)
        return FeatureColumn(values.reshape(-1), items, offsets, None, row_length)
    if key.dtype == "bytes":
        joined = Ragged.from_bytes(values.reshape(-1).tolist())
        return FeatureColumn(joined.values, joined.offsets, offsets, None, row_length)
    return FeatureColumn(values.reshape(-1), None, offsets, None, row_length)
