"""The streaming rule's arithmetic. It is the delayed rule with alpha near 1, a weighted mean and a slower momentum.

Worker i has the share w_i, and a period lasts n steps. m is the center's recent move per step:

    g = sum_i w_i (s_i - c)        m = decay m + (1 - decay) g / n        c += beta (g + center_momentum n m)
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from easgd.core.rule import DEFAULT_DELAYED_ALPHA

MOMENTUM_STEPS, MAX_MOMENTUM, MOMENTUM_WARMUP = 60, 1.2, 200
FULL_PULL_DELAY, HALF_PULL_DELAY = 6, 30
SHORT_PERIOD_STEPS, SHORT_PERIOD_SECONDS = 12, 1.0
MAX_LEAD_PERIODS, LEAD_SHARE = 12.0, 0.95
NEARLY_AS_FAST = 0.8


def alpha_for(delay: float) -> float:
    """While a pull is on its way, the worker's own steps undo some of the same gap. A late, full pull overshoots."""
    lateness = (delay - FULL_PULL_DELAY) / (HALF_PULL_DELAY - FULL_PULL_DELAY)
    return 1 - (1 - DEFAULT_DELAYED_ALPHA) * min(1.0, max(0.0, lateness))


def lead_steps_for(period: float, step_seconds: float) -> float:
    """For how many steps the center should follow one worker. A period under a second is not a slow link's doing.

    Early in a run the weights move far in a long period. Workers then learn different features, and their mean is
    worse than any one of them.
    """
    if period * step_seconds < SHORT_PERIOD_SECONDS:
        return 0.0
    return period * min(MAX_LEAD_PERIODS, max(0.0, (period - SHORT_PERIOD_STEPS) / 4))


def shares_of(work: Tensor, lead_steps: Tensor, age: Tensor) -> Tensor:
    """Each worker's weight in the mean: its part of the work, once the run's `age` in steps is twice the lead steps.

    Before that the first of the fastest workers weighs more, unless one of them has a link that needs no lead.
    """
    is_fast = (work >= NEARLY_AS_FAST * work.max()) & (work > 0)
    until = lead_steps.masked_fill(~is_fast, math.inf).min()
    lead = LEAD_SHARE * (2 - (age + 1) / until).clamp(0, 1)
    is_leader = is_fast & (is_fast.cumsum(0) == 1)
    return torch.lerp(work / work.sum().clamp(min=torch.finfo(work.dtype).tiny), is_leader.to(work.dtype), lead)


class CenterMomentum(NamedTuple):
    """For one move of the center, which ends a period of `steps`."""

    weight: Tensor
    decay: Tensor
    steps: Tensor

    @classmethod
    def choose(cls, shares: Tensor, steps: Tensor, age: Tensor, given: float | None) -> "CenterMomentum":
        """A mean keeps only sum w_i^2 of one worker's variance, and so bears a longer step; one worker gets none.

        A higher beta would lengthen the step too, but would overshoot where the loss is steep. An average lengthens
        only what keeps its direction. Over a long period it averages little, so it gets no more weight than Nesterov's
        would. It begins only after the first steps, in which a longer step can spoil a transformer for good.
        """
        steps = steps.clamp(min=1)
        decay = (-steps / MOMENTUM_STEPS).exp()
        if given is not None:
            return cls(decay.new_full((), given), decay, steps)
        weight = torch.minimum(MAX_MOMENTUM * (1 - shares.square().sum()), decay / (1 - decay))
        return cls(weight * (age / MOMENTUM_WARMUP - 1).clamp(0, 1), decay, steps)

    def add_(self, move: Tensor, average: Tensor, share: float = 1.0) -> None:
        """Updates m, and adds its part to `move`. A `move` that is one worker's share of g does that share of both.

        m is per step, or the one long period after a pause would be repeated by each short period that follows it.
        """
        average.mul_(1 - share * (1 - self.decay)).add_(move * ((1 - self.decay) / self.steps))
        move.add_(average * (self.weight * self.steps * share))
