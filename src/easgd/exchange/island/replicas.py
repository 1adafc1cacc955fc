"""Keeping the replicas of an island one model, and noticing if they are not, because nothing averages gradients."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from easgd.core import sharding
from easgd.core.layout import Layout
from easgd.exchange.island.group import Island
from easgd.util.errors import UsageError

TOLERANCE = 1e-4
"""Of the weights' norm. Unlike GPUs in one machine may round differently."""
FIRST_CHECKS = 4


def share_shards(tensors: Iterable[Any]) -> None:
    """Under hybrid sharding several ranks hold each shard, and FSDP2 does not start them from the same values."""
    for tensor in filter(sharding.is_sharded, tensors):
        mesh = tensor.device_mesh
        shard = sharding.local(tensor)
        for dimension in range(mesh.ndim - 1) if shard.numel() else ():
            dist.broadcast(values := shard.to(mesh.device_type), group=mesh.get_group(dimension), group_src=0)
            shard.copy_(values)


def share_learnt_buffers(island: Island, layout: Layout) -> None:
    """Each rank moves them by its own rows. As under DDP, the first rank's count."""
    for name in layout.chosen_buffers if island.size > 1 else ():
        if not sharding.is_sharded(buffer := layout.named[name].detach()):
            buffer.copy_(island.all_gather(buffer.flatten())[0].view(buffer.shape))


class ReplicaCheck:
    """It waits for the device, so it looks in the first periods, and then ever more seldom."""

    def __init__(self, island: Island, sample: Callable[[], Tensor]) -> None:
        self._island = island
        self._sample = sample
        self._periods = 0
        self._has_differed = False

    def note_period(self) -> None:
        self._periods += 1
        if self._periods <= FIRST_CHECKS or self._periods.bit_count() == 1 or self._has_differed:
            samples = torch.tensor(self._island.poll("comparing replicas", lambda: self._sample().tolist()))
            distances = (samples - samples[0]).norm(dim=1)
            differs = bool(distances.max() > TOLERANCE * samples[0].norm())
            # Once may be a fault on one rank, which the next reset from the center mends.
            if differs and self._has_differed:
                first, other = map(self._island.ranks.name, (0, int(distances.argmax())))
                raise UsageError(
                    f"{first} and {other} are one island, but their weights differ. Its ranks must take the same "
                    "steps: run the model through its DistributedDataParallel wrapper, with one learning rate"
                )
            self._has_differed = differs
