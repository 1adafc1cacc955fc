"""The thread that reports to the center. It has a connection of its own, so no transfer can hold a report up."""

import statistics
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from easgd.exchange.client.session import Session
from easgd.protocol import messages as m
from easgd.protocol.connection import Connection

REPORT_SECONDS = 1.0
MIN_PATIENCE_SECONDS = 2.0


class Heartbeat:
    def __init__(
        self,
        connection: Connection,
        session: Session,
        on_rejoin: Callable[[m.Report], None],
        on_failure: Callable[[Exception], None],
    ) -> None:
        self.connection, self._session, self._on_rejoin, self._on_failure = connection, session, on_rejoin, on_failure
        self.asked_at: float | None = None
        """When the report whose reply is now awaited was sent."""
        self.patience = MIN_PATIENCE_SECONDS
        """Seconds of silence that are unusual on this link."""
        self._round_trips: deque[float] = deque(maxlen=16)
        self._wake, self._ending, self._says_goodbye = threading.Event(), False, False
        self._thread = threading.Thread(target=self._run, name="easgd-heartbeat", daemon=True)
        self._thread.start()

    def report_soon(self) -> None:
        self._wake.set()

    def close(self, goodbye: bool) -> None:
        """Send a last report and leave, if asked to and the center answers in its usual time."""
        seconds = 2 * self.patience if goodbye else 0.0
        self.connection.deadline = time.monotonic() + seconds
        self._says_goodbye, self._ending = goodbye, True
        self._wake.set()
        if threading.current_thread() is not self._thread:
            self._thread.join(seconds + 1)

    def _run(self) -> None:
        try:
            while not self._ending:
                self._wake.clear()
                self._report()
                if not self._ending:
                    self._wake.wait(REPORT_SECONDS)
            if self._says_goodbye and self._report():
                self.connection.call(m.Leave(self._session.sender))
        except Exception as error:  # the training thread raises it
            self._on_failure(error)
        with suppress(Exception):
            self.connection.close()

    def _report(self) -> bool:
        """Returns whether the center knows this session."""
        if (report := self._session.report()) is None:
            return False
        self.asked_at = began = time.monotonic()
        reply, _ = self.connection.call(report)
        self.asked_at = None
        # The median ignores outages, and follows a link whose queues have filled.
        self._round_trips.append(time.monotonic() - began)
        self.patience = max(MIN_PATIENCE_SECONDS, 4 * statistics.median_low(self._round_trips))
        if isinstance(reply, m.ReportReply):
            self._session.absorb(report, reply)
            return True
        self._session.note_ended(report.sender[2])
        self._on_rejoin(report)
        return False
