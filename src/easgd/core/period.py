"""When each fragment is due. A period is a fixed tau, or as many steps as hide the transfer."""

import logging
import math
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import takewhile
from numbers import Integral
from typing import Literal

from easgd.util.errors import UsageError

logger = logging.getLogger("easgd")

Tau = int | Literal["auto"]
FIRST_AUTO_TAU, MAX_AUTO_TAU = 4, 1024
SAMPLES = 5
HEADROOM = 1.1
TOLERATED_WAITING = 0.1
# A run that is over sooner than this loses too little to be worth a warning.
QUIET_SECONDS = 5.0


@dataclass
class Pace:
    """Plain data, since it is part of the optimizer's saved state. Every rank of an all-reduce holds the same."""

    tau: int = FIRST_AUTO_TAU
    next_exchange: int = 0
    """The step at which the next period begins."""
    transfer_steps: list[float] = field(default_factory=list)
    """How many steps each of the last few transfers lasted."""


class Period:
    def __init__(self, tau: Tau, delay: int | None = None) -> None:
        if tau != "auto" and (isinstance(tau, bool) or not isinstance(tau, Integral) or tau < 1):
            raise UsageError(f"tau={tau!r} must be at least 1, in whole steps between exchanges, or 'auto'")
        self.fixed = None if tau == "auto" else int(tau)
        self._delay = delay
        self._warn_after = time.monotonic() + QUIET_SECONDS

    def tau(self, pace: Pace) -> int:
        return self.fixed or pace.tau

    def note_exchange(self, pace: Pace, step: int, transfer_steps: float | None, fragments: int = 1) -> None:
        """A period begins. `transfer_steps` is how long all its fragments together lately took to travel."""
        if transfer_steps is not None:
            pace.transfer_steps = [*pace.transfer_steps[1 - SAMPLES :], transfer_steps]
            typical = statistics.median(pace.transfer_steps)
            enough = max(1, math.ceil(HEADROOM * typical))
            if self.fixed:
                self._warn_if_waiting(self.fixed, typical, enough, len(pace.transfer_steps), fragments)
            # Within these bounds it stays, or noise would change it at every exchange.
            elif not typical <= pace.tau <= 1.25 * enough and pace.tau != (tau := min(enough, MAX_AUTO_TAU)):
                pace.tau = tau
                logger.info("tau is %d from step %d: a transfer lasts %.1f steps", tau, step, typical)
        pace.tau = self.tau(pace)
        pace.next_exchange = step + pace.tau

    def _warn_if_waiting(self, tau: int, typical: float, enough: int, samples: int, fragments: int) -> None:
        waiting = typical - (tau if self._delay is None else min(tau, self._delay * fragments))
        if samples == SAMPLES and waiting > TOLERATED_WAITING * (tau + waiting) and time.monotonic() > self._warn_after:
            self._warn_after = math.inf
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
        self._period, self._pace, self._count = period, pace, fragments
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

    def advance(self, step: int, transfer_steps: Callable[[], float | None]) -> None:
        """The fragment whose turn it was has been sent, or skipped."""
        if self.next == 0:
            self._period.note_exchange(self._pace, step, transfer_steps(), self._count)
        self.next = (self.next + 1) % self._count

    def _offset(self, index: int) -> int:
        return index * self.tau // self._count
