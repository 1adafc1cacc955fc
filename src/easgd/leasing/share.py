"""One worker's share of a job: it trains on the rows that it is leased, and runs the evaluations that it is given."""

import math
import random
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from torch import Tensor

from easgd.exchange.client import transfers
from easgd.exchange.client.thread import ClientThread
from easgd.leasing.cutter import Cut, Cutter
from easgd.leasing.exports import leave_out_frozen
from easgd.optim.controls import Controls
from easgd.protocol import messages as m
from easgd.reporting.summary import Summary

LEASE_SECONDS = 1.0
MAX_LEASE_STEPS = 4096


@dataclass(frozen=True)
class Assignment:
    """One step's work."""

    batches: Sequence[Tensor]
    """The rows of each forward pass."""
    progress: float
    """The share of the job's data that has been handed out. The learning rate follows it."""


class Hooks(NamedTuple):
    """What only the loop knows."""

    follow: Callable[[m.Plan], None]
    """Take the job's settings, which are not those that this worker proposed."""
    rows: Callable[[int], Tensor]
    """Of the job's batch with that number."""
    evaluate: Callable[[Tensor, Path | None], dict[str, float]]
    """Validate a flat center. Given a folder, it is the final one: test it, and export it there."""


class _StoppedError(Exception):
    pass


