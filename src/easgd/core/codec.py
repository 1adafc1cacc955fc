"""Smaller encodings of a flat vector. Both work in blocks, so any run of whole blocks decodes on its own."""

from collections.abc import Iterator
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from easgd.util.errors import UsageError

BLOCK = 256
Wire = Literal["bf16", "int8"]


class Codec:
    """bf16 keeps 8 significant bits of each value. int8 keeps 255 levels up to its block's largest magnitude."""

    def __init__(self, wire: Wire) -> None:
        if wire not in ("bf16", "int8"):
            raise UsageError(f"wire={wire!r} must be 'bf16' or 'int8', or unset for the center's own precision")
        self.wire = wire
        self._block_bytes = 2 * BLOCK if wire == "bf16" else BLOCK + 4  # the levels, then a float32 scale

    def bytes_for(self, values: int) -> int:
        return -(-values // BLOCK) * self._block_bytes

    def empty(self, values: int, device: torch.device | None = None) -> Tensor:
        return torch.zeros(self.bytes_for(values), dtype=torch.uint8, device=device)

    def encode(self, values: Tensor) -> Tensor:
        blocks = (functional.pad(values, (0, -len(values) % BLOCK)) if len(values) % BLOCK else values).view(-1, BLOCK)
        if self.wire == "bf16":
            return blocks.bfloat16().view(torch.uint8).flatten()
        scales = (blocks.abs().amax(dim=1, keepdim=True).float() / 127).clamp_(min=torch.finfo(torch.float32).tiny)
        levels = (blocks / scales).round_().to(torch.int8)
        return torch.cat([levels.view(torch.uint8), scales.view(torch.uint8)], dim=1).flatten()

    def decode(self, data: Tensor, values: int) -> Tensor:
        """The first `values` values, in float32."""
        if self.wire == "bf16":
            return data.view(torch.bfloat16)[:values].float()
        levels = data.view(torch.int8).view(-1, self._block_bytes)[:, :BLOCK]
        scales = data.view(torch.float32).view(-1, self._block_bytes // 4)[:, -1:]
        return levels.float().mul_(scales).flatten()[:values]

    def pieces(self, values: Tensor, data: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Matching parts of a vector and of its encoding, small enough that their temporaries stay in cache."""
        size = 2**17 if values.is_cpu else 2**24
        for start in range(0, len(values), size):
            part = values[start : start + size]
            yield part, data[self.bytes_for(start) :][: self.bytes_for(len(part))]

    def round_(self, values: Tensor, data: Tensor) -> None:
        """Encode `values` into `data`, and replace them by what the receiver will decode."""
        for part, encoded in self.pieces(values, data):
            part.copy_(self.decode(encoded.copy_(self.encode(part)), len(part)))

    def add_(self, values: Tensor, data: Tensor, rate: float = 1.0) -> None:
        for part, encoded in self.pieces(values, data):
            part.add_(self.decode(encoded, len(part)), alpha=rate)
