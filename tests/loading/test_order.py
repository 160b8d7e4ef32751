"""Which samples each rank gets, in which batches, and resuming from a saved position."""

import json
import pickle
from itertools import islice

import numpy as np
import pytest

import formatbench
from formatbench import InputError, Loader
from formatbench.core.extra_fields import STANDARD_FIELDS
from formatbench.loading import shuffle_buffer
from formatbench.loading.sampler import Sampler
from loader_stores import (
    assert_epochs_equal,
    create_store,
    list_batch_ids,
    list_sample_ids,
    make_numbered_samples,
)
from source_files import list_installed_formats

SAMPLE_COUNT = 65
SEQUENTIAL_FORMATS = (
    "tfrecord:compression=gzip,shards=1",
    "tfrecord:compression=gzip,shards=3",
    "webdataset:preset=stock",
)
READ_MODES = [
    ("raw", {}),
    ("raw", {"shuffle": True}),
    ("raw", {"shuffle": True, "buffer": 12}),
    (SEQUENTIAL_FORMATS[0], {}),
    (SEQUENTIAL_FORMATS[1], {}),
    (SEQUENTIAL_FORMATS[1], {"shuffle": True}),
    (SEQUENTIAL_FORMATS[1], {"shuffle": True, "buffer": 12}),
]
every_read_mode = pytest.mark.parametrize(("format", "keywords"), READ_MODES)
SPLIT_MEMBERS = {
    "all": range(SAMPLE_COUNT),
    "val": range(0, SAMPLE_COUNT, 4),
    "late": range(40, SAMPLE_COUNT),
}


@pytest.fixture(scope="module")
def get_store(tmp_path_factory):
    root = tmp_path_factory.mktemp("stores")
    samples = make_numbered_samples(
        SAMPLE_COUNT, lambda n: ",".join(name for name in ("val", "late") if n in SPLIT_MEMBERS[name])
    )

    def get_or_create_store(format):
        if not (directory := root / format).exists():
            create_store(directory, samples, format, {"split": STANDARD_FIELDS["split"]})
        return formatbench.open(directory, split="all")

    return get_or_create_store


@pytest.mark.parametrize("format", [*list_installed_formats(), *SEQUENTIAL_FORMATS])
@pytest.mark.parametrize("shuffle", [False, True])
def test_every_format_gives_two_ranks_as_many_batches_and_each_sample_once(get_store, format, shuffle):
    ranks = [
        Loader(get_store(format), 16, shuffle=shuffle, workers=2, rank=n, world_size=2) for n in range(2)
    ]
    epochs = [list(loader) for loader in ranks]
    assert [len(loader) for loader in ranks] == [len(batches) for batches in epochs] == [3, 3]
    actual_ids = list_sample_ids(epochs[0] + epochs[1])
    assert sorted(actual_ids) == list(range(SAMPLE_COUNT))
    assert (actual_ids != sorted(actual_ids)) == shuffle
    for batch in epochs[0]:
        assert batch["name"] == [f"{n}.jpg" for n in batch["id"]]
        assert batch["label"].tolist() == batch["id"].tolist()
        assert [row.tolist() for row in batch["classes"]] == [[n] * (n % 3) for n in batch["id"]]


