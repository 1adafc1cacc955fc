"""The center as it was at one moment, kept without stopping the workers that go on moving it."""

from collections.abc import Iterable

import torch
from torch import Tensor

from easgd.protocol.messages import CHUNK_VALUES
from easgd.server.members import Member


class FrozenCenter:
    """A copy on write: each chunk is copied when it is first read, or is about to change."""

    def __init__(self, live: Tensor, members: Iterable[Member] = ()) -> None:
        self._live = live
        self._copy = torch.empty_like(live)
        self._missing = set(range(0, len(live), CHUNK_VALUES))
        self.finishing = {member for member in members if member.inflow.is_mid_update}
        """Those whose update had partly arrived. The rest of it is added here too, so that none is half in."""

    def read(self, span: slice) -> Tensor:
        """Call it also before the live values in `span` change."""
        for start in self._missing.intersection(range(span.start - span.start % CHUNK_VALUES, span.stop, CHUNK_VALUES)):
            self._copy[start : start + CHUNK_VALUES] = self._live[start : start + CHUNK_VALUES]
            self._missing.remove(start)
        return self._copy[span]

    def whole(self) -> Tensor:
        return self.read(slice(0, len(self._live)))

    def peek(self, start: int) -> Tensor:
        """The chunk that begins there. It may be live memory, so that one that has not changed is never copied."""
        return (self._live if start in self._missing else self._copy)[start : start + CHUNK_VALUES]

    def take(self, start: int) -> Tensor:
        """A copy of that chunk, which is then no longer kept."""
        chunk = self.peek(start).clone()
        self._missing.discard(start)
        return chunk
