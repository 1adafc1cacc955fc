"""Ways to add all ranks' gaps to a fragment of the center. A few numbers from each rank ride along as notes.

Both work on the device of their buffer. With offload, the center and the remainder pass through it a tile at a time.
If a collective fails, they change nothing.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from easgd.core.codec import BLOCK, Codec
from easgd.core.fragments import tiles
from easgd.exchange.collective.group import RankGroup
from easgd.rules.elastic import move_center_
from easgd.rules.step_length import SAMPLE_VALUES, Gauge
from easgd.rules.streaming import StreamingCoupling, Updates

NOTES = 4
# What each rank tells the others with its gap. The streaming rule has other uses for the last two, and more.
DISTANCE, IS_TRAINING, STEP_SECONDS, TRANSFER_SECONDS = range(NOTES)
STREAMING_NOTES = 11
WORK, WISH, AGE, LEAD_STEPS, IS_WAITING, MOMENTUM, TAKES_GAIN, GAIN, PERIOD = range(STEP_SECONDS, STREAMING_NOTES)


class Reducer(Protocol):
    """One fragment's."""

    codec: Codec | None
    buffer_size: int
    data_size: int
    """The buffer's first values, which hold this rank's gap."""
    bytes_sent: int
    """By this rank in each exchange, on a ring."""

    def move_center(self, buffer: Tensor, own_notes: Tensor) -> Tensor:
        """A collective. Returns all notes, a row for each rank."""


class PlainReducer:
    """One all-reduce, in place."""

    codec: Codec | None = None

    def __init__(self, ranks: RankGroup, center: Tensor, rate: float, tile: int) -> None:
        self._ranks = ranks
        self._center = center
        self._rate = rate
        self._tile = tile
        self.data_size = len(center)
        self.buffer_size = len(center) + ranks.size * NOTES
        self.bytes_sent = 2 * (ranks.size - 1) * self.buffer_size * center.itemsize // ranks.size

    def move_center(self, buffer: Tensor, own_notes: Tensor) -> Tensor:
        notes = buffer[self.data_size :].view(-1, NOTES).zero_()
        notes[self._ranks.rank].copy_(own_notes)
        self._ranks.all_reduce_(buffer, "exchanging")
        for span, center in _updating(self._center, buffer.device, self._tile):
            move_center_(center, buffer[span], self._rate)
        return notes


