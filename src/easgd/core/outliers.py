"""The largest gap that a worker may send, judged by the recent ones.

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
from dataclasses import dataclass, field

logger = logging.getLogger("easgd")

DEFAULT_RATIO = 30.0
SAMPLES = 9
PEAK_SHARE = 0.1
RUINOUS_MULTIPLE, ABSURD_MULTIPLE = 100.0, 1000.0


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
