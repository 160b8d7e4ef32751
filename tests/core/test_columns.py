import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from formatbench.collation.batch_builder import build_batch, stream_batches
from formatbench.core.columns import Nested, Ragged, compute_row_bytes, join_columns
from formatbench.core.sample import STREAM_BYTES, Sample
from formatbench.errors import InputError
from samples import KINDS, assert_batches_equal, make_batch, split_batch

ITEMS = st.one_of(st.binary(max_size=4), st.binary(min_size=300, max_size=310))


def to_byte_lists(column):
    return [to_byte_lists(row) if isinstance(row, Ragged) else row.tobytes() for row in column]


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.data(), st.booleans())
def test_columns_behave_like_lists(data, nested):
    rows = data.draw(st.lists(st.lists(ITEMS, max_size=3) if nested else ITEMS, min_size=1, max_size=6))
    indices = data.draw(st.lists(st.integers(-len(rows), len(rows) - 1), max_size=8))
    split = data.draw(st.integers(0, len(rows)))
    column = (Nested if nested else Ragged).from_bytes(rows)
    assert to_byte_lists(column.take(np.array(indices, np.int64))) == [rows[index] for index in indices]
    head, tail = column.slice(0, split), column.slice(split, len(rows))
    assert (to_byte_lists(head), to_byte_lists(tail)) == (rows[:split], rows[split:])
    start, stop = (data.draw(st.integers(-8, 8)) for _ in range(2))
    assert to_byte_lists(column.slice(start, stop)) == rows[start:stop]
    assert to_byte_lists(join_columns([tail, head])) == rows[split:] + rows[:split]
    assert list(compute_row_bytes(column)) == [len(b"".join(row) if nested else row) for row in rows]


def test_text_keeps_every_byte():
    names = ["", "画像.jpg", "nul\0", "not utf-8 \udcff"]
    assert Ragged.from_text(names).to_text() == names


@pytest.mark.parametrize("kind", KINDS)
def test_a_batch_is_the_join_of_its_slices(kind):
    batch, _ = make_batch(kind)
    assert_batches_equal(split_batch(batch, 4), batch)


def test_negative_indices_work_in_every_column():
    batch, _ = make_batch("clips", 20)
    assert_batches_equal(batch.take(np.array([-1, -2])), batch.take(np.array([19, 18])))
    assert_batches_equal(batch.slice(-5, -2), batch.slice(15, 18))


def test_streamed_batches_are_bounded_and_numbered():
    samples = (Sample("", bytes(STREAM_BYTES // 2), (1, 1, 3)) for _ in range(5))
    assert [batch["id"].tolist() for batch in stream_batches(samples)] == [[0, 1], [2, 3], [4]]


def test_every_box_needs_a_class():
    with pytest.raises(InputError, match="odd has 1 boxes but 0 classes"):
        build_batch([Sample("odd", b"", (1, 1, 3), boxes=[[0, 0, 1, 1]])])
