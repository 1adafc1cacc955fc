"""Each worker's weight in the streaming rule's mean.

It is the worker's part of the work, unless its period is long and the weights move far in it. Workers then learn
different features, and their mean is worse than any one of them. So the center follows one fast worker, the leader.
An adaptive job measures how far the weights move. The others go by the run's age, as they move most at its start.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

NEARLY_AS_FAST = 0.8
"""A worker with this much of the fastest one's speed may be the leader."""
SHORT_PERIOD_STEPS = 12
"""A period up to this needs no leader."""

FAR = 0.15
"""A follower keeps half of its share if the weights drift by this part of their size in the rest of its period. For a
slow one it is less in proportion, as it makes less of that way itself."""
LEADERS_PERIOD = 2.0
"""The leader's period is at most this many times that of any other fast worker."""

SHORT_PERIOD_SECONDS = 1.0
MAX_LEAD_PERIODS = 12.0
LEAD_SHARE = 0.95


class Team(NamedTuple):
    """One number of each kind for each worker that trained in a round."""

    work: Tensor
    """Its rows, in any one span of time."""
    periods: Tensor
    """In the steps of the worker that takes the most."""
    takes_gain: Tensor
    """1 if it multiplies its learning rate by the gain, and 0 if not."""


def shares_by_drift(team: Team, drift: Tensor) -> tuple[Tensor, Tensor]:
    """Also returns the team's throughput over the leader's, without the work that has lost its share.

    At worst the center is the leader's own model, which is what the fastest machine would have trained alone.
    """
    is_fast = _is_fast(team.work)
    shortest = team.periods.masked_fill(~is_fast, math.inf).min().clamp(min=SHORT_PERIOD_STEPS)
    is_leader = _first(is_fast & (team.periods <= LEADERS_PERIOD * shortest))
    staleness = (team.periods - SHORT_PERIOD_STEPS).clamp(min=0) * drift * (team.work.max() / team.work)
    counted = parts_of(team.work) / (1 + (staleness / FAR).nan_to_num().masked_fill(is_leader, 0).square())
    leader = is_leader.to(counted.dtype)
    throughput = torch.minimum(counted.sum() / counted.dot(leader), team.work.sum() / team.work.max())
    return counted + leader * (1 - counted.sum()), throughput.nan_to_num(1.0)


def shares_by_age(work: Tensor, lead_steps: Tensor, age: Tensor) -> Tensor:
    """The leader weighs more until the run's `age` in steps is twice the least lead steps of any fast worker."""
    is_fast = _is_fast(work)
    until = lead_steps.masked_fill(~is_fast, math.inf).min()
    lead = LEAD_SHARE * (2 - (age + 1) / until).clamp(0, 1)
    return torch.lerp(parts_of(work), _first(is_fast).to(work.dtype), lead)


def lead_steps_for(period: float, step_seconds: float) -> float:
    """A period under a second is not a slow link's doing."""
    if period * step_seconds < SHORT_PERIOD_SECONDS:
        return 0.0
    return period * min(MAX_LEAD_PERIODS, max(0.0, (period - SHORT_PERIOD_STEPS) / 4))


def parts_of(work: Tensor) -> Tensor:
    return work / work.sum().clamp(min=torch.finfo(work.dtype).tiny)


def _is_fast(work: Tensor) -> Tensor:
    return (work >= NEARLY_AS_FAST * work.max()) & (work > 0)


def _first(candidates: Tensor) -> Tensor:
    return candidates & (candidates.cumsum(0) == 1)
