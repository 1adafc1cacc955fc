"""Lines that show a long transfer's progress."""

import logging
import time

logger = logging.getLogger("easgd")

QUIET_SECONDS, LINE_SECONDS = 3.0, 5.0


class Ticker:
    """It says nothing about a transfer that is over within a few seconds."""

    def __init__(self) -> None:
        self._began = time.monotonic()
        self._due = self._began + QUIET_SECONDS

    def show(self, doing: str, share: float | None = None, moved: int | None = None) -> None:
        """`share` is how much of it is done, and `moved` the bytes so far."""
        if (now := time.monotonic()) < self._due:
            return
        self._due, seconds = now + LINE_SECONDS, now - self._began
        facts = [] if share is None else [f"{share:.0%}"]
        facts += [f"{moved / 1e6:,.1f} MB at {8e-6 * moved / seconds:,.1f} Mbit/s"] if moved else []
        # A program that has not set up logging shows only warnings, and would seem to hang.
        level = logging.INFO if logger.isEnabledFor(logging.INFO) else logging.WARNING
        logger.log(level, "%s: %s", doing, ", ".join([*facts, f"{seconds:.0f} s so far"]))
