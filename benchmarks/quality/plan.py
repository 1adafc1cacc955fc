"""What is compared: the machines, the methods and the rows. Times are in steps of the fastest worker."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from benchmarks.quality.ablations import ABLATIONS, WHOLE
from benchmarks.quality.jobs import Job
from benchmarks.simulator.replica import task_of
from easgd.cli.settings import load
from easgd.training.worker import Worker

Settings = dict[str, Any]
"""`lr`, and a method's own."""

SEARCH_SEED, SEEDS = 0, (1, 2, 3)
STEP_SECONDS = 0.05
ROUND_TRIP = 1.0
"""50 ms."""
MAX_JUDGED_ROWS = 2048
GLANCES = 50
"""So often a run notes the gain."""


@dataclass(frozen=True)
class Scenario:
    name: str
    title: str
    speeds: tuple[float, ...]
    """The fastest first."""
    steps_per_copy: float
    """How long a float32 copy of the model takes on each worker's link. Zero is a free link, with no latency either."""
    shares_center_link: bool = False
    """The center is on the first worker's machine. Otherwise its link is unlimited."""
    kills: int = 0
    pauses: bool = False
    """In simulation, the workers take turns at standing still, each time for a tenth of the run."""

    @property
    def round_trip(self) -> float:
        return ROUND_TRIP if self.steps_per_copy else 0.0

    def bytes_per_second(self, weights: int) -> float | None:
        return 4 * weights / (self.steps_per_copy * STEP_SECONDS) if self.steps_per_copy else None


