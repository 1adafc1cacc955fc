"""The trainer on a center server: its share of the job, with the job's settings, checkpoints and exports."""

import json
import logging
import shutil
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from easgd.exchange.client.connector import DriverConnector
from easgd.exchange.client.driver import Driver
from easgd.leasing.dispatcher import Assignment
from easgd.leasing.exports import has_frozen_weights
from easgd.leasing.share import Hooks, JobShare, say_what_differs
from easgd.protocol import messages as m
from easgd.reporting.summary import Summary
from easgd.tasks import Split
from easgd.training.checkpoints import Checkpoints
from easgd.training.jobs.plan import JOB_SETTINGS, proposed_plan
from easgd.training.loop import train
from easgd.training.progress import Progress
from easgd.training.worker import Worker
from easgd.util.clock import Timer
from easgd.util.disk import writing
from easgd.util.errors import DivergedError, ExchangeError
from easgd.util.files import atomic_folder
from easgd.util.signals import StopRequest

logger = logging.getLogger("easgd")

LEAVE_SECONDS = 10.0
LOCAL_KEYS = ("optimizer.", "gradient.")


def job_settings(worker: Worker) -> dict[str, str]:
    """Those that all workers of a center must share."""
    return {key: json.dumps(value) for key, value in worker.config.identity_settings().items()}


def local_settings(worker: Worker) -> dict[str, str]:
    """Those of the local step that a worker neither takes from the job nor must share with it."""
    settings = worker.config.flat().items()
    return {key: json.dumps(value) for key, value in settings if key.startswith(LOCAL_KEYS) and key not in JOB_SETTINGS}


class LeasedJob:
    def __init__(
        self, worker: Worker, driver: Driver | None, checkpoints: Path, progress: Progress, is_host: bool = False
    ) -> None:
        self._worker = worker
        self._driver = driver
        self._progress = progress
        self._is_host = is_host
        config, on_its_own = worker.config, replace(worker.place, worker=0, leaders=(0,))
        self._checkpoints = Checkpoints(checkpoints, worker.place.ranks, config.checkpoint.keep, on_its_own)
        connector = DriverConnector(driver, worker.task.fingerprint(), job_settings(worker), offers_template=True)
        worker.couple(server=connector, timeout=config.exchange.timeout)
        worker.controls.compare(local_settings(worker), only=True)
        self._island = worker.controls.options.island
        membership = {}
        if resumed := self._checkpoints.resume(worker.identity()):
            worker.load_state_dict(
                resumed.state, own=True, set_elsewhere=JOB_SETTINGS if config.exchange.address else ()
            )
            membership = resumed.state.get("membership", {})
            worker.stream.resize(membership.get("batch_size", resumed.state["settings"]["train.batch_size"]))
            logger.info("%s resumes at its step %d", worker.name, worker.counts.steps)
        hooks, sizes = Hooks(self._follow, worker.stream.rows, self._evaluate, self._export), config.train
        self._share = JobShare(
            worker.controls, driver, proposed_plan(worker), hooks, sizes.batch_size, worker.batches_per_step
        )
        if not config.exchange.address:  # the center would end with this worker, and its disk may be full too
            self._share.disk_patience = config.exchange.timeout
        worker.states.register("membership", self._share)
        if membership:
            self._share.load_state_dict(membership)
        self._since_saving = Timer()
        self._has_joined = False

    @property
    def has_retired(self) -> bool:
        return self._share.retires

    @property
    def wait_seconds(self) -> float:
        return self._share.wait_seconds

    def join(self) -> None:
        self._worker.controls.join()
        self._share.follow_plan()
        self._has_joined = True

    def run(self, stop: StopRequest) -> Summary | None:
        """The job's summary, or None if this worker was stopped before the end."""
        self._stop = stop
        try:
            train(self._worker, self, self._progress)
        except ExchangeError as error:
            is_saved = False
            with suppress(ExchangeError):  # an island that has lost a rank cannot
                is_saved = self._worker.place.ranks.is_whole and self._island.ranks.is_whole and self._save()
            if is_saved:
                raise ExchangeError(f"{error} This worker has saved a checkpoint; the same command resumes.") from None
            raise
        if summary := self._share.summary:
            self._save(is_final=True)
            return summary
        if self._driver and not self.has_retired:  # after a signal, there is little time
            self._driver.give_up_after(LEAVE_SECONDS)
        if self._island.decide("leaving", lambda: self._driver and self._driver.is_responsive()):
            with suppress(ExchangeError, DivergedError):
                self._worker.optimizer.finish()
        self._save()
        return None

    def export_whole(self, folder: Path) -> bool:
        """After the job, if the center's export lacks frozen weights: write a whole one. Returns whether it did."""
        worker = self._worker
        if not (worker.task.saves_frozen_weights() and has_frozen_weights(worker.layout)):
            return False
        target = atomic_folder(folder) if worker.place.is_leader else nullcontext()
        with writing(f"the whole model to {folder}"), target as fresh:
            worker.export(self._share.final_center(), fresh, {})
            if fresh and (folder / "pictures").is_dir():
                shutil.copytree(folder / "pictures", fresh / "pictures")
        return True

    def assignments(self) -> Iterator[Assignment]:
        for assignment in self._share.assignments(self._stop):
            yield assignment
            self._share.note_trained()
            if self._island.decide("training", self._is_checkpoint_due):
                self._save()

    def _is_checkpoint_due(self) -> bool:
        every = self._worker.config.checkpoint
        overdue = every.every_seconds and self._since_saving.seconds > every.every_seconds
        return bool(overdue or (every.every_steps and self._worker.counts.steps % every.every_steps == 0))

    def record(self, figures: dict[str, float]) -> float:
        return self._share.record(figures)

    def _follow(self, plan: m.Plan) -> None:
        config = self._worker.config
        for key, value in say_what_differs(self._share.plan, plan, self._has_joined).items():
            if key in JOB_SETTINGS:
                section, _, name = key.rpartition(".")
                setattr(getattr(config, section) if section else config, name, json.loads(value))
        self._worker.stream.resize(plan.batch_size)
        self._worker.stream.reorder(config.seed, plan.has_lazy_order)

    def _evaluate(self, center: Tensor, export_to: Path | None) -> dict[str, float]:
        worker = self._worker
        split: Split = "test" if export_to else "val"
        totals = worker.measure(center, split, torch.arange(size := worker.task.size(split)), self._share.beat)
        if export_to:
            worker.export(center, export_to, totals)
        return worker.metrics(totals, size) if size else {}

    def _export(self, center: Tensor, folder: Path) -> None:
        self._worker.export(center, folder, {})

    def _save(self, is_final: bool = False) -> bool:
        """It holds this worker's copy of the center. The last one beside a hosted center holds the center itself."""
        self._since_saving.restart()
        return self._checkpoints.save(self._worker.state_dict(fetch_center=is_final and self._is_host))
