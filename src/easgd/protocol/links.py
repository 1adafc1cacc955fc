"""What carries a worker's requests to the center, and the two links that are used inside one `torchrun` job."""

import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol

import torch.distributed as dist

from easgd.protocol import gloo
from easgd.protocol.messages import Frames
from easgd.util.errors import ExchangeError


class LinkDownError(Exception):
    """The requests without a reply may or may not have arrived, and sending them again may work."""


class Link(Protocol):
    """Used by one thread. Its methods raise LinkDownError, or ExchangeError when no retry can help."""

    name: str
    moved_at: float
    """When bytes last came from the center, by `time.monotonic`."""

    def send(self, request: Frames) -> None: ...

    def receive(self, seconds: float) -> Frames | None:
        """The reply to the oldest request without one, or None if it takes longer."""

    def reset(self) -> None:
        """Give up the requests without a reply."""

    def close(self) -> None: ...


class LocalLink:
    """To a center in this process."""

    name = "the center"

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


class GlooLink(LocalLink):
    """To the center in rank 0, one request at a time. Gloo cannot reconnect: `torchrun` restarts the job instead."""

    name = "the center in rank 0"

    def __init__(self, group: dist.ProcessGroup) -> None:
        super().__init__(self._ask)
        self._group = group

    def close(self) -> None:
        with suppress(RuntimeError):
            gloo.send(self._group, 0, [])

    def _ask(self, request: Frames) -> Frames:
        try:
            gloo.send(self._group, 0, request, self._note_bytes)
            return gloo.receive(self._group, 0, self._note_bytes)
        except RuntimeError as error:
            raise ExchangeError(f"lost contact with {self.name}: {str(error).splitlines()[0]}") from error
