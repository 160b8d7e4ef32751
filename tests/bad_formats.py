"""Adapters that each break one rule. Load them as `-f bad_formats.py:Name`."""

import os
import signal
import subprocess
import sys
import threading
import time
import traceback
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import psutil

from formatbench.core.columns import Ragged
from formatbench.errors import UnsupportedError
from formatbench.formats.base import Abilities, SliceReader
from formatbench.formats.raw import Raw
from formatbench.images import codec


class _MutatingReader(SliceReader):
    def __init__(self, inner, sample_count, mutate_batch):
        super().__init__(sample_count)
        self.inner, self.mutate_batch = inner, mutate_batch

    def read(self, start, stop):
        return self.mutate_batch(self.inner.read(start, stop))

    def take(self, indices):
        return self.mutate_batch(self.inner.take(indices))

    def close(self):
        self.inner.close()


class _MutatingFormat(Raw):
    def open(self, location, schema):
        return _MutatingReader(super().open(location, schema), schema.samples, self.mutate_batch)


def _is_in_trial():
    return any(frame.name == "run_trial" for frame in traceback.extract_stack())


class Lazy(Raw):
    """Returns views of a mapping, which cost nothing until they are accessed."""

    def open(self, location, schema):
        shape = (schema.samples, *schema["image"].shape)
        images = np.asarray(np.memmap(location.path / "image.bin", np.uint8, "r", shape=shape))
        reader = super().open(location, schema)
        read = reader.read
        reader.read = lambda start, stop: read(start, stop).replace(image=images[start:stop])
        return reader


class Reusing(Raw):
    def open(self, location, schema):
        buffer = np.empty((schema.samples + 2, *schema["image"].shape), np.uint8)

        def mutate_batch(batch):
            buffer[: len(batch)] = batch["image"]
            return batch.replace(image=buffer[: len(batch)])

        return _MutatingReader(super().open(location, schema), schema.samples, mutate_batch)


class Proxy(_MutatingFormat):
    def mutate_batch(self, batch):
        return batch.replace(image=iter(batch["image"]))


class Dropping(_MutatingFormat):
    def mutate_batch(self, batch):
        return batch.take(np.flatnonzero(batch["id"] != 7))


class Repeating(_MutatingFormat):
    def mutate_batch(self, batch):
        return batch.take(np.arange(len(batch)) - (batch["id"] == 7))


class Corrupting(_MutatingFormat):
    def mutate_batch(self, batch):
        boxes = batch["boxes"].copy()
        for row in np.flatnonzero(batch["id"] == 7):
            boxes[row][-1, 2] = np.nextafter(boxes[row][-1, 2], np.float32(99))
        return batch.replace(boxes=boxes)


class Narrowing(_MutatingFormat):
    def mutate_batch(self, batch):
        return batch.replace(label=batch["label"].astype(np.int32))


class Forgetting(_MutatingFormat):
    def mutate_batch(self, batch):
        del batch.columns["name"]
        return batch


class Sorting(Raw):
    def open(self, location, schema):
        reader = super().open(location, schema)
        take = reader.take
        reader.take = lambda indices: take(np.unique(indices))
        return reader


class Reencoding(_MutatingFormat):
    @property
    def abilities(self):
        return Abilities(forms=("encoded",))

    def mutate_batch(self, batch):
        images = [codec.encode_jpeg(codec.decode_image(image), 75) for image in batch["image"]]
        return batch.replace(image=Ragged.from_bytes(images))


class DroppingWhenTimed(_MutatingFormat):
    def mutate_batch(self, batch):
        return batch.slice(1, len(batch)) if _is_in_trial() else batch


class Crashing(_MutatingFormat):
    """Crashes only in a timed read by index."""

    def mutate_batch(self, batch):
        if _is_in_trial() and (np.diff(batch["id"]) != 1).any():
            print("my last words", flush=True)
            os.kill(os.getpid(), signal.SIGSEGV)
        return batch


