"""Loaders to measure. Like a user's, they know nothing of formatbench, and import frameworks on demand."""

import itertools
import os
import signal
import subprocess
import sys
import time

HERE = f"{__file__}:"


def make_batches(batches=30, size=4, work=200):
    for _ in range(batches) if batches >= 0 else itertools.count():
        sum(range(work))
        yield [0] * size


def make_slow_batches(seconds=0.001):
    for _ in range(40):
        time.sleep(seconds)
        yield [0] * 4


class SizedLoader:
    """A loader with a `len()`, for epochs that are too long to read."""

    def __init__(self, batches, size=4):
        self.batches, self.size = batches, size

    def __len__(self):
        return self.batches

    def __iter__(self):
        return make_batches(self.batches, self.size)


def start_workers(megabytes=0):
    """One worker stays in the process group, and one leaves it."""
    code = f"buffer = b'x' * {megabytes * 10**6}; print(flush=True)\nwhile True: pass"
    for new_session in (False, True):
        worker = subprocess.Popen(
            [sys.executable, "-c", code], stdout=subprocess.PIPE, start_new_session=new_session
        )
        worker.stdout.readline()
    return make_batches(-1)


def make_broken_loader(failure):
    print("chatter")
    if failure == "empty":
        return
    yield [0]
    if failure == "raise":
        raise KeyError("lost")
    if failure == "crash before its worker" and not os.fork():
        time.sleep(1000)
    if failure.startswith("crash"):
        os.kill(os.getpid(), signal.SIGKILL)
    if failure == "exit":
        os._exit(7)
    if failure == "hang":
        time.sleep(1000)


def return_none():
    return None


def make_blocked_loader(until, fails):
    """Return a loader that blocks before its error or its length until the file `until` exists."""

    def wait_for_file():
        while not os.path.exists(until):
            time.sleep(0.01)

    class BlockedLoader:
        def __iter__(self):
            yield [0]
            if fails:
                wait_for_file()
                raise KeyError("lost")
            yield from make_batches(-1)

        def __len__(self):
            wait_for_file()
            return 9

    return BlockedLoader()


def count_twice(batch):
    return 2 * len(batch)


class Noise:
    def __len__(self):
        return 250

    def __getitem__(self, index):
        import io

        import numpy as np
        from PIL import Image

        file = io.BytesIO()
        Image.fromarray(np.full((32, 32, 3), index, np.uint8)).save(file, "JPEG")
        return np.array(Image.open(file)), index


def make_torch_loader():
    from torch.utils.data import DataLoader

    return DataLoader(Noise(), batch_size=8, num_workers=2, prefetch_factor=4)


def make_tf_pipeline():
    import tensorflow as tf

    jpeg = tf.io.encode_jpeg(tf.zeros((32, 32, 3), tf.uint8))
    samples = tf.data.Dataset.range(250).map(lambda index: {"image": tf.io.decode_jpeg(jpeg), "label": index})
    return samples.batch(8).prefetch(4)


def open_store(directory):
    import formatbench

    return formatbench.open(directory).batches(8)
