"""This process's place in a `torchrun` job: its rank, its device and its process groups."""

import logging
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import timedelta
from typing import TypeVar

import torch
import torch.distributed as dist

from easgd.core.devices import warn_of_unused_gpu, why_no_cuda
from easgd.core.staging import CPU
from easgd.exchange.collective.group import RankGroup
from easgd.exchange.collective.rendezvous import fresh_prefix
from easgd.training.network import choose_interface, reach_store
from easgd.util.clock import Timer
from easgd.util.errors import ExchangeError, UsageError

logger = logging.getLogger("easgd")
T = TypeVar("T")


@dataclass(frozen=True)
class Launch:
    """What the launcher said. Without one, this process is the only worker."""

    rank: int
    workers: int
    local_rank: int
    local_workers: int

    @classmethod
    def from_environment(cls) -> "Launch":
        def read(name: str, default: int) -> int:
            return int(os.environ.get(name, default))

        return cls(read("RANK", 0), read("WORLD_SIZE", 1), read("LOCAL_RANK", 0), read("LOCAL_WORLD_SIZE", 1))


def choose_device(backend: str, launch: Launch) -> torch.device:
    if backend == "cuda" and not torch.cuda.is_available():
        raise UsageError(f"backend=cuda needs a GPU, but {why_no_cuda()}; use backend=cpu or backend=auto")
    if backend == "mps" and not torch.backends.mps.is_available():
        raise UsageError("backend=mps needs macOS on Apple silicon; use backend=cpu or backend=auto")
    if backend in ("auto", "mps") and torch.backends.mps.is_available():
        if backend == "mps" or launch.local_workers == 1:
            return torch.device("mps", 0)
        logger.warning("Training is on the CPU, since several ranks would share this Mac's GPU. backend=mps lets them.")
    if backend == "cpu" or not torch.cuda.is_available():
        if backend == "auto":
            warn_of_unused_gpu(CPU)
        return CPU
    device = torch.device("cuda", launch.local_rank % torch.cuda.device_count())
    torch.cuda.set_device(device)
    return device


def join_job(launch: Launch, timeout: float, node_only: bool = False) -> RankGroup:
    """Start `torch.distributed` over Gloo, which carries the trainer's own messages on any device."""
    if "MASTER_ADDR" in os.environ and "RANK" in os.environ:
        try:
            _form_group(launch, os.environ["MASTER_ADDR"], timeout, node_only)
        except dist.DistError as error:
            where = f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"
            raise ExchangeError(f"the ranks did not all meet at {where}: {str(error).splitlines()[0]}") from error
    return RankGroup(None, timeout)


def _form_group(launch: Launch, host: str, timeout: float, node_only: bool) -> None:
    deadline = timedelta(seconds=timeout)
    if launch.rank:
        reach_store(host, int(os.environ["MASTER_PORT"]), timeout)
    store, rank, workers = next(dist.rendezvous("env://", timeout=deadline))
    if node_only:
        store, rank, workers = (
            dist.PrefixStore(f"node/{rank - launch.local_rank}", store),
            launch.local_rank,
            launch.local_workers,
        )
    timer = Timer()

    def wait(absent: set[int]) -> None:
        if timer.seconds > timeout:
            raise ExchangeError(f"rank(s) {sorted(absent)} did not start within exchange.timeout={timeout:g} s")

    store = dist.PrefixStore(fresh_prefix(store, rank, workers, wait), store)
    choose_interface(store, "localhost" if workers == launch.local_workers else host, rank, workers)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=workers, timeout=deadline)


def exchange_group(ranks: RankGroup, device: torch.device) -> dist.ProcessGroup | None:
    """NCCL if every rank has a GPU to itself, since it refuses two ranks on one. Otherwise the job's Gloo."""
    gpu = str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else None
    gpus = ranks.gather(gpu, "choosing a transport")
    if all(gpus) and len(set(gpus)) == len(gpus) and dist.is_initialized():
        group: dist.ProcessGroup = dist.new_group(backend="nccl")
        return group
    return None


def pair_groups(ranks: RankGroup, others: Iterable[int]) -> dict[int, list[dist.ProcessGroup]]:
    """For each of those ranks, two Gloo groups of it and rank 0: one for transfers, and one for heartbeats."""
    with ranks.failures("connecting to the center"):
        timeout = timedelta(seconds=ranks.timeout)
        return {rank: [dist.new_group([0, rank], timeout, backend="gloo") for _ in range(2)] for rank in others}


def on_every_rank(ranks: RankGroup, doing: str, action: Callable[[], T]) -> T:
    """Run `action`. If it is refused on any rank, all ranks raise that refusal, and none is left waiting."""
    try:
        result = action()
    except UsageError as error:
        ranks.gather(str(error), doing)
        raise
    for rank, refusal in enumerate(ranks.gather(None, doing)):
        if refusal:
            raise UsageError(f"on {ranks.name(rank)}: {refusal}")
    return result
