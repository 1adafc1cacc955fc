"""Moving values between the weights and the stripes of a fragment.

Each rank of an island does the arithmetic, and keeps the elastic state, for one stripe of every fragment. A stripe is
a run of whole blocks, so its encoding is a part of the fragment's. FSDP2's shards follow the tensors' rows instead, so
values must change hands. They do so a tile at a time, and no rank ever holds much that is not its own.

For a plain worker, the stripe is the whole fragment.
"""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from easgd.core import sharding
from easgd.core.codec import BLOCK
from easgd.core.fragments import Fragment, tiles
from easgd.core.layout import Layout
from easgd.core.staging import CPU
from easgd.exchange.island.group import Island
from easgd.rules.elastic import take_gaps_

Parts = Iterator[tuple[int, Tensor]]
"""A flat vector as parts, each with its offset. A part is good until the next is asked for."""
Tensors = Sequence[Tensor | None]
"""One for each of the layout's, whole or sharded. None stands for zeros."""

MIN_TILE = 2**12
TILES_IN_A_SHARE = 32
"""On a CPU, all ranks' tiles together are at most this fraction of one rank's stripes, and add little to its memory."""
TOGETHER_ON_A_GPU = 2**25
"""A tile costs a hundred kernel launches whatever its size. So up to this many values, a fragment is one tile."""


class Stripes:
    """In an island, every method that moves values is a collective."""

    def __init__(self, island: Island, layout: Layout, fragments: list[Fragment], tile: int) -> None:
        self._island = island
        self._layout = layout
        self._fragments = fragments
        self.size = sum(len(fragment.own) for fragment in fragments)
        """Of this rank's stripes together. In a vector of them, a fragment's is at `fragment.kept`."""
        self.tile = tile
        if island.size > 1:
            on_a_cpu = min(tile, layout.size // (island.size * TILES_IN_A_SHARE))
            together = min(island.poll("starting", lambda: on_a_cpu if layout.device == CPU else TOGETHER_ON_A_GPU))
            self.tile = max(MIN_TILE, together // island.size // BLOCK * BLOCK)

    def tiles(self, fragment: Fragment) -> Iterator[slice]:
        """Of this rank's stripe. Every rank gets as many, so some may be empty."""
        for span in tiles(len(fragment.stripe(0)), self.tile):
            yield slice(span.start, max(span.start, min(span.stop, len(fragment.own))))

    def read_(self, out: Tensor, fragment: Fragment, tensors: Tensors | None = None) -> Tensor:
        """Fill `out` with this rank's stripe of the weights, or with as much of it as fits."""
        if self._island.size == 1:
            return self._layout.read_(out, fragment.start, tensors)
        for span in self.tiles(fragment):
            self._read_tile_(out[span], fragment, span, tensors or self._layout.tensors)
        return out

    def take_gap_(self, gap: Tensor, fragment: Fragment, span: slice, center: Tensor) -> None:
        """gap = x - c, for one tile."""
        if self._island.size == 1:
            take_gaps_(*self._layout.match(self._layout.tensors, fragment.start + span.start, center, gap))
        else:
            self._read_tile_(gap, fragment, span, self._layout.tensors).sub_(center)

    def subtract_(self, values: Tensor, fragment: Fragment, span: slice, tensors: Tensors) -> None:
        """From one tile."""
        if tensors and self._island.size > 1:
            values.sub_(self._read_tile_(torch.zeros_like(values), fragment, span, tensors))
        elif tensors:
            parts, views = self._layout.match(tensors, fragment.start + span.start, values)
            if parts:
                torch._foreach_sub_(views, parts)

    def spread(self, fragment: Fragment, tile_at: Callable[[slice], Tensor]) -> Parts:
        """The whole fragment on every rank, given each rank's tiles."""
        for span in self.tiles(fragment):
            tile = tile_at(span)
            if self._island.size == 1:
                yield fragment.start + span.start, tile
                continue
            ranges = self._ranges(fragment, span)
            padded = (
                tile if len(tile) == len(ranges[0]) else torch.cat([tile, tile.new_zeros(len(ranges[0]) - len(tile))])
            )
            rows = self._island.all_gather(padded)
            if len(padded) == len(fragment.stripe(0)):  # whole stripes, which lie end to end
                yield fragment.start, rows.view(-1)[: len(fragment)]
                continue
            for held, row in zip(ranges, rows, strict=True):
                if held:
                    yield held.start, row[: len(held)]

    def spread_all(self, stripes: Tensor) -> Parts:
        """The whole model on every rank, given a vector of each rank's stripes."""
        if self._island.size == 1:
            yield 0, stripes
            return
        for fragment in self._fragments:
            yield from self.spread(fragment, stripes[fragment.kept].__getitem__)

    def to_flat(self, stripes: Tensor) -> Tensor:
        """A vector of this rank's stripes, as one of the weights that it holds."""
        return stripes if self._island.size == 1 else self._layout.collect(self.spread_all(stripes))

    def _ranges(self, fragment: Fragment, span: slice) -> list[range]:
        """Each rank's tile, in the flat order."""
        return [fragment.stripe(rank)[span.start : span.start + self.tile] for rank in range(self._island.size)]

    def _read_tile_(self, out: Tensor, fragment: Fragment, span: slice, tensors: Tensors) -> Tensor:
        layout = self._layout
        island = self._island
        ranges = self._ranges(fragment, span)
        if not layout.is_sharded and fragment.stop <= layout.parameter_size:  # every replica has all that it needs
            return layout.read_(out, ranges[island.rank].start, tensors)
        rows = torch.zeros(island.size, len(ranges[0]), dtype=layout.dtype, device=layout.device)
        for rank, (wanted, row) in enumerate(zip(ranges, rows, strict=True)):
            layout.read_(row[: len(wanted)], wanted.start, self._to_give(tensors, rank))
        # One rank gives each value and the others give zero, so the sum is exact.
        return out.copy_(island.all_to_all(rows).sum(0)[: len(out)])

    def _to_give(self, tensors: Tensors, receiver: int) -> Tensors:
        """Ranks differ in their BatchNorm statistics. As under DDP, the first rank's count."""
        layout = self._layout
        rank = self._island.rank

        def gives(name: str, own: Tensor) -> bool:
            if sharding.is_sharded(own):
                return sharding.is_first_replica(own)
            return rank == (0 if name in layout.buffer_names else receiver)

        return [tensor if gives(*entry) else None for entry, tensor in zip(layout.named.items(), tensors, strict=True)]
