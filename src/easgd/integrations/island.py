"""A `Trainer`'s node as one worker, under DDP or FSDP2. Its files hold whole tensors, as any `Trainer`'s do."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME, _is_peft_model

from easgd.core import sharding
from easgd.exchange.collective.group import RankGroup
from easgd.integrations import refusals
from easgd.optim import saving
from easgd.training.islands import Place, find_place, shard
from easgd.training.states import portable


class TrainerIsland:
    """Without a `kind`, or with one rank on the node, it leaves all as it is."""

    def __init__(self, trainer: Any, kind: str | None, timeout: float) -> None:
        self._trainer, self.place, args = trainer, Place(), trainer.args
        if args.world_size > 1:  # on every rank, since some nodes may be islands and others not
            job = RankGroup(None, timeout, device=args.device)
            self.place = find_place(job, kind, args.local_process_index, args.device)
            job.release()
        self.is_sharded = self.place.kind == "fsdp2"

    def shard(self) -> None:
        """As late as can be, since `train()` may build the model anew, or load a checkpoint into it."""
        model = self._trainer.model
        if not self.is_sharded or sharding.is_fsdp_module(model):
            return
        if self._trainer.optimizer is not None:
            why = "FSDP2 replaces the parameters; give optimizer_cls_and_kwargs instead"
            raise refusals.refusal("an optimizer that is already built with island='fsdp2'", why)
        shard(model, self.place, self._trainer.args.device)
        model.register_load_state_dict_pre_hook(_cut_whole_tensors)
        if hasattr(model, "generate"):
            torch.distributed.fsdp.register_fsdp_forward_method(model, "generate")

    def replicate(self, model: nn.Module) -> nn.Module:
        if self.place.kind != "ddp":
            return model
        options = self._trainer.accelerator.ddp_handler.to_kwargs()
        return DistributedDataParallel(model, process_group=self.place.group, **options)

    def mean(self, count: Tensor) -> Tensor:
        """Of the ranks' labelled tokens. Divided by that, their averaged gradients weigh each token alike."""
        total, ranks = count.clone(), self.place.ranks
        ranks.all_reduce_(total, "counting its island's tokens")
        return total / ranks.size

    def whole_weights(self) -> dict[str, Any] | None:
        """A collective under FSDP2, and otherwise None. Only the rank that saves gets the values."""
        if not sharding.is_fsdp_module(model := self._trainer.model):
            return None
        weights = model.state_dict(keep_vars=True)
        if _is_peft_model(model):
            # PEFT saves nothing else, and a large base would not fit.
            ends = model.get_input_embeddings(), model.get_output_embeddings()
            embeddings = {id(weight) for end in ends if end is not None for weight in end.parameters()}
            weights = {
                name: weight
                for name, weight in weights.items()
                if weight.requires_grad or id(weight) in embeddings or model.peft_config.keys() & name.split(".")
            }
        return portable(weights, is_kept=self._trainer.args.should_save)

    @contextmanager
    def gathered(self) -> Iterator[None]:
        """A collective. Meanwhile the model's `state_dict()` gives `whole_weights()`, and needs no other rank."""
        if (weights := self.whole_weights()) is None:
            yield
            return

        def replace(model: nn.Module, state: dict[str, Any], *_: object) -> None:
            state.clear()
            state.update(weights)

        with self._trainer.model.register_state_dict_post_hook(replace):
            yield

    def save_optimizer(self, folder: Path) -> None:
        trainer = self._trainer
        state = portable(trainer.optimizer.state_dict(), is_kept=trainer.args.should_save)
        if trainer.args.should_save:
            torch.save(state, folder / OPTIMIZER_NAME)
            torch.save(trainer.lr_scheduler.state_dict(), folder / SCHEDULER_NAME)

    def load_optimizer(self, folder: Path) -> None:
        """`Trainer` would put the whole state on each GPU."""
        if (folder / OPTIMIZER_NAME).exists() and (folder / SCHEDULER_NAME).exists():
            optimizer, scheduler = self._trainer.optimizer, self._trainer.lr_scheduler
            state = torch.load(folder / OPTIMIZER_NAME, "cpu", weights_only=True, mmap=self.is_sharded)
            parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
            optimizer.load_state_dict(saving.sharded_like(state, parameters))
            scheduler.load_state_dict(torch.load(folder / SCHEDULER_NAME, weights_only=True))


def _cut_whole_tensors(model: nn.Module, state: dict[str, Any], prefix: str, *_: object) -> None:
    for name, own in model.state_dict(prefix=prefix).items():
        if isinstance(state.get(name), Tensor):
            state[name] = sharding.sharded_like(state[name], own)
