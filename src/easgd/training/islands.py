"""Making each node one worker: which ranks are which worker, and running a model under DDP or FSDP2."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from easgd.exchange.collective.group import RankGroup
from easgd.util.errors import ExchangeError, UsageError

T = TypeVar("T")


@dataclass(frozen=True)
class Place:
    """A rank's place among the workers of a `torchrun` job."""

    worker: int = 0
    leaders: tuple[int, ...] = (0,)
    """Each worker's first rank."""
    kind: str | None = None
    """None unless this worker has several ranks."""
    group: dist.ProcessGroup | None = None
    ranks: RankGroup = field(default_factory=lambda: RankGroup(None, 0.0, alone=True))
    """This worker's."""

    @property
    def workers(self) -> int:
        return len(self.leaders)

    @property
    def is_leader(self) -> bool:
        return self.ranks.rank == 0


def find_place(job: RankGroup, kind: str | None, local_rank: int, device: torch.device) -> Place:
    """A collective of the whole job. With a `kind`, this rank's node is an island."""
    gpu = str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else None
    nodes, kinds, gpus = zip(*job.gather([job.rank - local_rank, kind, gpu], "forming islands"), strict=True)
    workers: dict[int, list[int]] = {}
    for rank, (first, own_kind) in enumerate(zip(nodes, kinds, strict=True)):
        if own_kind != kinds[first]:
            raise UsageError(
                f"island is {kinds[first]} on rank {first} but {own_kind} on rank {rank}, of the same node"
            )
        workers.setdefault(first if own_kind else rank, []).append(rank)
    group = None
    for members in (members for members in workers.values() if len(members) > 1):
        if device.type == "mps" and job.rank in members:
            raise UsageError("an island needs a GPU for each rank, and a Mac has one; start one rank, or use the CPU")
        own_gpus = [gpus[rank] for rank in members]
        if any(own_gpus) and len(set(own_gpus) - {None}) < len(members):
            raise UsageError(f"the island of rank {members[0]} needs a GPU for each of its {len(members)} ranks")
        formed = dist.new_group(members, timedelta(seconds=job.timeout), "nccl" if all(own_gpus) else "gloo")
        group = formed if job.rank in members else group
    worker = next(index for index, members in enumerate(workers.values()) if job.rank in members)
    place = Place(worker, tuple(workers))
    if group is not None:
        place = Place(worker, tuple(workers), kind, group, RankGroup(group, job.timeout, device=device))
    # A rank that refused its place and left while another was still connecting would hide the cause from that one.
    job.gather(None, "forming islands")
    return place


def shard(root: nn.Module, place: Place, device: torch.device) -> None:
    """FSDP2 gathers one unit's weights at a time. Each block in a `ModuleList` is one, and the rest is one."""
    from torch.distributed.fsdp import fully_shard  # slow to import

    refuse_sparse_gradients(root, "island=fsdp2")
    assert place.group
    mesh = dist.DeviceMesh.from_group(place.group, device.type)
    try:
        for block in _blocks(root):
            fully_shard(block, mesh=mesh)
        fully_shard(root, mesh=mesh, reshard_after_forward=True)
    except ValueError as error:
        raise UsageError(f"island=fsdp2 cannot shard this model, so use island=ddp: {error}") from None


def refuse_sparse_gradients(model: nn.Module, who: str) -> None:
    for name, module in model.named_modules():
        if getattr(module, "sparse", False):
            raise UsageError(f"{who} cannot take the sparse gradients of '{name}'; give that layer sparse=False")


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        # A task may call a plain layer's methods, or read its weight, without the forward pass that gathers it.
        is_block = isinstance(module, nn.ModuleList) and "forward" in vars(type(child)) and any(child.children())
        yield from [child] if is_block else _blocks(child)


class _Root(nn.Module):
    """DDP and FSDP2 act in `forward`. A task may use its model in any other way too, and so is called from here."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return function(self.model, *arguments)


class Parallel:
    """Moves a model to its device, and runs it on this worker's ranks."""

    def __init__(self, model: nn.Module, place: Place, device: torch.device) -> None:
        self._model, self._place = model, place
        self._root: nn.Module | None = None
        if place.kind == "fsdp2":
            shard(root := _Root(model), place, device)
            self._root = root
            return
        model.to(device)
        if place.kind == "ddp":
            if device.type == "cuda":
                refuse_sparse_gradients(model, "island=ddp on GPUs")
            # The optimizer sees to the buffers: the first rank's are the island's.
            with warnings.catch_warnings(action="ignore", category=FutureWarning):  # torch 2.11 lacks its successor
                self._root = DistributedDataParallel(
                    _Root(model), process_group=place.group, broadcast_buffers=False, find_unused_parameters=True
                )

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        """`function(model, *arguments)`. Every rank must make as many calls."""
        if self._root is None or (self._place.kind == "ddp" and not torch.is_grad_enabled()):
            return function(self._model, *arguments)
        result: T = self._root(function, *arguments)
        return result

    def accumulating(self, is_last: bool) -> AbstractContextManager[Any]:
        """FSDP2 reduces after every pass, or each rank would hold the whole gradient."""
        is_deferred = isinstance(self._root, DistributedDataParallel) and not is_last
        return self._root.no_sync() if is_deferred else nullcontext()  # type: ignore[union-attr, operator]

    @contextmanager
    def failures(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            if self._root is None or isinstance(error, ExchangeError):
                raise
            if not (isinstance(error, dist.DistError) or "gloo" in str(error).lower()):
                raise
            with self._place.ranks.failures("training in its island"):
                raise
