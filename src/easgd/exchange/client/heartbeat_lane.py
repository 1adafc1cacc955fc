"""The half of a client that reports to the center, and says goodbye. No transfer can hold a report up."""

import math
import statistics
from collections import deque
from collections.abc import Callable
from itertools import count
from typing import Literal

from easgd.exchange.client.leases import LeaseQueue
from easgd.exchange.client.session import News, Session, Vitals
from easgd.exchange.client.transfer_lane import TransferLane
from easgd.exchange.client.transfers import Call
from easgd.protocol import messages as m
from easgd.protocol.channel import Channel, Response

REPORT_SECONDS = 1.0
MIN_PATIENCE_SECONDS = 2.0


class HeartbeatLane:
    """Any thread may call `report_soon` and `close`."""

    def __init__(
        self,
        channel: Channel,
        session: Session,
        news: News,
        leases: LeaseQueue,
        vitals: Vitals,
        transfers: TransferLane,
    ) -> None:
        self.channel = channel
        self.wake: Callable[[], None] = lambda: None
        self.patience = MIN_PATIENCE_SECONDS
        """Seconds of silence that are unusual on this link."""
        self._session = session
        self._news = news
        self._leases = leases
        self._vitals = vitals
        self._transfers = transfers
        self._phase: Literal["reporting", "closing", "last report", "leaving", "over"] = "reporting"
        self._leave_at = math.inf
        self._report_at = -math.inf
        self._is_wanted = False
        self._numbers = count()
        self._report: m.Report | None = None
        """The last one that was sent."""
        self._link_waits = 0
        self._answered_steps = 0
        """These two are the vitals as the center knows them."""
        self._refused_session = 0
        self._round_trips: deque[float] = deque(maxlen=16)

    @property
    def is_over(self) -> bool:
        return self._phase == "over"

    @property
    def is_busy(self) -> bool:
        return not self.is_over

    def report_soon(self) -> None:
        if not self._is_wanted:
            self._is_wanted = True
            self.wake()

    def close(self, at: float) -> None:
        """Send a last report and leave, once the transfers are over or at that time."""
        self._leave_at = min(self._leave_at, at)
        self.wake()

    def fail(self, error: Exception) -> None:
        self._phase = "over"
        self._transfers.fail(error)

    def bytes_are_moving(self, now: float) -> bool:
        return now - self._transfers.channel.moved_at < self.patience

    def is_out_of_reach(self, now: float) -> bool:
        """The center refuses connections, or has been silent for so long that it takes this worker for lost."""
        return self.channel.is_down and not self.bytes_are_moving(now)

    def advance(self, now: float) -> float:
        """Returns when to call this again, if nothing happens before."""
        is_leaving = now >= self._leave_at or (self._leave_at < math.inf and self._transfers.is_over)
        if self._phase == "reporting" and is_leaving:
            self._phase = "over" if self.is_out_of_reach(now) else "closing"
            self.channel.deadline = now + 2 * self.patience
        if self._phase == "closing" and not self.channel.is_busy:
            self._phase = "last report" if self._send_report() else "over"
        if self._phase != "reporting":
            return math.inf
        if not self.channel.is_busy and (self._is_wanted or now >= self._report_at):
            self._is_wanted = False
            self._report_at = now + REPORT_SECONDS
            self._send_report()
            self._transfers.flush()  # a step that raised may have left a transfer queued
        return self._leave_at if self.channel.is_busy else min(self._leave_at, self._report_at)

    def absorb(self, response: Response, now: float) -> None:
        reply = response.reply
        report = self._report
        assert report
        if self._phase == "leaving":
            self._phase = "over"
            return
        # The median ignores outages, and follows a link whose queues have filled.
        self._round_trips.append(now - response.asked_at)
        self.patience = max(MIN_PATIENCE_SECONDS, 4 * statistics.median_low(self._round_trips))
        self._report_at = now + REPORT_SECONDS
        session = report.sender[2]
        if isinstance(reply, m.ReportReply):
            is_active = report.steps != self._answered_steps or report.waits_for_link
            self._answered_steps = report.steps
            self._news.absorb(session, reply, is_in_step=is_active and self._session.phase == "member")
            self.channel.job_has_ended = self._transfers.channel.job_has_ended = reply.summary is not None
            self._leases.absorb(report, reply)
        else:
            # Only the other lane joins. Asking again from there gets the same answer, in its place among the transfers.
            self._refused_session = session
            self._transfers.submit(lambda: iter([Call(report, expects=m.ReportReply)]), session)
        if self._phase == "last report" and isinstance(reply, m.ReportReply):
            self._phase = "leaving"
            self.channel.send(m.Leave(report.sender))
        elif self._phase == "last report":
            self._phase = "over"

    def _send_report(self) -> bool:
        """Returns whether there is a session to report on."""
        sender = self._session.sender  # before the phase, which a new session changes before its number
        if self._session.phase == "joining" or sender[2] == self._refused_session:
            return False
        vitals = self._vitals
        link_waits = vitals.link_waits
        plan = self._news.plan
        self._report = m.Report(
            sender,
            next(self._numbers),
            vitals.pulse,
            vitals.steps,
            vitals.steps_per_second,
            waits_for_link=link_waits != self._link_waits,
            ranks=vitals.ranks,
            waited=round(vitals.waited, 2),
            link_bytes_per_second=self._transfers.link_bytes_per_second,
            plan_revision=plan.revision if plan else 0,
            **(self._leases.compose() if plan else {}),
        )
        self._link_waits = link_waits
        self.channel.send(self._report)
        return True
