"""Reading an iterable data set by row numbers, so that a center can lease them."""

from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import Dataset

from easgd.util.errors import UsageError

_END = object()


class NumberedStream(Dataset[Any]):
    """Row n is the stream's nth, counting on through further passes. Rows that are not asked for are read and dropped.

    Going back, as for the rows of a lost worker, reads that pass again from its start.
    """

    def __init__(self, stream: Any, on_skip: Callable[[], None] = lambda: None) -> None:
        self._stream, self._on_skip = stream, on_skip
        self._starts = [0]
        """The number of each known pass's first row."""
        self._open(0)

    def __getitem__(self, row: int) -> Any:
        if row < self._next:
            self._open(max(epoch for epoch, start in enumerate(self._starts) if start <= row))
        while True:
            if (item := next(self._items, _END)) is _END:
                if self._next == self._starts[self._epoch]:
                    raise UsageError("the training data set gave no rows; it must be possible to read it again")
                self._starts[self._epoch + 1 :] = [self._next]
                self._open(self._epoch + 1)
                continue
            self._next += 1
            if self._next > row:
                return item
            self._on_skip()

    def _open(self, epoch: int) -> None:
        if hasattr(self._stream, "set_epoch"):
            self._stream.set_epoch(epoch)
        self._items: Iterator[Any] = iter(self._stream)
        self._epoch, self._next = epoch, self._starts[epoch]
