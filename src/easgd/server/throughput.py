"""How fast a worker goes by the wall clock, from its reports. Only the reports to the user need it."""

from collections import deque

from easgd.protocol.messages import Report

WINDOW_SECONDS = 60.0


class Throughput:
    def __init__(self) -> None:
        self.rows = 0
        """Since this center started. A loop with no sampler counts a step as one row for each rank."""
        self.period: float | None = None
        """Seconds between its last two exchanges."""
        self._exchanged_at: float | None = None
        self._instance = ""
        self._steps = 0
        self._marks: deque[tuple[float, int, float]] = deque()
        """The time, its rows and the seconds that it had waited, over the last window."""

    def note_report(self, report: Report, now: float) -> int:
        """Returns the rows that are new in it."""
        _, instance, session = report.sender
        if instance != self._instance:  # in a later session, the steps so far were for an earlier center
            self._instance = instance
            self._steps = 0 if session == 1 else report.steps
            self._exchanged_at = None
            self._marks.clear()
        rows = max(0, report.steps - self._steps) * report.rows_in_a_step
        self.rows += rows
        self._steps = report.steps
        if not report.steps:  # joining is not part of its pace
            self._marks.clear()
        if len(self._marks) > 1 and now - self._marks[-2][0] < 1:
            self._marks.pop()
        self._marks.append((now, self.rows, report.waited))
        while len(self._marks) > 2 and now - self._marks[1][0] > WINDOW_SECONDS:
            self._marks.popleft()
        return rows

    def note_exchange(self, now: float) -> None:
        self.period = None if self._exchanged_at is None else now - self._exchanged_at
        self._exchanged_at = now

    @property
    def rows_per_second(self) -> float:
        return self._rate(1)

    @property
    def waiting(self) -> float:
        """The share of its time in which it waited for its link or for data."""
        return min(1.0, self._rate(2))

    def _rate(self, column: int) -> float:
        seconds = self._marks[-1][0] - self._marks[0][0] if self._marks else 0.0
        return max(0.0, self._marks[-1][column] - self._marks[0][column]) / seconds if seconds else 0.0
