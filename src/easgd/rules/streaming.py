"""The streaming rule: the delayed rule with alpha near 1, a weighted mean and a longer step.

Worker i has sent its weights s_i, and has the share w_i. c is the center:

    g = sum_i w_i (s_i - c)        c += beta (g + addition)
    when the new c is back:   x_i -= alpha (s_i - c)

By default the addition is adaptive; see `step_length.py`. With a given `center_momentum`, and a period of n steps:

    m = decay m + (1 - decay) g / n        addition = center_momentum n m

`Merge` is the first line. An all-reduce has all the updates of a round at once, and gets its `Merge` from
`merge_round`. A center gets them one at a time, and `arrivals.py` gives it a `Merge` for each. `alpha_for` is the pull.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import NamedTuple

import torch
from torch import Tensor

from easgd.rules.delayed import DEFAULT_ALPHA, DelayedCoupling
from easgd.rules.elastic import Coupling, Rates
from easgd.rules.step_length import Gauge, Lengthening, Team
from easgd.util.errors import UsageError

FULL_PULL_DELAY = 6
HALF_PULL_DELAY = 30
"""Between these delays, in steps, alpha falls from 1 to the delayed rule's."""
MAX_AWAY = 2 / 3
"""The part of a period for which a fragment may be on its way, and still bear a full pull."""

MOMENTUM_STEPS = 60
"""The horizon of the average m."""
MAX_MOMENTUM = 1.2
MOMENTUM_WARMUP = 200
"""With center_momentum="auto", it is zero for this many steps, and then rises over as many."""

SHORT_PERIOD_STEPS = 12
SHORT_PERIOD_SECONDS = 1.0
"""A period below either of these needs no leader."""
SHORT_ADAPTIVE_PERIOD_STEPS = 48
"""With an adaptive step, a leader costs more than it saves up to here."""
MAX_LEAD_PERIODS = 12.0
LEAD_SHARE = 0.95
NEARLY_AS_FAST = 0.8
"""A worker with this much of the fastest one's speed may be the leader."""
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


def alpha_for(delay: float, away: float, is_adaptive: bool) -> float:
    """A fragment is on its way for `delay` steps, which is the part `away` of a period.

    Meanwhile the worker's own steps undo some of the same gap, so a late, full pull overshoots. But what a weaker pull
    leaves of the gap is in the next update, where it cancels an adaptive step's addition. That costs far more than the
    overshoot, as long as the period has steps left in which the overshoot dies down.
    """
    if is_adaptive and away <= MAX_AWAY:
        return 1.0
    lateness = (delay - FULL_PULL_DELAY) / (HALF_PULL_DELAY - FULL_PULL_DELAY)
    return 1 - (1 - DEFAULT_ALPHA) * min(1.0, max(0.0, lateness))


def alpha_after_absence(alpha: float, absence: float) -> float:
    """`absence` is the part of its last update's span of time in which the center went on without the worker.

    What a pull leaves of the gap is in the next update. After a pause that gap is the others' progress, which the
    update would undo.
    """
    return alpha + (1 - alpha) * absence


def lead_steps_for(period: float, step_seconds: float, short_period: float) -> float:
    """For how many steps the center should follow one worker. A period under a second is not a slow link's doing.

    Early in a run the weights move far in a long period. Workers then learn different features, and their mean is
    worse than any one of them.
    """
    if period * step_seconds < SHORT_PERIOD_SECONDS:
        return 0.0
    return period * min(MAX_LEAD_PERIODS, max(0.0, (period - short_period) / 4))


class Effort:
    """What a worker tells the center about each of its updates: the steps in it, and its wish for a leader."""

    def __init__(self, first_steps: Sequence[float], is_adaptive: bool) -> None:
        self._short_period = SHORT_ADAPTIVE_PERIOD_STEPS if is_adaptive else SHORT_PERIOD_STEPS
        self._steps = list(first_steps)
        """For each fragment, the steps in its last update that had any."""
        self.sent = 0
        self.lead_steps = 0.0

    def note_update(self, fragment: int, steps: int, step_seconds: float, follows_link: bool) -> float:
        """Returns the update's work."""
        turns = self.sent / len(self._steps)
        if follows_link:
            # The last update is short, though the link is no faster.
            period = max(steps, self._steps[fragment] if turns >= 3 else 0)
            settled = period / STARTUP_SLOWNESS if turns < 2 else period
            self.lead_steps = lead_steps_for(settled, step_seconds, self._short_period)
        self.sent += 1
        self._steps[fragment] = steps or self._steps[fragment]
        return steps or LEFTOVER_WORK * self._steps[fragment]

    def forget(self) -> None:
        """The updates that follow count for nothing."""
        self._steps = [0.0] * len(self._steps)


