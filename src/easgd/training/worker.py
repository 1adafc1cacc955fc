"""One worker: its model and optimizer, and what it can do with them whichever exchange it uses."""

import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.optim import Optimizer

from easgd.core.layout import Layout, named_parameters
from easgd.core.manifest import manifest_of
from easgd.core.staging import CPU
from easgd.data.shuffle import derive_seed
from easgd.exchange.collective.group import RankGroup
from easgd.leasing.exports import label_export
from easgd.optim.controls import Controls
from easgd.optim.optimizer import ElasticOptimizer
from easgd.optim.recorder import Recorder
from easgd.tasks import Split, Task
from easgd.training.batches import BatchStream, to_device
from easgd.training.config import Config
from easgd.training.islands import Parallel, Place
from easgd.training.states import Fields, RandomState, States, Weights, portable
from easgd.training.update import GradientShaper, local_optimizer, rate_factor
from easgd.util.checks import require

logger = logging.getLogger("easgd")

MAX_RECORDED_WEIGHTS = 1000
PRECISIONS = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}


def needs_loss_scaling(precision: str, model: nn.Module, device: torch.device) -> bool:
    """Under autocast, cuDNN runs recurrent layers in fp16 even when bf16 is asked for."""
    has_cudnn_rnn = device.type == "cuda" and any(isinstance(module, nn.RNNBase) for module in model.modules())
    return precision == "fp16" or (precision == "bf16" and has_cudnn_rnn)


def add_up(totals: Mapping[str, Tensor], ranks: RankGroup) -> dict[str, Tensor]:
    """All ranks' totals, the same on each."""
    sums: dict[str, Tensor] = {}
    for share in ranks.gather({name: total.tolist() for name, total in totals.items()}, "evaluating the center"):
        for name, total in share.items():
            sums[name] = torch.tensor(total, dtype=torch.float64) + sums.get(name, 0)
    return sums


@dataclass
class Counts:
    steps: int = 0
    samples: int = 0


class TrainerOptimizer(ElasticOptimizer):
    _has_explained_saved_center = True  # the docs of checkpoints do

    def __init__(self, optimizer: Optimizer, layout: Layout, **options: Any) -> None:
        """It shares the worker's layout, so that both take a saved or a job's order of the tensors."""
        self._layout = layout
        super().__init__(optimizer, **options)

    def _new_layout(self) -> Layout:
        return self._layout


