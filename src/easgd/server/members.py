"""Who is in the job, and who has gone quiet."""

import logging
import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from easgd.protocol.messages import Report, Welcome
from easgd.protocol.mirror import Mirror
from easgd.protocol.reference import Reference
from easgd.server.pace import Pace

logger = logging.getLogger("easgd")

# Enough to explain a status page; a bound keeps the center's memory flat however many come and go.
REMEMBERED_DEPARTURES = 64
TOGETHER_SECONDS = 2.0  # two heartbeats
OVERDUE = 2.5  # times its longest silence of late
STRAGGLER_SECONDS = 2.0  # a lease is meant to last one


@dataclass(frozen=True)
class Limits:
    lost_after: float = 10.0
    """Seconds of silence after which a worker no longer counts, and its data is handed out again."""
    absence: float = 30.0
    """Seconds without a step after which a worker restarts from the center, if that has moved."""
    max_workers: int = 256
    max_parameters: int = 2_000_000_000
    stall: float = 600.0
    """Seconds in which workers are there but the job gets nowhere, after which it ends with an error."""


@dataclass(eq=False)
class Member:
    name: str
    instance: str
    session: int
    last_heard: float
    last_pulse: float
    """When its training thread last showed life. This decides whether it keeps its work."""
    last_step: float
    """When it last trained or exchanged. This decides whether its weights are too old."""
    version_seen: int
    """The center's version at `last_step`."""
    welcome: Welcome | None = None
    ended: str | None = None
    """Why the session is over."""
    next_push: int = 0
    """The sequence number of the first chunk not yet applied."""
    is_mid_update: bool = False
    pushed_last: float = 0.0
    """When its last chunk arrived."""
    offers_template: bool = False
    is_retiring: bool = False
    pace: Pace = field(default_factory=Pace)
    references: dict[object, Reference] = field(default_factory=dict)
    mirrors: dict[tuple[int, int], Mirror] = field(default_factory=dict)
    """By their chunks' ends. They are dropped when it goes, since each worker's are as large as the model."""
    referenced_values: int = 0
    joined_at: tuple[float, float] = (0.0, 0.0)
    pushed_at: dict[int, tuple[float, float]] = field(default_factory=dict)
    """The time and the job's total work, when it joined and at each chunk's last update."""
    given_away: dict[int, float] = field(default_factory=dict)
    """Since each chunk's last update: the shares that other workers have had, times the seconds that those covered."""
    last_push: tuple[float, int] | None = None
    """Its time, and where its chunk ended."""
    period: float = 0.0
    """In seconds, between its last two updates of one chunk."""
    age: int = 0
    """Its optimizer's steps at its last update."""
    turns: int = 0
    """How often its updates have gone through the whole model."""
    silences: deque[float] = field(default_factory=lambda: deque([math.inf, 0.0], maxlen=2))
    """The longest time between two of its updates, in its last turn through the model and in this one."""
    held_since: float | None = None
    lead_steps: float = 0.0
    share: float = 0.0
    momentum: float = 0.0
    waits_for_link: bool = False
    link_wait: tuple[float, float] = (0.0, 0.0)
    """When its training last began to stand still for the link, and when that was last reported."""
    report_number: int = -1
    pulse: int = -1
    steps: int = 0
    activity: str = "training"
    steps_per_second: float = 0.0
    """While it trains."""
    rows_per_step: int = 1
    ranks: int = 1
    last_leased: float = 0.0
    exchanges: int = 0
    staleness: int = 0
    distance: float = 0.0
    resets: int = 0
    diverged_at: float = -math.inf
    """The center's version when it last did."""
    announced_lost: bool = False

    @property
    def speed(self) -> float:
        """In rows a second, since workers may differ in their batch size."""
        return self.steps_per_second * self.rows_per_step

    def is_working(self, report: Report) -> bool:
        """Since its last report. One that only waits for data is alive, but not working."""
        is_evaluating = report.activity == "evaluating" and report.pulse > self.pulse
        return report.steps > self.steps or report.waits_for_link or is_evaluating

    def note_push(self, span: slice, now: float) -> None:
        if self.last_push:
            if span.stop <= self.last_push[1]:
                self.turns += 1
                self.silences.append(0.0)
            self.silences[-1] = max(self.silences[-1], now - self.last_push[0])
        self.last_push = now, span.stop

    def is_overdue(self, now: float) -> bool:
        """Its stream of updates has broken off. That shows long before its heartbeats are missed."""
        return self.last_push is not None and now - self.last_push[0] > OVERDUE * max(self.silences)

    def note_link(self, is_waiting: bool, now: float) -> None:
        if is_waiting:
            self.link_wait = self.link_wait[0] if self.waits_for_link else now, now
        self.waits_for_link = is_waiting

    def holds_up(self, other: "Member") -> bool:
        """Whether `other`, which has run out of data, would be done sooner with this one's.

        Waiting for the link is not being slow. And `other` would have to deliver that work over a link of its own.
        """
        patience = STRAGGLER_SECONDS + other.link_wait[1] - other.link_wait[0]
        is_overdue = self.last_heard - max(self.last_leased, self.link_wait[1]) > patience
        return is_overdue and self.activity != "waiting" and 2 * self.speed < other.speed

    def describe_state(self, now: float) -> str:
        stuck = now - self.last_pulse
        return f"{self.name} is {self.activity}" + f", and has been stuck in that for {stuck:.0f} s" * (
            stuck > TOGETHER_SECONDS
        )


