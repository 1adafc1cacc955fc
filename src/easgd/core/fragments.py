"""Fragments: runs of the flat weights that are exchanged on their own, each once a period."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from numbers import Integral
from typing import Literal

from easgd.core.codec import BLOCK, TILE
from easgd.util.errors import UsageError

FragmentCount = int | Literal["auto"]
MAX_AUTO_FRAGMENTS = 16
# Below this, a fragment's own messages and calls cost more than splitting saves.
MIN_AUTO_VALUES = 2**19


@dataclass(frozen=True)
class Fragment:
    """In an island it is cut into a stripe for each rank; see `exchange/island/stripes.py`."""

    index: int
    start: int
    stop: int
    rank: int = 0
    ranks: int = 1
    kept_at: int = 0
    """How many values this rank's stripes of the earlier fragments have."""

    def __len__(self) -> int:
        return self.stop - self.start

    @property
    def span(self) -> slice:
        return slice(self.start, self.stop)

    def stripe(self, rank: int) -> range:
        """In the flat order. The first is the longest, and the last ones of a tiny fragment are empty."""
        width = -(-len(self) // (self.ranks * BLOCK)) * BLOCK
        return range(self.start, self.stop)[rank * width : (rank + 1) * width]

    @cached_property
    def own(self) -> range:
        return self.stripe(self.rank)

    @property
    def kept(self) -> slice:
        """Where this rank's stripe lies in a vector of all its stripes."""
        return slice(self.kept_at, self.kept_at + len(self.own))


def check_fragment_count(count: FragmentCount) -> None:
    if count != "auto" and (isinstance(count, bool) or not isinstance(count, Integral) or count < 1):
        raise UsageError(f"fragments={count!r} must be a whole number of at least 1, or 'auto'")


def split_into_fragments(size: int, count: FragmentCount, rank: int = 0, ranks: int = 1) -> list[Fragment]:
    """Fragments of about equal size, cut without regard to where one tensor ends and the next begins."""
    count = max(1, min(MAX_AUTO_FRAGMENTS, size // MIN_AUTO_VALUES)) if count == "auto" else min(int(count), size)
    # A fragment of whole blocks is encoded without padding. In a tiny model, equal sizes matter more.
    unit = BLOCK if size >= 16 * BLOCK * count else 1
    cuts = [size * index // count // unit * unit for index in range(count)]
    fragments: list[Fragment] = []
    for index, (start, stop) in enumerate(pairwise([*cuts, size])):
        fragments.append(Fragment(index, start, stop, rank, ranks, fragments[-1].kept.stop if fragments else 0))
    return fragments


def tiles(size: int, length: int = TILE) -> Iterator[slice]:
    return (slice(start, min(size, start + length)) for start in range(0, size, length))
