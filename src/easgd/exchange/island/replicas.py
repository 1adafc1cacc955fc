"""Noticing that the replicas of an island are not one model, because nothing averages their gradients."""

from collections.abc import Callable

import torch
from torch import Tensor

from easgd.exchange.island.group import Island
from easgd.util.errors import UsageError

TOLERANCE = 1e-4
"""Of the weights' norm. Unlike GPUs in one machine may round differently."""
FIRST_CHECKS = 4


class ReplicaCheck:
    """It waits for the device, so it looks in the first periods, and then ever more seldom."""

    def __init__(self, island: Island, sample: Callable[[], Tensor]) -> None:
        self._island, self._sample = island, sample
        self._periods, self._has_differed = 0, False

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
