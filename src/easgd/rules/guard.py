"""Which updates are refused, when their worker is reset, and when the run gives up on it.

A fragment's gap is dropped only if it is not finite, or is ruinous beside the weights. In norms, that is

    gap > max(ratio * peak, 2 * last gap) + 2 * center

`peak` is the largest that the center has been, and at least as large as weights that are all 1, since weights near zero
say nothing of how far a healthy step may go. The second term lets a gap close over several periods. The third lets a
worker follow a center that others have moved far.
"""

import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

import torch
from torch import Tensor

from easgd.util.errors import DivergedError

logger = logging.getLogger("easgd")

DEFAULT_RATIO = 30.0
PEAK_GROWTH = 1.25
"""In a period, at most. A worker that diverges gradually takes the center along, and must not raise its own limit."""
FIRST_PERIODS = 4
FIRST_REACH = 1000.0
"""In a job's first periods its weights have not found their size, so each may move this far."""
SAMPLE_VALUES = 4096
RUINOUS_MULTIPLE = 100.0
EXPLOSION = 1e4
MAX_RESETS = 3
# Without forgiveness, a long enough run would die of rare and unrelated faults.
FORGIVEN_AFTER_EXCHANGES = 100


class Yardstick(NamedTuple):
    """What an exchange knows of the center, for judging one fragment's gap."""

    center: float = 0.0
    """The root mean square of its parameters in that fragment."""
    periods: int = 0
    """How many the job has had."""

    @property
    def has_settled(self) -> bool:
        return self.periods >= FIRST_PERIODS


def root_mean_square(values: Tensor) -> Tensor:
    """Estimated from a sample, so that it costs no pass over the weights. Zero if there are none."""
    sample = values[:: 1 + len(values) // SAMPLE_VALUES]
    norm: Tensor = torch.linalg.vector_norm(sample)
    return norm / math.sqrt(max(1, len(sample)))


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

    peak: float = 0.0
    """As a norm of the whole model."""
    latest: dict[int, float] = field(default_factory=dict)
    """Each fragment's last gap that was let through, by its offset."""
    slack: float = 1.0
    """It multiplies the limit after every worker has jumped, since the cause is then likely to be in the task."""
    scale: float = 0.0
    """The norm of the first weights, or of as many ones if that is more. Infinite once ruin has been reported."""

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any]) -> "OutlierGuard":
        """Earlier releases also saved a history of gaps."""
        return cls(**{entry.name: saved[entry.name] for entry in fields(cls) if entry.name in saved})

    def begin(self, squares: float, size: int) -> None:
        """With the sum of squares of the center that this worker starts from, and its count of values."""
        norm = math.sqrt(max(squares, size))
        self.scale = self.scale or norm
        self.peak = max(self.peak, norm)

    def limit(self, ratio: float, yardstick: Yardstick, fragment: slice, size: int) -> float:
        """The largest norm that the gap of that fragment may have, in a model of `size` values."""
        share = (fragment.stop - fragment.start) / size
        center = yardstick.center * math.sqrt(size)
        reach = 0.0 if yardstick.has_settled else FIRST_REACH * math.sqrt(size)
        ceiling = max(self.peak * PEAK_GROWTH**share, reach)
        self.peak = max(self.peak, min(center, ceiling))
        ruinous = self.slack * max(ratio * self.peak, reach) * math.sqrt(share)
        return max(ruinous, 2 * self.latest.get(fragment.start, 0.0)) + 2 * center * math.sqrt(share)

    def note_accepted(self, worker: str, offset: int, distance: float, ends_period: bool) -> None:
        self.latest[offset] = distance
        gap = math.hypot(*self.latest.values())
        if ends_period and distance:  # a worker that has just been reset sends zeros, which prove nothing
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
            fault = "turned non-finite"
            if (norm := -distances[worker]) > 0:
                fault = f"made an update of norm {norm:.3g}, ruinous beside the weights and far beyond the recent ones,"
            if len(recent) >= MAX_RESETS:
                raise DivergedError(
                    f"{worker} {fault} again after {MAX_RESETS} resets. Those updates were dropped, but smaller "
                    "ones before them may have harmed the center. "
                    "Lower the learning rate or clip the gradients, and check that worker's data and device."
                )
            logger.warning("%s %s: its update was dropped and it restarts from the center", worker, fault.rstrip(","))
        return workers
