"""A worker's line to the center, when both are in one `torchrun` job."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Protocol

import torch.distributed as dist

from easgd.protocol import gloo
from easgd.protocol.messages import Frames
from easgd.util.errors import ExchangeError


class LinkDownError(Exception):
    """The requests may or may not have arrived, and trying again may work."""


class Link(Protocol):
    """Used by one thread."""

    name: str

    def call(self, requests: Sequence[Frames], give_up: Callable[[], bool]) -> Iterator[Frames]:
        """The replies in order. Raises LinkDownError, or ExchangeError when no retry can help."""

    def close(self) -> None: ...


class LocalLink:
    """To a center in this process."""

    name = "the center"

    def __init__(self, answer: Callable[[Frames], Frames]) -> None:
        self._answer = answer

    def call(self, requests: Sequence[Frames], give_up: Callable[[], bool]) -> Iterator[Frames]:
        return map(self._answer, requests)

    def close(self) -> None:
        pass


class GlooLink:
    """To the center in rank 0. Gloo cannot reconnect: after a failure, `torchrun` restarts the job."""

    name = "the center in rank 0"

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group = group

    def call(self, requests: Sequence[Frames], give_up: Callable[[], bool]) -> Iterator[Frames]:
        for request in requests:
            try:
                gloo.send(self._group, 0, request)
                reply = gloo.receive(self._group, 0)
            except RuntimeError as error:
                raise ExchangeError(f"lost contact with {self.name}: {str(error).splitlines()[0]}") from error
            yield reply

    def close(self) -> None:
        with suppress(RuntimeError):
            gloo.send(self._group, 0, [])
