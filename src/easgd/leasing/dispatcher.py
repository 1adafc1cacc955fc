"""What a worker of a job should do next, by its leases and by the evaluations that it is given.

In an island, only the leader has a dispatcher.
"""

import math
import random
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import msgspec
from torch import Tensor

from easgd.exchange.client import transfers
from easgd.exchange.client.thread import ClientThread
from easgd.leasing.cutter import Cut, Cutter
from easgd.protocol import messages as m
from easgd.reporting.summary import Summary

LEASE_SECONDS = 1.0
MAX_LEASE_STEPS = 4096


@dataclass(frozen=True)
class Assignment:
    """One step's work."""

    batches: Sequence[Tensor]
    """The rows of each forward pass. In an island, those of all its ranks."""
    progress: float
    """The share of the job's data that has been handed out. The learning rate follows it."""


@dataclass(frozen=True)
class Fetch:
    """Start fetching that center behind the steps that follow, in place of any that is on its way."""

    source: m.Source | None


@dataclass(frozen=True)
class Evaluate:
    """The center that has been fetched."""

    is_final: bool


@dataclass(frozen=True)
class Idle:
    """No data just now: deliver what has been trained, and stay at hand for a lost worker's share."""

    needs_exchange: bool


@dataclass(frozen=True)
class MakeTemplate:
    """Of the job's export, for the center."""


Order = Assignment | Fetch | Evaluate | Idle | MakeTemplate


class Dispatcher:
    def __init__(
        self,
        client: ClientThread,
        plan: m.Plan,
        cutter: Cutter,
        follow: Callable[[m.Plan], None],
        rows: Callable[[int], Tensor],
    ) -> None:
        self._client, self.session, self._cutter, self._follow, self._rows = (
            client,
            client.session,
            cutter,
            follow,
            rows,
        )
        self.plan, self.leases = plan, client.session.take_part_in(plan)
        self.leases.rows_per_step = cutter.rows_per_step
        self._handed_out: deque[Cut] = deque()
        self._owed: tuple[m.EvalTask, int] | None = None
        """The evaluation whose center is being fetched, with its session."""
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
        known = self.session.resume_info()
        position = max(self._position - self._cutter.rows / self.plan.batch_size, known.trained.batches if known else 0)
        return min(1.0, position / self.plan.budget)

    def follow_plan(self) -> None:
        """After joining. The plan changes again if the owner says so, or another worker seeds the center anew."""
        if (plan := self.session.plan) is not None and plan != self.plan:
            self._follow(plan)
            self.plan = plan

    def next_order(self, has_fetched: bool) -> Order | None:
        """None when the job has ended, or when no more can come until those handed out are trained."""
        leases, client = self.leases, self._client
        while not ((reply := leases.reply) and (reply.summary or reply.closing or reply.retires)):
            self.follow_plan()
            if reply and reply.wants_template and self._template_session != self.session.number:
                self._template_session = self.session.number
                return MakeTemplate()
            if (owed := leases.eval_task()) != self._owed:
                self._owed = owed
                return Fetch(owed[0].source if owed else None)
            if owed and has_fetched:
                leases.activity = "evaluating"
                return Evaluate(is_final=owed[0].source == "best")
            is_exhausted = leases.exhausted  # read first, or a lease that arrives meanwhile would cut a step short
            self._gather_a_step()
            if self._cutter.has_a_step(self.plan.batch_size) or (is_exhausted and self._cutter.rows):
                leases.activity = "training"
                return self._hand_out()
            if is_exhausted and self._handed_out:
                break
            if client.failure:
                raise client.failure
            if is_exhausted or not client.is_out_of_reach():
                self.session.note_alive()
                leases.activity = "waiting" if leases.exhausted else leases.activity
                return Idle(needs_exchange=leases.exhausted and leases.needs_exchange())
            # This training is on top of the job's budget.
            self._spare = self._spare or count(random.SystemRandom().randrange(self.plan.budget))
            self._cutter.add(None, self._rows(next(self._spare) % self.plan.budget))
        return None

    def wait_for_news(self) -> None:
        began = time.monotonic()
        if self.leases.exhausted:
            time.sleep(0.05)
        with self.leases.changed:
            self._client.report_soon()
            self.leases.changed.wait(0.05)
        self.session.waited += time.monotonic() - began

    def note_trained(self) -> None:
        cut = self._handed_out.popleft()
        if origin := cut.first or next((batch for batch, _ in cut.completed), None):
            self.leases.note_trained(origin, cut.completed)

    def upload(self, folder: Path) -> Future[Any]:
        """The export that goes with the final evaluation."""
        assert self._owed
        eval_task, session = self._owed
        return self._client.submit(partial(transfers.upload, self.session, eval_task.ticket, folder), session)

    def upload_template(self, template: bytes) -> None:
        self._client.submit(partial(transfers.upload_template, self.session, template), self._template_session)

    def answer(self, metrics: dict[str, float]) -> None:
        assert self._owed
        self.leases.answer(*self._owed, metrics)
        self._owed = None
        self._client.report_soon()

    def record(self, figures: dict[str, float]) -> float:
        """Add them to this worker's curves. Returns the samples a second of all workers together, if known."""
        self.leases.add_point(self._position, figures)
        return self.leases.reply.samples_per_second if self.leases.reply else 0.0

    def state_dict(self) -> dict[str, Any]:
        if (known := self.session.resume_info()) is None:
            return {}
        return {"past": msgspec.to_builtins(known), "saved_at": time.time(), "batch_size": self.plan.batch_size}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        away = state["past"]["seconds_away"] + max(0.0, time.time() - state["saved_at"])
        self.session.remember(msgspec.convert(state["past"] | {"seconds_away": away}, m.ResumeInfo))

    def _gather_a_step(self) -> None:
        leases = self.leases
        steps = max(1, min(MAX_LEASE_STEPS, int(LEASE_SECONDS * self.session.steps_per_second)))
        leases.lease_size = math.ceil(steps * leases.rows_per_step / self.plan.batch_size)
        while not self._cutter.has_a_step(self.plan.batch_size) and (batch := leases.take()):
            self.follow_plan()
            self._cutter.add(batch, self._rows(batch.number))
            self._position = max(self._position, batch.position + 1)
        if leases.is_low() and not leases.exhausted:
            self._client.report_soon()

    def _hand_out(self) -> Assignment:
        self._handed_out.append(cut := self._cutter.cut(size := self.plan.batch_size))
        middle = self._position - (self._cutter.rows + sum(map(len, cut.batches)) / 2) / size
        # Copies, or pickling them for an island's ranks would take the whole epoch's order along.
        return Assignment([rows.clone() for rows in cut.batches], min(1.0, max(0.0, middle) / self.plan.budget))
