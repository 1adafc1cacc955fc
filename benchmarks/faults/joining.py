"""How long a worker on a slow link takes to join a running job, to look at the center, and to leave."""

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import easgd
from benchmarks.lab import HUB, Lab, wait_until

WIDTH, MEGABITS, STEP_SECONDS, STEPS = 2236, 20, 0.1, 150
CENTER = f"{HUB}:29600"
RULES = {"delayed": {"wire": "int8", "tau": "auto"}, "streaming": {}}


def seconds_of(action: Callable[[], object]) -> float:
    began = time.monotonic()
    action()
    return round(time.monotonic() - began, 1)


def work(rule: str, result: Path, stays: bool) -> None:
    model = torch.nn.Linear(WIDTH, WIDTH)
    local = torch.optim.SGD(model.parameters(), lr=0.01)
    optimizer = easgd.ElasticOptimizer(local, rule=rule, model=model, server=CENTER, **RULES[rule])

    def train() -> None:
        for _ in range(STEPS):
            optimizer.zero_grad()
            model(torch.randn(1, WIDTH)).square().mean().backward()
            optimizer.step()
            time.sleep(STEP_SECONDS)

    joining = seconds_of(optimizer.step)  # the first step joins
    figures = {"weights": WIDTH * (WIDTH + 1), "megabits": MEGABITS, "seconds_to_join": joining}
    while stays:
        result.touch()
        train()
    train()
    figures["seconds_to_fetch_the_center"] = seconds_of(optimizer.center)
    train()
    result.write_text(json.dumps(figures | {"seconds_to_leave": seconds_of(optimizer.finish)}))


def measure(folder: Path, rule: str) -> dict[str, Any]:
    env = {"EASGD_TOKEN": "a benchmark's, in a network of its own"}
    with Lab(folder) as lab:
        lab.python("center", "easgd.center", "--listen", CENTER, "--dir", folder / "center", env=env)
        lab.python("near", __name__, rule, folder / "seeded", "stays", env=env)
        wait_until((folder / "seeded").exists, "the first worker")
        command = *lab.host(MEGABITS).prefix, sys.executable, "-m", __name__, rule, folder / "figures.json"
        lab.start("far", *command, env=env).wait(600)
    return json.loads((folder / "figures.json").read_text())


def run(folder: Path) -> dict[str, Any]:
    return {rule: measure(folder / rule, rule) for rule in RULES}


if __name__ == "__main__":
    work(sys.argv[1], Path(sys.argv[2]), stays=len(sys.argv) > 3)
