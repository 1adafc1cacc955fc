"""The streaming rule: the delayed rule with alpha near 1, a weighted mean and a longer step.

Worker i has sent its weights s_i, and has the share w_i. c is the center:

    g = sum_i w_i (s_i - c)        c += beta (g + addition)
    when the new c is back:   x_i -= alpha (s_i - c)

By default the addition is adaptive; see `step_length.py`. With a given `center_momentum`, and a period of n steps:

    m = decay m + (1 - decay) g / n        addition = center_momentum n m

`Merge` is the first line. An all-reduce has all the updates of a round at once, and gets its `Merge` from
`merge_round`. A center gets them one at a time, and `Arrivals` gives it a `Merge` for each. `alpha_for` sets the pull.
"""

import math
import statistics
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from easgd.rules.delayed import DEFAULT_ALPHA, DelayedCoupling
from easgd.rules.elastic import Coupling, Rates
from easgd.rules.step_length import Gauge, Lengthening, Team, large_update, sample_stride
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
SLACK = 2.0
"""The work that has reached a center is counted in lumps, so it bounds a share only within this factor."""
SETTLING_TURNS = 3.5
SETTLING_STEPS = 60
"""A latecomer has its full share after that many turns through the model, or that many steps."""
OVERDUE = 2.5
"""A worker's updates have broken off when it is silent for this many times its longest recent silence."""
REPORT_LAG_SECONDS = 2.0
"""A center hears of a worker's steps up to two heartbeats late."""

ADAPTIVE = {"step": "adaptive"}


@dataclass(frozen=True)
class StreamingCoupling(DelayedCoupling):
    """A `delay` of None pulls when the fragment is back."""

    momentum: float | None = None
    """The user's `center_momentum`, if that is a number. The center adds it, and not the workers."""
    is_adaptive: bool = False
    """With neither of these, the momentum follows the workers' shares."""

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
    return torch.lerp(_parts_of(work), is_leader.to(work.dtype), lead), lead


def _parts_of(work: Tensor) -> Tensor:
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
        learnt = move[: len(average)]
        if lengthening and len(average):
            center_size = torch.linalg.vector_norm(part.center[: len(average)], 1)
            kept = []
            for index, (gap, share) in enumerate(zip(gaps, self.shares, strict=True)):
                move.add_(gap * share)
                kept.append(lengthening.kept(index, gap[: len(average)], center_size))
                average.addcmul_(gap[: len(average)], rate * kept[-1] * lengthening.surplus[index])
            lengthening.add_(learnt, average, self.steps, torch.stack(kept).mean())
        else:
            for gap, share in zip(gaps, self.shares, strict=True):
                move.add_(gap * share)
            average.add_(learnt * rate)
            learnt.add_(average * (self.momentum * self.steps * self.coverage))
        if beta > 1:
            move[len(average) :].div_(beta)
        return move


def merge_round(work: Tensor, lead_steps: Tensor, ages: Tensor, is_training: Tensor, given: float | None) -> Merge:
    """From one number of each kind for each rank. The last rounds get no momentum: nothing would correct it."""
    merge = Merge.choose(work, lead_steps, work.max(), ages.max(), given)
    return replace(merge, momentum=(work * is_training).any() * merge.momentum)


def lengthened(merge: Merge, work: Tensor, is_training: Tensor, samples: Tensor, gauge: Gauge, large: float) -> Merge:
    """A whole round's merge with an adaptive step. `samples` has a row of some values of each rank's gap."""
    shares = torch.as_tensor(merge.shares)
    gauge.observe((samples * shares[:, None]).sum(0), merge.steps, 1.0)
    team = Team(_parts_of(work), (work >= 1).to(work.dtype), work)
    lengthening = Lengthening.choose(team, merge.lead, merge.age, large, gauge)
    is_going_on = (work * is_training).any()
    return replace(merge, lengthening=replace(lengthening, gain=is_going_on * lengthening.gain))


class Mark(NamedTuple):
    """A moment in a center's run."""

    time: float
    rows: float
    """In all workers' updates until then."""


class ChunkEnd(NamedTuple):
    time: float
    stop: int


