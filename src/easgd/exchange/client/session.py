"""A worker's standing with the center. It sends nothing itself.

| State   | Begins                                          | Heartbeats |
|---------|-------------------------------------------------|------------|
| joining | at the start, or on a `Rejoin` for this session | none       |
| seeding | with a `Welcome` that asks for the weights      | sent       |
| member  | with any other `Welcome`, or after seeding      | sent       |

Each join has a new number. Whatever was under way in an earlier one is void.
"""

import logging
import threading
import time
import uuid
from datetime import timedelta
from itertools import count
from typing import Literal

import msgspec

from easgd.exchange.client.leases import LeaseQueue
from easgd.protocol import messages as m

logger = logging.getLogger("easgd")


class Session:
    """The training thread, the transfers' thread and the heartbeats' thread all call it."""

    def __init__(self, worker: str, center_name: str) -> None:
        self.worker, self._center_name = worker, center_name
        self.leases: LeaseQueue | None = None
        self.plan: m.Plan | None = None
        self.number = 0
        self.unfit_since = 0
        """The newest session that began with the order to start from the center."""
        self.seeded_at: int | None = None
        """The center's version when this worker seeded it, if it did."""
        self.center_version = 0
        """The newest that this session has heard of."""
        self.window = 1
        """How many whole chunks may be in flight."""
        self.steps_per_second, self.ranks = 0.0, 1
        self.waited, self.link_bytes_per_second = 0.0, 0
        self.offers_template = False
        self._state: Literal["joining", "seeding", "member"] = "joining"
        self._lock = threading.RLock()
        self._instance, self._report_numbers, self._push_numbers = uuid.uuid4().hex, count(), count()
        self._resume_info: m.ResumeInfo | None = None
        self._active_at = time.time()  # the wall clock, which runs on while a laptop sleeps
        self._pulse = self._steps = self._reported_steps = 0
        self._has_waited = self._has_been_welcomed = False

    @property
    def sender(self) -> tuple[str, str, int]:
        return self.worker, self._instance, self.number

    def take_part_in(self, plan: m.Plan) -> LeaseQueue:
        """Makes this a worker of a job with a budget. `plan` holds if this is its first."""
        self.plan, self.leases = plan, LeaseQueue()
        return self.leases

    def resume_info(self) -> m.ResumeInfo | None:
        away = max(0.0, time.time() - self._active_at)
        return self._resume_info and msgspec.structs.replace(self._resume_info, seconds_away=away)

    def remember(self, info: m.ResumeInfo) -> None:
        """Take up where an earlier process of this worker left off."""
        self._resume_info, self._active_at = info, time.time() - info.seconds_away

    def note_step(self, seconds: float) -> None:
        self._pulse, self._steps = self._pulse + 1, self._steps + 1
        self.steps_per_second = 1 / seconds if seconds else 0.0

    def note_alive(self, waits_for_link: bool = False) -> None:
        """The training thread is not stuck, although it takes no step."""
        self._pulse += 1
        self._has_waited |= waits_for_link

    def note_version(self, version: int) -> None:
        self.center_version = max(self.center_version, version)

    def next_push(self) -> int:
        return next(self._push_numbers)

    def begin(self, reason: str | None) -> None:
        """With a reason, the center ended the last session because this worker's weights are unfit."""
        if reason:
            logger.warning("%s restarts from the center: %s", self.worker, reason)
        with self._lock:
            self._state, self._push_numbers, self.center_version = "joining", count(), 0
            if reason:
                self.unfit_since = self.number + 1
            self.number += 1
            if self.leases:
                self.leases.begin_session(self.number)

    def hello(self, identity: m.Identity) -> m.Hello:
        return m.Hello(*self.sender, identity, self.plan, self.resume_info(), self.offers_template)

    def note_welcome(self, welcome: m.Welcome) -> None:
        known = self._resume_info
        if self._has_been_welcomed and known and known.incarnation != welcome.resume_info.incarnation:
            logger.warning("%s has restarted; %s has joined it again", self._center_name, self.worker)
        if welcome.warning and not self._has_been_welcomed:
            logger.warning("%s.", welcome.warning)
        if welcome.start == "adopt":
            self.unfit_since = self.number
        if not self._has_been_welcomed or welcome.start == "seed":
            self._say_whose_weights(welcome)
        self._has_been_welcomed = True
        self.plan, self._state = welcome.plan, "seeding"
        self.seeded_at = welcome.resume_info.version if welcome.start == "seed" else None
        if welcome.start != "seed":
            self.note_member(welcome)

    def _say_whose_weights(self, welcome: m.Welcome) -> None:
        past, folder_help = self._resume_info, "To start afresh, give this worker a new folder"
        if past and not self._has_been_welcomed and welcome.start == "seed":
            return logger.warning(
                "%s has no job, so %s gives it the weights and the progress of the earlier one that it has saved "
                "(%s steps). %s, and the center too.",
                *(self._center_name, self.worker, f"{past.trained.steps:,}", folder_help),
            )
        if past and not self._has_been_welcomed and past.job != welcome.resume_info.job:
            logger.warning(
                "%s has resumed what it saved in another job. It takes this job's weights and progress, but keeps its "
                "optimizer's state and its own count of steps. %s.",
                *(self.worker, folder_help),
            )
        if welcome.start == "seed":
            return logger.info("%s gives its weights to %s, which has none", self.worker, self._center_name)
        exchanges, origin = welcome.resume_info.version, welcome.origin
        takes = (
            "takes the center's weights in place of its own" if welcome.start == "adopt" else "keeps its own weights"
        )
        age = (
            f"was seeded by {origin.worker} {timedelta(seconds=round(origin.seconds_ago))} ago, and " if origin else ""
        )
        # With nobody else there, this may be a forgotten center, when its user meant to start afresh.
        is_surprising = welcome.start == "adopt" and exchanges and welcome.workers == 1 and not self._resume_info
        level, message = logging.WARNING if is_surprising else logging.INFO, "%s %s. The job %shas had %s exchange(s)."
        return logger.log(level, message, self.worker, takes, age, f"{exchanges:,}")

    def note_member(self, welcome: m.Welcome) -> None:
        self._resume_info, self._active_at, self._state = welcome.resume_info, time.time(), "member"

    def note_ended(self, number: int) -> None:
        with self._lock:
            if number == self.number:
                self._state = "joining"

    def report(self) -> m.Report | None:
        with self._lock:
            if self._state == "joining":
                return None
            fields = self.leases.compose() if self.leases else {}
            fields |= {"waited": round(self.waited, 2), "link_bytes_per_second": self.link_bytes_per_second}
            fields["plan_revision"] = self.plan.revision if self.plan else 0
            has_waited, self._has_waited = self._has_waited, False
            numbers = next(self._report_numbers), self._pulse, self._steps, self.steps_per_second
            return m.Report(self.sender, *numbers, waits_for_link=has_waited, ranks=self.ranks, **fields)

    def absorb(self, report: m.Report, reply: m.ReportReply) -> None:
        with self._lock:
            if report.sender != self.sender:
                return
            self.window, self.plan = reply.window, reply.plan or self.plan
            self.note_version(reply.resume_info.version)
            if self._state == "member" and (report.steps != self._reported_steps or report.waits_for_link):
                self._resume_info, self._active_at = reply.resume_info, time.time()
            self._reported_steps = report.steps
            if self.leases:
                self.leases.absorb(report, reply)
