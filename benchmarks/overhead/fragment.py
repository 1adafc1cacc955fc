"""What one fragment's exchange costs the training thread when the fragment is so small that only the fixed part counts.

`measure` uses only the public interface, so that `compare` can run it on an earlier release too.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from typing import Any

import torch
from torch import nn

import easgd
from benchmarks.lab import REPOSITORY
from benchmarks.overhead.cost import center_server

RELEASE = "35619a0"
PAIRS = 5
FRAGMENTS = 14
PERIODS = 20
PAUSE_SECONDS = 0.01
"""It stands for the forward and backward passes."""


def step_microseconds(tau: int) -> list[float]:
    """The mean `step()` of the median period, by the wall clock and by the thread's own processor time.

    The model is a transformer of 120,000 weights, and has no gradients. Time spent waiting for the center is left out.
    """
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.TransformerEncoderLayer(56, 2, 152) for _ in range(4)))
    settings = {"rule": "streaming", "tau": tau, "fragments": FRAGMENTS, "wire": "int2"}
    walls = []
    processors = []
    with center_server() as server:
        optimizer = easgd.ElasticOptimizer(torch.optim.SGD(model.parameters()), model=model, server=server, **settings)
        for _ in range(PERIODS):
            walls.append(optimizer.stats().wait_seconds)
            processors.append(0.0)
            for _ in range(FRAGMENTS):
                time.sleep(PAUSE_SECONDS)
                walls[-1] -= time.perf_counter()
                processors[-1] -= time.thread_time()
                optimizer.step()
                processors[-1] += time.thread_time()
                walls[-1] += time.perf_counter()
            walls[-1] -= optimizer.stats().wait_seconds
        optimizer.finish()
    return [1e6 * statistics.median(periods) / FRAGMENTS for periods in (walls, processors)]


def measure() -> dict[str, float]:
    """With one fragment sent and one pulled in each step, and with none."""
    torch.set_num_threads(1)
    busy = step_microseconds(FRAGMENTS)
    idle = step_microseconds(10**9)
    return {"wall_us": busy[0] - idle[0], "processor_us": busy[1] - idle[1], "idle_step_us": idle[0]}


def compare() -> dict[str, Any]:
    """This checkout and that release take turns, each time in fresh processes."""

    def run(source: object) -> dict[str, float]:
        environment = os.environ | {"PYTHONPATH": f"{source}/src"}
        return json.loads(subprocess.check_output([sys.executable, "-m", __name__], env=environment, timeout=300))

    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.check_output(["git", "archive", RELEASE, "src"], cwd=REPOSITORY)
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        pairs = [(run(REPOSITORY), run(folder)) for _ in range(PAIRS)]
    keys = list(pairs[0][0])
    return {
        "now": {key: round(statistics.median(now[key] for now, _ in pairs)) for key in keys},
        RELEASE: {key: round(statistics.median(then[key] for _, then in pairs)) for key in keys},
        "ratio": {key: round(statistics.median(now[key] / then[key] for now, then in pairs), 2) for key in keys},
    }


if __name__ == "__main__":
    print(json.dumps(measure()))