@every_read_mode
@pytest.mark.parametrize("split", SPLIT_MEMBERS)
@pytest.mark.parametrize("drop_last", [False, True])
def test_ranks_have_equal_batch_counts_for_any_batch_and_world_size(
    get_store, format, keywords, split, drop_last
):
    members = list(SPLIT_MEMBERS[split])
    for batch_size, world_size in (2, 2), (4, 4), (8, 1), (5, 3), (100, 7):
        settings = {
            "split": split,
            "drop_last": drop_last,
            "world_size": world_size,
            "workers": 0,
            **keywords,
        }
        ranks = [Loader(get_store(format), batch_size, rank=rank, **settings) for rank in range(world_size)]
        planned = [[indices.tolist() for indices in loader.batch_ids()] for loader in ranks]
        assert [list_batch_ids(loader) for loader in ranks] == planned
        assert {len(batches) for batches in planned} == {len(loader) for loader in ranks} == {len(ranks[0])}
        sizes = [len(batch) for batches in planned for batch in batches]
        actual_ids = sorted(n for batches in planned for batch in batches for n in batch)
        if drop_last:
            assert sizes == [batch_size] * (len(members) // (batch_size * world_size) * world_size)
            assert len(set(actual_ids) & set(members)) == len(actual_ids)
        else:
            assert (actual_ids, min(sizes) > 0, max(sizes) <= batch_size) == (members, True, True)


@every_read_mode
def test_only_batches_of_one_repeat_a_sample(get_store, format, keywords):
    actual_ids = [
        list_sample_ids(Loader(get_store(format), 1, rank=n, world_size=2, workers=0, **keywords))
        for n in range(2)
    ]
    assert ([len(indices) for indices in actual_ids], set(actual_ids[0] + actual_ids[1])) == (
        [33, 33],
        set(range(SAMPLE_COUNT)),
    )


@every_read_mode
def test_batches_do_not_depend_on_the_workers(get_store, format, keywords):
    def load_epoch(**overrides):
        return list(
            Loader(get_store(format), 8, fit="random-crop", flip=True, seed=3, **keywords, **overrides)
        )

    expected = load_epoch(workers=0)
    for overrides in {"workers": 1}, {"workers": 3, "prefetch": 1}, {"workers": 2, "processes": True}:
        assert_epochs_equal(load_epoch(**overrides), expected)


@pytest.mark.parametrize("format", ["raw", SEQUENTIAL_FORMATS[1]])
def test_each_loop_is_the_next_epoch_unless_one_is_set(get_store, format):
    loader = Loader(get_store(format), 8, shuffle=True)
    first, second = list_batch_ids(loader), list_batch_ids(islice(loader, 2))
    third = list_batch_ids(loader)
    assert (loader.epoch, first[:2] != second != third[:2]) == (3, True)
    loader.set_epoch(1)
    assert list_batch_ids(loader)[:2] == second
    assert list_batch_ids(Loader(get_store(format), 8, shuffle=True)) == first
    assert list_batch_ids(Loader(get_store(format), 8, shuffle=True, seed=1)) != first


@every_read_mode
@pytest.mark.parametrize("rank", [0, 1])
def test_a_saved_state_resumes_at_the_next_batch(get_store, format, keywords, rank):
    def create_loader(workers):
        loader = Loader(get_store(format), 8, flip=True, workers=workers, rank=rank, world_size=2, **keywords)
        loader.set_epoch(4)
        return loader

    first = create_loader(2)
    states, batches = [first.state_dict()], []
    for batch in first:
        states.append(json.loads(json.dumps(first.state_dict())))
        batches.append(batch)
    final_state, next_epoch = first.state_dict(), list(first)
    for batch_count, state in enumerate(states):
        resumed = create_loader(batch_count % 2)
        resumed.load_state_dict(state)
        resumed.set_epoch(4)
        iter(resumed)
        assert_epochs_equal(resumed, batches[batch_count:])
        assert_epochs_equal(resumed, next_epoch)
    resumed.load_state_dict(final_state)
    assert_epochs_equal(resumed, next_epoch)


def test_a_state_saved_on_the_last_batch_resumes_with_the_next_epoch(get_store):
    first, resumed = (
        Loader(get_store("raw"), 8, shuffle=True, flip=True, seed=seed, split="late") for seed in (3, None)
    )
    resumed.load_state_dict([first.state_dict() for _ in first][-1])
    assert resumed.epoch == 1
    assert_epochs_equal(resumed, first)


@pytest.mark.parametrize(("buffer_bytes", "world_size"), [(0, 1), (1 << 20, 4)])
def test_a_streamed_store_of_sorted_classes_gives_mixed_batches(
    get_store, monkeypatch, buffer_bytes, world_size
):
    """With no bytes to spare, the buffer holds a fifth of the store. Each shard is one class."""
    monkeypatch.setattr(shuffle_buffer, "DEFAULT_BUFFER_SAMPLES", 13)
    monkeypatch.setattr(shuffle_buffer, "_DEFAULT_BUFFER_BYTES", buffer_bytes)
    store = get_store("tfrecord:compression=gzip,shards=8")
    loader = Loader(store, 16, shuffle=True, drop_last=True, rank=0, world_size=world_size, split="all")
    assert min(len(set(batch["id"] * 8 // SAMPLE_COUNT)) for batch in loader) >= 6


@pytest.mark.parametrize("sample_count", [5, 8, 9, 14])
@pytest.mark.parametrize("keywords", [{}, {"shuffle": True}, {"shuffle": True, "buffer": 4}])
def test_padding_follows_every_sample_of_the_last_step(sample_count, keywords):
    sampler = Sampler(
        sample_count=sample_count,
        batch_size=2,
        world_size=4,
        equal_batch_counts=True,
        pad_last_batch=True,
        **keywords,
    )
    batches = sampler.interleave_ranks(0)
    assert len({len(batch) for batch in batches[-4:]}) == 1
    assert sorted(np.concatenate(batches)[:sample_count]) == list(range(sample_count))


def test_the_state_of_other_settings_is_refused(get_store):
    state = Loader(get_store("raw"), 8).state_dict()
    with pytest.raises(InputError, match="saved with batch_size=8, but this Loader has batch_size=4"):
        Loader(get_store("raw"), 4).load_state_dict(state)
    with pytest.raises(InputError, match="not the state of a Loader"):
        Loader(get_store("raw"), 8).load_state_dict({"epoch": 1})
    with pytest.raises(InputError, match="counts 10 batches, but an epoch has 9"):
        Loader(get_store("raw"), 8).load_state_dict(state | {"batches": 10})


def test_the_rank_comes_from_torchrun_before_the_process_group_exists(get_store, monkeypatch):
    earlier_loader = Loader(get_store("raw"))
    list(earlier_loader)
    monkeypatch.setenv("RANK", "2")
    monkeypatch.setenv("WORLD_SIZE", "5")
    unpickled_loader = pickle.loads(pickle.dumps(earlier_loader))
    assert (
        list_sample_ids(Loader(get_store("raw")))
        == list_sample_ids(earlier_loader)
        == list_sample_ids(unpickled_loader)
        == list(range(26, 39))
    )
    assert list_sample_ids(Loader(get_store("raw"), world_size=1)) == list(range(SAMPLE_COUNT))