def shares_of(work: Tensor, lead_steps: Tensor, age: Tensor) -> tuple[Tensor, Tensor]:
    """Each worker's weight in the mean: its part of the work, once the run's `age` in steps is twice the lead steps.

    Before that the first of the fastest workers weighs more, unless one of them has a link that needs no lead. It also
    returns the part of the mean that goes to that lead.
    """
    is_fast = (work >= NEARLY_AS_FAST * work.max()) & (work > 0)
    until = lead_steps.masked_fill(~is_fast, math.inf).min()
    lead = LEAD_SHARE * (2 - (age + 1) / until).clamp(0, 1)
    is_leader = is_fast & (is_fast.cumsum(0) == 1)
    return torch.lerp(parts_of(work), is_leader.to(work.dtype), lead), lead


def parts_of(work: Tensor) -> Tensor:
    return work / work.sum().clamp(min=torch.finfo(work.dtype).tiny)


class Part(NamedTuple):
    """A run of the center's values."""

    center: Tensor
    average: Tensor
    """Its m."""
    parameters: int
    """So many of its first values are parameters. The rest are statistics, such as BatchNorm's."""


@dataclass(frozen=True)
class Merge:
    """How some workers' updates move the center. Its numbers are tensors, so that a GPU need not be waited for."""

    shares: Tensor | Sequence[float]
    """w_i, for each of those workers."""
    lead: Tensor
    momentum: Tensor
    decay: Tensor
    steps: Tensor
    """n, in the steps of the worker that takes the most."""
    age: Tensor
    """The most steps that any worker has taken in the run."""
    coverage: float = 1.0
    """Their part of a whole round. One worker's update does its share of the decay and of the momentum."""
    lengthening: Lengthening | None = None
    """It takes the momentum's place."""

    @classmethod
    def choose(cls, work: Tensor, lead_steps: Tensor, steps: Tensor, age: Tensor, given: float | None) -> "Merge":
        """For a whole round, from each worker's `work`. `given` is the user's `center_momentum`, and None is "auto".

        A mean keeps only sum w_i^2 of one worker's variance, and so bears a longer step. Over a long period m averages
        little, so it gets no more weight than Nesterov's momentum would.
        """
        shares, lead = shares_of(work, lead_steps, age)
        steps = steps.clamp(min=1)
        decay = (-steps / MOMENTUM_STEPS).exp()
        if given is not None:
            return cls(shares, lead, decay.new_full((), given), decay, steps, age)
        momentum = torch.minimum(MAX_MOMENTUM * (1 - shares.square().sum()), decay / (1 - decay))
        return cls(shares, lead, momentum * (age / MOMENTUM_WARMUP - 1).clamp(0, 1), decay, steps, age)

    def move(self, gaps: Iterable[Tensor], part: Part, beta: float) -> Tensor:
        """What the center adds, times `beta`, from each worker's s_i - c. It updates m.

        m is per step, or the one long period after a pause would be repeated by each short period that follows it.
        Statistics are averaged and never extrapolated, since a variance that overshot could fall below zero.
        """
        lengthening = self.lengthening
        average = part.average[: part.parameters]
        decay = lengthening.decay if lengthening else self.decay
        average.mul_(1 - self.coverage * (1 - decay))
        rate = (1 - decay) / self.steps
        move = torch.zeros_like(part.average)
        for index, (gap, share) in enumerate(zip(gaps, self.shares, strict=True)):
            move.add_(gap * share)
            if lengthening:
                average.addcmul_(gap[: len(average)], rate * lengthening.surplus[index])
        learnt = move[: len(average)]
        if not lengthening:
            average.add_(learnt * rate)
            learnt.add_(average * (self.momentum * self.steps * self.coverage))
        elif len(average):
            lengthening.add_(learnt, average, part.center[: len(average)], self.steps, self.coverage)
        if beta > 1:
            move[len(average) :].div_(beta)
        return move


def merge_round(work: Tensor, lead_steps: Tensor, ages: Tensor, is_training: Tensor, given: float | None) -> Merge:
    """From one number of each kind for each rank. The last rounds get no momentum: nothing would correct it."""
    merge = Merge.choose(work, lead_steps, work.max(), ages.max(), given)
    return replace(merge, momentum=(work * is_training).any() * merge.momentum)


def lengthened(merge: Merge, work: Tensor, is_training: Tensor, samples: Tensor, gauge: Gauge, drift: float) -> Merge:
    """A whole round's merge with an adaptive step. `samples` has a row of some values of each rank's gap.

    `drift` is from `fast_drift`.
    """
    shares = torch.as_tensor(merge.shares)
    gauge.observe((samples * shares[:, None]).sum(0), merge.steps, 1.0)
    team = Team(parts_of(work), (work >= 1).to(work.dtype), work)
    lengthening = Lengthening.choose(team, merge.lead, merge.age, drift, gauge)
    is_going_on = (work * is_training).any()
    return replace(merge, lengthening=replace(lengthening, gain=is_going_on * lengthening.gain))
