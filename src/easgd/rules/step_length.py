"""How long the steps are under the streaming rule.

The mean of the workers' updates goes only as far as one worker does. At a low learning rate they all move the same way,
and the mean throws away the work of all but one. At a high rate it removes their noise, and longer steps would diverge.
A `Gauge` tells which it is, from the cosine between the mean update and earlier ones, and chooses a gain:

    gain = headroom ^ (agreement calm)

    headroom    the gain at which the mean goes as far as all workers' steps laid end to end; 1 for one worker
    agreement   from 0 to 1, as the cosine rises
    calm        from 1 to 0, as the weights drift faster

Early in pre-training the updates agree too, but longer steps then spoil a transformer for good; hence the last factor.

Workers multiply their learning rate by the gain, as in AdaScale (Johnson et al. 2020, arXiv:2007.05105). Each next step
then corrects what the last one overshot, where a longer step of the center would be corrected only a period later.
That is safe for an optimizer such as Adam, whose steps are bounded by its rate. SGD could blow up within one period, so
it keeps its rate, and the center adds the same length as momentum, which lengthens only what keeps its direction.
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
FAST_DRIFT = 0.004
"""Half of the calm is lost where the weights move steadily by this part of their size in each step."""


class Gauge:
    """Judges the updates of one part of the center, on a sample of their values.

    Its state is one flat tensor, so that it can be saved like the others, and a GPU need not be waited for.
    """

    FIGURES = 5

    def __init__(self, state: Tensor) -> None:
        self.state = state
        self._steps, self._coverage, self._closed, self.cosine, self._lengthening = state[: self.FIGURES]
        """The open window's extent, how many have closed, the smoothed cosine, and the last gain less 1."""
        samples = state[self.FIGURES : -1].view(4, -1)
        self._windows = samples[:3]
        """The open window's sum of the updates, then those of the two before it."""
        self._trend = samples[3]
        self._trend_steps = state[-1]
        """Fading sums of the updates, and of the steps in them."""

    @classmethod
    def size_for(cls, sampled: int) -> int:
        return cls.FIGURES + 4 * sampled + 1

    @property
    def gain(self) -> Tensor:
        return self._lengthening.add(1)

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
        return self._trend.abs().sum() / size.clamp(min=torch.finfo(size.dtype).tiny)

    def choose_gain(self, headroom: Tensor, drift: Tensor) -> Tensor:
        agreement = ((self.cosine - LOW_COSINE) / (HIGH_COSINE - LOW_COSINE)).clamp(0, 1)
        calm = 1 / (1 + (drift / FAST_DRIFT) ** 3)
        self._lengthening.copy_(headroom.clamp(1, MAX_GAIN) ** (agreement * calm) - 1)
        return self.gain


def sample_stride(size: int) -> int:
    """It is odd, or it might pick the same few columns of every matrix."""
    return -(-size // SAMPLE_VALUES) | 1


def leverage_of(trained: int, frozen: int) -> float:
    """How much the model changes when its trained weights do. An adapter's are small and move fast, but are few."""
    return math.sqrt(max(1, trained) / (max(1, trained) + frozen))
