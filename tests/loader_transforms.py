"""Transforms for the loader's tests. Worker processes import them, and cannot import a test module."""

import os
import random
import signal

import numpy as np


def crop_and_add_keys(sample):
    boxes, classes = sample["boxes"].tolist()[1:], [float(n) for n in sample["classes"][1:]]
    changed = {"image": 255 - sample["image"][:4, :6], "boxes": boxes, "classes": classes}
    return sample | changed | {"weight": sample["id"] / 2, "note": sample["name"]}


def add_process_id(sample):
    return sample | {"pid": os.getpid()}


def add_random_numbers(sample):
    return sample | {"a": random.random(), "b": np.random.rand()}


def divide_by_zero_at_21(sample):
    return sample | {"ratio": 1 / (sample["id"] - 21)}


def kill_process_at_5(sample):
    if sample["id"] == 5:
        os.kill(os.getpid(), signal.SIGKILL)
    return sample


def hang_from_2(sample):
    return sample if sample["id"] < 2 else signal.pause()
