"""Size breakdowns of TFRecord files add up, and an estimated saving equals that of rewriting the file."""

import gzip
import io
import json

import numpy as np
import pytest
from PIL import Image

from formatbench.errors import DamagedError, InputError
from formatbench.explain.size_explanation import explain_size
from formatbench.images import codec
from formatbench.tfrecord import TFRecordWriter
from samples import make_batch, write_test_store
from skips import PUBLIC_DATA_DIRECTORY

RAMP = np.arange(32 * 32 * 3).reshape(32, 32, 3) // 13
IMAGES = [
    (RAMP + np.random.default_rng(seed).integers(0, 9, RAMP.shape)).astype(np.uint8) for seed in range(9)
]
SHAPE = {"height": 32, "width": 32, "depth": 3}


def write_records(path, records, compression=None):
    with TFRecordWriter(path, compression) as writer:
        for record in records:
            writer.write(record)
    return path


def get_savings(path):
    return {saving.remedy: saving for saving in explain_size([str(path)]).records.savings}


def encode_png(image):
    Image.fromarray(image).save(out := io.BytesIO(), "PNG")
    return out.getvalue()


def make_records(key, convert):
    return [{key: convert(image), **SHAPE} for image in IMAGES]


@pytest.mark.parametrize(
    ("remedy", "lossy", "before", "after"),
    [
        ("bytes", False, make_records("x", np.int64), make_records("x", bytes)),
        ("bytes", False, make_records("x", np.float32), make_records("x", bytes)),
        ("bytes", False, make_records("x", lambda image: image / 255), make_records("x", bytes)),
        ("bytes", True, make_records("x", lambda image: image / [50, 61, 73]), make_records("x", bytes)),
        ("jpeg", True, make_records("x", bytes), make_records("x", codec.encode_jpeg)),
        ("jpeg", True, make_records("x", np.int64), make_records("x", codec.encode_jpeg)),
        ("jpeg", True, make_records("x", encode_png), make_records("x", codec.encode_jpeg)),
        ("zigzag", False, [{"x": [-1, 1, -2]}] * 9, [{"x": [1, 2, 3]}] * 9),
        ("short-keys", False, [{"a/long/name": 1, "another": 2}] * 9, [{"a": 1, "b": 2}] * 9),
    ],
)
def test_a_saving_is_that_of_the_rewritten_file(tmp_path, remedy, lossy, before, after):
    saving = get_savings(old := write_records(tmp_path / "old", before))[remedy]
    new = write_records(tmp_path / "new", after)
    assert (saving.sample_bytes, saving.sample_bytes_after) == (old.stat().st_size, new.stat().st_size)
    assert saving.lossy == lossy


def test_savings_of_a_compressed_file_are_measured_after_compression(tmp_path):
    records = [{"a/very/long/name": number % 3} for number in range(500)]
    uncompressed, compressed = (
        write_records(tmp_path / "plain", records),
        write_records(tmp_path / "packed", records, "GZIP"),
    )
    assert get_savings(uncompressed)["gzip"].sample_bytes_after == compressed.stat().st_size
    assert "gzip" not in get_savings(compressed)
    assert get_savings(compressed)["short-keys"].sample_bytes == compressed.stat().st_size


def test_no_remedy_is_suggested_for_efficient_features(tmp_path):
    records = [
        {"image": codec.encode_jpeg(image), "tokens": np.arange(300), "weights": image / [3, 7, 11]}
        for image in IMAGES
    ]
    assert get_savings(write_records(tmp_path / "file", records)).keys() == {"gzip", "short-keys"}


def test_images_are_found_by_content_name_or_shape(tmp_path):
    record = {
        "a": encode_png(IMAGES[0]),
        "image_raw": bytes(99),
        "b": bytes(3072),
        "image_id": bytes(99),
        "c": bytes(99),
    }
    explanation = explain_size([str(write_records(tmp_path / "file", [record | SHAPE]))])
    assert explanation.records.image_keys == ["a", "b", "image_raw"]
    assert explanation.breakdown.parts["image"] == len(record["a"]) + 99 + 3072


def test_a_directory_of_uncompressed_compressed_and_other_files(tmp_path):
    uncompressed = write_records(tmp_path / "a", [{"label": 7}] * 100)
    compressed = write_records(tmp_path / "b", [{"label": 7}, b"foreign"], "ZLIB")
    (tmp_path / "manifest.json").write_text("{}")
    explanation = explain_size([str(tmp_path), str(uncompressed)])
    assert (explanation.files, explanation.samples, explanation.skipped) == (2, 102, ["manifest.json"])
    assert explanation.breakdown.size_bytes == 3400 + compressed.stat().st_size
    assert sum(explanation.breakdown.before_compression.values()) == 3434 + 23
    assert (
        explanation.breakdown.before_compression["unparsed"],
        explanation.records.keys["label"].records,
    ) == (7, 101)
    assert (explanation.records.sampled_record_count, explanation.records.sampled_file_bytes) == (100, 3400)


def test_a_store_of_records_has_features_too(tmp_path):
    batch, schema = make_batch("pixels")
    write_test_store(tmp_path / "store", "tfrecord:pixels=int64", schema, [batch])
    explanation = explain_size([str(tmp_path / "store")])
    assert explanation.records.keys["image_raw"].growth_bytes == np.count_nonzero(batch["image"] > 127)
    assert explanation.breakdown.size_bytes == sum(
        path.stat().st_size for path in (tmp_path / "store").iterdir()
    )


def test_bad_input(tmp_path):
    with pytest.raises(InputError, match="holds no TFRecord"):
        explain_size([str(tmp_path)])
    with pytest.raises(InputError, match="matches no file"):
        explain_size([str(tmp_path / "*.tfrecord")])
    path = write_records(tmp_path / "file", [{"label": 7}] * 3)
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(DamagedError, match="record 2"):
        explain_size([str(path)])


@pytest.mark.public_data
def test_adds_up_on_every_public_record_file():
    files = {
        truth_path.parent / name: expected
        for truth_path in PUBLIC_DATA_DIRECTORY.glob("*/truth.json")
        for name, expected in json.loads(truth_path.read_text()).get("tfrecord", {}).items()
        if expected["readable"]
    }
    assert len(files) > 20
    for path, expected in files.items():
        explanation, data = explain_size([str(path)]), path.read_bytes()
        assert (explanation.breakdown.size_bytes, explanation.samples) == (len(data), expected["records"]), (
            path
        )
        if expected["compression"] == "GZIP":
            assert sum(explanation.breakdown.before_compression.values()) == len(gzip.decompress(data)), path
        foreign = sum(count for kind, count in expected["message"].items() if "not Example" in kind)
        assert explanation.records.foreign_records == foreign, path
