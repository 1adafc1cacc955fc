"""The job's training data as one numbered stream of batches, the same however many workers share it."""

import hashlib
import math
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from easgd.data.shuffle import LazyShuffle, whole_shuffle
from easgd.tasks import Task
from easgd.util.errors import UsageError


def derive_seed(*parts: object) -> int:
    """Unrelated random streams from one seed; `seed + rank` would make neighbouring seeds share them."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:8]) >> 1


class BatchStream:
    def __init__(self, task: Task, batch_size: int, seed: int) -> None:
        if task.size("train") < 1:
            raise UsageError("the training split has no rows")
        self._task, self._batch_size, self._seed = task, batch_size, seed
        self.per_epoch = math.ceil(task.size("train") / batch_size)
        self.is_lazy = True
        """The first release drew an epoch's whole order at once, however long. Its runs keep that order."""
        self._epoch = lru_cache(maxsize=2)(self._draw_epoch)

    def count(self, epochs: float) -> int:
        """The batches in that many epochs."""
        return max(1, round(epochs * self.per_epoch))

    def count_for_rows(self, rows: int) -> int:
        """The fewest batches that hold that many rows. The last of each epoch may be short."""
        epochs, rest = divmod(rows, self._task.size("train"))
        return epochs * self.per_epoch + math.ceil(rest / self._batch_size)

    def reorder(self, seed: int, is_lazy: bool) -> None:
        self._seed, self.is_lazy = seed, is_lazy
        self._epoch.cache_clear()

    def rows(self, index: int) -> Tensor:
        epoch, position = divmod(index, self.per_epoch)
        return self._epoch(epoch)[position]

    def _draw_epoch(self, epoch: int) -> Sequence[Tensor]:
        seed = derive_seed(self._seed, "epoch", epoch)
        batches = self._task.epoch(self._batch_size, torch.Generator().manual_seed(seed))
        if isinstance(batches, LazyShuffle) and not self.is_lazy:
            batches = whole_shuffle(self._task.size("train"), self._batch_size, torch.Generator().manual_seed(seed))
        if len(batches) != self.per_epoch:
            raise UsageError(f"the task's epoch() gave {len(batches)} batches instead of {self.per_epoch}")
        return batches


def to_device(batch: Any, device: torch.device) -> Any:
    if device.type == "cpu":
        return batch
    if isinstance(batch, Tensor):
        return (batch.pin_memory() if batch.is_cpu else batch).to(device, non_blocking=True)
    if isinstance(batch, Mapping):
        return {key: to_device(value, device) for key, value in batch.items()}
    if isinstance(batch, list | tuple):
        return getattr(batch, "_make", type(batch))([to_device(value, device) for value in batch])
    return batch
