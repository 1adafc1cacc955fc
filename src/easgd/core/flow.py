"""The streaming rule's flow control: how many fragments to keep on their way, and in which encoding.

A fragment is sent when another has come back, so the period is whatever time the link needs for all of them. Too small
a window leaves the link idle, and too large a one fills a queue and delays every pull. As in TCP Vegas, the delay tells
which it is: of `window` fragments that take `delay` steps where an idle link takes `base`, window (1 - base / delay)
are waiting in a queue. Delays count in steps, because a pull can only be made between two.

| The queue is | And                                      | So                 |
|--------------|------------------------------------------|--------------------|
| Long         | The encoding is not the smallest         | A smaller encoding |
| Long         | It is                                    | One fragment fewer |
| Short        | The window is what holds fragments back  | One fragment more  |
| Short        | It is not, so the link has time to spare | A finer encoding   |
"""

import math
import statistics

from easgd.core.wire import Wire

WIRES: tuple[Wire, ...] = ("int2", "int4", "int8", "float32")
SHORT_QUEUE, LONG_QUEUE = 0.25, 0.75
MAX_HELD = 1.25
"""A worker with more fragments than this waiting for the others is ahead of them, and should send later."""
PATIENCE = 1.0
MIN_SAMPLES = 3
MIN_BACKOFF, MAX_BACKOFF = 8, 64
OVERHEAD = 0.03
"""The share of the training thread's time that the exchanges' arithmetic may take."""
MAX_RESTING_PERIOD = 32
"""In steps. Beyond this, a longer period would cost more than the arithmetic that it saves."""


class FlowControl:
    def __init__(self, fragments: int, wire: Wire | None) -> None:
        """With a `wire`, only the window is chosen."""
        self._fragments, self._wires, self._level = fragments, (wire,) if wire else WIRES, 0
        self.window, self.delay = 1, 0.0
        self._base = math.inf
        self._delays: list[tuple[int, float]] = []
        self._changed_at, self._was_full = 0, False
        self._rest, self._backoff = 0, MIN_BACKOFF
        """After backing off, how many decisions pass before the next try, now and the next time."""

    @property
    def wire(self) -> Wire:
        return self._wires[self._level]

    @property
    def patience(self) -> float:
        """In steps. Waiting for the other workers may double a fragment's delay, and no more."""
        return PATIENCE * self._base if self.delay else 0.0

    def has_room(self, in_flight: int) -> bool:
        """Ask only when a fragment would otherwise be sent."""
        self._was_full |= in_flight >= self.window
        return in_flight < self.window

    def note_back(self, sent_at: int, now: int, held: float = 0.0) -> None:
        """For `held` of those steps it waited at the center for other workers, and not for the link."""
        if sent_at >= self._changed_at:
            self._delays.append((max(1, now - sent_at), held))
        if len(self._delays) >= max(MIN_SAMPLES, 2 * self.window):
            self.delay, held = map(statistics.fmean, zip(*self._delays, strict=True))
            before = self.window, self._level
            self._decide(max(1.0, self.delay - held))
            self._delays, self._was_full = [], False
            if (self.window, self._level) != before:
                self._changed_at = now

    def _decide(self, on_link: float) -> None:
        # With the least possible on its way, any delay is the link's own. So a link that has slowed is measured anew.
        self._base = on_link if self.window == 1 and not self._level else min(self._base, on_link)
        queue = max(2, self.window) * (on_link - self._base) / self.delay
        held = self.window * (1 - on_link / self.delay)
        if queue > LONG_QUEUE:
            if self._level:
                self._level -= 1
            else:
                self.window -= 1
            self._rest, self._backoff = self._backoff, min(MAX_BACKOFF, 2 * self._backoff)
        elif held > MAX_HELD:
            self.window -= 1
        elif self._rest:
            self._rest -= 1
        elif queue < SHORT_QUEUE and held < MAX_HELD / 2:
            self._backoff = max(MIN_BACKOFF, self._backoff - 1)
            if self._was_full and self.window < self._fragments:
                self.window += 1
            else:
                self._level = min(self._level + 1, len(self._wires) - 1)


class Throttle:
    """On a fast link it is the arithmetic that limits the period. Each step earns a little time for it."""

    def __init__(self, fragments: int, spent: float) -> None:
        self._fragments, self._spent = fragments, spent
        self._credit = self._overdue = 0.0

    def note_step(self, step_seconds: float) -> None:
        self._credit = min(self._credit + OVERHEAD * step_seconds, 4 * OVERHEAD * step_seconds)
        self._overdue = min(self._overdue + self._fragments / MAX_RESTING_PERIOD, self._fragments)

    def allows(self, spent: float) -> bool:
        """`spent` is all the seconds that exchanges have taken so far."""
        self._credit, self._spent = self._credit - (spent - self._spent), spent
        return self._credit >= 0 or self._overdue >= 1

    def note_sent(self) -> None:
        self._credit, self._overdue = max(0.0, self._credit), max(0.0, self._overdue - 1)
