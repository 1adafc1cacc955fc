"""The job's training data as one numbered stream of batches, the same however many workers share it."""

import math
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from easgd.data.shuffle import LazyShuffle, derive_seed
from easgd.tasks import Task
from easgd.util.errors import UsageError

# Up to this many rows, drawing an epoch's whole order at once costs next to nothing.
MAX_WHOLE_ROWS = 2**18


class BatchStream:
    def __init__(self, task: Task, batch_size: int, seed: int) -> None:
        if task.size("train") < 1:
            raise UsageError("the training split has no rows")
        self._task, self._seed = task, seed
        self.is_lazy = True
        """The first release drew an epoch's whole order at once, however long. Its runs keep that order."""
        self._epoch = lru_cache(maxsize=2)(self._draw_epoch)
        self.resize(batch_size)

    def resize(self, batch_size: int) -> None:
        """A center's job keeps its first worker's batch size, whatever this worker's own is."""
        self.batch_size, self.per_epoch = batch_size, math.ceil(self._task.size("train") / batch_size)
        self._epoch.cache_clear()

    def count(self, epochs: float) -> int:
        """The batches in that many epochs."""
        return max(1, round(epochs * self.per_epoch))

    def count_for_rows(self, rows: int) -> int:
        """The fewest batches that hold that many rows. The last of each epoch may be short."""
        epochs, rest = divmod(rows, self._task.size("train"))
        return epochs * self.per_epoch + math.ceil(rest / self.batch_size)

    def reorder(self, seed: int, is_lazy: bool) -> None:
        self._seed, self.is_lazy = seed, is_lazy
        self._epoch.cache_clear()

    def rows(self, index: int) -> Tensor:
        epoch, position = divmod(index, self.per_epoch)
        return self._epoch(epoch)[position]

    def count_rows(self, first: int, stop: int) -> int:
        """In that range of batches. Other workers' lazy batches are not drawn just to be counted."""
        if not self._draws_lazily():
            return sum(len(self.rows(index)) for index in range(first, stop))
        starts = (index % self.per_epoch * self.batch_size for index in range(first, stop))
        return sum(min(self.batch_size, self._task.size("train") - start) for start in starts)

    def _draws_lazily(self) -> bool:
        has_own_order = getattr(self._task.epoch, "__func__", None) is not Task.epoch
        return self.is_lazy and not has_own_order and self._task.size("train") > MAX_WHOLE_ROWS

    def _draw_epoch(self, epoch: int) -> Sequence[Tensor]:
        generator = torch.Generator().manual_seed(derive_seed(self._seed, "epoch", epoch))
        if self._draws_lazily():
            return LazyShuffle(self._task.size("train"), self.batch_size, generator)
        batches = self._task.epoch(self.batch_size, generator)
        if len(batches) != self.per_epoch:
            raise UsageError(f"the task's epoch() gave {len(batches)} batches instead of {self.per_epoch}")
        return batches


def to_device(batch: Any, device: torch.device) -> Any:
    if device.type == "cpu":
        return batch
    if isinstance(batch, Tensor):
        if device.type == "cuda" and batch.is_cpu:
            return batch.pin_memory().to(device, non_blocking=True)
        return batch.to(device)
    if isinstance(batch, Mapping):
        return {key: to_device(value, device) for key, value in batch.items()}
    if isinstance(batch, list | tuple):
        return getattr(batch, "_make", type(batch))([to_device(value, device) for value in batch])
    return batch
