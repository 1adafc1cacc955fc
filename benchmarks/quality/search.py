"""The same search for every peer: steps along each setting's ladder, from a sensible start, on the validation split."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from benchmarks.quality.jobs import Job
from benchmarks.quality.plan import SEARCH_SEED, Scenario, Settings
from benchmarks.quality.rounds import NoTimeError
from benchmarks.quality.simulated import simulate

TRIALS = 12
RATES = [0.002, 0.003, 0.0045, 0.007, 0.01, 0.015, 0.022, 0.033, 0.05, 0.075, 0.11, 0.17]
EXCHANGES = [1, 2, 3, 5, 7, 10, 14, 20, 28, 40, 56]
OUTER_STEPS = [(0.7, 0.0), (1.0, 0.0), (1.0, 0.25), (1.0, 0.5), (0.7, 0.7), (0.7, 0.9), (0.4, 0.9)]
"""A rate and a momentum. DiLoCo's own advice, for far longer runs, is 0.7 and 0.9."""

Ladders = dict[str, tuple[Sequence[Any], Any]]
"""For each setting: its values in order, and the one to start from."""


def climb(ladders: Ladders, loss: Callable[[Settings], float]) -> list[dict[str, Any]]:
    """Follow each ladder in turn while the loss falls, and go round again while trials are left. The best is first.

    Settings that leave no time to train cost no trial.
    """
    tried: dict[tuple[int, ...], float] = {}
    impossible: set[tuple[int, ...]] = set()

    def settings(place: tuple[int, ...]) -> Settings:
        return {name: values[index] for (name, (values, _)), index in zip(ladders.items(), place, strict=True)}

    def is_better(place: tuple[int, ...]) -> bool:
        if place in tried or place in impossible or len(tried) == TRIALS:
            return False
        try:
            tried[place] = value if math.isfinite(value := loss(settings(place))) else math.inf
        except NoTimeError:
            impossible.add(place)
        return tried.get(place, math.inf) < tried.get(best, math.inf)

    is_better(best := tuple(values.index(start) for values, start in ladders.values()))
    for axis, (values, _) in list(enumerate(ladders.values())) * TRIALS:
        for direction in (1, -1):
            while 0 <= (index := best[axis] + direction) < len(values):
                if not is_better(place := (*best[:axis], index, *best[axis + 1 :])):
                    break
                best = place
    return [{"settings": settings(place), "loss": round(tried[place], 4)} for place in sorted(tried, key=tried.get)]


def ladders_for(scenario: Scenario, method: str) -> Ladders:
    """Exchanges start where a blocking transfer takes about a quarter of the time, or an overlapped one is hidden."""
    speeds, rates = scenario.speeds, {"lr": (RATES, 0.015)}
    if method == "single":
        return {"lr": (RATES, 0.01)}
    if method == "limit":
        return rates
    counts = [count for count in (2, 3, 4, 6, 8) if count <= len(speeds)]

    def start(copies: float, workers: int) -> Ladders:
        fitting = 1000 / (copies * 2 * (workers - 1) / workers * scenario.steps_per_copy + 8)
        exchanges = max((count for count in EXCHANGES if count <= fitting), default=1)
        return {"exchanges per 1000 steps": (EXCHANGES, exchanges), "workers": (counts, workers)}

    if method == "ddp":
        compression = [1, 2, 4, 8, 16, "fp16"], 2 if scenario.steps_per_copy < 500 else 1
        return {"batches": ([1, 2, 4, 8, 16, 32], 4), "compression": compression, "workers": (counts, 2)} | rates
    if method in ("postlocal", "paced"):
        return start(4 if method == "postlocal" else 2, 2) | rates
    # `keep` is the share of its own weights that a worker keeps after an overlapped transfer. None waits for it.
    own = {"outer": (OUTER_STEPS, (1.0, 0.25)), "keep": ([None, 0.0, 0.25, 0.5, 0.75], 0.5)}
    return (start(1.2, 2) if method == "torchft" else start(0.16, speeds.count(1))) | own | rates


def search(job: Job, scenario: Scenario, method: str) -> list[dict[str, Any]]:
    def loss(settings: Settings) -> float:
        return simulate(job, scenario, method, settings, SEARCH_SEED, "val")["loss"]

    return climb(ladders_for(scenario, method), loss)
