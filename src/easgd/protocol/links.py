"""What carries a worker's requests to the center, and the link to a center in the same process."""

import time
from collections import deque
from collections.abc import Callable
from typing import Protocol

from easgd.protocol.messages import Frames


class LinkDownError(Exception):
    """The requests without a reply may or may not have arrived, and sending them again may work."""


class Link(Protocol):
    """Used by one thread. Its methods raise LinkDownError, or ExchangeError when no retry can help."""

    name: str
    moved_at: float
    """When bytes last came from the center, by `time.monotonic`."""
    bytes_moved: int
    """The payloads that are known to have crossed, in either direction. Only a link between machines counts them."""

    def send(self, request: Frames) -> None: ...

    def receive(self, seconds: float) -> Frames | None:
        """The reply to the oldest request without one, or None if it takes longer."""

    def reset(self) -> None:
        """Give up the requests without a reply."""

    def close(self) -> None: ...


class LocalLink:
    """To a center in this process."""

    name, bytes_moved = "the center", 0

    def __init__(self, answer: Callable[[Frames], Frames]) -> None:
        self._answer, self.moved_at = answer, 0.0
        self._replies: deque[Frames] = deque()

    def send(self, request: Frames) -> None:
        self._replies.append(self._answer(request))
        self._note_bytes()

    def receive(self, seconds: float) -> Frames:
        return self._replies.popleft()

    def reset(self) -> None:
        self._replies.clear()

    def close(self) -> None:
        pass

    def _note_bytes(self) -> None:
        self.moved_at = time.monotonic()
