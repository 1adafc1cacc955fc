"""How long the center's step is under the streaming rule.

The mean of the workers' updates goes only as far as one worker does. At a low learning rate they all move the same way,
and the mean throws away the work of all but one. Their sum would keep it, but blows up at a high rate. So the center
takes the mean at once, and pays out the rest of the sum over the next periods, while the updates keep their direction.

Worker i has sent the gap d_i and has the share w_i. A period lasts n steps:

    g = sum_i w_i d_i                                      the mean
    m = decay m + (1 - decay) sum_i (1 - w_i) d_i / n      what the mean leaves of the sum, per step
    c += g + gain n m,   in those coordinates in which m and g have the same sign

One worker gets no addition. At a gain of 1, steady updates move the center as far as all of them laid end to end. The
gain follows the cosine between the updates and earlier ones, which a `Gauge` measures.
"""

import math
from dataclasses import dataclass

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

BASE_GAIN = 0.4
"""For a cosine between zero and `NOISE_COSINE`, where jobs at a high rate stay. A mean is less noisy than one update,
and bears this much. More did harm in pre-training, and at a constant, high rate."""
NOISE_COSINE = 0.15
GAIN_ABOVE = 12.0
LOSS_BELOW = 6.0
"""How steeply the gain follows the cosine above that range, and below it."""
MAX_GAIN = 2.0
"""It is above 1 because the addition comes late, and is left out wherever the signs differ."""

HORIZON_STEPS = 40
PAYOUT = 1.5
"""A round pays out at most about this many mean updates, or many workers would overshoot where the loss is steep."""
MAX_RELATIVE_SPEED = 0.003
"""The addition per step, as a part of the weights' size. Early in pre-training the updates agree and are large, and a
longer step then spoils a transformer for good."""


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
        above = GAIN_ABOVE * (self.cosine - NOISE_COSINE).clamp(min=0)
        gain = (BASE_GAIN + above + LOSS_BELOW * self.cosine.clamp(max=0)).clamp(0, MAX_GAIN)
        return torch.where(self._closed > 1, gain, 1.0)


def sample_stride(size: int) -> int:
    """It is odd, or it might pick the same few columns of every matrix."""
    return -(-size // SAMPLE_VALUES) | 1


def speed_limit(trained: int, frozen: int) -> float:
    """By the counts of parameters. An adapter's weights are small and move fast, but are little of the model."""
    return MAX_RELATIVE_SPEED * math.sqrt(1 + frozen / max(1, trained))


@dataclass(frozen=True)
class Lengthening:
    """For one merge of some workers' updates."""

    surplus: Tensor
    """For each of them, the 1 - w_i above."""
    gain: Tensor
    decay: Tensor
    reach: Tensor
    """The length of n m for steady updates, as a multiple of their mean's."""
    limit: float
    gauge: Gauge

    @classmethod
    def choose(
        cls, surplus: Tensor, shares: Tensor, speeds: Tensor, steps: Tensor, limit: float, gauge: Gauge
    ) -> "Lengthening":
        """For a whole round. `speeds` are in steps, on any scale."""
        gain = gauge.gain()
        crowd = gain.clamp(min=BASE_GAIN) * surplus.sum()
        decay = torch.maximum((-steps / HORIZON_STEPS).exp(), 1 - PAYOUT / (1 + crowd))
        reach = surplus.dot(speeds) / shares.dot(speeds).clamp(min=torch.finfo(shares.dtype).tiny)
        return cls(surplus, gain, decay, reach, limit, gauge)

    def add_(self, move: Tensor, average: Tensor, center: Tensor, steps: Tensor) -> None:
        """Adds to `move`, which covers that many `steps`, its part of m."""
        addition = average * (average.sign() == move.sign())
        size, whole, weights = (torch.linalg.vector_norm(values, 1) for values in (addition, average, center))
        tiny = torch.finfo(size.dtype).tiny
        gain = torch.minimum(self.gain, self.limit * weights / (size + tiny))
        move.addcmul_(addition, gain * steps)
        self.gauge.momentum.copy_(gain * self.reach * size / (whole + tiny))
