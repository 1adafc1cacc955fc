"""How ranks in lockstep agree to stop or to save, without waiting for an exchange or for each other."""

import time
from dataclasses import dataclass

import torch
import torch.distributed as dist

from easgd.exchange.collective.group import RankGroup

POLL_SECONDS = 1.0


@dataclass(frozen=True)
class Vote:
    stop: bool = False
    save: bool = False


class Poll:
    """About once a second, ranks read the last vote and start the next behind the steps that follow.

    The steps between polls come out of the vote too, so every rank learns each result at the same step. It
    also keeps ranks within seconds of each other, so that a slow one need not catch up before it can stop.
    """

    def __init__(self, ranks: RankGroup) -> None:
        self._ranks = ranks
        self._ballot = torch.zeros(3)  # stop, save, seconds a step
        self._work: dist.Work | None = None
        self._interval = self._steps_left = 1
        self._began = time.perf_counter()
        self.wait_seconds = 0.0

    def after_step(self, own: Vote) -> Vote:
        if self._ranks.size == 1:
            return own
        self._steps_left -= 1
        if self._steps_left:
            return Vote()
        step_seconds = (time.perf_counter() - self._began) / self._interval
        stop, save, slowest = self._result()
        if stop:
            return Vote(stop=True)
        self._interval = self._steps_left = max(1, min(2 * self._interval, int(POLL_SECONDS / max(slowest, 1e-6))))
        # A wish to save that is being granted now must not be voted on again.
        self._ballot.copy_(torch.tensor([own.stop, own.save and not save, step_seconds]))
        self._work = self._ranks.all_reduce_(self._ballot, "voting", dist.ReduceOp.MAX, async_op=True)
        self._began = time.perf_counter()
        return Vote(save=bool(save))

    def close(self) -> None:
        self._result()

    def _result(self) -> list[float]:
        if self._work is not None:
            work, self._work, began = self._work, None, time.perf_counter()
            with self._ranks.failures("training"):
                work.wait()
            self.wait_seconds += time.perf_counter() - began
        return self._ballot.tolist()
