"""An `ElasticTrainer` job under its owner's commands."""

import pytest
import torch

from support import hub
from support.centers import Center
from support.processes import Child, command, wait_until


@pytest.mark.e2e
def test_its_adapter_is_pulled_its_rate_changed_and_a_machine_retired(base, tmp_path):
    center, folders = Center(tmp_path / "center", "--linger", 600), {name: tmp_path / name for name in "ab"}
    options = {"num_train_epochs": 1000, "pace": 0.05, "lr_scheduler_type": "constant", "save_strategy": "no"}
    a, b = (Child(hub.script, base, folders[n], {"server": center.address, "worker_id": n}, options) for n in "ab")
    wait_until(lambda: all(len(hub.rows_seen(folder)) > 40 for folder in folders.values()), "both machines")
    wait_until(lambda: center.status()["job"]["steps"] > 20, "their work to reach the center")

    def order(module, *arguments):
        process = command(f"easgd.{module}", *arguments)
        assert process.wait() == 0, process.output
        return process.output

    order("pull", center.address, "--output", tmp_path / "early")
    assert all(weight.any() for weight in hub.load_adapter(base, tmp_path / "early").values())
    order("control", center.address, "set", "optimizer.lr=0.001")
    order("control", center.address, "retire", "a")
    assert a.result()["loss"] < 5 and b.running
    wait_until((folders["b"] / "new-rate").exists, "the new rate")
    rows = len(hub.rows_seen(folders["b"]))
    wait_until(lambda: len(hub.rows_seen(folders["b"])) > rows + 20, "more steps")
    order("control", center.address, "finish")
    assert (b.result()["rates"][0], b.result()["rates"][-1]) == (0.02, 0.001)
    speed = b.result()["speed"]
    rows = speed["train_samples_per_second"] * speed["train_runtime"]
    assert rows == pytest.approx(len(hub.rows_seen(folders["b"])), rel=0.1) and "ended before its budget" in b.output
    center.stop()
    assert "keeps no best center" in order("pull", center.folder, "--best", "--output", tmp_path / "last")
    torch.testing.assert_close(hub.load_adapter(base, tmp_path / "last"), b.result()["weights"], rtol=0, atol=0)
