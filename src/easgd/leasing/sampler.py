"""`ElasticSampler`: the rows that a center leases to this worker, as a `DataLoader`'s batch sampler."""

import json
import logging
import math
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import yaml
from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import Sampler

from easgd.data.shuffle import LazyShuffle, derive_seed
from easgd.exchange.client.connector import AddressConnector, DriverConnector
from easgd.leasing.dispatcher import Assignment
from easgd.leasing.exports import label_export, save_center
from easgd.leasing.liveness import reporting_forward_passes
from easgd.leasing.schedule import Follower
from easgd.leasing.share import Hooks, JobShare, say_what_differs
from easgd.optim.controls import Controls
from easgd.optim.meter import Meter
from easgd.optim.optimizer import ElasticOptimizer
from easgd.protocol import messages as m
from easgd.reporting.scoreboard import warn_if_missing
from easgd.reporting.summary import Summary
from easgd.util.checks import require
from easgd.util.clock import Timer
from easgd.util.errors import ExchangeError, UsageError

logger = logging.getLogger("easgd")

RECORD_EVERY_STEPS = 10
MAX_STEPS_AHEAD = 512
"""More than any `DataLoader` fetches ahead."""
LONG_STEP_SECONDS = 5.0
STATE_FORMAT = 1


class ElasticSampler(Sampler[list[int]]):
    """Shares one job's data among all workers of a center. Fast workers get more, and a lost one's rows go out again.

    Building it joins the job, so do that once the model is on its device and any saved state is loaded::

        sampler = ElasticSampler(optimizer, len(dataset), batch_size=16, epochs=3)
        loader = DataLoader(dataset, batch_sampler=sampler)
        while not sampler.finished:
            for batch in loader:
                sampler.advance(scheduler)
                ...
                optimizer.step()
                sampler.report(loss=loss)

    Afterwards the model holds the job's final center, which is the same on every worker. The job's first worker sets
    its budget, order and evaluations. One of the job's steps is as many rows as that worker has in a step.

    Args:
        optimizer: It must have a `server`. Each of its steps tells the sampler that some rows have been trained on.
        rows: The length of the data set. With None, the rows count up from 0 without end, and `steps` is needed.
        batch_size: This worker's own. In an island it is each rank's, and the ranks split every step's rows.
        epochs: Passes over the data by all workers together. It may be a fraction.
        steps: In place of `epochs`: the job's steps.
        accumulate: Batches in each of this worker's steps. Every step gets exactly that many.
        shuffle: Whether each epoch has a random order of its own, which follows from `seed`.
        evaluate: Returns figures by name. The center asks one worker at a time, whose model meanwhile holds the center.
        evaluate_every: In the job's steps. Default: each epoch. The last center is always evaluated.
        best: The figure that picks the final center among those evaluated. Default: the last one is final.
            If `evaluate` gives no such figure, the last one is final too, and the workers and the center warn of it.
        maximize: Whether more of that figure is better.
        export: Saves the model, which holds the final center, in the given folder. The center gets those files.
            Default: the trained tensors by name, in model.safetensors, or in trained.safetensors if others are frozen.
        must_match: Values by name. A worker whose values differ from the job's is refused.
        settings: Values by name, such as a learning rate. The first worker's become every worker's `settings`.
        resume: An earlier `state_dict()`. With it, a worker can restore the job's progress to a center that lost it.
    """

    _has_pure_export = False
    """Whether `export` only writes its folder, and so may be run on other weights than the final ones."""

    def __init__(
        self,
        optimizer: ElasticOptimizer,
        rows: int | None,
        batch_size: int,
        *,
        epochs: float | None = None,
        steps: int | None = None,
        accumulate: int = 1,
        shuffle: bool = True,
        seed: int = 0,
        evaluate: Callable[[], Mapping[str, float]] | None = None,
        evaluate_every: int | None = None,
        best: str | None = None,
        maximize: bool = False,
        export: Callable[[Path], None] | None = None,
        must_match: Mapping[str, Any] | None = None,
        settings: Mapping[str, Any] | None = None,
        resume: Mapping[str, Any] | None = None,
    ) -> None:
        optimizer = getattr(optimizer, "optimizer", optimizer)  # as Accelerate and Lightning wrap it
        self._controls = Controls(optimizer)
        connector = _unused_connector(self._controls)
        _check_sizes(rows, epochs, steps, batch_size=batch_size, accumulate=accumulate, evaluate_every=evaluate_every)
        if resume and resume["format_version"] > STATE_FORMAT:
            raise UsageError(f"this sampler's state has format {resume['format_version']}; upgrade easgd")
        self._rows = rows
        self._accumulate = accumulate
        self._evaluate = evaluate
        self._export = export
        self._island = island = self._controls.options.island
        if len(set(island.poll("building its sampler", lambda: (rows, batch_size, accumulate)))) > 1:
            raise UsageError("the ranks of an island must give their samplers the same rows, batch_size and accumulate")
        step_rows = batch_size * accumulate * island.size
        job_batch_size = (resume or {}).get("batch_size", step_rows)
        per_epoch = math.ceil(rows / job_batch_size) if rows else steps or 1
        budget = steps or math.ceil((epochs or 0) * per_epoch)
        proposed = {"epochs": epochs, "steps": steps, "shuffle": shuffle, "seed": seed, **(settings or {})}
        self._plan = m.Plan(
            budget=budget,
            per_epoch=per_epoch,
            evaluate_every=(evaluate_every or per_epoch) if evaluate else budget,
            metric=m.escaped(best or ""),
            maximize=maximize,
            patience=None,
            settings=_as_json(proposed),
            config=yaml.safe_dump({"train": json.loads(json.dumps(proposed)) | {"batch_size": job_batch_size}}),
            has_lazy_order=True,
            batch_size=job_batch_size,
            batches_per_step=1.0,
            has_epochs=rows is not None,
        )
        self.summary: Summary | None = None
        """The center's, once the job has ended."""
        self.retired = False
        """The job's owner has asked this worker to leave, and it has."""
        self._has_joined = False
        self._followers: dict[int, Follower] = {}

        driver = island.lead("joining the job", lambda: connector.dial(self._controls.options.timeout))
        self.worker_id = island.decide("joining the job", lambda: driver.client.session.worker if driver else "")
        hooks = Hooks(self._follow, self._rows_of, self._judge, self._export_center if self._has_pure_export else None)
        self._share = JobShare(self._controls, driver, self._plan, hooks, step_rows, batches=1)
        self._share.wants_final_center = True
        self._share.validates = evaluate is not None
        self._share.hear_of_evaluations((resume or {}).get("evaluations_from", 0))
        if resume and "past" in resume:
            self._share.load_state_dict(dict(resume))
        try:
            data = f"{rows} rows" if rows else "a stream"
            self._controls.join(DriverConnector(driver, data, _as_json(must_match or {}), self._has_pure_export))
        except BaseException:
            if driver:
                driver.close()
            raise
        self._controls.stay_in_job()
        self._share.follow_plan()
        self._has_joined = True
        self._steps_at_joining = self._plan.budget
        self._meter = Meter(optimizer, self._share.clock)
        self._timer = Timer(self._share.clock)
        self._steps = 0
        self._steps_at_last_end = -1
        self._busy_at = self._busy_seconds()
        optimizer.register_step_post_hook(self._note_step)

    @property
    def finished(self) -> bool:
        """The job has ended, or this worker is `retired`. The model holds the center."""
        return self.summary is not None or self.retired

    @property
    def progress(self) -> float:
        """How far the job is at this worker's next step, from 0 to 1."""
        return 1.0 if self.summary and self.summary.status == "completed" else self._share.progress

    @property
    def total_steps(self) -> int:
        """The job's, for building a scheduler."""
        return self._plan.budget

    @property
    def revision(self) -> int:
        """It rises whenever the job's owner changes the budget or `settings`."""
        return self._plan.revision

    @property
    def epoch(self) -> float:
        return self.progress * self._plan.budget / self._plan.per_epoch

    @property
    def settings(self) -> dict[str, Any]:
        return {key: json.loads(value) for key, value in self._plan.settings.items()}

    def advance(self, scheduler: LRScheduler, steps: int | None = None) -> None:
        """In place of `scheduler.step()`, before each step. It was built for `steps`, by default `total_steps`.

        If the job's budget changes after joining, the schedule is stretched over the new one.
        """
        steps = steps or self._steps_at_joining
        if not isinstance(scheduler, LRScheduler):
            scheduler = getattr(scheduler, "scheduler", scheduler)  # as Accelerate wraps it
        if id(scheduler) not in self._followers:
            self._followers[id(scheduler)] = Follower(scheduler)
        self._followers[id(scheduler)].move_to(min(int(self.progress * steps), steps - 1), self.revision)

    def report(self, **figures: Tensor | float) -> None:
        """Such as `loss`, for this worker's curves at the center. It does not wait for the device."""
        self._meter.add_figures(figures)
        self.note_busy()

    def note_busy(self) -> None:
        """Call it now and then within a step that may outlast the center's `--absence`, as `report` does."""
        if self._busy_seconds() - self._busy_at > LONG_STEP_SECONDS:
            self._share.note_held_up()

    def take_evaluations(self) -> list[m.Evaluation]:
        """The job's, whichever worker made them, since the last call. Each has `batches`, `worker` and `metrics`."""
        news = self._share.evaluations
        return [news.popleft() for _ in range(len(news))]

    def end_job(self) -> None:
        """Stop early, for all workers. Go on until `finished`. To leave the job to the others, finish the optimizer."""
        self._share.ends_job = True

    def state_dict(self) -> dict[str, Any]:
        share = self._share
        return {"format_version": STATE_FORMAT, "evaluations_from": share.evaluations_from, **share.state_dict()}

    def __iter__(self) -> Iterator[list[int]]:
        """It may end before the job does, so that the batches that a `DataLoader` has fetched ahead get their steps."""
        _refuse_sharding_by(sys._getframe(1).f_locals.get("self"))
        if self.finished:
            return
        share = self._share
        if share.untrained and self._steps == self._steps_at_last_end:
            raise self._missing_steps()
        steps_before = self._steps
        for assignment in list(share.untrained):  # the loop has dropped them
            yield from self._batches(assignment)
        for assignment in share.assignments():
            if len(share.untrained) > MAX_STEPS_AHEAD:
                raise self._missing_steps()
            yield from self._batches(assignment)
        self._steps_at_last_end = steps_before
        if (summary := share.summary) and not share.untrained:
            self._conclude(summary)
        elif share.retires and not share.untrained:
            self._controls.finish_in_place()
            self.retired = True
            logger.info("%s has retired, as the job's owner asked", self.worker_id)

    def _batches(self, assignment: Assignment) -> Iterator[list[int]]:
        rows = torch.cat(list(assignment.batches))
        island = self._island
        # The last step of an epoch may have fewer rows than batches. Some then come twice.
        rows = rows[torch.arange(max(len(rows), count := self._accumulate * island.size)) % len(rows)]
        return (batch.tolist() for batch in rows.tensor_split(count)[island.rank :: island.size])

    def _missing_steps(self) -> UsageError:
        return UsageError(
            f"the sampler expects an optimizer step after every {self._accumulate} batch(es), but the loop takes "
            "fewer; give the sampler the loop's `accumulate`"
        )

    def _conclude(self, summary: Summary) -> None:
        if summary.error:
            self._controls.abandon()
            raise ExchangeError(summary.error)
        if not self._steps:
            logger.warning(
                "This center's job had no data left. `easgd control` extends it; a new job needs another --dir."
            )
        warn_if_missing(self._plan.metric, summary.metrics.get("val", {}))
        self._controls.finish_with(self._share.final_center())
        self.summary = summary

    def _note_step(self, *_: object) -> None:
        before = self._busy_at
        self._busy_at = self._busy_seconds()
        self._meter.add_step(self._share.note_trained(), self._busy_at - before)
        self._steps += 1
        if self._steps % RECORD_EVERY_STEPS == 0:
            self._share.record(self._meter.read(self._share.wait_seconds))

    def _busy_seconds(self) -> float:
        return self._timer.seconds - self._share.wait_seconds - self._share.evaluation_seconds

    def _follow(self, plan: m.Plan) -> None:
        say_what_differs(self._plan, plan, self._has_joined)
        self._plan = plan

    def _rows_of(self, number: int) -> Tensor:
        size = self._plan.batch_size
        settings = self.settings
        if self._rows is None:
            return torch.arange(number * size, (number + 1) * size)
        epoch, position = divmod(number, self._plan.per_epoch)
        if not settings["shuffle"]:
            return torch.arange(position * size, min(self._rows, (position + 1) * size))
        generator = torch.Generator().manual_seed(derive_seed(settings["seed"], "epoch", epoch))
        return LazyShuffle(self._rows, size, generator)[position]

    def _judge(self, center: Tensor, export_to: Path | None) -> dict[str, float]:
        if export_to:
            self._export_center(center, export_to)
            return {}
        with self._controls.holding(center), reporting_forward_passes(self._share.beat):
            metrics = {name: float(value) for name, value in self._evaluate().items()} if self._evaluate else {}
        if metrics:
            warn_if_missing(self._plan.metric, m.finite(metrics))
        return metrics

    def _export_center(self, center: Tensor, folder: Path) -> None:
        with self._controls.holding(center), reporting_forward_passes(self._share.beat):
            if self._export:
                self._export(folder)
            else:
                save_center(folder / "model.safetensors", self._controls.layout, center, self._island)
        label_export(folder, "easgd.ElasticSampler")


