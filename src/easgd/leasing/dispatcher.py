"""What a worker of a job should do next, by its leases and by the evaluations that it is given.

In an island, only the leader has a dispatcher.
"""

import math
import random
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any, NamedTuple

import msgspec
from torch import Tensor

from easgd.exchange.client import uploads
from easgd.exchange.client.driver import Driver
from easgd.leasing.cutter import Cut, Cutter
from easgd.protocol import messages as m
from easgd.reporting.summary import Summary

LEASE_SECONDS = 1.0
MAX_LEASE_STEPS = 4096
POLL_SECONDS = 0.05


@dataclass(frozen=True)
class Assignment:
    """One step's work."""

    batches: Sequence[Tensor]
    """The rows of each forward pass. In an island, those of all its ranks."""
    progress: float
    """The share of the job's data that has been handed out. The learning rate follows it."""


@dataclass(frozen=True)
class StartDownload:
    """Start fetching that center behind the steps that follow, in place of any that is on its way."""

    source: m.Source | None


@dataclass(frozen=True)
class Evaluate:
    """The center that has been fetched."""

    is_final: bool
    batches: int


@dataclass(frozen=True)
class Idle:
    """No data just now: deliver what has been trained, and stay at hand for a lost worker's share."""

    needs_exchange: bool


@dataclass(frozen=True)
class MakeTemplate:
    """Of the job's export, for the center."""


Action = Assignment | StartDownload | Evaluate | Idle | MakeTemplate


class _Wanted(NamedTuple):
    """Names one center, so that a download is good for as long as this stays the same."""

    source: m.Source
    number: int
    session: int


