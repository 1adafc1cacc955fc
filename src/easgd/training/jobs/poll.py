"""How the ranks of an all-reduce job agree to stop, to save, and who steps when, without waiting for each other."""

import math
from dataclasses import dataclass

import torch
import torch.distributed as dist

from easgd.exchange.collective.group import RankGroup
from easgd.training.islands import Place
from easgd.util.clock import Timer

POLL_SECONDS = 1.0


@dataclass(frozen=True)
class Vote:
    stop: bool = False
    save: bool = False


class Poll:
    """About once a second, ranks read the last vote and start the next behind the steps that follow.

    The steps between polls come out of the vote too, so every rank learns each result at the same step. It
    also keeps ranks within seconds of each other, so that a slow one need not catch up before it can stop.

    If the job `is_paced`, its steps are the fastest worker's, and a slower one sits out its share of them.
    """

    def __init__(self, ranks: RankGroup, place: Place, is_paced: bool) -> None:
        self._ranks, self._worker, self._is_paced = ranks, place.worker, is_paced
        self._ballot = torch.zeros(2 + place.workers)  # stop, save, and each worker's seconds a step
        self._work: dist.Work | None = None
        self._interval = self._steps_left = 1
        self._speeds = [1.0] * place.workers
        self._slowest_over_fastest = 1.0
        self._own_steps: list[float] = []
        self._own_seconds = self.wait_seconds = 0.0

    @property
    def total_speed(self) -> float:
        """All workers' together, in multiples of this one's."""
        return sum(self._speeds) / self._speeds[self._worker]

    @property
    def throughput_over_fastest(self) -> float:
        """Unless the job is paced, the slowest worker holds all back."""
        return sum(self._speeds) * (1.0 if self._is_paced else self._slowest_over_fastest)

    def stepping(self, step: int) -> list[int]:
        """The workers that take that step of the job."""
        return [worker for worker, speed in enumerate(self._speeds) if int((step + 1) * speed) > int(step * speed)]

    def note_own_step(self, seconds: float) -> None:
        if self._ranks.size > 1:
            self._own_steps.append(seconds)

    def after_step(self, own: Vote) -> Vote:
        if self._ranks.size == 1:
            return own
        self._steps_left -= 1
        if self._steps_left:
            return Vote()
        stop, save, *seconds = self._result()
        if stop:
            return Vote(stop=True)
        step_seconds, fewest = max(seconds), 1
        if min(seconds):
            self._slowest_over_fastest = min(seconds) / max(seconds)
        if self._is_paced and min(seconds):
            step_seconds = min(seconds)
            self._speeds = [step_seconds / own_seconds for own_seconds in seconds]
            fewest = math.ceil(1 / min(self._speeds))  # or the fast ranks would wait for the slowest one's vote
        self._interval = max(fewest, min(2 * self._interval, int(POLL_SECONDS / max(step_seconds, 1e-6))))
        self._steps_left = self._interval
        if self._own_steps:
            self._own_seconds, self._own_steps = sum(self._own_steps) / len(self._own_steps), []
        # A wish to save that is being granted now must not be voted on again.
        self._ballot.zero_()[:2] = torch.tensor([own.stop, own.save and not save])
        self._ballot[2 + self._worker] = self._own_seconds
        self._work = self._ranks.all_reduce_(self._ballot, "voting", dist.ReduceOp.MAX, async_op=True)
        return Vote(save=bool(save))

    def close(self) -> None:
        self._result()

    def _result(self) -> list[float]:
        if self._work is not None:
            work = self._work
            self._work = None
            timer = Timer()
            with self._ranks.failures("training"):
                work.wait()
            self.wait_seconds += timer.seconds
        return self._ballot.tolist()
