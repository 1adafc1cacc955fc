"""Two ways to add all ranks' gaps to the center. A few numbers from each rank ride along as notes."""

from typing import Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from easgd.core import rule
from easgd.core.codec import BLOCK, Codec
from easgd.exchange.collective.group import RankGroup


class Reducer(Protocol):
    gap: Tensor
    own_notes: Tensor
    bytes_sent: int
    """By this rank in each exchange, on a ring."""

    def round_gap(self) -> None:
        """Make `gap` what the others will receive."""

    def move(self, center: Tensor, rate: float) -> Tensor:
        """A collective that leaves the center alone if it fails. Returns all notes, a row for each rank."""


class PlainReducer:
    """One all-reduce, in place."""

    def __init__(self, ranks: RankGroup, center: Tensor, notes: int) -> None:
        self._ranks = ranks
        self._buffer = center.new_zeros(len(center) + ranks.size * notes)
        self.gap, self._notes = self._buffer[: len(center)], self._buffer[len(center) :].view(ranks.size, notes)
        self.own_notes = center.new_zeros(notes)
        self.bytes_sent = 2 * (ranks.size - 1) * self._buffer.nbytes // ranks.size

    def round_gap(self) -> None:
        pass

    def move(self, center: Tensor, rate: float) -> Tensor:
        self._notes.zero_()[self._ranks.rank].copy_(self.own_notes)
        if self._ranks.group is not None:
            dist.all_reduce(self._buffer, group=self._ranks.group)
        rule.move_center_(center, self.gap, rate)
        return self._notes


class EncodedReducer:
    """An all-reduce would round or overflow its running sums. So each rank adds up one shard in full precision,
    between an all-to-all and an all-gather, and carries what the sum's own encoding drops into the next exchange."""

    def __init__(self, ranks: RankGroup, center: Tensor, notes: int, codec: Codec, remainder: Tensor | None) -> None:
        self._ranks, self._codec = ranks, codec
        self._shard = -(-len(center) // (ranks.size * BLOCK)) * BLOCK
        self._shard_bytes = codec.bytes_for(self._shard)
        self.gap = torch.zeros_like(center)
        self.remainder = center.new_zeros(self._shard) if remainder is None else remainder.to(center, copy=True)
        self._outgoing = codec.empty(ranks.size * self._shard, center.device)
        # The all-to-all's result is spent by the time the all-gather needs its memory.
        row_bytes = self._shard_bytes + 4 * notes
        self._incoming = self._outgoing.new_zeros(ranks.size * row_bytes)
        self._sum = self._outgoing.new_zeros(row_bytes)
        self.own_notes = self._sum[self._shard_bytes :].view(torch.float32)
        self.bytes_sent = (ranks.size - 1) * (self._shard_bytes + row_bytes)

    def round_gap(self) -> None:
        self._codec.round_(self.gap, self._outgoing)

    def move(self, center: Tensor, rate: float) -> Tensor:
        codec, group, size = self._codec, self._ranks.group, self._ranks.size
        shards, rows = self._outgoing, self._sum[None]
        if group is not None:
            shards = self._incoming[: len(self._outgoing)]
            dist.all_to_all_single(shards, self._outgoing, group=group)
        total = self.remainder.clone()
        for shard in shards.view(size, -1):
            codec.add_(total, shard)
        for part, encoded in codec.pieces(total, self._sum):
            part.sub_(codec.decode(encoded.copy_(codec.encode(part)), len(part)))
        if group is not None:
            rows = self._incoming.view(size, -1)
            dist.all_gather(list(rows), self._sum, group=group)
        self.remainder.copy_(total)
        for part, row in zip(center.split(self._shard), rows, strict=False):  # a small model leaves some shards empty
            codec.add_(part, row, rate)
        return rows[:, self._shard_bytes :].contiguous().view(torch.float32)