@dataclass
class History:
    """What a center remembers of one worker's updates."""

    joined: Mark
    merged: dict[int, Mark] = field(default_factory=dict)
    """By a chunk's offset, its last update."""
    given_away: dict[int, float] = field(default_factory=dict)
    """Since each chunk's last update: the shares that other workers have had, times the seconds that those covered."""
    last_chunk: ChunkEnd | None = None
    period: float = 0.0
    """In seconds, between its last two updates of one chunk."""
    turns: int = 0
    """How often its updates have gone through the whole model."""
    silences: deque[float] = field(default_factory=lambda: deque([math.inf, 0.0], maxlen=2))
    """The longest time between two of its updates, in its last turn through the model and in this one."""
    age: int = 0
    lead_steps: float = 0.0
    """These two came with its last update."""
    share: float = 0.0
    absence: float = 0.0
    """Its last update's share, and the part of a full one that it lost by being late or by standing still."""

    def note_chunk(self, stop: int, now: float) -> None:
        if self.last_chunk:
            if stop <= self.last_chunk.stop:
                self.turns += 1
                self.silences.append(0.0)
            self.silences[-1] = max(self.silences[-1], now - self.last_chunk.time)
        self.last_chunk = ChunkEnd(now, stop)

    def is_sending(self, now: float) -> bool:
        """Its updates have begun, and have not broken off. That shows long before its heartbeats are missed."""
        return self.last_chunk is not None and now - self.last_chunk.time <= OVERDUE * max(self.silences)

    def trust(self) -> float:
        """A latecomer's share starts small. Its weights have aged while it joined, and its optimizer has no history."""
        settled = max((self.turns + 0.5) / SETTLING_TURNS, self.age / SETTLING_STEPS)
        return min(1.0, settled) ** 2 if self.joined.rows > 0 else 1.0


class Worker(Protocol):
    """What the rule needs to know of a center's member."""

    name: str
    history: History

    @property
    def steps_per_second(self) -> float: ...

    @property
    def rows_per_step(self) -> int: ...

    @property
    def speed(self) -> float:
        """In rows a second. It is zero until the worker has reported it."""

    @property
    def last_step(self) -> float:
        """When it last trained or exchanged."""


class Work(Protocol):
    """What comes with an update; see `Effort`."""

    @property
    def steps(self) -> float: ...

    @property
    def age(self) -> int: ...

    @property
    def lead_steps(self) -> float: ...

    @property
    def momentum(self) -> float | None: ...

    @property
    def beta(self) -> float: ...

    @property
    def parameters(self) -> int | None: ...

    @property
    def frozen(self) -> int: ...


