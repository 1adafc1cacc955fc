"""Making sure that `Trainer` really calls the methods that make it elastic. If not, each machine would train alone."""

from typing import Any

import transformers
from torch.nn.parallel import DistributedDataParallel
from transformers import Trainer, TrainerCallback

from easgd.integrations.training import Training
from easgd.integrations.versions import check_versions
from easgd.util.errors import UsageError

BEFORE_THE_FIRST_STEP = ("set_initial_training_values", "_wrap_model", "_prepare_for_training")


def check_overrides(mixin: type) -> None:
    """Python says nothing when a method overrides one that has been renamed."""
    check_versions()
    for name, method in vars(mixin).items():
        if callable(method) and not hasattr(Trainer, name):
            raise _not_elastic(f"Trainer has no method {name}")


class LoopCallback(TrainerCallback):
    """The last of the callbacks, so that it sees a stop that any other has asked for."""

    def __init__(self, training: Training) -> None:
        self._training = training
        self._steps_before = 0

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        for name in BEFORE_THE_FIRST_STEP:
            if name not in self._training.hooks_run:
                raise _not_elastic(f"ElasticMixin.{name} was not called before the first step")
        trainer, kind = self._training.trainer, self._training.island.place.kind
        if kind != "ddp" and any(isinstance(part, DistributedDataParallel) for part in trainer.model_wrapped.modules()):
            raise _not_elastic("the model has been wrapped in DistributedDataParallel over all workers")

    def on_pre_optimizer_step(self, *_: Any, **__: Any) -> None:
        self._steps_before = self._training.steps

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._training.steps == self._steps_before:
            raise _not_elastic("a step was taken without the elastic optimizer")
        self.on_epoch_end(args, state, control)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if control.should_training_stop:
            self._training.finish()  # now, so that the last evaluation and checkpoint are of the final model


def _not_elastic(cause: str) -> UsageError:
    return UsageError(
        f"this trainer would not train elastically: {cause}. Either a subclass overrides a method without calling "
        f"super(), or transformers {transformers.__version__} has changed its loop; see docs/tested.md for versions"
    )
