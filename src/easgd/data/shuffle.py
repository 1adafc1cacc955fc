"""One epoch's batches in random order, at a cost that does not grow with the number of rows."""

import hashlib
from collections.abc import Sequence
from typing import Any, overload

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

ROUNDS = 6


def derive_seed(*parts: object) -> int:
    """Unrelated random streams from one seed; `seed + rank` would make neighbouring seeds share them."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:8]) >> 1


class LazyShuffle(Sequence[Tensor]):
    """Computes each batch when it is asked for.

    A Feistel network with random keys permutes the numbers below a power of four. A result beyond the last row is
    permuted again until it is a row, which leaves a permutation of the rows (Black and Rogaway 2002, "cycle walking").
    """

    def __init__(self, rows: int, batch_size: int, generator: torch.Generator) -> None:
        self._rows, self._starts = rows, range(0, rows, batch_size)
        self._half_bits = ((rows - 1).bit_length() + 1) // 2
        self._keys: list[int] = torch.randint(2**62, (ROUNDS,), generator=generator).tolist()

    def __len__(self) -> int:
        return len(self._starts)

    @overload
    def __getitem__(self, index: int) -> Tensor: ...

    @overload
    def __getitem__(self, index: slice) -> list[Tensor]: ...

    def __getitem__(self, index: int | slice) -> Tensor | list[Tensor]:
        if isinstance(index, slice):
            return [self[position] for position in range(len(self))[index]]
        start = self._starts[index]
        rows = self._permute(np.arange(start, min(start + self._starts.step, self._rows), dtype=np.uint64))
        while (beyond := rows >= self._rows).any():
            rows[beyond] = self._permute(rows[beyond])
        return torch.from_numpy(rows.astype(np.int64))

    def _permute(self, numbers: NDArray[Any]) -> NDArray[Any]:
        bits, mask = self._half_bits, (1 << self._half_bits) - 1
        left, right = numbers >> bits, numbers & mask
        for key in self._keys:
            mixed = (right + key) * 0xBF58476D1CE4E5B9  # this hash takes its odd constants from SplitMix64
            mixed = (mixed ^ (mixed >> 31)) * 0x94D049BB133111EB
            left, right = right, left ^ ((mixed >> 32) & mask)
        return np.asarray((left << bits) | right)
