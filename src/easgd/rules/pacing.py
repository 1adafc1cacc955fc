"""When each fragment is sent, and in which encoding.

Under the paper's rule and the delayed one, a `Schedule` spreads the fragments over a `Period`. Under the streaming rule
`FlowControl` and `Throttle` send them as fast as the link and the processor allow, and `awaits_others` aligns the
workers of a center.
"""

import logging
import math
import statistics
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import takewhile
from numbers import Integral
from typing import Literal, NamedTuple

from easgd.core.fragments import MAX_AUTO_FRAGMENTS
from easgd.core.wire import Wire
from easgd.rules.arrivals import Worker
from easgd.util.errors import UsageError

logger = logging.getLogger("easgd")

Tau = int | Literal["auto"]
FIRST_AUTO_TAU = 4
MAX_AUTO_TAU = 1024
SAMPLES = 5
HEADROOM = 1.1
TOLERATED_WAITING = 0.1
# A run that is over sooner than this loses too little to be worth a warning.
QUIET_SECONDS = 5.0

WIRES: tuple[Wire, ...] = ("int2", "int4", "int8", "float32")
MAX_AWAY = 2 / 3
"""The most of a period for which a fragment is on its way. In the rest, the worker corrects its last pull."""
SHORT_QUEUE = 0.25
LONG_QUEUE = 0.75
QUICK_DELAY = 1.5
"""In steps. If fragments take longer and fill the window, a finer encoding would lengthen the period."""
MAX_HELD = 1.25
"""A worker with more fragments than this waiting for the others is ahead of them, and should send later."""

MIN_SAMPLES = 3
MIN_BACKOFF = 8
MAX_BACKOFF = 64
OVERHEAD = 0.03
"""The share of the training thread's time that the exchanges' arithmetic may take."""
MAX_RESTING_PERIOD = 32
"""In steps. Beyond this, a longer period would cost more than the arithmetic that it saves."""
MIN_STREAMING_VALUES = 2**13
"""Below this, a fragment's messages and calls cost more than its earlier return saves."""
HEADER_VALUES = 700
"""The headers of a fragment's messages to a center cost about as much as a few times this many values."""
MAX_HOLD_SECONDS = 4.0
"""For how long a center may hold a fetch back. It is well below the silence after which a worker dials again."""
SLOWER_PERIOD = 1.5
SLOWER_STEPS = 3.0
"""A worker whose period, or whose time for a row, is so many times the fastest one's is not waited for."""


@dataclass
class Pace:
    """Plain data, since it is part of the optimizer's saved state. Every rank of an all-reduce holds the same."""

    tau: int = FIRST_AUTO_TAU
    next_exchange: int = 0
    """The step at which the next period begins."""
    transfer_steps: list[float] = field(default_factory=list)
    """How many steps each of the last few transfers lasted."""


class Period:
    """A fixed tau, or as many steps as hide the transfer."""

    _has_warned = False

    def __init__(self, tau: Tau, delay: int | None = None) -> None:
        if tau != "auto" and (isinstance(tau, bool) or not isinstance(tau, Integral) or tau < 1):
            raise UsageError(f"tau={tau!r} must be at least 1, in whole steps between exchanges, or 'auto'")
        self.fixed = None if tau == "auto" else int(tau)
        self._delay = delay

    def tau(self, pace: Pace) -> int:
        return self.fixed or pace.tau

    def note_exchange(
        self, pace: Pace, step: int, transfer_steps: float | None, fragments: int = 1, seconds: float = 0.0
    ) -> None:
        """A period begins, `seconds` into the run. All its fragments together lately took `transfer_steps`."""
        if transfer_steps is not None:
            pace.transfer_steps = [*pace.transfer_steps[1 - SAMPLES :], transfer_steps]
            typical = statistics.median(pace.transfer_steps)
            enough = max(1, math.ceil(HEADROOM * typical))
            if self.fixed:
                if len(pace.transfer_steps) == SAMPLES and seconds >= QUIET_SECONDS:
                    self._warn_if_waiting(self.fixed, typical, enough, fragments)
            # Within these bounds it stays, or noise would change it at every exchange.
            elif not typical <= pace.tau <= 1.25 * enough and pace.tau != (tau := min(enough, MAX_AUTO_TAU)):
                pace.tau = tau
                logger.info("tau is %d from step %d: a transfer lasts %.1f steps", tau, step, typical)
        pace.tau = self.tau(pace)
        pace.next_exchange = step + pace.tau

    def _warn_if_waiting(self, tau: int, typical: float, enough: int, fragments: int) -> None:
        waiting = typical - (tau if self._delay is None else min(tau, self._delay * fragments))
        if waiting > TOLERATED_WAITING * (tau + waiting) and not self._has_warned:
            self._has_warned = True
            setting = f"tau={tau}" if self._delay is None else f"tau={tau} and delay={self._delay}"
            better = f"tau={enough} or tau=auto"
            if self._delay is not None:
                better = f"a tau of at least {enough} and a delay of at least {math.ceil(enough / fragments)}"
            message = "With %s, %.0f%% of the time goes to waiting for the link; %s would hide it"
            logger.warning(message, setting, 100 * waiting / (tau + waiting), better)


