"""What cannot work in an elastic `Trainer`, refused by name before training."""

import inspect
import os
from collections.abc import Mapping
from typing import Any

from torch.distributed.tensor import DTensor
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau
from torch.utils.data import RandomSampler, SequentialSampler

from easgd.optim.optimizer import ElasticOptimizer
from easgd.training.islands import Place
from easgd.util.errors import UsageError

SHARDS = "it splits the weights among the ranks of all workers. To shard them within each, give elastic island='fsdp2'"
STEPS_IN_BACKWARD = "it updates the weights in the backward pass, where no exchange can follow it"
MOVES_WEIGHTS = "it moves the weights before each evaluation, and would move the center by one machine's state"
ONE_DEVICE = (
    "a worker trains on one device. Load it with device_map={'': 0} and start one worker for each GPU, each with its "
    "own CUDA_VISIBLE_DEVICES. If it does not fit on one, use torchrun with elastic island='fsdp2'"
)
REPEATS_ROWS = "the center leases each row on its own, which would split a prompt's group; use torchrun with no server"
PRUNES_ALONE = "each worker would prune the adapter by its own gradients, and the results cannot be merged; use LoRA"
FOLLOWS_EVALUATIONS = "it follows one machine's evaluations, and the job has one schedule for all"


def refusal(what: str, why: str) -> UsageError:
    return UsageError(f"an elastic trainer cannot use {what}: {why}")


def check_options(options: Mapping[str, Any]) -> None:
    known = set(inspect.signature(ElasticOptimizer).parameters) - {"optimizer", "model", "process_group"}
    if unknown := sorted(set(options) - known):
        raise UsageError(f"elastic has no option {unknown[0]!r}, only {', '.join(sorted(known))}")
    if options.get("island") not in (None, "ddp", "fsdp2"):
        raise UsageError(f"elastic has island={options['island']!r}, which must be 'ddp', 'fsdp2' or None")


def check_arguments(args: Any) -> None:
    """Accelerate's launcher asks for some of these through the environment."""
    for what, is_asked in {
        "DeepSpeed": args.deepspeed or os.environ.get("ACCELERATE_USE_DEEPSPEED") == "true",
        "FSDP": args.fsdp or os.environ.get("ACCELERATE_USE_FSDP") == "true",
        "parallelism_config": args.parallelism_config is not None,
    }.items():
        if is_asked:
            raise refusal(what, SHARDS)
    if args.auto_find_batch_size:
        raise refusal("auto_find_batch_size", "it starts training anew on one machine alone; set the batch size")
    if (name := args.optim.value).endswith(("lomo", "_layerwise")):
        raise refusal(f"optim={name}", STEPS_IN_BACKWARD)
    if name.startswith("schedule_free"):
        raise refusal(f"optim={name}", MOVES_WEIGHTS)


def check_trainer(trainer: Any, has_server: bool) -> None:
    args = trainer.args
    if any(isinstance(parameter, DTensor) for parameter in trainer.model.parameters()):
        raise refusal("tensor parallelism or a sharded model", SHARDS)
    if len(devices := sorted({str(p.device) for p in trainer.model.parameters() if p.requires_grad})) > 1:
        raise refusal(f"a model that is spread over {' and '.join(devices)}, as by device_map='auto'", ONE_DEVICE)
    for config in getattr(trainer.model, "peft_config", {}).values():
        if config.peft_type == "ADALORA" or getattr(config, "use_asa", False):
            raise refusal("AdaLoRA" if config.peft_type == "ADALORA" else "AdaMSS with use_asa", PRUNES_ALONE)
    if has_server and getattr(trainer, "num_generations", 1) > 1:
        raise refusal("several generations for each prompt with a server", REPEATS_ROWS)
    if isinstance(trainer.optimizer, ElasticOptimizer):
        raise refusal(
            "an ElasticOptimizer", "it builds one itself; give it the local optimizer, and options in elastic"
        )
    if type(trainer.optimizer).__module__.startswith("schedulefree"):
        raise refusal(type(trainer.optimizer).__name__, MOVES_WEIGHTS)
    if not has_server and args.world_size == 1 and os.environ.get("WORLD_SIZE", "1") != "1":
        raise UsageError("this process is one of several, but would train alone; without a GPU, set use_cpu=True")
    if has_server and (name := args.lr_scheduler_type.value) in ("reduce_lr_on_plateau", "greedy"):
        raise refusal(f"lr_scheduler_type={name} with a server", FOLLOWS_EVALUATIONS)


def check_place(place: Place, ranks: int, has_server: bool) -> None:
    if has_server and place.workers > 1:
        advice = "give elastic island='ddp' or 'fsdp2', and start each machine with a torchrun --standalone of its own"
        raise refusal("a server under a torchrun of several workers", advice)
    if not has_server and place.workers == 1 and ranks > 1:
        raise refusal("an island of all ranks without a server", "it has nobody to exchange with; add a node")


def check_scheduler(scheduler: Any) -> None:
    if isinstance(scheduler, ReduceLROnPlateau) or not isinstance(scheduler, LRScheduler):
        raise refusal(f"{type(scheduler).__name__} with a server", "the job's schedule must follow from its progress")


def check_sampler(loader: Any) -> None:
    """A center chooses the rows, which must not undo a choice that changes what is learned."""
    batches = loader.batch_sampler
    sampler = getattr(batches, "sampler", batches)
    is_plain = isinstance(sampler, SequentialSampler | RandomSampler) and not getattr(sampler, "replacement", False)
    if not (is_plain and len(sampler) == len(loader.dataset)):
        raise refusal(f"{type(sampler).__name__} with a server", "the center leases the rows, in random or plain order")
