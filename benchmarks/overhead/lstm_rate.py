"""The main job's step rate on a slow link, against no exchange."""

import statistics
import time
from typing import Any

import torch
import torch.distributed as dist

from easgd.cli.settings import load
from easgd.training.worker import Worker

LINK_MEGABITS, TAU = 100, 16
WIRES = (None, "bf16", "int8")
# Many short rounds, each beside a silent one, because a shared machine's speed drifts within seconds.
ROUNDS, ROUND_STEPS = 31, 2 * TAU


def step_rate(rank: int) -> dict[str, Any]:
    """The LSTM job's own step, in rounds that take turns with ones that never exchange."""

    def build(*overrides: str) -> Worker:
        config, build_task = load(["+experiment=lstm", "easgd.rule=elastic", *overrides])
        worker = Worker(config, build_task(), torch.device("cpu"), f"worker-{rank}")
        worker.couple()
        return worker

    def seconds(worker: Worker) -> float:
        dist.barrier()
        began = time.perf_counter()
        for step in range(ROUND_STEPS):
            worker.step([2 * step + rank], progress=0.5)
        slowest = torch.tensor(time.perf_counter() - began)
        worker.optimizer.center()  # so that no transfer runs into the next round
        dist.all_reduce(slowest, dist.ReduceOp.MAX)
        return float(slowest)

    silent = build("easgd.tau=1000000000", "easgd.wire=null")
    workers = {wire: build(f"easgd.tau={TAU}", f"easgd.wire={wire or 'null'}") for wire in WIRES}
    seconds(silent)
    rounds = [{wire: (seconds(silent), seconds(worker)) for wire, worker in workers.items()} for _ in range(ROUNDS)]
    silent_seconds = statistics.median(alone for pairs in rounds for alone, _ in pairs.values())
    figures: dict[str, Any] = {"silent_ms_per_step": 1e3 * silent_seconds / ROUND_STEPS}
    for wire, worker in workers.items():
        stats, rates = worker.optimizer.stats(), [pairs[wire][0] / pairs[wire][1] for pairs in rounds]
        figures[wire or "float32"] = {
            "rate_quartiles": statistics.quantiles(rates),
            "megabytes_per_exchange": stats.bytes_sent / stats.exchanges / 1e6,
        }
    return figures
