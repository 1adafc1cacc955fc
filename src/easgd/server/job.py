"""The job on a center: its budget, its evaluations and its end. Whatever needs a model is leased to a worker."""

import logging
import math
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import asdict, replace
from itertools import count
from typing import Any, Protocol
from weakref import WeakKeyDictionary

import msgspec
from torch import Tensor

from easgd.core.step_length import Length
from easgd.protocol.messages import (
    Buffer,
    EvalTask,
    Evaluation,
    Lease,
    Plan,
    Report,
    Source,
    Totals,
    Upload,
)
from easgd.reporting.gains import Gains, Signs, figures_of, throughput_over_fastest
from easgd.reporting.scoreboard import RUINED, Scoreboard
from easgd.reporting.summary import Status, Summary
from easgd.server.export import Export
from easgd.server.frozen import FrozenCenter
from easgd.server.ledger import Ledger
from easgd.server.members import Member
from easgd.server.steering import BUDGETS, Changes
from easgd.server.template import TemplateInbox
from easgd.util.errors import UsageError
from easgd.util.memory import bytes_of, tensor_of

logger = logging.getLogger("easgd")

MAX_LEASES = 4096
MAX_SETBACKS = 10
REMEMBERED_EVALUATIONS = 32


class Records(Protocol):
    """Where a job's results go. No method waits for a disk."""

    def begin(self, plan: Plan, resumed_at: int) -> None: ...

    def note_change(self, plan: Plan, at: int, changes: Changes, reopens: bool) -> None: ...

    def add_points(self, run: str, step: int, scalars: dict[str, float]) -> None: ...

    def publish(self, files: Mapping[str, bytearray], summary: Summary) -> Future[None]:
        """Write the export and the summary."""


