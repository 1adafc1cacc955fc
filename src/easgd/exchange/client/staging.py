"""Moving the gap and the center between a device and the link's thread, without making either thread wait.

Each method is called on the training thread, where it marks the work queued so far. What it returns is called on
the link's thread, and waits for that work alone. On the CPU, nothing is copied.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

import torch
from torch import Tensor


class Staging:
    def __init__(self, center: Tensor, gap: Tensor) -> None:
        self._center, self._gap = center, gap
        self._stream = torch.cuda.Stream(center.device) if center.is_cuda else None
        self._host_center, self._host_gap = (
            tensor if tensor.is_cpu else torch.empty_like(tensor, device="cpu", pin_memory=tensor.is_cuda)
            for tensor in (center, gap)
        )

    def center_to_host(self) -> Callable[[], Tensor]:
        copy = self._copier()
        return lambda: copy(self._host_center, self._center)

    def gap_to_host(self, distance: Tensor) -> Callable[[], tuple[Tensor, float]]:
        copy = self._copier()
        return lambda: (
            copy(self._host_gap, self._gap),
            float(copy(torch.empty_like(distance, device="cpu"), distance)),
        )

    def center_from_host(self) -> Callable[[], AbstractContextManager[Tensor]]:
        copy = self._copier()

        @contextmanager
        def filling() -> Iterator[Tensor]:
            yield self._host_center
            copy(self._center, self._host_center)

        return filling

    def _copier(self) -> Callable[[Tensor, Tensor], Tensor]:
        stream = self._stream
        if stream is None:
            return lambda target, source: target if target is source else target.copy_(source)
        queued = torch.cuda.current_stream(stream.device).record_event()

        def copy(target: Tensor, source: Tensor) -> Tensor:
            with torch.cuda.stream(stream):
                stream.wait_event(queued)
                target.copy_(source, non_blocking=True)
            stream.synchronize()
            return target

        return copy
