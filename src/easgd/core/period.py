"""When the next exchange is due: after a fixed tau, or after as many steps as hide the transfer."""

import logging
import math
import statistics
import time
from dataclasses import dataclass, field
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
    transfer_steps: list[float] = field(default_factory=list)
    """How many steps each of the last few transfers lasted."""


class Period:
    def __init__(self, tau: Tau, delay: int | None = None) -> None:
        if tau != "auto" and (isinstance(tau, bool) or not isinstance(tau, Integral) or tau < 1):
            raise UsageError(f"tau={tau!r} must be at least 1, in whole steps between exchanges, or 'auto'")
        self._fixed = None if tau == "auto" else int(tau)
        self._delay = delay
        self._warn_after = time.monotonic() + QUIET_SECONDS

    def tau(self, pace: Pace) -> int:
        return self._fixed or pace.tau

    def steps_left(self, pace: Pace, step: int) -> int:
        """How many steps, from `step` on, come before the one that exchanges."""
        return -step % self._fixed if self._fixed else max(0, pace.next_exchange - step)

    def note_exchange(self, pace: Pace, step: int, transfer_steps: float | None) -> None:
        if transfer_steps is not None:
            pace.transfer_steps = [*pace.transfer_steps[1 - SAMPLES :], transfer_steps]
            typical = statistics.median(pace.transfer_steps)
            enough = max(1, math.ceil(HEADROOM * typical))
            if self._fixed:
                self._warn_if_waiting(self._fixed, typical, enough, len(pace.transfer_steps))
            # Within these bounds it stays, or noise would change it at every exchange.
            elif not typical <= pace.tau <= 1.25 * enough and pace.tau != (tau := min(enough, MAX_AUTO_TAU)):
                pace.tau = tau
                logger.info("tau is %d from step %d: a transfer lasts %.1f steps", tau, step, typical)
        pace.tau = self.tau(pace)
        pace.next_exchange = step + pace.tau

    def _warn_if_waiting(self, tau: int, typical: float, enough: int, samples: int) -> None:
        waiting = typical - (tau if self._delay is None else self._delay)
        if samples == SAMPLES and waiting > TOLERATED_WAITING * (tau + waiting) and time.monotonic() > self._warn_after:
            self._warn_after = math.inf
            setting = f"tau={tau}" if self._delay is None else f"tau={tau} and delay={self._delay}"
            better = f"tau={enough} or tau=auto" if self._delay is None else f"a tau and delay of at least {enough}"
            message = "With %s, %.0f%% of the time goes to waiting for the link; %s would hide it"
            logger.warning(message, setting, 100 * waiting / (tau + waiting), better)
