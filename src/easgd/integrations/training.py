"""What one call of an elastic `Trainer.train()` does on either exchange."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from easgd.integrations.identity import step_settings
from easgd.integrations.island import TrainerIsland
from easgd.optim.controls import Controls
from easgd.optim.optimizer import ElasticOptimizer


class _Optimizer(ElasticOptimizer):
    """A checkpoint has the center as its model. So it needs no elastic state, and any `Trainer` can resume from it."""

    def state_dict(self) -> dict[str, Any]:
        return self._local.optimizer.state_dict()


class Training:
    def __init__(self, trainer: Any, options: Mapping[str, Any], island: TrainerIsland) -> None:
        self.trainer, self.options, self.island = trainer, {**options, "island": island.place.group}, island
        self._local: Optimizer | None = None
        self.is_running = self.holds_center = False
        self.hooks_run: set[str] = set()
        self.steps = 0
        """Those that the elastic optimizer has taken."""

    def checkpoint_to_resume(self, asked: str | bool | None) -> str | bool | None:
        return asked

    def loop_sizes(self, values: tuple[Any, ...]) -> tuple[Any, ...]:
        return values

    def begin(self, loader: Any, max_steps: int, checkpoint: str | None) -> Any:
        """The optimizer and the scheduler are built and loaded. Returns the batches to train on."""
        raise NotImplementedError

    def planned_samples(self, by_the_arguments: int) -> int:
        """In `state.max_steps`. `Trainer` works its final speed out from them."""
        return by_the_arguments

    def note_loss(self, loss: Tensor) -> None:
        pass

    def after_loading_the_best(self) -> None:
        pass

    def couple(self, data: Mapping[str, str]) -> None:
        """Accelerate's wrapper stays the same object, since it unscales and clips through that.

        A machine whose digests of the `data` differ from the others' is warned.
        """
        trainer = self.trainer
        local = trainer.optimizer.optimizer
        self.optimizer = trainer.elastic_optimizer = _Optimizer(local, model=trainer.model, **self.options)
        self.controls, self._local, self.is_running = Controls(self.optimizer), local, True
        self.controls.count_from(trainer.state.global_step)
        self.controls.compare({**step_settings(trainer.args, trainer.model), **data})
        self.optimizer.register_step_post_hook(self._count_step)
        self._step_with(self.optimizer)

    @contextmanager
    def holding_center(self, how: AbstractContextManager[None] | None = None) -> Iterator[None]:
        if self.holds_center or not self.is_running:
            yield
            return
        self.holds_center = True
        try:
            with how or self.fresh_center():
                yield
        finally:
            self.holds_center = False

    def fresh_center(self) -> AbstractContextManager[None]:
        return self.optimizer.use_center()

    def evaluating(self) -> AbstractContextManager[None]:
        return self.holding_center()

    def checkpointing(self) -> AbstractContextManager[None]:
        return self.holding_center()

    def finish(self) -> None:
        """Make the last exchange, and leave the center in the model."""
        if self.is_running:
            self.controls.finish_in_place()
            self.is_running = False

    def close(self) -> None:
        """However `train()` ends. It may then be called again."""
        if self._local:
            self.controls.abandon()
            self._step_with(self._local)

    def _count_step(self, *_: object) -> None:
        self.steps += 1

    def _step_with(self, optimizer: Optimizer) -> None:
        wrapper = self.trainer.optimizer
        type(wrapper).__init__(wrapper, optimizer, device_placement=False, scaler=wrapper.scaler)