def _unused_connector(controls: Controls) -> AddressConnector:
    if controls.has_started:
        raise UsageError("build the sampler before the optimizer's first step, and only one for each optimizer")
    if not isinstance(connector := controls.connector, AddressConnector):
        raise UsageError(
            "ElasticSampler needs an optimizer with server='host:port', or EASGD_SERVER as `easgd launch` sets it; "
            "over the all-reduce, use DistributedSampler"
        )
    return connector


def _refuse_sharding_by(caller: object) -> None:
    """Accelerate's wrapper keeps one batch in every few, and the sampler would count the others as trained on."""
    if type(caller).__name__ == "BatchSamplerShard":
        raise UsageError("the sampler already gives each rank its own rows, so leave its DataLoader out of `prepare`")


def _check_sizes(rows: int | None, epochs: float | None, steps: int | None, **counts: int | None) -> None:
    for name, count in (counts | {"rows": rows, "steps": steps}).items():
        require(count is None or (isinstance(count, int) and count > 0), name, count, "a whole number above 0")
    require(epochs is None or 0 < epochs < math.inf, "epochs", epochs, "above 0")
    if (epochs is None) == (steps is None) or not (rows or steps):
        raise UsageError("give either epochs or steps, and with rows=None, steps")


def _as_json(values: Mapping[str, Any]) -> dict[str, str]:
    return {key: json.dumps(value, sort_keys=True) for key, value in values.items()}
