"""A `Trainer` as one machine of a center's job."""

import logging
import math
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import partial
from numbers import Real
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, SequentialSampler
from transformers import DefaultFlowCallback, get_scheduler
from transformers.trainer import TRAINING_ARGS_NAME, _is_peft_model
from transformers.trainer_pt_utils import LengthGroupedSampler

from easgd.integrations import folders, refusals
from easgd.integrations.flow import JobFlow, JobSchedule
from easgd.integrations.identity import adapter_settings
from easgd.integrations.island import TrainerIsland
from easgd.integrations.rows import data_digests
from easgd.integrations.stream import NumberedStream
from easgd.integrations.training import Training
from easgd.leasing.sampler import ElasticSampler
from easgd.util.files import write_json

logger = logging.getLogger("easgd")

ENDLESS = 2**40
# These are about the machine that evaluates, and not about the center.
TIMINGS = ("runtime", "_per_second", "model_preparation_time")
LOADER_OPTIONS = ("collate_fn", "pin_memory", "worker_init_fn")
WORKER_OPTIONS = ("num_workers", "persistent_workers", "multiprocessing_context", "prefetch_factor")


class _Sampler(ElasticSampler):
    _has_pure_export = True

    @property
    def steps_per_epoch(self) -> int:
        return self._plan.per_epoch

    @property
    def evaluated_at(self) -> int:
        return self._share.evaluated_at


