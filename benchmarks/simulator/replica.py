"""The trainer's own worker, on its share of the batches at a constant rate."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch

from easgd.cli.settings import load
from easgd.tasks import Task
from easgd.training.config import Config
from easgd.training.worker import Worker

WARMUP_STEPS = 20
SCHEDULE = ("schedule.name=constant", "schedule.warmup=0.5")


@cache
def task_of(job: Sequence[str]) -> Task:
    return load(job)[1]()


def configure(job: Sequence[str], *overrides: str) -> Config:
    """The paper's rule uncompressed unless told otherwise, whatever the experiment ships."""
    paper = [
        "easgd.rule=elastic",
        "easgd.center_momentum=0",
        *(f"easgd.{key}=null" for key in ("wire", "alpha", "beta", "delay")),
    ]
    return load([*job, *SCHEDULE, *paper, *overrides])[0]


class Replica(Worker):
    def __init__(self, config: Config, task: Task, rank: int, workers: int, warmup: float = WARMUP_STEPS) -> None:
        super().__init__(config, task, torch.device("cpu"), f"worker-{rank}")
        self._rank, self._workers, self._warmup = rank, workers, warmup
        self.optimizer = self.local

    def couple(self, **connector: Any) -> None:
        super().couple(**connector)
        self.controls.join()

    def train(self, ranks: Sequence[int] | None = None) -> None:
        """One step on this rank's next batch, or on those of several."""
        steps = self.counts.steps
        batches = [steps * self._workers + rank for rank in ranks or [self._rank]]
        self.step(batches, progress=min(1.0, (steps + 1) / (2 * self._warmup)))

    def weights(self) -> torch.Tensor:
        return self.layout.flatten(self.layout.tensors)

    def evaluate(self, weights: torch.Tensor, split: str = "val", rows: int | None = None) -> dict[str, float]:
        """With `rows`, on about that many, spread over the split."""
        size = self.task.size(split)
        chosen = torch.arange(0, size, max(1, size // (rows or size)))
        return self.metrics(self.measure(weights, split, chosen), len(chosen))
