"""Carrying out the orders of `easgd.control`. Asking again with the same id only tells how far an order has come."""

import logging
from collections.abc import Callable

from easgd.protocol import messages as m
from easgd.server import steering
from easgd.server.job import Job
from easgd.server.members import Members
from easgd.util.errors import UsageError

logger = logging.getLogger("easgd")

REMEMBERED_ORDERS = 64

Outcome = Callable[[float], m.Reply]
"""How an order stands at that time."""


class Orders:
    def __init__(self, members: Members) -> None:
        self._members = members
        self._outcomes: dict[str, Outcome] = {}
        self.snapshot_error: str | None = None
        """Why the last snapshot failed, if it did."""

    def answer(self, order: m.Order, job: Job | None, now: float) -> m.Reply:
        if order.id not in self._outcomes:
            try:
                self._outcomes[order.id] = self._carry_out(order, job, now)
            except UsageError as error:
                return m.Rejected(str(error))
            self._outcomes = dict(list(self._outcomes.items())[-REMEMBERED_ORDERS:])
        return self._outcomes[order.id](now)

    def _carry_out(self, order: m.Order, job: Job | None, now: float) -> Outcome:
        if job is None:
            raise UsageError(
                "this center has no job to steer. It gets one from a worker of easgd.train, ElasticTrainer or "
                "ElasticSampler; a loop with no sampler keeps its own budget and rate."
            )
        if steering.is_hosted(job.plan):
            raise UsageError("this job hosts its own center; change its command, and run that again")
        if order.action == "set":
            return self._set(job, order.settings)
        if job.has_ended:
            raise UsageError("the job has already ended")
        return self._finish(job) if order.action == "finish" else self._retire(order.worker, now)

    def _set(self, job: Job, settings: dict[str, str]) -> Outcome:
        plan, changes = steering.revise(job.plan, settings)
        was_over = job.training_is_over()
        is_extended = job.steer(plan, changes)
        text = "; ".join(f"{key} is now {_shown(new)} (was {_shown(old)})" for key, (old, new) in changes.items())
        text += f", from epoch {job.ledger.totals.batches / plan.per_epoch:.2f} on."
        logger.info("The job's owner has changed it: %s", text)
        if is_extended:
            text += " The job had ended, and goes on once workers are started."
        elif was_over and not job.training_is_over():
            text += " The job was about to end, and now goes on; to end it after all, use finish."
        edits = job.edits
        return lambda _: self._once_saved(job, edits, text)

    def _finish(self, job: Job) -> Outcome:
        job.end_now()
        logger.info("The job's owner has told it to finish")
        edits = job.edits

        def outcome(now: float) -> m.Reply:
            if summary := job.outcome:
                return m.Refused(summary.error) if summary.error else m.Done(summary.describe(None))
            if self._members.live(now):
                return m.Pending("the workers deliver their work, and then evaluate and export the center")
            return self._once_saved(job, edits, "The job ends once a worker joins, which must evaluate and export it.")

        return outcome

    def _retire(self, name: str, now: float) -> Outcome:
        if (member := self._members.get(name)) is None or not self._members.is_live(member, now):
            live = ", ".join(other.name for other in self._members.live(now)) or "none"
            raise UsageError(f"no live worker is named {name!r}; the live ones are: {live}")
        member.is_retiring = True
        logger.info("The job's owner has told %s to retire", name)

        def outcome(now: float) -> m.Reply:
            current = self._members.get(name)
            if current is None or current.ended == "left" or not current.is_retiring:
                return m.Done(f"{name} has left the job.")
            if not self._members.is_live(current, now) and not current.ended:
                return m.Refused(f"{name} was lost before it could leave; the others get its data")
            return m.Pending(f"{name} is delivering its last work")

        return outcome

    def _once_saved(self, job: Job, edits: int, text: str) -> m.Reply:
        if job.saved_edits >= edits:
            return m.Done(text)
        if self.snapshot_error:
            return m.Refused(f"the order is in force, but a restart would lose it: {self.snapshot_error}")
        return m.Pending("the center is saving the order")


def _shown(value: object) -> str:
    return "null" if value is None else f"{value:.10g}" if isinstance(value, float) else str(value)
