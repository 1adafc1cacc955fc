"""The streaming rule: the delayed rule with alpha near 1, a weighted mean and a longer step.

Worker i has sent its weights s_i, and has the share w_i. c is the center:

    g = sum_i w_i (s_i - c)
    m = decay m + (1 - decay) g / n        where a period lasts n steps
    c += beta (g + momentum n m)
    when the new c is back:   x_i -= alpha (s_i - c)

`shares.py` chooses w_i. By default the rule is adaptive: `step_length.py` then chooses the momentum, and a gain for
the workers' learning rates.

`Merge` moves the center. An all-reduce has all the updates of a round at once, and gets its `Merge` from `Updates`.
A center gets them one at a time, and `arrivals.py` gives it a `Merge` for each. `alpha_for` is the pull.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import NamedTuple

import torch
from torch import Tensor

from easgd.rules.delayed import DEFAULT_ALPHA, DelayedCoupling
from easgd.rules.elastic import Coupling, Rates
from easgd.rules.shares import Team, lead_steps_for, parts_of, shares_by_age, shares_by_drift
from easgd.rules.step_length import Gauge
from easgd.util.errors import UsageError

FULL_PULL_DELAY = 6
HALF_PULL_DELAY = 30
"""Between these delays, in steps, alpha falls from 1 to the delayed rule's."""

MOMENTUM_STEPS = 60
"""The horizon of the average m."""
MAX_MOMENTUM = 1.2
MOMENTUM_WARMUP = 200
"""With center_momentum="auto", it is zero for this many steps, and then rises over as many."""

STARTUP_SLOWNESS = 3
"""The first periods last about this many times what the link needs, since few fragments are on their way yet."""

LEFTOVER_WORK = 2**-10
"""An update with no step in it holds only what rounding dropped before. It counts only if nobody else has stepped."""

ADAPTIVE = {"step": "adaptive"}


@dataclass(frozen=True)
class StreamingCoupling(DelayedCoupling):
    """A `delay` of None pulls when the fragment is back."""

    momentum: float | None = None
    """The user's `center_momentum`, if that is a number. The center adds it, and not the workers."""
    is_adaptive: bool = False
    """If it is not, and no momentum is given, that is "auto": the momentum follows the workers' shares."""

    def __post_init__(self) -> None:
        Coupling.__post_init__(self)
        if self.alpha is not None and self.alpha > 1:
            raise UsageError(f"alpha={self.alpha!r} must be above 0 and at most 1 under the streaming rule")
        if self.momentum is not None and not (isinstance(self.momentum, Real) and 0 <= self.momentum <= 2):
            raise UsageError(f"center_momentum={self.momentum!r} must be from 0 to 2, 'adaptive' or 'auto'")

    def describe(self) -> dict[str, str]:
        """A job keeps the kind of step with which it began, so workers that leave it to the center may differ in it."""
        momentum = "auto" if self.momentum is None else f"{self.momentum:g}"
        return {"rule": "streaming", "center_momentum": momentum} | (ADAPTIVE if self.is_adaptive else {})

    def rates(self, workers: int) -> Rates:
        return Rates(self.alpha or 1.0, self.beta or 1.0, workers)

    synchronous_rates = asynchronous_rates = rates


def alpha_for(delay: float) -> float:
    """While a fragment is on its way, the worker's own steps undo some of its gap. So a late, full pull overshoots."""
    lateness = (delay - FULL_PULL_DELAY) / (HALF_PULL_DELAY - FULL_PULL_DELAY)
    return 1 - (1 - DEFAULT_ALPHA) * min(1.0, max(0.0, lateness))


def alpha_after_absence(alpha: float, absence: float) -> float:
    """`absence` is the part of its last update's span of time in which the center went on without the worker.

    What a pull leaves of the gap is in the next update. After a pause that gap is the others' progress, which the
    update would undo.
    """
    return alpha + (1 - alpha) * absence


class Effort:
    """What a worker tells the center about each update: the steps in it, its period and its wish for a leader."""

    def __init__(self, first_steps: Sequence[float]) -> None:
        self._steps = list(first_steps)
        """For each fragment, the steps in its last update that had any."""
        self.sent = 0
        self.period = 0.0
        self.lead_steps = 0.0

    def note_update(self, fragment: int, steps: int, step_seconds: float, follows_link: bool) -> float:
        """Returns the update's work."""
        turns = self.sent / len(self._steps)
        # The last update is short, though the link is no faster and the weights are no less stale.
        self.period = max(steps, self._steps[fragment] if turns >= 3 or not follows_link else 0)
        if follows_link:
            settled = self.period / STARTUP_SLOWNESS if turns < 2 else self.period
            self.lead_steps = lead_steps_for(settled, step_seconds)
        self.sent += 1
        self._steps[fragment] = steps or self._steps[fragment]
        return steps or LEFTOVER_WORK * self._steps[fragment]

    def forget(self) -> None:
        """The updates that follow count for nothing."""
        self._steps = [0.0] * len(self._steps)


