"""What a job gets from its machines, and what to do if that is little."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from heapq import nlargest
from typing import NamedTuple

from easgd.core.step_length import Length

MAX_NAMED_WORKERS = 64
SLOW_PERIOD = 80
"""In steps. Workers that hear from each other more seldom than this gain little, unless the run is very long."""
LOW_GAIN = 1.15
SETTLED_STEPS = 150
"""Over fewer, the gain may be low in any job."""
FIXED_COPIES = 2.5
"""About so many copies of the weights cross a link one after another, to seed the center and to end the job."""
NOTICEABLE_SECONDS = 10


def throughput_over_fastest(speeds: Sequence[float]) -> float | None:
    """It is the ideal speed-up."""
    return sum(speeds) / max(speeds) if any(speeds) else None


def figures_of(length: Length | None) -> dict[str, float | None]:
    """Under their names in the status and the curves."""
    return {"step_length": length.total if length else None, "gain": length.gain if length else None}


def link_advice(period: float) -> str | None:
    """For a job of several workers, of which the fastest has that period in steps."""
    if period <= SLOW_PERIOD:
        return None
    return (
        f"The link is too slow to help much: a period lasts {period:,.0f} steps, so the fastest machine alone will do "
        "about as well unless the run is very long. Train fewer weights, as with LoRA, or do more in a step "
        "(accumulate)."
    )


def gain_advice(gain: float) -> str | None:
    """For a job of several workers whose gain has settled."""
    if gain >= LOW_GAIN:
        return None
    return (
        f"The gain is only {gain:.1f}, so more machines may add little for now. The usual causes are the start of "
        "pre-training, a high learning rate, machines that are far slower than the fastest one, and a long period, "
        "which a faster link or fewer trainable weights would shorten. If it lasts, compare with the fastest machine "
        "alone."
    )


def costly_copying(copy_seconds: float, rows: int, speeds: Sequence[float]) -> float:
    """The seconds that a job of so many rows spends on copies, if they cost it half of what it saves or more."""
    seconds = FIXED_COPIES * copy_seconds
    if not any(speeds) or seconds < NOTICEABLE_SECONDS:
        return 0.0
    saved = rows / max(speeds) - rows / sum(speeds)
    return seconds if 2 * seconds >= saved else 0.0


def copying_advice(seconds: float) -> str:
    return (
        f"The job is short for its link: copying the weights before and after training takes about {seconds:,.0f} s, "
        "which is half of what the other machines save, or more. Train fewer weights, as with LoRA, or use the fastest "
        "machine alone."
    )


class Signs(NamedTuple):
    """What advice rests on, while several workers are sending."""

    period: float = 0.0
    """The fastest worker's, in steps."""
    gain: float | None = None
    """Only once it has settled."""
    copying: float = 0.0
    """See `costly_copying`."""

    def advice(self) -> str | None:
        if advice := link_advice(self.period):
            return advice
        if self.copying:
            return copying_advice(self.copying)
        return gain_advice(self.gain) if self.gain else None


@dataclass
class Gains:
    """Over a whole job. Each moment counts by the rows that were trained in it."""

    rows: dict[str, float] = field(default_factory=dict)
    """By worker, for those that have done the most."""
    total_rows: float = 0.0
    fastest_rows: float = 0.0
    """What the fastest machine of each moment trained."""
    lengthened_rows: float = 0.0
    """The rows, each times the length of the center's step at its time. Only the streaming rule has one."""
    gained_rows: float = 0.0
    """Likewise, times the gain."""
    shared_rows: float = 0.0
    """Those that were trained while several workers were sending."""
    shared_turns: float = 0.0
    """Those rows, each divided by the period at its time. So an outage counts as one long period, and no more."""
    settled_rows: float = 0.0
    """Those that were trained while the gain could be judged."""
    settled_gained_rows: float = 0.0
    copying: float = 0.0
    """As it was last judged."""

    def add(self, worker: str, rows: float, throughput: float | None, length: Length | None) -> None:
        self.rows[worker] = self.rows.get(worker, 0) + rows
        if len(self.rows) > 2 * MAX_NAMED_WORKERS:
            self.rows = dict(nlargest(MAX_NAMED_WORKERS, self.rows.items(), key=lambda item: item[1]))
        self.total_rows += rows
        self.fastest_rows += rows / (throughput or 1)
        if length:
            self.lengthened_rows += rows * length.total
            self.gained_rows += rows * (length.gain or 0)

    def add_signs(self, rows: float, signs: Signs) -> None:
        if signs.period:
            self.shared_rows += rows
            self.shared_turns += rows / signs.period
            self.copying = signs.copying
        if signs.gain:
            self.settled_rows += rows
            self.settled_gained_rows += rows * signs.gain

    def _mean_signs(self) -> Signs:
        period = self.shared_rows / self.shared_turns if self.shared_turns else 0.0
        gain = self.settled_gained_rows / self.settled_rows if self.settled_rows else None
        return Signs(period, gain, self.copying)

    def figures(self) -> dict[str, object]:
        """The summary's."""
        if not self.total_rows:
            return {}
        return {
            "work": {worker: round(rows / self.total_rows, 4) for worker, rows in sorted(self.rows.items())},
            "throughput_over_fastest": round(self.total_rows / self.fastest_rows, 2),
            "step_length": round(max(1, self.lengthened_rows / self.total_rows), 2) if self.lengthened_rows else None,
            "gain": round(max(1, self.gained_rows / self.total_rows), 2) if self.gained_rows else None,
            "advice": self._mean_signs().advice(),
        }


def describe(throughput: float, step_length: float | None, gain: float | None) -> str:
    text = f"The throughput is {throughput:.2f} times the fastest worker's, which is the ideal speed-up."
    if gain:
        text += f" The gain is {gain:.1f}, so steps are that many times as long as at your learning rate."
    return text + (f" In all, the center's step is {step_length:.1f} times a plain average's." if step_length else "")
