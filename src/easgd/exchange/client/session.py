"""What a worker's client knows: of its own training, of its standing with the center, and of the job."""

import threading
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from typing import Literal

import msgspec

from easgd.protocol import messages as m


@dataclass
class Vitals:
    """What the heartbeats tell the center of the training. Only the training thread writes it."""

    ranks: int = 1
    steps: int = 0
    steps_per_second: float = 0.0
    pulse: int = 0
    """It rises while the training thread is alive."""
    link_waits: int = 0
    """It rises while training stands still for a transfer."""
    waited: float = 0.0
    """All the seconds in which training has stood still, for the link or for data."""

    def note_step(self, seconds: float) -> None:
        self.pulse += 1
        self.steps += 1
        self.steps_per_second = 1 / seconds if seconds else 0.0

    def note_alive(self, waits_for_link: bool = False) -> None:
        """The training thread is not stuck, although it takes no step."""
        self.pulse += 1
        self.link_waits += waits_for_link


class Session:
    """A worker's standing with the center. Only the transfer lane writes it.

    | Phase   | Begins                                          | Heartbeats |
    |---------|-------------------------------------------------|------------|
    | joining | at the start, or on a `Rejoin` for this session | none       |
    | seeding | with a `Welcome` that asks for the weights      | sent       |
    | member  | with any other `Welcome`, or after seeding      | sent       |

    Each join has a new number. Whatever was under way in an earlier one is void.
    """

    def __init__(self, worker: str) -> None:
        self.worker = worker
        self.phase: Literal["joining", "seeding", "member"] = "joining"
        self.number = 0
        self.unfit_since = 0
        """The newest session that began with the order to start from the center."""
        self.seeded_at: int | None = None
        """The center's version when this worker seeded it, if it did."""
        self._instance = uuid.uuid4().hex[:8]  # every request carries it
        self._push_numbers = count()

    @property
    def sender(self) -> tuple[str, str, int]:
        return self.worker, self._instance, self.number

    def next_push(self) -> int:
        return next(self._push_numbers)

    def begin(self, is_unfit: bool) -> None:
        # Other threads read these without a lock, so the number changes last.
        self.phase = "joining"
        if is_unfit:
            self.unfit_since = self.number + 1
        self._push_numbers = count()
        self.number += 1

    def note_welcome(self, welcome: m.Welcome) -> None:
        if welcome.start == "adopt":
            self.unfit_since = self.number
        self.seeded_at = welcome.resume_info.version if welcome.start == "seed" else None
        self.phase = "seeding" if welcome.start == "seed" else "member"


class News:
    """What the center has last said. Both lanes bring some, so it has a lock."""

    def __init__(self, wall: Callable[[], float]) -> None:
        self.plan: m.Plan | None = None
        """Until the first welcome, it is the one that this worker proposes."""
        self.window = 1
        """How many whole chunks may be in flight."""
        self.version = 0
        """The center's newest that this session has heard of."""
        self._wall = wall
        self._lock = threading.Lock()
        self._session = 0
        self._past: m.ResumeInfo | None = None
        self._active_at = 0.0
        """When `_past` held, by the wall clock, which runs on while a laptop sleeps."""

    def resume_info(self) -> m.ResumeInfo | None:
        with self._lock:
            away = max(0.0, self._wall() - self._active_at)
            return self._past and msgspec.structs.replace(self._past, seconds_away=away)

    def remember(self, past: m.ResumeInfo) -> None:
        """This worker's weights were the job's `past.seconds_away` ago."""
        with self._lock:
            self._past = past
            self._active_at = self._wall() - past.seconds_away

    def begin_session(self, session: int) -> None:
        with self._lock:
            self._session = session
            self.version = 0

    def note_version(self, version: int) -> None:
        with self._lock:
            self.version = max(self.version, version)

    def absorb(self, session: int, reply: m.ReportReply, is_in_step: bool) -> None:
        """`is_in_step` says that this worker has trained with the job since its last report."""
        with self._lock:
            if session != self._session:
                return
            self.window = reply.window
            self.plan = reply.plan or self.plan
            self.version = max(self.version, reply.resume_info.version)
            if is_in_step:
                self._past = reply.resume_info
                self._active_at = self._wall()
