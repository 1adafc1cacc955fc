"""The time. Code that is given a `Clock` runs on the simulator's virtual one too."""

import time
from collections.abc import Callable


class Clock:
    def now(self) -> float:
        """In seconds. Only differences mean anything."""
        return time.monotonic()

    def wall(self) -> float:
        """Seconds since 1970. Unlike `now`, it runs on while a laptop sleeps, and across a restart."""
        return time.time()

    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)


SYSTEM_CLOCK = Clock()


class Timer:
    """Counts the seconds since it was made or restarted."""

    def __init__(self, clock: Clock = SYSTEM_CLOCK) -> None:
        self._clock = clock
        self._began = clock.now()

    @property
    def seconds(self) -> float:
        return self._clock.now() - self._began

    def restart(self) -> float:
        """Returns the seconds that it had counted."""
        began = self._began
        self._began = self._clock.now()
        return self._began - began


def wait_until(condition: Callable[[], object], seconds: float, every: float, clock: Clock = SYSTEM_CLOCK) -> bool:
    """Whether `condition` came true within `seconds`."""
    timer = Timer(clock)
    while not condition():
        if timer.seconds > seconds:
            return False
        clock.sleep(every)
    return True
