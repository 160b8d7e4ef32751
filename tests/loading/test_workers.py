"""Transforms, worker errors, and the cleanup of threads, processes and file descriptors."""

import gc
import io
import multiprocessing
import os
import random
import subprocess
import sys
import threading
import warnings
from dataclasses import replace
from itertools import count, islice, product

import numpy as np
import psutil
import pytest
from PIL import Image

import formatbench
import loader_transforms as transforms
from formatbench import DamagedError, FormatbenchError, InputError, Loader
from formatbench.core.sample import Sample
from loader_stores import assert_epochs_equal, create_store, list_sample_ids, make_numbered_samples

MODES = [{"workers": 0}, {"workers": 2, "processes": False}, {"workers": 2, "processes": True}]
every_mode = pytest.mark.parametrize("mode", MODES, ids=["inline", "threads", "processes"])


@pytest.fixture(scope="module", autouse=True)
def start_fork_server():
    """The first process starts multiprocessing's own servers, whose descriptors stay open."""
    (process := multiprocessing.Process()).start()
    process.join()
    process.close()


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return create_store(tmp_path_factory.mktemp("stores") / "raw", make_numbered_samples(40))


@pytest.fixture(scope="module")
def sequential_store(tmp_path_factory):
    return create_store(
        tmp_path_factory.mktemp("stores") / "gzip", make_numbered_samples(40), "tfrecord:compression=gzip"
    )


def snapshot_resources():
    return set(threading.enumerate()), set(multiprocessing.active_children()), psutil.Process().num_fds()


@every_mode
def test_an_identity_transform_changes_nothing(store, mode):
    settings = {"batch_size": 16, "size": (60, 50), "fit": "letterbox"}
    actual, expected = (
        list(Loader(store, transform=dict, **settings, **mode)),
        list(Loader(store, **settings)),
    )
    assert_epochs_equal(actual, expected)
    assert [getattr(value, "dtype", None) for value in actual[0].values()] == [
        getattr(value, "dtype", None) for value in expected[0].values()
    ]
    assert (actual[0]["image"].flags.carray, actual[0]["boxes"][1].flags.carray) == (True, True)


@every_mode
def test_a_transform_may_resize_drop_boxes_and_add_keys(store, mode):
    batch = next(iter(Loader(store, 3, dtype="uint8", transform=transforms.crop_and_add_keys, **mode)))
    untransformed = next(iter(Loader(store, 3, dtype="uint8")))
    assert np.array_equal(batch["image"], 255 - untransformed["image"][:, :, :4, :6])
    assert [(boxes.shape, boxes.dtype) for boxes in batch["boxes"]] == [
        ((n, 4), "float32") for n in (0, 0, 1)
    ]
    assert (batch["classes"][2].dtype, batch["size"].tolist()) == ("int64", [[4, 6, 3]] * 3)
    assert (batch["weight"].tolist(), batch["note"]) == ([0, 0.5, 1], untransformed["name"])


def test_a_transform_runs_in_processes_by_default(store):
    def collect_pids(**keywords):
        batches = Loader(store, 4, workers=2, transform=transforms.add_process_id, **keywords)
        return {pid for batch in batches for pid in batch["pid"].tolist()}

    assert (len(collect_pids() - {os.getpid()}), collect_pids(processes=False)) == (2, {os.getpid()})


def test_transform_randomness_depends_on_seed_and_epoch_and_preserves_global_state(store):
    def draw_numbers(epoch=0, **keywords):
        loader = Loader(store, 4, transform=transforms.add_random_numbers, **keywords)
        loader.set_epoch(epoch)
        return [number for batch in loader for key in "ab" for number in batch[key].tolist()]

    before = random.getstate(), np.random.get_state()[1].tolist()
    first = draw_numbers(workers=0)
    assert (random.getstate(), np.random.get_state()[1].tolist()) == before
    assert first == draw_numbers(workers=1) == draw_numbers(workers=3)
    assert len({*first, *draw_numbers(1, workers=1), *draw_numbers(seed=1, workers=1)}) == 3 * 80


@every_mode
def test_a_corrupt_image_is_named_after_the_preceding_batches(tmp_path, mode):
    samples = make_numbered_samples(12)
    samples[9] = replace(samples[9], image=samples[9].image[:-200])
    loader, batches, before = (
        Loader(create_store(tmp_path / "store", samples), 4, **mode),
        [],
        snapshot_resources(),
    )
    with pytest.raises(DamagedError, match=r"^9\.jpg: the image's data is truncated"):
        batches.extend(loader)
    assert (list_sample_ids(batches), snapshot_resources()) == (list(range(8)), before)


