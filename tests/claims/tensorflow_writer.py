"""Print claims 1 to 8 as JSON, with every file written by TensorFlow in the directory `sys.argv[1]`."""

import sys
from pathlib import Path

import tensorflow as tf

from formatbench.claims.record_sizes import RecordSizeMeter
from formatbench.claims.suite import SIZE_CLAIMS
from formatbench.reports.commands.claims import format_claims_json


def to_tf_feature(values):
    if isinstance(values, list):
        return tf.train.Feature(bytes_list=tf.train.BytesList(value=values))
    if values.dtype.kind == "f":
        return tf.train.Feature(float_list=tf.train.FloatList(value=values.reshape(-1).tolist()))
    return tf.train.Feature(int64_list=tf.train.Int64List(value=values.reshape(-1).tolist()))


def write_records(path, records):
    with tf.io.TFRecordWriter(str(path)) as writer:
        for record in records:
            if not isinstance(record, bytes):
                features = tf.train.Features(
                    feature={key: to_tf_feature(values) for key, values in record.items()}
                )
                record = tf.train.Example(features=features).SerializeToString()
            writer.write(record)


print(
    format_claims_json(
        [SIZE_CLAIMS[number](RecordSizeMeter(Path(sys.argv[1]), write_records)) for number in range(1, 9)]
    )
)
