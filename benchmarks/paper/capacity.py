"""How many workers one center carries. It is a calculation, from the bytes and the processor time of one exchange."""

import math
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

import easgd
from benchmarks.simulator.world import World
from easgd.core.codec import Codec
from easgd.core.wire import Wire
from easgd.protocol import messages as m
from easgd.protocol.reference import ROUNDS_BETWEEN_STEPS

VALUES = 25_000_000
STEP_SECONDS = 0.25
CASES = [
    (25, 100, "int8", 256),
    (25, 1000, None, 16),
    (25, 1000, "int8", 16),
    (25, 10_000, None, 16),
    (25, 10_000, "int8", 16),
    (250, 1000, "int8", 256),
    (250, 10_000, None, 64),
]
"""Millions of weights, megabits a second, encoding and tau."""


def measure_exchange(wire: Wire | None) -> dict[str, float]:
    """For each weight: the state machine's own seconds, and the bytes in the busier direction."""
    spent: list[float] = []
    sent: list[int] = []

    def watch(request: m.Frames, answer: Callable[[], m.Frames]) -> m.Frames:
        began = time.thread_time()
        reply = answer()  # with a copy, as the socket would make
        spent[-1] += time.thread_time() - began
        sent[-1] += sum(map(len, reply))
        return reply

    weights = torch.randn(VALUES, requires_grad=True)
    weights.grad = torch.randn(VALUES)
    with World(snapshot_seconds=math.inf) as world:
        world.center.watch = watch
        optimizer = easgd.EASGD([weights], 0.01, 1, server=world.connector("worker"), wire=wire)
        for _ in range(2 + ROUNDS_BETWEEN_STEPS + 1):
            spent.append(0.0)
            sent.append(0)
            optimizer.step()
            world.clock.sleep(STEP_SECONDS)
    return {"seconds": statistics.mean(spent[2:]) / VALUES, "bytes": statistics.mean(sent[2:]) / VALUES}


def run() -> dict[str, Any]:
    costs, rows = {wire: measure_exchange(wire) for wire in (None, "int8")}, []
    for millions, megabits, wire, tau in CASES:
        period, weights = tau * STEP_SECONDS, millions * 1e6
        link, core = weights * costs[wire]["bytes"] * 8 / (megabits * 1e6), weights * costs[wire]["seconds"]
        # However many workers there are, a ring has each send less than twice the model.
        ring = 2 * (Codec(wire).bytes_for(weights) if wire else 4 * weights) * 8 / (megabits * 1e6)
        rows.append(
            {
                "case": f"{millions}M weights, {megabits} Mbit/s, {wire or 'float32'}, tau {tau}",
                "workers_by_link": math.floor(period / link),
                "workers_by_core": math.floor(period / core),
                "tau_that_hides_an_allreduce": math.ceil(ring / STEP_SECONDS),
            }
        )
    return {"cost_per_weight": {wire or "float32": cost for wire, cost in costs.items()}, "rows": rows}
