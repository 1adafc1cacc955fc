"""What carries a worker's requests to the center, and the link to a center in the same process."""

from collections import deque
from collections.abc import Callable
from typing import Protocol

from easgd.protocol.messages import Frames


class LinkDownError(Exception):
    """The requests without a reply may or may not have arrived, and sending them again may work."""


class Link(Protocol):
    """Used by one thread. Its methods raise LinkDownError, or ExchangeError when no retry can help."""

    name: str
    on_bytes: Callable[[int], None]
    """The link calls it whenever it hears from the center, with the payload that has crossed since the last call."""

    def send(self, request: Frames) -> None: ...

    def receive(self, seconds: float) -> Frames | None:
        """The reply to the oldest request without one, or None if it takes longer."""

    def reset(self) -> None:
        """Hang up. The next request dials again."""

    def close(self) -> None: ...


class LocalLink:
    """To a center in this process."""

    name = "the center"

    def __init__(self, answer: Callable[[Frames], Frames]) -> None:
        self.on_bytes: Callable[[int], None] = lambda count: None
        self._answer = answer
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
        """Only a link between machines counts them."""
        self.on_bytes(0)
