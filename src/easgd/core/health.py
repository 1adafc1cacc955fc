"""When a worker that turned non-finite is reset, and when the run gives up on it."""

import logging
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
    """For each worker, the exchanges at which it was lately found non-finite."""
    exchanges: int = 0
    unhandled: list[str] = field(default_factory=list)
    """Workers found non-finite by the last exchange, which the next one resets."""

    def record(self, non_finite: list[str]) -> None:
        self.exchanges += 1
        self.unhandled = non_finite

    def workers_to_reset(self) -> list[str]:
        """Hands out the last exchange's findings once, and raises if one of them is a repeat too many."""
        workers, self.unhandled = self.unhandled, []
        for worker in workers:
            recent = [at for at in self.resets.get(worker, []) if at > self.exchanges - FORGIVEN_AFTER_EXCHANGES]
            self.resets[worker] = [*recent, self.exchanges]
            if len(recent) >= MAX_RESETS:
                raise DivergedError(
                    f"{worker} turned non-finite again after {MAX_RESETS} resets. The center is still finite. "
                    "Lower the learning rate or clip the gradients, and check that worker's data and device."
                )
            logger.warning("%s turned non-finite: its update was dropped and it restarts from the center", worker)
        return workers
