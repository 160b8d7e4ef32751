"""Synthetic results with every metric that a report shows."""

import itertools
import random

from msgspec.structs import replace

from formatbench.results.schema import Goal, Request, Shuffle, Stages
from runs import make_case, make_result

UNSAFE_STRINGS = (
    "<script>window.ran=1</script>",
    "=cmd()|'x'!A0",
    "\"'><img src=x.png onerror=window.ran=1>",
    "</text></title></svg>$\\frac$[bold]\x1b[31m\n画像\udcff{{7*7}}",
)
TWENTY_FORMATS = (
    *("tfrecord", "raw", "hdf5", "webdataset", "lmdb", "parquet", "arrow", "lance", "zarr", "npy"),
    *("arrayrecord", "jpeg:quality=75", "parquet:row_group=1", "parquet:row_group=1024", "npy:form=pixels"),
    "hdf5:compression=gzip,level=9,chunk=64,shuffle=true,form=pixels",
    "hdf5:compression=gzip,level=1,chunk=64,shuffle=true,form=pixels",
    "webdataset:reader=library,shard_samples=1000",
    "plugins/my_company_internal_format.py:ShardedBlobStore",
    "float32",
)
_WORKLOADS = (
    ("sequential", "warm", "stored"),
    ("shuffled", "cold", "tensor"),
    ("shuffled", "warm", "tensor"),
)
_FORM_BYTES = {"encoded": 45_000, "pixels": 400_000, "tensor": 602_000}


def make_full_result(
    formats=TWENTY_FORMATS, datasets=("cells",), workers=(1, 2), workloads=_WORKLOADS, seed=0
):
    rng, cases = random.Random(seed), []
    for dataset, name, (access, cache, deliver) in itertools.product(
        datasets, [*formats, "plain-read"], workloads
    ):
        form = "tensor" if name == "float32" else "pixels" if "=pixels" in name else "encoded"
        rate = {"encoded": 500, "pixels": 900, "tensor": 1500}[form] * rng.uniform(0.6, 1.1)
        if deliver == "stored" or name == "plain-read":
            rate = rng.uniform(1e9, 9e9) / _FORM_BYTES[form] * (10 if name == "plain-read" else 1)
        for count in workers:
            rates = [
                rate * (1.2 if cache == "warm" else 1) * count**0.9 * rng.gauss(1, 0.04) for _ in range(6)
            ]
            fields = {"form": form, "access": access, "cache": cache, "deliver": deliver, "workers": count}
            case = make_case(name, rates, dataset, **fields)
            case.lossy = ("encoded as JPEG",) * ("quality" in name)
            if access == "buffered":
                case.shuffle = Shuffle(quality=0.4, correlation=0.5)
            decoding = 6.0 * (deliver == "tensor" and form == "encoded")
            resizing = 2.0 * (deliver == "tensor" and form != "tensor")
            stages = Stages(storage=rng.random(), parsing=rng.random(), decoding=decoding, resizing=resizing)
            case.trials = [replace(trial, stages=stages) for trial in case.trials]
            cases.append(case)
    result = make_result(*cases)
    result.request = Request(sources=tuple(datasets), goal=Goal(need=2400))
    for store in result.stores:
        image, framing = _FORM_BYTES[store.form] * 1000 // (1 + bool(store.lossy)), rng.randrange(10**6)
        store.size_breakdown = {"image": image, "annotations": 90_000, "framing": framing, "index": 8000}
        store.bytes = sum(store.size_breakdown.values())
        store.allocated_bytes = store.bytes + rng.choice([4096, 4096, 2_000_000])
        store.write_seconds = [store.bytes / rng.uniform(2e8, 3e8) for _ in range(3)]
    return result
