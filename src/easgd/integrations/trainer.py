"""Where `Trainer` is made to train elastically. What then happens is in `allreduce.py` and `leased.py`."""

from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn
from transformers import Trainer

from easgd.core import sharding
from easgd.core.devices import warn_of_unused_gpu
from easgd.integrations import hooks, refusals
from easgd.integrations.allreduce import AllReduceTraining
from easgd.integrations.island import TrainerIsland
from easgd.integrations.leased import LeasedTraining
from easgd.integrations.training import Training
from easgd.optim.optimizer import ElasticOptimizer
from easgd.util.environment import default_server

if TYPE_CHECKING:
    _Base = Trainer
else:
    _Base = object


class ElasticMixin(_Base):
    """Makes a subclass of `Trainer` elastic: `class ElasticSFTTrainer(ElasticMixin, SFTTrainer): pass`.

    Args:
        elastic: Options of `easgd.ElasticOptimizer`, with `rule="streaming"` by default. With a `server`, all machines
            that run the script share one job. Without one, the ranks of `torchrun` exchange in place of DDP.
            `server` defaults to the environment's EASGD_SERVER, which `easgd launch` sets.
            With `island`, "ddp" or "fsdp2", the ranks of each node are one worker.

    Evaluations, checkpoints and saved models are of the center. After `train()`, the model holds the final center.
    """

    job_steps_per_epoch: int | None = None
    """Of a center's job, once this machine has joined it."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if Trainer in cls.__mro__[: cls.__mro__.index(ElasticMixin)]:
            raise TypeError(f"ElasticMixin must come before the trainer among the bases of {cls.__name__}")

    def __init__(self, *args: Any, elastic: Mapping[str, Any] | None = None, **kwargs: Any) -> None:
        self.elastic = {"rule": "streaming", **(elastic or {})}
        if self.elastic.get("server") is None:
            self.elastic["server"] = default_server()
        hooks.check_overrides(ElasticMixin)
        refusals.check_options(self.elastic)
        self._training: Training | None = None
        self.elastic_optimizer: ElasticOptimizer | None = None
        """That of the latest `train()`, for its `stats()`."""
        super().__init__(*args, **kwargs)
        refusals.check_trainer(self, has_server=self._has_server)
        if not self.args.use_cpu:
            warn_of_unused_gpu(self.args.device)
        self._island = TrainerIsland(self, self.elastic.get("island"), self.elastic.get("timeout", 600.0))
        refusals.check_place(self._island.place, self.args.world_size, self._has_server)
        self.args.average_tokens_across_devices = False  # each worker's gradient is its own

    @property
    def _has_server(self) -> bool:
        return self.elastic.get("server") is not None

    @property
    def place_model_on_device(self) -> bool:
        """FSDP2 moves only the shards."""
        return self._places_model and (self.elastic.get("island") != "fsdp2" or self.args.world_size == 1)

    @place_model_on_device.setter
    def place_model_on_device(self, value: bool) -> None:
        self._places_model = value

    def create_accelerator_and_postprocess(self) -> None:
        refusals.check_arguments(self.args)  # before Accelerate sets any of it up
        super().create_accelerator_and_postprocess()

    def train(self, resume_from_checkpoint: str | bool | None = None, trial: Any = None, *args: Any, **kw: Any) -> Any:
        if trial is not None and self._has_server:
            raise refusals.refusal("hyperparameter_search", "a center serves one job; give each trial its own")
        kind = LeasedTraining if self._has_server else AllReduceTraining
        self._training = training = kind(self, self.elastic, self._island)
        self.add_callback(callback := hooks.LoopCallback(training))
        try:
            return super().train(training.checkpoint_to_resume(resume_from_checkpoint), trial, *args, **kw)
        finally:
            self._training = None
            training.close()
            self.pop_callback(callback)

    def evaluate(self, *args: Any, **kwargs: Any) -> dict[str, float]:
        with self._training.evaluating() if self._training else nullcontext():
            return super().evaluate(*args, **kwargs)

    def predict(self, *args: Any, **kwargs: Any) -> Any:
        with self._training.holding_center() if self._training else nullcontext():
            return super().predict(*args, **kwargs)

    def save_model(self, *args: Any, **kwargs: Any) -> None:
        with self._training.holding_center() if self._training else nullcontext(), self._island.gathered():
            super().save_model(*args, **kwargs)

    def log(self, *args: Any, **kwargs: Any) -> None:
        """With a server it logs at the job's step, so that a curve can be laid over that of a stock run."""
        state, own_step = self.state, self.state.global_step
        if self.job_steps_per_epoch and state.epoch is not None:
            state.global_step = round(state.epoch * self.job_steps_per_epoch)
        try:
            super().log(*args, **kwargs)
        finally:
            state.global_step = own_step

    def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
        loss = super().training_step(*args, **kwargs)
        if self._training:
            self._training.note_loss(loss * self.current_gradient_accumulation_steps)
        return loss

    def set_initial_training_values(self, *args: Any, **kwargs: Any) -> Any:
        values = super().set_initial_training_values(*args, **kwargs)
        if not self._training:
            return values
        self._training.hooks_run.add("set_initial_training_values")
        return self._training.loop_sizes(values)

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        batches, count = super().get_batch_samples(*args, **kwargs)
        return batches, self._island.mean(count) if self._island.place.kind and isinstance(count, Tensor) else count

    # No public method or callback does what the rest do.

    def _wrap_model(self, model: nn.Module, training: bool = True, dataloader: Any = None) -> Any:
        """Prepared as for evaluation, a model gets its precision and its device, but no DDP over the whole job."""
        self._island.shard()
        if self._training:
            self._training.hooks_run.add("_wrap_model")
        model = super()._wrap_model(model, training, dataloader)
        if not (training and model is self.model):
            return model
        return self._island.replicate(self.accelerator.prepare_model(model, evaluation_mode=True))

    def _get_grad_norm(self, *args: Any, **kwargs: Any) -> Any:
        norm = super()._get_grad_norm(*args, **kwargs)
        return sharding.whole(norm) if isinstance(norm, Tensor) else norm

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if self._island.is_sharded:
            self._island.save_optimizer(Path(output_dir))
        else:
            super()._save_optimizer_and_scheduler(output_dir)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        # On several CPUs, some versions ask torch to load onto "cpu:0", which it refuses.
        if checkpoint and (self._island.is_sharded or (self.args.world_size > 1 and self.args.device.type == "cpu")):
            self._island.load_optimizer(Path(checkpoint))
        else:
            super()._load_optimizer_and_scheduler(checkpoint)

    def _prepare_for_training(self, max_steps: int, train_dataloader: Any, resume_from_checkpoint: Any) -> Any:
        self._island.shard()
        model, loader = super()._prepare_for_training(max_steps, train_dataloader, resume_from_checkpoint)
        assert self._training
        self._training.hooks_run.add("_prepare_for_training")
        return model, self._training.begin(loader, max_steps, resume_from_checkpoint)

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        with self._training.checkpointing() if self._training else nullcontext():
            super()._save_checkpoint(*args, **kwargs)

    def _load_best_model(self) -> None:
        if not self._has_server:  # a center has chosen already, among the evaluations of all machines
            super()._load_best_model()

    def _finalize_training(self, trial: Any, num_train_samples: int, start_time: float) -> Any:
        assert self._training
        self._training.finish()
        output = super()._finalize_training(trial, self._training.planned_samples(num_train_samples), start_time)
        self._training.after_loading_the_best()
        return output


class ElasticTrainer(ElasticMixin, Trainer):
    """`Trainer`, with one more argument: `elastic`. See `ElasticMixin`."""
