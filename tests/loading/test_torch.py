"""`formatbench.torch.Loader`: its tensors, and training with two ranks under torchrun."""

import json
import os
import subprocess
import sys

import pytest

from loader_stores import create_store, make_numbered_samples

pytestmark = pytest.mark.needs("torch")

TRAINING_SCRIPT = """
import json, os, sys
from datetime import timedelta
import torch
from formatbench.torch import Loader

group = {"rank": int(os.environ["RANK"]), "world_size": int(os.environ["WORLD_SIZE"])}
torch.distributed.init_process_group("gloo", f"file://{sys.argv[1]}/group", timedelta(seconds=60), **group)
# The loader must take its rank from the process group.
del os.environ["RANK"], os.environ["WORLD_SIZE"]
report = {}
for store in sys.argv[2:]:
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(3 * 8 * 8, 65))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    loader, epochs = Loader(store, 16, size=8, shuffle=True, mean=0.5, std=0.25, workers=2), []
    for epoch in range(4):
        loader.set_epoch(epoch)
        epochs.append({"ids": [], "loss": 0})
        for batch in loader:
            scores = model(batch["image"].view(len(batch["id"]), -1))
            loss = torch.nn.functional.cross_entropy(scores, batch["label"], reduction="sum")
            optimizer.zero_grad()
            (loss / 16).backward()
            optimizer.step()
            epochs[-1]["ids"].append(batch["id"].tolist())
            epochs[-1]["loss"] += loss.item()
    report[store] = {"epochs": epochs, "weights": model.module.weight.sum().item()}
with open(f"{sys.argv[1]}/{torch.distributed.get_rank()}.json", "w") as file:
    json.dump(report, file)
torch.distributed.destroy_process_group()
"""


def test_two_ranks_train_one_model_from_an_indexed_and_a_streamed_store(tmp_path):
    formats = "raw", "tfrecord:compression=gzip,shards=3"
    stores = [
        str(create_store(tmp_path / str(n), make_numbered_samples(65), format))
        for n, format in enumerate(formats)
    ]
    (tmp_path / "train.py").write_text(TRAINING_SCRIPT)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    # The ranks rendezvous via files, since torch's TCP store would listen on every interface.
    rendezvous_flags = [
        "--rdzv-backend=c10d",
        "--rdzv-conf=store_type=file",
        f"--rdzv-endpoint={tmp_path}/meeting",
    ]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = os.environ | {"GLOO_SOCKET_IFNAME": loopback, "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    command = [
        *torchrun,
        *rendezvous_flags,
        "--local-addr=127.0.0.1",
        tmp_path / "train.py",
        tmp_path,
        *stores,
    ]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=180)
    assert result.returncode == 0, result.stderr
    for store in stores:
        ranks = [json.loads((tmp_path / f"{rank}.json").read_text())[store] for rank in range(2)]
        assert ranks[0]["weights"] == ranks[1]["weights"]
        epochs = list(zip(*(rank["epochs"] for rank in ranks), strict=True))
        for rank_reports in epochs:
            assert [len(rank_report["ids"]) for rank_report in rank_reports] == [3, 3]
            assert sorted(
                n for rank_report in rank_reports for ids in rank_report["ids"] for n in ids
            ) == list(range(65))
        assert epochs[0][0]["ids"] != epochs[1][0]["ids"]
        first, *_, last = (
            sum(rank_report["loss"] for rank_report in rank_reports) for rank_reports in epochs
        )
        assert last < 0.8 * first


TRANSFORMS_MODULE = """
import torch

def mirror(sample):
    return sample | {"row": sample["image"][0, ::-1], "draw": torch.rand(1).item()}
"""
TENSOR_CHECK_SCRIPT = """
import sys
import numpy as np, torch
import formatbench
from formatbench.torch import Loader
from transforms import mirror

(arrays,), (tensors,) = formatbench.Loader(sys.argv[1]), Loader(sys.argv[1])
assert tensors.pop("name") == arrays.pop("name") and tensors.keys() == arrays.keys()
for key in arrays:
    for row, expected in zip(tensors[key], arrays[key], strict=True):
        np.testing.assert_array_equal(row.numpy(), expected, strict=True)
boxes = tensors["boxes"]
assert (len(boxes), boxes.lengths.tolist(), len(boxes[1:3])) == (5, [0, 1, 2, 0, 1], 2)
assert torch.equal(boxes[-1], boxes.values[3:]) and boxes.to(torch.float64)[2].dtype == torch.float64
(inline,), (worker,) = (Loader(sys.argv[1], transform=mirror, workers=n) for n in (0, 1))
assert torch.equal(inline["draw"], worker["draw"]) and torch.equal(inline["row"][0], worker["row"][0])
"""


def test_batches_hold_the_numpy_loaders_values_as_tensors(tmp_path):
    store = create_store(tmp_path / "store", make_numbered_samples(5))
    (tmp_path / "transforms.py").write_text(TRANSFORMS_MODULE)
    result = subprocess.run(
        [sys.executable, "-W", "error::UserWarning", "-c", TENSOR_CHECK_SCRIPT, store],
        capture_output=True,
        cwd=tmp_path,
    )
    assert (result.returncode, result.stderr) == (0, b"")
