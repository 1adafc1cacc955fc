"""Cutting a job's batches into one worker's steps, which may be smaller or larger."""

from collections import deque
from dataclasses import dataclass

import torch
from torch import Tensor

from easgd.exchange.client.leases import LeasedBatch


@dataclass(frozen=True)
class Cut:
    """One step's rows, and where they came from. Batches that were not leased have None in place of their origin."""

    batches: list[Tensor]
    first: LeasedBatch | None
    completed: list[tuple[LeasedBatch, int]]
    """Those of the job's batches whose last rows are in it, with their sizes."""


class Cutter:
    def __init__(self, batch_size: int, accumulate: int) -> None:
        self._batch_size = batch_size
        self._accumulate = accumulate
        self.rows_per_step = batch_size * accumulate
        self._held: deque[tuple[LeasedBatch | None, Tensor]] = deque()
        self._used = 0
        """Rows of the first held batch that an earlier step has had."""

    @property
    def rows(self) -> int:
        return sum(len(rows) for _, rows in self._held) - self._used

    def add(self, origin: LeasedBatch | None, rows: Tensor) -> None:
        self._held.append((origin, rows))

    def has_a_step(self, job_batch_size: int) -> bool:
        if job_batch_size == self._batch_size:
            return len(self._held) >= self._accumulate
        return self.rows >= self.rows_per_step

    def cut(self, job_batch_size: int) -> Cut:
        """A step, or whatever is left. Batches of the right size stay whole, as they may be sorted by length."""
        is_whole = job_batch_size == self._batch_size
        parts: list[Tensor] = []
        first = self._held[0][0]
        completed = []
        wanted = self.rows_per_step
        while self._held and (len(parts) < self._accumulate if is_whole else wanted):
            origin, rows = self._held[0]
            parts.append(part := rows[self._used :] if is_whole else rows[self._used : self._used + wanted])
            self._used = self._used + len(part)
            wanted = wanted - len(part)
            if self._used == len(rows):
                completed += [(origin, len(rows))] if origin else []
                self._held.popleft()
                self._used = 0
        return Cut(parts if is_whole else list(torch.cat(parts).split(self._batch_size)), first, completed)