class Schedule:
    """Spreads the fragments evenly over the period: of n, number k goes k * tau / n steps into it.

    They always go in turn, 0 to n - 1 and round again. The ranks of an all-reduce rely on that to match their messages.
    """

    def __init__(self, period: Period, pace: Pace, fragments: int, first_step: int) -> None:
        self._period = period
        self._pace = pace
        self._count = fragments
        into_period = first_step % period.fixed if period.fixed else first_step - (pace.next_exchange - pace.tau)
        self.next = next((index for index in range(fragments) if self._offset(index) >= into_period), 0)
        """The fragment whose turn it is."""

    @property
    def tau(self) -> int:
        return self._period.tau(self._pace)

    def in_turn(self) -> list[int]:
        return [(self.next + ahead) % self._count for ahead in range(self._count)]

    def steps_left(self, index: int, step: int) -> int:
        """How many steps, from `step` on, come before the one at which that fragment is due."""
        if self._period.fixed:
            return (self._offset(index) - step) % self.tau
        if 0 < self.next <= index:  # it has yet to go in this period
            return max(0, self._pace.next_exchange - self.tau + self._offset(index) - step)
        return max(0, self._pace.next_exchange - step) + self._offset(index)

    def due(self, step: int) -> list[int]:
        return list(takewhile(lambda index: self.steps_left(index, step) == 0, self.in_turn()))

    def advance(self, step: int, transfer_steps: Callable[[], float | None], seconds: float = 0.0) -> None:
        """The fragment whose turn it was has been sent, or skipped."""
        if self.next == 0:
            self._period.note_exchange(self._pace, step, transfer_steps(), self._count, seconds)
        self.next = (self.next + 1) % self._count

    def _offset(self, index: int) -> int:
        return index * self.tau // self._count