class Dispatcher:
    def __init__(
        self,
        driver: Driver,
        plan: m.Plan,
        cutter: Cutter,
        follow: Callable[[m.Plan], None],
        rows: Callable[[int], Tensor],
    ) -> None:
        self.plan = plan
        self.leases = driver.client.leases
        self.vitals = driver.client.vitals
        self._driver = driver
        self._client = driver.client
        self._client.news.plan = plan
        self._cutter = cutter
        self._follow = follow
        self._rows = rows
        self.leases.rows_per_step = cutter.rows_per_step
        self._handed_out: deque[Cut] = deque()
        self._owed: tuple[m.EvalTask, int] | None = None
        """The evaluation that this worker has been given, with its session."""
        self._fetching: _Wanted | None = None
        self._position = self._template_session = 0
        self._spare: Iterator[int] | None = None

    @property
    def summary(self) -> Summary | None:
        reply = self.leases.reply
        return msgspec.convert(reply.summary, Summary) if reply and reply.summary else None

    @property
    def retires(self) -> bool:
        return bool(self.leases.reply and self.leases.reply.retires)

    @property
    def progress(self) -> float:
        """At the next step that will be handed out."""
        known = self._client.news.resume_info()
        position = max(self._position - self._cutter.rows / self.plan.batch_size, known.trained.batches if known else 0)
        return min(1.0, position / self.plan.budget)

    def follow_plan(self) -> None:
        """After joining. The plan changes again if the owner says so, or another worker seeds the center anew."""
        if (plan := self._client.news.plan) is not None and plan != self.plan:
            self._follow(plan)
            self.plan = plan

    def next_action(self, has_fetched: bool, wants_final_center: bool, validates: bool) -> Action | None:
        """None when the job has ended, or when no more can come until those handed out are trained."""
        leases = self.leases
        while True:
            with leases.lock:
                reply = leases.reply
                owed = self._owed = leases.eval_task()
                wanted = self._wanted(wants_final_center and bool(self.summary or not self.retires))
            if owed and owed[0].source == "candidate" and not validates:
                self.answer({})
                continue
            if wanted != self._fetching:
                self._fetching = wanted
                return StartDownload(wanted.source if wanted else None)
            if reply and (reply.summary or reply.closing or reply.retires):
                return None
            self.follow_plan()
            if reply and reply.wants_template and self._template_session != self._client.session.number:
                self._template_session = self._client.session.number
                return MakeTemplate()
            if owed and has_fetched:
                leases.activity = "evaluating"
                return Evaluate(is_final=owed[0].source == "best", batches=owed[0].batches)
            is_exhausted = leases.exhausted  # read first, or a lease that arrives meanwhile would cut a step short
            self._gather_a_step()
            if self._cutter.has_a_step(self.plan.batch_size) or (is_exhausted and self._cutter.rows):
                leases.activity = "training"
                return self._hand_out()
            if is_exhausted and self._handed_out:
                return None
            if failure := self._client.failure:
                raise failure
            if is_exhausted or not self._driver.is_out_of_reach():
                self.vitals.note_alive()
                leases.activity = "waiting" if leases.exhausted else leases.activity
                return Idle(needs_exchange=leases.exhausted and leases.needs_exchange())
            # This training is on top of the job's budget.
            if self._spare is None:
                chance = random.Random(f"{self._client.session.worker} {self._position}")
                self._spare = count(chance.randrange(self.plan.budget))
            self._cutter.add(None, self._rows(next(self._spare) % self.plan.budget))

    def _wanted(self, wants_final_center: bool) -> _Wanted | None:
        if self._owed and self._owed[0].source != "best":
            return _Wanted(self._owed[0].source, self._owed[0].ticket, self._owed[1])
        if self.leases.final_choice and (self._owed or wants_final_center):
            return _Wanted("best", *self.leases.final_choice)
        return None

    def wait_for_news(self) -> None:
        if self.leases.exhausted:
            self._driver.idle(Future(), POLL_SECONDS)
        next_reply = self.leases.next_reply
        self._client.heartbeats.report_soon()
        self._driver.idle(next_reply, POLL_SECONDS)

    def is_done(self, upload: Future[Any]) -> bool:
        """It waits a moment."""
        self._driver.pause(upload, 2 * POLL_SECONDS)
        return upload.done()

    def note_trained(self) -> None:
        cut = self._handed_out.popleft()
        if origin := cut.first or next((batch for batch, _ in cut.completed), None):
            self.leases.note_trained(origin, cut.completed)

    def upload(self, parcel: uploads.Parcel) -> Future[Any]:
        """The export that goes with the final evaluation."""
        assert self._owed
        eval_task, session = self._owed
        return self._client.transfers.submit(
            partial(uploads.upload, self._client.session, eval_task.ticket, parcel), session
        )

    def upload_template(self, template: bytes) -> None:
        self._client.transfers.submit(
            partial(uploads.upload_template, self._client.session, template), self._template_session
        )

    def answer(self, metrics: dict[str, float]) -> None:
        assert self._owed
        self.leases.answer(*self._owed, metrics)
        self._owed = None
        self._client.heartbeats.report_soon()

    def record(self, figures: dict[str, float]) -> float:
        """Add them to this worker's curves. Returns the samples a second of all workers together, if known."""
        self.leases.add_point(self._position, figures)
        return self.leases.reply.samples_per_second if self.leases.reply else 0.0

    def state_dict(self) -> dict[str, Any]:
        if (known := self._client.news.resume_info()) is None:
            return {}
        return {
            "past": msgspec.to_builtins(known),
            "saved_at": self._driver.clock.wall(),
            "batch_size": self.plan.batch_size,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        away = state["past"]["seconds_away"] + max(0.0, self._driver.clock.wall() - state["saved_at"])
        self._client.news.remember(msgspec.convert(state["past"] | {"seconds_away": away}, m.ResumeInfo))

    def _gather_a_step(self) -> None:
        leases = self.leases
        steps = max(1, min(MAX_LEASE_STEPS, int(LEASE_SECONDS * self.vitals.steps_per_second)))
        leases.lease_size = math.ceil(steps * leases.rows_per_step / self.plan.batch_size)
        while not self._cutter.has_a_step(self.plan.batch_size) and (batch := leases.take()):
            self.follow_plan()
            self._cutter.add(batch, self._rows(batch.number))
            self._position = max(self._position, batch.position + 1)
        if leases.is_low() and not leases.exhausted:
            self._client.heartbeats.report_soon()

    def _hand_out(self) -> Assignment:
        self._handed_out.append(cut := self._cutter.cut(size := self.plan.batch_size))
        middle = self._position - (self._cutter.rows + sum(map(len, cut.batches)) / 2) / size
        # Copies, or pickling them for an island's ranks would take the whole epoch's order along.
        return Assignment([rows.clone() for rows in cut.batches], min(1.0, max(0.0, middle) / self.plan.budget))
