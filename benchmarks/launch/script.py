"""The script that is launched: a network learns to imitate another, in steps that are padded to a fixed time.

Arguments: FOLDER WORKERS STEPS SEED. Each worker writes its times into FOLDER, which all of them can reach.
"""

import json
import os
import sys
import time
from pathlib import Path

import torch
from torch import Tensor, nn

import easgd

STEP_SECONDS = 0.02
ROWS = 16
RATE = 2e-3


class Task:
    def __init__(self, seed: int) -> None:
        torch.manual_seed(seed)
        self._teacher = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 32)).requires_grad_(False)
        self.model = nn.Sequential(nn.Linear(32, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 32))
        self.optimizer = torch.optim.AdamW(self.model.parameters(), RATE)
        self.held_out = torch.randn(4096, 32)
        self.inputs = torch.randn(2**17, 32)

    def loss(self, inputs: Tensor) -> Tensor:
        return (self.model(inputs) - self._teacher(inputs)).square().mean()

    def step(self, optimizer: torch.optim.Optimizer, inputs: Tensor) -> None:
        optimizer.zero_grad()
        self.loss(inputs).backward()
        optimizer.step()


def loss_alone(steps: int, seed: int) -> float:
    """Without padding, since the time is known."""
    task = Task(seed)
    schedule = torch.optim.lr_scheduler.LinearLR(task.optimizer, 1.0, 0.0, steps)
    for batch in task.inputs.split(ROWS)[:steps]:
        task.step(task.optimizer, batch)
        schedule.step()
    return task.loss(task.held_out).item()


def main(folder: Path, workers: int, steps: int, seed: int) -> None:
    task = Task(seed)
    optimizer = easgd.ElasticOptimizer(task.optimizer, rule="streaming", model=task.model)
    (folder / f"{os.getpid()}.ready").touch()
    while len(list(folder.glob("*.ready"))) < workers:  # so that a late start is not taken for a slow link
        time.sleep(0.01)
    times = {"began": time.time()}
    sampler = easgd.ElasticSampler(optimizer, len(task.inputs), ROWS, steps=steps)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, sampler.total_steps)
    while not sampler.finished:
        for rows in sampler:
            ends_at = time.monotonic() + STEP_SECONDS
            sampler.advance(schedule)
            task.step(optimizer, task.inputs[rows])
            times.setdefault("first_step", time.time())
            time.sleep(max(0.0, ends_at - time.monotonic()))
    result = {**times, "ended": time.time(), "loss": task.loss(task.held_out).item()}
    (folder / f"{os.getpid()}.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main(Path(sys.argv[1]), *map(int, sys.argv[2:]))
