"""`formatbench.torch.Loader` under Lightning and Accelerate. Each script runs all of its scenarios."""

import json
import os
import subprocess
import sys

import pytest

from loader_stores import create_store, make_numbered_samples

LIGHTNING_SCRIPT = """
import json, sys
from pathlib import Path
import lightning, torch
from lightning.pytorch.callbacks import ModelCheckpoint
from formatbench.torch import Loader

store, directory = sys.argv[1], Path(sys.argv[2])

class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.steps = torch.nn.Parameter(torch.ones(1)), []

    def train_dataloader(self):
        return Loader(store, 4, shuffle=True, workers=1)

    def val_dataloader(self):
        return Loader(store, 12, workers=0)

    def training_step(self, batch):
        self.steps.append([self.current_epoch, batch["id"].tolist()])
        return self.weight.sum()

    def validation_step(self, batch):
        pass

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

def train(reload, callbacks=(), checkpoint=None):
    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=3, logger=False, enable_progress_bar=False, enable_model_summary=False,
        reload_dataloaders_every_n_epochs=reload, callbacks=list(callbacks),
        enable_checkpointing=bool(callbacks),
    )
    trainer.fit(model := Model(), ckpt_path=checkpoint)
    return model.steps

torch.manual_seed(1)
triggers = {
    "step": {"every_n_train_steps": 1},
    "epoch": {"save_on_train_epoch_end": True},
    "validation": {"save_on_train_epoch_end": False},
}
callbacks = [
    ModelCheckpoint(directory, f"{name}-{{step}}", save_top_k=-1, **triggers[name]) for name in triggers
]
report = {"expected": train(0, callbacks[:2]), "reloaded": train(1, callbacks[2:])}
torch.manual_seed(2)
report["other_seed"] = train(0)
torch.manual_seed(1)
report["resumed"] = [
    [f"{name} {step} {reload=}", step, train(reload, checkpoint=directory / f"{name}-step={step}.ckpt")]
    for name, step in [("step", 2), ("step", 3), ("step", 4), ("step", 6), ("epoch", 3), ("validation", 3)]
    for reload in (0, 1)
]
(directory / "report.json").write_text(json.dumps(report))
"""


@pytest.mark.needs("lightning")
def test_lightning_neither_loses_nor_repeats_an_epoch(tmp_path):
    store = create_store(tmp_path / "store", make_numbered_samples(12))
    command = [sys.executable, "-c", LIGHTNING_SCRIPT, store, tmp_path]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    report = json.loads((tmp_path / "report.json").read_text())
    expected = report["expected"]
    orders = [[n for step_epoch, ids in expected if step_epoch == epoch for n in ids] for epoch in range(3)]
    assert [sorted(order) for order in orders] == [list(range(12))] * 3
    assert len(set(map(tuple, orders))) == 3
    assert report["reloaded"] == expected != report["other_seed"]
    assert {name: steps for name, _, steps in report["resumed"]} == {
        name: expected[step:] for name, step, _ in report["resumed"]
    }


ACCELERATE_SCRIPT = """
import json, os, sys
from datetime import timedelta
from pathlib import Path
import torch
from accelerate import Accelerator
from formatbench import InputError
from formatbench.loading import distributed
from formatbench.torch import Loader

directory, rank = Path(sys.argv[1]), int(os.environ["RANK"])
torch.distributed.init_process_group("gloo", f"file://{directory}/group", timedelta(seconds=120), 2, rank)
accelerator = Accelerator(cpu=True)
report = {"gathered": []}
torch.manual_seed(rank)
for store in sys.argv[2:]:
    for batch_size in 1, 2, 3, 4, 13:
        for shuffle in False, True:
            loader = accelerator.prepare(Loader(store, batch_size, shuffle=shuffle, workers=1))
            ids = torch.cat([accelerator.gather_for_metrics(batch["id"]) for batch in loader])
            report["gathered"].append(sorted(ids.tolist()))
if accelerator.is_main_process:
    distributed._JOIN_TIMEOUT_SECONDS = 0.1
    report["alone"] = [n for batch in Loader(store, 4, world_size=1) for n in batch["id"].tolist()]
    try:
        list(Loader(store, 4))
    except InputError as error:
        report["error"] = str(error)
    (directory / "report.json").write_text(json.dumps(report))
accelerator.wait_for_everyone()
"""


@pytest.mark.needs("accelerate")
def test_accelerate_gathers_each_sample_once_and_rank_0_alone_fails(tmp_path):
    stores = [
        create_store(tmp_path / str(index), make_numbered_samples(13), format)
        for index, format in enumerate(["raw", "tfrecord:compression=gzip,shards=3"])
    ]
    environment = os.environ | {
        "WORLD_SIZE": "2",
        "LOCAL_WORLD_SIZE": "2",
        "MASTER_ADDR": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    }
    ranks = [
        subprocess.Popen(
            [sys.executable, "-c", ACCELERATE_SCRIPT, tmp_path, *stores],
            env=environment | {"RANK": rank, "LOCAL_RANK": rank},
        )
        for rank in "01"
    ]
    assert [process.wait(300) for process in ranks] == [0, 0]
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["gathered"] == [list(range(13))] * 20
    assert report["alone"] == list(range(13))
    assert "Pass world_size=1" in report["error"]
