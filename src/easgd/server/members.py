"""Who is in the job, and who has gone quiet."""

import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import msgspec
import psutil

from easgd.protocol.messages import Report, Welcome
from easgd.rules.arrivals import REPORT_LAG_SECONDS, History
from easgd.server.throughput import Throughput

logger = logging.getLogger("easgd")

# Enough to explain a status page; a bound keeps the center's memory flat however many come and go.
REMEMBERED_DEPARTURES = 64
STRAGGLER_SECONDS = 2.0  # a lease is meant to last one


@dataclass(frozen=True)
class Limits:
    lost_after: float = 10.0
    """Seconds of silence after which a worker no longer counts, and its data is handed out again."""
    absence: float = 30.0
    """Seconds without a step, beyond twice its usual step, after which a worker restarts from a center that moved."""
    max_workers: int = 256
    max_parameters: int = max(2_000_000_000, psutil.virtual_memory().total // 16)
    """On a large machine, as many as fit four times in float32."""
    stall: float = 600.0
    """Seconds in which workers are there but the job gets nowhere, after which it ends with an error."""
    disk_patience: float = 0.0
    """Seconds for which the workers are kept waiting while the disk will not take the finished model."""
    job_id: str | None = None
    """If given, the center serves only the job of this name, and refuses a worker that resumes from any other."""


@dataclass
class Presence:
    """When a member last showed each kind of life. `Members` writes it."""

    heard: float
    pulse: float
    """When its training thread was last alive. This decides whether it keeps its work."""
    step: float
    """When it last trained or exchanged. This decides whether its weights are too old."""
    version_seen: int
    """The center's version at `step`."""
    step_seconds: float = 0.0
    """Its usual step, as known at `step`. So one long step, such as a first one that compiles, cannot excuse itself."""
    link_wait_began: float = 0.0
    link_wait_seen: float = 0.0
    """When its training last began to stand still for the link, and when that was last reported."""
    is_announced_lost: bool = False


@dataclass
class Inflow:
    """Where a member's pushes stand. `Weights` writes it."""

    next_sequence: int = 0
    """Of the first chunk that is not yet applied."""
    is_mid_update: bool = False
    arrived_at: float = 0.0
    """Of its last chunk."""


@dataclass
class Record:
    """A worker's figures, which outlast its sessions. `Center` writes it."""

    throughput: Throughput = field(default_factory=Throughput)
    exchanges: int = 0
    staleness: int = 0
    distance: float = 0.0
    resets: int = 0
    diverged_at: float = -math.inf
    """The center's version when it last did."""


@dataclass(eq=False)
class Member:
    """One session of one worker."""

    name: str
    report: Report
    """Its latest, without the job's business."""
    presence: Presence
    history: History
    """The streaming rule writes it."""
    inflow: Inflow = field(default_factory=Inflow)
    record: Record = field(default_factory=Record)
    welcome: Welcome | None = None
    offers_template: bool = False
    is_retiring: bool = False
    ended: str | None = None
    """Why the session is over."""

    @classmethod
    def joining(cls, sender: tuple[str, str, int], history: History, version: int, now: float) -> "Member":
        return cls(sender[0], Report(sender, number=-1, pulse=-1), Presence(now, now, now, version), history)

    @property
    def instance(self) -> str:
        return self.report.sender[1]

    @property
    def session(self) -> int:
        return self.report.sender[2]

    @property
    def steps_per_second(self) -> float:
        """While it trains."""
        return self.report.steps_per_second

    @property
    def rows_per_step(self) -> int:
        return self.report.rows_in_a_step

    @property
    def speed(self) -> float:
        """In rows a second, since workers may differ in their batch size."""
        return self.steps_per_second * self.rows_per_step

    @property
    def last_step(self) -> float:
        return self.presence.step

    def is_working(self, report: Report) -> bool:
        """Since its last report. One that only waits for data is alive, but not working."""
        is_evaluating = report.activity == "evaluating" and report.pulse > self.report.pulse
        return report.steps > self.report.steps or report.waits_for_link or is_evaluating

    def holds_up(self, other: "Member", leased_at: float) -> bool:
        """Whether `other`, which has run out of data, would be done sooner with what this one was leased then.

        Waiting for the link is not being slow. And `other` would have to deliver that work over a link of its own.
        """
        patience = STRAGGLER_SECONDS + other.presence.link_wait_seen - other.presence.link_wait_began
        is_overdue = self.presence.heard - max(leased_at, self.presence.link_wait_seen) > patience
        return is_overdue and self.report.activity != "waiting" and 2 * self.speed < other.speed

    def describe_state(self, now: float) -> str:
        state = f"{self.name} is {self.report.activity}"
        stuck = now - self.presence.pulse
        return f"{state}, and has been stuck in that for {stuck:.0f} s" if stuck > REPORT_LAG_SECONDS else state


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
            member.record = former.record
            member.is_retiring = former.is_retiring and former.instance == member.instance
        self.hear(member, now)
        self._members[member.name] = member
        departed = [other for other in self if not self.is_live(other, now)]
        # Those that left go first: one that is only silent may still return to complete an exchange.
        departed.sort(key=lambda other: (other.ended is None, other.presence.heard))
        for other in departed[:-REMEMBERED_DEPARTURES]:
            del self._members[other.name]

    def hear(self, member: Member, now: float, has_pulse: bool = True) -> None:
        """When several workers fall silent at once, it was the center that was away, and that is no absence."""
        silence = now - self._last_heard
        self._last_heard = now
        if silence > self._limits.lost_after:
            together = self._heard_within(silence + REPORT_LAG_SECONDS, now)
            for other in together if len(together) > 1 else []:
                other.presence.step += silence
        member.presence.heard = now
        if has_pulse:
            member.presence.pulse = now

    def note_report(self, member: Member, report: Report, now: float) -> None:
        if report.waits_for_link:
            if not member.report.waits_for_link:
                member.presence.link_wait_began = now
            member.presence.link_wait_seen = now
        member.report = msgspec.structs.replace(report, done=[], points=[], evaluation=None)

    def note_step(self, member: Member, version: int, now: float) -> str | None:
        """It trains or exchanges. Returns why it may not, if it has been away while the center moved on."""
        presence = member.presence
        if (away := now - presence.step) >= self._absence_limit(member) and version > presence.version_seen:
            return f"it took no step for {away:.0f} s (--absence, or exchange.absence) while the center moved on"
        presence.step = now
        presence.version_seen = version
        presence.step_seconds = 1 / member.steps_per_second if member.steps_per_second else 0.0
        return None

    def is_live(self, member: Member, now: float, patience: float = 1.0) -> bool:
        return (
            member.ended is None
            and now - member.presence.heard < self._limits.lost_after
            and now - member.presence.pulse < patience * self._absence_limit(member)
        )

    def is_gone(self, name: str, now: float, patience: float = 1.0) -> bool:
        return name not in self._members or not self.is_live(self._members[name], now, patience)

    def live(self, now: float) -> list[Member]:
        return [member for member in self if self.is_live(member, now)]

    def present(self, now: float) -> list[Member]:
        """Those that send heartbeats, whether or not their training moves."""
        return self._heard_within(self._limits.lost_after, now)

    def expected(self, now: float) -> list[Member]:
        """Those that are here, or have been silent only briefly."""
        return self._heard_within(self._limits.absence, now)

    def end_all(self, reason: str) -> None:
        for member in self:
            member.ended = member.ended or reason

    def announce_losses(self, now: float) -> None:
        for member in self:
            is_lost = member.ended is None and not self.is_live(member, now)
            if is_lost and not member.presence.is_announced_lost:
                seconds = now - member.presence.pulse
                logger.warning("%s is lost: it has shown no progress for %.0f s", member.name, seconds)
            member.presence.is_announced_lost = is_lost

    def describe(self, now: float) -> list[dict[str, Any]]:
        all_rows = sum(member.record.throughput.rows for member in self)
        return [self._describe(member, all_rows, now) for member in self]

    def _describe(self, member: Member, all_rows: int, now: float) -> dict[str, Any]:
        is_live = self.is_live(member, now)
        record = member.record
        throughput = record.throughput
        state: str
        if is_live:
            state = "retiring" if member.is_retiring else member.report.activity
        else:
            state = "lost" if member.ended is None else "left" if member.ended == "left" else "reset"
        return {
            "id": member.name,
            "state": state,
            "ranks": member.report.ranks,
            "steps_per_second": member.steps_per_second if is_live and member.report.activity == "training" else 0.0,
            "share": throughput.rows / max(1, all_rows),
            "period_seconds": throughput.period if is_live else None,
            "link_bytes_per_second": (is_live and member.report.link_bytes_per_second) or None,
            "waiting": throughput.waiting if is_live else None,
            "exchanges": record.exchanges,
            "staleness": record.staleness,
            "distance": record.distance,
            "resets": record.resets,
            "seconds_since_heard": round(now - member.presence.heard, 1),
        }

    def _absence_limit(self, member: Member) -> float:
        """A slow worker is not away while it takes a step, and its steps vary in length."""
        return self._limits.absence + 2 * member.presence.step_seconds

    def _heard_within(self, seconds: float, now: float) -> list[Member]:
        return [member for member in self if member.ended is None and now - member.presence.heard < seconds]