@dataclass(frozen=True)
class Merge:
    """How some workers' updates move the center. Its numbers are tensors, so that a GPU need not be waited for."""

    shares: Tensor | Sequence[float]
    """w_i, for each of those workers."""
    momentum: Tensor
    decay: Tensor
    steps: Tensor
    """n, in the steps of the worker that takes the most."""
    coverage: float = 1.0
    """Their part of a whole round. One worker's update does its share of the decay and of the momentum."""
    is_cautious: bool = False
    """The momentum is added only where it has the sign of the update, as by Liang et al. 2024, arXiv:2411.16085."""

    @classmethod
    def by_age(cls, work: Tensor, lead_steps: Tensor, steps: Tensor, age: Tensor, given: float | None) -> "Merge":
        """For a whole round, at that `age` of the run in steps. `given` is `center_momentum`, and None is "auto".

        A mean keeps only sum w_i^2 of one worker's variance, and so bears a longer step.
        """
        shares = shares_by_age(work, lead_steps, age)
        steps, decay, most = _horizon(steps)
        if given is not None:
            return cls(shares, decay.new_full((), given), decay, steps)
        momentum = torch.minimum(MAX_MOMENTUM * (1 - shares.square().sum()), most)
        return cls(shares, momentum * (age / MOMENTUM_WARMUP - 1).clamp(0, 1), decay, steps)

    @classmethod
    def adaptive(cls, team: Team, steps: Tensor, gauge: Gauge, drift: Tensor) -> "Merge":
        """For a whole round, once the `gauge` has observed the updates. It sets the gauge's gain."""
        shares, throughput = shares_by_drift(team, drift)
        steps, decay, most = _horizon(steps)
        # Workers meet the addition a period after the updates that gave rise to it, hence one more decay.
        gauge.choose(drift, throughput, shares, team.takes_gain, most * decay)
        return cls(shares, gauge.momentum, decay, steps, is_cautious=True)

    def move(self, gaps: Iterable[Tensor], average: Tensor, parameters: int, beta: float) -> Tensor:
        """What the center adds, times `beta`, from each worker's s_i - c. It updates m, which is `average`.

        m is per step, or the one long period after a pause would be repeated by each short period that follows it.
        Only the first values are `parameters`. The rest are statistics, such as BatchNorm's. Those are averaged and
        never extrapolated, since a variance that overshot could fall below zero.
        """
        move = torch.zeros_like(average)
        for gap, share in zip(gaps, self.shares, strict=True):
            move.add_(gap * share)
        learnt = move[:parameters]
        average = average[:parameters]
        average.mul_(1 - self.coverage * (1 - self.decay))
        average.add_(learnt * ((1 - self.decay) / self.steps))
        addition = average * (self.momentum * self.steps * self.coverage)
        learnt.add_(addition.mul_(average.sign() == learnt.sign()) if self.is_cautious else addition)
        if beta > 1:
            move[parameters:].div_(beta)
        return move


def _horizon(steps: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """n, the decay, and the most momentum. Over a long period m averages little, so it gets no more weight than
    Nesterov's momentum would."""
    steps = steps.clamp(min=1)
    decay = (-steps / MOMENTUM_STEPS).exp()
    return steps, decay, decay / (1 - decay)


class Updates(NamedTuple):
    """What comes with a round of an all-reduce: one number of each kind for each rank."""

    work: Tensor
    lead_steps: Tensor
    ages: Tensor
    is_training: Tensor
    takes_gain: Tensor
    periods: Tensor

    def merge_by_age(self, given: float | None) -> Merge:
        return self._unless_last(Merge.by_age(self.work, self.lead_steps, self.work.max(), self.ages.max(), given))

    def merge_adaptively(self, gauge: Gauge, gaps: Tensor, center: Tensor, leverage: float) -> Merge:
        """`gaps` has a row for each rank, with the same sample of its gap as `center` is of the center."""
        steps = self.work.max().clamp(min=1)
        gauge.observe((gaps * parts_of(self.work)[:, None]).sum(0), steps, 1.0)
        team = Team(self.work, self.periods.max().expand_as(self.work), self.takes_gain)
        return self._unless_last(Merge.adaptive(team, steps, gauge, gauge.drift(center, leverage)))

    def _unless_last(self, merge: Merge) -> Merge:
        """The last rounds get no momentum: nothing would correct it."""
        return replace(merge, momentum=(self.work * self.is_training).any() * merge.momentum)