class EncodedReducer:
    """An all-reduce would round or overflow its running sums. So each rank adds up one shard in full precision,
    between an all-to-all and an all-gather, and carries what the sum's own encoding drops into the next exchange."""

    def __init__(
        self, ranks: RankGroup, center: Tensor, rate: float, tile: int, codec: Codec, remainder: Tensor
    ) -> None:
        self._ranks = ranks
        self._center = center
        self._rate = rate
        self._tile = tile
        self._codec = codec
        self.codec: Codec | None = codec
        self._remainder = remainder
        self._shard_bytes = codec.bytes_for(len(remainder))
        self.data_size = codec.bytes_for(len(center))
        self.buffer_size = ranks.size * self._shard_bytes
        self.bytes_sent = (ranks.size - 1) * (2 * self._shard_bytes + 4 * NOTES)

    @staticmethod
    def shard_size(values: int, ranks: int) -> int:
        return -(-max(1, values) // (ranks * BLOCK)) * BLOCK

    def move_center(self, buffer: Tensor, own_notes: Tensor) -> Tensor:
        codec = self._codec
        ranks = self._ranks
        buffer[self.data_size :].zero_()
        total = self._remainder.to(buffer.device, copy=True, non_blocking=True)
        for shard in ranks.all_to_all(buffer.view(ranks.size, -1), "exchanging"):
            codec.add_(total, shard)
        rows = self._share_sum(total, own_notes.float(), ranks.all_gather)
        return rows[:, self._shard_bytes :].contiguous().view(torch.float32)

    def _share_sum(self, total: Tensor, notes: Tensor, gather: Callable[[Tensor, str], Tensor]) -> Tensor:
        """Moves the center by every rank's `total`. Returns their encodings, each followed by that rank's `notes`."""
        codec = self._codec
        own_row = total.new_empty(self._shard_bytes + notes.nbytes, dtype=torch.uint8)
        own_row[self._shard_bytes :].view(torch.float32).copy_(notes)
        for span in tiles(len(total), self._tile):
            scratch = total[span].clone()
            total[span].sub_(codec.decode(codec.encode_(scratch, codec.part(own_row, span)), scratch))
        rows = gather(own_row, "exchanging")
        self._remainder.copy_(total, non_blocking=True)
        for shard, row in zip(self._center.split(len(total)), rows, strict=False):  # a small model leaves some empty
            for span, center in _updating(shard, total.device, self._tile):
                codec.add_(center, codec.part(row, span), self._rate)
        return rows


class Shard(NamedTuple):
    """What a rank keeps for the part of a fragment that it adds up."""

    remainder: Tensor
    average: Tensor
    """Of the center's recent moves."""
    parameters: int
    """So many of its first values are parameters, and the rest get no momentum."""
    gauge: Tensor | None
    """The state of its `Gauge`, if the step is adaptive."""
    leverage: float


def sampled_blocks(values: int) -> range:
    """Of a shard with that many parameters. Whole blocks can be decoded without the rest."""
    blocks = -(-values // BLOCK)
    return range(0, blocks, max(1, -(-blocks * BLOCK // SAMPLE_VALUES)))


class WeightedReducer(EncodedReducer):
    """The streaming rule's. The notes travel with the shards, since they hold each rank's weight in the sum."""

    def __init__(
        self, ranks: RankGroup, center: Tensor, coupling: StreamingCoupling, tile: int, codec: Codec, shard: Shard
    ) -> None:
        super().__init__(ranks, center, 1.0, tile, codec, shard.remainder)
        self._coupling = coupling
        self._shard = shard
        self.bytes_sent = 2 * (ranks.size - 1) * (self._shard_bytes + 4 * STREAMING_NOTES)

    def move_center(self, buffer: Tensor, own_notes: Tensor) -> Tensor:
        ranks = self._ranks
        size = self._shard_bytes
        buffer[self.data_size :].zero_()
        shard = self._shard
        gauge = None if shard.gauge is None else Gauge(shard.gauge.to(buffer.device, non_blocking=True))
        if gauge:
            own_notes[MOMENTUM].copy_(gauge.momentum)
            own_notes[GAIN].copy_(gauge.gain)
        notes = own_notes.float().view(torch.uint8).expand(ranks.size, -1)
        rows = ranks.all_to_all(torch.cat([buffer.view(ranks.size, -1), notes], 1), "exchanging")
        notes = rows[:, size:].contiguous().view(torch.float32)
        updates = updates_of(notes)
        if gauge:
            gaps, center = self._samples(rows[:, :size])
            merge = updates.merge_adaptively(gauge, gaps.to(gauge.state.dtype), center, shard.leverage)
        else:
            merge = updates.merge_by_age(self._coupling.momentum)
        total = self._remainder.to(buffer.device, copy=True, non_blocking=True)
        beta = self._coupling.beta or 1.0
        for span, average in _updating(shard.average, buffer.device, self._tile):
            scratch = torch.empty_like(average)
            decoded = (self._codec.decode(self._codec.part(row, span), scratch) for row in rows)
            total[span].add_(merge.move(decoded, average, max(0, shard.parameters - span.start), beta), alpha=beta)
        if gauge and shard.gauge is not None and gauge.state is not shard.gauge:
            shard.gauge.copy_(gauge.state, non_blocking=True)
        # Gloo's all-gather goes round a ring, and pays the link's latency once for each rank.
        self._share_sum(total, notes[0], lambda row, doing: ranks.all_to_all(row.repeat(ranks.size, 1), doing))
        return notes

    def _samples(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """The same blocks of each rank's gap, and of the center."""
        parameters = self._shard.parameters
        blocks = sampled_blocks(parameters)
        picked = rows.unflatten(1, (-1, self._codec.bytes_for(BLOCK)))[:, : blocks.stop : blocks.step]
        values = torch.empty(len(rows) * len(blocks) * BLOCK, device=rows.device)
        gaps = self._codec.decode(picked.contiguous().view(-1), values).view(len(rows), -1)
        own = self._center[self._ranks.rank * len(self._remainder) :][:parameters]
        center = torch.cat([own[block * BLOCK :][:BLOCK] for block in blocks])
        gaps[:, len(center) :].zero_()
        return gaps, center.to(rows.device, non_blocking=True)


def updates_of(notes: Tensor) -> Updates:
    """A rank whose update was dropped has done no work."""
    distances = notes[:, DISTANCE]
    work = notes[:, WORK] * (distances.isfinite() & (distances >= 0))
    return Updates(work, *(notes[:, note] for note in (LEAD_STEPS, AGE, IS_TRAINING, TAKES_GAIN, PERIOD)))


def _updating(flat: Tensor, device: torch.device, tile: int) -> Iterator[tuple[slice, Tensor]]:
    """The tiles of `flat`, on `device`, to be changed in place."""
    for span in tiles(len(flat), tile):
        yield span, (staged := flat[span].to(device, non_blocking=True))
        if flat.device != device:
            flat[span].copy_(staged, non_blocking=True)