class Worker:
    def __init__(self, config: Config, task: Task, device: torch.device, name: str, place: Place | None = None) -> None:
        self.config, self.task, self.device, self.name = config, task, device, name
        self.place = place or Place()
        self.batches_per_step = config.train.accumulate * self.place.ranks.size
        self.stream = BatchStream(task, config.train.batch_size, config.seed)
        torch.manual_seed(config.seed)
        self.model = task.build_model().train()
        self._parallel = Parallel(self.model, self.place, device)
        self.counts = Counts()
        self.reseed()
        parameters: list[Tensor] = [p for p in self.model.parameters() if p.requires_grad]
        self.local = local_optimizer(config.optimizer, self.model)
        self._shape_gradients = GradientShaper(config.gradient, parameters)
        self._scaler = torch.GradScaler(
            device.type, enabled=needs_loss_scaling(config.train.precision, self.model, device)
        )
        self.layout = Layout(named_parameters(self.local.param_groups, self.model), self.model, config.easgd.buffers)
        self.recorder: Recorder | None = None
        self.untrained_loss: float | None = None

        self.states = States()
        self._weights = Weights(self.model, task.saves_frozen_weights())
        self.states.register("model", self._weights)
        self.states.register("counts", Fields(self.counts))
        self.states.register("gradient", self._shape_gradients)
        self.states.register("scaler", self._scaler)
        self.states.register("random", RandomState(device, self.place.ranks))
        for state_name, component in task.states().items():
            self.states.register(state_name, component)

    def couple(self, **connector: Any) -> None:
        """Tie the local optimizer to a center. `connector` is how `ElasticOptimizer` reaches it."""
        options = vars(self.config.easgd) | {"island": self.place.group}
        self.optimizer = TrainerOptimizer(self.local, self.layout, **options, model=self.model, **connector)
        self.controls = Controls(self.optimizer)
        self.states.register("optimizer", self.optimizer)
        if every := self.config.log.paths_every_steps:
            limit = f"null for a model of more than {MAX_RECORDED_WEIGHTS:,} weights"
            require(self.layout.size <= MAX_RECORDED_WEIGHTS, "log.paths_every_steps", every, limit)
            self.recorder = Recorder(self.optimizer, every)
            self.states.register("paths", self.recorder)

    def identity(self) -> dict[str, Any]:
        """What must match for two workers, or a run and a checkpoint, to belong together."""
        weights = manifest_of({k: v for k, v in self._weights.state_dict().items() if isinstance(v, Tensor)})
        return {"settings": self.config.identity_settings(), "data": self.task.fingerprint(), "weights": weights}

    def reseed(self) -> None:
        name = self.name if self.place.is_leader else f"{self.name}/{self.place.ranks.rank}"
        torch.manual_seed(derive_seed(self.config.seed, name, self.counts.steps))

    def step(self, batches: Sequence[int], progress: float) -> tuple[Tensor, Tensor]:
        """On the stream's batches with those numbers."""
        return self.step_on([self.stream.rows(index) for index in batches], progress)

    def step_on(self, all_rows: Sequence[Tensor], progress: float) -> tuple[Tensor, Tensor]:
        """One update from the rows of some batches. Returns this rank's loss and the gradient norm, on the device."""
        for group in self.optimizer.param_groups:
            group["lr"] = self.config.optimizer.lr * rate_factor(self.config.schedule, progress)
        self.optimizer.zero_grad()
        samples, passes, losses = sum(map(len, all_rows)), self._own_passes(all_rows), []
        with self._parallel.failures():
            for number, (rows, counted) in enumerate(passes, 1):
                with self._parallel.accumulating(is_last=number == len(passes)):
                    with self._autocast():
                        loss = self._parallel.call(self.task.loss, self._batch("train", rows))
                        # An island averages its ranks' gradients, whatever their numbers of rows.
                        weighted = loss * (counted * self.place.ranks.size / samples)
                    self._scaler.scale(weighted).backward()
                losses.append(loss.detach() * (len(rows) / sum(len(rows) for rows, _ in passes)))
            self._scaler.unscale_(self.optimizer)
            norm = self._shape_gradients(self.counts.steps, self._noise_generator())
            self._scaler.step(self.optimizer)
        self._scaler.update()
        self.counts.steps += 1
        self.counts.samples += samples
        return sum(losses[1:], losses[0]), norm

    def _own_passes(self, batches: Sequence[Tensor]) -> list[tuple[Tensor, int]]:
        """This rank's batches, and how many of their rows count. Where they run out, it repeats one for nothing."""
        rank, size = self.place.ranks.rank, self.place.ranks.size
        rounds = (batches[first : first + size] for first in range(0, len(batches), size))
        return [(some[rank], len(some[rank])) if rank < len(some) else (some[0], 0) for some in rounds]

    def _noise_generator(self) -> torch.Generator | None:
        """Replicas must add the same noise."""
        if self.place.kind != "ddp" or not self.config.gradient.noise:
            return None
        seed = derive_seed(self.config.seed, f"{self.name}/noise", self.counts.steps)
        return torch.Generator(self.device).manual_seed(seed)

    @torch.no_grad()
    def measure(
        self, center: Tensor, split: Split, rows: Tensor, after_batch: Callable[[], None] = lambda: None
    ) -> dict[str, Tensor]:
        """The task's totals for a flat center, over some rows of a split. An island's ranks share them."""
        totals: dict[str, Tensor] = {}
        if len(rows) == 0:
            return totals
        modes = {module: module.training for module in self.model.modules()}
        self.model.eval()
        try:
            with self.layout.holding(center), self._autocast(), self._parallel.failures():
                for some, counted in self._own_passes(rows.split(self.config.eval.batch_size)):
                    found = self._parallel.call(self.task.measure, self._batch(split, some), len(some))
                    for name, total in found.items() if counted else ():
                        own = total.cpu() if total.is_mps else total  # which has no float64
                        totals[name] = own.double() + totals.get(name, 0)
                    after_batch()
        finally:
            for module, training in modes.items():
                module.training = training
        totals = {name: total.cpu() for name, total in totals.items()}
        return add_up(totals, self.place.ranks) if self.place.kind else totals

    def metrics(self, totals: dict[str, Tensor], rows: int) -> dict[str, float]:
        return {name: float(value) for name, value in self.task.metrics(totals, rows).items()}

    def center(self) -> Tensor:
        """A flat copy of the center, in host memory."""
        with self.optimizer.use_center():
            return self.layout.flatten()

    def export(self, center: Tensor, folder: Path | None, test_totals: dict[str, Tensor]) -> None:
        """Fill `folder` with a flat center as a model that stands alone. An island's other ranks need none."""
        with self.layout.holding(center):
            model = self._whole_model()
            if not (model and folder and self.place.is_leader):
                return
            if self.task.saves_frozen_weights():
                weights = {k: v for k, v in Weights(model).state_dict().items() if isinstance(v, Tensor)}
                # Copies, because safetensors refuses tied weights.
                copies = {k: v.to("cpu", copy=True, memory_format=torch.contiguous_format) for k, v in weights.items()}
                save_file(copies, folder / "model.safetensors", metadata={"format": "pt"})
            self.task.export(model, folder)
        for name, figure in self.task.pictures(test_totals).items() if test_totals else ():
            (folder / "pictures").mkdir(exist_ok=True)
            figure.savefig(folder / "pictures" / f"{name}.png")
        label_export(folder, self.config.task["_target_"])

    def _whole_model(self) -> nn.Module | None:
        """Under FSDP2, the leader builds another in host memory."""
        if not self.layout.is_sharded:
            return self.model
        weights = portable(self._weights.state_dict(), self.place.is_leader)
        if not self.place.is_leader:
            return None
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self.config.seed)  # for the frozen weights that are not among these
            model = self.task.build_model()
        Weights(model, self.task.saves_frozen_weights()).load_state_dict(weights)
        return model

    def state_dict(self, fetch_center: bool = False) -> dict[str, Any]:
        """All registered state, and beside it the center as a `state_dict` for the model."""
        state = self.states.state_dict()
        saved = state["optimizer"]["elastic"]["center"] or {}
        if fetch_center:
            saved.update(zip(self.layout.named, self.layout.shaped(self.center(), CPU), strict=True))
        centers = {id(self.layout.named[name]): value for name, value in saved.items()}
        live = self._weights.state_dict(keep_vars=True)
        # These share memory with the optimizer's and the model's entries, so the file holds each once.
        center = {name: centers.get(id(tensor), state["model"][name]) for name, tensor in live.items()}
        about = {"step": self.counts.steps, "identity": self.identity(), "settings": self.config.result_settings()}
        return portable(state | {"center": center, "has_lazy_order": self.stream.is_lazy} | about, self.place.is_leader)

    def load_state_dict(self, state: dict[str, Any], *, own: bool, set_elsewhere: Sequence[str] = ()) -> None:
        """Resume from this worker's own state, or start from the center in another worker's."""
        # The settings in force are the command's, not the checkpoint's, except for those that a center's job sets.
        for key, value in self.config.result_settings().items():
            earlier = (self.config.added_keys() | state["settings"]).get(key, value)
            if earlier != value and key not in set_elsewhere:
                logger.warning("%s is %s from here on; up to step %d it was %s", key, value, state["step"], earlier)
        optimizer = state["optimizer"] | {"param_groups": self.local.state_dict()["param_groups"]}
        if not own:
            state = state | {"model": state["center"]}
            optimizer |= {"state": {}, "elastic": optimizer["elastic"] | {"delayed": {}}}
        if not self.place.is_leader:  # in case the checkpoint has no random state for this rank
            self.counts.steps = state["counts"]["steps"]
            self.reseed()
        self.states.load_state_dict(state | {"optimizer": optimizer})
        self.stream.reorder(self.config.seed, state.get("has_lazy_order", False))
        if not own:
            self.reseed()

    def _batch(self, split: Split, rows: Tensor) -> Any:
        return to_device(self.task.batch(split, rows), self.device)

    def _autocast(self) -> AbstractContextManager[Any]:
        dtype = PRECISIONS[self.config.train.precision]
        return torch.autocast(self.device.type, dtype, enabled=dtype is not None)
