"""A worker's side of a job on a center server: it trains on what it is leased, and runs the center's evaluations."""

import json
import logging
import math
import random
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import torch
from torch import Tensor

from easgd.exchange.client import transfers
from easgd.exchange.client.connector import ThreadConnector
from easgd.exchange.client.session import Session
from easgd.exchange.client.thread import ClientThread
from easgd.exchange.collective.group import RankGroup
from easgd.protocol import messages as m
from easgd.reporting.summary import Summary
from easgd.tasks import Split
from easgd.training.batches import derive_seed
from easgd.training.checkpoints import Checkpoints
from easgd.training.jobs.plan import JOB_SETTINGS, proposed_plan
from easgd.training.loop import Assignment, train
from easgd.training.progress import Progress
from easgd.training.worker import Worker
from easgd.util.errors import DivergedError, ExchangeError
from easgd.util.signals import StopRequest

logger = logging.getLogger("easgd")

LEASE_SECONDS = 1.0
LEAVE_SECONDS = 10.0


def job_settings(worker: Worker) -> dict[str, str]:
    """Those that all workers of a center must share."""
    return {key: json.dumps(value) for key, value in worker.config.identity_settings().items()}


class _StoppedError(Exception):
    pass


class _Membership:
    """What the worker last knew of the center, so that a checkpoint can tell whose weights are newer."""

    def __init__(self, session: Session) -> None:
        self._session = session

    def state_dict(self) -> dict[str, Any]:
        resume_info = self._session.resume_info()
        return {"past": msgspec.to_builtins(resume_info), "saved_at": time.time()} if resume_info else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        away = state["past"]["seconds_away"] + max(0.0, time.time() - state["saved_at"])
        self._session.remember(msgspec.convert(state["past"] | {"seconds_away": away}, m.ResumeInfo))


