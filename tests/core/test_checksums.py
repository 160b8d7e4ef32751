import numpy as np
import pytest
from crc32c import crc32c

from formatbench.core import checksums
from formatbench.core.columns import Nested, Ragged

RNG = np.random.default_rng(0)


@pytest.fixture(autouse=True, params=["C", "Python"])
def implementation(request, monkeypatch):
    if request.param == "C":
        pytest.importorskip("formatbench.core._native")
    else:
        monkeypatch.setattr(checksums, "native", None)


@pytest.mark.parametrize(
    "column",
    [
        np.arange(5),
        np.empty((0, 3)),
        RNG.random((4, 6, 2), np.float32)[:, ::2],
        Ragged.from_bytes([RNG.bytes(size) for size in (0, 1, 7, 8, 200, 0, 5000)]),
        Ragged.from_rows([np.ones((2, 4)), np.ones((0, 4)), np.eye(4)], np.float32, (4,)),
        Ragged.from_rows([[], []], np.int32),
    ],
)
def test_each_row_has_the_crc_of_its_bytes(column):
    expected = [crc32c(column[row].tobytes()) for row in range(len(column))]
    assert checksums.compute_row_checksums(column).tolist() == expected


@pytest.mark.parametrize(
    "image",
    [
        RNG.integers(0, 256, (3, 100_000), np.uint8),
        RNG.random((3, 6), np.float32)[:, ::2],
        np.empty((3, 0)),
        Ragged(np.arange(6.0).reshape(3, 2), np.array([0, 2, 2, 3], np.int32)),
        Ragged(np.arange(6), np.array([0, 9, 3, 6])),
        Nested.from_bytes([[b"ab", b"c"], [], [b"d"]]),
    ],
)
def test_mixed_checksums_equal_the_mix_of_each_column(image):
    columns = [np.arange(3), Ragged.from_bytes([b"abc", b"", b"d"]), image]
    expected = checksums.mix_checksums(map(checksums.compute_row_checksums, columns), 3)
    assert checksums.compute_mixed_checksums(columns, 3).tolist() == expected.tolist()


@pytest.mark.parametrize("invalid_offset", [-(1 << 40), 1 << 40])
def test_corrupt_offsets_read_nothing_outside_the_values(invalid_offset):
    column = Ragged(np.frombuffer(b"abcdef", np.uint8), np.array([0, 2, invalid_offset, 6]))
    assert checksums.compute_row_checksums(column).tolist() == [
        crc32c(row) for row in (b"ab", b"abcdef"[2:invalid_offset], b"abcdef"[invalid_offset:])
    ]
