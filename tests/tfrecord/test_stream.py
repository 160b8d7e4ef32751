import gzip
import io
import os
import struct
import threading
import tracemalloc
import zlib

import numpy as np
import pytest
from crc32c import crc32c

from formatbench.errors import DamagedError, InputError
from formatbench.tfrecord import is_tfrecord, read_records, stream
from formatbench.tfrecord.framing import frame_payload

pytestmark = pytest.mark.usefixtures("implementation")

PAYLOADS = [b"first", b"", b"third record", b"last"]
UNCOMPRESSED = b"".join(map(frame_payload, PAYLOADS))
COMPRESSORS = {"none": bytes, "gzip": gzip.compress, "zlib": zlib.compress}


@pytest.fixture
def write_file(tmp_path):
    def write_file(data):
        (tmp_path / "data").write_bytes(data)
        return tmp_path / "data"

    return write_file


def make_header(length):
    crc = crc32c(struct.pack("<Q", length))
    return struct.pack("<QI", length, ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)


def flip_bit(data, position):
    return data[:position] + bytes([data[position] ^ 1]) + data[position + 1 :]


@pytest.mark.parametrize("compression", COMPRESSORS)
@pytest.mark.parametrize("block_bytes", [1, 37, 1 << 20])
def test_records_of_any_size_cross_blocks(write_file, monkeypatch, compression, block_bytes):
    monkeypatch.setattr(stream, "BLOCK_BYTES", block_bytes)
    rng = np.random.default_rng(0)
    payloads = [rng.bytes(size) for size in (0, 1, 21, 300_000, 0, 1_500_000, 7)]
    path = write_file(COMPRESSORS[compression](b"".join(map(frame_payload, payloads))))
    assert is_tfrecord(path)
    assert list(read_records(path)) == payloads


@pytest.mark.parametrize("count", [4095, 4096, 4097, 9000])
def test_many_records_in_one_block(write_file, count):
    payloads = [b"%d" % number for number in range(count)]
    assert list(read_records(write_file(b"".join(map(frame_payload, payloads))))) == payloads


@pytest.mark.parametrize("length", [0x088B1F, 0x9C78])
def test_a_plain_file_may_start_with_a_compression_magic(write_file, length):
    assert list(read_records(write_file(frame_payload(bytes(length))))) == [bytes(length)]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (flip_bit(UNCOMPRESSED, 38), "the checksum of its length does not match"),
        (flip_bit(UNCOMPRESSED, 50), "the checksum of its data does not match"),
        (UNCOMPRESSED[:42], "the file ends 5 bytes into its 12-byte header"),
        (UNCOMPRESSED[:52], "the file is truncated: the record takes 28 bytes, and 15 are left"),
    ],
)
def test_corruption_error_has_the_record_index_and_offset(write_file, data, cause):
    path = write_file(data)
    with pytest.raises(DamagedError) as caught:
        list(read_records(path))
    assert str(caught.value).startswith(
        f"{path}, record 2 at byte 37: {cause}. The 2 records before it are valid."
    )


@pytest.mark.parametrize("compression", COMPRESSORS)
def test_no_truncation_or_bit_flip_gives_wrong_records(write_file, compression):
    data = COMPRESSORS[compression](UNCOMPRESSED)
    for size in set(range(1, len(data))) - ({21, 37, 65} if compression == "none" else set()):
        with pytest.raises(DamagedError):
            list(read_records(write_file(data[:size])))
    for position in range(len(data)):
        actual = []
        try:
            actual += read_records(write_file(flip_bit(data, position)))
        except DamagedError:
            assert actual == PAYLOADS[: len(actual)]
        else:
            assert compression == "gzip", "only gzip's own header has bytes that nothing checks"
            assert actual == PAYLOADS


def test_bytes_after_a_gzip_stream_are_corruption(write_file):
    with pytest.raises(
        DamagedError, match=r"record 4 at byte 85 of the decompressed data: the gzip stream is corrupt"
    ):
        list(read_records(write_file(gzip.compress(UNCOMPRESSED) + b"junk")))


def test_check_crc_skips_only_the_payloads_checksum(write_file):
    assert list(read_records(write_file(flip_bit(UNCOMPRESSED, 12)), check_crc=False)) == [
        b"girst",
        *PAYLOADS[1:],
    ]
    with pytest.raises(DamagedError, match="checksum of its length"):
        list(read_records(write_file(flip_bit(UNCOMPRESSED, 21)), check_crc=False))


@pytest.mark.parametrize("compression", COMPRESSORS)
@pytest.mark.parametrize("length", [2**31 - 1, 2**40, 2**64 - 1])
def test_an_invalid_length_does_not_allocate_memory(write_file, compression, length):
    path = write_file(COMPRESSORS[compression](UNCOMPRESSED + make_header(length) + bytes(2 << 20)))
    tracemalloc.start()
    try:
        with pytest.raises(DamagedError, match=r"record 4 at byte 85.*(truncated|limit)"):
            list(read_records(path))
        assert tracemalloc.get_traced_memory()[1] < 20 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("size", [0, 1024 * 1500, 1024 * 1500 + 500])
def test_a_file_that_shrinks_while_it_is_read(write_file, size):
    path = write_file(frame_payload(bytes(1008)) * 3000)
    records = read_records(path)
    next(records)
    os.truncate(path, size)
    with pytest.raises(DamagedError, match=r"shrank|truncated|ends \d+ bytes into"):
        list(records)


def test_a_pipe_can_be_read(tmp_path):
    os.mkfifo(path := tmp_path / "pipe")
    assert not is_tfrecord(path)
    writer = threading.Thread(target=path.write_bytes, args=[gzip.compress(UNCOMPRESSED)])
    writer.start()
    assert list(read_records(path)) == PAYLOADS
    writer.join()


def test_short_reads_are_not_taken_for_the_end():
    class ShortReadFile(io.BytesIO):
        def readinto(self, buffer):
            return super().readinto(buffer[:3])

    assert [
        payload for chunk in stream.RecordStream(ShortReadFile(UNCOMPRESSED), "x") for payload in chunk
    ] == PAYLOADS


@pytest.mark.parametrize(
    "data", [b"name,label\ncat.jpg,1\n", b"x", bytes(99), gzip.compress(b"some other text", mtime=0)]
)
def test_non_tfrecord_files_are_detected(write_file, data):
    assert not is_tfrecord(write_file(data))
    with pytest.raises(DamagedError, match="probably not a TFRecord file"):
        list(read_records(write_file(data)))


def test_empty_and_unreadable_files(write_file, tmp_path):
    assert list(read_records(write_file(b""))) == []
    assert not any(map(is_tfrecord, [write_file(b""), tmp_path, tmp_path / "absent"]))
    for path in (tmp_path, tmp_path / "absent"):
        with pytest.raises(InputError, match="cannot be read"):
            list(read_records(path))