class LeasedJob:
    def __init__(
        self, worker: Worker, client: ClientThread, checkpoints: Path, progress: Progress, is_host: bool = False
    ) -> None:
        self._worker, self._client, self._progress, self._is_host = worker, client, progress, is_host
        self._session, config = client.session, worker.config
        self._checkpoints = Checkpoints(checkpoints, RankGroup(None, math.inf, alone=True), config.checkpoint.keep)
        worker.couple(server=ThreadConnector(client, worker.task.fingerprint(), job_settings(worker)))
        worker.states.register("membership", _Membership(self._session))
        if resumed := self._checkpoints.resume(worker.identity()):
            worker.load_state_dict(resumed.state, own=True)
            logger.info("%s resumes at its step %d", worker.name, worker.counts.steps)
        self._plan = proposed_plan(worker)
        self._leases = self._session.take_part_in(self._plan)
        self._eval_task: tuple[tuple[m.EvalTask, int], Future[Any], Tensor] | None = None
        self._position = 0
        self._saved_at = time.monotonic()
        self.wait_seconds = 0.0

    def join(self) -> None:
        self._worker.optimizer.join()

    def _follow_plan(self) -> None:
        """The budget and schedule are the job's. They change only if another worker seeds the center again."""
        worker, config = self._worker, self._worker.config
        if self._session.plan is None or self._session.plan == self._plan:
            return
        own, self._plan = self._plan, self._session.plan
        for key in JOB_SETTINGS:
            if (value := self._plan.settings.get(key, own.settings[key])) != own.settings[key]:
                logger.warning("%s=%s is ignored: the job's is %s", key, own.settings[key], value)
                section, _, name = key.rpartition(".")
                setattr(getattr(config, section) if section else config, name, json.loads(value))
        worker.stream.reorder(config.seed, self._plan.has_lazy_order)

    def run(self, stop: StopRequest) -> Summary | None:
        """The job's summary, or None if this worker was stopped before the end."""
        self._stop = stop
        try:
            train(self._worker, self, self._progress)
        except ExchangeError as error:
            if self._save():
                raise ExchangeError(f"{error} This worker has saved a checkpoint; the same command resumes.") from None
            raise
        reply = self._leases.reply
        if reply and reply.summary:
            self._save(is_final=True)
            return msgspec.convert(reply.summary, Summary)
        self._client.give_up_after(LEAVE_SECONDS)
        if self._client.is_responsive():
            with suppress(ExchangeError, DivergedError):
                self._worker.optimizer.finish()
        self._save()
        return None

    def assignments(self) -> Iterator[Assignment]:
        worker, leases, client = self._worker, self._leases, self._client
        accumulate, every = worker.config.train.accumulate, worker.config.checkpoint
        spare = random.Random(derive_seed(worker.name, worker.counts.steps))
        while not (self._stop or (leases.reply and (leases.reply.summary or leases.reply.closing))):
            try:
                self._see_to_eval_task()
            except _StoppedError:
                return
            leases.lease_size = accumulate * max(1, min(4096, int(LEASE_SECONDS * self._session.steps_per_second)))
            if leases.is_low() and not leases.exhausted:
                client.report_soon()
            if taken := leases.take(accumulate):
                batches: range | list[int] = taken[0]
                self._position = max(self._position, taken[1] + len(batches))
                self._follow_plan()
                worker.optimizer.restart_if_urgent()  # within the step, it would cost these batches' gradient
            elif not client.is_out_of_reach() or client.failure or leases.exhausted:
                self._idle()
                continue
            else:  # the center is out of reach, and this training is on top of the job's budget
                batches = [spare.randrange(self._plan.budget) for _ in range(accumulate)]
            leases.activity, samples = "training", worker.counts.samples
            yield Assignment(batches, min(1.0, max(0.0, self._position - len(batches) / 2) / self._plan.budget))
            leases.note_trained(worker.counts.samples - samples)
            overdue = every.every_seconds and time.monotonic() - self._saved_at > every.every_seconds
            if overdue or (every.every_steps and worker.counts.steps % every.every_steps == 0):
                self._save()

    def record(self, figures: dict[str, float]) -> float:
        self._leases.add_point(self._position, figures)
        reply, counts = self._leases.reply, self._worker.counts
        return max(
            figures["speed/samples_per_second"],
            (reply.steps_per_second if reply else 0) * counts.samples / counts.steps,
        )

    def _idle(self) -> None:
        """No data just now: deliver what has been trained, and stay at hand for a lost worker's share."""
        leases, began = self._leases, time.perf_counter()
        if self._client.failure:
            raise self._client.failure
        self._session.note_alive()
        if leases.exhausted:
            leases.activity = "waiting"
            if leases.needs_exchange():
                self._worker.optimizer.exchange_now()
            time.sleep(0.05)
        with leases.changed:
            self._client.report_soon()
            leases.changed.wait(0.05)
        self.wait_seconds += time.perf_counter() - began

    def _see_to_eval_task(self) -> None:
        """Fetch the center behind the steps that follow, and evaluate it once it is here."""
        if (owed := self._leases.eval_task()) is None:
            self._eval_task = None
            return
        eval_task, session = owed
        if self._eval_task is None or self._eval_task[0] != owed:
            center = self._worker.layout.empty()
            self._eval_task = owed, self._worker.optimizer.download(eval_task.source, center), center
        if not self._eval_task[1].done():
            return
        (_, fetch, center), self._eval_task = self._eval_task, None
        fetch.result()
        self._leases.activity = "evaluating"
        split: Split = "val" if eval_task.source == "candidate" else "test"
        size = self._worker.task.size(split)
        totals = self._worker.measure(center, split, torch.arange(size), self._beat)
        if eval_task.source == "best":
            self._deliver_export(eval_task, session, center, totals)
        self._leases.answer(eval_task, session, self._worker.metrics(totals, size) if size else {})
        self._client.report_soon()

    def _deliver_export(self, eval_task: m.EvalTask, session: int, center: Tensor, totals: dict[str, Tensor]) -> None:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            self._worker.export(center, folder, totals)
            upload = self._client.submit(partial(transfers.upload, self._session, eval_task.ticket, folder), session)
            while wait([upload], timeout=0.1).not_done:
                self._beat()
            upload.result()

    def _beat(self) -> None:
        """Between the parts of an evaluation, which may outlast the time that a signal allows."""
        if self._stop:
            raise _StoppedError
        self._session.note_alive()

    def _save(self, is_final: bool = False) -> bool:
        """It holds this worker's copy of the center. The last one beside a hosted center holds the center itself."""
        self._saved_at = time.monotonic()
        return self._checkpoints.save(self._worker.state_dict(fetch_center=is_final and self._is_host))