class LeasedTraining(Training):
    def __init__(self, trainer: Any, options: Mapping[str, Any], island: TrainerIsland) -> None:
        super().__init__(trainer, options, island)
        self._place = place = island.place
        folder = folders.claim(trainer.args.output_dir) if place.is_leader else None
        trainer.args.output_dir = place.ranks.gather(folder and str(folder), "choosing a folder")[0]
        self._replaced: tuple[int, Any] | None = None
        self._ignored_data_skip = trainer.args.ignore_data_skip
        trainer.args.ignore_data_skip = True  # a center knows which rows are left
        if place.kind:
            trainer.accelerator.prepare_data_loader = partial(_keep_whole, trainer.accelerator.prepare_data_loader)

    def checkpoint_to_resume(self, asked: str | bool | None) -> str | bool | None:
        """A machine that has none simply joins, so one script serves for every start."""
        return folders.newest_checkpoint(self.trainer.args.output_dir) if asked is True else asked

    def loop_sizes(self, values: tuple[Any, ...]) -> tuple[Any, ...]:
        """`Trainer` must not end an epoch or the run by its own count."""
        _, _, examples, samples, batch_size, _, max_steps = values
        batches = ENDLESS * self.trainer.args.gradient_accumulation_steps
        return sys.maxsize, ENDLESS, examples, samples, batch_size, batches, max_steps

    def begin(self, loader: Any, max_steps: int, checkpoint: str | None) -> Iterator[Any]:
        trainer, loader = self.trainer, getattr(loader, "whole", getattr(loader, "base_dataloader", loader))
        refusals.check_scheduler(trainer.lr_scheduler)
        names: tuple[str, ...] = LOADER_OPTIONS
        if isinstance(dataset := loader.dataset, IterableDataset):
            dataset = NumberedStream(dataset, lambda: self._sampler.note_busy())
            order: dict[str, Any] = {"rows": None, "steps": max_steps}
        else:
            names, order = names + WORKER_OPTIONS, self._order_of(loader)
        # A subclass may have built its loader with another batch size than the arguments'.
        self._batch_size = getattr(loader.batch_sampler, "batch_size", trainer._train_batch_size)
        digests = data_digests(training=loader.dataset, evaluation=trainer.eval_dataset)
        self.couple(digests.inexact)
        self._sampler = self._join(order, digests.exact, checkpoint)
        trainer.job_steps_per_epoch = self._sampler.steps_per_epoch

        def follow_job() -> JobSchedule:
            schedule = trainer.lr_scheduler = trainer.callback_handler.lr_scheduler = self._job_schedule(max_steps)
            return schedule

        flow = JobFlow(trainer, self._sampler, follow_job)
        callbacks = trainer.callback_handler.callbacks
        place = next((index for index, c in enumerate(callbacks) if isinstance(c, DefaultFlowCallback)), None)
        if place is None:
            raise refusals.refusal("its callbacks without DefaultFlowCallback", "that one follows the job's progress")
        self._replaced, callbacks[place] = (place, callbacks[place]), flow
        return self._batches(DataLoader(dataset, batch_sampler=self._sampler, **{n: getattr(loader, n) for n in names}))

    def planned_samples(self, by_the_arguments: int) -> int:
        trainer = self.trainer
        rows = self._batch_size * trainer.args.gradient_accumulation_steps * self._place.ranks.size
        return int(rows * trainer.state.max_steps)

    def note_loss(self, loss: Tensor) -> None:
        self._sampler.report(loss=loss)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        with self.holding_center(), self._ending_the_job_on_a_stop() if self.is_running else nullcontext():
            yield

    @contextmanager
    def checkpointing(self) -> Iterator[None]:
        """With this machine's copy of the center, since a download would hold training up."""
        state, args = self.trainer.state, self.trainer.args
        is_best = self._sampler.summary and args.load_best_model_at_end
        state.best_global_step = state.global_step if is_best else None
        job_state = Path(args.output_dir, f"checkpoint-{state.global_step}", folders.JOB_STATE)
        if self._place.is_leader:
            job_state.unlink(missing_ok=True)
        with self.holding_center(self.controls.holding(self.controls.own_center()) if self.is_running else None):
            yield
        self._place.ranks.gather(None, "saving")  # each rank writes a file
        if self._place.is_leader:
            write_json(job_state, self._sampler.state_dict())

    def finish(self) -> None:
        super().finish()
        self.trainer.state.max_steps = self.trainer.state.global_step  # until now it was an estimate

    def close(self) -> None:
        super().close()
        trainer = self.trainer
        trainer.args.ignore_data_skip = self._ignored_data_skip
        if self._place.kind:
            del trainer.accelerator.prepare_data_loader
        if self._replaced:
            trainer.callback_handler.callbacks[self._replaced[0]] = self._replaced[1]
        if isinstance(trainer.lr_scheduler, JobSchedule):
            trainer.lr_scheduler = trainer.callback_handler.lr_scheduler = trainer.lr_scheduler.scheduler

    def _order_of(self, loader: Any) -> dict[str, Any]:
        args, sampler = self.trainer.args, getattr(loader.batch_sampler, "sampler", None)
        if isinstance(sampler, LengthGroupedSampler):
            logger.warning("Batches are not grouped by length, since the center leases rows in random order.")
        else:
            refusals.check_sampler(loader)
        budget = {"steps": args.max_steps} if args.max_steps > 0 else {"epochs": float(args.num_train_epochs)}
        return budget | {"rows": len(loader.dataset), "shuffle": not isinstance(sampler, SequentialSampler)}

    def _join(self, order: dict[str, Any], digests: dict[str, str], checkpoint: str | None) -> _Sampler:
        trainer, args = self.trainer, self.trainer.args
        best = args.metric_for_best_model if args.load_best_model_at_end else None
        return _Sampler(
            self.optimizer,
            batch_size=self._batch_size,
            accumulate=args.gradient_accumulation_steps,
            seed=args.seed if args.data_seed is None else args.data_seed,
            evaluate=None if args.eval_strategy == "no" else self._evaluate,
            evaluate_every=int(trainer.state.eval_steps) if args.eval_strategy == "steps" else None,
            best=best and best.removeprefix("eval_"),
            maximize=bool(args.greater_is_better),
            export=self._export,
            must_match=adapter_settings(trainer.model) | digests,
            settings={
                "learning_rate": max(self._peak_rates()),
                "lr_scheduler_type": args.lr_scheduler_type.value,
                "lr_scheduler_kwargs": args.lr_scheduler_kwargs or {},
                "warmup_steps": float(args.warmup_steps),
            },
            resume=folders.read_job_state(checkpoint),
            **order,
        )

    def _peak_rates(self) -> list[float]:
        return [float(group.get("initial_lr", group["lr"])) for group in self.optimizer.param_groups]

    def _job_schedule(self, own_steps: int) -> JobSchedule:
        """A scheduler that the user has built keeps its shape, and is stretched over the job."""
        trainer, job, steps = self.trainer, self._sampler.settings, self._sampler.total_steps
        scale = job["learning_rate"] / (max(rates := self._peak_rates()) or 1.0)
        for group, rate in zip(self.optimizer.param_groups, rates, strict=True):
            group["initial_lr"], group["lr"] = scale * rate, scale * group["lr"]
        if not trainer._created_lr_scheduler:
            own = trainer.lr_scheduler
            own = own.scheduler if isinstance(own, JobSchedule) else own
            own.base_lrs = self._peak_rates()
            return JobSchedule(own, own_steps)
        for group in self.optimizer.param_groups:
            group["lr"] = group["initial_lr"]
        warmup = int(job["warmup_steps"]) if job["warmup_steps"] >= 1 else math.ceil(job["warmup_steps"] * steps)
        scheduler = get_scheduler(job["lr_scheduler_type"], self.optimizer, warmup, steps, job["lr_scheduler_kwargs"])
        return JobSchedule(scheduler, steps)

    def _batches(self, loader: DataLoader[Any]) -> Iterator[Any]:
        """One iterator for all of `Trainer`'s epochs, so that none of them drops a batch that was fetched ahead."""
        while not self._sampler.finished:
            for batch in loader:
                self._pass_on_evaluations()
                yield batch
        self.is_running = False
        self.trainer.state.epoch = self._sampler.epoch  # other machines may have taken the last steps
        if self._sampler.retired:
            logger.warning("The job's owner has retired this machine. It keeps the center as it is now.")
        elif self._sampler.summary and self._sampler.summary.status == "stopped_early":
            logger.warning("The job was ended before its budget, by its owner or by a callback.")
        self._pass_on_evaluations()
        self.trainer.control.should_training_stop = True

    def _evaluate(self) -> dict[str, float]:
        """The center has asked for it, and the model holds the center."""
        trainer, sampler = self.trainer, self._sampler
        self._pass_on_evaluations()
        steps_per_unit = sampler.steps_per_epoch if trainer.args.eval_strategy == "epoch" else 1
        if sampler.evaluated_at < trainer.args.eval_delay * steps_per_unit:
            return {}
        with self.holding_center(nullcontext()), self._logging_at(sampler.evaluated_at):
            metrics = trainer.evaluate()
        trainer._determine_best_metric(metrics, None)
        if not math.isfinite(metrics.get("eval_loss", 0.0)):  # the center would take its weights for ruined
            logger.warning("eval_loss is %s, as it is when a batch has no labelled token", metrics.pop("eval_loss"))
        return {
            name.removeprefix("eval_"): float(value)
            for name, value in metrics.items()
            if name.startswith("eval_") and isinstance(value, Real) and not name.endswith(TIMINGS)
        }

    def _pass_on_evaluations(self) -> None:
        """Other machines' evaluations reach this one's log and callbacks as if they were its own."""
        trainer, best = self.trainer, self.trainer.args.metric_for_best_model
        for evaluation in self._sampler.take_evaluations():
            if evaluation.worker != self._sampler.worker_id and evaluation.metrics:
                figures = ({best.removeprefix("eval_"): math.nan} if best else {}) | evaluation.metrics
                with self._logging_at(evaluation.batches):
                    trainer.log(metrics := {f"eval_{name}": value for name, value in figures.items()})
                with self._ending_the_job_on_a_stop():
                    handler = trainer.callback_handler
                    trainer.control = handler.on_evaluate(trainer.args, trainer.state, trainer.control, metrics)
                trainer._determine_best_metric(metrics, None)

    @contextmanager
    def _logging_at(self, job_step: int) -> Iterator[None]:
        """An evaluation belongs to the step at which its center was taken, wherever this machine is by now."""
        state = self.trainer.state
        now = state.epoch
        state.epoch = job_step / self._sampler.steps_per_epoch
        try:
            yield
        finally:
            state.epoch = now

    @contextmanager
    def _ending_the_job_on_a_stop(self) -> Iterator[None]:
        """A stop that follows an evaluation is about the model, and so is for all. Any other is this machine's."""
        was_stopping = self.trainer.control.should_training_stop
        yield
        if self.trainer.control.should_training_stop and not was_stopping:
            self.trainer.control.should_training_stop = False
            self._sampler.end_job()

    def _export(self, folder: Path) -> None:
        with self.holding_center(nullcontext()):
            self.trainer.save_model(str(folder), _internal_call=True)
        if _is_peft_model(self.trainer.model):  # by default it adds frozen embeddings that were resized
            weights = self.island.whole_weights()
            if self._place.is_leader:
                self.trainer.model.save_pretrained(str(folder), state_dict=weights, save_embedding_layers=False)
        (folder / TRAINING_ARGS_NAME).unlink(missing_ok=True)  # a pickle, and one that may hold a Hub token


def _keep_whole(prepare: Callable[..., Any], loader: Any, *args: Any, **kwargs: Any) -> Any:
    """Accelerate shares a loader's rows out among the ranks for good. In an island, the sampler does that."""
    prepared = prepare(loader, *args, **kwargs)
    prepared.whole = loader
    return prepared