class Job:
    def __init__(self, plan: Plan, trained: Totals, records: Records, now: float) -> None:
        self._records = records
        self.ledger = Ledger(trained)
        self.scores = Scoreboard(plan, lambda at, figures: records.add_points("center", at.batches, figures))
        self._candidate: FrozenCenter | None = None
        """The center as it was when the evaluation in progress began."""
        self.bytes_received = self.peak_workers = 0
        self.copy_seconds = 0.0
        """What the first worker took to send its weights."""
        self.template = TemplateInbox()
        self.edits = self.saved_edits = 0
        """They count what must not wait for the next regular snapshot, such as the owner's orders."""
        self._candidate_at = Totals()
        self._candidate_is_last = False
        self._evaluated_at = trained.batches
        self._ending: Status | None = None
        """Set once the last center has been evaluated."""
        self._choices = 1
        self._is_told_to_end = False
        self._evaluations: deque[Evaluation] = deque(maxlen=REMEMBERED_EVALUATIONS)
        self._eval_task: tuple[str, EvalTask] | None = None
        self._eval_task_patience = 1.0
        self._leased_at: WeakKeyDictionary[Member, float] = WeakKeyDictionary()
        self.export = Export(records.publish)
        self._concluded: Callable[[], Summary | None] | None = None
        self._tickets = count(1)
        self._began = now
        self._plotted = 0, 0
        self._gains = Gains()
        self._reached: object = None
        self._reached_at = now
        self._setbacks = 0
        self._resumed_from = trained.steps

    @property
    def plan(self) -> Plan:
        return self.scores.plan

    def begin(self) -> None:
        self._records.begin(self.plan, self.ledger.totals.batches)

    def replan(self, plan: Plan) -> None:
        plan = msgspec.structs.replace(plan, has_lazy_order=self.plan.has_lazy_order)
        if plan != self.plan and plan.batch_size == self.plan.batch_size:  # the ledger counts in those batches
            self.scores.plan = plan
            self._ending = None
            self._concluded = None
            self._is_told_to_end = False
            self.begin()

    def steer(self, plan: Plan, changes: Changes) -> bool:
        """Follow the owner's new plan, or raise UsageError. Returns whether that reopens a job that had ended."""
        handed_out = self.ledger.next
        reopens = self.has_ended
        reached = f"epoch {handed_out / plan.per_epoch:.4g}"
        if plan.batches_per_step:
            reached += f" (train.steps={math.ceil(handed_out / plan.batches_per_step)})"
        gives_more = any(key in changes for key in (*BUDGETS, "eval.patience")) and not self.ledger.is_complete(
            plan.budget
        )
        if reopens and (not gives_more or plan.budget < handed_out):
            raise UsageError(f"the job has ended at {reached}; to extend it, set a budget beyond that")
        if plan.budget < handed_out:
            raise UsageError(f"the job is already at {reached}; to end it now, use finish")
        if gives_more and self.training_is_over():
            self._ending = self._concluded = self._eval_task = self._candidate = None
            self.export = Export(self._records.publish)
            self._is_told_to_end = False
            self.scores.best.evaluations_since = 0
        self.scores.plan = plan
        self.edits = self.edits + 1
        self._records.note_change(plan, self.ledger.totals.batches, changes, reopens)
        return reopens

    def end_now(self) -> None:
        self._is_told_to_end = True
        self.edits = self.edits + 1

    @property
    def has_ended(self) -> bool:
        return self._concluded is not None

    @property
    def final_choice(self) -> int:
        """By it, workers know that they may fetch the final center while one of them exports it."""
        return self._choices if self._ending else 0

    def is_owed_by(self, worker: str) -> bool:
        return bool(self.ledger.held_by(worker) or self._eval_task_of(worker))

    @property
    def outcome(self) -> Summary | None:
        return self._concluded() if self._concluded else None

    def read(self, source: Source, span: slice) -> Tensor | None:
        """A part of the center that is being evaluated, or of the best one. None stands for the live center."""
        if source == "candidate" and self._candidate:
            return self._candidate.read(span)
        best = self.scores.best.center
        return best[span] if source == "best" and best is not None else None

    def reclaim(self, is_gone: Callable[[str, float], bool]) -> None:
        """`is_gone` takes a worker, and a multiple of the usual patience with one that shows no progress."""
        self._setbacks += self.ledger.reclaim(lambda worker: is_gone(worker, 1.0))
        if self._eval_task and is_gone(self._eval_task[0], self._eval_task_patience):
            if not is_gone(self._eval_task[0], math.inf):  # an export may simply take that long, on any worker
                self._eval_task_patience *= 2
            self._eval_task = None
            self._setbacks += 1

    def stall(self, now: float, active_at: float, limit: float) -> str | None:
        """Why the job is getting nowhere, if it has been for `limit` seconds."""
        if (reached := (self.ledger.totals.batches, self._evaluated_at, self._ending)) != self._reached:
            self._reached = reached
            self._reached_at = now
            self._setbacks = 0
        if self._concluded:
            return None
        if now - active_at > limit:
            return f"no worker has trained, evaluated or transferred anything for {limit:g} s"
        if self._setbacks >= MAX_SETBACKS and now - self._reached_at > limit:
            return f"work was taken back from workers {self._setbacks} times, and none was completed for {limit:g} s"
        return None

    def fail(self, error: str, now: float) -> None:
        summary = replace(self.summary("failed", now), error=error)
        self._concluded = lambda: summary
        self._eval_task = None

    def absorb(self, worker: str, report: Report, now: float) -> None:
        for done in report.done:
            self.ledger.complete(worker, *done)
        self._is_told_to_end |= report.ends_job
        for position, scalars in report.points:
            self._records.add_points(_run_of(worker), position, scalars)
        if report.evaluation and (eval_task := self._eval_task_of(worker)) and eval_task.ticket == report.evaluation[0]:
            self._eval_task = None
            if eval_task.source == "candidate":
                self._evaluations.append(Evaluation(self._candidate_at.batches, worker, report.evaluation[1]))
                self._judge(report.evaluation[1], now)
            else:
                self._conclude(report.evaluation[1], now)

    def evaluations_for(self, report: Report) -> list[Evaluation]:
        first = math.inf if report.evaluations_from is None else report.evaluations_from
        return [evaluation for evaluation in self._evaluations if evaluation.batches >= first]

    def work_for(
        self, member: Member, report: Report, live: list[Member], freeze: Callable[[], FrozenCenter], now: float
    ) -> tuple[list[Lease], EvalTask | None]:
        """A far slower worker evaluates nothing and loses its last data, so that the job never waits long for it."""
        if report.want and (self._is_told_to_end or not self.ledger.has_data(self.plan.budget)):
            stragglers = {other.name for other in live if other.holds_up(member, self._leased_at.get(other, 0.0))}
            self.ledger.reclaim(stragglers.__contains__)
        if leases := self._leases_for(member, report, len(live)):
            self._leased_at[member] = now
        staying = [other for other in live if not other.is_retiring]
        is_fast = member in staying and all(2 * member.speed >= other.speed for other in staying)
        return leases, self._eval_task_for(member.name, freeze, is_fast)

    def note_rows(self, worker: str, rows: int, live: list[Member], length: Length | None, signs: Signs) -> None:
        """That worker has trained so many more."""
        throughput = throughput_over_fastest([member.record.throughput.rows_per_second for member in live])
        if rows:
            self._gains.add(worker, rows, throughput, length)
            self._gains.add_signs(rows, signs)
        at = self.ledger.totals.batches
        (last_at, last_live) = self._plotted
        if at > last_at and (len(live) != last_live or at - last_at >= self.plan.budget / 100):
            self._plotted = at, len(live)
            figures = {"live_workers": len(live), "throughput_over_fastest": throughput} | figures_of(length)
            self._records.add_points("center", at, {f"center/{name}": v for name, v in figures.items() if v})
            for name in self._gains.rows.keys() & {member.name for member in live}:
                part = self._gains.rows[name] / self._gains.total_rows
                self._records.add_points(_run_of(name), at, {"worker/part_of_the_work": part})

    def _leases_for(self, member: Member, report: Report, workers: int) -> list[Lease]:
        """Leases that the worker has not seen yet, so that a lost reply loses none and a retry adds none."""
        held = self.ledger.held_by(worker := member.name)
        unseen = [lease for lease in held if lease.ticket > report.newest_ticket]
        if unseen or not report.want or member.is_retiring or len(held) >= MAX_LEASES or self.training_is_over():
            return unseen
        lease = self.ledger.lease(worker, next(self._tickets), report.want, self.plan.budget, workers)
        return [lease] if lease else []

    def _eval_task_for(self, worker: str, freeze: Callable[[], FrozenCenter], is_fast: bool) -> EvalTask | None:
        # The last center should hold the work that was under way when the job was told to end.
        is_delivering = self._is_told_to_end and not self._ending and self.ledger.has_leases()
        if is_fast and self._eval_task is None and self._concluded is None and not is_delivering:
            totals = self.ledger.totals
            if self._ending:
                self._eval_task = worker, EvalTask(next(self._tickets), "best")
                self.export = Export(self._records.publish)
            elif (last := self.training_is_over()) or self.scores.is_evaluation_due(self._evaluated_at, totals.batches):
                self._candidate = freeze()
                self._candidate_is_last = last
                self._candidate_at = msgspec.structs.replace(totals)
                self._eval_task = worker, EvalTask(next(self._tickets), "candidate", totals.batches)
        return self._eval_task_of(worker)

    def upload(self, worker: str, upload: Upload, data: Buffer, max_bytes: int) -> bool:
        """Returns False if the worker must send that part again, as plain bytes."""
        if self._eval_task_of(worker) != EvalTask(upload.ticket, "best"):
            return True
        assert self.scores.best.center is not None
        return self.export.add(upload, data, self.scores.best.center, max_bytes)

    def summary(self, status: Status, now: float) -> Summary:
        return self.scores.summary(
            status,
            self.ledger.totals,
            workers=self.peak_workers,
            resumed_from_step=self._resumed_from,
            seconds=now - self._began,
            bytes_sent=self.bytes_received,
            **self._gains.figures(),
        )

    def describe(self, rows_per_second: float = 0.0) -> dict[str, Any]:
        totals = self.ledger.totals
        plan = self.plan
        outcome = self.outcome
        rate = 0.0 if self.training_is_over() else rows_per_second
        return {
            "status": outcome.status if outcome else "running",
            "progress": min(1.0, totals.batches / plan.budget),
            "epoch": totals.batches / plan.per_epoch,
            "epochs": plan.budget / plan.per_epoch,
            "steps": totals.steps,
            "samples": totals.samples,
            "best": self.scores.best.metrics,
            "keeps_best": bool(plan.metric),
            "samples_per_second": rate,
            "seconds_left": (plan.budget - totals.batches) * plan.batch_size / rate if rate else None,
            "error": outcome and outcome.error,
        }

    def state_dict(self, now: float) -> dict[str, Any]:
        outcome = self.outcome
        template = self.template.whole
        return {
            "plan": msgspec.to_builtins(self.plan),
            "ledger": self.ledger.state_dict(),
            "best": self.scores.best.state_dict(),
            "evaluated_at": self._evaluated_at,
            "ending": self._ending,
            "summary": asdict(outcome) if outcome and outcome.succeeded else None,
            "seconds": now - self._began,
            "bytes_received": self.bytes_received,
            "peak_workers": self.peak_workers,
            "copy_seconds": self.copy_seconds,
            "gains": asdict(self._gains),
            "is_told_to_end": self._is_told_to_end,
            "template": tensor_of(template) if template else None,
        }

    @classmethod
    def from_state(cls, state: dict[str, Any], records: Records, now: float) -> "Job":
        ledger = Ledger.from_state(state["ledger"])
        job = cls(msgspec.convert(state["plan"], Plan), ledger.totals, records, now - state["seconds"])
        job.ledger = ledger
        job.scores.best.load_state_dict(state["best"])
        job._evaluated_at = state["evaluated_at"]
        job._ending = state["ending"]
        job.bytes_received = state["bytes_received"]
        job.peak_workers = state["peak_workers"]
        job.copy_seconds = state.get("copy_seconds", 0.0)
        job._gains = Gains(**state.get("gains", {}))
        job._is_told_to_end = state.get("is_told_to_end", False)
        if (template := state.get("template")) is not None:
            job.template = TemplateInbox(bytes(bytes_of(template)))
        if state["summary"]:
            job._concluded = lambda: Summary(**state["summary"])
        return job

    def _reason_to_end(self) -> Status | None:
        ledger = self.ledger
        ending = self.scores.ending(ledger.totals.batches if ledger.is_complete(self.plan.budget) else 0)
        return ending or ("stopped_early" if self._is_told_to_end else None)

    def training_is_over(self) -> bool:
        return bool(self._ending or self._concluded or self._reason_to_end())

    def _eval_task_of(self, worker: str) -> EvalTask | None:
        return self._eval_task[1] if self._eval_task and self._eval_task[0] == worker else None

    def _judge(self, metrics: dict[str, float], now: float) -> None:
        assert self._candidate is not None
        ending = self._reason_to_end()  # first, since a gain in this evaluation renews the patience
        self.scores.record_validation(metrics, self._candidate.whole(), self._candidate_at)
        self._candidate = None
        self._evaluated_at = self._candidate_at.batches
        if self._candidate_is_last:
            self._ending = ending
            self._choices += 1
            if self.scores.best.center is None:
                self._ending = None  # so that a center that is started again evaluates again
                self.fail(RUINED, now)

    def _conclude(self, test: dict[str, float], now: float) -> None:
        assert self._ending is not None
        self.scores.record_test(test, self.ledger.totals)
        if self.scores.is_export_ruined():
            self.fail(RUINED, now)
        else:
            self.export.publish(self.summary(self._ending, now), now)
            self._concluded = self.export.outcome


def _run_of(worker: str) -> str:
    """The name of its curves."""
    return worker if worker.startswith("worker-") else f"worker-{worker}"
