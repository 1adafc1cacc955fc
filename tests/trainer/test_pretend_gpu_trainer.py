"""The trainer's own handling of a device, on the stand-in: batches, evaluation, checkpoints and the export."""

import sys
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

import easgd.train
from easgd.training import run
from support import runs
from support.pretend import pretend_gpu
from support.processes import Child

SETTINGS = ["easgd.rule=delayed", "easgd.wire=int8", "easgd.fragments=2", "easgd.offload=true", "train.epochs=0.5"]


def train_on_the_stand_in(folder, exchange):
    sys.argv = ["easgd.train", *map(str, runs.TOY), *SETTINGS, f"exchange={exchange}", f"run.dir={folder}"]
    with (
        pretend_gpu() as gpu,
        mock.patch.object(run, "choose_device", lambda *_: gpu.device),
        mock.patch.object(torch.cuda, "get_rng_state", lambda device: torch.get_rng_state()),
    ):
        return easgd.train.main(), dict(gpu.faults), gpu.peak_bytes


@pytest.mark.parametrize("exchange", ["allreduce", "server"])
def test_a_run_mixes_no_devices_and_leaves_files_that_anyone_can_open(tmp_path, exchange):
    code, faults, peak_bytes = Child(train_on_the_stand_in, tmp_path, exchange).result()
    assert (code, faults) == (0, {}) and peak_bytes
    assert runs.summary(tmp_path)["status"] == "completed" and runs.checkpoint(tmp_path)["step"] == 15
    weights, about = (tmp_path / "model" / name for name in ("model.safetensors", "easgd.json"))
    assert "0.weight" in load_file(weights) and weights.stat().st_mode == about.stat().st_mode
