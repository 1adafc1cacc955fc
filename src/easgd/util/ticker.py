"""Lines that show a long transfer's progress."""

import logging

from easgd.util.clock import SYSTEM_CLOCK, Clock, Timer

logger = logging.getLogger("easgd")

QUIET_SECONDS = 3.0
LINE_SECONDS = 5.0


class Ticker:
    """It says nothing about a transfer that is over within a few seconds."""

    def __init__(self, clock: Clock = SYSTEM_CLOCK) -> None:
        self._timer = Timer(clock)
        self._due = QUIET_SECONDS

    def show(self, doing: str, share: float | None = None, moved: int | None = None) -> None:
        """`share` is how much of it is done, and `moved` the bytes so far."""
        if (seconds := self._timer.seconds) < self._due:
            return
        self._due = seconds + LINE_SECONDS
        facts = [] if share is None else [f"{share:.0%}"]
        facts += [f"{moved / 1e6:,.1f} MB at {8e-6 * moved / seconds:,.1f} Mbit/s"] if moved else []
        # A program that has not set up logging shows only warnings, and would seem to hang.
        level = logging.INFO if logger.isEnabledFor(logging.INFO) else logging.WARNING
        logger.log(level, "%s: %s", doing, ", ".join([*facts, f"{seconds:.0f} s so far"]))
