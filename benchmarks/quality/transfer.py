"""The defaults on work and links that they were not chosen on, in simulation, with one seed."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks.quality.plan import SCENARIOS, SEEDS, Job, Scenario, gpt
from benchmarks.quality.simulated import simulate

UNEVEN = SCENARIOS["uneven"]
ADAMW, MUON = "optimizer.name=adamw", "optimizer.name=muon"


def cases(data: Path) -> dict[str, tuple[Job, Scenario, float]]:
    """Each with a learning rate, which all its methods share."""
    larger = "model.width=128", "model.layers=4"
    lstm = "+experiment=lstm", f"data.train='{data}/banking77/train.csv'", "train.batch_size=16", "model.hidden_size=64"
    images = next((data / "cifar10").glob("*.tar*"), data / "cifar10")
    cifar = "+experiment=cifar", f"data.train='{images}'", "train.batch_size=16", "model.image_size=16"
    return {
        "GPT, AdamW": (gpt(data, ADAMW), UNEVEN, 0.007),
        "GPT of 890,000 weights, AdamW": (gpt(data, *larger, ADAMW, time=500), UNEVEN, 0.002),
        "GPT of 890,000 weights, Muon": (gpt(data, *larger, time=500), UNEVEN, 0.007),
        "Banking77 LSTM, AdamW": (Job((*lstm, ADAMW), 500), UNEVEN, 0.01),
        "Banking77 LSTM, Muon": (Job((*lstm, MUON), 500), UNEVEN, 0.01),
        "CIFAR network, AdamW": (Job((*cifar, ADAMW), 500), UNEVEN, 0.004),
        "GPT, speeds 1 and 1/4": (gpt(data), replace(UNEVEN, speeds=(1, 0.25)), 0.015),
        "GPT, speeds 1 and four of 1/4": (gpt(data), replace(UNEVEN, speeds=(1, 0.25, 0.25, 0.25, 0.25)), 0.015),
        "GPT, 2,048 steps per copy": (gpt(data), replace(UNEVEN, steps_per_copy=2048), 0.015),
    }


def runs(data: Path) -> dict[str, Callable[[], dict[str, float]]]:
    return {
        f"{name} | {method}": partial(simulate, job, scenario, method, {"lr": lr}, SEEDS[0], "test")
        for name, (job, scenario, lr) in cases(data).items()
        for method in ("ours", "limit", "single")
    }
