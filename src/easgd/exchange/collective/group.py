"""A private process group, whose collectives fail with an error that says what happened."""

import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from easgd.core.fragments import tiles
from easgd.core.staging import wait_for
from easgd.util.errors import ExchangeError, UsageError
from easgd.util.memory import bytes_of, tensor_of
from easgd.util.routes import address_towards, facing_the_others
from easgd.util.ticker import Ticker

# NCCL's watchdog ends the process at its own deadline, so that comes after ours, which raises an error.
WATCHDOG_MARGIN_SECONDS = 120.0
BROADCAST_BYTES = 2**26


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
        self.members = [0]
        self.rank = 0
        self.size = 1
        self.backends: dict[str, str] = {}
        """The backend's name for each type of device."""
        self.is_whole = True
        """Until a rank is lost."""
        self.names: list[str] = []
        """For messages, if a member stands for more than its rank."""
        self._group: Any = None
        self._device = torch.device("cpu")
        if alone or not (dist.is_available() and dist.is_initialized()):
            return
        if process_group is not None and dist.get_rank(process_group) < 0:
            raise UsageError(f"rank {dist.get_rank()} is not a member of the process_group it was given")
        parent = process_group or dist.group.WORLD
        self.members = dist.get_process_group_ranks(parent)
        self.rank = dist.get_rank(parent)
        self.size = len(self.members)
        self.backends = dict(pair.split(":") for pair in dist.get_backend_config(parent).split(","))
        if "cpu" not in self.backends:
            self._device = (
                device if device and device.type == "cuda" else torch.device("cuda", torch.cuda.current_device())
            )
        self._group = parent
        self._is_everyone = self.size == dist.get_world_size()
        with self.failures("forming the process group"):
            self._group = self._copy_of_the_world(parent) if self._is_everyone else self._copy_of_a_subgroup(parent)

    @classmethod
    def in_store(
        cls, store: dist.Store, members: list[int], timeout: float, gpu: torch.device | None, has_gloo: bool = True
    ) -> "RankGroup":
        """A group of any ranks, which meet in an unused store. It has NCCL if it is given a GPU."""
        ranks = cls(None, timeout, alone=True)
        ranks.members = members
        ranks.rank = members.index(dist.get_rank())
        ranks.size = len(members)
        ranks.backends = {"cpu": "gloo"} | ({"cuda": "nccl"} if gpu and gpu.type == "cuda" else {})
        if gpu and gpu.type == "cuda" and not has_gloo:
            ranks.backends = {"cuda": "nccl"}
            ranks._device = gpu
        with ranks.failures("forming the process group"):
            ranks._group = ranks._new_group(store)
            ranks._is_everyone = False
        return ranks

    def replaced_by_gloo(self) -> "RankGroup":
        """A collective. It releases this group, and returns one of the same ranks that works in host memory."""
        assert dist.group.WORLD is not None
        prefix = self.gather(uuid.uuid4().hex, "forming the process group")[0]
        store = dist.PrefixStore(f"easgd/{prefix}", dist.group.WORLD.get_group_store())
        ranks = RankGroup(None, self.timeout, alone=True)
        ranks.members = self.members
        ranks.rank = self.rank
        ranks.size = self.size
        ranks.names = self.names
        ranks.backends = {"cpu": "gloo"}
        ranks._is_everyone = False
        address = self._address_for_gloo()
        with self.failures("forming a Gloo group for the streaming rule (GLOO_SOCKET_IFNAME chooses its interface)"):
            ranks._group = ranks._new_group(store, address)
        self.release()
        return ranks

    def _address_for_gloo(self) -> str | None:
        """By default Gloo listens at the address of the host's name, which is often loopback."""
        own = None
        if "GLOO_SOCKET_IFNAME" not in os.environ and "MASTER_ADDR" in os.environ:
            with suppress(OSError, ExchangeError):
                own = address_towards(os.environ["MASTER_ADDR"])
        addresses = self.gather(own, "choosing an interface")
        return own and facing_the_others(own, filter(None, addresses))

    @property
    def is_local(self) -> bool:
        """There is no process group, and so nothing to send."""
        return self._group is None

    def _timeout_for(self, *backends: str) -> timedelta:
        return timedelta(seconds=self.timeout + WATCHDOG_MARGIN_SECONDS * ("nccl" in backends))

    def _copy_of_the_world(self, parent: Any) -> Any:
        backend: str = dist.get_backend(parent)
        backend = backend if backend in ("gloo", "nccl") else dist.get_backend_config(parent)
        return dist.new_group(self.members, self._timeout_for(*self.backends.values()), backend)

    def _copy_of_a_subgroup(self, parent: Any) -> Any:
        """`new_group` may split NCCL's communicator, which needs every rank of the job. This needs only the members."""
        prefix = self.gather(uuid.uuid4().hex, "forming the process group")[0]
        return self._new_group(dist.PrefixStore(f"easgd/{prefix}", parent.get_group_store()))

    def _new_group(self, store: dist.Store, address: str | None = None) -> Any:
        group = dist.ProcessGroup(store, self.rank, self.size)
        kinds = dist.ProcessGroup.BackendType
        if "cpu" in self.backends:
            setup: Any = self._timeout_for("gloo")
            if address:
                setup = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
                setup._timeout = self._timeout_for("gloo")
                setup._devices = [dist.ProcessGroupGloo.create_device(hostname=address)]
            gloo = dist.ProcessGroupGloo(dist.PrefixStore("cpu", store), self.rank, self.size, setup)
            group._register_backend(torch.device("cpu"), kinds.GLOO, gloo)
            group._set_default_backend(kinds.GLOO)
        if self.backends.get("cuda") == "nccl":
            options = dist.ProcessGroupNCCL.Options()
            options._timeout = self._timeout_for("nccl")
            nccl = dist.ProcessGroupNCCL(dist.PrefixStore("cuda", store), self.rank, self.size, options)
            group._register_backend(torch.device("cuda"), kinds.NCCL, nccl)
            group._set_default_backend(kinds.NCCL)
        return group

    def release(self) -> None:
        """Free the group's threads and sockets."""
        group = self._group
        self._group = None
        if group is not None:
            dist.destroy_process_group(group) if self._is_everyone else group.shutdown()

    def name(self, rank: int) -> str:
        return self.names[rank] if self.names else f"rank {self.members[rank]}"

    @contextmanager
    def failures(self, doing: str, only: type[Exception] = Exception) -> Iterator[None]:
        """Turns the transport's errors into one that says what happened. Faults of this machine stay as they are."""
        try:
            yield
        except (ExchangeError, torch.OutOfMemoryError, torch.AcceleratorError):
            raise
        except (RuntimeError, TimeoutError) as error:
            if not isinstance(error, only) or "allocate memory" in str(error) or "out of memory" in str(error):
                raise
            self.is_whole = False
            raise ExchangeError(
                f"{self.name(self.rank)} lost contact with another rank while {doing}: that rank has died, or has "
                f"not kept up for {self.timeout:g} s (the timeout). The transport said: {str(error).splitlines()[0]}"
            ) from error

    # The group is passed by position: given as a keyword, torch's error logger fails on one that it did not make.

    def all_reduce_(self, tensor: Tensor, doing: str, op: Any = dist.ReduceOp.SUM, async_op: bool = False) -> Any:
        with self.failures(doing):
            return None if self.is_local else dist.all_reduce(tensor, op, self._group, async_op)

    def all_to_all(self, tensor: Tensor, doing: str) -> Tensor:
        """`tensor` has a row for each rank. The result has each rank's row for this one."""
        if self.is_local:
            return tensor
        received = torch.empty_like(tensor)
        with self.failures(doing):
            dist.all_to_all_single(received, tensor, None, None, self._group)
        return received

    def all_gather(self, tensor: Tensor, doing: str) -> Tensor:
        """A row for each rank."""
        if self.is_local:
            return tensor[None]
        rows = tensor.new_empty(self.size, len(tensor))
        with self.failures(doing):
            dist.all_gather(list(rows), tensor, self._group)
        return rows

    def send(self, tensor: Tensor, rank: int, patience: timedelta | None = None) -> None:
        with self.failures("relaying a transfer"):
            self._group.send([tensor], rank, 0).wait(patience or timedelta(seconds=self.timeout))

    def receive_(self, tensor: Tensor, rank: int, patience: timedelta | None = None) -> None:
        with self.failures("relaying a transfer"):
            self._group.recv([tensor], rank, 0).wait(patience or timedelta(seconds=self.timeout))

    @torch.no_grad()
    def broadcast_(self, tensor: Tensor, source: int) -> None:
        """It blocks, and goes in parts so that a center in host memory needs no copy on the device."""
        if self.is_local:
            return
        whole = tensor.detach().contiguous()
        data = whole.view(-1).view(torch.uint8)
        ticker = Ticker()
        for tile in tiles(len(data), BROADCAST_BYTES):
            ticker.show(f"Sharing rank {source}'s weights", tile.start / len(data), tile.start)
            staged = data[tile].to(self._device)
            with self.failures("sharing weights"):
                dist.broadcast(staged, None, self._group, group_src=source)
            self._wait("sharing weights")
            if self.rank != source:
                data[tile].copy_(staged)
        if self.rank != source and not tensor.is_contiguous():
            tensor.copy_(whole)

    def broadcast_bytes(self, data: bytes, source: int) -> bytes:
        length = self.gather(len(data), "sharing state")[source]
        tensor = tensor_of(data) if self.rank == source else torch.empty(length, dtype=torch.uint8)
        self.broadcast_(tensor, source)
        return bytes(bytes_of(tensor))

    def gather(self, value: Any, doing: str) -> list[Any]:
        """Every rank's JSON-serialisable value, in rank order. `doing` completes the error if a rank is lost."""

        def on_host(tensor: Tensor) -> Tensor:
            rows = self.all_gather(tensor.to(self._device), doing)
            self._wait(doing)
            return rows.cpu()

        data = json.dumps(value).encode()
        if self.is_local:
            return [json.loads(data)]
        longest = int(on_host(torch.tensor([len(data)], device="cpu")).max())
        return [json.loads(bytes(bytes_of(row))) for row in on_host(tensor_of(data.ljust(longest)))]

    def _wait(self, doing: str) -> None:
        """NCCL only queues a collective, and reports no error when a rank on the same machine dies."""
        if self._device.type == "cuda":
            with self.failures(doing):
                wait_for(torch.cuda.current_stream(self._device).record_event(), self.timeout)
