"""The streaming rule at a center, where updates arrive one at a time.

The others' updates for the same span of time are yet to come, so an update's share is judged from the workers' speeds.
"""

import math
import statistics
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from easgd.core.step_length import Length
from easgd.rules.shares import Team, parts_of
from easgd.rules.step_length import Gauge, leverage_of, sample_stride
from easgd.rules.streaming import Merge

SLACK = 2.0
"""The work that has reached a center is counted in lumps, so it bounds a share only within this factor."""
SETTLING_TURNS = 3.5
SETTLING_STEPS = 60
"""A latecomer has its full share after that many turns through the model, or that many steps."""
OVERDUE = 2.5
"""A worker's updates have broken off when it is silent for this many times its longest recent silence."""
REPORT_LAG_SECONDS = 2.0
"""A center hears of a worker's steps up to two heartbeats late."""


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
    period_steps: float = 0.0
    lead_steps: float = 0.0
    """These three came with its last update."""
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
    def period(self) -> float: ...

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

    @property
    def takes_gain(self) -> bool: ...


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
        self._gauges: dict[tuple[int, int], Gauge] = {}
        """By a chunk's offset and size, since workers may differ in their fragments."""
        self._lengths: dict[int, Length] = {}
        """Of each chunk's last move, by its offset."""
        self._leader = ""
        """Who had the largest share last. It comes first in a team, so that no newcomer takes the lead from it."""
        self.is_adaptive = False
        """Whether the job's step is, where a worker leaves the momentum to the center."""

    @property
    def length(self) -> Length | None:
        """The mean over the chunks. None until a streaming worker has sent one."""
        if not self._lengths:
            return None
        gains = [length.gain for length in self._lengths.values() if length.gain]
        total = statistics.fmean(length.total for length in self._lengths.values())
        return Length(total, statistics.fmean(gains) if gains else None)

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
        learnt = max(0, parameters - offset)
        history = worker.history
        is_first = offset not in history.merged
        since = self._note(worker, work, span, now)
        training = _training_beside(worker, everyone, since.time, is_first, now)
        if self.is_adaptive:
            training.sort(key=lambda other: other.name != self._leader)
        own = training.index(worker)
        speeds = [_ratio(other.speed, worker.speed) for other in training]
        team = _team_of(training, speeds, worker, work)
        steps = torch.tensor(work.steps * _slowness(worker, training))
        if self.is_adaptive:
            full = float(parts_of(team.work)[own])
            # Statistics say nothing of the steps, but a chunk of them alone still needs a leader.
            judged = slice(0, learnt or None, sample_stride(min(learnt, len(gap)) or len(gap)))
            gauge = self._gauge_for(offset, gap, judged)
            gauge.observe(gap[judged] * full, steps.clamp(min=1), full)
            drift = gauge.drift(center[judged], leverage_of(parameters, work.frozen))
            merge = Merge.adaptive(team, steps, gauge, drift.float())
            self._leader = training[int(torch.as_tensor(merge.shares).argmax())].name
            gain = float(gauge.gain)
        else:
            lead_steps = torch.tensor([other.history.lead_steps for other in training])
            merge = Merge.by_age(team.work, lead_steps, steps, torch.tensor(self._age), work.momentum)
            full = float(merge.shares[own])
            gain = None

        share = float(merge.shares[own])
        if len(training) > 1 or not work.steps:  # a worker that stood still while others went on has done less
            expected = (self._rows - since.rows) / sum(speeds)
            share *= min(1.0, SLACK * work.steps * worker.rows_per_step / max(expected, 1e-9))
        history.share = _claim(share, worker, everyone, offset, since.time, now)
        history.absence = max(0.0, 1 - history.share / full) if full else 0.0
        merge = replace(merge, shares=[history.share], coverage=history.share)

        # The last round asks for no momentum, and says nothing of the job's.
        if work.momentum == 0:
            merge = replace(merge, momentum=torch.zeros(()))
        if learnt and (work.momentum != 0 or offset not in self._lengths):
            self._lengths = {start: kept for start, kept in self._lengths.items() if not offset < start < span.stop}
            self._lengths[offset] = Length.of(float(merge.momentum), gain, work.takes_gain)
        return merge.move([gap], self._average[span], learnt, work.beta)

    def _note(self, worker: Worker, work: Work, span: slice, now: float) -> Mark:
        """Returns when the update's span of time began."""
        history = worker.history
        since = history.merged.get(span.start, history.joined)
        self._rows += work.steps * worker.rows_per_step * ((span.stop - span.start) / self._size)
        self._age = max(self._age, work.age)
        history.note_chunk(span.stop, now)
        history.merged[span.start] = Mark(now, self._rows)
        history.period = now - since.time
        history.period_steps = max(work.period, work.steps)
        history.lead_steps = work.lead_steps
        history.age = work.age
        return since

    def _gauge_for(self, offset: int, gap: Tensor, judged: slice) -> Gauge:
        if (key := (offset, len(gap))) not in self._gauges:
            self._gauges[key] = Gauge(gap.new_zeros(Gauge.size_for(len(gap[judged]))))
        return self._gauges[key]


def _training_beside(
    worker: Worker, everyone: Sequence[Worker], since: float, is_first: bool, now: float
) -> list[Worker]:
    """Only those who trained in the update's span of time count, so a dead or idle one soon holds nobody back."""

    def counts(other: Worker) -> bool:
        # Workers that start together have sent nothing yet. Later, one that has sent nothing is still joining.
        is_sending = other.history.is_sending(now) if other.history.last_chunk else is_first
        return other is worker or (is_sending and _was_training(other, since))

    return sorted(filter(counts, everyone), key=lambda other: other.name)  # so that one of them keeps the lead


def _team_of(training: Sequence[Worker], speeds: Sequence[float], worker: Worker, work: Work) -> Team:
    """Judged by their speeds, because the others' updates for the same span of time are yet to come."""
    periods = [other.history.period_steps * _slowness(other, training) for other in training]
    own_period = periods[training.index(worker)]
    return Team(
        work=torch.tensor([speed * other.history.trust() for speed, other in zip(speeds, training, strict=True)]),
        periods=torch.tensor([period or own_period for period in periods]),
        takes_gain=torch.full((len(training),), float(work.takes_gain)),
    )


def _slowness(worker: Worker, training: Sequence[Worker]) -> float:
    """How many steps the quickest of them takes during one of this worker's."""
    return max(_ratio(other.steps_per_second, worker.steps_per_second) for other in training)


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
