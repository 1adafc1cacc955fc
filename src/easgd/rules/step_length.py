"""How long the steps are under the streaming rule.

The mean of the workers' updates goes only as far as one worker does. At a low learning rate they all move the same way,
and the mean throws away the work of all but one. At a high rate it removes their noise, and longer steps would diverge.
A `Gauge` tells which it is, from the cosine between the mean update and earlier ones. It lengthens two things:

    gain = throughput ^ (agreement calm)          for the workers' learning rates
    momentum = calm MOMENTUM (1 - sum w_i^2)      for the center; the mean keeps sum w_i^2 of one worker's noise

    throughput   of all workers, over that of the fastest; so one worker trains as it would without easgd
    agreement    from 0 to 1, as the cosine rises
    calm         from 1 to 0, as the weights drift faster

Early in pre-training the updates agree too, but longer steps then spoil a transformer for good; hence the calm.

The gain is the linear scaling rule for large batches, applied as far as the updates bear it out, as in AdaScale
(Johnson et al. 2020, arXiv:2007.05105). A worker's next step corrects what its last one overshot, where a longer step
of the center would be corrected only a period later. That is safe for an optimizer such as Adam, whose steps are
bounded by its rate. SGD could blow up within one period, so it keeps its rate and leaves the gain to the momentum.
"""

import math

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

LOW_COSINE = 0.05
HIGH_COSINE = 0.2
"""Jobs at their best rate settle near the first, and those at a tenth of it stay above the second."""
MAX_GAIN = 4.0
"""However many workers there are, since each takes a period's steps alone at that multiple of its rate."""
MOMENTUM = 1.7
FAST_DRIFT = 0.004
"""Half of the calm is lost where the weights move steadily by this part of their size in each step."""


class Gauge:
    """Judges the updates of one part of the center, on a sample of their values.

    Its state is one flat tensor, so that it can be saved like the others, and a GPU need not be waited for.
    """

    FIGURES = 5

    def __init__(self, state: Tensor) -> None:
        self.state = state
        self._steps, self._coverage, self._closed, self.cosine, self.momentum = state[: self.FIGURES]
        """The open window's extent, how many have closed, the smoothed cosine, and the momentum last chosen."""
        samples = state[self.FIGURES : -2].view(4, -1)
        self._windows = samples[:3]
        """The open window's sum of the updates, then those of the two before it."""
        self._trend = samples[3]
        self._trend_steps, self._log_gain = state[-2:]
        """Fading sums of the updates and of the steps in them, and the gain last chosen."""

    @classmethod
    def size_for(cls, sampled: int) -> int:
        return cls.FIGURES + 4 * sampled + 2

    @property
    def gain(self) -> Tensor:
        return torch.exp(self._log_gain)

    @property
    def agreement(self) -> Tensor:
        return torch.clamp((self.cosine - LOW_COSINE) / (HIGH_COSINE - LOW_COSINE), 0, 1)

    def observe(self, sample: Tensor, steps: Tensor, coverage: float) -> None:
        """`sample` is of the mean update, or of the part `coverage` of it, in a round of that many `steps`.

        The local optimizer's momentum makes neighbouring windows alike at any rate, so the one before last counts.
        The neighbour counts where it is less alike, as it is when the center swings back and forth.
        """
        covered = steps * coverage
        fading = (-covered / SMOOTHING_STEPS).exp()
        self._trend.mul_(fading).add_(sample)
        self._trend_steps.mul_(fading).add_(covered)
        windows = self._windows
        windows[0].add_(sample)
        self._steps.add_(covered)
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

    def drift(self, center: Tensor, leverage: float) -> Tensor:
        """By what part of its size the model moves steadily in a step. `center` is the same sample of the center."""
        size = self._trend_steps * center.abs().sum() / leverage
        return torch.div(self._trend.abs().sum(), size.clamp(min=torch.finfo(size.dtype).tiny))

    def choose(self, drift: Tensor, throughput: Tensor, shares: Tensor, takes_gain: Tensor, most: Tensor) -> None:
        """Sets the gain, and the momentum up to `most`. `takes_gain` is 1 for each worker that applies the gain."""
        calm = 1 / (1 + (drift / FAST_DRIFT) ** 3)
        self._log_gain.copy_(throughput.clamp(1, MAX_GAIN).log() * self.agreement * calm)
        swing = (-self.cosine / HIGH_COSINE).clamp(0, 1)  # the center is overshooting
        length = 1 + (1 - swing) * calm * MOMENTUM * (1 - shares.square().sum())
        length = length * (1 + (self.gain - 1) * shares.dot(1 - takes_gain))
        self.momentum.copy_(torch.minimum(length - 1, most))


def sample_stride(size: int) -> int:
    """It is odd, or it might pick the same few columns of every matrix."""
    return -(-size // SAMPLE_VALUES) | 1


def leverage_of(trained: int, frozen: int) -> float:
    """How much the model changes when its trained weights do. An adapter's are small and move fast, but are few."""
    return math.sqrt(max(1, trained) / (max(1, trained) + frozen))
