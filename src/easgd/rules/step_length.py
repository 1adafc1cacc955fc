"""How long the center's step is under the streaming rule.

The mean of the workers' updates goes only as far as one worker does. At a low learning rate they all move the same way,
and the mean throws away the work of all but one. Their sum would keep it, but blows up at a high rate. So the center
takes the mean at once, and pays out the rest of the sum over the next periods, while the updates keep their direction.

Worker i has sent the gap d_i and has the share w_i. A period lasts n steps:

    g = sum_i w_i d_i                                      the mean
    m = decay m + (1 - decay) sum_i (1 - w_i) d_i / n      what the mean leaves of the sum, per step
    c += g + gain n m,   in those coordinates in which m and g have the same sign

One worker gets no addition. At a gain of 1, steady updates move the center as far as all of them laid end to end. The
gain rises with the cosine between the updates and earlier ones, which a `Gauge` measures. It falls to zero while the
weights drift fast. Early in pre-training the updates agree too, but any addition then spoils a transformer for good.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

SAMPLE_VALUES = 2**13
WINDOW_STEPS = 12
WINDOW_COVERAGE = 0.9
"""Updates are added up over at least that many steps, and that much of a whole round, before they are compared."""
SMOOTHING_STEPS = 80
SUDDEN_FALL = 0.15
"""The smoothed cosine is never more than this above the latest one, so that an overshoot is answered at once."""

BASE_GAIN = 0.5
"""At a cosine of zero, where jobs at a high rate stay. A mean is less noisy than one update, and bears this much."""
GAIN_PER_COSINE = 7.0
MAX_GAIN = 2.0
"""It is above 1 because the addition comes late, and is left out wherever the signs differ."""
MAX_ADDITION = 8.0
"""In mean updates. With many workers, a longer step would swing before the gauge could shorten it."""

FIRST_HORIZON = 30
HORIZON_PER_STEP = 0.2
LAST_HORIZON = 300
"""In steps, of the average m. A long one filters out more noise, but a short run would end before it was paid out."""
PAYOUT = 1.5
"""A round pays out at most about this many mean updates, or many workers would overshoot where the loss is steep."""
FAST_DRIFT = 0.0022
"""The gain is halved where the weights drift steadily by this part of their size in each step. That drift is the
geometric mean of g's and m's, because more workers make the addition longer but also less noisy."""


class Gauge:
    """Whether the updates of one part of the center keep their direction, judged on a sample of their values.

    Its state is one flat tensor, so that it can be saved like the others, and a GPU need not be waited for.
    """

    FIGURES = 5

    def __init__(self, state: Tensor) -> None:
        self.state = state
        self._steps, self._coverage, self._closed, self.cosine, self.momentum = state[: self.FIGURES]
        """The open window's extent, how many have closed, the smoothed cosine, and the last step's length less 1."""
        self._windows = state[self.FIGURES :].view(3, -1)
        """The open window's sum of the updates, then those of the two before it."""

    @classmethod
    def size_for(cls, sampled: int) -> int:
        return cls.FIGURES + 3 * sampled

    def observe(self, sample: Tensor, steps: Tensor, coverage: float) -> None:
        """The local optimizer's momentum makes neighbouring windows alike at any rate, so the one before last counts.
        The neighbour counts where it is less alike, as it is when the center swings back and forth."""
        windows = self._windows
        windows[0].add_(sample)
        self._steps.add_(steps * coverage)
        self._coverage.add_(coverage)
        closes = (self._steps >= WINDOW_STEPS) & (self._coverage >= WINDOW_COVERAGE)
        if closes.is_cpu and not closes:
            return
        latest = functional.cosine_similarity(windows[1:], windows[:1], eps=1e-20).min().nan_to_num()
        memory = (-self._steps / SMOOTHING_STEPS).exp() * (self._closed > 1)
        smoothed = torch.minimum(torch.lerp(latest, self.cosine, memory), latest + SUDDEN_FALL)
        self.cosine.copy_(torch.where(closes, smoothed, self.cosine))
        before_last = torch.where(self._closed > 0, windows[1], windows[0])
        windows.copy_(torch.where(closes, torch.stack([torch.zeros_like(sample), windows[0], before_last]), windows))
        self._closed.add_(closes)
        self.state[:2].mul_(~closes)

    def gain(self) -> Tensor:
        """It is 1 until there are two windows to compare."""
        gain = (BASE_GAIN + GAIN_PER_COSINE * self.cosine).clamp(0, MAX_GAIN)
        return torch.where(self._closed > 1, gain, 1.0)