@every_mode
def test_a_transforms_error_has_the_samples_name_and_its_traceback(store, mode):
    with pytest.raises(InputError, match=r"transform failed on 21\.jpg: ZeroDivisionError") as caught:
        list(Loader(store, 4, transform=transforms.divide_by_zero_at_21, **mode))
    assert "in divide" in str(caught.getrepr(style="native"))


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda sample: None, "invalid sample for 0.jpg: it must be a dict with an 'image', not None"),
        (
            lambda sample: sample | {"image": sample["image"].astype(int)},
            "is int64 .* must be floats, or uint8",
        ),
        (
            lambda sample: sample | {"image": sample["image"][sample["id"] :]},
            "for 1.jpg: .* another of its batch has",
        ),
        (lambda sample: sample | {"boxes": []}, "for 1.jpg: .* 0 boxes and 1 of 'classes'"),
        (lambda sample: sample | {"boxes": sample["boxes"].T}, r"for 1.jpg: .* 'boxes' have shape \(4, 1\)"),
        (lambda sample: sample | {f"key{sample['id']}": 1}, "only some samples of its batch have"),
        (lambda sample: sample | {"label": [0] * sample["id"]}, "returned 'label' with different shapes"),
    ],
)
def test_what_a_transform_returns_is_checked(store, transform, message):
    with pytest.raises(InputError, match=message):
        list(Loader(store, 4, transform=transform, workers=0))


def test_a_worker_process_that_dies_is_reported_with_its_batch(store):
    with pytest.raises(FormatbenchError, match=r"killed by SIGKILL while it had the batch of 4\.jpg, 5\.jpg"):
        list(Loader(store, 2, transform=transforms.kill_process_at_5, workers=2))


def test_a_failed_send_leaves_no_exported_buffer_to_the_garbage_collector(store, monkeypatch):
    monkeypatch.setattr(sys, "unraisablehook", (unraisable_errors := []).append)
    loader = Loader(store, 2, transform=transforms.kill_process_at_5, workers=1, prefetch=8)
    with pytest.raises(FormatbenchError, match="killed by SIGKILL"):
        list(loader)
    gc.collect()
    assert [error.exc_value for error in unraisable_errors] == []


@every_mode
@pytest.mark.parametrize("shuffle", [False, True])
def test_breaking_out_of_the_loop_releases_all_resources(store, sequential_store, mode, shuffle):
    before = snapshot_resources()
    for directory in store, sequential_store:
        for _ in Loader(directory, 2, shuffle=shuffle, **mode):
            assert snapshot_resources() != before or not mode["workers"]
            break
        assert snapshot_resources() == before
        with Loader(directory, 2, shuffle=shuffle, **mode) as loader:
            next(batches := iter(loader))
        assert (snapshot_resources(), list(batches)) == (before, [])


@pytest.mark.parametrize("stops_at_length", [False, True])
def test_workers_live_across_epochs_until_the_loader_is_closed_or_deleted(store, stops_at_length):
    def collect_pids(loader):
        batches = islice(loader, len(loader)) if stops_at_length else loader
        return {pid for batch in batches for pid in batch["pid"].tolist()}

    before = snapshot_resources()
    loader = Loader(store, 4, workers=2, transform=lambda sample: sample | {"pid": os.getpid()})
    first_pids = collect_pids(loader)
    assert collect_pids(loader) == first_pids
    loader.set_epoch(7)
    assert collect_pids(loader) == first_pids
    loader.close()
    assert snapshot_resources() == before
    assert collect_pids(loader).isdisjoint(first_pids)
    del loader
    assert snapshot_resources() == before


@pytest.mark.parametrize("fixture_name", ["store", "sequential_store"])
def test_the_next_epoch_is_prefetched_before_its_loop_starts(request, fixture_name):
    directory, progress = request.getfixturevalue(fixture_name), threading.Semaphore(0)
    keywords = {"shuffle": True, "flip": True, "processes": False}
    with Loader(directory, 10, transform=lambda sample: progress.release() or sample, **keywords) as loader:
        list(loader)
        assert all(progress.acquire(timeout=30) for _ in range(40 + 20))
        for epoch in 1, 1, 5:
            loader.set_epoch(epoch)
            (expected := Loader(directory, 10, workers=0, **keywords)).set_epoch(epoch)
            assert_epochs_equal(loader, expected)


def test_a_loader_can_be_finalized_in_its_own_worker(store):
    def delete_loader(sample):
        if next(sample_counter) == 40:
            assert is_loop_finished.wait(30)
            loaders.clear()
        return sample

    before, sample_counter, is_loop_finished = set(threading.enumerate()), count(), threading.Event()
    loaders = [Loader(store, 10, workers=1, processes=False, transform=delete_loader)]
    list(loaders[0])
    workers = set(threading.enumerate()) - before
    is_loop_finished.set()
    for worker in workers:
        worker.join(30)
    for closing_thread in set(threading.enumerate()) - before:
        closing_thread.join(30)
    assert set(threading.enumerate()) == before


