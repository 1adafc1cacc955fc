"""How much one worker's update weighs under the streaming rule: its share of the work that was done meanwhile."""

from collections.abc import Iterable

import torch

from easgd.core.streaming_rule import CenterMomentum, shares_of
from easgd.protocol.messages import Work
from easgd.server.members import TOGETHER_SECONDS, Member

# The work that has arrived is counted in lumps, so it only bounds a share, and loosely.
SLACK = 2.0
SETTLING_TURNS, SETTLING_STEPS = 3.5, 60


class Shares:
    def __init__(self) -> None:
        self.total = 0.0
        """The rows in all updates so far. A part of the model counts in proportion."""
        self._age = 0
        """The most steps that any worker has taken."""

    def weigh(
        self, member: Member, everyone: Iterable[Member], work: Work, offset: int, part: float, now: float
    ) -> CenterMomentum:
        """Sets the member's share for a chunk's update, and returns the momentum that goes with it.

        `part` is the chunk's share of the model.

        Shares go by the workers' speeds, because the others' updates for the same span of time are yet to come. Only
        those who trained in that span count, so a dead or idle worker soon holds nobody back.
        """
        is_first = offset not in member.pushed_at
        since, total_then = member.pushed_at.get(offset, member.joined_at)
        self.total += (rows := work.steps * member.rows_per_step) * part
        member.pushed_at[offset], member.period = (now, self.total), now - since
        member.lead_steps, member.age, self._age = work.lead_steps, work.age, max(self._age, work.age)
        # Workers that start together have sent nothing yet. Later, one that has sent nothing is still joining.
        senders = (other for other in everyone if (other.last_push or is_first) and not other.is_overdue(now))
        training = [member, *(other for other in senders if other is not member and _was_training(other, since))]
        training.sort(key=lambda other: other.name)  # so that the lead stays with one of them
        speeds, age = [_ratio(other.speed, member.speed) for other in training], torch.tensor(self._age)
        weights = torch.tensor([speed * _trust(other) for speed, other in zip(speeds, training, strict=True)])
        shares = shares_of(weights, torch.tensor([other.lead_steps for other in training]), age)
        quickest = max(_ratio(other.steps_per_second, member.steps_per_second) for other in training)
        period = torch.tensor(work.steps * quickest)  # in the steps of the one that takes the most
        momentum = CenterMomentum.choose(shares, period, age, work.momentum)
        member.share, member.momentum = float(shares[training.index(member)]), float(momentum.weight)
        if len(training) > 1 or not work.steps:  # a worker that stood still while others went on has done less
            expected = (self.total - total_then) / sum(speeds)
            member.share *= min(1.0, SLACK * rows / max(expected, 1e-9))
        member.share = _claim(member, everyone, offset, since, now)
        return momentum


def _claim(member: Member, everyone: Iterable[Member], offset: int, since: float, now: float) -> float:
    """The member's share, cut to what the others have left of its update's span of time. Theirs will be cut likewise.

    While a worker's updates are held up, the others take over its share. Its late update has much the same progress in
    it as theirs had, so a full share would count that twice, and the center would overshoot.
    """
    given_away = member.given_away.pop(offset, 0.0)
    share = min(member.share, max(0.0, 1 - given_away / (now - since))) if now > since else member.share
    for other in everyone:
        if other is not member:
            overlap = now - max(since, other.pushed_at.get(offset, other.joined_at)[0])
            other.given_away[offset] = other.given_away.get(offset, 0.0) + share * overlap
    return share


def _trust(member: Member) -> float:
    """A latecomer's share starts small. Its weights have aged while it joined, and its optimizer has no history."""
    settled = max((member.turns + 0.5) / SETTLING_TURNS, member.age / SETTLING_STEPS)
    return min(1.0, settled) ** 2 if member.joined_at[1] > 0 else 1.0


def _ratio(speed: float, own: float) -> float:
    """Until a worker has reported its speed, it counts as an equal."""
    return speed / own if speed and own else 1.0


def _was_training(member: Member, since: float) -> bool:
    step_seconds = 1 / member.steps_per_second if member.steps_per_second else 0.0
    return member.last_step > since - TOGETHER_SECONDS - 2 * step_seconds
