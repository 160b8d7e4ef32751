import pytest

from forks import use_fork_server
from formatbench.benchmark.runner.corruption import find_corruption_target, select_search_pattern
from formatbench.core.batch import Batch
from formatbench.core.columns import get_column_arrays
from runs import TinyDataset, plan_run
from samples import make_batch, write_test_store


@pytest.mark.parametrize(
    ("format_spec", "kind"),
    [
        ("raw", "clips"),
        ("float32", "tensor"),
        ("hdf5", "pixels"),
        ("jpeg", "encoded"),
        ("tfrecord:crc=off", "grey"),
    ],
)
def test_exactly_one_image_byte_is_flipped(tmp_path, format_spec, kind):
    batch, schema = make_batch(kind)
    store = write_test_store(tmp_path / "store", format_spec, schema, [batch])
    find_corruption_target(tmp_path / "store", select_search_pattern(batch)).flip_byte()
    actual = Batch.join(list(store.iter_batches()))
    changed = {
        name: sum(
            map(
                int.__ne__,
                get_column_arrays(actual[name])[0].tobytes(),
                get_column_arrays(column)[0].tobytes(),
                strict=True,
            )
        )
        for name, column in batch.columns.items()
    }
    assert changed == dict.fromkeys(batch.columns, 0) | {"image": 1}


@use_fork_server()
def test_run_records_each_formats_reaction_to_corruption(tmp_path):
    formats = ("tfrecord", "tfrecord:crc=off", "raw", "hdf5:compression=gzip")
    run = plan_run(tmp_path, TinyDataset("encoded"), formats=formats, access=("sequential",), cache=("warm",))
    activities = []
    run.measure(
        tmp_path / "result.json",
        60,
        lambda activity, fraction: activities.append(activity),
        test_corruption=True,
    )
    # Beside the name of the user's dataset, it must not sound as if that is being corrupted.
    assert {activity.partition(": ")[2] for activity in activities if "corrupt" in activity} == {
        "testing corruption of scratch copies"
    }
    assert [(store.flipped_byte, store.cut_file) for store in run.result.stores] == [
        ("noticed", "noticed"),
        ("wrong data", "noticed"),
        ("wrong data", "noticed"),
        ("noticed", "noticed"),
    ]
    assert not run.result.failed
