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
        workers = [
            name for name, distance in distances.items() if not math.isfinite(distance) and name not in self.muted
        ]
        self.muted = {name: left - 1 for name, left in self.muted.items() if left > 1}
        for worker in workers:
            recent = [at for at in self.resets.get(worker, []) if at > self.exchanges - FORGIVEN_AFTER_EXCHANGES]
            self.resets[worker] = [*recent, self.exchanges]
            if later_in_flight:
                self.muted[worker] = later_in_flight
            if len(recent) >= MAX_RESETS:
                raise DivergedError(
                    f"{worker} turned non-finite again after {MAX_RESETS} resets. The center is still finite. "
                    "Lower the learning rate or clip the gradients, and check that worker's data and device."
                )
            logger.warning("%s turned non-finite: its update was dropped and it restarts from the center", worker)
        return workers
