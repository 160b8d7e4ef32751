import numpy as np
import pytest

from formatbench.storage.spans import ContiguousByteStrings, are_in_bounds, to_byte_strings

RANDOM = np.random.default_rng(0)
LIMIT = np.iinfo(np.int64)


@pytest.mark.parametrize("strings", [1, 63, 64, 200])
@pytest.mark.parametrize("width", [1, 16])
@pytest.mark.parametrize("counts", [(0, 0), (3, 3), (0, 5), (10, 90), (600, 600), (9000, 9001)])
def test_a_part_of_each_string_is_joined_in_new_memory(strings, width, counts):
    counts, skips = RANDOM.integers(*counts, strings, endpoint=True), RANDOM.integers(0, 9, strings)
    # Each part runs to the end of its string, so the last ends where the buffer does.
    inputs = [RANDOM.bytes(size) for size in (skips + counts * width).tolist()]
    spans = to_byte_strings(inputs)
    first, rest = map(memoryview, spans.split_columns(np.array([0 * skips, skips, spans.sizes]), [1, width]))
    assert first == b"".join(string[:skip] for string, skip in zip(inputs, skips, strict=True))
    assert rest == b"".join(string[skip:] for string, skip in zip(inputs, skips, strict=True))
    assert (first.readonly, rest.readonly) == (False, False)
    joined = spans.concatenate_all()
    assert joined.tobytes() == b"".join(inputs)
    assert (joined.dtype, joined.flags.writeable) == (np.uint8, True)


@pytest.mark.parametrize("strings", [1, 63, 64, 200])
def test_the_head_of_each_string_is_joined(strings):
    inputs = [RANDOM.bytes(size) for size in RANDOM.integers(5, 9, strings).tolist()]
    assert to_byte_strings(inputs).gather_prefixes(5).tobytes() == b"".join(string[:5] for string in inputs)


def test_counts_whose_mean_equals_the_first_are_not_assumed_equal():
    counts = np.array([20, 10, 30] * 30)
    data = RANDOM.integers(0, 256, 200, np.uint8)
    joined = ContiguousByteStrings(data, np.arange(90), counts).concatenate_all()
    assert joined.tobytes() == b"".join(data[start : start + count] for start, count in enumerate(counts))


def test_bounds_check_matches_exact_arithmetic():
    values = [LIMIT.min, LIMIT.min + 50, -1, 0, 1, 99, 100, 101, LIMIT.max - 50, LIMIT.max]
    for start in values:
        for size in values:
            expected = 0 <= start <= start + size <= 100
            assert are_in_bounds(np.array([5, start]), np.array([5, size]), 100) == expected, (start, size)


def test_strings_outside_their_buffer_are_refused():
    with pytest.raises(ValueError, match="outside"):
        ContiguousByteStrings(np.zeros(9, np.uint8), np.array([-1]), np.array([1]))
