"""A job over the all-reduce: the ranks go through the same steps, and evaluate, save and stop together.

When a period is a span of time, a slower rank sits some of those steps out; see `Poll`.
"""

import logging
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import torch
from torch import Tensor

from easgd.core.step_length import Length
from easgd.exchange.collective.group import RankGroup
from easgd.leasing.dispatcher import Assignment
from easgd.protocol.messages import Totals
from easgd.reporting.board import show_job, show_result
from easgd.reporting.curves import Curves
from easgd.reporting.gains import Gains
from easgd.reporting.scoreboard import RUINED, Scoreboard
from easgd.reporting.summary import Status, Summary
from easgd.tasks import Split
from easgd.training.checkpoints import Checkpoints
from easgd.training.jobs.plan import proposed_plan
from easgd.training.jobs.poll import Poll, Vote
from easgd.training.loop import train
from easgd.training.progress import Progress
from easgd.training.states import Fields, WholeBest
from easgd.training.worker import Worker, add_up
from easgd.util.clock import Timer
from easgd.util.disk import write_patiently, writing
from easgd.util.errors import DivergedError, ExchangeError
from easgd.util.files import atomic_folder
from easgd.util.signals import StopRequest

logger = logging.getLogger("easgd")


@dataclass
class Position:
    """How far the whole job has come, over all its attempts, and the same on every rank."""

    workers: int = 0
    """How many took the last step."""
    batches: int = 0
    samples: int = 0
    seconds: float = 0.0
    bytes_sent: int = 0
    finished: bool = False
    """The last exchange has been made and evaluated."""


