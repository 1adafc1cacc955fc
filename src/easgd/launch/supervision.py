"""When to connect again, when to restart a script, and when to give a launch up. The time is passed in."""

from collections.abc import Collection
from dataclasses import dataclass
from enum import StrEnum

MAX_RESTARTS = 3
STEADY_SECONDS = 600.0
"""A script that has run for this long gets all its restarts back."""
LONGEST_PAUSE_SECONDS = 15.0
ALL_AWAY_SECONDS = 600.0
START_SECONDS = 300.0
"""After this long, a center that has not answered has failed, and a script that has not joined is reported."""
KILLED = 128
"""An exit code above this one stands for a signal, which is the machine's doing and not the script's."""


class State(StrEnum):
    CONNECTING = "connecting"
    CHECKING = "checking"
    COPYING = "copying"
    INSTALLING = "installing"
    STARTING = "starting"
    RUNNING = "running"
    RESTARTING = "restarting"
    AWAY = "away"
    FAILED = "failed"
    DONE = "done"


class Verdict(StrEnum):
    SCRIPTS_ENDED = "the script has ended on every host"
    SCRIPT_FAILS = "the script fails on every host"
    NO_HOST = "no host can take part"


@dataclass
class Course:
    """How one host has fared."""

    state: State = State.CONNECTING
    since: float = 0.0
    detail: str = ""
    started_at: float | None = None
    """When its script last started."""
    was_reached: bool = False
    restarts: int = 0
    connection_failures: int = 0
    is_failing: bool = False
    """Its script's last error looks as if it would come again."""

    def enter(self, state: State, now: float, detail: str = "") -> None:
        if state != self.state:
            self.since = now
        self.state = state
        self.detail = detail
        self.was_reached |= state not in (State.CONNECTING, State.AWAY)

    def start(self, now: float) -> None:
        self.enter(State.STARTING, now)
        self.started_at = now

    def is_overdue(self, now: float) -> bool:
        return self.state == State.STARTING and now - self.since > START_SECONDS

    def hear(self, heard_at: float) -> None:
        """The center last heard from one of this host's workers then, which may have been the one before."""
        if self.state == State.STARTING and heard_at > self.since:
            self.enter(State.RUNNING, heard_at)
            self.is_failing = False
            self.connection_failures = 0

    def lose_connection(self, now: float, cause: str) -> float:
        """Returns the pause before the next try. A host may be away any number of times, for any time."""
        self.enter(State.AWAY, now, cause)
        self.connection_failures += 1
        return min(2.0 ** min(self.connection_failures - 1, 10), LONGEST_PAUSE_SECONDS)

    def exit(self, code: int, now: float) -> float | None:
        """Returns the pause before a restart, or None if there is none."""
        if code == 0:
            self.enter(State.DONE, now)
            self.is_failing = False
            return None
        if self.started_at is not None and now - self.started_at > STEADY_SECONDS:
            self.restarts = 0
        # One error in the middle of training may be chance. One before joining, or a second, is not.
        self.is_failing = code <= KILLED and (self.state != State.RUNNING or self.restarts > 0)
        cause = f"exited with {code}" if code <= KILLED else f"was killed by signal {code - KILLED}"
        if self.restarts == MAX_RESTARTS:
            self.enter(State.FAILED, now, f"it {cause}, after {MAX_RESTARTS} restarts")
            self.is_failing = True
            return None
        self.restarts += 1
        self.enter(State.RESTARTING, now, f"it {cause}; restart {self.restarts} of {MAX_RESTARTS}")
        return float(self.restarts)


def judge(courses: Collection[Course], now: float) -> Verdict | None:
    """None while some host may yet bring the job forward."""
    present = [course for course in courses if course.state not in (State.AWAY, State.FAILED, State.DONE)]
    if any(not course.is_failing for course in present):
        return None
    # A host that has answered and is now away may come back. One that never answered holds nothing up.
    if any(
        course.state == State.AWAY
        and course.was_reached
        and not course.is_failing
        and now - course.since < ALL_AWAY_SECONDS
        for course in courses
    ):
        return None
    if any(course.state == State.DONE for course in courses):
        return None if present else Verdict.SCRIPTS_ENDED
    return Verdict.SCRIPT_FAILS if any(course.is_failing for course in courses) else Verdict.NO_HOST