def test_a_shared_value_changes_the_transform_of_running_workers(store):
    offset = multiprocessing.Value("i", 0)
    with Loader(store, 10, workers=1, transform=lambda sample: sample | {"offset": offset.value}) as loader:
        list(loader)
        offset.value = 3
        assert list(loader)[-1]["offset"].tolist() == [3] * 10


def test_a_transform_that_cannot_be_pickled_is_refused(store):
    lock = threading.Lock()
    with pytest.raises(InputError, match="cannot be sent to a worker process"):
        list(Loader(store, transform=lambda sample: lock and sample))


def test_a_transform_that_hangs_does_not_hang_a_break(store):
    before = snapshot_resources()
    for _ in Loader(store, 2, workers=2, transform=transforms.hang_from_2):
        break
    assert snapshot_resources() == before


def test_workers_stop_at_the_prefetch_depth(store):
    seen_ids, progress_semaphore = [], threading.Semaphore(0)

    def record_sample(sample):
        seen_ids.append(sample["id"])
        progress_semaphore.release()
        return sample

    batches = iter(Loader(store, 1, workers=2, prefetch=3, processes=False, transform=record_sample))
    next(batches)
    assert all(progress_semaphore.acquire(timeout=30) for _ in range(7))
    batches.close()
    assert sorted(seen_ids) == list(range(7))


TRAINING_SCRIPT = """
import multiprocessing, os, sys, threading
from formatbench import Loader

UNPICKLABLE = threading.Lock()

def add_pid(sample):
    assert UNPICKLABLE
    return sample | {"pid": os.getpid()}

if __name__ == "__main__":
    multiprocessing.set_start_method(sys.argv[2])

    # As in a notebook, a worker cannot import this function.
    def add_answer(sample):
        return sample | {"answer": 42}

    idle_loader = Loader(sys.argv[1], workers=1, transform=add_answer)
    print(list(idle_loader)[0]["answer"][0])
    batches = iter(Loader(sys.argv[1], 2, workers=2, transform=add_pid))
    print(next(batches)["pid"][0], next(batches)["pid"][0], flush=True)
    if sys.argv[3] == "killed":
        os.kill(os.getpid(), 9)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "end"), [*product(["forkserver", "fork"], ["exits", "killed"]), ("spawn", "exits")]
)
def test_workers_end_with_a_program_that_never_finishes_its_loop(store, tmp_path, method, end):
    (tmp_path / "train.py").write_text(TRAINING_SCRIPT)
    # This returns only once every process that shares the pipes has ended.
    result = subprocess.run(
        [sys.executable, tmp_path / "train.py", store, method, end],
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert (result.returncode, result.stderr) == (0 if end == "exits" else -9, "")
    assert len(set(result.stdout.splitlines()[-1].split())) == 2
    assert result.stdout.startswith("42\n")


def test_concurrent_decoding_does_not_change_warning_filters(tmp_path, monkeypatch):
    """The first thread to start decoding a PNG finishes first, while the second is still decoding."""
    Image.new("RGB", (4, 4)).save(file := io.BytesIO(), "PNG")
    store = create_store(tmp_path / "store", [Sample(name, file.getvalue(), (4, 4, 3)) for name in "ab"])
    barrier, first_done, convert, order = threading.Barrier(2), threading.Event(), Image.Image.convert, []

    def convert_in_lockstep(image, mode):
        order.append(threading.get_ident())
        # Later calls prefetch the next epoch.
        if not first_done.is_set():
            barrier.wait(30)
            assert order[0] == threading.get_ident() or first_done.wait(30)
        return convert(image, mode)

    monkeypatch.setattr(Image.Image, "convert", convert_in_lockstep)
    before = list(warnings.filters)
    loader = Loader(store, 1, workers=2, processes=False, transform=lambda sample: first_done.set() or sample)
    assert (list_sample_ids(loader), warnings.filters) == ([0, 1], before)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_batch_buffer_is_reused_only_when_no_view_remains(store, workers):
    loader = Loader(store, 2, size=256, workers=workers, prefetch=1)
    buffers = [batch["image"].base for _ in range(2) for batch in loader]
    assert len(set(map(id, buffers))) <= workers + 3
    views = [(batch["image"][1, :, ::64], batch["image"][1, :, ::64].copy()) for batch in loader]
    assert all(np.array_equal(view, copy) for view, copy in views)


@pytest.mark.slow
def test_a_script_without_a_main_guard_is_told_to_add_one(tmp_path):
    formatbench.write(tmp_path / "store", [{"image": np.zeros((4, 4, 3), np.uint8)}]).close()
    script = "import formatbench; list(formatbench.Loader('store', transform=lambda s: s, workers=1))"
    (tmp_path / "train.py").write_text(script)
    completed = subprocess.run([sys.executable, "train.py"], cwd=tmp_path, capture_output=True, text=True)
    assert '`if __name__ == "__main__":`' in completed.stderr.splitlines()[-1]