class SynchronousJob:
    def __init__(self, worker: Worker, ranks: RankGroup, folder: Path, progress: Progress) -> None:
        self._worker, self._ranks, self._folder, self._progress = worker, ranks, folder, progress
        self._config = config = worker.config
        self._place = place = worker.place
        # All ranks must judge the center alike.
        worker.untrained_loss = ranks.gather(worker.untrained_loss, "comparing settings")[0]
        plan = proposed_plan(worker)
        if config.easgd.tau != "auto":  # within a period the center stands still, which would use up the patience
            period = config.easgd.tau * worker.batches_per_step * place.workers
            plan = msgspec.structs.replace(plan, evaluate_every=max(plan.evaluate_every, period))
        self._totals, self._scores = Position(), Scoreboard(plan, self._plot)
        self._best, self._budget = self._scores.best, plan.budget
        self._checkpoints = Checkpoints(folder / "checkpoints", ranks, config.checkpoint.keep, place)
        self._gains = Gains()
        self._length: Length | None = None
        self._poll = Poll(ranks, place, worker.controls.options.follows_link)
        worker.states.register("totals", Fields(self._totals))
        worker.states.register("best", WholeBest(self._best, worker.layout, place.is_leader))
        self._step = 0
        if resumed := self._checkpoints.resume(worker.identity()):
            self._step = resumed.state["step"]
            worker.load_state_dict(resumed.state, own=resumed.own)
            source = "its checkpoint" if resumed.own else "the saved center"
            if self._totals.finished and not self.has_work():
                logger.info("This run has already finished. To start afresh, choose another run.dir.")
            else:
                logger.info("Resuming at step %d; %s starts from %s", self._step, worker.name, source)
        self._resumed_from = self._step
        self._curves = Curves(folder / "tensorboard", self._resumed_from)
        self._earlier = replace(self._totals)
        self._timer = Timer()
        self._since_saving = Timer()
        self._interrupted = False

    @property
    def wait_seconds(self) -> float:
        return self._poll.wait_seconds

    def run(self, stop: StopRequest) -> Summary:
        self._stop = stop
        if self._ranks.rank == 0:
            show_job(self._curves, self._config.to_yaml(), self._config.eval.metric)
        try:
            train(self._worker, self, self._progress)
            self._poll.close()
            if self._interrupted:
                self._save()
                return self._summarise("interrupted")
            return self._conclude()
        except (ExchangeError, DivergedError) as error:
            with suppress(OSError):
                self._summarise("failed", error=str(error))
            raise

    def assignments(self) -> Iterator[Assignment]:
        totals, config, stream = self._totals, self._config, self._worker.stream
        own, place = self._worker.batches_per_step, self._place
        while self.has_work():
            stepping, self._step = self._poll.stepping(self._step), self._step + 1
            first, totals.batches = totals.batches, totals.batches + own * len(stepping)
            totals.samples += stream.count_rows(first, totals.batches)
            totals.workers, totals.finished = place.workers, False
            throughput = self._poll.throughput_over_fastest
            for worker in stepping:
                self._gains.add(f"worker-{worker}", own, throughput, self._length)
            if place.worker in stepping:
                mine = first + own * stepping.index(place.worker)
                timer = Timer()
                batches = [stream.rows(index) for index in range(mine, mine + own)]
                yield Assignment(batches, min(1.0, (first + totals.batches) / 2 / self._budget))
                self._poll.note_own_step(timer.seconds)

            if self._scores.is_evaluation_due(first, totals.batches) and self.has_work():
                self._validate()
            seconds, steps = config.checkpoint.every_seconds, config.checkpoint.every_steps
            overdue = seconds is not None and self._since_saving.seconds > seconds
            vote = self._poll.after_step(Vote(stop=bool(self._stop), save=overdue))
            if vote.stop:
                self._interrupted = True
                return
            if vote.save or (steps and self._step % steps == 0):
                self._save()

    def record(self, figures: dict[str, float]) -> float:
        stats = self._worker.optimizer.stats()
        self._length = Length(stats.step_length, stats.gain) if stats.step_length else None
        if self._place.is_leader:
            part = self._gains.rows.get(f"worker-{self._place.worker}", 0) / max(1, self._gains.total_rows)
            self._curves.add(self._worker.name, self._step, figures | {"worker/part_of_the_work": part})
        about = {
            "center/live_workers": self._place.workers,
            "center/throughput_over_fastest": self._poll.throughput_over_fastest,
            "center/step_length": stats.step_length,
            "center/gain": stats.gain,
        }
        self._plot(self._reached(), {name: figure for name, figure in about.items() if figure})
        return figures["speed/samples_per_second"] * self._poll.total_speed

    def has_work(self) -> bool:
        return self._scores.ending(self._totals.batches) is None

    def _conclude(self) -> Summary:
        worker, ending = self._worker, self._scores.ending(self._totals.batches)
        is_saved = True
        if not self._totals.finished:
            worker.optimizer.finish()
            since = self._best.evaluations_since
            self._validate()
            if ending == "stopped_early":  # a gain from the last exchange must not make a rerun train on
                self._best.evaluations_since = since
            self._totals.finished = True
            is_saved = self._save()
        if self._best.center is None:
            raise DivergedError(RUINED)
        assert ending is not None
        test, totals = self._evaluate(self._best.center, "test")
        self._scores.record_test(test, self._reached())
        if self._scores.is_export_ruined():
            raise DivergedError(RUINED)
        # Without the last checkpoint, the result is only in memory, and is worth waiting for.
        patience = 0.0 if is_saved else self._config.exchange.timeout
        gather = partial(self._ranks.gather, doing="exporting the model")
        write_patiently(partial(self._export, self._best.center, totals), patience, gather, lambda: self._stop)
        summary = self._summarise(ending)
        if self._ranks.rank == 0:
            show_result(self._curves, summary, self._folder / "model")
        return summary

    def _export(self, center: Tensor, test_totals: dict[str, Tensor]) -> None:
        if self._place.worker == 0:
            target = atomic_folder(self._folder / "model") if self._place.is_leader else nullcontext()
            with writing(f"the model to {self._folder}"), target as folder:
                self._worker.export(center, folder, test_totals)

    def _validate(self) -> None:
        self._worker.controls.catch_up()
        center = self._worker.center()
        metrics, _ = self._evaluate(center, "val")
        if self._scores.record_validation(metrics, center, self._reached()) and metrics and self._place.worker == 0:
            self._checkpoints.save_best(self._state())

    def _evaluate(self, center: Tensor, split: Split) -> tuple[dict[str, float], dict[str, Tensor]]:
        """Each worker measures its share of the rows, and all arrive at the same metrics and totals."""
        task, place = self._worker.task, self._place
        if not (size := task.size(split)):
            return {}, {}
        own = self._worker.measure(center, split, torch.arange(size).tensor_split(place.workers)[place.worker])
        totals = add_up(own if place.is_leader else {}, self._ranks)
        return self._worker.metrics(totals, size), totals

    def _reached(self) -> Totals:
        return Totals(self._totals.batches, self._step, self._totals.samples)

    def _plot(self, at: Totals, figures: dict[str, float]) -> None:
        if self._ranks.rank == 0:
            self._curves.add("center", at.steps, figures)

    def _state(self) -> dict[str, Any]:
        self._update_totals()
        return self._worker.state_dict() | {"step": self._step}

    def _save(self) -> bool:
        self._worker.controls.catch_up()
        is_saved = self._checkpoints.save(self._state(), final=self._totals.finished)
        self._since_saving.restart()
        return is_saved

    def _update_totals(self) -> None:
        sent = self._worker.optimizer.stats().bytes_sent
        self._totals.seconds = self._earlier.seconds + self._timer.seconds
        self._totals.bytes_sent = self._earlier.bytes_sent + sent * self._place.workers

    def _summarise(self, status: Status, error: str | None = None) -> Summary:
        self._update_totals()
        totals = self._totals
        summary = self._scores.summary(
            status,
            self._reached(),
            workers=totals.workers or self._place.workers,
            resumed_from_step=self._resumed_from,
            seconds=totals.seconds,
            bytes_sent=totals.bytes_sent,
            error=error,
            **self._gains.figures(),
        )
        if self._ranks.rank == 0:
            summary.write(self._folder)
        return summary
