"""The center as it was at one moment, kept without stopping the workers that go on moving it."""

import torch
from torch import Tensor

from easgd.protocol.messages import CHUNK_VALUES


class FrozenCenter:
    """A copy on write: each chunk is copied when it is first read, or is about to change."""

    def __init__(self, live: Tensor) -> None:
        self._live, self._copy = live, torch.empty_like(live)
        self._missing = set(range(0, len(live), CHUNK_VALUES))

    def read(self, span: slice) -> Tensor:
        """Call it also before the live values in `span` change."""
        for start in self._missing.intersection(range(span.start - span.start % CHUNK_VALUES, span.stop, CHUNK_VALUES)):
            self._copy[start : start + CHUNK_VALUES] = self._live[start : start + CHUNK_VALUES]
            self._missing.remove(start)
        return self._copy[span]

    def whole(self) -> Tensor:
        return self.read(slice(0, len(self._live)))
