"""A worker's share of a job: what the training thread and the client's lanes hand each other."""

import math
import sys
import threading
from collections import deque
from collections.abc import Iterable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, NamedTuple

from easgd.protocol import messages as m

MAX_POINTS = 256


@dataclass
class _HeldLease:
    granted: m.Lease
    taken: int = 0
    batches: int = 0
    steps: int = 0
    samples: int = 0

    @property
    def left(self) -> int:
        return self.granted.stop - self.granted.start - self.taken

    def trained(self) -> tuple[int, int, int, int]:
        return self.granted.ticket, self.batches, self.steps, self.samples


class LeasedBatch(NamedTuple):
    number: int
    """In the job's stream of batches."""
    position: int
    """Where the job's schedule stands at it."""
    lease: _HeldLease


class LeaseQueue:
    """A lease counts as done once it has been trained on and, after that, every fragment has reached the center."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.next_reply: Future[None] = Future()
        """It is done when the center has next answered a report."""
        self.reply: m.ReportReply | None = None
        self.activity: m.Activity = "training"
        self.lease_size = self.rows_per_step = 1
        self.ends_job = False
        self.evaluations: deque[m.Evaluation] = deque(maxlen=MAX_POINTS)
        """The job's, for the training thread to take."""
        self.evaluations_from: int | None = None
        """With None, it hears of none."""
        self._points: deque[tuple[int, dict[str, float]]] = deque(maxlen=MAX_POINTS)
        self.begin_session(0)

    def begin_session(self, session: int) -> None:
        """The center has taken back everything that was leased before."""
        with self.lock:
            self._session = session
            self._newest_ticket = 0
            self._waiting: deque[_HeldLease] = deque()
            self._taken: deque[_HeldLease] = deque()
            """Those whose batches are all on their way to a step."""
            self._trained: list[_HeldLease] = []
            """Those not yet reported as done."""
            self._reported = self._confirmed = 0
            """The first so many of all the session's trained leases are reported, and in the center."""
            self._sent: dict[int, int] = {}
            self._arrived: dict[int, int] = {}
            """For each fragment, how many leases had been trained when its last update was sent, or that arrived."""
            self._eval_task: m.EvalTask | None = None
            self.final_choice: tuple[int, int] | None = None
            """The center's, with the session that it belongs to."""
            self._evaluation: tuple[int, dict[str, float]] | None = None
            self._answered = 0
            self.exhausted = False
            """The center had no data for this worker when last asked."""

    def take(self) -> LeasedBatch | None:
        with self.lock:
            if not self._waiting:
                return None
            lease = self._waiting[0]
            batch = LeasedBatch(lease.granted.start + lease.taken, lease.granted.position + lease.taken, lease)
            lease.taken += 1
            if not lease.left:
                self._taken.append(self._waiting.popleft())
            return batch

    def note_trained(self, first: LeasedBatch, completed: Iterable[tuple[LeasedBatch, int]]) -> None:
        """A step has ended. It began in `first`, and used the last rows of those batches, given with their sizes."""
        with self.lock:
            first.lease.steps += 1
            for batch, rows in completed:
                batch.lease.batches += 1
                batch.lease.samples += rows
            while self._taken and self._taken[0].batches == self._taken[0].taken:
                self._trained.append(self._taken.popleft())

    def is_low(self) -> bool:
        with self.lock:
            return 2 * sum(lease.left for lease in self._waiting) <= self.lease_size

    def needs_exchange(self) -> bool:
        with self.lock:
            return min(self._sent.values(), default=0) < self._reported + len(self._trained)

    def cover(self, session: int, fragment: int, fragments: int) -> int:
        """That fragment is being sent. Pass the result to `confirm` once it has arrived."""
        with self.lock:
            if session != self._session:
                return 0
            if not self._sent:
                self._sent = dict.fromkeys(range(fragments), 0)
                self._arrived = dict.fromkeys(range(fragments), 0)
            self._sent[fragment] = self._reported + len(self._trained)
            return self._sent[fragment]

    def confirm(self, session: int, fragment: int, covered: int) -> bool:
        """Returns whether there are done leases to report."""
        with self.lock:
            if session == self._session:
                self._arrived[fragment] = covered
                self._confirmed = min(self._arrived.values())
            return self._confirmed > self._reported

    def spent(self) -> list[tuple[int, int, int, int]]:
        """All that has been trained on and not yet reported."""
        with self.lock:
            leases = [*self._trained, *self._taken, *self._waiting]
            return [lease.trained() for lease in leases if lease.batches]

    def eval_task(self) -> tuple[m.EvalTask, int] | None:
        """The evaluation that this worker owes, and the session that it belongs to."""
        with self.lock:
            return (
                (self._eval_task, self._session)
                if self._eval_task and self._eval_task.ticket > self._answered
                else None
            )

    def answer(self, eval_task: m.EvalTask, session: int, metrics: dict[str, float]) -> None:
        with self.lock:
            if session == self._session:
                if not math.isfinite(metrics.get("loss", 0.0)):  # JSON cannot carry it, and the center must learn of it
                    metrics = metrics | {"loss": sys.float_info.max}
                self._answered = eval_task.ticket
                self._evaluation = eval_task.ticket, m.finite(metrics)

    def add_point(self, position: int, figures: dict[str, float]) -> None:
        with self.lock:
            self._points.append((position, m.finite(figures)))

    def compose(self) -> dict[str, Any]:
        """The job's fields of a `Report`."""
        with self.lock:
            done = self._confirmed - self._reported
            fields = {
                "activity": self.activity,
                "want": self.lease_size if self.is_low() else 0,
                "newest_ticket": self._newest_ticket,
                "done": [lease.trained() for lease in self._trained[:done]],
                "points": list(self._points),
                "evaluation": self._evaluation,
                "rows_per_step": self.rows_per_step,
                "evaluations_from": self.evaluations_from,
                "ends_job": self.ends_job,
            }
            # The report is retried until it arrives, or the session ends.
            self._trained = self._trained[done:]
            self._reported = self._confirmed
            self._evaluation = None
            self._points.clear()
            return fields

    def absorb(self, report: m.Report, reply: m.ReportReply) -> None:
        with self.lock:
            if report.sender[2] != self._session:
                return
            for granted in reply.leases:
                self._waiting.append(_HeldLease(granted))
                self._newest_ticket = max(self._newest_ticket, granted.ticket)
            for evaluation in reply.evaluations:
                self.evaluations.append(evaluation)
                self.evaluations_from = evaluation.batches + 1
            self.reply = reply
            self._eval_task = reply.eval_task
            self.final_choice = (reply.final_choice, self._session) if reply.final_choice else None
            self.exhausted = bool(report.want) and not reply.leases
            self.next_reply.set_result(None)
            self.next_reply = Future()
