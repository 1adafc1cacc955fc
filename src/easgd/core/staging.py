"""Where the elastic state lives, and how the part of it that is in host memory reaches the device and returns.

Copies run on a stream of their own and are ordered by events, so the thread that queues them never waits.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch import Tensor

from easgd.core.codec import BLOCK, DEVICE_TILE, TILE
from easgd.core.fragments import Fragment
from easgd.util.clock import SYSTEM_CLOCK, Timer

CPU = torch.device("cpu")
# With fewer fragments, the buffers that the state streams through are as large as the state.
MIN_OFFLOAD_FRAGMENTS = 4
OFFLOAD_SHARE = 0.05


def wait_for(event: torch.cuda.Event, seconds: float) -> None:
    """Polls, because `synchronize()` has no deadline and keeps signal handlers from running."""
    timer = Timer()
    while not event.query():
        if (waited := timer.seconds) > seconds:
            raise TimeoutError(f"the device did not finish its queued work within {seconds:g} s")
        SYSTEM_CLOCK.sleep(min(0.005, 2e-5 + waited / 20))


def should_offload(device: torch.device, dtype: torch.dtype, fragments: list[Fragment]) -> bool:
    if device.type != "cuda" or len(fragments) < MIN_OFFLOAD_FRAGMENTS:
        return False
    size = fragments[-1].kept.stop * dtype.itemsize
    return bool(size > OFFLOAD_SHARE * torch.cuda.get_device_properties(device).total_memory)


class BufferPool:
    """Flat buffers of one type, used again because fresh memory costs page faults, or pinning."""

    def __init__(self, allocate: Callable[[int], Tensor]) -> None:
        self._allocate = allocate
        self._free: list[Tensor] = []

    def take(self, size: int) -> Tensor:
        # Fragments differ a little in size, so a buffer may have to be replaced by a larger one.
        if not self._free or len(buffer := self._free.pop()) < size:
            buffer = self._allocate(size + 4 * BLOCK)
        return buffer[:size]

    def give(self, taken: Tensor) -> None:
        assert taken._base is not None
        self._free.append(taken._base)


class Staging:
    """Only the training thread calls it. For weights on the CPU it copies nothing."""

    def __init__(self, device: torch.device, offload: bool, fragment_size: int, timeout: float) -> None:
        self.device = device
        self._timeout = timeout
        # Background threads work on the state. MPS may crash if two threads use it, so there the state stays home.
        self.state_device = device if device.type == "cuda" and not offload else CPU
        self.tile = TILE if device.type == "cpu" else DEVICE_TILE
        if offload and device.type != "cpu":  # temporaries must stay small beside a fragment, too
            self.tile = min(self.tile, -(-max(1, fragment_size) // (8 * BLOCK)) * BLOCK)
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._free: defaultdict[torch.dtype, deque[tuple[Tensor, torch.cuda.Event]]] = defaultdict(deque)

    def empty(self, size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
        """Host memory is pinned where a GPU will copy it, which it can then do in the background."""
        with torch.inference_mode(False):  # or no other thread could write to it
            return torch.empty(size, dtype=dtype, device=device, pin_memory=bool(self._stream) and device.type == "cpu")

    def pool(self, dtype: torch.dtype, device: torch.device) -> BufferPool:
        return BufferPool(lambda size: self.empty(size, dtype, device))

    def on_device(self, tensor: Tensor, *, read: bool = True, write: bool = False) -> AbstractContextManager[Tensor]:
        """`tensor` itself if it is on the device. Otherwise a buffer that is filled from it, or copied back to it."""
        return nullcontext(tensor) if tensor.device == self.device else self._staged(tensor, read, write)

    @contextmanager
    def _staged(self, tensor: Tensor, read: bool, write: bool) -> Iterator[Tensor]:
        if self._stream is None:  # an accelerator without CUDA's streams
            yield (staged := tensor.to(self.device))
            if write:
                tensor.copy_(staged)
            return
        main = torch.cuda.current_stream(self.device)
        side = self._stream
        buffer, released = self._take(tensor, side)
        staged = buffer[: len(tensor)]
        (side if read else main).wait_event(released)
        if read:
            with torch.cuda.stream(side):
                staged.copy_(tensor, non_blocking=True)
            main.wait_stream(side)
        yield staged
        if write:
            side.wait_stream(main)
            with torch.cuda.stream(side):
                tensor.copy_(staged, non_blocking=True)
        self._free[tensor.dtype].append((buffer, (side if write else main).record_event()))

    def record_event(self) -> torch.cuda.Event | None:
        """It follows all that the training thread has queued so far, the copies included."""
        if self._stream is None:
            return None
        self._stream.wait_stream(torch.cuda.current_stream(self.device))
        event: torch.cuda.Event = self._stream.record_event()
        return event

    def barrier(self) -> Callable[[], None]:
        """What a background thread calls before it touches host memory that queued work reads or writes."""
        event = self.record_event()
        device = self.device
        timeout = self._timeout

        def wait() -> None:
            if event is not None:
                torch.cuda.set_device(device)  # a new thread starts on GPU 0, and would open a context there
                wait_for(event, timeout)

        return wait

    def synchronize(self) -> None:
        if (event := self.record_event()) is not None:
            wait_for(event, self._timeout)

    def _take(self, like: Tensor, side: torch.cuda.Stream) -> tuple[Tensor, torch.cuda.Event]:
        """A device buffer, and the event after which its last user is done with it."""
        if (free := self._free[like.dtype]) and len((entry := free.popleft())[0]) >= len(like):
            return entry
        buffer = self.empty(len(like) + 4 * BLOCK, like.dtype, self.device)
        buffer.record_stream(side)  # or dropping the optimizer would free it in the middle of a copy
        return buffer, torch.cuda.current_stream(self.device).record_event()
