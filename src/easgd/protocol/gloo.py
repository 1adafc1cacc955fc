"""Messages over a Gloo group of two. Gloo aborts on a message larger than its buffer, so sizes go first."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

from easgd.protocol.links import LocalLink
from easgd.protocol.messages import Buffer, Frames
from easgd.util.errors import ExchangeError
from easgd.util.memory import bytes_of, tensor_of

# Gloo's timeout covers one wait. With a wait for each segment, it limits silence and not a whole frame's time.
SEGMENT_BYTES = 2**17


def send(group: dist.ProcessGroup, peer: int, frames: Frames, on_progress: Callable[[], None] = lambda: None) -> None:
    """No frames at all is the goodbye that ends the other side's thread. Raises RuntimeError."""
    dist.send(torch.tensor([*map(len, frames), 0, 0][:2], device="cpu"), peer, group)
    _move(dist.isend, map(tensor_of, frames), peer, group, on_progress)


def receive(
    group: dist.ProcessGroup, peer: int, on_progress: Callable[[], None] = lambda: None, *, is_idle: bool = False
) -> list[Buffer]:
    """If `is_idle`, no message is due, so the group's timeout applies only once one has begun."""
    sizes = torch.empty(2, dtype=torch.long, device="cpu")
    work = dist.irecv(sizes, peer, group)
    assert work is not None
    work.wait(timedelta(days=365)) if is_idle else work.wait()
    frames = [torch.empty(size, dtype=torch.uint8, device="cpu") for size in sizes.tolist() if size]
    _move(dist.irecv, frames, peer, group, on_progress)
    return [bytes_of(frame) for frame in frames]


def _move(
    start: Callable[..., dist.Work | None],
    frames: Iterable[Tensor],
    peer: int,
    group: dist.ProcessGroup,
    on_progress: Callable[[], None],
) -> None:
    for work in [start(segment, peer, group) for frame in frames for segment in frame.split(SEGMENT_BYTES)]:
        assert work is not None
        work.wait()
        on_progress()


class GlooLink(LocalLink):
    """To the center in rank 0, one request at a time. Gloo cannot reconnect: `torchrun` restarts the job instead."""

    name = "the center in rank 0"

    def __init__(self, group: dist.ProcessGroup) -> None:
        super().__init__(self._ask)
        self._group = group

    def close(self) -> None:
        with suppress(RuntimeError):
            send(self._group, 0, [])

    def _ask(self, request: Frames) -> Frames:
        try:
            send(self._group, 0, request, self._note_bytes)
            return receive(self._group, 0, self._note_bytes)
        except RuntimeError as error:
            raise ExchangeError(f"lost contact with {self.name}: {str(error).splitlines()[0]}") from error