def streaming_fragment_count(size: int, has_server: bool) -> int:
    """With more fragments each comes back sooner, but each adds its headers to the period. The sum of the two is least
    at a count that grows with the square root of the size. An all-reduce takes one at a time, and pays the link's
    latency for each."""
    if has_server:
        return max(1, min(MAX_AUTO_FRAGMENTS, math.isqrt(size // HEADER_VALUES)))
    return max(1, min(MAX_AUTO_FRAGMENTS, size // MIN_STREAMING_VALUES) // 2)


class Transit(NamedTuple):
    """The seconds for which a fragment was on the link, and for which the center held it back for other workers."""

    on_link: float
    held: float = 0.0


class FlowControl:
    """The streaming rule's choice of how many fragments to keep on their way, and in which encoding.

    A fragment is sent when another has come back, so the period is whatever time the link needs for all of them. Too
    small a window leaves the link idle, and too large a one fills a queue and delays every pull. As in TCP Vegas, the
    delay tells which it is: of `window` fragments that take `delay` where an idle link takes `base`,
    window (1 - base / delay) are waiting in a queue.

    That delay is the quickest of the last few, in seconds on the link. A standing queue delays every fragment, while a
    stalled processor delays only some, and a run of short steps none. So neither of those shrinks the window.

    | The queue is | And                                      | So                 |
    |--------------|------------------------------------------|--------------------|
    | Long         | The encoding is not the smallest         | A smaller encoding |
    | Long         | It is, and over two are on their way     | One fragment fewer |
    | Short        | The window is what holds fragments back  | One fragment more  |
    | Short        | It is not, so the link has time to spare | A finer encoding   |
    """

    def __init__(self, fragments: int, wire: Wire | None) -> None:
        """With a `wire`, only the window is chosen."""
        self._fragments = fragments
        self._max_window = max(1, int(MAX_AWAY * fragments))
        self._wires = (wire,) if wire else WIRES
        self._level = 0
        self.window = 1
        self.delay = 0.0
        self._base = math.inf
        self._samples: list[tuple[int, float, float]] = []
        self._is_starting = True
        """Until it first backs off, the window may grow with each round trip."""
        self._changed_at = 0
        self._was_full = False
        self._rest = 0
        """After backing off, how many decisions pass before the next try."""
        self._backoff = MIN_BACKOFF
        """The rest after the next backing off."""

    @property
    def wire(self) -> Wire:
        return self._wires[self._level]

    @property
    def patience(self) -> float:
        """In seconds. Waiting for the other workers may double a fragment's delay, and no more."""
        return self._base if self.delay else 0.0

    def has_room(self, in_flight: int) -> bool:
        """Ask only when a fragment would otherwise be sent."""
        self._was_full |= in_flight >= self.window
        return in_flight < self.window

    def note_back(self, sent_at: int, now: int, transit: Transit, step_seconds: float) -> None:
        if sent_at < self._changed_at:
            return
        self._samples.append((max(1, now - sent_at), *transit))
        is_opening = self._is_starting and self._was_full and self.window < self._max_window
        if len(self._samples) >= (self.window if is_opening else max(MIN_SAMPLES, 2 * self.window)):
            steps, on_link, held = zip(*self._samples, strict=True)
            self.delay = statistics.fmean(steps)
            before = self.window, self._level
            # Whatever is back within one step is back at once.
            self._decide(max(step_seconds, min(on_link)), statistics.fmean(held), step_seconds)
            self._samples = []
            self._was_full = False
            if (self.window, self._level) != before:
                self._changed_at = now
            self._is_starting &= (self.window, self._level) >= before

    def _decide(self, on_link: float, held_seconds: float, step_seconds: float) -> None:
        # With the least possible on its way, any delay is the link's own. So a link that has slowed is measured anew.
        self._base = on_link if self.window == 1 and not self._level else min(self._base, on_link)
        seconds = max(self.delay * step_seconds, on_link + held_seconds, 1e-9)
        queue = max(2, self.window) * (on_link - max(self._base, step_seconds)) / seconds
        held = self.window * held_seconds / seconds
        if queue > LONG_QUEUE and not self._level and self.window == 2 < self._fragments - 1:
            # One goes up while the other comes down, so the delay is the link's own. Backing off would idle half of it.
            self._base = on_link
        elif queue > LONG_QUEUE:
            if self._level:
                self._level -= 1
            else:
                self.window -= 1
            self._rest = self._backoff
            self._backoff = min(MAX_BACKOFF, 2 * self._backoff)
        elif held > MAX_HELD:
            self.window -= 1
        elif self._rest:
            self._rest -= 1
        elif queue < SHORT_QUEUE and (self._is_starting or held < MAX_HELD / 2):
            self._backoff = max(MIN_BACKOFF, self._backoff - 1)
            if self._was_full and self.window < self._max_window:
                self.window += 1
            elif not self._was_full or on_link <= QUICK_DELAY * step_seconds:
                self._level = min(self._level + 1, len(self._wires) - 1)


class Throttle:
    """On a fast link it is the arithmetic that limits the period. Each step earns a little time for it."""

    def __init__(self, fragments: int, spent: float) -> None:
        self._fragments = fragments
        self._spent = spent
        self._credit = self._overdue = 0.0

    def note_step(self, step_seconds: float) -> None:
        self._credit = min(self._credit + OVERHEAD * step_seconds, 4 * OVERHEAD * step_seconds)
        self._overdue = min(self._overdue + self._fragments / MAX_RESTING_PERIOD, self._fragments)

    def allows(self, spent: float) -> bool:
        """`spent` is all the seconds that exchanges have taken so far."""
        self._credit -= spent - self._spent
        self._spent = spent
        return self._credit >= 0 or self._overdue >= 1

    def note_sent(self) -> None:
        self._credit = max(0.0, self._credit)
        self._overdue = max(0.0, self._overdue - 1)


def awaits_others(worker: Worker, others: Iterable[Worker], stop: int, size: int, now: float) -> bool:
    """Whether a center should hold back the fetch of a chunk that ends at `stop`, in a model of that `size`.

    A worker that fetches a fragment just before the others' updates of it arrive hears of those a whole period late,
    which costs quality. So the fetch waits while a comparable worker is about to send the same part. A worker sends its
    next fragment when one comes back, so those that are ahead slow down until all send together. They take steps all
    the while. `others` are all who are in the job.
    """
    sending = [other for other in others if other.history.is_sending(now)]
    # Against the fastest, since otherwise each could wait for the next slower one, and so all for the slowest.
    slowest = max((other.speed for other in sending), default=0.0) / SLOWER_STEPS

    def is_about_to_send(other: Worker) -> bool:
        history = other.history
        assert history.last_chunk
        period = max(history.period, now - history.last_chunk.time)
        is_comparable = period <= SLOWER_PERIOD * worker.history.period and other.speed >= slowest
        # Fragments go round. Of two workers, the one that is less than half a turn behind is waited for.
        behind = (stop - history.last_chunk.stop) % size
        return is_comparable and 0 < behind < size / 2 + (worker.name < other.name)

    return any(is_about_to_send(other) for other in sending if other is not worker)