class Members:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._members: dict[str, Member] = {}
        self._last_heard = 0.0

    def __iter__(self) -> Iterator[Member]:
        return iter(self._members.values())

    def get(self, name: str) -> Member | None:
        return self._members.get(name)

    def add(self, member: Member, now: float) -> None:
        if former := self._members.pop(member.name, None):
            member.exchanges, member.resets, member.diverged_at = former.exchanges, former.resets, former.diverged_at
            member.pace, member.is_retiring = former.pace, former.is_retiring and former.instance == member.instance
        self.hear(member, now)
        self._members[member.name] = member
        departed = [other for other in self._members.values() if not self.is_live(other, now)]
        # Those that left go first: one that is only silent may still return to complete an exchange.
        departed.sort(key=lambda other: (other.ended is None, other.last_heard))
        for other in departed[:-REMEMBERED_DEPARTURES]:
            del self._members[other.name]

    def is_live(self, member: Member, now: float, patience: float = 1.0) -> bool:
        return (
            member.ended is None
            and now - member.last_heard < self._limits.lost_after
            and now - member.last_pulse < patience * self._limits.absence
        )

    def is_gone(self, name: str, now: float, patience: float = 1.0) -> bool:
        return name not in self._members or not self.is_live(self._members[name], now, patience)

    def may_return(self, now: float) -> bool:
        """Whether any worker is here, or has been silent only briefly."""
        return any(m.ended is None and now - m.last_heard < self._limits.absence for m in self._members.values())

    def hear(self, member: Member, now: float) -> None:
        """When several workers fall silent at once, it was the center that was away, and that is no absence."""
        silence, self._last_heard = now - self._last_heard, now
        if silence > self._limits.lost_after:
            together = [
                m for m in self._members.values() if not m.ended and now - m.last_heard < silence + TOGETHER_SECONDS
            ]
            for other in together if len(together) > 1 else []:
                other.last_step += silence
        member.last_heard = now

    def live(self, now: float) -> list[Member]:
        return [member for member in self._members.values() if self.is_live(member, now)]

    def present(self, now: float) -> list[Member]:
        """Those that send heartbeats, whether or not their training moves."""
        return [m for m in self._members.values() if m.ended is None and now - m.last_heard < self._limits.lost_after]

    def end_all(self, reason: str) -> None:
        for member in self._members.values():
            member.ended = member.ended or reason

    def announce_losses(self, now: float) -> None:
        for member in self._members.values():
            lost = member.ended is None and not self.is_live(member, now)
            if lost and not member.announced_lost:
                logger.warning("%s is lost: it has shown no progress for %.0f s", member.name, now - member.last_pulse)
            member.announced_lost = lost
            if member.mirrors and (member.ended or now - member.last_heard > self._limits.absence):
                member.mirrors, member.referenced_values = {}, 0

    def describe(self, now: float) -> list[dict[str, Any]]:
        rows, all_work = [], sum(member.pace.rows for member in self)
        for member in self._members.values():
            live = self.is_live(member, now)
            absent = "lost" if member.ended is None else "left" if member.ended == "left" else "reset"
            rows.append(
                {
                    "id": member.name,
                    "state": ("retiring" if member.is_retiring else member.activity) if live else absent,
                    "ranks": member.ranks,
                    "steps_per_second": member.steps_per_second if live and member.activity == "training" else 0.0,
                    "share": member.pace.rows / max(1, all_work),
                    "period_seconds": member.pace.period if live else None,
                    "link_bytes_per_second": (live and member.pace.link_bytes_per_second) or None,
                    "waiting": member.pace.waiting if live else None,
                    "exchanges": member.exchanges,
                    "staleness": member.staleness,
                    "distance": member.distance,
                    "resets": member.resets,
                    "seconds_since_heard": round(now - member.last_heard, 1),
                }
            )
        return rows
