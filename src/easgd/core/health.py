"""When a worker whose update was dropped is reset, and when the run gives up on it."""

import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from easgd.util.errors import DivergedError

logger = logging.getLogger("easgd")

MAX_RESETS = 3
# Without forgiveness, a long enough run would die of rare and unrelated faults.
FORGIVEN_AFTER_EXCHANGES = 100


def is_dropped(distance: float) -> bool:
    """A dropped gap's distance is not finite, or for an outlier, negative."""
    return not 0 <= distance < math.inf


@dataclass
class Health:
    """Plain data, since it is part of the optimizer's saved state."""

    resets: dict[str, list[int]] = field(default_factory=dict)
    """For each worker, the exchanges at which it was lately reset."""
    exchanges: int = 0
    muted: dict[str, int] = field(default_factory=dict)
    """For each worker just reset, how many more of its updates it may have sent before it knew."""
    unread: dict[int, dict[str, float]] = field(default_factory=dict)
    """By a fragment's offset: each worker's distance in a transfer that has ended, until that fragment's turn."""

    def workers_to_reset(self, distances: Mapping[str, float], later_in_flight: int = 0) -> list[str]:
        """Judges one fragment's exchange, and raises if a worker has failed once too often."""
        workers = [name for name, distance in distances.items() if is_dropped(distance) and name not in self.muted]
        self.muted = {name: left - 1 for name, left in self.muted.items() if left > 1}
        for worker in workers:
            recent = [at for at in self.resets.get(worker, []) if at > self.exchanges - FORGIVEN_AFTER_EXCHANGES]
            self.resets[worker] = [*recent, self.exchanges]
            if later_in_flight:
                self.muted[worker] = later_in_flight
            fault = (
                f"made an update of norm {-distances[worker]:.3g}, far beyond the recent ones,"
                if distances[worker] < 0
                else "turned non-finite"
            )
            if len(recent) >= MAX_RESETS:
                raise DivergedError(
                    f"{worker} {fault} again after {MAX_RESETS} resets. Those updates were dropped, but smaller "
                    "ones before them may have harmed the center. "
                    "Lower the learning rate or clip the gradients, and check that worker's data and device."
                )
            logger.warning("%s %s: its update was dropped and it restarts from the center", worker, fault.rstrip(","))
        return workers
