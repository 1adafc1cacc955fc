"""A private process group, and the few blocking collectives that set-up and checkpoints need."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from easgd.util.errors import ExchangeError, UsageError
from easgd.util.memory import bytes_of, tensor_of


class RankGroup:
    """The ranks of `process_group`, on a group of their own so that nobody else's collectives interleave.

    Building one is a collective. If `alone`, or without `torch.distributed`, it is a group of one.
    """

    def __init__(
        self,
        process_group: dist.ProcessGroup | None,
        timeout: float,
        *,
        device: torch.device | None = None,
        alone: bool = False,
    ) -> None:
        self.timeout = timeout
        self.group: dist.ProcessGroup | None = None
        self.members, self.rank, self.size = [0], 0, 1
        self.device = torch.device("cpu")
        """Where the group's backend wants its tensors."""
        if alone or not (dist.is_available() and dist.is_initialized()):
            return
        if process_group is not None and dist.get_rank(process_group) < 0:
            raise UsageError(f"rank {dist.get_rank()} is not a member of the process_group it was given")
        self.group = process_group or dist.group.WORLD
        self.members = dist.get_process_group_ranks(self.group)
        self.rank, self.size = dist.get_rank(self.group), len(self.members)
        if "gloo" not in dist.get_backend_config(self.group) and torch.cuda.is_available():
            on_gpu = device is not None and device.type == "cuda"
            self.device = device if device and on_gpu else torch.device("cuda", torch.cuda.current_device())
        backend, self._is_everyone = dist.get_backend(self.group), self.size == dist.get_world_size()
        if not self._is_everyone:
            # Torch names a group that only its members form after how many groups each already has.
            count = len(dist.distributed_c10d._world.pg_names)
            for _ in range(max(self.gather(count, "forming the process group")) - count):
                dist.new_group([dist.get_rank()], backend="gloo", use_local_synchronization=True)
        with self.failures("forming the process group"):
            self.group = dist.new_group(
                self.members,
                timeout=timedelta(seconds=timeout),
                backend=backend if backend in ("gloo", "nccl") else None,
                use_local_synchronization=not self._is_everyone,
            )

    def release(self) -> None:
        """Free the group's threads and sockets. That of only some ranks stays, or its name would be used again."""
        if self.group is not None and self._is_everyone:
            dist.destroy_process_group(self.group)
        self.group = None

    def name(self, rank: int) -> str:
        return f"rank {self.members[rank]}"

    @contextmanager
    def failures(self, doing: str) -> Iterator[None]:
        """Turns the transport's errors into one that says what happened."""
        try:
            yield
        except RuntimeError as error:
            raise ExchangeError(
                f"{self.name(self.rank)} lost contact with another rank while {doing}: that rank has died, or has "
                f"not kept up for {self.timeout:g} s (the timeout). The transport said: {str(error).splitlines()[0]}"
            ) from error

    @torch.no_grad()
    def broadcast_(self, tensor: Tensor, source: int) -> None:
        if self.group is not None:
            staged = tensor.detach().to(self.device).contiguous()
            with self.failures("sharing weights"):
                dist.broadcast(staged.view(-1).view(torch.uint8), self.members[source], self.group)
            if self.rank != source:
                tensor.copy_(staged)

    def broadcast_bytes(self, data: bytes, source: int) -> bytes:
        length = self.gather(len(data), "sharing state")[source]
        tensor = tensor_of(data) if self.rank == source else torch.empty(length, dtype=torch.uint8)
        self.broadcast_(tensor, source)
        return bytes(bytes_of(tensor))

    def gather(self, value: Any, doing: str) -> list[Any]:
        """Every rank's JSON-serialisable value, in rank order. `doing` completes the error if a rank is lost."""
        data = json.dumps(value).encode()
        if self.group is None:
            return [json.loads(data)]
        with self.failures(doing):
            longest = int(max(self._all_gather(torch.tensor([len(data)]))))
            return [json.loads(bytes(bytes_of(piece))) for piece in self._all_gather(tensor_of(data.ljust(longest)))]

    def _all_gather(self, tensor: Tensor) -> list[Tensor]:
        pieces = [torch.empty_like(tensor, device=self.device) for _ in self.members]
        dist.all_gather(pieces, tensor.to(self.device), self.group)
        return [piece.cpu() for piece in pieces]