def sample_stride(size: int) -> int:
    """It is odd, or it might pick the same few columns of every matrix."""
    return -(-size // SAMPLE_VALUES) | 1


def fast_drift(trained: int, frozen: int) -> float:
    """By the counts of parameters. An adapter's weights are small and move fast, but are little of the model."""
    return FAST_DRIFT * math.sqrt(1 + frozen / max(1, trained))


class Team(NamedTuple):
    """One number of each kind for each worker that trained in a round."""

    shares: Tensor
    """Its part of the work."""
    weights: Tensor
    """Its weight in the sum: 1, or less if its batches are smaller than the fastest worker's."""
    steps: Tensor


@dataclass(frozen=True)
class Lengthening:
    """For one merge of some workers' updates."""

    surplus: Tensor
    """For each of them, the 1 - w_i above."""
    payouts: Tensor
    """For each of them, the part of the addition that comes with its update."""
    gain: Tensor
    decay: Tensor
    reach: Tensor
    """The length of n m for steady updates, as a multiple of their mean's."""
    fast_drift: float
    gauge: Gauge

    @classmethod
    def choose(cls, team: Team, lead: Tensor, age: Tensor, fast_drift: float, gauge: Gauge) -> "Lengthening":
        """For a whole round, at that `age` of the run in steps. The part that is a `lead` gets no addition."""
        steps = team.steps.clamp(min=1)
        surplus = (1 - lead) * (team.weights - team.shares).clamp(min=0)
        reach = _quotient(surplus.dot(steps), team.shares.dot(steps))
        gain = torch.minimum(gauge.gain(), MAX_ADDITION / reach)
        crowd = gain.clamp(min=BASE_GAIN) * surplus.sum()
        horizon = (FIRST_HORIZON + HORIZON_PER_STEP * age).clamp(max=LAST_HORIZON)
        decay = torch.maximum((-steps.max() / horizon).exp(), 1 - PAYOUT / (1 + crowd))
        # A slow worker's momentum is old, so the signs of its update are the last to show an overshoot.
        payouts = functional.normalize(team.shares * (steps / steps.max()).square(), p=1, dim=0)
        return cls(surplus, payouts, gain, decay, reach, fast_drift, gauge)

    def for_one(self, index: int, part: float) -> "Lengthening":
        """For that `part` of one worker's update, where the others' come at other times."""
        own = slice(index, index + 1)
        return replace(self, surplus=self.surplus[own] * part, payouts=self.payouts[own] * part)

    def add_(self, move: Tensor, average: Tensor, center: Tensor, steps: Tensor, coverage: float) -> None:
        """Adds its part of m to `move`, which is the part `coverage` of a round of that many `steps`."""
        addition = average * (average.sign() == move.sign())
        whole = _size(average)
        agreeing = _size(addition)
        drift = _quotient(whole, self.reach.sqrt() * _size(center))
        gain = self.gain / (1 + (drift / self.fast_drift) ** 3)
        # After a stall, or a fall in the learning rate, m is from quicker times than this update.
        steps = torch.minimum(steps, _quotient(self.reach * _size(move), coverage * agreeing))
        move.addcmul_(addition, gain * steps * self.payouts.sum())
        self.gauge.momentum.copy_(gain * self.reach * _quotient(agreeing, whole))


def _size(values: Tensor) -> Tensor:
    size: Tensor = torch.linalg.vector_norm(values, 1)
    return size


def _quotient(above: Tensor, below: Tensor) -> Tensor:
    """Zero over zero is zero."""
    return above / below.clamp(min=torch.finfo(below.dtype).tiny)
