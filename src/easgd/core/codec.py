"""Smaller encodings of a flat vector. Both work in blocks, so any run of whole blocks decodes on its own."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from easgd.util.errors import UsageError

BLOCK = 256
TILE = 2**19
"""Arithmetic on a CPU takes this many values at a time, so that all its steps after the first work in the cache."""
DEVICE_TILE = 2**22
"""On a GPU, launching a kernel costs more than a pass over a small tile, and a tile only bounds the temporaries."""
Wire = Literal["bf16", "int8"]


class Codec:
    """bf16 keeps 8 significant bits of each value. int8 keeps 255 levels up to its block's largest magnitude.

    In both, bytes that are all zero decode to zeros.
    """

    def __init__(self, wire: Wire) -> None:
        if wire not in ("bf16", "int8"):
            raise UsageError(f"wire={wire!r} must be 'bf16' or 'int8', or unset for the center's own precision")
        self.wire = wire
        self._block_bytes = 2 * BLOCK if wire == "bf16" else BLOCK + 4  # the levels, then a float32 scale

    def bytes_for(self, values: int) -> int:
        return -(-values // BLOCK) * self._block_bytes

    def part(self, data: Tensor, span: slice) -> Tensor:
        """The bytes that encode `span`, which starts at a block."""
        return data[self.bytes_for(span.start) : self.bytes_for(span.stop)]

    def encode_(self, values: Tensor, out: Tensor | None = None) -> Tensor:
        """It works in the memory of `values`, and so overwrites them."""
        out = values.new_empty(self.bytes_for(len(values)), dtype=torch.uint8) if out is None else out
        blocks = (functional.pad(values, (0, -len(values) % BLOCK)) if len(values) % BLOCK else values).view(-1, BLOCK)
        if self.wire == "bf16":
            out.view(torch.bfloat16).copy_(blocks.view(-1))
            return out
        largest = torch.maximum(blocks.amax(dim=1, keepdim=True), blocks.amin(dim=1, keepdim=True).neg_())
        scales = (largest.float() / 127).clamp_(min=torch.finfo(torch.float32).tiny)
        out_levels, out_scales = self._levels_and_scales(out)
        out_levels.copy_(blocks.div_(scales).round_())
        out_scales.copy_(scales)
        return out

    def decode(self, data: Tensor, out: Tensor) -> Tensor:
        if self.wire == "bf16":
            return out.copy_(data.view(torch.bfloat16)[: len(out)])
        levels, scales = self._levels_and_scales(data)
        if len(out) % BLOCK or out.dtype != torch.float32:
            return out.copy_(levels.float().mul_(scales).view(-1)[: len(out)])
        out.view(-1, BLOCK).copy_(levels).mul_(scales)
        return out

    def add_(self, values: Tensor, data: Tensor, rate: float = 1.0) -> None:
        length = TILE if values.is_cpu else DEVICE_TILE
        scratch = values.new_empty(min(length, len(values)))
        for start in range(0, len(values), length):
            tile = values[start : start + length]
            tile.add_(self.decode(self.part(data, slice(start, start + len(tile))), scratch[: len(tile)]), alpha=rate)

    def _levels_and_scales(self, data: Tensor) -> tuple[Tensor, Tensor]:
        levels, scales = data.view(-1, self._block_bytes).split_with_sizes([BLOCK, 4], dim=1)
        return levels.view(torch.int8), scales.view(torch.float32)


@dataclass(frozen=True)
class OffsetVector:
    """A flat vector, held as `base` plus an encoded `offset`. With no offset it is just `base`."""

    base: Tensor
    offset: Tensor | None = None
    codec: Codec | None = None

    def read(self, span: slice, scratch: Tensor | None = None) -> Tensor:
        """Those values, as a view of `base` or else in `scratch`. The span starts at a block."""
        base = self.base[span]
        if self.codec is None or self.offset is None:
            return base
        out = torch.empty_like(base) if scratch is None else scratch[: len(base)]
        return self.codec.decode(self.codec.part(self.offset, span), out).add_(base)