class JobShare:
    """Several steps may be handed out ahead, as a `DataLoader` needs. They must be trained on in that order."""

    def __init__(
        self, controls: Controls, client: ClientThread, plan: m.Plan, hooks: Hooks, batch_size: int, accumulate: int
    ) -> None:
        """`plan` holds if this worker is the job's first."""
        self._controls, self._client, self._session, self._hooks = controls, client, client.session, hooks
        self.plan, self.leases = plan, client.session.take_part_in(plan)
        self.leases.rows_per_step = batch_size * accumulate
        self._cutter = Cutter(batch_size, accumulate)
        self._handed_out: deque[tuple[Cut, Assignment]] = deque()
        self._eval_task: tuple[tuple[m.EvalTask, int], Future[Any], Tensor] | None = None
        self._stop: object = False
        self._position = 0
        self._spare: Iterator[int] | None = None
        self.wait_seconds = self.evaluation_seconds = 0.0

    @property
    def summary(self) -> Summary | None:
        """Once the job has ended."""
        reply = self.leases.reply
        return msgspec.convert(reply.summary, Summary) if reply and reply.summary else None

    @property
    def progress(self) -> float:
        """At the next step that will be trained."""
        if self._handed_out:
            return self._handed_out[0][1].progress
        known = self._session.resume_info()
        position = max(self._position - self._cutter.rows / self.plan.batch_size, known.trained.batches if known else 0)
        return min(1.0, position / self.plan.budget)

    def follow_plan(self) -> None:
        """After joining. The plan changes again only if another worker seeds the center anew."""
        if (plan := self._session.plan) is not None and plan != self.plan:
            self._hooks.follow(plan)
            self.plan = plan

    def assignments(self, stop: object = False) -> Iterator[Assignment]:
        """It ends with the job, when `stop` turns true, or when no more can come until those handed out are trained."""
        self._stop, leases, client = stop, self.leases, self._client
        while not (stop or (leases.reply and (leases.reply.summary or leases.reply.closing))):
            try:
                self._see_to_eval_task()
            except _StoppedError:
                return
            is_exhausted = leases.exhausted  # read first, or a lease that arrives meanwhile would cut a step short
            self._gather_a_step()
            if self._cutter.has_a_step(self.plan.batch_size) or (is_exhausted and self._cutter.rows):
                self._controls.join().restart_if_urgent()  # within the step, it would cost these batches' gradient
                leases.activity = "training"
                yield self._hand_out()
            elif is_exhausted and self._handed_out:
                return
            elif client.is_out_of_reach() and not (client.failure or is_exhausted):
                # This training is on top of the job's budget.
                self._spare = self._spare or count(random.SystemRandom().randrange(self.plan.budget))
                self._cutter.add(None, self._hooks.rows(next(self._spare) % self.plan.budget))
            else:
                self._idle()

    @property
    def untrained(self) -> list[Assignment]:
        return [assignment for _, assignment in self._handed_out]

    def note_trained(self) -> int:
        """The oldest step that was handed out has ended. Returns its rows."""
        if not self._handed_out:
            return 0
        cut, _ = self._handed_out.popleft()
        if origin := cut.first or next((batch for batch, _ in cut.completed), None):
            self.leases.note_trained(origin, cut.completed)
        return sum(map(len, cut.batches))

    def record(self, figures: dict[str, float]) -> float:
        """Add them to this worker's curves. Returns the samples a second of all workers together."""
        self.leases.add_point(self._position, figures)
        reply = self.leases.reply
        return max(figures["speed/samples_per_second"], reply.samples_per_second if reply else 0.0)

    def beat(self) -> None:
        """Between the parts of a long task, which may outlast the time that a signal or the center allows."""
        if self._stop:
            raise _StoppedError
        self._session.note_alive()

    def note_held_up(self) -> None:
        """This worker is working towards its next step, and so keeps its rows, as if it waited for its link."""
        self._session.note_alive(waits_for_link=True)

    def final_center(self) -> Tensor:
        """The one that the job has exported, exactly."""
        center = self._controls.layout.empty()
        self._client.wait(download := self._controls.download("best", center))
        download.result()
        return center

    def state_dict(self) -> dict[str, Any]:
        """What the worker last knew of the job. It tells whose weights are newer, and can rebuild a lost center."""
        if (known := self._session.resume_info()) is None:
            return {}
        return {"past": msgspec.to_builtins(known), "saved_at": time.time(), "batch_size": self.plan.batch_size}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Before joining. The plan that this worker proposes must have the state's `batch_size`, if it has one."""
        away = state["past"]["seconds_away"] + max(0.0, time.time() - state["saved_at"])
        self._session.remember(msgspec.convert(state["past"] | {"seconds_away": away}, m.ResumeInfo))

    def _gather_a_step(self) -> None:
        leases = self.leases
        self.follow_plan()
        steps = max(1, min(MAX_LEASE_STEPS, int(LEASE_SECONDS * self._session.steps_per_second)))
        leases.lease_size = math.ceil(steps * leases.rows_per_step / self.plan.batch_size)
        while not self._cutter.has_a_step(self.plan.batch_size) and (batch := leases.take()):
            self.follow_plan()
            self._cutter.add(batch, self._hooks.rows(batch.number))
            self._position = max(self._position, batch.position + 1)
        if leases.is_low() and not leases.exhausted:
            self._client.report_soon()

    def _hand_out(self) -> Assignment:
        cut = self._cutter.cut(size := self.plan.batch_size)
        middle = self._position - (self._cutter.rows + sum(map(len, cut.batches)) / 2) / size
        self._handed_out.append(
            (cut, assignment := Assignment(cut.batches, min(1.0, max(0.0, middle) / self.plan.budget)))
        )
        return assignment

    def _idle(self) -> None:
        """No data just now: deliver what has been trained, and stay at hand for a lost worker's share."""
        leases, began = self.leases, time.perf_counter()
        if self._client.failure:
            raise self._client.failure
        self._session.note_alive()
        if leases.exhausted:
            leases.activity = "waiting"
            if leases.needs_exchange():
                self._controls.join().exchange_all()
            time.sleep(0.05)
        with leases.changed:
            self._client.report_soon()
            leases.changed.wait(0.05)
        self.wait_seconds += time.perf_counter() - began

    def _see_to_eval_task(self) -> None:
        """Fetch the center behind the steps that follow, and evaluate it once it is here."""
        if (owed := self.leases.eval_task()) is None:
            self._eval_task = None
            return
        eval_task, session = owed
        if self._eval_task is None or self._eval_task[0] != owed:
            center = self._controls.layout.empty()
            self._eval_task = owed, self._controls.download(eval_task.source, center), center
        if not self._eval_task[1].done():
            return
        (_, fetch, center), self._eval_task = self._eval_task, None
        fetch.result()
        self.leases.activity, began = "evaluating", time.perf_counter()
        is_final = eval_task.source == "best"
        metrics = self._export(eval_task.ticket, session, center) if is_final else self._hooks.evaluate(center, None)
        self.leases.answer(eval_task, session, metrics)
        self._client.report_soon()
        self.evaluation_seconds += time.perf_counter() - began

    def _export(self, ticket: int, session: int, center: Tensor) -> dict[str, float]:
        with tempfile.TemporaryDirectory() as name:
            metrics = self._hooks.evaluate(center, folder := Path(name))
            leave_out_frozen(folder, self._controls.layout, center)
            upload = self._client.submit(partial(transfers.upload, self._session, ticket, folder), session)
            while wait([upload], timeout=0.1).not_done:
                self.beat()
            upload.result()
        return metrics