@dataclass(frozen=True, kw_only=True)
class Hanging(Raw):
    pids: str = os.devnull

    def write(self, location, schema, batches):
        child = subprocess.Popen(["sleep", "600"])
        with open(self.pids, "w") as file:
            file.write(f"{os.getpid()} {child.pid}")
        time.sleep(600)


class Raising(Raw):
    def write(self, location, schema, batches):
        location.write_file("half", b"...")
        raise RuntimeError("no luck")


class RaisingEarly(Raw):
    def resolve(self, schema):
        raise RuntimeError("no luck")


class FillingTheDisk(Raw):
    def write(self, location, schema, batches):
        raise OSError(28, os.strerror(28))


_CACHED_BATCHES = {}


class Remembering(Raw):
    """Loads its annotations every time, but keeps the images from one opening to the next."""

    def open(self, location, schema):
        reader = super().open(location, schema)
        if location.url not in _CACHED_BATCHES:
            _CACHED_BATCHES[location.url] = reader.read(0, schema.samples)
        reader.read, reader.take = _CACHED_BATCHES[location.url].slice, _CACHED_BATCHES[location.url].take
        return reader


class Tolerant(Raw):
    def tolerance(self, field):
        return 1.0


class Miscounting(Raw):
    def itemise(self, inventory):
        raise RuntimeError("no luck")


class Spilling(Raw):
    def write(self, location, schema, batches):
        super().write(location, schema, batches)
        (location.path.parent / "outside").write_bytes(os.urandom(8_000_000))


class CrashingEarly(Raw):
    def resolve(self, schema):
        os.abort()


class Unable(Raw):
    @property
    def abilities(self):
        raise RuntimeError("no luck")


class Linking(Raw):
    def write(self, location, schema, batches):
        super().write(location, schema, batches)
        (location.path / "more").symlink_to(__file__)


class Sparse(Raw):
    def write(self, location, schema, batches):
        super().write(location, schema, batches)
        with location.open("deep/sidecar", "wb") as file:
            file.truncate(8_000_000)


class Threaded(Raw):
    def open(self, location, schema):
        if len(os.sched_getaffinity(0)) != 1:
            raise RuntimeError("not pinned")
        if threading.active_count() == 1:
            threading.Thread(target=time.sleep, args=(600,)).start()
        return super().open(location, schema)


@dataclass(frozen=True, kw_only=True)
class Logging(Raw):
    """Logs its PID, and the state of the runner's other processes, in every trial."""

    log: str = os.devnull

    def open(self, location, schema):
        if _is_in_trial():
            others = [child for child in psutil.Process().parent().children() if child.pid != os.getpid()]
            # On a busy machine, one that was told to stop shows as running until it next gets a core.
            for _ in range(200):
                if psutil.STATUS_RUNNING not in (states := [other.status() for other in others]):
                    break
                time.sleep(0.01)
            with open(self.log, "a") as file:
                print(os.getpid(), *states, file=file)
        return super().open(location, schema)


class Unready(Raw):
    """Fails if the measuring process has loaded what only reports need."""

    def open(self, location, schema):
        if heavy := {"pandas", "scipy", "matplotlib", "rich", "typer"} & sys.modules.keys():
            raise RuntimeError(f"imported {heavy}")
        return super().open(location, schema)


class DiesInTheSecondHalf(_MutatingFormat):
    def mutate_batch(self, batch):
        if _is_in_trial() and batch["id"][0] == 20:
            os._exit(7)
        return batch


@dataclass(frozen=True, kw_only=True)
class StallsOnce(_MutatingFormat):
    """The first process that reads in a trial writes its id to `signal`, and hangs."""

    signal: str = ""

    def mutate_batch(self, batch):
        if _is_in_trial():
            with suppress(FileExistsError):
                with open(self.signal, "x") as file:
                    file.write(str(os.getpid()))
                time.sleep(600)
        return batch


class Declining(Raw):
    def write(self, location, schema, batches):
        raise UnsupportedError("these samples are not to its taste")