UNEVEN = (1, 1, 0.5, 0.25)
EQUAL = (1, 1, 1, 1)
HELPERS = (1, 0.25, 0.25, 0.25, 0.25)
NARROW = "1, 1, 1/2, 1/4; the center on the first one's link"
SCENARIOS = {
    scenario.name: scenario
    for scenario in (
        Scenario("uneven", "1, 1, 1/2, 1/4", UNEVEN, 128),
        Scenario("equal", "Four equal", EQUAL, 128),
        Scenario("helpers", "1, and four of 1/4", HELPERS, 128),
        Scenario("churn", "1, 1, 1/2, 1/4; one replaced every tenth of the run", UNEVEN, 128, kills=9),
        Scenario("pauses", "Four equal; they pause in turn", EQUAL, 128, pauses=True),
        Scenario("narrow", NARROW, UNEVEN, 128, shares_center_link=True),
        Scenario("eight", "Eight uneven; 512 steps per copy", (1, 1, 1, 1, 0.5, 0.5, 0.25, 0.25), 512),
        Scenario("free", "Four equal; a free link", EQUAL, 0),
        Scenario("three", "Three equal", (1, 1, 1), 128),
        Scenario("sixteen", "Sixteen equal", (1,) * 16, 128),
        Scenario("helper", "1 and 1/4", (1, 0.25), 128),
        Scenario("slow", "1, 1, 1/2, 1/4; 512 steps per copy", UNEVEN, 512),
        Scenario("crawl", "1, 1, 1/2, 1/4; 2,048 steps per copy", UNEVEN, 2048),
        Scenario("slow-helpers", "1, and four of 1/4; 512 steps per copy", HELPERS, 512),
        Scenario("narrow-slow", f"{NARROW}; 512 steps per copy", UNEVEN, 512, shares_center_link=True),
        Scenario("narrow-crawl", f"{NARROW}; 2,048 steps per copy", UNEVEN, 2048, shares_center_link=True),
    )
}
METHODS = {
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
PEERS = ("limit", "ddp", "postlocal", "torchft", "paced", "streaming-diloco")
EASGD = ("paper", "allreduce", "ours", WHOLE, *ABLATIONS)


@dataclass(frozen=True)
class Row:
    job: str
    scenario: str
    method: str = "ours"
    is_simulated: bool = False
    seeds: tuple[int, ...] = SEEDS

    def key(self, seed: int) -> str:
        return f"{self.job}/{self.scenario}/{self.method}/{seed}"

    @property
    def tuned_key(self) -> str:
        """The search that it takes its settings from. easgd has none of its own, and uses one machine's rate."""
        if self.method in EASGD:
            return f"{self.job}/alone"
        return f"{self.job}/{'equal' if self.scenario == 'free' else self.scenario}/{self.method}"


def _simulated_seeds(job: str) -> tuple[int, ...]:
    """Pre-training at its best rate varies far more with the seed than the other jobs do."""
    return SEEDS if job in ("adamw", "muon") else SEEDS[:1]


FINE_TUNES = ("full", "lora")
TIMED = [
    *(Row(job, name) for name in ("uneven", "equal", "helpers") for job in FINE_TUNES),
    Row("full", "churn"),
    Row("full", "narrow"),
    Row("full", "uneven", "allreduce"),
    *(Row(job, "uneven") for job in ("full-best", "lora-best", "adamw", "muon")),
]
SIMULATED = [
    Row(job, scenario, is_simulated=True, seeds=_simulated_seeds(job))
    for job, scenarios in {
        "full": ("three", "sixteen", "helper", "slow", "crawl", "narrow-slow", "narrow-crawl"),
        "lora": ("three", "churn", "narrow", "slow"),
        "long": ("uneven",),
        "constant": ("uneven",),
        "constant-high": ("equal",),
        "sgd": ("uneven",),
        "full-best": ("equal", "pauses", "helpers", "slow", "slow-helpers", "narrow-slow", "narrow-crawl"),
        "full-high": ("equal",),
        "adamw": ("helpers", "slow"),
        "adamw-low": ("uneven",),
        "muon-low": ("uneven",),
        "muon": ("equal", "eight", "free", "helpers", "churn", "crawl", "narrow-slow", "narrow-crawl"),
    }.items()
    for scenario in scenarios
]
COMPARED = [
    *(Row("muon", name, method, method == "limit") for name in ("uneven", "equal", "eight") for method in PEERS),
    Row("muon", "uneven", "paper"),
    Row("adamw", "uneven", "limit", is_simulated=True),
]
ABLATED = [
    Row(job, scenario, method, is_simulated=True, seeds=SEEDS[:1])
    for name, ablation in ABLATIONS.items()
    for job, scenario in ablation.rows
    for method in (WHOLE, name)
]
ROWS = list(dict.fromkeys([*TIMED, *SIMULATED, *COMPARED, *ABLATED]))


def lengths_alone(job: str) -> dict[float, tuple[int, ...]]:
    """One machine's runs, as multiples of the job's time, and their seeds. They span the rows' losses.

    Fine-tunes all start from the same weights, so that the seed changes only the order of the rows.
    """
    first = SEEDS[:1]
    return {
        "full": dict.fromkeys((1, 1.5, 2, 3, 4, 8), first),
        "lora": dict.fromkeys((1, 1.5, 2, 3, 4), first),
        "adamw": dict.fromkeys((1, 2), SEEDS),
        "muon": dict.fromkeys((0.125, 0.25, 0.5, 3), first) | dict.fromkeys((1, 1.5, 2), SEEDS),
        "constant-high": dict.fromkeys((1, 2), first),
        "full-high": dict.fromkeys((1, 2), first),
        "adamw-low": dict.fromkeys((1, 2), first),
        "muon-low": dict.fromkeys((1, 2), first),
        "long": dict.fromkeys((1, 2.5), first),
    }.get(job, dict.fromkeys((1, 2, 3), first))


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
            size = self.task.size(split)
            rows = torch.arange(0, size, 1 + size // MAX_JUDGED_ROWS)
            return self.metrics(self.measure(weights, split, rows), len(rows))

        best = candidates[0] if len(candidates) == 1 else min(candidates, key=lambda c: evaluate(c, "val")["loss"])
        return evaluate(best, split)


def easgd_worker(job: Job, scenario: Scenario, method: str, settings: Settings, seed: int, rank: int) -> Trainee:
    """Neither rule is tuned. The paper's gets 8 bits, and the period that hides them."""
    options = {"rule": "elastic", "wire": "int8", "tau": "auto"} if method == "paper" else {"rule": "streaming"}
    options |= {key: value for key, value in settings.items() if key != "lr"}
    overrides = [f"easgd.{key}={value}" for key, value in options.items()]
    return Trainee(job, seed, settings["lr"], rank, len(scenario.speeds), *overrides)
