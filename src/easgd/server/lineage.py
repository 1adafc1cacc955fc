"""Where a center's weights come from, which decides whether they or a returning worker's are the newer."""

import uuid
from dataclasses import dataclass, field

from easgd.protocol.messages import ResumeInfo


def _new_id() -> str:
    return uuid.uuid4().hex


@dataclass
class Lineage:
    started: float
    absence: float
    """The seconds after which a worker's weights are too old."""
    incarnation: str = field(default_factory=_new_id)
    """This process's id."""
    job: str = field(default_factory=_new_id)
    """It outlasts the process, in snapshots and in the workers."""
    first_version: int = 0
    downtime: float = 0.0
    """The seconds before `started` in which the job had no center."""
    is_from_snapshot: bool = False
    origin: tuple[str, float] | None = None
    """Who seeded the center, and when by the wall clock."""

    def continue_from(self, past: ResumeInfo, now: float) -> None:
        """A worker seeds this center with the job that it remembers."""
        self.job = past.job
        self.first_version = past.version
        self.downtime = max(0.0, past.seconds_away - (now - self.started))

    def is_outranked_by(self, past: ResumeInfo, version: int, now: float) -> bool:
        """A newcomer or a long-absent worker may reach an empty center just before those that hold the progress."""
        uptime = now - self.started
        if self.is_from_snapshot or uptime >= self.absence or past.incarnation == self.incarnation:
            return False
        is_far_fresher = past.seconds_away - uptime + self.absence <= self.downtime
        return past.version > version and (past.job != self.job or is_far_fresher)

    def is_ahead_of(self, past: ResumeInfo, version: int) -> bool:
        """Time in which there was no center does not count: then it is the workers that hold the progress."""
        if past.job != self.job:
            return True
        if past.incarnation == self.incarnation:
            return past.seconds_away >= self.absence and version > past.version
        has_moved = version > min(past.version, self.first_version)
        return past.seconds_away - self.downtime >= self.absence and has_moved
