"""What is compared: the job, the machines and the methods. Times are in steps of the fastest worker."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from benchmarks.simulator.replica import task_of
from easgd.cli.settings import load
from easgd.training.worker import Worker

Settings = dict[str, Any]
"""`lr`, and a method's own."""

SEARCH_SEED, SEEDS = 0, (1, 2, 3)
STEP_SECONDS = 0.05
ROUND_TRIP = 1.0
"""50 ms."""
LONGER = 1.5
"""Peers are also given this many times the time."""


@dataclass(frozen=True)
class Job:
    overrides: tuple[str, ...]
    time: float = 1000


def gpt(data: Path, *overrides: str, time: float = 1000) -> Job:
    """`+experiment=gpt` on bytes, so small that two cores can do eight workers' arithmetic in real time.

    With the shipped 3% of so short a run as its warm-up, the loss would depend more on the seed than on the method.
    """
    size = "model.vocab_size=257", "model.context=32", "model.width=64", "model.layers=1", "train.batch_size=8"
    text = f"data.train='{data}/tinyshakespeare/input.txt'"
    return Job(("+experiment=gpt", text, *size, "schedule.warmup=0.2", "eval.batch_size=128", *overrides), time)


@dataclass(frozen=True)
class Scenario:
    name: str
    title: str
    speeds: tuple[float, ...]
    """The fastest first."""
    steps_per_copy: float
    """How long a float32 copy of the model takes on each worker's link. Zero is a free link, with no latency either."""
    shares_center_link: bool = False
    kills: int = 0
    peers_from: str | None = None
    """A scenario that is the same to methods without a center, or kinder."""

    @property
    def round_trip(self) -> float:
        return ROUND_TRIP if self.steps_per_copy else 0.0

    def bytes_per_second(self, weights: int) -> float | None:
        return 4 * weights / (self.steps_per_copy * STEP_SECONDS) if self.steps_per_copy else None


UNEVEN, EQUAL = (1, 1, 0.5, 0.25), (1, 1, 1, 1)
SCENARIOS = {
    scenario.name: scenario
    for scenario in (
        Scenario("uneven", "4 uneven workers, 128 steps per copy", UNEVEN, 128),
        Scenario("equal", "4 equal workers, 128 steps per copy", EQUAL, 128),
        Scenario("eight", "8 uneven workers, 512 steps per copy", (1, 1, 1, 1, 0.5, 0.5, 0.25, 0.25), 512),
        Scenario("narrow", "The first, with the center's link like a worker's", UNEVEN, 128, True, 0, "uneven"),
        Scenario("free", "4 equal workers, free link", EQUAL, 0),
        Scenario("churn", "The first, with a worker replaced every tenth of the run", UNEVEN, 128, False, 9, "uneven"),
    )
}
METHODS = {
    "single": "One worker",
    "limit": "The limit: DDP with no link and no waiting",
    "ddp": "DDP, with fp16 or PowerSGD",
    "postlocal": "PostLocalSGD",
    "torchft": "torchft's DiLoCo, in fragments",
    "paced": "bf16 Local SGD, paced",
    "streaming-diloco": "4-bit Streaming DiLoCo (our reimplementation)",
    "paper": "easgd, the paper's rule",
    "allreduce": "easgd, streaming over the all-reduce",
    "ours": "easgd, streaming",
}
INSTALLABLE = ("single", "ddp", "postlocal", "torchft", "paced")
EASGD = ("paper", "allreduce", "ours")


def methods(scenario: Scenario) -> tuple[str, ...]:
    """On a free link DDP is the limit itself, and no other peer has anything to add."""
    if scenario.peers_from or not scenario.steps_per_copy:
        return ("single", "limit", "ours")
    return tuple(method for method in METHODS if scenario.name == "uneven" or method not in ("paper", "allreduce"))


def rows(scenario: Scenario) -> list[tuple[str, float]]:
    """Each method, with the multiple of the time that it gets."""
    longer = INSTALLABLE if scenario.name in ("uneven", "eight") else ()
    return [(method, 1.0) for method in methods(scenario)] + [(method, LONGER) for method in longer]


def tuned_key(scenario: Scenario, method: str) -> str:
    """The search that a row takes its settings from. easgd has none of its own."""
    if method in ("single", *EASGD):
        return "uneven/single"
    name = "equal" if scenario.name == "free" else scenario.peers_from or scenario.name
    return f"{name}/{method}"


class Trainee(Worker):
    """The trainer's own worker, on every so-manieth batch of the job's stream."""

    def __init__(self, job: Job, seed: int, lr: float, rank: int = 0, workers: int = 1, *overrides: str) -> None:
        config = load([*job.overrides, f"seed={seed}", f"optimizer.lr={lr}", *overrides])[0]
        super().__init__(config, task_of(job.overrides), torch.device("cpu"), f"worker-{rank}")
        self.optimizer, self.next_batch, self._stride = self.local, rank, workers

    def train(self, progress: float, batches: int = 1) -> None:
        first, self.next_batch = self.next_batch, self.next_batch + batches * self._stride
        self.step(range(first, self.next_batch, self._stride), min(1.0, progress))

    def weights(self) -> Tensor:
        return self.layout.flatten()

    def judge(self, candidates: Sequence[Tensor], split: str) -> dict[str, float]:
        """A method that ends with several models hands over the one that does best on validation."""

        def evaluate(weights: Tensor, split: str) -> dict[str, float]:
            rows = self.task.size(split)
            return self.metrics(self.measure(weights, split, torch.arange(rows)), rows)

        best = candidates[0] if len(candidates) == 1 else min(candidates, key=lambda c: evaluate(c, "val")["loss"])
        return evaluate(best, split)


def easgd_worker(job: Job, scenario: Scenario, method: str, settings: Settings, seed: int, rank: int) -> Trainee:
    """Neither rule is tuned. The paper's gets 8 bits, and the period that hides them."""
    options = {"rule": "elastic", "wire": "int8", "tau": "auto"} if method == "paper" else {"rule": "streaming"}
    options |= {key: value for key, value in settings.items() if key != "lr"}
    overrides = [f"easgd.{key}={value}" for key, value in options.items()]
    return Trainee(job, seed, settings["lr"], rank, len(scenario.speeds), *overrides)