class Arrivals:
    """A center's side of the rule, for a model of `size` values. It merges each chunk of an update as it arrives."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._average: Tensor | None = None
        """m. It soon builds up, and is not saved."""
        self._rows = 0.0
        """In all updates so far. A part of the model counts in proportion."""
        self._age = 0
        """The most steps that any worker has taken."""
        self._gauges: dict[int, Gauge] = {}
        self._momenta: dict[int, float] = {}
        """Both are by a chunk's offset."""
        self.is_adaptive = False
        """Whether the job's step is, where a worker leaves the momentum to the center."""

    @property
    def step_length(self) -> float | None:
        """Of the center's last moves, as a multiple of the workers' mean update."""
        return 1 + statistics.fmean(self._momenta.values()) if self._momenta else None

    def history_from(self, now: float) -> History:
        """For a worker that joins."""
        return History(Mark(now, self._rows))

    def move(
        self,
        worker: Worker,
        everyone: Sequence[Worker],
        work: Work,
        offset: int,
        gap: Tensor,
        center: Tensor,
        now: float,
    ) -> Tensor:
        """What the `center`, which is the chunk at `offset`, adds, times beta."""
        span = slice(offset, offset + len(gap))
        if self._average is None:
            self._average = gap.new_zeros(self._size)
        parameters = self._size if work.parameters is None else work.parameters
        part = Part(center, self._average[span], max(0, parameters - offset))
        merge, training = self.weigh(worker, everyone, work, span, now)
        if self.is_adaptive and work.momentum is None and part.parameters:
            gauge = self._observe(offset, gap[: part.parameters], merge)
            large = large_update(parameters, work.frozen)
            whole = Lengthening.choose(_team_of(training, worker, work), merge.lead, merge.age, large, gauge)
            merge = replace(merge, lengthening=whole.for_one(training.index(worker), 1 - worker.history.absence))
        move = merge.move([gap], part, work.beta)
        # The last round asks for no momentum, and says nothing of the job's.
        if part.parameters and (work.momentum != 0 or offset not in self._momenta):
            self._momenta[offset] = float(merge.lengthening.gauge.momentum if merge.lengthening else merge.momentum)
        return move

    def _observe(self, offset: int, gap: Tensor, merge: Merge) -> Gauge:
        sample = gap[:: sample_stride(len(gap))] * merge.coverage
        gauge = self._gauges.get(offset)
        if gauge is None or len(gauge.state) != Gauge.size_for(len(sample)):  # workers may differ in their fragments
            gauge = self._gauges[offset] = Gauge(gap.new_zeros(Gauge.size_for(len(sample))))
        gauge.observe(sample, merge.steps, merge.coverage)
        return gauge

    def weigh(
        self, worker: Worker, everyone: Sequence[Worker], work: Work, span: slice, now: float
    ) -> tuple[Merge, list[Worker]]:
        """Shares go by the workers' speeds, because the others' updates for the same span of time are yet to come.

        Only those who trained in that span count, so a dead or idle one soon holds nobody back. It returns them too.
        """
        history = worker.history
        is_first = span.start not in history.merged
        since = history.merged.get(span.start, history.joined)
        rows = work.steps * worker.rows_per_step
        self._rows += rows * ((span.stop - span.start) / self._size)
        self._age = max(self._age, work.age)
        history.note_chunk(span.stop, now)
        history.merged[span.start] = Mark(now, self._rows)
        history.period = now - since.time
        history.lead_steps = work.lead_steps
        history.age = work.age

        def counts(other: Worker) -> bool:
            # Workers that start together have sent nothing yet. Later, one that has sent nothing is still joining.
            is_sending = other.history.is_sending(now) if other.history.last_chunk else is_first
            return other is worker or (is_sending and _was_training(other, since.time))

        training = sorted(filter(counts, everyone), key=lambda other: other.name)  # so that one of them keeps the lead
        speeds = [_ratio(other.speed, worker.speed) for other in training]
        quickest = max(_ratio(other.steps_per_second, worker.steps_per_second) for other in training)
        whole = Merge.choose(
            torch.tensor([speed * other.history.trust() for speed, other in zip(speeds, training, strict=True)]),
            torch.tensor([other.history.lead_steps for other in training]),
            torch.tensor(work.steps * quickest),
            torch.tensor(self._age),
            work.momentum,
        )
        share = full = float(whole.shares[training.index(worker)])
        if len(training) > 1 or not work.steps:  # a worker that stood still while others went on has done less
            expected = (self._rows - since.rows) / sum(speeds)
            share *= min(1.0, SLACK * rows / max(expected, 1e-9))
        history.share = _claim(share, worker, everyone, span.start, since.time, now)
        history.absence = 1 - history.share / full if full else 0.0
        return replace(whole, shares=[history.share], coverage=history.share), training


def _team_of(training: Sequence[Worker], worker: Worker, work: Work) -> Team:
    """Judged by their speeds, for the span of time of that `worker`'s update."""
    batch = max(training, key=lambda other: other.speed).rows_per_step
    trust = torch.tensor([other.history.trust() for other in training])
    return Team(
        shares=_parts_of(trust * torch.tensor([_ratio(other.speed, worker.speed) for other in training])),
        weights=trust * torch.tensor([min(1.0, other.rows_per_step / batch) for other in training]),
        steps=torch.tensor(
            [work.steps * _ratio(other.steps_per_second, worker.steps_per_second) for other in training]
        ),
    )


def _claim(share: float, worker: Worker, everyone: Sequence[Worker], offset: int, since: float, now: float) -> float:
    """`share`, cut to what the others have left of the update's span of time. Theirs will be cut likewise.

    If a worker's update arrives late, the others have already covered part of the same progress. A full share would
    count that progress twice, and the center would overshoot.
    """
    given_away = worker.history.given_away.pop(offset, 0.0)
    if now > since:
        share = min(share, max(0.0, 1 - given_away / (now - since)))
    for history in (other.history for other in everyone if other is not worker):
        overlap = now - max(since, history.merged.get(offset, history.joined).time)
        history.given_away[offset] = history.given_away.get(offset, 0.0) + share * overlap
    return share


def _ratio(speed: float, own: float) -> float:
    """Until a worker has reported its speed, it counts as an equal."""
    return speed / own if speed and own else 1.0


def _was_training(worker: Worker, since: float) -> bool:
    step_seconds = 1 / worker.steps_per_second if worker.steps_per_second else 0.0
    return worker.last_step > since - REPORT_LAG_SECONDS - 2 * step_seconds
