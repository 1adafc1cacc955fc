"""How many steps and exchanges a synchronous peer fits into its time. The simulator and the real runs both ask here.

The link is taken to be ideal: a ring with no headers, and half a round trip for each hop. A real run makes all the
steps that this allows, and so takes somewhat longer than ours.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from torch import Tensor

from benchmarks.quality.plan import Scenario, Settings

FRAGMENTS = 4
"""Of both kinds of DiLoCo."""


class NoTimeError(Exception):
    """The transfers alone take longer than the run."""


@dataclass(frozen=True)
class Rounds:
    count: int
    """For DiLoCo, each exchanges one fragment."""
    steps: list[int]
    """Of each worker in a round. For DDP, batches in its one step."""
    delay: int = 0


def plan_rounds(
    method: str, settings: Settings, scenario: Scenario, time: float, parameters: Sequence[Tensor]
) -> Rounds:
    speeds = scenario.speeds[: settings["workers"]]
    hops, size = 2 * (len(speeds) - 1), sum(parameter.numel() for parameter in parameters)

    def allreduce(copies: float, messages_in_turn: int = hops) -> float:
        return hops / len(speeds) * copies * scenario.steps_per_copy + messages_in_turn * scenario.round_trip / 2

    def paced(count: int, span: float) -> Rounds:
        if count < 1 or span * min(speeds) < 1:
            raise NoTimeError
        return Rounds(count, [int(span * speed) for speed in speeds])

    if method == "ddp":
        if (rank := settings["compression"]) == "fp16":
            transfer = allreduce(0.5)
        else:  # its first two steps are uncompressed, and are not charged for
            values = sum(rank * sum(p.shape) if is_compressed(p, rank) else p.numel() for p in parameters)
            transfer = allreduce(values / size, 3 * hops)
        return paced(int(time / (settings["batches"] + transfer)), settings["batches"])
    count = max(1, round(settings["exchanges per 1000 steps"] * time / 1000))
    if method == "paced":
        return paced(count, time / count - allreduce(0.5))
    if method == "postlocal":
        return Rounds(count, paced(count, time / count - allreduce(1)).steps[-1:] * len(speeds))
    count, overlaps = count * FRAGMENTS, settings["keep"] is not None
    # torchft agrees on a quorum before each fragment. The 4-bit sum is an all-to-all and an all-gather.
    quorum = scenario.round_trip if method == "torchft" else 0.0
    transfer = allreduce(1 / FRAGMENTS) if method == "torchft" else allreduce(132 / 1024 / FRAGMENTS, 4)
    steps = paced(count, time / count - quorum - transfer * (not overlaps)).steps[-1]
    if (delay := math.ceil(transfer * min(speeds)) * overlaps) >= steps:
        raise NoTimeError
    return Rounds(count, [steps] * len(speeds), delay)


def is_compressed(parameter: Tensor, rank: int) -> bool:
    """As torch's PowerSGD decides it."""
    return parameter.dim() == 2 and 2 * rank * sum(parameter.shape) < parameter.numel()


def group_parameters(parameters: Sequence[Tensor]) -> list[list[Tensor]]:
    """DiLoCo's fragments: runs of whole tensors, of about equal size."""
    ends = list(accumulate(parameter.numel() for parameter in parameters))
    places = [int(FRAGMENTS * (end - p.numel() / 2) / ends[-1]) for p, end in zip(parameters, ends, strict=True)]
    return [[p for p, place in zip(parameters, places, strict=True) if place == index] for index in range(FRAGMENTS)]
