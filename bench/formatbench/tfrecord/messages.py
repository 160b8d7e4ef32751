"""`Example` and `SequenceExample`, in a private descriptor pool so as not to conflict with TensorFlow's."""

from collections.abc import Iterator
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory  # type: ignore[import-untyped]
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]

from formatbench.errors import DamagedError
from formatbench.tfrecord.features import DType
from formatbench.tfrecord.records import Records

DTYPE_BY_KIND: dict[str, DType] = {"bytes_list": "bytes", "float_list": "float32", "int64_list": "int64"}
# protobuf's pure-Python parser raises the second for a key that is not UTF-8.
DECODE_ERRORS = (DecodeError, UnicodeDecodeError)

_PACKAGE = "formatbench"
_Field = descriptor_pb2.FieldDescriptorProto


def _add_field(message: Any, name: str, kind: Any, *, repeated: bool = False, **options: Any) -> None:
    """Add the next field, of a scalar type or of the message named `kind`."""
    if isinstance(kind, str):
        kind, options["type_name"] = _Field.TYPE_MESSAGE, f".{_PACKAGE}.{kind}"
    label = _Field.LABEL_REPEATED if repeated else _Field.LABEL_OPTIONAL
    message.field.add(name=name, number=len(message.field) + 1, type=kind, label=label, **options)


def _add_map(message: Any, name: str, value: str) -> None:
    entry = message.nested_type.add(name=f"{value}Entry")
    entry.options.map_entry = True
    _add_field(entry, "key", _Field.TYPE_STRING)
    _add_field(entry, "value", value)
    _add_field(message, name, f"{message.name}.{entry.name}", repeated=True)


def _build_classes(*names: str) -> list[Any]:
    file = descriptor_pb2.FileDescriptorProto(name="example.proto", package=_PACKAGE, syntax="proto3")
    add = file.message_type.add
    feature = add(name="Feature")
    feature.oneof_decl.add(name="kind")
    scalars = {"BytesList": _Field.TYPE_BYTES, "FloatList": _Field.TYPE_FLOAT, "Int64List": _Field.TYPE_INT64}
    for kind, (name, scalar) in zip(DTYPE_BY_KIND, scalars.items(), strict=True):
        _add_field(add(name=name), "value", scalar, repeated=True)
        _add_field(feature, kind, name, oneof_index=0)
    _add_map(add(name="Features"), "feature", "Feature")
    _add_field(add(name="FeatureList"), "feature", "Feature", repeated=True)
    _add_map(add(name="FeatureLists"), "feature_list", "FeatureList")
    _add_field(add(name="Example"), "features", "Features")
    sequence = add(name="SequenceExample")
    _add_field(sequence, "context", "Features")
    _add_field(sequence, "feature_lists", "FeatureLists")
    pool: Any = descriptor_pool.DescriptorPool()
    pool.Add(file)
    descriptors = (pool.FindMessageTypeByName(f"{_PACKAGE}.{name}") for name in names)
    return list(map(message_factory.GetMessageClass, descriptors))


Example, SequenceExample, Int64List = _build_classes("Example", "SequenceExample", "Int64List")


def decode_messages(records: Records, message_type: Any) -> Iterator[Any]:
    for row, payload in enumerate(records):
        try:
            yield message_type.FromString(payload)
        except DECODE_ERRORS as error:
            raise DamagedError(
                f"{records.describe_row(row)} is not a valid {message_type.DESCRIPTOR.name} "
                f"({str(error).rpartition(': ')[2]}). It starts with {payload[:16]!r}. "
                "`formatbench inspect FILE` shows what a file holds."
            ) from None


def get_dtype_and_values(feature: Any) -> tuple[DType | None, Any]:
    """Return the dtype and values of a `Feature`, or `(None, ())` if it is None or has no kind."""
    kind = None if feature is None else feature.WhichOneof("kind")
    return (DTYPE_BY_KIND[kind], getattr(feature, kind).value) if kind else (None, ())
