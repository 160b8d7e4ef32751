"""Small sources of rows, as their usual tools write them."""

import io
import struct
import tarfile

import numpy as np

from source_files import make_image_bytes


def make_tar(members, mode="w", **settings):
    """Return the bytes of a tar file of `members`: names with their bytes or text."""
    with tarfile.open(fileobj=(out := io.BytesIO()), mode=mode, **settings) as archive:
        for name, data in members.items() if isinstance(members, dict) else members:
            data = data.encode() if isinstance(data, str) else data
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return out.getvalue()


def make_shard(numbers, mode="w"):
    members = {}
    for number in numbers:
        members |= {f"{number:03}.cls": str(number % 2), f"{number:03}.jpg": make_image_bytes(seed=number)}
    return make_tar(members, mode)


def make_table(rows):
    import pyarrow as pa

    return pa.Table.from_pylist(rows)


def make_parquet(rows, **settings):
    import pyarrow.parquet

    pyarrow.parquet.write_table(make_table(rows), out := io.BytesIO(), **settings)
    return out.getvalue()


def make_arrow(rows, stream=False):
    import pyarrow as pa

    arrow_table = make_table(rows)
    with (pa.ipc.new_stream if stream else pa.ipc.new_file)(
        out := io.BytesIO(), arrow_table.schema
    ) as writer:
        writer.write_table(arrow_table, 2)
    return out.getvalue()


def make_labeled_rows(count=5):
    return [{"image": make_image_bytes(seed=number), "label": number % 2} for number in range(count)]


def write_lmdb(path, pairs, **settings):
    import lmdb

    with lmdb.open(str(path), 1 << 24, **settings) as environment, environment.begin(write=True) as out:
        for key, value in pairs.items():
            out.put(key.encode(), value)
    return path


def make_datum(**values):
    """Caffe's `Datum`, written by protobuf from the fields of `caffe.proto`."""
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

    kinds, file = descriptor_pb2.FieldDescriptorProto, descriptor_pb2.FileDescriptorProto(name="caffe.proto")
    message = file.message_type.add(name="Datum")
    types = {"data": kinds.TYPE_BYTES, "float_data": kinds.TYPE_FLOAT, "encoded": kinds.TYPE_BOOL}
    for number, name in enumerate(
        ("channels", "height", "width", "data", "label", "float_data", "encoded"), 1
    ):
        label = kinds.LABEL_REPEATED if name == "float_data" else kinds.LABEL_OPTIONAL
        message.field.add(name=name, number=number, type=types.get(name, kinds.TYPE_INT32), label=label)
    (pool := descriptor_pool.DescriptorPool()).Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Datum"))(**values).SerializeToString()


def pack_uint32(*numbers):
    return struct.pack(f"<{len(numbers)}I", *numbers)


def make_npy(array):
    np.save(out := io.BytesIO(), array)
    return out.getvalue()
