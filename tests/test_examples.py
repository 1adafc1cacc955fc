"""Each example on two processes, for one epoch and then resumed for a second."""

import logging
import os
import runpy
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import easgd
from easgd.optim.local import LocalStep
from support import runs
from support.processes import TESTS, Child, free_port, run_ranks, torchrun

EXAMPLES = TESTS.parent / "examples"


def run_script(script, *arguments):
    """Returns the gradient of each step."""
    gradients, step = [], LocalStep._step

    def spy(local, closure):
        loss = step(local, closure)
        gradients.append(next(local.parameters()).grad.clone())
        return loss

    LocalStep._step, sys.argv = spy, [script, *map(str, arguments)]
    runpy.run_path(script, run_name="__main__")
    return torch.stack(gradients)


def run_example(name, folder, epochs):
    job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    job |= {"TORCHELASTIC_RUN_ID": "test", "GROUP_RANK": "0"}
    job["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    ranks = [
        Child(run_script, str(EXAMPLES / name), folder, epochs, env=job | {"RANK": rank, "LOCAL_RANK": rank})
        for rank in "01"
    ]
    return [rank.result() for rank in ranks], torch.load(folder / "model.pt")["weight"]


@pytest.mark.parametrize("name", ["plain_loop.py", "with_lightning.py", "with_accelerate.py"])
@pytest.mark.e2e
def test_an_example_resumes_and_averages_no_gradient(tmp_path, name):
    _, after_one = run_example(name, tmp_path / "run", 1)
    (own, other), after_two = run_example(name, tmp_path / "run", 2)
    assert len(own) == 40 and (own != other).all()
    assert (after_two - 1).norm() < 0.5 * (after_one - 1).norm()


@pytest.mark.e2e
def test_native_momentum_lasts_across_steps_and_a_checkpoint(tmp_path, cache, monkeypatch):
    built = cache.mkdir("extensions")  # ninja compiles again only if the source has changed
    (built / "momentum" / "lock").unlink(missing_ok=True)  # torch would wait for ever for an interrupted build
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(built))
    run_example("native_optimizer/train.py", tmp_path / "native", 1)
    _, resumed = run_example("native_optimizer/train.py", tmp_path / "native", 2)
    _, stock_and_unbroken = run_example("plain_loop.py", tmp_path / "stock", 2)
    torch.testing.assert_close(resumed, stock_and_unbroken, rtol=0, atol=1e-6)


@pytest.mark.e2e
def test_a_task_outside_the_package_trains(tmp_path):
    job = ["-m", "easgd.train", "--config-dir", ".", "+experiment=line", "task.rows=2500", f"run.dir={tmp_path}"]
    launcher = torchrun("--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2", *job, cwd=EXAMPLES / "own_task")
    assert launcher.wait() == 0, launcher.output
    assert runs.summary(tmp_path)["metrics"]["test"]["loss"] < 1e-3


def train_wrapped_late(rank, wrap):
    warnings = []
    logging.getLogger("easgd").addFilter(lambda record: warnings.append(record.getMessage()))
    model = torch.nn.Linear(2, 1)
    optimizer = easgd.EASGD(model.parameters(), 0.1, 2)
    model = torch.nn.parallel.DistributedDataParallel(model) if wrap else model
    torch.manual_seed(dist.get_rank())
    for _ in range(12):
        model(torch.randn(2)).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    optimizer.finish()
    return warnings


@pytest.mark.parametrize("wrap", [True, False])
def test_gradient_averaging_underneath_is_noticed(wrap):
    assert ["DistributedDataParallel" in text for text in run_ranks(2, train_wrapped_late, wrap)[0]] == [True] * wrap
