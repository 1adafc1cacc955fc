"""When a machine of a center's job logs, saves and ends an epoch, and what its learning rate is."""

import math
from collections.abc import Callable
from typing import Any

from torch.optim.lr_scheduler import LRScheduler
from transformers import DefaultFlowCallback, ProgressCallback

from easgd.leasing.sampler import ElasticSampler


class JobSchedule:
    """Stands in for the scheduler, which the job's progress moves, and not this machine's steps."""

    def __init__(self, scheduler: LRScheduler, steps: int) -> None:
        self.scheduler, self.steps = scheduler, steps

    def step(self) -> None:
        pass

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["scheduler"], name)


class JobFlow(DefaultFlowCallback):
    """`global_step` counts this machine's steps, and `epoch` is the job's. The center decides when to evaluate."""

    def __init__(self, trainer: Any, sampler: ElasticSampler, follow_job: Callable[[], JobSchedule]) -> None:
        """`follow_job` gives the trainer a schedule for the job's present budget and rate."""
        self._trainer, self._sampler, self._follow_job = trainer, sampler, follow_job
        self._schedule, self._revision = follow_job(), sampler.revision
        self._first: tuple[int, float] | None = None
        self._epoch = trainer.state.epoch = sampler.epoch

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._sampler.revision != self._revision:
            self._schedule, self._revision, self._first = self._follow_job(), self._sampler.revision, None
        self._sampler.advance(self._schedule.scheduler, self._schedule.steps)
        self._first = self._first or (state.global_step, self._sampler.progress)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> Any:
        state.epoch, state.max_steps = self._sampler.epoch, self._estimate_steps(state)
        for callback in self._trainer.callback_handler.callbacks:
            if isinstance(callback, ProgressCallback) and callback.training_bar is not None:
                callback.training_bar.total = state.max_steps
        super().on_step_end(args, state, control)
        control.should_evaluate = False
        if int(state.epoch) > int(self._epoch) and self._sampler.progress < 1:
            control.should_epoch_stop, self._epoch = True, state.epoch
        return control

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> Any:
        super().on_epoch_end(args, state, control)
        control.should_evaluate = False
        control.should_save |= control.should_training_stop and args.save_strategy != "no"
        return control

    def _estimate_steps(self, state: Any) -> int:
        """How many this machine will have taken at the end. It stays ahead, since only the center ends the job."""
        step, progress = self._first or (0, 0.0)
        left, done = 1 - self._sampler.progress, self._sampler.progress - progress
        steps_left = left * (state.global_step - step) / done if done > 0 else left * self._sampler.total_steps
        return int(state.global_step + max(1, math.ceil(steps_left)))
