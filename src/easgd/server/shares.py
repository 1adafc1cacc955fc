"""How much one worker's update weighs under the streaming rule: its share of the work that was done meanwhile."""

from collections.abc import Iterable

import torch

from easgd.core.rule import streaming_momentum
from easgd.protocol.messages import Work
from easgd.server.members import TOGETHER_SECONDS, Member

# The work that has arrived is counted in lumps, so it only bounds a share, and loosely.
SLACK = 2.0


class Shares:
    def __init__(self) -> None:
        self.total = 0.0
        """The steps in all updates so far. A part of the model counts in proportion."""
        self._age = 0
        """The most steps that any worker has taken."""

    def weigh(
        self, member: Member, everyone: Iterable[Member], work: Work, offset: int, part: float, now: float
    ) -> float:
        """Sets the member's share and momentum for a chunk's update, and returns the decay.

        `part` is the chunk's share of the model.

        Shares go by the workers' speeds, because the others' updates for the same span of time are yet to come. Only
        those who trained in that span count, so a dead or idle worker soon holds nobody back.
        """
        since, total_then = member.pushed_at.get(offset, member.joined_at)
        self.total += work.steps * part
        member.pushed_at[offset], member.period = (now, self.total), now - since
        own = member.steps_per_second
        speeds = [1.0] + [
            other.steps_per_second / own if own and other.steps_per_second else 1.0  # unknown at first
            for other in everyone
            if other is not member and _was_training(other, since)
        ]
        share = 1 / sum(speeds)
        period = torch.tensor(work.steps * max(speeds))  # in the fastest one's steps
        self._age = max(self._age, work.age)
        momentum, decay = streaming_momentum(
            share * torch.tensor(speeds), period, torch.tensor(self._age), work.momentum
        )
        if len(speeds) > 1 or not work.steps:  # a worker that stood still while others went on has done less
            share = min(share, SLACK * work.steps / max(self.total - total_then, 1e-9))
        member.share, member.momentum = share, float(momentum)
        return float(decay)


def _was_training(member: Member, since: float) -> bool:
    step_seconds = 1 / member.steps_per_second if member.steps_per_second else 0.0
    return member.last_step > since - TOGETHER_SECONDS - 2 * step_seconds
