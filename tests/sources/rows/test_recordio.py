import struct

from row_files import pack_uint32
from source_files import import_source, make_image_bytes, write_files


def import_labels(directory, labels):
    records = b""
    for index, values in enumerate(labels):
        data = struct.pack(f"<IfQQ{len(values)}f", len(values), 0, index, 0, *values) + make_image_bytes()
        records += pack_uint32(0xCED7230A, len(data)) + data + bytes(-len(data) % 4)
    return import_source(write_files(directory, {"train.rec": records}))


def test_labels_that_resemble_a_detection_header_are_kept(tmp_path):
    for labels in [[1, 7], [2, 7], [2, 3]], [[2, 7], [2, 7]], [[2, 5, 1, 0, 0, 1, 1], [0] * 7, [1] * 7]:
        assert import_labels(tmp_path, labels).get_field("label_values") == labels


def test_a_detection_record_may_have_no_objects(tmp_path):
    result = import_labels(tmp_path, [[2, 5], [2, 5, 0, 0.25, 0.25, 0.5, 0.5]])
    assert list(result.boxes.values()) == [[], [(0, 10, 5, 20, 10)]]
    assert "label_values" not in result.info.extras
