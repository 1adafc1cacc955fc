"""Which updates are refused, when their worker is reset, and when the run gives up on it.

A fragment's gap is an outlier if it is `ratio` times the usual gap of the whole model. The limit gives way to whatever
makes a healthy gap grow:

| Cause                                     | Allowed for by                                                     |
|-------------------------------------------|--------------------------------------------------------------------|
| Warm-up, a raised rate, a longer period   | Scaling each earlier gap by the period's learning rates, summed    |
| A gap that takes several periods to close | Always allowing twice the last one                                 |
| New data, or a restart of the schedule    | Always allowing a few times the largest gap of the run's past      |
| A center that others moved meanwhile      | The `allowance` that the exchange adds                             |
| A jump that every worker makes            | A limit ten times higher for the next try                          |
"""

import logging
import math
import statistics
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from easgd.util.errors import DivergedError

logger = logging.getLogger("easgd")

DEFAULT_RATIO = 30.0
SAMPLES = 9
PEAK_SHARE = 0.1
RUINOUS_MULTIPLE = 100.0
ABSURD_MULTIPLE = 1000.0
EXPLOSION = 1e4
MAX_RESETS = 3
# Without forgiveness, a long enough run would die of rare and unrelated faults.
FORGIVEN_AFTER_EXCHANGES = 100


def buffer_squares(gap: Tensor, center: Tensor, has_settled: bool) -> Tensor:
    """What buffers add to a gap's squared norm: nothing, unless they are not finite or have exploded.

    A running variance follows the square of the inputs, so in a healthy run it can swing far more than any weight does.
    At first it may also be far from its starting value.
    """
    has_exploded = (gap.abs().sum() > EXPLOSION * (center.abs().sum() + len(center))) & has_settled
    return gap.dot(gap) * has_exploded


def screen_gap_(gap: Tensor, squares: list[Tensor], limit: float) -> Tensor:
    """A gap's norm, from its tiles' sums of squares.

    If that is not finite the gap is zeroed, and so moves nothing. So is one above `limit`, whose norm is negated.
    """
    distance = torch.stack(squares).sum().sqrt()
    is_finite = distance.isfinite()
    is_outlier = (distance > min(limit, torch.finfo(distance.dtype).max)) & is_finite
    is_dropped = is_outlier | ~is_finite
    # Branching on a device's value would wait for the device; on the CPU it saves a pass.
    if not gap.is_cpu or is_dropped:
        gap.masked_fill_(is_dropped, 0)
    return torch.where(is_outlier, -distance, distance)


def is_dropped(distance: float) -> bool:
    """A dropped gap's distance is not finite, or for an outlier, negative."""
    return not 0 <= distance < math.inf


@dataclass
class OutlierGuard:
    """Plain data, since it is part of the optimizer's saved state."""

    samples: list[list[float]] = field(default_factory=list)
    """For the last few periods, the whole model's gap and the work that led to it."""
    peak: float = 0.0
    """The largest gap before those."""
    latest: dict[int, float] = field(default_factory=dict)
    """Each fragment's last gap that was let through, by its offset."""
    work: float = 0.0
    last_work: float = 0.0
    slack: float = 1.0
    scale: float = 0.0
    """The norm of the first weights, or of as many ones if that is more. Infinite once ruin has been reported."""

    def note_step(self, work: float) -> None:
        self.work += work

    def begin_period(self) -> None:
        self.work, self.last_work = 0.0, self.work

    def limit(self, ratio: float, allowance: float, usual_elsewhere: float) -> float:
        """`usual_elsewhere` serves until this worker has gaps of its own to judge by. Zero means none."""
        work = self.work + self.last_work
        scaled = [gap * max(1.0, work / then) for gap, then in self.samples]
        usual = usual_elsewhere
        if scaled:
            # `work` normally spans up to two periods. After an outage it spans many, and each may be like the peak.
            stretch = max(1.0, work / (2 * statistics.median(then for _, then in self.samples)))
            usual = max(statistics.median_high(scaled), PEAK_SHARE * self.peak * stretch)
        doubt = 10.0 if len(scaled) in (1, 2) else 1.0
        # Whatever the rate, and with nothing to judge by too, no healthy update is that many times the weights.
        jump = min(ratio * usual * doubt + allowance if usual else math.inf, ABSURD_MULTIPLE * self.scale or math.inf)
        return max(jump * self.slack, 2 * math.hypot(*self.latest.values()))

    @property
    def has_history(self) -> bool:
        return len(self.samples) > 2

    def note_accepted(self, worker: str, offset: int, distance: float, ends_period: bool) -> None:
        self.latest[offset] = distance
        gap = math.hypot(*self.latest.values())
        if ends_period and gap and self.last_work:
            self.samples.append([gap, self.last_work])
            if len(self.samples) > SAMPLES:
                self.peak = max(self.peak, self.samples.pop(0)[0])
            self.slack = max(1.0, self.slack / 2)
        if gap > RUINOUS_MULTIPLE * self.scale > 0:
            logger.warning(
                "The center is probably ruined: an update of norm %.3g from %s has reached it, over %g times the "
                "weights that it began with. Go back to a checkpoint, and lower the rate or clip the gradients.",
                gap,
                worker,
                RUINOUS_MULTIPLE,
            )
            self.scale = math.inf

    def note_everyone_jumped(self) -> None:
        self.slack *= 10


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
