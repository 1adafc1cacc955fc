"""This process's place in a `torchrun` job: its rank, its device and its process groups."""

import logging
import os
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import TypeVar

import torch
import torch.distributed as dist

from easgd.exchange.collective.group import RankGroup
from easgd.training.network import choose_interface, reach_store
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
        cause = "no GPU is visible" if torch.version.cuda else "this build of torch has no CUDA"
        raise UsageError(f"backend=cuda needs a GPU, but {cause}; use backend=cpu or backend=auto")
    if backend == "auto" and torch.version.cuda and not torch.cuda.is_available() and Path("/dev/nvidiactl").exists():
        message = "This machine has an NVIDIA driver, but torch's CUDA %s finds no GPU that it can use, so training is "
        logger.warning(message + "on the CPU. The driver may be too old for it.", torch.version.cuda)
    if backend == "cpu" or not torch.cuda.is_available():
        return torch.device("cpu")
    device = torch.device("cuda", launch.local_rank % torch.cuda.device_count())
    torch.cuda.set_device(device)
    return device


def join_job(launch: Launch, timeout: float) -> RankGroup:
    """Start `torch.distributed` over Gloo, which carries the trainer's own messages on any device."""
    if "MASTER_ADDR" in os.environ and "RANK" in os.environ:
        try:
            _form_group(launch, os.environ["MASTER_ADDR"], timeout)
        except dist.DistError as error:
            where = f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"
            raise ExchangeError(f"the ranks did not all meet at {where}: {str(error).splitlines()[0]}") from error
    return RankGroup(None, timeout)


def _form_group(launch: Launch, host: str, timeout: float) -> None:
    deadline = timedelta(seconds=timeout)
    if launch.rank:
        reach_store(host, int(os.environ["MASTER_PORT"]), timeout)
    store, rank, workers = next(dist.rendezvous("env://", timeout=deadline))
    store = dist.PrefixStore(_fresh_prefix(store, rank, workers, timeout), store)
    choose_interface(store, "localhost" if workers == launch.local_workers else host, rank, workers)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=workers, timeout=deadline)


def _fresh_prefix(store: dist.Store, rank: int, workers: int, timeout: float) -> str:
    """A key prefix that the ranks of this attempt share, and that no earlier attempt has used.

    The store outlives a restart, with the last attempt's addresses in it, and each node's agent counts its
    own restarts. So each rank posts a nonce, and rank 0 answers every nonce until all have acknowledged.
    """
    nonce, deadline = uuid.uuid4().hex, time.monotonic() + timeout
    if rank != 0:
        store.set(f"easgd/nonce/{rank}", nonce)
    absent = set(range(1, workers)) if rank == 0 else {0}
    while absent:
        if time.monotonic() > deadline:
            raise ExchangeError(f"rank(s) {sorted(absent)} did not start within exchange.timeout={timeout:g} s")
        time.sleep(0.01)
        if rank != 0:
            if store.check([f"easgd/answer/{nonce}"]):
                prefix = store.get(f"easgd/answer/{nonce}").decode()
                store.set(f"easgd/ack/{prefix}/{rank}", "")
                return prefix
            continue
        absent = {other for other in absent if not store.check([f"easgd/ack/{nonce}/{other}"])}
        for other in absent:
            if store.check([f"easgd/nonce/{other}"]):
                store.set(f"easgd/answer/{store.get(f'easgd/nonce/{other}').decode()}", nonce)
    return nonce


def exchange_group(ranks: RankGroup, device: torch.device) -> dist.ProcessGroup | None:
    """NCCL if every rank has a GPU to itself, since it refuses two ranks on one. Otherwise the job's Gloo."""
    gpu = str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else None
    gpus = ranks.gather(gpu, "choosing a transport")
    if all(gpus) and len(set(gpus)) == len(gpus) and dist.is_initialized():
        group: dist.ProcessGroup = dist.new_group(backend="nccl")
        return group
    return None


def pair_groups(ranks: RankGroup) -> dict[int, list[dist.ProcessGroup]]:
    """For each other rank, two Gloo groups of it and rank 0: one for transfers, and one for heartbeats."""
    with ranks.failures("connecting to the center"):
        timeout = timedelta(seconds=ranks.timeout)
        return {
            rank: [dist.new_group([0, rank], timeout, backend="gloo") for _ in range(2)]
            for rank in range(1, ranks.size)
        }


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
