"""Smaller encodings of a flat vector. All work in blocks, so any run of whole blocks decodes on its own."""

from dataclasses import dataclass
from typing import get_args

import torch
from torch import Tensor
from torch.nn import functional

from easgd.core.wire import BITS, Wire
from easgd.util.errors import UsageError

BLOCK = 256
TILE = 2**19
"""Arithmetic on a CPU takes this many values at a time, so that all its steps after the first work in the cache."""
DEVICE_TILE = 2**22
"""On a GPU, launching a kernel costs more than a pass over a small tile, and a tile only bounds the temporaries."""
_FLOATS = {"float32": torch.float32, "bf16": torch.bfloat16}


class Codec:
    """One encoding. In each, bytes that are all zero decode to zeros.

    | Wire          | A value becomes                                     | Each block also has                  |
    |---------------|-----------------------------------------------------|--------------------------------------|
    | float32, bf16 | That type                                           |                                      |
    | int8, int4    | One of 255 or 15 even levels, up to the largest     | The levels' step, in float32         |
    | int2          | Its sign, and whether it is large for its block     | The mean magnitudes of the two kinds |

    Four even levels would spend two on the rare large values. Two fitted magnitudes leave an eighth of a bell curve's
    variance, and also suit a block in which only a few values have moved.
    """

    def __init__(self, wire: Wire) -> None:
        if wire not in get_args(Wire):
            raise UsageError(f"wire={wire!r} must be one of {', '.join(BITS)} or auto, or unset for the rule's default")
        self.wire = wire
        self._block_bytes = self._level_bytes + 4 * (wire not in _FLOATS)

    # These are not stored, so that an optimizer which an earlier release pickled has them too.
    @property
    def bits(self) -> int:
        return BITS[self.wire]

    @property
    def _level_bytes(self) -> int:
        return BLOCK * self.bits // 8

    def bytes_for(self, values: int) -> int:
        return -(-values // BLOCK) * self._block_bytes

    def part(self, data: Tensor, span: slice) -> Tensor:
        """The bytes that encode `span`, which starts at a block."""
        return data[self.bytes_for(span.start) : self.bytes_for(span.stop)]

    def encode_(self, values: Tensor, out: Tensor | None = None) -> Tensor:
        """It works in the memory of `values`, and so overwrites them."""
        out = values.new_empty(self.bytes_for(len(values)), dtype=torch.uint8) if out is None else out
        blocks = (functional.pad(values, (0, -len(values) % BLOCK)) if len(values) % BLOCK else values).view(-1, BLOCK)
        if self.wire in _FLOATS:
            out.view(_FLOATS[self.wire]).copy_(blocks.view(-1))
            return out
        out_levels, out_scales = self._levels_and_scales(out)
        if self.wire == "int2":
            codes, magnitudes = _two_bit_codes_(blocks, len(values))
            _pack(codes, out_levels)
            out_scales.view(torch.bfloat16).copy_(magnitudes)
            return out
        largest = torch.maximum(blocks.amax(dim=1, keepdim=True), blocks.amin(dim=1, keepdim=True).neg_())
        scales = (largest.float() / (127 if self.wire == "int8" else 7)).clamp_(min=torch.finfo(torch.float32).tiny)
        levels = blocks.div_(scales).round_()
        if self.wire == "int8":
            out_levels.view(torch.int8).copy_(levels)
        else:
            _pack(levels.to(torch.int8).view(torch.uint8).bitwise_and_(15), out_levels)
        out_scales.view(torch.float32).copy_(scales)
        return out

    def decode(self, data: Tensor, out: Tensor) -> Tensor:
        if self.wire in _FLOATS:
            return out.copy_(data.view(_FLOATS[self.wire])[: len(out)])
        levels, scales = self._levels_and_scales(data)
        is_in_place = len(out) % BLOCK == 0 and out.dtype == torch.float32
        blocks = out.view(-1, BLOCK) if is_in_place else out.new_empty(len(levels), BLOCK, dtype=torch.float32)
        if self.wire == "int2":
            magnitudes = scales.view(torch.bfloat16).float()
            torch.gather(torch.cat([magnitudes, -magnitudes], 1), 1, _unpack(levels, 2, torch.uint8).long(), out=blocks)
        else:
            levels = levels.view(torch.int8) if self.wire == "int8" else _unpack(levels, 4, torch.int8)
            blocks.copy_(levels).mul_(scales.view(torch.float32))
        return out if is_in_place else out.copy_(blocks.view(-1)[: len(out)])

    def add_(self, values: Tensor, data: Tensor, rate: float = 1.0) -> None:
        length = TILE if values.is_cpu else DEVICE_TILE
        scratch = values.new_empty(min(length, len(values)))
        for start in range(0, len(values), length):
            tile = values[start : start + length]
            tile.add_(self.decode(self.part(data, slice(start, start + len(tile))), scratch[: len(tile)]), alpha=rate)

    def _levels_and_scales(self, data: Tensor) -> tuple[Tensor, Tensor]:
        levels, scales = data.view(-1, self._block_bytes).split_with_sizes([self._level_bytes, 4], dim=1)
        return levels, scales


def _two_bit_codes_(blocks: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Codes from 0 to 3 for small, large, -small and -large, and those two magnitudes. Beyond `count` is padding."""
    codes = blocks.signbit().view(torch.uint8)
    sizes = blocks.new_full((len(blocks), 1), BLOCK)
    sizes[-1:].fill_(count - (len(blocks) - 1) * BLOCK)
    total = blocks.abs_().sum(dim=1, keepdim=True)
    # For a bell curve the two are alike. The second keeps a few far larger values from falling ever further behind.
    threshold = torch.maximum(blocks.norm(dim=1, keepdim=True) / sizes.sqrt(), blocks.amax(dim=1, keepdim=True) / 3)
    is_large = torch.sub(blocks, threshold).clamp_(min=0).sign_()
    large_count = is_large.sum(dim=1, keepdim=True)
    large_total = blocks.mul_(is_large).sum(dim=1, keepdim=True)
    totals = torch.cat([total - large_total, large_total], 1)
    counts = torch.cat([sizes - large_count, large_count], 1)
    return is_large.to(torch.uint8).add_(codes, alpha=2), totals.div_(counts.clamp_(min=1))


def _pack(codes: Tensor, out: Tensor) -> None:
    """A byte holds one code from each half or quarter of its block, so that all the arithmetic is on whole runs."""
    first, *others = codes.split(out.shape[1], dim=1)
    for place, run in enumerate(others, 1):
        first.add_(run, alpha=1 << (8 * place // (1 + len(others))))
    out.copy_(first)


def _unpack(packed: Tensor, bits: int, dtype: torch.dtype) -> Tensor:
    """Each code is shifted to the top of its byte and back, which for a signed type restores its sign."""
    shifts = torch.arange(8 - bits, -1, -bits, dtype=torch.uint8, device=packed.device)
    return (packed[:, None] << shifts[:, None]).flatten(1).view(dtype) >> (8 - bits)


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
